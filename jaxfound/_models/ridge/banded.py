"""Ridge with a penalty for each band of columns, chosen by cross-validation.

A candidate is a ratio of the bands' penalties. One decomposition scores it for every overall alpha
and every target, so the search is shared between them.
"""

from __future__ import annotations

__lazy_modules__ = ["scipy.stats", "tqdm.auto"]

import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Hashable, Iterator

import jax
import numpy as np
from jaxtyping import Float
from scipy.stats import qmc
from tqdm.auto import tqdm

from jaxfound._backend.arrays import divide, get_namespace, matmul, outer
from jaxfound._backend.base import Backend
from jaxfound._backend.concrete import DeviceBackend, read_tree
from jaxfound._backend.memory import require_memory
from jaxfound._backend.types import Array, ArrayLike, MatrixLike, PyTree
from jaxfound._backend.values import require_concrete
from jaxfound._data.blockwise import multiply_rows
from jaxfound._data.dataset import Dataset
from jaxfound._data.folds import (
    draw_bits,
    find_distinct_labels,
    make_label_folds,
    require_count,
    require_key,
)
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.model import LinearModel
from jaxfound._data.progress import make_progress_bar
from jaxfound._data.results import Role, field, record, static
from jaxfound._data.splits import CVSplits
from jaxfound._data.validation import as_complete_rows, as_grid, reorder_by_names
from jaxfound._errors import InputError
from jaxfound._linalg.fallbacks import factorize_with_fallback
from jaxfound._linalg.grid import GRID_SIZE
from jaxfound._linalg.moments.centre import Centre
from jaxfound._linalg.solve import fit_all_rows
from jaxfound._models.ridge.band_cache import BandCache
from jaxfound._models.ridge.path_solver import RidgeSolver
from jaxfound._selection.curves import Curves, compute_curves
from jaxfound._selection.grid_edges import warn_at_edge
from jaxfound._selection.parse_splits import CVLike, is_count, parse_splits
from jaxfound._selection.path_solver import CVConfig
from jaxfound._selection.rules import choose_index

_STEPS = 30, 5, 2
"""The factors by which a shared search moves one band's penalty, from coarse to fine."""


@record
class BandedCVResult(LinearModel):
    """The model refitted on all rows with the chosen penalties. A 2-D y adds a last axis T.

    Attributes:
        alpha: Each band's penalty, by its label: shape (), or (T,) with `per_target`.
        share: Each band's part of the variance of the training predictions, by its label. The
            shares add up to 1; a band that offsets the others has a negative one.
        error: (). The held-out weighted mean squared error at these penalties.
        fold_error: (K,). The same for each split.
        single_alpha_error: (). That of `ridge_cv`, with one penalty for all bands.
        bands: The label of each column.
    """

    alpha: dict[Hashable, Float[Array, "*T"]] = field(Role.PENALTY)
    share: dict[Hashable, Float[Array, "*T"]]
    error: Float[Array, "*T"] = field(Role.FINITE)
    fold_error: Float[Array, "K *T"]
    single_alpha_error: Float[Array, "*T"]
    bands: tuple = static(default=())

    @property
    def penalties(self) -> Float[Array, "D *T"]:
        """Each column's penalty. As `penalty_factor`, with `alpha=1`, `ridge` gives this model."""
        return get_namespace(self.intercept).stack([self.alpha[band] for band in self.bands])

    def predict_bands(self, X: MatrixLike) -> dict[Hashable, Float[Array, "N *T"]]:
        """Each band's term of `predict`. Together with the intercept they add up to it."""
        X = as_complete_rows(X, self.feature_names, len(self.coef))
        columns = {band: np.flatnonzero([b == band for b in self.bands]) for band in self.alpha}
        return {band: multiply_rows(X[:, own], self.coef[own]) for band, own in columns.items()}


