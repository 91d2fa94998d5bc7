"""The covariance of least squares coefficients, in one more pass over the rows.

It is kept for whitened coordinates, in which X̃ᵀWX̃ is the identity, so nothing ill-conditioned is
ever formed. The last coordinate is the level of the fit at the centre of X.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxfound._assessment.identification import NullSpace
from jaxfound._backend.arrays import (
    add_at,
    diagonal,
    divide,
    epsilon,
    get_namespace,
    matmul,
    may_be_any,
    outer,
)
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.base import Backend
from jaxfound._backend.concrete import ConcreteBackend
from jaxfound._backend.linalg import compute_eigh, compute_gram
from jaxfound._backend.types import Array, Scalar
from jaxfound._data.dataset import Dataset, Rows
from jaxfound._data.folds import make_label_folds
from jaxfound._data.model import LinearModel
from jaxfound._data.results import record
from jaxfound._linalg.fallbacks import build_formulation, factorize_with_fallback
from jaxfound._linalg.moments.centre import Centre
from jaxfound._linalg.solve import fit_all_rows

KINDS = ("classical", "HC0", "HC1", "HC2", "HC3")


class CovarianceConfig(NamedTuple):
    kind: str
    cluster_count: int
    """0 without clusters."""
    weights_are_counts: bool


class Coordinates(NamedTuple):
    centre: Centre
    whitening: Float[Array, "D r"]
    level: Float[Array, ""]
    """The last coordinate of every row: 0 without an intercept."""

    def transform_centred(self, rows: Float[Array, "n D"]) -> Float[Array, "n r+1"]:
        white = matmul(rows, self.whitening)
        xp = get_namespace(white)
        return xp.concatenate([white, xp.broadcast_to(self.level, (len(rows), 1))], axis=1)


@record
class Estimate(LinearModel):
    """A least squares solution for each target, and its covariance `factor * root @ root.T`."""

    coordinates: Coordinates
    null_space: NullSpace
    root: Float[Array, "#T r+1 r+1"]
    factor: Float[Array, " T"]
    confounded: Float[Array, "r+1 k"] | None
    """With clusters, the directions that a single cluster decides. Their variance is unknown."""
    residual_variance: Float[Array, " T"]
    r2: Float[Array, " T"]
    adjusted_r2: Float[Array, " T"]
    n_observations: Float[Array, ""]
    residual_freedom: Float[Array, ""]
    degrees_of_freedom: Float[Array, ""]

    def variance(self, white: Float[Array, "n r+1"]) -> Float[Array, "n T"]:
        """Of the combinations of coefficients that have these coordinates."""
        variance = (matmul(white, self.root) ** 2).sum(2).T * self.factor[None]
        if self.confounded is None:
            return variance
        unknown = (matmul(white, self.confounded) ** 2).sum(1) > 1e-6 * (white**2).sum(1)
        return get_namespace(variance).where(unknown[:, None], np.nan, variance)


def solve_estimate(
    dataset: Dataset, zero: Array, clusters: Array | None, config: CovarianceConfig
) -> Estimate:
    dataset = dataset.promote(tighten=True)  # 1 − leverage would have no digits left in float32
    decomposition = factorize_with_fallback(build_formulation(dataset), zero)
    dataset, whole, xp = decomposition.dataset, decomposition.whole, decomposition.dataset.xp
    coef, intercept = fit_all_rows(decomposition, decomposition.alphas, per_target=True)
    spectrum, has_level = whole.spectrum, dataset.options.fit_intercept
    lengths = spectrum.values**0.5
    coordinates = Coordinates(
        whole.x, decomposition.compute_whitening(), has_level / whole.weight**0.5
    )
    # The identity, but with the derivatives of (X̃ᵀWX̃)⁻¹.
    inverse = lengths[:, None] * spectrum.solve(decomposition.alphas[None], xp.diag(lengths))[:, 0]
    inverse = xp.pad(inverse, (0, 1)) + xp.diag(xp.pad(0 * lengths, (0, 1), constant_values=1))

    fit = _Fit(
        coordinates,
        whole.y,
        coef,
        inverse,
        10 * (spectrum.estimate_relative_error(0) + epsilon(lengths)),
        dataset.backend.differentiable,
    )
    squares, meat, lone = _sum_rows(dataset, fit, clusters, config)
    count = whole.weight if config.weights_are_counts else dataset.cast(dataset.count_rows())
    freedom = count - dataset.cast((lengths > 0).sum()) - has_level
    variance = squares / xp.where(freedom > 0, freedom, np.nan)
    matrix, factor, t_freedom = inverse[None], variance, freedom
    if meat is not None:
        matrix = matmul(inverse, matmul(meat + variance[:, None, None] * lone, inverse))
        factor = 1 + 0 * variance
        if clusters is not None:
            groups = dataset.cast(_count_clusters(dataset, clusters, config.cluster_count))
            t_freedom = xp.where(groups > 1, groups - 1, np.nan)
            factor *= groups / t_freedom * (count - 1) / freedom if config.kind == "HC1" else 1
        elif config.kind == "HC1":
            factor *= count / freedom

    unexplained = xp.where(whole.yy > 0, divide(squares, whole.yy), np.nan)
    r2 = 1 - unexplained, 1 - unexplained * (count - has_level) / freedom
    if dataset.x_origin is not None:
        coordinates = coordinates._replace(centre=whole.x.add_origin(dataset.x_origin))
    confounded = (
        None if clusters is None else _find_confounded(dataset, fit, clusters, config.cluster_count)
    )
    covariance = (
        coordinates,
        NullSpace.find(decomposition),
        _factorize_covariance(matrix),
        factor,
        confounded,
    )
    return Estimate(coef, intercept, *covariance, variance, *r2, count, freedom, t_freedom)


def _factorize_covariance(matrix: Float[Array, "T n n"]) -> Float[Array, "T n n"]:
    """Unlike the matrix, it keeps a small variance beside a huge one when rounded to float32."""
    xp = get_namespace(matrix)
    matrix = xp.nan_to_num(matrix)
    rounding = max(4 * epsilon(matrix), 1e-14) * diagonal(matrix).sum(1)
    rounding += np.finfo(matrix.dtype).tiny
    return xp.linalg.cholesky(
        matrix + rounding[:, None, None] * xp.eye(matrix.shape[1], dtype=bool)
    )


class _Fit(NamedTuple):
    coordinates: Coordinates
    y: Centre
    coef: Float[Array, "D T"]
    inverse: Float[Array, "r+1 r+1"]
    slack: Array
    """How far rounding may leave a leverage of 1 from 1."""
    differentiable: bool

    def leverage(self, white: Float[Array, "n r+1"]) -> Float[Array, "n 1"]:
        """Of an observation of weight 1."""
        left = matmul(white, self.inverse) if self.differentiable else white
        return (left * white).sum(1, keepdims=True)


def _sum_rows(
    dataset: Dataset, fit: _Fit, clusters: Array | None, config: CovarianceConfig
) -> tuple[Array, Array | None, Array]:
    """Return the residual sums of squares, the meat of the sandwich, and its part for lone rows.

    A lone row has leverage 1, so its residual is 0 and says nothing about its variance.
    """
    xp, (size, T) = dataset.xp, (len(fit.inverse), dataset.Y.shape[1])
    wide = dataset.backend.get_working_dtype(np.float64)
    squares, meat, lone = xp.zeros(T, wide), xp.zeros((), wide), xp.zeros((), wide)
    scores = None if clusters is None else xp.zeros((config.cluster_count, size, T), wide)
    robust = config.kind != "classical"
    present = dataset.get_weights()
    for index, rows in dataset.iterate_blocks(present, size * T if robust else size + T):
        centred, w = fit.coordinates.centre.remove(rows.X), rows.weights[:, None]
        e = fit.y.remove(rows.Y) - matmul(centred, fit.coef)
        squares += (w * e**2).sum(0)
        if not robust:
            continue
        z = fit.coordinates.transform_centred(centred)
        if scores is not None and clusters is not None:
            scores = add_at(scores, clusters[index], outer(z, w * e).astype(wide))
            continue
        own = 1 if config.weights_are_counts else w  # one observation's share of its row's weight
        rest, power = 1 - own * fit.leverage(z), {"HC2": 1, "HC3": 2}.get(config.kind, 0)
        alone = stop_gradient(rest) < fit.slack
        variances = xp.where(alone, 0, w * own * e**2) / xp.where(alone, 1, rest) ** power
        if may_be_any(alone):
            lone = lone + matmul(z.T, alone * w * z)
        meat = meat + matmul(z.T[None], variances.T[:, :, None] * z[None])
    if scores is not None:
        meat = matmul(scores.transpose(2, 1, 0), scores.transpose(2, 0, 1))
    return dataset.cast(squares), dataset.cast(meat) if robust else None, dataset.cast(lone)


def _find_confounded(
    dataset: Dataset, fit: _Fit, clusters: Array, count: int
) -> Float[Array, "r+1 k"]:
    """Return the directions, such as a cluster's own dummy, where its residuals must sum to 0."""
    dataset, fit = dataset.detach_tangents(), stop_gradient(fit)

    def whiten_rows(rows: Rows) -> Array:
        return rows.weights[:, None] ** 0.5 * fit.coordinates.transform_centred(
            fit.coordinates.centre.remove(rows.X)
        )

    # A cluster's leverages add up to its eigenvalues, and those of all clusters to the rank.
    leverage = dataset.xp.zeros(count, dataset.options.dtype)
    for index, rows in dataset.iterate_blocks(dataset.get_weights(), len(fit.inverse)):
        leverage = add_at(leverage, clusters[index], (whiten_rows(rows) ** 2).sum(1))
    threshold = 1 - dataset.xp.maximum(1e-6, fit.slack)
    return _collect_directions(dataset.backend, dataset, whiten_rows, clusters, leverage, threshold)


