"""Control which derivatives flow. On concrete arrays there are none, and nothing is done."""

from __future__ import annotations

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxfound._backend.arrays import is_traced, matmul
from jaxfound._backend.types import Array, Flag


def stop_gradient[Tree](tree: Tree) -> Tree:
    """Return `tree` without derivatives. Leaves that are not tracers stay as they are."""
    if not is_traced(tree):
        return tree
    return jax.tree.map(lambda a: jax.lax.stop_gradient(a) if is_traced(a) else a, tree)


def attach_tangent(value: Array, source: Array) -> Array:
    """Return `value` with the derivatives of `source`, another formula for the same quantity."""
    if not is_traced(source):
        return value
    return stop_gradient(value) + (source - stop_gradient(source))


@jax.custom_jvp
def differentiable_if(valid: Flag, value: Array) -> Array:
    """Return `value`, with NaN derivatives unless `valid`."""
    return value


differentiable_if.defjvps(
    None, lambda tangent, _, valid, value: tangent * jnp.where(valid, 1, jnp.nan)
)


def replace_nonzero_with_nan(tangent: jax.Array) -> jax.Array:
    """Multiply a tangent by NaN, where 0 × NaN is 0, in forward and in reverse mode."""
    return jax.lax.custom_linear_solve(
        lambda x: x, tangent, lambda _, b: jnp.where(b == 0, b, jnp.nan), symmetric=True
    )


@jax.custom_jvp
def compute_quadratic_form(
    rows: Float[Array, "n r"], symmetric: Float[Array, "r r"]
) -> Float[Array, " n"]:
    """Return diag(rows @ symmetric @ rows.T). The derivative in `rows` reuses the product."""
    return (matmul(rows, symmetric) * rows).sum(1)


compute_quadratic_form.defjvps(
    lambda tangent, _, rows, matrix: 2 * (matmul(rows, matrix) * tangent).sum(1),
    lambda tangent, _, rows, matrix: (matmul(rows, tangent) * rows).sum(1),
)
