"""The boundary of every solver: validate the caller's data, select a backend, convert back."""

from __future__ import annotations

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Literal, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxfound._backend.arrays import are_finite, get_namespace, index_tree, matmul, where_tree
from jaxfound._backend.base import Backend
from jaxfound._backend.concrete import NumpyBackend
from jaxfound._backend.select import select_backend
from jaxfound._backend.sharding import find_row_shards, with_automatic_axes
from jaxfound._backend.types import Array, ArrayLike, Flag, MatrixLike, Names, PyTree
from jaxfound._backend.values import SplitFloat, if_concrete, split_difference
from jaxfound._data.blockwise import Matrix, Sparse, to_dense
from jaxfound._data.dataset import FLOAT32, FLOAT64, TOLERANCE, Dataset, Options, get_working_dtype
from jaxfound._data.device_dataset import DeviceDataset
from jaxfound._data.frames import RowIndex, get_column_names, get_row_index, require_same_rows
from jaxfound._data.host_dataset import HostDataset
from jaxfound._data.model import LinearModel
from jaxfound._data.results import Role, get_roles
from jaxfound._data.validation import (
    FactorsLike,
    as_factors,
    as_features,
    as_fitted_features,
    as_named_targets,
    as_targets,
    as_weights,
    require_finite,
)
from jaxfound._errors import InputError, NotFiniteError, NumericalError, Status

type Solver[Result] = Callable[..., Result]
"""`solver(dataset, alphas, *arguments)`, whose result's fields have a last axis of targets."""

_FLOAT32_WEIGHT_RANGE = (1e-15, 1e15)
_SPLIT_FLOAT32_RESOLUTION = 2.0**-45
_ORIGIN_SAMPLE_SIZE = 15


