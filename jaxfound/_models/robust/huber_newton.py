"""Huber's fit of concrete data by Newton's method, which is a few reweighted passes when it works.

It has no safeguard. The objective is convex, so a point that the steps settle on is the optimum;
if they do not settle, as when the scale is 0, the interior-point method takes over.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfound._backend import threads
from jaxfound._backend.arrays import absolute, epsilon, index_tree, matmul
from jaxfound._backend.base import Backend
from jaxfound._backend.types import Array, Flag, PyTree
from jaxfound._data.blockwise import to_dense
from jaxfound._data.dataset import Dataset
from jaxfound._linalg.moments.accumulate import accumulate_moments
from jaxfound._linalg.normal_equations import build_normal_equations

_MAX_STEPS = 50
_SLOW_RATE = 0.25
"""A step that shrinks less than this calls for a new Hessian."""
_MAX_STEP_LENGTH = 100
"""In units of the scale. A longer step means that the inliers do not determine the fit."""


class _State(NamedTuple):
    coef: Float[Array, " r"]
    intercept: Float[Array, ""]
    residuals: Float[Array, " N"]
    scale: Float[Array, ""]
    steps: Int[Array, ""]
    length: Float[Array, ""]
    """That of the last step, in units of the scale."""
    previous_length: Float[Array, ""]
    inlier_moments: tuple[Array, Array]


def solve_by_newton(dataset: Dataset, penalty: Float[Array, " r"], limit: Array) -> tuple:
    """For whitened X and one target, return the coefficients, the intercept, the scale, the number
    of steps, and whether they converged."""
    xp, backend, Z, weights = (
        dataset.xp,
        dataset.backend,
        to_dense(dataset.X),
        dataset.get_weights(),
    )
    eps = epsilon(penalty)

    def make_state(coef: Array, intercept: Array, *fields: PyTree) -> _State:
        e = dataset.Y[:, 0] - intercept - matmul(Z, coef)
        return _State(coef, intercept, e, _solve_scale(backend, e**2, weights, limit**2), *fields)

    def is_usable(state: _State) -> Flag:
        # The residuals of a closer fit are mostly rounding.
        return (state.length <= _MAX_STEP_LENGTH) & (
            state.scale > eps**0.4 * absolute(state.coef).max()
        )

    def step(state: _State) -> _State:
        coef, intercept, e, scale, count, length, previous_length, _ = state
        inliers = weights * (absolute(e) <= limit * scale)
        means, covariance = moments = backend.cond(
            (previous_length * _SLOW_RATE < length) & (length < 0.5),
            lambda: _compute_inlier_moments(dataset, e / scale, inliers),
            lambda: state.inlier_moments,
        )
        damping = xp.pad(scale * penalty / inliers.sum(), (0, 1)) + eps**0.75
        slopes = weights * xp.clip(e, -limit * scale, limit * scale)
        total = slopes.sum() * dataset.options.fit_intercept
        gradient = xp.pad(matmul(slopes, Z) - scale * penalty * coef, (0, 1)) - total * means
        with threads.limit_factorization_threads(len(means)):
            change = xp.linalg.solve(covariance + xp.diag(damping), gradient / inliers.sum())
        rise = total / inliers.sum() - matmul(means, change)
        moved = (xp.linalg.norm(change[:-1]) + abs(rise)) / scale
        return make_state(coef + change[:-1], intercept + rise, count + 1, moved, length, moments)

    # Unless inliers differ from other rows, they are white too. That also holds far from the
    # optimum, where the objective is nearly a cone and its true Hessian would overshoot.
    white = xp.zeros(len(penalty) + 1, penalty.dtype), xp.eye(len(penalty) + 1, dtype=penalty.dtype)
    lengths = dataset.cast(_MAX_STEP_LENGTH), dataset.cast(np.inf)
    start = make_state(xp.zeros_like(penalty), dataset.cast(0), xp.int32(0), *lengths, white)
    end = backend.repeat_until(
        lambda s: ~is_usable(s) | (s.length < eps**0.6), step, start, _MAX_STEPS
    )
    return end.coef, end.intercept, end.scale, end.steps, is_usable(end) & (end.length < eps**0.6)


def _compute_inlier_moments(
    dataset: Dataset, e: Float[Array, " N"], weights: Array
) -> tuple[Array, Array]:
    """Return the mean and covariance of [Z, e], which form the Hessian in model and scale."""
    inliers = dataset.replace(Y=e[:, None], weights=weights)
    moments = index_tree(accumulate_moments(inliers, dataset.get_all_rows()), 0)
    sums, zz, ze = build_normal_equations(moments, dataset.options)
    products = dataset.xp.block([[zz, ze], [ze.T, sums.yy[None]]])
    return dataset.xp.concatenate([sums.x.mean, sums.y.mean]), products / sums.weight


def _solve_scale(backend: Backend, squares: Array, weights: Array, limit: Array) -> Array:
    """Return the σ at which the mean of min(e², limit σ²) is σ², approached from above."""
    total, weighted = weights.sum(), weights * squares

    def improve(variance: Array) -> tuple[Array, Array]:
        outside = squares > limit * variance
        return variance, (weighted * ~outside).sum() / (total - limit * (weights * outside).sum())

    def is_done(pair: tuple[Array, Array]) -> Flag:
        return ~((pair[0] > 0) & (pair[1] < pair[0]))

    start = improve(weighted.sum() / total)
    return (
        backend.repeat_until(is_done, lambda pair: improve(pair[1]), start, len(squares))[0] ** 0.5
    )
