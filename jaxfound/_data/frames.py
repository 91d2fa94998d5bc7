"""Read pandas, polars and pyarrow data, through narwhals."""

from __future__ import annotations

__lazy_modules__ = ["narwhals.stable.v2"]

import decimal
import numbers
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from jaxfound._backend.types import Array, Names
from jaxfound._data.blockwise import Blockwise, Columns
from jaxfound._errors import InputError

type Table = nw.DataFrame | nw.Series
type RowIndex = Any
"""A pandas index. pandas is not a dependency."""

REAL = numbers.Real | np.bool_ | decimal.Decimal
_PLAIN = Array | Blockwise | list | tuple | numbers.Number | str | None
_IN_PLACE_MIN_ROWS = 2**14
"""Shorter columns are copied faster than they are visited one by one."""


def as_table(value: Any) -> Table | None:
    """Return `value` as a narwhals frame or series, or None if it is neither."""
    if isinstance(value, _PLAIN):
        return None
    if type(value).__name__ == "RecordBatch":
        value = nw.from_arrow(value, backend="pyarrow")
    try:
        table = nw.from_native(value, pass_through=True, allow_series=True)
    except nw.exceptions.DuplicateError:  # pandas allows repeated names, and narwhals does not
        table = nw.from_native(value.set_axis(range(value.shape[1]), axis=1))
    if isinstance(table, nw.LazyFrame):
        raise InputError("This data frame is lazy; collect it, or pass batches to stream_moments.")
    return table if isinstance(table, nw.DataFrame | nw.Series) else None


def get_column_names(value: Any) -> Names:
    """Return the column names of a data frame, or None for anything else."""
    if not hasattr(as_table(value), "columns"):
        return None
    return tuple(value.column_names if hasattr(type(value), "column_names") else value.columns)


def get_row_index(value: object) -> RowIndex | None:
    """Return the index of a pandas frame or series, or None for anything else."""
    if (table := as_table(value)) is None:
        return None
    return nw.maybe_get_index(table)


def require_same_rows(index: RowIndex | None, **arguments: object) -> None:
    """Rows are paired by position, which would go wrong if pandas labels them differently."""
    for name, value in arguments.items():
        other = None if index is None else get_row_index(value)
        if (
            index is not None
            and other is not None
            and len(other) == len(index)
            and not index.equals(other)
        ):
            raise InputError(
                f"X and {name} have different indexes, so their rows may not match; pass "
                f"{name}.loc[X.index], or {name}.to_numpy() if they are in the same order."
            )


def get_table_values(table: Table, name: str) -> np.ndarray | Columns:
    """Return the numbers in a frame or a series. A missing value becomes NaN."""
    if isinstance(table, nw.Series):
        return _get_column_values(table, name)
    rows, width = table.shape
    if not width:
        return np.empty((rows, 0))
    in_place = rows >= max(_IN_PLACE_MIN_ROWS, 16 * width)
    kind, *others = set(table.schema.values())
    floats = not others and kind.is_float()
    if floats and (not in_place or _wraps_one_array(table)):
        return table.to_numpy()
    columns = [
        column.to_numpy()
        if floats
        else _get_column_values(column, f"Column {column.name!r} of {name}")
        for column in table.iter_columns()
    ]
    values = Columns(columns, rows, np.result_type(*{column.dtype for column in columns}))
    return values if in_place else np.asarray(values)


def _wraps_one_array(table: nw.DataFrame) -> bool:
    """Return whether the frame exposes all its values without a copy."""
    return np.may_share_memory(table[:2].to_numpy(), next(table.iter_columns())[:2].to_numpy())


def _get_column_values(column: Any, name: str) -> np.ndarray:
    kind = column.dtype
    if kind.is_temporal():
        raise InputError(f"{name} holds dates or times; convert it to a number, such as of days.")
    if kind in (nw.String, nw.Categorical, nw.Enum):
        what = "text" if kind == nw.String else "categories"
        raise InputError(f"{name} holds {what}; encode it as numbers, such as one-hot, or drop it.")
    if not kind.is_float() and column.null_count():
        row = column.is_null().arg_true()[0]
        raise InputError(f"{name} has a missing value at row {row}; fill it or drop the row.")
    values = (column.cast(nw.Float64) if kind in (nw.Decimal, nw.Int128) else column).to_numpy()
    if values.dtype == object and all(isinstance(v, REAL) for v in values):
        return values.astype(np.float64)
    if values.dtype.kind not in "biuf" or values.ndim != 1:
        raise InputError(f"{name} holds values that are not real numbers; encode it or drop it.")
    return values
