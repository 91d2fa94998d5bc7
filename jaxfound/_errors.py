"""Exceptions, warnings and status codes."""

import enum
import inspect
import warnings


class InputError(ValueError):
    """The data or an option cannot be used. The message names the cause and the remedy."""


class NumericalError(ArithmeticError):
    """Valid input whose answer does not fit the floating-point type."""


class DivergenceError(NumericalError):
    """An iteration moved away from the minimum, because its step was too large."""


class ConvergenceWarning(UserWarning):
    """An iteration ended before it reached the minimum."""


class GridEdgeWarning(UserWarning):
    """The best alpha is at the edge of the caller's grid, and a better one lies beyond it."""


class Status(enum.IntEnum):
    """How a fit ended. Under a JAX transform this stands in for an exception."""

    OK = 0
    FAILED = 1
    """The results are NaN. The same call outside the transform raises an error that says why."""
    NOT_CONVERGED = 2
    """An iteration ended before it met its tolerance. The result is its last iterate."""
    DIVERGED = 3
    """An iteration's step was too large. The parameters are NaN."""
    STOPPED_EARLY = 4
    """The validation loss stopped falling. The parameters are those at which it was least."""


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called into this package."""
    frame, level = inspect.currentframe(), 1
    while frame is not None and frame.f_globals.get("__name__", "").startswith("jaxfound."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, category, stacklevel=level)


class NotFiniteError(Exception):
    """A solver produced NaN or infinity. `ValidatedInputs` turns it into a public error."""


class InaccurateError(Exception):
    """No method was accurate enough, which happens only without the rows that QR needs."""
