"""QR factors of sets of rows: slower than moments, but the condition number is not squared.

The factor of centred, weighted rows [X Y] is D rows [R Z] with RᵀR = XᵀX and RᵀZ = XᵀY.
"""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import divide, matmul
from jaxfound._backend.concrete import make_compiled_step
from jaxfound._backend.types import Array
from jaxfound._data.dataset import Dataset, Mask, Rows
from jaxfound._data.splits import RowSets
from jaxfound._linalg.moments.centre import Centre
from jaxfound._linalg.moments.moments import Moments


def triangularize(rows: Float[Array, "n C"], count: int) -> Float[Array, "count C"]:
    """Return the first `count` rows of Qᵀ `rows`, for the QR factorization of as many columns."""
    if rows.shape[1] <= 2 * count:
        return jnp.linalg.qr(rows, mode="r")[:count]
    q, r = jnp.linalg.qr(rows[:, :count])
    return jnp.concatenate([r, matmul(q.T, rows[:, count:])], axis=1)


def update_qr_factor(
    factor: Float[Array, "D D+T"], *more: Float[Array, "_ D+T"]
) -> Float[Array, "D D+T"]:
    """Return the factor of the rows of `factor` and `more` together."""
    rows = jnp.concatenate([factor, *more])
    # Householder QR keeps the digits of light rows only if heavy rows come first.
    sizes = abs(rows[:, : len(factor)])
    order = jnp.argsort(-divide(sizes, sizes.max(0, keepdims=True)).max(1))
    return triangularize(rows[order], len(factor))


def accumulate_qr_factors(
    dataset: Dataset, sets: RowSets, centres: tuple[Centre, Centre] | None
) -> Float[Array, "sets rows columns"]:
    """Return the factor of each set of rows about its centres, or without them that of [1 X Y]."""
    return dataset.reduce(_scan_sets, _merge_devices, sets, centres)


def _scan_sets(dataset: Dataset, sets: RowSets, centres: tuple[Centre, Centre] | None) -> Array:
    count = dataset.X.shape[1] + (centres is None)
    zeros = np.zeros((count, count + dataset.Y.shape[1]), dataset.options.dtype)
    block_size = max(2048, 1 << (4 * count).bit_length())

    def scan_set(index: Array, mask: Mask, own: tuple[Centre, Centre] | None) -> Array:
        step = make_compiled_step(_add_rows, own)
        return dataset.scan(step, zeros, index, mask, block_size)[0]

    return dataset.map_sets(scan_set, sets, centres)


def _merge_devices(factors: Float[Array, "devices sets rows columns"]) -> Array:
    return jax.lax.map(lambda each: update_qr_factor(*each), factors.swapaxes(0, 1))


def _add_rows(centres: tuple[Centre, Centre] | None, factor: Array, rows: Rows) -> tuple:
    roots = jnp.sqrt(rows.weights)[:, None]
    if centres is None:
        block = roots * jnp.concatenate([jnp.ones_like(roots), rows.X, rows.Y], axis=1)
        return triangularize(jnp.concatenate([factor, block]), len(factor)), None
    centred = jnp.concatenate([centres[0].remove(rows.X), centres[1].remove(rows.Y)], axis=1)
    return update_qr_factor(factor, roots * centred), None


def merge_qr_factors_cumulatively(
    factors: Float[Array, "C D D+T"], parts: Moments, previous: Moments, *, reverse: bool
) -> tuple[Array, Array]:
    """Return the factors that correspond to `merge_cumulatively`, which gave `previous`."""
    # Joining two sets adds the distance between their means as one more row.
    gaps = previous.x.compute_gap_to(parts.x), previous.y.compute_gap_to(parts.y)
    weights = parts.weight * divide(previous.weight, previous.weight + parts.weight)
    between = (jnp.sqrt(weights)[:, None] * jnp.concatenate(gaps, axis=1))[:, None]

    def add(total: Array, rows: tuple[Array, Array]) -> tuple[Array, Array]:
        return update_qr_factor(total, *rows), total

    return jax.lax.scan(add, jnp.zeros_like(factors[0]), (factors, between), reverse=reverse)
