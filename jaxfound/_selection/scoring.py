"""Scores of the pooled held-out predictions. Higher is better, and NaN means undefined."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable

import numpy as np
from jaxtyping import Float, Int

from jaxfound._backend.arrays import (
    absolute,
    compute_weighted_mean,
    divide,
    get_namespace,
    map_columns,
)
from jaxfound._backend.types import Array, Scalar
from jaxfound._errors import InputError
from jaxfound._linalg.moments.centre import centre_rows
from jaxfound._selection.held_out import HeldOut

type Scoring = str | Callable[..., Scalar] | None

SCORE_NAMES = ("r2", "correlation", "mae")
ROW_ERRORS: dict[str, Callable[[Array], Array]] = {"mse": lambda errors: errors**2, "mae": absolute}
"""The error of each row, from its prediction minus its target."""
_MAX_JACKKNIFE_GROUPS = 20


@dataclasses.dataclass(frozen=True)
class JointScorer:
    """A scoring function that gets all targets together, as a classifier's does."""

    function: Callable[..., Scalar]

    def __call__(self, *arguments: Array, **keywords: Array) -> Scalar:
        return self.function(*arguments, **keywords)


def require_scoring(scoring: object) -> None:
    is_name = isinstance(scoring, str) and scoring in SCORE_NAMES
    if not (scoring is None or callable(scoring) or is_name):
        raise InputError(
            f"scoring must be None for squared error, one of {SCORE_NAMES}, or a function of "
            f"(y_true, y_pred) where higher is better, not {scoring!r}."
        )
    if type(scoring).__module__.startswith("sklearn."):
        raise InputError("scoring is a scorer; pass the metric itself, such as metrics.r2_score.")


def needs_predictions(scoring: Scoring) -> bool:
    """Return whether squared errors alone do not determine the score."""
    return scoring is not None and scoring != "r2"


def compute_r_squared(error: Float[Array, "*L T"], variance: Float[Array, " T"]) -> Array:
    xp = get_namespace(error)
    variance = xp.broadcast_to(variance, error.shape)
    return xp.where(variance > 0, 1 - divide(error, variance), np.nan)


def get_jackknife_groups(held_out: HeldOut) -> Int[np.ndarray, " n"]:
    """Return each test row's group: its split or, past 20 splits, one of 20 ranges of them."""
    cv_splits = held_out.cv_splits
    sizes = (
        cv_splits.cells.sizes[: cv_splits.split_count] if cv_splits else [1] * held_out.row_count
    )
    count = len(sizes)
    return np.repeat(np.arange(count) * min(count, _MAX_JACKKNIFE_GROUPS) // count, sizes)


def score_predictions(
    held_out: HeldOut, predictions: Float[Array, "n L T"], scoring: Scoring, jackknife: bool
) -> tuple[Float[Array, "1 L T"], Float[Array, "G L T"] | None]:
    """Return the score of `held_out.origin + predictions`, and its jackknife pseudo-values.

    A pseudo-value is what one group adds to the score. For a mean, that is the group's own mean.
    """
    backend = held_out.dataset.backend
    rows = backend.run(_take_rows, held_out, predictions)
    groups = tuple(np.bincount(get_jackknife_groups(held_out)).tolist()) if jackknife else ()
    run = backend.run_on_host if callable(scoring) else backend.run
    return run(_score_rows, *rows, held_out.origin, scoring, held_out.is_weighted, groups)


def _take_rows(held_out: HeldOut, predictions: Array) -> tuple[Array, Array, Array]:
    return held_out.take_targets(), held_out.zero_deleted_rows(predictions), held_out.take_weights()


def _score_rows(
    Y: Array,
    predictions: Array,
    weights: Array,
    origin: Array,
    scoring: Scoring,
    is_weighted: bool,
    group_sizes: tuple[int, ...],
) -> tuple[Array, Array | None]:
    def score(rows: np.ndarray | slice) -> Array:
        if callable(scoring):
            keywords = {"sample_weight": weights[rows]} if is_weighted else {}
            return _call_scorer(scoring, Y[rows], origin[None, None] + predictions[rows], keywords)
        if scoring == "mae":
            errors = predictions[rows] - (Y[rows] - origin[None])[:, None]
            return -compute_weighted_mean(ROW_ERRORS["mae"](errors), weights[rows])
        return _compute_correlation(Y[rows], predictions[rows], weights[rows])

    pooled, total, pseudo_values = score(slice(None)), weights.sum(), []
    for start, stop in itertools.pairwise(itertools.accumulate(group_sizes, initial=0)):
        own, without = weights[start:stop].sum(), score(np.r_[:start, stop : len(Y)])
        pseudo_values.append(pooled + divide(total - own, own) * (pooled - without))
    return pooled[None], get_namespace(pooled).stack(pseudo_values) if group_sizes else None


def _compute_correlation(Y: Array, predictions: Array, weights: Array) -> Float[Array, "L T"]:
    xp, truth = get_namespace(predictions), centre_rows(Y, weights)[1][:, None]
    flat = centre_rows(predictions.reshape(len(Y), -1), weights)[1]
    predictions = flat.reshape(predictions.shape)
    variances = [compute_weighted_mean(each**2, weights) for each in (truth, predictions)]
    is_defined = (variances[0] > 0) & (variances[1] > 0)
    first, second = (xp.sqrt(xp.where(is_defined, each, 1)) for each in variances)
    covariance = compute_weighted_mean(truth * predictions, weights)
    return xp.where(is_defined, covariance / first / second, np.nan)


def _call_scorer(
    scorer: Callable, Y: Array, predictions: Array, keywords: dict[str, Array]
) -> Float[Array, "L T"]:
    xp = get_namespace(predictions)

    def score(truth: Array, prediction: Array) -> Array:
        value = scorer(truth, prediction, **keywords)
        if np.ndim(value) != 0:
            raise InputError(
                f"scoring returned shape {np.shape(value)}; it must return one number."
            )
        return xp.asarray(value, predictions.dtype)

    def score_targets(at_alpha: Float[Array, "n T"]) -> Float[Array, " T"]:
        if isinstance(scorer, JointScorer):
            return xp.full(Y.shape[1], score(Y, at_alpha))
        return map_columns(score, Y, at_alpha)

    return map_columns(score_targets, predictions)
