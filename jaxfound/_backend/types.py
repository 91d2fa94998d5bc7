"""Type aliases for the roles that arrays and callers' data play."""

from __future__ import annotations

from collections.abc import Hashable
from typing import TYPE_CHECKING, Any

import jax
import numpy as np
from numpy.typing import ArrayLike

if TYPE_CHECKING:
    from scipy.sparse import sparray, spmatrix

__all__ = ["Array", "ArrayLike", "Flag", "MatrixLike", "Names", "PyTree", "Scalar", "SciPyMatrix"]

Array = jax.Array | np.ndarray
type Scalar = Array | np.number | float
"""One number: a Python value, or an array of shape ()."""
type Flag = Array | np.bool | bool
type SciPyMatrix = sparray | spmatrix
type MatrixLike = ArrayLike | SciPyMatrix
"""A caller's matrix: an array, a tensor, a data frame, nested lists or a sparse matrix."""
type Names = tuple[Hashable, ...] | None
"""The column names of a data frame, or None for unnamed columns."""
type PyTree = Any
"""Nested containers of arrays whose structure the caller decides."""
