"""The moments that callers hold: those of each fold, from any number of batches."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Hashable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Int

from jaxfound._backend.arrays import diagonal, index_tree, invalidate_unless, stack_trees
from jaxfound._backend.base import Backend
from jaxfound._backend.concrete import NumpyBackend
from jaxfound._backend.memory import require_memory
from jaxfound._backend.types import Array, ArrayLike, Flag, MatrixLike, Names
from jaxfound._backend.values import if_concrete
from jaxfound._data.dataset import Dataset, get_working_dtype
from jaxfound._data.folds import find_distinct_labels, make_label_folds, require_count
from jaxfound._data.frames import require_same_rows
from jaxfound._data.host_dataset import HostDataset
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.results import Role, field, record, static
from jaxfound._data.splits import RowSets
from jaxfound._data.validation import find_column_indices
from jaxfound._errors import InputError, NotFiniteError
from jaxfound._linalg.moments.accumulate import accumulate_moments
from jaxfound._linalg.moments.blas import compute_strided_moments, should_use_strides
from jaxfound._linalg.moments.moments import Moments, merge_moments
from jaxfound._linalg.range_checks import detect_underflow


class DtypeNames(NamedTuple):
    """The names of the floating-point types."""

    features: str
    results: str
    products: str


@record
class FoldMoments:
    """All that ridge needs to know about some rows, fold by fold. `a + b` is that of both.

    Attributes:
        rows: How many rows were read.
        batches: How many batches they came in.
        folds: The labels of the folds, in the order of `fold_error`.
    """

    rows: Int[Array | np.integer, ""]
    batches: Int[Array | np.integer, ""]
    rows_with_weight: Int[Array | np.integer, ""] = field(Role.HIDDEN)
    parts: Moments = field(Role.HIDDEN)
    folds: tuple = static()
    one_target: bool = static()
    types: DtypeNames = static()
    feature_names: Names = static()
    target_names: Names = static()

    def __add__(self, other: object) -> FoldMoments:
        if isinstance(other, int) and other == 0:  # where `sum` starts
            return self
        if not isinstance(other, FoldMoments):
            return NotImplemented
        pair = self.to_float64(), other.to_float64()._align_columns(self)
        try:
            folds = tuple(sorted({*self.folds, *other.folds}))
        except TypeError:
            raise InputError("The fold labels are of mixed types; use one throughout.") from None
        require_moment_memory(len(folds), *self.parts.xy.shape[1:])
        by_fold: dict[Hashable, list[Moments]] = {fold: [] for fold in folds}
        for each in pair:
            for k, fold in enumerate(each.folds):
                by_fold[fold].append(index_tree(each.parts, k))
        both = np.ones(2, bool)
        parts = stack_trees(
            [merge_moments(stack_trees(p), both) if p[1:] else p[0] for p in by_fold.values()]
        )
        # X is as coarse, and the results as fine, as those of either.
        features, results, products = zip(self.types, other.types, strict=True)
        first, second = pair
        return FoldMoments(
            rows=first.rows + second.rows,
            batches=first.batches + second.batches,
            rows_with_weight=first.rows_with_weight + second.rows_with_weight,
            parts=parts,
            folds=folds,
            one_target=self.one_target,
            types=DtypeNames(min(features), max(results), min(products)),
            feature_names=self.feature_names or other.feature_names,
            target_names=self.target_names or other.target_names,
        )

    __radd__ = __add__

    def to_float64(self) -> FoldMoments:
        """Return these moments in float64 on the host, unless a transform is tracing them."""
        return if_concrete(FoldMoments._widen, self) or self

    def _widen(self) -> FoldMoments:
        wide = jax.tree.map(
            lambda a: np.asarray(a, "f8" if a.dtype.kind == "f" else "i8")[()], self
        )
        # A transform in 32-bit mode would otherwise round away the gaps between the folds.
        x, y = wide.parts.x.with_float32_shift(), wide.parts.y.with_float32_shift()
        return dataclasses.replace(wide, parts=wide.parts._replace(x=x, y=y))

    def _align_columns(self, other: FoldMoments) -> FoldMoments:
        """Return these moments with their columns in the order of the other's."""

        def order(own: Names, expected: Names, name: str) -> np.ndarray | slice:
            unnamed = own is None or expected is None or own == expected
            return slice(None) if unnamed else np.array(find_column_indices(expected, own, name))  # type: ignore[arg-type]

        i = order(self.feature_names, other.feature_names, "X")
        t = order(self.target_names, other.target_names, "y")
        shapes = [
            (m.parts.xy.shape[1], () if m.one_target else m.parts.yy.shape[1:])
            for m in (self, other)
        ]
        if shapes[0] != shapes[1]:
            raise InputError(
                "X has {} columns and a row of y has shape {}, but earlier rows have {} and {}; "
                "use the same columns throughout.".format(*shapes[0], *shapes[1])
            )
        weight, x, y, xx, xy, yy = self.parts
        x, y = index_tree(x, (..., i)), index_tree(y, (..., t))
        parts = Moments(weight, x, y, xx[:, i][..., i], xy[:, i][..., t], yy[:, t])
        return dataclasses.replace(self, parts=parts)


def moments(
    X: MatrixLike,
    y: ArrayLike,
    *,
    fold: ArrayLike | None = None,
    n_folds: int | None = None,
    sample_weight: ArrayLike | None = None,
) -> FoldMoments:
    """The weight, means and centred products of each fold, in float64 on the host.

    Args:
        fold: A label per row. Without it, row i is in fold `i % n_folds`.
        n_folds: By default 1, or as many as there are labels. If both are given, the labels must be
            whole numbers below it; they may then be traced.
    """
    return compute_fold_moments(0, ValidatedInputs.validate(X, y, sample_weight), fold, n_folds)


