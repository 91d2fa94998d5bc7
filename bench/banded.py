"""Each library's way to fit a penalty per band. A call returns predictions for held-out rows."""

import numpy as np

TRAINING_ROWS, BANDS = 2000, 3


def data(job, rng):
    """Each target depends on the bands in its own proportions, often on one alone."""
    X = rng.standard_normal((job.rows, job.columns)) + 0.5 * rng.standard_normal((job.rows, 1)) + 1
    strengths = rng.dirichlet([0.3] * BANDS, job.targets).T ** 0.5
    Y = X @ (rng.normal(size=(job.columns, job.targets)) * strengths[bands_of(job)])
    Y = Y / Y.std(0) + 2 * rng.normal(size=Y.shape)
    return X.astype(job.dtype), Y.astype(job.dtype)


def bands_of(job):
    return np.arange(job.columns) * BANDS // job.columns


def r_squared(X, Y, predicted):
    held = Y[TRAINING_ROWS:]
    return (1 - ((held - predicted) ** 2).mean(0) / held.var(0)).mean()


def jaxfound(job, X, Y):
    import jaxfound as jf

    def call():
        train = X[:TRAINING_ROWS], Y[:TRAINING_ROWS]
        fit = jf.banded_ridge_cv(*train, bands_of(job), cv=job.cv, per_target=True, progress=False)
        return [fit.predict(X[TRAINING_ROWS:])]

    return call


def himalaya(job, X, Y, backend="numpy"):
    from himalaya.backend import set_backend
    from himalaya.ridge import GroupRidgeCV

    to_numpy = set_backend(backend).to_numpy
    search = {"n_iter": 50, "alphas": job.alphas, "progress_bar": False}
    options = {"solver_params": search, "fit_intercept": True, "cv": job.cv, "random_state": 0}

    def call():
        model = GroupRidgeCV(bands_of(job), **options).fit(X[:TRAINING_ROWS], Y[:TRAINING_ROWS])
        return [to_numpy(model.predict(X[TRAINING_ROWS:]))]

    return call
