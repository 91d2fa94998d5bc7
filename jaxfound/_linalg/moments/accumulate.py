"""One pass over the rows that accumulates the moments of each set of them."""

from __future__ import annotations

import functools

import jax
import jax.numpy as jnp

from jaxfound._backend.accelerator import compute_block_row_count
from jaxfound._backend.base import Backend
from jaxfound._backend.concrete import NumpyBackend, OffloadBackend, make_compiled_step
from jaxfound._backend.linalg import CACHED_VALUES
from jaxfound._backend.traced import OptimisticBackend
from jaxfound._backend.types import Array
from jaxfound._data.dataset import Dataset, Mask, Rows
from jaxfound._data.host_dataset import HostDataset
from jaxfound._data.splits import RowSets
from jaxfound._linalg.moments.augmented import compute_augmented_moments
from jaxfound._linalg.moments.blas import accumulate_with_blas
from jaxfound._linalg.moments.moments import Moments, compute_moments, merge_moments, pool_moments


def accumulate_moments(dataset: Dataset, sets: RowSets) -> Moments:
    """Return the moments of each set, stacked."""
    return _accumulate(dataset.backend, dataset, sets)


def _is_small(dataset: Dataset, sets: RowSets) -> bool:
    return len(sets) * max(sets.sizes) * (dataset.X.shape[1] + dataset.Y.shape[1]) <= CACHED_VALUES


def _get_block_size(dataset: Dataset) -> int:
    return compute_block_row_count(
        (dataset.X.shape[1] + dataset.Y.shape[1]) * dataset.options.dtype.itemsize
    )


@functools.singledispatch
def _accumulate(backend: Backend, dataset: Dataset, sets: RowSets) -> Moments:
    size = _get_block_size(dataset)
    is_single_block = backend.differentiable or _is_small(dataset, sets) or sum(sets.sizes) <= size
    if is_single_block and not dataset.options.shards:
        return backend.run_in_xla(compute_moments, dataset.take_sets(sets))
    return dataset.reduce(_scan_blocks, _merge_devices, sets, size)


_accumulate.register(OffloadBackend, _accumulate.dispatch(Backend))


@_accumulate.register(OptimisticBackend)
def _(backend: OptimisticBackend, dataset: Dataset, sets: RowSets) -> Moments:
    D, T, size = dataset.X.shape[1], dataset.Y.shape[1], _get_block_size(dataset)
    has_many_targets = max(8, D // 4) < T  # the products of y with y would dominate
    # One set at a time is faster than a batched product, and worth its compile time on many rows.
    has_long_sets = len(sets) > 1 and D >= 16 and sum(sets.sizes) > 2 * size
    if dataset.options.shards or has_many_targets or (has_long_sets and not backend.differentiable):
        return _accumulate.dispatch(Backend)(backend, dataset, sets)
    return compute_augmented_moments(dataset, sets, size)


@_accumulate.register(NumpyBackend)
def _(backend: NumpyBackend, dataset: HostDataset, sets: RowSets) -> Moments:
    return (
        compute_moments(dataset.take_sets(sets))
        if _is_small(dataset, sets)
        else accumulate_with_blas(dataset, sets)
    )


def _merge_devices(parts: Moments) -> Moments:
    return jax.vmap(lambda each: merge_moments(each, jnp.ones(len(each.weight), bool)), 1)(parts)


def _scan_blocks(dataset: Dataset, sets: RowSets, size: int) -> Moments:
    D, T = dataset.X.shape[1], dataset.Y.shape[1]
    zeros = tuple(jnp.zeros(shape, dataset.options.dtype) for shape in ((D, D), (D, T), (T,)))
    step = make_compiled_step(_add_block)

    def accumulate_set(index: Array, mask: Mask, _: None) -> Moments:
        products, centres = dataset.scan(step, zeros, index, mask, size)
        return pool_moments(Moments(*centres, *products))

    return dataset.map_sets(accumulate_set, sets)


def _add_block(products: tuple, rows: Rows) -> tuple[tuple, tuple]:
    block = compute_moments(rows)
    return jax.tree.map(jnp.add, products, block[3:]), block[:3]
