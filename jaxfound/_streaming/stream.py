"""One pass over data that come in batches."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import numpy as np

from jaxfound._backend.types import ArrayLike, MatrixLike
from jaxfound._data.frames import as_table
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.progress import make_progress_bar
from jaxfound._errors import InputError, NumericalError
from jaxfound._streaming.fold_moments import FoldMoments, compute_fold_moments

_DEFAULT_FOLDS = 5


def stream_moments(
    batches: Iterable[object],
    n_folds: int | None = None,
    *,
    target: Hashable | list[Hashable] = None,
    fold: Hashable = None,
    weight: Hashable = None,
    start: FoldMoments | None = None,
    after_batch: Callable[[FoldMoments], object] | None = None,
    progress: bool | None = None,
) -> FoldMoments:
    """The `moments` of all batches together. A batch is not used once the next is asked for.

    Args:
        batches: Each is `(X, y)`, `(X, y, fold)` or `(X, y, fold, sample_weight)`, where `fold` may
            be None. With `target`, each is one data frame.
        n_folds: Without fold labels, row i of the stream is in fold `i % n_folds`; by default 5.
        target: The name of the column that is y, or a list of names. The other columns are X.
        fold: With `target`, the name of a column of fold labels.
        weight: With `target`, the name of a column of weights.
        start: Earlier moments to add to. `batches` must begin where those ended.
        after_batch: Gets the moments so far, for example to save them.
        progress: Whether to show a progress bar. By default it appears after two seconds.

    Raises:
        Any error, an interrupt too, has the moments of the batches before it as `error.moments`.
    """
    if target is None and (fold is not None or weight is not None):
        raise InputError("fold and weight name columns of a data frame; pass target too.")
    if start is not None and not isinstance(start, FoldMoments):
        raise InputError(f"start must be the result of moments or stream_moments, not {start!r}.")
    total = None if start is None else start.to_float64()
    first = 0 if total is None else int(total.batches)
    with make_progress_bar(progress, "row") as bar:
        try:
            for number, batch in enumerate(batches, first):
                try:
                    parts = (
                        _parse_tuple(batch)
                        if target is None
                        else _parse_frame(batch, target, fold, weight)
                    )
                    total = _add_batch(total, number, n_folds, *parts)
                except (InputError, NumericalError) as error:
                    raise type(error)(f"In batch {number}: {error}") from None
                except ValueError as error:  # from NumPy, for ragged lists
                    raise InputError(f"In batch {number}: {error}") from error
                bar.update(np.shape(parts[0])[0])
                if after_batch is not None and total is not None:
                    after_batch(total)
        except BaseException as error:
            error.moments = total  # type: ignore[attr-defined]
            error.add_note("The moments of the batches before this are in the error's .moments.")
            raise
    if total is None:
        raise InputError("batches gave no rows; an iterator can be read only once.")
    return total


def _add_batch(
    total: FoldMoments | None,
    number: int,
    n_folds: int | None,
    X: MatrixLike,
    y: ArrayLike,
    fold: ArrayLike | None,
    weights: ArrayLike | None,
) -> FoldMoments | None:
    batches = np.int64(number + 1)
    if np.shape(X)[:1] == np.shape(y)[:1] == (0,):
        return total and dataclasses.replace(total, batches=batches)
    if fold is None and n_folds is None:
        n_folds = _DEFAULT_FOLDS
    if (
        fold is None
        and total is not None
        and total.folds != tuple(range(min(int(total.rows), n_folds or 0)))
    ):
        raise InputError(
            f"Earlier rows are in {len(total.folds)} folds that were not assigned with "
            f"n_folds={n_folds}; pass the same n_folds, or fold labels, throughout."
        )
    weightless = (
        weights is not None
        and np.shape(weights) == np.shape(X)[:1]
        and not np.asarray(weights).any()
    )
    inputs = ValidatedInputs.validate(X, y, None if weightless else weights, True, False)
    if weightless:  # which is no fault in one batch of many
        inputs = inputs.replace(weights=np.zeros(len(inputs.X)))
    own = compute_fold_moments(0 if total is None else int(total.rows), inputs, fold, n_folds)
    return dataclasses.replace(own if total is None else total + own, batches=batches)


def _parse_tuple(batch: object) -> tuple:
    if not isinstance(batch, tuple | list) or not 2 <= len(batch) <= 4:
        raise InputError(
            "A batch must be (X, y), (X, y, fold) or (X, y, fold, sample_weight). For whole data "
            "frames, name the column of y with target=."
        )
    return (*batch, None, None)[:4]


def _parse_frame(
    batch: object, target: Hashable | list[Hashable], fold: Hashable, weight: Hashable
) -> tuple:
    table: Any = as_table(batch)
    if not hasattr(table, "columns"):
        raise InputError(f"With target, a batch must be a data frame, not {type(batch).__name__}.")
    named = [
        *(target if isinstance(target, list) else [target]),
        *(n for n in (fold, weight) if n is not None),
    ]
    if missing := [name for name in named if name not in table.columns]:
        raise InputError(f"There is no column {missing[0]!r}; check target, fold and weight.")

    y, fold, weight = (
        None if name is None or isinstance(name, list) else table.get_column(name).to_native()
        for name in (target, fold, weight)
    )
    if isinstance(target, list):
        y = table[:, [table.columns.index(name) for name in target]].to_native()
    return table.drop(named).to_native(), y, fold, weight
