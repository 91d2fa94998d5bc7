"""Turn what callers pass into arrays, or say why that cannot be done."""

from __future__ import annotations

import sys
from collections.abc import Hashable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Real

from jaxfound._backend.arrays import get_namespace
from jaxfound._backend.types import Array, ArrayLike, MatrixLike, Names
from jaxfound._backend.values import as_array, if_concrete, prefer_host, transfer_to_host
from jaxfound._data.blockwise import Blockwise, Matrix, Sparse, find_extremes, to_dense
from jaxfound._data.frames import REAL, as_table, get_column_names, get_row_index, get_table_values
from jaxfound._errors import InputError

type FactorsLike = ArrayLike | Mapping[Hashable, float]
"""A number for each column, by position or by name."""

_WEIGHT_RANGE = (1e-100, 1e100)


def as_numbers(value: object, name: str) -> Array:
    """Return `value` as an array of booleans, integers or floats, without a copy where possible."""
    return to_dense(_read(value, name))


def _read(value: Any, name: str) -> Matrix:
    if isinstance(value, Blockwise):
        return value
    if hasattr(value, "toarray"):
        return _require_real(Sparse(value) if value.ndim == 2 else value.toarray(), name)
    if (table := as_table(value)) is not None:
        # pandas gives the accessor only to a frame whose columns are all sparse.
        if (
            hasattr(getattr(value, "sparse", None), "to_coo")
            and value.ndim == 2
            and all(kind.fill_value == 0 for kind in value.dtypes)
        ):
            return _read(value.sparse.to_coo(), name)
        return get_table_values(table, name)
    if "torch" in sys.modules and isinstance(value, sys.modules["torch"].Tensor):
        value = _from_torch(value, name)
    if np.ma.isMaskedArray(value) and np.ma.is_masked(value):
        raise InputError(f"{name} has masked entries; fill them or drop their rows.")
    try:
        array = as_array(value)
    except ValueError as error:
        raise InputError(f"{name} is not rectangular; give every row the same length.") from error
    if array.dtype == object:
        for index, item in np.ndenumerate(array):
            if not isinstance(item, REAL):
                raise InputError(
                    f"{name} holds {item!r}{_format_position(index)}, which is not a real number; "
                    "encode text as numbers and fill missing values."
                )
        return array.astype(np.float64)
    return _require_real(array, name)


def _from_torch(tensor: Any, name: str) -> np.ndarray:
    torch = sys.modules["torch"]
    if tensor.device.type != "cpu" or tensor.layout != torch.strided:
        raise InputError(
            f"{name} is not a dense tensor on the CPU; convert it with .cpu().to_dense()."
        )
    if tensor.dtype == torch.bfloat16:
        return tensor.detach().view(torch.int16).numpy().view(jnp.bfloat16)
    return tensor.numpy(force=True)


def _require_real(array: Matrix, name: str) -> Matrix:
    if array.dtype.kind == "c":
        raise InputError(f"{name} is complex; pass real and imaginary parts as separate columns.")
    if array.dtype.kind not in "biu" and not jnp.issubdtype(array.dtype, jnp.floating):
        kind = "text" if array.dtype.kind in "SUT" else f"{array.dtype} values"
        raise InputError(f"{name} holds {kind}; encode it as numbers first.")
    return array


def format_names(names: Names, count: int) -> tuple[str, ...]:
    """Return the columns' names as text, or x0, x1, ... if they have none."""
    return tuple(map(str, names or (f"x{j}" for j in range(count))))


def as_features(X: MatrixLike | Matrix) -> Matrix:
    """Return `X` as a `Matrix` with a row per observation."""
    X = _read(X, "X")
    if X.ndim != 2:
        raise InputError(
            f"X must have shape (rows, features), not {X.shape}; "
            "for a single feature pass X.reshape(-1, 1), for a single row X.reshape(1, -1)."
        )
    return X


