"""Ways to split rows into training and test sets.

Each function returns a list of `(train, test)` pairs of row numbers, which `cv=` accepts.
"""

from __future__ import annotations

import math
import numbers
from typing import Any, NamedTuple

import jax
import numpy as np
from jaxtyping import Int

from jaxfound._backend.arrays import get_namespace
from jaxfound._backend.types import Array, ArrayLike
from jaxfound._data.folds import (
    draw_bootstrap_counts,
    get_resampling_units,
    make_group_folds,
    make_row_folds,
    require_count,
    require_key,
    shuffle_indices,
)
from jaxfound._errors import InputError

__all__ = [
    "Split",
    "bootstrap",
    "forward_in_time",
    "group_kfold",
    "holdout",
    "kfold",
    "repeated_random",
]


class Split(NamedTuple):
    """The row numbers to fit on, and those to score on."""

    train: Int[Array, " n_train"]
    test: Int[Array, " n_test"]


def kfold(n_rows: int, n_folds: int = 5, *, key: jax.Array | None = None) -> list[Split]:
    """Hold out each of `n_folds` runs of consecutive rows, or of shuffled rows with `key`."""
    return _hold_out_each(list(make_row_folds(n_rows, n_folds, key)))


def group_kfold(groups: Any, n_folds: int = 5, *, key: jax.Array | None = None) -> list[Split]:
    """K-fold with whole groups, given a label per row.

    The largest groups go first, each to the smallest fold. With `key` the order is random.
    """
    return _hold_out_each(list(make_group_folds(groups, n_folds, key)))


def holdout(n_rows: int, test_size: float = 0.25, *, key: jax.Array | None = None) -> list[Split]:
    """One split that tests on the last rows, or on random rows with `key`.

    `test_size` is a number of rows, or a fraction of them, which is rounded up.
    """
    require_count(n_rows, "n_rows", 2)
    n_test = test_size
    if not isinstance(test_size, numbers.Integral):
        n_test = math.ceil(round(test_size * n_rows, 9)) if 0 < test_size < 1 else 0
    if not 0 < n_test < n_rows:
        raise InputError(
            f"test_size={test_size!r} must leave both training and test rows; pass a float "
            f"between 0 and 1, or an integer below {n_rows}."
        )
    order, n_train = shuffle_indices(n_rows, key), n_rows - int(n_test)
    xp = get_namespace(order)
    return [Split(xp.sort(order[:n_train]), xp.sort(order[n_train:]))]


def repeated_random(
    n_rows: int, n_splits: int = 10, test_size: float = 0.25, *, key: jax.Array
) -> list[Split]:
    """`n_splits` independent random hold-out splits."""
    require_count(n_splits, "n_splits", 1)
    require_key(key)
    with jax.ensure_compile_time_eval():
        keys = list(jax.random.split(key, n_splits))
    return [holdout(n_rows, test_size, key=each)[0] for each in keys]


def bootstrap(
    n_rows: int, rounds: int = 200, *, key: jax.Array, groups: ArrayLike | None = None
) -> list[Split]:
    """Train on rows, or whole groups, drawn with replacement, and test on those never drawn.

    These are the resamples that `jaxfound.bootstrap` and `bias_variance` use for the same key.
    """
    require_count(n_rows, "n_rows", 2)
    require_count(rounds, "rounds", 1)
    require_key(key)
    units, count = get_resampling_units(groups, n_rows)
    with jax.core.eval_context():
        drawn = np.asarray(draw_bootstrap_counts(key, np.arange(rounds), count))[:, units]
    return [Split(np.repeat(np.arange(n_rows), each), np.flatnonzero(each == 0)) for each in drawn]


def forward_in_time(
    n_rows: int, n_splits: int = 5, *, gap: int = 0, test_size: int | None = None
) -> list[Split]:
    """Test on each of the last `n_splits` runs of rows, after training on the rows before it.

    The `gap` rows just before a test run are left out. By default a run has
    `n_rows // (n_splits + 1)` rows.
    """
    require_count(n_rows, "n_rows", 2)
    require_count(n_splits, "n_splits", 1)
    require_count(gap, "gap", 0)
    size = max(1, n_rows // (n_splits + 1)) if test_size is None else test_size
    require_count(size, "test_size", 1)
    first = n_rows - n_splits * size
    if first <= gap:
        raise InputError(
            f"{n_splits} test runs of {size} rows and a gap of {gap} leave no training rows out "
            f"of {n_rows}; lower n_splits, test_size or gap."
        )
    starts = range(first, n_rows, size)
    return [Split(np.arange(start - gap), np.arange(start, start + size)) for start in starts]


def _hold_out_each(folds: list[Array]) -> list[Split]:
    xp = get_namespace(*folds)
    return [
        Split(xp.sort(xp.concatenate(folds[:k] + folds[k + 1 :])), test)
        for k, test in enumerate(folds)
    ]
