"""Array operations with one meaning for NumPy arrays, JAX arrays and tracers."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfound._backend import accelerator, threads
from jaxfound._backend.types import Array, Flag, PyTree, Scalar

_THREADED_COPY_BYTES = 2**23
_MEAN_BLOCK_VALUES = 2**16


def get_namespace(*arrays: object) -> ModuleType:
    """Return `jax.numpy` if any argument is a JAX array, otherwise `numpy`."""
    for array in arrays:
        if type(array) is not np.ndarray and isinstance(array, jax.Array):  # isinstance is slow
            return jnp
    return np


def is_traced(*trees: object) -> bool:
    """Return whether a JAX transform is tracing any leaf."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def cast_for_xla(values: Array, dtype: np.dtype) -> Array:
    """Cast `values`. A host copy is 64-byte aligned, so XLA reads it without a 5× slower copy."""
    if isinstance(values, jax.Array):
        return values.astype(dtype)
    values = np.asarray(values)
    size = values.size * dtype.itemsize
    memory = np.empty(size + 64, np.uint8)
    copy = memory[-memory.ctypes.data % 64 :][:size].view(dtype).reshape(values.shape)
    if size < _THREADED_COPY_BYTES:
        copy[...] = values
    else:
        workers = threads.get_thread_count()
        pairs = list(zip(*(np.array_split(a, workers) for a in (copy, values)), strict=True))
        threads.map_in_threads(lambda pair: np.copyto(pair[0], pair[1], "unsafe"), pairs, workers)
    return copy


def matmul(a: Array, b: Array) -> Array:
    """Return `a @ b` in full precision: on recent GPUs JAX's default keeps only ten bits."""
    if get_namespace(a, b) is np:
        offloads = accelerator.should_offload_matmul(a.shape, b.shape)
        return accelerator.matmul_on_accelerator(a, b) if offloads else a @ b
    full = functools.partial(jnp.matmul, precision="highest")
    if a.shape[:-1] == (1,) and is_traced(a, b):
        # A CPU's default is full too, and only with that does XLA vectorise the sum for one row.
        plain = functools.partial(jnp.matmul, precision="default")
        return jax.lax.platform_dependent(a, b, cpu=plain, default=full)
    return full(a, b)


def contract(matrix: Array, stack: Array) -> Array:
    """Multiply `matrix` by the first axis of `stack`, as one product."""
    flat = matmul(matrix, stack.reshape(len(stack), -1))
    return flat.reshape(matrix.shape[:-1] + stack.shape[1:])


def outer(a: Array, b: Array) -> Array:
    """Return the outer product over the last axes."""
    return a[..., :, None] * b[..., None, :]


def diagonal(matrices: Array) -> Array:
    if isinstance(matrices, np.ndarray):
        return matrices.diagonal(0, -2, -1)
    flat = matrices.reshape(*matrices.shape[:-2], -1)  # XLA fuses a slice, but not a gather
    return jax.lax.slice_in_dim(flat, 0, None, matrices.shape[-1] + 1, -1)


def add_to_diagonal(matrices: Float[Array, "*batch n n"], values: Array) -> Array:
    """Return `matrices + diag(values)`. In place for NumPy."""
    if isinstance(matrices, np.ndarray):
        np.einsum("...ii->...i", matrices)[...] += values
        return matrices
    return matrices + jnp.where(jnp.eye(matrices.shape[-1], dtype=bool), values[..., None], 0)


def absolute(array: Array) -> Array:
    """`abs`, with a type that a type checker keeps for either kind of array."""
    return get_namespace(array).abs(array)


def are_finite(array: Array) -> Array:
    return get_namespace(array).isfinite(array).all()


def divide(a: Scalar, b: Scalar) -> Array:
    """Return `a / b`, and 0 with a finite derivative where `b` is 0."""
    xp = get_namespace(a, b)
    if xp is np and isinstance(b, np.ndarray | np.generic) and b.all():
        return a / b
    is_zero = b == 0
    return a * xp.where(is_zero, 0, 1 / xp.where(is_zero, 1, b))


def safe_sqrt(value: Array) -> Array:
    """Return the square root of a variance or weight, with the derivative 0 at 0."""
    xp = get_namespace(value)
    return xp.where(value > 0, xp.sqrt(xp.where(value > 0, value, 1)), 0 * value)


def epsilon(array: Array) -> float:
    """Return the spacing of the array's floating-point type at 1."""
    return float(np.finfo(array.dtype).eps)


def may_be_any(mask: Bool[Array, "..."]) -> bool:
    """Return False only if `mask` is known to be all False, so that a no-op can be skipped."""
    return isinstance(mask, jax.Array) or bool(mask.any())


def invalidate_unless[Tree](valid: Flag, tree: Tree) -> Tree:
    """Return `tree` if `valid`. Otherwise its floating-point values and derivatives are NaN."""
    xp = get_namespace(valid)
    if xp is np and valid:
        return tree

    def invalidate(leaf: Array) -> Array:
        if not jnp.issubdtype(leaf.dtype, jnp.floating):
            return leaf
        return leaf * xp.where(valid, leaf.dtype.type(1), leaf.dtype.type(np.nan))

    return jax.tree.map(invalidate, tree)


