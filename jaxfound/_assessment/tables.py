"""Plain-text layout."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float


def make_printable(name: object) -> str:
    """A name on one line, with no control characters for a terminal to obey."""
    return text if (text := str(name)).isprintable() else repr(text)


def format_coefficient_table(
    names: Sequence[str], rows: Float[np.ndarray, "n 6"], level: float
) -> str:
    """A line for each row of (estimate, standard error, t, p, low, high)."""
    names = [make_printable(name) for name in names]
    tail, width = 50 * (1 - level), max(map(len, names))
    titles = "coef", "stderr", "t", "p", f"{tail:.4g}%", f"{100 - tail:.6g}%"
    lines = [" " * width + "".join(f"{title:>12}" for title in titles)]
    for name, row in zip(names, rows, strict=True):
        cells = (f"{value:>12.{digits}g}" for value, digits in zip(row, "533255", strict=True))
        text = "".join(cells)
        if np.isnan(row[0]):
            text = "  not identified"
        elif np.isnan(row[1]):
            text = f"{text[:12]}  no standard error: it depends on a single cluster"
        lines.append(name.ljust(width) + text)
    return "\n".join(lines)
