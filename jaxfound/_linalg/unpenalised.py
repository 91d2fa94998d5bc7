"""Columns with no penalty. They are fitted first, and ridge fits what they leave."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import (
    absolute,
    diagonal,
    divide,
    get_namespace,
    invalidate_unless,
    matmul,
)
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.types import Array
from jaxfound._data.dataset import FLOAT32, Options
from jaxfound._linalg.moments.qr_factors import update_qr_factor
from jaxfound._linalg.spectrum import Spectrum, decompose
from jaxfound._linalg.svd import (
    compute_column_norms,
    compute_ranked_svd,
    estimate_column_noise,
    estimate_svd_error,
)

_FLOAT32_MAX_CONDITION = 100


def decompose_with_free_columns(
    xx: Array, xy: Array, free: tuple[int, ...], decompose_rest: Callable = decompose
) -> Spectrum:
    """`decompose` for the primal equations, with no penalty on the `free` columns."""
    own, rest = _partition_columns(free, len(xx))
    inverse = divide(1, diagonal(xx)[own] ** 0.5)[:, None]
    unit = decompose(inverse * xx[own][:, own] * inverse.T, xy[own], inverse[:, 0] == 0)
    white = inverse * divide(unit.vectors, unit.values[None] ** 0.5)
    shared, explained = matmul(white.T, xx[own][:, rest]), matmul(white.T, xy[own])
    relative_error = divide(unit.eigenvalue_error, unit.values)
    left = decompose_rest(
        xx[rest][:, rest] - matmul(shared.T, shared),
        xy[rest] - matmul(shared.T, explained),
        diagonal(xx)[rest] == 0,
        cancelled=(divide(unit.values[-1], unit.values)[:, None] * shared**2).sum(),
    )
    first = Spectrum((unit.values > 0).astype(xx.dtype), white, explained, relative_error)
    return _join_spectra(first, shared, left, own, rest)


def decompose_qr_factor(
    factor: Float[Array, "D D+T"], norms: Array, noise: Array, free_noise: Array, options: Options
) -> Spectrum:
    """The same from a QR factor whose columns have these `norms`. `noise` decides the rank."""

    def decompose_square(square: Array, targets: Array, noise: Array) -> Spectrum:
        u, s, v, error = compute_ranked_svd(square, noise, options.compact)
        return Spectrum(s**2, v, s[:, None] * matmul(u.T, targets), error * (2 * s + error))

    D, n = len(factor), len(options.free)
    if not options.free:
        spectrum = decompose_square(factor[:, :D], factor[:, D:], noise)
    else:
        own, rest = _partition_columns(options.free, D)
        factor = update_qr_factor(factor[:, np.r_[own, rest, D : factor.shape[1]]])
        u, s, v, error = compute_ranked_svd(factor[:n, :n], free_noise[own], options.compact)
        rotated, is_kept = matmul(u.T, factor[:n, n:]), s[:, None] > 0
        shared, explained = jnp.split(rotated * is_kept, [D - n], axis=1)
        values = is_kept[:, 0].astype(s.dtype)
        first = Spectrum(values, divide(v, s[None]), explained, divide(2 * error, s))
        # A column inherits the noise of those that it is expressed in.
        inherited = matmul(noise[own], absolute(matmul(first.vectors, shared)))
        remainder = update_qr_factor(factor[n:, n:], rotated * ~is_kept)
        left = decompose_square(
            remainder[:, : D - n], remainder[:, D - n :], noise[rest] + inherited
        )
        spectrum = _join_spectra(first, shared, left, own, rest)
    if options.compact:  # the SVD's own error is the larger
        return spectrum
    error = estimate_svd_error(norms, jnp.sqrt(spectrum.values), spectrum.vectors)
    return spectrum._replace(eigenvalue_error=error)


def _partition_columns(free: tuple[int, ...], count: int) -> tuple[np.ndarray, np.ndarray]:
    return np.array(free), np.setdiff1d(np.arange(count), free)


def _join_spectra(
    first: Spectrum, shared: Array, left: Spectrum, own: np.ndarray, rest: np.ndarray
) -> Spectrum:
    """Return a basis that makes both the products and the penalty diagonal."""
    xp = get_namespace(shared)
    corrections = -matmul(first.vectors, matmul(shared, left.vectors))
    vectors = xp.block([[first.vectors, corrections], [xp.zeros_like(corrections.T), left.vectors]])
    values, targets, eigenvalue_error = (
        xp.concatenate([getattr(first, name), getattr(left, name)])
        for name in ("values", "targets", "eigenvalue_error")
    )
    penalised = (xp.arange(len(values)) >= len(own)).astype(values.dtype)
    return Spectrum(
        values, vectors[np.argsort(np.r_[own, rest])], targets, eigenvalue_error, penalised
    )


class Covariates(NamedTuple):
    """For the dual form: the free columns, in coordinates that are white on a split's rows."""

    coordinates: Float[Array, "N u"]
    """Of all rows. Those beyond the rank are 0."""
    basis: Float[Array, "n u"]
    """Those of the training rows, times the roots of their weights: orthonormal."""
    whitening: Float[Array, "u u"]


def whiten_covariates(
    columns: Float[Array, "N u"], means: Array, train: Array | None, roots: Array, resolution: float
) -> Covariates:
    """Whiten columns that are centred on the training rows.

    In float32, nearly dependent columns give NaN, so that the fit falls back to float64.
    """
    rows = roots[:, None] * (columns if train is None else columns[train])
    r = update_qr_factor(jnp.zeros((rows.shape[1],) * 2, rows.dtype), stop_gradient(rows))
    offsets = stop_gradient(jnp.linalg.norm(roots) * abs(means))
    norms = compute_column_norms(r)
    _, s, v, _ = compute_ranked_svd(r, estimate_column_noise(norms, offsets, len(rows), resolution))
    if rows.dtype == FLOAT32:
        sizes = compute_column_norms(norms[:, None] * v)
        is_accurate = (sizes <= _FLOAT32_MAX_CONDITION * s) | (s == 0)
        v = invalidate_unless(is_accurate.all() & ((s > 0).sum() == (norms > 0).sum()), v)
    # A second whitening restores what rounding took, and carries the derivatives.
    white = matmul(rows, divide(v, s[None]))
    lower = jnp.linalg.cholesky(matmul(white.T, white) + jnp.diag((s == 0).astype(s.dtype)))
    whitening = jax.scipy.linalg.solve_triangular(lower, divide(v, s[None]).T, lower=True).T
    return Covariates(matmul(columns, whitening), matmul(rows, whitening), whitening)