def banded_ridge_cv(
    X: MatrixLike,
    y: ArrayLike,
    bands: ArrayLike,
    alphas: ArrayLike | None = None,
    *,
    cv: CVLike = 5,
    groups: ArrayLike | None = None,
    key: jax.Array | None = None,
    per_target: bool = False,
    candidates: int | None = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
    progress: bool | None = None,
) -> BandedCVResult:
    """Minimise Σ wₙ eₙ² + Σ alpha[band of j] coefⱼ², with the penalties that cross-validate best.

    One penalty for all bands is always among those tried.

    Args:
        bands: A label for each column of X.
        alphas: The overall penalties to try for each candidate. By default they suit the data.
        key: Shuffles a whole-number `cv`, and with `per_target` scrambles the candidates.
        per_target: Whether each target gets penalties of its own. Otherwise the best candidate for
            their mean error is refined, a band at a time.
        candidates: With `per_target`, how many ratios of the penalties to try: by default ten a
            band, up to 100. Otherwise the search goes on while it gains, unless this is 1.
        progress: Whether to show a progress bar. By default it appears after two seconds.

    The other arguments are those of `ridge_cv`.
    """
    inputs = ValidatedInputs.validate(X, y, sample_weight, fit_intercept)
    message = "The search depends on the data; under a transform use cv_error."
    require_concrete(message, inputs.arrays, alphas, key)
    bands = reorder_by_names(inputs.names, bands, "bands")
    if np.shape(bands) != inputs.X.shape[1:]:
        raise InputError(f"bands has shape {np.shape(bands)}; pass a label for each column of X.")
    names, codes = find_distinct_labels(bands, "bands")
    candidates = min(100, 10 * len(names)) if candidates is None else candidates
    require_count(candidates, "candidates", 1)
    grid, seed = as_grid(alphas), 0
    if grid is not None and not grid.all():
        raise InputError(
            "alpha=0 is the same for every ratio of the penalties; drop it from alphas."
        )
    if key is not None:
        require_key(key)
        with jax.core.eval_context():
            seed = int(np.asarray(draw_bits(key, 1, 1))[0])
    cv_splits = parse_splits(cv, inputs, groups, key if is_count(cv) else None)
    config = CVConfig(per_target=bool(per_target), progress=progress)
    fit: PyTree = inputs.run(_solve, grid, cv_splits, codes, int(candidates), seed, config)
    alpha, share = (
        OrderedDict(zip(names.tolist(), a, strict=True)) for a in (fit.alpha, fit.share)
    )
    return dataclasses.replace(fit, alpha=alpha, share=share, bands=tuple(names[codes].tolist()))


class _Search:
    """The best penalties so far, for each target or for their mean."""

    def __init__(
        self,
        dataset: Dataset,
        cv_splits: CVSplits | None,
        codes: np.ndarray,
        config: CVConfig,
        bar: tqdm,
    ) -> None:
        self.dataset, self.cv_splits, self.codes, self.bar = dataset, cv_splits, codes, bar
        self.config = config._replace(progress=False)
        self.cache = BandCache(dataset, cv_splits, list(make_label_folds(codes)))
        self.candidates: list[np.ndarray] = []
        T = dataset.Y.shape[1]
        self.winner, self.alpha, self.error = np.zeros(T, int), np.zeros(T), np.full(T, np.inf)
        self.fold_error = np.zeros(())

    def evaluate(
        self, factors: np.ndarray, alphas: Array | None
    ) -> tuple[RidgeSolver, Curves, Array]:
        """Score a candidate, and keep it where it is the best. Also return its own best alphas."""
        dataset, per_target = (
            self.dataset.replace(factors=factors[self.codes]),
            self.config.per_target,
        )
        solver = RidgeSolver.init_state(
            dataset, self.cv_splits, alphas, self.config, self.cache.build_formulation
        )
        curves = read_tree(compute_curves(solver, solver.make_grid()))
        grid, targets = (
            read_tree(solver.make_grid() if alphas is None else alphas),
            np.arange(len(self.error)),
        )
        best = choose_index(solver.held_out, curves, grid, per_target, "min") + 0 * targets
        error, own = curves.error[best, targets], grid[best].astype(np.float64)
        is_better = error < self.error if per_target else error.mean() < self.error.mean()
        self.fold_error = np.where(is_better, curves.fold_error[:, best, targets], self.fold_error)
        self.error = np.where(is_better, error, self.error)
        self.alpha = np.where(is_better, own, self.alpha)
        self.winner = np.where(is_better, len(self.candidates), self.winner)
        self.candidates.append(factors)
        self.bar.update()
        return solver, curves, own

    def refine(self, sizes: np.ndarray, alphas: Array | None) -> None:
        """Move one band's penalty at a time, for as long as that gains much."""
        for step in _STEPS:
            for band in range(len(sizes) - (len(sizes) == 2)):
                for move in step, 1 / step:
                    start = self.winner[0]
                    while True:
                        before, shares = self.error.mean(), sizes / self.candidates[self.winner[0]]
                        shares[band] *= move
                        self.evaluate(_compute_factors(sizes, shares), alphas)
                        if not self.error.mean() < before * (1 - 1e-4):
                            break
                    if self.winner[0] != start:
                        break

    def refit(self) -> tuple[np.ndarray, np.ndarray]:
        (_, D), T, backend = self.dataset.X.shape, len(self.error), self.dataset.backend
        coef, intercept = (np.empty(shape, self.dataset.options.dtype) for shape in ((D, T), T))
        for winner in np.unique(self.winner):
            own = np.flatnonzero(self.winner == winner)
            # Where a new number of targets would compile, every winner is fitted for all of them.
            targets = own if backend.get_padded_size(len(own), T) < T else None
            fitted, kept = (slice(None), own) if targets is None else (own, slice(None))
            dataset = self.dataset.replace(factors=self.candidates[winner][self.codes])
            if targets is not None:
                dataset = dataset.replace(Y=dataset.Y[:, targets])
            rebuild = functools.partial(self.cache.build_whole_formulation, targets=targets)
            decomposition = factorize_with_fallback(
                rebuild(dataset), self.alpha[fitted], rebuild=rebuild
            )
            fit = read_tree(fit_all_rows(decomposition, self.alpha[fitted], per_target=True))
            coef[:, own], intercept[own] = (part[..., kept] for part in fit)
        return coef, intercept


