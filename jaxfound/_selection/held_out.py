"""The test rows of some splits, and the pure kernels that pool errors over them."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import (
    add_at,
    compute_weighted_mean,
    divide,
    get_namespace,
    index_tree,
    safe_sqrt,
)
from jaxfound._backend.types import Array, Flag
from jaxfound._data.dataset import Dataset, Mask
from jaxfound._data.results import record
from jaxfound._data.splits import CVSplits, RowSets
from jaxfound._linalg.moments.centre import centre_rows
from jaxfound._linalg.moments.moments import Moments


@record
class HeldOut:
    """Per-row arrays follow the test rows of each split in turn."""

    dataset: Dataset
    cv_splits: CVSplits | None
    """None for leave-one-out."""
    origin: Float[Array, " T"]
    """Predictions are measured from it, so that an offset in y does not round them."""
    moments: Moments | None = None
    """Those of the cells of `cv_splits`, if they are known, which saves reading the rows."""

    @property
    def tests(self) -> RowSets:
        return self.cv_splits.tests if self.cv_splits else self.dataset.get_all_rows()

    @property
    def row_count(self) -> int:
        cv_splits = self.cv_splits
        return (
            sum(cv_splits.cells.sizes[: cv_splits.split_count])
            if cv_splits
            else len(self.dataset.X)
        )

    @property
    def is_weighted(self) -> bool:
        has_mask = self.cv_splits is not None and self.cv_splits.cells.mask is not None
        return self.dataset.weights is not None or has_mask

    def take_weights(self) -> Float[Array, " n"]:
        return self.dataset.take_weights((tests := self.tests).index, tests.counted)

    def take_targets(self) -> Float[Array, "n T"]:
        """A row of weight 0 may hold anything, so it gets the targets of the heaviest row."""
        Y = self.dataset.cast(self.dataset.Y[self.tests.index])
        if not self.is_weighted:
            return Y
        weights = self.take_weights()
        return self.dataset.xp.where(weights[:, None] > 0, Y, Y[weights.argmax()][None])

    def zero_deleted_rows(self, values: Float[Array, "n L T"]) -> Float[Array, "n L T"]:
        """In place on the host."""
        if self.is_weighted:
            values *= self.dataset.cast(self.take_weights() > 0)[:, None, None]
        return values

    def compute_fold_weights(self) -> Float[Array, " K"]:
        if self.cv_splits is None:
            return self.take_weights()
        if self.moments is not None:
            return self.moments.weight[: self.cv_splits.split_count]
        return self.dataset.sum_weights(self.tests)

    def are_splits_usable(self) -> Flag:
        """Return whether all test and training sets have weight. Traced ones were not validated."""
        dataset, cv_splits = self.dataset, self.cv_splits
        if not self.is_weighted and self.moments is None:
            return np.True_
        if cv_splits is None:
            return dataset.count_rows() > 1
        if self.moments is None:
            has_weight = dataset.sum_weights(cv_splits.cells) > 0
        else:
            has_weight = self.moments.weight > 0
        if cv_splits.is_partition:
            return has_weight[: cv_splits.split_count].all() & (has_weight.sum() > 1)
        return has_weight.all()

    def compute_fold_errors(self, errors: Float[Array, "n L T"]) -> Float[Array, "K L T"]:
        """Return the mean square of each split's prediction errors, which it may overwrite."""
        errors = self.zero_deleted_rows(errors)
        errors *= errors
        if self.cv_splits is None:
            return errors
        weights, xp = self.take_weights(), self.dataset.xp

        def average_split(index: Array, mask: Mask, _: None) -> Array:
            return compute_weighted_mean(errors[index], weights[index] * self.dataset.cast(mask))

        positions = RowSets(xp.arange(len(errors)), self.tests.sizes, in_order=True)
        return self.dataset.map_sets(average_split, positions)

    def compute_variance(self) -> Float[Array, " T"]:
        """Return the variance of the pooled test targets."""
        if self.moments is None or self.cv_splits is None:
            weights = self.take_weights()
            return compute_weighted_mean(centre_rows(self.take_targets(), weights)[1] ** 2, weights)
        tests = index_tree(self.moments, slice(self.cv_splits.split_count))
        return tests.pool_target_squares() / tests.weight.sum()

    def average_by_row(self, predictions: Float[Array, "n T"]) -> Float[Array, "N T"]:
        """Return each row's mean prediction over the splits that test it, or NaN if none does."""
        xp, index = self.dataset.xp, self.tests.index
        counted = xp.broadcast_to(self.tests.counted, index.shape)[:, None]
        zeros = xp.zeros((len(self.dataset.X), predictions.shape[1]), predictions.dtype)
        counts = add_at(xp.zeros_like(zeros[:, :1]), index, counted.astype(zeros.dtype))
        totals = add_at(zeros, index, xp.where(counted, predictions, 0))
        return self.origin[None] + xp.where(counts > 0, divide(totals, counts), np.nan)


def compute_standard_error(values: Float[Array, "K *shape"], weights: Array, mean: Array) -> Array:
    """Return the standard error of a weighted mean over splits; NaN for a single split."""
    xp = get_namespace(values, weights)
    freedom = ((weights > 0).sum() - 1).astype(mean.dtype)
    variance = divide(compute_weighted_mean(values, weights, mean), freedom)
    return xp.where(freedom > 0, safe_sqrt(variance), np.nan)
