"""Ridge and its cross-validation from moments alone. There are no rows to go back to."""

from __future__ import annotations

import contextlib
import functools
import math
from typing import Literal, NamedTuple

import jax
import numpy as np

from jaxfound._backend.arrays import epsilon, index_tree
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.types import Array, ArrayLike, Scalar
from jaxfound._backend.values import if_concrete
from jaxfound._data.dataset import FLOAT32, TOLERANCE, Dataset
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.model import LinearModel
from jaxfound._data.results import record
from jaxfound._data.splits import CVSplits, RowSets
from jaxfound._data.validation import FactorsLike, as_alpha, as_factors, as_grid
from jaxfound._errors import GridEdgeWarning, InaccurateError, InputError, NumericalError, warn
from jaxfound._linalg.fallbacks import Decomposition, factorize_with_fallback
from jaxfound._linalg.formulation import Formulation, SplitFactorizations
from jaxfound._linalg.grid import GRID_SIZE, make_default_grid
from jaxfound._linalg.moments.moments import Moments, merge_moments
from jaxfound._linalg.primal import PrimalForm
from jaxfound._linalg.solve import fit_all_rows
from jaxfound._models.ridge.fits import solve_ridge
from jaxfound._models.ridge.moment_errors import compute_moment_errors
from jaxfound._models.ridge.path_solver import RidgeCVResult, RidgeSolver
from jaxfound._selection.driver import select_and_refit
from jaxfound._selection.grid_edges import MATERIAL_GAIN
from jaxfound._selection.path_solver import CVConfig
from jaxfound._streaming.fold_moments import FoldMoments, wrap_moments

_SMALL_MOMENTS = 2**20


def ridge_from_moments(
    moments: FoldMoments,
    alpha: ArrayLike,
    *,
    fit_intercept: bool = True,
    standardize: bool = False,
    penalty_factor: FactorsLike | None = None,
) -> LinearModel:
    """`ridge` on the rows of all folds.

    Raises:
        NumericalError: If alpha is too small for moments to give an accurate fit. It names one that
            is large enough.
    """
    inputs, statistics = _make_placeholder_inputs(
        moments, fit_intercept, standardize, penalty_factor
    )
    return inputs.run(
        _solve_ridge,
        as_alpha(alpha, inputs.y, inputs.target_names).reshape(-1),
        statistics,
        fallback=False,
    )


def ridge_cv_from_moments(
    moments: FoldMoments,
    alphas: ArrayLike | None = None,
    *,
    per_target: bool = False,
    scoring: Literal["r2"] | None = None,
    rule: Literal["min", "one_se"] = "min",
    fit_intercept: bool = True,
    standardize: bool = False,
    penalty_factor: FactorsLike | None = None,
) -> RidgeCVResult:
    """`ridge_cv` that holds out each of the folds. The default grid stops where accuracy does.

    Raises:
        NumericalError: As for `ridge_from_moments`, or if the fit is so close that its errors
            cancel in the moments.
    """
    inputs, statistics = _make_placeholder_inputs(
        moments, fit_intercept, standardize, penalty_factor
    )
    if scoring not in (None, "r2"):
        raise InputError(f'Moments give squared errors only; use None or "r2", not {scoring!r}.')
    if len(moments.folds) < 2:
        raise InputError("The moments have one fold; gather them with n_folds or fold labels.")
    if (
        weights := if_concrete(np.asarray, statistics.parts.weight)
    ) is not None and not weights.all():
        fold = moments.folds[weights.argmin()]
        raise InputError(
            f"The rows of fold {fold!r} have no weight; drop them, or use other folds."
        )
    config = CVConfig.validate(per_target, scoring, rule, False)
    return inputs.run(_solve_cv, as_grid(alphas), statistics, config, fallback=False)


def fit_ridge_with_moments(
    inputs: ValidatedInputs, alpha: ArrayLike
) -> tuple[LinearModel, FoldMoments | None]:
    """Return `ridge` of concrete rows, and the moments that it accumulated if they are small."""
    forms = []

    def solver(dataset: Dataset, alpha: Array) -> LinearModel:
        model, form = solve_ridge(dataset, alpha)
        D, T = dataset.X.shape[1], dataset.Y.shape[1]
        if isinstance(form, PrimalForm) and D * (D + T) <= _SMALL_MOMENTS:
            dataset.backend.call_if_concrete(lambda: forms.append(form))
        return model

    model = inputs.run(solver, as_alpha(alpha, inputs.y, inputs.target_names).reshape(-1))
    return model, wrap_moments(inputs, forms[0].moments, (0,)) if forms else None


class _Statistics(NamedTuple):
    parts: Moments
    row_count: Scalar
    rounding: float
    """The relative rounding error of the sums."""


@record
class _MomentsForm(PrimalForm):
    """It has no rows, and keeps its factorizations for a search over grids."""

    row_count: Scalar

    def count_rows(self) -> Scalar:
        return stop_gradient(self.row_count)

    def prepare_qr(self) -> None:
        return None

    def factorize_gram(self) -> SplitFactorizations:
        return self._gram

    def factorize_graded(self, alphas: Array | None) -> SplitFactorizations | None:
        return self._graded

    @functools.cached_property
    def _gram(self) -> SplitFactorizations:
        return PrimalForm.factorize_gram(self)

    @functools.cached_property
    def _graded(self) -> SplitFactorizations | None:
        return PrimalForm.factorize_graded(self, None)

    def estimate_relative_error(self, factorizations: SplitFactorizations, alphas: Array) -> Scalar:
        if factorizations.splits is None:
            return Formulation.estimate_relative_error(self, factorizations, alphas)
        in_errors = compute_moment_errors(self, factorizations.splits, alphas)[1]
        return self.dataset.xp.maximum(
            PrimalForm.estimate_relative_error(self, factorizations, alphas), in_errors
        )


