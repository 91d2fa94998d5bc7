"""Rows and targets spread over devices and processes, and host data sent to a device in blocks."""

import math
import re
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import numpy as np
import pytest

import jaxfound as jf
from jaxfound._backend import accelerator, concrete
from tests.reference import assert_close, make_data

pytestmark = pytest.mark.filterwarnings("ignore::jaxfound.GridEdgeWarning")
ALPHAS, N, D = [0.1, 1e3], 20_000, 6
FITS = {
    "ridge": lambda X, y, w: jf.ridge(X, y, 1, sample_weight=w),
    "ridge_cv": lambda X, y, w: jf.ridge_cv(X, y, ALPHAS, cv=3, sample_weight=w),
    "moments": lambda X, y, w: jf.ridge_cv_from_moments(jf.moments(X, y, n_folds=3), ALPHAS),
}


def mesh_of(kind):
    kinds = (getattr(jax.sharding.AxisType, kind),)
    return jax.make_mesh((4,), ("all",), kinds, devices=jax.devices("cpu"))


def by_rows(data, kind="Auto"):
    return jax.device_put(data, jax.NamedSharding(mesh_of(kind), jax.P("all")))


def largest_message(function, *arguments):
    """The most numbers in any array that the compiled program sends between devices."""
    text = jax.jit(function).lower(*arguments).compile().as_text()
    sent = re.findall(r"= (.*?) (?:all-\w+|all-to-all|collective-\w+|reduce-scatter)[-\w]*\(", text)
    shapes = re.findall(r"\[([\d,]*)\]", " ".join(sent))
    return max(math.prod(int(n) for n in shape.split(",") if n) for shape in shapes)


@pytest.fixture
def rows(rng):
    X, y = make_data(rng, N, D, dtype=np.float32)
    X[:, 0] += np.arange(N) / 5000
    return X, y, rng.integers(0, 3, N).astype("f4")


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("name", FITS)
def test_sharded_rows_give_the_same_fit_and_stay_where_they_are(rows, name, kind):
    fit, sharded, expected = FITS[name], by_rows(rows, kind), FITS[name](*rows)
    compiled = jax.jit(fit)
    for actual in fit(*sharded), compiled(*sharded):
        chex.assert_trees_all_close(actual, expected, rtol=1e-3, atol=1e-3)
        assert_close(actual.predict(sharded[0]), expected.predict(rows[0]), 1e-4)
    assert largest_message(compiled, *sharded) < 50 * D * D


def test_gradients_keep_the_rows_apart(rows):
    def gradient(X, y, w):
        return jax.grad(lambda X, a: jf.cv_error(X, y, a, sample_weight=w), (0, 1))(X, 100.0)

    compiled = jax.jit(gradient)
    for actual, expected in zip(compiled(*by_rows(rows)), compiled(*rows), strict=True):
        assert_close(actual, expected, 1e-2)
    assert largest_message(compiled, *by_rows(rows)) < 50 * D * D


@pytest.mark.parametrize(
    "options", [{"cv": 3, "key": jax.random.key(0)}, {"cv": "loo"}, {"scoring": "mae"}]
)
def test_the_qr_fallback_and_row_by_row_results_on_shards(rng, x64, options):
    X, y = make_data(rng, 64, 3)
    X[:, 2] = X[:, 1] + 1e-6 * X[:, 2]
    actual, expected = (
        jf.ridge_cv(*data, [0], return_predictions=True, **options)
        for data in (by_rows((X, y)), (X, y))
    )
    for name in "coef", "error", "predictions":
        assert_close(getattr(actual, name), getattr(expected, name), 1e-7)


@pytest.mark.parametrize("kind", ["Auto", "Explicit"])
@pytest.mark.parametrize("columns", [5, 50])
def test_sharded_targets_split_the_work(rng, kind, columns):
    X, Y = make_data(rng, 30, columns, 400, np.float32)
    by_targets = jax.NamedSharding(mesh_of(kind), jax.P(None, "all"))
    actual = jf.ridge_cv(X, jax.device_put(Y, by_targets), ALPHAS, cv=3, per_target=True)
    assert actual.coef.sharding.shard_shape(actual.coef.shape) == (columns, 100)
    expected = jf.ridge_cv(X, Y, ALPHAS, cv=3, per_target=True)
    assert_close(actual.error, expected.error, 1e-3)
    assert_close(actual.coef, expected.coef, 1e-3)


def test_two_processes():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command, root = (
        [sys.executable, "-m", "tests.scale.one_process", address],
        Path(__file__).parents[2],
    )
    options = {"cwd": root, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    processes = [subprocess.Popen([*command, str(k)], **options) for k in range(2)]
    try:
        for process in processes:
            output = process.communicate(timeout=240)[0]
            assert (process.returncode, "agrees" in output) == (0, True), output
    finally:
        for process in processes:
            process.kill()


@pytest.fixture
def small_accelerator(monkeypatch):
    """A CPU device that stands in for one with 4 MB. Gives the sizes of the products sent to it."""

    class Small:
        def memory_stats(self):
            return {"bytes_limit": 2**22}

    sent, add_product, run_compiled = [], accelerator._add_product, concrete.run_compiled

    def record_product(total, a, b):
        sent.append(a.nbytes)
        return add_product(total, a, b)

    def record_block(*arguments):
        sent.append(arguments[-1].X.nbytes)
        return run_compiled(*arguments)

    monkeypatch.setattr(accelerator, "get_accelerator", Small)
    monkeypatch.setattr(accelerator, "_OFFLOAD_MIN_SIDE", 12)
    monkeypatch.setattr(accelerator, "_OFFLOAD_MIN_PRODUCTS", 10**7)
    monkeypatch.setattr(accelerator, "_add_product", record_product)
    monkeypatch.setattr(concrete, "run_compiled", record_block)
    return sent


@pytest.mark.parametrize("shape", [(100_000, 12), (60, 10_000)])
@pytest.mark.parametrize("cv", [3, "loo"])
def test_host_data_larger_than_the_device_go_over_in_blocks(rng, request, shape, cv):
    (X, y), w = make_data(rng, *shape), rng.uniform(1, 2, shape[0])
    expected = jf.ridge_cv(X, y, ALPHAS, cv=cv, sample_weight=w)
    sent = request.getfixturevalue("small_accelerator")
    actual = jf.ridge_cv(X, y, ALPHAS, cv=cv, sample_weight=w)
    assert sum(sent) >= X.nbytes > 2**22 >= 64 * max(sent)
    assert type(actual.coef) is np.ndarray
    chex.assert_trees_all_close(actual, expected, rtol=1e-7, atol=1e-9)
