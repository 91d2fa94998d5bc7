"""The compiled part of `gradient_descent` and `sgd`: choose a method and run the loop."""

from __future__ import annotations

__lazy_modules__ = ["optax"]

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree
from jaxtyping import Float, Int

from jaxfound import losses
from jaxfound._backend.arrays import epsilon
from jaxfound._backend.autodiff import differentiable_if, stop_gradient
from jaxfound._backend.types import Array, PyTree, Scalar
from jaxfound._data.model import LinearModel
from jaxfound._data.results import Role, field, record
from jaxfound._errors import Status
from jaxfound._linalg.whitening import Whitening
from jaxfound._models.descent.objective import (
    Data,
    Loss,
    Objective,
    Scales,
    compute_max_row_curvature,
    make_gradient_norm,
    precondition_objective,
)
from jaxfound._optimize.loop import (
    History,
    Limits,
    MinimizeResult,
    Point,
    Stepper,
    descend,
    make_full_batch_method,
)
from jaxfound._optimize.step_sizes import (
    Schedule,
    compute_batch_curvature,
    estimate_largest_curvature,
)
from jaxfound._optimize.stochastic import Sampling, make_sgd_method, make_svrg_method

_EPOCH_LENGTH = 3
"""The most that an epoch's steps add up to. More gains little, and adds noise."""


@record
class DescentResult(LinearModel):
    """The model that a descent reached.

    Attributes:
        loss: The penalised loss of this model.
        steps: The number of steps taken; for `sgd`, of epochs.
        history: The losses along the way. Its iterates are a stacked `LinearModel`.
        status: A `Status`.
    """

    loss: Float[Array, ""]
    steps: Int[Array, ""]
    history: History
    status: Int[Array, ""] = field(Role.STATUS, default=Status.OK)


class Job(NamedTuple):
    """The arrays of a fit."""

    data: Data
    alpha: Float[Array, "*T"]
    learning_rate: Scalar | Schedule | None
    init: LinearModel | None
    validation: Data | None
    key: PyTree = None
    whitening: Whitening | None = None


class DescentConfig(NamedTuple):
    """The settings that compiled code is specialised on."""

    loss: Loss
    fit_intercept: bool
    sampling: Sampling | None
    penalised: bool = True
    """False if the penalty is known to be 0, which XLA would still compute at each step."""


@functools.partial(jax.jit, static_argnums=(1, 2))
def solve(job: Job, config: DescentConfig, limits: Limits) -> DescentResult:
    with jax.default_matmul_precision("highest"):
        objective = _make_objective(job, config)
        run = _run_fixed_steps if job.whitening is None else _run_preconditioned
        objective, result = run(objective, job, config, limits)

    def restore(params: LinearModel) -> LinearModel:
        model = objective.model(params)
        return model if job.whitening is None else LinearModel(*job.whitening.restore(model))

    model, history = restore(result.params), result.history
    if history.iterates is not None:
        history = dataclasses.replace(history, iterates=jax.vmap(restore)(history.iterates))
    return DescentResult(
        model.coef, model.intercept, result.loss, result.steps, history, result.status
    )


def _make_objective(job: Job, config: DescentConfig) -> Objective:
    """With weights of mean 1, and a NaN penalty if traced values are out of range."""
    (X, y, weights), valid = job.data, (job.alpha >= 0).all()
    total = len(X) if weights is None else weights.sum()
    if weights is not None:
        valid &= (weights >= 0).all()
        # A blanked row is an update that does nothing, which SVRG must count and plain SGD not.
        weights = weights / total * ((weights > 0).sum() if job.whitening is None else len(X))
    penalty_weights = (
        jnp.ones_like(X[0]) if job.whitening is None else job.whitening.penalty_weights
    )
    alpha = jnp.broadcast_to(job.alpha, y.shape[1:]) * jnp.where(valid, 1, jnp.nan)
    penalty = jnp.outer(penalty_weights, alpha / total).reshape(-1, *alpha.shape)
    return Objective(
        config.loss, Data(X, y, weights), penalty, config.fit_intercept, config.penalised
    )


