"""What the data cannot determine: the null space of the standardised columns."""

from __future__ import annotations

from typing import NamedTuple

from jaxtyping import Bool, Float

from jaxfound._backend.arrays import absolute, divide, epsilon, get_namespace, matmul
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.types import Array
from jaxfound._linalg.fallbacks import Decomposition
from jaxfound._linalg.moments.centre import Centre

_MAX_SLACK = 1e-3


class NullSpace(NamedTuple):
    vectors: Float[Array, "D r"]
    """For scaled columns. Exactly 0 in the rows of the columns that take no part."""
    scale: Float[Array, " D"]
    slack: Float[Array, ""]
    """How much of a vector may be rounding."""

    @staticmethod
    def find(decomposition: Decomposition) -> NullSpace:
        """For a tall problem with `standardize`, decomposed for alpha = 0."""
        whole, dataset, xp = (
            stop_gradient(decomposition.whole),
            decomposition.dataset.detach_tangents(),
            decomposition.dataset.xp,
        )
        values, level = whole.spectrum.values, xp.abs(whole.x.mean)
        # In units of each column's own size, which without an intercept includes its mean.
        sizes = (whole.xx / whole.weight) ** 0.5 * whole.scale
        sizes = xp.where(sizes > 0, sizes, xp.where(level > 0, level, 1))
        vectors = sizes[:, None] * whole.basis * (values == 0)[None]
        vectors = divide(vectors, xp.linalg.norm(vectors, axis=0)[None])

        def compute_max_residual() -> Array:
            present, squares = dataset.get_weights(), 0 * values
            for _, rows in dataset.iterate_blocks(present, len(values)):
                residuals = matmul(whole.x.remove(rows.X), vectors / sizes[:, None])
                squares += matmul(rows.weights, residuals**2)
            return squares.max() ** 0.5

        # A vector is as far from the truth as its residual is large beside the weakest direction.
        residual = dataset.backend.cond(
            (values == 0).any(), compute_max_residual, lambda: 0 * values[0]
        )
        residual += epsilon(values) * (len(values) * whole.weight) ** 0.5
        weakest = xp.minimum(xp.where(values > 0, values, xp.inf).min(), whole.weight)
        slack = xp.minimum(8 * residual / weakest**0.5, _MAX_SLACK)
        involved = xp.linalg.norm(vectors, axis=1) > slack
        return NullSpace(vectors * involved[:, None], sizes, slack)

    @property
    def identified(self) -> Bool[Array, " D"]:
        """Whether each coefficient is the same in every least squares solution."""
        return ~get_namespace(self.vectors).any(self.vectors, axis=1)

    def determines(self, X: Float[Array, "n D"], centre: Centre) -> Bool[Array, " n"]:
        """Whether each row's prediction is the same in every least squares solution."""
        rows, xp = centre.remove(X) / self.scale[None], get_namespace(X, self.scale)
        rounding = 4 * epsilon(self.scale) * (xp.abs(rows) + xp.abs(centre.mean / self.scale)[None])
        allowed = matmul(self.slack * (xp.abs(rows) + 1) + rounding, xp.abs(self.vectors))
        return xp.all(absolute(matmul(rows, self.vectors)) <= allowed, axis=1)
