"""`inference` against statsmodels, and against the coverage that it claims."""

import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import jaxfound as jf
from jaxfound._assessment import student
from tests.reference import assert_close, jitted, make_data

KINDS = ["classical", "HC0", "HC1", "HC2", "HC3", "clustered"]


def options_of(kind, groups):
    if kind == "clustered":
        return {"groups": groups}, {"cov_type": "cluster", "cov_kwds": {"groups": groups}}
    return {"covariance": kind}, {"cov_type": kind.replace("classical", "nonrobust")}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("weights_are", ["counts", "precisions"])
@pytest.mark.parametrize("fit_intercept", [True, False])
def test_equals_statsmodels(rng, kind, weights_are, fit_intercept):
    X, Y = make_data(rng, 60, 3, 2)
    w, groups, new = rng.integers(0, 4, 60), rng.integers(0, 9, 60), rng.normal(size=(5, 3))
    w[groups == 4], Y[w == 0] = 0, 1e200
    shared = {"sample_weight": w, "weights_are": weights_are, "fit_intercept": fit_intercept}
    fit = jf.inference(X, Y, **options_of(kind, groups)[0], **shared)

    rows = np.arange(60).repeat(w if weights_are == "counts" else w > 0)
    design, new_design = (np.c_[A, np.ones((len(A), int(fit_intercept)))] for A in (X[rows], new))
    for t in range(2):
        model = sm.WLS(Y[rows, t], design, 1.0 if weights_are == "counts" else w[rows])
        peer = model.fit(use_t=True, **options_of(kind, groups[rows])[1])
        pairs = [
            (fit.coef, fit.intercept, peer.params),
            (fit.stderr, fit.intercept_stderr, peer.bse),
            (fit.t, fit.intercept_t, peer.tvalues),
            (fit.p, fit.intercept_p, peer.pvalues),
            *zip(
                fit.coef_interval(0.9),
                fit.intercept_interval(0.9),
                peer.conf_int(0.1).T,
                strict=True,
            ),
        ]
        for slopes, intercept, expected in pairs:
            np.testing.assert_allclose(
                np.r_[slopes[:, t], intercept[t]][: len(expected)], expected, 1e-8
            )
        actual = np.r_[fit.r2[t], fit.adjusted_r2[t], fit.residual_std[t] ** 2]
        np.testing.assert_allclose(actual, [peer.rsquared, peer.rsquared_adj, peer.scale], 1e-9)
        if kind != "clustered":  # where statsmodels predicts with the rows' degrees of freedom
            predicted = peer.get_prediction(new_design, weights=np.ones(5))
            for ours, is_new in (fit.mean_interval, False), (fit.prediction_interval, True):
                assert_close(np.array(ours(new))[..., t].T, predicted.conf_int(is_new), 1e-9)


@pytest.mark.parametrize("kind", ["classical", "HC3", "clustered"])
def test_intervals_cover_the_truth(rng, kind):
    groups, draws = np.arange(400) // 5, 4000
    X = rng.normal(size=(400, 2)) + rng.normal(size=(80, 2))[groups]
    noise = rng.normal(size=(400, draws))
    noise *= abs(X[:, :1]) if kind == "HC3" else 1
    noise += 2 * rng.normal(size=(80, draws))[groups] * (kind == "clustered")
    Y = X @ [[1], [-2]] + 3 + noise

    def coverage(interval, truth):
        return ((interval.low < truth) & (truth < interval.high)).mean(-1)

    fit = jf.inference(X, Y, **options_of(kind, groups)[0])
    np.testing.assert_allclose(coverage(fit.coef_interval(), [[1], [-2]]), 0.95, atol=0.016)
    np.testing.assert_allclose(coverage(fit.mean_interval([[1, 1]]), 2), 0.95, atol=0.016)
    if kind == "classical":
        fit = jf.inference(X[:7], Y[:7])
        np.testing.assert_allclose(
            coverage(fit.prediction_interval(X[7:9]), Y[7:9]), 0.95, atol=0.012
        )
    else:
        assert coverage(jf.inference(X, Y).coef_interval(), 1)[0] < 0.85


