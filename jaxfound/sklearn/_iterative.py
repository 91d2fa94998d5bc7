"""Huber regression, quantile regression and SGD."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any, Self

import jax
import numpy as np
from sklearn.utils import check_random_state

from jaxfound import losses
from jaxfound._backend.types import ArrayLike, MatrixLike
from jaxfound._data.validation import as_non_negative, as_numbers
from jaxfound._errors import InputError
from jaxfound._models.descent.fits import sgd
from jaxfound._models.robust.fits import huber_regression, l1_quantile_regression
from jaxfound._optimize.step_sizes import make_power_schedule
from jaxfound.sklearn._base import Regressor, estimator


@estimator
class HuberRegressor(Regressor):
    """`jaxfound.huber_regression`. `max_iter`, `tol` and `warm_start` have no effect."""

    _many_targets = False

    _: dataclasses.KW_ONLY
    epsilon: float = 1.35
    alpha: float = 1e-4
    fit_intercept: bool = True
    max_iter: int = 100
    tol: float = 1e-5
    warm_start: bool = False

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        X, y, sample_weight = self._checked(X, y, sample_weight)
        options = {"epsilon": self.epsilon, "alpha": self.alpha}
        fit: Any = huber_regression(
            X, y, sample_weight=sample_weight, fit_intercept=self.fit_intercept, **options
        )
        self.scale_, self.n_iter_ = fit.scale, int(fit.steps)
        self.outliers_ = abs(as_numbers(y, "y") - fit.predict(X)) > self.epsilon * self.scale_
        return self._keep(fit)


@estimator
class QuantileRegressor(Regressor):
    """Minimise the mean quantile loss + alpha Σ |coefⱼ|. The solver's parameters have no effect."""

    _many_targets = False

    _: dataclasses.KW_ONLY
    quantile: float = 0.5
    alpha: float = 1.0
    fit_intercept: bool = True
    solver: str = "highs"
    solver_options: dict | None = None

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.regressor_tags.poor_score = True  # the default alpha sets most coefficients to 0
        return tags

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        X, y, sample_weight = self._checked(X, y, sample_weight)
        penalty = _for_a_sum(self.alpha, sample_weight, len(y))
        fit = l1_quantile_regression(
            X, y, self.quantile, penalty, sample_weight, self.fit_intercept
        )
        self.n_iter_ = int(fit.steps)
        return self._keep(fit)


@estimator
class SGDRegressor(Regressor):
    """`jaxfound.sgd` on the mean loss + (alpha / 2) Σ coefⱼ².

    Without `eta0` the step is derived and the run reaches the minimum. With it, the steps are
    `eta0` or `eta0 / t**power_t`. `tol` is the `tolerance` of `sgd`: "auto" for its default, and
    None to take all `max_iter` epochs.
    """

    _many_targets = False

    loss: str = "squared_error"
    _: dataclasses.KW_ONLY
    penalty: str | None = "l2"
    alpha: float = 1e-4
    fit_intercept: bool = True
    max_iter: int = 1000
    tol: Any = "auto"
    epsilon: float = 0.1
    random_state: Any = None
    learning_rate: str = "invscaling"
    eta0: float | None = None
    power_t: float = 0.25
    average: bool = False
    batch_size: int = 1

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        X, y, sample_weight = self._checked(X, y, sample_weight)
        for name, allowed in _SGD_CHOICES.items():
            if (value := getattr(self, name)) not in allowed:
                raise InputError(f"{name} must be one of {allowed}, not {value!r}.")
        rate: Any = self.eta0
        if rate is not None and self.learning_rate == "invscaling":
            rate = make_power_schedule(rate, self.power_t)
        fit = sgd(
            X,
            y,
            key=jax.random.key(check_random_state(self.random_state).randint(2**31 - 1)),
            alpha=_for_a_sum(self.alpha, sample_weight, len(y)) if self.penalty else 0,
            learning_rate=rate,
            batch_size=self.batch_size,
            epochs=self.max_iter,
            average=self.average,
            loss=_huber(float(self.epsilon)) if self.loss == "huber" else losses.mse,
            sample_weight=sample_weight,
            fit_intercept=self.fit_intercept,
            tolerance=None if self.tol == "auto" else self.tol or 0,
        )
        self._keep(fit)
        self.intercept_, self.n_iter_ = np.reshape(fit.intercept, 1), int(fit.steps)
        return self


_SGD_CHOICES: dict[str, tuple] = {
    "loss": ("squared_error", "huber"),
    "penalty": ("l2", None),
    "learning_rate": ("invscaling", "constant"),
    "average": (False, True),
}


@functools.lru_cache(16)
def _huber(delta: float) -> Any:
    """The same function for the same delta, so that compiled code is found again."""
    return functools.partial(losses.huber, delta=delta)


def _for_a_sum(alpha: ArrayLike, sample_weight: ArrayLike | None, rows: int) -> Any:
    """scikit-learn adds these penalties to a mean loss, and jaxfound to a sum."""
    total = rows if sample_weight is None else as_non_negative(sample_weight, "sample_weight").sum()
    return as_non_negative(alpha, "alpha") * total
