"""What resampling the training rows does to a ridge path: `bootstrap` and `bias_variance`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxfound._assessment.refits import Fits, make_refit_batches, refit_path, scale_weights
from jaxfound._backend.arrays import compute_weighted_mean, contract, index_tree, matmul, safe_sqrt
from jaxfound._backend.base import Backend
from jaxfound._backend.concrete import NumpyBackend
from jaxfound._backend.linalg import CACHED_VALUES
from jaxfound._backend.memory import require_memory
from jaxfound._backend.types import Array, ArrayLike, MatrixLike, PyTree
from jaxfound._backend.values import if_concrete
from jaxfound._data.dataset import Dataset
from jaxfound._data.folds import (
    draw_bootstrap_counts,
    get_resampling_units,
    require_count,
    require_key,
)
from jaxfound._data.frames import require_same_rows
from jaxfound._data.inputs import Solver, ValidatedInputs
from jaxfound._data.results import Role, field, record
from jaxfound._data.validation import as_grid
from jaxfound._errors import InputError
from jaxfound._linalg.fallbacks import Decomposition, build_formulation, factorize_with_fallback
from jaxfound._linalg.grid import GRID_SIZE
from jaxfound._models.ridge.fits import RidgePath, compute_path


@record
class BootstrapResult(RidgePath):
    """The ridge path on all rows, and how it varies over resamples. A 2-D y adds a last axis T.

    Variability is a standard deviation. It is no confidence interval for the true coefficients,
    since the penalty also biases them towards 0.

    Attributes:
        error: (L,). The out-of-bag error: the weighted mean squared error, pooled over the rows
            that each resample left out.
        coef_variability: (L, D).
        intercept_variability: (L,).
        prediction_variability: (L, M), for the M rows of `X_test`. None without them.
    """

    error: Float[Array, "L *T"] = field(Role.FINITE)
    coef_variability: Float[Array, "L D *T"]
    intercept_variability: Float[Array, "L *T"]
    prediction_variability: Float[Array, "L M *T"] | None


@record
class BiasVariance:
    """Test error in two parts, each of shape (L,), or (L, T) for T targets.

    Attributes:
        alphas: The grid, in the order given. Always (L,).
        error: The mean squared test error, averaged over resamples: the sum of the other two.
        variance: The variance of the predictions over resamples.
        bias2_plus_noise: The squared error of their mean. Real data cannot tell these two apart.
    """

    alphas: Float[Array, " L"] = field(Role.PENALTY | Role.SHARED)
    error: Float[Array, "L *T"] = field(Role.FINITE)
    variance: Float[Array, "L *T"]
    bias2_plus_noise: Float[Array, "L *T"]


def bootstrap(
    X: MatrixLike,
    y: ArrayLike,
    alphas: ArrayLike | None = None,
    *,
    key: jax.Array,
    rounds: int = 200,
    groups: ArrayLike | None = None,
    X_test: MatrixLike | None = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
    standardize: bool = False,
) -> BootstrapResult:
    """Refit `ridge_path` on rows drawn with replacement.

    Args:
        key: A JAX random key. `splits.bootstrap` lists the resamples that it gives.
        rounds: The number of resamples. Memory does not grow with it.
        groups: A label per row. Whole groups are then drawn in place of rows.
        X_test: Rows at which to measure the variability of the predictions.
        sample_weight: Shape (N,). A row is drawn whole, and keeps its weight.

    The other arguments are those of `ridge_path`.
    """
    inputs = ValidatedInputs.validate(X, y, sample_weight, fit_intercept, standardize)
    if X_test is not None:
        unknown = np.zeros(np.shape(X_test)[:1] + inputs.y.shape[1:], np.float32)
        inputs = dataclasses.replace(
            inputs, test=inputs.validate_other_rows("X_test", X_test, unknown)
        )
    return _run(_bootstrap, inputs, alphas, key, rounds, groups)


def bias_variance(
    X: MatrixLike,
    y: ArrayLike,
    X_test: MatrixLike,
    y_test: ArrayLike,
    alphas: ArrayLike | None = None,
    *,
    key: jax.Array,
    rounds: int = 200,
    groups: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    test_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
    standardize: bool = False,
) -> BiasVariance:
    """Split ridge's test error into variance and the rest, with resamples as the training sets.

    `test_weight` weights the test rows. The other arguments are those of `bootstrap`.
    """
    inputs = ValidatedInputs.validate(X, y, sample_weight, fit_intercept, standardize)
    test = inputs.validate_other_rows("the test data", X_test, y_test, test_weight)
    inputs = inputs.replace(test=test.drop_zero_weight_rows())
    return _run(_bias_variance, inputs, alphas, key, rounds, groups)


class _Draws(NamedTuple):
    key: jax.Array
    units: Int[Array, " N"]
    """Which of the drawn units, rows or groups, each row belongs to."""


class _Change(NamedTuple):
    """How much more than the pilot, the fit on all rows, each of B fits predicts."""

    coef: Float[Array, "B L D T"]
    level: Float[Array, "B L T"]
    """At the pilot's centre."""

    @staticmethod
    def between(pilot: Fits, fits: Fits) -> _Change:
        moved = matmul(pilot.x.compute_gap_to(fits.x)[:, None, None], fits.coef)[:, :, 0]
        return _Change(fits.coef - pilot.coef, pilot.y.compute_gap_to(fits.y)[:, None] - moved)

    def predict(self, pilot: Fits, X: Float[Array, "n D"]) -> Float[Array, "B n L T"]:
        values = pilot._replace(coef=self.coef).predict_centred(X)
        values += self.level[:, None]
        return values


