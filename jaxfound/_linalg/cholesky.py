"""Solve for a single alpha by Cholesky, which is a tenth of the work of an eigendecomposition."""

from __future__ import annotations

import functools
from typing import NamedTuple, cast

import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import absolute, add_to_diagonal, diagonal, get_namespace
from jaxfound._backend.autodiff import attach_tangent, stop_gradient
from jaxfound._backend.linalg import CholeskyFactor, factorize_cholesky
from jaxfound._backend.types import Array, Flag, Scalar
from jaxfound._data.dataset import FLOAT64, Dataset
from jaxfound._errors import NotFiniteError
from jaxfound._linalg.dependencies import compute_null_basis
from jaxfound._linalg.dual import DualForm
from jaxfound._linalg.dual_equations import build_dual_equations
from jaxfound._linalg.formulation import Formulation
from jaxfound._linalg.primal import PrimalForm
from jaxfound._linalg.range_checks import detect_range_error
from jaxfound._linalg.refinement import is_refinement_cheap, refine_fit, refine_if
from jaxfound._linalg.spectrum import RidgeFactorization, estimate_gram_error, shift_null_space

_PROBE_COUNT = 3


class SingleFit(NamedTuple):
    factorization: RidgeFactorization
    """It has no spectrum."""
    coef: Float[Array, "D T"]
    intercept: Float[Array, " T"]


class _Inverse(NamedTuple):
    """The inverse of a matrix, by the Cholesky factor of its equilibrated form."""

    factor: CholeskyFactor
    scale: Float[Array, "r 1"]

    def apply(self, rhs: Float[Array, "r 1 T"]) -> Float[Array, "r 1 T"]:
        return (self.scale * self.factor.solve(self.scale * rhs[:, 0]))[:, None]


class _Attempt(NamedTuple):
    fit: SingleFit
    is_rejected: Flag
    is_out_of_range: Flag
    needs_refinement: Flag | None = None
    inverse: _Inverse | None = None


def try_cholesky(
    form: Formulation, alpha: Float[Array, " 1"], null: Array | None = None
) -> SingleFit | None:
    """Return the fit, or None if it is not accurate enough.

    Args:
        null: Combinations of the columns that are known to be 0 in every row.
    """
    dataset, backend = form.dataset, form.dataset.backend
    if isinstance(form, PrimalForm):
        attempt = backend.run(_solve_primal, form, alpha, null)
    else:
        attempt = backend.run(_solve_dual, cast("DualForm", form), alpha)
    (factorization, coef, intercept), is_widest = attempt.fit, dataset.options.dtype == FLOAT64
    if (accepted := backend.accept(attempt.is_rejected, (coef, intercept))) is not None:
        if attempt.needs_refinement is not None:
            fit = SingleFit(factorization, *accepted)  # NaN, if traced and rejected
            arguments = dataset.detach_tangents(), fit, alpha, attempt.inverse
            accepted = refine_if(backend, attempt.needs_refinement, accepted, _refine, *arguments)
        return SingleFit(factorization, *accepted)
    if is_widest and attempt.is_out_of_range:
        raise NotFiniteError
    if is_widest and null is None and isinstance(form, PrimalForm):
        null = form.find_dependencies(alpha)
        return None if null is None else try_cholesky(form, alpha, null)
    return None


def _refine(
    dataset: Dataset, fit: SingleFit, alpha: Array, inverse: _Inverse
) -> tuple[Array, Array]:
    coef, intercept = refine_fit(
        dataset, fit.factorization, fit.coef[:, None], alpha[None], inverse.apply
    )
    return coef[:, 0], intercept[0]


