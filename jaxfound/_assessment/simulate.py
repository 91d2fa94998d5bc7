"""The `Risk` of any JAX learner, by drawing training sets from a known truth."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfound._assessment.risk import Risk
from jaxfound._backend.accelerator import compute_batch_size
from jaxfound._backend.arrays import safe_sqrt, stack_trees
from jaxfound._backend.memory import measure_intermediate_bytes, require_memory
from jaxfound._backend.select import run_in_caller_precision
from jaxfound._backend.traced import STAGED
from jaxfound._backend.types import Array, ArrayLike, MatrixLike, PyTree, Scalar
from jaxfound._backend.values import if_concrete
from jaxfound._data.blockwise import to_dense
from jaxfound._data.folds import require_count, require_key
from jaxfound._data.validation import as_features, as_non_negative, as_numbers, require_finite
from jaxfound._errors import InputError, NumericalError
from jaxfound._optimize.grid_search import parse_named_axes

_GROUPS = 20
"""Rounds are summed in this many groups, for a jackknife whose memory does not grow with them."""
_PROJECTION_SLACK = 1e-3


class DataGenerator(NamedTuple):
    truth: Callable[[Array], Array]
    inputs: MatrixLike | Callable[[jax.Array, int], Array]
    noise_std: Scalar | Callable[[Array], Array]

    def draw(self, key: jax.Array, count: int) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Some inputs, the true function at them, and the standard deviation of their noise."""
        X = jnp.asarray(self.inputs(key, count) if callable(self.inputs) else self.inputs)
        X = X.astype(jnp.result_type(X, float))
        signal = _one_per_row(self.truth(X), X, "truth")
        if len(X) != count:
            raise InputError(
                f"inputs(key, {count}) returned {len(X)} rows; it must return {count}."
            )
        std = self.noise_std
        std = _one_per_row(std(X), X, "noise_std") if callable(std) else jnp.full_like(signal, std)
        return X, signal, std


def simulate(
    fit: Callable[..., PyTree],
    truth: Callable[[Array], Array],
    inputs: MatrixLike | Callable[[jax.Array, int], Array],
    grid: dict[str, ArrayLike] | None = None,
    *,
    noise_std: Scalar | Callable[[Array], Array],
    key: jax.Array,
    n_rows: PyTree = None,
    rounds: int = 200,
    n_test: int = 5000,
    best: Callable[..., PyTree] | None = None,
) -> Risk:
    """Fit many training sets with y = truth(X) + normal noise, and decompose the test error.

    Args:
        fit: A JAX function `fit(X, y, **point)`, such as `ridge`. It returns a model with a
            `predict` method, or a function of X.
        truth: The true function of X, with one value per row.
        inputs: A function `(key, n)` that draws n rows of X. Or X itself, for a fixed design whose
            rows are the test rows too.
        grid: The values of each hyperparameter, by name. Floats are traced and vectorised. Whole
            numbers, such as degrees, stay Python integers, and each one compiles.
        noise_std: The standard deviation of the noise: a number, or a function of X.
        key: A JAX random key. Every point of the grid sees the same training sets.
        n_rows: The size of a training set. A list of sizes adds a first axis to the results.
        rounds: The number of training sets. Memory does not grow with it.
        n_test: The number of test rows drawn.
        best: A function like `fit` that finds the best model in the class, from `n_test` noiseless
            rows. By default `fit`, with `alpha=0` if the grid has that axis. If it still shrinks
            its predictions, the parts that need the best model are NaN.
    """
    require_key(key)
    require_count(rounds, "rounds", 3)
    axes = _axes(grid)
    if not callable(inputs):
        inputs = (
            to_dense(as_features(inputs)) if np.ndim(inputs) != 1 else as_numbers(inputs, "inputs")
        )
        if n_rows is not None:
            raise InputError("A fixed design has its own rows; drop n_rows, or draw the inputs.")
        require_finite(inputs, "inputs")
        n_rows = n_test = len(inputs)
    sizes = np.ravel(n_rows).tolist()
    for name, count in [("n_test", n_test), *(("n_rows", size) for size in sizes or [None])]:
        require_count(count, name, 1)
    if not callable(noise_std) and (noise_std := as_non_negative(noise_std, "noise_std")).ndim:
        raise InputError("noise_std must be one number, or a function of X.")
    shape = [len(values) for values in axes.values()]
    require_memory(200 * _GROUPS * n_test * math.prod(shape), "The predictions", "lower n_test")
    generator = DataGenerator(truth, inputs, noise_std)

    def compute() -> Risk:
        with jax.default_matmul_precision("highest"):
            risk = _over_grid(_Study(fit, best, generator, n_test, int(rounds)), key, sizes, axes)
        if np.ndim(n_rows):
            return dataclasses.replace(risk, axes=OrderedDict(n_rows=jnp.array(sizes), **axes))
        return dataclasses.replace(jax.tree.map(lambda leaf: leaf[0], risk), axes=axes)

    risk = run_in_caller_precision(compute, None if callable(inputs) else inputs, axes)
    if if_concrete(lambda error: np.isnan(np.asarray(error)).all(), risk.error):
        raise NumericalError("The fits gave NaN; call fit on one training set to see why.")
    return risk


