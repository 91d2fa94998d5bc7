"""One interior-point method for quantile and Huber regression.

Both losses are maxima over a slope aₙ per row, with residuals e:

    quantile:  max Σ wₙ aₙ eₙ                        over q − 1 ≤ aₙ ≤ q
    Huber:     max Σ wₙ (aₙ eₙ + σ (1 − aₙ²) / 2)    over −ε ≤ aₙ ≤ ε, least over σ ≥ 0

So Huber's is the median's linear program with one more constraint, whose multiplier is the scale
σ. Nothing divides by σ, which is 0 when most rows fit exactly. Mehrotra's predictor and corrector
follow the central path, on which each bound's slack times its multiplier equals μ.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Float, Int

from jaxfound._backend.arrays import epsilon, get_namespace, matmul
from jaxfound._backend.autodiff import stop_gradient
from jaxfound._backend.base import Backend
from jaxfound._backend.linalg import compute_gram, factorize_cholesky
from jaxfound._backend.traced import STAGED
from jaxfound._backend.types import Array, Flag, Scalar


class Program(NamedTuple):
    """The rows and targets are already multiplied by their weights."""

    Z: Float[Array, "N r"]
    y: Float[Array, " N"]
    weights: Float[Array, " N"]
    penalty: Float[Array, " r"]
    low: Float[Array, ""]
    high: Float[Array, ""]


class Iterate(NamedTuple):
    """The last axis of the bounds' arrays is the rows. `scale` is empty for quantiles."""

    theta: Float[Array, " r"]
    slopes: Float[Array, " N"]
    slacks: tuple[Float[Array, " N"], Float[Array, " N"], Float[Array, " S"]]
    """From the upper bound, from the lower bound, and the mean of (1 − a²) / 2."""
    multipliers: tuple[Float[Array, " N"], Float[Array, " N"], Float[Array, " S"]]
    """At the end: the residual's excess above, its excess below, and σ."""

    @property
    def products(self) -> tuple:
        return tuple(map(operator.mul, self.slacks, self.multipliers))

    @property
    def gap(self) -> Scalar:
        return sum(part.mean() for part in self.products if part.size) / 2

    def moved(self, change: Iterate, length: Scalar) -> Iterate:
        return jax.tree.map(lambda old, new: old + length * new, self, change)


type _State = tuple[Iterate, Array, Array]
"""The point, the share of the initial infeasibility that remains, and the step count."""


class Solution(NamedTuple):
    point: Iterate
    steps: Int[Array, ""]
    converged: Flag


def follow_path(backend: Backend, with_scale: bool, program: Program) -> Solution:
    """Return the optimum, without derivatives."""
    xp, eps, unit = get_namespace(*program), epsilon(program.y), _compute_typical_size(program.y)

    def step(state: _State) -> tuple:
        point, infeasible, count = state
        direction, errors = _make_newton_solver(program, point), _compute_errors(program, point)
        fall, gap = tuple(-part for part in point.products), point.gap
        guess = direction(errors, fall)
        step_length = xp.minimum(_compute_max_step_length(point, guess), 1)
        target = gap * (point.moved(guess, step_length).gap / gap) ** 3
        desired = jax.tree.map(
            lambda f, cross: target + f - step_length * cross, fall, guess.products
        )
        change = direction(_add_curvature(errors, program, guess, step_length), desired)
        length = xp.minimum(0.99 * _compute_max_step_length(point, change), 1)
        point = point.moved(change, length)
        return point, infeasible * (1 - length), count + 1

    def has_converged(state: _State) -> Flag:
        point, infeasible, _ = state
        residual = _compute_typical_residual(program, point)
        enough = (program.high - program.low) * (max(1e-13, 4 * eps) * residual + eps * unit)
        # Rounding moves the slopes of a perfect fit, which is harmless within the slack.
        excess = xp.abs(_compute_scale_error(program, point)) - point.slacks[2] / 2
        infeasible = infeasible + xp.maximum(excess, 0).sum()
        return (point.gap <= enough) & (infeasible <= eps**0.6)

    def is_done(state: _State) -> Flag:
        return has_converged(state) | ~xp.isfinite(state[0].gap)

    start = _make_start(program, with_scale), xp.ones_like(unit), xp.int32(0)
    # The median takes about 25 steps, but an extreme quantile nears the worst case of order √N.
    end = backend.repeat_until(is_done, step, start, 500 + 4 * math.isqrt(len(program.y)))
    return Solution(end[0], end[2], has_converged(end))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def solve_with_tangents(with_scale: bool, program: Program) -> Solution:
    """`follow_path` for JAX arrays, with derivatives from the optimality conditions."""
    return follow_path(STAGED, with_scale, program)


@solve_with_tangents.defjvp
def _solve_jvp(with_scale: bool, primals: tuple, tangents: tuple) -> tuple:
    solution = solve_with_tangents(with_scale, *primals)
    point = solution.point
    # Rows that the fit passes through are so stiff that they would round away the penalty.
    damping = epsilon(point.theta) ** 0.5 * _compute_typical_residual(primals[0], point)
    direction = _make_newton_solver(primals[0], point, damping)
    unchanged = jax.tree.map(jnp.zeros_like, point.slacks)
    _, change = jax.jvp(
        lambda p: direction(_compute_errors(p, point), unchanged), primals, tangents
    )
    counts = jax.tree.map(lambda a: jnp.zeros_like(a, jax.dtypes.float0), solution[1:])
    return solution, Solution(change, *counts)


