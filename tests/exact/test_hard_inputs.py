"""Inputs on which regression libraries are known to return a wrong answer."""

import jax
import numpy as np
import pytest
from scipy.sparse import csr_array

import jaxfound as jf
from tests import reference
from tests.reference import assert_close, eager, jitted, make_data

both_modes = pytest.mark.parametrize("mode", [eager, jitted])
both_types = pytest.mark.parametrize("dtype", [np.float64, np.float32])


@both_modes
def test_tall_float32_keeps_a_small_column(rng, mode):
    X = (rng.normal(size=(200_000, 2)) * [1, 0.01]).astype("f4")
    model = mode(jf.least_squares)(X, (X @ [2.0, 300.0]).astype("f4"))
    np.testing.assert_allclose(model.coef, [2, 300], rtol=1e-4)


@both_modes
@pytest.mark.parametrize("start", [1.8e9, 1e15])
def test_timestamps(mode, start):
    model = mode(jf.least_squares)(start + np.arange(40.0)[:, None], 3 + 0.5 * np.arange(40.0))
    assert model.coef == pytest.approx([0.5], rel=1e-12)
    assert model.intercept == pytest.approx(3 - start / 2, rel=1e-12)


def test_timestamps_under_a_float32_transform():
    X, y = 1_800_000_000 + np.arange(40)[::-1, None], 3 + 0.5 * np.arange(40.0)
    traced_integers = jax.jit(jf.least_squares)(X.astype("i4"), y)
    host_floats = jax.jit(lambda alpha: jf.ridge(X.astype(float), y, alpha))(0.0)
    for model in traced_integers, host_floats:
        assert model.coef[0] == pytest.approx(-0.5, rel=1e-5)
        assert model.intercept == pytest.approx(9e8, rel=1e-5)


@both_modes
def test_integer_weights_equal_repeated_rows_when_wide(rng, mode):
    X, y, w = rng.normal(size=(8, 20)) + 50, rng.normal(size=8), np.array([0, 1, 2, 3, 1, 0, 2, 1])
    expected, _ = reference.ridge(X.repeat(w, 0), y.repeat(w), 0)
    assert_close(mode(jf.least_squares)(X, y, sample_weight=w).coef, expected, 1e-10)
    assert_close(mode(jf.least_squares)(X.repeat(w, 0), y.repeat(w)).coef, expected, 1e-10)


@pytest.mark.parametrize("container", [np.asarray, csr_array])
@pytest.mark.parametrize("row_count", [24, 29, 30, 31, 32, 40])
def test_repeated_rows_give_the_minimum_norm_fit_for_any_rounding(container, row_count):
    for seed in range(300):
        rng = np.random.default_rng(seed)
        X, y = rng.random((15, 30)), rng.integers(0, 3, 15)
        rows = np.sort(rng.integers(0, 15, row_count))
        distinct = np.unique(rows)
        # The distinct rows are independent, so every minimiser interpolates them.
        expected = np.linalg.lstsq(
            X[distinct[1:]] - X[distinct[0]], y[distinct[1:]] - y[distinct[0]]
        )
        actual = jf.least_squares(container(X[rows]), y[rows]).coef
        np.testing.assert_allclose(actual, expected[0], 0, 1e-9, err_msg=f"seed {seed}")


@both_modes
@both_types
def test_one_hot_block_and_duplicate_column(rng, mode, dtype):
    x, g = rng.normal(size=30), np.arange(30) % 3
    model = mode(jf.least_squares)(
        np.c_[x, x, np.eye(3)[g]].astype(dtype), (4 * x + g).astype(dtype)
    )
    assert_close(np.r_[model.intercept, model.coef], [1, 2, 2, -1, 0, 1], 1e-5)


