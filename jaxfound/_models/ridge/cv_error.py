"""The cross-validation error as a function that `jax.grad` can take."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Float

from jaxfound._backend.types import Array, ArrayLike, MatrixLike
from jaxfound._backend.values import if_concrete
from jaxfound._data.dataset import Dataset
from jaxfound._data.frames import get_row_index
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.results import Role, field, record
from jaxfound._data.splits import CVSplits
from jaxfound._data.validation import FactorsLike, as_factors, as_non_negative
from jaxfound._models.ridge.path_solver import RidgeSolver
from jaxfound._selection.curves import compute_curves
from jaxfound._selection.parse_splits import CVLike, parse_splits
from jaxfound._selection.path_solver import CVConfig


@record
class _MeanError:
    error: Float[Array, ""] = field(Role.FINITE)


def cv_error(
    X: MatrixLike,
    y: ArrayLike,
    alpha: FactorsLike,
    *,
    cv: CVLike = 5,
    groups: ArrayLike | None = None,
    key: jax.Array | None = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
    standardize: bool = False,
) -> Float[Array, ""]:
    """The held-out mean squared error of `ridge`, averaged over the targets.

    It is differentiable in `alpha`, X, y and the weights, forward and reverse.

    Args:
        alpha: One penalty, or one for each column of X.

    The other arguments are those of `ridge_cv`.
    """
    inputs = ValidatedInputs.validate(X, y, sample_weight, fit_intercept, standardize)
    if not isinstance(alpha, dict) and get_row_index(alpha) is None:
        alpha = as_non_negative(alpha, "alpha")
    if isinstance(alpha, Array) and (alpha.ndim == 0 or _is_all_zeros(alpha, inputs.X.shape[1])):
        alpha = alpha.ravel()[:1]
    else:
        factors = as_factors(alpha, inputs.X.shape[1], inputs.names, "alpha")
        inputs, alpha = inputs.replace(factors=factors), np.ones(1)
    return inputs.run(_solve, alpha, parse_splits(cv, inputs, groups, key)).error[()]


def _is_all_zeros(alpha: Array, count: int) -> bool:
    return alpha.shape == (count,) and if_concrete(np.count_nonzero, alpha) == 0


def _solve(dataset: Dataset, alpha: Array, cv_splits: CVSplits | None) -> _MeanError:
    solver = RidgeSolver.init_state(dataset, cv_splits, alpha, CVConfig(), batched=False)
    return _MeanError(
        dataset.backend.run(_average, compute_curves(solver, solver.make_grid()).error)
    )


def _average(errors: Float[Array, "1 T"]) -> Float[Array, ""]:
    return errors.mean()
