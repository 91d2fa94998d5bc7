"""Leave-one-out residuals in closed form, with explicit refits where that form cancels."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import (
    contract,
    divide,
    epsilon,
    get_namespace,
    matmul,
    may_be_any,
    set_at,
)
from jaxfound._backend.autodiff import attach_tangent, stop_gradient
from jaxfound._backend.base import Backend, Method
from jaxfound._backend.concrete import ConcreteBackend
from jaxfound._backend.types import Array, Flag, Scalar
from jaxfound._backend.values import transfer_to_host
from jaxfound._data.dataset import Dataset, Rows
from jaxfound._data.splits import CVSplits, RowSets
from jaxfound._linalg.fallbacks import Decomposition, build_formulation, factorize_with_fallback
from jaxfound._linalg.spectrum import Alphas, RidgeFactorization, Spectrum, count_nulls
from jaxfound._models.ridge.residuals import Origin, compute_dual_errors, compute_split_errors

_REFIT_BATCH_SIZE = 8


def estimate_typical_amplification(dataset: Dataset) -> float:
    """Return the factor by which dividing by 1 − leverage raises a typical row's error, up to 2."""
    N, D = dataset.X.shape
    return 1.0 if dataset.is_wide else min(2.0, 1 + 4 * D / (N - D))


def compute_leave_one_out_errors(
    decomposition: Decomposition, alphas: Float[Array, "L *T"], origin: Origin
) -> Float[Array, "N L T"]:
    """`compute_split_errors` for the splits that each hold out one row."""
    backend = decomposition.dataset.backend
    closed = backend.run(_apply_closed_form, decomposition, alphas, origin)

    def correct() -> Array:
        return _correct_rows(backend, decomposition, alphas, origin, closed)

    return backend.fall_back(closed.has_inaccurate_rows, correct, closed.errors)


class _ClosedForm(NamedTuple):
    errors: Float[Array, "N L T"]
    amplification: Float[Array, " N"]
    """The factor by which each row multiplies the factorization's relative error."""
    inaccurate_count: Scalar
    has_inaccurate_rows: Flag


def _apply_closed_form(decomposition: Decomposition, alphas: Array, origin: Origin) -> _ClosedForm:
    dataset, alphas = decomposition.dataset, decomposition.dataset.cast_alphas(alphas)
    apply = _apply_dual_form if dataset.is_wide else _apply_primal_form
    errors, amplification = apply(decomposition, alphas, origin)
    error = decomposition.whole.spectrum.estimate_relative_error(stop_gradient(alphas).min())
    if decomposition.method is Method.QR:  # a refit has this error too, until a row amplifies it
        error = dataset.xp.minimum(error, dataset.options.tolerance / 100)
    amplification = stop_gradient(amplification)
    count = (amplification * error > dataset.options.tolerance).sum()
    return _ClosedForm(errors, amplification, count, count > 0)


@functools.singledispatch
def _correct_rows(
    backend: Backend,
    decomposition: Decomposition,
    alphas: Array,
    origin: Origin,
    closed: _ClosedForm,
) -> Float[Array, "N L T"]:
    """Refit the inaccurate rows, in batches of a fixed size as a traced program requires."""
    errors, amplification, count, _ = closed
    order, size = jnp.argsort(-amplification), min(len(errors), _REFIT_BATCH_SIZE)

    @jax.checkpoint
    def refit_batch(first: jax.Array) -> Array:
        return backend.cond(
            first < count,
            lambda: _refit_rows(decomposition, jnp.roll(order, -first), size, alphas, origin),
            lambda: jnp.zeros_like(errors[:size]),
        )

    exact = jax.lax.map(refit_batch, jnp.arange(0, len(errors), size)).reshape(
        -1, *errors.shape[1:]
    )
    rank = jnp.argsort(order)
    return jnp.where((rank < count)[:, None, None], exact[rank], errors)


