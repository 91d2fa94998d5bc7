"""Least squares, ridge and the ridge path."""

from __future__ import annotations

from jaxtyping import Float

from jaxfound._backend.arrays import matmul
from jaxfound._backend.memory import require_memory
from jaxfound._backend.types import Array, ArrayLike, MatrixLike, PyTree
from jaxfound._data.batches import TargetRange, select_target_entries
from jaxfound._data.dataset import Dataset
from jaxfound._data.factored import Factored
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.model import LinearModel
from jaxfound._data.results import Role, field, record
from jaxfound._data.validation import FactorsLike, as_alpha, as_grid
from jaxfound._errors import NotFiniteError
from jaxfound._linalg.fallbacks import Decomposition, build_formulation, factorize_with_fallback
from jaxfound._linalg.formulation import Formulation
from jaxfound._linalg.grid import GRID_SIZE
from jaxfound._linalg.moments.centre import Centre
from jaxfound._linalg.solve import fit_all_rows, solve_with_fallback
from jaxfound._linalg.spectrum import compute_intercept
from jaxfound._models.ridge.target_batches import TargetBatches

_MAX_DENSE_COEFFICIENTS = 2**30
"""Beyond this many, a wide fit keeps them as two factors if those are smaller."""


@record
class RidgePath(LinearModel):
    """A ridge fit for each of L alphas.

    Attributes:
        coef: Shape (L, D), or (L, D, T) for T targets.
        intercept: Shape (L,), or (L, T).
        alphas: Shape (L,), in the order given.
        degrees_of_freedom: Σ s²/(s² + α) over the singular values s, without the intercept.
    """

    alphas: Float[Array, " L"] = field(Role.PENALTY | Role.SHARED)
    degrees_of_freedom: Float[Array, " L"] = field(Role.SHARED)

    def predict(self, X: MatrixLike) -> Float[Array, "L N *T"]:
        """The predictions of every fit on the path."""
        self._require_unbatched()
        coef = self._by_column
        fitted = self._multiply(X, coef.reshape(len(coef), -1)).reshape(-1, *coef.shape[1:])
        return fitted.swapaxes(0, 1) + self.intercept[:, None]

    @property
    def _by_column(self) -> Array:
        return self.coef.swapaxes(0, 1)


def least_squares(
    X: MatrixLike,
    y: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
) -> LinearModel:
    """Minimise Σ wₙ (yₙ − intercept − xₙ·coef)².

    If columns are linearly dependent, the result has the coefficients of least norm. The
    arguments are those of `ridge`.
    """
    return ridge(X, y, 0.0, sample_weight=sample_weight, fit_intercept=fit_intercept)


def ridge(
    X: MatrixLike,
    y: ArrayLike,
    alpha: ArrayLike,
    *,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    penalty_factor: FactorsLike | None = None,
) -> LinearModel:
    """Minimise Σ wₙ (yₙ − intercept − xₙ·coef)² + alpha Σ penalty_factorⱼ coefⱼ².

    Args:
        X: Shape (N, D).
        y: Shape (N,), or (N, T) for T targets.
        alpha: The penalty, 0 or more: one number, or one per target.
        sample_weight: Shape (N,). Weight 0 deletes a row and weight 3 is three copies of it.
        fit_intercept: Whether to fit an intercept. It is never penalised.
        standardize: Whether to penalise the coefficients of columns scaled to unit variance.
            The result is in the units of X either way.
        penalty_factor: Shape (D,), or a dict by column name; 1 by default. A column with 0 is not
            penalised.
    """
    inputs = ValidatedInputs.validate(
        X, y, sample_weight, fit_intercept, standardize, penalty_factor
    )
    return inputs.run(_solve_ridge, as_alpha(alpha, inputs.y, inputs.target_names).reshape(-1))


def ridge_path(
    X: MatrixLike,
    y: ArrayLike,
    alphas: ArrayLike | None = None,
    *,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
    standardize: bool = False,
    penalty_factor: FactorsLike | None = None,
) -> RidgePath:
    """`ridge` for each of `alphas`, from one decomposition.

    By default the alphas are a grid that spans the spectrum of X. The other arguments are those
    of `ridge`.
    """
    inputs = ValidatedInputs.validate(
        X, y, sample_weight, fit_intercept, standardize, penalty_factor
    )
    return inputs.run(_solve_path, as_grid(alphas))


