"""The backend under a JAX transform: one program, with derivatives, and NaN for failure.

Every branch of a traced program is compiled. So the solver is traced twice: once with the Gram
method alone, and once with QR alone, as a fallback that runs only if the first result is invalid.
"""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from jaxfound._backend.accelerator import compute_batch_size
from jaxfound._backend.arrays import invalidate_unless, is_traced, where_tree
from jaxfound._backend.autodiff import replace_nonzero_with_nan, stop_gradient
from jaxfound._backend.base import Backend, Method, Program, StaticLeaves, partition_arguments
from jaxfound._backend.float64 import call_with_x64
from jaxfound._backend.sharding import with_automatic_axes
from jaxfound._backend.types import Array, Flag, PyTree

type Tangents = dict[int, Array]
"""The tangents of some of a call's arrays, by index."""


@jax.custom_batching.custom_vmap
def _any_in_batch(flag: jax.Array) -> jax.Array:
    return flag


@_any_in_batch.def_vmap
def _(size: int, batched: list[bool], flags: jax.Array) -> tuple[jax.Array, bool]:
    return _any_in_batch(flags.any()), False


@dataclasses.dataclass(frozen=True)
class TracedBackend(Backend):
    """Branches and loops are `lax` operations."""

    xp = jnp
    keeps_float32_compact = True
    methods: tuple[Method, ...] = (Method.QR,)
    differentiable: bool = False

    def execute[Result](
        self, program: Program[Result], *arguments: PyTree, fallback: bool
    ) -> Result:
        arrays, static = partition_arguments(arguments)
        run = functools.partial(_run_jitted, _Call(program, static), fallback)
        return with_automatic_axes(run, arrays)

    def run[*Arguments, Result](
        self, kernel: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        return kernel(*arguments)

    run_in_xla = run_on_host = run

    def call_if_concrete[Result](self, function: Callable[[], Result]) -> None:
        return None

    def cond[Tree](
        self, predicate: Flag, if_true: Callable[[], Tree], if_false: Callable[[], Tree]
    ) -> Tree:
        if not is_traced(predicate):
            return if_true() if predicate else if_false()
        # A batched `cond` would always evaluate both branches.
        return jax.lax.cond(_any_in_batch(predicate), if_true, if_false)

    def map[Tree](self, function: Callable[[PyTree], Tree], items: PyTree) -> Tree:
        return jax.lax.map(function, items)

    def map_batched[Tree](
        self, function: Callable[[PyTree], Tree], items: PyTree, shape: tuple[int, int]
    ) -> Tree:
        count = len(jax.tree.leaves(items)[0])
        size = compute_batch_size(count, 16 * shape[0] * shape[1])
        if size == count:  # a loop would add to the compile time
            return jax.vmap(function)(items)
        return jax.lax.map(function, items, batch_size=size if count % size == 0 else None)

    def sum[Tree](self, function: Callable[[PyTree], Tree], items: Array) -> Tree:
        def add(total: Tree, item: Array) -> tuple[Tree, None]:
            return jax.tree.map(operator.add, total, function(item)), None

        zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, items[0]))
        return jax.lax.scan(add, zeros, items)[0]

    def repeat_until[Tree](
        self,
        is_done: Callable[[Tree], Flag],
        step: Callable[[Tree], Tree],
        state: Tree,
        max_steps: int,
    ) -> Tree:
        return jax.lax.while_loop(
            lambda carry: (carry[0] < max_steps) & ~is_done(carry[1]),
            lambda carry: (carry[0] + 1, step(carry[1])),
            (jnp.int32(0), state),
        )[1]

    def get_working_dtype(self, dtype: type | np.dtype) -> np.dtype:
        return jax.dtypes.canonicalize_dtype(dtype)

    def without_tangents(self) -> Backend:
        return dataclasses.replace(self, differentiable=False)


@dataclasses.dataclass(frozen=True)
class OptimisticBackend(TracedBackend):
    """Compiles no fallback. Where one is needed the result is invalid, and the runner's is used."""

    methods: tuple[Method, ...] = (Method.GRAM,)

    def fall_back[Tree](self, needed: Flag, fallback: Callable[[], Tree], value: Tree) -> Tree:
        return invalidate_unless(jnp.logical_not(needed), value)


@dataclasses.dataclass(frozen=True)
class FallbackBackend(TracedBackend):
    """Solves again by QR, in float64, after an invalid result of `OptimisticBackend`."""

    min_float = np.dtype("float64")


STAGED = TracedBackend()
"""The backend inside any compiled function."""


