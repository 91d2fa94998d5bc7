"""Formulations for any penalty factors of some bands of columns, from one pass over the data."""

from __future__ import annotations

import dataclasses
import functools
import operator

import numpy as np
from jaxtyping import Float, Int

from jaxfound._backend.arrays import index_tree
from jaxfound._backend.memory import require_memory
from jaxfound._backend.types import Array, PyTree
from jaxfound._data.dataset import Dataset
from jaxfound._data.results import Role, field, record
from jaxfound._data.splits import CVSplits
from jaxfound._linalg.design import Design, build_design, compute_kernel
from jaxfound._linalg.dual import DualForm
from jaxfound._linalg.fallbacks import require_gram_memory
from jaxfound._linalg.formulation import Formulation
from jaxfound._linalg.moments.centre import Centre
from jaxfound._linalg.moments.moments import Moments
from jaxfound._linalg.primal import PrimalForm, accumulate_cells


@dataclasses.dataclass
class BandCache:
    """Keeps the moments of each fold, or the kernel of each band, in each dtype requested."""

    dataset: Dataset
    cv_splits: CVSplits | None
    columns: list[Int[Array, " d"]]
    """The columns of each band."""
    statistics: dict[np.dtype, PyTree] = dataclasses.field(default_factory=dict)

    def build_formulation(
        self, dataset: Dataset, cv_splits: CVSplits | None, *flags: bool
    ) -> Formulation:
        """`build_formulation` for the same rows and splits with other factors."""
        require_gram_memory(dataset, cv_splits)
        if dataset.is_wide:
            plain, kernels = self._get_statistics(dataset.options.dtype)
            first_columns = np.array([band[0] for band in self.columns])
            arguments: tuple = dataset.factors, plain.centre, plain.squares, kernels, first_columns
            return BandedDualForm(
                dataset,
                cv_splits,
                *dataset.backend.run(_combine_kernels, *arguments),
                *flags,
                plain=plain,
            )
        if dataset.Y is not self.dataset.Y:  # one batch of the targets
            return PrimalForm.build(dataset, cv_splits)
        return PrimalForm(dataset, cv_splits, self._get_statistics(dataset.options.dtype))

    def build_whole_formulation(self, dataset: Dataset, targets: Array | None) -> Formulation:
        """Return the formulation of a fit on all rows, whose Y may hold only these `targets`."""
        if dataset.is_wide:
            return self.build_formulation(dataset, None)
        if not self.statistics:  # the targets came in batches
            return PrimalForm.build(dataset, None)
        moments = self._get_statistics(dataset.options.dtype)
        if targets is not None:
            y, xy, yy = index_tree((moments.y, moments.xy, moments.yy), (..., targets))
            moments = moments._replace(y=y, xy=xy, yy=yy)
        cells = PrimalForm(self.dataset, self.cv_splits, moments)
        return PrimalForm(dataset, None, dataset.backend.run(_merge_cells, cells))

    def _get_statistics(self, dtype: np.dtype) -> PyTree:
        if dtype not in self.statistics:
            dataset, backend = self.dataset.replace_options(dtype=dtype), self.dataset.backend
            if dataset.is_wide:
                size = len(self.columns) * len(dataset.X) ** 2 * dtype.itemsize
                require_memory(size, "The kernels of the bands", "use fewer bands or rows")
                self.statistics[dtype] = backend.run(_compute_band_kernels, dataset, self.columns)
            else:
                self.statistics[dtype] = backend.run(accumulate_cells, dataset, self.cv_splits)
        return self.statistics[dtype]


def _merge_cells(form: PrimalForm) -> Moments:
    return index_tree(form.merge_all_rows(), None)


def _compute_band_kernels(dataset: Dataset, columns: list[Array]) -> tuple[Design, list[Array]]:
    design = build_design(dataset, dataset.get_weights())
    return design, [
        compute_kernel(design._replace(matrix=design.matrix[:, band])) for band in columns
    ]


def _combine_kernels(
    factors: Array, centre: Centre, squares: Array, kernels: list[Array], first_columns: Array
) -> tuple[Design, Array]:
    factors = factors.astype(squares.dtype)
    kernel = functools.reduce(
        operator.add, (each / factors[j] for each, j in zip(kernels, first_columns, strict=True))
    )
    return Design(None, centre, factors**0.5, squares / factors), kernel


@record
class BandedDualForm(DualForm):
    """Its design has no matrix: the unscaled one serves every candidate."""

    plain: Design = field(Role.NONE, kw_only=True)

    def rebuild(self, dataset: Dataset) -> DualForm:
        return DualForm.build(
            dataset, self.given_splits, self.predicts_own_rows, self.gram_needs_splits
        )

    def prepare_qr(self) -> DualForm:
        return self.rebuild(self.dataset)

    def combine_rows(self, dual: Float[Array, "N L T"]) -> Float[Array, "D L T"]:
        coef = DualForm.combine_rows(self.replace(design=self.plain), dual)
        coef /= self.design.scale[:, None, None] ** 2
        return coef
