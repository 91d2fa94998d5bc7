"""Many calls on shapes drawn at random, each beside the fastest peer that does the same job."""

import re
import time
import warnings

import numpy as np

from bench import exact, measure
from bench.workloads import Workload

ALPHAS = np.logspace(-1, 6, 20)
PEER_SECONDS = 6
"""A peer is not repeated once it has taken this long."""


def shapes(rng):
    def about(size):
        return int(size * 2 ** rng.uniform(-0.5, 0.5))

    side = about(700)
    yield "tiny", about(60), about(5), None, "float64"
    yield "narrow", about(500_000), about(8), None, "float64"
    yield "tall", about(40_000), about(150), None, "float64"
    yield "square", side + about(40), side, about(20), "float64"
    yield "targets", about(2500), about(300), about(600), "float32"
    yield "wide", about(600), about(6000), about(30), "float32"


def cases(X, y, rng):
    """For each job: our call, and the peers' calls."""
    import jax
    import pandas as pd
    from himalaya import kernel_ridge, ridge
    from scipy import sparse
    from sklearn import linear_model as theirs
    from sklearn import model_selection as selection
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    import jaxfound as jf
    from jaxfound import sklearn as ours

    (N, D), w, many = X.shape, rng.uniform(0.5, 2, len(X)).astype(X.dtype), y.ndim == 2
    groups, frame, columns = rng.integers(0, 12, N), pd.DataFrame(X), np.asfortranarray(X)
    thin = sparse.csr_array(X * (rng.random(X.shape) < max(0.02, 2 / D)))
    skewed = X * np.geomspace(1, 1e4, D, dtype=X.dtype)
    skewed[:, 1] = skewed[:, 0]
    model, peer = jf.ridge(X, y, 1), theirs.Ridge().fit(X, y)

    def k_fold(cv=5, X=X, scaled=False):
        """Peers that need an N × N matrix, or a fit per alpha, run only where they can win."""
        kind = kernel_ridge.KernelRidgeCV if D >= N else ridge.RidgeCV
        steps = [StandardScaler()] * scaled + [kind(ALPHAS, fit_intercept=True, cv=cv)]
        calls = [lambda: make_pipeline(*steps).fit(X, y)] if N <= 5000 else []
        if not many and cv == 5 and not scaled:
            calls.append(
                exact.cvmatrix_and_eigh(Workload(N, D, "", {}, {}, cv=5, alphas=ALPHAS), X, y)
            )
        return calls or [lambda: theirs.RidgeCV(ALPHAS, cv=cv).fit(X, y)]

    def one_fit(name, X, **weights):
        return lambda: getattr(ours, name)().fit(X, y, **weights), [
            lambda: getattr(theirs, name)().fit(X, y, **weights)
        ]

    def ours_cv(X=X, alphas=ALPHAS, **options):
        return lambda: jf.ridge_cv(X, y, alphas, per_target=many, **options)

    def leave_one_out(X=X, **weights):
        peer = theirs.RidgeCV(ALPHAS, alpha_per_target=many)
        return ours_cv(X, cv="loo", **weights), [lambda: peer.fit(X, y, **weights)]

    repeated = list(selection.ShuffleSplit(5, test_size=0.2, random_state=0).split(X))

    def under_jit(function):
        with jax.enable_x64(True):
            data, compiled = jax.device_put((X, y)), jax.jit(function)

        def call():
            with jax.enable_x64(True):
                return jax.block_until_ready(compiled(*data))

        return call

    return {
        "ridge": (lambda: jf.ridge(X, y, 1), one_fit("Ridge", X)[1]),
        "Ridge": one_fit("Ridge", X),
        "Ridge, column-major": one_fit("Ridge", columns),
        "Ridge, frame": one_fit("Ridge", frame),
        "Ridge, weights": one_fit("Ridge", X, sample_weight=w),
        "Ridge, sparse": one_fit("Ridge", thin),
        "ridge, under jit": (under_jit(lambda X, y: jf.ridge(X, y, 1)), one_fit("Ridge", X)[1]),
        "least squares": one_fit("LinearRegression", X),
        "least squares, dependent": one_fit("LinearRegression", skewed),
        "predict": (lambda: model.predict(X), [lambda: peer.predict(X)]),
        "5-fold": (ours_cv(), k_fold()),
        "5-fold, default grid": (ours_cv(alphas=None), k_fold()),
        "5-fold, shuffled": (ours_cv(key=jax.random.key(0)), k_fold()),
        "5-fold, groups": (ours_cv(groups=groups), k_fold()),
        "5-fold, weights": (ours_cv(sample_weight=w), k_fold()),
        "5-fold, standardize": (ours_cv(standardize=True), k_fold(scaled=N <= 5000)),
        "5-fold, correlation": (ours_cv(scoring="correlation"), k_fold()),
        "5-fold, dependent": (ours_cv(skewed), k_fold(X=skewed)),
        "5-fold, under jit": (
            under_jit(lambda X, y: jf.ridge_cv(X, y, ALPHAS, per_target=many)),
            k_fold(),
        ),
        "5 random splits": (ours_cv(cv=repeated), k_fold(repeated)),
        "leave-one-out": leave_one_out(),
        "leave-one-out, weights": leave_one_out(sample_weight=w),
        "leave-one-out, sparse": leave_one_out(thin),
    }


