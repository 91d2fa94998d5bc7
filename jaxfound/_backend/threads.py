"""Distribute small BLAS calls over the cores, which BLAS's own threads do inefficiently."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import threadpoolctl

_UNTHREADED_MAX_SIZE, _THREADED_LAPACK_MIN_SIZE = 24, 400
_lock, _worker = threading.RLock(), threading.local()


@functools.lru_cache(1)
def _find_libraries(module_count: int) -> threadpoolctl.ThreadpoolController:
    """The cache key changes after an import, which may have loaded another BLAS."""
    return threadpoolctl.ThreadpoolController().select(user_api="blas")


def get_thread_count() -> int:
    """Return the number of threads that the caller allows BLAS."""
    with _lock:
        libraries = _find_libraries(len(sys.modules)).lib_controllers
        return min((library.num_threads for library in libraries), default=1)


@contextlib.contextmanager
def _limit_to_one_thread() -> Iterator[None]:
    if getattr(_worker, "is_limited", False):  # by the thread that waits for this one
        yield
        return
    # The limit is process-wide: without the lock, overlapping calls would restore each other's.
    with _lock, _find_libraries(len(sys.modules)).limit(limits=1):
        yield


def limit_factorization_threads(size: int) -> contextlib.AbstractContextManager:
    """Use one thread for a small matrix: more gain nothing, then spin and slow the next step."""
    is_small = _UNTHREADED_MAX_SIZE < size < _THREADED_LAPACK_MIN_SIZE
    return _limit_to_one_thread() if is_small else contextlib.nullcontext()


def limit_scipy_threads(operation_count: float) -> contextlib.AbstractContextManager:
    """Limit SciPy's own BLAS, whose threads would contend with NumPy's while those still spin."""
    return _limit_to_one_thread() if 2**14 < operation_count < 2**33 else contextlib.nullcontext()


def count_workers(task_count: int, size: int) -> int:
    """Return the number of threads for tasks on size × size matrices. With 1, BLAS uses its own."""
    count = get_thread_count() if task_count > 1 else 1
    return count if size < _THREADED_LAPACK_MIN_SIZE or task_count >= 2 * count else 1


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Sequence[Item], worker_count: int
) -> list[Result]:
    """Apply `function` to each item, under the calling thread's NumPy and JAX settings."""
    if worker_count == 1:
        return [function(item) for item in items]
    errors, x64, device = np.geterr(), jax.enable_x64.value, jax.default_device.value

    def run_task(item: Item) -> Result:
        _worker.is_limited = True
        with np.errstate(**errors), jax.enable_x64(x64), jax.default_device(device):
            return function(item)

    with _limit_to_one_thread(), ThreadPoolExecutor(worker_count) as pool:
        return list(pool.map(run_task, items))