def _compute_typical_residual(program: Program, point: Iterate) -> Array:
    """Unlike their sum, it is not swamped by one huge outlier."""
    above, below, scale = point.multipliers
    return _compute_typical_size((program.weights > 0) * (above + below)) + scale.sum()


def _compute_typical_size(values: Array) -> Array:
    """The geometric mean size of the values that are not 0."""
    xp = get_namespace(values)
    logs = xp.log(xp.abs(values) + (values == 0))
    return xp.exp(logs.sum() / xp.maximum((values != 0).sum(), 1))


def _make_start(program: Program, with_scale: bool) -> Iterate:
    """θ = 0 and a = 0. A margin of the mean size lets even the largest residuals change sign."""
    xp, y = get_namespace(*program), program.y
    ones = xp.ones_like(y)
    size = xp.where(y.any(), xp.abs(y).mean(), 1)
    slacks = program.high * ones, -program.low * ones, xp.full(int(with_scale), 0.5, y.dtype)
    multipliers = xp.maximum(y, 0) + size / 4, xp.maximum(-y, 0) + size / 4, 2 * size * slacks[2]
    return Iterate(xp.zeros_like(program.penalty), 0 * y, slacks, multipliers)


def _compute_errors(program: Program, point: Iterate) -> tuple:
    """How far the point is from the optimality conditions, other than those on the products."""
    Z, y, weights, penalty, low, high = program
    a, (above, below, scale) = point.slopes, point.multipliers
    rows = (y - matmul(Z, point.theta) - scale.sum() * weights * a) - (above - below)
    balance = matmul(a, Z) - penalty * point.theta
    # The slacks are kept apart from the slopes, which cannot come within 1e-16 of a bound.
    bounds = [bound - stop_gradient(bound) for bound in (high, -low)]
    slack = len(y) * _compute_scale_error(program, point)
    return rows, get_namespace(balance).concatenate([balance, slack]), bounds


def _compute_scale_error(program: Program, point: Iterate) -> Float[Array, " S"]:
    slack = point.slacks[2]
    return slack - (program.weights * (1 - point.slopes**2)).mean() / 2 if slack.size else slack


def _add_curvature(errors: tuple, program: Program, guess: Iterate, step_length: Scalar) -> tuple:
    """Add what a step like `guess` leaves of Huber's terms σa and a², which are not linear."""
    if not guess.multipliers[2].size:
        return errors
    rows, balance, bounds = errors
    bend = step_length * program.weights * guess.slopes
    balance = balance + get_namespace(bend).pad(
        (bend * guess.slopes).sum()[None] / 2, (len(guess.theta), 0)
    )
    return rows - guess.multipliers[2].sum() * bend, balance, bounds


def _make_newton_solver(
    program: Program, point: Iterate, damping: Scalar = 0
) -> Callable[[tuple, tuple], Iterate]:
    """The change that cancels given errors and moves the products by given amounts."""
    xp, Z, N, r = get_namespace(*program), program.Z, len(program.y), len(point.theta)
    (upper, lower, slack), (above, below, scale) = point.slacks, point.multipliers
    pull = (program.weights * point.slopes)[None][: len(scale)]
    compliance = 1 / (scale.sum() * program.weights + above / upper + below / lower + damping)

    cross = matmul(pull * compliance[None], Z)
    corner = matmul(pull * compliance[None], pull.T)
    matrix = xp.block([[compute_gram(Z, compliance), cross.T], [cross, corner]])
    matrix += xp.diag(xp.concatenate([program.penalty, N * slack / scale]))
    # Where the optimum is not unique the matrix tends to a singular one.
    sizes = xp.diagonal(matrix)
    matrix += xp.diag(xp.where(sizes > 0, 4 * len(sizes) * epsilon(Z) * sizes, 1))
    solve = factorize_cholesky(matrix).solve

    def direction(errors: tuple, desired: tuple) -> Iterate:
        rows, balance, (rise, fall) = errors
        rows = rows - (desired[0] - above * rise) / upper + (desired[1] - below * fall) / lower
        pushed = compliance * rows
        rhs = xp.concatenate([matmul(pushed, Z), matmul(pull, pushed) + N * desired[2] / scale])
        theta, sigma = xp.split(solve(rhs + balance), [r])
        a = compliance * (rows - matmul(Z, theta) - (sigma[:, None] * pull).sum(0))
        slacks = rise - a, fall + a, (desired[2] - slack * sigma) / scale
        sides = (desired[0] - above * slacks[0]) / upper, (desired[1] - below * slacks[1]) / lower
        return Iterate(theta, a, slacks, (*sides, sigma))

    return direction


def _compute_max_step_length(point: Iterate, change: Iterate) -> Array:
    """How far along `change` every slack and multiplier stays positive."""
    xp, ratios = get_namespace(point.theta), jax.tree.map(operator.truediv, change[2:], point[2:])
    (upper, lower, slack), (above, below, scale) = ratios
    rows = xp.minimum(xp.minimum(upper, lower), xp.minimum(above, below))
    return 1 / abs(xp.minimum(rows.min(), xp.minimum(slack, scale).min(initial=0)))
