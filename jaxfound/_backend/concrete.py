"""The backends for concrete arrays. Branches are Python's, so only the one taken is compiled."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxfound._backend import accelerator, threads
from jaxfound._backend.arrays import concatenate_trees, index_tree, stack_trees
from jaxfound._backend.base import (
    Backend,
    Program,
    StaticLeaves,
    partition_arguments,
    replace_backends,
)
from jaxfound._backend.sharding import with_automatic_axes
from jaxfound._backend.traced import STAGED
from jaxfound._backend.types import Array, Flag, PyTree
from jaxfound._backend.values import transfer_to_host
from jaxfound._errors import NotFiniteError

_NUMPY_BATCH_VALUES = 2**15
"""Matrices that are this small together go to NumPy as one batch."""


@functools.cache
def _compile_stage(kernel: Callable) -> Callable:
    def stage(static: StaticLeaves, arrays: list[Array]) -> PyTree:
        return kernel(*static.combine(arrays))

    stage.__name__ = kernel.__name__  # the name of the program in JAX's logs and profiles
    return jax.jit(stage, static_argnums=0)


def run_compiled[*Arguments, Result](
    kernel: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Result:
    """Run a module-level function as a cached XLA program, without waiting for its result."""
    arrays, static = partition_arguments(replace_backends(arguments, STAGED))
    return _compile_stage(kernel)(static, arrays)


def make_compiled_step(kernel: Callable, *shared: PyTree) -> Callable:
    """Return `kernel` with its first arguments bound, as a step for `Dataset.scan`."""
    return lambda carry, rows: run_compiled(kernel, *[*shared, carry, rows])


def read_tree[Tree](tree: Tree) -> Tree:
    """Return `tree` with NumPy arrays in place of concrete JAX arrays."""
    return jax.tree.map(lambda a: transfer_to_host(a) if isinstance(a, jax.Array) else a, tree)


@dataclasses.dataclass(frozen=True)
class ConcreteBackend(Backend):
    """Computes in a scope with float64 enabled, and reads one flag for each branch."""

    jax_float: np.dtype | None = None
    """If results are JAX arrays, the widest floating-point dtype that the caller has enabled."""

    def execute[Result](
        self, program: Program[Result], *arguments: PyTree, fallback: bool
    ) -> Result:
        with jax.enable_x64(True), jax.core.eval_context(), np.errstate(all="ignore"):
            result, is_valid = self._run_program(program, arguments)
            if not is_valid:
                raise NotFiniteError
            return result

    def _run_program[Result](
        self, program: Program[Result], arguments: tuple
    ) -> tuple[Result, Flag]:
        raise NotImplementedError

    def run_on_host[*Arguments, Result](
        self, kernel: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        return kernel(*replace_backends(read_tree(arguments), NUMPY))

    def call_if_concrete[Result](self, function: Callable[[], Result]) -> Result:
        return function()

    def cond[Tree](
        self, predicate: Flag, if_true: Callable[[], Tree], if_false: Callable[[], Tree]
    ) -> Tree:
        return if_true() if predicate else if_false()

    def map[Tree](self, function: Callable[[PyTree], Tree], items: PyTree) -> Tree:
        count = len(jax.tree.leaves(items)[0])
        return self.run(stack_trees, [function(index_tree(items, i)) for i in range(count)])

    def sum[Tree](self, function: Callable[[PyTree], Tree], items: Array) -> Tree:
        total = function(items[0])
        for item in items[1:]:
            total = jax.tree.map(operator.add, total, function(item))
        return total

    def repeat_until[Tree](
        self,
        is_done: Callable[[Tree], Flag],
        step: Callable[[Tree], Tree],
        state: Tree,
        max_steps: int,
    ) -> Tree:
        for _ in range(max_steps):
            if is_done(state):
                break
            state = step(state)
        return state

    def get_working_dtype(self, dtype: type | np.dtype) -> np.dtype:
        return np.dtype(dtype)

    def get_result_dtypes(self, dtype: np.dtype) -> tuple[np.dtype, np.dtype | None]:
        if self.jax_float is None:
            return dtype, None
        return min(dtype, self.jax_float), min(dtype, self.jax_float)


@dataclasses.dataclass(frozen=True)
class NumpyBackend(ConcreteBackend):
    """For host data and JAX arrays on one CPU device: BLAS outruns XLA, and compiles nothing."""

    xp = np
    device: jax.Device | None = None
    """The device that JAX inputs are committed to."""

    def _run_program[Result](
        self, program: Program[Result], arguments: tuple
    ) -> tuple[Result, Flag]:
        def to_numpy(leaf: object) -> object:
            is_key = isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            return transfer_to_host(leaf) if isinstance(leaf, jax.Array) and not is_key else leaf

        result, is_valid = program(self, *jax.tree.map(to_numpy, arguments))
        return result if self.jax_float is None else jax.device_put(result, self.device), is_valid

    def run[*Arguments, Result](
        self, kernel: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        return kernel(*arguments)

    run_on_host = run

    def run_in_xla[*Arguments, Result](
        self, kernel: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        return read_tree(run_compiled(kernel, *arguments))

    def map_batched[Tree](
        self, function: Callable[[PyTree], Tree], items: PyTree, shape: tuple[int, int]
    ) -> Tree:
        count = len(jax.tree.leaves(items)[0])
        size = max(1, _NUMPY_BATCH_VALUES // (shape[0] * shape[1]))
        if size >= count:
            with threads.limit_factorization_threads(shape[0]):
                return function(items)
        batches = [index_tree(items, slice(i, i + size)) for i in range(0, count, size)]
        worker_count = threads.count_workers(len(batches), shape[0])
        return concatenate_trees(threads.map_in_threads(function, batches, worker_count))

    def get_padded_size(self, size: int, compiled_size: int) -> int:
        return size

    def get_batch_bytes(self) -> int:
        return 64 * accelerator.get_memory_budget()  # 1 GB on a CPU


@dataclasses.dataclass(frozen=True)
class OffloadBackend(NumpyBackend):
    """For host data whose pass over the rows finishes sooner on the accelerator."""


@dataclasses.dataclass(frozen=True)
class DeviceBackend(ConcreteBackend):
    """For arrays on an accelerator or on several devices: each stage is one cached program."""

    xp = jnp

    def _run_program[Result](
        self, program: Program[Result], arguments: tuple
    ) -> tuple[Result, Flag]:
        def to_device(leaf: object) -> object:
            return jax.device_put(leaf) if isinstance(leaf, np.ndarray) else leaf

        return with_automatic_axes(
            lambda placed: program(self, *placed), jax.tree.map(to_device, arguments)
        )

    def run[*Arguments, Result](
        self, kernel: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        return run_compiled(kernel, *arguments)

    run_in_xla = run

    def get_batch_bytes(self) -> int:
        return 16 * accelerator.get_memory_budget()


NUMPY = NumpyBackend()
