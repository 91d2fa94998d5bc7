"""Detect data whose squares leave the range of the working dtype."""

from __future__ import annotations

import functools

import numpy as np
from jaxtyping import Bool

from jaxfound._backend.arrays import absolute, epsilon
from jaxfound._backend.base import Backend
from jaxfound._backend.concrete import NumpyBackend
from jaxfound._backend.traced import OptimisticBackend
from jaxfound._backend.types import Array, Flag, Scalar
from jaxfound._data.blockwise import Matrix, find_extremes
from jaxfound._data.dataset import FLOAT32, Dataset
from jaxfound._linalg.moments.centre import Centre
from jaxfound._linalg.spectrum import RidgeFactorization


def detect_range_error(dataset: Dataset, whole: RidgeFactorization, alphas: Array | None) -> Flag:
    """Return whether the data hold NaN or infinity, or their squares overflow or underflow."""
    xp, xx = dataset.xp, whole.xx * whole.scale**2
    matters = np.True_
    if alphas is not None and not dataset.options.standardize and dataset.factors is None:
        # A penalty far above the squares of a column leaves its coefficient negligible anyway.
        matters = alphas.min() <= dataset.min_square**0.5
    detect = functools.partial(detect_underflow, dataset.backend, dataset, whole.weight)
    in_x = ~xp.isfinite(xx + whole.xx) | matters & detect(dataset.X, whole.x, xx)
    in_y = ~xp.isfinite(whole.yy) | detect(dataset.Y, whole.y, whole.yy)
    if dataset.is_wide and dataset.options.dtype == FLOAT32:  # the dual solution is about y / XXᵀ
        in_y |= (whole.yy > 0) & (whole.yy**0.5 < dataset.min_square * whole.xx.sum())
    return xp.concatenate([in_x, in_y]).any()


@functools.singledispatch
def detect_underflow(
    backend: Backend, dataset: Dataset, weight: Scalar, data: Matrix, centre: Centre, squares: Array
) -> Bool[Array, " C"]:
    """Return which columns vary, but too little for their sum of `squares` to show it."""
    is_small = squares <= dataset.min_square * weight

    def read_rows() -> Array:
        return _is_tiny(
            absolute(dataset.cast(data) - dataset.cast(data[:1])).max(0), dataset.min_square
        )

    return backend.cond(is_small.any(), read_rows, lambda: is_small)


@detect_underflow.register(NumpyBackend)
def _(
    backend: Backend, dataset: Dataset, weight: Scalar, data: Matrix, centre: Centre, squares: Array
) -> Array:
    if (is_small := squares <= dataset.min_square * weight).any():
        low, high = find_extremes(data[:, np.flatnonzero(is_small)])
        is_small[is_small.copy()] = _is_tiny(
            dataset.cast(high) - dataset.cast(low), dataset.min_square
        )
    return is_small


@detect_underflow.register(OptimisticBackend)
def _(
    backend: Backend, dataset: Dataset, weight: Scalar, data: Matrix, centre: Centre, squares: Array
) -> Array:
    """Without a pass over the rows: values that are not tiny cannot differ by a tiny amount."""
    level = absolute(centre.mean) + absolute(dataset.cast(data[0]))
    is_suspect = (squares > 0) | _is_tiny(level, dataset.min_square / epsilon(squares) ** 2)
    return (squares <= dataset.min_square * weight) & is_suspect


def _is_tiny(sizes: Array, min_square: float) -> Array:
    return (sizes > 0) & (sizes < min_square**0.5)
