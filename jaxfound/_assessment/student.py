"""Student's t distribution: SciPy's on concrete values, and one that JAX can trace."""

from __future__ import annotations

__lazy_modules__ = ["scipy"]


import jax
import jax.numpy as jnp
import numpy as np
from scipy import special

from jaxfound._backend.arrays import absolute, epsilon, get_namespace
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.types import Array
from jaxfound._backend.values import if_concrete


def compute_two_sided_p(t: Array, freedom: Array) -> Array:
    if (tail := if_concrete(_call_scipy, "stdtr", freedom, -absolute(t))) is not None:
        return 2 * tail
    freedom = stop_gradient(freedom)
    # The beta function loses digits as the freedom grows, and the normal approximation gains them.
    few = jnp.minimum(freedom, epsilon(freedom) ** (-1 / 3))
    exact = jax.scipy.special.betainc(few / 2, 0.5, few / (few + t**2))
    z = jnp.sqrt((freedom - 0.5) * jnp.log1p(t**2 / freedom))
    return jnp.where(freedom == few, exact, 2 * jax.scipy.special.ndtr(-z))


def compute_critical_value(level: Array, freedom: Array) -> Array:
    """Return the t that |T| stays below with probability `level`."""
    if (quantile := if_concrete(_call_scipy, "stdtrit", freedom, (1 - level) / 2)) is not None:
        return -quantile

    def halve(k: jax.Array, log_t: jax.Array) -> jax.Array:
        inside = compute_two_sided_p(jnp.exp(log_t), freedom) > 1 - level
        return log_t + jnp.where(inside, 16, -16) * 0.5 ** k.astype(log_t.dtype)

    return stop_gradient(
        jnp.exp(jax.lax.fori_loop(jnp.int32(0), 56, halve, 0 * stop_gradient(freedom)))
    )


def _call_scipy(name: str, freedom: Array, values: Array) -> Array:
    result = getattr(special, name)(np.float64(freedom), np.asarray(values, np.float64))
    return get_namespace(freedom).asarray(result, freedom.dtype)[()]
