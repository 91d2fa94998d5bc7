"""Assign rows to folds and to bootstrap resamples."""

from __future__ import annotations

import functools
import heapq
import numbers

import jax
import numpy as np
from jaxtyping import Int

from jaxfound._backend.types import Array, ArrayLike
from jaxfound._backend.values import if_concrete, prefer_host, require_concrete, transfer_to_host
from jaxfound._data.splits import RowSets
from jaxfound._errors import InputError

_FEW_FOLDS = 32


def require_count(value: object, name: str, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def require_key(key: object) -> None:
    if not isinstance(key, Array):
        raise InputError(f"key must be a JAX random key such as jax.random.key(0), not {key!r}.")


def shuffle_indices(count: int, key: jax.Array | None) -> Int[Array, " count"]:
    """Return 0, ..., count − 1: in order without a key, and as NumPy unless the key is traced."""
    if key is None:
        return np.arange(count)
    # The same order either way. On a CPU, `jax.random.permutation` would take half a tall fit.
    numbers = if_concrete(_draw_sort_keys, count, key)
    return jax.numpy.lexsort(_draw_words(count, key)) if numbers is None else np.argsort(numbers)


def _draw_words(count: int, key: jax.Array) -> tuple[Array, Array]:
    """Return the low and high words of `count` random numbers. Few lengths are compiled."""
    require_key(key)
    length = max(2**12, 2 << int(count - 1).bit_length())
    words = prefer_host(draw_bits(key, length))
    return words[:count], words[count : 2 * count]


@functools.partial(jax.jit, static_argnums=(1, 2))
def draw_bits(key: jax.Array, count: int, stream: int | None = None) -> jax.Array:
    """Draw `count` random words as one program, from `key` or from one of its streams."""
    return jax.random.bits(
        key if stream is None else jax.random.fold_in(key, stream), (count,), np.uint32
    )


def _draw_sort_keys(count: int, key: jax.Array) -> np.ndarray:
    with jax.core.eval_context():
        return np.stack(_draw_words(count, key), 1).view("<u8")[:, 0]


def make_row_folds(row_count: int, n_folds: int, key: jax.Array | None) -> RowSets:
    """Cut the shuffled rows into ranges; the first `row_count % n_folds` are one row longer."""
    _require_enough(n_folds, row_count, "rows")
    size, longer = divmod(row_count, n_folds)
    sizes = (size + 1,) * longer + (size,) * (n_folds - longer)
    if key is None:
        return RowSets(np.arange(row_count), sizes, in_order=True)
    if (numbers := if_concrete(_draw_sort_keys, row_count, key)) is None:
        return RowSets.from_list(
            [jax.numpy.sort(fold) for fold in RowSets(shuffle_indices(row_count, key), sizes)]
        )
    # The last number of each run tells the runs apart, with no need to rank them all.
    ends = np.cumsum(sizes) - 1
    ordered = np.partition(numbers, ends) if n_folds <= _FEW_FOLDS else np.sort(numbers)
    return make_label_folds(ordered[ends].searchsorted(numbers))


def make_group_folds(groups: ArrayLike, n_folds: int, key: jax.Array | None) -> RowSets:
    """Assign each whole group in turn to the fold with the fewest rows."""
    require_concrete(
        "With groups the key sets the fold sizes, so it cannot be traced; "
        "create it outside the JAX transform.",
        key,
    )
    group_of_row = encode_labels(groups, "groups")
    sizes = np.bincount(group_of_row)
    _require_enough(n_folds, len(sizes), "groups")
    order = (
        np.argsort(sizes, kind="stable")[::-1] if key is None else shuffle_indices(len(sizes), key)
    )
    fold_of_group = np.empty(len(sizes), np.intp)
    loads = [(0, fold) for fold in range(n_folds)]
    for group in order.tolist():
        load, fold = loads[0]
        fold_of_group[group] = fold
        heapq.heapreplace(loads, (load + int(sizes[group]), fold))
    return make_label_folds(fold_of_group[group_of_row])


def make_label_folds(codes: Int[np.ndarray, " N"]) -> RowSets:
    """Make a fold for each of the codes 0, 1, ..."""
    sizes = np.bincount(codes)
    narrow = codes.astype(np.min_scalar_type(len(sizes)))  # which NumPy sorts in linear time
    return RowSets(np.argsort(narrow, kind="stable"), tuple(sizes.tolist()))


def get_resampling_units(
    groups: ArrayLike | None, row_count: int
) -> tuple[Int[np.ndarray, " N"], int]:
    """Return the index of each row's bootstrap unit (its group, or itself), and the unit count."""
    units = np.arange(row_count) if groups is None else encode_labels(groups, "groups")
    if len(units) != row_count:
        raise InputError(f"groups has {len(units)} labels but X has {row_count} rows.")
    count = int(units.max(initial=0)) + 1
    require_count(count, f"The number of {'rows' if groups is None else 'groups'}", 2)
    return units, count


@functools.partial(jax.jit, static_argnums=2)
def draw_bootstrap_counts(
    key: jax.Array, rounds: Int[Array, " B"], count: int
) -> Int[Array, "B count"]:
    """Count how often each of `count` units is in the resample of these bootstrap rounds."""

    def count_draws(number: Array) -> jax.Array:
        draws = jax.random.randint(jax.random.fold_in(key, number), (count,), 0, count, np.int32)
        return jax.numpy.zeros(count, np.int32).at[draws].add(1)

    return jax.vmap(count_draws)(rounds)


def encode_labels(labels: ArrayLike, name: str) -> Int[np.ndarray, " N"]:
    """Number the distinct labels 0, 1, ... in sorted order."""
    return find_distinct_labels(labels, name)[1]


def find_distinct_labels(labels: ArrayLike, name: str) -> tuple[np.ndarray, Int[np.ndarray, " N"]]:
    """Return the labels in sorted order, and the index there of each row's label."""
    require_concrete(
        f"{name} sets the fold sizes, so it cannot be traced; close over it "
        "instead of passing it through the JAX transform.",
        labels,
    )
    labels = transfer_to_host(labels)
    if labels.ndim != 1:
        raise InputError(f"{name} has shape {labels.shape}; pass one label per row.")
    if labels.dtype.kind == "i" and labels.size and 0 <= labels.min() <= labels.max() < len(labels):
        present = np.bincount(labels) > 0  # which spares a sort
        return np.flatnonzero(present), (np.cumsum(present) - 1)[labels]
    try:
        distinct, codes = np.unique(labels, return_inverse=True)
    except TypeError as error:
        raise InputError(f"{name} has missing or mixed labels; use one type throughout.") from error
    if (distinct != distinct).any():
        raise InputError(f"{name} has missing labels; give every row one.")
    return distinct, codes


def _require_enough(n_folds: int, available: int, unit: str) -> None:
    require_count(n_folds, "The number of folds", 2)
    require_count(available, f"The number of {unit}", 0)
    if n_folds > available:
        raise InputError(f"Cannot make {n_folds} folds from {available} {unit}; use fewer folds.")
