"""Very many targets, a batch at a time, from one decomposition of X."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxfound._backend.arrays import get_columns, get_namespace, set_columns
from jaxfound._backend.sharding import get_mesh
from jaxfound._backend.types import Array, PyTree
from jaxfound._data.batches import TargetRange
from jaxfound._data.dataset import Dataset
from jaxfound._data.progress import make_progress_bar
from jaxfound._linalg.fallbacks import Decomposition, replace_targets


@dataclasses.dataclass(frozen=True)
class TargetBatches:
    Y: Array
    size: int
    progress: bool | None = None

    @staticmethod
    def plan(dataset: Dataset, values_per_target: int, progress: bool | None) -> TargetBatches:
        T, target_bytes = dataset.Y.shape[1], values_per_target * dataset.options.dtype.itemsize
        budget = None if T == 1 else dataset.backend.get_batch_bytes()
        if budget is None or get_mesh(dataset.Y) or dataset.options.source == "moments":
            return TargetBatches.single(dataset)
        count = -(-T // max(1, budget // target_bytes))
        return TargetBatches(dataset.Y, -(-T // count), progress)

    @staticmethod
    def single(dataset: Dataset) -> TargetBatches:
        return TargetBatches(dataset.Y, dataset.Y.shape[1])

    @property
    def are_several(self) -> bool:
        return self.size < self.Y.shape[1]

    def select_first(self, dataset: Dataset) -> Dataset:
        """Return the dataset to factorize."""
        if not self.are_several:
            return dataset
        Y = dataset.backend.run(get_columns, self.Y, np.int32(0), self.size)
        return dataset.replace(Y=Y).replace_options(reusable=True)

    def map[Tree](
        self, function: Callable[[Decomposition, TargetRange], Tree], first: Decomposition
    ) -> Tree:
        """Join `function(decomposition, its targets)` along the last axis of its results."""
        if not self.are_several:
            return function(first, None)
        T, backend = self.Y.shape[1], first.dataset.backend
        joined: PyTree = None
        with make_progress_bar(self.progress, "target", T) as bar:
            for start in range(0, T, self.size):
                # The last batch overlaps the previous one, so that all have the same shapes.
                targets = np.int32(min(start, T - self.size)), self.size
                decomposition = first
                if start:
                    decomposition = replace_targets(
                        first, backend.run(get_columns, self.Y, *targets)
                    )
                joined = backend.run(
                    _write_batch, joined, function(decomposition, targets), targets[0], T
                )
                bar.update(min(self.size, T - start))
        return joined


def _write_batch(joined: PyTree, batch: PyTree, start: np.int32, T: int) -> PyTree:
    if joined is None:
        joined = jax.tree.map(lambda a: get_namespace(a).empty((*a.shape[:-1], T), a.dtype), batch)
    return jax.tree.map(lambda whole, part: set_columns(whole, start, part), joined, batch)
