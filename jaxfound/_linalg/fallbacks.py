"""Factorize a problem by the first method whose estimated error is within tolerance."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import divide, invalidate_unless
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.base import Method
from jaxfound._backend.memory import require_memory
from jaxfound._backend.types import Array, Flag, Scalar
from jaxfound._backend.values import transfer_to_host
from jaxfound._data.dataset import FLOAT64, Dataset
from jaxfound._data.splits import CVSplits
from jaxfound._errors import InaccurateError, NotFiniteError
from jaxfound._linalg.dual import DualForm
from jaxfound._linalg.formulation import Formulation, SplitFactorizations
from jaxfound._linalg.grid import make_default_grid
from jaxfound._linalg.kernel import KernelForm
from jaxfound._linalg.primal import PrimalForm
from jaxfound._linalg.range_checks import detect_range_error
from jaxfound._linalg.spectrum import RidgeFactorization

type Rebuild = Callable[[Dataset], Formulation]


class Decomposition(NamedTuple):
    """Factorizations that are accurate enough for `alphas`."""

    form: Formulation
    whole: RidgeFactorization
    splits: RidgeFactorization | None
    alphas: Float[Array, " L"]
    """The alphas requested, or the default grid. NaN if a traced factorization was rejected."""
    method: Method
    margin: Scalar
    """The factor by which the error estimate was within tolerance, at least."""

    @property
    def dataset(self) -> Dataset:
        return self.form.dataset

    @property
    def primal(self) -> PrimalForm:
        """`form`, for a caller that knows the data to be tall."""
        assert isinstance(self.form, PrimalForm)
        return self.form

    @property
    def dual(self) -> DualForm:
        """`form`, for a caller that knows the data to be wide."""
        assert isinstance(self.form, DualForm)
        return self.form

    @property
    def factorizations(self) -> SplitFactorizations:
        return SplitFactorizations(self.whole, self.splits)

    @property
    def can_replace_targets(self) -> bool:
        """Whether `replace_targets` can reuse the eigenbases."""
        return self.dataset.is_wide or self.method in (Method.GRAM, Method.FLOAT64_GRAM)

    def detach_tangents(self) -> Decomposition:
        if not self.dataset.backend.differentiable:
            return self
        whole, splits = stop_gradient(self.factorizations)
        whole = whole._replace(spectrum=whole.spectrum.detach_tangents())
        splits = splits and splits._replace(spectrum=splits.spectrum.detach_tangents())
        return self._replace(form=self.form.detach_tangents(), whole=whole, splits=splits)

    def compute_degrees_of_freedom(self) -> Float[Array, " L"]:
        penalised = self.whole.spectrum.compute_degrees_of_freedom(self.alphas)
        return penalised + self.form.count_free_rank()

    def compute_whitening(self) -> Float[Array, "D r"]:
        """Return the map from centred rows to orthonormal columns. Those beyond the rank are 0."""
        values = self.whole.spectrum.values
        lengths = divide(1, values if self.dataset.is_wide else values**0.5)
        return self.form.compute_coefficients(self.whole, self.dataset.xp.diag(lengths)[:, None])[
            :, 0
        ]


def build_formulation(
    dataset: Dataset,
    cv_splits: CVSplits | None = None,
    predicts_own_rows: bool = False,
    gram_needs_splits: bool = True,
) -> Formulation:
    """Read the rows into the cheaper of the primal and the dual form. The flags are the dual's."""
    require_gram_memory(dataset, cv_splits)
    if not dataset.is_wide:
        return PrimalForm.build(dataset, cv_splits)
    form_type = KernelForm if dataset.options.source == "kernel" else DualForm
    return form_type.build(dataset, cv_splits, predicts_own_rows, gram_needs_splits)


def require_gram_memory(dataset: Dataset, cv_splits: CVSplits | None) -> None:
    side = min(dataset.X.shape)
    count = 2 * (len(cv_splits.cells) if cv_splits else 1) + 3
    remedy = "use fewer columns or folds, or a sample of rows, or jf.sgd"
    if dataset.is_wide:
        count, remedy = 6, "use fewer rows, or fewer columns than rows, such as a projection"
    require_memory(
        count * side**2 * dataset.options.dtype.itemsize,
        f"The smaller Gram matrix is {side:,} × {side:,}, and solving with it",
        remedy,
        share=1,
        on_device=True,
    )


