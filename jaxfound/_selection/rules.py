"""The rules that choose alpha from the curves. They are pure kernels."""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from jaxfound._backend.arrays import compute_weighted_mean, divide, get_namespace, matmul
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.types import Array
from jaxfound._selection.curves import Curves
from jaxfound._selection.held_out import HeldOut, compute_standard_error
from jaxfound._selection.scoring import get_jackknife_groups


def compute_losses(error: Array, score: Array | None, per_target: bool) -> Float[Array, "L #T"]:
    """Return what is minimised: a curve per target, or their mean. NaN becomes infinity."""
    loss, shares = _get_target_losses(error, score)
    xp = get_namespace(loss)
    if not per_target and loss.shape[1] > 1:
        loss = xp.where(shares[None] > 0, loss * shares[None], 0).sum(1, keepdims=True)
    return xp.where(xp.isnan(loss), np.inf, loss)


def _get_target_losses(error: Array, score: Array | None) -> tuple[Array, Float[Array, " T"]]:
    """Return each target's loss, and its share in the mean.

    A target with no score gets its squared error, and no share unless no target has a score.
    """
    xp = get_namespace(error)
    if score is None:
        return error, xp.full_like(error[0], 1 / error.shape[1])
    has_score = xp.isfinite(score).any(0)
    counted = (has_score | ~has_score.any()).astype(error.dtype)
    return xp.where(has_score[None], -score, error), counted / counted.sum()


def choose_index(
    held_out: HeldOut, curves: Curves, alphas: Array, per_target: bool, rule: str
) -> Int[Array, " #T"]:
    """Return indices in the grid. Of equally good alphas the largest wins, whatever their order."""
    held_out, curves, alphas = stop_gradient((held_out, curves, alphas))
    xp, loss = get_namespace(curves.error), compute_losses(curves.error, curves.score, per_target)

    def find_largest_within(limit: Array) -> Array:
        return xp.where(loss <= limit[None], alphas[:, None], -1).argmax(0)

    best = find_largest_within(loss.min(0))
    if rule == "min":
        return best
    margin = _compute_margin(best, held_out, curves, per_target)
    return find_largest_within(loss.min(0) + xp.nan_to_num(margin))


def _compute_margin(
    best: Array, held_out: HeldOut, curves: Curves, per_target: bool
) -> Float[Array, " #T"]:
    """Return the standard error of the loss at the indices `best`."""
    xp = get_namespace(curves.error)
    at = best, xp.arange(curves.error.shape[1])
    weights, parts = held_out.compute_fold_weights(), curves.fold_error[:, *at]
    if curves.pseudo_score is not None:
        edges = np.bincount(get_jackknife_groups(held_out)).cumsum()[:-1]
        weights = xp.stack([group.sum() for group in xp.split(held_out.take_weights(), edges)])
        parts = curves.pseudo_score[:, *at]
    elif curves.score is not None:  # 1 − R² is the error in units of the variance
        parts = parts * divide(1 - curves.score[at], curves.error[at])[None]
    parts = xp.nan_to_num(parts)
    if not per_target:
        parts = matmul(parts, _get_target_losses(curves.error, curves.score)[1])[:, None]
    return compute_standard_error(parts, weights, compute_weighted_mean(parts, weights))
