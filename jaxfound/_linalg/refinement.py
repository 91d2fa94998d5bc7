"""One step of iterative refinement, with residuals beyond the working precision."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
from jaxtyping import Float

from jaxfound._backend.arrays import contract, get_namespace, matmul
from jaxfound._backend.autodiff import attach_tangent, stop_gradient
from jaxfound._backend.base import Backend
from jaxfound._backend.concrete import make_compiled_step
from jaxfound._backend.types import Array, Flag, PyTree
from jaxfound._data.dataset import FLOAT64, Dataset, Rows
from jaxfound._linalg.compensated import floor_to_power_of_two, two_product, two_sum
from jaxfound._linalg.spectrum import Alphas, RidgeFactorization


class _ExactFit(NamedTuple):
    """A fit in coordinates that the data reach without rounding: shifted, times powers of 2."""

    x_shift: Float[Array, " D"]
    y_shift: Float[Array, " T"]
    units: Float[Array, " D"]
    coef: Float[Array, "D+1 L T"]
    """The intercept comes last."""


def is_refinement_cheap(dataset: Dataset, alpha_count: int) -> bool:
    """Return whether refining takes less time than a call's fixed costs."""
    is_small = dataset.X.size * dataset.Y.shape[1] * alpha_count <= 2**13
    return is_small and dataset.options.source == "rows"


def refine_if(
    backend: Backend, needed: Flag, fit: tuple[Array, Array], kernel: Callable, *arguments: PyTree
) -> tuple[Array, Array]:
    """Return `kernel(*arguments)` if `needed`, otherwise `fit`, with the derivatives of `fit`."""
    values = backend.cond(
        needed, lambda: backend.run(kernel, *stop_gradient(arguments)), lambda: stop_gradient(fit)
    )
    return jax.tree.map(attach_tangent, values, fit) if backend.differentiable else values


def refine_fit(
    dataset: Dataset,
    factorization: RidgeFactorization,
    coef: Float[Array, "D L T"],
    alphas: Alphas,
    solve: Callable[[Array], Array],
) -> tuple[Float[Array, "D L T"], Float[Array, "L T"]]:
    """Return better coefficients and intercepts. `solve` is the solver that gave `coef`.

    The step multiplies the error by about the solver's own relative error.
    """
    xp, x, y = dataset.xp, factorization.x, factorization.y
    scale, rest = factorization.scale[:, None, None], x.rest[:, None, None]
    units = floor_to_power_of_two(
        factorization.scale * xp.sqrt(factorization.xx / factorization.weight)
    )
    level = y.rest[None] - contract(x.rest, coef)
    fit = _ExactFit(
        x.shift, y.shift, units, xp.concatenate([coef * units[:, None, None], level[None]])
    )

    high, low = dataset.reduce(_accumulate_gradient, _merge_devices, fit, dataset.get_row_indices())

    total = (high[-1] + low[-1]) * dataset.options.fit_intercept
    penalty = dataset.cast(alphas)[None] * scale * (scale * coef) * dataset.penalised[:, None, None]
    gradient = (high[:-1] * units[:, None, None] - penalty) + low[:-1] * units[:, None, None]
    change = solve((gradient - rest * total[None]) / scale) / scale

    high, low = two_product(fit.coef[:-1].reshape(len(coef), -1).T, (x.shift / units)[:, None])
    intercept, rounding = two_sum(y.shift[None], -high.reshape(level.shape))
    small = (level + total / factorization.weight) + (rounding - low.reshape(level.shape))
    return coef + change, intercept + (small - contract(x.mean, change))


def _accumulate_gradient(dataset: Dataset, fit: _ExactFit, index: Array) -> tuple[Array, Array]:
    step: Callable = functools.partial(_add_rows, fit)
    if not is_refinement_cheap(dataset, fit.coef.shape[1]):
        step = make_compiled_step(_add_rows, fit)
    zeros = dataset.xp.zeros_like(fit.coef)
    return dataset.scan(
        step, (zeros, zeros), index, True, 2048 if dataset.options.dtype == FLOAT64 else 128
    )[0]


def _merge_devices(parts: tuple[Array, Array]) -> tuple[Array, Array]:
    """Sum each device's high and low parts."""
    high, low = parts[0][0], parts[1].sum(0)
    for part in parts[0][1:]:
        high, rounding = two_sum(high, part)
        low += rounding
    return high, low


def _add_rows(
    fit: _ExactFit, totals: tuple[Array, Array], rows: Rows
) -> tuple[tuple[Array, Array], None]:
    """Add X̃ᵀWe for these rows."""
    xp, shape = get_namespace(*rows), fit.coef.shape
    X, X_low = (part / fit.units[None] for part in two_sum(rows.X, -fit.x_shift[None]))
    ones, weights = xp.ones_like(X[:, :1]), rows.weights[:, None]
    X, X_low = xp.concatenate([X, ones], axis=1), xp.concatenate([X_low, 0 * ones], axis=1)
    Y, Y_low = (xp.tile(part, (1, shape[1])) for part in two_sum(rows.Y, -fit.y_shift[None]))

    coef = fit.coef.reshape(shape[0], -1)
    fitted, fitted_low = two_product(X, coef)
    e, e_low = two_sum(Y, -fitted)
    e, e_low = two_sum(e, e_low + Y_low - fitted_low - matmul(X_low, coef))
    # Rounding w·e would be a rounding of the weights, which does no harm.
    e, e_low = weights * e, weights * e_low
    high, low = two_product(X.T, e)
    low = low + matmul(X.T, e_low) + matmul(X_low.T, e)
    total, rounding = two_sum(totals[0], high.reshape(shape))
    return (total, totals[1] + rounding + low.reshape(shape)), None