def _solve(
    dataset: Dataset,
    alphas: Array | None,
    cv_splits: CVSplits | None,
    codes: np.ndarray,
    count: int,
    seed: int,
    config: CVConfig,
) -> BandedCVResult:
    size = 2 * dataset.X.shape[1] * dataset.Y.shape[1] * dataset.options.dtype.itemsize
    require_memory(size, "The coefficients", "fit some of the targets at a time", share=0.8)
    (codes, alphas), dataset = (
        read_tree((codes, alphas)),
        _choose_precision(dataset.backend, dataset),
    )
    B = codes.max() + 1
    with make_progress_bar(
        config.progress, "candidate", count if config.per_target else None
    ) as bar:
        search = _Search(dataset, cv_splits, codes, config, bar)
        single, curves, _ = search.evaluate(np.ones(B), alphas)
        if alphas is not None:
            warn_at_edge(single, single.summarize_path(), curves, config)
        single_error, whole = search.error, single.decomposition.whole
        centre, (squares, weight) = whole.x, read_tree((whole.xx, whole.weight))
        sizes = np.bincount(codes, squares.astype(np.float64))
        sizes = np.where(sizes > 0, sizes, sizes.max() or 1)
        del single, curves, whole
        if B > 1 and count > 1:
            even, _, chosen = search.evaluate(_compute_factors(sizes, np.ones(B)), alphas)
            grid = read_tree(even.make_grid()).astype(np.float64)
            if alphas is None:  # smaller ones would not win, and would need a slower method
                # A band that this one hides is weak, so its alpha exceeds a row's squared norm.
                low = min(chosen.min(), sizes.sum() / weight) / 30
                alphas = np.geomspace(max(grid[0], low), grid[-1], GRID_SIZE)
            # A band whose share is this small is as good as dropped.
            least = np.clip(np.quantile(chosen, 0.25) * len(codes) / sizes.sum() / 30, 1e-8, 1e-3)
            del even
            for shares in _generate_shares(B, count - 2, least, seed, config.per_target):
                search.evaluate(_compute_factors(sizes, shares), alphas)
            if not config.per_target:
                search.refine(sizes, alphas)
    coef, intercept = search.refit()
    alpha = np.array(search.candidates)[search.winner].T * search.alpha
    # Both are lists by band here; the caller labels them.
    penalties: PyTree = list(alpha if config.per_target else alpha[:, 0])
    share: PyTree = dataset.backend.run(
        _compute_shares, dataset, centre, coef, search.cache.columns
    )
    return BandedCVResult(
        coef,
        intercept,
        penalties,
        share,
        search.error,
        search.fold_error,
        single_error,
    )


@functools.singledispatch
def _choose_precision(backend: Backend, dataset: Dataset) -> Dataset:
    return dataset


@_choose_precision.register(DeviceBackend)
def _(backend: DeviceBackend, dataset: Dataset) -> Dataset:
    """Most searches need float64 for some candidate, and two dtypes would compile twice."""
    return dataset.promote()


def _compute_factors(sizes: np.ndarray, shares: np.ndarray) -> Float[np.ndarray, " B"]:
    """Return the factors that give the bands these shares of the same total sum of squares."""
    return sizes / sizes.sum() / np.maximum(shares / shares.sum(), 1e-12)


def _generate_shares(
    B: int, count: int, least: float, seed: int, per_target: bool
) -> Iterator[np.ndarray]:
    """Yield each band alone, each band dropped, then mixtures from even to uneven."""
    corners = np.r_[np.eye(B), 1 - np.eye(B)][: B if B == 2 else 2 * B]
    yield from np.maximum(corners, least)[: count if per_target else min(count, B)]
    if per_target and count > len(corners):
        points = qmc.Halton(B, seed=seed).random(count - len(corners))
        yield from least ** (points ** np.resize([1, 2], len(points))[:, None])


def _compute_shares(
    dataset: Dataset, centre: Centre, coef: Array, columns: list[Array]
) -> list[Array]:
    """Return the covariance of each band's term with the whole prediction, over its variance."""
    products, sums = (
        dataset.xp.zeros(coef.shape, coef.dtype),
        dataset.xp.zeros(len(coef), coef.dtype),
    )
    for _, rows in dataset.iterate_blocks(dataset.get_weights(), sum(coef.shape)):
        X = dataset.cast(centre.remove(rows.X))
        products += matmul(X.T, rows.weights[:, None] * matmul(X, coef))
        sums += matmul(rows.weights, X)
    # Without an intercept the centre is 0.
    products -= outer(sums / dataset.get_weights().sum(), matmul(sums, coef))
    products *= coef
    parts = dataset.xp.stack([products[band].sum(0) for band in columns])
    return list(divide(parts, parts.sum(0, keepdims=True)))
