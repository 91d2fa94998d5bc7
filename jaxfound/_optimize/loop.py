"""The one loop behind `minimize`, `gradient_descent` and `sgd`."""

from __future__ import annotations

__lazy_modules__ = ["optax"]

import contextlib
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Float, Int

from jaxfound._backend.arrays import index_tree, where_tree
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.memory import require_memory
from jaxfound._backend.traced import STAGED
from jaxfound._backend.types import Array, PyTree, Scalar
from jaxfound._backend.values import if_concrete
from jaxfound._data.folds import require_count
from jaxfound._data.progress import make_progress_bar
from jaxfound._data.results import record
from jaxfound._data.validation import as_non_negative
from jaxfound._errors import ConvergenceWarning, Status, warn

_DIVERGED_GROWTH = 100
"""A run that ends this many times worse than it began has diverged."""
_STALLED_ROUNDS = 30


@record
class History:
    """The course of a run. Entry 0 is the start, and entry k the state after k steps.

    Under a transform the length is fixed by the step limit, and the last state is repeated.

    Attributes:
        loss: The objective.
        validation_loss: With validation, its loss. Otherwise None.
        iterates: With `return_iterates`, the parameters, stacked. Otherwise None.
    """

    loss: Float[Array, " steps+1"]
    validation_loss: Float[Array, " steps+1"] | None
    iterates: PyTree


@record
class MinimizeResult:
    """The end of a run.

    Attributes:
        params: The parameters reached. With validation, those of least validation loss.
        loss: The objective at `params`.
        steps: The number of steps taken.
        status: A `Status`.
        history: The losses along the way.
    """

    params: PyTree
    loss: Float[Array, ""]
    steps: Int[Array, ""]
    status: Int[Array, ""]
    history: History


class Limits(NamedTuple):
    """When a run ends, and what it records. Compiled code is specialised on these."""

    rounds: int
    tolerance: float | None
    patience: int
    return_iterates: bool
    report: Callable[[Array], object] | None = None

    @staticmethod
    def of(
        name: str, rounds: int, tolerance: float | None, patience: int, iterates: bool
    ) -> Limits:
        require_count(rounds, name, 1)
        require_count(patience, "patience", 1)
        if tolerance is not None:
            tolerance = float(as_non_negative(tolerance, "tolerance"))
        return Limits(int(rounds), tolerance, int(patience), bool(iterates))


class Point(NamedTuple):
    params: PyTree
    loss: Float[jax.Array, ""]
    gradient: PyTree


class Stepper(NamedTuple):
    """`advance(point, memory, k)` gives the parameters and the memory after round k."""

    memory: PyTree
    advance: Callable[[Point, PyTree, jax.Array], tuple[PyTree, PyTree]]
    monotone: bool = False
    """Whether any rise in the loss proves divergence."""
    may_stall: bool = False
    """Whether to give up when the loss stops falling."""
    uses_gradient: bool = True
    """Whether `advance` reads the point's. Otherwise only a test of convergence needs it."""


class _State(NamedTuple):
    point: Point
    memory: PyTree
    status: Int[Array, ""]
    steps: Int[Array, ""]
    monitored: Float[Array, ""]
    """The validation loss if there is one, otherwise the loss."""
    least_monitored: Float[Array, ""]
    stalled_rounds: Int[Array, ""]
    best: tuple[PyTree, Float[Array, ""]] | None


def make_full_batch_method(
    objective: Callable, optimizer: optax.GradientTransformation, params: PyTree
) -> Stepper:
    """A step of any optax optimiser per round."""
    optimizer = optax.with_extra_args_support(optimizer)

    def advance(point: Point, memory: PyTree, _: jax.Array) -> tuple[PyTree, PyTree]:
        extras = {"value": point.loss, "grad": point.gradient, "value_fn": objective}
        updates, memory = optimizer.update(point.gradient, memory, point.params, **extras)
        return optax.apply_updates(point.params, updates), memory

    return Stepper(optimizer.init(params), advance)


