"""The statistic behind every tall fit: weight, means and centred products of a set of rows."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Bool, Float

from jaxfound._backend.arrays import contract, index_tree, matmul, may_be_any, outer, stack_trees
from jaxfound._backend.linalg import compute_gram
from jaxfound._backend.types import Array
from jaxfound._data.dataset import Rows
from jaxfound._linalg.moments.centre import Centre, centre_rows, pool_centres


class Moments(NamedTuple):
    weight: Float[Array, "*batch"]
    x: Centre
    y: Centre
    xx: Float[Array, "*batch D D"]
    xy: Float[Array, "*batch D T"]
    yy: Float[Array, "*batch T"]

    def pool_target_squares(self) -> Float[Array, " T"]:
        """Return the sum of squares of y about the mean of all stacked parts."""
        return self.yy.sum(0) + matmul(self.weight, pool_centres(self.y, self.weight)[1] ** 2)

    def recentre(self, x: Centre, y: Centre) -> tuple[Array, Array, Array]:
        """Return `xx`, `xy` and `yy` about other centres."""
        x_gap, y_gap = x.compute_gap_to(self.x), y.compute_gap_to(self.y)
        weight = self.weight[..., None]
        return (
            self.xx + outer(weight * x_gap, x_gap),
            self.xy + outer(weight * x_gap, y_gap),
            self.yy + weight * y_gap**2,
        )


def compute_moments(rows: Rows) -> Moments:
    """Return the moments of one block of rows, or of each block in a batch."""
    weights = rows.weights if may_be_any(rows.weights != 1) else None
    (x, X), (y, Y) = centre_rows(rows.X, rows.weights), centre_rows(rows.Y, rows.weights)
    weighted = Y if weights is None else Y * weights[..., None]
    xx, xy = compute_gram(X, weights), matmul(X.mT, weighted)
    return Moments(rows.weights.sum(-1), x, y, xx, xy, (weighted * Y).sum(-2))


def pool_moments(parts: Moments) -> Moments:
    """Join parts whose weights and centres are stacked and whose products are already summed."""
    x, x_gaps = pool_centres(parts.x, parts.weight)
    y, y_gaps = pool_centres(parts.y, parts.weight)
    weighted = x_gaps.mT * parts.weight[..., None, :]
    return Moments(
        parts.weight.sum(-1),
        x,
        y,
        parts.xx + matmul(weighted, x_gaps),
        parts.xy + matmul(weighted, y_gaps),
        parts.yy + (parts.weight[..., None] * y_gaps**2).sum(-2),
    )


def merge_moments(parts: Moments, included: Bool[Array, "*batch parts"]) -> Moments:
    """Return the moments of the included parts together.

    Only sums: subtracting a part from the total would cancel badly if that part held an outlier.
    """
    share = included.astype(parts.xx.dtype)
    products = (contract(share, product) for product in (parts.xx, parts.xy, parts.yy))
    return pool_moments(Moments(parts.weight * share, parts.x, parts.y, *products))


def merge_cumulatively(parts: Moments, *, reverse: bool) -> tuple[Moments, Moments]:
    """Return the total moments, and for each part the sum of the parts before (or after) it."""

    def add(total: Moments, part: Moments) -> tuple[Moments, Moments]:
        return merge_moments(stack_trees([total, part]), jnp.ones(2, bool)), total

    return jax.lax.scan(
        add, jax.tree.map(jnp.zeros_like, index_tree(parts, 0)), parts, reverse=reverse
    )
