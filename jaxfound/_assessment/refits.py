"""Ridge paths for many reweightings of the same rows, a batch at a time."""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfound._assessment.shared_moments import PartitionMoments
from jaxfound._backend import threads
from jaxfound._backend.accelerator import compute_batch_size
from jaxfound._backend.arrays import diagonal, divide, epsilon, index_tree, matmul
from jaxfound._backend.base import Backend, Method
from jaxfound._backend.concrete import NumpyBackend
from jaxfound._backend.types import Array
from jaxfound._data.dataset import FLOAT32, Dataset
from jaxfound._data.splits import CVSplits, RowSets
from jaxfound._linalg.fallbacks import Decomposition, build_formulation, factorize_with_fallback
from jaxfound._linalg.formulation import Formulation
from jaxfound._linalg.moments.blas import compute_reweighted_moments
from jaxfound._linalg.moments.centre import Centre
from jaxfound._linalg.normal_equations import build_normal_equations
from jaxfound._linalg.primal import PrimalForm
from jaxfound._linalg.solve import fit_all_rows, solve_with_fallback
from jaxfound._linalg.spectrum import decompose


class Fits(NamedTuple):
    """B fits for each of L alphas. Each passes through the centre of its own rows."""

    x: Centre
    y: Centre
    coef: Float[Array, "B L D T"]

    @staticmethod
    def from_decomposition(
        decomposition: Decomposition, alphas: Array, *, per_target: bool = False
    ) -> Fits:
        """Return the fit on all rows, as a batch of one."""
        coef = fit_all_rows(decomposition, alphas, per_target=per_target)[0]
        return index_tree(
            Fits(decomposition.whole.x, decomposition.whole.y, coef[None] if per_target else coef),
            None,
        )

    def predict_centred(self, X: Float[Array, "n D"]) -> Float[Array, "B n L T"]:
        """Return the predictions minus each fit's centre of y."""
        B, L, D, T = self.coef.shape
        flat = matmul(self.x.remove(X), self.coef.swapaxes(1, 2).reshape(B, D, L * T))
        return flat.reshape(B, len(X), L, T)

    def compute_residuals(self, X: Array, Y: Float[Array, "#n T"]) -> Float[Array, "B n L T"]:
        return self.y.remove(Y)[:, :, None] - self.predict_centred(X)

    def sum_squared_errors(
        self, dataset: Dataset, weights: Float[Array, "B N"], atoms: PartitionMoments | None = None
    ) -> Float[Array, "B L T"]:
        """Return the weighted sum, with a row of weights for each fit.

        With `atoms` there is one fit, and its weights are the problem's on a union of them.
        """
        B, L, D, T = self.coef.shape
        if atoms is not None:
            x, y, coef = index_tree(self, 0)
            xx, xy, yy = index_tree(
                atoms.merge_sets(dataset, [np.flatnonzero(weights)]), 0
            ).recentre(x, y)
            total = yy[None] + (coef * (matmul(xx, coef) - 2 * xy[None])).sum(1)
            size = yy[None] + matmul(diagonal(xx) ** 0.5, dataset.xp.abs(coef)) ** 2
            if (2 * epsilon(total) * size <= dataset.options.tolerance * total).all():
                return total[None]  # otherwise a close fit has cancelled its digits
        total = dataset.xp.zeros((B, 1, L * T), dataset.backend.get_working_dtype(np.float64))
        for index, rows in dataset.iterate_blocks(weights.any(0), B * (D + L * T)):
            squares = self.compute_residuals(rows.X, rows.Y).reshape(B, len(index), -1) ** 2
            total += matmul(weights[:, None, index], squares)
        return total.reshape(B, L, T).astype(self.coef.dtype)


