"""What other ways to call cost, beside the plain NumPy call."""

import functools
import statistics
import time

import numpy as np

from bench import measure
from bench.workloads import WORKLOADS


def in_turns(calls, rounds):
    """Median times, taken in turns so that the machine's moods fall on all alike."""

    def timed(call):
        time.sleep(0.15)  # the threads of the call before spin for a while
        return measure.timed(call)[0]

    times = [[timed(call) for call in calls] for _ in range(rounds + 1)][1:]
    return [statistics.median(each) for each in zip(*times, strict=True)]


def containers():
    import jax
    import pandas as pd
    import polars as pl

    import jaxfound as jf
    from jaxfound.sklearn import RidgeCV

    for name in "tall", "targets":
        job = WORKLOADS[name]
        X, y = job.data()
        fit = functools.partial(jf.ridge_cv, alphas=job.alphas, cv=job.cv, per_target=y.ndim == 2)
        estimator = RidgeCV(job.alphas, cv=job.cv, alpha_per_target=y.ndim == 2)
        with jax.enable_x64(X.dtype == np.float64):
            ways = {
                "NumPy": (fit, X, y),
                "estimator": (estimator.fit, X, y),
                "pandas": (fit, pd.DataFrame(X), pd.DataFrame(y) if y.ndim == 2 else pd.Series(y)),
                "polars": (fit, pl.DataFrame(X), pl.DataFrame(y) if y.ndim == 2 else pl.Series(y)),
                "column-major": (fit, np.asfortranarray(X), np.asfortranarray(y)),
                "JAX arrays": (fit, *jax.device_put((X, y))),
                "jit": (jax.jit(fit), *jax.device_put((X, y))),
            }
            calls = [
                lambda way=way: jax.block_until_ready(way[0](*way[1:])) for way in ways.values()
            ]
            plain, *others = in_turns(calls, 9 if name == "tall" else 3)
        for way, seconds in zip(list(ways)[1:], others, strict=True):
            goal = "1.2×" if way in ("estimator", "pandas", "polars") else ""
            yield f"{name}: {way}, against NumPy", f"{seconds / plain:.2f}×", goal


def gradient():
    import jax

    import jaxfound as jf

    rng = np.random.default_rng(0)
    for (N, D, T), cv in ((50_000, 100, 1), 5), ((100_000, 50, 1), "loo"), ((500, 3000, 10), 5):
        X = rng.normal(size=(N, D))
        Y = X[:, :T] + rng.normal(size=(N, T))
        with jax.enable_x64(True):
            point = jax.device_put((X, Y, rng.uniform(10, 100, D)))
            error = functools.partial(jf.cv_error, cv=cv)
            functions = map(jax.jit, (error, jax.grad(error, 2), jax.grad(error, (0, 1, 2))))
            calls = [lambda f=f, point=point: jax.block_until_ready(f(*point)) for f in functions]
            value, *gradients = in_turns(calls, 5)
        for what, seconds in zip(
            ("the penalties", "X, y and the penalties"), gradients, strict=True
        ):
            yield (
                f"cv_error {N:,} × {D:,}, cv={cv}: gradient in {what}",
                f"{seconds / value:.1f}×",
                "3×",
            )
