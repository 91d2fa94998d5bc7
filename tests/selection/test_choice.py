"""Scores, rules, the default grid and the other fields of a result."""

import warnings

import numpy as np
import pytest
from sklearn import metrics

import jaxfound as jf
from tests import reference
from tests.reference import assert_close, eager, jitted, make_data

ALPHAS = np.array([30, 1e-3, 1e4, 1, 300, 5])
quiet = pytest.mark.filterwarnings("ignore::jaxfound.GridEdgeWarning")


def correlation(truth, predicted, sample_weight):
    covariance = np.cov(truth, predicted, aweights=sample_weight)
    return covariance[0, 1] / np.sqrt(covariance[0, 0] * covariance[1, 1])


def negative_mae(truth, predicted, sample_weight):
    return -(sample_weight * abs(truth - predicted)).sum() / sample_weight.sum()


SCORES = {"r2": metrics.r2_score, "correlation": correlation, "mae": negative_mae}


def refitted_predictions(X, Y, cv, weights=None, alphas=ALPHAS):
    splits = "loo" if cv == "loo" else reference.kfold(len(X), cv)
    residuals = np.concatenate(reference.held_out(X, Y, alphas, splits, weights))
    return Y.reshape(len(Y), 1, -1) - residuals


@quiet
@pytest.mark.parametrize("mode", [eager, jitted])
@pytest.mark.parametrize(
    ("columns", "cv", "least"), [(5, 4, 0), (5, "loo", 0), (25, 4, 0), (25, 4, 1)]
)
@pytest.mark.parametrize("scoring", [*SCORES, negative_mae])
def test_scores_and_predictions_equal_those_of_refits(rng, scoring, columns, cv, least, mode):
    X, Y = make_data(rng, 18, columns, 3)
    weights = np.r_[least, rng.uniform(0.2, 3, 17)]
    options = {"cv": cv, "scoring": scoring, "sample_weight": weights, "return_predictions": True}
    result = mode(jf.ridge_cv)(X, Y, ALPHAS, per_target=True, **options)

    predicted, score = refitted_predictions(X, Y, cv, weights), SCORES.get(scoring, scoring)
    expected = np.array(
        [
            [score(Y[:, t], p[:, t], sample_weight=weights) for t in range(3)]
            for p in predicted.swapaxes(0, 1)
        ]
    )
    assert_close(result.score, expected, 1e-9)
    assert_close(result.error, np.average((Y[:, None] - predicted) ** 2, 0, weights), 1e-9)
    np.testing.assert_array_equal(result.alpha, ALPHAS[expected.argmax(0)])
    assert_close(result.predictions, predicted[:, expected.argmax(0), range(3)], 1e-9)
    assert_close(result.coef, jf.ridge(X, Y, result.alpha, sample_weight=weights).coef, 1e-9)
    assert jf.ridge_cv(X, Y, ALPHAS, **options).alpha == ALPHAS[expected.mean(1).argmax()]


def test_a_scikit_learn_metric_can_score(rng):
    X, y = make_data(rng, 30, 8)
    named, called = (jf.ridge_cv(X, y, scoring=s) for s in ("r2", metrics.r2_score))
    assert_close(called.score, named.score, 1e-10)


@quiet
@pytest.mark.parametrize("scoring", [None, "r2", "mae"])
def test_one_standard_error_rule(rng, scoring):
    (X, y), alphas = make_data(rng, 40, 6), np.geomspace(300, 0.1, 30)
    residuals = (y[:, None] - refitted_predictions(X, y, 5, None, alphas)[..., 0]).reshape(5, 8, -1)
    folds = (abs(residuals) if scoring == "mae" else residuals**2).mean(1)
    loss, spread = folds.mean(0), folds.std(0, ddof=1) / 5**0.5
    result = jf.ridge_cv(X, y, alphas, rule="one_se", scoring=scoring)
    assert result.alpha == alphas[loss <= loss.min() + spread[loss.argmin()]].max()
    assert result.alpha > alphas[loss.argmin()]
    assert_close(result.standard_error, (residuals**2).mean(1).std(0, ddof=1) / 5**0.5, 1e-9)


@pytest.mark.parametrize("rule", ["min", "one_se"])
@pytest.mark.parametrize("per_target", [False, True])
@pytest.mark.parametrize("scoring", [None, *SCORES])
@pytest.mark.parametrize("columns", [6, 40])
def test_a_constant_target_leaves_the_others_alone(rng, columns, scoring, per_target, rule):
    X, Y = make_data(rng, 30, columns, 2)
    options = {"scoring": scoring, "per_target": per_target, "rule": rule}
    alone = jf.ridge_cv(X, Y, **options)
    beside = jf.ridge_cv(X, np.c_[Y, np.full(30, 0.1)], **options)
    assert_close(beside.coef[:, :2], alone.coef, 1e-9)
    np.testing.assert_array_equal(beside.predict(X)[:, 2], 0.1)


def test_predictions_where_rows_are_tested_twice_or_never(rng):
    X, y = make_data(rng, 10, 2)
    splits = [([0, 1, 2, 3], [8, 9]), ([2, 3, 4, 5], [7, 8])]
    first, second = (jf.ridge(X[train], y[train], 1).predict(X) for train, _ in splits)
    expected = [*[np.nan] * 7, second[7], (first[8] + second[8]) / 2, first[9]]
    result = jf.ridge_cv(X, y, [1], cv=splits, return_predictions=True)
    np.testing.assert_allclose(result.predictions, expected)


