import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest

import jaxfound as jf
from tests import reference
from tests.reference import assert_close, make_data
from tests.selection.test_refits import splits_of


@pytest.mark.parametrize("kind", ["groups", "loo", "random"])
def test_ridge_as_a_learner_equals_refits(rng, kind):
    X, Y = make_data(rng, 17, 3, 2)
    alphas, w = np.array([30, 0.1, 3]), np.r_[0, rng.uniform(0.2, 3, 16)]
    arguments, splits = splits_of(kind, 17)
    result = jf.cross_validate(jf.ridge, X, Y, {"alpha": alphas}, sample_weight=w, **arguments)
    error, fold_error = (e.mean(-1) for e in reference.cv_errors(X, Y, alphas, splits, w))
    assert_close(result.error, error, 1e-9)
    assert_close(result.fold_error, fold_error, 1e-9)
    assert result.params == {"alpha": alphas[error.argmin()]}
    assert_close(result.coef, reference.ridge(X, Y, result.params["alpha"], w)[0], 1e-9)


def test_a_robust_fit_over_two_axes(rng):
    X, y = make_data(rng, 45, 3)
    y[::9] += 30
    frame, grid = pd.DataFrame(X), {"epsilon": [1.2, 30], "alpha": [0, -1, 100]}
    result = jf.cross_validate(jf.huber_regression, frame, y, grid, cv=3, error="mae")

    def refitted(epsilon, alpha):
        fits = (
            (jf.huber_regression(X[train], y[train], epsilon=epsilon, alpha=alpha), test)
            for train, test in reference.kfold(45, 3)
        )
        return np.mean([abs(y[test] - model.predict(X[test])) for model, test in fits])

    expected = [
        [refitted(e, a) if a >= 0 else np.nan for a in grid["alpha"]] for e in grid["epsilon"]
    ]
    np.testing.assert_allclose(result.error, expected, rtol=1e-7)
    assert result.params == {"epsilon": 1.2, "alpha": 0}
    for model in result, result.model:
        assert_close(model.predict(frame[[2, 0, 1]]), X @ result.coef + result.intercept, 1e-14)


def test_a_callers_own_model(rng):
    x = rng.uniform(-2, 2, (60, 1))
    y = np.tanh(3 * x[:, 0]) + 0.05 * rng.normal(size=60)

    def predict(slope, X):
        return jnp.tanh(slope * X[:, 0])

    def fit(X, y, sample_weight, decay):
        def loss(slope):
            return (
                jnp.average((y - predict(slope, X)) ** 2, weights=sample_weight) + decay * slope**2
            )

        return jf.minimize(loss, 1.0).params

    result = jf.cross_validate(fit, x, y, {"decay": [1, 0]}, predict=predict, error=optax.log_cosh)
    assert result.params == {"decay": 0}
    assert result.model == pytest.approx(3, rel=0.1)
    assert_close(result.predict(x), np.tanh(result.model * x[:, 0]), 1e-12)


def test_a_learner_that_ignores_weights_cannot_see_held_out_targets(rng):
    def memorise(X, y, sample_weight, unused):
        return jf.LinearModel(y, 0.0)

    y = rng.normal(size=20)
    assert jf.cross_validate(memorise, np.eye(20), y, {"unused": [0]}).error[0] > y.var() / 2


def test_sgd_over_learning_rates_under_jit(rng):
    X, y = make_data(rng, 50, 3, dtype=np.float32)

    def fit(X, y, **options):
        return jf.sgd(X, y, key=jax.random.key(0), epochs=20, tolerance=0, **options)

    result = jax.jit(lambda y: jf.cross_validate(fit, X, y, {"learning_rate": [9, 1e-5, 0.01]}))(y)
    assert np.isnan(result.error[0])
    assert result.params["learning_rate"] == np.float32(0.01)


def test_mistakes_are_named(rng):
    X, y = make_data(rng, 10, 2)

    def fit(X, y, sample_weight, level):
        return jf.LinearModel(jnp.zeros(2), level)

    for changes, message in [
        ({"grid": [1, 2]}, "dict of values"),
        ({"error": "r2"}, "error must be"),
        ({"error": lambda a, b: (a - b).sum()}, "one per row"),
        ({"fit": lambda *_, **__: 0}, "pass predict"),
        ({"y": y[:, None]}, "predicts shape"),
        ({"y": y * np.nan}, "y has NaN"),
    ]:
        with pytest.raises(jf.InputError, match=message):
            jf.cross_validate(**{"fit": fit, "X": X, "y": y, "grid": {"level": [0]}} | changes)
    with pytest.raises(jf.NumericalError, match="Every point"):
        jf.cross_validate(fit, X, y, {"level": [np.nan]})


def test_an_error_that_broadcasts_rows_against_predictions_is_refused(rng):
    options = {"error": lambda a, b: (a - b) ** 2, "predict": lambda m, X: m.predict(X)[:, None]}
    with pytest.raises(jf.InputError, match="pairs every row"):
        jf.cross_validate(jf.ridge, *make_data(rng, 20, 2), {"alpha": [0.1, 1000]}, **options)
