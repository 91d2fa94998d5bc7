"""The protocol through which a model joins the cross-validation driver."""

from __future__ import annotations

import abc
from collections.abc import Callable
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float, Int

from jaxfound._backend.arrays import get_namespace
from jaxfound._backend.types import Array, Scalar
from jaxfound._data.batches import TargetRange, map_alpha_batches
from jaxfound._data.dataset import Dataset
from jaxfound._data.model import LinearModel
from jaxfound._data.results import Role, field, record
from jaxfound._data.splits import CVSplits
from jaxfound._errors import InputError
from jaxfound._selection.held_out import HeldOut
from jaxfound._selection.scoring import Scoring, require_scoring


@record
class CVResult(LinearModel):
    """The model refitted on all rows with the chosen alpha, and the curves behind the choice.

    Shapes are for one target. A 2-D y adds a last axis T, except where noted.

    Attributes:
        alpha: The choice: shape (), or (T,) with `per_target`.
        alphas: The grid, in the order given. Always shape (L,).
        error: (L,). The weighted mean squared error, pooled over all held-out rows.
        fold_error: (K, L). The same for each split.
        standard_error: (L,). That of `error`, from its spread over splits; NaN for one split.
        degrees_of_freedom: On all rows, without the intercept. Always (L,). For ridge it is
            Σ s²/(s² + α) over the singular values s.
        score: (L,). With `scoring`, its pooled value; higher is better. Otherwise None.
        predictions: (N,). With `return_predictions`, the out-of-fold predictions at `alpha`: the
            mean over the splits that test a row, and NaN if none does. Otherwise None.
    """

    alpha: Float[Array, "*T"] = field(Role.PENALTY)
    alphas: Float[Array, " L"] = field(Role.PENALTY | Role.SHARED)
    error: Float[Array, "L *T"] = field(Role.FINITE)
    fold_error: Float[Array, "K L *T"]
    standard_error: Float[Array, "L *T"]
    degrees_of_freedom: Float[Array, " L"] | None = field(Role.SHARED)
    score: Float[Array, "L *T"] | None
    predictions: Float[Array, "N *T"] | None = field(Role.Y_LEVEL)


class CVConfig(NamedTuple):
    """The options of a cross-validation that are the same for every model."""

    per_target: bool = False
    scoring: Scoring = None
    rule: str = "min"
    return_predictions: bool = False
    progress: bool | None = None
    warn: bool = True

    @staticmethod
    def validate(
        per_target: bool,
        scoring: Scoring,
        rule: str,
        predictions: bool,
        progress: bool | None = None,
    ) -> CVConfig:
        require_scoring(scoring)
        if rule not in ("min", "one_se"):
            raise InputError(f'rule must be "min" or "one_se", not {rule!r}.')
        return CVConfig(bool(per_target), scoring, rule, bool(predictions), progress)

    def require_enough_splits(self, cv_splits: CVSplits | None) -> None:
        if self.rule == "one_se" and cv_splits is not None and cv_splits.split_count < 2:
            raise InputError('rule="one_se" needs at least two splits; add some, or use "min".')


class PathSummary(NamedTuple):
    """How the fit on all rows depends on alpha."""

    degrees_of_freedom: Float[Array, " L"]
    smallest: Scalar
    """Well below this alpha the fit no longer changes."""
    largest: Scalar
    """Well above this one the coefficients are 0."""
    floor: Scalar
    """The smallest alpha that the solver's state is accurate for."""


class PathSolver[Result: CVResult](abc.ABC):
    """A model's state on one dataset and its splits. The first four methods are required.

    Methods run between stages: they pass pure functions to `dataset.backend.run`.
    """

    result_type: type[Result]
    held_out: HeldOut

    @classmethod
    @abc.abstractmethod
    def init_state(
        cls, dataset: Dataset, cv_splits: CVSplits | None, alphas: Array | None, config: CVConfig
    ) -> Self:
        """Do the work that all alphas share, and set `held_out`.

        `cv_splits` is None for leave-one-out, and `alphas` is None for the default grid.
        """

    @abc.abstractmethod
    def make_grid(self) -> Float[Array, " L"]:
        """Return the alphas that `init_state` received, or the default grid."""

    @abc.abstractmethod
    def predict_held_out(self, alphas: Float[Array, " L"]) -> Float[Array, "n L T"]:
        """Return a new array of the predictions for the test rows, minus `held_out.origin`."""

    @abc.abstractmethod
    def refit_model(self, alpha: Float[Array, " #T"]) -> tuple[Array, Float[Array, " T"]]:
        """Return the coefficients (D, T) and the intercepts on all rows."""

    def compute_fold_errors(self, alphas: Float[Array, " L"]) -> Float[Array, "K L T"] | None:
        """Return each split's mean squared error, if that is faster than predicting."""
        return None

    def compute_correlations(self, alphas: Float[Array, " L"]) -> Float[Array, "L T"] | None:
        """Return the correlation of the pooled predictions, if that is faster than predicting."""
        return None

    def predict_chosen(self, index: Int[Array, " #T"]) -> Float[Array, "n T"]:
        """Return `predict_held_out` at one index of the grid, or at one for each target."""
        predictions = self.predict_held_out(self.make_grid())
        return self.held_out.dataset.backend.run(_take_chosen, predictions, index)

    def map_alphas[Tree](self, function: Callable[[Array], Tree], alphas: Array) -> Tree:
        """Apply a function that holds predictions to as many alphas at a time as fit in memory."""
        dataset = self.held_out.dataset
        value_count = 2 * self.held_out.row_count * dataset.Y.shape[1]
        alpha_bytes = value_count * dataset.options.dtype.itemsize
        return map_alpha_batches(dataset.backend, function, alphas, alpha_bytes)

    def map_targets[Tree](self, function: Callable[[Self, TargetRange], Tree]) -> Tree:
        """Join `function(solver, targets)` over batches of targets, along the last axis."""
        return function(self, None)

    def select_targets(self, targets: Int[np.ndarray, " n"]) -> Self | None:
        """Return the state for some of the targets, if that is cheap."""
        return None

    def summarize_path(self) -> PathSummary | None:
        """Without a summary, results have no degrees of freedom and no grid gets a warning."""
        return None


def _take_chosen(predictions: Float[Array, "n L T"], index: Int[Array, " #T"]) -> Array:
    return get_namespace(predictions).take_along_axis(predictions, index[None, None], 1)[:, 0]
