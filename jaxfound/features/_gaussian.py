"""Gaussian bumps, and random features whose products approximate them."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import get_namespace, matmul
from jaxfound._backend.types import Array, ArrayLike, MatrixLike, PyTree
from jaxfound._backend.values import if_concrete, prefer_host
from jaxfound._data.folds import require_count, require_key
from jaxfound._data.results import record
from jaxfound._data.validation import as_fitted_features, as_non_negative, require_finite
from jaxfound._errors import InputError
from jaxfound.features._basis import Basis, Sample, as_columns, require_feature_memory

_FEW_INPUTS = 8
"""In so few dimensions bumps can be narrow enough for x·c − ½‖x‖² − ½‖c‖² to cancel in float32."""


@record
class Radial(Basis):
    """exp(−½ ‖(x − c) / scale‖²) for each of the `centres` c."""

    centres: Float[Array, "size D"]

    @property
    def size(self) -> int:
        return len(self.centres)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"radial{k}" for k in range(self.size))

    def expand(self, scaled: Float[Array, "n D"]) -> Float[Array, "n size"]:
        xp, centres = get_namespace(scaled), (self.centres - self.shift[None]) / self.scale[None]
        if scaled.dtype == np.float32 and scaled.shape[1] <= _FEW_INPUTS:
            gaps = (a[:, None] - b[None] for a, b in zip(scaled.T, centres.T, strict=True))
            return xp.exp(sum(gap**2 for gap in gaps) / -2)
        lengths = (scaled**2).sum(1)[:, None] + (centres**2).sum(1)[None]
        return xp.exp(xp.minimum(matmul(scaled, centres.T) - lengths / 2, 0))


@record
class Fourier(Basis):
    """√(2 / size) · cos(((x − shift) / scale) @ frequencies + phases)."""

    frequencies: Float[Array, "D size"]
    phases: Float[Array, " size"]

    @property
    def size(self) -> int:
        return len(self.phases)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(f"fourier{k}" for k in range(self.size))

    def expand(self, scaled: Float[Array, "n D"]) -> Float[Array, "n size"]:
        angles = matmul(scaled, self.frequencies)
        angles += self.phases[None]
        return (2 / self.size) ** 0.5 * get_namespace(angles).cos(angles)


def radial(
    X: MatrixLike,
    centres: PyTree,
    *,
    width: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
) -> Radial:
    """Gaussian bumps exp(−½ ‖(x − c) / width‖²).

    Args:
        X: Shape (N, D), or (N,) for one input.
        centres: Their positions, or their number. A number picks rows of X, each as far as it can
            be from those before it, in standardised columns.
        width: One number, or one per column. By default, each column's standard deviation times
            the mean standardised distance from a centre to the nearest other.
        sample_weight: Shape (N,).
    """
    sample = Sample.validate(X, sample_weight)
    sample.require_concrete("the centres")
    standard, D = sample.standardizer(), sample.X.shape[1]
    if np.ndim(centres) == 0:
        require_count(centres, "centres", 1)
        require_feature_memory(len(sample.X), int(centres))
        centres = sample.X[_sample_farthest_points(standard.transform(sample.X), centres)]
    else:
        centres = np.array(as_fitted_features(as_columns(centres, D), sample.names, D), np.float64)
        require_count(len(centres), "The number of centres", 1)
        require_finite(centres, "centres")
    if width is None:
        width = standard.scale * _compute_mean_spacing(
            np.unique(standard.transform(centres), axis=0)
        )
    return Radial(standard.shift, _as_width(width, D), centres, input_names=sample.names)


def random_fourier(
    X: MatrixLike,
    size: int,
    *,
    key: jax.Array,
    width: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
) -> Fourier:
    """`size` features whose inner products approximate exp(−½ ‖(x − x′) / width‖²).

    `width` is one number or one per column; by default, √D times each column's standard deviation.
    """
    require_count(size, "size", 1)
    require_key(key)
    sample = Sample.validate(X, sample_weight)
    standard, (N, D) = sample.standardizer(), sample.X.shape
    require_feature_memory(max(N, D), size)
    scale = standard.scale * D**0.5 if width is None else _as_width(width, D)
    # Drawn in float32, so that a key means the same with and without jax_enable_x64.
    first, second = jax.random.split(key)
    frequencies = jax.random.normal(first, (D, size), np.float32)
    draws = frequencies, jax.random.uniform(second, (size,), np.float32, maxval=2 * np.pi)
    draws = jax.tree.map(lambda draw: prefer_host(draw, np.float64), draws)
    return Fourier(standard.shift, scale, *draws, input_names=sample.names)


def _as_width(width: ArrayLike, columns: int) -> Float[Array, " D"]:
    width = as_non_negative(width, "width")
    if width.shape not in ((), (columns,)) or if_concrete(np.min, width) == 0:
        raise InputError(f"width must be a positive number, or one for each of {columns} columns.")
    return width * np.ones(columns)


def _sample_farthest_points(rows: Float[Array, "N D"], count: int) -> list[int]:
    """Farthest-point sampling, from the row nearest the origin."""
    chosen, nearest = [int((rows**2).sum(1).argmin())], np.full(len(rows), np.inf)
    while len(chosen) < count:
        gaps = rows - rows[chosen[-1]]
        nearest = np.minimum(nearest, np.einsum("nd,nd->n", gaps, gaps))
        if not nearest.any():
            raise InputError(
                f"X has only {len(chosen)} distinct rows; use at most that many centres."
            )
        chosen.append(int(nearest.argmax()))
    return chosen


def _compute_mean_spacing(points: Float[np.ndarray, "M D"]) -> float:
    if len(points) == 1:
        return points.shape[1] ** 0.5
    squares = [np.partition(((points - point) ** 2).sum(1), 1)[1] for point in points]
    return float(np.sqrt(squares).mean())