def _run[Result](
    solver: Solver[Result],
    inputs: ValidatedInputs,
    alphas: ArrayLike | None,
    key: jax.Array,
    rounds: int,
    groups: ArrayLike | None,
) -> Result:
    require_key(key)
    require_count(rounds, "rounds", 2)
    require_same_rows(inputs.index, groups=groups)
    units, count = get_resampling_units(groups, len(inputs.X))
    if (
        inputs.weights is not None
        and (rows := if_concrete(np.flatnonzero, inputs.weights)) is not None
    ):
        kept = units[rows]
        units, count = get_resampling_units(None if groups is None else kept, len(kept))
    draws = _Draws(key, units)
    return inputs.drop_zero_weight_rows().run(solver, as_grid(alphas), draws, count, int(rounds))


def _bootstrap(
    dataset: Dataset, alphas: Array | None, draws: _Draws, *sizes: int
) -> BootstrapResult:
    decomposition = _factorize(dataset, alphas, len(dataset.test.X) if dataset.test else 0)
    dataset, path, rounds = decomposition.dataset, compute_path(decomposition, alphas), sizes[1]
    pilot = index_tree(Fits(decomposition.whole.x, decomposition.whole.y, path.coef), None)
    origin = dataset.x_origin
    zero = dataset.cast(
        np.zeros(dataset.X.shape[1]) if origin is None else -origin.join(dataset.options.dtype)
    )

    def measure(fits: Fits, times: Array) -> tuple:
        left_out = scale_weights(dataset, times == 0)
        change = _Change.between(pilot, fits)
        at_test = dataset.test and change.predict(pilot, dataset.cast(dataset.test.X))
        changes = change.coef, change.predict(pilot, zero[None])[:, 0], at_test
        return changes, (fits.sum_squared_errors(dataset, left_out), left_out.sum(1))

    _, variances, (squares, weight) = _average_resamples(decomposition, measure, draws, *sizes)
    if dataset.backend.call_if_concrete(lambda: weight == 0):
        raise InputError("No resample left any row out; use more rounds.")
    coef, level, predicted = jax.tree.map(lambda v: safe_sqrt(v * rounds / (rounds - 1)), variances)
    return BootstrapResult(
        **vars(path),
        error=squares / weight,
        coef_variability=coef,
        intercept_variability=level,
        prediction_variability=None if predicted is None else predicted.swapaxes(0, 1),
    )


