"""Compute in float64 inside a caller's float32 transform.

`jax.enable_x64` alone is not enough: an enclosing `vmap`, `grad` or `jit` processes the traced
operations after the scope has ended. This primitive holds them as a jaxpr, and each of its rules
enters the scope again. Its operands and results keep the caller's dtypes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxfound._backend.types import PyTree

_primitive = core.Primitive("call_with_x64")
_primitive.multiple_results = True


def call_with_x64[Result](function: Callable[..., Result], *arguments: PyTree) -> Result:
    """Return `function(*arguments)`, traced and transformed with float64 enabled."""
    with jax.enable_x64(True):
        traced, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    jaxpr = partial_eval.convert_constvars_jaxpr(traced.jaxpr)
    results = _primitive.bind(*traced.consts, *jax.tree.leaves(arguments), jaxpr=jaxpr)
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _evaluate(*operands: jax.Array, jaxpr: core.Jaxpr) -> list[jax.Array]:
    with jax.enable_x64(True):
        return jax.core.eval_jaxpr(jaxpr, (), *operands)


def _infer_types(*_: object, jaxpr: core.Jaxpr) -> tuple[list, core.Effects]:
    return [variable.aval for variable in jaxpr.outvars], jaxpr.effects


def _lower(context: mlir.LoweringRuleContext, *operands: object, jaxpr: core.Jaxpr) -> Sequence:
    with jax.enable_x64(True):
        return mlir.lower_fun(_evaluate)(context, *operands, jaxpr=jaxpr)


def _drop_unused(used: list[bool], *arguments: PyTree) -> tuple[list[bool], core.JaxprEqn | None]:
    equation = arguments[-1]
    if not any(used):
        return [False] * len(equation.invars), None
    jaxpr, needed = partial_eval.dce_jaxpr(equation.params["jaxpr"], used)
    return needed, equation.replace(
        invars=[variable for variable, kept in zip(equation.invars, needed, strict=True) if kept],
        outvars=[variable for variable, kept in zip(equation.outvars, used, strict=True) if kept],
        params={"jaxpr": jaxpr},
    )


def _batch(operands: tuple, axes: tuple, *, jaxpr: core.Jaxpr) -> tuple[list, list[int]]:
    batched = jax.vmap(lambda *members: _evaluate(*members, jaxpr=jaxpr), tuple(axes))
    return call_with_x64(batched, *operands), [0] * len(jaxpr.outvars)


def _differentiate(primals: tuple, tangents: tuple, *, jaxpr: core.Jaxpr) -> tuple[list, list]:
    varying = {i: tangent for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}

    def apply_jacobian(primals: tuple, varying: dict[int, jax.Array]) -> list[jax.Array]:
        point = {i: primals[i] for i in varying}
        return jax.jvp(lambda own: _substitute(jaxpr, primals, own), (point,), (varying,))[1]

    return _primitive.bind(*primals, jaxpr=jaxpr), call_with_x64(apply_jacobian, primals, varying)


def _transpose(cotangents: list, *operands: jax.Array, jaxpr: core.Jaxpr) -> list:
    linear = {i: a.aval for i, a in enumerate(operands) if ad.is_undefined_primal(a)}
    known = [None if i in linear else operand for i, operand in enumerate(operands)]
    given = {k: each for k, each in enumerate(cotangents) if type(each) is not ad.Zero}

    def apply_transpose(known: list, given: dict[int, jax.Array]) -> dict[int, jax.Array]:
        def apply(own: dict[int, jax.Array]) -> dict[int, jax.Array]:
            results = _substitute(jaxpr, known, own)
            return {k: results[k] for k in given}

        return jax.linear_transpose(apply, linear)(given)[0]

    results = call_with_x64(apply_transpose, known, given)
    return [results.get(i) for i in range(len(operands))]


def _substitute(jaxpr: core.Jaxpr, operands: Sequence, replaced: dict[int, jax.Array]) -> list:
    """Evaluate `jaxpr` with the operands at some indices replaced."""
    return _evaluate(*(replaced.get(i, a) for i, a in enumerate(operands)), jaxpr=jaxpr)


_primitive.def_impl(_evaluate)
_primitive.def_effectful_abstract_eval(_infer_types)
mlir.register_lowering(_primitive, _lower)
partial_eval.dce_rules[_primitive] = _drop_unused
batching.primitive_batchers[_primitive] = _batch
ad.primitive_jvps[_primitive] = _differentiate
ad.primitive_transposes[_primitive] = _transpose
