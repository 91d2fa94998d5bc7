"""The dual equations of one split, and each method's way to decompose them."""

from __future__ import annotations

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float, Int

from jaxfound._backend.arrays import absolute, get_namespace, matmul
from jaxfound._backend.types import Array, Scalar
from jaxfound._data.dataset import Dataset
from jaxfound._linalg.design import Design
from jaxfound._linalg.moments.centre import Centre, get_centring
from jaxfound._linalg.spectrum import RidgeFactorization, Spectrum, decompose
from jaxfound._linalg.svd import (
    compute_column_norms,
    compute_ranked_svd,
    estimate_column_noise,
    estimate_svd_error,
)
from jaxfound._linalg.unpenalised import Covariates, whiten_covariates


class DualSplit(NamedTuple):
    """The rows of one split."""

    train: Int[Array, " n"] | None
    """None for all rows."""
    roots: Float[Array, " n"]
    """The square roots of the training weights."""
    targets: Float[Array, "n T"]
    """What the intercept and the free columns leave of the targets, times `roots`."""
    test: Int[Array, " m"] | None
    level: Float[Array, " n"] | None
    """With an intercept, the unit vector that centring makes null."""
    covariates: Covariates | None

    @property
    def null(self) -> Float[Array, "n m"] | None:
        """The directions that the intercept and the free columns make null."""
        parts = [] if self.level is None else [self.level[:, None]]
        parts += [] if self.covariates is None else [self.covariates.basis]
        return get_namespace(*parts).concatenate(parts, axis=1) if parts else None


class DualSpectrum(NamedTuple):
    """The fields of a `RidgeFactorization` that a method of the dual form computes."""

    spectrum: Spectrum
    held_out: Float[Array, "m r"] | None
    directions: Float[Array, "D r"] | None = None


def build_dual_split(
    dataset: Dataset, train: Array | None, roots: Array, test: Array | None, scale: Array
) -> tuple[RidgeFactorization, DualSplit]:
    """Return a factorization that has only its fields about the targets, and the split."""
    options, weights = dataset.options, roots**2
    centring = get_centring(dataset.backend, train is None and dataset.weights is None)

    def centre_training_rows(data: Array) -> tuple[Centre, Array]:
        data = dataset.cast(data if train is None else data[train])
        centre, centred = centring(data, weights)
        return (centre, centred) if options.fit_intercept else (centre.zeroed(), data)

    y, targets = centre_training_rows(dataset.Y)
    targets, covariates, fit, baseline = roots[:, None] * targets, None, None, None
    if options.free:
        free = np.array(options.free)
        columns = dataset.cast(dataset.X[:, free])
        centre = centre_training_rows(columns)[0]
        columns, means = centre.remove(columns) / scale[None, free], centre.mean / scale[free]
        arguments = columns, means, train, roots, options.resolution
        covariates = dataset.backend.run_in_xla(whiten_covariates, *arguments)
        fit = matmul(covariates.basis.T, targets)
        targets = targets - matmul(covariates.basis, fit)
        baseline = None if test is None else matmul(covariates.coordinates[test], fit)
    weight, squares = weights.sum(), (targets**2).sum(0)
    level = roots / weight**0.5 if options.fit_intercept else None
    later: Any = None
    partial = RidgeFactorization(
        later, later, y, scale, weight, later, squares, free_fit=fit, baseline=baseline
    )
    return partial, DualSplit(train, roots, targets, test, level, covariates)


def build_dual_equations(
    kernel: Float[Array, "N N"], split: DualSplit
) -> tuple[Float[Array, "n n"], Float[Array, "m n"] | None, Scalar]:
    """Return the split's weighted kernel and its test-by-train kernel, with the intercept and the
    free columns projected out, and the size of the eigenvalues that this cancelled."""
    roots = split.roots
    cancelled: Scalar = 0
    # The kernel is symmetric, and whole rows are the faster to gather.
    columns = kernel if split.train is None else kernel[split.train].T
    matrix = columns if split.train is None else columns.T.take(split.train, axis=1)
    means = get_namespace(roots).zeros_like(roots)
    if split.level is not None:
        means = matmul(split.level**2, matrix)
        cancelled = absolute(matmul(means, roots**2))

    def centre_block(block: Array) -> Array:
        block = block - means[None]
        if split.level is not None:
            block -= matmul(block, split.level**2)[:, None]
        block *= roots[None]
        return block

    matrix, cross = (
        centre_block(matrix),
        None if split.test is None else centre_block(columns[split.test]),
    )
    matrix *= roots[:, None]
    if split.covariates is None:
        return matrix, cross, cancelled
    coordinates, basis, _ = split.covariates
    along = matmul(basis.T, matrix)
    blocks = [
        matrix - matmul(basis, along),
        None if cross is None else cross - matmul(coordinates[split.test], along),
    ]
    matrix, cross = jax.tree.map(
        lambda block: block - matmul(matmul(block, basis), basis.T), blocks
    )
    return matrix, cross, cancelled + abs((along * basis.T).sum())


def decompose_kernel(kernel: Array, split: DualSplit) -> DualSpectrum:
    matrix, cross, cancelled = build_dual_equations(kernel, split)
    spectrum = decompose(matrix, split.targets, split.roots == 0, split.null, cancelled)
    return DualSpectrum(spectrum, None if cross is None else matmul(cross, spectrum.vectors))


def decompose_design(
    design: Design, split: DualSplit, resolution: Array, mixed_count: int, compact: bool
) -> DualSpectrum:
    """Factorize the rows by SVD. The last `mixed_count` columns are a QR factor of others."""

    def take_training_rows(matrix: Array) -> Array:
        return split.roots[:, None] * (matrix if split.train is None else matrix[split.train])

    matrix, n = design.matrix, len(split.roots)
    offsets = jnp.linalg.norm(split.roots) * abs(design.centre.mean) / design.scale
    norms = compute_column_norms(take_training_rows(matrix))
    noise = estimate_column_noise(norms, offsets, max(n, len(norms)), resolution)
    if mixed_count:  # however small such a column is, it has the rounding error of all of them
        total = estimate_column_noise(
            compute_column_norms(norms[-mixed_count:, None]), 0, len(norms), 0
        )
        noise = jnp.asarray(noise).at[-mixed_count:].max(total * (norms[-mixed_count:] > 0))
    if split.covariates is not None:
        coordinates, basis, _ = split.covariates
        matrix -= matmul(coordinates, matmul(basis.T, take_training_rows(matrix)))
    # With an intercept there may be a column fewer than rows.
    padding = (0, max(0, n - len(norms)))
    square = jnp.pad(take_training_rows(matrix), ((0, 0), padding))
    norms, noise = jnp.pad(norms, padding), jnp.pad(noise, padding)
    if compact:
        u, s, v, error = compute_ranked_svd(square, noise, compact)
        eigenvalue_error = error * (2 * s + error)
    else:  # heavy rows go first, as for QR
        order = jnp.argsort(-split.roots)
        u, s, v, _ = compute_ranked_svd(square[order], noise)
        u, eigenvalue_error = u[jnp.argsort(order)], estimate_svd_error(norms, s, v)
    directions = v[: matrix.shape[1]] * s[None]
    spectrum = Spectrum(s**2, u, matmul(u.T, split.targets), eigenvalue_error)
    held_out = None if split.test is None else matmul(matrix[split.test], directions)
    return DualSpectrum(spectrum, held_out, directions if split.train is None else None)
