"""Rank, conditioning and collinearity of a design."""

from __future__ import annotations

__lazy_modules__ = ["scipy.sparse"]

import dataclasses
from collections.abc import Hashable

import jax
import numpy as np
from jaxtyping import Float, Int
from scipy.sparse import coo_array, csgraph

from jaxfound._assessment.identification import NullSpace
from jaxfound._assessment.tables import make_printable
from jaxfound._backend.arrays import divide, get_namespace
from jaxfound._backend.types import Array, ArrayLike, MatrixLike, Names, Scalar
from jaxfound._backend.values import require_concrete
from jaxfound._data.blockwise import Blockwise
from jaxfound._data.dataset import Dataset
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.results import record, static
from jaxfound._data.validation import as_alpha, as_between, as_features
from jaxfound._linalg.dual import DualForm
from jaxfound._linalg.fallbacks import Decomposition, build_formulation, factorize_with_fallback

_PARTNER_CORRELATION = 0.3
"""Two inflated columns are in one set if they correlate this much, given all the others.
Any other column must explain half of what is left of one."""


@record
class Diagnosis:
    """What a design allows. `print` it for a summary. Columns go by name, or else by number.

    Attributes:
        rank: Of the centred columns, each judged in its own units. The intercept adds one.
        singular_values: Of the centred, weighted design, largest first, and 0 beyond the rank.
        condition_number: s_max / s_min; infinite if the columns are dependent.
        gram_condition_number: Its square, which is that of XᵀX.
        penalised_condition_number: (s_max² + alpha) / (s_min² + alpha), that of XᵀX + alpha I.
        largest_stable_step: `gradient_descent` on X as given converges below this learning rate.
        variance_inflation: (D,). 1 / (1 − R²) of each column on the others. NaN for wide data.
        constant_columns: The columns with one value; without an intercept, those that are all 0.
        collinear_columns: Sets of columns that nearly reproduce each other.
    """

    rank: Int[Scalar, ""]
    singular_values: Float[Array, " r"]
    condition_number: Float[Scalar, ""]
    gram_condition_number: Float[Scalar, ""]
    penalised_condition_number: Float[Scalar, ""]
    largest_stable_step: Float[Scalar, ""]
    variance_inflation: Float[Array, " D"]
    constant_columns: tuple[Hashable, ...] = static()
    collinear_columns: tuple[tuple[Hashable, ...], ...] = static()

    def __str__(self) -> str:
        def listed(columns: tuple) -> str:
            return ", ".join(map(make_printable, columns)) or "none"

        lines = [
            ("rank", f"{self.rank} of {len(self.variance_inflation)} columns"),
            ("singular values", f"{self.singular_values[0]:.4g} to {self.singular_values[-1]:.4g}"),
            ("condition number", f"{self.condition_number:.4g}"),
            ("  of the Gram matrix", f"{self.gram_condition_number:.4g}"),
            ("  with the penalty", f"{self.penalised_condition_number:.4g}"),
            ("largest stable step", f"{self.largest_stable_step:.4g}"),
            ("constant columns", listed(self.constant_columns)),
            *(("nearly collinear", listed(each)) for each in self.collinear_columns or [()]),
        ]
        return "\n".join(f"{title:22}{value}" for title, value in lines)


def diagnose(
    X: MatrixLike,
    alpha: ArrayLike = 0.0,
    *,
    inflation: float = 10.0,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
) -> Diagnosis:
    """Check a design before fitting it.

    Args:
        alpha: The penalty for `penalised_condition_number` and `largest_stable_step`.
        inflation: A column is nearly collinear when its variance inflation is above this. Wide data
            are always dependent, so there only the inflation by a single other column counts.
    """
    message = "The values of X decide which columns are named; call diagnose outside jit."
    require_concrete(message, X, alpha, sample_weight, inflation)
    placeholder = np.zeros((len(as_features(X)), 1), np.float32)
    inputs = ValidatedInputs.validate(X, placeholder, sample_weight, fit_intercept)
    kept = inputs.drop_zero_weight_rows()
    if not isinstance(inputs.X, Blockwise) or len(kept.X) <= inputs.X.shape[1] + 1:
        kept = kept.replace(X=np.asarray(kept.X))
    settings = float(as_alpha(alpha, placeholder)), float(as_between(inflation, "inflation", 1))
    result = kept.run(_diagnose, np.zeros(1), *settings, inputs.names)
    result = dataclasses.replace(result, rank=np.asarray(result.rank, np.int32))
    return jax.tree.map(lambda leaf: get_namespace(inputs.X).asarray(leaf)[()], result)


