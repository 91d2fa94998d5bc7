"""Epochs of small random batches, as rounds of the loop."""

from __future__ import annotations

__lazy_modules__ = ["jax.experimental.xla_metadata", "optax"]

import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax.experimental.xla_metadata import set_xla_metadata
from jaxtyping import Int

from jaxfound._backend.arrays import epsilon, where_tree
from jaxfound._backend.types import Array, PyTree, Scalar
from jaxfound._optimize.loop import Point, Stepper

_GATHERED_ROWS = 2048
"""Rows fetched together, so that their cache misses overlap."""
_UNCHECKED = {"mode": "promise_in_bounds", "wrap_negative_indices": False}

type BatchLoss = Callable[[PyTree, PyTree], tuple[jax.Array, Scalar]]
"""Of the parameters and some rows: their mean loss, and their weight in units of a mean row's."""


class Sampling(NamedTuple):
    batch_size: int
    replace: bool
    average: bool
    one_kernel: bool
    """Whether to ask XLA for a CPU loop that does not dispatch each tiny operation by itself.
    That halves the time of a one-row step, but not every operation supports it."""


def make_sgd_method(
    loss: BatchLoss,
    rows: PyTree,
    optimizer: optax.GradientTransformation,
    params: PyTree,
    sampling: Sampling,
    key: jax.Array,
) -> Stepper:
    """The textbook iteration. With `average`, it reports the mean of the iterates."""
    per_epoch = -(-len(rows[0]) // sampling.batch_size)

    def update(state: tuple, batch: PyTree) -> tuple:
        params, memory, total = state
        gradient, weight = jax.grad(loss, has_aux=True)(params, batch)
        gradient = optax.tree.scale(weight / sampling.batch_size, gradient)
        updates, memory = optimizer.update(gradient, memory, params)
        params = optax.apply_updates(params, updates)
        return params, memory, optax.tree.add(total, params) if sampling.average else None

    def advance(point: Point, memory: PyTree, k: jax.Array) -> tuple[PyTree, PyTree]:
        total = optax.tree.zeros_like(params) if sampling.average else None
        last, memory, total = _run_epoch(update, (*memory, total), rows, sampling, key, k)
        if not sampling.average:
            return last, (last, memory)
        mean = jax.tree.map(lambda m, t: m + (t / per_epoch - m) / (k + 1), point.params, total)
        return mean, (last, memory)

    return Stepper((params, optimizer.init(params)), advance, uses_gradient=False)


def make_svrg_method(
    loss: BatchLoss,
    rows: PyTree,
    step: Scalar,
    sampling: Sampling,
    key: jax.Array,
    guard: Callable[[PyTree], Array] | None,
) -> Stepper:
    """SVRG: each batch's gradient is corrected by its error at the start of the epoch.

    That noise vanishes at the minimum, so a constant step converges. If `guard` is the objective,
    an epoch that raises it is undone and the step is halved.
    """
    gradient_of = jax.grad(loss, has_aux=True)

    def advance(start: Point, step: jax.Array, k: jax.Array) -> tuple[PyTree, PyTree]:
        optimizer = optax.scale(-step / sampling.batch_size)

        # Summed apart from the parameters, beside which one update may be less than a rounding.
        def update(moved: PyTree, batch: PyTree) -> PyTree:
            params = optax.apply_updates(start.params, moved)
            (now, weight), (then, _) = gradient_of(params, batch), gradient_of(start.params, batch)
            gradient = jax.tree.map(
                lambda now, then, whole: weight * (now - then) + len(batch[0]) * whole,
                *(now, then, start.gradient),
            )
            return optax.apply_updates(moved, optimizer.update(gradient, optax.EmptyState())[0])

        moved = _run_epoch(update, optax.tree.zeros_like(start.params), rows, sampling, key, k)
        params = optax.apply_updates(start.params, moved)
        if guard is None:
            return params, step
        kept = guard(params) <= start.loss + 8 * epsilon(start.loss) * abs(start.loss)
        return where_tree(kept, (params, step), (start.params, step / 2))

    return Stepper(step, advance)


def _run_epoch[Tree](
    update: Callable[[Tree, PyTree], Tree],
    state: Tree,
    rows: PyTree,
    sampling: Sampling,
    key: jax.Array,
    k: jax.Array,
) -> Tree:
    count, size, key = len(rows[0]), sampling.batch_size, jax.random.fold_in(key, k)
    if sampling.replace:
        order = jax.random.randint(key, (count,), 0, count, jnp.int32)
    else:
        order = shuffle(key, count)

    @jax.jit
    def steps(state: Tree, batches: PyTree) -> Tree:
        return jax.lax.scan(lambda s, batch: (update(s, batch), None), state, batches)[0]

    def run(state: Tree, index: jax.Array) -> tuple[Tree, None]:
        batches = jax.tree.map(lambda data: data.at[index].get(**_UNCHECKED), rows)
        state = steps(state, batches)
        if sampling.one_kernel:
            state = set_xla_metadata(state, xla_cpu_small_call="true", inlineable="false")
        return state, None

    # Whole blocks of batches, then the batches left over, then a short batch.
    block = max(1, _GATHERED_ROWS // size)
    for shape in (
        (count // size // block, block, size),
        (1, count // size % block, size),
        (1, 1, count % size),
    ):
        if used := math.prod(shape):
            state, _ = jax.lax.scan(run, state, order[:used].reshape(shape))
            order = order[used:]
    return state


def shuffle(key: jax.Array, count: int) -> Int[jax.Array, " count"]:
    """A random order, from a Feistel network. Sorting random keys would outlast the epoch."""
    side = math.isqrt(count - 1) + 1
    left, right = jnp.divmod(jnp.arange(side * side, dtype=jnp.int32), side)

    def mix(halves: tuple, table: jax.Array) -> tuple[tuple, None]:
        total = halves[0] + table[halves[1]]
        return (halves[1], jnp.where(total < side, total, total - side)), None

    tables = jax.random.randint(key, (6 if count > 1000 else 16, side), 0, side, jnp.int32)
    (left, right), _ = jax.lax.scan(mix, (left, right), tables)
    order = left * side + right
    # The few numbers past `count` are replaced by the valid ones from the tail.
    head, tail = order[:count], order[count:]
    if not len(tail):
        return head
    spare = tail[jnp.argsort(tail >= count)]
    return jnp.where(head < count, head, spare[jnp.cumsum(head >= count) - 1])
