"""Held-out errors and scores along a grid of alphas, for any `PathSolver`."""

from __future__ import annotations

from typing import NamedTuple

from jaxtyping import Float

from jaxfound._backend.arrays import compute_weighted_mean, invalidate_unless
from jaxfound._backend.types import Array
from jaxfound._data.batches import TargetRange
from jaxfound._selection.held_out import HeldOut
from jaxfound._selection.path_solver import PathSolver
from jaxfound._selection.scoring import (
    Scoring,
    compute_r_squared,
    needs_predictions,
    score_predictions,
)


class Curves(NamedTuple):
    fold_error: Float[Array, "K L T"]
    error: Float[Array, "L T"]
    score: Float[Array, "L T"] | None
    pseudo_score: Float[Array, "G L T"] | None
    """Jackknife pseudo-values, for a score that needs them to have a standard error."""


def compute_curves(
    solver: PathSolver, alphas: Float[Array, " L"], scoring: Scoring = None, jackknife: bool = False
) -> Curves:
    """Use the solver's closed forms where it has them, and its predictions otherwise."""

    def compute_batch(solver: PathSolver, _: TargetRange) -> Curves:
        held_out, fold_error = solver.held_out, None
        scores: tuple[Array | None, Array | None] = None, None
        backend = held_out.dataset.backend
        if scoring == "correlation" and not jackknife:
            scores = solver.compute_correlations(alphas), None
        needs_scores = needs_predictions(scoring) and scores[0] is None
        if not needs_scores:
            fold_error = solver.compute_fold_errors(alphas)

        def evaluate(some: Array) -> tuple:
            predictions, own = solver.predict_held_out(some), None
            if needs_scores:
                own = score_predictions(held_out, predictions, scoring, jackknife)
            return backend.run(_compute_fold_errors, held_out, predictions), own

        if fold_error is None:
            fold_error, computed = solver.map_alphas(evaluate, alphas)
            scores = computed or scores
        return backend.run(_pool_splits, held_out, fold_error, *scores, scoring == "r2")

    return solver.map_targets(compute_batch)


def _compute_fold_errors(held_out: HeldOut, predictions: Float[Array, "n L T"]) -> Array:
    predictions -= (held_out.take_targets() - held_out.origin[None])[:, None]
    return held_out.compute_fold_errors(predictions)


def _pool_splits(
    held_out: HeldOut, fold_error: Array, score: Array | None, pseudo: Array | None, is_r2: bool
) -> Curves:
    error = compute_weighted_mean(fold_error, held_out.compute_fold_weights())
    error = invalidate_unless(held_out.are_splits_usable(), error)
    if is_r2:
        score = compute_r_squared(error, held_out.compute_variance())
    return Curves(fold_error, error, score if score is None else score.reshape(error.shape), pseudo)
