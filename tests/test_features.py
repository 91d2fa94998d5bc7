import jax
import numpy as np
import pandas as pd
import pytest
from numpy.polynomial import legendre
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.model_selection import KFold
from sklearn.preprocessing import PolynomialFeatures, StandardScaler

import jaxfound as jf
from jaxfound import features
from tests import reference
from tests.reference import assert_close, make_data

BASES = {
    "standardizer": features.standardizer,
    "polynomial": lambda X, **options: features.polynomial(X, 3, **options),
    "radial": lambda X, **options: features.radial(X, 6, **options),
    "fourier": lambda X, **options: features.random_fourier(X, 6, key=jax.random.key(0), **options),
}
every_basis = pytest.mark.parametrize("make", BASES.values(), ids=BASES)


def test_plain_powers_equal_scikit_learns(rng):
    X = pd.DataFrame(rng.normal(size=(9, 3)), columns=["a", "b", "<c>"])
    basis, peer = features.polynomial(X, 4, raw=True), PolynomialFeatures(4, include_bias=False)
    assert_close(basis.transform(X), peer.fit_transform(X), 1e-14)
    assert list(basis.names) == [name.replace(" ", "*") for name in peer.get_feature_names_out()]


def test_the_default_is_legendre_on_the_training_range():
    basis, new = features.polynomial([1900, 1950, 2000], 6), np.array([1925, 2100])
    assert_close(basis.transform(new), legendre.legvander((new - 1950) / 50, 6)[:, 1:], 1e-14)
    assert basis.names[:2] == ("P1(x0)", "P2(x0)")


def test_two_valued_columns_get_no_powers():
    X = pd.DataFrame({"on": [True, False, True], "x": [1, 2, 3]})
    names = ("on", "x", "on*x", "x^2", "on*x^2", "x^3")
    for interactions in True, False:
        basis = features.polynomial(X, 3, raw=True, interactions=interactions)
        assert basis.names == tuple(n for n in names if interactions or "*" not in n)
        assert basis.transform(X).shape == (3, len(basis.names))


def test_integer_powers_do_not_overflow():
    x = np.array([3, 2000, 70000], "i4")
    basis = features.polynomial(x, 3, raw=True)
    assert basis.transform(x)[:, 2].tolist() == [27, 8e9, 3.43e14]
    np.testing.assert_allclose(jax.jit(basis.transform)(x)[:, 2], [27, 8e9, 3.43e14], rtol=1e-6)


def test_degree_15_in_calendar_years(rng):
    years = np.arange(1900, 2025)
    y = np.sin(years / 9) + 0.1 * rng.normal(size=len(years))
    Z = features.polynomial(years, 15).transform(years)
    expected = np.polynomial.Chebyshev.fit(years, y, 15)(years)
    assert_close(jf.least_squares(Z, y).predict(Z), expected, 1e-12)


def test_the_standardizer_equals_scikit_learns(rng):
    X, w = np.c_[make_data(rng, 20, 2)[0], np.full(20, 0.1)], rng.uniform(size=20)
    expected = StandardScaler().fit(X, sample_weight=w).transform(X + 1)
    assert_close(features.standardizer(X, sample_weight=w).transform(X + 1), expected, 1e-13)


def test_gaussian_features_equal_the_kernel(rng):
    X, width = rng.normal(size=(30, 2)) * [1, 100] + 1e6, np.array([2, 150])
    expected = rbf_kernel((X - 1e6) / width, gamma=0.5)
    assert_close(features.radial(X, X[:4], width=width).transform(X), expected[:, :4], 1e-12)
    Z = features.random_fourier(X, 40_000, key=jax.random.key(0), width=width).transform(X)
    assert_close(Z @ Z.T, expected, 0.03)


def test_default_bumps_fit_a_smooth_curve(rng):
    x = rng.uniform(1900, 2000, 400)
    Z = features.radial(x, 17).transform(x)
    assert_close(jf.least_squares(Z, np.sin(x / 8)).predict(Z), np.sin(x / 8), 0.05)


