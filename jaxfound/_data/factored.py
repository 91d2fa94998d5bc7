"""Coefficients that are too many to hold, as a product of two smaller matrices."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import matmul
from jaxfound._backend.memory import require_memory
from jaxfound._backend.types import Array, PyTree
from jaxfound._data.results import record


@record
class Factored:
    """The matrix `left @ right`. Indexing forms a part of it, and `np.asarray` all of it."""

    left: Float[Array, "D r"]
    right: Float[Array, "r T"]
    ndim = 2

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), self.right.shape[1]

    @property
    def dtype(self) -> np.dtype:
        return self.left.dtype

    @property
    def T(self) -> Factored:
        return Factored(self.right.T, self.left.T)

    def __len__(self) -> int:
        return len(self.left)

    def __getitem__(self, index: PyTree) -> Array:
        rows, columns = index if isinstance(index, tuple) else (index, slice(None))
        if np.ndim(rows) and np.ndim(columns):
            raise IndexError("Index one axis with a list at a time, as in coef[:, targets][rows].")
        if isinstance(rows, int) and rows >= len(self):  # JAX would not end a loop over the rows
            raise IndexError(f"There are {len(self)} rows.")
        left, right = self.left[rows], self.right[:, columns]
        size = left.size // left.shape[-1] * (right.size // len(right)) * self.dtype.itemsize
        require_memory(size, "These coefficients", "take some at a time, as in coef[:, :1000]")
        return matmul(left, right)

    def __array__(self, dtype: np.dtype | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)
