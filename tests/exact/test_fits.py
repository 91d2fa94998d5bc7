import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxfound as jf
from tests import reference
from tests.reference import assert_close, make_data


def test_textbook_values():
    model = jf.least_squares([[-1], [1], [-1]], [2, -1, 1.5])
    assert model.intercept == pytest.approx(0.375, rel=1e-15)
    assert model.coef == pytest.approx([-1.375], rel=1e-15)
    assert model.status == jf.Status.OK


@given(
    seed=st.integers(0, 2**31),
    shape=st.sampled_from([(30, 4), (7, 6), (6, 6), (5, 12), (1, 3), (2, 1)]),
    targets=st.sampled_from([None, 3]),
    alpha=st.sampled_from([0, 1e-9, 0.3, 1e6]),
    weighted=st.booleans(),
    fit_intercept=st.booleans(),
    standardize=st.booleans(),
    dtype=st.sampled_from([np.float64, np.float32]),
)
def test_ridge_and_path_equal_the_reference(
    seed, shape, targets, alpha, weighted, fit_intercept, standardize, dtype
):
    rng = np.random.default_rng(seed)
    X, y = make_data(rng, *shape, targets, dtype)
    weights = np.r_[1.5, rng.choice([0, 0.2, 1, 3], len(X) - 1)] if weighted else None
    options = {"sample_weight": weights, "fit_intercept": fit_intercept, "standardize": standardize}
    coef, intercept = reference.ridge(X, y, alpha, **options)
    tolerance = 1e-8 if dtype is np.float64 else 1e-3

    model, path = jf.ridge(X, y, alpha, **options), jf.ridge_path(X, y, [5.0, alpha], **options)
    assert model.coef.dtype == path.coef.dtype == dtype
    for got_coef, got_intercept in (model.coef, model.intercept), (path.coef[1], path.intercept[1]):
        assert_close(got_coef, coef, tolerance)
        np.testing.assert_allclose(got_intercept, intercept, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("shape", [(40, 5), (6, 15)])
def test_an_alpha_per_target(rng, shape):
    X, Y = make_data(rng, *shape, 3)
    model = jf.ridge(X, Y, [0, 1, 50])
    for t, alpha in enumerate([0, 1, 50]):
        coef, intercept = reference.ridge(X, Y[:, t], alpha)
        assert_close(model.coef[:, t], coef, 1e-10)
        assert_close(model.intercept[t], intercept, 1e-10)


@pytest.mark.parametrize("targets", [None, 2])
@pytest.mark.parametrize("shape", [(40, 5), (6, 15)])
def test_path_predictions_and_degrees_of_freedom(rng, shape, targets):
    X, y = make_data(rng, *shape, targets)
    alphas = np.array([10, 0, 0.1])
    path = jf.ridge_path(X, y, alphas)
    np.testing.assert_array_equal(path.alphas, alphas)
    assert_close(path.predict(X), np.stack([jf.ridge(X, y, a).predict(X) for a in alphas]), 1e-10)
    squares = np.linalg.svd(X - X.mean(0), compute_uv=False)[:5, None] ** 2
    assert_close(path.degrees_of_freedom, (squares / (squares + alphas)).sum(0), 1e-10)


def test_the_default_path_runs_from_least_squares_to_nothing(rng):
    X, y = make_data(rng, 40, 5)
    path, unpenalised = jf.ridge_path(1e-7 * X, y), jf.least_squares(1e-7 * X, y).coef
    assert_close(path.coef[0], unpenalised, 1e-3)
    assert abs(path.coef[-1]).max() < 1e-3 * abs(unpenalised).max()


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("weighted", [False, True])
def test_many_blocks_of_rows(rng, order, weighted):
    X, Y = make_data(rng, 60_001, 30, 2)
    X = np.asarray(X + np.linspace(0, 5, len(X))[:, None], order=order)
    weights = rng.uniform(size=len(X)) * (np.arange(len(X)) > 9000) if weighted else None
    roots = np.sqrt(weights if weighted else np.ones(len(X)))[:, None]
    expected = np.linalg.lstsq(roots * np.c_[X, np.ones(len(X))], roots * Y)[0]
    model = jf.least_squares(X, Y, sample_weight=weights)
    assert_close(np.vstack([model.coef, model.intercept]), expected, 1e-10)

    doubled = jf.least_squares(np.c_[X, X[:, 0]], Y, sample_weight=weights)
    assert_close(doubled.coef, np.vstack([expected[0] / 2, expected[1:-1], expected[0] / 2]), 1e-10)
