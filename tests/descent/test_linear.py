"""`gradient_descent` and `sgd`."""

import functools
import re

import jax
import numpy as np
import optax
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import jaxfound as jf
from tests import reference
from tests.reference import assert_close, make_data


def sgd(X, y, seed=0, **options):
    return jf.sgd(X, y, key=jax.random.key(seed), **options)


both_methods = pytest.mark.parametrize("fit", [jf.gradient_descent, sgd])


def joined(model):
    return np.c_[np.atleast_2d(model.intercept).T, np.atleast_2d(model.coef)].squeeze()


@both_methods
@given(
    seed=st.integers(0, 2**31),
    shape=st.sampled_from([(60, 4), (6, 9)]),
    alpha=st.sampled_from([0, 0.3, 1e9]),
    weighted=st.booleans(),
    fit_intercept=st.booleans(),
    repeated=st.booleans(),
)
def test_defaults_reach_ridge_in_any_units(
    fit, seed, shape, alpha, weighted, fit_intercept, repeated
):
    rng = np.random.default_rng(seed)
    X, Y = make_data(rng, *shape, 2)
    X = (X + 1e4 * fit_intercept) * 10 ** rng.uniform(-4, 4, shape[1])
    X[:, 0] = X[:, int(repeated)]
    Y *= [1e-6, 1e6]
    weights = np.r_[0, 10 ** rng.uniform(-2, 2, len(X) - 1)] if weighted else None
    options = {"sample_weight": weights, "fit_intercept": fit_intercept}
    model, (coef, _) = fit(X, Y, alpha=alpha, **options), reference.ridge(X, Y, alpha, **options)
    assert model.status == jf.Status.OK
    for t in range(2):
        assert_close(model.coef[:, t], coef[:, t], 1e-6)
    assert_close(
        model.predict(X) / [1e-6, 1e6],
        jf.ridge(X, Y, alpha, **options).predict(X) / [1e-6, 1e6],
        1e-6,
    )


@pytest.mark.parametrize("replace", [False, True])
@pytest.mark.parametrize("batch_size", [1, 32, 5000])
def test_default_sgd_reaches_ridge_with_any_batches(rng, batch_size, replace):
    X, y = make_data(rng, 1201, 5, dtype=np.float32)
    model = sgd(X, y, alpha=20, batch_size=batch_size, replace=replace)
    assert model.coef.dtype == np.float32
    assert_close(model.coef, reference.ridge(X, y, 20)[0], 1e-3)


@both_methods
def test_unscaled_columns(rng, fit):
    X = rng.uniform(0, 500, (100, 2))
    y = X @ [2.0, -1] + 5
    assert_close(joined(fit(X, y)), [5, 2, -1], 1e-5)
    with pytest.raises(jf.DivergenceError, match="largest stable learning_rate"):
        fit(X, y, learning_rate=0.01)


@both_methods
def test_timestamps(fit):
    X, y = 1_800_000_000 + np.arange(40)[:, None], 3 + 0.5 * np.arange(40)
    assert fit(X, y).coef == pytest.approx([0.5], rel=1e-7)
    in_float32 = jax.vmap(lambda alpha: fit(X, y, alpha=alpha))(np.zeros(1))
    assert in_float32.coef[0] == pytest.approx([0.5], rel=1e-4)


def test_a_tiny_gradient_from_bad_conditioning_is_not_convergence():
    X, y = 1.8e12 + np.arange(40.0)[:, None], 3 + 0.5 * np.arange(40)
    with pytest.warns(jf.ConvergenceWarning, match="omit learning_rate") as caught:
        assert jf.gradient_descent(X, y, learning_rate=1e-25).status == jf.Status.NOT_CONVERGED
    assert caught[0].filename == __file__


def test_a_learning_rate_gives_the_textbook_iteration(rng):
    X, y = make_data(rng, 30, 3)
    w, design, betas = rng.uniform(0, 5, 30), np.c_[np.ones(30), X], [np.array([1.0, 2, 3, 4])]
    for _ in range(7):
        gradient = -design.T @ (w * (y - design @ betas[-1])) + 4 * np.r_[0, betas[-1][1:]]
        betas.append(betas[-1] - 0.1 * gradient / w.sum())
    options = {"alpha": 4, "learning_rate": 0.1, "sample_weight": w, "tolerance": 0}
    options |= {"init": jf.LinearModel([2, 3, 4], 1), "return_iterates": True}
    descent = jf.gradient_descent(X, y, steps=7, **options)
    for model in descent, sgd(X, y, epochs=7, batch_size=30, **options):
        assert model.steps == 7
        assert_close(joined(model.history.iterates), betas, 1e-13)
        expected = [(w @ (y - design @ b) ** 2 + 4 * b[1:] @ b[1:]) / (2 * w.sum()) for b in betas]
        assert_close(model.history.loss, expected, 1e-13)
    averaged = sgd(X, y, epochs=7, batch_size=30, average=True, **options)
    assert_close(joined(averaged), np.mean(betas[1:], 0), 1e-13)


