"""Moments in any batches and any order give the fits of the rows, or say that they cannot."""

import itertools
import re
import tracemalloc

import jax
import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxfound as jf
from tests import reference
from tests.reference import assert_close, compilations, make_data, make_polars_frame

pytestmark = pytest.mark.filterwarnings("ignore::jaxfound.GridEdgeWarning")
ALPHAS = [1e-2, 3, 1e3]


def cut(edges, *arrays):
    return list(zip(*(np.split(array, edges) for array in arrays), strict=True))


@given(
    seed=st.integers(0, 99),
    edges=st.lists(st.integers(0, 45), max_size=6).map(sorted),
    offset=st.sampled_from([0, 1e11]),
    drift=st.sampled_from([0, 1e3]),
    targets=st.sampled_from([None, 2]),
    options=st.fixed_dictionaries({"standardize": st.booleans()}),
)
def test_any_batches_give_the_errors_of_refits(seed, edges, offset, drift, targets, options):
    rng = np.random.default_rng(seed)
    (X, y), w, fold = make_data(rng, 45, 3, targets), rng.integers(0, 4, 45), np.arange(45) % 3
    X[:, 0] += offset + drift * np.arange(45)
    w[:3] = 1
    error, folds = reference.cv_errors(X, y, ALPHAS, reference.folds_of(fold), w, **options)
    streamed = jf.stream_moments([(X, y, None, w) for X, y, w in cut(edges, X, y, w)], 3)
    parts = [b for b in cut(edges, X, y, np.array(list("abc"))[fold], w) if b[3].any()]
    merged = sum(jf.moments(X, y, fold=f, sample_weight=w) for X, y, f, w in reversed(parts))
    assert (streamed.rows, streamed.folds, merged.folds) == (45, (0, 1, 2), ("a", "b", "c"))
    for moments in streamed, merged:
        fit = jf.ridge_cv_from_moments(moments, ALPHAS, **options)
        assert_close(fit.fold_error, folds, 1e-8)
        assert_close(fit.error, error, 1e-8)
        coef, intercept = reference.ridge(X, y, fit.alpha, w, **options)
        for model in fit, jf.ridge_from_moments(moments, fit.alpha, **options):
            assert_close(model.coef, coef, 1e-8)
            assert_close(model.intercept, intercept, 1e-6)


@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize(
    "options",
    [
        {"per_target": True, "scoring": "r2", "rule": "one_se"},
        {"fit_intercept": False, "penalty_factor": [0, *range(1, 30)]},
    ],
)
def test_the_result_is_that_of_ridge_cv(rng, dtype, options):
    X, Y = make_data(rng, 30_000, 30, 3, dtype)
    actual = jf.ridge_cv_from_moments(jf.stream_moments(cut([7, 20_001], X, Y)), **options)
    expected = jf.ridge_cv(X, Y, cv=np.arange(len(X)) % 5, **options)
    assert actual.coef.dtype == dtype
    for name in "alphas", "error", "standard_error", "degrees_of_freedom", "coef":
        assert_close(
            getattr(actual, name), getattr(expected, name), 1e-9 if dtype == "f8" else 1e-3
        )


@pytest.mark.parametrize("hold", [np.asarray, np.asfortranarray, make_polars_frame])
def test_long_batches_are_assigned_round_robin(rng, hold):
    (X, y), w = make_data(rng, 50_003, 4), rng.integers(0, 3, 50_003)
    fold = np.arange(len(X)) % 3
    X[:, 0], X[:, 1] = 1e9 * (fold == 1) + X[:, 0], np.where(fold == 2, 0.1, X[:, 1])
    X[7, 2] = 1e7
    batches = [(hold(X), y, None, w) for X, y, w in cut([20_000], X, y, w)]
    actual, expected = (
        jf.stream_moments(batches, 3).parts,
        jf.moments(X, y, fold=fold, sample_weight=w).parts,
    )
    for k in range(3):
        Z = X[fold == k] - X[fold == k][-1]
        assert_close(
            actual.xx[k], np.cov(Z.T, fweights=w[fold == k], ddof=0) * actual.weight[k], 1e-12
        )
    assert not actual.xx[2, 1].any()
    np.testing.assert_allclose(actual.xy, expected.xy, 1e-8)
    np.testing.assert_allclose(actual.x.mean, expected.x.mean, 1e-12)


