# %% [markdown]
# # Where the error comes from
#
# With a known true function we can draw training sets at will, and watch what the fits do.

# %%
import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
from sklearn.datasets import load_diabetes

import jaxfound as jf

key, alphas = jax.random.key(0), np.logspace(-2, 2, 17)


def truth(x):
    return jnp.sin(4 * x)


def inputs(key, n):
    return jax.random.uniform(key, (n,), minval=-1)


def fit(x, y, degree, alpha):
    basis = jf.features.polynomial([-1, 0, 1], degree)
    model = jf.ridge(basis.transform(x), y, alpha)
    return lambda x: model.predict(basis.transform(x))


grid = {"degree": [1, 3, 5, 7, 9], "alpha": alphas}
risk = jf.simulate(fit, truth, inputs, grid, noise_std=0.5, n_rows=40, key=key, rounds=1000)

# %% [markdown]
# ## Noise, bias and variance
#
# A larger penalty or a lower degree trades variance for bias. The bands are Monte Carlo standard
# errors.

# %%
_, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
jf.plot.decomposition(risk, degree=9, ax=left).set_title("Degree 9")
title = jf.plot.decomposition(risk, alpha=0.01, ax=right).set_title("Almost no penalty")

# %% [markdown]
# Bias has two parts: no cubic can express the truth, and the penalty keeps the fits from the best
# cubic.

# %%
ax = jf.plot.decomposition(risk, "bias", degree=3)

# %% [markdown]
# ## Irreducible, approximation and estimation error
#
# A larger class holds a better model, but makes it harder to find. The training error hides that by
# a growing margin, the optimism.

# %%
_, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
jf.plot.decomposition(risk, "approximation", alpha=0.1, ax=left)
ax = jf.plot.decomposition(risk, "optimism", alpha=0.1, ax=right)

# %% [markdown]
# ## The closed form
#
# If the inputs stay fixed and only the noise is drawn again, ridge needs no simulation.

# %%
x = np.linspace(-1, 1, 40)
design = jf.features.polynomial(x, 9).transform(x)
ax = jf.plot.decomposition(jf.ridge_risk(design, np.sin(4 * x), alphas, noise_std=0.5))

# %% [markdown]
# ## Real data
#
# Resamples stand in for new training sets. Without the true function, bias and noise stay together.

# %%
X, y = load_diabetes(return_X_y=True)
parts = jf.bias_variance(X[:60], y[:60], X[60:], y[60:], np.logspace(-4, 1, 26), key=key)
ax = jf.plot.decomposition(parts)