def _bias_variance(
    dataset: Dataset, alphas: Array | None, draws: _Draws, *sizes: int
) -> BiasVariance:
    decomposition = _factorize(dataset, alphas, 0)
    pilot, test = Fits.from_decomposition(decomposition, decomposition.alphas), dataset.test
    assert test is not None
    test = test.replace_options(dtype=decomposition.dataset.options.dtype)

    def compute_mean_square(
        change: _Change, *, of_residuals: bool = False
    ) -> Float[Array, "B L T"]:
        total = test.cast(0)
        weights = test.get_weights()
        for _, rows in test.iterate_blocks(weights, test.X.shape[1] + change.level.size):
            values = change.predict(pilot, rows.X)
            if of_residuals:
                values -= pilot.compute_residuals(rows.X, rows.Y)
            values *= values
            share = rows.weights.sum() / weights.sum()
            total = total + share * compute_weighted_mean(values.swapaxes(0, 1), rows.weights)
        return total

    factor = None if test.is_wide else _compress_rows(test.backend, test, pilot)

    def measure(fits: Fits, _: Array) -> tuple:
        change = _Change.between(pilot, fits)
        if factor is None:
            return change, compute_mean_square(change)
        values = factor @ np.concatenate([change.coef, change.level[:, :, None]], axis=2)
        return change, np.einsum("bldt,bldt->blt", values, values)

    drift, _, squares = _average_resamples(decomposition, measure, draws, *sizes)
    drift = index_tree(drift, None)
    variance = dataset.xp.maximum(squares - compute_mean_square(drift)[0], 0)
    rest = compute_mean_square(drift, of_residuals=True)[0]
    return BiasVariance(
        decomposition.alphas if alphas is None else alphas, variance + rest, variance, rest
    )


@functools.singledispatch
def _compress_rows(
    backend: Backend, test: Dataset, pilot: Fits
) -> Float[np.ndarray, "D+1 D+1"] | None:
    """Return a few rows with the mean products of the centred test rows and a column of ones."""
    return None


@_compress_rows.register(NumpyBackend)
def _(backend: NumpyBackend, test: Dataset, pilot: Fits) -> np.ndarray:
    weights, D = test.get_weights(), test.X.shape[1]
    factor = np.zeros((0, D + 1), weights.dtype)
    # A block of under 2D rows would spend most of its time on the factor itself.
    for _, rows in test.iterate_blocks(weights, max(1, min(D, CACHED_VALUES // (2 * D)))):
        block = np.c_[pilot.x.remove(rows.X)[0], np.ones_like(rows.weights)]
        block *= np.sqrt(rows.weights / weights.sum())[:, None]
        factor = np.linalg.qr(np.r_[factor, block], "r")
    return factor


def _factorize(dataset: Dataset, alphas: Array | None, test_count: int) -> Decomposition:
    count = GRID_SIZE if alphas is None else len(alphas)
    size = count * (dataset.X.shape[1] + test_count) * dataset.Y.shape[1]
    remedy = "use fewer alphas, targets or test rows at a time"
    require_memory(8 * size * dataset.options.dtype.itemsize, "The resampled fits", remedy, share=1)
    return factorize_with_fallback(build_formulation(dataset), alphas)


def _average_resamples(
    decomposition: Decomposition,
    measure: Callable[[Fits, Array], tuple],
    draws: _Draws,
    unit_count: int,
    rounds: int,
) -> tuple[PyTree, PyTree, PyTree]:
    """Return the mean and variance of `measure(fits, times)[0]`, and the mean of its item 1.

    The first must be a change from the fit on all rows, so that its squares do not cancel.
    """
    dataset = decomposition.dataset

    def sum_batch(numbers: Array) -> tuple:
        times = dataset.backend.run_in_xla(draw_bootstrap_counts, draws.key, numbers, unit_count)[
            :, draws.units
        ]
        changes, others = measure(refit_path(decomposition, scale_weights(dataset, times)), times)
        terms = changes, jax.tree.map(lambda change: change**2, changes), others
        shares = dataset.cast(numbers < rounds) / rounds
        return jax.tree.map(lambda term: contract(shares, term), terms)

    numbers = make_refit_batches(dataset, len(decomposition.alphas), rounds)
    means, squares, others = dataset.backend.sum(sum_batch, numbers)
    variances = jax.tree.map(lambda s, m: dataset.xp.maximum(s - m**2, 0), squares, means)
    return means, variances, others