def other_cases(X, y):
    """The other public functions, where a peer can do the job on data of this shape."""
    import jax
    import statsmodels.api as sm
    from himalaya.kernel_ridge import KernelRidgeCV
    from sklearn import kernel_approximation, preprocessing
    from sklearn import linear_model as theirs
    from sklearn import model_selection as selection

    import jaxfound as jf
    from jaxfound import sklearn as ours

    N, key, few = len(X), jax.random.key(0), ALPHAS[::4]
    first = y.reshape(N, -1)[:, 0]
    classes = np.digitize(first, np.quantile(first, [0.25, 0.5, 0.75]))
    sizes, three = [0.25, 0.5, 1.0], X[:, :3]
    search = selection.GridSearchCV(theirs.Ridge(), {"alpha": few}, cv=3)

    def both(name, y, **options):
        fits = [lambda m=m: getattr(m, name)(**options).fit(X, y) for m in (ours, theirs)]
        return fits[0], fits[1]

    jobs = {
        "ridge_path": (
            lambda: jf.ridge_path(X, y, few),
            lambda: [theirs.Ridge(alpha).fit(X, y) for alpha in few],
        ),
        "RidgeClassifierCV": both("RidgeClassifierCV", classes),
        "nested_cv": (
            lambda: jf.nested_cv(X, y, few, cv=3, inner_cv=3),
            lambda: selection.cross_val_score(search, X, y, cv=3),
        ),
        "validation_curve": (
            lambda: jf.validation_curve(X, y, few),
            lambda: selection.validation_curve(
                theirs.Ridge(), X, y, param_name="alpha", param_range=few
            ),
        ),
        "learning_curve": (
            lambda: jf.learning_curve(X, y, 1, sizes),
            lambda: selection.learning_curve(theirs.Ridge(), X, y, train_sizes=sizes),
        ),
        "bootstrap": (
            lambda: jf.bootstrap(X, y, few, key=key, rounds=5),
            lambda: [
                theirs.Ridge(alpha).fit(X[rows], y[rows])
                for rows in np.random.default_rng(0).integers(0, N, (5, N))
                for alpha in few
            ],
        ),
        "standardizer": (
            lambda: jf.features.standardizer(X).transform(X),
            lambda: preprocessing.StandardScaler().fit_transform(X),
        ),
        "polynomial": (
            lambda: jf.features.polynomial(three, 4).transform(three),
            lambda: preprocessing.PolynomialFeatures(4, include_bias=False).fit_transform(three),
        ),
        "fourier": (
            lambda: jf.features.random_fourier(X, 64, key=key).transform(X),
            lambda: kernel_approximation.RBFSampler(n_components=64).fit_transform(X),
        ),
    }
    if N <= 1500:
        kernel, peer = X @ X.T, KernelRidgeCV(ALPHAS, "precomputed", fit_intercept=True, warn=False)
        jobs["kernel_ridge_cv"] = (
            lambda: jf.kernel_ridge_cv(kernel, y, ALPHAS[6:]),
            lambda: peer.set_params(alphas=ALPHAS[6:]).fit(kernel, y),
        )
    if y.ndim == 1:
        design, rate = sm.add_constant(X), 0.01 / (X[:1000] ** 2).sum(1).mean()
        jobs |= {
            "HuberRegressor": both("HuberRegressor", y),
            "SGDRegressor": both("SGDRegressor", y, eta0=rate, max_iter=5, tol=None),
            "quantile_regression": (
                lambda: jf.quantile_regression(X, y, 0.9),
                lambda: sm.QuantReg(y, design).fit(0.9, max_iter=100),  # or it may take minutes
            ),
            "inference": (lambda: jf.inference(X, y), lambda: sm.OLS(y, design).fit().conf_int()),
        }
    return {name: (call, [peer]) for name, (call, peer) in jobs.items()}


def best_time(call, limit=np.inf):
    """The first time and the median of the later ones."""
    first, times, start = measure.timed(call)[0], [], time.perf_counter()
    while first < limit and (not times or time.perf_counter() - start < 0.4):
        times.append(measure.timed(call)[0])
    return first, float(np.median(times or [first]))


def survey(seed, only=""):
    """Rows of (shape, job, first time, warm time, the best peer's warm time)."""
    warnings.simplefilter("ignore")
    for name, N, D, T, dtype in list(shapes(rng := np.random.default_rng(seed))):
        X, y = Workload(N, D, dtype, {}, {}, targets=T).data(seed)
        shape, known = f"{name} {N:,} × {D:,}" + (f", {T} targets" if T else ""), {}
        for job, (ours, peers) in (cases(X, y, rng) | other_cases(X, y)).items():
            if re.search(only, f"{name} {job}"):
                if job not in known:
                    known[job] = min(best_time(peer, PEER_SECONDS)[1] for peer in peers)
                if job == "5-fold":  # the peers' plain job stands for those that they do no faster
                    variants = "default grid", "shuffled", "groups", "weights", "correlation"
                    variants += ("under jit",)
                    known |= {f"5-fold, {variant}": known[job] for variant in variants}
                yield shape, job, *best_time(ours), known[job]
