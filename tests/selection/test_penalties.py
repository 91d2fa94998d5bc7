"""Penalty factors, the differentiable error, bands and precomputed kernels."""

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import sparse
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import cross_val_predict

import jaxfound as jf
from tests import reference
from tests.reference import assert_close, eager, jitted, make_data

pytestmark = pytest.mark.filterwarnings("ignore::jaxfound.GridEdgeWarning")
both_forms = pytest.mark.parametrize("shape", [(24, 6), (12, 20)], ids=["tall", "wide"])
both_kinds = pytest.mark.parametrize("cv", [3, "loo"])
ALPHAS = [1e-3, 2, 1e7]


def splits_of(cv, n):
    return cv if cv == "loo" else reference.kfold(n, cv)


@both_forms
@both_kinds
@pytest.mark.parametrize(
    ("kind", "run"),
    [(kind, eager) for kind in ("positive", "free", "scaled", "units", "dummies", "lone")]
    + [("dummies", jitted)],
)
def test_penalty_factors(rng, shape, cv, kind, run):
    (X, Y), (N, D) = make_data(rng, *shape, 2), shape
    factors = 10 ** rng.uniform(-2, 2, D)
    factors[[1, 3, 4]] *= kind == "positive"
    options = {"penalty_factor": factors, "sample_weight": rng.uniform(1, 2, N)}
    if kind == "scaled":
        options |= {"standardize": True, "fit_intercept": False}
    elif kind == "units":
        X *= 10.0 ** rng.integers(-5, 5, D)
    elif kind == "dummies":  # dependent, and each is absent from one training set
        X[:, [1, 3, 4]] = np.eye(3)[np.arange(N) * 3 // N]
    elif kind == "lone":
        X[:, 1] = np.arange(N) == 2
    fit = run(jf.ridge_cv)(X, Y, ALPHAS, cv=cv, **options)
    expected = reference.cv_errors(X, Y, ALPHAS, splits_of(cv, N), **options)[0]
    np.testing.assert_allclose(fit.error, expected, 1e-8)
    sizes = X.std(0)[:, None]
    path = jf.ridge_path(X, Y, ALPHAS, **options)
    for alpha, on_path in zip(ALPHAS, path.coef, strict=True):
        coef, intercept = reference.ridge(X, Y, alpha, **options)
        model = jf.ridge(X, Y, alpha, **options)
        assert_close(model.coef * sizes, coef * sizes, 1e-8)
        assert_close(on_path * sizes, coef * sizes, 1e-8)
        assert_close(model.intercept, intercept, 1e-7)


@both_forms
def test_free_columns_count_as_degrees_of_freedom_and_leave_the_grid_alone(rng, shape):
    X, y = make_data(rng, *shape)
    factors = np.r_[0, 0, np.ones(shape[1] - 2)]
    path = jf.ridge_path(X * np.where(factors, 1, 1e6), y, penalty_factor=factors)
    assert path.degrees_of_freedom[-1] == pytest.approx(2, abs=0.01)
    assert path.alphas[-1] < 1e7
    named = jf.ridge(pd.DataFrame(X), y, 3, penalty_factor={1: 0, 0: 0})
    held = jf.ridge(sparse.csr_array(X), y, 3, penalty_factor=factors)
    for model in named, held:
        assert_close(model.coef, reference.ridge(X, y, 3, penalty_factor=factors)[0], 1e-9)


@pytest.mark.parametrize(
    ("factors", "message"),
    [([1], "each of 2 columns"), ([0, 0], "alpha=0"), ([1, -1], "negative"), ({"a": 1}, "'a'")],
)
def test_bad_factors(rng, factors, message):
    with pytest.raises(jf.InputError, match=message):
        jf.ridge(*make_data(rng, 9, 2), 1, penalty_factor=factors)


DESIGNS = {
    "tall": lambda rng: rng.normal(size=(18, 3)),
    "wide": lambda rng: rng.normal(size=(9, 14)),
    "balanced": lambda rng: np.tile(np.eye(3), (6, 1)),
    "orthogonal": lambda rng: np.linalg.qr(rng.normal(size=(14, 9)))[0].T,
}


@both_kinds
@pytest.mark.parametrize(
    ("design", "per_feature"), [(design, True) for design in DESIGNS] + [("balanced", False)]
)
def test_cv_error_matches_finite_differences(rng, x64, design, cv, per_feature):
    X = DESIGNS[design](rng)
    N, D = X.shape
    point = X, rng.normal(size=(N, 2)), np.full(D if per_feature else (), 0.7), np.ones(N)

    def exact(X, Y, alpha, w):
        factors = alpha + np.zeros(D)
        return reference.cv_errors(X, Y, [1], splits_of(cv, N), w, penalty_factor=factors)[0].mean()

    def error(X, Y, alpha, w):
        return jf.cv_error(X, Y, alpha, cv=cv, sample_weight=w)

    assert error(*point) == pytest.approx(exact(*point), 1e-10)
    gradients = jax.grad(error, range(4))(*point)
    changes, slopes = tuple(rng.normal(size=np.shape(a)) for a in point), []
    for k, change in enumerate(changes):
        ends = [exact(*point[:k], point[k] + h * change, *point[k + 1 :]) for h in (1e-6, -1e-6)]
        slopes.append((ends[0] - ends[1]) / 2e-6)
        assert (gradients[k] * change).sum() == pytest.approx(slopes[-1], 1e-5, 1e-8)
    if per_feature:
        assert jax.jvp(error, point, changes)[1] == pytest.approx(sum(slopes), 1e-5)


def test_cv_error_at_penalties_of_zero_and_near_it(rng, x64):
    (X, y), alpha = make_data(rng, 30, 3), np.array([0, 1e-12, 4])

    def exact(alpha):
        return reference.cv_errors(X, y, [1], reference.kfold(30, 5), penalty_factor=alpha)[0][0]

    value, slopes = jax.value_and_grad(lambda a: jf.cv_error(X, y, a))(alpha)
    assert [value, jf.cv_error(X, y, alpha)] == pytest.approx([exact(alpha)] * 2, 1e-9)
    assert_close(slopes, [(exact(alpha + 1e-6 * e) - exact(alpha)) / 1e-6 for e in np.eye(3)], 1e-4)
    assert np.isnan(jax.jit(lambda a: jf.cv_error(X, y, a))(-alpha))


def banded_data(rng, n, width, targets):
    """Target t depends on band t % 3 alone."""
    bands = np.repeat(["motion", "sound", "words"], width)
    X = rng.normal(size=(n, 3 * width))
    coef = rng.normal(size=(3 * width, targets)) / width**0.5
    coef *= np.arange(3 * width)[:, None] // width == np.arange(targets) % 3
    return X * np.repeat([1, 30, 0.1], width), X @ coef + 0.5 * rng.normal(size=(n, targets)), bands


@pytest.mark.parametrize(("n", "width"), [(90, 8), (75, 26)], ids=["tall", "wide"])
@pytest.mark.parametrize(("cv", "per_target"), [(3, True), (3, False), ("loo", True)])
def test_bands(rng, n, width, cv, per_target):
    X, Y, bands = banded_data(rng, n, width, 3)
    Y, w = Y if per_target else Y[:, :2], rng.uniform(1, 2, n)
    options = {"cv": cv, "sample_weight": w}
    fit = jf.banded_ridge_cv(X, Y, bands, per_target=per_target, **options)
    single = jf.ridge_cv(X, Y, per_target=per_target, **options).error
    single = single.min(0) if per_target else single[single.mean(1).argmin()]
    assert_close(fit.single_alpha_error, single, 1e-8)
    assert (fit.error <= single).all() if per_target else fit.error.mean() < single.mean()

    terms = fit.predict_bands(X)
    assert_close(sum(terms.values()) + fit.intercept, fit.predict(X), 1e-10)
    for t, band in zip(range(Y.shape[1]), fit.share, strict=False):
        factors = fit.penalties[:, t] if per_target else fit.penalties
        expected = jf.ridge_cv(X, Y[:, t], [1], penalty_factor=factors, **options)
        assert_close(fit.coef[:, t], expected.coef, 1e-7)
        assert_close(fit.fold_error[:, t], expected.fold_error[:, 0], 1e-7)
        covariance = np.cov(terms[band][:, t], expected.predict(X), aweights=w)
        assert fit.share[band][t] == pytest.approx(covariance[0, 1] / covariance[1, 1], 1e-6)
        assert fit.share[band][t] > 0.7


def test_shared_penalties_are_near_the_minimum_and_the_rows_are_read_once(rng, monkeypatch):
    from scipy.optimize import minimize

    from jaxfound._linalg.moments import accumulate

    X, Y, bands = banded_data(rng, 6000, 10, 3)
    y, passes, read = Y @ [1, 0.05, 0], [], accumulate.accumulate_with_blas
    monkeypatch.setattr(accumulate, "accumulate_with_blas", lambda *a: passes.append(1) or read(*a))
    fit = jf.banded_ridge_cv(X, y, bands)
    assert len(passes) == 1
    start = np.log(list(fit.alpha.values()))
    best = minimize(
        lambda a: jf.cv_error(X, y, np.exp(a).repeat(10)),
        start,
        method="Nelder-Mead",
        bounds=[(-30, 60)] * 3,
    )
    assert fit.error < best.fun * (1 + 3e-4)


@both_kinds
@pytest.mark.parametrize(("columns", "run"), [(3, eager), (30, eager), (30, jitted)])
@pytest.mark.parametrize("alphas", [[0.01, 5], [0, 5]])
def test_a_linear_kernel_gives_ridge(rng, cv, columns, run, alphas):
    (X, Y), w = make_data(rng, 18, columns, 2), rng.integers(1, 4, 18)
    options = {"cv": cv, "sample_weight": w, "per_target": True}
    fit = run(jf.kernel_ridge_cv)(X @ X.T, Y, alphas, **options)
    expected = reference.cv_errors(X, Y, alphas, splits_of(cv, 18), w)[0]
    np.testing.assert_allclose(fit.error, expected, 1e-8)
    assert_close(
        fit.predict((X + 1) @ X.T), jf.ridge(X, Y, fit.alpha, sample_weight=w).predict(X + 1), 1e-8
    )


@pytest.mark.parametrize(("dtype", "tolerance"), [("f8", 1e-7), ("f4", 1e-3)])
def test_a_gaussian_kernel_with_the_default_grid(rng, dtype, tolerance):
    X = rng.uniform(-2, 2, (150, 1))
    K, y = (
        rbf_kernel(X).astype(dtype),
        (np.sin(2 * X[:, 0]) + 0.1 * rng.normal(size=150)).astype(dtype),
    )
    fit = jf.kernel_ridge_cv(K, y, fit_intercept=False, return_predictions=True)
    peer, K, y = KernelRidge(float(fit.alpha), kernel="precomputed"), K.astype("f8"), y.astype("f8")
    assert fit.error.min() < 0.015
    assert_close(fit.predictions, cross_val_predict(peer, K, y), tolerance)
    assert_close(fit.coef, peer.fit(K, y).dual_coef_, tolerance)


def test_what_is_no_kernel_is_refused(rng):
    X, y = make_data(rng, 12, 3)
    K = X @ X.T
    for matrix, message in [
        (X, "square"),
        (K + 1e-4 * np.triu(K), "not symmetric"),
        (K - 1e-4 * np.eye(12), "not positive semi-definite"),
        (np.eye(12) - 0.5, "not positive semi-definite"),
        (K * np.nan, "kernel_matrix has NaN"),
    ]:
        with pytest.raises(jf.InputError, match=message):
            jf.kernel_ridge_cv(matrix, y)
    with pytest.raises(jf.NumericalError, match="below the rounding threshold"):
        jf.kernel_ridge_cv(K, y, [1e-18, 1])


def test_a_weak_band_among_many_is_found():
    rng = np.random.default_rng(9)
    X, bands = rng.normal(size=(100, 150)), np.arange(150) // 15
    y = 0.18 * X[:, :15].sum(1) + rng.normal(size=100)
    options = {"per_target": True, "candidates": 12}
    thorough = jf.banded_ridge_cv(X, y, bands, np.geomspace(1, 1e6, 60), **options)
    assert jf.banded_ridge_cv(X, y, bands, **options).error < 1.01 * thorough.error


def test_shares_without_an_intercept_ignore_the_means(rng):
    X = rng.normal(size=(200, 2)) + [30, 0]  # noqa: RUF005
    fit = jf.banded_ridge_cv(X, X @ [0.1, 3], [0, 1], [1e-3], fit_intercept=False)
    assert fit.share[1] == pytest.approx(1, abs=0.01)
