import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from scipy import stats

import jaxfound as jf
from jaxfound._optimize.stochastic import shuffle
from tests import reference
from tests.reference import assert_close, make_data


def rosenbrock(p):
    return (1 - p["x"]) ** 2 + 100 * (p["y"][0] - p["x"] ** 2) ** 2


def test_lbfgs_on_a_pytree_of_host_numbers():
    result = jf.minimize(rosenbrock, {"x": -1.2, "y": [1]})
    assert result.status == jf.Status.OK
    assert result.params["x"].dtype == np.float64
    assert not isinstance(result.params["x"], jax.Array)
    assert result.params["x"] == pytest.approx(1, abs=1e-9)
    assert len(result.history.loss) == result.steps + 1 < 100


@pytest.mark.parametrize("optimizer", [optax.adam(0.05), optax.sgd(0.1, 0.9), optax.lbfgs()])
def test_any_optimizer_fits_a_linear_model(rng, optimizer):
    X, y = make_data(rng, 40, 3, dtype=np.float32)
    start = jf.LinearModel(jnp.zeros(3), jnp.zeros(()))
    result = jf.minimize(lambda m: jf.losses.ridge(m, X, y, 2), start, optimizer, steps=3000)
    assert isinstance(result.params.coef, jax.Array)
    assert_close(result.params.coef, reference.ridge(X, y, 2)[0], 1e-3)


def test_no_work_is_done_after_convergence():
    calls = []

    def objective(x):
        jax.debug.callback(lambda: calls.append(1))
        return (x - 3) ** 2

    def run(rate):
        return jf.minimize(objective, 0.0, optax.sgd(rate), steps=100_000)

    assert run(0.25).steps + 1 == len(calls) < 40
    calls.clear()
    sweep = jax.block_until_ready(jax.vmap(run)(jnp.array([0.25, 0.1, 1e6])))
    assert sweep.status.tolist() == [jf.Status.OK, jf.Status.OK, jf.Status.DIVERGED]
    assert sweep.params[:2] == pytest.approx([3, 3], rel=1e-4)
    assert sweep.steps[0] < sweep.steps[1] < len(calls) < 200


def test_the_objective_is_read_afresh():
    def objective(x):
        return (x - target) ** 2

    optimizer = optax.sgd(0.5)
    for target in 1, 2:
        assert jf.minimize(objective, 0.0, optimizer).params == target


def test_early_stopping():
    result = jf.minimize(
        lambda x: (x - 8) ** 2, 0.0, optax.sgd(0.25), validation=lambda x: abs(x - 6), patience=3
    )
    assert (result.params, result.steps, result.status) == (6, 5, jf.Status.STOPPED_EARLY)


def test_bad_endings_say_so():
    with pytest.raises(jf.DivergenceError, match=r"largest stable step .* 0\.2\."):
        jf.minimize(lambda x: 5 * x**2, 1.0, optax.sgd(0.21), steps=100)
    with pytest.warns(jf.ConvergenceWarning) as caught:
        jf.minimize(lambda x: 5 * x**2, 1.0, optax.sgd(1e-12))
    assert caught[0].filename == __file__
    with pytest.raises(jf.InputError, match="starting point"):
        jf.minimize(jnp.log, -1.0, optax.sgd(0.1))
    with pytest.raises(jf.InputError, match=r"optax\.adam\(0\.01\)"):
        jf.minimize(jnp.square, 1.0, optax.adam)


def test_robbins_monro():
    assert jf.robbins_monro(2, 1)(3) == 0.5
    with pytest.raises(jf.InputError, match=r"above 0\.5"):
        jf.robbins_monro(1, 0.5)


@pytest.mark.parametrize("count", [1, 2, 5, 16, 1013])
def test_shuffles_are_even(count):
    orders = np.array(
        jax.vmap(lambda k: shuffle(k, count))(jax.random.split(jax.random.key(0), 8000))
    )
    assert (np.sort(orders) == np.arange(count)).all()
    if count > 2:
        steps = (orders[:, 1] - orders[:, 0]) % count - 1
        for drawn in orders[:, 0], orders[:, -1], steps:
            assert stats.chisquare(np.bincount(drawn)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("xp", "unit", "offset"), [(jnp, 1e3, 5e4), (jnp, 10, 2000), (jnp, 1e4, 0), (np, 1e6, 1.8e9)]
)
def test_one_steep_direction_does_not_pass_for_convergence(rng, xp, unit, offset):
    X = rng.normal(size=(200, 3))
    y = X @ [1, 2, 3] + rng.normal(size=200) + 50
    X = X * [1, 1, unit] + [0, 0, offset]
    least = jf.losses.mse(jf.least_squares(X, y), X, y)
    start = jf.LinearModel(xp.zeros(3), 0.0)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", jf.ConvergenceWarning)
        result = jf.minimize(lambda model: jf.losses.mse(model, X, y), start)
    assert result.status == jf.Status.NOT_CONVERGED or result.loss < 1.001 * least


@pytest.mark.parametrize(("xp", "decimals"), [(np, 20), (jnp, 2)])
def test_a_start_near_the_minimum_converges(rng, xp, decimals):
    X = rng.normal(size=(200, 3))
    y = X @ [1, 2, 3] + rng.normal(size=200)
    best = jf.least_squares(X, y)
    start = jf.LinearModel(xp.asarray(best.coef.round(decimals)), best.intercept)
    result = jf.minimize(lambda model: jf.losses.mse(model, X, y), start)
    assert result.steps < 30
    np.testing.assert_allclose(result.params.coef, best.coef, rtol=1e-4)
