"""The centred, scaled matrix that wide fits work on, and the rule for scaling columns."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float, Int

from jaxfound._backend.arrays import divide, get_namespace, sum_weighted_squares
from jaxfound._backend.linalg import compute_gram
from jaxfound._backend.types import Array
from jaxfound._data.blockwise import Sparse, compute_sparse_gram
from jaxfound._data.dataset import Dataset, Options
from jaxfound._linalg.moments.centre import Centre, find_sparse_shift, get_centring


class Design(NamedTuple):
    matrix: Any
    """Shape (N, D), with 0 in the free columns: an array, a `Sparse` matrix that still holds
    `centre.rest`, or None where only the statistics are needed."""
    centre: Centre
    scale: Float[Array, " D"]
    squares: Float[Array, " D"]
    """The weighted sum of squares of each column of `matrix`."""


def compute_standard_deviations(squares: Float[Array, "*batch D"], weight: Array) -> Array:
    """Return the divisors for `standardize` from centred sums of squares; 1 if constant."""
    xp = get_namespace(squares)
    return xp.sqrt(xp.where(squares == 0, 1, divide(squares, weight[..., None])))


def compute_column_scales(
    options: Options, squares: Array, weight: Array, fixed: Array | None, factor_roots: Array | None
) -> Array | None:
    """Return the divisors after which all columns have the same penalty, or None if all are 1."""
    scale = compute_standard_deviations(squares, weight) if options.standardize else fixed
    if scale is None or factor_roots is None:
        return factor_roots if scale is None else scale
    return scale * factor_roots


def build_design(
    dataset: Dataset, weights: Float[Array, " N"], *, is_uniform: bool = False
) -> Design:
    """Centre and scale all rows by the statistics of the rows that have weight."""
    xp, options, total = dataset.xp, dataset.options, weights.sum()
    is_sparse = isinstance(dataset.X, Sparse)
    matrix: Any
    X: Any = dataset.X if is_sparse else dataset.cast(dataset.X)
    if is_sparse:
        centre, matrix, squares = _shift_sparse(X, weights)
    else:
        centre, matrix = get_centring(dataset.backend, is_uniform)(X, weights)
        squares = sum_weighted_squares(matrix, weights)
    scale = compute_column_scales(
        options, squares, total, dataset.scale, dataset.compute_factor_roots()
    )
    if not options.fit_intercept:
        squares, centre = squares + total * centre.mean**2, centre.zeroed()
        matrix = Sparse(X.subtract(centre.shift).astype(options.dtype)) if is_sparse else X
    if scale is None:
        return Design(matrix, centre, xp.ones_like(squares), squares)
    inverse = dataset.penalised / scale
    if is_sparse:
        matrix = Sparse(matrix.matrix.multiply(inverse[None]))
    elif options.fit_intercept:  # it is a copy already
        matrix *= inverse[None]
    else:
        matrix = matrix * inverse[None]
    return Design(matrix, centre, scale, squares * inverse**2)


def _shift_sparse(X: Sparse, weights: Array) -> tuple[Centre, Sparse, Array]:
    shift, total = find_sparse_shift(X, weights, 1 / 2).astype(weights.dtype), weights.sum()
    matrix = X.subtract(shift)
    rest = weights @ matrix / total
    squares = weights @ matrix.power(2) - total * rest**2
    rest, squares, matrix = (part.astype(weights.dtype) for part in (rest, squares, matrix))
    return Centre(shift, rest), Sparse(matrix), squares


def compute_kernel(design: Design) -> Float[Array, "N N"]:
    if isinstance(design.matrix, Sparse):
        return compute_sparse_gram(design.matrix.matrix.T)
    return compute_gram(design.matrix.T)


def rank_columns_by_size(design: Design) -> Int[np.ndarray, " C"]:
    """Return the columns that vary, largest first."""
    return np.argsort(-design.squares)[: np.count_nonzero(design.squares)]


def compact_design(design: Design) -> Design:
    """Convert a sparse design to a dense one of at most 2N columns with the same kernel.

    The N largest columns, whose rounding would swamp the rest, are kept. The transposed QR factor
    of the others follows them.
    """
    N, order, by_column = len(design.matrix), rank_columns_by_size(design), design.matrix.T

    def centre_columns(columns: np.ndarray) -> np.ndarray:
        return np.asarray(by_column[columns]) - (design.centre.rest / design.scale)[columns, None]

    kept, factor = order[:N], np.zeros((N, N), design.scale.dtype)
    for start in range(N, len(order), 2 * N):
        block = centre_columns(order[start : start + 2 * N])
        factor = np.linalg.qr(np.r_[factor, block], "r")
    centre = Centre(*(np.pad(part[kept], (0, N)) for part in design.centre))
    scale = np.pad(design.scale[kept], (0, N), constant_values=1)
    matrix = np.concatenate([centre_columns(kept), factor]).T
    return Design(matrix, centre, scale, 0 * scale)
