"""Each picture shows the numbers of its result, on the axes that it was given."""

import jax
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import jaxfound as jf
from tests.reference import make_data

ALPHAS = np.array([1e3, 0, 1, 30])
RISING = np.argsort(ALPHAS)


@pytest.fixture
def ax():
    figure = Figure()
    yield figure.subplots()
    figure.draw_without_rendering()


def drawn(ax):
    return {line.get_label(): np.asarray(line.get_ydata()) for line in ax.lines}


def test_the_cross_validation_curve(rng, ax):
    X, Y = make_data(rng, 40, 3, 2)
    fit = jf.ridge_cv(X, Y, ALPHAS, per_target=True)
    assert jf.plot.cv_curve(fit, target=1, ax=ax) is ax
    curve, choice = ax.lines
    np.testing.assert_array_equal(curve.get_xydata(), np.c_[ALPHAS, fit.error[:, 1]][RISING])
    assert choice.get_xdata()[0] == fit.alpha[1]
    band = ax.collections[0].get_paths()[0].vertices[:, 1]
    assert band.max() == (fit.error + fit.standard_error)[:, 1].max()
    assert ax.get_xlim()[0] <= 0
    with pytest.raises(jf.InputError, match="result of ridge_path"):
        jf.plot.coefficient_path(fit, ax=ax)

    ax.clear()
    jf.plot.cv_curve(fit, ax=ax)
    np.testing.assert_allclose(ax.lines[0].get_ydata(), fit.error.mean(1)[RISING])


def test_names_on_a_path_stay_text(rng, ax):
    (X, y), names = make_data(rng, 40, 3), ["_hidden", r"a $\nonsense$ b", "<b>"]
    path = jf.ridge_path(pd.DataFrame(X, columns=names), y, ALPHAS)
    legend = jf.plot.coefficient_path(path, ax=ax).get_legend()
    shown = {text.get_text(): line for text, line in zip(legend.texts, ax.lines, strict=False)}
    for j, name in enumerate(names):
        np.testing.assert_array_equal(shown[name].get_ydata(), path.coef[RISING, j])


def test_curves_and_decompositions(rng, ax):
    X, y = make_data(rng, 40, 3)
    curve, risk = jf.learning_curve(X, y), jf.ridge_risk(X, y, ALPHAS, noise_std=1)
    parts = jf.bias_variance(X, y, X, y, ALPHAS, key=jax.random.key(0))
    assert (drawn(jf.plot.learning_curve(curve, ax=ax))["training"] == curve.train_error).all()
    lines = drawn(jf.plot.decomposition(parts, ax=ax))
    assert (lines["bias² + noise"] == parts.bias2_plus_noise[RISING]).all()
    lines = drawn(jf.plot.decomposition(risk, "approximation", ax=ax))
    total = lines["irreducible"] + lines["approximation"] + lines["estimation"]
    np.testing.assert_allclose(total, lines["test error"])
    with pytest.raises(jf.InputError, match="fix all but one"):
        jf.plot.decomposition(risk, degree=3, ax=ax)


def test_a_loss_surface_and_residuals(rng, ax):
    X, y = make_data(rng, 40, 1)
    run = jf.gradient_descent(X, y, learning_rate=0.2, return_iterates=True)
    path, least = jf.plot.loss_surface(X, y, {"descent": run}, ax=ax).lines
    np.testing.assert_array_equal(path.get_ydata(), run.history.iterates.coef[:, 0])
    np.testing.assert_allclose(least.get_xydata()[0], np.r_[run.intercept, run.coef], atol=1e-6)

    ax.clear()
    points = jf.plot.residuals(run, X, y, ax=ax).lines[0].get_xydata()
    np.testing.assert_allclose(points.sum(1), y)
