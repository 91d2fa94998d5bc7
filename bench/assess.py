"""Each library's way to assess a model. A call returns the figures that are compared."""

import numpy as np

TRAINING_ROWS, ROUNDS = 350, 200


def reported(X, y, figures):
    return np.asarray(figures)


def _split(X, y):
    return X[:TRAINING_ROWS], y[:TRAINING_ROWS], X[TRAINING_ROWS:], y[TRAINING_ROWS:]


def jaxfound_bias_variance(job, X, y):
    import jax

    import jaxfound as jf

    def call():
        key = jax.random.key(0)
        return [jf.bias_variance(*_split(X, y), job.alphas, key=key, rounds=ROUNDS).error]

    return call


def mlxtend(job, X, y):
    from mlxtend.evaluate import bias_variance_decomp
    from sklearn.linear_model import Ridge

    def error(alpha):
        options = {"loss": "mse", "num_rounds": ROUNDS, "random_seed": 0}
        return bias_variance_decomp(Ridge(alpha), *_split(X, y), **options)[0]

    return lambda: [[error(alpha) for alpha in job.alphas]]


def jaxfound_nested(job, X, y):
    import jaxfound as jf

    return lambda: [jf.nested_cv(X, y, job.alphas, cv=job.cv, inner_cv=job.cv).error]


def one_ridge_cv(job, X, y):
    import jaxfound as jf

    return lambda: [jf.ridge_cv(X, y, job.alphas, cv=job.cv).error.min()]


def jaxfound_inference(job, X, y):
    import jaxfound as jf

    return lambda: [jf.inference(X, y, covariance="HC1").stderr]


def statsmodels(job, X, y):
    from statsmodels.regression.linear_model import OLS

    design = np.c_[X, np.ones(len(X))]
    return lambda: [OLS(y, design).fit(cov_type="HC1").bse[:-1]]
