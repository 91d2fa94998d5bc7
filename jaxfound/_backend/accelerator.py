"""The accelerator, if JAX has one: its memory, and products of host arrays on it."""

from __future__ import annotations

import functools
import itertools

import jax
import numpy as np

from jaxfound._backend.types import Array

_CPU_BUDGET_BYTES = 2**24
_OFFLOAD_MIN_SIDE, _OFFLOAD_MIN_PRODUCTS = 256, 2**32


def get_accelerator() -> jax.Device | None:
    """Return JAX's default device, or None if that is a CPU."""
    return _find_accelerator(jax.default_device.value)


@functools.cache
def _find_accelerator(default: jax.Device | str | None) -> jax.Device | None:
    device = default if isinstance(default, jax.Device) else jax.local_devices(backend=default)[0]
    return None if device.platform == "cpu" else device


def get_device_memory() -> int | None:
    """Return the number of bytes that JAX may use on the accelerator."""
    device = get_accelerator()
    return device and (device.memory_stats() or {}).get("bytes_limit")


def get_memory_budget() -> int:
    """Return the number of bytes that the main temporary of one batch may take."""
    memory = get_device_memory()
    return memory // 64 if memory else _CPU_BUDGET_BYTES


def compute_batch_size(count: int, item_bytes: int) -> int:
    """Return the size of equal batches of `count` items that fit the memory budget."""
    batch_count = -(-count // max(1, get_memory_budget() // item_bytes))
    return -(-count // batch_count)


def compute_block_row_count(row_bytes: int) -> int:
    """Return how many rows one product of a pass over the data takes in XLA."""
    if get_accelerator() is None:
        return 4096
    fitting = max(1, get_memory_budget() // row_bytes)
    # A longer product would add too many float32 terms sequentially.
    return min(1 << (fitting.bit_length() - 1), 2**16)


def should_offload_matmul(left_shape: tuple[int, ...], right_shape: tuple[int, ...]) -> bool:
    """Return whether the accelerator would finish this product sooner, transfers included."""
    if not len(left_shape) == len(right_shape) == 2:
        return False
    m, k, n = *left_shape, right_shape[1]
    is_large = min(m, k, n) >= _OFFLOAD_MIN_SIDE and m * k * n >= _OFFLOAD_MIN_PRODUCTS
    return is_large and get_accelerator() is not None


def matmul_on_accelerator(a: Array, b: Array) -> np.ndarray:
    """Return `a @ b`, in tiles that fit the device. One is transferred while one is multiplied."""
    product = np.empty((len(a), b.shape[1]), np.result_type(a, b))
    side = int((get_memory_budget() / product.itemsize) ** 0.5)
    rows, inner, columns = (
        [slice(start, start + side) for start in range(0, size, side)]
        for size in (*a.shape, b.shape[1])
    )
    with jax.enable_x64(True), jax.core.eval_context():
        for i, j in itertools.product(rows, columns):
            total = jax.numpy.zeros(product[i, j].shape, product.dtype)
            for k in inner:
                previous, total = total, _add_product(total, a[i, k], b[k, j])
                previous.block_until_ready()
            product[i, j] = total
    return product


@jax.jit
def _add_product(total: jax.Array, a: jax.Array, b: jax.Array) -> jax.Array:
    return total + jax.numpy.matmul(a, b, precision=jax.lax.Precision.HIGHEST)
