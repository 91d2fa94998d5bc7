"""Pictures of results. They need matplotlib: `pip install "jaxfound[plot]"`.

Each function draws on `ax`, or on a new figure, and returns the axes.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxfound import losses
from jaxfound._assessment.bootstrap import BiasVariance
from jaxfound._assessment.curves import Curve
from jaxfound._assessment.risk import Risk
from jaxfound._backend.types import ArrayLike, MatrixLike
from jaxfound._data.frames import get_row_index, require_same_rows
from jaxfound._data.model import LinearModel
from jaxfound._data.validation import as_named_targets, as_numbers, format_names
from jaxfound._errors import InputError
from jaxfound._models.ridge.fits import RidgePath, least_squares
from jaxfound._models.ridge.path_solver import RidgeCVResult
from jaxfound._optimize.grid_search import grid_search

if TYPE_CHECKING:
    from matplotlib.axes import Axes

__all__ = [
    "coefficient_path",
    "cv_curve",
    "decomposition",
    "learning_curve",
    "loss_surface",
    "residuals",
]

_AXIS_TITLES = {"n_rows": "training rows"}
_PARTS = {
    "bias_variance": {"noise": "noise", "bias2": "bias²", "variance": "variance"},
    "bias": {
        "model_bias2": "model bias²",
        "estimation_bias2": "estimation bias²",
        "cross_term": "cross term",
    },
    "approximation": {
        "irreducible_error": "irreducible",
        "approximation_error": "approximation",
        "estimation_error": "estimation",
    },
    "optimism": {"train_error": "training error", "optimism": "optimism"},
}
_NAMED_PATHS = 10


def cv_curve(fit: RidgeCVResult, *, target: int | None = None, ax: Axes | None = None) -> Axes:
    """The held-out error with a band of one standard error, and the chosen alpha.

    With several targets it shows their mean, or the one numbered `target`. If a score chose alpha,
    it has an axis of its own.
    """
    _require(fit, RidgeCVResult, "ridge_cv")
    ax = _axes(ax)
    error, spread = _of_target(fit.error, target), _of_target(fit.standard_error, target)
    _line(ax, fit.alphas, error, "held out ± standard error", spread)
    chosen = np.ravel(fit.alpha)
    if len(chosen) == 1 or target is not None:
        alpha = chosen[target or 0] if len(chosen) > 1 else chosen[0]
        ax.axvline(alpha, color="black", linestyle="--", lw=1, label=f"chosen: {alpha:.3g}")
    else:
        rug = np.unique(chosen)
        style: Any = {"transform": ax.get_xaxis_transform(), "color": "black", "markersize": 12}
        ax.plot(rug, np.full(len(rug), 0.03), "|", label="chosen for some target", **style)
    if error.max() > 20 * error.min() > 0:
        ax.set_yscale("log")
    _finish(ax, "alpha", fit.alphas, "mean squared error")
    if fit.score is not None:
        _line(right := ax.twinx(), fit.alphas, _of_target(fit.score, target), "score", color="C1")
        right.set_ylabel("score", color="C1")
        ax.legend(frameon=False, loc="center left")  # the best place ignores the other axis
    return ax


def coefficient_path(
    path: RidgePath,
    *,
    target: int | None = None,
    names: Sequence | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Each coefficient against alpha. The ten that get largest are named, and the rest are grey."""
    _require(path, RidgePath, "ridge_path")
    coef: Any = np.asarray(path.coef)
    if coef.ndim == 3 and target is None and coef.shape[2] > 1:
        raise InputError("The path has several targets; choose one with target=.")
    coef = _of_target(coef.reshape(-1, *coef.shape[2:]), target).reshape(coef.shape[:2])
    ax = _axes(ax)
    titles = format_names(path.feature_names if names is None else tuple(names), coef.shape[1])
    if len(titles) != coef.shape[1]:
        raise InputError(
            f"There are {len(titles)} names for {coef.shape[1]} columns; pass one each."
        )
    largest, order = np.argsort(-abs(coef).max(0)), np.argsort(path.alphas)
    alphas, coef = np.asarray(path.alphas)[order], coef[order]
    if len(largest) > _NAMED_PATHS:
        ax.plot(alphas, coef[:, largest[_NAMED_PATHS:]], color="0.8", lw=0.5)
    lines = ax.plot(alphas, coef[:, largest[:_NAMED_PATHS]])
    ax.axhline(0, color="black", lw=0.5)
    _finish(ax, "alpha", alphas, "coefficient", legend=False)
    _legend(ax, lines, [titles[j] for j in largest[:_NAMED_PATHS]], ncols=2)
    return ax


