"""Moments of host data straight from BLAS, which uses the symmetry that XLA ignores.

Rows are shifted by the centre of a sample of them, so that one subtraction is all that a block
needs before its product. What is left of the mean is removed from the sums at the end.
"""

from __future__ import annotations

from typing import Any

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxfound._backend import threads
from jaxfound._backend.arrays import diagonal, divide, index_tree, outer, stack_trees
from jaxfound._backend.linalg import CACHED_VALUES
from jaxfound._backend.types import Array, SciPyMatrix
from jaxfound._data.blockwise import Columns, Matrix, Sparse, compute_sparse_gram
from jaxfound._data.dataset import Rows
from jaxfound._data.host_dataset import HostDataset, as_slice, take_rows
from jaxfound._data.splits import RowSets
from jaxfound._linalg.moments.centre import Centre, find_centre, find_sparse_shift
from jaxfound._linalg.moments.moments import Moments, compute_moments, merge_moments

_BLAS_THREADS_MIN_COLUMNS = 1500
"""From this width, BLAS's own threads are as efficient as one thread for each block."""
_SAMPLE_ROWS = 128
_SHORT_ROW = 64
_STRIDED_BLOCK_ROWS = 192

type Shifts = tuple[Float[Array, " D"], Float[Array, " T"]]


