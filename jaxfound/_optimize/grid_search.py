"""Try every point of a product grid."""

from __future__ import annotations

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxfound._backend.accelerator import compute_batch_size
from jaxfound._backend.arrays import where_tree
from jaxfound._backend.memory import measure_intermediate_bytes, require_memory
from jaxfound._backend.select import run_in_caller_precision
from jaxfound._backend.types import Array, PyTree, Scalar
from jaxfound._backend.values import if_concrete
from jaxfound._data.results import record
from jaxfound._data.validation import as_numbers
from jaxfound._errors import InputError, NumericalError, Status

_MAX_POINTS = 2 * 10**9
"""Positions are 32-bit integers."""
_MAX_BYTES_COMPUTED = 10**15
"""About a day on a CPU."""
_LARGEST_BATCH = 2**14


@record
class GridSearchResult:
    """The best point of a grid.

    Attributes:
        params: The point, in the form that the objective got it.
        loss: The objective there.
        index: Its position along each axis.
        status: A `Status`: FAILED if the objective is NaN everywhere.
        surface: With `return_surface`, the objective everywhere, with the axes in the order given.
    """

    params: PyTree
    loss: Float[Array, ""]
    index: Int[Array, " axes"]
    status: Int[Array, ""]
    surface: Float[Array, "*grid"] | None


class Grid:
    """Axes of values, by name or by position, whose points are numbered like an array's entries."""

    def __init__(self, grid: PyTree) -> None:
        self.names = list(grid) if isinstance(grid, dict) else None
        self.single = not isinstance(grid, dict) and _is_axis(grid)
        axes = grid.values() if self.names else [grid] if self.single else grid
        self.axes = [as_numbers(axis, "An axis of the grid") for axis in axes]
        if not self.axes or any(axis.ndim != 1 or axis.size == 0 for axis in self.axes):
            raise InputError("grid must be a dict or a list of axes, each a flat list of values.")
        self.shape = tuple(len(axis) for axis in self.axes)
        self.size = math.prod(self.shape)
        self.require_feasible(0)

    def require_feasible(self, bytes_per_point: int) -> None:
        if self.size > _MAX_POINTS or self.size * bytes_per_point > _MAX_BYTES_COMPUTED:
            raise InputError(
                f"The grid has {self.size:,} points ({' × '.join(map(str, self.shape))}), too many "
                "to finish; use fewer values or axes, or follow the gradient with jf.minimize."
            )

    def point(self, number: Scalar) -> PyTree:
        index = jnp.unravel_index(number, self.shape)
        values = [jnp.asarray(axis)[i] for axis, i in zip(self.axes, index, strict=True)]
        if self.names:
            return dict(zip(self.names, values, strict=True))
        return values[0] if self.single else jnp.stack(values)


def parse_named_axes(grid: PyTree) -> dict[str, Array]:
    """A learner's hyperparameters, and the values to try for each."""
    example = 'such as {"alpha": [0.1, 1]}'
    if not (isinstance(grid, dict) and grid):
        raise InputError(f"grid must be a dict of values by name, {example}.")
    axes = {name: as_numbers(values, name) for name, values in grid.items()}
    if any(values.ndim != 1 or values.size == 0 for values in axes.values()):
        raise InputError(
            f"Each entry of grid must be a flat list of one or more values, {example}."
        )
    return axes


def _is_axis(grid: PyTree) -> bool:
    if not hasattr(grid, "__len__") or getattr(grid, "ndim", 1) == 0:
        raise InputError(f"grid must be a dict or a list of axes, not {grid!r}.")
    return len(grid) > 0 and np.ndim(next(iter(grid))) == 0


def grid_search(
    objective: Callable[[PyTree], Scalar], grid: PyTree, *, return_surface: bool = False
) -> GridSearchResult:
    """The point of a product grid where `objective` is least.

    NaN never wins. Of equal points, the first does.

    Args:
        objective: A JAX function of one point that returns one number.
        grid: The values to try along each axis. For a dict of axes the objective gets a dict, for
            a list of axes a vector, and for a single axis a number.
        return_surface: Whether to keep the value at every point. Otherwise memory stays bounded.
    """
    points = Grid(grid)
    if return_surface:
        require_memory(16 * points.size, f"A surface of {points.size:,} points", "use fewer values")

    def evaluate(number: jax.Array) -> jax.Array:
        value = jnp.asarray(objective(points.point(number)))
        if value.shape != ():
            raise InputError(f"objective returned shape {value.shape}; it must return one number.")
        return value.astype(jnp.result_type(value, float))

    def search() -> GridSearchResult:
        with jax.default_matmul_precision("highest"):
            largest, total = measure_intermediate_bytes(evaluate, jnp.int32(0))
            points.require_feasible(total)
            size = compute_batch_size(points.size, largest)
            return _search(evaluate, points, min(size, _LARGEST_BATCH), return_surface)

    # A new program each call: the objective may read variables that have since changed.
    # Its argument only places it on the device of the grid.
    compiled = jax.jit(lambda _: search(), keep_unused=True)
    result = run_in_caller_precision(lambda: compiled(points.axes), points.axes)
    if if_concrete(int, result.status) == Status.FAILED:
        raise NumericalError("The objective is NaN at every point; check the data and the grid.")
    return result


def _search(evaluate: Callable, points: Grid, size: int, keep: bool) -> GridSearchResult:
    def visit(best: tuple, first: jax.Array) -> tuple[tuple, Array | None]:
        numbers = jnp.minimum(first + jnp.arange(size, dtype=jnp.int32), points.size - 1)
        values = jax.vmap(evaluate)(numbers)
        least = jnp.nanmin(values)
        better = (least < best[0]) | jnp.isnan(best[0])
        return where_tree(
            better, (least, numbers[(values == least).argmax()]), best
        ), values if keep else None

    nothing = jnp.full((), jnp.nan, jax.eval_shape(evaluate, jnp.int32(0)).dtype), jnp.int32(0)
    firsts = size * jax.lax.iota(jnp.int32, -(-points.size // size))
    (least, number), surface = jax.lax.scan(visit, nothing, firsts)
    return GridSearchResult(
        points.point(number),
        least,
        jnp.stack(jnp.unravel_index(number, points.shape)),
        jnp.int32(jnp.where(jnp.isnan(least), Status.FAILED, Status.OK)),
        None if surface is None else surface.ravel()[: points.size].reshape(points.shape),
    )
