"""Bases that expand the columns of X. Each is fitted once, then applies unchanged to new rows."""

from jaxfound.features._basis import Basis, standardizer
from jaxfound.features._gaussian import Fourier, Radial, radial, random_fourier
from jaxfound.features._polynomial import Polynomial, polynomial

__all__ = [
    "Basis",
    "Fourier",
    "Polynomial",
    "Radial",
    "polynomial",
    "radial",
    "random_fourier",
    "standardizer",
]
