"""Sets of rows, and the training and test sets that they form."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Literal

import numpy as np
from jaxtyping import Bool, Int

from jaxfound._backend.arrays import add_at, get_namespace
from jaxfound._backend.types import Array
from jaxfound._data.results import record, static
from jaxfound._errors import InputError


@record
class RowSets:
    """Sets of row indices, concatenated. The sizes are static, the indices need not be."""

    index: Int[Array, " total"]
    sizes: tuple[int, ...] = static()
    in_order: bool = static(default=False)
    """Whether `index` is known to be 0, 1, 2, ..."""
    mask: Bool[Array, " total"] | None = None
    """Which entries count, for sets given as traced masks, whose sizes cannot be static."""

    @staticmethod
    def from_list(sets: list[Array]) -> RowSets:
        return RowSets(get_namespace(*sets).concatenate(sets), tuple(len(rows) for rows in sets))

    def __len__(self) -> int:
        return len(self.sizes)

    def __iter__(self) -> Iterator[Int[Array, " n"]]:
        edges = itertools.accumulate(self.sizes, initial=0)
        return (self.index[start:stop] for start, stop in itertools.pairwise(edges))

    @property
    def counted(self) -> Bool[Array, " total"] | Literal[True]:
        return True if self.mask is None else self.mask

    def get_set_indices(self) -> Int[np.ndarray, " total"]:
        """Return the index of the set that each entry belongs to."""
        return np.repeat(np.arange(len(self)), self.sizes)

    def select(self, start: int, stop: int) -> RowSets:
        """Return the sets from `start` up to `stop`."""
        entries = slice(sum(self.sizes[:start]), sum(self.sizes[:stop]))
        mask = None if self.mask is None else self.mask[entries]
        in_order = self.in_order and start == 0
        return RowSets(self.index[entries], self.sizes[start:stop], in_order, mask)

    def pad(self) -> tuple[Int[Array, "K n"], Bool[Array, "K n"] | Literal[True]]:
        """Return the sets as the rows of a matrix, and which entries count: True if all do."""
        xp, shape = get_namespace(self.index), (len(self), max(self.sizes))
        if min(self.sizes) == shape[1]:
            index = xp.arange(len(self.index)) if self.in_order else self.index
            return index.reshape(shape), True if self.mask is None else self.mask.reshape(shape)
        sizes, steps = np.array(self.sizes)[:, None], xp.arange(shape[1])[None]
        entries = sizes.cumsum(0) - sizes + xp.minimum(steps, sizes - 1)
        counted = steps < sizes if self.mask is None else (steps < sizes) & self.mask[entries]
        return entries if self.in_order else self.index[entries], counted

    def pad_with_mask(self) -> tuple[Int[Array, "K n"], Bool[Array, "K n"]]:
        index, counted = self.pad()
        return index, get_namespace(index).broadcast_to(counted, index.shape)

    def unpad(self, padded: Array) -> Array:
        """Convert values from the layout of `pad()` to that of `index`."""
        flat = padded.reshape(-1, *padded.shape[2:])
        if len(flat) == len(self.index):
            return flat
        return flat[np.flatnonzero(np.arange(padded.shape[1]) < np.array(self.sizes)[:, None])]


@record
class CVSplits:
    """K splits, as cells of rows that are each read once. Cell k is the test set of split k.

    Either the cells partition the rows and a split trains on every other cell, or they are the
    K test sets, the K training sets and then all rows. Split K stands for the fit on all rows.
    """

    cells: RowSets
    split_count: int = static()
    is_partition: bool = static(default=True)

    @staticmethod
    def leave_one_out(row_count: int) -> CVSplits:
        return CVSplits(RowSets(np.arange(row_count), (1,) * row_count), row_count)

    @property
    def tests(self) -> RowSets:
        return self.cells.select(0, self.split_count)

    @property
    def trains(self) -> RowSets:
        if not self.is_partition:
            return self.cells.select(self.split_count, 2 * self.split_count)
        index, xp = self.cells.index, get_namespace(self.cells.index)
        edges = itertools.pairwise(itertools.accumulate(self.tests.sizes, initial=0))
        return RowSets.from_list([xp.concatenate([index[:i], index[j:]]) for i, j in edges])

    def require_known_sizes(self, caller: str) -> None:
        if self.cells.mask is not None:
            raise InputError(
                f"{caller} needs the size of each set in cv, which a traced mask hides; pass row "
                "indices, or close over the masks."
            )

    def count_row_uses(self, splits: Int[Array, " B"], row_count: int) -> tuple[Array, Array]:
        """Count how often each row is in the training set, and in the test set, of these splits."""
        index, cells = self.cells.index, self.cells.get_set_indices().astype(np.int32)
        xp = get_namespace(index, splits)
        if self.is_partition:
            cell_of_row = add_at(xp.zeros(row_count, cells.dtype), index, cells)
            test = (cell_of_row[None] == splits[:, None]).astype(np.int32)
            return 1 - test, test

        def count_in(chosen: Array) -> Array:
            entries = ((cells[None] == chosen[:, None]) & self.cells.counted).astype(np.int32)
            return add_at(xp.zeros((row_count, len(chosen)), np.int32), index, entries.T).T

        return count_in(splits + self.split_count), count_in(splits)

    def get_training_cells(self) -> Bool[np.ndarray, "K+1 C"]:
        """Return which cells each split trains on."""
        splits, cells = np.ogrid[: self.split_count + 1, : len(self.cells)]
        if self.is_partition:
            return (splits != cells) | (splits == self.split_count)
        return cells == splits + self.split_count