def descend(
    objective: Callable[[PyTree], jax.Array],
    params: PyTree,
    method: Stepper,
    distance: Callable[[Point, Point, Point], Scalar],
    validation: Callable[[PyTree], jax.Array] | None,
    limits: Limits,
) -> MinimizeResult:
    """Run until `distance(first, previous, point)` from the minimum is within the tolerance."""
    leaves = jax.tree.leaves(params)
    precision = max(jnp.finfo(leaf.dtype).eps for leaf in leaves)
    tolerance = limits.tolerance
    if tolerance is None:
        tolerance = 1e-9 if precision < 1e-9 else 1e-5
    row_bytes = 16 + limits.return_iterates * sum(leaf.nbytes for leaf in leaves)
    require_memory(limits.rounds * row_bytes, "The history", "take fewer steps")

    def visit(params: PyTree) -> tuple[Point, Array]:
        if method.uses_gradient or tolerance:
            point = Point(params, *jax.value_and_grad(objective)(params))
        else:
            point = Point(params, objective(params), None)
        return point, point.loss if validation is None else validation(params)

    def step(old: _State, k: jax.Array) -> _State:
        params, memory = method.advance(old.point, old.memory, k)
        point, monitored = visit(params)
        improved = monitored < old.least_monitored
        stalled_rounds = jnp.where(improved, 0, old.stalled_rounds + 1)
        endings = {
            Status.DIVERGED: ~_is_finite(point.loss, params),
            Status.OK: distance(*stop_gradient((first, old.point, point))) < tolerance,
            Status.STOPPED_EARLY: (validation is not None) & (stalled_rounds >= limits.patience),
        }
        status = jnp.select(list(endings.values()), [*map(jnp.int32, endings)], old.status)
        if limits.report is not None:
            _report(limits, k + 1)
        best = old.best and where_tree(improved, (params, point.loss), old.best)
        least = jnp.where(improved, monitored, old.least_monitored)
        return _State(point, memory, status, k + 1, monitored, least, stalled_rounds, best)

    def is_done(state: _State) -> Array:
        stalled = (method.may_stall and tolerance > 0) & (state.stalled_rounds >= _STALLED_ROUNDS)
        return (state.status != Status.NOT_CONVERGED) | (stalled & (validation is None))

    def observe(state: _State) -> History:
        iterate = state.point.params if limits.return_iterates else None
        return History(state.point.loss, None if validation is None else state.monitored, iterate)

    first, monitored = visit(params)
    status = jnp.int32(jnp.where(_is_finite(first, monitored), Status.NOT_CONVERGED, Status.FAILED))
    best, zero = None if validation is None else (params, first.loss), jnp.int32(0)
    start = _State(first, method.memory, status, zero, monitored, monitored, zero, best)
    end, rest = _scan_until(is_done, step, start, limits.rounds, observe)
    history = jax.tree.map(lambda a, b: jnp.concatenate([a[None], b]), observe(start), rest)

    diverged = end.point.loss > first.loss + _DIVERGED_GROWTH * abs(first.loss)
    if method.monotone:
        diverged |= end.point.loss > history.loss.min() + precision**0.5 * first.loss
    status = jnp.where(diverged & (end.status != Status.OK), jnp.int32(Status.DIVERGED), end.status)
    if validation is not None:  # the answer is then an earlier point than the minimum
        passed_best = (status == Status.OK) & (end.monitored > end.least_monitored)
        status = jnp.where(passed_best, jnp.int32(Status.STOPPED_EARLY), status)
    usable = (status != Status.DIVERGED) & (status != Status.FAILED)
    answer = end.best or (end.point.params, end.point.loss)
    params, loss = jax.tree.map(lambda leaf: leaf * jnp.where(usable, 1, jnp.nan), answer)
    return MinimizeResult(params, loss, end.steps, status, history)


def _scan_until(
    is_done: Callable[[_State], Array],
    step: Callable[[_State, jax.Array], _State],
    state: _State,
    length: int,
    observe: Callable[[_State], History],
) -> tuple[_State, History]:
    """`lax.scan` of `step(state, k)` that is a no-op once `is_done`. Stacks `observe(state)`.

    Under `vmap`, a member that is done keeps its state while the others continue.
    """

    def body(state: _State, k: jax.Array) -> tuple[_State, History]:
        running = ~is_done(state)
        moved = STAGED.cond(
            running, lambda: where_tree(running, step(state, k), state), lambda: state
        )
        return moved, observe(moved)

    return jax.lax.scan(body, state, jax.lax.iota("int32", length))


def _is_finite(*trees: PyTree) -> Array:
    return jnp.stack([jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(trees)]).all()


def _report(limits: Limits, rounds: jax.Array) -> None:
    due = rounds % -(-limits.rounds // 200) == 0
    jax.lax.cond(due, lambda: jax.debug.callback(limits.report, rounds), lambda: None)  # type: ignore[arg-type]


@contextlib.contextmanager
def report_progress(limits: Limits, progress: bool, unit: str) -> Iterator[Limits]:
    """These limits, with a progress bar if `progress` is set."""
    if not progress:
        yield limits
        return
    with make_progress_bar(True, unit, limits.rounds) as bar:
        yield limits._replace(report=lambda rounds: bar.update(int(rounds) - bar.n))
        jax.effects_barrier()


def trim_history(history: History, steps: Array) -> History:
    """Without the repeats of the last state, where shapes are free."""
    count = if_concrete(int, steps)
    return history if count is None else index_tree(history, slice(count + 1))


def warn_unless_converged(result: PyTree, limits: Limits, remedy: str) -> None:
    if result.status == Status.NOT_CONVERGED and limits.tolerance != 0:
        before, last = np.asarray(result.history.loss)[-2:]
        warn(
            f"The run has not converged: its last step took the loss from {before:.9g} to "
            f"{last:.9g}. {remedy} For a fixed number of steps without this check, pass "
            "tolerance=0.",
            ConvergenceWarning,
        )
