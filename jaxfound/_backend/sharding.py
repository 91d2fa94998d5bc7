"""Arrays that are spread over several devices."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import jax

from jaxfound._backend.arrays import is_traced
from jaxfound._backend.types import PyTree

type Mesh = jax.sharding.Mesh | jax.sharding.AbstractMesh


class RowShards(NamedTuple):
    """The axes of a mesh over which the rows are distributed, in equal contiguous ranges."""

    mesh: jax.sharding.AbstractMesh
    axes: tuple[str, ...]

    def map[Tree](
        self, function: Callable[[PyTree, jax.Array, PyTree], Tree], rows: PyTree, shared: PyTree
    ) -> Tree:
        """Stack `function(local rows, index of the first, shared)` over the devices."""

        def on_device(own: PyTree, shared: PyTree) -> Tree:
            first = jax.lax.axis_index(self.axes) * len(jax.tree.leaves(own)[0])
            return jax.tree.map(lambda leaf: leaf[None], function(own, first, shared))

        spec = jax.P(self.axes)
        return jax.shard_map(
            on_device, mesh=self.mesh, in_specs=(spec, jax.P()), out_specs=spec, check_vma=False
        )(rows, shared)


def get_mesh(*arrays: object) -> Mesh | None:
    """Return the multi-device mesh of any of the arrays, or None. A tracer's is abstract."""
    for array in arrays:
        if isinstance(array, jax.Array):
            mesh = getattr(_get_sharding(array), "mesh", None)
            if mesh is not None and mesh.size > 1:
                return mesh
    return None


def find_row_shards(X: PyTree, y: PyTree) -> RowShards | None:
    if (mesh := get_mesh(X, y)) is None:
        return None
    if is_traced(X, y) and not mesh.explicit_axes:
        # A tracer hides its layout. Any array can be cut into runs of rows, and tall ones are.
        is_tall = len(X) % mesh.size == 0 and len(X) >= max(X.shape[1], y.size // len(y))
        axes = mesh.auto_axes if is_tall else ()
    else:
        axes = get_mesh(X) and (*_get_sharding(X).spec, None)[0]
    axes = (axes,) if isinstance(axes, str) else axes
    return RowShards(_make_automatic(mesh).abstract_mesh, tuple(axes)) if axes else None


def with_automatic_axes[Tree](function: Callable[[PyTree], Tree], arguments: PyTree) -> Tree:
    """Return `function(arguments)`, with the layout left to XLA even on an explicit mesh."""
    mesh = get_mesh(*jax.tree.leaves(arguments))
    if mesh is None or not mesh.explicit_axes:
        return function(arguments)
    if is_traced(arguments):
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
            axes = mesh.explicit_axes
            return jax.sharding.auto_axes(function, axes=axes, out_sharding=jax.P())(arguments)
    automatic = _make_automatic(mesh)
    with jax.set_mesh(automatic):
        result = function(_move_to_mesh(arguments, automatic))
    return _move_to_mesh(result, mesh)


def _get_sharding(array: jax.Array) -> PyTree:
    return jax.typeof(array).sharding if is_traced(array) else array.sharding


def _make_automatic(mesh: PyTree) -> jax.sharding.Mesh:
    kinds = (jax.sharding.AxisType.Auto,) * len(mesh.axis_names)
    return mesh.update(axis_types=kinds)


def _move_to_mesh[Tree](tree: Tree, mesh: Mesh) -> Tree:
    """Return the same buffers under a mesh with other axis types."""

    def move(leaf: PyTree) -> PyTree:
        if get_mesh(leaf) is None:
            return leaf
        return jax.device_put(leaf, jax.NamedSharding(mesh, leaf.sharding.spec))

    return jax.tree.map(move, tree)
