"""Sums and products that return their rounding error too, as a pair `high + low`."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import get_namespace, matmul
from jaxfound._backend.types import Array


def two_sum(a: Array, b: Array) -> tuple[Array, Array]:
    """Return `a + b`, exactly."""
    high = a + b
    from_b = high - a
    return high, (a - (high - from_b)) + (b - from_b)


def floor_to_power_of_two(values: Array) -> Array:
    """Return the largest power of two that is at most each non-negative value, and 1 for 0."""
    xp, fraction_bits = get_namespace(values), np.finfo(values.dtype).nmant
    bits = xp.where(values > 0, values, 1).view(f"int{8 * values.dtype.itemsize}")
    return (bits >> fraction_bits << fraction_bits).view(values.dtype)


def two_product(a: Float[Array, "m k"], b: Float[Array, "k n"]) -> tuple[Array, Array]:
    """Return `a @ b` to about one and a half times the working precision, by ordinary products.

    Each factor is cut into slices of so few bits that their products and sums are exact.
    """
    bits = (np.finfo(a.dtype).nmant + 1 - len(b).bit_length()) // 2
    a1, a2, a3 = _split_bits(a, 1, bits)
    b1, b2, b3 = _split_bits(b, 0, bits)
    high, low = two_sum(matmul(a1, b1), matmul(a1, b2))
    high, lower = two_sum(high, matmul(a2, b1))
    return high, low + lower + matmul(a1, b3) + matmul(a2, b2 + b3) + matmul(a3, b)


def _split_bits(matrix: Array, axis: int, bits: int) -> tuple[Array, Array, Array]:
    xp = get_namespace(matrix)
    step = floor_to_power_of_two(xp.abs(matrix).max(axis, keepdims=True)) * 2.0 ** (1 - bits)
    step = xp.maximum(step, float(np.finfo(matrix.dtype).tiny) * 2.0 ** (bits + 1))
    first = xp.rint(matrix / step) * step
    rest, step = matrix - first, step * 2.0**-bits
    second = xp.rint(rest / step) * step
    return first, second, rest - second
