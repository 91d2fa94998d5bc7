"""Prediction errors on the test rows of K splits: pure kernels.

An error is the prediction minus a reference. That is the row's target, or else a given `origin`,
which yields the prediction itself: target plus error would round it away when it is small.
"""

from __future__ import annotations

import math

from jaxtyping import Float

from jaxfound._backend.arrays import contract, matmul, sum_tree
from jaxfound._backend.types import Array
from jaxfound._data.batches import map_alpha_batches
from jaxfound._data.dataset import Dataset, Mask, Rows
from jaxfound._data.splits import RowSets
from jaxfound._linalg.fallbacks import Decomposition
from jaxfound._linalg.spectrum import Alphas, RidgeFactorization

type Origin = Float[Array, " T"] | None
_BLOCK_VALUES = 2**19


def compute_split_errors(
    decomposition: Decomposition, alphas: Float[Array, "L *T"], origin: Origin
) -> Float[Array, "n L T"]:
    """Return the errors for the test rows of each split in turn."""
    dataset, tests = decomposition.dataset, decomposition.form.cv_splits.tests
    alphas = dataset.cast_alphas(alphas)
    if not dataset.is_wide:
        return dataset.map_rows(_compute_primal_errors, tests, decomposition.splits, alphas, origin)

    def compute_split(item: tuple[RidgeFactorization, Array]) -> Array:
        reference = dataset.cast(dataset.Y[item[1]]) if origin is None else origin[None]
        return compute_dual_errors(item[0], reference, alphas)

    return tests.unpad(dataset.backend.map(compute_split, (decomposition.splits, tests.pad()[0])))


def compute_primal_fold_errors(
    decomposition: Decomposition, alphas: Float[Array, " L"], weights: Float[Array, " K"]
) -> Float[Array, "K L T"]:
    """Return each split's mean squared error from its rows, without keeping their errors."""
    dataset, tests = decomposition.dataset, decomposition.form.cv_splits.tests

    def sum_squares(some: Array) -> Array:
        return dataset.reduce(_sum_squares, sum_tree, tests, decomposition.splits, some[:, None])

    alpha_bytes = 1024 * dataset.Y.shape[1] * alphas.dtype.itemsize
    squares = map_alpha_batches(dataset.backend, sum_squares, alphas, alpha_bytes)
    return squares / weights[:, None, None]


def _sum_squares(
    dataset: Dataset, tests: RowSets, splits: RidgeFactorization, alphas: Alphas
) -> Array:
    xp, shape = dataset.xp, (len(alphas), dataset.Y.shape[1])
    # A power of two of rows that is small for memory and large for matrix products.
    width = dataset.X.shape[1] + math.prod(shape)
    block_size = max(256, 1 << max(0, (_BLOCK_VALUES // width).bit_length() - 1))

    def sum_split(index: Array, mask: Mask, train: RidgeFactorization) -> Array:
        def add_block(total: Array, rows: Rows) -> tuple[Array, None]:
            weights, errors = (
                rows.weights[:, None, None],
                _compute_primal_errors(rows, train, alphas, None),
            )
            return total + (weights * xp.where(weights > 0, errors, 0) ** 2).sum(0), None

        return dataset.scan(add_block, xp.zeros(shape, alphas.dtype), index, mask, block_size)[0]

    return dataset.map_sets(sum_split, tests, splits)


def _compute_primal_errors(
    rows: Rows, train: RidgeFactorization, alphas: Alphas, origin: Origin
) -> Float[Array, "n L T"]:
    X, solution = train.x.remove(rows.X), train.spectrum.solve(alphas)
    if solution[0].size < len(X):
        errors = contract(X, contract(train.basis, solution))
    else:
        errors = contract(matmul(X, train.basis), solution)
    errors -= train.y.remove(rows.Y if origin is None else origin[None])[:, None]
    return errors


def compute_dual_errors(
    train: RidgeFactorization, reference: Float[Array, "#n T"], alphas: Alphas
) -> Float[Array, "n L T"]:
    """Return the errors for the rows that `train.held_out` describes."""
    assert train.held_out is not None
    left = train.y.remove(reference) - (0 if train.baseline is None else train.baseline)
    return contract(train.held_out, train.spectrum.solve(alphas)) - left[:, None]
