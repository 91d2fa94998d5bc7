"""A model with only the four required methods gets splits, scorers, rules and every backend."""

import jax
import numpy as np
import pytest

from jaxfound._backend.arrays import matmul
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._selection.driver import run_cv
from jaxfound._selection.held_out import HeldOut
from jaxfound._selection.path_solver import CVConfig, CVResult, PathSolver
from tests import reference
from tests.reference import assert_close, make_data, put_on_device

ALPHAS = np.array([0.02, 0.1, 0.3, 0.6, 1.0])


def fit_thresholded(xp, X, Y, alphas):
    """The mean of each x·y, soft-thresholded: the lasso for orthonormal columns."""
    means = (matmul(X.T, Y) / len(X))[:, None]
    return xp.sign(means) * xp.maximum(abs(means) - alphas[None], 0)


def predict_splits(dataset, cv_splits, alphas):
    parts = []
    for train, test in zip(cv_splits.trains, cv_splits.tests, strict=True):
        coef = fit_thresholded(dataset.xp, *dataset.take(train)[:2], alphas[:, None])
        parts.append((dataset.take(test).X[:, :, None, None] * coef[None]).sum(1))
    return dataset.xp.concatenate(parts)


def refit(dataset, alpha):
    coef = fit_thresholded(dataset.xp, dataset.X, dataset.Y, alpha[None])[:, 0]
    return coef, 0 * coef[0]


class ThresholdSolver(PathSolver):
    result_type = CVResult

    @classmethod
    def init_state(cls, dataset, cv_splits, alphas, config):
        solver = cls()
        solver.alphas, solver.dataset, solver.run = alphas, dataset, dataset.backend.run
        solver.held_out = HeldOut(dataset, cv_splits, np.zeros(dataset.Y.shape[1]))
        return solver

    def make_grid(self):
        return self.alphas

    def predict_held_out(self, alphas):
        return self.run(predict_splits, self.dataset, self.held_out.cv_splits, alphas)

    def refit_model(self, alpha):
        return self.run(refit, self.dataset, alpha)


@pytest.mark.parametrize("scoring", [None, "r2", "mae"])
@pytest.mark.parametrize("mode", ["numpy", "device", "jit"])
def test_a_new_model_joins_through_the_protocol(rng, x64, mode, scoring):
    X, Y = make_data(rng, 30, 4, 3)
    X, Y = (X - X.mean(0)) / X.std(0) / 2, Y - Y.mean(0)

    def fit(X, Y):
        config = CVConfig.validate(True, scoring, "min", True)
        return run_cv(
            ThresholdSolver, ValidatedInputs.validate(X, Y, None), ALPHAS, 3, None, None, config
        )

    result = (jax.jit(fit) if mode == "jit" else fit)(
        *((X, Y) if mode == "numpy" else put_on_device((X, Y)))
    )
    predictions = np.concatenate(
        [
            np.tensordot(X[test], fit_thresholded(np, X[train], Y[train], ALPHAS[:, None]), 1)
            for train, test in reference.kfold(30, 3)
        ]
    )
    errors = predictions - Y[:, None]
    best = (abs(errors) if scoring == "mae" else errors**2).mean(0)[::-1].argmin(0)
    best = len(ALPHAS) - 1 - best
    assert_close(result.error, (errors**2).mean(0), 1e-12)
    np.testing.assert_array_equal(result.alpha, ALPHAS[best])
    assert_close(result.predictions, predictions[:, best, range(3)], 1e-12)
    assert_close(result.coef, fit_thresholded(np, X, Y, ALPHAS[best][None])[:, 0], 1e-12)