@pytest.mark.parametrize("batch_size", [1, 7])
def test_an_epoch_visits_each_row_once_unless_it_draws_with_replacement(batch_size):
    def visits(**options):
        options |= {"learning_rate": batch_size / 2, "batch_size": batch_size, "epochs": 1}
        model = sgd(np.eye(600), np.ones(600), fit_intercept=False, tolerance=0, **options)
        return -np.log2(1 - model.coef)

    np.testing.assert_allclose(visits(), 1)
    assert (visits(replace=True) == 0).mean() == pytest.approx(1 / np.e, abs=0.05)


def test_the_intercept_alone_converges_exactly_for_steps_between_0_and_2():
    X, y = np.zeros((4, 1)), [1, 2, 3, 4]
    for rate in 0.05, 1, 1.95:
        model = jf.gradient_descent(X, y, learning_rate=rate, return_iterates=True)
        assert model.status == jf.Status.OK
        expected = 2.5 * (1 - (1 - rate) ** np.arange(model.steps + 1))
        assert_close(model.history.iterates.intercept, expected, 1e-13)
    with pytest.warns(jf.ConvergenceWarning):
        jf.gradient_descent(X, y, learning_rate=2)
    for rate in 2.0001, 3:
        with pytest.raises(jf.DivergenceError, match="about 2;"):
            jf.gradient_descent(X, y, learning_rate=rate)
    with pytest.raises(jf.InputError, match="above 0"):
        jf.gradient_descent(X, y, learning_rate=0)


def test_the_condition_number_predicts_the_rate_and_the_largest_step(rng):
    X, y = make_data(rng, 50, 3)
    design = np.c_[np.ones(50), X]
    low, *_, high = np.linalg.eigvalsh(design.T @ design / 50)
    model = jf.gradient_descent(X, y, learning_rate=2 / (low + high), return_iterates=True)
    errors = np.linalg.norm(joined(model.history.iterates) - np.linalg.lstsq(design, y)[0], axis=1)
    assert errors[41] / errors[40] == pytest.approx((high - low) / (high + low), rel=1e-6)
    with pytest.raises(jf.DivergenceError) as caught:
        jf.gradient_descent(X, y, learning_rate=2.02 / high)
    assert float(re.search(r"about (\S+);", str(caught.value))[1]) == pytest.approx(2 / high, 0.005)


def test_a_constant_step_stalls_where_decay_and_averaging_converge(rng):
    X = rng.normal(size=(100, 3))
    y = X.sum(1) + rng.normal(size=100)

    def excess(**options):
        history = sgd(X, y, epochs=2000, replace=True, tolerance=0, **options).history.loss
        history -= jf.losses.mse(jf.least_squares(X, y), X, y)
        return history[20:40].mean(), history[-200:].mean()

    early, floor = excess(learning_rate=0.05)
    assert floor > early / 2 > 0.01
    for options in (
        {"learning_rate": jf.robbins_monro(0.3, 0.7)},
        {"learning_rate": 0.05, "average": True},
    ):
        early, late = excess(**options)
        assert late < min(early / 5, floor / 100)
    with pytest.warns(jf.ConvergenceWarning, match="constant step stalls"):
        sgd(X, y, learning_rate=0.05)


@both_methods
@pytest.mark.parametrize("rate", [None, 0.02])
def test_rows_of_weight_zero_change_nothing(rng, fit, rate):
    X, y = make_data(rng, 30, 3)
    w = rng.integers(0, 3, 30)
    X[w == 0], y[w == 0] = 1e300, -1e300
    options = {"learning_rate": rate, "alpha": 1, "tolerance": 0}
    actual, expected = (
        fit(X, y, sample_weight=w, **options),
        fit(X[w > 0], y[w > 0], sample_weight=w[w > 0], **options),
    )
    np.testing.assert_array_equal(actual.coef, expected.coef)
    with jax.enable_x64(True):
        traced = jax.jit(lambda w: fit(X, y, sample_weight=w, **options))(w)
        assert_close(traced.coef, expected.coef, 0.2 if rate and fit is sgd else 1e-9)


