"""Apply scikit-learn's scorers, which expect an estimator, to held-out predictions."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin
from sklearn.metrics import get_scorer

from jaxfound._backend.types import ArrayLike
from jaxfound._errors import InputError
from jaxfound._selection.scoring import JointScorer, Scoring

_OWN_NAMES = {
    None: None,
    "neg_mean_squared_error": None,
    "neg_mean_absolute_error": "mae",
    "r2": "r2",
    "correlation": "correlation",
}


class _Predictions(RegressorMixin, BaseEstimator):
    """Its input is its output."""

    def predict(self, values: Any) -> Any:
        return values


class Decisions(ClassifierMixin, BaseEstimator):
    """Its input is a decision value for each class, or one for the second of two."""

    def __init__(self, classes: Any, multilabel: bool) -> None:
        self.classes_, self.multilabel = classes, multilabel

    def decision_function(self, values: Any) -> Any:
        return values

    def predict(self, values: Any) -> Any:
        if self.multilabel:
            return (values > 0).astype(int)
        return self.classes_[(values > 0).astype(int) if values.ndim == 1 else values.argmax(1)]


def regression_scoring(scoring: Any, per_target: bool) -> Scoring:
    if isinstance(scoring, str | None) and scoring in _OWN_NAMES:
        return _OWN_NAMES[scoring]
    score = _scored_by(scoring, _Predictions())
    return score if per_target else JointScorer(score)


def class_scoring(scoring: Any, classes: Any, multilabel: bool) -> Scoring:
    if scoring is None or scoring == "neg_mean_squared_error":
        return None
    # Numbers are compared faster than text, of which a named score knows nothing.
    is_text = classes.dtype.kind not in "biuf"
    labels = np.arange(len(classes)) if is_text and isinstance(scoring, str) else classes
    return JointScorer(_scored_by(scoring, Decisions(labels, multilabel)))


def _scored_by(scoring: Any, stand_in: Any) -> Any:
    scorer = get_scorer(scoring)

    def score(truth: Any, values: Any, sample_weight: ArrayLike | None = None) -> float:
        truth, values = (np.asarray(a[:, 0] if a.shape[1:] == (1,) else a) for a in (truth, values))
        if sample_weight is None:
            return scorer(stand_in, values, stand_in.predict(truth))
        kept = np.flatnonzero(weights := np.asarray(sample_weight))
        truth = stand_in.predict(truth[kept])
        try:
            return scorer(stand_in, values[kept], truth, sample_weight=weights[kept])
        except TypeError as error:
            if "sample_weight" not in str(error):
                raise
            raise InputError(
                "Weights count in the score, and this one takes no sample_weight; use another."
            ) from error

    return score
