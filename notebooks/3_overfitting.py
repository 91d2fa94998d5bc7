# %% [markdown]
# # Overfitting, ridge and cross-validation

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np

import jaxfound as jf

rng = np.random.default_rng(1)
x = rng.uniform(-1, 1, 200)
y = np.sin(4 * x) + 0.3 * rng.normal(size=200)
few, degrees = slice(30), range(1, 16)

# %% [markdown]
# On thirty rows, a higher degree always lowers the training error. The held-out error turns round.

# %%
ax = jf.plot.learning_curve(jf.degree_curve(x[few], y[few], degrees))

# %% [markdown]
# A penalty is the other dial. It keeps all fifteen features and shrinks their coefficients.

# %%
basis = jf.features.polynomial(x, 15)
features = basis.transform(x)
ax = jf.plot.learning_curve(jf.validation_curve(features[few], y[few], np.logspace(-5, 3, 40)))

# %% [markdown]
# One call chooses both.

# %%
chosen = jf.polynomial_ridge_cv(x[few], y[few], degrees)
line = np.linspace(-1, 1, 400)
_, ax = plt.subplots()
ax.plot(x[few], y[few], ".", color="0.4")
ax.plot(line, np.sin(4 * line), "--", color="black", label="truth")
overfitted = jf.least_squares(features[few], y[few])
ax.plot(line, overfitted.predict(basis.transform(line)), label="degree 15, no penalty")
ax.plot(line, chosen.predict(line), label=f"degree {chosen.degree}, alpha {chosen.alpha:.2g}")
ax.set_ylim(-2, 2)
legend = ax.legend()

# %% [markdown]
# More rows cure overfitting too. The two errors meet at the variance of the noise, 0.09.

# %%
ax = jf.plot.learning_curve(jf.learning_curve(features, y, 0.1, key=jax.random.key(0)))
