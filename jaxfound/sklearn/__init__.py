"""Estimators with scikit-learn's interface. They need `pip install "jaxfound[sklearn]"`."""

try:
    import sklearn  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        'The estimators need scikit-learn: pip install "jaxfound[sklearn]"'
    ) from error

from jaxfound.sklearn._exact import LinearRegression, Ridge
from jaxfound.sklearn._iterative import HuberRegressor, QuantileRegressor, SGDRegressor
from jaxfound.sklearn._validated import BandedRidgeCV, RidgeClassifierCV, RidgeCV

__all__ = [
    "BandedRidgeCV",
    "HuberRegressor",
    "LinearRegression",
    "QuantileRegressor",
    "Ridge",
    "RidgeCV",
    "RidgeClassifierCV",
    "SGDRegressor",
]
