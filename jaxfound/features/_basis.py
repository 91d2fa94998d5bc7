"""What every basis shares: shift and scale the inputs, then expand them."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfound._backend import threads
from jaxfound._backend.arrays import matmul
from jaxfound._backend.base import Backend
from jaxfound._backend.concrete import NumpyBackend
from jaxfound._backend.linalg import CACHED_VALUES
from jaxfound._backend.memory import require_memory
from jaxfound._backend.select import get_array_backend
from jaxfound._backend.types import Array, ArrayLike, MatrixLike, Names, PyTree
from jaxfound._backend.values import if_concrete, require_concrete, split_difference
from jaxfound._data.blockwise import Matrix, to_dense
from jaxfound._data.dataset import get_working_dtype
from jaxfound._data.frames import get_column_names, get_row_index, require_same_rows
from jaxfound._data.results import record, static
from jaxfound._data.validation import (
    as_features,
    as_fitted_features,
    as_numbers,
    as_weights,
    format_names,
    require_finite,
)
from jaxfound._errors import InputError, NumericalError
from jaxfound._linalg.design import compute_standard_deviations
from jaxfound._linalg.moments.centre import centre_rows


@record
class Basis:
    """The columns `(X − shift) / scale`, which other bases go on to expand. An immutable pytree."""

    shift: Float[Array, " D"]
    scale: Float[Array, " D"]
    input_names: Names = static(kw_only=True)

    @property
    def size(self) -> int:
        """The number of features."""
        return len(self.shift)

    @property
    def names(self) -> tuple[str, ...]:
        """A name for each feature."""
        return format_names(self.input_names, len(self.shift))

    def transform(self, X: MatrixLike) -> Float[Array, "N size"]:
        """The features of the rows of `X`. A data frame's columns are matched by name."""
        X = as_fitted_features(as_columns(X, len(self.shift)), self.input_names, len(self.shift))
        dtype = get_working_dtype(X)
        require_feature_memory(len(X), self.size, dtype)
        return _transform(get_array_backend(X, self.shift), self, X, dtype)

    def expand(self, scaled: Float[Array, "n D"]) -> Float[Array, "n size"]:
        return scaled


@functools.singledispatch
def _transform(backend: Backend, basis: Basis, X: Matrix, dtype: np.dtype) -> Array:
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    shifted = jnp.asarray(_subtract_shift(to_dense(X), basis.shift), dtype)
    basis = jax.tree.map(lambda leaf: jnp.asarray(leaf, dtype), basis)
    return basis.expand(shifted / basis.scale[None])


@_transform.register(NumpyBackend)
def _(backend: NumpyBackend, basis: Basis, X: Matrix, dtype: np.dtype) -> Array:
    features = np.empty((len(X), basis.size), dtype)
    # A block should fit the cache, but a large basis must be read for more than a few rows.
    step = max(CACHED_VALUES // basis.size, min(256, 32 * CACHED_VALUES // basis.size), 1)

    def fill(start: int) -> bool:
        rows = slice(start, start + step)
        features[rows] = basis.expand((to_dense(X[rows]) - basis.shift) / basis.scale)
        return bool(np.isfinite(features[rows]).all())

    starts = range(0, len(X), step)
    with np.errstate(all="ignore"):
        are_finite = threads.map_in_threads(
            fill, starts, threads.count_workers(len(starts) // 4, size=1)
        )
    if not all(are_finite):
        require_finite(X, "X", basis.input_names)
        raise NumericalError(f"The features overflow {dtype}; rescale X or use fewer.")
    return features


def _subtract_shift(X: Array, shift: Array) -> Array:
    """Return `X - shift` for JAX, whose float32 would round an integer timestamp first."""
    is_wide_integer = X.dtype.kind in "iu" and X.dtype.itemsize >= 4
    if not is_wide_integer or (known := if_concrete(np.asarray, shift)) is None:
        return X - shift[None]
    whole = np.clip(known, 0 if X.dtype.kind == "u" else -(2**31), 2**31 - 1).astype(X.dtype)
    gaps = split_difference(X, whole[None], jax.dtypes.canonicalize_dtype(np.float64)).high
    return gaps - (known - whole)[None]


class Sample(NamedTuple):
    """The rows that a basis is fitted on. On the host they are float64 and all have weight."""

    X: Float[Array, "N D"]
    weights: Float[Array, " N"]
    names: Names

    @staticmethod
    def validate(X: MatrixLike, sample_weight: ArrayLike | None) -> Sample:
        require_same_rows(get_row_index(X), sample_weight=sample_weight)
        X = as_columns(X, 1)
        names, X = get_column_names(X), to_dense(as_features(X))
        if X.size == 0:
            raise InputError(f"X is empty (shape {X.shape}); pass at least one row and one column.")
        weights = as_weights(sample_weight, len(X))
        weights = np.ones(len(X)) if weights is None else weights
        if (sample := if_concrete(Sample._read_rows, X, weights, names)) is not None:
            return sample
        dtype = jax.dtypes.canonicalize_dtype(get_working_dtype(X))
        return Sample(jnp.asarray(X, dtype), jnp.asarray(weights, dtype), names)

    @staticmethod
    def _read_rows(X: Array, weights: Array, names: Names) -> Sample:
        X = np.asarray(X, np.float64)
        require_finite(X, "X", names)
        kept = slice(None) if weights.all() else weights > 0
        return Sample(X[kept], weights[kept], names)

    def standardizer(self) -> Basis:
        centre, shifted = centre_rows(self.X, self.weights)
        shifted *= shifted
        scale = compute_standard_deviations(matmul(self.weights, shifted), self.weights.sum())
        return Basis(centre.mean, scale, input_names=self.names)

    def require_concrete(self, what: str) -> None:
        require_concrete(
            f"The values of X decide {what}, so fit the basis outside the JAX transform; "
            "its transform method works inside.",
            self.X,
            self.weights,
        )


def standardizer(X: MatrixLike, *, sample_weight: ArrayLike | None = None) -> Basis:
    """Columns of mean 0 and variance 1 on these rows. A constant column becomes 0."""
    return Sample.validate(X, sample_weight).standardizer()


def as_columns(X: PyTree, count: int) -> MatrixLike:
    """Return `X`, or for a single input given as a vector, a matrix of that one column."""
    if hasattr(type(X), "to_frame") and X.name not in (None, ""):
        X = X.to_frame()
    if get_column_names(X) is not None:
        return X
    X = as_numbers(X, "X")
    return X[:, None] if X.ndim == 1 and count == 1 else X


def require_feature_memory(rows: int, size: int, dtype: type | np.dtype = np.float64) -> None:
    what = f"An expansion to {size:,} features of {rows:,} rows"
    require_memory(rows * size * np.dtype(dtype).itemsize, what, "use fewer features or rows")
