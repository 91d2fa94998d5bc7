"""The dual form when X is the kernel itself, so that the coefficients are the dual ones."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import absolute, diagonal, invalidate_unless
from jaxfound._backend.types import Array, Scalar
from jaxfound._data.dataset import Dataset
from jaxfound._data.results import record
from jaxfound._data.splits import CVSplits
from jaxfound._errors import NumericalError
from jaxfound._linalg.design import Design
from jaxfound._linalg.dual import DualForm
from jaxfound._linalg.dual_equations import DualSpectrum, DualSplit, decompose_kernel
from jaxfound._linalg.formulation import SplitFactorizations
from jaxfound._linalg.moments.centre import find_centre

_NOISE_FACTOR = 10
"""The smallest usable alpha, in units of the kernel's eigenvalue error."""


@record
class KernelForm(DualForm):
    @classmethod
    def build(cls, dataset: Dataset, cv_splits: CVSplits | None, *flags: bool) -> DualForm:
        design = dataset.backend.run(_build_design, dataset)
        return cls(dataset, cv_splits, design, design.matrix, *flags)

    def factorize_qr(self, alphas: Array | None) -> SplitFactorizations:
        """There are no rows to factorize. At alpha 0, eigenvalues within rounding become null."""
        backend = self.dataset.backend
        factorizations, threshold = backend.run(KernelForm._truncate, self, alphas)

        def require_resolvable_alphas() -> None:
            if alphas is not None and threshold > 0:
                raise NumericalError(
                    f"min(alphas)={np.min(alphas):.3g} is below the rounding threshold "
                    f"{threshold:.3g} of kernel_matrix. Increase alphas, compute the kernel in "
                    "float64, or omit alphas."
                )

        backend.call_if_concrete(require_resolvable_alphas)
        return factorizations

    def _truncate(self, alphas: Array | None) -> tuple[SplitFactorizations, Scalar]:
        """Also return the rounding threshold if the smallest alpha is below it, and otherwise 0."""
        dataset, xp = self.dataset, self.dataset.xp
        alpha = np.inf if alphas is None else alphas.min()
        stored = dataset.options.resolution * xp.linalg.norm(self.kernel * self.roots[None] ** 2)

        def factorize(design: Design, split: DualSplit, known: object) -> DualSpectrum:
            spectrum, held_out, _ = decompose_kernel(self.kernel, split)
            noise = xp.maximum(_NOISE_FACTOR * spectrum.eigenvalue_error.max(), stored)
            kept = spectrum.values > xp.where(alpha == 0, noise, 0)
            values, error = spectrum.values * kept, spectrum.eigenvalue_error * kept
            directions = spectrum.vectors * split.roots[:, None] if split.train is None else None
            matrices = jax.tree.map(lambda matrix: matrix * kept[None], (held_out, directions))
            return DualSpectrum(spectrum._replace(values=values, eigenvalue_error=error), *matrices)

        whole, splits = self.map_splits(factorize, rebuild_design=False)
        threshold = 0.0
        for spectrum in (each.spectrum for each in (whole, splits) if each):
            noise = _NOISE_FACTOR * spectrum.eigenvalue_error.max(-1, keepdims=True)
            is_lost = (spectrum.values > 0) & (spectrum.values + alpha <= noise)
            threshold = xp.maximum(threshold, (noise * is_lost).max())
        whole = whole._replace(spectrum=invalidate_unless(threshold == 0, whole.spectrum))
        return SplitFactorizations(whole, splits), threshold

    def combine_rows(self, dual: Float[Array, "N L T"]) -> Float[Array, "N L T"]:
        return self.roots[:, None, None] * dual


def _build_design(dataset: Dataset) -> Design:
    kernel = dataset.cast(dataset.X)
    centre, squares = find_centre(kernel, dataset.get_weights())[0], absolute(diagonal(kernel))
    centre = centre if dataset.options.fit_intercept else centre.zeroed()
    return Design(kernel, centre, dataset.xp.ones_like(squares), squares)
