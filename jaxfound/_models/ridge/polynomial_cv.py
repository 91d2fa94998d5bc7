"""Choose a polynomial's degree and its ridge penalty together."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

import jax
import numpy as np
from jaxtyping import Float, Int

from jaxfound._backend.arrays import get_namespace, index_tree, stack_trees
from jaxfound._backend.types import Array, ArrayLike, MatrixLike
from jaxfound._backend.values import if_concrete
from jaxfound._data.folds import require_count
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.model import LinearModel
from jaxfound._data.results import record
from jaxfound._data.validation import as_grid
from jaxfound._linalg.grid import GRID_SIZE
from jaxfound._models.ridge.path_solver import RidgeCVResult, RidgeSolver
from jaxfound._selection.driver import solve_cv
from jaxfound._selection.parse_splits import CVLike, parse_splits
from jaxfound._selection.path_solver import CVConfig
from jaxfound.features import Polynomial, polynomial
from jaxfound.features._basis import as_columns


@record
class PolynomialCVResult(LinearModel):
    """The polynomial refitted on all rows, and the errors of G degrees and L alphas.

    `coef` belongs to the features of `basis`, and `predict` takes the raw inputs. A 2-D y adds a
    last axis of targets to `coef`, `intercept` and the errors.

    Attributes:
        basis: The features, with their `names`.
        degree: The chosen degree.
        alpha: The chosen penalty.
        degrees: (G,), in the order given.
        alphas: (L,), in the order given.
        error: (G, L). The weighted mean squared error, pooled over all held-out rows.
        fold_error: (K, G, L). The same for each split.
        standard_error: (G, L). That of `error`.
    """

    basis: Polynomial
    degree: Int[Array, ""]
    alpha: Float[Array, ""]
    degrees: Int[Array, " G"]
    alphas: Float[Array, " L"]
    error: Float[Array, "G L *T"]
    fold_error: Float[Array, "K G L *T"]
    standard_error: Float[Array, "G L *T"]

    @property
    def named_coef(self) -> dict[Hashable, Array]:
        return dict(zip(self.basis.names, self.coef, strict=True))

    def features(self, X: MatrixLike, count: int) -> Array:
        return self.basis.transform(X)


def polynomial_ridge_cv(
    X: MatrixLike,
    y: ArrayLike,
    degrees: ArrayLike,
    alphas: ArrayLike | None = None,
    *,
    interactions: bool = True,
    cv: CVLike = 5,
    groups: ArrayLike | None = None,
    key: jax.Array | None = None,
    sample_weight: ArrayLike | None = None,
) -> PolynomialCVResult:
    """`ridge_cv` on `features.polynomial` of each of `degrees`, all on the same splits.

    The pair with the least squared error wins. X may have shape (N,). The basis takes each input's
    range from all rows of X, and never sees y. The other arguments are those of `ridge_cv`.
    """
    raw, bases, expanded = make_nested_bases(X, y, degrees, interactions, sample_weight)
    degrees, grid = [basis.degree for basis in bases], as_grid(alphas)
    cv_splits, highest = parse_splits(cv, raw, groups, key), int(np.argmax(degrees))

    def fit(g: int, grid: Array | None, warn: bool = False) -> RidgeCVResult:
        return expanded[g].run(solve_cv, grid, RidgeSolver, cv_splits, CVConfig(warn=warn))

    # The default grid of the largest basis serves the smaller ones, unless it is wide.
    largest, top = bases[highest], fit(highest, grid)
    rows = if_concrete(
        lambda weights: weights is not None and np.count_nonzero(weights), raw.weights
    ) or len(raw.X)
    tall = [g for g, basis in enumerate(bases) if basis.size < rows - 1]
    if grid is None and tall and highest not in tall:
        # Only a basis that leaves residuals shows how little noise there is.
        low, xp = fit(max(tall, key=degrees.__getitem__), None).alphas[0], get_namespace(top.alphas)
        top = fit(highest, xp.geomspace(xp.minimum(low, top.alphas[0]), top.alphas[-1], GRID_SIZE))
    fits = [top if b.size == largest.size else fit(g, top.alphas) for g, b in enumerate(bases)]
    curves = stack_trees([(each.error, each.fold_error, each.standard_error) for each in fits])
    xp, order = get_namespace(top.error), np.argsort(degrees, kind="stable")
    least = curves[0].reshape(len(degrees), len(top.alphas), -1).mean(2).min(1)
    best = xp.asarray(order)[least[order].argmin()]  # of equal degrees the lowest

    if (
        if_concrete(int, best) is None
    ):  # shapes cannot depend on the choice, so pad the coefficients with zeros
        padded = [
            (xp.zeros_like(top.coef).at[: len(f.coef)].set(f.coef), f.intercept, f.alpha)
            for f in fits
        ]
        basis, (coef, intercept, alpha) = largest, index_tree(stack_trees(padded), best)
    else:
        basis, chosen = bases[best], fits[best]
        if grid is not None and chosen.alpha in (top.alphas.min(), top.alphas.max()):
            fit(best, grid, warn=True)
        coef, intercept, alpha = chosen.coef, chosen.intercept, chosen.alpha
    listed = xp.asarray(degrees)
    errors = curves[0], curves[1].swapaxes(0, 1), curves[2]
    return PolynomialCVResult(
        coef,
        intercept,
        basis,
        listed[best],
        alpha,
        listed,
        top.alphas,
        *errors,
        target_names=raw.target_names,
    )


def make_nested_bases(
    X: MatrixLike,
    y: ArrayLike,
    degrees: ArrayLike,
    interactions: bool,
    sample_weight: ArrayLike | None,
) -> tuple[ValidatedInputs, list[Polynomial], list[ValidatedInputs]]:
    """Return the raw inputs, and for each degree its basis and the inputs with its features."""
    degrees = np.ravel(degrees).tolist()
    require_count(len(degrees), "The number of degrees", 1)
    for degree in degrees:
        require_count(degree, "Each of degrees", 1)
    X = as_columns(X, 1)
    largest = polynomial(X, max(degrees), interactions=interactions, sample_weight=sample_weight)
    raw = ValidatedInputs.validate(X, y, sample_weight)
    features = largest.transform(raw.replace_zero_weight_rows().X)
    bases = [dataclasses.replace(largest, degree=degree) for degree in degrees]
    expanded = [raw.replace(X=features[:, : b.size], names=None) for b in bases]
    return raw, bases, expanded
