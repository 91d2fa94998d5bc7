"""The normal equations of one split, and each method's way to decompose them."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import diagonal, get_namespace, index_tree
from jaxfound._backend.types import Array, PyTree, Scalar
from jaxfound._data.dataset import Options
from jaxfound._linalg.dependencies import compute_null_basis
from jaxfound._linalg.design import compute_column_scales
from jaxfound._linalg.graded import add_gram_error, decompose_graded
from jaxfound._linalg.moments.centre import pool_centres
from jaxfound._linalg.moments.moments import Moments, merge_cumulatively, merge_moments
from jaxfound._linalg.moments.qr_factors import merge_qr_factors_cumulatively, update_qr_factor
from jaxfound._linalg.spectrum import RidgeFactorization, Spectrum, decompose
from jaxfound._linalg.svd import compute_column_norms, estimate_column_noise
from jaxfound._linalg.unpenalised import decompose_qr_factor, decompose_with_free_columns


def build_normal_equations(
    train: Moments, options: Options, scale: Array | None = None, factor_roots: Array | None = None
) -> tuple[RidgeFactorization, Float[Array, "D D"], Float[Array, "D T"]]:
    """Return a factorization without its spectrum, and XᵀX and XᵀY of the centred, scaled rows."""
    xp = get_namespace(train.xx)
    x, y, (xx, xy, yy) = train.x, train.y, train[3:]
    scale = compute_column_scales(options, diagonal(xx), train.weight, scale, factor_roots)
    if not options.fit_intercept:
        x, y = x.zeroed(), y.zeroed()
        xx, xy, yy = train.recentre(x, y)
    if scale is None:
        scale = xp.ones_like(x.shift)
    else:
        scale = xp.broadcast_to(scale, x.shift.shape)
        xx, xy = xx / scale[..., None] / scale[..., None, :], xy / scale[..., None]
    return RidgeFactorization(None, x, y, scale, train.weight, diagonal(xx), yy), xx, xy  # type: ignore[arg-type]


class PrimalSplit(NamedTuple):
    """What a method may read about one split."""

    factorization: RidgeFactorization
    xx: Array
    xy: Array
    parts: Moments
    options: Options


type SplitMethod = Callable[[PrimalSplit, PyTree, PyTree], Spectrum]
"""Gives the spectrum of a split, from its own argument and one that all splits share."""


def factorize_split(
    method: SplitMethod, options: Options, common: tuple, item: tuple
) -> RidgeFactorization:
    """A split's training rows are either its own parts or the included cells."""
    (cells, scales, shared), (parts, included, own) = common, item
    if parts is not None:
        cells, included = parts, np.ones(len(parts.weight), bool)
    factorization, xx, xy = build_normal_equations(merge_moments(cells, included), options, *scales)
    spectrum = method(PrimalSplit(factorization, xx, xy, parts, options), own, shared)
    return factorization._replace(spectrum=spectrum)


def decompose_products(split: PrimalSplit, rank: Array | None, _: None) -> Spectrum:
    if split.options.free:
        return decompose_with_free_columns(split.xx, split.xy, split.options.free)
    return decompose(split.xx, split.xy, split.factorization.xx == 0, rank=rank)


def decompose_graded_products(split: PrimalSplit, rank: Array | None, known: tuple) -> Spectrum:
    (null, sizes), (factorization, xx, xy, _, options) = known, split
    if options.free:
        return add_gram_error(
            decompose_with_free_columns(xx, xy, options.free, decompose_graded), xx
        )
    empty, is_trusted = factorization.xx == 0, True
    if null is not None:
        # Beside a huge row of another fold, a real direction could pass for rounding.
        is_large = factorization.xx * factorization.scale**2 >= 1e-3 * sizes
        is_trusted, null = (
            is_large[null.any(1) & ~empty].all(),
            compute_null_basis(null, factorization),
        )
    spectrum = add_gram_error(decompose_graded(xx, xy, empty, null), xx, rank)
    return spectrum if is_trusted else spectrum._replace(eigenvalue_error=spectrum.values + np.inf)


def merge_training_parts(
    cells: Moments, factors: Array | None, split_count: int, is_partition: bool
) -> tuple[Moments, Array | None]:
    """Return per split the one or two parts that cover its training cells, with QR factors."""
    if not (is_partition and split_count):
        return index_tree((cells, factors), (slice(split_count, None), None))

    def accumulate(reverse: bool) -> tuple[tuple, tuple]:
        total, partial = merge_cumulatively(cells, reverse=reverse)
        if factors is None:
            return (total, None), (partial, None)
        merged = merge_qr_factors_cumulatively(factors, cells, partial, reverse=reverse)
        return (total, merged[0]), (partial, merged[1])

    def pair(total: Array, before: Array, after: Array) -> Array:
        last = jnp.stack([total, jnp.zeros_like(total)])[None]
        return jnp.concatenate([jnp.stack([before, after], axis=1)[:split_count], last])

    return jax.tree.map(pair, *accumulate(False), accumulate(True)[1])


def estimate_split_noise(
    options: Options, norms: Array, offsets: Array, row_count: Scalar, resolution: Scalar
) -> tuple[Array, Array]:
    """Estimate the columns' noise if penalised, and if free: those are always judged as stored."""
    penalised = estimate_column_noise(norms, offsets, row_count, resolution)
    if not options.free:
        return penalised, penalised
    return penalised, estimate_column_noise(norms, offsets, row_count, options.resolution)


def decompose_qr(split: PrimalSplit, factors: Array, sizes: Array) -> Spectrum:
    """`sizes` is the number of rows and the resolution of X."""
    (factorization, _, _, parts, options), D = split, len(split.xx)
    (x, x_gaps), (y, y_gaps) = (pool_centres(c, parts.weight) for c in (parts.x, parts.y))
    between = jnp.sqrt(parts.weight)[:, None] * jnp.concatenate([x_gaps, y_gaps], axis=1)
    means = jnp.sqrt(factorization.weight) * jnp.concatenate([x.mean, y.mean])[None]
    factor = update_qr_factor(*factors, between, *([] if options.fit_intercept else [means]))

    matrix = factor[:, :D] / factorization.scale[None]
    norms, offsets = compute_column_norms(matrix), abs(means[0, :D]) / factorization.scale
    noises = estimate_split_noise(options, norms, offsets, *sizes)
    return decompose_qr_factor(jnp.hstack([matrix, factor[:, D:]]), norms, *noises, options)


def attach_tangents(split: PrimalSplit, spectrum: Spectrum, factors: Array | None) -> Spectrum:
    return spectrum.attach_tangents(split.xx, split.xy, factors)


def project_targets(split: PrimalSplit, spectrum: Spectrum, _: None) -> Spectrum:
    return spectrum.project_targets(split.xy)
