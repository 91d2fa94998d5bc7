"""Batches of targets, factored coefficients, and problems that are too large."""

import tracemalloc

import chex
import numpy as np
import pytest

import jaxfound as jf
from jaxfound._backend.concrete import NumpyBackend
from jaxfound._models.ridge import fits
from tests.reference import assert_close, make_data

ALPHAS = np.logspace(-1, 9, 11)


def in_small_batches(monkeypatch):
    monkeypatch.setattr(NumpyBackend, "get_batch_bytes", lambda _: 64 * 300)


@pytest.mark.filterwarnings("ignore::jaxfound.GridEdgeWarning")
@pytest.mark.parametrize("columns", [6, 50])
@pytest.mark.parametrize(
    "options",
    [
        {"alphas": ALPHAS, "per_target": True, "return_predictions": True},
        {"scoring": "correlation", "standardize": True, "rule": "one_se"},
        {"cv": "loo", "per_target": True, "sample_weight": np.arange(30) % 3},
        {"alphas": [0, 1], "scoring": "r2"},
    ],
)
def test_batches_change_nothing(rng, monkeypatch, capsys, columns, options):
    X, Y = make_data(rng, 30, columns, 71)
    X[:, 1], X[1], Y[:, 50] = X[:, 0], X[0], X[:, 2] + 1e-3 * Y[:, 50]
    expected = jf.ridge_cv(X, Y, **options)
    in_small_batches(monkeypatch)
    actual = jf.ridge_cv(X, Y, progress=True, **options)
    assert "71/71" in capsys.readouterr().err
    chex.assert_trees_all_close(actual, expected, rtol=1e-6, atol=1e-9)
    alphas = rng.uniform(1, 2, 71)
    assert_close(jf.ridge(X, Y, alphas).coef[:, 70], jf.ridge(X, Y[:, 70], alphas[70]).coef, 1e-9)


def test_a_missing_value_in_a_late_batch_is_located(rng, monkeypatch):
    X, Y = make_data(rng, 30, 50, 71)
    Y[3, 66] = np.nan
    in_small_batches(monkeypatch)
    with pytest.raises(jf.InputError, match="y has NaN at row 3, column 66"):
        jf.ridge_cv(X, Y)


def test_memory_does_not_grow_with_folds_times_alphas_times_targets(rng, monkeypatch):
    X, Y = make_data(rng, 300, 400, 20_000, np.float32)
    monkeypatch.setattr(NumpyBackend, "get_batch_bytes", lambda _: 2**25)
    tracemalloc.start()
    jf.ridge_cv(X, Y, np.logspace(2, 9, 20), cv=6, per_target=True, progress=False)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 6 * Y.nbytes


@pytest.mark.parametrize("batched", [False, True])
@pytest.mark.parametrize("alphas", [[0.5], [0]])
def test_huge_coefficients_stay_factored(rng, monkeypatch, batched, alphas):
    X, Y = make_data(rng, 10, 90, 80)
    X[1] = X[0]
    expected = jf.ridge(X, Y, alphas, standardize=True)
    monkeypatch.setattr(fits, "_MAX_DENSE_COEFFICIENTS", 1000)
    if batched:
        in_small_batches(monkeypatch)
    for fit in jf.ridge, jf.ridge_cv:
        given = X.copy()
        actual = fit(given, Y, alphas, standardize=True)
        given[:] = 0
        assert isinstance(actual.coef, jf.Factored)
        assert_close(actual.predict(X + 1), expected.predict(X + 1), 1e-9)
        assert_close(np.asarray(actual.coef), expected.coef, 1e-9)
        for index in np.s_[:, 3], np.s_[5:9, [1, 2]], 7:
            assert_close(actual.coef[index], expected.coef[index], 1e-9)


@pytest.mark.parametrize("shape", [(10**6, 10**5 * 3), (10**5 * 3, 10**6)])
@pytest.mark.parametrize("fit", [jf.least_squares, jf.ridge_cv, jf.moments])
def test_a_gram_matrix_that_cannot_fit_is_refused(shape, fit):
    with pytest.raises(jf.InputError, match=r"would take [\d,]+ GB.*use fewer"):
        fit(np.broadcast_to(1.0, shape), np.ones(shape[0]))


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-3), ("f8", 1e-8)])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_many_alphas_on_wide_data_match_refits(rng, dtype, tolerance, fit_intercept):
    """Large enough for the alphas to share their products."""
    (X, Y), w, alphas = make_data(rng, 240, 300, 3), rng.uniform(1, 2, 240), np.logspace(1, 12, 23)
    folds, options = np.arange(240) // 40, {"sample_weight": w, "fit_intercept": fit_intercept}
    X, Y = X.astype(dtype), Y.astype(dtype)
    predicted = np.empty((23, 240, 3))
    for k in range(6):
        train, test = folds != k, folds == k
        x, y = (np.average(a[train], 0, w[train]) * fit_intercept for a in (X, Y))
        Z = X[train] - x
        for row, alpha in zip(predicted, alphas, strict=True):
            dual = np.linalg.solve(Z @ Z.T + np.diag(alpha / w[train]), Y[train] - y)
            row[test] = y + (X[test] - x) @ (Z.T @ dual)
    fit = jf.ridge_cv(X, Y, alphas, cv=folds, scoring="correlation", **options)
    np.testing.assert_allclose(fit.error, np.average((predicted - Y) ** 2, 1, w), tolerance)
    covariances = np.array(
        [[np.cov(p[:, t], Y[:, t], aweights=w) for t in range(3)] for p in predicted]
    )
    expected = covariances[..., 0, 1] / np.sqrt(covariances[..., 0, 0] * covariances[..., 1, 1])
    np.testing.assert_allclose(fit.score, expected, atol=tolerance)
    assert fit.coef.dtype == dtype
