"""`nested_cv` equals running the selection by hand on each training set."""

import jax
import numpy as np
import pytest
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score

import jaxfound as jf
from jaxfound._data.folds import shuffle_indices
from tests import reference
from tests.reference import assert_close, jitted, make_data

pytestmark = pytest.mark.filterwarnings("ignore::jaxfound.GridEdgeWarning")
ALPHAS = np.array([100, 0.01, 1, 10, 1e4])


def by_hand(X, Y, alphas, splits, inner, weights, groups=None, **options):
    """Each split's choice and squared error, and the held-out predictions."""
    choices, squares, predictions = [], [], np.full(Y.shape, np.nan)
    for train, test in splits:
        cv = inner[train] if isinstance(inner, np.ndarray) else inner
        rows = {
            "sample_weight": weights[train],
            "groups": None if groups is None else groups[train],
        }
        fit = jf.ridge_cv(X[train], Y[train], alphas, cv=cv, **rows, **options)
        predictions[test] = fit.predict(X[test])
        choices.append(fit.alpha)
        squares.append(weights[test] @ (Y[test] - predictions[test]) ** 2)
    totals = np.array([weights[test].sum() for _, test in splits])
    return np.array(choices), np.array(squares) / totals[:, None], totals, predictions


@pytest.mark.parametrize("shape", [(100, 6), (30, 45)])
def test_equals_scikit_learn(rng, shape):
    X, y = make_data(rng, *shape)
    search = GridSearchCV(Ridge(), {"alpha": ALPHAS}, cv=4, scoring="neg_mean_squared_error")
    expected = -cross_val_score(search, X, y, cv=KFold(5), scoring="neg_mean_squared_error")
    result = jf.nested_cv(X, y, ALPHAS, inner_cv=4)
    assert_close(result.fold_error, expected, 1e-9)
    assert_close(result.error, expected.mean(), 1e-9)
    assert_close(result.standard_error, expected.std(ddof=1) / 5**0.5, 1e-9)
    assert result.alpha.shape == (5,)


@pytest.mark.parametrize(
    "kind", ["rows", "groups", "labels", "loo", "splitter", "time", "shuffled"]
)
@pytest.mark.parametrize("shape", [(63, 5), (41, 50)])
@pytest.mark.parametrize("alphas", [ALPHAS, None], ids=["given", "default"])
def test_every_kind_of_split(rng, kind, shape, alphas):
    (X, Y), N, key = make_data(rng, *shape, 3), shape[0], jax.random.key(1)
    Y[:, 0], w = rng.normal(size=N), np.r_[0, rng.uniform(0.2, 3, N - 1)]
    Y[0], groups = 1e9, rng.integers(0, 12, N) if kind == "groups" else None
    inner = {"labels": np.arange(N) % 3, "loo": "loo", "splitter": KFold(4)}.get(kind, 3)
    outer = {"cv": 4, "groups": groups}
    splits = reference.kfold(N, 4) if groups is None else jf.splits.group_kfold(groups, 4)
    if kind == "time":
        splits = outer["cv"] = jf.splits.forward_in_time(N, 2, gap=2)
    if kind == "shuffled":
        outer["key"], order = key, shuffle_indices(N, key)
        splits = [(order[train], order[test]) for train, test in splits]
    options = {"per_target": True, "standardize": kind == "rows"}
    result = jf.nested_cv(
        X, Y, alphas, inner_cv=inner, sample_weight=w, return_predictions=True, **outer, **options
    )
    choices, errors, totals, predictions = by_hand(
        X, Y, alphas, splits, inner, w, groups, **options
    )
    np.testing.assert_allclose(result.alpha, choices, rtol=1e-7)
    assert_close(result.fold_error, errors, 1e-8)
    assert_close(result.error, totals @ errors / totals.sum(), 1e-8)
    np.testing.assert_allclose(result.predictions, predictions, atol=1e-8)


@pytest.mark.parametrize("scoring", ["r2", "correlation"])
def test_scores_choose_and_are_reported(rng, scoring):
    (X, Y), options = make_data(rng, 80, 6, 2), {"scoring": scoring, "rule": "one_se"}
    result = jf.nested_cv(X, Y, ALPHAS, **options)
    choices, _, _, fitted = by_hand(X, Y, ALPHAS, reference.kfold(80, 5), 5, np.ones(80), **options)
    expected = 1 - ((Y - fitted) ** 2).mean(0) / Y.var(0)
    if scoring == "correlation":
        expected = np.diagonal(np.corrcoef(Y.T, fitted.T), 2)
    np.testing.assert_array_equal(result.alpha, choices)
    assert_close(result.score, expected, 1e-9)


@pytest.mark.parametrize("kind", ["offset", "close fit", "units", "float32", "many groups"])
def test_hard_data(rng, kind):
    X, y = make_data(rng, 3000 if kind == "many groups" else 60, 4)
    groups = rng.integers(0, 2000, 3000) if kind == "many groups" else None
    if kind == "close fit":
        y = X.sum(1) + 1e-5 * y[::-1]
    X = {"offset": X + 1e11, "units": X * [1e-7, 1, 1e7, 1], "float32": X + 99 * X[:, :1]}.get(
        kind, X
    )
    X, y = (a.astype("f4" if kind == "float32" else "f8") for a in (X, y))
    splits = reference.kfold(60, 6) if groups is None else jf.splits.group_kfold(groups, 6)
    result = jf.nested_cv(X, y, [0.0], cv=6, groups=groups)
    expected = reference.cv_errors(X, y, [0], splits)[0][0]
    assert_close(result.error, expected, 1e-3 if kind == "float32" else 1e-8)


def test_it_is_honest_where_the_inner_error_is_not(rng):
    X, Y = rng.normal(size=(40, 10)), rng.normal(size=(40, 500))
    inner = jf.ridge_cv(X, Y, per_target=True).error.min(0).mean()
    assert inner < 1.02 < jf.nested_cv(X, Y, per_target=True).error.mean()


def test_under_jit(rng):
    X, y = make_data(rng, 30, 3)
    actual, expected = (
        f(X, y, ALPHAS, cv=2, inner_cv=3) for f in (jitted(jf.nested_cv), jf.nested_cv)
    )
    assert_close(actual.fold_error, expected.fold_error, 1e-9)


def test_mistakes_are_named(rng):
    X, y = make_data(rng, 20, 2)
    with pytest.raises(jf.InputError, match=r"inner_cv.*5 folds from 4 groups"):
        jf.nested_cv(X, y, groups=np.arange(20) % 5)
    with pytest.raises(jf.InputError, match="a label for each row"):
        jf.nested_cv(X, y, inner_cv=jf.splits.kfold(16))
    with pytest.raises(jf.InputError, match="Copies of a row"):
        jf.nested_cv(X, y, cv=jf.splits.bootstrap(20, 3, key=jax.random.key(0)))
    X[1, 1] = np.nan
    with pytest.raises(jf.InputError, match="row 1, column 1"):
        jf.nested_cv(X, y)


def test_a_callers_own_inner_splitter_sees_the_features(rng):
    class BySign:
        def split(self, X, y, groups):
            yield X[:, 0] > np.median(X[:, 0]), X[:, 0] <= np.median(X[:, 0])

    (X, y), grid = make_data(rng, 60, 20), np.geomspace(0.01, 100, 30)
    expected = by_hand(X, y, grid, reference.kfold(60, 3), BySign(), np.ones(60))[0]
    np.testing.assert_array_equal(jf.nested_cv(X, y, grid, cv=3, inner_cv=BySign()).alpha, expected)
