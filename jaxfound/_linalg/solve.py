"""Ridge coefficients on all rows, from a formulation or from its decomposition."""

from __future__ import annotations

from jaxtyping import Float

from jaxfound._backend.arrays import contract, epsilon
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.base import Method
from jaxfound._backend.types import Array, Flag
from jaxfound._data.batches import map_alpha_batches
from jaxfound._data.dataset import Dataset
from jaxfound._linalg.cholesky import SingleFit, try_cholesky
from jaxfound._linalg.fallbacks import Decomposition, Rebuild, run_with_fallback, try_factorization
from jaxfound._linalg.formulation import Formulation
from jaxfound._linalg.refinement import is_refinement_cheap, refine_fit, refine_if
from jaxfound._linalg.spectrum import Alphas


def solve_with_fallback(
    form: Formulation, alpha: Float[Array, " 1"], rebuild: Rebuild | None = None
) -> tuple[SingleFit, Formulation]:
    """Fit one alpha by Cholesky, or else by QR. Also return the formulation that was used."""

    def attempt(method: Method, form: Formulation) -> tuple[SingleFit, Formulation] | None:
        if method is Method.GRADED_GRAM:  # Cholesky is already independent of the columns' units
            return None
        if method is not Method.QR:
            return (fit := try_cholesky(form, alpha)) and (fit, form)
        if (decomposition := try_factorization(method, form, alpha)) is None:
            return None
        coef, intercept = fit_all_rows(decomposition, decomposition.alphas, per_target=True)
        return SingleFit(decomposition.whole, coef, intercept), decomposition.form

    return run_with_fallback(attempt, form, alpha, rebuild)


def fit_all_rows(
    decomposition: Decomposition, alphas: Float[Array, " n"], *, per_target: bool = False
) -> tuple[Array, Array]:
    """Return coefficients (L, D, T) and intercepts (L, T) for a path of L alphas.

    With `per_target`, `alphas` has one entry or one per target, and the results have no axis L.
    """
    backend = decomposition.dataset.backend
    fit, needs_refinement = backend.run(_fit, decomposition, alphas, per_target)
    if needs_refinement is None:
        return fit
    arguments = decomposition.detach_tangents(), alphas, per_target
    return refine_if(backend, needs_refinement, fit, _refine, *arguments)


def _as_matrix(dataset: Dataset, alphas: Array, per_target: bool) -> Alphas:
    return dataset.cast(alphas[None] if per_target else alphas[:, None])


def _arrange(
    coef: Float[Array, "D L T"], intercept: Array, per_target: bool
) -> tuple[Array, Array]:
    return (coef[:, 0], intercept[0]) if per_target else (coef.swapaxes(0, 1), intercept)


def _fit(
    decomposition: Decomposition, given: Array, per_target: bool
) -> tuple[tuple[Array, Array], Flag | None]:
    """Also return whether the fit is worth refining, or None if it cannot be."""
    dataset, whole, options = (
        decomposition.dataset,
        decomposition.whole,
        decomposition.dataset.options,
    )
    alphas = _as_matrix(dataset, given, per_target)
    coef = decomposition.form.compute_coefficients(whole, whole.spectrum.solve(alphas))
    fit = _arrange(coef, whole.compute_intercept(coef), per_target)
    is_cheap, used_qr = is_refinement_cheap(dataset, len(alphas)), decomposition.method is Method.QR
    if dataset.is_wide or options.compact or not (is_cheap or used_qr):
        return fit, None
    alpha = stop_gradient(alphas.min())
    is_worthwhile = is_cheap & (alpha == 0)
    if used_qr:
        # With large residuals the error of QR grows as the square of the condition number.
        error = whole.spectrum.estimate_relative_error(alpha)
        is_worthwhile |= error**2 / epsilon(error) > options.tolerance
        is_worthwhile |= (
            4 * len(alphas) * dataset.Y.shape[1] <= dataset.X.shape[1] + 16
        )  # ≤ QR's cost
    return fit, is_worthwhile


def _refine(decomposition: Decomposition, given: Array, per_target: bool) -> tuple[Array, Array]:
    dataset, whole, spectrum = (
        decomposition.dataset,
        decomposition.whole,
        decomposition.whole.spectrum,
    )
    vectors = spectrum.vectors * (spectrum.values > 0)[None]

    def refine_batch(alphas: Alphas) -> tuple[Array, Array]:
        def solve(gradient: Array) -> Array:
            return contract(
                vectors, spectrum.compute_filters(alphas) * contract(vectors.T, gradient)
            )

        coef = contract(whole.basis, spectrum.solve(alphas))
        coef, intercept = refine_fit(dataset, whole, coef, alphas, solve)
        return coef, intercept[None]

    alphas, alpha_bytes = _as_matrix(dataset, given, per_target), 2**16 * dataset.Y.shape[1]
    coef, intercept = map_alpha_batches(dataset.backend, refine_batch, alphas, alpha_bytes)
    return _arrange(coef, intercept[0], per_target)