def _run_fixed_steps(
    objective: Objective, job: Job, config: DescentConfig, limits: Limits
) -> tuple[Objective, MinimizeResult]:
    start, optimizer = objective.flat(0), optax.sgd(job.learning_rate)
    if job.init is not None:
        start = LinearModel(job.init.coef, start.intercept + job.init.intercept)
    if config.sampling is None:
        monotone = config.loss is losses.mse and not callable(job.learning_rate)
        method = make_full_batch_method(objective, optimizer, start)._replace(monotone=monotone)
    else:
        sampling = _limit_batch_size(config.sampling, job)
        method = make_sgd_method(
            objective.evaluate_batch, objective.data, optimizer, start, sampling, job.key
        )
    return objective, _descend(objective, Scales.estimate(objective), start, method, job, limits)


def _run_preconditioned(
    live: Objective, job: Job, config: DescentConfig, limits: Limits
) -> tuple[Objective, MinimizeResult]:
    job, squared = stop_gradient(job), config.loss is losses.mse
    objective = _make_objective(job, config)
    scales, start = Scales.estimate(objective), objective.flat(0)
    if not squared:
        start = objective.flat(jnp.where(objective.ignores_coefficients(scales.level), 0, jnp.nan))
    objective = precondition_objective(objective, scales)

    if config.sampling is None:
        rate = 1.0 if job.validation is None else 0.1  # early stopping needs a path to stop on
        method = make_full_batch_method(
            objective, optax.sgd(rate) if squared else optax.lbfgs(), start
        )
    else:
        sampling, rows = _limit_batch_size(config.sampling, job), objective.data
        shrinkage = scales.curvature[None] / (scales.curvature[None] + objective.penalty)
        worst = compute_max_row_curvature(rows, shrinkage.reshape(len(shrinkage), -1).max(1), 2)
        step = 0.5 / compute_batch_curvature(1, worst, sampling.batch_size, len(rows.X))
        step = jnp.minimum(step, _EPOCH_LENGTH * sampling.batch_size / len(rows.X))
        guard = None if squared else objective
        method = make_svrg_method(objective.evaluate_batch, rows, step, sampling, job.key, guard)
    result = _descend(objective, scales, start, method._replace(may_stall=not squared), job, limits)

    live = dataclasses.replace(live, origin=objective.origin, scale=objective.scale)
    params = _attach_implicit_tangents(live, result.params, result.status == Status.OK)
    return live, dataclasses.replace(result, params=params, loss=live(params))


def _descend(
    objective: Objective,
    scales: Scales,
    start: LinearModel,
    method: Stepper,
    job: Job,
    limits: Limits,
) -> MinimizeResult:
    held, size = job.validation, make_gradient_norm(objective, scales)

    def distance(*points: Point) -> Scalar:
        return size(points[-1].gradient) if limits.tolerance != 0 else 1

    validation = held and (lambda params: objective.error(objective.model(params), held))
    return descend(objective, start, method, distance, validation, limits)


def _attach_implicit_tangents(
    objective: Objective, params: LinearModel, converged: Array
) -> LinearModel:
    """`params`, with the derivatives of the minimum rather than of the steps that led there."""

    def iterate(hessian_times: Callable, rhs: jax.Array) -> jax.Array:
        solution = jax.scipy.sparse.linalg.cg(hessian_times, rhs, tol=epsilon(rhs) ** 0.75)[0]
        return solution + 0 * rhs.sum()  # for a right side with NaN, cg returns 0

    # As one vector: JAX cannot transpose a solve whose right side is partly constant.
    flat, unravel = ravel_pytree(params)
    gradient = jax.grad(lambda flat: objective(unravel(flat)))
    solve_linear = functools.partial(jax.lax.custom_linear_solve, solve=iterate, symmetric=True)
    flat = jax.lax.custom_root(gradient, flat, lambda _, found: found, solve_linear)
    return unravel(jnp.asarray(differentiable_if(converged, flat)))


def _limit_batch_size(sampling: Sampling, job: Job) -> Sampling:
    return sampling._replace(batch_size=min(sampling.batch_size, len(job.data.X)))


@functools.partial(jax.jit, static_argnums=1)
def compute_max_stable_step(job: Job, config: DescentConfig) -> Scalar:
    """For the squared error."""
    objective = _make_objective(job, config._replace(loss=losses.mse))
    curvature, rows = estimate_largest_curvature(objective, objective.flat(0)), objective.data
    if config.sampling is not None:
        others = config.fit_intercept + objective.penalty.max()
        worst = compute_max_row_curvature(rows, jnp.ones_like(rows.X[0]), others)
        size = _limit_batch_size(config.sampling, job).batch_size
        return 2 / compute_batch_curvature(curvature, worst, size, len(rows.X))
    return 2 / curvature