@dataclasses.dataclass(frozen=True)
class _Call:
    """The static part of a traced public call."""

    program: Program
    static: StaticLeaves

    def run(self, backend: Backend, arrays: list[Array]) -> tuple[PyTree, Flag]:
        return self.program(backend, *self.static.combine(arrays))

    def linearize(
        self, backend: TracedBackend, arrays: list[Array], tangents: Tangents
    ) -> tuple[PyTree, Callable[[Tangents], PyTree], Flag]:
        """Solve with derivatives switched on, for the arrays that have tangents and no others.

        Return the result, its derivative as a function, and its validity.
        """
        backend = dataclasses.replace(backend, differentiable=True)

        def run_varying(varying: Tangents) -> tuple[PyTree, Flag]:
            return self.run(backend, [varying.get(i, array) for i, array in enumerate(arrays)])

        return jax.linearize(run_varying, {i: arrays[i] for i in tangents}, has_aux=True)


def _differentiate_last(
    call: _Call, backend: TracedBackend, arrays: list[Array], tangents: Tangents
) -> tuple[PyTree, PyTree]:
    """An invalid result has NaN derivatives, except along a direction of exactly 0.

    So a failed member of a `vmap` batch that the loss ignores leaves the gradient finite.
    """
    result, apply_jacobian, is_valid = call.linearize(backend, arrays, tangents)
    gated = where_tree(is_valid, tangents, jax.tree.map(jnp.zeros_like, tangents))
    total = sum(tangent.sum() for tangent in tangents.values())

    def mark_failure(tangent: Array) -> Array:
        if tangent.dtype == jax.dtypes.float0:
            return tangent
        failure = replace_nonzero_with_nan(jnp.full_like(tangent, total))
        return jnp.where(is_valid, tangent, failure)

    return invalidate_unless(is_valid, result), jax.tree.map(mark_failure, apply_jacobian(gated))


def _get_varying(tangents: list[Array]) -> Tangents:
    return {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not SymbolicZero}


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _run_last(call: _Call, backend: TracedBackend, arrays: list[Array]) -> PyTree:
    """Run a call that has no further fallback."""
    result, is_valid = call.run(backend, arrays)
    return invalidate_unless(is_valid, result)


@functools.partial(_run_last.defjvp, symbolic_zeros=True)
def _(call: _Call, backend: TracedBackend, primals: tuple, tangents: tuple) -> tuple:
    return _differentiate_last(call, backend, primals[0], _get_varying(tangents[0]))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _run_with_fallback(call: _Call, arrays: list[Array]) -> PyTree:
    return _fall_back(call, arrays, *call.run(OptimisticBackend(), arrays))


def _fall_back(call: _Call, arrays: list[Array], result: PyTree, is_valid: Flag) -> PyTree:
    run_fallback = functools.partial(_run_last, call, FallbackBackend())
    return STAGED.fall_back(
        jnp.logical_not(is_valid), lambda: call_with_x64(run_fallback, arrays), result
    )


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _gate_tangents(call: _Call, arrays: list[Array]) -> list[Array]:
    """Keep the NaN of an invalid first attempt out of second derivatives in reverse mode."""
    return arrays


@functools.partial(_gate_tangents.defjvp, symbolic_zeros=True)
def _(call: _Call, primals: tuple, tangents: tuple) -> tuple:
    is_valid = call.run(OptimisticBackend(differentiable=True), stop_gradient(primals[0]))[1]
    return primals[0], [
        t if type(t) is SymbolicZero else jnp.where(is_valid, t, 0) for t in tangents[0]
    ]


@functools.partial(_run_with_fallback.defjvp, symbolic_zeros=True)
def _(call: _Call, primals: tuple, tangents: tuple) -> tuple:
    arrays, varying = primals[0], _get_varying(tangents[0])
    gated = _gate_tangents(call, arrays)
    result, apply_jacobian, is_valid = call.linearize(OptimisticBackend(), gated, varying)

    def apply_fallback(arrays: list[Array], varying: Tangents) -> PyTree:
        return _differentiate_last(call, FallbackBackend(), arrays, varying)[1]

    # Only the branch taken is transposed, so NaN in the other cannot reach the gradient.
    return _fall_back(call, arrays, result, is_valid), STAGED.cond(
        jnp.logical_not(is_valid),
        lambda: call_with_x64(apply_fallback, arrays, varying),
        lambda: apply_jacobian(varying),
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def _run_jitted(call: _Call, has_fallback: bool, arrays: list[Array]) -> PyTree:
    if has_fallback:
        return _run_with_fallback(call, arrays)
    return _run_last(call, OptimisticBackend(), arrays)
