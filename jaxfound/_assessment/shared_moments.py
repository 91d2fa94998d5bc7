"""One pass over the rows for many overlapping training and test sets.

An atom is a group of rows that no set separates. Every set is a union of atoms, so its moments are
a merge of theirs.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import numpy as np
from jaxtyping import Int

from jaxfound._backend import threads
from jaxfound._backend.linalg import CACHED_VALUES
from jaxfound._backend.types import Array
from jaxfound._data.dataset import Dataset
from jaxfound._data.folds import make_label_folds
from jaxfound._data.splits import RowSets
from jaxfound._linalg.moments.accumulate import accumulate_moments
from jaxfound._linalg.moments.moments import Moments, merge_moments


@dataclasses.dataclass
class PartitionMoments:
    dataset: Dataset
    sets: RowSets
    atom_of_row: Int[np.ndarray, " N"]
    moments: dict[np.dtype, Moments] = dataclasses.field(default_factory=dict)

    @staticmethod
    def build(dataset: Dataset, labellings: Iterable[Int[Array, " N"]]) -> PartitionMoments | None:
        """Group the rows with the same label in every labelling. None if there are so many such
        groups that their moments would be large beside the data."""
        (N, D), T = dataset.X.shape, dataset.Y.shape[1]
        max_count = min(1024, max(N // (4 * D), 32 * CACHED_VALUES // (D * (D + T))))
        atom_of_row = np.zeros(N, np.intp)
        for labels in labellings:
            codes = atom_of_row * (int(labels.max()) + 1) + np.asarray(labels)
            numbers = np.cumsum(np.bincount(codes) > 0)
            if numbers[-1] > max_count:
                return None
            atom_of_row = numbers[codes] - 1
        sets = make_label_folds(atom_of_row)
        return PartitionMoments(
            dataset, RowSets(dataset.xp.asarray(sets.index), sets.sizes), atom_of_row
        )

    def merge_sets(self, dataset: Dataset, sets: RowSets | list[np.ndarray]) -> Moments:
        """`accumulate_moments` for sets that are unions of atoms, in the dtype of `dataset`."""
        if (dtype := dataset.options.dtype) not in self.moments:
            self.moments[dtype] = dataset.backend.run(
                accumulate_moments, self.dataset.replace_options(dtype=dtype), self.sets
            )
        included: Array = np.zeros((len(sets), len(self.sets)), bool)
        for atoms, rows in zip(included, sets, strict=True):
            atoms[self.atom_of_row[np.asarray(rows)]] = True
        with threads.limit_factorization_threads(dataset.X.shape[1]):
            return dataset.backend.run(merge_moments, self.moments[dtype], included)
