"""The error of the whole procedure: choose alpha by cross-validation, refit, predict."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxfound._assessment.refits import Fits
from jaxfound._assessment.shared_moments import PartitionMoments
from jaxfound._backend.arrays import (
    add_at,
    compute_weighted_mean,
    concatenate_trees,
    get_namespace,
    index_tree,
    invalidate_unless,
    stack_trees,
)
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.memory import require_memory
from jaxfound._backend.types import Array, ArrayLike, MatrixLike
from jaxfound._backend.values import if_concrete
from jaxfound._data.dataset import Dataset
from jaxfound._data.folds import shuffle_indices
from jaxfound._data.frames import require_same_rows
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.results import Role, field, record
from jaxfound._data.splits import CVSplits, RowSets
from jaxfound._data.validation import as_grid
from jaxfound._errors import InputError
from jaxfound._linalg.formulation import Formulation
from jaxfound._linalg.primal import PrimalForm
from jaxfound._models.ridge.path_solver import RidgeSolver
from jaxfound._selection.driver import select_alpha
from jaxfound._selection.held_out import HeldOut, compute_standard_error
from jaxfound._selection.parse_splits import (
    CVLike,
    is_count,
    may_read_features,
    parse_explicit_splits,
    parse_splits,
)
from jaxfound._selection.path_solver import CVConfig
from jaxfound._selection.scoring import (
    Scoring,
    compute_r_squared,
    needs_predictions,
    score_predictions,
)


@record
class NestedCVResult:
    """Errors on rows that had no part in choosing alpha. A 2-D y adds a last axis T.

    Attributes:
        error: (). The weighted mean squared error, pooled over the outer test rows.
        fold_error: (K,). The same for each outer split.
        standard_error: (). That of `error`, from its spread over splits; NaN for one split.
        alpha: Each outer split's choice: shape (K,), or (K, T) with `per_target`.
        score: (). With `scoring`, its value on the pooled outer test rows. Otherwise None.
        predictions: (N,). With `return_predictions`, as for `ridge_cv`. Otherwise None.
    """

    error: Float[Array, "*T"] = field(Role.FINITE)
    fold_error: Float[Array, "K *T"]
    standard_error: Float[Array, "*T"]
    alpha: Float[Array, "K *T"] = field(Role.PENALTY)
    score: Float[Array, "*T"] | None
    predictions: Float[Array, "N *T"] | None = field(Role.Y_LEVEL)


class _Outer(NamedTuple):
    train: Int[Array, " n"]
    test: Int[Array, " m"]
    inner: CVSplits | None
    """In terms of positions in `train`. None for leave-one-out."""

    def suits_moments(self, feature_count: int) -> bool:
        return (
            self.inner is not None
            and self.inner.is_partition
            and len(self.train) > feature_count + 1
        )

    @property
    def inner_folds(self) -> RowSets:
        assert self.inner is not None
        return RowSets(self.train[self.inner.cells.index], self.inner.cells.sizes)


def nested_cv(
    X: MatrixLike,
    y: ArrayLike,
    alphas: ArrayLike | None = None,
    *,
    cv: CVLike = 5,
    inner_cv: CVLike = 5,
    groups: ArrayLike | None = None,
    key: jax.Array | None = None,
    per_target: bool = False,
    scoring: Scoring = None,
    rule: Literal["min", "one_se"] = "min",
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    return_predictions: bool = False,
) -> NestedCVResult:
    """Run `ridge_cv` on each training set of `cv`, and score its model on the test set.

    Args:
        inner_cv: The `cv` of those runs: a number of folds, "loo", a scikit-learn splitter, or a
            fold label for each row of X.
        groups: A label per row. Groups stay whole at both levels.
        key: Shuffles the groups at both levels, or the rows once for both.

    The other arguments are those of `ridge_cv`.
    """
    inputs = ValidatedInputs.validate(X, y, sample_weight, fit_intercept, standardize)
    config, N = CVConfig.validate(per_target, scoring, rule, return_predictions), len(inputs.X)
    require_same_rows(inputs.index, inner_cv=inner_cv)
    cv_splits = parse_explicit_splits(cv, inputs, groups, key)
    cv_splits.require_known_sizes("nested_cv")
    require_memory(32 * N * cv_splits.split_count, "The splits", "use fewer outer splits")
    if key is not None and groups is None:  # inner folds are runs of the same shuffled order
        trains = list(
            CVSplits(
                RowSets(shuffle_indices(N, key), cv_splits.cells.sizes), cv_splits.split_count
            ).trains
        )
    else:
        trains = [get_namespace(rows).sort(rows) for rows in cv_splits.trains]

    splits = []
    for k, (train, test) in enumerate(zip(trains, cv_splits.tests, strict=True)):
        try:
            inner = _parse_inner_splits(inner_cv, inputs, train, groups, key)
            config.require_enough_splits(inner)
        except InputError as error:
            raise InputError(f"With inner_cv on the training rows of split {k}: {error}") from None
        splits.append(_Outer(train, test, inner))
    result = inputs.run(_solve, as_grid(alphas), cv_splits, splits, config)
    is_shared = inputs.y.ndim == 2 and not per_target
    return dataclasses.replace(result, alpha=result.alpha[:, 0]) if is_shared else result


def _parse_inner_splits(
    cv: CVLike,
    inputs: ValidatedInputs,
    train: Array,
    groups: ArrayLike | None,
    key: jax.Array | None,
) -> CVSplits | None:
    if if_concrete(lambda rows: np.bincount(rows).max() > 1, train):
        raise InputError("Copies of a row would leak between its folds; use cv without repeats.")
    if not (is_count(cv) or hasattr(cv, "split")):  # "loo" has a split method too
        if np.asarray(cv, object).shape != (len(inputs.X),):
            raise InputError(
                'It must be a number, "loo", a splitter, or a label for each row of X.'
            )
        cv = np.asarray(cv)[train]
    placeholder = np.broadcast_to(0.0, (len(train), inputs.X.shape[1]))
    X = inputs.X[train] if may_read_features(cv) else placeholder
    y = placeholder[:, 0] if is_count(cv) else inputs.y[train]
    weights = if_concrete(lambda rows: index_tree(inputs.weights, rows), train)
    inside = inputs.replace(X=X, y=y, weights=weights, index=None)
    if groups is None:
        return parse_splits(cv, inside, None, None)
    return parse_splits(cv, inside, np.asarray(groups)[train], key if is_count(cv) else None)


def _solve(
    dataset: Dataset, alphas: Array | None, outer: CVSplits, splits: list[_Outer], config: CVConfig
) -> NestedCVResult:
    backend, (N, D) = dataset.backend, dataset.X.shape
    held_out = HeldOut(
        dataset, outer, stop_gradient(dataset.cast(dataset.Y[dataset.get_weights().argmax()]))
    )
    atoms, shares_rows = (
        None,
        outer.is_partition and all(split.suits_moments(D) for split in splits),
    )
    if shares_rows:
        labels = (
            _label_rows(sets, N) for sets in (outer.tests, *(split.inner_folds for split in splits))
        )
        atoms = backend.call_if_concrete(lambda: PartitionMoments.build(dataset, labels))

    def init_solver(split: _Outer) -> RidgeSolver:
        if not shares_rows or split.inner is None:
            return RidgeSolver.init_state(
                dataset.select_rows(split.train), split.inner, alphas, config, batched=False
            )
        inner = dataclasses.replace(split.inner, cells=split.inner_folds)

        def build(own: Dataset, *_: object) -> Formulation:
            return (
                PrimalForm(own, inner, atoms.merge_sets(own, inner.cells))
                if atoms
                else PrimalForm.build(own, inner)
            )

        training = dataset.replace(weights=_restrict_weights(dataset, split.train))
        return RidgeSolver.init_state(training, inner, alphas, config, build, batched=False)

    def evaluate(split: _Outer) -> tuple:
        solver = init_solver(split)
        curves, selection, _ = select_alpha(solver, alphas, config)
        alpha = invalidate_unless(dataset.xp.isfinite(curves.error).all(), selection.alpha)
        data = dataset.replace_options(dtype=solver.decomposition.dataset.options.dtype)
        fit, predictions = (
            Fits.from_decomposition(solver.decomposition, alpha, per_target=True),
            None,
        )
        if needs_predictions(config.scoring) or config.return_predictions:
            predictions = -fit.compute_residuals(
                data.cast(data.X[split.test]), held_out.origin[None]
            )[0]
        if atoms is None:
            test = data.select_rows(split.test)
            squares = fit.sum_squared_errors(test, test.get_weights()[None])
        else:
            squares = fit.sum_squared_errors(data, _restrict_weights(data, split.test)[None], atoms)
        return (alpha, squares[0, 0] / data.take_weights(split.test).sum()), predictions

    results, parts = zip(*map(evaluate, splits), strict=True)
    (alpha, fold_error), weights = stack_trees(list(results)), held_out.compute_fold_weights()
    error, predictions = compute_weighted_mean(fold_error, weights), concatenate_trees(list(parts))
    by_row = held_out.average_by_row(predictions[:, 0]) if config.return_predictions else None
    score = None
    if config.scoring == "r2":
        score = compute_r_squared(error, held_out.compute_variance())
    elif config.scoring is not None:
        score = score_predictions(held_out, predictions, config.scoring, False)[0][0, 0]
    standard_error = compute_standard_error(fold_error, weights, error)
    return NestedCVResult(error, fold_error, standard_error, alpha, score, by_row)


def _restrict_weights(dataset: Dataset, rows: Array) -> Float[Array, " N"]:
    """Return the dataset's weights on these rows, and 0 on the others."""
    zeros = dataset.xp.zeros(len(dataset.X), dataset.options.dtype)
    return add_at(zeros, rows, dataset.take_weights(rows))


def _label_rows(sets: RowSets, row_count: int) -> Int[np.ndarray, " N"]:
    labels = np.zeros(row_count, np.intp)
    labels[np.asarray(sets.index)] = sets.get_set_indices() + 1
    return labels
