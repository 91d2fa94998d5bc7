"""Bootstraps and curves equal explicit refits on the same rows."""

import tracemalloc

import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import model_selection
from sklearn.linear_model import Ridge

import jaxfound as jf
from tests import reference
from tests.reference import assert_close, eager, jitted, make_data

KEY, ALPHAS = jax.random.key(3), [5.0, 0.0, 0.1]
DATA = {
    "tall": lambda X: X[:, :3],
    "wide": lambda X: X,
    "offset": lambda X: X[:, :3] + 1e9,
    "duplicate": lambda X: X[:, [0, 1, 1]] * [1e5, 1, 1],
}


@pytest.mark.parametrize("kind", DATA)
@pytest.mark.parametrize("grouped", [False, True])
def test_bootstrap_and_bias_variance(rng, kind, grouped):
    X, Y = make_data(rng, 26, 24, 2)
    X, w, groups = DATA[kind](X), rng.uniform(0.5, 2, 26), np.arange(20) // 2 if grouped else None
    options = {"sample_weight": w[:20], "standardize": grouped}
    splits = jf.splits.bootstrap(20, 7, key=KEY, groups=groups)
    held = reference.held_out(
        X, Y, ALPHAS, [(s.train, np.arange(26)) for s in splits], w, True, grouped
    )
    residuals = np.array(held)
    fits = [
        [reference.ridge(X[rows], Y[rows], a, w[rows], standardize=grouped) for a in ALPHAS]
        for rows, _ in splits
    ]
    draws = {"key": KEY, "rounds": 7, "groups": groups}

    result = jf.bootstrap(X[:20], Y[:20], ALPHAS, X_test=X[20:], **draws, **options)
    assert_close(result.coef, jf.ridge_path(X[:20], Y[:20], ALPHAS, **options).coef, 1e-12)
    for part, actual in enumerate([result.coef_variability, result.intercept_variability]):
        assert_close(
            actual, np.std([[fit[part] for fit in path] for path in fits], 0, ddof=1), 1e-7
        )
    assert_close(
        result.prediction_variability, residuals[:, 20:].std(0, ddof=1).swapaxes(0, 1), 1e-7
    )
    squares = sum(
        np.tensordot(w[s.test], e[s.test] ** 2, 1) for s, e in zip(splits, held, strict=True)
    )
    assert_close(result.error, squares / sum(w[s.test].sum() for s in splits), 1e-7)

    parts = jf.bias_variance(
        X[:20], Y[:20], X[20:], Y[20:], ALPHAS, test_weight=w[20:], **draws, **options
    )
    test = residuals[:, 20:]
    by_row = (test**2).mean(0), test.var(0), test.mean(0) ** 2
    for actual, expected in zip(
        (parts.error, parts.variance, parts.bias2_plus_noise), by_row, strict=True
    ):
        assert_close(actual, np.average(expected, 0, w[20:]), 1e-7)


