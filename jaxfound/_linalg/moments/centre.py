"""Weighted means that stay exact beside huge offsets."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import absolute, divide, epsilon, get_namespace, matmul
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.base import Backend
from jaxfound._backend.traced import OptimisticBackend
from jaxfound._backend.types import Array
from jaxfound._backend.values import SplitFloat
from jaxfound._data.blockwise import Sparse

type Centring = Callable[[Array, Array], tuple[Centre, Array]]
"""A function like `centre_rows`."""


class Centre(NamedTuple):
    """Column means as `shift + rest`. One float would round away the spread of a timestamp."""

    shift: Float[Array, "*batch C"]
    rest: Float[Array, "*batch C"]

    @property
    def mean(self) -> Float[Array, "*batch C"]:
        return self.shift + self.rest

    def remove(self, rows: Float[Array, "n C"]) -> Float[Array, "*batch n C"]:
        centred = rows - self.shift[..., None, :]
        centred -= self.rest[..., None, :]
        return centred

    def compute_gap_to(self, other: Centre) -> Float[Array, "*batch C"]:
        return (other.shift - self.shift) + (other.rest - self.rest)

    def with_float32_shift(self) -> Centre:
        """Return the same host centre with a shift that is exact in float32."""
        shift = np.clip(self.shift, -1e38, 1e38).astype(np.float32).astype(np.float64)
        shift = np.where(np.abs(self.shift) < 1e38, shift, self.shift)
        return Centre(shift, self.rest + (self.shift - shift))

    def add_origin(self, origin: SplitFloat) -> Centre:
        """Return the centre of the rows before `origin` was subtracted from them."""
        xp, shape = get_namespace(self.shift), self.shift.shape
        rest = self.mean if origin.low is None else self.mean + xp.broadcast_to(origin.low, shape)
        return Centre(xp.broadcast_to(origin.high, shape).astype(rest.dtype), rest)

    def zeroed(self) -> Centre:
        zeros = get_namespace(self.shift).zeros_like(self.shift)
        return Centre(zeros, zeros)


def find_centre(
    rows: Float[Array, "*batch n C"], weights: Float[Array, "*batch n"]
) -> tuple[Centre, Array]:
    """Return the centre of the rows, and a copy of them minus its `shift`."""
    xp = get_namespace(rows, weights)
    shares = divide(weights, weights.sum(-1, keepdims=True))[..., None, :]
    mean = matmul(shares, rows)
    heaviest = _take_heaviest_row(rows, weights)
    # Shifting a constant column by its own value, not its rounded mean, leaves exact zeros.
    rounding = rows.shape[-2] * epsilon(rows) * absolute(heaviest)
    shift = stop_gradient(xp.where(absolute(mean - heaviest) <= rounding, heaviest, mean))
    shifted = rows - shift
    return Centre(shift[..., 0, :], matmul(shares, shifted)[..., 0, :]), shifted


def _take_heaviest_row(rows: Array, weights: Array) -> Float[Array, "*batch 1 C"]:
    if rows.ndim == 2:  # NumPy's general form costs as much as centring a small block
        return rows[weights.argmax()][None]
    return get_namespace(rows).take_along_axis(rows, weights.argmax(-1)[..., None, None], -2)


def centre_rows(rows: Float[Array, "*batch n C"], weights: Array) -> tuple[Centre, Array]:
    """Return the centre of the rows, and a centred copy of them."""
    centre, shifted = find_centre(rows, weights)
    shifted -= centre.rest[..., None, :]
    return centre, shifted


def compute_mean_offset(rows: Array, pivot: Array, weights: Array) -> Float[Array, "*batch 1 C"]:
    """Return the weighted mean of `rows - pivot`, which is exactly 0 for a constant column."""
    sums = (weights[..., None] * (rows - pivot)).sum(-2, keepdims=True)
    return divide(sums, weights.sum(-1)[..., None, None])


def _centre_about(pivot: Array, rows: Array, weights: Array) -> tuple[Centre, Array]:
    """Centre with one pass for the mean. If `pivot` is an outlier the other rows lose digits, but
    no more than their Gram matrix does."""
    pivot = stop_gradient(pivot)
    rest = compute_mean_offset(rows, pivot, weights)
    shift = stop_gradient(pivot + rest)
    return Centre(shift[..., 0, :], ((pivot - shift) + rest)[..., 0, :]), (rows - pivot) - rest


def _centre_about_first_row(rows: Array, weights: Array) -> tuple[Centre, Array]:
    return _centre_about(rows[..., :1, :], rows, weights)


def _centre_about_heaviest_row(rows: Array, weights: Array) -> tuple[Centre, Array]:
    return _centre_about(_take_heaviest_row(rows, weights), rows, weights)


@functools.singledispatch
def get_centring(backend: Backend, is_uniform: bool) -> Centring:
    """Return the way to centre rows. With `is_uniform`, the first row is known to have weight."""
    return centre_rows


@get_centring.register(OptimisticBackend)
def _(backend: OptimisticBackend, is_uniform: bool) -> Centring:
    return _centre_about_first_row if is_uniform else _centre_about_heaviest_row


def find_sparse_shift(
    rows: Sparse, weights: Float[Array, " n"], share: float
) -> Float[np.ndarray, " C"]:
    """Return the centre of columns non-zero in over `share` of the rows; only those cancel."""
    shift = np.zeros(rows.shape[1])
    common = np.flatnonzero(weights @ (rows.matrix != 0) > share * weights.sum())
    if len(common):
        shift[common] = find_centre(np.asarray(rows[:, common], weights.dtype), weights)[0].shift
    return shift


def pool_centres(
    centres: Centre, weights: Float[Array, "*batch parts"]
) -> tuple[Centre, Float[Array, "*batch parts C"]]:
    """Return the centre of several parts together, and the distance of each part from it."""
    shift, rest = (part[weights.argmax(-1)] for part in centres)
    gaps = (centres.shift - shift[..., None, :]) + (centres.rest - rest[..., None, :])
    mean = matmul(divide(weights, weights.sum(-1, keepdims=True))[..., None, :], gaps)
    return Centre(shift, rest + mean[..., 0, :]), gaps - mean
