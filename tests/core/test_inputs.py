"""Data as users hold it gives the clean result; data that cannot be used gets a clear error."""

import dataclasses
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import get_scorer

import jaxfound as jf
from tests import reference
from tests.reference import assert_close, make_data

FITS = {
    "least_squares": jf.least_squares,
    "ridge": lambda X, y, **options: jf.ridge(X, y, 0.5, **options),
    "ridge_path": jf.ridge_path,
    "ridge_cv": lambda X, y, **options: jf.ridge_cv(X, y, cv=3, **options),
    "loo": lambda X, y, **options: jf.ridge_cv(X, y, cv="loo", **options),
}
every_fit = pytest.mark.parametrize("fit", FITS.values(), ids=FITS)
HOLDERS = [
    np.ndarray.tolist,
    np.asfortranarray,
    lambda a: a.astype(bool),
    lambda a: a.astype("u1"),
    lambda a: a.astype(">f8"),
    lambda a: a.astype(object),
    lambda a: a.repeat(2, -1)[..., ::2],
    lambda a: a[::-1].copy()[::-1],
    lambda a: pd.DataFrame(a) if a.ndim == 2 else pd.Series(a),
    lambda a: pd.DataFrame(a).astype({0: bool, 1: "Int64"}) if a.ndim == 2 else a,
]


ITERATIVE = {
    "descent": jf.gradient_descent,
    "sgd": lambda X, y, **options: jf.sgd(X, y, key=jax.random.key(0), **options),
    "huber": lambda X, y, **options: jf.huber_regression(X, y, alpha=1, **options),
    "quantile": lambda X, y, **options: jf.quantile_regression(X, y, alpha=1, **options),
    "polynomial": lambda X, y, **options: jf.polynomial_ridge_cv(X, y, [1, 2], cv=3, **options),
}


@pytest.mark.parametrize(
    ("name", "shape"),
    [(name, (40, 3)) for name in FITS | ITERATIVE] + [(name, (9, 14)) for name in FITS],
)
def test_any_container_gives_the_same_result(rng, name, shape):
    fit = (FITS | ITERATIVE)[name]
    X, y, w = (rng.integers(0, 2, size).astype(float) for size in (shape, shape[0], shape[0]))
    w[::2] = 1
    X.flags.writeable = y.flags.writeable = w.flags.writeable = False
    expected = fit(X, y, sample_weight=w)
    for hold in HOLDERS:
        actual = fit(hold(X), hold(y), sample_weight=hold(w))
        assert type(actual.coef) is np.ndarray
        assert actual.coef.dtype == np.float64
        assert_close(actual.coef, expected.coef, 1e-10)


def test_integer_data_and_alphas(rng):
    X = rng.integers(0, 5, (12, 2))
    y = X @ [1, 2] + rng.integers(0, 3, 12)
    assert_close(jf.ridge(X, y, 0.5).coef, reference.ridge(X, y, 0.5)[0], 1e-12)
    assert_close(jf.ridge_path(X, y, np.array([3])).coef[0], reference.ridge(X, y, 3)[0], 1e-12)


@pytest.mark.parametrize("dtype", [np.float16, jnp.bfloat16])
def test_half_precision_is_computed_in_float32(rng, dtype):
    X, y = make_data(rng, 50, 4, dtype=dtype)
    model = jf.ridge(X, y, 1)
    assert model.coef.dtype == np.float32
    assert_close(model.coef, reference.ridge(X, y, 1)[0], 1e-5)


def test_prediction_matches_columns_by_name(rng):
    X = pd.DataFrame(rng.normal(size=(20, 2)), columns=["a", "b"])
    y = (X.a - 5 * X.b).to_numpy()
    model = jf.least_squares(X, y)
    assert_close(model.predict(X[["b", "a"]]), y, 1e-12)
    with pytest.raises(
        jf.InputError, match="lacks the columns 'b', and has the unknown columns 'c'"
    ):
        model.predict(X.rename(columns={"b": "c"}))
    with pytest.raises(jf.InputError, match="2 features but X has 3"):
        model.predict(np.ones((1, 3)))


def test_results_are_frozen_pytrees_with_a_short_repr(rng):
    X, y = make_data(rng, 30, 8)
    result = jf.ridge_cv(X, y)
    assert repr(result).startswith("RidgeCVResult(coef=float64[8], intercept=")
    assert len(repr(result)) < 250
    with pytest.raises(dataclasses.FrozenInstanceError):
        result.alpha = 1
    for copy in pickle.loads(pickle.dumps(result)), jax.tree.map(np.copy, result):
        np.testing.assert_array_equal(copy.predict(X), result.predict(X))


