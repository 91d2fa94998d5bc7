"""Refuse what cannot fit, before anything is allocated."""

__lazy_modules__ = ["psutil"]

from collections.abc import Callable
from pathlib import Path

import jax
import psutil
from jax.extend.core import subjaxprs

from jaxfound._backend.accelerator import get_device_memory
from jaxfound._errors import InputError

_UNCHECKED_BYTES = 2**24
_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")


def require_memory(
    byte_count: int, what: str, remedy: str, *, share: float = 0.5, on_device: bool = False
) -> None:
    """Refuse what would take more than this share of the machine's, or the device's, memory."""
    if byte_count <= _UNCHECKED_BYTES:
        return
    own = get_device_memory() if on_device else None
    if byte_count > share * (total := own or _get_host_memory()):
        raise InputError(
            f"{what} would take {-(-byte_count // 10**9):,} GB, and this "
            f"{'device' if own else 'machine'} has {total / 10**9:,.1f} GB of memory; {remedy}."
        )


def _get_host_memory() -> int:
    """Return the machine's memory, or less if a container or this process has a limit."""
    limit = _CONTAINER_LIMIT.read_text().strip() if _CONTAINER_LIMIT.exists() else ""
    limits = [psutil.virtual_memory().total, int(limit) if limit.isdigit() else 0]
    if hasattr(psutil, "RLIMIT_AS"):  # `ulimit -v`, as batch schedulers set it
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(each for each in limits if each > 0)


def measure_intermediate_bytes(function: Callable, *arguments: object) -> tuple[int, int]:
    """Return the size of the largest array that `function` creates, and the total of all."""
    sizes, programs = [1], [jax.make_jaxpr(function)(*arguments).jaxpr]
    for program in programs:
        programs.extend(subjaxprs(program))
        results = (variable.aval for equation in program.eqns for variable in equation.outvars)
        sizes.extend(
            a.size * a.dtype.itemsize for a in results if isinstance(a, jax.core.ShapedArray)
        )
    return max(sizes), sum(sizes)
