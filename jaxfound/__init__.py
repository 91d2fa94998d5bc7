"""Exact, fast, differentiable linear models on JAX."""

from jaxfound import features, losses, plot, splits
from jaxfound._assessment.bootstrap import BiasVariance, BootstrapResult, bias_variance, bootstrap
from jaxfound._assessment.curves import Curve, degree_curve, learning_curve, validation_curve
from jaxfound._assessment.diagnose import Diagnosis, diagnose
from jaxfound._assessment.inference import Inference, Interval, inference
from jaxfound._assessment.nested import NestedCVResult, nested_cv
from jaxfound._assessment.risk import Risk, ridge_risk
from jaxfound._assessment.simulate import simulate
from jaxfound._data.factored import Factored
from jaxfound._data.model import LinearModel
from jaxfound._errors import (
    ConvergenceWarning,
    DivergenceError,
    GridEdgeWarning,
    InputError,
    NumericalError,
    Status,
)
from jaxfound._models.descent.fits import gradient_descent, sgd
from jaxfound._models.descent.solve import DescentResult
from jaxfound._models.ridge.banded import BandedCVResult, banded_ridge_cv
from jaxfound._models.ridge.cv_error import cv_error
from jaxfound._models.ridge.fits import RidgePath, least_squares, ridge, ridge_path
from jaxfound._models.ridge.kernel_cv import kernel_ridge_cv
from jaxfound._models.ridge.moment_fits import ridge_cv_from_moments, ridge_from_moments
from jaxfound._models.ridge.path_solver import RidgeCVResult
from jaxfound._models.ridge.polynomial_cv import PolynomialCVResult, polynomial_ridge_cv
from jaxfound._models.ridge.ridge_cv import ridge_cv
from jaxfound._models.robust.fits import RobustResult, huber_regression, quantile_regression
from jaxfound._optimize.grid_search import GridSearchResult, grid_search
from jaxfound._optimize.loop import History, MinimizeResult
from jaxfound._optimize.minimize import minimize
from jaxfound._optimize.step_sizes import robbins_monro
from jaxfound._selection.cross_validate import CrossValidationResult, cross_validate
from jaxfound._storage import load, save
from jaxfound._streaming.fold_moments import FoldMoments, moments
from jaxfound._streaming.stream import stream_moments

__version__ = "0.4.0"

__all__ = [
    "BandedCVResult",
    "BiasVariance",
    "BootstrapResult",
    "ConvergenceWarning",
    "CrossValidationResult",
    "Curve",
    "DescentResult",
    "Diagnosis",
    "DivergenceError",
    "Factored",
    "FoldMoments",
    "GridEdgeWarning",
    "GridSearchResult",
    "History",
    "Inference",
    "InputError",
    "Interval",
    "LinearModel",
    "MinimizeResult",
    "NestedCVResult",
    "NumericalError",
    "PolynomialCVResult",
    "RidgeCVResult",
    "RidgePath",
    "Risk",
    "RobustResult",
    "Status",
    "banded_ridge_cv",
    "bias_variance",
    "bootstrap",
    "cross_validate",
    "cv_error",
    "degree_curve",
    "diagnose",
    "features",
    "gradient_descent",
    "grid_search",
    "huber_regression",
    "inference",
    "kernel_ridge_cv",
    "learning_curve",
    "least_squares",
    "load",
    "losses",
    "minimize",
    "moments",
    "nested_cv",
    "plot",
    "polynomial_ridge_cv",
    "quantile_regression",
    "ridge",
    "ridge_cv",
    "ridge_cv_from_moments",
    "ridge_from_moments",
    "ridge_path",
    "ridge_risk",
    "robbins_monro",
    "save",
    "sgd",
    "simulate",
    "splits",
    "stream_moments",
    "validation_curve",
]