@every_fit
@pytest.mark.parametrize("shape", [(12, 3), (12, 20), (60_000, 20)])
@pytest.mark.parametrize(("value", "word"), [(np.nan, "NaN"), (-np.inf, "infinity")])
def test_values_that_are_not_finite_are_located(rng, fit, shape, value, word):
    X, y = make_data(rng, *shape, dtype=np.float32)
    weights = np.arange(len(X)) != 7  # a weight of 0 does not hide them
    X[7, 2], kept = value, X[7, 2]
    with pytest.raises(jf.InputError, match=rf"X has {word} at row 7, column 2 \(2\)"):
        fit(pd.DataFrame(X), y, sample_weight=weights)
    X[7, 2], y[4] = kept, value
    with pytest.raises(jf.InputError, match=f"y has {word} at row 4"):
        fit(X, y)


X, Y, ROWS = np.eye(6)[:, :2], np.arange(6.0), np.arange(6)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": X[:, 0]}, r"reshape\(-1, 1\)"),
        ({"X": X[:0], "y": Y[:0]}, "X is empty"),
        ({"X": X[:, :0]}, "X is empty"),
        ({"X": X + 1j}, "X is complex"),
        ({"X": X.astype(str)}, "X holds text"),
        ({"X": pd.DataFrame({"a": Y, "b": "word"})}, "Column 'b' of X holds text"),
        ({"X": [[1, 2], [3]]}, "not rectangular"),
        ({"X": np.ma.masked_equal(X, 1)}, "masked"),
        ({"y": Y[:5]}, "X has 6 rows but y has 5"),
        ({"y": X[:, :0]}, "y is empty"),
        ({"y": X[..., None]}, "y must have shape"),
        ({"alphas": [1, -2]}, r"alphas is negative \(-2\)"),
        ({"alphas": [1, np.nan]}, "alphas has NaN"),
        ({"alphas": []}, "one or more"),
        ({"sample_weight": Y - 1}, r"sample_weight is negative \(-1\) at row 0"),
        ({"sample_weight": Y[:5]}, "each of the 6 rows"),
        ({"sample_weight": 0 * Y}, "zero everywhere"),
        ({"sample_weight": ROWS > 1}, "test rows of split 0 have no weight"),
        ({"sample_weight": ROWS > 1, "cv": [([0, 1], [2])]}, "training rows of split 0 have no"),
        ({"sample_weight": ROWS == 1, "cv": "loo"}, "at least two rows with weight"),
        ({"cv": 7}, "7 folds from 6 rows"),
        ({"cv": 1}, "at least 2"),
        ({"cv": 2.5}, "cv must be"),
        ({"cv": "kfold"}, "cv must be"),
        ({"cv": ROWS[:5]}, "5 fold labels"),
        ({"cv": 0 * ROWS}, "same fold label"),
        ({"cv": [([0, 1, 2], [2, 3])]}, r"overlap \(row 2"),
        ({"cv": [([0, 1], [6])]}, "outside 0 to 5"),
        ({"cv": [([0, 1], [])]}, "test set of split 0 is empty"),
        ({"cv": iter([])}, "only once"),
        ({"cv": "loo", "key": np.zeros(2, "u4")}, "whole-number cv"),
        ({"groups": ROWS % 2}, "3 folds from 2 groups"),
        ({"groups": ROWS[:5]}, "5 labels"),
        ({"groups": np.r_[Y[:5], np.nan]}, "missing labels"),
        ({"groups": ROWS % 3, "cv": "loo"}, "would leak"),
        ({"groups": ROWS % 3, "cv": ROWS // 3}, "would leak"),
        ({"scoring": "accuracy"}, "scoring must be"),
        ({"scoring": np.subtract}, "one number"),
        ({"scoring": get_scorer("r2")}, "the metric itself"),
        ({"rule": "max"}, "rule must be"),
        ({"rule": "one_se", "cv": jf.splits.holdout(6)}, "at least two splits"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(jf.InputError, match=message):
        jf.ridge_cv(**{"X": X, "y": Y, "cv": 3} | changes)


def test_a_grid_is_not_taken_for_an_alpha_per_target():
    with pytest.raises(jf.InputError, match="ridge_path or ridge_cv"):
        jf.ridge(X, Y, [1, 2])


def test_shape_mistakes_raise_while_tracing():
    with pytest.raises(jf.InputError, match="same length"):
        jax.jit(jf.least_squares)(X, Y[:5])
    with pytest.raises(jf.InputError, match="close over it"):
        jax.jit(lambda groups: jf.ridge_cv(X, Y, cv=2, groups=groups))(ROWS)
