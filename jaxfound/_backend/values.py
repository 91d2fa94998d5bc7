"""Access to the values of callers' arrays, which a tracer does not have."""

from __future__ import annotations

__lazy_modules__ = ["jax.experimental"]

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import Float

from jaxfound._backend.arrays import get_namespace, is_traced
from jaxfound._backend.types import Array, PyTree
from jaxfound._errors import InputError


def if_concrete[*Arguments, Result](
    function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result | None:
    """Return `function(*arguments)`, or None without calling it if any argument is traced."""
    return None if is_traced(arguments) else function(*arguments)


def require_concrete(message: str, *trees: object) -> None:
    """Raise an `InputError` with `message` if any leaf is traced."""
    if is_traced(trees):
        raise InputError(message)


def as_array(value: PyTree) -> Array:
    """Convert to a NumPy array, unless `value` is a JAX array or contains tracers."""
    if isinstance(value, jax.Array):
        return value
    if isinstance(value, list | tuple) and value and is_traced(value[0], value[-1]):
        return jnp.asarray(value)
    try:
        # JAX caches an array's dtype by identity across x64 modes; a view is a new object.
        return np.asarray(value).view()
    except jax.errors.TracerArrayConversionError:
        return jnp.asarray(value)


def transfer_to_host(array: PyTree) -> np.ndarray:
    """Return all of an array. If other processes hold parts of it, they must call this too."""
    if isinstance(array, jax.Array) and not (
        array.is_fully_addressable or array.is_fully_replicated
    ):
        return multihost_utils.process_allgather(array, tiled=True)
    return np.asarray(array)


def prefer_host(array: Array, dtype: type | None = None) -> Array:
    """Return a concrete array as NumPy, with `dtype` if given, and a tracer unchanged."""
    return array if is_traced(array) else np.asarray(transfer_to_host(array), dtype)


class SplitFloat(NamedTuple):
    """Numbers as the sum of two arrays, for a dtype that is too narrow to hold them in one."""

    high: Float[Array, "*shape"]
    low: Float[Array, "*shape"] | None
    """The rounding error of `high`, or None if there is none."""

    def join(self, dtype: np.dtype) -> Array:
        high = self.high.astype(dtype)
        return high if self.low is None or dtype == self.high.dtype else high + self.low


def split_difference(data: Array, origin: Array | None, dtype: np.dtype) -> SplitFloat:
    """Return `data - origin` in `dtype`, subtracted before any cast can round."""
    if get_namespace(data, origin) is np:
        exact = np.subtract(data, 0 if origin is None else origin, dtype=np.float64)
        with np.errstate(all="ignore"):
            high = exact.astype(dtype)
            exact -= high
        return SplitFloat(high, exact.astype(dtype) if exact.any() else None)
    if not all(a is None or a.dtype.kind in "iu" for a in (data, origin)):
        return SplitFloat((data if origin is None else data - origin).astype(dtype), None)
    origin = jnp.zeros((), data.dtype) if origin is None else origin
    # The larger minus the smaller cannot overflow an unsigned integer.
    gap: Array = jnp.maximum(data, origin) - jnp.minimum(data, origin)
    gap = gap.view(f"uint{8 * gap.dtype.itemsize}")
    rounded, low_bits = gap.astype(dtype), gap & 255
    low = ((gap - low_bits).astype(dtype) - rounded) + low_bits.astype(dtype)  # each term is exact
    sign = jnp.where(data < origin, dtype.type(-1), dtype.type(1))
    return SplitFloat(sign * rounded, sign * low)


def place_like(values: np.ndarray, other: Array) -> Array:
    """Put `values` where `other` is, so that a program compiled for `other` serves both."""
    if not isinstance(other, jax.Array):
        return values
    return jax.device_put(values, other.sharding if other.committed else None)
