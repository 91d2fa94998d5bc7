"""Polynomials in one or many inputs."""

from __future__ import annotations

import functools
import itertools
import math

import numpy as np
from jaxtyping import Float, Int

from jaxfound._backend.arrays import get_namespace
from jaxfound._backend.types import Array, ArrayLike, MatrixLike
from jaxfound._data.folds import require_count
from jaxfound._data.results import record, static
from jaxfound._errors import InputError
from jaxfound.features._basis import Basis, Sample

Term = tuple[tuple[int, int], ...]
"""The (input, power) of each factor."""

_MAX_TERMS = 10**6


@record
class Polynomial(Basis):
    """Products of one polynomial per input, in order of total degree, without the constant.

    Attributes:
        degree: The highest total degree.
        interactions: Whether a feature may involve several inputs.
        raw: Whether the factors are plain powers, not Legendre polynomials.
        two_valued: For each input, whether its higher powers would repeat the first.
    """

    degree: int = static()
    interactions: bool = static()
    raw: bool = static()
    two_valued: tuple[bool, ...] = static()

    @property
    def size(self) -> int:
        pairs, others = sum(self.two_valued), len(self.two_valued) - sum(self.two_valued)
        if not self.interactions:
            return pairs + others * self.degree
        used = range(min(pairs, self.degree) + 1)
        return (
            sum(math.comb(pairs, k) * math.comb(others + self.degree - k, others) for k in used) - 1
        )

    @property
    def names(self) -> tuple[str, ...]:
        """Such as `age^2*dose` for plain powers, and `P2(age)*P1(dose)` for Legendre's."""
        inputs = Basis.names.fget(self)  # type: ignore[attr-defined]

        def factor(j: int, power: int) -> str:
            if not self.raw:
                return f"P{power}({inputs[j]})"
            return inputs[j] if power == 1 else f"{inputs[j]}^{power}"

        return tuple("*".join(itertools.starmap(factor, term)) for term in self._layout()[0])

    def expand(self, scaled: Float[Array, "n D"]) -> Float[Array, "n size"]:
        xp, (terms, factors) = get_namespace(scaled), self._layout()
        table = [xp.ones_like(scaled.T), scaled.T]
        for k in range(1, sum(power for _, power in terms[-1])):
            following = scaled.T * table[k]
            if not self.raw:
                following = ((2 * k + 1) * following - k * table[k - 1]) / (k + 1)
            table.append(following)
        columns = xp.concatenate(table)
        return functools.reduce(xp.multiply, (columns[chosen] for chosen in factors)).T

    def _layout(self) -> tuple[list[Term], Int[np.ndarray, "factors size"]]:
        return _layout(self.two_valued, self.degree, self.interactions)


@functools.lru_cache(4)
def _layout(
    two_valued: tuple[bool, ...], degree: int, interactions: bool
) -> tuple[list[Term], Int[np.ndarray, "factors size"]]:
    """The terms, and where their factors are in a table of each input's polynomials, by degree."""
    D = len(two_valued)
    level: list[Term] = [((j, 1),) for j in range(D)]
    terms = list(level)
    for _ in range(1, degree):
        level, shorter = [], level
        for *rest, (last, power) in shorter:
            if not two_valued[last]:
                level.append((*rest, (last, power + 1)))
            if interactions:
                level.extend((*rest, (last, power), (j, 1)) for j in range(last + 1, D))
        terms.extend(level)
    indices = ([power * D + j for j, power in term] for term in terms)
    return terms, np.array(list(itertools.zip_longest(*indices, fillvalue=0)))


def polynomial(
    X: MatrixLike,
    degree: int,
    *,
    interactions: bool = True,
    raw: bool = False,
    sample_weight: ArrayLike | None = None,
) -> Polynomial:
    """A basis for the polynomials of total degree up to `degree`.

    Args:
        X: Shape (N, D), or (N,) for one input. A column of two values gets no higher powers.
        interactions: Whether to include products of different inputs.
        raw: Whether to use plain powers of X. By default each input's range is mapped to [−1, 1]
            and the factors are Legendre polynomials, which stay well conditioned at high degree.
        sample_weight: Rows of weight 0 are left out.
    """
    require_count(degree, "degree", 1)
    sample = Sample.validate(X, sample_weight)
    sample.require_concrete("which powers there are")
    X = np.asfortranarray(sample.X)  # NumPy is slow to reduce short rows
    low, high = X.min(0), X.max(0)
    two_valued = ((low == X) | (high == X)).all(0)
    shift, scale = low / 2 + high / 2, np.where(high > low, high / 2 - low / 2, 1)
    if raw:
        shift, scale = np.zeros_like(shift), np.ones_like(scale)
    basis = Polynomial(
        shift,
        scale,
        input_names=sample.names,
        degree=int(degree),
        interactions=bool(interactions),
        raw=bool(raw),
        two_valued=tuple(two_valued.tolist()),
    )
    if max(basis.size, degree) > _MAX_TERMS:
        raise InputError(
            f"Degree {degree} in {len(shift)} inputs makes {basis.size:,} features, and the limit "
            f"is {_MAX_TERMS:,}; lower the degree or pass interactions=False."
        )
    return basis