def _diagnose(dataset: Dataset, zero: Array, alpha: float, limit: float, names: Names) -> Diagnosis:
    decomposition, D = factorize_with_fallback(build_formulation(dataset), zero), dataset.X.shape[1]
    standardised = build_formulation(decomposition.dataset.replace_options(standardize=True))
    if isinstance(standardised, DualForm):
        columns = standardised.roots[:, None] * standardised.design.matrix
        inflation, sets = (
            dataset.cast(np.full(D, np.nan)),
            _link_columns(columns, (1 - 1 / limit) ** 0.5),
        )
    else:
        inflation, sets = _find_collinear_sets(factorize_with_fallback(standardised, zero), limit)

    squares = np.sort(np.asarray(decomposition.whole.spectrum.values, np.float64))[::-1][:D]
    least = squares[-1] if len(squares) == D else 0

    def condition(alpha: float) -> Scalar:
        return (squares[0] + alpha) / (least + alpha) if least + alpha > 0 else np.float64("inf")

    def named(chosen: Array) -> tuple[Hashable, ...]:
        return tuple(names[j] if names else j for j in np.flatnonzero(chosen).tolist())

    listed = (np.bincount(sets)[sets] > 1) | (inflation > limit) & (decomposition.whole.xx > 0)
    return Diagnosis(
        rank=(squares > 0).sum(),
        singular_values=squares**0.5,
        condition_number=condition(0) ** 0.5,
        gram_condition_number=condition(0),
        penalised_condition_number=condition(alpha),
        largest_stable_step=2 / _compute_max_curvature(decomposition, alpha),
        variance_inflation=inflation,
        constant_columns=named(decomposition.whole.xx == 0),
        collinear_columns=tuple(named(sets == k) for k in np.unique(sets[listed])),
    )


def _compute_max_curvature(decomposition: Decomposition, alpha: float) -> Scalar:
    """Of the loss on uncentred X: a diagonal matrix plus one of rank 1, in the right basis."""
    whole, level = decomposition.whole, float(decomposition.dataset.options.fit_intercept)
    values, mean = whole.spectrum.values, whole.x.mean
    along = mean @ decomposition.compute_whitening() * values**0.5
    across = max(mean @ mean - along @ along, 0) ** 0.5
    lifted = np.r_[along, across, level]
    hessian = np.diag(np.r_[values + alpha, alpha, 0] / whole.weight) + np.outer(lifted, lifted)
    return np.linalg.eigvalsh(hessian)[-1]


def _find_collinear_sets(decomposition: Decomposition, limit: float) -> tuple[Array, Array]:
    """Return the variance inflation of each column, and a label that the columns of a set share."""
    whole, null = decomposition.whole, NullSpace.find(decomposition)
    values, vectors = whole.spectrum.values, whole.spectrum.vectors
    inflation = np.where(null.identified, whole.xx * (vectors**2 @ divide(1, values)), np.inf)
    inflated = (inflation > limit) & (whole.xx > 0)
    # The cosines between the columns of this root of the inverse are partial correlations.
    inverse_root = (divide(vectors, values**0.5) + 1e12 * null.vectors).T * (whole.xx > 0)
    sets = _link_columns(inverse_root * inflated, _PARTNER_CORRELATION)
    sets = _link_columns(inverse_root, 0.5**0.5, sets, inflated)
    sets = _link_columns(vectors.T * values[:, None] ** 0.5, (1 - 1 / limit) ** 0.5, sets)
    alone = inflated & (np.bincount(sets)[sets] == 1)
    # What remains is reproduced by many columns together, and by none of them in particular.
    sets[alone] = sets[alone][:1]
    return inflation, sets


def _link_columns(
    columns: Array, cosine: float, sets: Array | None = None, anchors: Array | bool = True
) -> Int[Array, " D"]:
    """Labels that merge those of `sets` wherever a column is this well aligned with an anchor."""
    D, columns = columns.shape[1], divide(columns, np.linalg.norm(columns, axis=0))
    sets, anchors = np.arange(D) if sets is None else sets, np.flatnonzero(np.ones(D) * anchors)
    for some in np.array_split(anchors, 1 + len(anchors) * D // 2**22):
        i, j = np.nonzero(abs(columns[:, some].T @ columns) > cosine)
        links = coo_array((np.ones(len(i), bool), (sets[some[i]], sets[j])), (D, D))
        sets = csgraph.connected_components(links, directed=False)[1][sets]
    return sets
