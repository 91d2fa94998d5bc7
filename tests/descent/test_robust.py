"""Huber and quantile fits reach the optimum that independent solvers find."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import linprog, minimize
from sklearn.linear_model import HuberRegressor

import jaxfound as jf
from tests.reference import assert_close, compilations, eager, jitted, make_data

both_fits = pytest.mark.parametrize("fit", [jf.huber_regression, jf.quantile_regression])
TARGETS = {
    "plain": lambda rng, y: y,
    "heavy tails": lambda rng, y: y + rng.standard_cauchy(len(y)) ** 2,
    "ties": lambda rng, y: np.round(y / 2),
    "mostly zero": lambda rng, y: np.exp(y) * (rng.random(len(y)) < 0.3),
}


def pinball(residuals, q, weights):
    return weights @ np.maximum(q * residuals, (q - 1) * residuals)


@pytest.mark.parametrize("kind", TARGETS)
@given(
    seed=st.integers(0, 2**31),
    q=st.sampled_from([0.5, 0.1, 0.99]),
    spread=st.sampled_from([0, 1, 5]),
    fit_intercept=st.booleans(),
)
def test_quantiles_equal_the_linear_program_in_any_units(kind, seed, q, spread, fit_intercept):
    rng = np.random.default_rng(seed)
    X, y = make_data(rng, 150, 4)
    y, w = TARGETS[kind](rng, y), 10 ** rng.uniform(-spread, 0, 150)
    design = np.c_[X, np.full(150, fit_intercept)]
    dual = linprog(-y, A_eq=design.T, b_eq=np.zeros(5), bounds=np.c_[(q - 1) * w, q * w])
    least = pinball(y + design @ dual.eqlin.marginals, q, w)

    X = (X + 1e5 * fit_intercept) * 10 ** rng.uniform(-6, 6, 4)
    model = jf.quantile_regression(X, 1e-7 * y, q, sample_weight=w, fit_intercept=fit_intercept)
    assert pinball(y - 1e7 * model.predict(X), q, w) == pytest.approx(least, rel=1e-6)


@pytest.mark.parametrize("kind", [*TARGETS, "leverage", "rare column", "uneven weights"])
@pytest.mark.parametrize("q", [0.5, 0.02, 0.999])
def test_quantiles_of_many_rows_equal_the_linear_program(rng, kind, q):
    """Most rows are screened out here. The last three kinds make a sample mislead."""
    X, y = make_data(rng, 8000, 2)
    y, w = TARGETS.get(kind, TARGETS["plain"])(rng, y), np.ones(len(X))
    if kind == "leverage":
        X[:, 0] = rng.standard_cauchy(len(X))
        y = y * X[:, 0]
    elif kind == "rare column":
        X[:, 0] = np.arange(len(X)) < 3
        y[:3] += 100
    elif kind == "uneven weights":
        w = np.exp(3 * rng.normal(size=len(X)))
    design = np.c_[X, np.ones(len(X))]
    dual = linprog(-y, A_eq=design.T, b_eq=np.zeros(3), bounds=np.c_[(q - 1) * w, q * w])
    least = pinball(y + design @ dual.eqlin.marginals, q, w)
    model = jf.quantile_regression(X, y, q, sample_weight=w)
    assert pinball(y - model.predict(X), q, w) == pytest.approx(least, rel=1e-8)


@pytest.mark.parametrize("alpha", [0, 3000])
def test_screened_quantiles_equal_traced_ones_and_compile_nothing(rng, alpha):
    X, y = make_data(rng, 8001, 2)
    with compilations() as compiled:
        model = jf.quantile_regression(X, y, 0.3, alpha=alpha)
    assert not compiled
    assert_close(model.coef, jitted(jf.quantile_regression)(X, y, 0.3, alpha=alpha).coef, 1e-8)


@pytest.mark.parametrize("shape", [(30, 3), (8, 12)])
def test_penalised_quantiles_equal_the_dual_quadratic_program(rng, shape):
    X, y = make_data(rng, *shape)
    w = rng.uniform(0.5, 4, len(X))
    dual = minimize(
        lambda a: (((X.T @ a) ** 2).sum() / 10 - a @ y, X @ (X.T @ a) / 5 - y),
        np.zeros(len(X)),
        jac=True,
        bounds=np.c_[-0.7 * w, 0.3 * w],
        constraints={"type": "eq", "fun": np.sum},
        tol=1e-14,
    )
    model = jf.quantile_regression(X, y, 0.3, alpha=5, sample_weight=w)
    assert_close(model.coef, X.T @ dual.x / 5, 1e-5)


@pytest.mark.parametrize("mode", [eager, jitted])
@pytest.mark.parametrize("fit_intercept", [False, True])
def test_huber_equals_scikit_learns(rng, mode, fit_intercept):
    X, Y = make_data(rng, 200, 4, 2)
    Y[:9] += 40
    w, options = rng.uniform(0, 4, 200), {"epsilon": 1.5, "fit_intercept": fit_intercept}
    model = mode(jf.huber_regression)(X, Y, alpha=[0, 30], sample_weight=w, **options)
    for t, alpha in enumerate([0, 30]):
        peer = HuberRegressor(alpha=alpha, tol=1e-10, max_iter=1000, **options).fit(X, Y[:, t], w)
        actual = np.r_[model.coef[:, t], model.intercept[t], model.scale[t]]
        assert_close(actual, np.r_[peer.coef_, peer.intercept_, peer.scale_], 1e-4)


@pytest.mark.parametrize("kind", TARGETS)
@given(seed=st.integers(0, 2**31), alpha=st.sampled_from([0, 1]), spread=st.sampled_from([0, 9]))
def test_huber_meets_its_optimality_conditions(kind, seed, alpha, spread):
    rng = np.random.default_rng(seed)
    X, y = make_data(rng, 150, 4)
    y, w = TARGETS[kind](rng, y), 10 ** rng.uniform(-spread, 0, 150)
    X = (X + 1e3) * 10 ** rng.uniform(-4, 4, 4)
    model = jf.huber_regression(X, y, alpha=alpha, sample_weight=w)
    if model.scale < 1e-7:  # the objective is then 2ε Σ|e|, which is 4ε times the median's
        median = jf.quantile_regression(X, y, alpha=alpha / 2.7, sample_weight=w)
        np.testing.assert_allclose(model.predict(X), median.predict(X), atol=1e-5)
        return
    slopes, X = np.clip((y - model.predict(X)) / model.scale, -1.35, 1.35), X - X.mean(0)
    balance = ((w * slopes) @ X - alpha * model.coef) / (w @ abs(X))
    np.testing.assert_allclose(np.r_[balance, w @ slopes, w @ slopes**2 - w.sum()], 0, atol=1e-5)


@pytest.mark.parametrize("kind", TARGETS)
def test_both_of_hubers_methods_agree(rng, kind):
    """Concrete data try Newton's method first, and traced data use the interior-point method."""
    X, y = make_data(rng, 400, 4)
    X[:, 0], y = np.arange(400) < 6, TARGETS[kind](rng, y)
    newton, interior = (mode(jf.huber_regression)(X, y, alpha=0.1) for mode in (eager, jitted))
    np.testing.assert_allclose(newton.predict(X), interior.predict(X), atol=1e-5)


