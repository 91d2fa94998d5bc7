"""Read the `cv` argument."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Iterable, Sequence, Sized
from typing import Any, Protocol, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxfound._backend.arrays import add_at
from jaxfound._backend.types import Array, ArrayLike, MatrixLike, SciPyMatrix
from jaxfound._backend.values import (
    as_array,
    if_concrete,
    prefer_host,
    require_concrete,
    transfer_to_host,
)
from jaxfound._data.blockwise import Matrix, Sparse
from jaxfound._data.folds import encode_labels, make_group_folds, make_label_folds, make_row_folds
from jaxfound._data.frames import require_same_rows
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.splits import CVSplits, RowSets
from jaxfound._errors import InputError


class Splitter(Protocol):
    """A scikit-learn splitter."""

    def split(
        self, X: MatrixLike, y: ArrayLike, groups: Any, /
    ) -> Iterable[tuple[ArrayLike, ArrayLike]]: ...


type CVLike = int | str | ArrayLike | Splitter | Iterable[Sequence[ArrayLike]]

_FORMS = (
    'a number of folds, "loo", a fold label per row, a scikit-learn splitter, '
    "or a list of (train, test) pairs of row indices"
)


def parse_splits(
    cv: CVLike, inputs: ValidatedInputs, groups: ArrayLike | None, key: jax.Array | None
) -> CVSplits | None:
    """Return the splits that `cv` describes, or None for leave-one-out."""
    row_count = len(inputs.X)
    if groups is not None and not isinstance(groups, Sized):
        raise InputError(f"groups must have a label for each row, not be {groups!r}.")
    if isinstance(groups, Sized) and len(groups) != row_count:
        raise InputError(f"groups has {len(groups)} labels but X has {row_count} rows.")
    require_same_rows(inputs.index, groups=groups, cv=cv)
    if key is not None and not is_count(cv):
        raise InputError("key shuffles a whole-number cv only; drop it, or shuffle cv itself.")

    cv_splits: CVSplits | None
    if is_count(cv) and groups is not None:
        cv_splits = _make_partition(make_group_folds(groups, cv, key))
    elif is_count(cv):
        cv_splits = _make_partition(make_row_folds(row_count, int(cv), key))
    elif _is_splitter(cv):
        X, y = (
            _read_for_splitter(inputs.X, not may_read_features(cv)),
            _read_for_splitter(inputs.y, False),
        )
        cv_splits = _parse_pairs(list(cv.split(X, y, groups)), row_count)
    elif isinstance(cv, str) and cv == "loo":
        cv_splits = None
    elif isinstance(cv, str) or not isinstance(cv, Iterable) or getattr(cv, "ndim", 1) == 0:
        raise InputError(f"cv must be {_FORMS}, not {cv!r}.")
    else:
        cv_splits = _parse_iterable(cv if hasattr(cv, "ndim") else list(cv), row_count)

    if groups is not None and not is_count(cv):
        _require_whole_groups(cv_splits, encode_labels(groups, "groups"))
    if_concrete(_require_weight, cv_splits, inputs.weights, row_count)
    return cv_splits


def parse_explicit_splits(
    cv: CVLike, inputs: ValidatedInputs, groups: ArrayLike | None, key: jax.Array | None
) -> CVSplits:
    """`parse_splits` with leave-one-out written out, for callers that have no closed form of it."""
    return parse_splits(cv, inputs, groups, key) or CVSplits.leave_one_out(len(inputs.X))


def is_count(cv: object) -> TypeGuard[int]:
    """Return whether it is a number of folds, which alone a key can shuffle."""
    return isinstance(cv, numbers.Integral)


def may_read_features(cv: object) -> bool:
    """scikit-learn's splitters only count the rows of X."""
    return _is_splitter(cv) and not type(cv).__module__.startswith("sklearn.")


def _is_splitter(cv: object) -> TypeGuard[Splitter]:
    return not isinstance(cv, str) and hasattr(cv, "split")


def _read_for_splitter(data: Matrix, only_counts: bool) -> np.ndarray | SciPyMatrix:
    """Return the data on the host, or only their shape if they are traced or not needed."""
    if isinstance(data, Sparse) and not only_counts:
        return data.matrix
    values = None if only_counts else if_concrete(transfer_to_host, data)
    return np.broadcast_to(0.0, data.shape) if values is None else values


def _make_partition(folds: RowSets) -> CVSplits:
    return CVSplits(folds, len(folds))


def _parse_iterable(cv: Any, row_count: int) -> CVSplits:
    if isinstance(cv, list) and (not cv or isinstance(cv[0], tuple | list | Array)):
        return _parse_pairs(cv, row_count)
    codes = encode_labels(cv, "cv")
    if len(codes) != row_count:
        raise InputError(f"cv has {len(codes)} fold labels but X has {row_count} rows.")
    if codes.max() == 0:
        raise InputError("cv gives every row the same fold label; use at least two.")
    return _make_partition(make_label_folds(codes))


