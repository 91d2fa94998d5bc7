"""Every fold's residuals from one decomposition of the whole kernel.

With B = (A + αI)⁻¹, the held-out residuals of the rows k solve B[k, k] e = (By)[k]. Where a large
penalty leaves little of y, the predictions come instead from the hat matrix H = I − αB, as the
solution of αB[k, k] ŷ = (Hy)[k] − H[k, k] y[k].
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
from jaxtyping import Float

from jaxfound._backend import threads
from jaxfound._backend.arrays import add_to_diagonal, contract, divide, epsilon, matmul, may_be_any
from jaxfound._backend.base import Backend
from jaxfound._backend.concrete import NumpyBackend
from jaxfound._backend.linalg import factorize_cholesky
from jaxfound._backend.types import Array
from jaxfound._data.dataset import Dataset, Mask
from jaxfound._data.splits import CVSplits
from jaxfound._linalg.fallbacks import Decomposition
from jaxfound._models.ridge.residuals import Origin

_BAND_RATIO = 3
_LARGE_ROW_COUNT = 192
"""With fewer rows, neither low rank nor threads repay their overhead."""


def should_use_block_inverse(dataset: Dataset, cv_splits: CVSplits, alpha_count: int) -> bool:
    """Return whether one factorization of all rows gives every split, in fewer operations."""
    options = dataset.options
    if not (dataset.is_wide and cv_splits.is_partition and options.all_rows_weighted):
        return False
    if dataset.backend.differentiable or options.standardize or options.free:
        return False
    N, held = len(dataset.X), max(cv_splits.cells.sizes[: cv_splits.split_count])
    return 2 * min(alpha_count, 16) * held**2 * N + alpha_count * held**3 < 10 * (N - held) ** 3


@dataclasses.dataclass
class Filters:
    """The products `left @ diag(f) @ right` for each column f of a non-negative matrix."""

    values: Float[Array, " r"]
    filters: Float[Array, "r L"]

    def multiply(
        self, left: Float[Array, "m r"], right: Array | None = None
    ) -> Float[Array, "L m T"]:
        """Without `right`, it is the transpose of `left`."""
        return matmul(left[None] * self.filters.T[:, None], left.T if right is None else right)


class LowRankFilters(Filters):
    """For NumPy arrays, with shapes that depend on their values.

    Over eigenvalues within a factor of three, 1 / (λ + α) has a rank of about 5 to float32's
    rounding and 10 to float64's, however many alphas there are. That many products serve them all.
    """

    def __init__(self, values: np.ndarray, filters: np.ndarray) -> None:
        first = int((values == 0).sum())  # null directions come first
        numbers = np.log(values[first:] / values[first:][:1]) // np.log(_BAND_RATIO)
        edges = [first, *np.flatnonzero(np.diff(numbers)) + 1 + first, None]
        self.filters, self.bands = filters, []
        with threads.limit_factorization_threads(_LARGE_ROW_COUNT):
            for band in map(slice, edges, edges[1:]):
                if filters[band].any():
                    self.bands.append((band, *_factorize_band(filters[band])))

    def multiply(self, left: Array, right: Array | None = None) -> Float[Array, "L m T"]:
        shape = len(left), len(left) if right is None else right.shape[1]
        if not self.bands:
            return np.zeros((self.filters.shape[1], *shape), left.dtype)
        mixing = np.concatenate([band[2] for band in self.bands])
        terms, filled = np.empty((len(mixing), *shape), left.dtype), 0
        for band, shapes, _ in self.bands:
            own = terms[filled : (filled := filled + shapes.shape[1])]
            for weights, term in zip(shapes.T, own, strict=True):
                if right is None:  # given one array twice, BLAS does half of the work
                    np.matmul(scaled := left[:, band] * weights**0.5, scaled.T, out=term)
                else:
                    np.matmul(left[:, band], weights[:, None] * right[band], out=term)
        return contract(mixing.T, terms)


def _factorize_band(band: Float[np.ndarray, "n L"]) -> tuple[np.ndarray, np.ndarray]:
    """Return the lowest-rank factors within a few eps of each entry. The first is ≥ 0."""
    exact, used = band.astype(np.float64), band.any(0)
    sizes = np.where(used, exact.max(0), 1)
    u, s, vt = np.linalg.svd(exact / sizes, full_matrices=False)
    allowed, missing = max(4 * epsilon(band), 1e-14) * exact / sizes, exact / sizes
    for rank in range(1, min(len(s) + 1, used.sum())):
        missing = missing - np.outer(u[:, rank - 1] * s[rank - 1], vt[rank - 1])
        if (abs(missing) <= allowed)[:, used].all() and u[:, 0].all():
            # The first vector has one sign. Enough of it makes the others positive too.
            lift, first = np.eye(rank), abs(u[:, :1])
            lift[0] = np.sign(u[0, 0]) * abs(u[:, :rank] / first).max(0)
            shapes = np.maximum(u[:, :rank] @ lift, 0).astype(band.dtype, order="F")
            mixing = np.linalg.solve(lift, s[:rank, None] * vt[:rank] * sizes * used)
            return shapes, mixing.astype(band.dtype)
    return band[:, used], np.eye(band.shape[1], dtype=band.dtype)[used]


@functools.singledispatch
def compute_block_errors(
    backend: Backend, decomposition: Decomposition, alphas: Array, origin: Origin, cache: dict
) -> Float[Array, "n L T"]:
    """`compute_split_errors` for a path of alphas. `cache` is shared by batches of targets."""
    return backend.run(_map_padded_folds, decomposition, alphas, origin)


def _map_padded_folds(decomposition: Decomposition, alphas: Array, origin: Origin) -> Array:
    folds, tests = (
        _FoldSolver(decomposition, alphas, origin, Filters),
        decomposition.form.cv_splits.tests,
    )

    def compute_fold(item: tuple[Array, Array]) -> Array:
        rows, mask = item
        left = decomposition.whole.spectrum.vectors[rows] * mask[:, None]
        blocks = add_to_diagonal(folds.inverse.multiply(left), (~mask).astype(left.dtype))
        return folds.compute_errors(rows, mask, left, factorize_cholesky(blocks).solve)

    return tests.unpad(decomposition.dataset.backend.map(compute_fold, tests.pad_with_mask()))


@compute_block_errors.register(NumpyBackend)
def _(
    backend: NumpyBackend, decomposition: Decomposition, alphas: Array, origin: Origin, cache: dict
) -> Array:
    is_large = len(decomposition.dataset.X) > _LARGE_ROW_COUNT
    filter_type = LowRankFilters if is_large and len(alphas) > 6 else Filters
    folds = _FoldSolver(decomposition, alphas, origin, filter_type)
    # Batches of targets share the inverses for the first grid, which do not depend on y.
    key = folds.alphas.tobytes()
    is_shared = decomposition.dataset.options.reusable and cache.setdefault("grid", key) == key

    def compute_fold(item: tuple[int, Array]) -> Array:
        k, rows = item
        left = decomposition.whole.spectrum.vectors[rows]
        if not (solvers := is_shared and cache.get(k)):
            blocks = folds.inverse.multiply(left)
            solvers = [factorize_cholesky(block, overwrite=True).solve for block in blocks]
            if is_shared:  # for many targets, a product is twice as fast as a solve
                identity = np.eye(len(rows), dtype=left.dtype)
                solvers = cache[k] = [functools.partial(matmul, each(identity)) for each in solvers]

        def solve(sides: Array) -> Array:
            return np.stack([each(side) for each, side in zip(solvers, sides, strict=True)])

        return folds.compute_errors(rows, True, left, solve)

    items = list(enumerate(decomposition.form.cv_splits.tests))
    worker_count = threads.count_workers(len(items), size=1) if is_large else 1
    return np.concatenate(threads.map_in_threads(compute_fold, items, worker_count))


class _FoldSolver:
    """The filters that all folds share."""

    def __init__(
        self,
        decomposition: Decomposition,
        alphas: Array,
        origin: Origin,
        filter_type: type[Filters],
    ) -> None:
        self.form, self.whole, self.origin = decomposition.dual, decomposition.whole, origin
        self.alphas, values = self.form.dataset.cast(alphas.ravel()), self.whole.spectrum.values
        filters = divide(values[:, None] > 0, values[:, None] + self.alphas[None])
        self.inverse = self.plain = filter_type(values, filters)
        self.is_shrunk, self.hat = self.alphas > values.max(), None
        if origin is not None and may_be_any(self.is_shrunk):
            self.inverse_alphas = divide(self.is_shrunk, self.alphas)
            self.plain = filter_type(values, filters * ~self.is_shrunk[None])
            self.hat = filter_type(values, values[:, None] * filters * self.inverse_alphas[None])

    def compute_errors(
        self, rows: Array, mask: Mask, left: Float[Array, "m r"], solve: Callable[[Array], Array]
    ) -> Float[Array, "m L T"]:
        """`left` is the eigenvectors' entries in `rows`, and `solve` inverts the blocks of B."""
        dataset, whole, targets = self.form.dataset, self.whole, self.whole.spectrum.targets
        roots, sides = self.form.roots[rows][:, None], self.plain.multiply(left, targets)
        if self.origin is None:
            return solve(sides).swapaxes(0, 1) / -roots[:, None]
        y, offset = whole.y.remove(dataset.cast(dataset.Y[rows])), whole.y.remove(self.origin[None])
        if self.hat is not None:
            own = roots * dataset.cast(mask).reshape(-1, 1)
            level = own * (own**2 * y).sum(0)[None] / whole.weight * dataset.options.fit_intercept
            others = self.hat.multiply(left, targets - matmul(left.T, roots * y))
            sides += level[None] * self.inverse_alphas[:, None, None] - others
        solution = solve(sides).swapaxes(0, 1) / roots[:, None]
        return (y[:, None] * ~self.is_shrunk[None, :, None] - solution) - offset[None]
