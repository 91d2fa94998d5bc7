"""Huber and quantile regression, solved to their optimum."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfound._backend.arrays import get_namespace, invalidate_unless, outer
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.base import Backend
from jaxfound._backend.concrete import NUMPY, NumpyBackend
from jaxfound._backend.memory import require_memory
from jaxfound._backend.types import Array, ArrayLike, MatrixLike, Scalar
from jaxfound._backend.values import as_array, if_concrete, transfer_to_host
from jaxfound._data.dataset import Dataset, get_working_dtype
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.model import LinearModel
from jaxfound._data.results import Role, field, record
from jaxfound._data.validation import as_alpha, as_between, as_non_negative
from jaxfound._errors import ConvergenceWarning, Status, warn
from jaxfound._linalg.whitening import Whitening, solve_whitening
from jaxfound._models.robust.huber_newton import solve_by_newton
from jaxfound._optimize import interior_point as interior
from jaxfound._optimize.screening import solve_screened


@record
class RobustResult(LinearModel):
    """A Huber or quantile fit. A 2-D y gives each field a last axis of targets.

    Attributes:
        scale: Huber's σ; rows with residuals beyond `epsilon * scale` count as outliers. None for
            quantiles.
        steps: The number of Newton steps taken.
        status: A `Status`.
    """

    scale: Float[Array, "*T"] | None
    steps: Int[Array, "*T"]
    status: Int[Array, "*T"] = field(Role.STATUS, default=Status.OK)


def huber_regression(
    X: MatrixLike,
    y: ArrayLike,
    *,
    epsilon: Scalar = 1.35,
    alpha: ArrayLike = 0.0,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
) -> RobustResult:
    """Minimise Σ wₙ σ (1 + H(eₙ/σ)) + alpha Σ coefⱼ² over the model and the scale σ.

    H(z) is z² up to |z| = `epsilon` and continues in a straight line. This is the objective of
    scikit-learn's `HuberRegressor`. The other arguments are those of `ridge`.
    """
    inputs = ValidatedInputs.validate(X, y, sample_weight, fit_intercept)
    limit = as_between(epsilon, "epsilon", 0)
    return _fit(
        inputs, as_alpha(alpha, inputs.y, inputs.target_names), (-limit, limit), with_scale=True
    )


def quantile_regression(
    X: MatrixLike,
    y: ArrayLike,
    q: Scalar = 0.5,
    *,
    alpha: ArrayLike = 0.0,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
) -> RobustResult:
    """Minimise Σ wₙ max(q eₙ, (q − 1) eₙ) + (alpha / 2) Σ coefⱼ², for 0 < q < 1.

    If several fits are equally good, the result lies among them, not at an extreme. The other
    arguments are those of `ridge`.
    """
    inputs, q = (
        ValidatedInputs.validate(X, y, sample_weight, fit_intercept),
        as_between(q, "q", 0, 1),
    )
    return _fit(
        inputs, as_alpha(alpha, inputs.y, inputs.target_names), (q - 1, q), with_scale=False
    )


def l1_quantile_regression(
    X: MatrixLike,
    y: ArrayLike,
    q: Scalar,
    penalty: Scalar,
    sample_weight: ArrayLike | None,
    fit_intercept: bool,
) -> RobustResult:
    """`quantile_regression` of one target on host data, plus `penalty` Σ |coefⱼ|.

    The losses of a residual and of its negative add up to its size, so the penalty is two more rows
    for each column. They have no intercept, which therefore becomes a column.
    """
    if not (penalty := float(as_non_negative(penalty, "alpha"))):
        return quantile_regression(
            X, y, q, sample_weight=sample_weight, fit_intercept=fit_intercept
        )
    inputs = ValidatedInputs.validate(X, y, sample_weight, fit_intercept).drop_zero_weight_rows()
    inputs.require_finite()
    (N, D), dtype = inputs.X.shape, get_working_dtype(inputs.X, inputs.y)
    require_memory(32 * (N + 2 * D) * D, "The rows and their penalties", "use alpha=0")
    X, y = np.asarray(inputs.X, np.float64), np.asarray(inputs.y, np.float64)
    x_origin, y_origin = (np.median(a[:: 1 + N // 1000], 0) * fit_intercept for a in (X, y))
    rows = np.c_[
        np.r_[X - x_origin, np.eye(D), -np.eye(D)], (np.arange(N + 2 * D) < N) * fit_intercept
    ]
    weights = np.r_[
        np.ones(N) if inputs.weights is None else inputs.weights, np.full(2 * D, penalty)
    ]
    targets = np.pad(y - y_origin, (0, 2 * D))
    fit = quantile_regression(rows, targets, q, sample_weight=weights, fit_intercept=False)
    # An interior point only comes within rounding of the zeros that the penalty makes.
    effects = abs(fit.coef[:-1]) * abs(rows[:N, :D]).max(0)
    coef = np.where(
        effects > 1e-11 * (np.median(abs(targets[:N])) or abs(targets).mean()), fit.coef[:-1], 0
    )
    intercept = fit.coef[-1] + y_origin - x_origin @ coef
    return inputs.attach_names(
        RobustResult(coef.astype(dtype), dtype.type(intercept), None, fit.steps, fit.status)
    )


class _Problem(NamedTuple):
    dataset: Dataset
    """Of whitened X, y minus `origin`, and weights of mean 1."""
    origin: Float[Array, " T"]
    penalties: Float[Array, "T r"]
    bounds: tuple[Array, Array]
    """On the slope of the loss."""


class _Fits(NamedTuple):
    """For whitened X."""

    coef: Float[Array, "T r"]
    intercept: Float[Array, " T"]
    scale: Float[Array, " T"]
    steps: Int[Array, " T"]
    converged: Bool[Array, " T"]


def _fit(inputs: ValidatedInputs, alpha: Array, bounds: tuple, *, with_scale: bool) -> RobustResult:
    result = inputs.drop_zero_weight_rows().run(
        _solve, alpha, jax.tree.map(as_array, bounds), with_scale
    )
    if if_concrete(
        lambda status: (transfer_to_host(status) == Status.NOT_CONVERGED).any(), result.status
    ):
        message = "The fit has not converged; look for extreme values in X, y and the weights."
        warn(message, ConvergenceWarning)
    return result


def _solve(dataset: Dataset, alpha: Array, bounds: tuple, with_scale: bool) -> RobustResult:
    dataset, backend = dataset.promote(tighten=True), dataset.backend
    white = solve_whitening(dataset, np.zeros(1))
    Y, weights, *fields = backend.run(_normalize, dataset, white, alpha, bounds)
    options = dataclasses.replace(dataset.options, shards=None)
    problem = _Problem(type(dataset)(white.coordinates, Y, weights, backend, options), *fields)

    def try_newton() -> _Fits | None:
        fits = backend.run(_run_newton, problem)
        return fits if transfer_to_host(fits.converged).all() else None

    fits = backend.call_if_concrete(try_newton) if with_scale else None
    fits = fits or _run_interior_point(backend, problem, with_scale)
    return backend.run(_restore, white, problem.origin, problem.bounds, fits, with_scale)


def _normalize(dataset: Dataset, white: Whitening, alpha: Array, bounds: tuple) -> tuple:
    """Return Y, the weights, and the other fields of a `_Problem`."""
    Y, weights = dataset.cast(dataset.Y), dataset.get_weights()
    # The median, unlike the mean, keeps the digits of y beside a huge outlier.
    origin = stop_gradient(dataset.xp.median(Y, axis=0)) * dataset.options.fit_intercept
    origin = invalidate_unless(dataset.xp.isfinite(Y).all(), origin)
    alphas = dataset.xp.broadcast_to(dataset.cast(alpha) / weights.mean(), Y.shape[1:])
    penalties = outer(alphas, white.penalty_weights)
    return (
        Y - origin[None],
        weights / weights.mean(),
        origin,
        penalties,
        jax.tree.map(dataset.cast, bounds),
    )


def _restore(
    white: Whitening, origin: Array, bounds: tuple, fits: _Fits, with_scale: bool
) -> RobustResult:
    xp = get_namespace(fits.coef)
    model = invalidate_unless(
        (bounds[0] < 0) & (bounds[1] > 0), LinearModel(fits.coef.T, fits.intercept + origin)
    )
    status = xp.where(fits.converged, np.int32(Status.OK), np.int32(Status.NOT_CONVERGED))
    return RobustResult(
        *white.restore(model), fits.scale if with_scale else None, fits.steps, status
    )


def _run_newton(problem: _Problem) -> _Fits:
    dataset = problem.dataset

    def fit_target(item: tuple[Array, Array]) -> _Fits:
        return _Fits(
            *solve_by_newton(dataset.replace(Y=item[0][:, None]), item[1], problem.bounds[1])
        )

    return dataset.backend.map(fit_target, (dataset.Y.T, problem.penalties))


@functools.singledispatch
def _run_interior_point(backend: Backend, problem: _Problem, with_scale: bool) -> _Fits:
    return backend.run_in_xla(_map_programs, problem, interior.solve_with_tangents, with_scale)


@_run_interior_point.register(NumpyBackend)
def _(backend: NumpyBackend, problem: _Problem, with_scale: bool) -> _Fits:
    N, T = problem.dataset.Y.shape
    if N < 2000 and T > 200:  # many small programs repay their compilation
        return _run_interior_point.dispatch(Backend)(backend, problem, with_scale)
    return _map_programs(problem, _solve_on_host, with_scale)


def _solve_on_host(with_scale: bool, program: interior.Program) -> interior.Solution:
    return interior.follow_path(NUMPY, True, program) if with_scale else solve_screened(program)


def _map_programs(problem: _Problem, solve: Callable, with_scale: bool) -> _Fits:
    dataset, xp, weights = problem.dataset, problem.dataset.xp, problem.dataset.get_weights()
    Z = xp.pad(dataset.X, ((0, 0), (0, 1)), constant_values=dataset.options.fit_intercept)
    Z *= weights[:, None]

    def fit_target(item: tuple[Array, Array]) -> _Fits:
        program = interior.Program(
            Z, weights * item[0], weights, xp.pad(item[1], (0, 1)), *problem.bounds
        )
        point, steps, converged = solve(with_scale, program)
        return _Fits(
            point.theta[:-1], point.theta[-1], point.multipliers[2].sum(), steps, converged
        )

    return dataset.backend.map(fit_target, (dataset.Y.T, problem.penalties))
