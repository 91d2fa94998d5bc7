"""Host matrices that are not one dense array. Indexing is lazy, and `np.asarray` makes a block."""

from __future__ import annotations

__lazy_modules__ = ["jax.experimental.sparse", "scipy.sparse"]

import abc
import functools

import numpy as np
from jax.experimental.sparse import BCOO
from jaxtyping import Float
from scipy.sparse import csr_array

from jaxfound._backend.arrays import matmul
from jaxfound._backend.base import Backend
from jaxfound._backend.concrete import NumpyBackend
from jaxfound._backend.memory import require_memory
from jaxfound._backend.select import get_array_backend
from jaxfound._backend.types import Array, PyTree, SciPyMatrix

type Matrix = Array | Blockwise
"""A validated matrix."""

_DENSE_SHARE = 1 / 16
"""A row with more non-zeros than this is multiplied faster as a dense one."""
_BLOCK_VALUES = 2**22


class Blockwise(abc.ABC):
    shape: tuple[int, int]
    dtype: np.dtype
    ndim = 2

    @property
    def size(self) -> int:
        return self.shape[0] * self.shape[1]

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def T(self) -> Matrix:
        return np.asarray(self).T

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        dtype = np.dtype(dtype or self.dtype)
        remedy = "ridge and ridge_cv read such data in blocks, outside JAX transforms"
        require_memory(self.size * dtype.itemsize, "A dense copy of the data", remedy)
        return self._make_dense(dtype)

    @abc.abstractmethod
    def _make_dense(self, dtype: np.dtype) -> np.ndarray: ...

    @abc.abstractmethod
    def __getitem__(self, index: PyTree) -> Blockwise:
        """`[rows]` or `[:, columns]`."""

    @abc.abstractmethod
    def find_extremes(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the minimum and the maximum of each column."""


class Columns(Blockwise):
    """The columns of a tall data frame, without a copy."""

    def __init__(self, columns: list[np.ndarray], rows: int, dtype: np.dtype) -> None:
        self.columns, self.shape, self.dtype = columns, (rows, len(columns)), dtype

    def _make_dense(self, dtype: np.dtype) -> np.ndarray:
        return np.concatenate(self.columns, dtype=dtype).reshape(self.shape[::-1]).T

    def __getitem__(self, index: PyTree) -> Columns:
        if isinstance(index, tuple):
            chosen = np.arange(self.shape[1])[index[1]]
            return Columns([self.columns[j] for j in chosen], len(self), self.dtype)
        parts = [column[index] for column in self.columns]
        return Columns(parts, len(parts[0]), self.dtype)

    def find_extremes(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array([c.min() for c in self.columns]), np.array([c.max() for c in self.columns])


class Sparse(Blockwise):
    """A SciPy sparse matrix."""

    def __init__(self, matrix: SciPyMatrix) -> None:
        rows = csr_array(matrix)
        if not rows.has_canonical_format:  # SciPy would put the caller's entries in order
            rows = rows.copy()
            rows.sum_duplicates()
        self.matrix, self.shape, self.dtype = rows, rows.shape, rows.dtype

    @property
    def T(self) -> Sparse:
        return Sparse(self.matrix.T)

    def _make_dense(self, dtype: np.dtype) -> np.ndarray:
        return self.matrix.astype(dtype, copy=False).toarray()

    def __getitem__(self, index: PyTree) -> Sparse:
        return Sparse(self.matrix[index])

    def find_extremes(self) -> tuple[np.ndarray, np.ndarray]:
        columns = self.matrix.tocsc()
        return columns.min(0).toarray().ravel(), columns.max(0).toarray().ravel()

    def subtract(self, shift: Float[Array, " D"]) -> SciPyMatrix:
        """Return the rows minus a shift that is mostly 0, as a float64 SciPy matrix."""
        matrix = self.matrix.astype(np.float64, copy=False)
        if not shift.any():
            return matrix
        kind = type(matrix)
        return matrix - kind(np.ones((len(self), 1))) @ kind(shift[None])


def compute_sparse_gram(matrix: SciPyMatrix) -> Float[np.ndarray, "C C"]:
    """Return `matrix.T @ matrix` for a SciPy matrix, as a dense array."""
    matrix, width = matrix.tocsr(), matrix.shape[1]
    full = np.diff(matrix.indptr) > _DENSE_SHARE * width
    thin = matrix[~full] if full.any() else matrix
    gram = (thin.T.tocsr() @ thin).toarray()
    rows, step = np.flatnonzero(full), max(256, _BLOCK_VALUES // width)
    for start in range(0, len(rows), step):
        block = matrix[rows[start : start + step]].toarray()
        gram += block.T @ block
    return gram


def to_dense(values: Matrix) -> Array:
    return np.asarray(values) if isinstance(values, Blockwise) else values


def multiply_rows(X: Matrix, matrix: Float[Array, "D *T"]) -> Float[Array, "N *T"]:
    """Return `X @ matrix`, without making all of X dense or changing its dtype."""
    return _multiply_rows(get_array_backend(X, matrix), X, matrix)


@functools.singledispatch
def _multiply_rows(backend: Backend, X: Matrix, matrix: Array) -> Array:
    if isinstance(X, Sparse):
        return BCOO.from_scipy_sparse(X.matrix.astype(matrix.dtype)) @ matrix
    return matmul(to_dense(X), matrix)


@_multiply_rows.register(NumpyBackend)
def _(backend: NumpyBackend, X: Matrix, matrix: Array) -> Array:
    if isinstance(X, Sparse):
        return X.matrix @ matrix
    dtype, step = np.result_type(X.dtype, matrix.dtype), max(2048, 2**17 // X.shape[1])
    if len(X) <= step or (not isinstance(X, Blockwise) and X.dtype == dtype):
        return matmul(np.asarray(X, dtype), matrix)
    product, matrix = np.empty((len(X), *matrix.shape[1:]), dtype), np.asarray(matrix, dtype)
    for start in range(0, len(X), step):
        product[start : start + step] = np.asarray(X[start : start + step], dtype) @ matrix
    return product


def find_extremes(data: Matrix) -> tuple[Array, Array]:
    """Return the minimum and the maximum of each column."""
    return data.find_extremes() if isinstance(data, Blockwise) else (data.min(0), data.max(0))
