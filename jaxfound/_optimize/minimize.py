"""Minimise any function of any pytree with any optax optimiser."""

from __future__ import annotations

__lazy_modules__ = ["optax"]

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from jax.flatten_util import ravel_pytree

from jaxfound._backend.select import run_in_caller_precision
from jaxfound._backend.types import Array, ArrayLike, PyTree
from jaxfound._backend.values import if_concrete
from jaxfound._data.validation import as_numbers
from jaxfound._errors import DivergenceError, InputError, Status
from jaxfound._optimize.loop import (
    Limits,
    MinimizeResult,
    Point,
    descend,
    make_full_batch_method,
    report_progress,
    trim_history,
    warn_unless_converged,
)
from jaxfound._optimize.step_sizes import estimate_largest_curvature


def minimize(
    objective: Callable[[PyTree], jax.Array],
    params: PyTree,
    optimizer: optax.GradientTransformation | None = None,
    *,
    steps: int = 1000,
    tolerance: float | None = None,
    validation: Callable[[PyTree], jax.Array] | None = None,
    patience: int = 10,
    return_iterates: bool = False,
    progress: bool = False,
) -> MinimizeResult:
    """Minimise `objective(params)`, with gradients from `jax.grad`.

    Args:
        objective: A JAX function of the parameters that returns one number.
        params: The starting point: any pytree of arrays.
        optimizer: optax.GradientTransformation | None optax optimiser. By default, L-BFGS.
        steps: The most steps to take.
        tolerance: The run has converged when the gradient is this small beside the first one or
            the loss, and the last step beside the parameters. By default 1e-9, or 1e-5 in float32.
            With 0 it takes every step and does not warn.
        validation: A function of the parameters. The run stops when it has not fallen for
            `patience` steps, and returns the parameters at which it was least.
        return_iterates: Whether `history` keeps the parameters of every step.
        progress: Whether to show a progress bar.

    Raises:
        DivergenceError: If the loss overflows, or ends a hundred times worse than it began.

    Warns:
        ConvergenceWarning: If the steps run out first.
    """
    limits = Limits.of("steps", steps, tolerance, patience, return_iterates)
    optimizer = optax.lbfgs() if optimizer is None else optimizer
    if not hasattr(optimizer, "update"):
        raise InputError(f"optimizer must be like optax.adam(0.01), not {optimizer!r}.")
    if not jax.tree.leaves(params):
        raise InputError("params holds no arrays; pass a starting point.")

    def run(limits: Limits, start: PyTree) -> MinimizeResult:
        method = make_full_batch_method(objective, optimizer, start)
        return descend(objective, start, method, _estimate_distance, validation, limits)

    def compute() -> MinimizeResult:
        start = jax.tree.map(_as_floats, params)
        with (
            jax.default_matmul_precision("highest"),
            report_progress(limits, progress, "step") as shown,
        ):
            # A new program each call: the objective may read variables that have since changed.
            result = jax.jit(lambda start: run(shown, start))(start)
            if if_concrete(int, result.status) == Status.DIVERGED:
                curvature = jax.jit(lambda start: estimate_largest_curvature(objective, start))(
                    start
                )
                raise DivergenceError(
                    f"The run diverged within {result.steps} steps; lower the learning rate. At "
                    f"the start, the largest stable step of plain descent is {2 / curvature:.3g}."
                )
        return result

    result = run_in_caller_precision(compute, params)
    if if_concrete(int, result.status) is None:
        return result
    if result.status == Status.FAILED:
        raise InputError(
            "The objective, its gradient or the validation loss is NaN or infinite at the "
            "starting point; check the data, or start elsewhere."
        )
    result = dataclasses.replace(result, history=trim_history(result.history, result.steps))
    warn_unless_converged(
        result, limits, "Take more steps, or bring the parameters to like scales."
    )
    return result


def _as_floats(leaf: ArrayLike) -> jax.Array:
    array = jnp.asarray(as_numbers(leaf, "params"))
    return array.astype(array.dtype if jnp.issubdtype(array.dtype, jnp.floating) else float)


def _estimate_distance(first: Point, previous: Point, point: Point) -> Array:
    start, before, params, initial, gradient = (
        ravel_pytree(tree)[0]
        for tree in (first.params, previous.params, point.params, first.gradient, point.gradient)
    )

    def ratio(top: Array, bottom: Array) -> Array:
        return jnp.where(top == 0, 0, jnp.abs(top / bottom))

    norm = jnp.linalg.norm
    moved = ratio(norm(params - before), norm(params) + norm(params - start))
    # For a start near the minimum, whose gradient cannot fall much further.
    beside_loss = ratio(gradient * jnp.maximum(jnp.abs(params), 1), point.loss)
    overall = jnp.minimum(ratio(norm(gradient), norm(initial)), beside_loss.max())
    # One steep direction can fill the first gradient, and hide that the others have not moved.
    each = jnp.minimum(ratio(gradient, 10 * initial), beside_loss).max()
    return jnp.stack(
        [moved, overall, jnp.minimum(each, ratio(point.loss, first.loss) ** 0.5)]
    ).max()