@both_types
def test_columns_that_are_dependent_up_to_their_rounding(rng, dtype):
    celsius = 20 + 3 * rng.normal(size=200)
    X, y = np.c_[celsius, celsius + 273.15].astype(dtype), celsius + rng.normal(size=200)
    slope = np.polyfit(celsius, y, 1)[0]
    assert_close(jf.least_squares(X, y.astype(dtype)).coef, [slope / 2] * 2, 1e-4)


def test_a_small_column_that_is_the_difference_of_large_ones(rng):
    start, length = rng.integers(0, 10**9, 50), rng.integers(0, 100, 50)
    X, y = np.c_[start, start + length, length], rng.normal(size=50) + length
    assert_close(jf.least_squares(X, y).coef, reference.ridge(X, y, 0)[0], 1e-8)


@both_modes
@both_types
def test_constant_column_beside_a_tiny_one(rng, mode, dtype):
    X = np.c_[np.full(30, 1e6 + 0.1), 1e-13 * rng.normal(size=30)].astype(dtype)
    y, w = (7 + 2e13 * X[:, 1]).astype(dtype), rng.uniform(0.1, 3, 30)
    for standardize in False, True:
        model = mode(jf.ridge)(X, y, 0, sample_weight=w, standardize=standardize)
        assert model.coef[0] == 0
        assert_close(model.predict(X[:3] + np.array([1, 0])), y[:3], 1e-5)


@both_modes
def test_float32_gram_matrix_that_loses_definiteness(rng, mode):
    X = (100 * rng.normal(size=(50, 1)) + 0.01 * rng.normal(size=(50, 4))).astype("f4")
    y = (X @ [1.0, 2, 3, 4]).astype("f4")
    assert_close(mode(jf.ridge)(X, y, 1e-3).coef, reference.ridge(X, y, 1e-3)[0], 1e-3)


@pytest.mark.parametrize("shape", [(60, 30), (12, 30)])
@pytest.mark.parametrize("alpha", [0, 1e-8, 1, 1e8])
def test_every_coefficient_with_columns_in_wild_units(rng, shape, alpha):
    X, y = make_data(rng, *shape)
    X *= 10 ** rng.uniform(-9, 9, shape[1])
    expected, _ = reference.ridge(X, y, alpha)
    np.testing.assert_allclose(jf.ridge(X, y, alpha).coef, expected, rtol=1e-8)
    np.testing.assert_allclose(jf.ridge_path(X, y, [alpha]).coef[0], expected, rtol=1e-8)


def test_duplicates_among_columns_in_wild_units(rng):
    X, y = make_data(rng, 30, 6)
    X *= [1e12, 1e-9, 1, 1e5, 1e-3, 1e9]
    X = np.c_[X, X[:, 0], 2 * X[:, 3]]
    np.testing.assert_allclose(jf.least_squares(X, y).coef, reference.ridge(X, y, 0)[0], rtol=1e-8)


def test_a_small_term_beside_a_huge_one(rng):
    X = rng.normal(size=(5000, 2)) * [1e10, 1]
    y = X @ [1.0, 1.0] + rng.normal(size=5000)
    assert_close(jf.ridge(X, y, 1).coef, reference.ridge(X, y, 1)[0], 1e-10)


def test_a_high_degree_polynomial_with_large_residuals(rng):
    X = np.linspace(1, 3, 3000)[:, None] ** np.arange(1, 10)
    y = X.sum(1) + 1e4 * rng.normal(size=3000)
    expected, _ = reference.ridge(X, y, 0)
    np.testing.assert_allclose(jf.least_squares(X, y).coef, expected, rtol=1e-10)
    np.testing.assert_allclose(jf.ridge_path(X, y, [1, 0]).coef[1], expected, rtol=1e-10)


def test_integers_whose_products_overflow(rng):
    X = rng.integers(0, 2**31, (12, 2)).astype("i4")
    y = rng.integers(0, 2**62, 12)
    assert_close(jf.ridge(X, y, 2).coef, reference.ridge(X, y, 2)[0], 1e-12)


