"""Work on a few alphas or targets at a time, within the memory budget."""

from __future__ import annotations

from collections.abc import Callable

import jax
import numpy as np

from jaxfound._backend.accelerator import compute_batch_size
from jaxfound._backend.arrays import get_columns
from jaxfound._backend.base import Backend
from jaxfound._backend.types import Array
from jaxfound._backend.values import prefer_host

type TargetRange = tuple[np.int32, int] | None
"""The first target of a batch and the number of targets, or None for all."""


def map_alpha_batches[Tree](
    backend: Backend, function: Callable[[Array], Tree], alphas: Array, alpha_bytes: int
) -> Tree:
    """Apply `function` to equal batches of `alphas`. Its results have the alphas on axis 1."""
    count = len(alphas)
    size = compute_batch_size(count, alpha_bytes)
    if size == count:
        return function(alphas)
    batches = np.minimum(np.arange(-(-count // size) * size), count - 1).reshape(-1, size)
    results = backend.map(function, prefer_host(alphas)[batches])
    return backend.run(_join_batches, results, count)


def _join_batches[Tree](results: Tree, count: int) -> Tree:
    def join(batches: Array) -> Array:
        batches = batches.swapaxes(0, 1)
        return batches.reshape(len(batches), -1, *batches.shape[3:])[:, :count]

    return jax.tree.map(join, results)


def select_target_entries(backend: Backend, values: Array, targets: TargetRange) -> Array:
    """Select from a last axis that has one entry for each target, or one that all share."""
    if targets is None or values.shape[-1] == 1:
        return values
    return backend.run(get_columns, values, *targets)
