"""Each library's way to do the exact jobs.

A contestant takes the data and returns a call to time. The call returns the coefficients and, if
it cross-validates, the error curve.
"""

import numpy as np


def jaxfound_cv(job, X, y):
    import jaxfound as jf

    def call():
        result = jf.ridge_cv(X, y, job.alphas, cv=job.cv, per_target=y.ndim == 2)
        return result.coef, result.error

    return call


def jaxfound_ridge(job, X, y):
    import jaxfound as jf

    return lambda: (jf.ridge(X, y, 1.0).coef, None)


def jaxfound_least_squares(job, X, y):
    import jaxfound as jf

    return lambda: (jf.least_squares(X, y).coef, None)


def cvmatrix_and_eigh(job, X, y):
    from cvmatrix.cvmatrix import CVMatrix

    def path(xx, xy, alphas):
        values, vectors = np.linalg.eigh(xx)
        return vectors @ (vectors.T @ xy / (values[:, None] + alphas))

    def call():
        matrices = CVMatrix(scale_X=False, scale_Y=False, copy=False)
        matrices.fit(X, y[:, None])
        squares = np.zeros(len(job.alphas))
        for test in np.array_split(np.arange(len(X)), job.cv):
            (xx, xy), (x_mean, _, y_mean, _) = matrices.training_XTX_XTY(test)
            coef, rows = path(xx, xy, job.alphas), slice(test[0], test[-1] + 1)
            residuals = X[rows] @ coef + (y_mean - x_mean @ coef) - y[rows, None]
            squares += np.einsum("nl,nl->l", residuals, residuals)
        sums = matrices.sum_X.reshape(-1, 1)
        xx, xy = matrices.XTX - sums @ sums.T / len(X), matrices.XTY - sums * y.mean()
        return path(xx, xy, job.alphas[squares.argmin()])[:, 0], squares / len(X)

    return call


def _himalaya(backend):
    from himalaya.backend import set_backend

    return set_backend(backend).to_numpy


def himalaya_ridge(job, X, y, backend="numpy"):
    from himalaya.ridge import RidgeCV

    to_numpy = _himalaya(backend)
    return lambda: (
        to_numpy(RidgeCV(job.alphas, fit_intercept=True, cv=job.cv).fit(X, y).coef_),
        None,
    )


def himalaya_kernel(job, X, y, backend="numpy"):
    from himalaya.kernel_ridge import KernelRidgeCV

    to_numpy = _himalaya(backend)

    def call():
        model = KernelRidgeCV(job.alphas, fit_intercept=True, cv=job.cv, warn=False).fit(X, y)
        return to_numpy(model.get_primal_coef()), None

    return call


def himalaya_kernel_torch(job, X, y):
    import torch  # noqa: F401  (himalaya would quietly fall back to NumPy)

    return himalaya_kernel(job, X, y, "torch")


def sklearn_cv(job, X, y):
    from sklearn.linear_model import RidgeCV

    options = {} if job.cv == "loo" else {"cv": job.cv, "scoring": "neg_mean_squared_error"}
    return lambda: (RidgeCV(job.alphas, **options).fit(X, y).coef_, None)


def sklearn_ridge(job, X, y):
    from sklearn.linear_model import Ridge

    return lambda: (Ridge(1.0).fit(X, y).coef_, None)


def sklearn_least_squares(job, X, y):
    from sklearn.linear_model import LinearRegression

    return lambda: (LinearRegression().fit(X, y).coef_, None)


def gram_product(job, X, y):
    def call():
        X.T @ X
        return None, None

    return call
