"""Ridge and cross-validation by the textbook formulas, in 250-digit arithmetic."""

import contextlib
import decimal
from decimal import Decimal

import jax
import numpy as np
import pytest

decimal.DefaultContext.prec = decimal.getcontext().prec = 250
_exactly = np.vectorize(Decimal, otypes=[object])


def precise(values):
    return _exactly(np.asarray(values, np.float64))


def _solve(matrix, rhs):
    work, n = np.concatenate([matrix, rhs], axis=1), len(matrix)
    for k in range(n):
        work[k] = work[k] / work[k, k]
        others = np.arange(n) != k
        work[others] -= work[others, k : k + 1] * work[k]
    return work[:, n:]


def _deviations(X, w):
    variance = w @ (X - w @ X / w.sum()) ** 2 / w.sum()
    return np.array([v.sqrt() if v > Decimal("1e-400") else Decimal(1) for v in variance])


def _scale(X, w, standardize, penalty_factor):
    scale = _deviations(X, w) if standardize else precise(np.ones(X.shape[1]))
    if penalty_factor is None:
        return scale
    return scale * np.array([f.sqrt() or Decimal("1e-30") for f in precise(penalty_factor)])


def _fit(X, Y, alpha, w, fit_intercept, scale):
    X, Y, w = X[w > 0], Y[w > 0], w[w > 0]
    x_mean, y_mean = (w @ a / w.sum() * int(fit_intercept) for a in (X, Y))
    Z, Y = (X - x_mean) / scale, Y - y_mean
    alpha = Decimal(float(alpha)) or Decimal("1e-110")  # the limit is the minimum-norm solution
    if Z.shape[1] <= len(Z):
        coef = _solve(Z.T * w @ Z + np.diag([alpha] * Z.shape[1]), Z.T * w @ Y)
    else:
        coef = Z.T @ _solve(Z @ Z.T + np.diag(alpha / w), Y)
    coef = coef / scale[:, None]
    return coef, y_mean - x_mean @ coef


def _prepare(X, y, sample_weight):
    w = np.ones(len(X)) if sample_weight is None else sample_weight
    return precise(X), precise(y).reshape(len(X), -1), precise(w)


def ridge(
    X, y, alpha, sample_weight=None, fit_intercept=True, standardize=False, penalty_factor=None
):
    """Coefficients and intercept."""
    X, Y, w = _prepare(X, y, sample_weight)
    coef, intercept = _fit(X, Y, alpha, w, fit_intercept, _scale(X, w, standardize, penalty_factor))
    shape = np.shape(y)[1:]
    return coef.astype(float).reshape(-1, *shape), intercept.astype(float).reshape(shape)


def held_out(
    X,
    y,
    alphas,
    splits,
    sample_weight=None,
    fit_intercept=True,
    standardize=False,
    penalty_factor=None,
):
    """For each split, the residuals (rows, alphas, targets) of explicit refits."""
    X, Y, w = _prepare(X, y, sample_weight)
    loo = isinstance(splits, str)
    residuals = []
    for train, test in leave_one_out(len(X)) if loo else splits:
        rows = slice(None) if loo else train
        scale = _scale(X[rows], w[rows], standardize, penalty_factor)
        fits = [_fit(X[train], Y[train], a, w[train], fit_intercept, scale) for a in alphas]
        each = [Y[test] - X[test] @ coef - intercept for coef, intercept in fits]
        residuals.append(np.stack(each, axis=1).astype(float))
    return residuals


def cv_errors(X, y, alphas, splits, sample_weight=None, **options):
    """The pooled errors and each split's."""
    residuals = held_out(X, y, alphas, splits, sample_weight, **options)
    w = np.ones(len(X)) if sample_weight is None else np.asarray(sample_weight, float)
    tests = [test for _, test in (leave_one_out(len(X)) if isinstance(splits, str) else splits)]
    sums = np.array([np.tensordot(w[t], e**2, 1) for t, e in zip(tests, residuals, strict=True)])
    totals = np.array([w[test].sum() for test in tests])
    folds = sums / np.where(totals > 0, totals, 1)[:, None, None]
    shape = (len(alphas), *np.shape(y)[1:])
    return (sums.sum(0) / totals.sum()).reshape(shape), folds.reshape(-1, *shape)


def leave_one_out(n):
    return folds_of(np.arange(n))


def kfold(n, k):
    return folds_of(np.repeat(np.arange(k), [len(part) for part in np.array_split(range(n), k)]))


def folds_of(labels):
    return [(np.flatnonzero(labels != k), np.flatnonzero(labels == k)) for k in np.unique(labels)]


def assert_close(actual, expected, tolerance):
    """Assert finite values that are equal to within `tolerance` of the largest expected entry."""
    assert np.shape(actual) == np.shape(expected)
    assert np.isfinite(expected).all()
    limit = tolerance * np.abs(expected).max()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=limit, equal_nan=False)


def assert_trees_close(actual, expected, tolerance):
    """Assert finite leaves that are equal to within `tolerance`, relative or absolute."""
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(theirs).all()
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, equal_nan=False, strict=True)


def put_on_device(data):
    """Place arrays where the NumPy backend cannot take them: on a GPU, or on two CPU devices."""
    if jax.default_backend() != "cpu":
        return jax.device_put(data)
    mesh = jax.sharding.Mesh(jax.devices()[:2], "all")
    return jax.device_put(data, jax.NamedSharding(mesh, jax.P()))


def make_polars_frame(data):
    """GPU hosts have no polars, so a test that needs it is skipped there."""
    return pytest.importorskip("polars").DataFrame(data)


def make_data(rng, n, d, targets=None, dtype=np.float64):
    """Correlated columns with a non-zero mean, and noisy targets."""
    X = rng.normal(size=(n, d)) + 0.7 * rng.normal(size=(n, 1)) + rng.normal(size=d)
    shape = () if targets is None else (targets,)
    y = X @ rng.normal(size=(d, *shape)) / d**0.5 + rng.normal(size=(n, *shape)) + 2
    return X.astype(dtype), y.astype(dtype)


def jitted(function):
    """`function` with X and y traced, in their own precision, and NumPy results."""

    def call(X, y, *args, **options):
        with jax.enable_x64(X.dtype != np.float32):
            result = jax.jit(lambda X, y: function(X, y, *args, **options))(X, y)
            return jax.tree.map(np.asarray, result)

    return call


@contextlib.contextmanager
def compilations():
    """A list that gets an entry for each program compiled."""
    compiled = []

    def listen(event, *_, **__):
        compiled.extend([event] * event.endswith("backend_compile_duration"))

    jax.monitoring.register_event_duration_secs_listener(listen)
    try:
        yield compiled
    finally:
        jax.monitoring.unregister_event_duration_listener(listen)


def eager(function):
    return function
