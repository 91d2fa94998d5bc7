"""Under a float32 transform a result agrees with float64 arithmetic, or its status says not."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfound as jf
from tests import reference
from tests.reference import assert_close, make_data


def test_powers_of_years(rng):
    t = rng.integers(1990, 2021, 200).astype("f4")
    X, y = np.c_[t, t**2, t**3], 1e-2 * (t - 2005) ** 3
    model, (coef, intercept) = jax.jit(jf.ridge)(X, y, 0.01), reference.ridge(X, y, 0.01)
    np.testing.assert_allclose(model.coef, coef, 1e-3)
    assert_close(model.intercept, intercept, 1e-3)


def test_the_rank_is_the_same_inside_and_outside_jit(rng):
    X = rng.normal(size=(1200, 128)).astype("f4")
    X[:, 5] += 30
    X = (X - X.mean(1, keepdims=True)) / X.std(1, keepdims=True)
    y = (X[:, :9].sum(1) + rng.normal(size=1200)).astype("f4")
    assert_close(jax.jit(jf.least_squares)(X, y).coef, jf.least_squares(X, y).coef, 1e-3)


def test_host_float64_data_keep_their_digits_beside_a_traced_alpha(rng):
    X = rng.normal(size=(100, 2))
    Z = np.c_[X[:, 0], X[:, 0] + 1e-7 * X[:, 1]]
    assert_close(jax.jit(lambda a: jf.ridge(Z, X[:, 1], a))(0.0).coef, [-1e7, 1e7], 1e-3)


def test_traced_integers_keep_their_digits(rng):
    start, length = rng.integers(0, 10**9, 50), rng.integers(0, 100, 50)
    X, y = np.c_[start, start + length].astype("i4"), (rng.normal(size=50) + length).astype("f4")
    assert_close(jax.jit(jf.least_squares)(X, y).coef, reference.ridge(X, y, 0)[0], 1e-3)


@functools.cache
def compile_fit(kind):
    cv = {"folds": 3, "loo": "loo"}.get(kind)
    if cv is None:
        return jax.jit(lambda X, y, alpha, w: jf.ridge(X, y, alpha, sample_weight=w))
    return jax.jit(lambda X, y, alpha, w: jf.ridge_cv(X, y, alpha, cv=cv, sample_weight=w))


@pytest.mark.parametrize("shape", [(24, 5), (9, 16)])
@pytest.mark.parametrize("kind", ["single", "folds", "loo"])
def test_random_hard_problems(kind, shape):
    (N, D), solved = shape, 0
    for seed in range(60):
        rng = np.random.default_rng(seed)
        X, y = make_data(rng, N, D)
        X = X[:, :1] + X * 10.0 ** -rng.choice([0, 0, 2, 4])
        X *= 10.0 ** (rng.uniform(-1, 1, D) * rng.choice([0, 2, 4]))
        X[:, 1] += X[:, 1].std() * rng.choice([0, 1e3])
        y = rng.choice([y, X[:, 2] / X[:, 2].std() + 1e-4 * y])
        X, y = X.astype("f4"), y.astype("f4")
        alpha = np.float32(10.0 ** rng.integers(-5, 4))
        weights = (10 ** (rng.uniform(-1, 1, N) * rng.choice([0, 3]))).astype("f4")
        fit = compile_fit(kind)(X, y, alpha, weights)
        if fit.status != jf.Status.OK:
            continue
        solved += 1
        assert_close(fit.coef, reference.ridge(X, y, alpha, weights)[0], 1e-3)
        if kind != "single":
            splits = "loo" if kind == "loo" else reference.kfold(N, 3)
            assert_close(fit.error, reference.cv_errors(X, y, [alpha], splits, weights)[0], 1e-3)
    assert solved >= 57


@pytest.mark.parametrize("shape", [(40, 4), (6, 10)])
def test_derivatives_through_the_float64_fallback(rng, shape):
    X, y = make_data(rng, *shape)
    X, y = (X[:, :1] + 1e-3 * X).astype("f4"), y.astype("f4")

    def compute_size(X, y, alpha):
        return (jf.ridge(X, y, alpha).coef ** 2).sum()

    arguments, compute_gradients = (X, y, np.float32(1e-5)), jax.grad(compute_size, (0, 1, 2))
    reverse = compute_gradients(*arguments)
    forward = jax.jacfwd(compute_size, 2)(*arguments)
    curvature = jax.grad(jax.grad(compute_size, 2), 2)(*arguments)

    def compute_exact_size(X, y, alpha):
        Z = X - X.mean(0)
        return (jnp.linalg.solve(Z.T @ Z + alpha * np.eye(shape[1]), Z.T @ y) ** 2).sum()

    with jax.enable_x64(True):
        wide = [np.asarray(argument, np.float64) for argument in arguments]
        expected = jax.tree.map(np.asarray, jax.grad(compute_exact_size, (0, 1, 2))(*wide))
        expected_curvature = float(jax.grad(jax.grad(compute_exact_size, 2), 2)(*wide))
    for actual, exact in zip((*reverse, forward), (*expected, expected[2]), strict=True):
        assert_close(actual, exact, 1e-3)
    assert_close(curvature, expected_curvature, 1e-3)


def test_a_traced_fit_can_be_exported(rng):
    X, y = make_data(rng, 30, 3, dtype=np.float32)
    X[:, 2] = X[:, 1]
    fit = jax.jit(lambda X, y: jf.least_squares(X, y).coef)
    allowed = [jax.export.DisabledSafetyCheck.custom_call("lapack_dgesvd_ffi")]
    exported = jax.export.export(fit, platforms=["cpu"], disabled_checks=allowed)(X, y)
    with jax.default_device(jax.devices("cpu")[0]):
        assert_close(exported.call(X, y), reference.ridge(X, y, 0)[0], 1e-3)


@pytest.mark.parametrize("columns", [3, 15])
def test_gradients_through_masked_weights(rng, columns):
    (X, y), v = make_data(rng, 6, columns, dtype=np.float32), np.full(columns, 0.1, "f4")
    masks = np.array([np.arange(6) >= 2, np.zeros(6)], "f4")

    def compute_size(v, X, y, mask):
        weights = mask * jax.nn.sigmoid(jnp.matmul(X, v, precision="highest"))
        return (jf.ridge(X, y, 1.0, sample_weight=weights).coef ** 2).sum()

    expected = jax.grad(compute_size)(v, X[2:], y[2:], np.ones(4, "f4"))
    batched = jax.vmap(compute_size, (None, None, None, 0))
    each = jax.vmap(jax.grad(compute_size), (None, None, None, 0))(v, X, y, masks)
    assert_close(jax.grad(compute_size)(v, X, y, masks[0]), expected, 1e-3)
    assert_close(each[0], expected, 1e-3)
    assert np.isnan(each[1]).all()

    def ignore_failure(v):
        fit = jax.vmap(
            lambda mask: jf.ridge(
                X,
                y,
                1.0,
                sample_weight=mask * jax.nn.sigmoid(jnp.matmul(X, v, precision="highest")),
            )
        )
        return (fit(masks).coef[0] ** 2).sum()

    assert np.isnan(batched(v, X, y, masks)[1])
    assert_close(jax.grad(ignore_failure)(v), expected, 1e-3)


def test_an_unconverged_descent_has_nan_derivatives_in_both_modes(rng):
    X, y = make_data(rng, 100, 3)

    def fit(alpha):
        return jf.gradient_descent(X, y, alpha=alpha, loss=jf.losses.huber, steps=2).coef[0]

    assert np.isnan(jax.grad(fit)(1.0))
    assert np.isnan(jax.jvp(fit, (1.0,), (1.0,))[1])


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_the_dummy_of_one_cluster_has_no_standard_error(rng, dtype):
    (X, y), groups = make_data(rng, 100, 3), np.arange(100) // 10
    X, y = np.c_[X, groups == 4].astype(dtype), y.astype(dtype)
    actual = reference.jitted(jf.inference)(X, y, groups=groups).stderr
    assert np.isnan(actual[3])
    assert_close(actual[:3], jf.inference(X, y, groups=groups).stderr[:3], 1e-3)


@pytest.mark.parametrize("size", [2, 3])
def test_a_batch_of_models_predicts_only_through_vmap(rng, size):
    (X, y), alphas = make_data(rng, 100, 3), jnp.logspace(-1, 3, size)
    models = jax.vmap(lambda alpha: jf.ridge(X, y, alpha))(alphas)
    paths = jax.vmap(lambda alpha: jf.ridge_path(X, y, alpha * np.arange(1, 4)))(alphas)
    for batch in models, paths:
        with pytest.raises(jf.InputError, match="vmap"):
            batch.predict(X)
    expected = jf.ridge_path(X, y, alphas).predict(X)
    assert_close(jax.vmap(lambda model: model.predict(X))(models), expected, 1e-4)
    assert_close(jf.ridge(X, np.c_[y, y, y], 0.1).predict(X)[:, 2], expected[0], 1e-4)


@pytest.mark.parametrize("columns", [3, 40])
def test_traced_masks_as_splits(rng, columns):
    (X, y), masks = make_data(rng, 30, columns), rng.random((3, 30)) < 0.7
    options = {"scoring": "correlation", "return_predictions": True, "standardize": True}

    def fit(train, test):
        return jf.ridge_cv(X, y, [1.0], cv=[(train, test)], **options)

    errors = jax.vmap(lambda mask: jf.cv_error(X, y, 1.0, cv=[(mask, ~mask)]))(masks)
    fits = jax.jit(jax.vmap(fit))(masks, np.array([~masks[0], ~masks[1], masks[2]]))
    splits = [(np.flatnonzero(mask), np.flatnonzero(~mask)) for mask in masks]
    assert_close(errors, reference.cv_errors(X, y, [1.0], splits)[1][:, 0], 1e-4)
    assert fits.status.tolist() == [jf.Status.OK, jf.Status.OK, jf.Status.FAILED]  # an overlap
    expected = fit(*splits[0])
    assert_close(fits.score[0], expected.score, 1e-3)
    np.testing.assert_allclose(fits.predictions[0], expected.predictions, 1e-3, 1e-3)


@pytest.mark.parametrize("shape", [(60, 6), (10, 16)])
@pytest.mark.parametrize("kind", ["single", "folds"])
def test_columns_in_very_different_units(kind, shape):
    (N, D), alpha, weights = shape, np.float32(1), np.ones(shape[0], "f4")
    for seed in range(12):
        rng = np.random.default_rng(seed)
        Z, y = make_data(rng, N, D, dtype=np.float32)
        X = [
            Z * np.where(np.arange(D) == seed % D, 10.0 ** rng.integers(9, 19), 1),
            Z * rng.permutation(np.logspace(-7, 7, D)),
            rng.uniform(0, 100, (N, 1)) ** np.linspace(1, 6, D),
        ][seed % 3].astype("f4")
        fit = compile_fit(kind)(X, y, alpha, weights)
        coef, sizes = reference.ridge(X, y, alpha)[0], X.astype("f8").std(0)
        assert_close(fit.coef, coef, 1e-3)
        assert_close(fit.coef * sizes, coef * sizes, 1e-3)
        if kind == "folds":
            errors = reference.cv_errors(X, y, [alpha], reference.kfold(N, 3))[0]
            assert_close(fit.error, errors, 1e-3)


@pytest.mark.parametrize("shape", [(400, 140), (140, 200)])
def test_large_problems_in_the_fallback(rng, shape):
    fit, (X, y) = jax.jit(jf.least_squares), make_data(rng, *shape)
    for orders in 0, 2, 9:
        A = (X[:, :1] + 1e-3 * X) * rng.permutation(np.logspace(0, orders, shape[1]))
        A, y = A.astype("f4"), y.astype("f4")
        assert_close(fit(A, y).coef, jf.least_squares(A.astype("f8"), y).coef, 1e-3)


@pytest.mark.parametrize("columns", [4, 16])
def test_folds_of_many_blocks(rng, columns):
    X, y = make_data(rng, 9001, columns, dtype=np.float32)
    weights = rng.integers(0, 3, len(X)).astype("f4")
    actual = compile_fit("folds")(X, y, np.float32(1), weights)
    expected = jf.ridge_cv(X.astype("f8"), y, [1.0], cv=3, sample_weight=weights)
    assert_close(actual.fold_error, expected.fold_error, 1e-3)
    assert_close(actual.coef, expected.coef, 1e-3)


def test_the_default_grid_reaches_columns_beside_nanosecond_timestamps(rng):
    X, y = make_data(rng, 60, 6, dtype=np.float32)
    X[:, 2] = 1.7e18 + 3e16 * rng.normal(size=60)
    expected = jf.ridge_cv(X.astype("f8"), y)
    assert_close(jax.jit(jf.ridge_cv)(X, y).error, expected.error, 1e-3)


@pytest.mark.parametrize("shape", [(60, 6), (10, 16)])
def test_a_traced_penalty_factor_of_zero(rng, shape):
    (X, y), factors = make_data(rng, *shape, dtype=np.float32), np.arange(shape[1]) % 5.0

    def fit(factors):
        return jf.ridge_cv(X, y, [1.0], cv=3, penalty_factor=factors)

    actual, expected = jax.jit(fit)(factors), fit(factors)
    assert_close(actual.coef, expected.coef, 1e-3)
    assert_close(actual.error, expected.error, 1e-3)


@pytest.mark.parametrize("transform", [reference.eager, jax.jit])
def test_nearly_dependent_unpenalised_columns_of_wide_data(rng, transform):
    factors = np.r_[0, 0, np.ones(14)]
    fit = transform(lambda X, y: jf.ridge(X, y, 1.0, penalty_factor=factors))
    for gap in 1e-6, 1e-5, 1e-3:
        X, y = rng.normal(size=(10, 16)).astype("f4"), rng.normal(size=10).astype("f4")
        X[:, 1] = X[:, 0] + gap * X[:, 1]
        Z = X - X.mean(0, dtype="f8")
        stacked = np.r_[Z, np.diag(factors)], np.r_[y, np.zeros(16)]
        assert_close(fit(X, y).coef, np.linalg.lstsq(*stacked)[0], 1e-3)


def test_a_dual_solution_that_underflows_float32(rng):
    X, y = make_data(rng, 10, 16)
    X, y = (1e15 * X).astype("f4"), (1e-8 * y).astype("f4")
    assert_close(1e23 * jax.jit(jf.ridge)(X, y, 1.0).coef, 1e23 * reference.ridge(X, y, 1)[0], 1e-3)