def test_readers_of_files(rng, tmp_path):
    X, y = make_data(rng, 500, 2)
    table = pd.DataFrame({"a": X[:, 0], "y": y, "b": X[:, 1], "site": rng.choice(["n", "s"], 500)})
    table["w"] = rng.integers(1, 4, 500)
    table.to_parquet(tmp_path / "rows.parquet")
    table.to_csv(tmp_path / "rows.csv", index=False)
    expected = jf.ridge_cv(X, y, ALPHAS, cv=table.site, sample_weight=table.w)
    with pd.read_csv(tmp_path / "rows.csv", chunksize=77) as chunks:
        turned = (table[:100], table[100:][table.columns[::-1]])
        for reader in pq.ParquetFile(tmp_path / "rows.parquet").iter_batches(90), chunks, turned:
            moments = jf.stream_moments(reader, target="y", fold="site", weight="w")
            fit = jf.ridge_cv_from_moments(moments, ALPHAS)
            assert_close(fit.fold_error, expected.fold_error, 1e-10)
            assert fit.named_coef == pytest.approx(dict(zip("ab", expected.coef, strict=True)))


def test_a_reused_buffer_is_safe_and_memory_does_not_grow(rng):
    X, y = make_data(rng, 400_000, 10)

    def loader(rows):
        buffer = np.empty((20_000, 11))
        for start in range(0, rows, 20_000):
            buffer[:] = np.c_[X[start : start + 20_000], y[start : start + 20_000]]
            yield buffer[:, :10], buffer[:, 10]

    jf.stream_moments(loader(20_000))
    peaks = []
    for rows in 40_000, 400_000:
        tracemalloc.start()
        moments = jf.stream_moments(loader(rows))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.2 * peaks[0]
    assert_close(jf.ridge_from_moments(moments, 1).coef, jf.ridge(X, y, 1).coef, 1e-10)


def test_new_batch_lengths_compile_nothing(rng):
    with compilations() as compiled:
        jf.stream_moments(cut([3, 50, 9000], *make_data(rng, 20_000, 40)))
    assert not compiled


@pytest.mark.parametrize("fault", ["nan", "columns", "shape", "interrupt"])
def test_a_bad_batch_is_named_and_the_run_resumes(rng, tmp_path, fault):
    X, y = make_data(rng, 50, 3)
    batches = cut([11, 23, 37], X, y)

    def faulty():
        yield from batches[:2]
        X, y = batches[2]
        if fault == "interrupt":
            raise KeyboardInterrupt
        yield {"nan": (X * np.nan, y), "columns": (X[:, :2], y), "shape": X}[fault]

    with pytest.raises(KeyboardInterrupt if fault == "interrupt" else jf.InputError) as caught:
        jf.stream_moments(faulty(), after_batch=lambda m: jf.save(tmp_path / "m", m))
    assert fault == "interrupt" or str(caught.value).startswith("In batch 2: ")
    expected = reference.cv_errors(X, y, ALPHAS, reference.folds_of(np.arange(50) % 5))[1]
    for start in caught.value.moments, jf.load(tmp_path / "m"):
        moments = jf.stream_moments(itertools.islice(batches, start.batches, None), start=start)
        assert_close(jf.ridge_cv_from_moments(moments, ALPHAS).fold_error, expected, 1e-10)


def test_progress(rng, capsys):
    jf.stream_moments([make_data(rng, 50, 3)], progress=True)
    assert "50row" in capsys.readouterr().err


