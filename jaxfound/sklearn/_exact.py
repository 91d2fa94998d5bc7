"""Least squares and ridge."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY
from typing import Any, Self

from sklearn.utils.validation import check_is_fitted

from jaxfound._backend.types import ArrayLike, MatrixLike
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.model import LinearModel
from jaxfound._data.validation import FactorsLike, as_non_negative
from jaxfound._errors import InputError, NumericalError
from jaxfound._models.ridge.fits import least_squares
from jaxfound._models.ridge.moment_fits import fit_ridge_with_moments, ridge_from_moments
from jaxfound._streaming.stream import stream_moments
from jaxfound.sklearn._base import Regressor, estimator, flattened


@estimator
class LinearRegression(Regressor):
    """`jaxfound.least_squares`. `copy_X`, `tol` and `n_jobs` have no effect."""

    _: KW_ONLY
    fit_intercept: bool = True
    copy_X: bool = True
    tol: float = 1e-6
    n_jobs: int | None = None
    positive: bool = False

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        X, y, sample_weight = self._checked(X, y, sample_weight)
        return self._keep(
            least_squares(X, y, sample_weight=sample_weight, fit_intercept=self.fit_intercept)
        )


class _NotSolvable(NumericalError, AttributeError):
    """scikit-learn's displays probe every attribute, and pass over those that are absent."""


@estimator
class Ridge(Regressor):
    """`jaxfound.ridge`. The parameters from `copy_X` on choose a solver, and have no effect."""

    alpha: ArrayLike = 1.0
    _: KW_ONLY
    fit_intercept: bool = True
    standardize: bool = False
    penalty_factor: FactorsLike | None = None
    positive: bool = False
    copy_X: bool = True
    solver: str = "auto"
    max_iter: int | None = None
    tol: float = 1e-4
    random_state: Any = None

    def fit(self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None) -> Self:
        X, y, sample_weight = self._checked(X, y, sample_weight)
        inputs = ValidatedInputs.validate(X, y, sample_weight, **self._options())
        model, self.moments_ = fit_ridge_with_moments(inputs, self.alpha)
        self.n_iter_ = 1
        self._keep(model).coef_ = flattened(model)
        return self

    def partial_fit(
        self, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> Self:
        """Add rows to those seen so far. The fit is that of all of them, solved when first used."""
        earlier = getattr(self, "moments_", None)
        X, y, sample_weight = self._checked(
            X, y, sample_weight, reset=not hasattr(self, "moments_")
        )
        as_non_negative(self.alpha, "alpha")
        if earlier is None and hasattr(self, "moments_"):
            raise InputError(
                "fit keeps moments only for more rows than coefficients, and up to a million "
                "products; use partial_fit for every batch."
            )
        batch = X, y, None, sample_weight
        self.moments_, self.n_iter_ = stream_moments([batch], 1, start=earlier, progress=False), 1
        self._solve = functools.partial(
            ridge_from_moments, self.moments_, self.alpha, **self._options()
        )
        for name in "result_", "coef_", "intercept_":
            self.__dict__.pop(name, None)
        return self

    def _options(self) -> dict[str, Any]:
        return {n: getattr(self, n) for n in ("fit_intercept", "standardize", "penalty_factor")}

    @functools.cached_property
    def result_(self) -> LinearModel:  # type: ignore[override]
        check_is_fitted(self)
        try:
            return self._solve()
        except NumericalError as error:
            raise _NotSolvable(*error.args) from None

    @functools.cached_property
    def coef_(self) -> Any:  # type: ignore[override]
        return flattened(self.result_)

    @functools.cached_property
    def intercept_(self) -> Any:  # type: ignore[override]
        return self.result_.intercept

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "moments_")
