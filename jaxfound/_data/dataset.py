"""A regression problem, and the ways to read its rows without copying them all."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Literal, NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Float, Int, Real

from jaxfound._backend.arrays import epsilon, index_tree, sum_tree
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.base import Backend
from jaxfound._backend.sharding import RowShards
from jaxfound._backend.types import Array, PyTree, Scalar
from jaxfound._backend.values import SplitFloat
from jaxfound._data.blockwise import Matrix, to_dense
from jaxfound._data.results import record, static
from jaxfound._data.splits import CVSplits, RowSets

FLOAT32, FLOAT64 = np.dtype("float32"), np.dtype("float64")
TOLERANCE = {FLOAT32: 3e-4, FLOAT64: 2e-9}
"""The largest estimated relative error that a method may return. Results promise 1e-3 and 1e-8."""

type Mask = Bool[Array, "*shape"] | Literal[True]
"""Which entries of an index count, as opposed to padding. True if all do."""


@dataclasses.dataclass(frozen=True)
class Options:
    """The settings that compiled code is specialised on."""

    fit_intercept: bool
    standardize: bool
    dtype: np.dtype
    """The dtype of the arithmetic."""
    tolerance: float
    resolution: float
    """The relative rounding of X as the caller stored it."""
    free: tuple[int, ...] = ()
    """The columns that have no penalty."""
    source: Literal["rows", "kernel", "moments"] = "rows"
    """What X holds. With moments, only its shape is meaningful."""
    all_rows_weighted: bool = True
    """Whether it is known that no row has weight 0."""
    compact: bool = False
    """Whether this is a float32 problem in a traced program, which is kept small. Its fallback
    gets its accuracy from float64, and needs no refinement or graded factorization."""
    reusable: bool = False
    """Whether to keep the intermediate results that other targets could use."""
    shards: RowShards | None = None


class Rows(NamedTuple):
    """Some rows in the working dtype. Padding has weight 0."""

    X: Float[Array, "*batch n D"]
    Y: Float[Array, "*batch n T"]
    weights: Float[Array, "*batch n"]


@record
class Dataset(abc.ABC):
    """The data as the caller holds them, and how to fit them. Subclasses read the rows."""

    X: Matrix
    """Shape (N, D)."""
    Y: Real[Array, "N T"]
    weights: Float[Array, " N"] | None
    backend: Backend
    options: Options = static()
    factors: Float[Array, " D"] | None = None
    """The factor on the penalty of each column."""
    scale: Float[Array, " D"] | None = None
    """Fixed divisors of the columns, in place of `standardize`."""
    test: Dataset | None = None
    """Rows to predict, which no fit uses."""
    x_origin: SplitFloat | None = None
    """The row that was subtracted from the caller's X to keep its digits in a narrower dtype."""
    y_origin: SplitFloat | None = None

    @staticmethod
    def accept(data: Matrix) -> Matrix:
        """Convert a matrix to a form whose rows this class can read."""
        return to_dense(data)

    @property
    def xp(self) -> ModuleType:
        return self.backend.xp

    @property
    def is_wide(self) -> bool:
        return self.X.shape[1] >= len(self.X) - self.options.fit_intercept

    @property
    def penalised(self) -> Float[np.ndarray, " D"]:
        """1 for a column that has a penalty, and 0 for a free one."""
        mask = np.ones(self.X.shape[1], self.options.dtype)
        mask[list(self.options.free)] = 0
        return mask

    def compute_factor_roots(self) -> Float[Array, " D"] | None:
        """Return the divisors of the columns that give all but the free ones the same penalty."""
        if self.factors is None:
            return None
        xp, factors = self.xp, self.cast(self.factors) + (1 - self.penalised)
        # Traced zeros cannot be in `free`, which sets shapes, so they get a negligible penalty.
        least = stop_gradient(xp.where(factors > 0, factors, np.inf).min())
        eps = float(np.finfo(FLOAT32).eps) if self.options.compact else epsilon(factors)
        return xp.sqrt(factors + (factors == 0) * xp.minimum(least, 1) * eps**2)

    def get_resolution(self, alphas: Array | None) -> Scalar:
        """A penalty makes the problem well posed as stored. At alpha 0, rounding adds no rank."""
        exact = float(np.finfo(self.options.dtype).eps)
        if alphas is None:
            return exact
        return self.xp.where(alphas.min() == 0, self.options.resolution, exact)

    def replace(self, **fields: PyTree) -> Self:
        return dataclasses.replace(self, **fields)

    def replace_options(self, **options: PyTree) -> Self:
        return self.replace(options=dataclasses.replace(self.options, **options))

    def promote(self, *, tighten: bool = False) -> Self:
        """Compute in float64 if the backend can. With `tighten`, to that dtype's tolerance."""
        dtype = self.backend.get_working_dtype(np.float64)
        tighten &= not self.options.compact
        tolerance = TOLERANCE[dtype] if tighten else self.options.tolerance
        return self.replace_options(dtype=dtype, tolerance=tolerance)

    def detach_tangents(self) -> Self:
        if not self.backend.differentiable:
            return self
        return stop_gradient(self).replace(backend=self.backend.without_tangents())

    def cast(self, array: PyTree) -> Array:
        return self.xp.asarray(array, self.options.dtype)

    def cast_alphas(self, alphas: Float[Array, "L *T"]) -> Float[Array, "L #T"]:
        """Give a path of alphas that all targets share an axis of targets."""
        return self.cast(alphas if alphas.ndim == 2 else alphas[:, None])

    def count_rows(self) -> Scalar:
        """Count the rows that have weight."""
        return len(self.X) if self.weights is None else (self.weights > 0).sum()

    def get_all_rows(self) -> RowSets:
        return RowSets(self.get_row_indices(), (len(self.X),), in_order=True)

    def get_whole_split(self) -> CVSplits:
        """Return the splits of a single fit on all rows."""
        return CVSplits(self.get_all_rows(), 0)

    def get_row_indices(self) -> Int[Array, " N"]:
        return self.xp.arange(len(self.X))

    def get_weights(self) -> Float[Array, " N"]:
        if self.weights is None:
            return self.xp.ones(len(self.X), self.options.dtype)
        return self.cast(self.weights)

    def take_weights(self, index: Int[Array, "*shape"], mask: Mask = True) -> Array:
        """Return the weights of these rows, and 0 where `mask` is False."""
        if self.weights is None:
            weights = self.xp.ones(index.shape, self.options.dtype)
        else:
            weights = self.cast(self.weights[index])
        return weights if mask is True else weights * self.cast(mask)

    def sum_weights(self, sets: RowSets) -> Float[Array, " K"]:
        return self.reduce(lambda own, sets: own.take_weights(*sets.pad()).sum(1), sum_tree, sets)

    def select_rows(self, index: Int[Array, " n"]) -> Self:
        """Return the dataset of a copy of these rows."""
        X, Y, weights = index_tree((self.X, self.Y, self.weights), index)
        return self.replace_options(shards=None).replace(X=X, Y=Y, weights=weights)

    @abc.abstractmethod
    def take(self, index: Int[Array, "*batch n"], mask: Mask = True) -> Rows:
        """Return these rows."""

    def take_sets(self, sets: RowSets) -> Rows:
        """Return the rows of each set, padded to one length."""
        return self.take(*sets.pad())

    @abc.abstractmethod
    def iterate_blocks(self, selected: Array, width: int) -> Iterator[tuple[Array, Rows]]:
        """Yield indices and rows that cover at least those where `selected` is not 0.

        `width` is the number of values that the caller computes for each row.
        """

    @abc.abstractmethod
    def scan[Carry, Output](
        self,
        step: Callable[[Carry, Rows], tuple[Carry, Output]],
        carry: Carry,
        index: Int[Array, " n"],
        mask: Mask,
        block_size: int,
    ) -> tuple[Carry, Output]:
        """`lax.scan` over these rows, in padded blocks of at most `block_size`."""

    @abc.abstractmethod
    def map_sets[Tree](
        self, function: Callable[[Array, Mask, PyTree], Tree], sets: RowSets, extra: PyTree = None
    ) -> Tree:
        """Stack `function(index, mask, extra[k])` over the sets."""

    @abc.abstractmethod
    def map_rows[Tree](
        self, function: Callable[..., Tree], sets: RowSets, extra: PyTree, *shared: PyTree
    ) -> Tree:
        """Concatenate `function(rows, extra[k], *shared)`, a result per row, over the sets."""

    def reduce[Tree](
        self, function: Callable[..., Tree], merge: Callable[[Tree], Tree], *shared: PyTree
    ) -> Tree:
        """Return `function(dataset, *shared)`.

        If the rows are sharded, each device applies it to its own, and `merge` gets the stack.
        """
        return function(self, *shared)

    @property
    def min_square(self) -> float:
        """The smallest square that has all its digits."""
        limits = np.finfo(self.options.dtype)
        return float(limits.tiny / limits.eps)


def get_working_dtype(*arrays: Matrix) -> np.dtype:
    """Return float32 if every array holds floats of at most 32 bits, otherwise float64."""
    narrow = all(jnp.issubdtype(a.dtype, jnp.floating) and a.dtype.itemsize <= 4 for a in arrays)
    return FLOAT32 if narrow else FLOAT64
