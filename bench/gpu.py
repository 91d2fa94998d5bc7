"""Accuracy and speed on JAX's default device: `python -m bench.gpu`. It ends within 8 minutes.

Each job runs in a process of its own, with a time limit, so that one cannot starve another.
"""

import argparse
import dataclasses
import importlib.util
import multiprocessing
import sys
import time
import warnings

import numpy as np

from bench import measure
from bench.workloads import WORKLOADS

DEADLINE_SECONDS, JOB_SECONDS = 450, 45
GROWS = {
    "tall": "rows",
    "targets": "targets",
    "wide": "columns",
    "loo": "rows",
    "ridge": "rows",
    "banded": "targets",
    "sgd-sweep": "columns",
    "huber": "rows",
    "median": "rows",
    "bias-variance": "rows",
}


def sized(name, scale):
    job, axis = WORKLOADS[name], GROWS[name]
    least = 400 if axis == "rows" else 3
    return dataclasses.replace(job, **{axis: max(least, round(getattr(job, axis) * scale))})


def accuracy():
    """The largest relative error of each method, against explicit float64 refits in NumPy."""
    import jax

    import jaxfound as jf

    rng, worst = np.random.default_rng(0), {}
    for N, D in (20_000, 60), (300, 900):
        X = rng.normal(size=(N, D)) + rng.normal(size=(N, 1)) + 3
        X, y = (a.astype("f4").astype("f8") for a in (X, X[:, :9].sum(1) + rng.normal(size=N)))

        def fit(rows, X=X, y=y):
            Z = X[rows] - X[rows].mean(0)
            coef = np.linalg.solve(Z.T @ Z + 50 * np.eye(X.shape[1]), Z.T @ y[rows])
            return coef, y - y[rows].mean() - (X - X[rows].mean(0)) @ coef

        fold = np.arange(N) * 5 // N
        error = np.mean([fit(fold != k)[1][fold == k] ** 2 for k in range(5)])
        coef = fit(slice(None))[0]

        def call(X, y):
            return jf.ridge_cv(X, y, [50.0])

        for dtype in "float32", "float64":
            with jax.enable_x64(dtype == "float64"):
                host = X.astype(dtype), y.astype(dtype)
                for actual in call(*host), call(*jax.device_put(host)), jax.jit(call)(*host):
                    gaps = (
                        abs(actual.coef - coef).max() / abs(coef).max(),
                        abs(actual.error[0] / error - 1),
                    )
                    # Unlike the built-in max, np.max propagates NaN.
                    worst[dtype] = np.max([worst.get(dtype, 0), *map(float, gaps)])
    return jax.devices()[0].device_kind, worst


def time_ours(name, scale):
    """Seconds from host arrays, from device arrays, and for one full-precision XᵀX."""
    import jax

    job = sized(name, scale)
    data = job.data()
    with jax.enable_x64(job.dtype == "float64"):
        for place in np.asarray, jax.device_put:
            X, y = map(place, data)
            yield _warm(job.contestants["jaxfound"](job, X, y), jax.block_until_ready)
        if name == "tall":
            gram = jax.jit(lambda X: jax.numpy.matmul(X.T, X, precision="highest"))
            yield _warm(lambda: gram(X), jax.block_until_ready)


def time_peer(name, scale, peer):
    job = sized(name, scale)
    X, y = job.data()
    if peer == "scikit-learn on CUDA":
        import sklearn
        import torch
        from sklearn.linear_model import Ridge, RidgeCV

        sklearn.set_config(array_api_dispatch=True)
        X, y = (torch.asarray(a, device="cuda") for a in (X, y))
        model = Ridge(solver="svd") if name == "ridge" else RidgeCV(job.alphas)
        yield _warm(lambda: model.fit(X, y), lambda fit: fit.coef_.cpu())
        return
    from himalaya.backend import set_backend

    backend = set_backend("torch_cuda" if peer == "himalaya on torch" else "cupy")
    prepare = next(call for key, call in job.contestants.items() if key.startswith("himalaya"))
    yield _warm(prepare(job, backend.asarray(X), backend.asarray(y), backend.name), lambda _: None)


def peers_of(name):
    if name in ("targets", "wide", "banded"):
        requirements = {
            "himalaya on torch": ("himalaya", "torch"),
            "himalaya on CuPy": ("himalaya", "cupy"),
        }
    else:
        requirements = (
            {"scikit-learn on CUDA": ("sklearn", "torch")} if name in ("loo", "ridge") else {}
        )
    return [
        peer for peer, needs in requirements.items() if all(map(importlib.util.find_spec, needs))
    ]


def _warm(call, finish):
    finish(call())
    return min(measure.timed(lambda: finish(call()))[0] for _ in range(2))


def _send(pipe, function, *arguments):
    import os

    os.environ["SCIPY_ARRAY_API"] = "1"
    warnings.simplefilter("ignore")
    try:
        for result in function(*arguments):
            pipe.send(result)
    except Exception as error:
        pipe.send(f"failed: {type(error).__name__}")
    pipe.send(None)


def limited(seconds, function, *arguments):
    """What `function` gives in a new process within this time."""
    context, end, results = multiprocessing.get_context("spawn"), time.monotonic() + seconds, []
    ours, theirs = context.Pipe()
    process = context.Process(target=_send, args=(theirs, function, *arguments))
    process.start()
    while ours.poll(max(0, end - time.monotonic())) and (result := ours.recv()) is not None:
        results.append(result)
    process.kill()
    process.join()
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(GROWS), help=", ".join(GROWS))
    parser.add_argument("--scale", type=float, default=10, help="times the size of the CPU table")
    request, end = parser.parse_args(), time.monotonic() + DEADLINE_SECONDS
    checked = limited(120, accuracy)
    if len(checked) != 2:
        sys.exit(f"The check of accuracy did not finish: {checked}")
    device, worst = checked
    print(f"{device}. Largest errors: " + ", ".join(f"{k} {v:.0e}" for k, v in worst.items()))
    if not (worst["float32"] < 1e-3 and worst["float64"] < 1e-8):
        sys.exit("The results are not accurate, so their times would not count.")

    def run(*job):
        left = min(JOB_SECONDS, end - time.monotonic())
        return limited(left, *job) if left > 5 else []

    def shown(results, k):
        value = results[k] if k < len(results) else "out of time"
        return value if isinstance(value, str) else f"{value * 1e3:,.0f} ms"

    for name in request.names:
        ours = run(time_ours, name, request.scale)
        print(
            f"{name}: from the host {shown(ours, 0)}, from the device {shown(ours, 1)}", flush=True
        )
        others = {"X.T @ X alone": ours[2:]} if name == "tall" else {}
        if device != "cpu":
            others |= {peer: run(time_peer, name, request.scale, peer) for peer in peers_of(name)}
        for peer, theirs in others.items():
            timed = (
                len(ours) > 1
                and theirs
                and not isinstance(ours[1], str)
                and not isinstance(theirs[0], str)
            )
            ratio = f", {theirs[0] / ours[1]:.1f}× ours" if timed else ""
            print(f"    {peer}: {shown(theirs, 0)}{ratio}", flush=True)


if __name__ == "__main__":
    main()