@dataclasses.dataclass(frozen=True)
class ValidatedInputs:
    """The checked arguments that every fit shares."""

    X: Matrix
    y: Array
    weights: Array | None
    fit_intercept: bool
    standardize: bool
    names: Names
    target_names: Names
    index: RowIndex | None
    """The row labels of a pandas X, which other arguments must share."""
    factors: Array | None = None
    test: ValidatedInputs | None = None
    source: Literal["rows", "kernel", "moments"] = "rows"

    @staticmethod
    def validate(
        X: MatrixLike,
        y: ArrayLike,
        sample_weight: ArrayLike | None,
        fit_intercept: bool = True,
        standardize: bool = False,
        penalty_factor: FactorsLike | None = None,
    ) -> ValidatedInputs:
        index, names, rows = get_row_index(X), get_column_names(X), as_features(X)
        if rows.size == 0:
            raise InputError(
                f"X is empty (shape {rows.shape}); pass at least one row and one column."
            )
        require_same_rows(index, y=y, sample_weight=sample_weight)
        return ValidatedInputs(
            rows,
            as_targets(y, len(rows)),
            as_weights(sample_weight, len(rows)),
            bool(fit_intercept),
            bool(standardize),
            names,
            get_column_names(y),
            index,
            as_factors(penalty_factor, rows.shape[1], names, "penalty_factor"),
        )

    def replace(self, **fields: PyTree) -> Self:
        return dataclasses.replace(self, **fields)

    @property
    def arrays(self) -> tuple:
        return self.X, self.y, self.weights, self.factors, self.test and self.test.arrays

    def attach_names[Model: LinearModel](self, model: Model) -> Model:
        return dataclasses.replace(model, feature_names=self.names, target_names=self.target_names)

    def validate_other_rows(
        self, name: str, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None = None
    ) -> ValidatedInputs:
        """Validate more rows with the same columns. Errors name the argument `name`."""
        try:
            require_same_rows(get_row_index(X), y=y, sample_weight=sample_weight)
            rows = as_fitted_features(X, self.names, self.X.shape[1])
            targets = as_named_targets(y, len(rows), self.target_names)
            shape = (len(rows), *self.y.shape[1:])
            other = ValidatedInputs.validate(rows, targets, sample_weight, self.fit_intercept)
            if other.y.shape != shape:
                raise InputError(f"y has shape {other.y.shape}; reshape y to {shape} to match.")
            other.replace(names=self.names).require_finite()
        except InputError as error:
            raise InputError(f"In {name}: {error}") from None
        return other

    def require_finite(self) -> None:
        require_finite(self.X, "X", self.names)
        require_finite(self.y, "y", self.target_names)

    @property
    def all_rows_weighted(self) -> bool:
        """Whether it is known that no row has weight 0."""
        return self.weights is None or bool(if_concrete(np.all, self.weights))

    @property
    def row_data(self) -> dict[str, PyTree]:
        """The fields that have an entry for each row."""
        return {"X": self.X, "y": self.y, "weights": self.weights}

    def replace_zero_weight_rows(self) -> Self:
        """Replace the rows of X and y where `weights == 0` with the row at `argmax(weights)`."""
        if self.weights is None or self.all_rows_weighted:
            return self
        self.require_finite()
        return self.replace(**with_automatic_axes(_replace_rows, self.row_data))

    def drop_zero_weight_rows(self) -> Self:
        """Drop the rows of weight 0, or replace them if the weights are traced."""
        if self.weights is None or self.all_rows_weighted:
            return self
        if (kept := if_concrete(np.flatnonzero, self.weights)) is None:
            return self.replace_zero_weight_rows()
        self.require_finite()
        return self.replace(**with_automatic_axes(lambda own: index_tree(own, kept), self.row_data))

    def run[Result](
        self,
        solver: Solver[Result],
        alphas: Array | None,
        *arguments: PyTree,
        fallback: bool = True,
        raw: bool = False,
    ) -> Result:
        """Call `solver` on the backend that the inputs select.

        Args:
            arguments: Pytrees of arrays and hashable values.
            fallback: Whether a traced call that fails is solved again by QR.
            raw: Whether to return the solver's result as it is, not by the roles of its fields.
        """
        shape = () if isinstance(self.X, Sparse) else self.X.shape
        backend = select_backend((self.X, self.y), (self.arrays, alphas, arguments), shape)
        options = self._make_options(backend)
        dtypes = backend.get_result_dtypes(get_working_dtype(self.X, self.y))
        output = None if raw else _Output(*dtypes, self.y.ndim == 1)
        origins = self._choose_origin(self.X, options), self._choose_origin(self.y, options)
        if self.source != "rows":
            origins = None, origins[1]
        data = self._prepare(backend, options, *origins)
        try:
            result = backend.execute(
                _solve, data, output, solver, alphas, arguments, fallback=fallback
            )
        except NotFiniteError:
            self.require_finite()
            raise NumericalError(
                f"The data or the answer are too large or too small for {options.dtype} (their "
                "squares must fit it); rescale X and y to units nearer 1."
            ) from None
        named: PyTree = self.attach_names(result) if isinstance(result, LinearModel) else result
        return named

    def _make_options(self, backend: Backend) -> Options:
        dtype = backend.get_working_dtype(get_working_dtype(self.X, self.y))
        tolerance, resolution = TOLERANCE[dtype], float(np.finfo(get_working_dtype(self.X)).eps)
        if dtype == FLOAT32:
            resolution = max(resolution, _SPLIT_FLOAT32_RESOLUTION)
            if any(if_concrete(_exceeds_float32, a) for a in (self.weights, self.factors)):
                dtype = backend.get_working_dtype(FLOAT64)
        free = () if self.factors is None else if_concrete(_find_zeros, self.factors)
        return Options(
            self.fit_intercept,
            self.standardize,
            dtype,
            tolerance,
            resolution,
            free or (),
            self.source,
            self.all_rows_weighted,
            compact=tolerance == TOLERANCE[FLOAT32] and backend.keeps_float32_compact,
            shards=find_row_shards(self.X, self.y),
        )

    def _choose_origin(self, data: Matrix, options: Options) -> Array | None:
        """Return a typical row to subtract, if a cast would round the data, as with timestamps."""
        if not (self.fit_intercept and _is_rounded_by(options.dtype, data)):
            return None
        rows = None if self.weights is None else if_concrete(np.flatnonzero, self.weights)
        rows = np.arange(len(data)) if rows is None else rows
        sample = to_dense(data[rows[:: -(-len(rows) // _ORIGIN_SAMPLE_SIZE)]])
        return get_namespace(sample).sort(sample, axis=0)[len(sample) // 2]

    def _prepare(
        self, backend: Backend, options: Options, x_origin: Array | None, y_origin: Array | None
    ) -> _Data:
        def convert(data: Matrix, origin: Array | None) -> Matrix | SplitFloat:
            if origin is not None or _is_rounded_by(options.dtype, data):
                return split_difference(to_dense(data), origin, options.dtype)
            return _get_dataset_type(backend).accept(data)

        origins = x_origin, y_origin
        return _Data(
            convert(self.X, x_origin),
            convert(self.y, y_origin),
            self.weights,
            self.factors,
            options,
            self.test._prepare(backend, dataclasses.replace(options, shards=None), *origins)
            if self.test
            else None,
            *(a if a is None else split_difference(a, None, options.dtype) for a in origins),
        )


def _replace_rows(data: dict[str, PyTree]) -> dict[str, PyTree]:
    weights, xp = data["weights"], get_namespace(data["weights"])
    source = xp.where(weights > 0, xp.arange(len(weights)), weights.argmax())
    X, y = (
        part[source] if if_concrete(len, source) else jnp.asarray(to_dense(part))[source]
        for part in (data["X"], data["y"])
    )
    return {"X": X, "y": y}


class _Data(NamedTuple):
    """What a backend needs to build a `Dataset`."""

    X: Matrix | SplitFloat
    y: Matrix | SplitFloat
    weights: Array | None
    factors: Array | None
    options: Options
    test: _Data | None
    x_origin: SplitFloat | None
    y_origin: SplitFloat | None

    def load(self, backend: Backend) -> Dataset:
        options = self.options
        if options.dtype < backend.min_float:
            options = dataclasses.replace(options, dtype=backend.min_float)
        X, y = (a.join(options.dtype) if isinstance(a, SplitFloat) else a for a in (self.X, self.y))
        return _get_dataset_type(backend)(
            X,
            to_dense(y) if y.ndim == 2 else to_dense(y).reshape(-1, 1),
            self.weights,
            backend,
            options,
            self.factors,
            test=self.test and self.test.load(backend),
            x_origin=self.x_origin,
            y_origin=self.y_origin,
        )


@functools.singledispatch
def _get_dataset_type(backend: Backend) -> type[Dataset]:
    return DeviceDataset


@_get_dataset_type.register(NumpyBackend)
def _(backend: NumpyBackend) -> type[Dataset]:
    return HostDataset


class _Output(NamedTuple):
    """The form in which the caller gets a result."""

    dtype: np.dtype
    penalty_dtype: np.dtype | None
    one_target: bool


def _solve[Result](
    backend: Backend,
    data: _Data,
    output: _Output | None,
    solver: Solver[Result],
    alphas: Array | None,
    arguments: tuple,
) -> tuple[Result, Flag]:
    dataset = data.load(backend)
    result = solver(dataset, alphas, *arguments)
    non_negative = dataset.weights, dataset.factors, alphas
    if output is None:
        return result, backend.run(_are_non_negative, non_negative)
    return backend.run(_finalize, result, output, non_negative, dataset.x_origin, dataset.y_origin)


def _are_non_negative(arrays: tuple) -> Flag:
    """Check the values that validation could not read because they were traced."""
    checks = (((a >= 0) & (a < np.inf)).all() for a in arrays if a is not None)
    return functools.reduce(operator.and_, checks, np.True_)


def _finalize(
    result: PyTree,
    output: _Output,
    non_negative: tuple,
    x_origin: SplitFloat | None,
    y_origin: SplitFloat | None,
) -> tuple[PyTree, Flag]:
    """Convert each field by its role, and check that the result is valid."""
    roles = {n: r for n, r in get_roles(result).items() if getattr(result, n) is not None}
    coef: PyTree = next(
        (getattr(result, n) for n, role in roles.items() if Role.COEF in role), None
    )
    is_valid, weights, fields = _are_non_negative(non_negative), non_negative[0], {}
    if weights is not None:
        is_valid &= weights.any()
    for name, role in roles.items():
        value = getattr(result, name)
        if x_origin is not None and Role.INTERCEPT in role:
            value = value - matmul(x_origin.join(coef.dtype), coef)
        if y_origin is not None and Role.Y_LEVEL in role:
            value = value + y_origin.join(value.dtype)
        if (dtype := output.penalty_dtype if Role.PENALTY in role else output.dtype) is not None:
            value = jax.tree.map(functools.partial(_cast_floats, dtype), value)
        if Role.FINITE in role:
            for leaf in jax.tree.leaves(value):
                is_valid &= are_finite(leaf)
        if output.one_target and Role.SHARED not in role:
            value = jax.tree.map(lambda leaf: leaf[..., 0][()] if leaf.ndim else leaf, value)
        fields[name] = value
    for name in (name for name, role in roles.items() if Role.STATUS in role):
        fields[name] = where_tree(is_valid, fields[name], np.int32(Status.FAILED))[()]
    return dataclasses.replace(result, **fields), is_valid


def _cast_floats(dtype: np.dtype, leaf: Array) -> Array:
    return get_namespace(leaf).asarray(leaf, dtype if leaf.dtype.kind == "f" else None)


def _is_rounded_by(dtype: np.dtype, data: Matrix) -> bool:
    return dtype == FLOAT32 and data.dtype.itemsize >= 4 and not np.can_cast(data.dtype, dtype)


def _exceeds_float32(weights: Array | None) -> bool:
    if weights is None:
        return False
    positive, (low, high) = weights[weights > 0], _FLOAT32_WEIGHT_RANGE
    return not low < positive.min(initial=1) <= positive.max(initial=1) < high


def _find_zeros(factors: Array) -> tuple[int, ...]:
    return tuple(np.flatnonzero(factors == 0).tolist())
