"""JAX in, JAX out; and no trace left on the caller's settings."""

import re
from concurrent.futures import ThreadPoolExecutor

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
import threadpoolctl

import jaxfound as jf
from tests.reference import assert_close, assert_trees_close, compilations, make_data, put_on_device

ALPHAS = np.array([0.01, 3, 1e4])
FULL = {"standardize": True, "per_target": True, "return_predictions": True, "rule": "one_se"}
ENTRY_POINTS = {
    "least_squares": lambda X, y, w: jf.least_squares(X, y, sample_weight=w).predict(X),
    "ridge_path": lambda X, y, w: jf.ridge_path(X, y, sample_weight=w).predict(X),
    "ridge": lambda X, y, w: jf.ridge(X, y, [1, 2], sample_weight=w),
    "ridge_cv": lambda X, y, w: jf.ridge_cv(X, y, cv=3, sample_weight=w),
    "loo": lambda X, y, w: jf.ridge_cv(
        X, y, cv="loo", scoring="correlation", sample_weight=w, **FULL
    ),
    "cv_error": lambda X, y, w: jf.cv_error(X, y, abs(X[0]), cv=3, sample_weight=w),
    "free": lambda X, y, w: jf.ridge(X, y, 1, penalty_factor=np.arange(X.shape[1])),
    "mse": lambda X, y, w: jf.losses.mse(jf.LinearModel(X[:2].T, y[0]), X, y, sample_weight=w),
    "mse_gradient": lambda X, y, w: jf.losses.mse_gradient(jf.LinearModel(X[:2].T, y[0]), X, y),
}
KEY, FIXED = jax.random.key(0), {"tolerance": 0, "learning_rate": 1e-3}


def loss_of(X, y, w):
    return lambda coef: jf.losses.huber(jf.LinearModel(coef, 0.0), X, y[:, 0], sample_weight=w)


OTHERS = {
    "descent": lambda X, y, w: jf.gradient_descent(X, y, alpha=1, sample_weight=w).coef,
    "sgd": lambda X, y, w: jf.sgd(X, y, key=KEY, epochs=2, sample_weight=w, **FIXED).coef,
    "huber": lambda X, y, w: jf.huber_regression(X, y, sample_weight=w).coef,
    "quantile": lambda X, y, w: jf.quantile_regression(X, y, 0.3, sample_weight=w).coef,
    "minimize": lambda X, y, w: (
        jf.minimize(loss_of(X, y, w), X[0], optax.adam(0.1), steps=3, tolerance=0).params
    ),
    "grid_search": lambda X, y, w: jf.grid_search(loss_of(X, y, w), X[:4].T).loss,
    "nested": lambda X, y, w: jf.nested_cv(X, y, cv=2, inner_cv=2, sample_weight=w).error,
    "curve": lambda X, y, w: jf.learning_curve(X, y, 1, [5, 8], cv=3, sample_weight=w).error,
    "bootstrap": lambda X, y, w: jf.bootstrap(X, y, [1], key=KEY, rounds=3).coef_variability,
    "bias_variance": lambda X, y, w: jf.bias_variance(X, y, X, y, [1], key=KEY, rounds=3).error,
    "risk": lambda X, y, w: jf.ridge_risk(X, y[:, 0], [1], noise_std=1).error,
    "inference": lambda X, y, w: jf.inference(X, y, covariance="HC3").mean_interval(X).low,
    "kernel": lambda X, y, w: jf.kernel_ridge_cv(np.eye(12, dtype="f4"), y, [1], cv=2).error,
    "fourier": lambda X, y, w: jf.features.random_fourier(X, 5, key=KEY).transform(X),
}
every_entry_point = pytest.mark.parametrize(
    ("function", "columns"),
    [pytest.param(f, D, id=f"{name}-{D}") for name, f in ENTRY_POINTS.items() for D in (3, 20)]
    + [pytest.param(f, 3, id=name) for name, f in OTHERS.items()],
)
both_forms = pytest.mark.parametrize("columns", [3, 20])


def arguments(rng, columns):
    return *make_data(rng, 12, columns, 2, np.float32), rng.uniform(0.5, 2, 12).astype("f4")


@every_entry_point
def test_every_product_on_a_gpu_has_full_precision(rng, function, columns):
    def total(*data):
        return sum(leaf.sum() for leaf in jax.tree.leaves(function(*data)))

    for traced in function, jax.grad(jax.jit(total), (0, 1, 2)):
        lowered = jax.jit(traced).trace(*arguments(rng, columns))
        text = lowered.lower(lowering_platforms=("cuda",)).as_text()
        products = re.findall(r"stablehlo\.dot_general.*", text)
        assert products
        assert [line for line in products if "[HIGHEST, HIGHEST]" not in line] == []


