"""Training and validation error against the penalty, the degree or the amount of data."""

from __future__ import annotations

import jax
import numpy as np
from jaxtyping import Float, Int, Real

from jaxfound._assessment.refits import make_refit_batches, refit_path, scale_weights
from jaxfound._assessment.shared_moments import PartitionMoments
from jaxfound._backend.arrays import compute_weighted_mean, divide, get_namespace, stack_trees
from jaxfound._backend.types import Array, ArrayLike, MatrixLike
from jaxfound._backend.values import if_concrete
from jaxfound._data.dataset import Dataset
from jaxfound._data.folds import shuffle_indices
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.results import Role, field, record, static
from jaxfound._data.splits import CVSplits, RowSets
from jaxfound._data.validation import as_grid, as_numbers
from jaxfound._errors import InputError
from jaxfound._linalg.fallbacks import build_formulation, factorize_with_fallback
from jaxfound._models.ridge.polynomial_cv import make_nested_bases
from jaxfound._selection.held_out import compute_standard_error
from jaxfound._selection.parse_splits import CVLike, is_count, parse_explicit_splits


@record
class Curve:
    """Weighted mean squared errors at each of P points. A 2-D y adds a last axis of targets.

    Attributes:
        axis: What varies: "alpha", "degree" or "n_rows".
        values: (P,). Its values, in the order given.
        train_error: (P,). Pooled over the training rows of all splits.
        error: (P,). Pooled over the held-out rows of all splits.
        standard_error: (P,). That of `error`, from its spread over splits; NaN for one split.
    """

    axis: str = static()
    values: Real[Array, " P"]
    train_error: Float[Array, "P *T"]
    error: Float[Array, "P *T"]
    standard_error: Float[Array, "P *T"]


@record
class _Errors:
    """For each training size and alpha, with the alphas varying fastest."""

    alphas: Float[Array, " L"] = field(Role.PENALTY | Role.SHARED)
    train_error: Float[Array, "P T"]
    error: Float[Array, "P T"] = field(Role.FINITE)
    standard_error: Float[Array, "P T"]

    def to_curve(self, axis: str, values: Array) -> Curve:
        values = get_namespace(self.error).asarray(values)
        return Curve(axis, values, self.train_error, self.error, self.standard_error)


def validation_curve(
    X: MatrixLike,
    y: ArrayLike,
    alphas: ArrayLike | None = None,
    *,
    cv: CVLike = 5,
    groups: ArrayLike | None = None,
    key: jax.Array | None = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
    standardize: bool = False,
) -> Curve:
    """The errors of `ridge` for each of `alphas`. The arguments are those of `ridge_cv`."""
    inputs = ValidatedInputs.validate(X, y, sample_weight, fit_intercept, standardize)
    cv_splits = parse_explicit_splits(cv, inputs, groups, key)
    errors = inputs.replace_zero_weight_rows().run(_solve, as_grid(alphas), cv_splits, None)
    return errors.to_curve("alpha", errors.alphas)


def degree_curve(
    X: MatrixLike,
    y: ArrayLike,
    degrees: ArrayLike,
    alpha: ArrayLike = 0.0,
    *,
    interactions: bool = True,
    cv: CVLike = 5,
    groups: ArrayLike | None = None,
    key: jax.Array | None = None,
    sample_weight: ArrayLike | None = None,
) -> Curve:
    """The errors of `ridge` on polynomials of each of `degrees`.

    The other arguments are those of `polynomial_ridge_cv`.
    """
    raw, bases, expanded = make_nested_bases(X, y, degrees, interactions, sample_weight)
    grid, cv_splits = _as_single_alpha(alpha), parse_explicit_splits(cv, raw, groups, key)
    each = stack_trees(
        [
            inputs.replace_zero_weight_rows().run(_solve, grid, cv_splits, None)
            for inputs in expanded
        ]
    )
    errors = jax.tree.map(lambda leaf: leaf[:, 0], each)
    return errors.to_curve("degree", np.array([basis.degree for basis in bases]))


