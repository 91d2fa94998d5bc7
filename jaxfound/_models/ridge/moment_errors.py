"""Each split's squared error at every alpha, from its held-out moments alone.

In whitened coordinates the fit is gᵢuᵢ, with shrinkage gᵢ = 1/(1 + αμᵢ), where μᵢ is 1/λᵢ, or 0
for a direction with no penalty. Its squared error is

    yy − 2 Σ gᵢ uᵢ cᵢ + Σ gᵢ gⱼ uᵢ Mᵢⱼ uⱼ.

Partial fractions split the last term, gᵢgⱼ = (μᵢgᵢ − μⱼgⱼ)/(μᵢ − μⱼ), so that the sum over j no
longer involves alpha. For nearly equal eigenvalues gᵢgⱼ = (gᵢ² + gⱼ²)/2 to rounding instead. Two
D × D × T products then serve any number of alphas.
"""

from __future__ import annotations

import functools

import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import (
    absolute,
    contract,
    diagonal,
    divide,
    epsilon,
    get_namespace,
    matmul,
)
from jaxfound._backend.linalg import multiply_banded
from jaxfound._backend.types import Array, Flag, Scalar
from jaxfound._data.batches import map_alpha_batches
from jaxfound._linalg.fallbacks import Decomposition
from jaxfound._linalg.moments.centre import pool_centres
from jaxfound._linalg.moments.moments import Moments
from jaxfound._linalg.primal import PrimalForm
from jaxfound._linalg.spectrum import RidgeFactorization


def compute_moment_errors(
    form: PrimalForm, splits: RidgeFactorization, alphas: Float[Array, " L"]
) -> tuple[Float[Array, "K L T"], Scalar]:
    """Return the mean squared errors and their relative error, which is large for a close fit."""
    dataset, tests = form.dataset, form.test_moments
    sum_squares = functools.partial(_sum_squared_errors, dataset.cast(alphas))
    totals, rounding = form.map_split_batches(sum_squares, (splits, tests))
    errors = totals / tests.weight[:, None, None]
    if dataset.options.source == "moments":  # a split of one row may have no error by chance
        totals, rounding = totals.sum(0), rounding.sum(0)
    rounding = rounding[..., None, :]
    return errors, dataset.xp.where(rounding == 0, 0, rounding / totals).max()


def compute_quadratic_errors(
    decomposition: Decomposition, alphas: Float[Array, " L"]
) -> Float[Array, "K L T"]:
    """Return the same errors by the direct formula, which has derivatives."""
    form, splits = decomposition.primal, decomposition.splits

    def compute_split(pair: tuple[RidgeFactorization, Moments]) -> Array:
        train, test = pair
        xx, xy, yy = test.recentre(train.x, train.y)
        coef = contract(train.basis, train.spectrum.solve(form.dataset.cast_alphas(alphas)))
        return (yy[None] + (coef * (contract(xx, coef) - 2 * xy[:, None])).sum(0)) / test.weight

    D, T = form.moments.xy.shape[1:]
    return form.dataset.backend.map_batched(
        compute_split, (splits, form.test_moments), (D, D + len(alphas) * T)
    )


def compute_moment_correlations(
    decomposition: Decomposition, alphas: Float[Array, " L"]
) -> tuple[Float[Array, "L T"], Flag]:
    """Return the correlations of the pooled predictions, and whether they are accurate."""
    form, splits = decomposition.primal, decomposition.splits
    dataset, tests, xp = form.dataset, form.test_moments, form.dataset.xp
    weights, (y, y_gaps) = tests.weight, pool_centres(tests.y, tests.weight)

    def compute_split(some: Array, pair: tuple[RidgeFactorization, Moments]) -> tuple:
        train, test = pair
        coef = contract(train.basis, train.spectrum.solve(dataset.cast_alphas(some)))
        level = y.compute_gap_to(train.y)[None] + contract(train.x.compute_gap_to(test.x), coef)
        sums = (coef * contract(test.xx, coef)).sum(0), (coef * test.xy[:, None]).sum(0)
        return level, *sums, contract(diagonal(test.xx) ** 0.5, absolute(coef)) ** 2

    def compute_batch(some: Array) -> tuple:
        return dataset.backend.map(functools.partial(compute_split, some), (splits, tests))

    level, squares, products, size = map_alpha_batches(
        dataset.backend, compute_batch, alphas, tests.xy[0].nbytes
    )
    level = level - level[:1]
    level -= contract(weights / weights.sum(), level)[None]
    squares = squares.sum(0) + contract(weights, level**2)
    is_accurate = (2 * epsilon(squares) * size.sum(0) <= dataset.options.tolerance * squares).all()
    products = products.sum(0) + contract(weights, level * y_gaps[:, None])
    spreads = squares**0.5 * tests.pool_target_squares()[None] ** 0.5
    return xp.where(spreads > 0, divide(products, spreads), np.nan), is_accurate


def _sum_squared_errors(
    alphas: Array, pair: tuple[RidgeFactorization, Moments]
) -> tuple[Array, Array]:
    """Return the sums of squares and their rounding error, for one split or for a batch of them."""
    (train, test), xp = pair, get_namespace(alphas)
    xx, xy, yy = test.recentre(train.x, train.y)
    row = train.spectrum.values[..., None, :]
    whiten = divide(1, xp.sqrt(row))
    basis, u = train.basis * whiten, train.spectrum.targets * whiten.mT
    M = matmul(basis.mT, matmul(xx, basis))

    penalised = train.spectrum.penalised
    mu = divide(1 if penalised is None else penalised[..., None, :], row)
    gaps = mu.mT - mu
    near = abs(gaps) <= epsilon(row) ** 0.5 * (mu + mu.mT)
    far = xp.where(near, 0, M * (mu.mT / xp.where(near, 1, gaps)))
    linear = 2 * u * (matmul(far, u) - matmul(basis.mT, xy))
    square = u * multiply_banded(xp.where(near, M, 0), u)  # the eigenvalues are sorted
    g = (row > 0) / (1 + mu * alphas[:, None])
    total = yy[..., None, :] + matmul(g, linear) + matmul(g**2, square)

    largest_g = g.max(-2)[..., None]
    rounding_of_M = (diagonal(xx)[..., None] * basis**2).sum(-2)[..., None]
    size = yy + (largest_g * absolute(linear) + rounding_of_M * (largest_g * u) ** 2).sum(-2)
    return xp.maximum(total, 0), 2 * epsilon(size) * size
