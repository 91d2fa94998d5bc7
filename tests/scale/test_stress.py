"""Random hard problems through every interface, and many fits in one process."""

import gc
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import jax
import joblib
import numpy as np
import pytest
import threadpoolctl
from hypothesis import given
from hypothesis import strategies as st
from scipy import sparse

import jaxfound as jf
from jaxfound.sklearn import RidgeCV
from tests import reference
from tests.reference import assert_close, compilations, make_data

pytestmark = pytest.mark.filterwarnings("ignore::jaxfound.GridEdgeWarning")


@st.composite
def problems(draw):
    """A few shapes only, since the QR fallback compiles for each."""
    N, D = draw(st.sampled_from([(24, 5), (12, 9), (9, 16)]))
    rng = np.random.default_rng(draw(st.integers(0, 2**31)))
    dtype = draw(st.sampled_from(["f8", "f8", "f4"]))
    X, y = make_data(rng, N, D)
    X[rng.random(X.shape) < draw(st.sampled_from([0, 0.5]))] = 0
    X *= 10.0 ** (rng.uniform(-1, 1, D) * draw(st.sampled_from([0, 2, 5])))
    X[:, 4] += X[:, 4].std() * draw(st.sampled_from([0, 1e3 if dtype == "f4" else 1e8]))
    dependence = draw(st.sampled_from(["none", "copy", "dummies", "constant", "row"]))
    if dependence == "copy":
        X[:, 0] = 2 * X[:, 1]
    elif dependence == "dummies":
        X[:, :3] = np.eye(3)[rng.integers(0, 3, N)]
    elif dependence == "constant":
        X[:, 0] = 0.1
    elif dependence == "row":
        X[0] = X[1]
    weights = draw(st.sampled_from([None, 10 ** rng.uniform(-3, 3, N), np.resize([1, 0, 3], N)]))
    factors = draw(
        st.sampled_from([None, 10 ** rng.uniform(-2, 2, D), np.r_[1, 1, 1, 0, 0, [2] * (D - 5)]])
    )
    options = {
        "sample_weight": weights,
        "penalty_factor": factors,
        "standardize": draw(st.booleans()),
        "fit_intercept": draw(st.booleans()),
    }
    return X.astype(dtype), y.astype(dtype), 10.0 ** draw(st.integers(-5, 5)), options


@given(
    problem=problems(), interface=st.sampled_from(["rows", "loo", "sparse", "moments", "one fit"])
)
def test_every_interface_gives_the_right_answer_or_says_that_it_cannot(problem, interface):
    X, y, alpha, options = problem
    fold, tolerance = np.arange(len(X)) * 3 // len(X), 1e-3 if X.dtype == "f4" else 1e-8
    if interface == "moments":
        others = {name: value for name, value in options.items() if name != "sample_weight"}
        moments = jf.moments(X, y, fold=fold, sample_weight=options["sample_weight"])
        try:
            fit = jf.ridge_cv_from_moments(moments, [alpha], **others)
        except jf.NumericalError:
            return
    elif interface == "one fit":
        fit = jf.ridge(X, y, alpha, **options)
    else:
        held = sparse.csr_array(X) if interface == "sparse" else X
        fit = jf.ridge_cv(held, y, [alpha], cv="loo" if interface == "loo" else fold, **options)
    assert_close(fit.coef, reference.ridge(X, y, alpha, **options)[0], tolerance)
    if interface != "one fit":
        splits = "loo" if interface == "loo" else reference.folds_of(fold)
        assert_close(fit.error, reference.cv_errors(X, y, [alpha], splits, **options)[0], tolerance)


def test_a_thousand_fits_leak_nothing(rng):
    def fits(count):
        for k in range(count):
            X, y = make_data(rng, 30 + k, 6 if k % 4 else 40 + k // 50)
            jf.ridge_cv(X, y, rng.uniform(1, 9, 3), cv=("loo", 3, 4)[k % 3])
        gc.collect()
        return tracemalloc.get_traced_memory()[0], len(jax.live_arrays())

    tracemalloc.start()
    try:
        before = fits(50)
        with compilations() as compiled:
            after = fits(1000)
    finally:
        tracemalloc.stop()
    assert after[0] - before[0] < 200_000
    assert (after[1], compiled) == (before[1], [])


def test_memory_for_ten_times_the_rows(rng):
    def peak(rows):
        X, y = make_data(rng, rows, 50)
        tracemalloc.start()
        jf.ridge_cv(X, y, groups=np.arange(rows) % 7, sample_weight=np.arange(rows) % 3)
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    small, large = peak(40_000), peak(400_000)
    assert large < min(10 * small, 400_000 * 50 * 8 / 4)


@pytest.mark.parametrize("pool", ["threads", "joblib"])
def test_fits_side_by_side_are_right_and_change_no_setting(rng, pool):
    shapes = [(30_000, 40), (260, 300), (400, 280), (30, 4)] * 2
    data = [
        make_data(rng, *shape, 2, dtype) for shape, dtype in zip(shapes, "ffffdddd", strict=True)
    ]
    expected = [RidgeCV(None, cv=4).fit(X, Y).coef_ for X, Y in data]
    before = dict(jax.config.values), threadpoolctl.threadpool_info()
    if pool == "threads":
        with ThreadPoolExecutor(4) as threads:
            models = list(threads.map(lambda each: RidgeCV(None, cv=4).fit(*each), data))
    else:
        models = joblib.Parallel(2)(joblib.delayed(RidgeCV(None, cv=4).fit)(*each) for each in data)
    for model, coef in zip(models, expected, strict=True):
        assert_close(model.coef_, coef, 1e-3 if coef.dtype == "f4" else 1e-9)
    assert (jax.config.values, threadpoolctl.threadpool_info()) == before


@pytest.mark.parametrize(
    "call",
    [
        lambda X, Y: jf.ridge_cv(X[:, :5], Y, cv="loo"),
        lambda X, Y: jf.ridge_path(X[:, :1000], Y),
        lambda X, Y: jf.kernel_ridge_cv(X, Y[:, 0]),
        lambda X, Y: jf.banded_ridge_cv(X, Y[:, 0], np.arange(len(X)) % 2),
        lambda X, Y: jf.huber_regression(X, Y[:, 0]),
        lambda X, Y: jf.ridge(sparse.eye_array(len(X)), Y[:, 0], 1),
    ],
)
def test_oversized_requests_are_refused_before_any_work(call):
    huge = np.broadcast_to(1.0, (10**6, 10**6))
    with pytest.raises(jf.InputError, match="would take"):
        call(huge, huge)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_a_limit_on_the_process_counts_as_its_memory():
    code = """if True:
        import resource, numpy as np, jaxfound as jf
        resource.setrlimit(resource.RLIMIT_AS, (6 * 10**9,) * 2)
        jf.ridge_cv(np.eye(20_000, 3), np.broadcast_to(1.0, (20_000, 800)), cv="loo")"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert "would take 7 GB, and this machine has 6.0 GB" in run.stderr