def learning_curve(
    X: MatrixLike,
    y: ArrayLike,
    alpha: ArrayLike = 0.0,
    sizes: ArrayLike | None = None,
    *,
    cv: CVLike = 5,
    groups: ArrayLike | None = None,
    key: jax.Array | None = None,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
    standardize: bool = False,
) -> Curve:
    """The errors of `ridge` when it gets only some of each split's training rows.

    Args:
        sizes: Numbers of rows, or fractions of the smallest training set. By default ten, from a
            tenth of it to all. Rows of weight 0 do not count.
        key: Shuffles the folds, and the order in which rows are added. Without it, a size takes the
            first rows.

    The other arguments are those of `ridge_cv`.
    """
    inputs = ValidatedInputs.validate(X, y, sample_weight, fit_intercept, standardize)
    cv_splits = parse_explicit_splits(cv, inputs, groups, key if is_count(cv) else None)
    sizes = _as_sizes(sizes, _count_smallest_training_set(cv_splits, inputs.weights))
    order = shuffle_indices(len(inputs.X), key if key is None else jax.random.fold_in(key, 1))
    return (
        inputs.replace_zero_weight_rows()
        .run(_solve, _as_single_alpha(alpha), cv_splits, (order, sizes))
        .to_curve("n_rows", sizes)
    )


def _as_single_alpha(alpha: ArrayLike) -> Array | None:
    if np.size(alpha) != 1 or alpha is None:
        raise InputError("alpha must be one number here; for a grid use validation_curve.")
    return as_grid(alpha)


def _count_smallest_training_set(cv_splits: CVSplits, weights: Array | None) -> int:
    cv_splits.require_known_sizes("learning_curve")

    def count_weighted(weights: Array, cells: RowSets) -> np.ndarray:
        return np.bincount(cells.get_set_indices(), weights[cells.index] > 0)

    counts = None if weights is None else if_concrete(count_weighted, weights, cv_splits.cells)
    counts = np.array(cv_splits.cells.sizes) if counts is None else counts
    K = cv_splits.split_count
    return int((counts.sum() - counts[:K] if cv_splits.is_partition else counts[K:-1]).min())


def _as_sizes(sizes: ArrayLike | None, max_size: int) -> Int[np.ndarray, " P"]:
    given = np.ravel(as_numbers(np.linspace(0.1, 1, 10) if sizes is None else sizes, "sizes"))
    fractions = given.dtype.kind == "f" and (given <= 1).all()
    rows = np.ceil(np.round(given * max_size, 9)) if fractions else given
    if not rows.size or not ((rows >= 1) & (rows <= max_size) & (rows % 1 == 0)).all():
        raise InputError(
            f"sizes must be fractions up to 1, or whole numbers from 1 to {max_size}, which is the "
            f"size of the smallest training set, not {sizes!r}."
        )
    return (np.unique(rows) if sizes is None else rows).astype(int)


def _solve(
    dataset: Dataset, alphas: Array | None, cv_splits: CVSplits, growth: tuple[Array, Array] | None
) -> _Errors:
    decomposition = factorize_with_fallback(build_formulation(dataset), alphas)
    dataset, xp = decomposition.dataset, decomposition.dataset.xp
    K, S = cv_splits.split_count, 1 if growth is None else len(growth[1])
    ranks = growth and xp.argsort(growth[0])

    def count_row_uses(numbers: Array) -> tuple[Array, Array]:
        train, test = cv_splits.count_row_uses(numbers // S % K, len(dataset.X))
        if growth is not None:
            if dataset.weights is not None:
                train = train * (dataset.get_weights()[None] > 0)
            earlier = xp.cumsum(train[:, growth[0]], axis=1)[:, ranks] - train
            train = xp.clip(growth[1][numbers % S, None] - earlier, 0, train)
        return train, test

    numbers, atoms = make_refit_batches(dataset, len(decomposition.alphas), K * S), None
    if cv_splits.is_partition and not dataset.is_wide and numbers.shape[1] == 1:
        labels = (train[0] + 2 * test[0] for train, test in map(count_row_uses, numbers))
        atoms = dataset.backend.call_if_concrete(lambda: PartitionMoments.build(dataset, labels))

    def evaluate_batch(numbers: Array) -> list:
        sets = [scale_weights(dataset, times) for times in count_row_uses(numbers)]
        fits = refit_path(decomposition, sets[0], atoms)
        return [(fits.sum_squared_errors(dataset, w, atoms), w.sum(1)) for w in sets]

    def by_split(parts: Array) -> Array:
        return parts.reshape(-1, *parts.shape[2:])[: K * S].reshape(K, S, *parts.shape[2:])

    train, test = jax.tree.map(by_split, dataset.backend.map(evaluate_batch, numbers))
    folds, weights = divide(test[0], test[1][..., None, None]), test[1][:, 0]
    error = compute_weighted_mean(folds, weights)
    curves = (
        train[0].sum(0) / train[1].sum(0)[:, None, None],
        error,
        compute_standard_error(folds, weights, error),
    )
    grid = decomposition.alphas if alphas is None else alphas
    return _Errors(grid, *(curve.reshape(-1, curve.shape[-1]) for curve in curves))
