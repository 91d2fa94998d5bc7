"""Ridge's `PathSolver`: one factorization of each split serves every alpha."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from jaxfound._backend.arrays import take_columns
from jaxfound._backend.autodiff import attach_tangent, stop_gradient
from jaxfound._backend.base import Method
from jaxfound._backend.memory import require_memory
from jaxfound._backend.types import Array, Flag
from jaxfound._backend.values import transfer_to_host
from jaxfound._data.batches import TargetRange
from jaxfound._data.dataset import Dataset
from jaxfound._data.results import record
from jaxfound._data.splits import CVSplits
from jaxfound._linalg.fallbacks import (
    Decomposition,
    build_formulation,
    factorize_with_fallback,
    replace_targets,
)
from jaxfound._linalg.formulation import Formulation
from jaxfound._linalg.grid import (
    GRID_SIZE,
    compute_unexplained_share,
    get_spectrum_range,
    leaves_residuals,
    make_default_grid,
)
from jaxfound._models.ridge.block_inverse import compute_block_errors, should_use_block_inverse
from jaxfound._models.ridge.fits import fit_each_target, require_coefficient_memory
from jaxfound._models.ridge.leave_one_out import (
    compute_leave_one_out_errors,
    estimate_typical_amplification,
)
from jaxfound._models.ridge.moment_errors import (
    compute_moment_correlations,
    compute_moment_errors,
    compute_quadratic_errors,
)
from jaxfound._models.ridge.residuals import (
    Origin,
    compute_primal_fold_errors,
    compute_split_errors,
)
from jaxfound._models.ridge.target_batches import TargetBatches
from jaxfound._selection.held_out import HeldOut
from jaxfound._selection.path_solver import CVConfig, CVResult, PathSolver, PathSummary
from jaxfound._selection.scoring import JointScorer, needs_predictions


@record
class RidgeCVResult(CVResult):
    __doc__ = CVResult.__doc__


@dataclasses.dataclass
class RidgeSolver(PathSolver[RidgeCVResult]):
    decomposition: Decomposition
    """If there are several batches of targets, that of the first."""
    cv_splits: CVSplits | None
    batches: TargetBatches | None = None
    cache: dict = dataclasses.field(default_factory=dict)
    """What the batches share besides the decomposition."""
    result_type = RidgeCVResult

    def __post_init__(self) -> None:
        form, whole = self.decomposition.form, self.decomposition.whole
        has_moments = self.cv_splits and not (form.dataset.is_wide or self._uses_rows_only)
        moments = self.decomposition.primal.moments if has_moments else None
        self.held_out = HeldOut(form.dataset, self.cv_splits, stop_gradient(whole.y.shift), moments)
        self.backend = form.dataset.backend

    @classmethod
    def init_state(
        cls,
        dataset: Dataset,
        cv_splits: CVSplits | None,
        alphas: Array | None,
        config: CVConfig,
        build: Callable[..., Formulation] = build_formulation,
        *,
        batched: bool = True,
    ) -> Self:
        """Factorize every split.

        Args:
            build: Replaces `build_formulation`, for a caller that has the statistics of the rows.
            batched: Whether very many targets are split into batches.
        """
        alpha_count = GRID_SIZE if alphas is None else len(alphas)
        batches = (
            _plan_batches(dataset, cv_splits, alpha_count, config)
            if batched
            else TargetBatches.single(dataset)
        )
        first, margin = batches.select_first(dataset), 1.0
        if cv_splits is None:
            margin = estimate_typical_amplification(first)
            flags = first.weights is not None or bool(first.options.free), True
        else:
            flags = False, not should_use_block_inverse(first, cv_splits, alpha_count)

        def rebuild(dataset: Dataset) -> Formulation:
            return build(dataset, cv_splits, *flags)

        decomposition = factorize_with_fallback(rebuild(first), alphas, margin, rebuild)
        if alphas is None and batches.are_several:
            grid = _make_grid_for_all_targets(decomposition, batches)
            if transfer_to_host(grid)[0] < transfer_to_host(decomposition.alphas)[0]:
                return cls.init_state(dataset, cv_splits, grid, config, build)
        return cls(decomposition, cv_splits, batches)

    def make_grid(self) -> Float[Array, " L"]:
        return self.decomposition.alphas

    def predict_held_out(self, alphas: Float[Array, " L"]) -> Float[Array, "n L T"]:
        return self._compute_errors(alphas, self.held_out.origin)

    def predict_chosen(self, index: Int[Array, " #T"]) -> Float[Array, "n T"]:
        if self._uses_block_inverse and len(index) > 1:  # which solves by alpha, not by target
            return super().predict_chosen(index)
        alphas = self.backend.run(_take_as_row, self.make_grid(), index)
        return self.backend.run(
            _drop_alpha_axis, self._compute_errors(alphas, self.held_out.origin)
        )

    def refit_model(self, alpha: Float[Array, " #T"]) -> tuple[Array, Array]:
        batches = self.batches or TargetBatches.single(self.held_out.dataset)
        return fit_each_target(self.decomposition, batches, alpha)

    def compute_fold_errors(self, alphas: Float[Array, " L"]) -> Float[Array, "K L T"]:
        decomposition, held_out, backend = self.decomposition, self.held_out, self.backend
        if self.cv_splits is None or self._uses_block_inverse:
            return backend.run(
                HeldOut.compute_fold_errors, held_out, self._compute_errors(alphas, None)
            )
        if held_out.dataset.is_wide:
            return backend.run(_compute_dual_fold_errors, decomposition, held_out, alphas)
        detached, grid = decomposition.detach_tangents(), stop_gradient(alphas)

        def compute_from_rows() -> Array:
            return backend.run(_compute_row_fold_errors, detached, stop_gradient(held_out), grid)

        if self._uses_rows_only:
            errors = compute_from_rows()
        else:
            errors, is_inaccurate = backend.run(_compute_moment_fold_errors, detached, grid)
            if held_out.dataset.options.source == "rows":
                errors = backend.fall_back(is_inaccurate, compute_from_rows, errors)
        if backend.differentiable:
            errors = attach_tangent(errors, compute_quadratic_errors(decomposition, alphas))
        return errors

    def compute_correlations(self, alphas: Float[Array, " L"]) -> Float[Array, "L T"] | None:
        held_out, form = self.held_out, self.decomposition.form
        if (
            held_out.moments is None
            or held_out.row_count < form.split_count * form.dataset.X.shape[1]
        ):
            return None

        def compute_if_accurate() -> Array | None:
            scores, is_accurate = self.backend.run(
                compute_moment_correlations, self.decomposition, alphas
            )
            return scores if is_accurate else None

        return self.backend.call_if_concrete(compute_if_accurate)

    def map_alphas[Tree](self, function: Callable[[Array], Tree], alphas: Array) -> Tree:
        # The block inverse shares its products between alphas.
        return (
            function(alphas) if self._uses_block_inverse else super().map_alphas(function, alphas)
        )

    def map_targets[Tree](self, function: Callable[[Self, TargetRange], Tree]) -> Tree:
        if not (self.batches and self.batches.are_several):
            return function(self, None)
        return self.batches.map(
            lambda batch, targets: function(self._for_batch(batch), targets), self.decomposition
        )

    def select_targets(self, targets: Int[np.ndarray, " n"]) -> Self | None:
        decomposition, options = self.decomposition, self.held_out.dataset.options
        if decomposition.dataset.is_wide:
            is_cheap = decomposition.splits is None
        else:
            is_cheap = (
                decomposition.can_replace_targets
                and options.source == "rows"
                and not options.shards
            )
        if not (is_cheap or options.reusable):
            return None
        Y = self.batches.Y if self.batches else decomposition.dataset.Y
        return self._for_batch(
            replace_targets(decomposition, self.backend.run(take_columns, Y, targets))
        )

    def summarize_path(self) -> PathSummary:
        return self.backend.run(_summarize_path, self.decomposition)

    def _for_batch(self, decomposition: Decomposition) -> Self:
        return type(self)(decomposition, self.cv_splits, None, self.cache)

    @property
    def _uses_block_inverse(self) -> bool:
        return self.cv_splits is not None and self.decomposition.splits is None

    @property
    def _uses_rows_only(self) -> bool:
        """Whether the moments would add a second pass to a program that is kept small."""
        return self.decomposition.method is Method.QR and self.decomposition.dataset.options.compact

    def _compute_errors(
        self, alphas: Float[Array, "L *T"], origin: Origin
    ) -> Float[Array, "n L T"]:
        if self.cv_splits is None:
            return compute_leave_one_out_errors(self.decomposition, alphas, origin)
        if self._uses_block_inverse:
            return compute_block_errors(
                self.backend, self.decomposition, alphas, origin, self.cache
            )
        return self.backend.run(compute_split_errors, self.decomposition, alphas, origin)


def _plan_batches(
    dataset: Dataset, cv_splits: CVSplits | None, alpha_count: int, config: CVConfig
) -> TargetBatches:
    (N, D), T = dataset.X.shape, dataset.Y.shape[1]
    K = N if cv_splits is None else cv_splits.split_count
    require_coefficient_memory(dataset)
    size = K * alpha_count * T * dataset.options.dtype.itemsize
    require_memory(size, f"The errors of {K:,} splits", "use fewer splits, alphas or targets")
    if isinstance(config.scoring, JointScorer):
        return TargetBatches.single(dataset)
    if dataset.is_wide:
        return TargetBatches.plan(dataset, 3 * N * alpha_count + 2 * D, config.progress)
    by_row = cv_splits is None or config.return_predictions or needs_predictions(config.scoring)
    cell_count = 1 if cv_splits is None else len(cv_splits.cells)
    return TargetBatches.plan(dataset, 6 * D * cell_count + 4 * N * by_row, config.progress)


def _make_grid_for_all_targets(first: Decomposition, batches: TargetBatches) -> Float[Array, " L"]:
    """Return the default grid, which the best-fitted target of any batch sets."""
    backend = first.dataset.backend
    if not backend.run(_has_residuals, first):
        return first.alphas
    shares = batches.map(lambda batch, _: backend.run(_repeat_unexplained_share, batch), first)
    return backend.run(make_default_grid, first.form, first.whole, transfer_to_host(shares).min())


def _has_residuals(decomposition: Decomposition) -> Flag:
    dataset = decomposition.dataset
    return leaves_residuals(
        dataset, get_spectrum_range(dataset, decomposition.whole)[2], dataset.count_rows()
    )


def _repeat_unexplained_share(batch: Decomposition) -> Float[Array, " T"]:
    return compute_unexplained_share(batch.dataset, batch.whole, 0) + 0 * batch.whole.yy


def _summarize_path(decomposition: Decomposition) -> PathSummary:
    whole = decomposition.whole
    smallest, largest, _ = get_spectrum_range(decomposition.dataset, stop_gradient(whole))
    floor = 100 * whole.spectrum.eigenvalue_error.max() * (decomposition.method is not Method.QR)
    return PathSummary(decomposition.compute_degrees_of_freedom(), smallest, largest, floor)


def _compute_dual_fold_errors(
    decomposition: Decomposition, held_out: HeldOut, alphas: Array
) -> Array:
    def compute_batch(some: Array) -> Array:
        return held_out.compute_fold_errors(compute_split_errors(decomposition, some, None))

    return RidgeSolver(decomposition, held_out.cv_splits).map_alphas(compute_batch, alphas)


def _compute_row_fold_errors(
    decomposition: Decomposition, held_out: HeldOut, alphas: Array
) -> Array:
    grid = decomposition.dataset.cast(alphas)
    return compute_primal_fold_errors(decomposition, grid, held_out.compute_fold_weights())


def _compute_moment_fold_errors(decomposition: Decomposition, alphas: Array) -> tuple[Array, Flag]:
    assert decomposition.splits is not None
    errors, relative_error = compute_moment_errors(
        decomposition.primal, decomposition.splits, alphas
    )
    return errors, decomposition.dataset.xp.logical_not(
        relative_error <= decomposition.dataset.options.tolerance
    )


def _take_as_row(alphas: Array, index: Array) -> Float[Array, "1 #T"]:
    return alphas[index][None]


def _drop_alpha_axis(errors: Float[Array, "n 1 T"]) -> Float[Array, "n T"]:
    return errors[:, 0]
