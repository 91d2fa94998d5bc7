"""Choose a penalty by cross-validation and refit, for any model that has a `PathSolver`."""

from __future__ import annotations

from typing import NamedTuple

import jax
from jaxtyping import Float, Int

from jaxfound._backend.types import Array, ArrayLike
from jaxfound._data.batches import TargetRange, select_target_entries
from jaxfound._data.dataset import Dataset
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.splits import CVSplits
from jaxfound._data.validation import as_grid
from jaxfound._selection.curves import Curves, compute_curves
from jaxfound._selection.grid_edges import warn_at_edge
from jaxfound._selection.held_out import HeldOut, compute_standard_error
from jaxfound._selection.parse_splits import CVLike, parse_splits
from jaxfound._selection.path_solver import CVConfig, CVResult, PathSolver, PathSummary
from jaxfound._selection.rules import choose_index


class Selection(NamedTuple):
    grid_index: Int[Array, " #T"]
    alpha: Float[Array, " #T"]
    """As the caller gave it."""
    reported_alpha: Float[Array, "*T"]
    standard_error: Float[Array, "L T"]


def run_cv[Result: CVResult](
    solver_type: type[PathSolver[Result]],
    inputs: ValidatedInputs,
    alphas: ArrayLike | None,
    cv: CVLike,
    groups: ArrayLike | None,
    key: jax.Array | None,
    config: CVConfig,
) -> Result:
    """The body of a public function such as `ridge_cv`."""
    cv_splits = parse_splits(cv, inputs, groups, key)
    config.require_enough_splits(cv_splits)
    return inputs.run(solve_cv, as_grid(alphas), solver_type, cv_splits, config)


def solve_cv[Result: CVResult](
    dataset: Dataset,
    alphas: Array | None,
    solver_type: type[PathSolver[Result]],
    cv_splits: CVSplits | None,
    config: CVConfig,
) -> Result:
    return select_and_refit(
        solver_type.init_state(dataset, cv_splits, alphas, config), alphas, config
    )


def select_alpha(
    solver: PathSolver, alphas: Array | None, config: CVConfig
) -> tuple[Curves, Selection, PathSummary | None]:
    """Score the grid and apply the rule. `alphas` is the caller's grid, or None."""
    grid, backend = solver.make_grid(), solver.held_out.dataset.backend
    curves = compute_curves(solver, grid, config.scoring, jackknife=config.rule == "one_se")
    given = grid if alphas is None else alphas
    selection = backend.run(_select, solver.held_out, curves, given, config.per_target, config.rule)
    summary = solver.summarize_path()
    if config.warn and alphas is not None and summary is not None:
        backend.call_if_concrete(lambda: warn_at_edge(solver, summary, curves, config))
    return curves, selection, summary


def _select(
    held_out: HeldOut, curves: Curves, alphas: Array, per_target: bool, rule: str
) -> Selection:
    index = choose_index(held_out, curves, alphas, per_target, rule)
    alpha, weights = alphas[index], held_out.compute_fold_weights()
    standard_error = compute_standard_error(curves.fold_error, weights, curves.error)
    return Selection(index, alpha, alpha if per_target else alpha[0], standard_error)


def select_and_refit[Result: CVResult](
    solver: PathSolver[Result], alphas: Array | None, config: CVConfig
) -> Result:
    curves, selection, summary = select_alpha(solver, alphas, config)

    def predict_batch(batch: PathSolver, targets: TargetRange) -> Array:
        backend = batch.held_out.dataset.backend
        predictions = batch.predict_chosen(
            select_target_entries(backend, selection.grid_index, targets)
        )
        return backend.run(HeldOut.average_by_row, batch.held_out, predictions)

    return solver.result_type(
        *solver.refit_model(selection.alpha),
        alpha=selection.reported_alpha,
        alphas=solver.make_grid() if alphas is None else alphas,
        error=curves.error,
        fold_error=curves.fold_error,
        standard_error=selection.standard_error,
        degrees_of_freedom=summary and summary.degrees_of_freedom,
        score=curves.score,
        predictions=solver.map_targets(predict_batch) if config.return_predictions else None,
    )
