"""Cross-validation equals explicit refits."""

import datetime

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.model_selection import KFold

import jaxfound as jf
from tests import reference
from tests.reference import assert_close, eager, jitted, make_data

pytestmark = pytest.mark.filterwarnings("ignore::jaxfound.GridEdgeWarning")
KINDS = ["count", "shuffled", "groups", "labels", "loo", "splitter", "holdout", "random", "time"]


def splits_of(kind, n):
    """The arguments for `ridge_cv`, and the splits that they stand for."""
    key, labels = jax.random.key(1), np.arange(n) ** 2 % 7
    if kind in ("count", "loo"):
        return ({"cv": 4}, reference.kfold(n, 4)) if kind == "count" else ({"cv": "loo"}, "loo")
    if kind == "shuffled":
        return {"cv": 3, "key": key}, jf.splits.kfold(n, 3, key=key)
    if kind == "groups":
        return {"cv": 3, "groups": labels}, jf.splits.group_kfold(labels, 3)
    if kind == "labels":
        return {"cv": labels}, reference.folds_of(labels)
    if kind == "splitter":
        splitter = KFold(3, shuffle=True, random_state=0)
        return {"cv": splitter}, list(splitter.split(labels))
    splits = {
        "holdout": jf.splits.holdout(n, 0.3),
        "random": jf.splits.repeated_random(n, 3, key=key),
        "time": jf.splits.forward_in_time(n, 2, gap=1),
    }[kind]
    return {"cv": splits}, splits


def check(X, y, alphas, kind, tolerance, mode=eager, **options):
    arguments, splits = splits_of(kind, len(X))
    result = mode(jf.ridge_cv)(X, y, alphas, **arguments, **options)
    error, fold_error = reference.cv_errors(X, y, alphas, splits, **options)
    np.testing.assert_allclose(result.error, error, rtol=tolerance)
    if kind == "loo":  # a single residual may be near zero by chance
        assert_close(result.fold_error, fold_error, tolerance)
    else:
        np.testing.assert_allclose(result.fold_error, fold_error, rtol=tolerance)
    mean = error.reshape(len(alphas), -1).mean(1)
    assert mean[np.argmin(abs(alphas - result.alpha))] <= mean.min() * (1 + 2 * tolerance)
    assert_close(result.coef, reference.ridge(X, y, result.alpha, **options)[0], tolerance)


@pytest.mark.parametrize("kind", KINDS)
@given(
    seed=st.integers(0, 2**31),
    columns=st.sampled_from([3, 13, 24]),
    targets=st.sampled_from([None, 2]),
    smallest=st.sampled_from([0, 1e-6, 0.1]),
    weighted=st.booleans(),
    fit_intercept=st.booleans(),
    standardize=st.booleans(),
    dtype=st.sampled_from([np.float64, np.float32]),
)
def test_any_shape_weights_and_scaling(
    kind, seed, columns, targets, smallest, weighted, fit_intercept, standardize, dtype
):
    rng = np.random.default_rng(seed)
    X, y = make_data(rng, 17, columns, targets, dtype)
    weights = rng.uniform(0.1, 3, 17) * (np.arange(17) != seed % 17) if weighted else None
    options = {"sample_weight": weights, "fit_intercept": fit_intercept, "standardize": standardize}
    check(
        X, y, np.array([3, smallest, 100]), kind, 1e-8 if dtype is np.float64 else 1e-3, **options
    )


def units(rng, X, y):
    return X * 10 ** rng.uniform(-7, 7, X.shape[1]), y, None


def offsets(rng, X, y):
    return X + 1e11 * rng.normal(size=X.shape[1]), y + 1e10, None


def extreme_weights(rng, X, y):
    return X, y, 10 ** rng.uniform(-9, 9, len(X))


def one_heavy_row(rng, X, y):
    return X, y, np.where(np.arange(len(X)) == 7, 1e14, 1)


def leverage_of_one(rng, X, y):
    return np.c_[X[:, :-2], np.eye(len(X))[:, [2, 11]]], y, None


def outlier_in_x(rng, X, y):
    X[0] *= 1e6
    return X, y, None