def learning_curve(curve: Curve, *, target: int | None = None, ax: Axes | None = None) -> Axes:
    """Training and held-out error, from `learning_curve`, `validation_curve` or `degree_curve`."""
    _require(curve, Curve, "learning_curve, validation_curve or degree_curve")
    ax, error = _axes(ax), _of_target(curve.error, target)
    _line(ax, curve.values, error, "held out", _of_target(curve.standard_error, target))
    _line(ax, curve.values, _of_target(curve.train_error, target), "training")
    _limit_height(ax, error)
    return _finish(ax, curve.axis, curve.values, "mean squared error")


def decomposition(
    result: Risk | BiasVariance,
    parts: str = "bias_variance",
    *,
    target: int | None = None,
    ax: Axes | None = None,
    **at: Any,
) -> Axes:
    """The parts of the test error, and their sum.

    Args:
        parts: For a `Risk`: "bias_variance", "bias", "approximation" or "optimism".
        at: For a `Risk` with several axes, a value on each axis but one, such as `degree=3`.
    """
    _require(result, Risk | BiasVariance, "bias_variance, simulate or ridge_risk")
    if parts not in _PARTS:
        raise InputError(f"parts must be one of {tuple(_PARTS)}, not {parts!r}.")
    if isinstance(result, BiasVariance):
        if parts != "bias_variance":
            raise InputError("Real data cannot give those parts; use simulate or ridge_risk.")
        if at:
            raise InputError(f"This result has the one axis alpha; drop {', '.join(at)}.")
        axis, values = "alpha", result.alphas
        titles = {"bias2_plus_noise": "bias² + noise", "variance": "variance"}
    elif target not in (None, 0):
        raise InputError("A simulation has one target; drop target.")
    else:
        axis, values, index = _slice(result, at)
        titles = _PARTS[parts]

    def read(name: str) -> tuple[Any, Any]:
        """A part along the axis, and its standard error if it has one."""
        if isinstance(result, BiasVariance):
            return _of_target(getattr(result, name), target), None
        part, spreads = np.asarray(getattr(result, name))[index], result.standard_error
        return part, None if spreads is None else np.asarray(getattr(spreads, name))[index]

    ax = _axes(ax)
    for name, title in titles.items():
        part, spread = read(name)
        _line(ax, values, part, title, spread)
    name, title = ("bias2", "bias²") if parts == "bias" else ("error", "test error")
    total, spread = read(name)
    _line(ax, values, total, title, spread, color="black", linestyle="--")
    if parts != "bias":
        _limit_height(ax, total)
    return _finish(ax, axis, values, "mean squared error")


def _slice(risk: Risk, at: dict[str, Any]) -> tuple[str, Any, tuple]:
    free = [name for name in risk.axes if name not in at]
    free = [name for name in free if len(risk.axes[name]) > 1] or free[:1]
    if len(free) != 1 or set(at) - set(risk.axes):
        raise InputError(f"The result has the axes {list(risk.axes)}; fix all but one by keyword.")
    index: list[Any] = []
    for name, values in risk.axes.items():
        matches = np.flatnonzero(np.isclose(values, at.get(name, values), atol=0))
        if not matches.size:
            raise InputError(f"{name}={at[name]} is not one of {np.asarray(values).tolist()}.")
        index.append(slice(None) if name == free[0] else matches[0])
    return free[0], risk.axes[free[0]], tuple(index)


def loss_surface(
    X: MatrixLike,
    y: ArrayLike,
    runs: dict[str, Any] | None = None,
    *,
    loss: Callable = losses.mse,
    ax: Axes | None = None,
) -> Axes:
    """Contours of a loss over the intercept and the one slope, with the paths of descent runs.

    Args:
        X: Shape (N, 1).
        runs: Results of `gradient_descent` or `sgd` with `return_iterates=True`, by label.
    """
    X, runs = np.asarray(as_numbers(X, "X")), runs or {}
    if X.shape[1:] != (1,) or np.ndim(y) != 1:
        raise InputError("A surface shows one slope and the intercept; pass X (N, 1) and y (N,).")
    if any(run.history.iterates is None for run in runs.values()):
        raise InputError("A run has no path to draw; make it with return_iterates=True.")
    best, y = least_squares(X, y), np.asarray(as_numbers(y, "y"))
    paths = [
        np.c_[run.history.iterates.intercept, run.history.iterates.coef] for run in runs.values()
    ]
    points = np.concatenate([np.array([[best.intercept, best.coef[0]], [0, 0]]), *paths])
    low, high = points.min(0), points.max(0)
    # Each axis gets a margin that moves the predictions about as much.
    effect = np.array([1, np.sqrt(np.mean(X**2.0)) or 1])
    margin = 0.4 * (((high - low) * effect).max() or 1) / effect
    grid = np.linspace(low - margin, high + margin, 150).T
    search = grid_search(lambda p: loss(LinearModel(p[1:], p[0]), X, y), grid, return_surface=True)

    ax, surface = _axes(ax), np.asarray(search.surface).T
    levels = np.unique(np.nanquantile(surface, np.geomspace(0.002, 0.9, 14)))
    ax.contour(*grid, surface, levels, colors="0.75", linewidths=0.8)
    lines = [ax.plot(*path.T, ".-", lw=1, markersize=4)[0] for path in paths]
    lines += ax.plot(*points[0], "*", color="black", markersize=10)
    ax.set(xlabel="intercept", ylabel="slope")
    _legend(ax, lines, [*map(str, runs), "least squares"])
    return ax


