"""Measurements that each run in a process of their own, so first calls really are first."""

import dataclasses
import statistics
import threading
import time
import warnings
from typing import NamedTuple

import numpy as np
import psutil

from bench.workloads import WORKLOADS

SLOW_SECONDS = 15


class Timing(NamedTuple):
    first: float
    warm: float
    peak_bytes: int
    coef: np.ndarray | None
    error: np.ndarray | None


def timed(call):
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def median_time(call, budget=3.0):
    """The median of as many runs as fit the budget in seconds: at least three, unless very slow."""
    times = []
    while (len(times) < 3 and sum(times) < SLOW_SECONDS) or sum(times) < budget:
        times.append(timed(call)[0])
    return statistics.median(times)


def peak_memory(call):
    """The most resident memory of this process during a call, sampled every millisecond."""
    process, done, samples = psutil.Process(), threading.Event(), []

    def watch():
        while not done.wait(0.001):
            samples.append(process.memory_info().rss)

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = call()
        return max(*samples, 0, process.memory_info().rss), result
    finally:
        done.set()
        watcher.join()


def run_contestant(name, contestant):
    warnings.simplefilter("ignore")
    job = WORKLOADS[name]
    data = job.data()
    call = job.contestants[contestant](job, *data)
    before = psutil.Process().memory_info().rss
    first, answer = timed(call)
    # Sampling would disturb a short call. A very slow one is run only twice.
    seconds, (peak, _) = timed(lambda: peak_memory(call))
    warm = seconds if seconds > SLOW_SECONDS else median_time(call)
    if job.loss is not None:
        answer = None, job.loss(*data, *answer)
    return Timing(first, warm, peak - before, *answer)


def working_memory(name):
    """Extra memory as a share of X, without the compiler's and without leave-one-out's result."""
    job = WORKLOADS[name]
    X, y = job.data()
    prepare, tenth = job.contestants["jaxfound"], len(X) // 10
    prepare(job, X[:tenth], y[:tenth])()
    before = psutil.Process().memory_info().rss
    returned = len(X) * len(job.alphas) * X.itemsize if job.cv == "loo" else 0
    return (peak_memory(prepare(job, X, y))[0] - before - returned) / X.nbytes


def cost_of_ten_times_the_rows(name):
    job = WORKLOADS[name]
    X, y = dataclasses.replace(job, rows=10 * job.rows).data()
    prepare = job.contestants["jaxfound"]
    return median_time(prepare(job, X, y)) / median_time(prepare(job, X[: job.rows], y[: job.rows]))