def test_shapes(rng):
    X, Y = make_data(rng, 20, 4, 3)
    for y, targets in (Y[:, 0], ()), (Y[:, :1], (1,)), (Y, (3,)):
        shared, own = (jf.ridge_cv(X, y, cv=4, per_target=flag) for flag in (False, True))
        assert (shared.alpha.shape, own.alpha.shape) == ((), targets)
        assert own.alphas.shape == own.degrees_of_freedom.shape == (50,)
        assert own.error.shape == own.standard_error.shape == (50, *targets)
        assert own.fold_error.shape == (4, 50, *targets)
        assert own.predict(X).shape == y.shape
        assert own.score is own.predictions is None


def test_zero_can_win(rng):
    X = rng.normal(size=(15, 2))
    y = X @ [1.0, 2] + 0.01 * rng.normal(size=15)
    result = jf.ridge_cv(X, y, [0, 1, 10], cv="loo")
    assert result.alpha == 0
    assert result.coef == pytest.approx([1.003, 1.998], abs=5e-4)


def test_rows_of_weight_zero_are_not_scored(rng):
    X = rng.normal(size=(12, 2))
    y, w = X @ [1.0, 2] + rng.normal(size=12), np.ones(12)
    w[[0, 6]], y[[0, 6]] = 0, 1e3
    assert jf.ridge_cv(X, y, [1], cv="loo", sample_weight=w).error == pytest.approx(
        0.4626, abs=5e-5
    )


@quiet
def test_r_squared_of_one_row_folds(rng):
    X = rng.normal(size=(10, 2))
    y = X @ [1.0, 2] + 0.1 * rng.normal(size=10)
    for cv in "loo", 10:
        assert jf.ridge_cv(X, y, [1e3, 1, 0.01], cv=cv, scoring="r2").alpha == 0.01


def test_centring_does_not_reveal_the_held_out_row(rng):
    X, y = rng.normal(size=(10, 40)), rng.normal(size=10)
    assert jf.ridge_cv(X, y, [1e-3], cv="loo").error == pytest.approx(2.053, abs=5e-4)


@quiet
@pytest.mark.parametrize("noise", [1e-4, 0.1, 1, 30])
@pytest.mark.parametrize("shape", [(2000, 5), (60, 40), (41, 40), (30, 200)])
def test_the_default_grid_holds_the_optimum_in_any_units(rng, shape, noise):
    X, _ = make_data(rng, *shape)
    y = X @ rng.normal(size=shape[1]) + noise * rng.normal(size=len(X))
    result = jf.ridge_cv(X, y)
    assert result.error.min() <= 1.02 * jf.ridge_cv(X, y, np.logspace(-14, 12, 400)).error.min()
    for unit in 1e-8, 1e8:
        np.testing.assert_allclose(jf.ridge_cv(X * unit, y).alphas, result.alphas * unit**2, 1e-4)


@pytest.mark.parametrize("scoring", [None, "r2", "mae"])
@pytest.mark.parametrize("cv", [5, "loo"])
def test_a_grid_that_ends_too_soon_gets_a_warning(rng, cv, scoring):
    X, y = make_data(rng, 60, 30)
    cases = ([1e3, 1e4], y, "smallest"), ([1e-3, 1e-2], rng.normal(size=60), "largest")
    for alphas, target, edge in cases:
        with pytest.warns(jf.GridEdgeWarning, match=edge) as caught:
            jf.ridge_cv(X, target, alphas, cv=cv, scoring=scoring)
        assert caught[0].filename == __file__


def test_no_warning_where_the_curve_is_flat_at_the_edge(rng):
    X, y = make_data(rng, 5000, 3)
    with warnings.catch_warnings(action="error"):
        assert jf.ridge_cv(X, y, [100, 1e3, 1e4]).alpha == 100
        assert jf.ridge_cv(X, np.resize([1.0, -1], 5000), [1e-3, 1e7]).alpha == 1e7


@quiet
@pytest.mark.parametrize("mode", [eager, jitted])
@pytest.mark.parametrize("cv", [4, "loo"])
@pytest.mark.parametrize("columns", [5, 25])
def test_predictions_far_smaller_than_the_targets(rng, columns, cv, mode):
    X, y = make_data(rng, 18, columns, dtype=np.float32)
    splits = cv if cv == "loo" else reference.kfold(18, cv)
    residuals = reference.held_out(X, y, [1e9], splits, fit_intercept=False)
    expected = y - np.concatenate(residuals)[:, 0, 0]
    options = {"fit_intercept": False, "scoring": "correlation", "return_predictions": True}
    result = mode(jf.ridge_cv)(X, y, [1e9], cv=cv, **options)
    assert_close(result.predictions, expected, 1e-3)
    assert result.score[0] == pytest.approx(correlation(y, expected, None), abs=1e-3)


@pytest.mark.parametrize("scoring", SCORES)
@pytest.mark.parametrize("columns", [5, 25])
def test_garbage_in_a_deleted_row_is_not_scored(rng, columns, scoring):
    X, y = make_data(rng, 18, columns, dtype=np.float32)
    X[0], y[1], weights = 1e20, 1e20, np.arange(18) > 1
    options = {"cv": "loo", "scoring": scoring, "return_predictions": True}
    actual = jf.ridge_cv(X, y, [3], sample_weight=weights, **options)
    expected = jf.ridge_cv(X[2:], y[2:], [3], **options)
    assert_close(actual.score, expected.score, 1e-3)
    assert_close(
        actual.predictions[1:], np.r_[expected.predict(X[1:2]), expected.predictions], 1e-3
    )
