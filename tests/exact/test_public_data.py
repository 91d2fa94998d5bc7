import json

import numpy as np
import pytest

import jaxfound as jf
from tests.reference import eager, jitted

# Correct digits that an exact solve of the float64 input has in its worst coefficient.
EXACT_DIGITS = {
    "Norris": 14.1,
    "Pontius": 13.5,
    "NoInt1": 14.7,
    "NoInt2": 15.0,
    "Filip": 7.6,
    "Longley": 14.6,
    "Wampler1": 15.0,
    "Wampler2": 13.2,
    "Wampler3": 15.0,
    "Wampler4": 15.0,
    "Wampler5": 15.0,
}


def nist(public_data, name):
    certified = json.loads((public_data / "nist" / "certified.json").read_text())[name]
    data = np.loadtxt(public_data / "nist" / f"{name}.dat", skiprows=60)
    y, X, expected = data[:, 0], data[:, 1:], np.array(certified["coef"], float)
    if X.shape[1] == 1:
        X = X ** np.arange(1, len(expected) - certified["intercept"] + 1)
    return X, y, expected, certified


@pytest.mark.parametrize("mode", [eager, jitted])
@pytest.mark.parametrize("name", EXACT_DIGITS)
def test_nist_within_one_digit_of_the_exact_solve(public_data, name, mode):
    X, y, expected, certified = nist(public_data, name)
    model = mode(jf.least_squares)(X, y, fit_intercept=certified["intercept"])
    actual = np.r_[model.intercept, model.coef][-len(expected) :]
    digits = -np.log10(max(abs(actual / expected - 1).max(), 1e-15))
    print(f"{name}: {digits:.1f} digits")
    assert digits >= EXACT_DIGITS[name] - 1


@pytest.mark.parametrize("name", EXACT_DIGITS)
def test_nist_standard_deviations_to_six_digits(public_data, name):
    X, y, coef, certified = nist(public_data, name)
    fit = jf.inference(X, y, fit_intercept=certified["intercept"])
    actual = np.r_[np.r_[fit.intercept_stderr, fit.stderr][-len(coef) :], fit.residual_std, fit.r2]
    expected = np.float64([*certified["sd"], certified["resid_sd"], certified["r2"]])
    errors = abs(actual - expected) / np.where(expected > 0, expected, 1)  # two sets fit exactly
    print(f"{name}: {-np.log10(errors.max()):.1f} digits in the standard deviations")
    assert errors.max() < 1e-6


def test_prostate_figures(public_data):
    table = np.loadtxt(public_data / "prostate.csv", str, delimiter=",", skiprows=1)
    X, y, train = table[:, :8].astype(float), table[:, 8].astype(float), table[:, 9] == "True"
    X = (X - X.mean(0)) / X.std(0, ddof=1)
    model = jf.least_squares(X[train], y[train])
    assert model.intercept == pytest.approx(2.4649, abs=5e-5)
    assert model.coef[0] == pytest.approx(0.6795, abs=5e-5)
    assert np.mean((y[~train] - model.predict(X[~train])) ** 2) == pytest.approx(0.521, abs=5e-4)
    held_out = jf.ridge_cv(X, y, [0], cv=[(train, ~train)])
    assert held_out.error[0] == pytest.approx(0.521, abs=5e-4)
