"""What the primal and the dual form of ridge's equations have in common."""

from __future__ import annotations

import abc
import dataclasses
import functools
from typing import NamedTuple, Self

from jaxtyping import Float

from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.types import Array, PyTree, Scalar
from jaxfound._data.dataset import Dataset
from jaxfound._data.results import record
from jaxfound._data.splits import CVSplits
from jaxfound._linalg.spectrum import RidgeFactorization


class SplitFactorizations(NamedTuple):
    whole: RidgeFactorization
    """That of all rows."""
    splits: RidgeFactorization | None
    """Those of each split's training rows, stacked."""


@record
class Formulation(abc.ABC):
    """A dataset with the statistics of one pass over it, ready for any factorization method."""

    dataset: Dataset
    given_splits: CVSplits | None
    """None for a single fit on all rows."""

    @property
    def cv_splits(self) -> CVSplits:
        return self.given_splits or self.dataset.get_whole_split()

    @property
    def split_count(self) -> int:
        return self.given_splits.split_count if self.given_splits else 0

    def replace(self, **fields: PyTree) -> Self:
        return dataclasses.replace(self, **fields)

    def detach_tangents(self) -> Self:
        if not self.dataset.backend.differentiable:
            return self
        return stop_gradient(self).replace(dataset=self.dataset.detach_tangents())

    def count_rows(self) -> Scalar:
        return self.dataset.count_rows()

    def estimate_relative_error(self, factorizations: SplitFactorizations, alphas: Array) -> Scalar:
        """Estimate the largest relative error of a solution for any split and any of `alphas`."""
        xp, alpha = self.dataset.xp, alphas.min()
        errors = (each.spectrum.estimate_relative_error(alpha) for each in factorizations if each)
        return functools.reduce(xp.maximum, errors)

    def count_free_rank(self) -> Scalar:
        """Count the degrees of freedom of unpenalised columns that the spectrum leaves out."""
        return 0

    @abc.abstractmethod
    def rebuild(self, dataset: Dataset) -> Formulation:
        """Read the rows again, for a dataset that differs in its dtype or its targets."""

    @abc.abstractmethod
    def factorize_gram(self) -> SplitFactorizations:
        """Eigendecompose each split's Gram matrix. A pure kernel.

        The absolute eigenvalue error is O(eps × largest eigenvalue).
        """

    def factorize_graded(self, alphas: Array | None) -> SplitFactorizations | None:
        """Eigendecompose accurately in each column's own units. None if that gains nothing."""
        return None

    def prepare_qr(self) -> Formulation | None:
        """Return the formulation that has the rows for `factorize_qr`, if there is one."""
        return self

    @abc.abstractmethod
    def factorize_qr(self, alphas: Array | None) -> SplitFactorizations:
        """Factorize the rows themselves by QR and SVD, without forming their products."""

    @abc.abstractmethod
    def attach_tangents(self, factorizations: SplitFactorizations) -> SplitFactorizations:
        """Give factorizations that were computed without derivatives those of this dataset."""

    @abc.abstractmethod
    def replace_targets(
        self, Y: Array, factorizations: SplitFactorizations
    ) -> tuple[Self, SplitFactorizations]:
        """Return the formulation of other targets, and its factorizations from the same bases."""

    @abc.abstractmethod
    def compute_coefficients(
        self, whole: RidgeFactorization, solution: Float[Array, "r L T"]
    ) -> Float[Array, "D L T"]:
        """Convert solutions in the eigenbasis to coefficients."""
