"""Cross-validated ridge on a precomputed kernel."""

from __future__ import annotations

from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxfound._backend.arrays import absolute, epsilon, get_namespace
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.memory import require_memory
from jaxfound._backend.sharding import with_automatic_axes
from jaxfound._backend.types import Array, ArrayLike, Flag, MatrixLike
from jaxfound._backend.values import if_concrete
from jaxfound._data.blockwise import to_dense
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.validation import require_finite
from jaxfound._errors import InputError
from jaxfound._models.ridge.path_solver import RidgeCVResult, RidgeSolver
from jaxfound._selection.driver import run_cv
from jaxfound._selection.parse_splits import CVLike
from jaxfound._selection.path_solver import CVConfig
from jaxfound._selection.scoring import Scoring


def kernel_ridge_cv(
    kernel_matrix: MatrixLike,
    y: ArrayLike,
    alphas: ArrayLike | None = None,
    *,
    cv: CVLike = 5,
    groups: ArrayLike | None = None,
    key: jax.Array | None = None,
    per_target: bool = False,
    scoring: Scoring = None,
    rule: Literal["min", "one_se"] = "min",
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
    return_predictions: bool = False,
    progress: bool | None = None,
) -> RidgeCVResult:
    """`ridge_cv` on the features whose inner products are `kernel_matrix`, of shape (N, N).

    The result's `coef` has the N dual coefficients, so its `predict` takes the kernel between test
    rows and training rows, of shape (M, N). The other arguments are those of `ridge_cv`.
    """
    shape = np.shape(kernel_matrix)
    if len(shape) != 2 or shape[0] != shape[1]:
        raise InputError(
            f"kernel_matrix has shape {shape}; pass the square kernel of the training rows, or for "
            "features use ridge_cv."
        )
    require_memory(64 * shape[0] ** 2, "Solving with this kernel", "use fewer rows", share=1)
    inputs = ValidatedInputs.validate(kernel_matrix, y, sample_weight, fit_intercept)
    config = CVConfig.validate(per_target, scoring, rule, return_predictions, progress)
    kernel = with_automatic_axes(_validate_kernel, to_dense(inputs.X))
    return run_cv(
        RidgeSolver, inputs.replace(X=kernel, source="kernel"), alphas, cv, groups, key, config
    )


def _validate_kernel(kernel: Float[Array, "N N"]) -> Array:
    """Return the kernel if it is one. Otherwise raise an error, or return NaN if it is traced."""
    is_float = jnp.issubdtype(kernel.dtype, jnp.floating)
    # Its entries are themselves sums, with more than one rounding each.
    rounding = max(min(30 * float(jnp.finfo(kernel.dtype).eps), 0.01), 1e-10) if is_float else 1e-10
    if (checked := if_concrete(_require_kernel, kernel, rounding)) is not None:
        return checked
    unit = stop_gradient(kernel).astype(jnp.result_type(kernel, np.float32))
    is_symmetric, is_definite = _test_kernel(unit, max(rounding, 30 * epsilon(unit)))
    return kernel * jnp.where(is_symmetric & is_definite, 1, jnp.nan)


def _require_kernel(kernel: Array, rounding: float) -> Array:
    with jax.enable_x64(True), jax.core.eval_context():
        require_finite(kernel, "kernel_matrix")
        is_symmetric, is_definite = _test_kernel(kernel.astype(np.float64), rounding)
    if not is_symmetric:
        raise InputError("kernel_matrix is not symmetric; compute it from the training rows alone.")
    if not is_definite:
        raise InputError(
            "kernel_matrix is not positive semi-definite, beyond its rounding. Pass similarities, "
            "not distances; if it was computed in float32, keep it in float32."
        )
    return kernel


def _test_kernel(kernel: Array, rounding: float) -> tuple[Flag, Flag]:
    """Return whether it is symmetric, and whether it is positive semi-definite."""
    xp, largest = get_namespace(kernel), absolute(kernel).max()
    unit = kernel / xp.where(largest > 0, largest, 1)
    symmetric = abs(unit - unit.T).max() <= 10 * rounding
    lifted = unit + xp.diag(xp.full(len(unit), rounding * (1 + xp.linalg.norm(unit)), unit.dtype))
    try:
        return symmetric, xp.isfinite(xp.linalg.cholesky(lifted).diagonal()).all()
    except np.linalg.LinAlgError:  # where JAX gives NaN
        return symmetric, False