def add_at(totals: Array, index: PyTree, values: Scalar) -> Array:
    """Compute `totals[index] += values`, where an index may repeat. In place for NumPy."""
    if get_namespace(totals, index, values) is jnp:
        return jnp.asarray(totals).at[index].add(values)
    np.add.at(np.asarray(totals), index, values)
    return totals


def set_at(array: Array, index: PyTree, values: Array) -> Array:
    """Compute `array[index] = values`. In place for NumPy."""
    if isinstance(array, jax.Array):
        return array.at[index].set(values.astype(array.dtype))
    array[index] = values
    return array


def get_columns(array: Array, start: Scalar, count: int) -> Array:
    """Return `count` entries of the last axis from `start`, which may be traced."""
    if get_namespace(array, start) is jnp:
        return jax.lax.dynamic_slice_in_dim(array, start, count, -1)
    return array[..., int(start) : int(start) + count]


def take_columns(array: Array, index: Int[Array, " n"]) -> Array:
    return array[..., index]


def set_columns(array: Array, start: Scalar, values: Array) -> Array:
    """Write `values` along the last axis from `start`. In place for NumPy."""
    if isinstance(array, jax.Array):
        return jax.lax.dynamic_update_slice_in_dim(array, values.astype(array.dtype), start, -1)
    array[..., int(start) : int(start) + values.shape[-1]] = values
    return array


def compute_weighted_mean(
    values: Float[Array, "n *shape"], weights: Float[Array, " n"], about: Array | None = None
) -> Float[Array, "*shape"]:
    """Average over the first axis: `values`, or their squared distance from `about`."""

    def get_terms(block: Array) -> Array:
        return block if about is None else (block - about[None]) ** 2

    if get_namespace(values, weights) is jnp:
        # A sum adds pairwise; a product adds sequentially, which loses digits in float32.
        spread = weights.reshape(-1, *[1] * (values.ndim - 1))
        return (spread * get_terms(values)).sum(0) / weights.sum()
    # Blocks avoid a second array of this size, and let a long sum run in float64.
    step, total = max(64, _MEAN_BLOCK_VALUES // values[0].size), np.zeros(values.shape[1:])
    for start in range(0, len(values), step):
        total += contract(weights[start : start + step], get_terms(values[start : start + step]))
    return (total / weights.sum()).astype(values.dtype)


def sum_rows(values: Float[Array, "n *shape"]) -> Float[Array, "*shape"]:
    """Sum over the first axis. NumPy adds rows sequentially, so it accumulates in float64."""
    dtype = np.float64 if isinstance(values, np.ndarray) else None
    return values.sum(0, dtype=dtype).astype(values.dtype)


def sum_weighted_squares(
    values: Float[Array, "*batch n C"], weights: Float[Array, "*batch n"]
) -> Float[Array, "*batch C"]:
    """Return Σₙ weightsₙ valuesₙ² for each column, with no temporary of the size of `values`."""
    if get_namespace(values, weights) is np:
        return np.einsum("...n,...nc,...nc->...c", weights, values, values)
    return (weights[..., None] * values * values).sum(-2)


def map_columns(function: Callable[..., Array], *arrays: Array) -> Array:
    """Stack `function` of the corresponding entries along axis 1: `vmap` for tracers, or a loop."""
    if is_traced(arrays):
        return jax.vmap(function, 1)(*arrays)
    results = [function(*(a[:, k] for a in arrays)) for k in range(arrays[0].shape[1])]
    return get_namespace(*results).stack(results)


def prevent_fusion(array: Array) -> Array:
    """Keep XLA from fusing the producer of `array` with its consumers."""
    return jax.lax.optimization_barrier(array) if is_traced(array) else array


def index_tree[Tree](tree: Tree, index: PyTree) -> Tree:
    """Index every leaf."""
    return jax.tree.map(lambda leaf: leaf[index], tree)


def sum_tree[Tree](tree: Tree) -> Tree:
    """Sum the first axis of every leaf."""
    return jax.tree.map(lambda leaf: leaf.sum(0), tree)


def stack_trees[Tree](trees: list[Tree]) -> Tree:
    """Join trees of one structure along a new first axis."""
    return jax.tree.map(lambda *leaves: get_namespace(*leaves).stack(leaves), *trees)


def concatenate_trees[Tree](trees: list[Tree], axis: int = 0) -> Tree:
    """Join trees of one structure along an existing axis."""
    return jax.tree.map(lambda *leaves: get_namespace(*leaves).concatenate(leaves, axis), *trees)


def where_tree[Tree](condition: Flag, if_true: Tree, if_false: Tree) -> Tree:
    """Apply `where` to every pair of leaves."""
    return jax.tree.map(
        lambda a, b: get_namespace(condition, a, b).where(condition, a, b), if_true, if_false
    )