def outlier_in_one_cell(rng, X, y):
    X[0, 1] = 1e10
    return X, y, None


def outlier_in_y(rng, X, y):
    y[0] = 1e12
    return X, y, None


def nearly_perfect_fit(rng, X, y):
    return X, X[:, :2] @ [1.0, -2] + 1e-5 * rng.normal(size=len(X)), None


def collinear(rng, X, y):
    return X[:, :1] + 1e-5 * X, y, None


def repeated_rows_and_columns(rng, X, y):
    X[-3:], X[:, -1] = X[:3], X[:, 0]
    return X, y, None


def constant_in_one_fold(rng, X, y):
    X[3:, 0] = 0.1
    return X, y, None


def garbage_in_deleted_rows(rng, X, y):
    X[[0, 9]], y[[0, 9]] = 1e30, -1e30
    return X, y, ~np.isin(np.arange(len(X)), [0, 9])


HARD = [
    units,
    offsets,
    extreme_weights,
    one_heavy_row,
    leverage_of_one,
    outlier_in_x,
    outlier_in_one_cell,
    outlier_in_y,
    nearly_perfect_fit,
    collinear,
    repeated_rows_and_columns,
    constant_in_one_fold,
    garbage_in_deleted_rows,
]


@pytest.mark.parametrize("standardize", [False, True])
@pytest.mark.parametrize("kind", ["count", "loo", "time"])
@pytest.mark.parametrize("columns", [5, 24])
@pytest.mark.parametrize("harden", HARD)
def test_hard_data(rng, harden, columns, kind, standardize):
    X, y, weights = harden(rng, *make_data(rng, 17, columns))
    for alphas in [0, 1e-7, 1], [1e-2, 1, 1e4]:
        check(X, y, np.array(alphas), kind, 1e-8, sample_weight=weights, standardize=standardize)


@pytest.mark.parametrize("kind", ["count", "loo"])
@pytest.mark.parametrize("columns", [5, 24])
def test_hard_data_under_jit(rng, x64, columns, kind):
    alphas = np.array([0, 1e-7, 1])
    arguments, splits = splits_of(kind, 17)
    fit = jax.jit(lambda X, y, w: jf.ridge_cv(X, y, alphas, sample_weight=w, **arguments))
    for harden in HARD:
        X, y, weights = harden(rng, *make_data(rng, 17, columns))
        weights = np.ones(17) if weights is None else weights.astype(float)
        expected, _ = reference.cv_errors(X, y, alphas, splits, weights)
        np.testing.assert_allclose(
            fit(X, y, weights).error, expected, 1e-8, err_msg=harden.__name__
        )


@pytest.mark.parametrize("kind", ["groups", "loo", "random"])
@pytest.mark.parametrize("columns", [4, 24])
def test_float32_under_jit(rng, columns, kind):
    X, y = make_data(rng, 17, columns, 2, np.float32)
    options = {"sample_weight": rng.uniform(0.1, 3, 17), "standardize": True}
    check(X + 300, y, np.array([1e-3, 1, 100]), kind, 1e-3, jitted, **options)


@pytest.mark.parametrize("noise", [0, 1e-9, 1e-7, 1e-5, 1e-4, 1e-3, 1e-2])
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float64, 1e-8), (np.float32, 1e-3)])
def test_tied_and_nearly_tied_eigenvalues(rng, noise, dtype, tolerance):
    X = np.tile(np.r_[np.eye(4), -np.eye(4)], (4, 1)) + noise * rng.normal(size=(32, 4))
    X[:8] = rng.normal(size=(8, 4))
    y = X @ [1.0, 2, 3, 4] + 0.3 * rng.normal(size=32)
    check(X.astype(dtype), y.astype(dtype), np.array([0, 1, 1e3]), "count", tolerance)


def test_a_row_repeated_in_a_training_set_counts_twice(rng):
    for columns in 3, 20:
        X, y = make_data(rng, 12, columns)
        splits = [([0, 0, 2, 5, 5, 5, 7, 8], [1, 3, 3]), ([1, 2, 3, 4, 9], [11])]
        expected, _ = reference.cv_errors(X, y, [0.1, 2], splits, standardize=True)
        assert_close(jf.ridge_cv(X, y, [0.1, 2], cv=splits, standardize=True).error, expected, 1e-9)


