"""Moments from the Gram matrix of the shifted rows [1 X Y]: few operations, so few to compile."""

from __future__ import annotations

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import diagonal, divide, index_tree, outer
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.linalg import compute_gram
from jaxfound._backend.types import Array
from jaxfound._data.dataset import Dataset, Rows
from jaxfound._data.splits import RowSets
from jaxfound._linalg.moments.centre import Centre, compute_mean_offset
from jaxfound._linalg.moments.moments import Moments

_SAMPLE_ROWS = 1024


def compute_augmented_moments(dataset: Dataset, sets: RowSets, block_size: int) -> Moments:
    """Return the moments of each set, or NaN if the sampled shift would cause cancellation."""
    (index, mask), D = sets.pad(), dataset.X.shape[1]
    is_single_block = dataset.backend.differentiable or index.size <= block_size
    spaced = np.s_[:, :: 1 if is_single_block else -(-index.shape[1] // _SAMPLE_ROWS)]
    if is_single_block:
        sample = dataset.take_sets(sets)
    else:
        sample = dataset.take(index[spaced], True if mask is True else mask[spaced])
    values = jnp.concatenate(sample[:2], -1)
    if dataset.weights is None and sets.mask is None:
        pivot = values[:, :1]
    else:
        heaviest = dataset.take_weights(index, mask).argmax(1, keepdims=True)
        pivot = jnp.concatenate(dataset.take(jnp.take_along_axis(index, heaviest, 1))[:2], -1)
    shift = stop_gradient(pivot + compute_mean_offset(values, pivot, sample.weights))

    def compute_products(rows: Rows) -> Float[Array, "K 1+D+T 1+D+T"]:
        shifted = jnp.concatenate(rows[:2], -1) - shift
        return compute_gram(
            jnp.pad(shifted, ((0, 0), (0, 0), (1, 0)), constant_values=1), rows.weights
        )

    if is_single_block:
        products = compute_products(sample)
    else:
        zeros = jnp.zeros((len(sets), *[shift.shape[2] + 1] * 2), shift.dtype)
        size = max(block_size // len(sets), 512)
        products = dataset.scan(
            lambda total, rows: (total + compute_products(rows), None), zeros, index, mask, size
        )[0]

    weight, sums = products[:, 0, 0], products[:, 0, 1:]
    rest = divide(sums, weight[:, None])
    # The factor is NaN where removing the rest of the mean would cancel half of the squares.
    cancels = sums * rest > diagonal(products)[:, 1:] / 2
    centred = products[:, 1:, 1:] - outer(sums, jnp.where(cancels, np.nan, rest))
    x, y = (index_tree(Centre(shift[:, 0], rest), part) for part in (np.s_[:, :D], np.s_[:, D:]))
    return Moments(weight, x, y, centred[:, :D, :D], centred[:, :D, D:], diagonal(centred)[:, D:])
