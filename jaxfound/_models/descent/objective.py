"""A linear model's penalised loss, as a function of the parameters that descent moves."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float

from jaxfound import losses
from jaxfound._backend.arrays import contract, epsilon, matmul, outer
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.types import Array, PyTree, Scalar
from jaxfound._data.model import LinearModel

type Loss = Callable[..., PyTree]


class Data(NamedTuple):
    X: Float[Array, "N D"]
    y: Float[Array, "N *T"]
    weights: Float[Array, " N"] | None


@dataclasses.dataclass(frozen=True)
class Objective:
    """`loss + ½ Σ penalty · coef²` of the model `origin + scale · params`."""

    loss: Loss
    data: Data
    penalty: Float[Array, "D *T"]
    fit_intercept: bool
    penalised: bool
    origin: Float[Array, "*T"] | None = None
    scale: LinearModel | None = None

    def model(self, params: LinearModel) -> LinearModel:
        if self.scale is not None:
            params = jax.tree.map(jnp.multiply, params, self.scale)
            params = LinearModel(params.coef, params.intercept + self.origin)
        return params if self.fit_intercept else LinearModel(params.coef, 0 * params.intercept)

    def error(self, model: LinearModel, data: Data) -> jax.Array:
        weights = {} if data.weights is None else {"sample_weight": data.weights}
        return self.loss(model, data.X, data.y, **weights)

    def __call__(self, params: LinearModel, data: Data | None = None) -> jax.Array:
        model = self.model(params)
        error = self.error(model, data or self.data)
        return error + (self.penalty * model.coef**2).sum() / 2 if self.penalised else error

    def evaluate_batch(self, params: LinearModel, batch: Data) -> tuple[jax.Array, Scalar]:
        """The objective on these rows, and their total weight."""
        if batch.weights is None:
            return self(params, batch), len(batch.X)
        total = batch.weights.sum()
        return self(params, batch._replace(weights=jnp.where(total > 0, batch.weights, 1))), total

    def flat(self, level: Scalar) -> LinearModel:
        """The model that predicts `level` everywhere."""
        zeros = jnp.zeros_like(self.penalty)
        return LinearModel(zeros, zeros[0] + level)

    def ignores_coefficients(self, level: Scalar) -> Array:
        """Whether two different models that predict the same have the same loss."""
        X, model = self.data.X, self.flat(level)
        model = LinearModel(model.coef + 1 / len(model.coef), model.intercept)
        other = LinearModel(2 * model.coef, model.intercept - 2)
        loss, moved = (
            self.error(model, self.data),
            self.error(other, self.data._replace(X=X / 2 + 1)),
        )
        rounding = 1000 * epsilon(X) * (1 + jnp.abs(level).max()) * abs(loss)
        # With X = 0 the gradient shows a penalty however small it is beside the loss.
        pull = jax.grad(self.error)(model, self.data._replace(X=jnp.zeros_like(X))).coef
        return ~(abs(moved - loss) > rounding) & ~(jnp.abs(pull) > 0).any()


class Scales(NamedTuple):
    """For each target: a constant to start from, and the size of the loss's derivatives there."""

    level: Float[Array, "*T"]
    slope: Float[Array, "*T"]
    curvature: Float[Array, "*T"]

    @staticmethod
    def estimate(objective: Objective) -> Scales:
        data = objective.data
        level, spread = stop_gradient(
            compute_mean_and_spread(data.y, data.weights, objective.fit_intercept)
        )
        if objective.loss is losses.mse:
            return Scales(level, spread, jnp.ones_like(spread))

        def error(level: Array) -> jax.Array:
            return stop_gradient(objective.error(objective.flat(level), data))

        # A loss with a link function, such as Poisson's, may overflow at the mean of y.
        level = jnp.where(error(level) <= error(0 * level), level, 0)
        slope_at = jax.grad(lambda level: objective.error(objective.flat(level), data))
        slope = stop_gradient(
            jnp.fmin(abs(slope_at(level - spread)), abs(slope_at(level + spread)))
        )
        slope = jnp.where(jnp.isfinite(slope) & (slope > 0), slope, spread)
        return Scales(level, slope, slope / spread)


def compute_mean_and_spread(
    values: Array, weights: Array | None, centred: bool
) -> tuple[Array, Array]:
    """The mean (0 unless `centred`) and the root mean square about it, which is never 0."""

    def average(terms: Array) -> Array:
        return terms.mean(0) if weights is None else contract(weights / weights.sum(), terms)

    first = values[0 if weights is None else weights.argmax()] * centred
    mean = first + average(values - first[None]) * centred
    spread = jnp.sqrt(average((values - mean[None]) ** 2))
    return mean, jnp.where(spread > 0, spread, jnp.where(mean == 0, 1, abs(mean)))


def precondition_objective(objective: Objective, scales: Scales) -> Objective:
    """Rescale whitened parameters so that the Hessian is about the identity: exactly, for `mse`."""
    curvature = scales.curvature
    scale = LinearModel((curvature[None] + objective.penalty) ** -0.5, curvature**-0.5)
    return dataclasses.replace(objective, origin=scales.level, scale=stop_gradient(scale))


def make_gradient_norm(objective: Objective, scales: Scales) -> Callable[[LinearModel], Array]:
    """A measure of gradients that does not depend on the offsets or the units of X and y."""
    X, _, weights = objective.data
    rounding = 2 * epsilon(X) * jnp.abs(scales.level) * scales.curvature
    if objective.scale is None:
        mean, spread = stop_gradient(compute_mean_and_spread(X, weights, objective.fit_intercept))

    def size(gradient: LinearModel) -> Array:
        if objective.scale is None:
            coef = gradient.coef.reshape(len(mean), -1) - outer(mean, gradient.intercept.ravel())
            coef = (coef / spread[:, None]).reshape(gradient.coef.shape)
            gradient = LinearModel(coef, gradient.intercept)
        else:
            gradient = jax.tree.map(jnp.divide, gradient, objective.scale)
        largest = jnp.maximum(jnp.abs(gradient.coef).max(0), jnp.abs(gradient.intercept))
        return (jnp.maximum(largest - rounding, 0) / scales.slope).max()

    return size


def compute_max_row_curvature(data: Data, shrinkage: Array, others: Scalar) -> Scalar:
    """The largest curvature of one row's squared error. `others` adds the intercept and penalty."""
    each = matmul(data.X**2, shrinkage) + others
    return (each if data.weights is None else each * data.weights).max()