@pytest.mark.parametrize("mode", [eager, jitted])
@pytest.mark.parametrize("cv", [3, "loo"])
def test_float32_with_many_rows(rng, mode, cv):
    X, y = make_data(rng, 1_000_000, 3, dtype=np.float32)
    X += 100
    actual = mode(jf.ridge_cv)(X, y, [1, 1e6], cv=cv)
    design, y = np.c_[X, np.ones(len(X))] - [100, 100, 100, 0], y.astype(float)
    for position, alpha in enumerate([1, 1e6]):
        penalty = np.diag([alpha] * 3 + [0])
        if cv == "loo":
            hat = design @ np.linalg.inv(design.T @ design + penalty)
            errors = (y - hat @ (design.T @ y)) / (1 - (hat * design).sum(1))
        else:
            errors = np.empty(len(X))
            for train, test in KFold(cv).split(X):
                Z = design[train]
                errors[test] = y[test] - design[test] @ np.linalg.solve(
                    Z.T @ Z + penalty, Z.T @ y[train]
                )
        assert actual.error[position] == pytest.approx(np.mean(errors**2), rel=1e-4)


def test_many_rows_of_high_leverage(rng):
    X = np.c_[rng.normal(size=(30, 2)), np.eye(30)[:, :12]].astype("f4")
    check(X, rng.normal(size=30).astype("f4"), np.array([1e-5, 1]), "loo", 1e-3)


def test_any_number_of_refits_under_jit(rng):
    X = np.c_[rng.normal(size=(50, 2)), np.eye(50)[:, :35]].astype("f4")
    check(X, rng.normal(size=50).astype("f4"), np.array([1e-5, 1]), "loo", 1e-3, jitted)


@pytest.mark.parametrize(("mode", "dtype"), [(eager, np.float64), (jitted, np.float32)])
@pytest.mark.parametrize("copies", [1, 8])
def test_wide_leave_one_out_with_repeated_rows(rng, monkeypatch, copies, mode, dtype):
    X, y = make_data(rng, 20, 60, dtype=dtype)
    X[-copies:] = X[:copies]
    if mode is eager:
        monkeypatch.delattr("jaxfound._models.ridge.leave_one_out._refit_rows")  # none is needed
    check(X, y, np.array([0, 1e-4, 100]), "loo", 1e-8 if mode is eager else 1e-3, mode)


@pytest.mark.parametrize("harden", [outlier_in_y, offsets, repeated_rows_and_columns])
def test_many_splits(rng, harden):
    X, y, _ = harden(rng, *make_data(rng, 150, 3))
    labels, w = rng.permutation(150) // 2, rng.uniform(0.1, 2, 150)
    random = jf.splits.repeated_random(150, 33, key=jax.random.key(0))
    dates = [datetime.date(2000, 1, 1) + datetime.timedelta(int(day)) for day in labels]
    for cv, splits in (dates, reference.folds_of(labels)), (random, random):
        result = jf.ridge_cv(X, y, [0, 5], cv=cv, sample_weight=w)
        np.testing.assert_allclose(
            result.fold_error, reference.cv_errors(X, y, [0, 5], splits, w)[1], 1e-8
        )
        assert_close(result.coef, reference.ridge(X, y, result.alpha, w)[0], 1e-8)


@pytest.mark.parametrize("kind", ["count", "loo", "time"])
@pytest.mark.parametrize("noise", [1e-6, 1e-9, 1e-12])
def test_a_closer_fit_is_limited_only_by_the_rounding_of_its_predictions(rng, noise, kind):
    X, _ = make_data(rng, 17, 5)
    y = X[:, :2] @ [1.0, -2] + noise * rng.normal(size=17)
    arguments, splits = splits_of(kind, 17)
    actual, expected = (
        jf.ridge_cv(X, y, [0], **arguments).error,
        reference.cv_errors(X, y, [0], splits)[0],
    )
    assert abs(actual**0.5 - expected**0.5) < 30 * np.spacing(abs(y).max())
