"""Each library's way to do the iterative jobs. A call returns the arguments of the job's loss."""

import numpy as np

EPOCHS, RATE, RATES = 5, 5e-5, np.geomspace(5e-6, 5e-5, 32)


def squared_error(X, y, coef, intercept):
    return ((coef @ X.T + np.asarray(intercept)[..., None] - y) ** 2).mean(-1)


def absolute_error(X, y, coef, intercept):
    return abs(X @ coef + intercept - y).mean()


def huber_objective(X, y, coef, intercept, scale):
    z = abs(X @ coef + intercept - y) / scale
    return scale * (1 + np.where(z < 1.35, z**2, 2.7 * z - 1.35**2)).mean()


def jaxfound_sgd(job, X, y):
    import jax

    import jaxfound as jf

    def call(rate=RATE):
        key = jax.random.key(0)
        model = jf.sgd(X, y, key=key, learning_rate=rate, epochs=EPOCHS, tolerance=0)
        return model.coef, model.intercept

    return call


def jaxfound_sweep(job, X, y):
    import jax

    fit = jax.vmap(jaxfound_sgd(job, X, y))

    def call():
        with jax.enable_x64(True):
            return jax.tree.map(np.asarray, fit(RATES))

    return call


def sklearn_sgd(job, X, y):
    from sklearn.linear_model import SGDRegressor

    def call(rate=RATE):
        options = {"learning_rate": "constant", "max_iter": EPOCHS, "tol": None, "random_state": 0}
        model = SGDRegressor(penalty=None, eta0=rate, **options).fit(X, y)
        return model.coef_, model.intercept_[0]

    return call


def sklearn_sweep(job, X, y):
    fit = sklearn_sgd(job, X, y)
    return lambda: [np.array(parts) for parts in zip(*map(fit, RATES), strict=True)]


def jaxfound_huber(job, X, y):
    import jaxfound as jf

    def call():
        model = jf.huber_regression(X, y)
        return model.coef, model.intercept, model.scale

    return call


def sklearn_huber(job, X, y):
    from sklearn.linear_model import HuberRegressor

    def call():
        model = HuberRegressor(alpha=0).fit(X, y)
        return model.coef_, model.intercept_, model.scale_

    return call


def jaxfound_median(job, X, y):
    import jaxfound as jf

    def call():
        model = jf.quantile_regression(X, y)
        return model.coef, model.intercept

    return call


def statsmodels_median(job, X, y):
    from statsmodels.regression.quantile_regression import QuantReg

    design = np.c_[X, np.ones(len(X))]

    def call():
        beta = QuantReg(y, design).fit(0.5).params
        return beta[:-1], beta[-1]

    return call