def make_refit_batches(dataset: Dataset, alpha_count: int, count: int) -> Int[Array, "batches B"]:
    """Return refit indices in equal batches of bounded memory. The last may exceed `count`."""
    (N, D), T = dataset.X.shape, dataset.Y.shape[1]
    predicted = D + (0 if dataset.test is None else len(dataset.test.X))
    size = compute_batch_size(count, 32 * (N * (D + T) + predicted * (D + alpha_count * T)))
    return dataset.xp.arange(-(-count // size) * size, dtype=np.int32).reshape(-1, size)


def scale_weights(dataset: Dataset, times: Int[Array, "B N"]) -> Float[Array, "B N"]:
    """Return the weights of the rows when each is used this many times."""
    times = dataset.cast(times)
    return times if dataset.weights is None else times * dataset.get_weights()[None]


def refit_path(
    whole: Decomposition, weights: Float[Array, "B N"], atoms: PartitionMoments | None = None
) -> Fits:
    """Fit the path of `whole` again for each row of `weights`."""
    return _refit_path(whole.dataset.backend, whole, weights, atoms)


@functools.singledispatch
def _refit_path(
    backend: Backend, whole: Decomposition, weights: Array, atoms: PartitionMoments | None
) -> Fits:
    return backend.map(
        lambda own: _refit_one(whole.dataset.replace(weights=own), None, whole.alphas, atoms),
        weights,
    )


@_refit_path.register(NumpyBackend)
def _(
    backend: NumpyBackend, whole: Decomposition, weights: Array, atoms: PartitionMoments | None
) -> Fits:
    dataset, alphas = whole.dataset, whole.alphas
    if not dataset.is_wide and len(weights) > 1:
        widest = dataset.promote(
            tighten=bool(alphas.min() == 0) and dataset.options.dtype == FLOAT32
        )
        if (fits := _refit_as_batch(widest, weights, alphas)) is not None:
            return fits

    def refit_used_rows(own: Array) -> Fits:
        weighted, rows = dataset.replace(weights=own), np.flatnonzero(own)
        # A kernel of fewer rows is cheaper, but the QR fallback would compile for each size.
        if dataset.is_wide and whole.method is not Method.QR:
            return _refit_one(weighted.select_rows(rows), None, alphas, None)
        return _refit_one(weighted, CVSplits(RowSets.from_list([rows]), 0), alphas, atoms)

    return backend.map(refit_used_rows, weights)


def _refit_one(
    dataset: Dataset, cv_splits: CVSplits | None, alphas: Array, atoms: PartitionMoments | None
) -> Fits:
    def build(dataset: Dataset) -> Formulation:
        if atoms is None:
            return build_formulation(dataset, cv_splits)
        return PrimalForm(
            dataset, cv_splits, atoms.merge_sets(dataset, [np.flatnonzero(dataset.get_weights())])
        )

    if len(alphas) == 1:
        fit = solve_with_fallback(build(dataset), alphas, build)[0]
        return Fits(fit.factorization.x, fit.factorization.y, fit.coef[None])
    decomposition = factorize_with_fallback(build(dataset), alphas, rebuild=build)
    return index_tree(Fits.from_decomposition(decomposition, decomposition.alphas), 0)


def _refit_as_batch(dataset: Dataset, weights: Array, alphas: Array) -> Fits | None:
    """The Gram method as one NumPy batch, or None if it is not accurate enough for every fit."""
    rows = dataset.take(dataset.get_all_rows().index)
    moments = compute_reweighted_moments(rows, dataset.cast(weights))
    factorization, xx, xy = build_normal_equations(moments, dataset.options)
    with threads.limit_factorization_threads(xx.shape[-1]):
        spectrum = decompose(xx, xy, factorization.xx == 0)
    if not spectrum.estimate_relative_error(alphas.min()) <= dataset.options.tolerance:
        return None
    values = spectrum.values[:, :, None, None] + alphas[:, None]
    solution = divide(spectrum.targets[:, :, None], values)
    flat = factorization._replace(spectrum=spectrum).basis @ solution.reshape(*xy.shape[:2], -1)
    return Fits(factorization.x, factorization.y, flat.reshape(solution.shape).swapaxes(1, 2))