def compute_fold_moments(
    first: int, inputs: ValidatedInputs, fold: ArrayLike | None, n_folds: int | None
) -> FoldMoments:
    """Return `moments` of rows whose indices start at `first`."""
    require_same_rows(inputs.index, fold=fold)
    if n_folds is not None:
        require_count(n_folds, "n_folds", 1)
    if fold is not None and np.shape(fold) != (len(inputs.X),):
        raise InputError(
            f"fold has shape {np.shape(fold)}; pass a label for each of {len(inputs.X)} rows."
        )
    rows: RowSets | ArrayLike | None
    if (known := if_concrete(_make_fold_sets, first, len(inputs.X), fold, n_folds)) is not None:
        folds, rows = known
    elif n_folds is None:
        raise InputError("Traced fold labels cannot set the number of folds; pass n_folds too.")
    else:
        folds, rows = tuple(range(n_folds)), fold
    require_moment_memory(len(folds), inputs.X.shape[1], inputs.y.size // len(inputs.y))
    offset = first % len(folds) if fold is None else None
    parts = inputs.run(_solve, None, rows, len(folds), offset, fallback=False, raw=True)
    return wrap_moments(inputs, parts, folds)


def wrap_moments(inputs: ValidatedInputs, parts: Moments, folds: tuple) -> FoldMoments:
    rows = np.int64(len(inputs.X))
    types = get_working_dtype(inputs.X), get_working_dtype(inputs.X, inputs.y), parts.xx.dtype
    return FoldMoments(
        rows,
        np.int64(1),
        rows if inputs.weights is None else (inputs.weights > 0).sum(),
        parts,
        folds,
        inputs.y.ndim == 1,
        DtypeNames(*(each.name for each in types)),
        inputs.names,
        inputs.target_names,
    ).to_float64()


def require_moment_memory(n_folds: int, D: int, T: int) -> None:
    what = f"The moments of {n_folds:,} folds and {D:,} columns"
    require_memory(
        24 * n_folds * D * (D + T), what, "use fewer folds or columns, or ridge_cv on fewer rows"
    )


def _make_fold_sets(
    first: int, count: int, fold: ArrayLike | None, n_folds: int | None
) -> tuple[tuple, RowSets]:
    if fold is None:
        K = n_folds or 1
        folds = sorted((first + i) % K for i in range(min(count, K)))
        return tuple(folds), RowSets.from_list(
            [np.arange((k - first) % K, count, K) for k in folds]
        )
    labels, codes = find_distinct_labels(fold, "fold")
    if n_folds is not None and (wrong := [v for v in labels.tolist() if v not in range(n_folds)]):
        raise InputError(
            f"fold has the label {wrong[0]!r}; with n_folds={n_folds} use whole numbers from 0 to "
            f"{n_folds - 1}, or omit n_folds."
        )
    if labels.dtype.kind == "M":  # in a form that does not depend on their unit
        labels = np.datetime_as_string(labels, "auto")
    elif labels.dtype.kind == "m":
        labels = labels / np.timedelta64(1, "s")
    return tuple(labels.tolist()), make_label_folds(codes)


def _solve(
    dataset: Dataset,
    _: None,
    folds: RowSets | Array,
    count: int,
    offset: int | None,
) -> Moments:
    """`folds` is sets of rows, which are strided if there is an `offset`, or traced labels."""
    dataset, backend = dataset.promote(), dataset.backend
    if isinstance(folds, RowSets):
        parts = _accumulate_sets(backend, dataset, folds, offset)
    else:
        parts = _accumulate_by_label(dataset, folds, count)

    def require_range() -> None:
        if backend.run(_detect_range_error, dataset, parts):
            raise NotFiniteError

    backend.call_if_concrete(require_range)
    pairs = (parts.x, dataset.x_origin), (parts.y, dataset.y_origin)
    x, y = (centre if origin is None else centre.add_origin(origin) for centre, origin in pairs)
    return parts._replace(x=x, y=y)


@functools.singledispatch
def _accumulate_sets(
    backend: Backend, dataset: Dataset, sets: RowSets, offset: int | None
) -> Moments:
    return backend.run(accumulate_moments, dataset, sets)


@_accumulate_sets.register(NumpyBackend)
def _(backend: NumpyBackend, dataset: HostDataset, sets: RowSets, offset: int | None) -> Moments:
    if offset is None or not should_use_strides(dataset, K := len(sets)):
        return accumulate_moments(dataset, sets)
    return index_tree(compute_strided_moments(dataset, K), (np.arange(K) - offset) % K)


def _accumulate_by_label(dataset: Dataset, labels: Array, count: int) -> Moments:
    """The sizes of the folds are unknown, so each reads every row."""

    def accumulate_fold(k: Array) -> Moments:
        own = dataset.replace(weights=dataset.get_weights() * (labels == k))
        return index_tree(accumulate_moments(own, dataset.get_all_rows()), 0)

    are_valid = ((labels >= 0) & (labels < count) & (labels % 1 == 0)).all()
    return invalidate_unless(are_valid, dataset.backend.map(accumulate_fold, jnp.arange(count)))


def _detect_range_error(dataset: Dataset, parts: Moments) -> Flag:
    xx, yy = diagonal(parts.xx).max(0), parts.yy.max(0)
    detect = functools.partial(detect_underflow, dataset.backend, dataset, parts.weight.sum())
    underflows = detect(dataset.X, parts.x, xx).any() | detect(dataset.Y, parts.y, yy).any()
    return underflows | ~dataset.xp.isfinite(xx.sum() + yy.sum())
