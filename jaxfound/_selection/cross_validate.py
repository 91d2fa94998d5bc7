"""Cross-validation of any JAX learner, through `vmap` over folds and hyperparameters."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfound._backend.accelerator import compute_batch_size
from jaxfound._backend.arrays import compute_weighted_mean
from jaxfound._backend.memory import measure_intermediate_bytes, require_memory
from jaxfound._backend.select import run_in_caller_precision
from jaxfound._backend.types import Array, ArrayLike, MatrixLike, Names, PyTree
from jaxfound._backend.values import if_concrete
from jaxfound._data.blockwise import to_dense
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.model import LinearModel
from jaxfound._data.results import record, static
from jaxfound._data.splits import CVSplits
from jaxfound._data.validation import as_complete_rows
from jaxfound._errors import InputError, NumericalError
from jaxfound._optimize.grid_search import Grid, parse_named_axes
from jaxfound._selection.held_out import compute_standard_error
from jaxfound._selection.parse_splits import CVLike, parse_explicit_splits
from jaxfound._selection.rules import compute_losses
from jaxfound._selection.scoring import ROW_ERRORS


def predict_method(model: PyTree, X: MatrixLike) -> Array:
    if not hasattr(model, "predict"):
        raise InputError("fit returned something with no predict method; pass predict=(model, X).")
    return model.predict(X)


@record
class CrossValidationResult:
    """A learner refitted on all rows at the best point of the grid, and the errors behind it.

    Attributes:
        model: What `fit` returned for all rows.
        params: The best point, by name.
        error: The weighted mean error over all held-out rows, with an axis for each hyperparameter
            in the order given. NaN where a fit failed.
        fold_error: The same for each split, along a first axis.
        standard_error: That of `error`, from its spread over splits; NaN for one split.
    """

    model: PyTree
    params: dict[str, Array]
    error: Float[Array, "*grid"]
    fold_error: Float[Array, "K *grid"]
    standard_error: Float[Array, "*grid"]
    predictor: Callable[[PyTree, Array], Array] = static()
    n_features: int = static()
    feature_names: Names = static()

    @property
    def coef(self) -> Array:
        return self.model.coef

    @property
    def intercept(self) -> Array:
        return self.model.intercept

    def predict(self, X: MatrixLike) -> Array:
        X = to_dense(as_complete_rows(X, self.feature_names, self.n_features))
        return run_in_caller_precision(lambda: self.predictor(self.model, X), self.model, X)


def cross_validate(
    fit: Callable[..., PyTree],
    X: MatrixLike,
    y: ArrayLike,
    grid: dict[str, ArrayLike],
    *,
    cv: CVLike = 5,
    groups: ArrayLike | None = None,
    key: jax.Array | None = None,
    sample_weight: ArrayLike | None = None,
    error: str | Callable[[Array, Array], Array] = "mse",
    predict: Callable[[PyTree, Array], Array] = predict_method,
) -> CrossValidationResult:
    """Choose a learner's hyperparameters by cross-validation, then refit on all rows.

    Args:
        fit: A JAX function `fit(X, y, sample_weight=..., **point)`, such as `huber_regression`. A
            split reaches it as weights of 0 on the rows outside its training set.
        grid: The values to try for each hyperparameter, by name. They are traced.
        error: "mse", "mae", or a function `(y_true, y_pred)` that gives each row's error. The
            errors of several targets are averaged.
        predict: A function `(model, X)`. By default, `model.predict(X)`.

    The other arguments are those of `ridge_cv`.
    """
    inputs = ValidatedInputs.validate(X, y, sample_weight)
    features = to_dense(inputs.X)
    inputs.require_finite()
    if not (callable(error) or error in tuple(ROW_ERRORS)):
        raise InputError(f'error must be "mse", "mae" or a function, not {error!r}.')
    points, rows = Grid(parse_named_axes(grid)), len(inputs.X)
    cv_splits = parse_explicit_splits(cv, inputs, groups, key)
    require_memory(
        16 * cv_splits.split_count * points.size, "The errors", "use fewer values or splits"
    )

    def compute() -> CrossValidationResult:
        X = features if jnp.issubdtype(features.dtype, jnp.floating) else features.astype(float)
        weights = np.ones(rows) if inputs.weights is None else inputs.weights
        data = X, inputs.y, weights
        with jax.default_matmul_precision("highest"):
            sweep = jax.jit(lambda *a: _sweep(fit, predict, error, points, *a))
            errors, params = sweep(cv_splits, *data)
            if if_concrete(lambda mean: np.isnan(mean).all(), errors[0]):
                raise NumericalError(
                    "Every point of the grid failed; try one by itself to see why."
                )
            model = fit(X, inputs.y, sample_weight=weights, **params)
        if isinstance(model, LinearModel):
            model = inputs.attach_names(model)
        mean, folds, spread = errors
        return CrossValidationResult(
            model, params, mean, folds, spread, predict, X.shape[1], inputs.names
        )

    return run_in_caller_precision(compute, inputs.X, inputs.y)


def _sweep(
    fit: Callable,
    predict: Callable,
    error: str | Callable,
    points: Grid,
    cv_splits: CVSplits,
    X: jax.Array,
    y: jax.Array,
    weights: jax.Array,
) -> tuple[tuple[Array, Array, Array], dict[str, Array]]:
    weights, (tests, mask) = weights.astype(X.dtype), cv_splits.tests.pad_with_mask()
    test_weights = weights[tests] * mask

    def compute_error(split: jax.Array, number: jax.Array) -> jax.Array:
        test, train = tests[split], weights * cv_splits.count_row_uses(split[None], len(X))[0][0]
        # Even a learner that ignores its weights cannot see a held-out target.
        hidden = y[jnp.where(train > 0, jnp.arange(len(y)), train.argmax())]
        fitted = predict(fit(X, hidden, sample_weight=train, **points.point(number)), X[test])
        truth = y[test]
        if not callable(error) and fitted.shape != truth.shape:
            raise InputError(f"The model predicts shape {fitted.shape} for y of {truth.shape}.")
        errors = error(truth, fitted) if callable(error) else ROW_ERRORS[error](fitted - truth)
        if jnp.size(errors) > max(part.size for part in jax.tree.leaves((truth, fitted))):
            raise InputError(
                f"error returned shape {jnp.shape(errors)} for y of {truth.shape}, which pairs "
                "every row with every prediction; give the predictions the shape of y."
            )
        if jnp.shape(errors)[:1] != test.shape:
            raise InputError(f"error returned shape {jnp.shape(errors)}; it must give one per row.")
        errors = errors.reshape(len(test), -1).mean(1)
        counted = test_weights[split]
        mean = compute_weighted_mean(jnp.where(counted > 0, errors, 0), counted)
        return jnp.where(counted.any(), mean, 0)

    largest, total = measure_intermediate_bytes(compute_error, jnp.int32(0), jnp.int32(0))
    points.require_feasible(total * cv_splits.split_count)

    # Points vary inside a split, so that work which does not depend on them is done once.
    def compute_split(split: jax.Array) -> jax.Array:
        return _map_in_batches(lambda number: compute_error(split, number), points.size, largest)

    folds = _map_in_batches(compute_split, cv_splits.split_count, largest * points.size)
    folds, fold_weights = folds.reshape(-1, *points.shape), test_weights.sum(1)
    mean = compute_weighted_mean(folds, fold_weights)
    best = compute_losses(mean.reshape(-1, 1), None, False).argmin()
    return (mean, folds, compute_standard_error(folds, fold_weights, mean)), points.point(best)


def _map_in_batches(
    function: Callable[[jax.Array], jax.Array], count: int, item_bytes: int
) -> jax.Array:
    """Stack `function` of 0, ..., count − 1. Padding the last batch avoids compiling it twice."""
    size = compute_batch_size(count, item_bytes)
    numbers = jnp.minimum(jnp.arange(-(-count // size) * size, dtype=jnp.int32), count - 1)
    results = jax.lax.map(jax.vmap(function), numbers.reshape(-1, size))
    return results.reshape(-1, *results.shape[2:])[:count]
