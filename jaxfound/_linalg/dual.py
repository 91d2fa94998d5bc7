"""The dual form, for more columns than rows: factorize each split's N × N kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Self

import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import add_at, contract, invalidate_unless, matmul, outer, safe_sqrt
from jaxfound._backend.autodiff import attach_tangent
from jaxfound._backend.types import Array, PyTree, Scalar
from jaxfound._data.blockwise import Sparse, multiply_rows
from jaxfound._data.dataset import Dataset
from jaxfound._data.results import record, static
from jaxfound._data.splits import CVSplits
from jaxfound._linalg.design import (
    Design,
    build_design,
    compact_design,
    compute_kernel,
    rank_columns_by_size,
)
from jaxfound._linalg.dual_equations import (
    DualSpectrum,
    DualSplit,
    build_dual_equations,
    build_dual_split,
    decompose_design,
    decompose_kernel,
)
from jaxfound._linalg.formulation import Formulation, SplitFactorizations
from jaxfound._linalg.spectrum import RidgeFactorization, count_nulls

type DualMethod = Callable[[Design, DualSplit, PyTree], DualSpectrum]
"""Factorizes one split, given its earlier factorization if there is one."""


def _build_design_and_kernel(dataset: Dataset) -> tuple[Design, Array]:
    design = build_design(dataset, dataset.get_weights(), is_uniform=dataset.weights is None)
    kernel = compute_kernel(design)
    if dataset.backend.differentiable and dataset.factors is not None:
        # The derivative at a traced factor of 0 would be lost in the rounding of the kernel.
        kernel = invalidate_unless(((dataset.factors > 0) | (dataset.penalised == 0)).all(), kernel)
    return design, kernel


@record
class DualForm(Formulation):
    design: Design
    kernel: Float[Array, "N N"]
    predicts_own_rows: bool = static(default=False)
    """Whether the factorization of all rows has `held_out` for those same rows."""
    gram_needs_splits: bool = static(default=True)
    """False when the caller can derive the splits from an accurate spectrum of all rows."""

    @classmethod
    def build(cls, dataset: Dataset, cv_splits: CVSplits | None, *flags: bool) -> DualForm:
        return cls(
            dataset, cv_splits, *dataset.backend.run(_build_design_and_kernel, dataset), *flags
        )

    def rebuild(self, dataset: Dataset) -> DualForm:
        return self.build(
            dataset, self.given_splits, self.predicts_own_rows, self.gram_needs_splits
        )

    @functools.cached_property
    def roots(self) -> Float[Array, " N"]:
        """The square roots of the weights. A row of weight 0 is deleted, with derivative 0."""
        weights = self.dataset.get_weights()
        return weights if self.dataset.weights is None else safe_sqrt(weights)

    @functools.cached_property
    def whole_split(self) -> tuple[RidgeFactorization, DualSplit]:
        test = self.dataset.get_row_indices() if self.predicts_own_rows else None
        return build_dual_split(self.dataset, None, self.roots, test, self.design.scale)

    def _get_kernel(self, design: Design) -> Array:
        return self.kernel if design is self.design else compute_kernel(design)

    def factorize_gram(self) -> SplitFactorizations:
        def factorize(design: Design, split: DualSplit, _: object) -> DualSpectrum:
            return decompose_kernel(self._get_kernel(design), split)

        standardize = self.dataset.options.standardize
        return self.map_splits(factorize, standardize, with_splits=self.gram_needs_splits)

    def factorize_qr(self, alphas: Array | None) -> SplitFactorizations:
        return self.dataset.backend.run(DualForm._factorize_qr, self, alphas)

    def _factorize_qr(self, alphas: Array | None) -> SplitFactorizations:
        dataset = self.dataset
        resolution = dataset.cast(dataset.get_resolution(alphas))

        def factorize(design: Design, split: DualSplit, _: object) -> DualSpectrum:
            mixed_count = 0
            if isinstance(design.matrix, Sparse):
                design, mixed_count = compact_design(design), len(self.roots)
            arguments = design, split, resolution, mixed_count, dataset.options.compact
            return dataset.backend.run_in_xla(decompose_design, *arguments)

        return self.map_splits(factorize, rebuild_design=True)

    def attach_tangents(self, factorizations: SplitFactorizations) -> SplitFactorizations:
        def attach(design: Design, split: DualSplit, known: RidgeFactorization) -> DualSpectrum:
            matrix, cross, _ = build_dual_equations(self._get_kernel(design), split)
            spectrum, held_out = (
                known.spectrum.attach_tangents(matrix, split.targets),
                known.held_out,
            )
            if cross is not None and held_out is not None:
                held_out = attach_tangent(held_out, matmul(cross, spectrum.vectors))
            return DualSpectrum(spectrum, held_out, known.directions)

        return self.map_splits(attach, self.dataset.options.standardize, factorizations)

    def replace_targets(
        self, Y: Array, factorizations: SplitFactorizations
    ) -> tuple[Self, SplitFactorizations]:
        other = self.replace(dataset=self.dataset.replace(Y=Y))
        return other, self.dataset.backend.run(DualForm._project_targets, other, factorizations)

    def _project_targets(self, factorizations: SplitFactorizations) -> SplitFactorizations:
        def project(_: Design, split: DualSplit, known: RidgeFactorization) -> DualSpectrum:
            spectrum = known.spectrum
            if factorizations.whole.directions is None:
                spectrum = spectrum.project_targets(split.targets)
            else:
                spectrum = spectrum._replace(targets=matmul(spectrum.vectors.T, split.targets))
            return DualSpectrum(spectrum, known.held_out, known.directions)

        return self.map_splits(project, None, factorizations)

    def count_free_rank(self) -> Scalar:
        covariates = self.whole_split[1].covariates if self.dataset.options.free else None
        return 0 if covariates is None else self.dataset.cast(count_nulls(covariates.basis))

    def compute_coefficients(
        self, whole: RidgeFactorization, solution: Float[Array, "r L T"]
    ) -> Float[Array, "D L T"]:
        def combine_rows() -> Array:
            return self.combine_rows(contract(whole.spectrum.vectors, solution))

        directions, scale = whole.directions, whole.scale[:, None, None]
        if directions is None:
            coef = combine_rows()
        elif isinstance(self.design.matrix, Sparse):
            coef, kept = combine_rows(), rank_columns_by_size(self.design)[: len(self.roots)]
            coef[kept] = contract(directions[: len(kept)], solution) / scale[kept]
        else:
            coef = contract(directions, solution) / scale
            if self.dataset.backend.differentiable:
                coef = attach_tangent(coef, combine_rows())
        return self.fit_free_columns(whole, coef)

    def fit_free_columns(self, whole: RidgeFactorization, coef: Float[Array, "D L T"]) -> Array:
        """Fill in their coefficients: least squares on the residuals of the penalised columns."""
        design = self.design
        if whole.free_fit is None or (covariates := self.whole_split[1].covariates) is None:
            return coef
        overlap = multiply_rows(design.matrix.T, self.roots[:, None] * covariates.basis)
        white = whole.free_fit[:, None] - contract(overlap.T * design.scale[None], coef)
        free = np.array(self.dataset.options.free)
        fitted = contract(covariates.whitening / design.scale[free, None], white)
        return add_at(coef, free, fitted - coef[free])

    def combine_rows(self, dual: Float[Array, "N L T"]) -> Float[Array, "D L T"]:
        """Convert dual coefficients to coefficients."""
        design, weighted = self.design, (self.roots[:, None, None] * dual).reshape(len(dual), -1)
        coef = multiply_rows(design.matrix.T, weighted)
        if isinstance(design.matrix, Sparse):
            coef -= outer(design.centre.rest / design.scale, weighted.sum(0))
        coef = coef.reshape(-1, *dual.shape[1:])
        coef /= design.scale[:, None, None]
        return coef

    def map_splits(
        self,
        method: DualMethod,
        rebuild_design: bool | None,
        known: SplitFactorizations | None = None,
        *,
        with_splits: bool = True,
    ) -> SplitFactorizations:
        """Apply `method` to all rows and to each split.

        Args:
            rebuild_design: Whether each split centres and scales X by its own rows. With None,
                those statistics come from `known`.
        """
        dataset, xp = self.dataset, self.dataset.xp
        known_whole, known_splits = known or (None, None)

        def factorize(
            design: Design, partial: RidgeFactorization, split: DualSplit, earlier: PyTree
        ) -> RidgeFactorization:
            fields = method(design, split, earlier)._asdict()
            return partial._replace(x=design.centre, xx=design.squares, **fields)

        def factorize_split(item: tuple) -> RidgeFactorization:
            train, mask, test, earlier = item
            roots, design = self.roots[train] * dataset.cast(mask), self.design
            if rebuild_design:
                design = build_design(dataset, add_at(xp.zeros_like(self.roots), train, roots**2))
            elif rebuild_design is None:
                design = Design(None, earlier.x, earlier.scale, earlier.xx)
            split = build_dual_split(dataset, train, roots, test, design.scale)
            result = factorize(design, *split, earlier)
            if dataset.options.reusable:
                return result
            return result._replace(spectrum=result.spectrum._replace(vectors=xp.zeros(0)))

        whole = factorize(self.design, *self.whole_split, known_whole)
        if not (self.split_count and with_splits) or (known and known_splits is None):
            return SplitFactorizations(whole, None)
        items = *self.cv_splits.trains.pad_with_mask(), self.cv_splits.tests.pad()[0], known_splits
        return SplitFactorizations(whole, dataset.backend.map(factorize_split, items))