@pytest.mark.parametrize("dtype", [np.float64, np.float32])
@pytest.mark.parametrize("kind", ["classical", "HC3"])
def test_what_is_not_identified_is_nan(rng, dtype, kind):
    a, celsius, season = rng.normal(size=40), rng.normal(size=40), np.eye(3)[np.arange(40) % 3]
    X = np.c_[1e-9 * a, celsius, celsius + 273.15, season, np.full(40, 7)].astype(dtype)
    y = (a + celsius + rng.normal(size=40)).astype(dtype)
    fit = jf.inference(X, y, covariance=kind)
    assert fit.identified.tolist() == [True] + [False] * 6
    for values in fit.coef, fit.stderr, fit.p, *fit.coef_interval():
        assert np.isnan(values).tolist() == [False] + [True] * 6
    assert np.isnan([fit.intercept, fit.intercept_stderr]).all()
    assert str(fit).count("not identified") == 7

    reduced = jf.inference(X[:, [0, 1, 3, 4]], y, covariance=kind)
    tolerance = 1e-8 if dtype == np.float64 else 1e-3
    assert fit.stderr[0] == pytest.approx(reduced.stderr[0], rel=tolerance)
    assert_close(fit.mean_interval(X), reduced.mean_interval(X[:, [0, 1, 3, 4]]), tolerance)
    X[0, 1] += 1
    X[1, 3:6] = 0
    X[2, 6] = 8
    assert np.isnan(fit.predict(X[:4])).tolist() == [True, True, True, False]


def test_offsets_and_units_change_only_what_they_should(rng):
    X, y = make_data(rng, 50, 3)
    X, units = np.round(X * 1000), np.array([1e-9, 1, 1e9])
    expected = jf.inference(X, y, covariance="HC2")
    actual = jf.inference(X * units + [0, 1e14, 0], y, covariance="HC2")
    np.testing.assert_allclose(actual.stderr * units, expected.stderr, 1e-9)
    assert actual.intercept_stderr == pytest.approx(1e14 * expected.stderr[1], rel=1e-8)


@pytest.mark.parametrize(("dtype", "outlier"), [("f4", 999), ("f8", 99999)])
def test_a_row_of_leverage_near_one(rng, dtype, outlier):
    X, y = make_data(rng, 60, 2, dtype=dtype)
    X[0, 0] = outlier
    peer = sm.OLS(np.float64(y), np.c_[X, np.ones(60)]).fit(cov_type="HC3")
    np.testing.assert_allclose(jf.inference(X, y, covariance="HC3").stderr, peer.bse[:2], 1e-4)


def test_exact_dependence_in_float32(rng):
    large, small, year = (
        rng.integers(2e4, 2e5, 500),
        rng.integers(0, 2, 500),
        rng.integers(2015, 2025, 500),
    )
    y = rng.normal(size=500).astype("f4")
    assert not jf.inference(np.c_[large, small, large + small].astype("f4"), y).identified.any()
    for X in np.c_[year, year + 1], np.c_[year, np.full(500, 1e-6)]:
        fit = jf.inference(X.astype("f4"), y)
        assert np.isnan(fit.intercept)
        assert np.isfinite(fit.predict(X.astype("f4"))).all()


@pytest.mark.parametrize("size", [4, 30])
def test_a_clusters_own_dummy_has_no_standard_error(rng, size):
    groups = np.arange(10).repeat(size)
    X, y = np.c_[rng.normal(size=10 * size), np.eye(10)[groups, 1:]], rng.normal(size=10 * size)
    fit = jf.inference(X, y, groups=groups)
    peer = sm.OLS(y, sm.add_constant(X)).fit(**options_of("clustered", groups)[1])
    assert fit.stderr[0] == pytest.approx(peer.bse[1])
    assert np.isnan(fit.p[1:]).all()
    assert str(fit).count("single cluster") == 10