@both_methods
def test_other_losses(rng, fit):
    X, y = make_data(rng, 150, 2)
    labels, counts, X = y > np.median(y), rng.poisson(200 * np.exp(y / 4)), X * [1e3, 1e-3]

    def logistic(model, X, y):
        return optax.sigmoid_binary_cross_entropy(model.predict(X), y).mean()

    def poisson(model, X, y):
        return (jax.numpy.exp(model.predict(X)) - y * model.predict(X)).mean()

    solver = {"solver": "newton-cholesky", "tol": 1e-12}
    peers = LogisticRegression(C=np.inf, **solver), PoissonRegressor(alpha=0, **solver)
    for loss, target, peer in zip((logistic, poisson), (labels, counts), peers, strict=True):
        expected = peer.fit(X / X.std(0), target).coef_.ravel() / X.std(0)
        np.testing.assert_allclose(fit(X, target, loss=loss).coef, expected, rtol=1e-5)

    exact = jf.huber_regression(X, y)
    huber = functools.partial(jf.losses.huber, delta=1.35 * exact.scale)
    np.testing.assert_allclose(fit(X, y, loss=huber).coef, exact.coef, rtol=1e-6)
    with pytest.warns(jf.ConvergenceWarning, match="quantile_regression"):
        corner = fit(X, y, loss=jf.losses.mae)
    assert corner.loss == pytest.approx(jf.losses.mae(jf.quantile_regression(X, y), X, y), rel=1e-3)


def test_a_loss_with_its_own_penalty_needs_the_data_as_given(rng):
    X, y = make_data(rng, 30, 2)
    loss = functools.partial(jf.losses.ridge, alpha=5)
    with pytest.raises(jf.InputError, match="penalty of your own"):
        jf.gradient_descent(X, y, loss=loss)
    model = jf.gradient_descent(X, y, loss=loss, learning_rate=0.3)
    assert_close(model.coef, reference.ridge(X, y, 5)[0], 1e-7)


@pytest.mark.parametrize(("fit", "rate"), [(jf.gradient_descent, 0.02), (sgd, 0.002), (sgd, None)])
def test_early_stopping_returns_the_best_model(rng, fit, rate):
    X, y = make_data(rng, 80, 25)
    frame = pd.DataFrame(X)
    held = frame[30:][frame.columns[::-1]], y[30:]
    model = fit(frame[:30], y[:30], learning_rate=rate, validation=held, patience=4)
    curve = model.history.validation_loss
    assert model.status == jf.Status.STOPPED_EARLY
    assert len(curve) - 1 == model.steps == curve.argmin() + 4
    assert jf.losses.mse(model, X[30:], y[30:]) == pytest.approx(curve.min())
    assert jf.losses.mse(model, X[:30], y[:30]) == pytest.approx(model.loss)


@pytest.mark.parametrize("method", [jf.gradient_descent, jf.sgd])
def test_a_sweep_compiles_once_and_survives_a_diverging_member(rng, method):
    X, y = make_data(rng, 40, 3, dtype=np.float32)
    rates, alphas, keys = (
        np.array([0.01, 50, 0.04]),
        np.array([0, 1.0, 9]),
        jax.random.split(jax.random.key(0), 3),
    )
    traces = []

    def loss(model, X, y):
        traces.append(1)
        return jf.losses.mse(model, X, y)

    def fit(rate, alpha, key):
        random = {"key": key} if method is jf.sgd else {}
        return method(X, y, learning_rate=rate, alpha=alpha, loss=loss, tolerance=0, **random)

    sweep, count = jax.vmap(fit)(rates, alphas, keys), len(traces)
    jax.vmap(fit)(rates / 2, alphas + 1, keys[::-1])
    assert len(traces) == count
    assert sweep.status[1] == jf.Status.DIVERGED
    assert np.isnan(sweep.coef[1]).all()
    for k in 0, 2:
        assert_close(sweep.coef[k], fit(rates[k], alphas[k], keys[k]).coef, 1e-4)


def test_a_sweep_over_schedules(rng):
    X, y = make_data(rng, 40, 3, dtype=np.float32)

    def fit(initial):
        return sgd(X, y, learning_rate=jf.robbins_monro(initial), epochs=5, tolerance=0).coef

    assert_close(jax.vmap(fit)(np.array([0.1, 0.01]))[1], fit(0.01), 1e-4)