def test_resamples_are_uniform_and_keep_groups_whole():
    splits = jf.splits.bootstrap(60, 2000, key=KEY, groups=np.arange(60) // 3)
    counts = np.array([np.bincount(split.train, minlength=60) for split in splits])
    assert (counts.reshape(-1, 20, 3).std(2) == 0).all()
    np.testing.assert_allclose(counts.mean(0), 1, atol=0.1)
    assert np.mean([len(split.test) for split in splits]) / 60 == pytest.approx(0.95**20, abs=0.01)


def test_the_variability_of_least_squares_is_its_standard_error(rng):
    X, y = make_data(rng, 2000, 3)
    result = jf.bootstrap(X, y, [0], key=KEY, rounds=1000)
    np.testing.assert_allclose(result.coef_variability[0], jf.inference(X, y).stderr, rtol=0.12)


def test_deleted_rows_and_frames(rng):
    X, y = make_data(rng, 50, 3)
    frame, w = pd.DataFrame(X, columns=list("abc")), np.arange(40) >= 5
    expected = jf.bias_variance(X[5:40], y[5:40], X[40:], y[40:], key=KEY)
    y[:5] = 1e200
    actual = jf.bias_variance(
        frame[:40], y[:40], frame[40:][list("cab")], y[40:], key=KEY, sample_weight=w
    )
    assert_close(actual.error, expected.error, 1e-10)


def test_a_traced_key_with_timestamps(rng):
    X, y = make_data(rng, 40, 2)
    X[:, 0] += 1.8e9

    def run(key):
        spread = jf.bootstrap(X[:30], y[:30], [1.0], key=key, rounds=9, X_test=X[30:])
        return spread.error, spread.intercept_variability, spread.prediction_variability

    for actual, expected in zip(jax.jit(run)(KEY), run(KEY), strict=True):
        assert_close(actual, expected, 1e-3)


def test_memory_does_not_grow_with_the_rounds(rng):
    X, y = make_data(rng, 500, 5)

    def peak(rounds):
        tracemalloc.start()
        jf.bootstrap(X, y, key=KEY, rounds=rounds, X_test=X)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(3000) < 1.5 * peak(100)


@pytest.mark.parametrize(
    ("mode", "shape"),
    [(mode, (60, columns)) for mode in (eager, jitted) for columns in (4, 70)]
    + [(eager, (12_000, 30))],
)
def test_curves_equal_scikit_learns(rng, mode, shape):
    X, y = make_data(rng, *shape)
    options, sizes, alphas = {"cv": 4, "scoring": "neg_mean_squared_error"}, [45, 3, 20], [9, 0.1]
    pairs = [
        (
            mode(jf.learning_curve)(X, y, 2.0, sizes, cv=4),
            model_selection.learning_curve(Ridge(2.0), X, y, train_sizes=sorted(sizes), **options)[
                1:
            ],
            np.argsort(sizes),
        ),
        (
            mode(jf.validation_curve)(X, y, alphas, cv=4),
            model_selection.validation_curve(
                Ridge(), X, y, param_name="alpha", param_range=alphas, **options
            ),
            [0, 1],
        ),
    ]
    for curve, (train, test), order in pairs:
        assert_close(curve.train_error[order], -train.mean(1), 1e-8)
        assert_close(curve.error[order], -test.mean(1), 1e-8)
        assert_close(curve.standard_error[order], test.std(1, ddof=1) / 2, 1e-8)


@pytest.mark.parametrize("cv", ["loo", jf.splits.forward_in_time(30, 3)])
def test_a_degree_curve_with_weights(rng, cv):
    year, w = rng.uniform(1950, 2020, 30), np.r_[0, rng.uniform(0.5, 2, 29)]
    Y = np.sin(year / 9)[:, None] + 0.1 * rng.normal(size=(30, 2))
    curve = jf.degree_curve(year, Y, [4, 1], cv=cv, sample_weight=w)
    splits = reference.leave_one_out(30) if cv == "loo" else cv
    for k, degree in enumerate([4, 1]):
        powers = np.vander(year - 1985, degree + 1)[:, :-1]
        for actual, pairs in (
            (curve.error, splits),
            (curve.train_error, [(s[0], s[0]) for s in splits]),
        ):
            assert_close(actual[k], reference.cv_errors(powers, Y, [0], pairs, w)[0][0], 1e-8)


def test_a_key_shuffles_the_rows_that_a_learning_curve_adds(rng):
    x = np.linspace(0, 1, 200)[:, None]
    y = np.sin(4 * x[:, 0])
    first, shuffled = (jf.learning_curve(x, y, key=key) for key in (None, KEY))
    assert shuffled.values.tolist() == list(range(16, 161, 16))
    assert shuffled.error[0] < first.error[0] / 5
    assert_close(shuffled.error[-1], jf.ridge_cv(x, y, [0], key=KEY).error[0], 1e-10)


def test_mistakes_are_named(rng):
    X, y = make_data(rng, 20, 2)
    mistakes = {
        "from 1 to 16": lambda: jf.learning_curve(X, y, sizes=[5, 17]),
        "one number": lambda: jf.learning_curve(X, y, [1, 2]),
        "rounds must": lambda: jf.bootstrap(X, y, key=KEY, rounds=1),
        "number of groups": lambda: jf.bootstrap(X, y, key=KEY, groups=[1] * 20),
        "test data.*2 features": lambda: jf.bias_variance(X, y, X[:, :1], y, key=KEY),
        "test data.*shape": lambda: jf.bias_variance(X, y, X, y[:, None], key=KEY),
        "test data.*None": lambda: jf.bias_variance(X, y, X, None, key=KEY),
        "test data.*NaN": lambda: jf.bias_variance(X, y, X, y * np.nan, key=KEY),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(jf.InputError, match=message):
            mistake()


def test_bias_variance_does_not_hold_every_test_prediction(rng):
    X, Y = make_data(rng, 8050, 3, 20)
    tracemalloc.start()
    jf.bias_variance(X[:50], Y[:50], X[50:], Y[50:], key=jax.random.key(0), rounds=2)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 50 * Y.nbytes / 2
