"""The parts of the error add up, and simulation agrees with what is known exactly."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfound as jf
from tests.reference import assert_close, make_data

KEY, ALPHAS = jax.random.key(0), np.array([0, 3, 100.0])
FIELDS = "error bias2 variance model_bias2 estimation_bias2 estimation_error train_error optimism"


def assert_adds_up(risk):
    sums = {
        "error": risk.noise + risk.bias2 + risk.variance,
        "bias2": risk.model_bias2 + risk.estimation_bias2 + risk.cross_term,
        "estimation_error": risk.error - risk.irreducible_error - risk.approximation_error,
        "optimism": risk.error - risk.train_error,
    }
    for name, total in sums.items():
        np.testing.assert_allclose(getattr(risk, name), total, atol=1e-12)


def normal_inputs(key, n):
    return jax.random.normal(key, (n, 3))


@pytest.mark.parametrize("columns", [4, 30])
def test_the_closed_form_equals_the_hat_matrix(rng, columns):
    X, signal = make_data(rng, 20, columns)
    risk, Z = jf.ridge_risk(X, signal, ALPHAS, noise_std=0.7), X - X.mean(0)
    hats = [Z @ np.linalg.pinv(Z.T @ Z + a * np.eye(columns), 1e-10) @ Z.T + 1 / 20 for a in ALPHAS]
    for k, H in enumerate(hats):
        expected = {
            "variance": 0.49 * (H**2).sum() / 20,
            "bias2": ((H @ signal - signal) ** 2).mean(),
            "estimation_bias2": (((H - hats[0]) @ signal) ** 2).mean(),
            "train_error": risk.bias2[k] + 0.49 * ((np.eye(20) - H) ** 2).sum() / 20,
        }
        for name, value in expected.items():
            assert getattr(risk, name)[k] == pytest.approx(value, abs=1e-10)
    assert_adds_up(risk)


def test_the_closed_form_has_derivatives(rng, x64):
    X, signal = make_data(rng, 20, 3)

    def error(alpha):
        return jf.ridge_risk(X, signal, alpha, noise_std=2).error[0]

    value, slope = jax.value_and_grad(error)(4.0)
    assert value == pytest.approx(error(4.0), rel=1e-10)
    assert slope == pytest.approx((error(4.0001) - error(3.9999)) / 2e-4, rel=1e-6)


def test_simulation_agrees_with_the_closed_form(rng):
    def truth(X):
        return jnp.sin(2 * X[:, 0]) + X[:, 1]

    X = make_data(rng, 25, 4)[0]
    exact = jf.ridge_risk(X, np.sin(2 * X[:, 0]) + X[:, 1], ALPHAS, noise_std=0.8)
    risk = jf.simulate(jf.ridge, truth, X, {"alpha": ALPHAS}, noise_std=0.8, key=KEY, rounds=4001)
    assert_adds_up(risk)
    for name in FIELDS.split():
        spread = getattr(risk.standard_error, name)
        assert (abs(getattr(risk, name) - getattr(exact, name)) <= 4 * spread + 1e-9).all(), name
        assert (spread < 0.01).all(), name


def test_least_squares_on_normal_inputs_across_sizes():
    """With D slopes and no intercept its variance is σ² D / (N − D − 1)."""
    sizes = np.array([12, 60])

    def fit(X, y):
        return jf.LinearModel(jnp.linalg.solve(X.T @ X, X.T @ y), 0.0)

    risk = jf.simulate(
        fit, lambda X: X.sum(1), normal_inputs, noise_std=2, key=KEY, n_rows=sizes, rounds=3000
    )
    assert list(risk.axes) == ["n_rows"]
    assert (abs(risk.variance - 12 / (sizes - 4)) < 4 * risk.standard_error.variance).all()
    assert (abs(risk.train_error - 4 * (1 - 3 / sizes)) < 4 * risk.standard_error.train_error).all()
    assert risk.optimism[0] > 3 * risk.optimism[1]


def test_standard_errors_match_the_spread_over_keys(x64):
    def run(key):
        def fit(X, y):
            return jf.LinearModel(X.T @ y / 40, 0.0)

        options = {"noise_std": 1, "key": key, "n_rows": 20, "rounds": 60, "n_test": 300}
        return jf.simulate(fit, lambda X: X[:, 0], normal_inputs, **options)

    risks = jax.jit(jax.vmap(run))(jax.random.split(KEY, 300))
    assert risks.bias2.mean() == pytest.approx(0.25, abs=0.01)
    for name in "error", "bias2", "variance", "optimism":
        claimed = np.sqrt((getattr(risks.standard_error, name) ** 2).mean())
        assert claimed == pytest.approx(float(getattr(risks, name).std()), rel=0.2), name
    assert np.isnan(risks.model_bias2).all()  # this learner shrinks however many rows it gets


def test_degrees_and_alphas_in_the_order_given():
    def fit(x, y, alpha, degree):
        basis = jf.features.polynomial([-1, 0, 1], degree)
        Z = jnp.c_[jnp.ones(len(x)), basis.transform(x)]
        beta = jnp.linalg.solve(Z.T @ Z + alpha * jnp.eye(degree + 1), Z.T @ y)
        return lambda x: beta[0] + basis.transform(x) @ beta[1:]

    def inputs(key, n):
        return jax.random.uniform(key, (n,), minval=-1)

    grid, options = {"alpha": [0, 30, 300], "degree": [3, 1]}, {"key": KEY, "n_rows": 40}
    risk = jf.simulate(fit, lambda x: x**3, inputs, grid, noise_std=lambda x: abs(x), **options)
    assert list(risk.axes) == ["alpha", "degree"]
    assert_adds_up(risk)
    # x³ − 3x/5 is orthogonal to every line, with mean square 4/175.
    assert_close(risk.model_bias2, np.tile([0, 4 / 175], (3, 1)), 0.06)
    assert_close(risk.noise, np.full((3, 2), 1 / 3), 0.05)
    assert (np.diff(risk.estimation_bias2, axis=0) > 0).all()
    assert (np.diff(risk.variance, axis=0) < 0).all()


@pytest.mark.parametrize(
    ("message", "changes"),
    [
        ("n_rows must", {"n_rows": None}),
        ("truth gave shape", {"truth": lambda X: X}),
        ("predict method", {"fit": lambda X, y: X}),
        ("fixed design", {"inputs": np.eye(3)}),
        ("negative", {"noise_std": -1}),
    ],
)
def test_mistakes_are_named(message, changes):
    arguments = {"fit": jf.least_squares, "truth": lambda X: X[:, 0], "inputs": normal_inputs}
    with pytest.raises(jf.InputError, match=message):
        jf.simulate(**{"noise_std": 1, "key": KEY, "n_rows": 9} | arguments | changes)


def test_the_best_model_does_not_overfit_into_the_bias():
    """No linear function of these inputs helps, so the best model is 0."""

    def fit(X, y, alpha):
        return jf.LinearModel(jnp.linalg.solve(X.T @ X + alpha * jnp.eye(100), X.T @ y), 0.0)

    def inputs(key, n):
        return jax.random.normal(key, (n, 100))

    options = {"noise_std": 1, "key": KEY, "n_rows": 20, "rounds": 5, "n_test": 1000}
    risk = jf.simulate(
        fit, lambda X: jnp.sign(X[:, 0] * X[:, 1]), inputs, {"alpha": [1e6]}, **options
    )
    assert abs(risk.estimation_bias2) < 0.04  # a single fit would give D / n_test = 0.1
    assert abs(risk.model_bias2 - 1) < 3 * risk.standard_error.model_bias2