def _solve_primal(form: PrimalForm, alpha: Array, null: Array | None) -> _Attempt:
    dataset, xp, tolerance = form.dataset, form.dataset.xp, form.dataset.options.tolerance
    whole, matrix, rhs = form.build_whole_equations()
    if null is not None:  # the right side has no part along it, so any eigenvalue there will do
        sizes = whole.xx[null.any(1)]
        size = sizes.min() ** 0.5 * sizes.max() ** 0.5
        matrix = shift_null_space(matrix, None, compute_null_basis(null, whole), size)
    penalties = dataset.cast(alpha) * dataset.penalised
    if dataset.factors is not None:  # the columns were scaled by factors without derivatives
        penalties *= attach_tangent(xp.ones_like(penalties), form.get_relative_factors())
    solution, error, inverse = _solve(matrix, rhs, penalties, dataset.backend.differentiable)
    coef = solution / whole.scale[:, None]

    # The error is even across equilibrated columns, so largest for the one in the smallest units.
    sizes, scale, is_used = absolute(stop_gradient(solution)), inverse.scale, whole.xx[:, None] > 0
    worst = error * (sizes / scale).max(0) * xp.where(is_used, scale, 0).max()
    needs_refinement = (worst > tolerance * sizes.max(0)).any()
    is_out_of_range = detect_range_error(*stop_gradient((dataset, whole, alpha)))
    is_rejected = is_out_of_range | xp.logical_not(error <= tolerance)
    fit = SingleFit(whole, coef, whole.compute_intercept(coef))
    if dataset.options.compact:
        return _Attempt(fit, is_rejected | needs_refinement, is_out_of_range)
    needs_refinement |= is_refinement_cheap(dataset, 1) & (alpha[0] == 0)
    return _Attempt(fit, is_rejected, is_out_of_range, needs_refinement, inverse)


def _solve_dual(form: DualForm, alpha: Array) -> _Attempt:
    dataset, (whole, split) = form.dataset, form.whole_split
    whole, alpha = whole._replace(x=form.design.centre, xx=form.design.squares), dataset.cast(alpha)
    matrix, _, cancelled = build_dual_equations(form.kernel, split)
    size = stop_gradient(diagonal(matrix).mean())
    size = dataset.xp.where(size > 0, size, 1)
    matrix = shift_null_space(matrix, None, split.null, size)
    dual, error, _ = _solve(matrix, split.targets, alpha, dataset.backend.differentiable)
    coef = form.fit_free_columns(whole, form.combine_rows(dual[:, None]))[:, 0]
    is_accurate = error * (1 + cancelled / (size + alpha[0])) <= dataset.options.tolerance
    is_out_of_range = detect_range_error(*stop_gradient((dataset, whole, alpha)))
    fit = SingleFit(whole, coef, whole.compute_intercept(coef))
    return _Attempt(fit, is_out_of_range | ~is_accurate, is_out_of_range)


def _solve(
    matrix: Float[Array, "r r"], rhs: Float[Array, "r T"], penalties: Array, differentiable: bool
) -> tuple[Float[Array, "r T"], Scalar, _Inverse]:
    """Return the solution, its estimated relative error (NaN on failure), and the inverse.

    Rounding perturbs each entry of the equilibrated matrix by about eps, at random. So the error of
    a solution is about eps times the solution for a random right side.
    """
    xp, total = get_namespace(matrix), stop_gradient(diagonal(matrix) + penalties)
    scale = xp.where(total == 0, 1, total)[:, None] ** -0.5
    unit = scale * matrix
    unit *= scale.T
    unit = add_to_diagonal(unit, penalties * scale[:, 0] ** 2 + (total == 0))
    factor = factorize_cholesky(stop_gradient(unit), overwrite=True)
    sides = xp.concatenate([scale * rhs, _make_probes(len(matrix), matrix.dtype)], axis=1)
    solutions = factor.solve_with_tangents(unit, sides) if differentiable else factor.solve(sides)
    probes = stop_gradient(solutions[:, -_PROBE_COUNT:])
    # The pivots bound the inverse from below, in case every probe misses its largest direction.
    squares = (probes**2).sum(1) / _PROBE_COUNT + diagonal(factor.lower) ** -4
    error = estimate_gram_error(xp.sqrt(squares.sum()))
    return scale * solutions[:, :-_PROBE_COUNT], error, _Inverse(factor, scale)


@functools.lru_cache(8)
def _make_probes(size: int, dtype: np.dtype) -> np.ndarray:
    return np.random.default_rng(0).normal(size=(size, _PROBE_COUNT)).astype(dtype)