def residuals(
    model: Any, X: MatrixLike, y: ArrayLike, *, target: int | None = None, ax: Axes | None = None
) -> Axes:
    """Residuals against predictions, with their means in bins. A pattern is a missed effect."""
    require_same_rows(get_row_index(X), y=y)
    fitted = np.asarray(model.predict(X))
    y = np.asarray(as_named_targets(y, np.shape(X)[0], getattr(model, "target_names", None)))
    if fitted.shape != y.shape:
        raise InputError(f"y has shape {y.shape} but the model predicts {fitted.shape}.")
    if y.ndim == 2 and y.shape[1] > 1 and target is None:
        raise InputError("The model has several targets; choose one with target=.")
    fitted, errors = _of_target(fitted, target), _of_target(y - fitted, target)
    ax, many = _axes(ax), len(y) > 5000
    ax.plot(fitted, errors, "," if many else ".", alpha=0.5, rasterized=many)
    bins = np.array_split(np.argsort(fitted), math.ceil(len(y) ** (1 / 3)))
    ax.plot(*([values[rows].mean() for rows in bins] for values in (fitted, errors)), "o-")
    ax.axhline(0, color="black", lw=0.5)
    ax.set(xlabel="prediction", ylabel="residual")
    return ax


def _require(result: Any, kind: Any, source: str) -> None:
    if not isinstance(result, kind):
        raise InputError(f"This plot takes the result of {source}, not {type(result).__name__}.")


def _axes(ax: Axes | None) -> Axes:
    if ax is not None:
        return ax
    try:
        from matplotlib import pyplot
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError('Plots need matplotlib: pip install "jaxfound[plot]"') from error
    return pyplot.subplots(layout="constrained")[1]


def _of_target(values: Any, target: int | None) -> np.ndarray:
    """One target's column, or the mean over the targets that have values."""
    values = np.asarray(values).reshape(len(values), -1)
    if target is None:
        return np.ma.masked_invalid(values).mean(1).filled(np.nan)
    if target not in range(values.shape[1]):
        raise InputError(
            f"target must be a number from 0 to {values.shape[1] - 1}, not {target!r}."
        )
    return values[:, target]


def _line(ax: Any, x: Any, y: ArrayLike, label: str, spread: Any = None, **style: Any) -> None:
    order = np.argsort(x)
    x, y = np.asarray(x)[order], np.asarray(y)[order]
    (line,) = ax.plot(x, y, marker="." if len(x) < 25 else "", label=label, **style)
    if spread is not None:
        ax.fill_between(
            x, y - spread[order], y + spread[order], color=line.get_color(), alpha=0.2, lw=0
        )


def _limit_height(ax: Axes, error: np.ndarray) -> None:
    """An overfitted model's error can be so large that it would flatten everything else."""
    if np.nanmax(error) > (top := 5 * np.nanmedian(error)):
        ax.set_ylim(0, top)


def _finish(ax: Axes, axis: str, values: Any, quantity: str, legend: bool = True) -> Axes:
    values = np.asarray(values)
    positive = values[values > 0]
    if positive.size and positive.max() > 30 * positive.min():
        if len(positive) == len(values):
            ax.set_xscale("log")
        else:
            ax.set_xscale("symlog", linthresh=10 ** np.floor(np.log10(positive.min())))
            ax.set_xlim(values.min(), values.max())
    elif values.dtype.kind in "iu":
        ax.locator_params(axis="x", integer=True)
    ax.set_xlabel(_AXIS_TITLES.get(axis, axis), parse_math=False)
    ax.set_ylabel(quantity)
    if legend:
        ax.legend(frameon=False)
    return ax


def _legend(ax: Axes, lines: list, titles: list[str], **options: Any) -> None:
    """Users' names stay text, even with dollar signs or a leading underscore."""
    legend = ax.legend(lines, ["-"] * len(lines), frameon=False, **options)
    for text, title in zip(legend.get_texts(), titles, strict=True):
        text.set(text=title, parse_math=False, usetex=False)
