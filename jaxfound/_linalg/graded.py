"""Decompose concrete products as accurately for columns in any units as for standardised ones.

The absolute error of an eigendecomposition is O(eps × largest eigenvalue). So keep its large
directions, and decompose the small ones again by themselves.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import diagonal, divide, epsilon
from jaxfound._backend.types import Array, Scalar
from jaxfound._linalg.spectrum import Spectrum, decompose, estimate_gram_error

_LEVEL = 1e-3
"""Each round keeps the eigenvalues above this share of its largest."""
_MOST_TRACE = 1e-8
"""A larger trace means that the kept directions are themselves rounding."""


def decompose_graded(
    matrix: Float[Array, "D D"],
    rhs: Array,
    empty: Array,
    null: Array | None = None,
    cancelled: Scalar = 0,
) -> Spectrum:
    """`decompose`, with the error of this method alone and not that of the matrix."""
    first = decompose(matrix, rhs[:, :0], empty, null, cancelled)
    start = int((first.values == 0).sum())
    values, vectors, eigenvalue_error = (
        np.array(part) for part in (first.values, first.vectors, first.eigenvalue_error)
    )
    stop, floor = len(values), epsilon(values) * diagonal(matrix)[~empty].min(initial=np.inf)
    while stop > start and values[stop - 1] > floor:
        small = start + int((values[start:stop] < _LEVEL * values[stop - 1]).sum())
        if small == start:
            break
        rest, kept = vectors[:, start:small], vectors[:, small:]
        # Rounding left traces of the large directions in the small ones.
        traces = kept.T @ (matrix @ rest) / values[small:, None]
        if not abs(traces).max() < _MOST_TRACE:
            break
        rest -= kept @ traces
        kept -= rest @ (rest.T @ kept)
        refined, rotation = np.linalg.eigh(rest.T @ matrix @ rest)
        eigenvalue_error[start:small] = estimate_gram_error(abs(refined).max())
        values[start:small] = np.maximum(refined, eigenvalue_error[start:small])
        vectors[:, start:small], stop = rest @ rotation, small
    if null is not None:
        vectors[:, start:] -= null @ (null.T @ vectors[:, start:])
    return Spectrum(values, vectors, vectors.T @ rhs * (values > 0)[:, None], eigenvalue_error)


def add_gram_error(
    spectrum: Spectrum, matrix: Float[Array, "D D"], rank: Array | None = None
) -> Spectrum:
    """Add the rounding of the products themselves, each in its own columns' units.

    Directions beyond `rank`, the most that the number of rows allows, become null.
    """
    norms = np.sqrt(diagonal(matrix))
    unit, probe = (
        divide(divide(matrix, norms), norms[:, None]),
        np.sin(np.arange(1, len(norms) + 1)),
    )
    for _ in range(6):  # power iteration
        probe = np.asarray(unit @ divide(probe, np.linalg.norm(probe)))
    sizes, is_kept = ((norms[:, None] * spectrum.vectors) ** 2).sum(0), spectrum.values > 0
    if rank is not None:
        beyond = is_kept & (np.arange(len(norms)) < len(norms) - rank)
        sizes, is_kept = (
            np.maximum(sizes, np.sqrt(sizes * sizes[beyond].max(initial=0))),
            is_kept & ~beyond,
        )
    rounding = estimate_gram_error(np.maximum(np.linalg.norm(probe), 1).astype(norms.dtype))
    values, targets = spectrum.values * is_kept, spectrum.targets * is_kept[:, None]
    return spectrum._replace(
        values=values,
        targets=targets,
        eigenvalue_error=(spectrum.eigenvalue_error + rounding * sizes) * is_kept,
    )
