"""Derivatives equal central differences of explicit high-precision fits."""

import jax
import numpy as np
import pytest

import jaxfound as jf
from tests import reference
from tests.reference import assert_close, make_data

pytestmark = pytest.mark.usefixtures("x64")


def check(ours, theirs, arguments, rng, tolerance=1e-6):
    """Forward and reverse derivatives along a random direction, for each argument."""
    value = np.asarray(theirs(*arguments))
    mix = rng.normal(size=value.shape)
    gradients = jax.jit(jax.grad(lambda a: (ours(*a) * mix).sum()))(arguments)
    forward = jax.jit(lambda changes: jax.jvp(ours, arguments, changes))
    for k, gradient in enumerate(gradients):
        changes = tuple((i == k) * a * rng.normal(size=a.shape) for i, a in enumerate(arguments))
        up, down = (
            theirs(*(a + h * c for a, c in zip(arguments, changes, strict=True)))
            for h in (1e-6, -1e-6)
        )
        expected = np.asarray(up - down) / 2e-6
        primal, tangent = forward(changes)
        assert_close(primal, value, 1e-8)
        assert_close(tangent, expected, tolerance)
        assert (gradient * changes[k]).sum() == pytest.approx(
            (expected * mix).sum(), rel=10 * tolerance
        )


def joined(coef, intercept):
    return jax.numpy.concatenate([coef, intercept[None]])


@pytest.mark.parametrize(("fit_intercept", "standardize"), [(True, False), (False, True)])
@pytest.mark.parametrize("shape", [(15, 4), (6, 10)])
def test_ridge(rng, shape, fit_intercept, standardize):
    options = {"fit_intercept": fit_intercept, "standardize": standardize}

    def ours(X, y, alpha, w):
        model = jf.ridge(X, y, alpha, sample_weight=w, **options)
        return joined(model.coef, model.intercept)

    def theirs(X, y, alpha, w):
        return joined(*reference.ridge(X, y, alpha, w, **options))

    arguments = *make_data(rng, *shape, 2), np.array(0.7), rng.uniform(0.5, 2, shape[0])
    check(ours, theirs, arguments, rng)


@pytest.mark.parametrize("shape", [(15, 4), (6, 10)])
@pytest.mark.parametrize("kind", ["plain", "units", "duplicates"])
def test_least_squares(rng, shape, kind):
    X, y = make_data(rng, *shape)
    X *= np.logspace(-5, 5, shape[1]) if kind == "units" else 1
    # Moving the duplicates together keeps the rank, and so keeps the solution smooth.
    rows, columns = (np.r_[:n, 0] if kind == "duplicates" else np.r_[:n] for n in shape)
    check(
        lambda X, y: X[:, columns] * jf.least_squares(X[rows][:, columns], y[rows]).coef[None],
        lambda X, y: X[:, columns] * reference.ridge(X[rows][:, columns], y[rows], 0)[0],
        (X, y),
        rng,
        1e-5,
    )


@pytest.mark.parametrize("cv", [3, "loo"])
@pytest.mark.parametrize("kind", ["tall", "wide", "tied"])
def test_cross_validation_errors(rng, kind, cv):
    X, y = make_data(rng, 12, 15 if kind == "wide" else 2)
    w = rng.uniform(0.5, 2, 12)
    if kind == "tied":
        X, w = np.tile([[1.0, 1], [1, -1], [-1, 1], [-1, -1]], (3, 1)), np.ones(12)
    splits, options = cv if cv == "loo" else reference.kfold(12, 3), {"standardize": kind != "tied"}
    check(
        lambda X, y, a, w: jf.ridge_cv(X, y, a, cv=cv, sample_weight=w, **options).error,
        lambda X, y, a, w: reference.cv_errors(X, y, a, splits, w, **options)[0],
        (X, y, np.array([0.1, 4]), w),
        rng,
    )


@pytest.mark.parametrize("shape", [(15, 4), (6, 10)])
def test_degrees_of_freedom(rng, shape):
    X, y = make_data(rng, *shape)

    def theirs(X, alphas):
        squares = np.linalg.svd(X - X.mean(0), compute_uv=False)[:, None] ** 2
        return (squares / (squares + alphas)).sum(0)

    check(
        lambda X, a: jf.ridge_path(X, y, a).degrees_of_freedom, theirs, (X, np.array([0.3, 5])), rng
    )


def test_a_balanced_design():
    X, y, E = np.tile(np.eye(3), (2, 1)), np.arange(6.0), np.sin(np.arange(18.0)).reshape(6, 3)
    gradient = jax.grad(lambda X: jf.least_squares(X, y, fit_intercept=False).coef.sum())(X)
    assert (gradient * E).sum() == pytest.approx(-2.449, abs=5e-4)


@pytest.mark.parametrize("shape", [(15, 4), (6, 10)])
def test_rows_of_weight_zero_have_no_say_in_gradients(rng, shape):
    X, y = make_data(rng, *shape)

    def size(X, y, w):
        return (jf.ridge(X, y, 1, sample_weight=w).coef ** 2).sum()

    w = rng.uniform(0.5, 2, len(X)) * (np.arange(len(X)) > 0)
    actual, expected = (jax.grad(size, (0, 1, 2))(X[k:], y[k:], w[k:]) for k in (0, 1))
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours[1:], theirs, 1e-9)
    assert not actual[0][0].any()


def test_second_derivatives(rng):
    X, y = make_data(rng, 15, 3)

    def plain(X, alpha):
        return jax.numpy.linalg.solve(X.T @ X + alpha * np.eye(3), X.T @ y).sum()

    def ours(X, alpha):
        return jf.ridge(X, y, alpha, fit_intercept=False).coef.sum()

    actual, blocks = (jax.tree.leaves(jax.hessian(f, (0, 1))(X, 0.5)) for f in (ours, plain))
    for block, expected in zip(actual, blocks, strict=True):
        assert_close(block, expected, 1e-9)