def accumulate_with_blas(dataset: HostDataset, sets: RowSets) -> Moments:
    D, total = dataset.X.shape[1], len(sets.index)
    few_blocks = total * (D + dataset.Y.shape[1]) < 8 * CACHED_VALUES
    workers = 1 if few_blocks or D >= _BLAS_THREADS_MIN_COLUMNS else threads.get_thread_count()
    runs = [np.array_split(rows, min(len(rows), -(-workers * len(rows) // total))) for rows in sets]
    every = [rows for run in runs for rows in run]
    results = iter(
        threads.map_in_threads(lambda rows: _accumulate_run(dataset, rows), every, workers)
    )

    def join(run: list[Array]) -> Moments:
        parts = [next(results) for _ in run]
        return (
            parts[0]
            if len(parts) == 1
            else merge_moments(stack_trees(parts), np.ones(len(parts), bool))
        )

    return (
        index_tree(join(runs[0]), None)
        if len(runs) == 1
        else stack_trees([join(run) for run in runs])
    )


def should_use_strides(dataset: HostDataset, count: int) -> bool:
    """Return whether `compute_strided_moments` is faster: many rows, blocks that fit in cache."""
    width = dataset.X.shape[1] + dataset.Y.shape[1]
    fits = count > 1 and count * width * _STRIDED_BLOCK_ROWS <= 8 * CACHED_VALUES
    return (
        fits
        and len(dataset.X) > 8 * count * _STRIDED_BLOCK_ROWS
        and not isinstance(dataset.X, Sparse)
    )


def compute_strided_moments(dataset: HostDataset, count: int) -> Moments:
    """Return the moments of the sets `i % count` of dense rows, reading memory in order."""
    row_count = -(-len(dataset.X) // count)
    index = np.arange(row_count * count).reshape(row_count, count).T
    workers = min(row_count - 1, threads.get_thread_count())
    runs = np.array_split(index[:, :-1], workers, axis=1)
    parts = threads.map_in_threads(lambda rows: _accumulate_run(dataset, rows), runs, workers)
    last = index[:, -1:]
    parts.append(compute_moments(dataset.take(last % len(dataset.X), last < len(dataset.X))))
    each, every = stack_trees(parts), np.ones(len(parts), bool)
    return stack_trees(
        [merge_moments(index_tree(each, (slice(None), k)), every) for k in range(count)]
    )


def compute_reweighted_moments(rows: Rows, weights: Float[Array, "B n"]) -> Moments:
    """Return the moments of the same few rows under each of many weightings."""
    (B, n), D = weights.shape, rows.X.shape[1]
    centre, Z = find_centre(np.hstack(rows[:2]), rows.weights)
    if D < B:  # then one product of the weights with every row's own products is the cheaper way
        total = weights.sum(1, keepdims=True)
        rest, squares = divide(weights @ Z, total), weights @ Z**2
        if not _detect_cancellation(total, rest, squares).any():
            products = (weights @ outer(Z[:, :D], Z).reshape(n, -1)).reshape(B, D, -1)
            products -= outer(total * rest[:, :D], rest)
            both, yy = (
                Centre(np.broadcast_to(centre.shift, rest.shape), rest),
                (squares - total * rest**2)[:, D:],
            )
            x, y = index_tree(both, np.s_[:, :D]), index_tree(both, np.s_[:, D:])
            return Moments(total[:, 0], x, y, products[..., :D], products[..., D:], yy)
    X, Y = (np.broadcast_to(data, (B, *data.shape)) for data in rows[:2])
    return compute_moments(Rows(X, Y, weights))


def _detect_cancellation(weight: Array, rest: Array, squares: Array) -> Array:
    """Return where a shift is so far from the mean that correcting it would lose digits."""
    return weight * rest**2 > 0.2 * squares


def _get_block_size(dataset: HostDataset) -> int:
    width = dataset.X.shape[1] + dataset.Y.shape[1]
    if isinstance(dataset.X, Sparse):  # a block's product must outweigh adding its dense result
        return max(2**24 // width, min(32 * width, 2**26 // dataset.Y.shape[1]), 1)
    if isinstance(dataset.X, Columns):  # each column of a block costs a call
        return max(min(32 * CACHED_VALUES // width, 2**14), CACHED_VALUES // width, 2048)
    return max(CACHED_VALUES // width, min(4 * width, 2048))


def _accumulate_run(dataset: HostDataset, index: Int[Array, "*sets n"]) -> Moments:
    """Return the moments of one set of rows, or of several interleaved sets."""
    count, is_sparse = index.shape[-1], isinstance(dataset.X, Sparse)
    blocks = -(-count // (_get_block_size(dataset) if index.ndim == 1 else _STRIDED_BLOCK_ROWS))
    if blocks == 1 and not is_sparse and index.ndim == 1:
        return compute_moments(dataset.take(index))

    weights = dataset.take_weights(index)
    spaced = index[..., :: -(-count // _SAMPLE_ROWS)]
    heaviest = np.take_along_axis(index, np.argmax(weights, -1)[..., None], -1)
    X, Y, w = dataset.take(np.concatenate([spaced, heaviest], -1))
    x_shift = find_sparse_shift(Sparse(X), w, 1 / 8) if is_sparse else find_centre(X, w)[0].shift
    shifts: tuple = dataset.cast(x_shift), find_centre(Y, w)[0].shift

    total = weights.sum(-1, np.float64, keepdims=True)
    size = -(-count // (blocks * _SHORT_ROW)) * _SHORT_ROW
    for _ in range(4):
        sums = _sum_shifted_rows(dataset, np.split(index, range(size, count, size), -1), shifts)
        x, y = (Centre(s, divide(part, total)) for s, part in zip(shifts, sums, strict=False))
        xx, xy, yy = sums[2:]
        cancels = (
            _detect_cancellation(total, x.rest, diagonal(xx)),
            _detect_cancellation(total, y.rest, yy),
        )
        if not (cancels[0].any() or cancels[1].any()):
            break
        shifts = tuple(
            dataset.cast(c.shift + c.rest * off) for c, off in zip((x, y), cancels, strict=True)
        )
    xx -= outer(total**0.5 * x.rest, total**0.5 * x.rest)
    xy -= outer(total * x.rest, y.rest)
    return jax.tree.map(dataset.cast, Moments(total[..., 0], x, y, xx, xy, yy - total * y.rest**2))


def _sum_shifted_rows(dataset: HostDataset, blocks: list[Array], shifts: Shifts) -> list[Array]:
    """Return the weighted sums of x, y, xxᵀ, xyᵀ and y² over shifted rows, in float64."""
    totals: list[Array] = []
    data = dataset.X, dataset.Y
    # Fresh memory for each block would cost as much as filling it.
    buffers = [
        np.empty(0 if isinstance(a, Sparse) else blocks[0].size * a.shape[1], dataset.options.dtype)
        for a in data
    ]
    for index in blocks:
        roots = np.sqrt(dataset.take_weights(index))[..., None]
        scaling = None if dataset.weights is None else roots
        X, Y = (
            _shift_block(*each, index, scaling) for each in zip(data, shifts, buffers, strict=True)
        )
        is_sparse = isinstance(dataset.X, Sparse)
        across = X.T if is_sparse else X.mT
        xx = compute_sparse_gram(X) if is_sparse else across @ X
        sums = (
            (across @ roots)[..., 0],
            (Y.mT @ roots)[..., 0],
            xx,
            across @ Y,
            np.einsum("...nt,...nt->...t", Y, Y),
        )
        if not totals:
            totals = [np.asarray(part, np.float64) for part in sums]
            continue
        for total, part in zip(totals, sums, strict=True):
            total += part
    return totals


def _shift_block(
    data: Matrix,
    shift: Array,
    buffer: np.ndarray,
    index: Array,
    scaling: Array | None,
) -> Array | SciPyMatrix:
    """Return `(rows - shift) * scaling`, written into `buffer` unless the rows are sparse."""
    rows = as_slice(index) if index.ndim == 1 else slice(index[0, 0], index[-1, -1] + 1)
    block: Any = take_rows(data, rows)
    dtype = shift.dtype
    if isinstance(block, Sparse):
        return block.subtract(shift) if scaling is None else block.subtract(shift).multiply(scaling)
    by_column = index.ndim == 1 and (
        isinstance(block, Columns) or block.strides[0] < block.strides[1]
    )
    copy = buffer[: block.size].reshape(block.shape, order="F" if by_column else "C")
    if index.ndim == 2:
        copy = copy.reshape(-1, *shift.shape)
        copy = np.subtract(
            np.asarray(block).reshape(copy.shape), shift, copy, dtype=dtype
        ).swapaxes(0, 1)
    elif isinstance(block, Columns):
        for column, own, shifted in zip(block.columns, shift, copy.T, strict=True):
            np.subtract(column, own, shifted, dtype=dtype)
    elif block.flags.c_contiguous and 1 < len(shift) < _SHORT_ROW and len(block) % _SHORT_ROW == 0:
        # NumPy's loop over a short row costs more than its arithmetic.
        long_rows, tiled = (-1, _SHORT_ROW * len(shift)), np.tile(shift, _SHORT_ROW)
        np.subtract(block.reshape(long_rows), tiled, copy.reshape(long_rows), dtype=dtype)
    else:
        np.subtract(block, shift, copy, dtype=dtype)
    if scaling is not None:
        copy *= scaling
    return copy
