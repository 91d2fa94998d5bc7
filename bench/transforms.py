"""Fits under `jit`, `vmap` and `grad` in float32, beside unchecked hand-written `jnp`."""

import functools
import statistics
import time

import jax
import jax.numpy as jnp
import numpy as np
from jax.scipy.linalg import cho_factor, cho_solve

import jaxfound as jf

matmul = functools.partial(jnp.matmul, precision="highest")
ALPHAS, FOLD_COUNT = np.logspace(-1, 4, 20, dtype="f4"), 5


def fit_by_hand(X, y, alpha):
    x_mean, y_mean = X.mean(0), y.mean(0)
    Z, targets = X - x_mean, y - y_mean
    if X.shape[1] < len(X):
        coef = cho_solve(
            cho_factor(matmul(Z.T, Z) + alpha * jnp.eye(X.shape[1])), matmul(Z.T, targets)
        )
    else:
        coef = matmul(Z.T, cho_solve(cho_factor(matmul(Z, Z.T) + alpha * jnp.eye(len(X))), targets))
    return coef, y_mean - matmul(x_mean, coef)


def cross_validate_by_hand(X, y, alphas):
    Z, t = (
        (X - X.mean(0)).reshape(FOLD_COUNT, -1, X.shape[1]),
        (y - y.mean()).reshape(FOLD_COUNT, -1),
    )
    sums = matmul(Z.mT, Z), matmul(Z.mT, t[..., None])[..., 0], Z.sum(1), t.sum(1)
    count = len(X) - Z.shape[1]

    def compute_errors(own, Z, t):
        xx, xy, x, y = (every.sum(0) - part for every, part in zip(sums, own, strict=True))
        values, vectors = jnp.linalg.eigh(xx - jnp.outer(x, x) / count)
        coef = matmul(
            vectors, matmul(vectors.T, xy - x * y / count)[:, None] / (values[:, None] + alphas)
        )
        return ((t[:, None] - matmul(Z, coef) - (y - matmul(x, coef)) / count) ** 2).mean(0)

    return fit_by_hand(X, y, alphas[jax.vmap(compute_errors)(sums, Z, t).mean(0).argmin()])


def fit(X, y, alpha):
    model = jf.ridge(X, y, alpha)
    return model.coef, model.intercept


def cross_validate(X, y, alphas):
    model = jf.ridge_cv(X, y, alphas, cv=FOLD_COUNT)
    return model.coef, model.intercept


def batch(function):
    return jax.vmap(function, (0, 0, None))


def differentiate(function):
    return jax.grad(lambda X, y, alpha: (function(X, y, alpha)[0] ** 2).sum(), (0, 2))


FITS, VALIDATIONS = (fit, fit_by_hand), (cross_validate, cross_validate_by_hand)
JOBS = {  # ours and the peer, the shape of X, the number of targets, and the goal
    "small": (FITS, (442, 10), None, 0.8),
    "square": (FITS, (1000, 800), None, 0.8),
    "tall": (FITS, (200_000, 100), None, 2),
    "tall, more columns": (FITS, (50_000, 400), None, 2),
    "vmap, tiny": (tuple(map(batch, FITS)), (4000, 32, 6), None, 0.8),
    "vmap, few-shot": (tuple(map(batch, FITS)), (64, 25, 512), 5, 0.8),
    "grad": (tuple(map(differentiate, FITS)), (2000, 50), None, 0.8),
    "grad, few-shot": (tuple(differentiate(batch(f)) for f in FITS), (64, 25, 512), 5, 0.8),
    "5-fold, small": (VALIDATIONS, (440, 10), None, 0.8),
    "5-fold, tall": (VALIDATIONS, (200_000, 100), None, 2),
}


def measure_compilation(function, arguments):
    """Return the program, and the seconds of tracing, lowering and compiling it."""
    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(function).lower(*arguments).compile()
    return compiled, time.perf_counter() - start


def measure_in_turns(programs, arguments, seconds=2.0):
    times, end = [[] for _ in programs], time.perf_counter() + seconds
    while time.perf_counter() < end or len(times[0]) < 5:
        for program, own in zip(programs, times, strict=True):
            start = time.perf_counter()
            jax.block_until_ready(program(*arguments))
            own.append(time.perf_counter() - start)
    return map(statistics.median, times)


def compare_with_jnp(names=JOBS):
    rng = np.random.default_rng(0)
    measure_compilation(fit, (np.ones((3, 2)), np.ones(3), 1.0))  # XLA's own start is not timed
    for name in names:
        functions, shape, target_count, goal = JOBS[name]
        X = rng.standard_normal(shape, "f4") + 0.5 * rng.standard_normal((*shape[:-1], 1), "f4") + 1
        y = X[..., 0] if target_count is None else X[..., :target_count]
        alphas = ALPHAS if functions is VALIDATIONS else np.float32(1)
        arguments = jax.device_put((X, y + rng.standard_normal(y.shape, "f4"), alphas))
        programs, firsts = zip(*(measure_compilation(f, arguments) for f in functions), strict=True)
        actual, expected = (program(*arguments)[0] for program in programs)
        agrees = abs(actual - expected).max() < 1e-2 * abs(expected).max()
        ours, theirs = measure_in_turns(programs, arguments)
        speed = f"{theirs / ours:.2f}× ({1e3 * ours:,.3f} / {1e3 * theirs:,.3f} ms)"
        compilation = (
            f"compiles in {firsts[0] / firsts[1]:.1f}× ({firsts[0]:.2f} / {firsts[1]:.2f} s)"
        )
        title = f"{name}: {' × '.join(f'{size:,}' for size in shape)}"
        yield title, f"{speed}; {compilation}" if agrees else "ANSWERS DIFFER", f"{goal}×; 4×"
