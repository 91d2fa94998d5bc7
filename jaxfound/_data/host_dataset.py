"""Rows in host memory: views where possible, and blocks that fit the cache."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator

import jax
import numpy as np
from jaxtyping import Int

from jaxfound._backend import threads
from jaxfound._backend.arrays import index_tree, stack_trees
from jaxfound._backend.concrete import read_tree
from jaxfound._backend.linalg import CACHED_VALUES
from jaxfound._backend.types import Array, PyTree
from jaxfound._data.blockwise import Blockwise, Columns, Matrix
from jaxfound._data.dataset import Dataset, Mask, Rows
from jaxfound._data.results import record
from jaxfound._data.splits import RowSets


@record
class HostDataset(Dataset):
    """X is a NumPy array or a `Blockwise` matrix."""

    @staticmethod
    def accept(data: Matrix) -> Matrix:
        return data

    def take(self, index: Int[Array, "*batch n"], mask: Mask = True) -> Rows:
        rows = as_slice(index) if index.ndim == 1 else index
        X, Y = self.cast(take_rows(self.X, rows)), self.cast(take_rows(self.Y, rows))
        return Rows(X, Y, self.take_weights(index, mask))

    def get_block_size(self, width: int) -> int:
        """Return how many rows fit the cache at `width` values a row."""
        least = 2048 if isinstance(self.X, Columns) else 256  # each column of a block costs a call
        return max(least, CACHED_VALUES // width)

    def iterate_blocks(self, selected: Array, width: int) -> Iterator[tuple[Array, Rows]]:
        index, size = np.flatnonzero(selected), self.get_block_size(width)
        for start in range(0, len(index), size):
            yield (block := index[start : start + size]), self.take(block)

    def scan[Carry, Output](
        self,
        step: Callable[[Carry, Rows], tuple[Carry, Output]],
        carry: Carry,
        index: Int[Array, " n"],
        mask: Mask,
        block_size: int,
    ) -> tuple[Carry, Output]:
        # Powers of two keep the number of rows out of the shapes of a compiled step.
        count, outputs = len(index), []
        size = min(block_size, max(32, 1 << (count - 1).bit_length()))
        indices = np.pad(index, (0, -count % size), mode="edge").reshape(-1, size)
        masks = np.pad(np.broadcast_to(mask, count), (0, -count % size)).reshape(-1, size)
        for block in zip(indices, masks, strict=True):
            # One block is prepared and transferred while the previous one is used, and no more.
            previous, (carry, output) = carry, step(carry, self.take(*block))
            jax.block_until_ready(previous)
            outputs.append(output)
        return read_tree(carry), stack_trees(read_tree(outputs))

    def map_sets[Tree](
        self, function: Callable[[Array, Mask, PyTree], Tree], sets: RowSets, extra: PyTree = None
    ) -> Tree:
        results = [function(index, True, index_tree(extra, k)) for k, index in enumerate(sets)]
        return stack_trees(results)

    def map_rows[Tree](
        self, function: Callable[..., Tree], sets: RowSets, extra: PyTree, *shared: PyTree
    ) -> Tree:
        extras = [index_tree(extra, k) for k in range(len(sets))]
        probe, structure = jax.tree.flatten(function(self.take(sets.index[:1]), extras[0], *shared))
        outputs = [np.empty((len(sets.index), *part.shape[1:]), part.dtype) for part in probe]
        size = self.get_block_size(self.X.shape[1] + probe[0].size)

        def fill(block: tuple[int, slice]) -> None:
            parts = function(self.take(sets.index[block[1]]), extras[block[0]], *shared)
            for output, part in zip(outputs, jax.tree.leaves(parts), strict=True):
                output[block[1]] = part

        edges = itertools.pairwise(itertools.accumulate(sets.sizes, initial=0))
        blocks = [
            (k, slice(start, min(start + size, stop)))
            for k, (first, stop) in enumerate(edges)
            for start in range(first, stop, size)
        ]
        threads.map_in_threads(fill, blocks, threads.count_workers(len(sets.index) // size, size=1))
        return jax.tree.unflatten(structure, outputs)


def take_rows(data: Matrix, rows: Array | slice) -> Matrix:
    """Return `data[rows]`, for a slice or for row indices of any shape."""
    if isinstance(rows, slice):
        return data[rows]
    if not isinstance(data, Blockwise):
        # `take` is three times as fast for short rows, but copies an array that is not contiguous.
        return data.take(rows, axis=0) if np.asarray(data).flags.c_contiguous else data[rows]
    return np.asarray(data[rows.ravel()]).reshape(*rows.shape, -1) if rows.ndim > 1 else data[rows]


def as_slice(index: Int[Array, " n"]) -> Array | slice:
    """Return evenly spaced row indices as a slice, which NumPy does not copy; others unchanged."""
    step = index[1] - index[0] if len(index) > 1 else 1
    is_even = (
        step > 0
        and index[-1] - index[0] == step * (len(index) - 1)
        and (index[1:] - index[:-1] == step).all()
    )
    return slice(index[0], index[-1] + 1, step) if is_even else index