@pytest.mark.parametrize("noise", [0, 1])
def test_what_one_pass_cannot_give_is_refused_with_an_alpha_that_works(rng, noise):
    x = rng.normal(size=(60, 1))
    X = np.c_[x, x + 1e-7 * rng.normal(size=(60, 1)), 1e6 * rng.normal(size=60)]
    y, splits = (
        X @ [1, 2, 1e-6] + noise * rng.normal(size=60),
        reference.folds_of(np.arange(60) % 3),
    )
    moments = jf.moments(X, y, n_folds=3)
    with pytest.raises(jf.NumericalError, match="nearly dependent"):
        jf.ridge_from_moments(moments, 0)
    with pytest.raises(jf.NumericalError) as caught:
        jf.ridge_cv_from_moments(moments, [1e-12, 1])
    least = float(re.search(r"alphas of (\S+) or more", str(caught.value))[1])
    assert least < 1
    for fit in jf.ridge_cv_from_moments(moments, [least, 1]), jf.ridge_cv_from_moments(moments):
        np.testing.assert_allclose(
            fit.error, reference.cv_errors(X, y, fit.alphas, splits)[0], 1e-8
        )
        assert_close(fit.coef, reference.ridge(X, y, fit.alpha)[0], 1e-8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: jf.moments(X, y, fold=[0, 1]), "a label for each of 6 rows"),
        (lambda X, y: jf.moments(X, y, fold=np.arange(6), n_folds=3), "the label 3"),
        (lambda X, y: jf.moments(X, y) + jf.moments(X, X), "same columns"),
        (lambda X, y: jf.moments(X, y) + jf.moments(X, y, fold=["a"] * 6), "mixed types"),
        (lambda X, y: jf.ridge_cv_from_moments(jf.moments(X, y)), "one fold"),
        (lambda X, y: jf.ridge_cv_from_moments(jf.moments(X, y), scoring="mae"), "squared errors"),
        (lambda X, y: jf.stream_moments([]), "no rows"),
        (lambda X, y: jf.stream_moments([(X, y)], start=jf.moments(X, y)), "same n_folds"),
        (lambda X, y: jf.stream_moments([pd.DataFrame(X)], target="y"), "no column 'y'"),
    ],
)
def test_mistakes_are_named(rng, call, message):
    with pytest.raises(jf.InputError, match=message):
        call(*make_data(rng, 6, 2))


def test_under_transforms(rng, x64):
    (X, y), fold = make_data(rng, 30, 3), rng.integers(0, 3, 30)

    def from_moments(X, alpha, fold):
        parts = (jf.moments(X[r], y[r], fold=fold[r], n_folds=3) for r in np.s_[:12, 12:])
        return jf.ridge_cv_from_moments(sum(parts), alpha).error[0]

    actual = jax.jit(jax.value_and_grad(from_moments, (0, 1)))(X, 2.0, fold)
    expected = jax.value_and_grad(lambda X, a: jf.cv_error(X, y, a, cv=fold), (0, 1))(X, 2.0)
    jax.tree.map(lambda a, b: assert_close(a, b, 1e-9), actual, expected)


def test_a_dask_cluster_maps_and_merges(rng):
    Client = pytest.importorskip("dask.distributed").Client
    (X, y), fold = make_data(rng, 90, 3), rng.integers(0, 3, 90)
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    options["scheduler_kwargs"] = {"dashboard_address": "127.0.0.1:0", "dashboard": False}
    with Client(n_workers=2, threads_per_worker=1, **options) as client:
        parts = [client.submit(jf.moments, X, y, fold=f) for X, y, f in cut([20, 55], X, y, fold)]
        moments = client.submit(sum, parts).result()
    expected = reference.cv_errors(X, y, ALPHAS, reference.folds_of(fold))[0]
    assert_close(jf.ridge_cv_from_moments(moments, ALPHAS).error, expected, 1e-10)


def test_a_fold_of_one_row_vetoes_no_alpha(rng):
    (X, Y), fold = make_data(rng, 400, 6, 200), np.r_[9, np.arange(399) % 4]
    actual = jf.ridge_cv_from_moments(jf.moments(X, Y, fold=fold))
    assert_close(actual.error, jf.ridge_cv(X, Y, cv=fold).error, 1e-9)


def test_timestamps_survive_a_transform_in_float32(rng):
    X, y = make_data(rng, 400, 3)
    X[:, 1], y = 1.7e9 + np.arange(400) / 100, y + np.arange(400) / 100
    moments = jf.moments(X, y, fold=np.arange(400) // 80)
    assert_close(jax.jit(jf.ridge_from_moments)(moments, 1.0).coef, jf.ridge(X, y, 1).coef, 1e-4)


def test_dates_in_different_units_are_the_same_fold(rng):
    (X, y), days = make_data(rng, 4, 2), np.array(["2020-01-01", "2020-01-02"] * 2)
    assert len(jf.stream_moments((X, y, days.astype(u)) for u in ("M8[s]", "M8[ns]")).folds) == 2
