"""One eigendecomposition that solves the ridge equations for every alpha."""

from __future__ import annotations

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import (
    add_to_diagonal,
    contract,
    diagonal,
    divide,
    epsilon,
    get_namespace,
    matmul,
    may_be_any,
    outer,
)
from jaxfound._backend.autodiff import attach_tangent, compute_quadratic_form, stop_gradient
from jaxfound._backend.linalg import compute_eigh
from jaxfound._backend.types import Array, Scalar
from jaxfound._linalg.moments.centre import Centre

type Alphas = Float[Array, "L #T"]
"""Penalties, each for all targets or per target."""


class Spectrum(NamedTuple):
    """The equations (A + αI)x = b in the eigenbasis of A, which is XᵀX or XXᵀ.

    The basis is held constant under differentiation, so tied eigenvalues need no care: changes
    in A arrive through `matrix_tangent`, as off-diagonal entries.
    """

    values: Float[Array, " r"]
    """Exactly 0 where a direction is known to be null."""
    vectors: Float[Array, "r r"]
    targets: Float[Array, "r T"]
    eigenvalue_error: Float[Array, " r"]
    """An estimate of the rounding error in each value."""
    penalised: Float[Array, " r"] | None = None
    """With free columns, the diagonal that stands in for I. The basis is then not orthogonal."""
    matrix_tangent: Float[Array, "r r"] | None = None
    """Zeros that carry the derivatives of A."""
    penalty_tangent: Float[Array, "r r"] | None = None
    """Zeros that carry those of the penalty factors."""

    def shift(self, alphas: Scalar) -> Array:
        """Return λ + α, with the axes of `alphas` after the first."""
        axes = (slice(None), *[None] * np.ndim(alphas))
        alphas = alphas[None] if isinstance(alphas, Array) and alphas.ndim else alphas
        return self.values[axes] + (
            alphas if self.penalised is None else self.penalised[axes] * alphas
        )

    def estimate_relative_error(self, alpha: Scalar) -> Array:
        """Estimate the relative error of a solution, at worst over stacked spectra."""
        return divide(self.eigenvalue_error, self.shift(alpha)).max()

    def compute_filters(self, alphas: Alphas) -> Float[Array, "r L #T"]:
        """Return 1 / (λ + α), and 0 where both are 0: the minimum-norm solution."""
        return divide(1, self.shift(alphas))

    def solve(self, alphas: Alphas, rhs: Float[Array, "r T"] | None = None) -> Array:
        """Return solutions of shape (r, L, T), for `targets` unless `rhs` is given."""
        rhs = (self.targets if rhs is None else rhs)[:, None]
        filters, matrix_tangent = self.compute_filters(stop_gradient(alphas)), self.matrix_tangent
        if matrix_tangent is None:
            return filters * rhs

        def apply(x: jax.Array) -> jax.Array:
            moved = (
                0
                if self.penalty_tangent is None
                else alphas[None] * contract(self.penalty_tangent, x)
            )
            return self.shift(alphas) * x + contract(matrix_tangent, x) + moved

        rhs = jnp.broadcast_to(rhs, jnp.broadcast_shapes(rhs.shape, filters.shape))
        x = jax.lax.custom_linear_solve(apply, rhs, lambda _, b: filters * b, symmetric=True)
        # A pseudo-inverse also changes as its null space turns.
        dropped = filters == 0
        x += jnp.where(dropped, contract(matrix_tangent, filters * x), 0)
        return x + filters * (filters * contract(matrix_tangent, jnp.where(dropped, rhs, 0)))

    def compute_quadratic(
        self, rows: Float[Array, "n r"], alphas: Alphas
    ) -> Float[Array, "n L #T"]:
        """Return the diagonal of rows (A + αI)⁻¹ rowsᵀ."""
        if self.matrix_tangent is None:
            return contract(rows**2, self.compute_filters(alphas))

        identity = jnp.eye(len(self.values), dtype=rows.dtype)

        def evaluate(alpha: Array) -> Array:
            return compute_quadratic_form(rows, self.solve(alpha[None, None], identity)[:, 0])

        if alphas.size == 1:
            return evaluate(alphas[0, 0])[:, None, None]
        return jax.lax.map(jax.checkpoint(evaluate), alphas.ravel()).T.reshape(
            len(rows), *alphas.shape
        )

    def compute_degrees_of_freedom(self, alphas: Float[Array, " L"]) -> Float[Array, " L"]:
        """Return Σ λ / (λ + α)."""
        freedom = divide(self.values[:, None], self.shift(alphas)).sum(0)
        if self.matrix_tangent is None:
            return freedom
        matrix = jnp.diag(self.values) + self.matrix_tangent

        @jax.checkpoint
        def evaluate(alpha: jax.Array) -> jax.Array:
            return jnp.trace(self.solve(alpha[None, None], matrix)[:, 0])

        return attach_tangent(freedom, jax.lax.map(evaluate, alphas))

    def attach_tangents(
        self, matrix: Float[Array, "r r"], rhs: Float[Array, "r T"], factors: Array | None = None
    ) -> Spectrum:
        """Return this spectrum with the derivatives of the equations that it came from."""

        def project_tangent(matrix_times_vectors: Array) -> Array:
            return attach_tangent(
                jnp.zeros_like(self.vectors), matmul(self.vectors.T, matrix_times_vectors)
            )

        return self._replace(
            targets=attach_tangent(self.targets, matmul(self.vectors.T, rhs)),
            matrix_tangent=project_tangent(matmul(matrix, self.vectors)),
            penalty_tangent=None
            if factors is None
            else project_tangent(factors[:, None] * self.vectors),
        )

    def detach_tangents(self) -> Spectrum:
        return self._replace(matrix_tangent=None, penalty_tangent=None)

    def project_targets(self, rhs: Float[Array, "r T"]) -> Spectrum:
        """Return the result of `decompose` for another right side."""
        return self._replace(targets=matmul(self.vectors.mT, rhs) * (self.values > 0)[..., None])


