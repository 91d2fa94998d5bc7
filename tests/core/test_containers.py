"""Data frames, sparse matrices, memory maps and tensors."""

import datetime
import decimal
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy import sparse

import jaxfound as jf
from tests import reference
from tests.reference import assert_close, make_data, make_polars_frame

KEY, ALPHAS = jax.random.key(0), [1e-3, 1e3]
FRAMES = {
    "pandas": pd.DataFrame,
    "nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "polars": make_polars_frame,
    "arrow": pa.table,
    "batch": pa.record_batch,
}
every_frame = pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
USES = {
    "ridge": lambda X, y, w: jf.ridge(X, y, 1, sample_weight=w).predict(X),
    "path": lambda X, y, w: jf.ridge_path(X, y, ALPHAS, standardize=True).predict(X),
    "cv": lambda X, y, w: jf.ridge_cv(X, y, key=KEY, scoring="mae", sample_weight=w).score,
    "loo": lambda X, y, w: jf.ridge_cv(X, y, [1], cv="loo", fit_intercept=False).error,
    "nested": lambda X, y, w: jf.nested_cv(X, y, [1], cv=2, return_predictions=True).predictions,
    "curve": lambda X, y, w: jf.validation_curve(X, y, ALPHAS, cv=2, sample_weight=w).error,
    "bootstrap": lambda X, y, w: jf.bias_variance(X, y, X, y, [1], key=KEY, rounds=2).error,
    "gradient": lambda X, y, w: jf.losses.mse_gradient(jf.ridge(X, y, 9), X, y).coef,
    "descent": lambda X, y, w: jf.gradient_descent(X, y, alpha=1).coef,
    "diagnose": lambda X, y, w: jf.diagnose(X).singular_values,
    "basis": lambda X, y, w: jf.features.standardizer(X).transform(X),
}
TALL_USES = USES | {
    "huber": lambda X, y, w: jf.huber_regression(X, y).coef,
    "inference": lambda X, y, w: jf.inference(X, y, covariance="HC1").mean_interval(X).low,
}


def mixed_columns(rng, n):
    return {"<b>": rng.normal(size=n), "a $x": rng.integers(0, 9, n), "on": rng.random(n) < 0.5}


@every_frame
@pytest.mark.parametrize("rows", [30, 40_000])
def test_frames_give_the_result_of_the_array(rng, frame, rows):
    columns, w = mixed_columns(rng, rows), rng.integers(0, 3, rows)
    X = np.column_stack(list(columns.values()))
    y = X @ [1, 2, 3] + rng.normal(size=rows)
    series = frame({"y": y, "w": w})
    for name, use in TALL_USES.items():
        actual, expected = use(frame(columns), series["y"], series["w"]), use(X, y, w)
        np.testing.assert_allclose(actual, expected, rtol=1e-7, atol=1e-9, err_msg=name)


@every_frame
def test_names_reach_the_results_and_align_predictions(rng, frame):
    columns = mixed_columns(rng, 30)
    Y = {"up": columns["<b>"] + rng.normal(size=30), "down": rng.normal(size=30)}
    fit = jf.inference(frame(columns), frame(Y))
    assert list(fit.named_coef) == list(columns)
    assert (fit.named_coef["a $x"] == fit.coef[1]).all()
    assert all(name in str(fit) for name in [*columns, "target up", "target down"])
    for model in fit, jf.ridge_path(frame(columns), frame(Y)):
        backwards = frame(dict(reversed(columns.items())))
        assert (model.predict(backwards) == model.predict(frame(columns))).all()
        with pytest.raises(jf.InputError, match="lacks the columns 'a \\$x', 'on'"):
            model.predict(frame({"<b>": columns["<b>"]}))
        with pytest.raises(jf.InputError, match="'<b>'"):
            model.predict(frame(columns | {"<b>": [None, *columns["<b>"][1:].tolist()]}))


@every_frame
@pytest.mark.parametrize(
    ("values", "message"),
    [
        (["a", "b", "c"], "Column 'bad' of X holds text; encode"),
        ([datetime.datetime(2020, 1, d) for d in (1, 2, 3)], "Column 'bad' of X holds dates"),
        ([[1], [2], [3]], "Column 'bad' of X holds values that are not real"),
        ([1.5, None, 2], r"at row 1, column 1 \('bad'\); drop or replace missing"),
        ([1, None, 2], r"'bad' of X has a missing value at row 1|row 1, column 1 \('bad'\)"),
        ([True, None, False], "'bad' of X has a missing value at row 1"),
    ],
)
def test_unusable_columns_are_named(frame, values, message):
    with pytest.raises(jf.InputError, match=message):
        jf.ridge(frame({"good": [1.0, 2.0, 4.0], "bad": values}), [1, 2, 3], 1)


