"""An SVD that judges rank, and keeps accuracy, in each column's own units."""

from __future__ import annotations

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxfound._backend.arrays import divide, epsilon, get_namespace, matmul
from jaxfound._backend.traced import STAGED
from jaxfound._backend.types import Array, Scalar
from jaxfound._data.dataset import TOLERANCE

_MAX_NULL_ERROR, _GRADED_RATIO, _QR_ITERATION_SIZE = 1e-3, 1e3, 128


class RankedSvd(NamedTuple):
    u: Float[Array, "n n"]
    s: Float[Array, " n"]
    """Exactly 0 for a null direction."""
    v: Float[Array, "C n"]
    error: Float[Array, " n"] | float = 0.0
    """The absolute error in `s`, beyond the rounding of each column in its own units."""


def estimate_svd_error(norms: Float[Array, " C"], s: Array, v: Float[Array, "C n"]) -> Array:
    """Estimate the error in s² from the rounding of columns with these `norms`."""
    return 4 * epsilon(s) * s * compute_column_norms(norms[:, None] * v)


def compute_column_norms(matrix: Float[Array, "n C"]) -> Float[Array, " C"]:
    """Return Euclidean norms that neither overflow nor underflow."""
    largest = jnp.abs(matrix).max(0, keepdims=True)
    return largest[0] * jnp.linalg.norm(divide(matrix, largest), axis=0)


def estimate_column_noise(
    norms: Array, offsets: Scalar, length: Scalar, resolution: Scalar
) -> Array:
    """Estimate the norm of each column's rounding error, from arithmetic and from storage.

    `offsets` is the norm that centring removed. It was rounded too, but never cancels a column
    by itself.
    """
    arithmetic = (8 + 4 * length**0.25) * epsilon(norms) * norms
    return arithmetic + get_namespace(norms).minimum(
        2 * resolution * (norms + offsets), 1e-3 * norms
    )


def compute_ranked_svd(
    matrix: Float[Array, "n C"], noise: Float[Array, " C"], compact: bool = False
) -> RankedSvd:
    """Factorize a square or wide matrix. Directions within the columns' `noise` get s = 0.

    With `compact`, measure the error of LAPACK's SVD in place of compiling a more accurate one.
    """
    matrix = jnp.nan_to_num(matrix, posinf=0, neginf=0)  # LAPACK may never return from NaN
    if compact:
        return _compute_checked_svd(matrix, noise)
    if matrix.shape[1] > len(matrix):
        order = jnp.argsort(-noise)
        q, r = jnp.linalg.qr(matrix.T[order])
        u, s, v, _ = compute_ranked_svd(r.T, compute_column_norms(noise[order, None] * q))
        return RankedSvd(u, s, jnp.where(noise[:, None] > 0, matmul(q, v)[jnp.argsort(order)], 0))

    u, s, vt = jnp.linalg.svd(matrix)
    noise = jnp.where(noise > 0, noise, noise.max())
    null = s <= compute_column_norms(noise[:, None] * vt.T)
    # The error of LAPACK's default SVD is O(eps × largest value), which is often small enough.
    allowed = 0.1 * TOLERANCE[matrix.dtype] / epsilon(matrix)
    is_inaccurate = (~null & (s * allowed < s[0])).any()
    is_uneven = null.any() & (noise.max() > allowed**0.5 * noise.min())
    u, s, v = STAGED.cond(
        is_inaccurate | is_uneven,
        lambda: _compute_graded_svd(matrix, noise),
        lambda: (u, jnp.where(null, 0, s), vt.T),
    )
    return RankedSvd(u, s, jnp.where(matrix.any(0)[:, None] | (s == 0)[None], v, 0))