@both_fits
@pytest.mark.parametrize("mode", [eager, jitted])
def test_an_offset_column(rng, fit, mode):
    X = 1.8e9 + 60 * np.arange(30.0)[:, None]
    y = 0.01 * (X[:, 0] - 1.8e9) + 0.01 * rng.normal(size=30)
    y[7] += 50
    slope = mode(fit)(X, y).coef
    assert slope == pytest.approx([0.01], rel=0.01)
    assert slope == pytest.approx(fit(X - 1.8e9, y).coef, rel=1e-9)


@both_fits
@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("mode", [eager, jitted])
def test_a_scale_of_zero(fit, mode, dtype):
    X = np.arange(12, dtype=dtype)[:, None]
    Y = np.c_[0 * X, 2 * X + 1]
    Y[5, 1] = 500
    model = mode(fit)(X, Y)
    assert model.coef.dtype == dtype
    assert (model.status == jf.Status.OK).all()
    np.testing.assert_allclose(np.r_[model.intercept, model.coef[0]], [0, 1, 0, 2], atol=1e-4)


@both_fits
def test_the_size_of_an_outlier_does_not_matter(rng, fit):
    X, y = make_data(rng, 60, 3)
    near, far = (fit(X, np.r_[outlier, y[1:]]) for outlier in (1e3, 1e30))
    assert_close(far.coef, near.coef, 1e-7)


