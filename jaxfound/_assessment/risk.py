"""The parts of the expected test error, and their closed form for ridge on a fixed design."""

from __future__ import annotations

from collections import OrderedDict

import jax
import numpy as np
from jaxtyping import Float

from jaxfound._assessment.refits import Fits
from jaxfound._backend.arrays import get_namespace
from jaxfound._backend.types import Array, ArrayLike, MatrixLike, Scalar
from jaxfound._data.dataset import Dataset
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.results import Role, field, record
from jaxfound._data.validation import as_grid, as_non_negative
from jaxfound._errors import InputError
from jaxfound._linalg.fallbacks import build_formulation, factorize_with_fallback
from jaxfound._linalg.spectrum import Spectrum


@record
class Risk:
    """Expected squared errors over training sets, with an axis for each entry of `axes`.

    With f the true function, f* the best model in the class and f̄ the mean fitted model:

        error = noise + bias2 + variance
        bias2 = model_bias2 + estimation_bias2 + cross_term
        error = irreducible_error + approximation_error + estimation_error
        optimism = error − train_error

    Attributes:
        axes: The values along each axis, by name, in order.
        bias2: The mean of (f̄ − f)².
        model_bias2: That of (f* − f)².
        estimation_bias2: That of (f̄ − f*)².
        cross_term: That of 2 (f̄ − f*)(f* − f).
        standard_error: For a simulation, a `Risk` of Monte Carlo standard errors. Otherwise None.
    """

    axes: dict[str, Array]
    error: Float[Array, "*grid"]
    noise: Float[Array, "*grid"]
    bias2: Float[Array, "*grid"]
    variance: Float[Array, "*grid"]
    model_bias2: Float[Array, "*grid"]
    estimation_bias2: Float[Array, "*grid"]
    cross_term: Float[Array, "*grid"]
    estimation_error: Float[Array, "*grid"]
    train_error: Float[Array, "*grid"]
    optimism: Float[Array, "*grid"]
    standard_error: Risk | None = None

    @property
    def irreducible_error(self) -> Float[Array, "*grid"]:
        """The error of the true function, which is the noise."""
        return self.noise

    @property
    def approximation_error(self) -> Float[Array, "*grid"]:
        """What the best model in the class adds to it, which is the squared model bias."""
        return self.model_bias2


def ridge_risk(
    X: MatrixLike,
    signal: ArrayLike,
    alphas: ArrayLike | None = None,
    *,
    noise_std: Scalar,
    fit_intercept: bool = True,
    standardize: bool = False,
) -> Risk:
    """The exact `Risk` of ridge when training and test sets share their rows, but not their noise.

    Args:
        X: Shape (N, D).
        signal: Shape (N,). The true function at those rows.
        noise_std: The standard deviation of the noise, which is independent from row to row.

    The other arguments are those of `ridge_path`.
    """
    inputs, std = (
        ValidatedInputs.validate(X, signal, None, fit_intercept, standardize),
        as_non_negative(noise_std, "noise_std"),
    )
    if inputs.y.ndim != 1 or std.ndim != 0:
        raise InputError("signal must have shape (rows,), and noise_std must be one number.")
    exact = inputs.run(_solve, as_grid(alphas))
    zero = 0 * exact.error
    noise, model_bias2 = get_namespace(zero, std).asarray(std, zero.dtype) ** 2 + zero, exact.error
    bias2, variance = model_bias2 + exact.shrinkage, noise * exact.variance_share
    error, optimism = noise + bias2 + variance, 2 * noise * exact.freedom_share
    return Risk(
        axes=OrderedDict(alpha=exact.alphas),
        error=error,
        noise=noise,
        bias2=bias2,
        variance=variance,
        model_bias2=model_bias2,
        estimation_bias2=exact.shrinkage,
        cross_term=zero,
        estimation_error=exact.shrinkage + variance,
        train_error=error - optimism,
        optimism=optimism,
    )


@record
class _Exact:
    """Means over the rows, for the hat matrix H of each alpha."""

    alphas: Float[Array, " L"] = field(Role.PENALTY | Role.SHARED)
    error: Float[Array, "L 1"] = field(Role.FINITE)
    """That of least squares on the signal."""
    shrinkage: Float[Array, "L 1"]
    """The squared distance of the ridge fit from that."""
    freedom_share: Float[Array, "L 1"]
    """The diagonal of H."""
    variance_share: Float[Array, "L 1"]
    """The diagonal of H²."""


def _solve(dataset: Dataset, alphas: Array | None) -> _Exact:
    xp, N, form = dataset.xp, len(dataset.X), build_formulation(dataset)
    given = factorize_with_fallback(form, None).alphas if alphas is None else alphas
    decomposition = factorize_with_fallback(form, xp.pad(given, (0, 1)))
    dataset, spectrum, grid = (
        decomposition.dataset,
        decomposition.whole.spectrum,
        decomposition.alphas,
    )
    fits, ones = Fits.from_decomposition(decomposition, grid), dataset.cast(np.ones((1, N)))
    best = fits._replace(coef=fits.coef[:, -1:])
    error = best.sum_squared_errors(dataset, ones)[0]
    # Against targets of 0, the residuals of the difference are its predictions.
    gap = Fits(fits.x, fits.y.zeroed(), fits.coef[:, :-1] - best.coef)
    shrinkage = gap.sum_squared_errors(dataset.replace(Y=0 * dataset.cast(dataset.Y)), ones)[0]
    traces = _compute_traces(spectrum, grid[:-1])
    freedom, variance = ((trace[:, None] + dataset.options.fit_intercept) / N for trace in traces)
    return _Exact(given, error / N + 0 * shrinkage, shrinkage / N, freedom, variance)


def _compute_traces(spectrum: Spectrum, alphas: Float[Array, " L"]) -> tuple[Array, Array]:
    """Return Σ g and Σ g², for the shrinkage g = λ / (λ + α) of each direction."""
    if spectrum.matrix_tangent is None:
        kept = spectrum.values[:, None] * spectrum.compute_filters(alphas[:, None])[..., 0]
        return kept.sum(0), (kept**2).sum(0)
    freedom, slope = jax.jvp(spectrum.compute_degrees_of_freedom, (alphas,), (alphas,))
    return freedom, freedom + slope
