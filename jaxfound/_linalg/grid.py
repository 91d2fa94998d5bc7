"""The default grid of penalties."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import divide, epsilon, get_namespace, matmul
from jaxfound._backend.types import Array, Flag, Scalar
from jaxfound._data.dataset import Dataset
from jaxfound._linalg.formulation import Formulation
from jaxfound._linalg.spectrum import RidgeFactorization

GRID_SIZE = 50
_MARGIN = 1e3
"""How far past the spectrum the grid reaches. Beyond that, shrinkage is all or nothing."""


def make_default_grid(
    form: Formulation, whole: RidgeFactorization, noise: Scalar | None = None
) -> Float[Array, " L"]:
    """Return log-spaced penalties that extend well past both ends of the spectrum.

    The best alpha is near σ²·rank/‖β‖², which is at least λmin·(rank/N)·(noise/signal). So the
    grid reaches lower when there are many rows, and lower still when the fit is nearly perfect.
    """
    dataset, xp, rows = form.dataset, form.dataset.xp, form.count_rows()
    smallest, largest, rank = get_spectrum_range(dataset, whole)
    noise = xp.maximum(
        compute_unexplained_share(dataset, whole, 0) if noise is None else noise, epsilon(largest)
    )
    noise = xp.where(leaves_residuals(dataset, rank, rows), noise, 1)
    low = xp.log(smallest) + xp.log(
        xp.maximum(rank, 1) / rows * xp.minimum(noise / 10, 1 / _MARGIN)
    )
    low = xp.maximum(low, float(np.log(np.finfo(largest.dtype).tiny * _MARGIN)))
    if dataset.options.source == "kernel":  # which has no fallback
        low = xp.maximum(low, xp.log(100 * whole.spectrum.eigenvalue_error.max()))
    high = xp.maximum(xp.log(largest * _MARGIN), low)
    return dataset.cast(xp.exp(low + (high - low) * dataset.cast(np.linspace(0, 1, GRID_SIZE))))


def leaves_residuals(dataset: Dataset, rank: Scalar, rows: Scalar) -> Flag:
    return rank + dataset.options.fit_intercept + len(dataset.options.free) < rows


def get_spectrum_range(dataset: Dataset, whole: RidgeFactorization) -> tuple[Array, Array, Array]:
    """Return the extreme eigenvalues and the rank, excluding the rounding noise of X."""
    xp, values = dataset.xp, whole.spectrum.values
    if whole.spectrum.penalised is not None:
        values = values * whole.spectrum.penalised
    finest = xp.where(whole.xx > 0, whole.xx, xp.inf).min()
    is_resolved = values > (8 * dataset.options.resolution) ** 2 * finest
    largest = xp.where(is_resolved.any(), values.max(), 1)
    return xp.where(is_resolved, values, largest).min(), largest, dataset.cast(is_resolved.sum())


def compute_unexplained_share(dataset: Dataset, whole: RidgeFactorization, alpha: Scalar) -> Array:
    """Return the unexplained fraction of training variance of the best-fitted target."""
    values, xp = whole.spectrum.values, get_namespace(whole.yy)
    kept = divide(values, whole.spectrum.shift(alpha))
    explained = kept * (2 - kept) if dataset.is_wide else divide(kept * (2 - kept), values)
    shares = 1 - divide(matmul(explained, whole.spectrum.targets**2), whole.yy)
    return xp.maximum(shares.min(), 0)
