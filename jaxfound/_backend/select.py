"""Choose the execution mode of a public call from its inputs."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import get_opaque_trace_state

from jaxfound._backend import accelerator
from jaxfound._backend.arrays import get_namespace, is_traced
from jaxfound._backend.base import Backend
from jaxfound._backend.concrete import NUMPY, DeviceBackend, NumpyBackend, OffloadBackend
from jaxfound._backend.traced import STAGED
from jaxfound._backend.types import PyTree


def select_backend(data: tuple, others: PyTree = (), dense_shape: tuple[int, ...] = ()) -> Backend:
    """Choose by where `data` are, unless they or any of `others` are traced.

    Args:
        dense_shape: The shape of X, if a pass over its rows could run on the accelerator.
    """
    if is_traced(data, others):
        return STAGED
    jax_arrays = [array for array in data if isinstance(array, jax.Array)]
    if not jax_arrays:
        offloads = accelerator.should_offload_matmul(dense_shape[::-1], dense_shape)
        return OffloadBackend() if offloads else NUMPY
    jax_float = jax.dtypes.canonicalize_dtype(np.float64)
    devices: set[PyTree] = {each for array in jax_arrays for each in array.sharding.device_set}
    device, *other_devices = devices
    if other_devices or device.platform != "cpu":
        return DeviceBackend(jax_float)
    return NumpyBackend(jax_float, device if any(a.committed for a in jax_arrays) else None)


def get_array_backend(*arrays: object) -> Backend:
    """Return the backend of an operation that runs directly on `arrays`, outside any solver."""
    if get_namespace(*arrays) is np:
        return NUMPY
    return STAGED if is_traced(arrays) else DeviceBackend()


def run_in_caller_precision[Tree](compute: Callable[[], Tree], *inputs: PyTree) -> Tree:
    """Run JAX code in float64 with NumPy results if `inputs` are host data, otherwise as it is.

    For computations that call the caller's functions, which may close over tracers.
    """
    current = get_opaque_trace_state()
    with jax.core.eval_context():
        in_transform = current != get_opaque_trace_state()
    if in_transform or get_namespace(*jax.tree.leaves(inputs)) is jnp:
        return compute()
    with jax.enable_x64(True):
        return jax.tree.map(lambda a: np.array(a)[()] if isinstance(a, jax.Array) else a, compute())