class RidgeFactorization(NamedTuple):
    """All that the fits on one set of training rows need, whatever their alpha."""

    spectrum: Spectrum
    x: Centre
    y: Centre
    scale: Float[Array, " D"]
    weight: Float[Array, ""]
    xx: Float[Array, " D"]
    """The sum of squares of each centred, scaled column."""
    yy: Float[Array, " T"]
    held_out: Float[Array, "n r"] | None = None
    """Dual form only: the matrix that turns a solution into predictions for the test rows."""
    directions: Float[Array, "D r"] | None = None
    """Dual form by QR only: the matrix that turns a solution into scaled coefficients."""
    free_fit: Float[Array, "u T"] | None = None
    """Dual form only: the fit of the free columns alone, in white coordinates."""
    baseline: Float[Array, "n T"] | None = None
    """Its predictions for the test rows."""

    def compute_intercept(self, coef: Float[Array, "D *L T"]) -> Float[Array, "*L T"]:
        return compute_intercept(self.x, self.y, coef)

    @property
    def basis(self) -> Float[Array, "D r"]:
        """Primal form only: the matrix that turns a solution into coefficients."""
        if not may_be_any(self.scale != 1):
            return self.spectrum.vectors
        return self.spectrum.vectors / self.scale[..., None]


def compute_intercept(x: Centre, y: Centre, coef: Float[Array, "D *L T"]) -> Float[Array, "*L T"]:
    shift, rest = contract(get_namespace(x.shift).stack(x), coef)
    axes = (None,) * (coef.ndim - 2)
    return (y.shift[axes] - shift) + (y.rest[axes] - rest)


def estimate_gram_error(size: Array) -> Array:
    """Estimate the rounding error in the eigenvalues of a Gram matrix of norm `size`."""
    return 2 * epsilon(size) * size


def shift_null_space(
    matrix: Array, empty: Array | None, null: Array | None, value: Scalar
) -> Array:
    """Add `value` to the eigenvalues of the `empty` coordinates and of the columns of `null`."""
    if empty is not None and may_be_any(empty):
        matrix = add_to_diagonal(matrix.copy(), empty.astype(matrix.dtype) * value)
    if null is None:
        return matrix
    lifted = value * null * null.T if null.shape[1] == 1 else matmul(value * null, null.T)
    lifted += matrix
    return lifted


def count_nulls(null: Float[Array, "r m"] | None) -> Scalar:
    """Count the columns that are not 0. Each column is a unit vector or 0."""
    return 0 if null is None else null.any(0).sum()


def decompose(
    matrix: Float[Array, "*batch r r"],
    rhs: Float[Array, "*batch r T"],
    empty: Array,
    null: Array | None = None,
    cancelled: Scalar = 0,
    rank: Array | None = None,
) -> Spectrum:
    """Diagonalise a Gram matrix, from which centring has `cancelled` an eigenvalue that large.

    Known null directions are moved below zero first, where rounding cannot mix them with small
    real ones. `rank` is the most that the number of rows allows.
    """
    xp, largest = get_namespace(matrix), diagonal(matrix).max(-1, keepdims=True)
    values, vectors = compute_eigh(
        shift_null_space(matrix, empty, null, -xp.where(largest > 0, largest, 1))
    )
    nulls = empty.sum(-1, keepdims=True) + count_nulls(null)
    if rank is not None:
        nulls = xp.maximum(nulls, empty.shape[-1] - xp.asarray(rank)[..., None])
    is_null = xp.arange(empty.shape[-1]) < nulls
    if may_be_any(empty):
        vectors = xp.where(outer(empty, ~is_null), 0, vectors)
    eigenvalue_error = estimate_gram_error(xp.maximum(values[..., -1:], 0) + cancelled)
    eigenvalue_error = xp.where(
        is_null,
        0,
        xp.maximum(eigenvalue_error, xp.where(is_null, 0, -values).max(-1, keepdims=True)),
    )
    targets = matmul(vectors.mT, rhs)
    targets *= (~is_null[..., None]).astype(targets.dtype)
    return Spectrum(
        xp.where(is_null, 0, xp.maximum(values, eigenvalue_error)),
        vectors,
        targets,
        eigenvalue_error,
    )
