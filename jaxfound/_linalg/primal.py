"""The primal form, for more rows than columns: factorize each split's D × D moments."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import cast

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxfound._backend import threads
from jaxfound._backend.arrays import (
    concatenate_trees,
    contract,
    diagonal,
    epsilon,
    index_tree,
    stack_trees,
)
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.base import Method
from jaxfound._backend.types import Array, PyTree, Scalar
from jaxfound._data.dataset import Dataset, Options
from jaxfound._data.results import record
from jaxfound._data.splits import CVSplits
from jaxfound._linalg import normal_equations as equations
from jaxfound._linalg.compact_qr import factorize_compactly
from jaxfound._linalg.dependencies import find_exact_dependencies
from jaxfound._linalg.formulation import Formulation, SplitFactorizations
from jaxfound._linalg.grid import compute_unexplained_share
from jaxfound._linalg.moments.accumulate import accumulate_moments
from jaxfound._linalg.moments.moments import Moments, merge_moments
from jaxfound._linalg.moments.qr_factors import accumulate_qr_factors
from jaxfound._linalg.spectrum import RidgeFactorization, Spectrum

_MAX_DIRECT_CELLS = 64
"""Up to this many cells, merging each split's anew is faster than cumulative merges."""
_THREADED_GRADED_MIN_COLUMNS = 65


def accumulate_cells(dataset: Dataset, cv_splits: CVSplits | None) -> Moments:
    return accumulate_moments(dataset, cv_splits.cells if cv_splits else dataset.get_all_rows())


