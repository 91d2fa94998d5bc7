"""Ridge with alpha chosen by cross-validation."""

from __future__ import annotations

from typing import Literal

import jax

from jaxfound._backend.types import ArrayLike, MatrixLike
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.validation import FactorsLike
from jaxfound._models.ridge.path_solver import RidgeCVResult, RidgeSolver
from jaxfound._selection.driver import run_cv
from jaxfound._selection.parse_splits import CVLike
from jaxfound._selection.path_solver import CVConfig
from jaxfound._selection.scoring import Scoring


def ridge_cv(
    X: MatrixLike,
    y: ArrayLike,
    alphas: ArrayLike | None = None,
    *,
    cv: CVLike = 5,
    groups: ArrayLike | None = None,
    key: jax.Array | None = None,
    per_target: bool = False,
    scoring: Scoring = None,
    rule: Literal["min", "one_se"] = "min",
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    penalty_factor: FactorsLike | None = None,
    return_predictions: bool = False,
    progress: bool | None = None,
) -> RidgeCVResult:
    """Choose the ridge penalty by cross-validation, then refit on all rows.

    The errors are those of refitting `ridge` on each split's training rows.

    Args:
        X: Shape (N, D).
        y: Shape (N,), or (N, T) for T targets.
        alphas: The penalties to try. By default, a grid that spans the spectrum of X.
        cv: A number of folds, "loo" for leave-one-out, a fold label per row, a scikit-learn
            splitter, or a list of (train, test) row numbers such as `jaxfound.splits` makes.
        groups: A label per row. The rows of a group are held out together.
        key: A JAX random key that shuffles the rows, or the groups, of a whole-number `cv`.
        per_target: Whether each target gets an alpha of its own.
        scoring: None to choose by squared error, "r2", "correlation", "mae", or a function
            `(y_true, y_pred)` of one target's pooled held-out rows, where higher is better.
            With weights, the function also gets the keyword `sample_weight`.
        rule: "min" for the best alpha, "one_se" for the largest within one standard error of it.
        sample_weight: Shape (N,). Weights count in the fits and in the scores.
        fit_intercept: Whether to fit an unpenalised intercept.
        standardize: Whether to scale the columns by each split's training rows. Leave-one-out
            scales once, by all rows of X.
        penalty_factor: As for `ridge`.
        return_predictions: Whether to compute the out-of-fold predictions.
        progress: Whether very many targets, which go in batches, show a progress bar. By default
            they do after two seconds.

    Warns:
        GridEdgeWarning: If an alpha beyond the end of `alphas` would be materially better.
    """
    inputs = ValidatedInputs.validate(
        X, y, sample_weight, fit_intercept, standardize, penalty_factor
    )
    config = CVConfig.validate(per_target, scoring, rule, return_predictions, progress)
    return run_cv(RidgeSolver, inputs, alphas, cv, groups, key, config)
