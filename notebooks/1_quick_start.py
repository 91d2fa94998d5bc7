# %% [markdown]
# # Quick start
#
# Predict the progress of diabetes from ten measurements of 442 patients
# (Efron, Hastie, Johnstone and Tibshirani, 2004).

# %%
from sklearn.datasets import load_diabetes

import jaxfound as jf

X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)

# %% [markdown]
# The columns are in different units, so penalise them on a common scale. The coefficients still
# come back in the original units.

# %%
fit = jf.ridge_cv(X, y, cv=10, standardize=True, scoring="r2")
best = fit.score.argmax()
print(f"alpha               {fit.alpha:.3g}")
print(f"held-out error      {fit.error[best]:.0f} +/- {fit.standard_error[best]:.0f}")
print(f"held-out R2         {fit.score[best]:.3f}")
print(f"degrees of freedom  {fit.degrees_of_freedom[best]:.1f}")
ax = jf.plot.cv_curve(fit)

# %% [markdown]
# That error is the least of fifty, so it flatters the model a little. Nested cross-validation
# scores the whole procedure on rows that had no part in the choice.

# %%
print(f"nested error        {jf.nested_cv(X, y, cv=10, standardize=True).error:.0f}\n")
ax = jf.plot.residuals(fit, X, y)

# %% [markdown]
# ## What the coefficients mean
#
# Ridge shrinks coefficients on purpose, so tests and intervals come from least squares.

# %%
ols = jf.inference(X, y, covariance="HC3")
print(ols, end="\n\n")
low, high = ols.prediction_interval(X[:1])
print(
    f"first patient: {y[0]:.0f}, with a 95% prediction interval of {low[0]:.0f} to {high[0]:.0f}\n"
)

# %% [markdown]
# The blood serum measurements have wide intervals because they nearly determine each other. The
# penalty tames exactly those coefficients first.

# %%
print(jf.diagnose(X))
ax = jf.plot.coefficient_path(jf.ridge_path((X - X.mean()) / X.std(), y))