def run_with_fallback[Result](
    attempt: Callable[[Method, Formulation], Result | None],
    form: Formulation,
    alphas: Array | None,
    rebuild: Rebuild | None = None,
) -> Result:
    """Return the first result of `attempt` over the backend's methods that is not None.

    Args:
        rebuild: Gives the formulation in float64, if the caller has a faster way than a new pass.
    """
    for method in form.dataset.backend.methods:
        if method is Method.FLOAT64_GRAM:
            if form.dataset.options.dtype == FLOAT64:
                continue
            # Near the float32 tolerance, the rounding of X itself would pass for full rank.
            tighten = alphas is not None and transfer_to_host(alphas).min() == 0
            form = (rebuild or form.rebuild)(form.dataset.promote(tighten=tighten))
        if (result := attempt(method, form)) is not None:
            return result
    raise InaccurateError


def factorize_with_fallback(
    form: Formulation,
    alphas: Float[Array, " L"] | None,
    margin: Scalar = 1.0,
    rebuild: Rebuild | None = None,
) -> Decomposition:
    """Factorize so that the estimated error at the smallest alpha, times `margin`, is tolerable."""
    attempt = functools.partial(try_factorization, alphas=alphas, margin=margin)
    return run_with_fallback(attempt, form, alphas, rebuild)


def try_factorization(
    method: Method, form: Formulation, alphas: Array | None, margin: Scalar = 1.0
) -> Decomposition | None:
    """Return the decomposition by one method, or None if that is unavailable or inaccurate."""
    if method is Method.QR:
        if (with_rows := form.prepare_qr()) is None:
            return None
        form = with_rows
    detached, factorizations = form.detach_tangents(), None
    if form.dataset.backend.differentiable:
        detached = detached.replace(dataset=detached.dataset.replace_options(reusable=True))
    if method is Method.QR:
        factorizations = detached.factorize_qr(stop_gradient(alphas))
    elif method is Method.GRADED_GRAM and not (factorizations := form.factorize_graded(alphas)):
        return None
    return _accept(method, form, detached, factorizations, alphas, np.float64(margin))


def _accept(
    method: Method,
    form: Formulation,
    detached: Formulation,
    factorizations: SplitFactorizations | None,
    alphas: Array | None,
    margin: Scalar,
) -> Decomposition | None:
    backend, is_last = form.dataset.backend, method is Method.QR
    (whole, splits), grid, is_rejected, is_out_of_range = backend.run(
        _factorize_and_assess, detached, factorizations, alphas, margin, is_last
    )
    if not is_last:
        if (accepted := backend.accept(is_rejected, (grid, whole.spectrum.values))) is None:
            if form.dataset.options.dtype == FLOAT64 and is_out_of_range:
                raise NotFiniteError
            return None
        grid, whole = (
            accepted[0],
            whole._replace(spectrum=whole.spectrum._replace(values=accepted[1])),
        )
    if backend.differentiable:
        whole, splits = form.attach_tangents(SplitFactorizations(whole, splits))
    return Decomposition(form, whole, splits, grid, method, margin)


def _factorize_and_assess(
    form: Formulation,
    factorizations: SplitFactorizations | None,
    alphas: Array | None,
    margin: Scalar,
    is_last: bool,
) -> tuple[SplitFactorizations, Array, Flag, Flag]:
    """Return the factorizations (by the Gram method unless given), the grid, and two flags:
    whether they are rejected, and whether that is because the data are out of range."""
    dataset, options = form.dataset, form.dataset.options
    whole, splits = factorizations = factorizations or form.factorize_gram()
    grid = dataset.cast(make_default_grid(form, whole) if alphas is None else alphas)
    xp, (given, detached_grid) = dataset.xp, stop_gradient((alphas, grid))
    # float32 data cannot leave the range of float64.
    is_out_of_range = (
        np.False_ if is_last and options.compact else detect_range_error(dataset, whole, given)
    )
    if not is_last:
        error: Scalar = form.estimate_relative_error(factorizations, detached_grid) * dataset.cast(
            margin
        )
    elif options.compact and options.source != "kernel":  # only there may QR itself be too coarse
        error = Formulation.estimate_relative_error(form, factorizations, detached_grid)
    else:
        error = 0.0
    is_accepted = (
        xp.logical_not(is_out_of_range) & (error <= options.tolerance) & (grid.max() < np.inf)
    )
    if is_last:
        grid, values = invalidate_unless(is_accepted, (grid, whole.spectrum.values))
        whole = whole._replace(spectrum=whole.spectrum._replace(values=values))
    return SplitFactorizations(whole, splits), grid, ~is_accepted, is_out_of_range


def replace_targets(decomposition: Decomposition, Y: Array) -> Decomposition:
    """Return the decomposition for other targets, reusing the bases if accurate enough."""
    form, _, _, alphas, method, margin = decomposition
    if decomposition.can_replace_targets:
        form, factorizations = form.replace_targets(Y, decomposition.factorizations)
        if accepted := _accept(method, form, form, factorizations, alphas, margin):
            return accepted
    else:
        form = form.rebuild(form.dataset.replace(Y=Y))
    return factorize_with_fallback(form, alphas, margin)