def test_more_targets_than_rows_and_read_only_input(rng):
    X, Y, alphas = rng.normal(size=(4, 7)), rng.normal(size=(4, 9)), np.logspace(-2, 2, 9)
    X.flags.writeable = Y.flags.writeable = False
    expected = [
        np.linalg.solve(X.T @ X + a * np.eye(7), X.T @ y) for a, y in zip(alphas, Y.T, strict=True)
    ]
    assert_close(jf.ridge(X, Y, alphas, fit_intercept=False).coef, np.transpose(expected), 1e-10)


@pytest.mark.parametrize("shape", [(30, 3), (4, 9)])
@pytest.mark.parametrize("unit", [1e-30, 1e30])
def test_float32_whose_squares_leave_its_range(rng, shape, unit):
    X, y = make_data(rng, *shape, dtype=np.float32)
    X *= np.float32(unit)
    for mode in eager, jitted:
        assert_close(mode(jf.least_squares)(X, y).coef, reference.ridge(X, y, 0)[0], 1e-3)


@pytest.mark.parametrize("shape", [(30, 3), (4, 9)])
@pytest.mark.parametrize("unit", [1e-200, 1e200])
def test_float64_whose_squares_leave_its_range_is_refused(rng, shape, unit):
    X, y = make_data(rng, *shape)
    for fit in jf.least_squares, jf.ridge_path, lambda X, y: jf.ridge_cv(X, y, cv=2):
        with pytest.raises(jf.NumericalError, match="rescale"):
            fit(X * unit, y)


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("kind", ["dummies", "rare dummy", "kelvin", "uneven", "near", "square"])
def test_dependent_columns_in_every_split(rng, kind, standardize):
    X, y = make_data(rng, 30, 26 if kind == "square" else 7)
    X[:, 6] *= 1e5
    if kind in ("dummies", "rare dummy"):
        X[:, :3] = np.eye(3)[
            np.arange(30) % 3 if kind == "dummies" else np.r_[2, np.arange(29) % 2]
        ]
    elif kind != "square":
        X[:, 0] = rng.integers(0, 40, 30)
        X[:, 1] = {
            "kelvin": X[:, 0] + 273,
            "uneven": X[:, 0] * 2**30,
            "near": X[:, 0] + 1e-6 * X[:, 1],
        }[kind]
    for alpha in 0, 1e-6:
        fit = jf.ridge_cv(X, y, [alpha], cv=3, standardize=standardize)
        error = reference.cv_errors(X, y, [alpha], reference.kfold(30, 3), standardize=standardize)[
            0
        ]
        coef = reference.ridge(X, y, alpha, standardize=standardize)[0]
        assert_close(fit.error, error, 1e-8)
        for model in fit, jf.ridge(X, y, alpha, standardize=standardize):
            assert_close(model.coef * X.std(0), coef * X.std(0), 1e-8)


@pytest.mark.parametrize("spare_rows", [2, 10, 100])
@pytest.mark.parametrize("condition", [1, 30, 300])
def test_leave_one_out_with_nearly_as_many_columns_as_rows(rng, spare_rows, condition):
    D, N, alpha = 150, 150 + spare_rows, 1e-3
    mixing = np.geomspace(1, condition, D)[:, None] * np.linalg.qr(rng.normal(size=(D, D)))[0]
    X, y = rng.normal(size=(N, D)) @ mixing, rng.normal(size=N)
    # The orthogonal complement of the penalised design gives 1 − leverage without cancelling.
    design = np.r_[np.c_[X, np.ones(N)], alpha**0.5 * np.eye(D, D + 1)]
    rest = np.linalg.qr(design, "complete")[0][:N, D + 1 :]
    expected = rest @ (rest.T @ y) / (rest**2).sum(1)
    assert_close(jf.ridge_cv(X, y, [alpha], cv="loo").fold_error[:, 0], expected**2, 1e-8)
