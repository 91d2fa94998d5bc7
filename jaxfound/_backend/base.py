"""The interface through which solvers run kernels and branch, whatever the execution mode."""

from __future__ import annotations

import abc
import dataclasses
import enum
from collections.abc import Callable
from types import ModuleType
from typing import ClassVar, cast

import jax
import numpy as np

from jaxfound._backend.types import Array, Flag, PyTree

type Program[Result] = Callable[..., tuple[Result, Flag]]
"""`program(backend, *arguments)` returns a result and whether that result is valid."""


class Method(enum.Enum):
    """The ways to factorize a problem, from the fastest to the most accurate."""

    GRAM = enum.auto()
    FLOAT64_GRAM = enum.auto()
    GRADED_GRAM = enum.auto()
    QR = enum.auto()


class Backend(abc.ABC):
    """One execution mode. Arguments that are not arrays are static, and must be hashable."""

    xp: ModuleType
    methods: tuple[Method, ...] = tuple(Method)
    """The factorizations to try, in order."""
    differentiable: bool = False
    """Whether kernels must carry derivatives, which excludes the shortcuts that have none."""
    min_float: ClassVar[np.dtype] = np.dtype("float32")
    """The narrowest dtype to compute in."""
    keeps_float32_compact: ClassVar[bool] = False
    """Whether float32 problems get `Options.compact`."""

    def __init_subclass__(cls) -> None:
        jax.tree_util.register_static(cls)  # so that a dataset can hold its backend

    @abc.abstractmethod
    def execute[Result](
        self, program: Program[Result], *arguments: PyTree, fallback: bool
    ) -> Result:
        """Run a public call. An invalid result raises `NotFiniteError`, or is NaN if traced.

        With `fallback`, a traced program whose result is invalid runs again with QR.
        """

    @abc.abstractmethod
    def run[*Arguments, Result](
        self, kernel: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Run a pure function as one stage, which is one cached program on a device."""

    @abc.abstractmethod
    def run_in_xla[*Arguments, Result](
        self, kernel: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """`run` for a kernel that is written for JAX arrays only."""

    @abc.abstractmethod
    def run_on_host[*Arguments, Result](
        self, kernel: Callable[[*Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """`run` for a kernel that may not be traceable. It gets NumPy arrays where they exist."""

    @abc.abstractmethod
    def call_if_concrete[Result](self, function: Callable[[], Result]) -> Result | None:
        """Call a function that reads values: a check, a warning or a shortcut. None if traced."""

    @abc.abstractmethod
    def cond[Tree](
        self, predicate: Flag, if_true: Callable[[], Tree], if_false: Callable[[], Tree]
    ) -> Tree:
        """Evaluate one branch. A `vmap` batch takes `if_true` if any member's `predicate` holds."""

    def fall_back[Tree](self, needed: Flag, fallback: Callable[[], Tree], value: Tree) -> Tree:
        """Return `value`, or if it is too inaccurate the more expensive `fallback()`."""
        return self.cond(needed, fallback, lambda: value)

    def accept[Tree](self, is_rejected: Flag, value: Tree) -> Tree | None:
        """Return `value`, or None if it is rejected and the next of `methods` must be tried."""
        return self.fall_back(is_rejected, lambda: None, cast("Tree | None", value))

    @abc.abstractmethod
    def map[Tree](self, function: Callable[[PyTree], Tree], items: PyTree) -> Tree:
        """Stack `function` of each entry along the first axis of `items`, one at a time."""

    def map_batched[Tree](
        self, function: Callable[[PyTree], Tree], items: PyTree, shape: tuple[int, int]
    ) -> Tree:
        """`map` for a function that also takes batches, and works on matrices of this shape."""
        return self.map(function, items)

    @abc.abstractmethod
    def sum[Tree](self, function: Callable[[PyTree], Tree], items: Array) -> Tree:
        """Add up `function` of each item, without keeping the terms."""

    @abc.abstractmethod
    def repeat_until[Tree](
        self,
        is_done: Callable[[Tree], Flag],
        step: Callable[[Tree], Tree],
        state: Tree,
        max_steps: int,
    ) -> Tree:
        """Apply `step` until `is_done`. The loop has no reverse-mode derivative."""

    @abc.abstractmethod
    def get_working_dtype(self, dtype: type | np.dtype) -> np.dtype:
        """Return `dtype`, or float32 if this mode cannot compute in it."""

    def get_result_dtypes(self, dtype: np.dtype) -> tuple[np.dtype, np.dtype | None]:
        """Return the dtype of results, and that of penalties: None leaves them as given."""
        return self.get_working_dtype(dtype), self.get_working_dtype(dtype)

    def get_padded_size(self, size: int, compiled_size: int) -> int:
        """Return the length to pad `size` items to, given a program for `compiled_size` items."""
        return max(size, compiled_size)

    def get_batch_bytes(self) -> int | None:
        """Return the memory that a batch of targets may take, or None if they cannot be batched."""
        return None

    def without_tangents(self) -> Backend:
        return self


@dataclasses.dataclass(frozen=True)
class StaticLeaves:
    """The hashable part of some arguments: their structure, and the leaves that are not arrays."""

    structure: jax.tree_util.PyTreeDef
    leaves: tuple[tuple[type, object] | None, ...]
    """None marks an array. The type keeps 1, 1.0 and True apart in cache keys."""

    def combine(self, arrays: list[Array]) -> PyTree:
        remaining = iter(arrays)
        leaves = [next(remaining) if leaf is None else leaf[1] for leaf in self.leaves]
        return jax.tree.unflatten(self.structure, leaves)


def partition_arguments(arguments: PyTree) -> tuple[list[Array], StaticLeaves]:
    """Separate the arrays in `arguments` from everything else."""
    leaves, structure = jax.tree.flatten(arguments)
    static = [None if isinstance(a, Array | np.generic) else (type(a), a) for a in leaves]
    arrays = [leaf for leaf, marker in zip(leaves, static, strict=True) if marker is None]
    return arrays, StaticLeaves(structure, tuple(static))


def replace_backends[Tree](tree: Tree, backend: Backend) -> Tree:
    def is_backend(node: object) -> bool:
        return isinstance(node, Backend)

    return jax.tree.map(lambda a: backend if is_backend(a) else a, tree, is_leaf=is_backend)