def _compute_checked_svd(matrix: Float[Array, "n C"], noise: Float[Array, " C"]) -> RankedSvd:
    """QR iteration on the transpose, largest rows first, is usually accurate in every unit.

    The residuals of the singular pairs measure whether it was.
    """
    order, is_used = jnp.argsort(-noise), noise > 0
    svd = functools.partial(jax.lax.linalg.svd, matrix.T[order], full_matrices=False)
    # QR iteration is several times slower than the default on a large matrix.
    is_graded = len(matrix) <= _QR_ITERATION_SIZE or (
        noise.max() > _GRADED_RATIO * jnp.where(is_used, noise, jnp.inf).min()
    )
    v, s, ut = STAGED.cond(is_graded, lambda: svd(algorithm=jax.lax.linalg.SvdAlgorithm.QR), svd)
    u, v, norms = ut.T, jnp.zeros_like(v).at[order].set(v), jnp.linalg.norm(matrix, axis=0)
    rounding = 4 * epsilon(s) * jnp.sqrt(matmul(norms**2, v**2))
    errors = rounding + jnp.linalg.norm(matmul(matrix, v) - u * s[None], axis=0)
    thresholds = jnp.sqrt(matmul(jnp.where(is_used, noise, noise.max()) ** 2, v**2))
    # Rounding as large as a whole column could pass for that column, and hide its direction.
    is_separated = errors <= _MAX_NULL_ERROR * jnp.where(is_used, norms, jnp.inf).min()
    is_null = (s <= thresholds) & (errors <= 2 * thresholds) & is_separated
    v = jnp.where(is_used[:, None] | is_null[None], v, 0)
    s, errors = (jnp.where(is_null, 0, a) for a in (jnp.maximum(s, errors), errors))
    return RankedSvd(u, s, v, errors)


def _compute_graded_svd(
    matrix: Float[Array, "n n"], noise: Float[Array, " n"]
) -> tuple[Array, Array, Array]:
    """QR iteration keeps small singular values accurate once pivoting has sorted the scales."""
    q, r, step_of_pivot = _compute_pivoted_qr(matrix, noise)
    order = jnp.argsort(step_of_pivot)
    v, s, ut = jax.lax.linalg.svd(r[:, order].T, algorithm=jax.lax.linalg.SvdAlgorithm.QR)
    return matmul(q, ut.T), jnp.where(r.any(1), s, 0), v[jnp.argsort(order)]


def _compute_pivoted_qr(
    matrix: Float[Array, "n n"], noise: Float[Array, " n"]
) -> tuple[Array, ...]:
    """Householder QR with complete pivoting that zeroes a column once only noise is left of it.

    LAPACK's would take the noise of a large duplicated column for a direction, and prefer it to
    a real column in small units. Returns Q, R and the step at which each column was the pivot.
    """
    n, units = len(matrix), compute_column_norms(matrix)
    rows = jnp.arange(n)

    def eliminate(k: jax.Array, state: tuple) -> tuple:
        work, noise, reflectors, order, steps = state
        left = jnp.sqrt(jnp.where(rows[:, None] >= k, work**2, 0).sum(0))
        is_active = left > noise
        pivot = jnp.where(is_active, left * units, -1).argmax()
        swap = jnp.stack([k, jnp.where(rows >= k, abs(work[:, pivot]), -1).argmax()])
        work, reflectors, order = (a.at[swap].set(a[swap[::-1]]) for a in (work, reflectors, order))

        column = jnp.where((rows >= k) & is_active[pivot], work[:, pivot], 0)
        head = column[k] + jnp.copysign(left[pivot], column[k])
        reflector = jnp.where(rows == k, is_active[pivot], divide(column, head))
        overlap = divide(2 * matmul(reflector, work), (reflector**2).sum())
        is_zeroed = (rows[:, None] >= k) & ~is_active[None] | (rows[:, None] > k) & (rows == pivot)[
            None
        ]
        work = jnp.where(is_zeroed, 0, work - reflector[:, None] * overlap[None])
        # A column inherits the noise of the pivots it is expressed in.
        noise = jnp.maximum(noise, divide(abs(work[k]) * noise[pivot], left[pivot]))
        steps = jnp.where(is_active & (rows == pivot), k, steps)
        return work, noise, reflectors.at[:, k].set(reflector), order, steps

    start = (divide(matrix, units[None]), divide(noise, units), jnp.zeros_like(matrix), rows)
    r, _, reflectors, order, steps = jax.lax.fori_loop(0, n, eliminate, (*start, jnp.full(n, n)))
    q = jax.lax.linalg.householder_product(reflectors, divide(2, (reflectors**2).sum(0)))
    return q[jnp.argsort(order)], r * units[None], steps
