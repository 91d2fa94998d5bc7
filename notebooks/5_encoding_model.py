# %% [markdown]
# # An encoding model with many targets
#
# Predict 1,000 simulated voxels from 150 features of a stimulus, recorded in 10 runs. Features and
# noise both drift slowly, so neighbouring rows of a run resemble each other.

# %%
import jax
import matplotlib.pyplot as plt
import numpy as np
from scipy.ndimage import gaussian_filter1d

import jaxfound as jf

rng = np.random.default_rng(0)
run = np.repeat(np.arange(10), 100)


def slow(columns):
    series = gaussian_filter1d(rng.normal(size=(10, 100, columns)), 2, axis=1, mode="wrap")
    return (series / series.std()).reshape(-1, columns).astype(np.float32)


X = slow(150)
gain = np.r_[np.zeros(300), np.geomspace(0.3, 4, 700)]  # 300 voxels ignore the stimulus
Y = X @ (rng.normal(size=(150, 1000)) * gain / 150**0.5).astype(np.float32) + slow(1000)

# %% [markdown]
# Hold out whole runs, and give each voxel its own penalty. Weak voxels get large ones.

# %%
fit = jf.ridge_cv(X, Y, groups=run, per_target=True)
ax = jf.plot.cv_curve(fit, target=800)

# %% [markdown]
# Each voxel's best error was picked from many, so report nested cross-validation instead. Shuffling
# rows across runs leaks: a held-out row's neighbours are in the training set, and even voxels that
# ignore the stimulus seem predictable.

# %%
options = {"per_target": True, "scoring": "r2"}
by_run = jf.nested_cv(X, Y, groups=run, **options)
shuffled = jf.nested_cv(X, Y, key=jax.random.key(0), **options)
print(f"R² of silent voxels, by run:   {by_run.score[:300].mean():.2f}")
print(f"R² of silent voxels, shuffled: {shuffled.score[:300].mean():.2f}")

_, ax = plt.subplots()
possible = gain**2 / (1 + gain**2)
ax.plot(possible, shuffled.score, ".", markersize=3, label="shuffled rows")
ax.plot(possible, by_run.score, ".", markersize=3, label="whole runs")
ax.axline((0, 0), slope=1, color="black", lw=0.5)
ax.set(xlabel="R² of the true model", ylabel="held-out R²")
legend = ax.legend()