def as_fitted_features(X: MatrixLike | Matrix, fitted: Names, count: int) -> Matrix:
    """Return `X` with the `count` columns of an earlier fit. A data frame's are matched by name."""
    given, X = get_column_names(X), as_features(X)
    if fitted is not None and given is not None and given != fitted:
        X = X[:, find_column_indices(fitted, given, "X")]
    if X.shape[1] != count:
        raise InputError(f"The model has {count} features but X has {X.shape[1]} columns.")
    return X


def as_complete_rows(X: MatrixLike | Matrix, fitted: Names, count: int) -> Matrix:
    """`as_fitted_features`, where a data frame may have no missing values."""
    rows = as_fitted_features(X, fitted, count)
    if (given := get_column_names(X)) is not None:
        require_finite(rows, "X", fitted or given)
    return rows


def find_column_indices(fitted: tuple, given: tuple, name: str) -> list[int]:
    """Return the index of each fitted column among the given ones."""

    def list_absent(names: tuple, others: set) -> str:
        found = [repr(each) for each in names if each not in others]
        return ", ".join(found[:10]) + (f" and {len(found) - 10} more" if found[10:] else "")

    missing, unknown = list_absent(fitted, set(given)), list_absent(given, set(fitted))
    faults = [f"lacks the columns {missing}"] * bool(missing)
    faults += [f"has the unknown columns {unknown}"] * bool(unknown)
    if not faults and len(set(fitted)) < max(len(fitted), len(given)):
        faults = ["repeats a column name and differs in order"]
    if faults:
        raise InputError(f"{name} {', and '.join(faults)}; pass the columns that were fitted.")
    position = {each: i for i, each in enumerate(given)}
    return [position[each] for each in fitted]


def as_targets(y: ArrayLike, rows: int) -> Real[Array, "N *T"]:
    """Return `y` as a vector, or a matrix with a column per target."""
    y = as_numbers(y, "y")
    if y.ndim not in (1, 2):
        raise InputError(f"y must have shape (rows,) or (rows, targets), not {y.shape}.")
    if len(y) != rows:
        raise InputError(f"X has {rows} rows but y has {len(y)}; they must have the same length.")
    if y.size == 0:
        raise InputError(f"y is empty (shape {y.shape}); pass at least one row and one target.")
    return y


def as_weights(sample_weight: ArrayLike | None, rows: int) -> Float[Array, " N"] | None:
    """Return a non-negative weight per row, or None for equal weights."""
    if sample_weight is None:
        return None
    weights = as_non_negative(sample_weight, "sample_weight")
    if weights.shape != (rows,):
        raise InputError(
            f"sample_weight has shape {weights.shape}; pass one weight for each of the {rows} rows."
        )
    if_concrete(_require_usable_weights, weights)
    return weights


def _require_usable_weights(weights: Array) -> None:
    if (largest := weights.max()) == 0:
        raise InputError("sample_weight is zero everywhere; give some row a positive weight.")
    if not _WEIGHT_RANGE[0] <= largest <= _WEIGHT_RANGE[1]:
        raise InputError(
            f"The largest sample_weight, {largest:g}, is outside {_WEIGHT_RANGE}; "
            "divide the weights and alpha by it."
        )


def reorder_by_names(names: Names, values: Any, name: str) -> Any:
    """Return a pandas series that is labelled by these column names, in their order."""
    index = None if names is None else get_row_index(values)
    if index is None or tuple(index) == names or set(index).isdisjoint(names):  # type: ignore[arg-type]
        return values
    return values.iloc[find_column_indices(names, tuple(index), f"The index of {name}")]  # type: ignore[arg-type]


def as_named_targets(y: ArrayLike, rows: int, names: Names) -> Real[Array, "N *T"]:
    """`as_targets`, with a data frame's columns in the order of an earlier fit."""
    given, y = get_column_names(y), as_targets(y, rows)
    return (
        y
        if not (names and given) or given == names
        else y[:, find_column_indices(names, given, "y")]
    )


def as_grid(alphas: ArrayLike | None) -> Float[Array, " L"] | None:
    """Return a grid of penalties, or None for the default grid."""
    if alphas is None:
        return None
    grid = as_non_negative(alphas, "alphas")
    if grid.ndim > 1 or grid.size == 0:
        raise InputError(f"alphas has shape {grid.shape}; pass a flat list of one or more values.")
    return grid.reshape(-1)


