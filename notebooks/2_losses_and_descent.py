# %% [markdown]
# # Losses, and ways to minimise them

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxfound as jf

rng = np.random.default_rng(0)
X = rng.uniform(0, 4, (60, 1))
y = 1 + 0.8 * X[:, 0] + 0.3 * rng.normal(size=60)

# %% [markdown]
# ## Outliers
#
# Squared error fits the mean, which a few wild rows drag along. Absolute error fits the median.
# Huber's loss is squared for small residuals and absolute for large ones.

# %%
spoiled = np.where(X[:, 0] > 3.75, y - 8, y)
ends = np.array([[0.0], [4.0]])
_, ax = plt.subplots()
ax.plot(X, spoiled, ".", color="0.5")
for fit in jf.least_squares, jf.huber_regression, jf.quantile_regression:
    ax.plot(ends, fit(X, spoiled).predict(ends), label=fit.__name__)
legend = ax.legend()

# %% [markdown]
# ## Grid search
#
# Trying M values of each of D parameters costs M^D evaluations, so it suits two or three.


# %%
def loss(point):
    return jf.losses.mse(jf.LinearModel(point["slope"][None], point["intercept"]), X, y)


axis = np.linspace(-2, 2, 201)
print(jf.grid_search(loss, {"intercept": axis, "slope": axis}).params)

# %% [markdown]
# ## Gradient descent and SGD
#
# Descent zigzags across the valley when its step is near the largest stable one. SGD takes the
# gradient of one row at a time; each of its dots is one pass over the data.

# %%
limit = jf.diagnose(X).largest_stable_step
path = {"tolerance": 0, "return_iterates": True}
runs = {
    "small step": jf.gradient_descent(X, y, learning_rate=0.2 * limit, steps=100, **path),
    "large step": jf.gradient_descent(X, y, learning_rate=0.93 * limit, steps=100, **path),
    "SGD": jf.sgd(X, y, key=jax.random.key(0), learning_rate=0.02, epochs=15, **path),
}
ax = jf.plot.loss_surface(X, y, runs)

# %%
try:
    jf.gradient_descent(X, y, learning_rate=1.05 * limit)
except jf.DivergenceError as error:
    print(error)

# %% [markdown]
# ## The normal equations
#
# The gradient −X̃ᵀe/N vanishes when the residuals are orthogonal to every column. So the fit is the
# projection of y on the span of the columns, and Pythagoras holds.

# %%
fitted = jf.least_squares(X, y).predict(X)
e = y - fitted
print("X̃ᵀe:", e.sum(), e @ X)
print("‖y‖² and ‖fit‖² + ‖e‖²:", y @ y, fitted @ fitted + e @ e)

# %% [markdown]
# ## Conditioning
#
# The number of steps grows with the condition number of XᵀX. A penalty lowers it.

# %%
twins = rng.normal(size=(60, 1)) + 0.05 * rng.normal(size=(60, 2))
for alpha in 0, 1, 10:
    report = jf.diagnose(twins, alpha)
    rate = report.largest_stable_step / 2
    run = jf.gradient_descent(twins, y, alpha=alpha, learning_rate=rate, steps=50_000)
    print(f"alpha {alpha:2}: condition {report.penalised_condition_number:4.0f}, {run.steps} steps")