def _parse_pairs(pairs: list, row_count: int) -> CVSplits:
    if not pairs or any(not hasattr(pair, "__len__") or len(pair) != 2 for pair in pairs):
        raise InputError(f"cv must be {_FORMS}; an iterator of splits can be used only once.")
    trains, tests = (
        [
            _parse_rows(pair[side], row_count, f"The {name} set of split {k}")
            for k, pair in enumerate(pairs)
        ]
        for side, name in enumerate(("training", "test"))
    )
    if (partition := if_concrete(_find_partition, trains, tests, row_count)) is not None:
        return partition
    sets = [*tests, *trains, np.arange(row_count)]
    if not any(rows.dtype == bool for rows in sets):
        return CVSplits(RowSets.from_list(sets), len(tests), is_partition=False)
    # A traced mask cannot set a size, so its set has every row.
    indices = [sets[-1] if rows.dtype == bool else rows for rows in sets]
    masks = [rows if rows.dtype == bool else np.ones(len(rows), bool) for rows in sets]
    for k in range(K := len(tests)):  # an overlap would leak, so it leaves the split no weight
        in_train = add_at(jnp.zeros(row_count, int), indices[K + k], masks[K + k]) > 0
        masks[k] = masks[k] & ~(in_train[indices[k]] & masks[k]).any()
    cells = dataclasses.replace(RowSets.from_list(indices), mask=jnp.concatenate(masks))
    return CVSplits(cells, K, is_partition=False)


def _find_partition(trains: list[Array], tests: list[Array], row_count: int) -> CVSplits | None:
    """Refuse overlapping sets. Return the splits as a partition of the rows, if they are one."""
    is_complementary = True
    for k, (train, test) in enumerate(zip(trains, tests, strict=True)):
        in_train, in_test = (np.bincount(rows, minlength=row_count) for rows in (train, test))
        if (both := np.flatnonzero(in_train * in_test)).size:
            raise InputError(
                f"The training and test rows of split {k} overlap (row {both[0]} is in both), "
                "which would leak; remove such rows from one side."
            )
        is_complementary &= bool((in_train + in_test == 1).all())
    test_counts = np.bincount(np.concatenate(tests), minlength=row_count)
    if not (is_complementary and test_counts.max() == 1):
        return None
    untested = np.flatnonzero(test_counts == 0)
    return CVSplits(RowSets.from_list([*tests, untested] if len(untested) else tests), len(tests))


def _parse_rows(value: ArrayLike, row_count: int, name: str) -> Array:
    """Return row indices, or a mask of all rows if it is traced."""
    rows = prefer_host(as_array(value))
    if rows.dtype == bool and rows.shape == (row_count,):
        if (index := if_concrete(np.flatnonzero, rows)) is None:
            return rows
        rows = index
    if rows.size == 0:
        raise InputError(f"{name} is empty; drop that split.")
    if rows.ndim != 1 or rows.dtype.kind not in "iu":
        raise InputError(f"{name} must be a flat list of row indices, or a mask of all rows.")
    if (index := if_concrete(np.sort, rows)) is None:
        return rows
    if index[0] < 0 or index[-1] >= row_count:
        raise InputError(f"{name} has row indices outside 0 to {row_count - 1}; correct them.")
    return index.astype(np.intp)


def _require_whole_groups(cv_splits: CVSplits | None, group_of_row: Int[np.ndarray, " N"]) -> None:
    """Refuse splits that would quietly ignore `groups`."""
    require_concrete("groups cannot be checked against traced splits; drop groups.", cv_splits)
    if cv_splits is None:
        leaks = np.bincount(group_of_row).max() > 1
    elif cv_splits.is_partition:
        groups = group_of_row[cv_splits.cells.index]
        cells, cell_of_group = (
            cv_splits.cells.get_set_indices(),
            np.empty(len(group_of_row), np.intp),
        )
        cell_of_group[groups] = cells
        leaks = (cell_of_group[groups] != cells).any()
    else:
        pairs = zip(cv_splits.trains, cv_splits.tests, strict=True)
        leaks = np.any(
            [np.isin(group_of_row[test], group_of_row[train]).any() for train, test in pairs]
        )
    if leaks:
        raise InputError(
            "cv puts rows of one group in both training and test sets, which would leak; pass a "
            "number of folds, or cv=groups to leave one group out, or drop groups."
        )


def _require_weight(cv_splits: CVSplits | None, weights: Array | None, row_count: int) -> None:
    if cv_splits is None:
        if (row_count if weights is None else np.count_nonzero(weights)) < 2:
            raise InputError(
                "Leave-one-out needs at least two rows with weight, not one sample; pass more rows."
            )
    elif weights is not None:
        for name, present in zip(
            ("test", "training"), _find_weighted_sets(cv_splits, weights), strict=True
        ):
            if not present.all():
                raise InputError(
                    f"The {name} rows of split {present.argmin()} have no weight; "
                    "drop the rows of weight 0, or choose other splits."
                )


def _find_weighted_sets(cv_splits: CVSplits, weights: Array) -> tuple[Array, Array]:
    """Return whether each split's test rows have any weight, and whether its training rows do."""
    cells, K = cv_splits.cells, cv_splits.split_count
    present = np.array([weights[rows].any() for rows in cells])
    return present[:K], present.sum() > present[:K] if cv_splits.is_partition else present[K:-1]