def _axes(grid: dict[str, ArrayLike] | None) -> OrderedDict[str, Array]:
    is_empty = grid is None or (isinstance(grid, dict) and not grid)
    axes = OrderedDict({} if is_empty else parse_named_axes(grid))
    if "alpha" in axes and axes["alpha"].dtype.kind in "iu":
        axes["alpha"] = axes["alpha"].astype(float)
    return axes


class _Study(NamedTuple):
    fit: Callable[..., PyTree]
    best: Callable[..., PyTree] | None
    generator: DataGenerator
    n_test: int
    rounds: int


def _over_grid(study: _Study, key: jax.Array, sizes: list[int], axes: dict[str, Array]) -> Risk:
    """With the sizes on a first axis."""
    test_key, train_key, best_key = jax.random.split(key, 3)
    test = study.generator.draw(test_key, study.n_test)
    fixed = [name for name, values in axes.items() if values.dtype.kind in "biu"]
    traced = [name for name in axes if name not in fixed]
    meshes = jnp.meshgrid(*(axes[name] for name in traced), indexing="ij")
    points = {name: mesh.ravel() for name, mesh in zip(traced, meshes, strict=True)}
    count = math.prod(len(axes[name]) for name in traced)

    def of_class(values: tuple) -> Risk:
        settings = dict(zip(fixed, values, strict=True))
        best = _best_models(study, best_key, test, points, settings)
        best = jnp.broadcast_to(best, (count, *best.shape[1:]))

        def of_size(size: int, key: jax.Array, test: tuple, points: dict, best: Array) -> Risk:
            def at(point: dict, best: Array) -> Risk:
                fit = functools.partial(study.fit, **point, **settings)
                return _risk(study, test, best, _sums(study, fit, key, size, test))

            return jax.vmap(at)(points, best)

        compiled = jax.jit(of_size, static_argnums=0)
        return stack_trees([compiled(size, train_key, test, points, best) for size in sizes])

    classes = stack_trees(
        [of_class(v) for v in itertools.product(*(axes[n].tolist() for n in fixed))]
    )
    order = [*fixed, None, *traced]
    shape = [len(sizes) if name is None else len(axes[name]) for name in order]
    permutation = [order.index(name) for name in (None, *axes)]
    return jax.tree.map(lambda leaf: leaf.reshape(shape).transpose(permutation), classes)


def _predict(model: PyTree, X: jax.Array) -> jax.Array:
    if not (hasattr(model, "predict") or callable(model)):
        raise InputError("fit must return a model with a predict method, or a function of X.")
    predict: Callable = model.predict if hasattr(model, "predict") else model
    return _one_per_row(predict(X), X, "The model")


def _one_per_row(values: Array, X: jax.Array, name: str) -> jax.Array:
    if jnp.shape(values) != (len(X),):
        raise InputError(f"{name} gave shape {jnp.shape(values)}; it must give ({len(X)},).")
    return jnp.asarray(values, X.dtype)


