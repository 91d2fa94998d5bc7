import chex
import jax
import numpy as np
import pytest
from scipy import special
from sklearn import metrics

import jaxfound as jf
from tests.reference import assert_close, make_data


def test_textbook_sums_of_squares():
    X, y = np.zeros((4, 1)), [1, 2, 3, 4]
    losses = [jf.losses.mse(jf.LinearModel(np.zeros(1), level), X, y) for level in range(1, 6)]
    assert [2 * 4 * loss for loss in losses] == [14, 6, 6, 14, 30]


@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("targets", [None, 3])
def test_automatic_and_analytic_gradients_equal_the_formula(rng, x64, targets, weighted):
    X, y = make_data(rng, 20, 4, targets)
    beta = rng.normal(size=(5, *y.shape[1:]))
    weights = rng.integers(0, 4, 20) if weighted else None
    rows = np.arange(20).repeat(weights if weighted else 1)
    design = np.c_[np.ones(20), X][rows]
    expected = -design.T @ (y[rows] - design @ beta) / len(rows)

    model = jf.LinearModel(beta[1:], beta[0])
    for gradient in jax.jit(jax.grad(jf.losses.mse)), jf.losses.mse_gradient:
        actual = gradient(model, X, y, sample_weight=weights)
        assert_close(np.concatenate([actual.intercept[None], actual.coef]), expected, 1e-13)


def test_the_ridge_loss_spares_the_intercept(rng):
    X, y = make_data(rng, 20, 2)
    model = jf.LinearModel(np.array([1.0, 2]), 100.0)
    penalty = jf.losses.ridge(model, X, y, 8) - jf.losses.mse(model, X, y)
    assert penalty == pytest.approx(8 * 5 / (2 * 20))


def test_the_ridge_loss_is_flat_at_the_ridge_fit(rng, x64):
    X, Y = make_data(rng, 20, 4, 2)
    alpha, weights = np.array([0.5, 9]), rng.uniform(size=20)
    model = jf.ridge(X, Y, alpha, sample_weight=weights)
    gradient = jax.grad(jf.losses.ridge)(model, X, Y, alpha, sample_weight=weights)
    chex.assert_trees_all_close(gradient, jax.tree.map(np.zeros_like, model), atol=1e-13)


def test_integers_do_not_wrap_around():
    X, y = np.array([[200]], "u1"), np.array([0], "u1")
    assert jf.losses.mse(jf.LinearModel(np.array([2], "u1"), 0), X, y) == 400**2 / 2


def test_a_column_of_targets_is_not_broadcast_against_a_vector(rng):
    X, y = make_data(rng, 5, 2)
    with pytest.raises(jf.InputError, match="reshape y"):
        jf.losses.mse(jf.least_squares(X, y), X, y[:, None])


def test_robust_losses_equal_their_references(rng):
    X, y = make_data(rng, 20, 2)
    model, w = jf.LinearModel(np.ones(2), 2.0), rng.uniform(size=20)
    fitted, weighted = model.predict(X), {"sample_weight": w}
    pairs = [
        (
            jf.losses.mae(model, X, y, **weighted),
            metrics.mean_absolute_error(y, fitted, **weighted),
        ),
        (jf.losses.quantile(model, X, y, 0.2), metrics.mean_pinball_loss(y, fitted, alpha=0.2)),
        (jf.losses.huber(model, X, y, 1.5), special.huber(1.5, y - fitted).mean()),
    ]
    np.testing.assert_allclose(*zip(*pairs, strict=True), rtol=1e-13)


@pytest.mark.parametrize("loss", [jf.losses.mae, jf.losses.huber])
@pytest.mark.parametrize(("residual", "expected"), [(0, 0), (200, 1), (-1e30, -1)])
def test_derivatives_at_zero_and_far_out(loss, residual, expected):
    model, y = jf.LinearModel(np.zeros(1), 0.0), np.array([residual], "f4")
    assert jax.grad(loss, 2)(model, np.zeros((1, 1)), y) == expected


@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_long_sums_in_narrow_types(dtype):
    model = jf.LinearModel(np.zeros((1, 2), dtype), np.zeros(2, dtype))
    X, Y = np.ones((10**6, 1), dtype), np.full((10**6, 2), 0.7, dtype)
    assert jf.losses.mse(model, X, Y) == pytest.approx(0.49, rel=1e-3)
    assert jf.losses.mse_gradient(model, X, Y).intercept == pytest.approx([-0.7, -0.7], rel=1e-3)