@record
class PrimalForm(Formulation):
    moments: Moments
    """Those of each cell of the splits."""

    @staticmethod
    def build(dataset: Dataset, cv_splits: CVSplits | None) -> PrimalForm:
        backend = dataset.backend
        if (
            dataset.options.compact
            and backend.methods == (Method.QR,)
            and not backend.differentiable
        ):
            return PrimalForm(
                dataset, cv_splits, cast("Moments", None)
            )  # unused, and slow to trace
        return PrimalForm(dataset, cv_splits, backend.run(accumulate_cells, dataset, cv_splits))

    def rebuild(self, dataset: Dataset) -> PrimalForm:
        return PrimalForm.build(dataset, self.given_splits)

    @property
    def test_moments(self) -> Moments:
        return index_tree(self.moments, slice(self.split_count))

    def merge_all_rows(self) -> Moments:
        if self.given_splits is None:
            return index_tree(self.moments, 0)
        return merge_moments(self.moments, self.given_splits.get_training_cells()[-1])

    def build_whole_equations(self) -> tuple[RidgeFactorization, Array, Array]:
        options = self.dataset.options
        return equations.build_normal_equations(self.merge_all_rows(), options, *self._scales)

    def estimate_relative_error(self, factorizations: SplitFactorizations, alphas: Array) -> Scalar:
        xp, whole, alpha = self.dataset.xp, factorizations.whole, alphas.min()
        error = Formulation.estimate_relative_error(self, factorizations, alphas)
        # An error that is small beside the predictions may be large beside a close fit's residuals.
        share = compute_unexplained_share(self.dataset, whole, alpha)
        residual = xp.maximum(share - whole.spectrum.estimate_relative_error(alpha), 0)
        return xp.maximum(
            error, xp.where(error == 0, 0, (error / residual * epsilon(alphas)) ** 0.5)
        )

    def factorize_gram(self) -> SplitFactorizations:
        return self._map_splits(equations.decompose_products, self._get_max_ranks())

    def factorize_graded(self, alphas: Array | None) -> SplitFactorizations | None:
        dataset, backend = self.dataset, self.dataset.backend
        null = self.find_dependencies(alphas)
        if null is None and not dataset.options.free and dataset.options.source == "rows":
            squares = np.asarray(backend.run(PrimalForm.build_whole_equations, self)[0].xx)
            if squares.max() <= 4 * squares.min():  # then the Gram method was as accurate
                return None
        items = self._list_training_sets(self._get_max_ranks())
        arguments = dataset.options, self.moments, self._scales, null, items
        return backend.run_on_host(_factorize_graded, *arguments)

    def find_dependencies(self, alphas: Array | None) -> Float[Array, "D k"] | None:
        dataset = self.dataset
        return find_exact_dependencies(dataset.backend, dataset, self.build_whole_equations, alphas)

    def factorize_qr(self, alphas: Array | None) -> SplitFactorizations:
        return self.dataset.backend.run(PrimalForm._factorize_qr, self, alphas)

    def _factorize_qr(self, alphas: Array | None) -> SplitFactorizations:
        dataset, cv_splits, backend = self.dataset, self.cv_splits, self.dataset.backend
        sizes = len(dataset.X), dataset.get_resolution(alphas)
        if dataset.options.compact:
            return _separate_whole(factorize_compactly(dataset, cv_splits, self._scales, sizes))
        factors = accumulate_qr_factors(dataset, cv_splits.cells, (self.moments.x, self.moments.y))
        parts, merged = self._merge_training_parts(factors)
        common = None, self._scales, dataset.cast(sizes)
        arguments = equations.decompose_qr, dataset.options, common, (parts, None, merged)
        return _separate_whole(backend.run_in_xla(_factorize_in_loop, *arguments))

    def attach_tangents(self, factorizations: SplitFactorizations) -> SplitFactorizations:
        factors = None if self.dataset.factors is None else self.get_relative_factors()
        return self._map_splits(equations.attach_tangents, _stack_spectra(factorizations), factors)

    def get_relative_factors(self) -> Float[Array, " D"]:
        """Return the scaled columns' penalty factors, which carry the factors' derivatives."""
        return self.dataset.cast(self.dataset.factors) / self.dataset.cast(self._scales[1]) ** 2

    def replace_targets(
        self, Y: Array, factorizations: SplitFactorizations
    ) -> tuple[PrimalForm, SplitFactorizations]:
        other = self.rebuild(self.dataset.replace(Y=Y))
        return other, self.dataset.backend.run(PrimalForm._project_targets, other, factorizations)

    def _project_targets(self, factorizations: SplitFactorizations) -> SplitFactorizations:
        return self._map_splits(equations.project_targets, _stack_spectra(factorizations))

    def compute_coefficients(
        self, whole: RidgeFactorization, solution: Float[Array, "r L T"]
    ) -> Float[Array, "D L T"]:
        return contract(whole.basis, solution)

    def map_split_batches[Tree](self, function: Callable[[PyTree], Tree], items: PyTree) -> Tree:
        """Stack `function` of each split's item. It must take a batch of items too."""
        D, T, backend = self.dataset.X.shape[1], self.dataset.Y.shape[1], self.dataset.backend
        if self.dataset.options.free:  # whose kernels take no batch
            return backend.map(function, items)
        return backend.map_batched(function, items, (D, D + T))

    def _map_splits(
        self, method: equations.SplitMethod, own: PyTree = None, shared: PyTree = None
    ) -> SplitFactorizations:
        """Apply `method` to each split and then all rows, with its entry of `own`."""
        options, items = self.dataset.options, self._list_training_sets(own)
        if items[0] is not None:
            arguments = method, options, (None, self._scales, shared), items
            return _separate_whole(self.dataset.backend.run_in_xla(_factorize_in_loop, *arguments))
        common = self.moments, self._scales, shared
        function = functools.partial(equations.factorize_split, method, options, common)
        return _separate_whole(self.map_split_batches(function, items))

    def _list_training_sets(self, own: PyTree) -> tuple:
        """For each split and then all rows: its own parts or its cells, and its entry of `own`."""
        if len(self.moments.weight) > _MAX_DIRECT_CELLS:
            return self._merge_training_parts(None)[0], None, own
        cells = (
            self.given_splits.get_training_cells() if self.given_splits else np.ones((1, 1), bool)
        )
        return None, cells, own

    def _merge_training_parts(self, factors: Array | None) -> tuple[Moments, Array | None]:
        is_partition = self.given_splits is None or self.given_splits.is_partition
        arguments = self.moments, factors, self.split_count, is_partition
        return self.dataset.backend.run_in_xla(equations.merge_training_parts, *arguments)

    def _get_max_ranks(self) -> Int[np.ndarray, " K+1"] | None:
        """Return the largest rank that each split's rows allow, or None if that is no limit."""
        dataset, cv_splits = self.dataset, self.given_splits
        if cv_splits is None or dataset.options.source != "rows" or dataset.options.free:
            return None
        sizes, K = np.array(cv_splits.cells.sizes), cv_splits.split_count
        rows = sizes.sum() - np.append(sizes[:K], 0) if cv_splits.is_partition else sizes[K:]
        return rows - dataset.options.fit_intercept if rows.min() <= dataset.X.shape[1] else None

    @property
    def _scales(self) -> tuple[Array | None, Array | None]:
        return self.dataset.scale, stop_gradient(self.dataset.compute_factor_roots())


def _factorize_in_loop(
    method: equations.SplitMethod, options: Options, common: tuple, items: tuple
) -> RidgeFactorization:
    return jax.lax.map(functools.partial(equations.factorize_split, method, options, common), items)


def _factorize_graded(
    options: Options, moments: Moments, scales: tuple, null: Array | None, items: tuple
) -> SplitFactorizations:
    common = moments, scales, (null, diagonal(moments.xx).max(0))
    count, D = len(jax.tree.leaves(items)[0]), moments.xx.shape[-1]

    def factorize(k: int) -> RidgeFactorization:
        item = index_tree(items, k)
        return equations.factorize_split(equations.decompose_graded_products, options, common, item)

    worker_count = threads.count_workers(count, D) if D >= _THREADED_GRADED_MIN_COLUMNS else 1
    stacked = stack_trees(threads.map_in_threads(factorize, range(count), worker_count))
    return _separate_whole(jax.tree.map(lambda leaf: np.asarray(leaf, options.dtype), stacked))


def _separate_whole(stacked: RidgeFactorization) -> SplitFactorizations:
    splits = index_tree(stacked, slice(-1)) if len(stacked.weight) > 1 else None
    return SplitFactorizations(index_tree(stacked, -1), splits)


def _stack_spectra(factorizations: SplitFactorizations) -> Spectrum:
    whole, splits = index_tree(factorizations.whole.spectrum, None), factorizations.splits
    return whole if splits is None else concatenate_trees([splits.spectrum, whole])
