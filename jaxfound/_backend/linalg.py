"""Gram matrices and factorizations: BLAS and LAPACK for NumPy arrays, XLA for JAX arrays."""

from __future__ import annotations

__lazy_modules__ = ["scipy.linalg"]

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Float
from scipy.linalg import get_lapack_funcs

from jaxfound._backend import threads
from jaxfound._backend.arrays import get_namespace, matmul
from jaxfound._backend.types import Array

CACHED_VALUES = 2**17
"""The number of values in a block that stays in a core's cache between two operations."""
_FLOAT32_EIGH_MIN_SIZE = 256
_SYMMETRIC_MIN_SIZE = 256
_BAND_STRIP_ROWS = 64


def compute_gram(
    X: Float[Array, "*batch n D"], weights: Float[Array, "*batch n"] | None = None
) -> Float[Array, "*batch D D"]:
    """Return XᵀWX, using its symmetry."""
    if get_namespace(X, weights) is jnp:
        return _compute_jax_gram(X, weights)
    if weights is None:
        return matmul(X.mT, X)  # given one array twice, BLAS computes only half of the product
    roots, size = np.sqrt(weights)[..., None], max(CACHED_VALUES // X.shape[-1], 2048)
    starts = range(0, X.shape[-2], size)
    blocks = (roots[..., i : i + size, :] * X[..., i : i + size, :] for i in starts)
    total = compute_gram(next(blocks))
    for block in blocks:
        total += compute_gram(block)
    return total


@jax.custom_jvp
def _compute_jax_gram(X: Array, weights: Array | None) -> Array:
    """Weights enter without a square root, so that zero weights have a derivative."""
    left = X if weights is None else X * weights[..., None]
    if min(X.shape[-2:]) < _SYMMETRIC_MIN_SIZE:
        return matmul(left.mT, X)
    half = X.shape[-1] // 16 * 8  # XLA has no syrk: compute three quarters and mirror the fourth
    top = matmul(left[..., :half].mT, X)
    bottom = [top[..., half:].mT, matmul(left[..., half:].mT, X[..., half:])]
    return jnp.concatenate([top, jnp.concatenate(bottom, -1)], -2)


def _compute_gram_jvp(primals: tuple, tangents: tuple) -> tuple[Array, Array]:
    """One product of the size of the Gram matrix, where the product rule would take two."""
    (X, weights), (dX, dw) = primals, tangents
    terms = []
    if type(dX) is not SymbolicZero:
        terms.append(dX if weights is None else weights[..., None] * dX)
    if dw is not None and type(dw) is not SymbolicZero:
        terms.append(dw[..., None] / 2 * X)
    half = matmul(sum(terms[1:], terms[0]).mT, X)
    return _compute_jax_gram(X, weights), half + half.mT


_compute_jax_gram.defjvp(_compute_gram_jvp, symbolic_zeros=True)


def multiply_banded(matrix: Float[Array, "*batch n n"], rhs: Float[Array, "*batch n T"]) -> Array:
    """Return `matrix @ rhs` for a matrix that is 0 far from its diagonal."""
    if get_namespace(matrix) is jnp or rhs.shape[-1] < _BAND_STRIP_ROWS:
        return matmul(matrix, rhs)
    product = np.zeros_like(rhs)
    for start in range(0, matrix.shape[-1], _BAND_STRIP_ROWS):
        rows = slice(start, start + _BAND_STRIP_ROWS)
        strip = matrix[..., rows, :]
        if len(used := np.flatnonzero(strip.any(tuple(range(strip.ndim - 1))))):
            inner = slice(used[0], used[-1] + 1)
            product[..., rows, :] = strip[..., inner] @ rhs[..., inner, :]
    return product


def compute_eigh(matrix: Float[Array, "*batch n n"]) -> tuple[Array, Array]:
    """Return the ascending eigenvalues and the eigenvectors of a symmetric matrix."""
    if isinstance(matrix, jax.Array):
        return _compute_jax_eigh(matrix)
    if not np.isfinite(matrix.sum()):  # NumPy would raise; callers detect it in the moments
        matrix = np.where(np.isfinite(matrix), matrix, 0)
    if matrix.dtype == np.float64 or matrix.shape[-1] < _FLOAT32_EIGH_MIN_SIZE:
        return np.linalg.eigh(matrix)
    with threads.limit_scipy_threads(5 * matrix.size * matrix.shape[-1]):
        return jax.tree.map(np.asarray, _compute_jax_eigh(matrix))  # NumPy would use float64


@jax.jit
def _compute_jax_eigh(matrix: jax.Array) -> tuple[Array, Array]:
    return jax.lax.linalg.eigh(matrix, symmetrize_input=False)[::-1]


class CholeskyFactor(NamedTuple):
    """The factor of a positive definite matrix, or NaN if the matrix was not."""

    lower: Float[Array, "n n"]
    """Only the lower triangle is defined."""

    def solve(self, rhs: Float[Array, "n *T"]) -> Float[Array, "n *T"]:
        if get_namespace(self.lower, rhs) is jnp:
            return jax.scipy.linalg.cho_solve((self.lower, True), rhs)
        with threads.limit_scipy_threads(2 * len(self.lower) * rhs.size):
            return get_lapack_funcs("potrs", (self.lower,))(self.lower, rhs, lower=True)[0]

    def solve_with_tangents(self, matrix: Array, rhs: Array) -> Array:
        """`solve`, with implicit derivatives in `rhs` and in the `matrix` that was factorized."""
        return jax.lax.custom_linear_solve(
            lambda x: matmul(matrix, x), rhs, lambda _, b: self.solve(b), symmetric=True
        )


def factorize_cholesky(matrix: Float[Array, "n n"], *, overwrite: bool = False) -> CholeskyFactor:
    if isinstance(matrix, jax.Array):
        return CholeskyFactor(jax.lax.linalg.cholesky(matrix, symmetrize_input=False))
    potrf = get_lapack_funcs("potrf", (matrix,))
    with threads.limit_scipy_threads(len(matrix) ** 3 / 3):
        lower, failed = potrf(matrix.T, lower=True, clean=False, overwrite_a=overwrite)
    return CholeskyFactor(lower * np.nan if failed else lower)
