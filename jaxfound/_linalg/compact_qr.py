"""The QR fallback of a traced float32 fit of tall data, as a small float64 program.

float64 has nine digits to spare for such data. So one QR factorization of the uncentred rows
[1 X Y] replaces the exact centres, row ordering and graded SVD that float64 data need.
"""

from __future__ import annotations

import functools

import jax.numpy as jnp
from jaxtyping import Float

from jaxfound._backend.arrays import (
    absolute,
    compute_weighted_mean,
    index_tree,
    sum_weighted_squares,
)
from jaxfound._backend.types import Array, Scalar
from jaxfound._data.dataset import Dataset, Options
from jaxfound._data.splits import CVSplits
from jaxfound._linalg.design import compute_column_scales
from jaxfound._linalg.moments.centre import Centre
from jaxfound._linalg.moments.qr_factors import accumulate_qr_factors, triangularize
from jaxfound._linalg.normal_equations import estimate_split_noise
from jaxfound._linalg.spectrum import RidgeFactorization
from jaxfound._linalg.unpenalised import decompose_qr_factor

_CONSTANT_COLUMN_RATIO = 1e-13
"""A centred column this small beside its mean is rounding: float32 data cannot vary so little."""


def factorize_compactly(
    dataset: Dataset, cv_splits: CVSplits, scales: tuple, sizes: tuple[int, Scalar]
) -> RidgeFactorization:
    """Return the factorizations of each split and then of all rows, stacked.

    `sizes` is the number of rows and the resolution of X.
    """
    factors, options = accumulate_qr_factors(dataset, cv_splits.cells, None), dataset.options
    weights, Y = dataset.get_weights(), dataset.cast(dataset.Y)
    mean = compute_weighted_mean(Y, weights) * options.fit_intercept
    yy = sum_weighted_squares(jnp.where(weights[:, None] > 0, Y - mean[None], 0), weights)
    factorize = functools.partial(_factorize, options, scales, sizes, yy)
    if len(factors) == 1:
        return index_tree(factorize(factors[0]), None)

    def factorize_split(included: Array) -> RidgeFactorization:
        rows = jnp.where(included[:, None, None], factors, 0).reshape(-1, factors.shape[2])
        return factorize(triangularize(rows, factors.shape[1]))

    return dataset.backend.map(factorize_split, cv_splits.get_training_cells())


def _factorize(
    options: Options, scales: tuple, sizes: tuple, yy: Array, factor: Float[Array, "1+D 1+D+T"]
) -> RidgeFactorization:
    """`yy` is that of all rows for every split: only the factorization of all rows uses it."""
    D, weight, offsets = len(factor) - 1, factor[0, 0] ** 2, absolute(factor[0, 1:])
    means, centred = factor[0, 1:] / factor[0, 0], factor[1:, 1:]
    squares = (centred**2).sum(0)
    varies = squares > (_CONSTANT_COLUMN_RATIO * offsets) ** 2
    centred, squares = centred * varies, squares * varies
    scale = compute_column_scales(options, squares[:D], weight, *scales)
    if not options.fit_intercept:
        centred, squares, means = triangularize(factor[:, 1:], D), squares + offsets**2, 0 * means
    scale = jnp.ones(D, factor.dtype) if scale is None else scale
    norms = jnp.sqrt(squares[:D]) / scale
    noises = estimate_split_noise(options, norms, offsets[:D] / scale, *sizes)
    scaled = centred / jnp.pad(scale, (0, len(yy)), constant_values=1)[None]
    spectrum = decompose_qr_factor(scaled, norms, *noises, options)
    x, y = (Centre(part, jnp.zeros_like(part)) for part in jnp.split(means, [D]))
    return RidgeFactorization(spectrum, x, y, scale, weight, norms**2, yy)
