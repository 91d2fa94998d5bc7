"""The same answers as scikit-learn's estimators, in the same shapes, inside its tools."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn import linear_model as theirs
from sklearn import metrics
from sklearn import model_selection as selection
from sklearn.base import clone
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import jaxfound as jf
from jaxfound import sklearn as ours
from tests import reference
from tests.reference import assert_close, make_data

pytestmark = pytest.mark.filterwarnings("ignore::jaxfound.GridEdgeWarning")
ALPHAS = [0.1, 3, 30, 300]


def both(name, X, y, weights=None, **options):
    return [getattr(m, name)(**options).fit(X, y, sample_weight=weights) for m in (ours, theirs)]


def make_labels(rng, n, classes):
    X = rng.normal(size=(n, 8))
    scores = X[:, :classes] + rng.normal(size=(n, classes)) + np.arange(classes) / 2
    return X, np.array(["ant", "bee", "cat", "dog"])[scores.argmax(1)]


@pytest.mark.parametrize("targets", [None, 1, 3])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LinearRegression", {}),
        ("Ridge", {"alpha": 2}),
        ("RidgeCV", {"alphas": ALPHAS, "store_cv_results": True}),
        ("RidgeCV", {"alphas": ALPHAS, "alpha_per_target": True}),
        ("RidgeCV", {"alphas": ALPHAS, "scoring": "neg_median_absolute_error"}),
        ("RidgeCV", {"alphas": ALPHAS, "scoring": "explained_variance", "alpha_per_target": True}),
        ("RidgeCV", {"alphas": ALPHAS, "cv": 4, "scoring": "neg_mean_squared_error"}),
    ],
)
def test_regressors_agree(rng, name, options, targets):
    X, y = make_data(rng, 40, 6, targets)
    if targets != 3 and options.get("scoring") == "explained_variance":
        options = options | {"alpha_per_target": False}
    actual, expected = both(name, X, y, **options)
    for attribute in "coef_", "intercept_", "alpha_", "best_score_", "cv_results_":
        if hasattr(expected, attribute):
            assert_close(getattr(actual, attribute), getattr(expected, attribute), 1e-9)
    assert_close(actual.predict(X), expected.predict(X), 1e-9)


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "tolerance"),
    [
        ("HuberRegressor", {"alpha": 5, "tol": 1e-10, "max_iter": 1000}, 1e-4),
        ("QuantileRegressor", {"alpha": 0, "quantile": 0.3}, 1e-7),
        ("QuantileRegressor", {"alpha": 0.08, "quantile": 0.7}, 1e-7),
        ("QuantileRegressor", {"alpha": 0.08, "fit_intercept": False}, 1e-7),
    ],
)
def test_robust_regressors_agree(rng, name, options, tolerance, weighted):
    X, y = make_data(rng, 81, 5)
    actual, expected = both(name, X, y, rng.uniform(1, 3, 81) if weighted else None, **options)
    assert_close(actual.coef_, expected.coef_, tolerance)
    assert_close(actual.predict(X), expected.predict(X), tolerance)
    assert ((actual.coef_ == 0) == (expected.coef_ == 0)).all()
    if name == "HuberRegressor":
        assert (actual.outliers_ == expected.outliers_).all()


@pytest.mark.parametrize("loss", ["squared_error", "huber"])
def test_sgd_has_the_same_objective(rng, loss):
    X, y = make_data(rng, 100, 3)
    options = {"alpha": 0.3, "epsilon": 1.0, "random_state": 0}
    steps = {"eta0": 0.1, "power_t": 0.6, "max_iter": 10_000, "tol": None}
    expected = theirs.SGDRegressor(loss, **options, **steps | {"max_iter": 50_000}).fit(X, y)
    for actual in ours.SGDRegressor(loss, **options), ours.SGDRegressor(loss, **options, **steps):
        assert_close(actual.fit(X, y).coef_, expected.coef_, 5e-3)
        assert_close(actual.intercept_, expected.intercept_, 5e-3)


def test_partial_fit_is_the_fit_of_all_rows_so_far(rng):
    (X, y), model = make_data(rng, 60, 8), ours.Ridge(0.5)
    X *= 1e5  # the first rows alone would be too ill-conditioned
    for rows in np.split(np.arange(60), [1, 4, 30]):
        model.partial_fit(X[rows], y[rows])
    continued = ours.Ridge(0.5).fit(X[:20], y[:20]).partial_fit(X[20:], y[20:])
    for each in pickle.loads(pickle.dumps(model)), continued:
        assert_close(each.coef_, reference.ridge(X, y, 0.5)[0], 1e-9)
        assert_close(each.predict(X), jf.ridge(X, y, 0.5).predict(X), 1e-9)
    assert_close(model.fit(X[:5], y[:5]).coef_, reference.ridge(X[:5], y[:5], 0.5)[0], 1e-9)
    with pytest.raises(jf.InputError, match="partial_fit for every batch"):
        model.partial_fit(X, y)


def test_penalty_factors_and_bands_reach_the_functions(rng):
    (X, y), factors = make_data(rng, 40, 3), [0, 1, 50]
    expected = reference.ridge(X, y, 3, penalty_factor=factors)[0]
    for model in ours.Ridge(3, penalty_factor=factors), ours.RidgeCV([3], penalty_factor=factors):
        assert_close(model.fit(X, y).coef_, expected, 1e-9)
    model = ours.BandedRidgeCV(["a", "b", "b"]).fit(X, y)
    penalties = [model.alpha_[band] for band in "abb"]
    assert_close(model.coef_, reference.ridge(X, y, 1, penalty_factor=penalties)[0], 1e-8)


def test_options_that_would_change_the_answer_are_refused(rng):
    for model in ours.Ridge(positive=True), ours.SGDRegressor(penalty="l1"):
        with pytest.raises(jf.InputError, match=r"sign constraints|penalty must be"):
            model.fit(*make_data(rng, 10, 2))


GROUPS = np.arange(36) % 6


@pytest.mark.parametrize(
    ("cv", "groups", "splits"),
    [
        (None, None, reference.leave_one_out(36)),
        (None, GROUPS, reference.folds_of(GROUPS)),
        (3, None, reference.kfold(36, 3)),
        (selection.LeaveOneGroupOut(), GROUPS, reference.folds_of(GROUPS)),
        (selection.TimeSeriesSplit(3), None, list(selection.TimeSeriesSplit(3).split(GROUPS))),
    ],
)
def test_an_alpha_per_target_and_the_curves_with_every_cv(rng, cv, groups, splits):
    X, Y = make_data(rng, 36, 5, 3)
    model = ours.RidgeCV(ALPHAS, cv=cv, alpha_per_target=True, store_cv_results=True)
    model.fit(X, Y, groups=groups)
    error, folds = reference.cv_errors(X, Y, ALPHAS, splits)
    assert_close(model.cv_results_, folds.swapaxes(1, 2), 1e-9)
    assert model.alpha_.tolist() == np.array(ALPHAS)[error.argmin(0)].tolist()


@pytest.mark.parametrize("asks", ["splitter", "estimator"])
def test_groups_and_weights_are_routed(rng, asks):
    (X, y), weights = make_data(rng, 36, 5), rng.uniform(1, 2, 36)
    with sklearn.config_context(enable_metadata_routing=True):
        ridge = ours.RidgeCV(ALPHAS, cv=selection.GroupKFold(3) if asks == "splitter" else 3)
        ridge.set_fit_request(sample_weight=True).set_score_request(sample_weight=False)
        if asks == "estimator":
            ridge.set_fit_request(groups=True)
        pipeline = make_pipeline(StandardScaler().set_fit_request(sample_weight=False), ridge)
        found = selection.cross_validate(
            pipeline,
            X,
            y,
            cv=selection.GroupKFold(2),
            params={"groups": GROUPS, "sample_weight": weights},
            return_estimator=True,
            return_indices=True,
        )
    train = found["indices"]["train"][0]
    scaled, splits = StandardScaler().fit_transform(X[train]), reference.folds_of(GROUPS[train])
    expected = reference.cv_errors(scaled, y[train], ALPHAS, splits, weights[train])[0]
    assert_close(found["estimator"][0][-1].result_.error, expected, 1e-9)


def test_grid_search_clone_and_pickle(rng):
    X, y = make_data(rng, 40, 4)
    X = pd.DataFrame(X, columns=list("abcd"))
    actual, expected = (
        selection.GridSearchCV(
            make_pipeline(StandardScaler(), module.Ridge()), {"ridge__alpha": ALPHAS}
        ).fit(X, y)
        for module in (ours, theirs)
    )
    assert_close(
        actual.cv_results_["mean_test_score"], expected.cv_results_["mean_test_score"], 1e-10
    )
    model = pickle.loads(pickle.dumps(clone(ours.RidgeCV(None)).fit(X, y)))
    assert_close(model.predict(X), jf.ridge_cv(X, y, cv="loo").predict(X), 1e-12)
    assert list(model.feature_names_in_) == list(model.result_.named_coef) == list("abcd")
    with pytest.raises(ValueError, match="same order"):
        model.predict(X[list("bacd")])


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("class_weight", [None, "balanced", {"ant": 3}])
def test_the_classifier_agrees(rng, classes, class_weight):
    X, y = make_labels(rng, 90, classes)
    actual, expected = both("RidgeClassifierCV", X, y, alphas=[7.0], class_weight=class_weight)
    assert_close(actual.coef_, expected.coef_, 1e-9)
    assert_close(actual.decision_function(X), expected.decision_function(X), 1e-9)
    assert (actual.predict(X) == expected.predict(X)).all()


@pytest.mark.parametrize("classes", [2, 4])
@pytest.mark.parametrize("scoring", [None, "balanced_accuracy"])
def test_the_classifier_scores_stratified_refits(rng, classes, scoring):
    X, y = make_labels(rng, 90, classes)
    X, y = X[np.argsort(y)], np.sort(y)  # folds in row order would lack classes
    model = ours.RidgeClassifierCV(ALPHAS, cv=3, scoring=scoring).fit(X, y)
    metric = metrics.balanced_accuracy_score if scoring else metrics.accuracy_score
    refits = (selection.cross_val_predict(theirs.RidgeClassifier(a), X, y, cv=3) for a in ALPHAS)
    scores = [metric(y, predicted) for predicted in refits]
    assert model.best_score_ == pytest.approx(max(scores))
    assert scores[ALPHAS.index(model.alpha_)] == max(scores)


@pytest.mark.parametrize("cv", [None, 5])
@pytest.mark.parametrize("columns", [20, 600])
def test_random_labels_score_at_chance(rng, cv, columns):
    X, y = rng.normal(size=(400, columns)).astype("f4"), rng.integers(0, 4, 400)
    model = ours.RidgeClassifierCV(None, cv=cv, scoring="balanced_accuracy").fit(X, y)
    assert model.coef_.dtype == np.float32
    assert abs(model.best_score_ - 0.25) < 0.07


def test_labels_that_scikit_learn_does_not_track(rng):
    X, Y = make_data(rng, 30, 3, 2)
    X, Y = pd.DataFrame(X, columns=[2019, 2020, 2021]), pd.DataFrame(Y, columns=["u", "v"])
    model = ours.Ridge(pd.Series({"v": 1e9, "u": 0})).fit(X, Y, sample_weight=2.0)
    assert abs(model.coef_[1]).max() < 1e-6 < abs(model.coef_[0]).min()
    assert model.score(X.iloc[:, ::-1], Y[["v", "u"]]) == model.score(X, Y)
    assert jf.losses.mse(model.result_, X, Y[["v", "u"]]) == jf.losses.mse(model.result_, X, Y)
    with pytest.raises(jf.InputError, match="different indexes"):
        model.score(X, Y[::-1])


def test_a_score_keeps_its_positive_class(rng):
    X, y = make_labels(rng, 90, 2)
    y = 1 + (y == "bee")
    predicted = selection.cross_val_predict(theirs.RidgeClassifier(3), X, y, cv=3)
    model = ours.RidgeClassifierCV([3], cv=3, scoring="recall").fit(X, y)
    assert model.best_score_ == pytest.approx(metrics.recall_score(y, predicted))


def test_partial_fit_after_float32_and_before_enough_rows(rng):
    X, y = make_data(rng, 60, 4)
    model = ours.Ridge(0).fit(X[:30].astype("f4"), y[:30].astype("f4")).partial_fit(X[30:], y[30:])
    assert_close(model.coef_, reference.ridge(X, y, 0)[0], 1e-4)
    early = ours.Ridge(0).partial_fit(X[:2], y[:2])
    assert "Ridge" in early._repr_html_()
    with pytest.raises(jf.NumericalError):
        early.predict(X)