def _solve_ridge(dataset: Dataset, alpha: Float[Array, " #T"]) -> LinearModel:
    return solve_ridge(dataset, alpha)[0]


def solve_ridge(dataset: Dataset, alpha: Float[Array, " #T"]) -> tuple[LinearModel, Formulation]:
    """Return the model, and the formulation that gave it."""
    require_coefficient_memory(dataset)
    N, D = dataset.X.shape
    batches = TargetBatches.plan(dataset, 6 * (D + N * dataset.is_wide), False)
    form = build_formulation(batches.select_first(dataset))
    if len(alpha) == 1 and not (batches.are_several or _stays_factored(dataset)):
        fit, form = solve_with_fallback(form, alpha)
        return LinearModel(fit.coef, fit.intercept), form
    decomposition = factorize_with_fallback(form, alpha)
    return LinearModel(*fit_each_target(decomposition, batches, alpha)), decomposition.form


def _stays_factored(dataset: Dataset) -> bool:
    (N, D), T = dataset.X.shape, dataset.Y.shape[1]
    is_huge = dataset.is_wide and max(_MAX_DENSE_COEFFICIENTS, 2 * N * (D + T)) < D * T
    return is_huge and not dataset.options.free and dataset.backend.get_batch_bytes() is not None


def require_coefficient_memory(dataset: Dataset) -> None:
    (N, D), T = dataset.X.shape, dataset.Y.shape[1]
    count, remedy = D * T, "fit some of the targets at a time"
    if _stays_factored(dataset):
        count, remedy = N * (D + T), "pass X @ X.T to kernel_ridge_cv"
    if not dataset.options.shards:
        require_memory(
            count * dataset.options.dtype.itemsize, "The coefficients", remedy, share=0.8
        )


def fit_each_target(
    first: Decomposition, batches: TargetBatches, alpha: Float[Array, " #T"]
) -> tuple[PyTree, Array]:
    """Return the coefficients (an array or `Factored`) and intercepts of all target batches."""
    backend, left = first.dataset.backend, None
    if _stays_factored(first.dataset.replace(Y=batches.Y)):
        left, centre = backend.run(_compute_left_factor, first)

    def fit_batch(batch: Decomposition, targets: TargetRange) -> tuple[Array, Array]:
        own = select_target_entries(backend, alpha, targets)
        if left is None:
            return fit_all_rows(batch, own, per_target=True)
        if batch.dataset.options.dtype != first.dataset.options.dtype:  # so its basis differs
            raise NotFiniteError
        return backend.run(_compute_right_factor, batch, centre, own)

    coef, intercept = batches.map(fit_batch, first)
    return coef if left is None else Factored(left, coef), intercept


def _compute_left_factor(decomposition: Decomposition) -> tuple[Float[Array, "D r"], Centre]:
    dataset, whole = decomposition.dataset, decomposition.whole
    identity = dataset.xp.eye(len(dataset.X), dtype=dataset.options.dtype)
    left = decomposition.form.compute_coefficients(whole, identity[:, None])[:, 0]
    return left, Centre(*(matmul(part, left) for part in whole.x))


def _compute_right_factor(
    batch: Decomposition, centre: Centre, alpha: Array
) -> tuple[Array, Array]:
    right = batch.whole.spectrum.solve(batch.dataset.cast(alpha)[None])[:, 0]
    return right, compute_intercept(centre, batch.whole.y, right)


def _solve_path(dataset: Dataset, alphas: Float[Array, " L"] | None) -> RidgePath:
    count = GRID_SIZE if alphas is None else len(alphas)
    size = count * dataset.X.shape[1] * dataset.Y.shape[1] * dataset.options.dtype.itemsize
    require_memory(
        size, f"The coefficients of {count} fits", "use fewer alphas or targets at a time"
    )
    return compute_path(factorize_with_fallback(build_formulation(dataset), alphas), alphas)


def compute_path(decomposition: Decomposition, alphas: Float[Array, " L"] | None) -> RidgePath:
    return RidgePath(
        *fit_all_rows(decomposition, decomposition.alphas),
        decomposition.alphas if alphas is None else alphas,
        decomposition.dataset.backend.run(Decomposition.compute_degrees_of_freedom, decomposition),
    )