@functools.singledispatch
def _collect_directions(
    backend: Backend,
    dataset: Dataset,
    whiten_rows: Callable,
    clusters: Array,
    leverage: Array,
    threshold: Array,
) -> Float[Array, "r+1 k"]:
    """Return the eigenvectors above `threshold` of the products of each cluster's whitened rows.

    Their number cannot set a traced shape, so this returns the projector onto their span.
    """
    white = whiten_rows(dataset.take(dataset.get_row_indices()))
    zeros = jnp.zeros((white.shape[1],) * 2, white.dtype)

    def project(cluster: Array) -> Array:
        def compute_projector() -> Array:
            values, vectors = compute_eigh(compute_gram(white, dataset.cast(clusters == cluster)))
            return compute_gram(vectors.T, dataset.cast(values > threshold))

        return backend.cond(leverage[cluster] > threshold, compute_projector, lambda: zeros)

    return backend.sum(project, jnp.argsort(-leverage)[: len(zeros)])


@_collect_directions.register(ConcreteBackend)
def _(
    backend: Backend,
    dataset: Dataset,
    whiten_rows: Callable,
    clusters: Array,
    leverage: Array,
    threshold: Array,
) -> Array:
    xp, size = dataset.xp, dataset.X.shape[1] + 1
    directions, members = [xp.zeros((size, 0))], make_label_folds(np.asarray(clusters))
    for index in itertools.compress(members, np.asarray(leverage > threshold)):
        z = whiten_rows(dataset.take(index))
        _, values, vectors = xp.linalg.svd(z if len(z) < size else matmul(z.T, z), False)
        directions.append(vectors[values > threshold].T)
    return xp.concatenate(directions, axis=1)


def _count_clusters(dataset: Dataset, clusters: Int[Array, " N"], max_count: int) -> Scalar:
    weights = dataset.get_weights()
    return (add_at(dataset.xp.zeros(max_count, weights.dtype), clusters, weights) > 0).sum()
