"""Losses as pure functions of a `LinearModel`, ready for `jax.grad`.

With weights, each row's term is multiplied by its weight and N is the sum of the
weights. With several targets a loss is the sum of the targets' losses.
"""

from __future__ import annotations

from jaxtyping import Float

from jaxfound._backend.arrays import get_namespace, prevent_fusion, sum_rows
from jaxfound._backend.types import Array, ArrayLike, MatrixLike, Scalar
from jaxfound._data.blockwise import multiply_rows
from jaxfound._data.frames import get_row_index, require_same_rows
from jaxfound._data.model import LinearModel
from jaxfound._data.validation import as_alpha, as_between, as_named_targets, as_numbers, as_weights
from jaxfound._errors import InputError

__all__ = ["huber", "mae", "mse", "mse_gradient", "quantile", "ridge"]
_FUSED_ROWS = 4096
"""XLA fuses a batch of longer products with their sums into a kernel that takes twice as long."""


def mse(
    model: LinearModel, X: MatrixLike, y: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> Float[Array, ""]:
    """(1/2N) Σ eₙ², where e = y − model.predict(X)."""
    e, weights, total = _compute_residuals(model, X, y, sample_weight)
    return (weights * e * e).sum() / (2 * total)


def mae(
    model: LinearModel, X: MatrixLike, y: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> Float[Array, ""]:
    """(1/N) Σ |eₙ|. Its derivative at e = 0 is 0."""
    return 2 * quantile(model, X, y, 0.5, sample_weight=sample_weight)


def quantile(
    model: LinearModel,
    X: MatrixLike,
    y: ArrayLike,
    q: Scalar = 0.5,
    *,
    sample_weight: ArrayLike | None = None,
) -> Float[Array, ""]:
    """The mean of q·e where e > 0 and (q − 1)·e where e < 0. The q-quantile minimises it."""
    e, weights, total = _compute_residuals(model, X, y, sample_weight)
    q = _cast_like(e, as_between(q, "q", 0, 1))
    return (weights * e * (q * (e > 0) + (q - 1) * (e < 0))).sum() / total


def huber(
    model: LinearModel,
    X: MatrixLike,
    y: ArrayLike,
    delta: Scalar = 1.0,
    *,
    sample_weight: ArrayLike | None = None,
) -> Float[Array, ""]:
    """The mean of e²/2 where |e| ≤ delta, and of delta·(|e| − delta/2) beyond."""
    e, weights, total = _compute_residuals(model, X, y, sample_weight)
    delta = _cast_like(e, as_between(delta, "delta", 0))
    slope = get_namespace(e, delta).clip(e, -delta, delta)
    return (weights * slope * (e - slope / 2)).sum() / total


def ridge(
    model: LinearModel,
    X: MatrixLike,
    y: ArrayLike,
    alpha: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
) -> Float[Array, ""]:
    """`mse` + (α/2N) Σ coefⱼ², which `jaxfound.ridge` minimises. `alpha` may be one per target."""
    e, weights, total = _compute_residuals(model, X, y, sample_weight)
    norms = (_cast_like(e, as_numbers(model.coef, "coef")) ** 2).sum(0)
    penalty = (_cast_like(e, as_alpha(alpha, e, model.target_names)) * norms).sum()
    return ((weights * e * e).sum() + penalty) / (2 * total)


def mse_gradient(
    model: LinearModel, X: MatrixLike, y: ArrayLike, *, sample_weight: ArrayLike | None = None
) -> LinearModel:
    """The analytic gradient of `mse`, −(1/N) X̃ᵀe, where X̃ is X with a column of ones."""
    e, weights, total = _compute_residuals(model, X, y, sample_weight)
    weighted = weights * e
    slopes = -multiply_rows(model.features(X, len(model.coef)).T, weighted) / total
    intercept = -sum_rows(weighted) / total
    if get_namespace(model.intercept).ndim(model.intercept) == 0:  # one intercept for all targets
        intercept = intercept.sum()
    return LinearModel(
        slopes, intercept, feature_names=model.feature_names, target_names=model.target_names
    )


def _compute_residuals(
    model: LinearModel, X: MatrixLike, y: ArrayLike, sample_weight: ArrayLike | None
) -> tuple[Array, Scalar, Scalar]:
    """Return the residuals, their weights, and the total weight."""
    require_same_rows(get_row_index(X), y=y, sample_weight=sample_weight)
    predictions = model.predict(X)
    y = as_named_targets(y, len(predictions), getattr(model, "target_names", None))
    if y.shape != predictions.shape:
        raise InputError(
            f"y has shape {y.shape} but the model predicts {predictions.shape}; reshape y to match."
        )
    residuals = y - predictions
    if len(y) > _FUSED_ROWS:
        residuals = prevent_fusion(residuals)
    weights = as_weights(sample_weight, len(y))
    if weights is None:
        return residuals, 1, len(y)
    weights = _cast_like(residuals, weights)
    return residuals, weights.reshape(-1, *[1] * (y.ndim - 1)), weights.sum()


def _cast_like(residuals: Array, values: Array) -> Array:
    return get_namespace(residuals, values).asarray(values, residuals.dtype)