def as_alpha(alpha: ArrayLike, y: Array, targets: Names = None) -> Float[Array, "*T"]:
    """Return one penalty, or one for each column of `y`."""
    alpha = as_non_negative(reorder_by_names(targets, alpha, "alpha"), "alpha")
    if alpha.shape not in ((), (1,), y.shape[1:]):
        raise InputError(
            f"alpha has shape {alpha.shape} but y has shape {y.shape}; pass one alpha or one per "
            "target. For a grid of alphas use ridge_path or ridge_cv."
        )
    return alpha.reshape(()) if alpha.size == 1 else alpha


def as_factors(
    factors: FactorsLike | None, count: int, names: Names, name: str
) -> Float[Array, " D"] | None:
    """Return a non-negative number for each column. A dict or a series is matched by name."""
    if factors is None:
        return None
    if isinstance(factors, dict):
        given, factors = factors, [1] * count
        position = {j: j for j in range(count)} | {each: j for j, each in enumerate(names or ())}
        for column, factor in given.items():
            if column not in position:
                raise InputError(f"{name} has {column!r}, which is no column of X; correct it.")
            factors[position[column]] = factor
    factors = reorder_by_names(names, factors, name)
    factors = as_non_negative(factors, name)
    if factors.shape != (count,):
        raise InputError(f"{name} has shape {factors.shape}; pass one for each of {count} columns.")
    if if_concrete(np.count_nonzero, factors) == 0:
        raise InputError(f"{name} is 0 for every column; for no penalty at all use alpha=0.")
    return factors


def as_non_negative(value: object, name: str) -> Array:
    """Return a tracer as it is; anything else as a checked float64 copy on the host."""
    array = as_numbers(value, name)
    return array if (checked := if_concrete(_copy_non_negative, array, name)) is None else checked


def _copy_non_negative(values: Array, name: str) -> np.ndarray:
    array = np.array(transfer_to_host(values), np.float64)
    require_finite(array, name)
    if (array < 0).any():
        index = tuple(np.argwhere(array < 0)[0].tolist())
        raise InputError(
            f"{name} is negative ({array[index]:g}){_format_position(index)}; "
            "use values of 0 or more."
        )
    return array


def as_between(value: object, name: str, low: float, high: float = np.inf) -> Float[Array, ""]:
    """Return one number strictly between the limits. A tracer's value cannot be checked."""
    number = as_numbers(value, name)
    if number.ndim or if_concrete(lambda x: low < float(x) < high, number) is False:
        expected = f"above {low}" if high == np.inf else f"strictly between {low} and {high}"
        raise InputError(f"{name} must be one number {expected}, not {value!r}.")
    return prefer_host(number, np.float64)


def require_finite(array: Matrix, name: str, names: Names = None) -> None:
    """Raise an error that locates a NaN or an infinity. A tracer cannot be checked."""
    if_concrete(_require_finite, array, name, names)


def _require_finite(array: Matrix, name: str, names: Names) -> None:
    xp = get_namespace(array)
    if array.size == 0:
        return
    if not isinstance(array, Blockwise) and xp.isfinite(array.min()) & xp.isfinite(array.max()):
        return
    column: tuple[int, ...] = ()
    if array.ndim == 2:
        low, high = find_extremes(array)
        if (finite := xp.isfinite(low) & xp.isfinite(high)).all():
            return
        column = (j := int(finite.argmin()),)
        array = array[:, j : j + 1]
    values = to_dense(array).ravel()
    row = int(xp.isfinite(values).argmin())
    value, kind = ("NaN", "missing") if xp.isnan(values[row]) else ("infinity", "infinite")
    where = _format_position((row, *column)[: array.ndim]) + (
        f" ({names[column[0]]!r})" if names else ""
    )
    raise InputError(f"{name} has {value}{where}; drop or replace {kind} values.")


def _format_position(index: tuple[int, ...]) -> str:
    parts = [f"{axis} {i}" for axis, i in zip(("row", "column"), index, strict=False)]
    return " at " + ", ".join(parts) if parts else ""