def _best_models(
    study: _Study, key: jax.Array, test: tuple, points: dict, settings: dict
) -> Float[Array, "#P 2 M"]:
    """f* − f at the test rows, estimated twice on other rows: a product of the two is unbiased."""
    if study.best is None and "alpha" in points:
        points = {name: values for name, values in points.items() if name != "alpha"}
        settings = settings | {"alpha": 0.0}

    def estimate(X: jax.Array, signal: jax.Array, point: dict) -> jax.Array:
        fit = functools.partial(study.best or study.fit, **point, **settings)
        model = fit(X, signal)
        # A fit to f* must return f*, or the learner is still penalised.
        first = _predict(model, X)
        change = _predict(fit(X, first), X) - first
        allowed = _PROJECTION_SLACK * ((first - signal) ** 2).mean()
        allowed += jnp.finfo(X.dtype).eps * signal.var()
        return jnp.where((change**2).mean() <= allowed, _predict(model, test[0]) - test[1], jnp.nan)

    samples = [study.generator.draw(each, study.n_test)[:2] for each in jax.random.split(key)]
    if not points:  # an exact fit of concrete data compiles far less
        return jnp.stack([estimate(*sample, {}) for sample in samples])[None]
    compiled = jax.jit(jax.vmap(estimate, (None, None, 0)))
    return jnp.stack([compiled(*sample, points) for sample in samples], axis=1)


class _Sums(NamedTuple):
    """Over the rounds of each of G groups."""

    rounds: Float[Array, "*G 1"]
    error: Float[Array, "*G M"]
    """The prediction minus the truth."""
    squared_error: Float[Array, "*G M"]
    train_error: Float[Array, "*G 1"]


def _sums(study: _Study, fit: Callable, key: jax.Array, n_rows: int, test: tuple) -> _Sums:
    def of_round(number: jax.Array) -> _Sums:
        input_key, noise_key = jax.random.split(jax.random.fold_in(key, number))
        X, signal, std = study.generator.draw(input_key, n_rows)
        y = signal + std * jax.random.normal(noise_key, signal.shape, signal.dtype)
        model = fit(X, y)
        error, train_error = _predict(model, test[0]) - test[1], (y - _predict(model, X)) ** 2
        sums = _Sums(jnp.ones(1, y.dtype), error, error**2, train_error.mean(keepdims=True))
        return jax.tree.map(lambda leaf: jnp.where(number < study.rounds, leaf, 0), sums)

    groups = min(_GROUPS, study.rounds)
    limit = compute_batch_size(groups, measure_intermediate_bytes(of_round, 0)[0])
    size = max(
        size for size in range(1, limit + 1) if groups % size == 0
    )  # no remainder to compile

    def of_groups(numbers: jax.Array) -> _Sums:
        return jax.lax.map(of_round, numbers, batch_size=size if size > 1 else None)

    numbers = jnp.arange(-(-study.rounds // groups) * groups, dtype=jnp.int32)
    return STAGED.sum(of_groups, numbers.reshape(-1, groups))


def _risk(study: _Study, test: tuple, best: Float[Array, "2 M"], groups: _Sums) -> Risk:
    """Its standard errors count the draws of training sets, of test rows and of the best model."""

    def by_row(sums: _Sums, one: Array = best[0], other: Array = best[1]) -> Risk:
        bias, squared_error, train_error = (part / sums.rounds for part in sums[1:])
        variance = (squared_error - bias**2) * sums.rounds / (sums.rounds - 1)
        # The mean of the rounds has a variance of its own, which would pass for bias.
        sampling_variance, noise = variance / sums.rounds, test[2] ** 2
        return Risk(
            axes=OrderedDict(),
            error=noise + squared_error,
            noise=noise,
            bias2=bias**2 - sampling_variance,
            variance=variance,
            model_bias2=one * other,
            estimation_bias2=(bias - one) * (bias - other) - sampling_variance,
            cross_term=(bias - one) * other + (bias - other) * one,
            estimation_error=squared_error - one * other,
            train_error=train_error,
            optimism=noise + squared_error - train_error,
        )

    total, G = jax.tree.map(lambda leaf: leaf.sum(0), groups), len(groups.rounds)
    rows = by_row(total)
    without = jax.vmap(by_row)(jax.tree.map(lambda all, one: all[None] - one, total, groups))

    def estimate_error(rows: jax.Array, without: jax.Array, one: Array, other: Array) -> Array:
        from_rows = rows.var() / len(rows) * callable(study.generator.inputs)
        from_best = (one - other).mean() ** 2 / 4
        return safe_sqrt((G - 1) * without.mean(1).var() + from_rows + from_best)

    spread = jax.tree.map(estimate_error, rows, without, *(by_row(total, f, f) for f in best))
    return dataclasses.replace(jax.tree.map(jnp.mean, rows), standard_error=spread)
