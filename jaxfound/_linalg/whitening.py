"""Coordinates in which the columns are centred and orthonormal, whatever their units."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import contract, matmul
from jaxfound._backend.autodiff import differentiable_if, stop_gradient
from jaxfound._backend.memory import require_memory
from jaxfound._backend.types import Array
from jaxfound._data.dataset import Dataset, Rows
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.model import LinearModel
from jaxfound._data.results import record
from jaxfound._linalg.fallbacks import Decomposition, build_formulation, factorize_with_fallback
from jaxfound._linalg.moments.centre import Centre


@record
class Whitening(LinearModel):
    """A linear map from the rows of X to r coordinates of weighted mean square 1.

    It spans the row space of X, so a fit in these coordinates has no part that the data cannot
    see. Coordinates beyond the rank are 0.
    """

    coordinates: Float[Array, "N r"]
    """The coordinates of the rows that it was made from."""

    @property
    def penalty_weights(self) -> Float[Array, " r"]:
        """‖coef‖² = Σ penalty_weightsᵢ θᵢ², for coefficients θ in these coordinates."""
        return (self.coef**2).sum(0)

    def restore(self, model: LinearModel) -> tuple[Array, Array]:
        """Return the coefficients and intercept, for X itself, of a model in these coordinates."""
        coef = model.coef
        return contract(self.coef, coef), model.intercept + contract(self.intercept, coef)


def whiten(inputs: ValidatedInputs, dtype: np.dtype) -> Whitening:
    """Concrete X is whitened in full precision, even when the rest of the fit is traced."""
    return inputs.replace(y=np.zeros((len(inputs.X), 1), dtype)).run(solve_whitening, np.zeros(1))


def solve_whitening(dataset: Dataset, no_penalty: Array) -> Whitening:
    N, D = dataset.X.shape
    require_memory(
        N * min(N, D) * dataset.options.dtype.itemsize,
        "The whitened rows",
        "use fewer rows, or ridge",
    )
    placeholder = np.broadcast_to(np.zeros((), dataset.options.dtype), (N, 1))
    dataset = dataset.replace(Y=placeholder)
    form = build_formulation(dataset.detach_tangents())
    decomposition = factorize_with_fallback(form, stop_gradient(no_penalty))
    dataset = dataset.replace(options=decomposition.dataset.options)
    return dataset.backend.run(_whiten_rows, dataset, decomposition)


def _whiten_rows(dataset: Dataset, decomposition: Decomposition) -> Whitening:
    whole = decomposition.whole
    basis = decomposition.compute_whitening() * whole.weight**0.5
    if dataset.backend.differentiable:  # the basis is constant, so it must span every direction
        has_full_rank = (whole.spectrum.values > 0).sum() == dataset.X.shape[1]
        dataset = dataset.replace(X=differentiable_if(has_full_rank, dataset.cast(dataset.X)))
    dataset = dataset.replace_options(shards=None)  # the result stays sharded like X
    coordinates = dataset.map_rows(_project_rows, dataset.get_all_rows(), None, whole.x, basis)
    return Whitening(basis, -matmul(whole.x.mean, basis), coordinates)


def _project_rows(rows: Rows, _: None, centre: Centre, basis: Array) -> Float[Array, "n r"]:
    return matmul(centre.remove(rows.X), basis)