def test_few_clusters_do_not_widen_the_noise(rng):
    X, y = make_data(rng, 3000, 2)
    clustered, plain = (jf.inference(X, y, groups=g) for g in (np.arange(3000) % 4, None))
    assert_close(clustered.prediction_interval(X[:3]), plain.prediction_interval(X[:3]), 0.01)


@pytest.mark.parametrize("kind", ["HC0", "HC3"])
def test_a_row_of_leverage_one_gets_the_common_variance(rng, kind):
    X, y = make_data(rng, 30, 2)
    X[:, 1] = np.arange(30) == 0
    robust, rest = (
        jf.inference(X, y, covariance=kind),
        jf.inference(X[1:, :1], y[1:], covariance=kind),
    )
    assert robust.stderr[0] == pytest.approx(rest.stderr[0])
    assert robust.residual_std < robust.stderr[1] < 1.3 * robust.residual_std


def test_the_table(rng):
    X, y = make_data(rng, 30, 2)
    fit = jf.inference(pd.DataFrame(X, columns=["<b> {0}", "two\nlines"]), y)
    header, intercept, first, second, *footer = str(fit).splitlines()
    assert header.split() == ["coef", "stderr", "t", "p", "2.5%", "97.5%"]
    assert intercept.startswith("intercept") and first.startswith("<b> {0}")
    assert second.split()[0] == r"'two\nlines'"
    expected = [
        fit.coef[1],
        fit.stderr[1],
        fit.t[1],
        fit.p[1],
        *np.array(fit.coef_interval())[:, 1],
    ]
    np.testing.assert_allclose(np.float64(second.split()[1:]), expected, rtol=0.05)
    assert "30 observations" in footer[1]


@pytest.mark.parametrize("kind", ["classical", "HC3", "clustered"])
def test_transforms(rng, x64, kind):
    (X, y), options = make_data(rng, 20, 2), options_of(kind, np.arange(20) // 4)[0]

    def total(X, y):
        fit = jf.inference(X, y, **options)
        return fit.coef_interval().high.sum() + fit.intercept_stderr + fit.r2 + fit.p.sum()

    move = rng.normal(size=X.shape)
    expected = (total(X + 1e-6 * move, y) - total(X - 1e-6 * move, y)) / 2e-6
    assert (jax.grad(total)(X, y) * move).sum() == pytest.approx(expected, rel=1e-6)
    p = jitted(lambda X, y: jf.inference(X, y, **options).p)(X, y)
    assert_close(p, jf.inference(X, y, **options).p, 1e-9)
    on_device = jf.inference(jax.numpy.asarray(X), y, **options).prediction_interval(X).low
    assert isinstance(on_device, jax.Array)
    assert_close(on_device, jf.inference(X, y, **options).prediction_interval(X).low, 1e-9)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("covariance must", {"covariance": "HC4"}),
        ("With groups", {"covariance": "classical", "groups": np.arange(9)}),
        ("number of groups", {"groups": np.zeros(9)}),
        ("precisions", {"sample_weight": np.full(9, 1 / 9)}),
        ("more rows", {"X": np.eye(9)}),
        ("row 0, column 0", {"X": np.full((9, 2), np.nan)}),
    ],
)
def test_mistakes_are_named(rng, message, options):
    X, y = make_data(rng, 9, 2)
    with pytest.raises(jf.InputError, match=message):
        jf.inference(**{"X": X, "y": y} | options)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-3), ("f8", 1e-8)])
def test_the_traced_t_distribution(x64, dtype, tolerance):
    freedom = np.array([1, 2.5, 30, 190, 220, 1e4, 1.5e5, 2e5, 1e9], dtype)
    for t in np.array([0.3, -2, 6], dtype):
        p = jax.jit(student.compute_two_sided_p)(np.full(9, t), freedom)
        np.testing.assert_allclose(p, 2 * stats.t.sf(abs(t), np.float64(freedom)), tolerance)
    critical = jax.vmap(lambda freedom: student.compute_critical_value(0.99, freedom))(freedom)
    np.testing.assert_allclose(critical, stats.t.ppf(0.995, np.float64(freedom)), tolerance)