@every_basis
def test_units_deleted_rows_and_new_rows_change_nothing(rng, make):
    X, _ = make_data(rng, 30, 2)
    basis = make(pd.DataFrame(X))
    expected = basis.transform(X)
    assert expected.shape == (30, basis.size) == (30, len(set(basis.names)))
    assert_close(basis.transform(pd.DataFrame(X[:1])[[1, 0]]), expected[:1], 1e-14)
    assert_close(jax.jit(lambda b, X: b.transform(X))(basis, X), expected, 1e-5)
    moved = X * [1e-5, 1e5] + [1, 1e9]
    other = make(np.r_[moved, [[1e99, 0]]], sample_weight=np.arange(31) < 30)
    assert_close(other.transform(moved), expected, 1e-8)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda X: features.polynomial(np.tile(X, 15), 9), "211,915,131 features"),
        (lambda X: features.polynomial(X[:, 0], 10**9), "1,000,000,000 features"),
        (lambda X: features.polynomial(X, 1000).transform(np.zeros((10**6, 2))), "4,012 GB"),
        (lambda X: features.random_fourier(X, 10**12, key=jax.random.key(0)), "GB"),
        (lambda X: features.polynomial(X, 0), "degree must be"),
        (lambda X: features.polynomial(X, 2).transform(X[:, :1]), "2 features but X has 1"),
        (lambda X: features.polynomial(X, 2).transform(X * np.nan), "NaN at row 0"),
        (lambda X: features.standardizer(X * np.inf), "infinity at row 0"),
        (lambda X: jax.jit(lambda X: features.polynomial(X, 2))(X), "outside the JAX transform"),
        (lambda X: features.radial(X, 31), "only 30 distinct rows"),
        (lambda X: features.radial(X, 3, width=0), "width must be"),
    ],
)
def test_refusals(rng, make, message):
    with pytest.raises(jf.InputError, match=message):
        make(rng.normal(size=(30, 2)))


def test_overflow_is_an_error():
    with pytest.raises(jf.NumericalError, match="overflow"):
        features.polynomial([1, 2, 1e200], 2, raw=True).transform([1e200])


@pytest.mark.filterwarnings("ignore::jaxfound.GridEdgeWarning")
def test_degree_and_alpha_together_equal_refits(rng):
    years, w = rng.uniform(1900, 2000, 40), rng.uniform(0.5, 2, 40)
    y = ((years - 1950) / 25) ** 3 + 0.2 * rng.normal(size=40)
    degrees, alphas = [8, 1, 3], np.array([1e-3, 10])
    result = jf.polynomial_ridge_cv(years, y, degrees, alphas, cv=4, sample_weight=w)

    def powers(x):
        return legendre.legvander(2 * (x - years.min()) / np.ptp(years) - 1, 8)[:, 1:]

    splits = reference.kfold(40, 4)
    expected = [reference.cv_errors(powers(years)[:, :d], y, alphas, splits, w) for d in degrees]
    assert_close(result.error, [error for error, _ in expected], 1e-9)
    assert_close(result.fold_error, np.stack([folds for _, folds in expected], 1), 1e-9)
    assert (result.degree, result.alpha, len(result.basis.names)) == (3, 1e-3, 3)
    coef, intercept = reference.ridge(powers(years)[:, :3], y, 1e-3, w)
    new = np.array([1899, 1977])
    assert_close(result.predict(new), powers(new)[:, :3] @ coef + intercept, 1e-9)
    traced = jax.jit(lambda y: jf.polynomial_ridge_cv(years, y, [1, 3], alphas, sample_weight=w))(y)
    assert_close(traced.predict(new), result.predict(new), 1e-3)


def test_every_degree_gets_the_same_random_splits(rng):
    X = pd.DataFrame(rng.normal(size=(80, 2)), columns=["a", "b"])
    cv = KFold(4, shuffle=True, random_state=np.random.RandomState(0))
    result = jf.polynomial_ridge_cv(X, X.a * X.b, [1, 1, 2], cv=cv)
    np.testing.assert_array_equal(result.error[0], result.error[1])
    assert_close(result.predict(X[["b", "a"]]), X.a * X.b, 1e-6)


def test_only_the_chosen_degree_can_warn_about_the_grid(rng):
    x = rng.uniform(-1, 1, 50)
    with pytest.warns(jf.GridEdgeWarning) as caught:
        jf.polynomial_ridge_cv(x, x**3, [1, 3, 5], [10, 100])
    assert [warning.filename for warning in caught] == [__file__]


def test_float32_jax_arrays_keep_timestamps_and_narrow_bumps(rng):
    times, x = 1_800_000_000 + np.arange(200), rng.uniform(0, 1000, 2000).astype("f4")
    for basis, data in (jf.features.standardizer(times), times), (jf.features.radial(x, 1000), x):
        actual = basis.transform(jax.numpy.asarray(data))
        np.testing.assert_allclose(actual, basis.transform(data), atol=2e-4)


def test_the_default_grid_serves_a_close_fit_beside_a_wide_basis(rng):
    X = rng.uniform(-1, 1, (100, 6))
    y = X[:, 0] * X[:, 1] + X[:, 2] + 1e-5 * rng.normal(size=100)
    fit = jf.polynomial_ridge_cv(X, y, [1, 2, 6])
    assert fit.degree == 2 and fit.error.min() < 3e-10