@_correct_rows.register(ConcreteBackend)
def _(
    backend: Backend,
    decomposition: Decomposition,
    alphas: Array,
    origin: Origin,
    closed: _ClosedForm,
) -> Array:
    amplification, count = transfer_to_host(closed.amplification), int(closed.inaccurate_count)
    if count > _REFIT_BATCH_SIZE and decomposition.method is not Method.QR:
        grid = transfer_to_host(alphas).ravel()
        better = factorize_with_fallback(decomposition.form, grid, amplification.max())
        return compute_leave_one_out_errors(better, alphas, origin)
    order = np.argsort(-amplification)
    exact = _refit_rows(decomposition, order, count, alphas, origin)
    return backend.run(set_at, closed.errors, order[:count], exact)


def _refit_rows(
    decomposition: Decomposition, order: Array, count: int, alphas: Array, origin: Origin
) -> Float[Array, "count L T"]:
    """Hold out each of the first `count` rows of `order`, with the column scales of all rows."""
    dataset, other_count = decomposition.dataset, len(order) - count
    if dataset.options.standardize:
        roots = dataset.compute_factor_roots()
        roots = roots if dataset.is_wide else stop_gradient(roots)
        scale = decomposition.whole.scale if roots is None else decomposition.whole.scale / roots
        dataset = dataset.replace_options(standardize=False).replace(scale=scale)
    sizes = (1,) * count + (other_count,) * (other_count > 0)
    form = build_formulation(dataset, CVSplits(RowSets(order, sizes), count))
    refits = factorize_with_fallback(form, alphas.ravel())
    return dataset.backend.run(compute_split_errors, refits, alphas, origin)


def _apply_primal_form(
    decomposition: Decomposition, alphas: Alphas, origin: Origin
) -> tuple[Array, Array]:
    dataset, weights = decomposition.dataset, _estimate_leverage_error(decomposition, alphas)
    shared = decomposition.whole, dataset.options.fit_intercept, weights, alphas, origin
    return dataset.map_rows(_apply_to_rows, dataset.get_all_rows(), None, *shared)


def _estimate_leverage_error(decomposition: Decomposition, alphas: Alphas) -> Float[Array, " r"]:
    """Return the error of a leverage per squared coordinate, over the spectrum's relative error.

    The closed form has the error of a refit whose eigenvalues are as inaccurate. So a row loses
    digits only by its leverage in the inaccurate directions, and by the rounding of the rest.
    """
    spectrum, alpha = stop_gradient(decomposition.whole.spectrum), stop_gradient(alphas).min()
    filters = divide(1, spectrum.shift(alpha))
    if decomposition.method is Method.QR:
        return filters
    errors = spectrum.eigenvalue_error * filters + 8 * epsilon(filters) * len(filters) ** 0.5
    shares = divide(errors, spectrum.estimate_relative_error(alpha))
    return filters * decomposition.dataset.xp.minimum(shares, 1)


def _apply_to_rows(
    rows: Rows,
    _: None,
    whole: RidgeFactorization,
    fit_intercept: bool,
    leverage_error: Array,
    alphas: Alphas,
    origin: Origin,
) -> tuple[Float[Array, "n L T"], Float[Array, " n"]]:
    """Return e / (1 − leverage), and the factor by which that multiplies each row's error."""
    xp, spectrum, base = get_namespace(rows.X), whole.spectrum, fit_intercept / whole.weight
    coordinates, Y = matmul(whole.x.remove(rows.X), whole.basis), whole.y.remove(rows.Y)[:, None]
    fitted = contract(coordinates, spectrum.solve(alphas))
    leverage = spectrum.compute_quadratic(coordinates, alphas)
    leverage += base
    if may_be_any(rows.weights != 1):
        # A deleted row may lie so far out that its leverage overflows.
        leverage = rows.weights[:, None, None] * xp.nan_to_num(leverage)
    error = xp.nan_to_num(matmul(stop_gradient(coordinates) ** 2, leverage_error) + base)
    amplification = rows.weights * error / xp.maximum(1 - leverage.max((1, 2)), 0)
    if origin is None:
        fitted -= Y
        return divide(fitted, 1 - leverage), amplification
    offset = whole.y.remove(origin[None])[:, None]
    return _predict_without_own_row(fitted, Y, leverage) - offset, amplification


def _predict_without_own_row(fitted: Array, Y: Array, leverage: Array) -> Array:
    return divide(fitted - leverage * Y, 1 - leverage)


