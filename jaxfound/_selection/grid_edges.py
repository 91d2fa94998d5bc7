"""Warn when the caller's grid of alphas ends before the best one."""

from __future__ import annotations

import numpy as np
from jaxtyping import Bool, Float

from jaxfound._backend.concrete import read_tree
from jaxfound._backend.values import place_like, transfer_to_host
from jaxfound._errors import GridEdgeWarning, warn
from jaxfound._selection.curves import Curves, compute_curves
from jaxfound._selection.path_solver import CVConfig, PathSolver, PathSummary
from jaxfound._selection.rules import compute_losses

MATERIAL_GAIN = 0.01
_PROBED_TARGET_COUNT, _PROBED_ALPHA_COUNT = 256, 8


def warn_at_edge(
    solver: PathSolver, summary: PathSummary, curves: Curves, config: CVConfig
) -> None:
    """Warn if the best alpha is at an end of the grid and one beyond it is materially better."""
    dataset, alphas = solver.held_out.dataset, transfer_to_host(solver.make_grid())
    distinct, indices = np.unique(alphas, return_index=True)
    if len(distinct) < 2:
        return
    loss = _read_losses(curves, config)
    least, low, high = loss.min(0), float(distinct[0]), float(distinct[-1])
    # R² near 1 changes little while the error it stands for halves.
    gain = MATERIAL_GAIN * abs(least + (config.scoring == "r2"))
    at_low, at_high = loss[indices[0]] == least, loss[indices[-1]] == least
    freedom, *limits = read_tree(summary)
    smallest, largest, floor = map(float, limits)

    # A probe costs a sweep, so first exclude the edges where nothing can be gained.
    is_steep = loss[indices[1]] - least > gain * min(1, np.log10(distinct[1] / low))
    if low > 2 * floor and (at_low & (is_steep | (low > smallest / 100))).any():
        ends = low / 2, max(floor, min(low, smallest) / 100)
        _probe_edge(solver, config, "smallest", ends, at_low, least - gain)
    row_count = (
        len(dataset.X) if dataset.weights is None else np.count_nonzero(read_tree(dataset.weights))
    )
    if at_high.any() and np.min(freedom) > MATERIAL_GAIN / 4 * row_count:
        _probe_edge(
            solver, config, "largest", (high * 2, max(high, largest) * 100), at_high, least - gain
        )


def _read_losses(curves: Curves, config: CVConfig) -> Float[np.ndarray, "L #T"]:
    return np.asarray(compute_losses(*read_tree((curves.error, curves.score)), config.per_target))


def _probe_edge(
    solver: PathSolver,
    config: CVConfig,
    edge: str,
    ends: tuple[float, float],
    at_edge: Bool[np.ndarray, " #T"],
    threshold: Float[np.ndarray, " #T"],
) -> None:
    """Warn if an alpha between `ends` has a loss below `threshold` for a target `at_edge`."""
    count, qualifier, dataset = len(at_edge), "", solver.held_out.dataset
    size = dataset.backend.get_padded_size(_PROBED_ALPHA_COUNT, len(solver.make_grid()))
    beyond = np.resize(np.geomspace(*ends, _PROBED_ALPHA_COUNT), size)
    if count > _PROBED_TARGET_COUNT:
        candidates = np.flatnonzero(at_edge)
        sample = candidates[:: -(-len(candidates) // _PROBED_TARGET_COUNT)]
        probed = np.resize(sample, _PROBED_TARGET_COUNT)
        if (smaller := solver.select_targets(probed)) is not None:
            at_edge = np.arange(_PROBED_TARGET_COUNT) < len(sample)
            solver, threshold, qualifier = smaller, threshold[probed], "at least "
    grid = place_like(beyond.astype(dataset.options.dtype), solver.make_grid())
    loss = _read_losses(compute_curves(solver, grid, config.scoring), config)
    if (is_better := at_edge & (loss.min(0) < threshold)).any():
        whose = f" for {qualifier}{is_better.sum()} of {count} targets" if count > 1 else ""
        example = beyond[loss[:, is_better.argmax()].argmin()]
        warn(
            f"The best alpha{whose} is the {edge} of the grid, and alpha={example:.3g} beyond that "
            "edge does better. Extend the grid, or omit alphas for one that suits the data.",
            GridEdgeWarning,
        )