@both_methods
def test_a_default_run_has_the_derivatives_of_the_minimum(rng, x64, fit):
    arguments = *make_data(rng, 20, 3), 2.0, rng.uniform(0.5, 2, 20)

    def total(fit, X, y, alpha, w):
        return (fit(X, y, alpha=alpha, sample_weight=w).predict(arguments[0]) ** 2).sum()

    actual, expected = (
        jax.grad(functools.partial(total, f), range(4))(*arguments) for f in (fit, jf.ridge)
    )
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, 1e-6)


def test_derivatives_that_whitening_would_get_wrong_are_nan(rng):
    X, y = make_data(rng, 4, 6)
    assert np.isnan(jax.grad(lambda X: jf.gradient_descent(X, y, alpha=1).coef.sum())(X)).all()


def test_textbook_steps_are_differentiable_in_the_learning_rate():
    def end(rate):
        return jf.gradient_descent([[0], [0]], [1, 3], learning_rate=rate, steps=3).intercept

    assert jax.grad(end)(0.25) == pytest.approx(2 * 3 * 0.75**2)


def test_a_progress_bar(rng, capsys):
    sgd(*make_data(rng, 30, 2), learning_rate=0.01, epochs=12, tolerance=0, progress=True)
    assert "12/12" in capsys.readouterr().err


X, Y = np.eye(6)[:, :2], np.arange(6.0)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"X": np.where(X == 1, np.nan, X)}, "X has NaN at row 0, column 0"),
        ({"X": np.where(X == 1, np.inf, X), "learning_rate": 0.1}, "X has infinity at row 0"),
        ({"y": np.where(Y == 3, np.nan, Y), "sample_weight": Y}, "y has NaN at row 3"),
        ({"y": np.where(Y == 3, np.nan, Y)}, "y has NaN at row 3"),
        ({"alpha": -1}, "alpha is negative"),
        ({"learning_rate": [0.1, 0.2]}, "one number"),
        ({"epochs": 0}, "epochs must be"),
        ({"epochs": 10**12}, "GB"),
        ({"batch_size": 0.5}, "batch_size must be"),
        ({"key": 0}, "jax.random.key"),
        ({"loss": "mae"}, "jf.losses.mae"),
        ({"init": jf.LinearModel([0, 0], 0)}, "learning_rate too"),
        ({"init": jf.LinearModel([0], 0), "learning_rate": 0.1}, r"shape \(2,\)"),
        ({"validation": X}, r"must be \(X, y\)"),
        ({"validation": (X, Y[:3])}, "In validation: X has 6 rows"),
        ({"validation": (X, X)}, "reshape y"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(jf.InputError, match=message):
        jf.sgd(**{"X": X, "y": Y, "key": jax.random.key(0)} | changes)


def test_the_derivative_in_alpha_alone(rng, x64):
    X, y = make_data(rng, 40, 3)
    actual, expected = (
        jax.grad(lambda alpha, fit=fit: fit(X, y, alpha=alpha).coef.sum())(1.0)
        for fit in (jf.gradient_descent, jf.ridge)
    )
    assert_close(actual, expected, 1e-7)


def test_a_penalty_in_the_loss_is_noticed_beside_a_large_mean(rng):
    X, y = make_data(rng, 200, 3, dtype=np.float32)
    with pytest.raises(jf.InputError, match="penalty of your own"):
        jf.gradient_descent(X / 10, y + 300, loss=lambda *data: jf.losses.ridge(*data, 1))


def test_many_small_float32_updates_are_not_lost(rng):
    X, y = make_data(rng, 100_000, 5, dtype=np.float32)
    fit = jf.sgd(X, y, key=jax.random.key(0))
    assert fit.steps < 15
    assert_close(fit.coef, jf.least_squares(X, y).coef, 1e-4)


def test_early_stopping_without_a_learning_rate_shrinks_the_fit(rng):
    X = rng.normal(size=(400, 50))
    y = X[:, :5].sum(1) + 2 * rng.normal(size=400)
    fit = jf.gradient_descent(X[:80], y[:80], validation=(X[80:], y[80:]))
    assert fit.status == jf.Status.STOPPED_EARLY
    assert (
        0.1 < np.linalg.norm(fit.coef) / np.linalg.norm(jf.least_squares(X[:80], y[:80]).coef) < 0.9
    )