def _apply_dual_form(
    decomposition: Decomposition, alphas: Alphas, origin: Origin
) -> tuple[Array, Array]:
    dataset, form, whole = decomposition.dataset, decomposition.dual, decomposition.whole
    xp, Y, null = dataset.xp, dataset.cast(dataset.Y), form.whole_split[1].null
    errors, amplification = _compute_dual_residuals(whole.spectrum, form.roots, null, alphas)
    if origin is None:
        errors *= -1
    else:
        errors = _predict_dual(whole, form.roots, null, Y, errors, alphas)
        errors -= whole.y.remove(origin[None])[:, None]
    if not dataset.options.all_rows_weighted:  # a row of weight 0 is already left out of the fit
        unseen = compute_dual_errors(whole, Y if origin is None else origin[None], alphas)
        errors = xp.where(form.roots[:, None, None] > 0, errors, unseen)
    # The Gram method's error estimate already assumes the worst row.
    least = xp.ones_like(amplification)
    if dataset.options.free and null is not None:  # but not one that the free columns fit exactly
        least = 1 / xp.maximum(1 - (null**2).sum(1), epsilon(amplification) ** 2)
    return errors, xp.maximum(amplification, least) if decomposition.method is Method.QR else least


def _compute_dual_residuals(
    spectrum: Spectrum, roots: Array, null: Array | None, alphas: Alphas
) -> tuple[Float[Array, "N L T"], Float[Array, " N"]]:
    """Return (By)ₙ / Bₙₙ for B = (A + αI)⁻¹, and the factor on each row's rounding error."""
    xp, present, is_kept = get_namespace(roots), roots > 0, spectrum.values > 0
    vectors = spectrum.vectors * present[:, None]
    if null is not None:
        vectors -= matmul(null, matmul(null.T, vectors))

    # Null directions tie together the rows that depend on each other. In the other rows they hold
    # only rounding, which 1/α would magnify.
    noise = (
        30
        * spectrum.estimate_relative_error(0)
        * roots.max()
        / xp.where(present, roots, xp.inf).min()
    )
    tied = xp.linalg.norm(stop_gradient(vectors) * ~is_kept[None], axis=1) > xp.where(
        noise < 1e-3, noise, -1
    )
    tied &= is_kept.sum() + count_nulls(null) < present.sum()
    vectors *= is_kept[None] | tied[:, None]
    smallest = xp.where(is_kept, spectrum.values, xp.inf).min()
    if spectrum.matrix_tangent is None:  # for the tied rows, α = 0 is a limit
        alphas = xp.maximum(alphas, xp.where(is_kept.any(), smallest * epsilon(roots) ** 1.5, 0))
    diagonal = spectrum.compute_quadratic(vectors, alphas)
    residuals = divide(contract(vectors, spectrum.solve(alphas)), diagonal * roots[:, None, None])

    share = diagonal * (xp.where(tied, 0, smallest)[:, None, None] + alphas[None])
    return residuals, xp.where(present, roots.max() / (roots * share.min((1, 2))), 0)


def _predict_dual(
    whole: RidgeFactorization,
    roots: Array,
    null: Array | None,
    Y: Array,
    residuals: Array,
    alphas: Alphas,
) -> Float[Array, "N L T"]:
    """Return centred predictions, from the fit itself where it shrinks the target nearly to 0."""
    xp, Y, spectrum = get_namespace(Y), whole.y.remove(Y)[:, None], stop_gradient(whole.spectrum)
    kept = spectrum.values[:, None, None] * spectrum.compute_filters(alphas)
    fitted = divide(
        contract(spectrum.vectors, kept * spectrum.targets[:, None]), roots[:, None, None]
    )
    leverage = contract(spectrum.vectors**2, kept) + (
        0 if null is None else (null**2).sum(1)[:, None, None]
    )
    fitted += 0 if whole.baseline is None else whole.baseline[:, None]
    shrunk = (kept.max(0, keepdims=True) < 0.1) & (leverage < 0.5)
    return attach_tangent(
        xp.where(shrunk, _predict_without_own_row(fitted, Y, leverage), Y - residuals),
        Y - residuals,
    )