def _make_placeholder_inputs(
    moments: FoldMoments, fit_intercept: bool, standardize: bool, penalty_factor: FactorsLike | None
) -> tuple[ValidatedInputs, _Statistics]:
    """Return inputs of zeros with the columns and dtypes of `moments`, and what a solver reads."""
    if not isinstance(moments, FoldMoments):
        raise InputError(
            f"Pass the result of moments or stream_moments, not a {type(moments).__name__}."
        )
    moments, (_, D, T) = moments.to_float64(), moments.parts.xy.shape
    if if_concrete(np.count_nonzero, moments.parts.weight) == 0:
        raise InputError("No row of these moments has weight; give some row a positive weight.")
    X = np.broadcast_to(np.zeros((), moments.types.features), (D + 2, D))
    y = np.broadcast_to(np.zeros((), moments.types.results), (D + 2, *[T][moments.one_target :]))
    factors = as_factors(penalty_factor, D, moments.feature_names, "penalty_factor")
    names = moments.feature_names, moments.target_names
    inputs = ValidatedInputs(
        X, y, None, bool(fit_intercept), bool(standardize), *names, None, factors, source="moments"
    )
    # Each batch rounds the sums once more.
    roundings = max(1, (if_concrete(float, moments.batches) or 1) ** 0.5 / 10)
    rounding = float(np.finfo(moments.types.products).eps) * 2 ** round(np.log2(roundings))
    return inputs, _Statistics(moments.parts, 1.0 * moments.rows_with_weight, rounding)


def _solve_ridge(dataset: Dataset, alpha: Array, statistics: _Statistics) -> LinearModel:
    decomposition = _factorize(_build_form(dataset, alpha, statistics, False), alpha)[0]
    return LinearModel(*fit_all_rows(decomposition, decomposition.alphas, per_target=True))


def _solve_cv(
    dataset: Dataset, alphas: Array | None, statistics: _Statistics, config: CVConfig
) -> RidgeCVResult:
    decomposition, was_cut = _factorize(_build_form(dataset, alphas, statistics, True), alphas)
    fit = select_and_refit(
        RidgeSolver(decomposition, decomposition.form.given_splits), alphas, config
    )
    if was_cut and _is_falling_at_edge(fit):
        warn(
            f"The best alpha is {fit.alphas[0]:.3g}, the least at which moments are accurate, "
            "and a smaller one may do better. ridge_cv on a sample of the rows can tell.",
            GridEdgeWarning,
        )
    return fit


def _is_falling_at_edge(fit: RidgeCVResult) -> bool:
    above = fit.error[(fit.alphas <= 10 * fit.alphas[0]).sum() - 1]
    falls = above > (1 + MATERIAL_GAIN) * fit.error[0]
    return bool((falls & (fit.alpha == fit.alphas[0])).any())


def _build_form(
    dataset: Dataset, alphas: Array | None, statistics: _Statistics, with_splits: bool
) -> _MomentsForm:
    # At alpha 0 and the float32 tolerance, the rounding of X would pass for full rank.
    dataset = dataset.promote(tighten=alphas is not None and if_concrete(np.min, alphas) == 0)
    parts, row_count = jax.tree.map(dataset.cast, statistics[:2])
    # Sums that were formed in float32 can promise no more than its tolerance.
    promised = TOLERANCE[FLOAT32] if statistics.rounding > 1e-8 else dataset.options.tolerance
    tolerance = promised * min(1, epsilon(parts.xx) / statistics.rounding)
    dataset, K = dataset.replace_options(tolerance=tolerance), len(parts.weight)
    if with_splits:
        return _MomentsForm(dataset, CVSplits(RowSets(np.arange(K), (1,) * K), K), parts, row_count)
    return _MomentsForm(
        dataset, None, index_tree(merge_moments(parts, np.ones(K, bool)), None), row_count
    )


def _factorize(form: _MomentsForm, alphas: Array | None) -> tuple[Decomposition, bool]:
    """Return the decomposition, and whether the default grid had to be truncated."""
    with contextlib.suppress(InaccurateError):
        return factorize_with_fallback(form, alphas), False
    whole, remedy = form.factorize_gram().whole, ""
    high = float(make_default_grid(form, whole)[-1])
    finest = 1e-9 * whole.xx[whole.xx > 0].min(initial=high)
    low = float(finest if alphas is None else max(finest, alphas.min()))
    for least in 10.0 ** np.arange(math.floor(math.log10(low)) + 1, math.log10(high)):
        with contextlib.suppress(InaccurateError):
            decomposition = factorize_with_fallback(form, np.geomspace(least, high, GRID_SIZE))
            if alphas is None:
                return decomposition, True
            remedy = f"use alphas of {least:.0e} or more, or "
            break
    if form.dataset.options.free and not remedy:
        raise NumericalError(
            "The columns without a penalty are nearly dependent, which one pass cannot resolve; "
            "drop the redundant ones, such as one dummy of each set."
        )
    cause = "the columns are nearly dependent" + ", or the fit is nearly perfect" * bool(
        form.split_count
    )
    raise NumericalError(
        f"One pass cannot give an accurate answer at so small an alpha: {cause}; {remedy}drop "
        "redundant columns, or fit the rows themselves, which may be a memory map."
    )
