"""Quantile regression of many host rows, by way of a few (Portnoy and Koenker, 1997).

A fit to a sample shows which rows lie far above or below the answer. Only their signs matter, so
each side adds up to one row. That problem's loss is never above the true one, and equals it where
the signs hold: if they do at its optimum, that is the true optimum.
"""

from __future__ import annotations

import numpy as np
from jaxtyping import Float, Int

from jaxfound._backend.arrays import are_finite, divide
from jaxfound._backend.concrete import NUMPY
from jaxfound._backend.types import Array
from jaxfound._optimize.interior_point import Program, Solution, follow_path

_ROUNDS = 4


def solve_screened(program: Program) -> Solution:
    """The slopes and multipliers of the solution may be those of the smaller problem."""
    Z, y = program.Z, program.y
    N, r = Z.shape
    # A sample of m rows misplaces a row by about N √(r/m) / 2 ranks. This keeps four times that.
    m = int(2.7 * (N**2 * r) ** (1 / 3))
    if max(3 * m, 4000) > N:
        return follow_path(NUMPY, False, program)
    sample = np.sort(np.random.default_rng(0).choice(N, m, replace=False))
    rows = Z[sample], y[sample], program.weights[sample]
    solution = follow_path(NUMPY, False, Program(*rows, program.penalty * m / N, *program[4:]))

    e, steps = y - Z @ solution.point.theta, solution.steps
    if not are_finite(e):
        return follow_path(NUMPY, False, program)
    distances, sides = divide(e, np.sqrt(np.einsum("nr,nr->n", Z, Z))), np.sign(e)
    for _ in range(_ROUNDS):
        sides = sides * _find_far_rows(distances, m)
        if 2 * np.count_nonzero(sides) < N:
            break
        solution = follow_path(NUMPY, False, _merge_rows(program, sides))
        steps += solution.steps
        wrong = sides * (y - Z @ solution.point.theta) < 0
        if solution.converged and not wrong.any():
            return solution._replace(steps=steps)
        if solution.converged and 10 * wrong.sum() < m:
            sides = sides * ~wrong
        else:
            m *= 2
    solution = follow_path(NUMPY, False, program)
    return solution._replace(steps=steps + solution.steps)


def _find_far_rows(distances: Float[Array, " N"], count: int) -> Array:
    """Select all but the `count` whose ranks are nearest to that of 0."""
    ranks = (distances < 0).sum() + np.array([-count // 2, count // 2])
    ranks = ranks.clip(0, len(distances) - 1)
    low, high = np.partition(distances, ranks)[ranks]
    return (distances < low) | (distances > high)


def _merge_rows(program: Program, sides: Int[np.ndarray, " N"]) -> Program:
    """Keep the rows of side 0, and the sum of those on each other side."""
    sums = np.array([sides == side for side in (-1, 1) if side in sides], program.y.dtype)
    near = np.flatnonzero(sides == 0)
    Z, y, weights = (np.concatenate([data[near], sums @ data]) for data in program[:3])
    return program._replace(Z=Z, y=y, weights=weights)
