"""Combinations of the columns that are 0 in every row, such as a full set of dummies."""

from __future__ import annotations

__lazy_modules__ = ["scipy.linalg"]

import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import Float
from scipy.linalg import lapack

from jaxfound._backend import threads
from jaxfound._backend.arrays import absolute, diagonal, divide, stack_trees, sum_tree
from jaxfound._backend.base import Backend
from jaxfound._backend.concrete import NumpyBackend
from jaxfound._backend.types import Array
from jaxfound._data.dataset import Dataset
from jaxfound._data.host_dataset import HostDataset
from jaxfound._linalg.spectrum import RidgeFactorization, estimate_gram_error
from jaxfound._linalg.svd import estimate_column_noise

_MAX_UNIT_RATIO = 1e3
"""If the units of dependent columns differ by more, the least norm needs the QR fallback."""


@functools.singledispatch
def find_exact_dependencies(
    backend: Backend, dataset: Dataset, build_equations: Callable[[], tuple], alphas: Array | None
) -> Float[Array, "D k"] | None:
    """Return them, or None if there are none or some direction is merely small.

    Only host data are searched: XᵀX suggests candidates, and a pass over the rows decides.
    """
    return None


@find_exact_dependencies.register(NumpyBackend)
def _(
    backend: NumpyBackend,
    dataset: HostDataset,
    build_equations: Callable[[], tuple],
    alphas: Array | None,
) -> Array | None:
    if dataset.options.free or dataset.options.source != "rows":
        return None
    (whole, xx, _), resolution = build_equations(), float(dataset.get_resolution(alphas))
    norms = np.sqrt(diagonal(xx))
    unit = divide(divide(xx, norms), norms[:, None])
    if not np.isfinite(size := np.asarray(absolute(unit).sum(0).max())):
        return None
    with threads.limit_scipy_threads(len(xx) ** 3 / 3):
        factor, pivots, rank, _ = lapack.dpstrf(unit, tol=100 * estimate_gram_error(size))
    kept, rest = pivots[:rank] - 1, pivots[rank:] - 1
    rest, factor = rest[norms[rest] > 0], np.asfortranarray(factor[:rank, :rank])
    if not (len(kept) and len(rest)):
        return None

    def regress(products: Array) -> Array:
        """Return coefficients on the kept columns, from products with them."""
        coef = np.zeros_like(products)
        with threads.limit_scipy_threads(2 * rank * products.size):
            coef[kept] = lapack.dpotrs(factor, products[kept])[0]
        return coef

    candidates = -regress(unit[:, rest])
    candidates[rest, np.arange(len(rest))] = 1
    candidates, units = np.linalg.qr(candidates)[0], divide(1, norms * whole.scale)[:, None]
    squares, gradient = _sum_residuals(dataset, whole, units * candidates)
    errors = regress(units * gradient)
    null, left = candidates - errors, squares - (errors * units * gradient).sum(0)

    offsets = np.sqrt(whole.weight) * np.abs(whole.x.mean) / whole.scale
    noise = divide(
        np.asarray(estimate_column_noise(norms, offsets, len(dataset.X), resolution)), norms
    )
    allowed = ((noise[:, None] * null) ** 2).sum(0)
    involved = np.linalg.norm(null, axis=1) > 10 * allowed.sum() ** 0.5 / factor[-1, -1]
    involved &= norms > 0
    if (
        (left > allowed).any()
        or involved.sum() <= null.shape[1]
        or (null[~involved] ** 2).sum() > 1e-24
        or norms[involved].max() > _MAX_UNIT_RATIO * norms[involved].min()
    ):
        return None
    return units * null * involved[:, None]


def _sum_residuals(
    dataset: HostDataset, whole: RidgeFactorization, directions: Array
) -> tuple[Array, Array]:
    """Return for r = X @ directions: Σ w r², and XᵀWr."""

    def sum_rows_in_blocks(index: Array) -> tuple[Array, Array]:
        squares, gradient = np.zeros(directions.shape[1]), np.zeros(directions.shape)
        for block in np.split(index, range(size, len(index), size)):
            rows = dataset.take(block)
            X = whole.x.remove(rows.X)
            weighted = rows.weights[:, None] * (residuals := X @ directions)
            squares += (weighted * residuals).sum(0)
            gradient += X.T @ weighted
        return squares, gradient

    index, size = np.flatnonzero(dataset.get_weights()), dataset.get_block_size(len(directions))
    workers = threads.count_workers(len(index) // (4 * size), size=1)
    runs = np.array_split(index, min(workers, len(index)))
    return sum_tree(stack_trees(threads.map_in_threads(sum_rows_in_blocks, runs, workers)))


def compute_null_basis(
    null: Float[Array, "D k"], factorization: RidgeFactorization
) -> Float[Array, "D m"]:
    """Return an orthonormal basis in one split's scaled columns, omitting its constant ones."""
    scaled, varies = null * factorization.scale[:, None], factorization.xx[:, None] > 0
    u, s, _ = np.linalg.svd(np.linalg.qr(scaled)[0] * varies, full_matrices=False)
    return (u * scaled.any(1)[:, None])[:, s > 1e-9]
