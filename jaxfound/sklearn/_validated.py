"""Ridge regression and classification with alpha chosen by cross-validation."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any, Self

import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.model_selection import StratifiedGroupKFold, StratifiedKFold
from sklearn.preprocessing import LabelBinarizer
from sklearn.utils import Tags, assert_all_finite, column_or_1d, compute_class_weight
from sklearn.utils.metadata_routing import MetadataRouter, MethodMapping
from sklearn.utils.multiclass import check_classification_targets

from jaxfound._backend.types import ArrayLike, MatrixLike
from jaxfound._data.folds import encode_labels
from jaxfound._data.frames import get_row_index, require_same_rows
from jaxfound._data.validation import FactorsLike, as_weights
from jaxfound._errors import InputError
from jaxfound._models.ridge.banded import banded_ridge_cv
from jaxfound._models.ridge.ridge_cv import ridge_cv
from jaxfound._selection.parse_splits import CVLike
from jaxfound._selection.scoring import Scoring
from jaxfound.sklearn._base import Linear, Regressor, estimator, flattened
from jaxfound.sklearn._scorers import Decisions, class_scoring, regression_scoring


class Validated(Linear):
    """An estimator with a `cv`, whose `fit` takes `groups`."""

    cv: Any
    __metadata_request__fit = {"groups": False}  # noqa: RUF012

    def get_metadata_routing(self) -> MetadataRouter:
        """`groups` arrive if a splitter asks for them, or after `set_fit_request(groups=True)`."""
        router = MetadataRouter(owner=self).add_self_request(self)
        to_split = MethodMapping().add(caller="fit", callee="split")
        return router.add(splitter=self.cv, method_mapping=to_split)


def _splits(cv: Any, groups: Any) -> Any:
    return cv if cv is not None else "loo" if groups is None else groups


@estimator
class BandedRidgeCV(Regressor, Validated):
    """`jaxfound.banded_ridge_cv`. `alpha_` and `share_` are dicts by band. None is one band."""

    bands: Any = None
    _: dataclasses.KW_ONLY
    alphas: ArrayLike | None = None
    fit_intercept: bool = True
    cv: CVLike = 5
    alpha_per_target: bool = False
    candidates: int | None = None

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        X, y, sample_weight = self._checked(X, y, sample_weight)
        if X.shape[0] == 1:
            raise InputError("Cross-validation needs more than one sample; pass more rows.")
        fit = banded_ridge_cv(
            X,
            y,
            [0] * self.n_features_in_ if self.bands is None else self.bands,
            self.alphas,
            cv=_splits(self.cv, groups),
            groups=groups,
            per_target=self.alpha_per_target,
            candidates=self.candidates,
            sample_weight=sample_weight,
            fit_intercept=self.fit_intercept,
        )
        self.alpha_, self.share_ = fit.alpha, fit.share
        self.best_score_ = -fit.error if self.alpha_per_target else -float(fit.error.mean())
        self._keep(fit).coef_ = flattened(fit)
        return self


@estimator
class _RidgeCV(Validated):
    alphas: Any = (0.1, 1.0, 10.0)
    _: dataclasses.KW_ONLY
    fit_intercept: bool = True
    scoring: Any = None
    cv: Any = None
    store_cv_results: bool = False
    standardize: bool = False
    penalty_factor: FactorsLike | None = None
    rule: Any = "min"

    def _fit(
        self, X: MatrixLike, y: ArrayLike, cv: Any, scoring: Scoring, groups: Any, **options: Any
    ) -> Self:
        names = "fit_intercept", "standardize", "penalty_factor", "rule"
        options |= {name: getattr(self, name) for name in names}
        cv = _splits(cv, groups)
        fit: Any = ridge_cv(X, y, self.alphas, cv=cv, groups=groups, scoring=scoring, **options)

        scores = np.asarray(-fit.error if fit.score is None else fit.score)
        scores = scores.reshape(len(scores), -1)
        chosen = (np.asarray(fit.alphas)[:, None] == np.ravel(fit.alpha)).argmax(0)
        best = scores[chosen, np.arange(scores.shape[1])]
        self.alpha_ = fit.alpha if np.size(fit.alpha) > 1 else float(np.ravel(fit.alpha)[0])
        mean = np.nan if np.isnan(best).all() else float(np.nanmean(best))
        self.best_score_ = best if np.ndim(fit.alpha) else mean
        if self.store_cv_results:
            self.cv_results_ = fit.fold_error.swapaxes(1, -1)
        else:  # for leave-one-out it is many times the size of y
            self.__dict__.pop("cv_results_", None)
            fit = dataclasses.replace(fit, fold_error=None)
        self._keep(fit).coef_ = flattened(fit)
        return self


@estimator
class RidgeCV(Regressor, _RidgeCV):
    """`jaxfound.ridge_cv`. `cv=None` leaves out one row at a time, or with `groups` one group.

    `alphas=None` is a grid that suits the data. `gcv_mode` has no effect.
    """

    _: dataclasses.KW_ONLY
    alpha_per_target: bool = False
    gcv_mode: str | None = None

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        X, y, sample_weight = self._checked(X, y, sample_weight)
        name = "r2" if self.scoring is None and self.cv is not None else self.scoring
        scoring = regression_scoring(name, self.alpha_per_target)
        options = {"sample_weight": sample_weight, "per_target": self.alpha_per_target}
        return self._fit(X, y, self.cv, scoring, groups, **options)


@estimator
class RidgeClassifierCV(ClassifierMixin, _RidgeCV):
    """`RidgeCV` on a column of −1 and 1 for each class. A number of folds is stratified."""

    _many_targets = False

    _: dataclasses.KW_ONLY
    class_weight: Any = None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags

    def fit(
        self,
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        X, y, sample_weight = self._checked(X, y, sample_weight)
        require_same_rows(get_row_index(X), y=y, sample_weight=sample_weight)
        y, codes = self._encoded(y.toarray() if hasattr(y, "toarray") else np.asarray(y))
        weights, cv = as_weights(sample_weight, len(y)), self.cv
        if self.class_weight is not None:
            weights = self._class_weights(y, weights) * (1 if weights is None else weights)
        if isinstance(cv, numbers.Integral) and y.ndim == 1:
            cv = (StratifiedKFold if groups is None else StratifiedGroupKFold)(cv)
        if not isinstance(cv, str) and hasattr(cv, "split"):  # it must see the labels themselves
            cv = list(cv.split(X, y, groups))
        name = "accuracy" if self.scoring is None and self.cv is not None else self.scoring
        scoring = class_scoring(name, self.classes_, self._multilabel)
        return self._fit(X, codes, cv, scoring, groups, sample_weight=weights)

    def decision_function(self, X: MatrixLike) -> Any:
        """A value for each class, or for two classes one that is positive for the second."""
        return self._decide(X)

    def predict(self, X: MatrixLike) -> Any:
        values = np.asarray(self._decide(X))
        return Decisions(self.classes_, self._multilabel).predict(values)

    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """The accuracy."""
        require_same_rows(get_row_index(X), y=y, sample_weight=sample_weight)
        return super().score(X, y, sample_weight)

    def _encoded(self, y: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        self._multilabel = y.ndim == 2 and y.shape[1] > 1
        if not self._multilabel:
            y = column_or_1d(y, warn=True)
            assert_all_finite(y, input_name="y") if y.dtype.kind == "f" else encode_labels(y, "y")
        check_classification_targets(y)
        binarizer = LabelBinarizer(neg_label=-1).fit(y)
        if len(binarizer.classes_) < 2:
            raise InputError("y has only one class; a classifier needs rows of at least two.")
        self.classes_ = binarizer.classes_
        # The codes are exact in float32, so X alone sets the precision.
        return y, binarizer.transform(y).astype(np.float32)

    def _class_weights(self, y: np.ndarray, weights: Any) -> np.ndarray:
        if self._multilabel:
            raise InputError("class_weight needs one label per row; pass sample_weight instead.")
        with np.errstate(divide="ignore"):  # a class may have no weight
            each = compute_class_weight(
                self.class_weight, classes=self.classes_, y=y, sample_weight=weights
            )
        return np.nan_to_num(each, posinf=0)[np.searchsorted(self.classes_, y)]
