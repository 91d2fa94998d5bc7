"""How large a step can be."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Float

from jaxfound._backend.arrays import divide
from jaxfound._backend.types import Array, PyTree, Scalar
from jaxfound._backend.values import if_concrete
from jaxfound._data.validation import as_between, as_non_negative
from jaxfound._errors import InputError

type Schedule = Callable[[Scalar], Scalar]
"""The step size for each update count."""


def estimate_largest_curvature(
    objective: Callable[[PyTree], Scalar], params: PyTree
) -> Float[Array, ""]:
    """The largest eigenvalue of the Hessian, by power iteration. Descent needs steps below 2/it."""
    flat, unravel = ravel_pytree(params)
    _, hessian_times = jax.linearize(jax.grad(lambda x: objective(unravel(x))), flat)

    def iterate(_: int, vector: jax.Array) -> jax.Array:
        return hessian_times(divide(vector, jnp.linalg.norm(vector)))

    probe = jax.random.normal(jax.random.key(0), flat.shape, flat.dtype)
    return jnp.linalg.norm(jax.lax.fori_loop(0, 100, iterate, probe))


def compute_batch_curvature(
    whole: Scalar, worst_row: Scalar, batch_size: int, n_rows: int
) -> Scalar:
    """The curvature that limits a batch's step: the worst row's for one, the loss's for all."""
    share = (n_rows - batch_size) / (batch_size * max(n_rows - 1, 1))
    return share * worst_row + (1 - share) * whole


def robbins_monro(initial: Scalar, power: Scalar = 0.75) -> Schedule:
    """The schedule `initial / (1 + k) ** power` for update k = 0, 1, ...

    With 0.5 < power ≤ 1 the steps shrink fast enough to average out the noise of SGD, and slowly
    enough to travel any distance. It serves as a `learning_rate` here and in optax.
    """
    power = as_non_negative(power, "power")
    if power.ndim or if_concrete(lambda p: bool(0.5 < p <= 1), power) is False:
        raise InputError(f"power must be above 0.5 and at most 1 to converge, not {power}.")
    return make_power_schedule(initial, power)


def make_power_schedule(initial: Scalar, power: Scalar) -> Schedule:
    # As a pytree, its numbers are arguments of compiled code, not constants in it.
    numbers = as_between(initial, "The initial step", 0), as_non_negative(power, "power")
    return jax.tree_util.Partial(_compute_step_size, *numbers)


def _compute_step_size(initial: Scalar, power: Scalar, count: Scalar) -> Scalar:
    return initial / (1.0 + count) ** power