@every_entry_point
def test_jax_arrays_on_one_cpu_give_jax_arrays_there(rng, function, columns):
    data, device = arguments(rng, columns), jax.devices("cpu")[-1]
    expected, actual = function(*data), function(*jax.device_put(data, device))
    assert not any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(expected))
    assert all(leaf.devices() == {device} for leaf in jax.tree.leaves(actual))
    chex.assert_trees_all_equal_dtypes(actual, expected)
    assert_trees_close(actual, expected, 1e-4)


@every_entry_point
def test_the_device_path_agrees_with_numpy(rng, function, columns):
    data = arguments(rng, columns)
    placed = put_on_device(data)
    actual, expected = function(*placed), function(*data)
    assert all(leaf.devices() == placed[0].devices() for leaf in jax.tree.leaves(actual))
    assert_trees_close(actual, expected, 1e-3)


@both_forms
def test_vmap_over_data_alphas_and_keys(rng, columns):
    X, Y = make_data(rng, 12, columns, 3, np.float32)
    Xs, keys = np.stack([X, 2 * X, X[:, :1] + 1e-2 * X]), jax.random.split(jax.random.key(0), 3)

    def fit(X, y, alpha, key):
        return jf.ridge_cv(X, y, [alpha], cv=3, key=key)

    batched = jax.vmap(fit, (0, 1, 0, 0))(Xs, Y, ALPHAS[::-1], keys)
    for k in range(3):
        expected = fit(Xs[k], Y[:, k], ALPHAS[::-1][k], keys[k])
        assert_close(batched.coef[k], expected.coef, 1e-3)
        assert_close(batched.error[k], expected.error, 1e-3)


@both_forms
def test_failure_under_a_transform_is_nan_and_a_status(rng, columns):
    X, y = make_data(rng, 12, columns, dtype=np.float32)
    Xs, weights, alphas = np.stack([X] * 5), np.ones((5, 12)), np.ones(5)
    Xs[1, 2, 0], weights[2, 0], weights[3, :4], alphas[4] = np.nan, -1, 0, -1e-3
    fit = jax.vmap(lambda X, w, alpha: jf.ridge_cv(X, y, alpha, cv=3, sample_weight=w))
    result = fit(Xs, weights, alphas)
    assert result.status.tolist() == [jf.Status.OK] + [jf.Status.FAILED] * 4
    assert np.isnan(result.coef[1:]).all()
    assert_close(result.coef[0], jf.ridge(X, y, 1).coef, 1e-4)


@both_forms
def test_host_data_inside_a_callers_jit(rng, columns):
    X, y = make_data(rng, 12, columns)
    expected = jf.ridge_cv(X, y, cv=3, key=jax.random.key(0))
    key = jax.random.key(0)
    actual = jax.jit(lambda rows: jf.ridge_cv(X, y, cv=3, key=key).predict(rows))(X[:2])
    assert_close(actual, expected.predict(X[:2]), 1e-5)


@pytest.mark.filterwarnings("ignore::jaxfound.GridEdgeWarning")
@pytest.mark.parametrize("nearness", [1, 0, 1e-7], ids=["plain", "dependent", "qr"])
def test_new_rows_alphas_and_labels_compile_nothing(rng, nearness):
    def fit(rows, alphas):
        X, y = make_data(rng, rows, 60)
        X[:, 0] = X[:, 1] + nearness * X[:, 0]
        jf.ridge_cv(X, y, np.logspace(-9, 9, 20) * alphas, cv=rng.integers(0, 5, rows))
        jf.ridge_cv(X, y, cv="loo")
        jf.ridge(X, y, alphas)

    with compilations() as compiled:
        fit(9000, 20)
        count = len(compiled)
        fit(13_001, 23)
        jf.ridge_cv(*make_data(rng, 442, 10), cv=10)
    assert count == len(compiled)
    assert bool(count) == (nearness == 1e-7)


def test_shuffles_of_similar_lengths_share_a_program(rng):
    key = jax.random.key(0)
    jf.ridge_cv(*make_data(rng, 5000, 3), key=key)
    with compilations() as compiled:
        jf.ridge_cv(*make_data(rng, 7001, 3), key=key)
    assert not compiled


def test_fits_in_threads_leave_jax_and_blas_as_they_were(rng):
    X, Y = make_data(rng, 50_000, 30, 4)
    expected = jf.ridge_cv(X, Y, [1e-3]).error
    before = dict(jax.config.values), threadpoolctl.threadpool_info()
    with ThreadPoolExecutor(4) as threads:
        errors = list(threads.map(lambda y: jf.ridge_cv(X, y, [1e-3]).error, Y.T))
    assert_close(np.transpose(errors), expected, 1e-10)
    assert (jax.config.values, threadpoolctl.threadpool_info()) == before
    assert jnp.ones(1).dtype == jnp.float32
