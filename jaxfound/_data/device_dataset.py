"""Rows in JAX arrays, on one device or sharded over several."""

from __future__ import annotations

from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int, Real

from jaxfound._backend.arrays import get_columns, index_tree, sum_tree
from jaxfound._backend.base import partition_arguments
from jaxfound._backend.types import Array, PyTree
from jaxfound._data.dataset import Dataset, Mask, Rows
from jaxfound._data.results import record
from jaxfound._data.splits import RowSets

_MAX_SLICES = 32


@record
class DeviceDataset(Dataset):
    """X is a JAX array or a tracer."""

    X: Real[Array, "N D"]

    def take(self, index: Int[Array, "*batch n"], mask: Mask = True) -> Rows:
        X, Y = (self.cast(_gather_rows(data, self._localize(index))) for data in (self.X, self.Y))
        return Rows(X, Y, self.take_weights(index, mask))

    def _localize(self, index: Array) -> Array:
        return index

    def take_sets(self, sets: RowSets) -> Rows:
        if not sets.in_order or len(sets) > _MAX_SLICES:
            return super().take_sets(sets)
        shape = len(sets), max(sets.sizes)

        def take_slices(data: Array) -> Array:  # whose derivative is far cheaper than a gather's
            data = self.cast(data[: sum(sets.sizes)])
            if min(sets.sizes) == shape[1]:
                return data.reshape(*shape, -1)
            runs = jnp.split(data, np.cumsum(sets.sizes[:-1]))
            return jnp.stack([jnp.concatenate([run, run[: shape[1] - len(run)]]) for run in runs])

        return Rows(take_slices(self.X), take_slices(self.Y), self.take_weights(*sets.pad()))

    def iterate_blocks(self, selected: Array, width: int) -> Iterator[tuple[Array, Rows]]:
        yield self.get_row_indices(), Rows(self.cast(self.X), self.cast(self.Y), self.get_weights())

    def scan[Carry, Output](
        self,
        step: Callable[[Carry, Rows], tuple[Carry, Output]],
        carry: Carry,
        index: Int[Array, " n"],
        mask: Mask,
        block_size: int,
    ) -> tuple[Carry, Output]:
        # The derivative of each block would be as large as X.
        count, size = index.shape[-1], len(self.X) if self.backend.differentiable else block_size
        size = -(-count // -(-count // size))

        def get_block(start: Array) -> tuple[Array, Mask]:
            # The last block overlaps the one before it, whose rows it masks.
            first = jnp.minimum(start, count - size)
            block = get_columns(index, first, size)
            own: Mask = True if mask is True else get_columns(mask, first, size)
            if count % size == 0:
                return block, own
            is_new = first + jnp.arange(size, dtype=np.int32) >= start
            return block, jnp.broadcast_to(is_new, block.shape) & own

        if size == count:  # a loop would add to the compile time
            carry, output = self._visit(step, carry, index, mask)
            return carry, index_tree(output, None)
        starts = jnp.arange(0, count, size, np.int32)
        return jax.lax.scan(lambda c, start: self._visit(step, c, *get_block(start)), carry, starts)

    def _visit[Carry](
        self, step: Callable, carry: Carry, index: Array, mask: Mask
    ) -> tuple[Carry, PyTree]:
        return step(carry, self.take(index, mask))

    def map_sets[Tree](
        self, function: Callable[[Array, Mask, PyTree], Tree], sets: RowSets, extra: PyTree = None
    ) -> Tree:
        index, mask = sets.pad()
        items = index, None if mask is True else mask, extra

        def apply(item: tuple) -> Tree:
            return function(item[0], True if item[1] is None else item[1], item[2])

        if len(sets) == 1:
            return index_tree(apply(index_tree(items, 0)), None)
        return jax.lax.map(apply, items)

    def map_rows[Tree](
        self, function: Callable[..., Tree], sets: RowSets, extra: PyTree, *shared: PyTree
    ) -> Tree:
        if self.options.shards is not None:
            return self.reduce(_ShardDataset.map_own_rows, sum_tree, function, sets, extra, shared)
        if len(sets) == 1:
            return function(index_tree(self.take_sets(sets), 0), index_tree(extra, 0), *shared)
        padded = self.map_sets(
            lambda index, mask, own: function(self.take(index, mask), own, *shared), sets, extra
        )
        return jax.tree.map(sets.unpad, padded)

    def reduce[Tree](
        self, function: Callable[..., Tree], merge: Callable[[Tree], Tree], *shared: PyTree
    ) -> Tree:
        if (shards := self.options.shards) is None:
            return function(self, *shared)
        options = self.replace_options(shards=None).options
        arrays, static = partition_arguments(shared)

        def apply(rows: tuple, first_row: Array, arrays: list[Array]) -> Tree:
            shard = _ShardDataset(
                rows[0], rows[1], rows[2], self.backend, options, first_row=first_row
            )
            return function(shard, *static.combine(arrays))

        return merge(shards.map(apply, (self.X, self.Y, self.weights), arrays))


@record
class _ShardDataset(DeviceDataset):
    """One device's rows, indexed as in the whole dataset. All other rows have weight 0."""

    first_row: Int[Array, ""] | int = 0

    def take_weights(self, index: Int[Array, "*shape"], mask: Mask = True) -> Array:
        return Dataset.take_weights(self, self._localize(index), mask & self._owns(index))

    def _localize(self, index: Array) -> Array:
        return jnp.clip(index - self.first_row, 0, len(self.X) - 1)

    def _owns(self, index: Array) -> Bool[Array, "*shape"]:
        return (index >= self.first_row) & (index - self.first_row < len(self.X))

    def _visit[Carry](
        self, step: Callable, carry: Carry, index: Array, mask: Mask
    ) -> tuple[Carry, PyTree]:
        @jax.checkpoint
        def visit(carry: Carry) -> tuple[Carry, PyTree]:
            def work() -> tuple[Carry, PyTree]:
                return step(carry, self.take(index, mask))

            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(work)[1])
            return self.backend.cond(self._owns(index).any(), work, lambda: (carry, zeros))

        return visit(carry)

    def map_own_rows(
        self, function: Callable, sets: RowSets, extra: PyTree, shared: tuple
    ) -> PyTree:
        """`map_rows`, with 0 for the rows of other devices."""

        def map_set(index: Array, mask: Mask, own: PyTree) -> PyTree:
            def step(_: None, rows: Rows) -> tuple[None, PyTree]:
                return None, function(rows, own, *shared)

            def keep_own(blocks: Array) -> Array:
                size = blocks.shape[1]
                overlap = len(blocks) * size - len(index)
                head = blocks[:-1].reshape(-1, *blocks.shape[2:])
                values = jnp.concatenate([head, blocks[-1, overlap:]])
                return jnp.where(self._owns(index).reshape(-1, *[1] * (values.ndim - 1)), values, 0)

            return jax.tree.map(keep_own, self.scan(step, None, index, mask, len(self.X))[1])

        return jax.tree.map(sets.unpad, self.map_sets(map_set, sets, extra))


def _gather_rows(data: Array, index: Array) -> Array:
    return jnp.asarray(data).at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)