def test_other_kinds_of_column_and_frame():
    y = [1, 2, 4]
    with pytest.raises(jf.InputError, match="'c' of X holds categories"):
        jf.ridge(pd.DataFrame({"c": pd.Categorical(y)}), y, 1)
    with pytest.raises(jf.InputError, match="lazy; collect it"):
        jf.ridge(make_polars_frame({"a": y}).lazy(), y, 1)
    money = make_polars_frame({"a": [decimal.Decimal(v) / 2 for v in y]})
    for frame in money, pd.DataFrame(money.to_dict(as_series=False)):
        assert_close(jf.least_squares(frame, y).coef, [2.0], 1e-12)
    thin = pd.DataFrame({"a": y}, dtype=pd.SparseDtype(float, 0))
    assert jf.least_squares(thin, y).named_coef == pytest.approx({"a": 1})
    twice = pd.DataFrame(np.c_[y, y], columns=["a", "a"])
    assert_close(jf.least_squares(twice, y).predict(twice), y, 1e-12)


@pytest.mark.parametrize("name", ["y", "sample_weight", "groups", "cv"])
def test_indexes_that_disagree_are_refused(rng, name):
    X = pd.DataFrame(rng.normal(size=(20, 2)))
    values = pd.Series(np.arange(20) % 5 + 1)
    assert jf.ridge_cv(X, **{"y": values, name: values}).coef.shape == (2,)
    with pytest.raises(jf.InputError, match=f"X and {name} have different indexes"):
        jf.ridge_cv(X, **{"y": values, name: values[::-1]})


def sparse_data(rng, n, d):
    """With a timestamp, a constant, an empty column and a common dummy."""
    X = rng.normal(size=(n, d)) * (rng.random((n, d)) < 0.1)
    X[:, :4] = np.c_[1e9 + rng.integers(0, 9, n), np.full(n, 0.3), np.zeros(n), rng.random(n) < 0.9]
    return X, X[:, 3:] @ rng.normal(size=d - 3) + rng.normal(size=n), rng.integers(0, 3, n)


@pytest.mark.parametrize("shape", [(300, 12), (20, 70)])
@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_sparse_matrices_give_the_result_of_the_array(rng, shape, kind):
    X, y, w = sparse_data(rng, *shape)
    X[:, 0] -= 1e9 - 100
    for name, use in (TALL_USES if shape[0] > shape[1] else USES).items():
        np.testing.assert_allclose(use(kind(X), y, w), use(X, y, w), 1e-6, 1e-8, err_msg=name)


@pytest.mark.parametrize("shape", [(200, 8), (10, 45)])
@pytest.mark.parametrize("alpha", [0, 1e-3])
@pytest.mark.parametrize("standardize", [False, True])
def test_hard_sparse_data_against_exact_arithmetic(rng, shape, alpha, standardize):
    X, y, w = sparse_data(rng, *shape)
    X[:, 4], X[:, 5], w = 1e8 * rng.normal(size=len(X)), X[:, 6], w + 1
    X[1] = X[0]
    options, splits = {"sample_weight": w, "standardize": standardize}, reference.kfold(len(X), 2)
    fit = jf.ridge_cv(sparse.csr_array(X), y, [alpha], cv=2, **options)
    sizes = X.std(0) + 1
    assert_close(fit.coef * sizes, reference.ridge(X, y, alpha, **options)[0] * sizes, 1e-7)
    assert_close(fit.error, reference.cv_errors(X, y, [alpha], splits, **options)[0], 1e-7)


def test_a_sparse_matrix_is_checked_and_left_as_it_was():
    X = sparse.csr_array(([1.0, 2, 3, 4], [1, 0, 0, 1], [0, 3, 4, 4]), shape=(3, 2))
    assert_close(jf.ridge(X, [1, 2, 4], 1).coef, jf.ridge(X.toarray(), [1, 2, 4], 1).coef, 1e-12)
    assert X.indices.tolist() == [1, 0, 0, 1]
    X.data[3] = np.nan
    with pytest.raises(jf.InputError, match="NaN at row 1, column 1"):
        jf.ridge(X, [1, 2, 4], 1)


def extra_bytes(call):
    call()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("shape", [(200_000, 300), (300, 200_000)])
def test_a_sparse_matrix_is_never_made_dense(rng, shape):
    X, y = sparse.random_array(shape, density=1e-3, rng=rng), rng.normal(size=shape[0])
    assert extra_bytes(lambda: jf.ridge_cv(X, y).predict(X)) < 8 * np.prod(shape) / 4


def test_memory_maps_and_frames_are_read_in_place(rng, tmp_path):
    X, y = make_data(rng, 200_000, 60, dtype=np.float16)
    np.save(tmp_path / "X.npy", X)
    expected = jf.ridge(X.astype("f4"), y.astype("f4"), 1).coef
    for held in np.load(tmp_path / "X.npy", mmap_mode="r"), make_polars_frame(X.astype("f4")):
        assert_close(jf.ridge(held, y, 1).coef, expected, 1e-4)
        assert extra_bytes(lambda: jf.ridge(held, y, 1).predict(held)) < X.size  # noqa: B023


@pytest.mark.parametrize("dtype", ["float64", "float16", "bfloat16"])
def test_torch_tensors(rng, dtype):
    torch = pytest.importorskip("torch")
    X, y = (torch.tensor(a).to(getattr(torch, dtype)) for a in make_data(rng, 40, 3))
    expected = reference.ridge(X.double().numpy(), y.double().numpy(), 1)[0]
    fit = jf.ridge(X.requires_grad_(), y, 1)
    assert fit.coef.dtype == jnp.promote_types(dtype, "float32")
    assert_close(fit.coef, expected, 1e-5)
    assert fit.predict(X).shape == (40,)
