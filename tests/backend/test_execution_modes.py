"""NumPy, concrete device arrays and `jit` give the same fits, and compile what they should."""

import functools
import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.datasets import load_diabetes

import jaxfound as jf
from jaxfound._backend import threads
from tests import reference
from tests.reference import assert_close, compilations, make_data, put_on_device

pytestmark = pytest.mark.filterwarnings(
    "ignore::jaxfound.GridEdgeWarning", "ignore::jaxfound.ConvergenceWarning"
)
ALPHAS = np.logspace(-2, 4, 13)
CALLS = {
    "ridge": ("tall", lambda X, y: jf.ridge(X, y, 1.0)),
    "wide ridge": ("wide", lambda X, y: jf.ridge(X, y, 1.0)),
    "tall": ("tall", jf.ridge_cv),
    "shuffled": ("tall", lambda X, y: jf.ridge_cv(X, y, ALPHAS, key=KEY, rule="one_se")),
    "wide": ("wide", lambda X, y: jf.ridge_cv(X, y, ALPHAS)),
    "loo": ("tall", lambda X, y: jf.ridge_cv(X, y, ALPHAS, cv="loo")),
    "wide loo": ("wide", lambda X, y: jf.ridge_cv(X, y, cv="loo")),
    "per target": ("targets", lambda X, y: jf.ridge_cv(X, y, ALPHAS, per_target=True)),
    "huber": ("tall", jf.huber_regression),
    "banded": ("tall", lambda X, y: jf.banded_ridge_cv(X, y, np.arange(10) % 2)),
    "banded per target": (
        "targets",
        lambda X, y: jf.banded_ridge_cv(X, y, np.arange(10) % 2, per_target=True),
    ),
    "wide banded": (
        "wide",
        lambda X, y: jf.banded_ridge_cv(X, y, np.arange(90) % 3, per_target=True),
    ),
}
KEY = jax.random.key(0)


def load_data(kind, dtype):
    if kind == "tall":
        return tuple(data.astype(dtype) for data in load_diabetes(return_X_y=True))
    return make_data(
        np.random.default_rng(0), *((40, 90, 3) if kind == "wide" else (300, 10, 7)), dtype
    )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", CALLS)
def test_a_device_call_compiles_at_most_12_programs_and_agrees_with_numpy(name, dtype):
    kind, fit = CALLS[name]
    data = load_data(kind, dtype)
    with jax.enable_x64(dtype == "float64"):
        placed = put_on_device(data)
        jax.clear_caches()
        with compilations() as first:
            actual = fit(*placed)
        with compilations() as second:
            fit(*placed)
    assert 0 < len(first) <= 12
    assert not second
    assert (actual.coef.dtype, actual.coef.devices()) == (dtype, placed[0].devices())
    expected, tolerance = fit(*data), 1e-3 if dtype == "float32" else 1e-8
    if hasattr(expected, "error"):
        assert_close(actual.error, expected.error, tolerance)
    # In float32 a search may prefer another of two equally good candidates.
    if "banded" not in name or dtype == "float64":
        assert_close(actual.coef, expected.coef, tolerance)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-3), ("float64", 1e-8)])
@pytest.mark.parametrize("mode", ["numpy", "device", "jit"])
def test_ridge_cv_on_real_data_equals_refits(mode, dtype, tolerance):
    X, y = (data.astype(dtype) for data in load_diabetes(return_X_y=True, scaled=False))
    alphas = np.array([0.1, 30, 1e4])

    def fit(X, y):
        return jf.ridge_cv(X, y, alphas)

    with jax.enable_x64(dtype == "float64"):
        data = (X, y) if mode == "numpy" else put_on_device((X, y))
        result = jax.tree.map(np.asarray, (jax.jit(fit) if mode == "jit" else fit)(*data))
    errors, fold_errors = reference.cv_errors(X, y, alphas, reference.kfold(len(X), 5))
    coef, intercept = reference.ridge(X, y, alphas[errors.argmin()])
    assert_close(result.fold_error, fold_errors, tolerance)
    assert_close(result.coef, coef, tolerance)
    assert_close(result.intercept, intercept, tolerance)


@pytest.mark.parametrize("name", [name for name, (kind, _) in CALLS.items() if name != "shuffled"])
def test_small_host_calls_compile_nothing(name):
    kind, fit = CALLS[name]
    data = load_data(kind, "float64")
    jax.clear_caches()
    with compilations() as compiled:
        fit(*data)
    assert not compiled


@pytest.mark.parametrize("columns", [5, 24])
@pytest.mark.parametrize("cv", [3, "loo"])
def test_a_device_call_compiles_its_fallback_only_when_needed(rng, x64, columns, cv):
    X, y = make_data(rng, 17, columns)
    jf.ridge_cv(*put_on_device((X, y)), [1e-9], cv=cv)
    X = X[:, :1] + 1e-5 * X
    with compilations() as compiled:
        actual = jf.ridge_cv(*put_on_device((X, y)), [1e-9], cv=cv)
    assert compiled
    splits = cv if cv == "loo" else reference.kfold(17, cv)
    assert_close(actual.error, reference.cv_errors(X, y, [1e-9], splits)[0], 1e-8)
    assert_close(actual.coef, reference.ridge(X, y, 1e-9)[0], 1e-8)


def test_results_are_uncommitted_when_the_inputs_are(rng):
    X, y = make_data(rng, 100, 3, dtype=np.float32)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), "all")
    sharded = jax.device_put(X, jax.NamedSharding(mesh, jax.P("all")))
    model = jf.ridge(jnp.asarray(X), jnp.asarray(y), 1)
    assert_close(model.predict(sharded), jf.ridge(X, y, 1).predict(X), 1e-5)


@pytest.mark.parametrize(
    ("fit", "transform"),
    [
        (jf.huber_regression, reference.eager),
        (jf.huber_regression, jax.jit),
        (jf.gradient_descent, reference.eager),
        (functools.partial(jf.gradient_descent, learning_rate=0.01, steps=5), reference.eager),
        (jf.inference, reference.eager),
    ],
)
def test_zero_weight_padding_on_an_explicit_mesh(rng, fit, transform):
    data = *make_data(rng, 100, 3, dtype=np.float32), np.float32(np.arange(100) < 97)
    mesh = jax.make_mesh((4,), ("all",), devices=jax.devices("cpu"))
    sharded = jax.device_put(data, jax.NamedSharding(mesh, jax.P("all")))
    actual = transform(lambda X, y, weights: fit(X, y, sample_weight=weights))(*sharded)
    assert_close(actual.coef, fit(data[0][:97], data[1][:97]).coef, 1e-3)


def test_worker_threads_inherit_the_callers_jax_settings():
    device = jax.devices("cpu")[-1]
    with jax.enable_x64(True), jax.default_device(device):
        arrays = threads.map_in_threads(jnp.ones, [1, 2], 2)
    assert [(array.dtype, array.devices()) for array in arrays] == [("float64", {device})] * 2


@pytest.mark.parametrize(
    "source",
    [
        "if is_traced(x): pass",
        "xp is np",
        "xp is not jnp",
        "isinstance(x, list | jax.Array)",
        "isinstance(x, jax.core.Tracer)",
        "isinstance(backend, NumpyBackend)",
        "type(x) is np.ndarray",
        "backend == NUMPY",
    ],
)
def test_the_lint_check_finds_tests_of_the_execution_mode(source):
    check = runpy.run_path(Path(__file__).parents[2] / ".ci" / "check_backend_boundary.py")
    assert list(check["find_violations"](source))
    assert not list(check["find_violations"]("isinstance(x, Sparse) and x is not None"))
