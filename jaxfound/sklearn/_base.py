"""What the estimators share: scikit-learn's checks on the way in, and its shapes on the way out."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any, Self, dataclass_transform

import jax
import numpy as np
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils import Tags, check_array, column_or_1d
from sklearn.utils.validation import check_is_fitted, validate_data

from jaxfound._backend.arrays import are_finite
from jaxfound._backend.types import ArrayLike, MatrixLike
from jaxfound._data.frames import as_table, get_column_names, get_row_index, require_same_rows
from jaxfound._data.model import LinearModel
from jaxfound._data.validation import as_features, as_named_targets, as_numbers, require_finite
from jaxfound._errors import InputError


@dataclass_transform(eq_default=False)
def estimator[Class](cls: type[Class]) -> type[Class]:
    """Make the annotated attributes the parameters of `__init__`."""
    return dataclasses.dataclass(eq=False, repr=False)(cls)


class Linear(BaseEstimator):
    """After `fit`, `result_` is what the jaxfound function returned."""

    _many_targets = True

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse, tags.target_tags.multi_output = True, self._many_targets
        return tags

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "coef_")

    def _checked(
        self, X: MatrixLike, y: ArrayLike, weights: Any, *, reset: bool = True
    ) -> tuple[Any, Any, Any]:
        if getattr(self, "positive", False):
            raise InputError("jaxfound has no sign constraints; use scikit-learn's estimator.")
        X = _as_sklearn_checks_it(X, self, "X")
        validate_data(self, X, y, reset=reset, skip_check_array=True)
        if reset:  # scikit-learn tracks only names that are plain text
            self._columns, self._targets = get_column_names(X), get_column_names(y)
        return X, y, np.full(X.shape[0], weights) if isinstance(weights, numbers.Real) else weights

    def _keep(self, result: LinearModel) -> Self:
        self.result_ = result
        self.coef_, self.intercept_ = result.coef.T, result.intercept
        return self

    def _decide(self, X: MatrixLike) -> Any:
        check_is_fitted(self)
        X, names = _as_sklearn_checks_it(X, self, "X"), getattr(self, "_columns", None)
        validate_data(self, X, reset=False, skip_check_array=True)
        values = LinearModel(self.coef_.T, self.intercept_, feature_names=names).predict(X)
        if not are_finite(values):
            require_finite(as_features(X), "X")
        return values


class Regressor(RegressorMixin, Linear):
    def _checked(
        self, X: MatrixLike, y: ArrayLike, weights: Any, *, reset: bool = True
    ) -> tuple[Any, Any, Any]:
        X, y, weights = super()._checked(X, y, weights, reset=reset)
        y = _as_sklearn_checks_it(y, self, "y")
        if not self._many_targets and len(np.shape(y)) != 1:
            require_same_rows(get_row_index(X), y=y)
            y = column_or_1d(as_numbers(y, "y"), warn=True)
        return X, y, weights

    def predict(self, X: MatrixLike) -> Any:
        return self._decide(X)

    def score(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> float:
        """R², averaged over the targets."""
        require_same_rows(get_row_index(X), y=y, sample_weight=sample_weight)
        predicted = np.asarray(self.predict(X))
        y = as_named_targets(y, len(predicted), getattr(self, "_targets", None))
        y = np.asarray(y, np.result_type(y.dtype, np.float32))
        return r2_score(y, predicted, sample_weight=sample_weight)


def flattened(result: LinearModel) -> Any:
    """`coef_` as scikit-learn's ridge has it: without an axis of targets if there is one target."""
    return result.coef[:, 0] if result.coef.shape[1:] == (1,) else result.coef.T


def _as_sklearn_checks_it(data: Any, owner: Linear, name: str) -> Any:
    """Frames, tensors and JAX's types go to jaxfound as they are: these checks would copy them."""
    if hasattr(data, "__dlpack__") and not hasattr(data, "__array_interface__"):
        return as_numbers(data, name)
    if as_table(data) is not None or getattr(data, "dtype", None) == jax.numpy.bfloat16:
        return data
    if np.ma.isMaskedArray(data):
        data = as_numbers(data, name)
    return check_array(
        data, accept_sparse=True, ensure_all_finite=False, ensure_2d=name == "X", estimator=owner
    )
