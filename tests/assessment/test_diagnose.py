import numpy as np
import pandas as pd
import pytest
from statsmodels.stats.outliers_influence import variance_inflation_factor

import jaxfound as jf
from tests.reference import assert_close, make_data


@pytest.mark.parametrize("columns", [4, 40])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_spectrum_and_step(rng, columns, fit_intercept):
    (X, y), w = make_data(rng, 15, columns), rng.integers(1, 4, 15)
    options, copies = {"sample_weight": w, "fit_intercept": fit_intercept}, X.repeat(w, 0)
    report = jf.diagnose(X, 7, **options)
    s = np.linalg.svd(copies - fit_intercept * copies.mean(0), compute_uv=False)
    least = s[-1] if columns == 4 else 0
    assert report.rank == min(columns, 15 - fit_intercept)
    assert_close(report.singular_values, s[:15], 1e-10)
    assert report.condition_number == (pytest.approx(s[0] / least) if least else np.inf)
    assert report.penalised_condition_number == pytest.approx((s[0] ** 2 + 7) / (least**2 + 7))

    def descend(factor):
        rate = factor * report.largest_stable_step
        return jf.gradient_descent(
            X, y, alpha=7, learning_rate=rate, steps=3000, tolerance=0, **options
        )

    assert descend(0.999).loss < jf.losses.mse(jf.LinearModel(0 * X[0], 0), X, y, sample_weight=w)
    with pytest.raises(jf.DivergenceError):
        descend(1.001)


def test_variance_inflation(rng):
    X = make_data(rng, 50, 4)[0]
    expected = [variance_inflation_factor(np.c_[X, np.ones(50)], j) for j in range(4)]
    assert_close(jf.diagnose(X * [1e-8, 1, 1, 1e8]).variance_inflation, expected, 1e-9)


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
def test_columns_are_named(rng, dtype):
    a, b, c, d, e = rng.normal(size=(5, 300))
    seasons = dict(zip("wxyz", np.eye(4)[np.arange(300) % 4].T, strict=True))
    columns = {"a": a, "b": 1e6 * b, "a+b": a + b + 0.02 * e, "free": 1e-9 * c, "one": 1 + 0 * a}
    frame = pd.DataFrame(columns | {"°C": d, "°F": 1.8 * d + 32} | seasons).astype(dtype)
    report = jf.diagnose(frame)
    assert report.rank == 8
    assert report.constant_columns == ("one",)
    assert report.collinear_columns == (("a", "b", "a+b"), ("°C", "°F"), tuple("wxyz"))
    assert "a, b, a+b" in str(report)


def test_many_copies_and_wide_data(rng):
    X = rng.normal(size=(60, 200))
    X[:, 10:20] = X[:, :1] + 0.01 * X[:, 10:20]
    for columns in 22, 200:
        assert jf.diagnose(X[:, :columns]).collinear_columns == ((0, *range(10, 20)),)
    assert jf.diagnose(np.ones((5, 2))).constant_columns == (0, 1)


def test_a_total_is_listed_with_its_items(rng):
    items, other = rng.normal(size=(300, 10)), rng.normal(size=300)
    report = jf.diagnose(np.c_[items, items.sum(1) + 0.5 * rng.normal(size=300), other])
    assert report.collinear_columns == (tuple(range(11)),)
    large, small = rng.integers(2e4, 2e5, 300), rng.integers(0, 2, 300)
    X = np.c_[large, small, large + small, other].astype("f4")
    assert jf.diagnose(X).collinear_columns == ((0, 1, 2),)