@both_fits
def test_weights_are_copies_of_rows(rng, x64, fit):
    X, y = make_data(rng, 40, 3)
    w = rng.integers(0, 4, 40)
    expected = fit(X.repeat(w, 0), y.repeat(w), alpha=2).coef
    X[w == 0], y[w == 0] = 1e300, 1e300
    assert_close(fit(X, y, alpha=2, sample_weight=w).coef, expected, 1e-7)
    assert_close(jax.jit(lambda w: fit(X, y, alpha=2, sample_weight=w).coef)(w), expected, 1e-7)


@both_fits
def test_a_duplicate_column_shares_its_coefficient(rng, fit):
    X, y = make_data(rng, 41, 2)
    first, second = fit(X, y).coef
    assert_close(fit(X[:, [0, 0, 1]], y).coef, [first / 2, first / 2, second], 1e-7)


def test_textbook_medians():
    assert jf.quantile_regression(np.zeros((5, 1)), [1, 2, 3, 4, 20]).intercept == pytest.approx(3)
    assert jf.quantile_regression(np.zeros((4, 1)), [1, 2, 3, 4]).intercept == pytest.approx(2.5)


def test_a_sweep_over_quantiles(rng):
    X, y = make_data(rng, 80, 2)
    sweep = jax.vmap(lambda q: jf.quantile_regression(X, y, q))(np.array([0.2, 1.5, 0.9]))
    assert sweep.status.tolist() == [jf.Status.OK, jf.Status.FAILED, jf.Status.OK]
    assert_close(sweep.coef[2], jf.quantile_regression(X, y, 0.9).coef, 1e-3)


@pytest.mark.parametrize(
    ("fit", "name"), [(jf.huber_regression, "epsilon"), (jf.quantile_regression, "q")]
)
def test_derivatives_equal_differences(rng, x64, fit, name):
    arguments = (
        *make_data(rng, 25, 2),
        np.array(9.0),
        rng.uniform(0.5, 2, 25),
        np.array(0.4 + (name != "q")),
    )

    def total(X, y, alpha, w, shape):
        model = fit(X, y, alpha=alpha, sample_weight=w, **{name: shape})
        return model.coef.sum() + model.intercept

    for k, gradient in enumerate(jax.grad(total, range(5))(*arguments)):
        change = 1e-4 * rng.normal(size=gradient.shape)
        up, down = (
            total(*arguments[:k], arguments[k] + h, *arguments[k + 1 :]) for h in (change, -change)
        )
        assert (gradient * change).sum() == pytest.approx((up - down) / 2, rel=1e-3, abs=1e-10)


@both_fits
def test_mistakes_are_named(rng, fit):
    X, y = make_data(rng, 9, 2)
    with pytest.raises(jf.InputError, match="one number"):
        fit(X, y, **{"q": 1} if fit is jf.quantile_regression else {"epsilon": -1})
    for value in np.nan, np.inf:
        with pytest.raises(jf.InputError, match=r"y has .* at row 0"):
            fit(X, np.r_[value, y[1:]])
    X[3, 1] = np.nan
    with pytest.raises(jf.InputError, match="X has NaN at row 3, column 1"):
        fit(X, y)


def test_overflow_in_the_sample_of_many_rows_is_named(rng):
    X, y = make_data(rng, 6000, 3)
    y[::50] = 1e300
    with pytest.raises(jf.NumericalError, match="rescale X and y"):
        jf.quantile_regression(X, y)


@pytest.mark.parametrize("mode", [eager, jitted])
def test_huber_converges_on_a_perfect_fit(rng, mode):
    X, y = np.repeat([[1, 3], [2, 1], [3, 3], [4, 1.0]], 4, 0), np.repeat([1, 2, 1, 2.0], 4)
    for row in range(16 if mode is eager else 3):
        w = np.where(np.arange(16) == row, rng.uniform(1, 20), 1)
        model = mode(jf.huber_regression)(X, y, alpha=1e-4, sample_weight=w)
        assert model.status == jf.Status.OK
        assert_close(model.predict(X), y, 1e-12)
