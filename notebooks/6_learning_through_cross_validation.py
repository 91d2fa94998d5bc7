# %% [markdown]
# # Learning through cross-validation
#
# A grid can search one penalty, or two. The gradient of the held-out error can search any number,
# and can train whatever made the features.

# %%
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import optax

import jaxfound as jf

rng = np.random.default_rng(0)

# %% [markdown]
# ## A penalty for each band
#
# Of three bands of 30 features, the first matters, the second a little, and the third not at all.

# %%
band = np.repeat([0, 1, 2], 30)
X = rng.normal(size=(1200, 90))
y = X @ (rng.normal(size=90) * np.array([0.5, 0.1, 0])[band]) + 2 * rng.normal(size=1200)
(X, X_test), (y, y_test) = np.split(X, [200]), np.split(y, [200])
single = jf.ridge_cv(X, y)


def held_out_error(log_alphas):
    return jf.cv_error(X, y, jnp.exp(log_alphas)[band])


start = np.full(3, np.log(single.alpha))
run = jf.minimize(
    held_out_error, start, optax.adam(0.3), steps=60, tolerance=0, return_iterates=True
)
tuned = jf.ridge(X, y, 1, penalty_factor=np.exp(run.params)[band])
searched = jf.banded_ridge_cv(X, y, band)
for name, model in {"one alpha": single, "by gradient": tuned, "by search": searched}.items():
    print(f"{name}: test error {np.mean((y_test - model.predict(X_test)) ** 2):.3f}")

# %%
_, ax = plt.subplots()
ax.semilogy(np.exp(run.history.iterates), label=["strong band", "weak band", "useless band"])
ax.set(xlabel="step", ylabel="alpha")
ax.legend()

# %% [markdown]
# ## A feature map, end to end
#
# Here y is a curved function of one unknown direction among ten. A small layer makes the features,
# and ridge is its read-out. The read-out is solved exactly in every fold, so only the layer and the
# penalty are trained. They do see the held-out rows, so the test set is the judge.

# %%
inputs = rng.normal(size=(1300, 10))
y = np.sin(2 * inputs @ np.full(10, 10**-0.5)) + 0.1 * rng.normal(size=1300)
(inputs, inputs_test), (y, y_test) = np.split(inputs, [300]), np.split(y, [300])


def features(params, inputs):
    return jnp.tanh(inputs @ params["weights"] + params["offsets"])


def objective(params):
    return jf.cv_error(features(params, inputs), y, jnp.exp(params["log_alpha"]))


def error_on_test_set(params):
    model = jf.ridge(features(params, inputs), y, np.exp(params["log_alpha"]))
    return jnp.mean((y_test - model.predict(features(params, inputs_test))) ** 2)


start = {"weights": 0.2 * rng.normal(size=(10, 6)), "offsets": rng.normal(size=6), "log_alpha": 0.0}
run = jf.minimize(objective, start, optax.adam(0.02), steps=200, tolerance=0)
print(
    f"test error {error_on_test_set(start):.3f} before, {error_on_test_set(run.params):.3f} after"
)

# %%
_, ax = plt.subplots()
ax.semilogy(run.history.loss)
ax.set(xlabel="step", ylabel="held-out error")
