"""Standard errors, tests and intervals for least squares."""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from jaxfound._assessment.covariance import KINDS, CovarianceConfig, Estimate, solve_estimate
from jaxfound._assessment.student import compute_critical_value, compute_two_sided_p
from jaxfound._assessment.tables import format_coefficient_table, make_printable
from jaxfound._backend.arrays import are_finite, get_namespace, safe_sqrt
from jaxfound._backend.memory import require_memory
from jaxfound._backend.types import Array, ArrayLike, MatrixLike, PyTree
from jaxfound._backend.values import if_concrete
from jaxfound._data.blockwise import to_dense
from jaxfound._data.folds import get_resampling_units
from jaxfound._data.frames import require_same_rows
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.model import LinearModel
from jaxfound._data.results import Role, field, record, static
from jaxfound._data.validation import as_between, as_complete_rows, format_names
from jaxfound._errors import InputError, Status


class Interval(NamedTuple):
    low: Array
    high: Array


@record
class Inference(LinearModel):
    """A least squares fit and its uncertainty. `print` it for a table. A 2-D y adds a last axis T.

    Whatever the data do not determine is NaN: a coefficient, its statistics, or a prediction.

    Attributes:
        stderr: (D,). The standard errors of `coef`.
        intercept_stderr: (). 0 without an intercept.
        identified: Always (D,). False for a column that the others can reproduce.
        residual_std: (). The estimated standard deviation of the noise in a row of weight 1.
        r2: (). The share of variance explained; without an intercept, of the sum of squares.
        adjusted_r2: (). The same with a correction for the number of coefficients.
        degrees_of_freedom: Of the t distribution: observations minus rank, or clusters minus 1.
        covariance: The kind of the standard errors.
    """

    stderr: Float[Array, "D *T"]
    intercept_stderr: Float[Array, "*T"]
    identified: Bool[Array, " D"]
    residual_std: Float[Array, "*T"]
    r2: Float[Array, "*T"]
    adjusted_r2: Float[Array, "*T"]
    degrees_of_freedom: Float[Array, ""]
    _estimate: Estimate = field(Role.HIDDEN)
    covariance: str = static()

    @property
    def status(self) -> Int[Array, "*T"]:
        xp = get_namespace(self.residual_std)
        return xp.where(xp.isfinite(self.residual_std), Status.OK.value, Status.FAILED.value)

    @property
    def t(self) -> Float[Array, "D *T"]:
        return _divide_by_stderr(self.coef, self.stderr)

    @property
    def intercept_t(self) -> Float[Array, "*T"]:
        return _divide_by_stderr(self.intercept, self.intercept_stderr)

    @property
    def p(self) -> Float[Array, "D *T"]:
        """Two-sided, for the hypothesis that a coefficient is 0."""
        return compute_two_sided_p(self.t, self.degrees_of_freedom)

    @property
    def intercept_p(self) -> Float[Array, "*T"]:
        return compute_two_sided_p(self.intercept_t, self.degrees_of_freedom)

    def coef_interval(self, level: float = 0.95) -> Interval:
        return self._make_interval(self.coef, self.stderr, level)

    def intercept_interval(self, level: float = 0.95) -> Interval:
        return self._make_interval(self.intercept, self.intercept_stderr, level)

    def predict(self, X: MatrixLike) -> Float[Array, "N *T"]:
        estimate, X = self._estimate, self.features(X, len(self.coef))
        determined = estimate.null_space.determines(X, estimate.coordinates.centre)
        return self._shaped(_where_known(determined[:, None], estimate.predict(X)))

    def features(self, X: MatrixLike, count: int) -> Array:
        return to_dense(as_complete_rows(X, self.feature_names, count))

    def mean_interval(self, X: MatrixLike, level: float = 0.95) -> Interval:
        """A confidence interval for the expected y at each row of `X`."""
        return self._make_interval(self.predict(X), safe_sqrt(self._mean_variance(X)), level)

    def prediction_interval(self, X: MatrixLike, level: float = 0.95) -> Interval:
        """An interval for a new y of weight 1 at each row. It assumes normal noise of one size."""
        of_fit = _get_critical_value(level, self.degrees_of_freedom) ** 2 * self._mean_variance(X)
        of_noise = _get_critical_value(level, self._estimate.residual_freedom) * self.residual_std
        centre, margin = self.predict(X), safe_sqrt(of_fit + of_noise[None] ** 2)
        return Interval(centre - margin, centre + margin)

    def table(self, level: float = 0.95) -> str:
        """Each coefficient with its standard error, t, p and interval, as plain text."""
        slopes = self.coef, self.stderr, self.t, self.p, *self.coef_interval(level)
        levels = self.intercept, self.intercept_stderr, self.intercept_t, self.intercept_p
        levels += self.intercept_interval(level)  # type: ignore[assignment]
        names = ("intercept", *format_names(self.feature_names, len(self.coef)))
        rows = np.concatenate([np.array(levels)[None], np.stack(slopes, axis=1)])
        first = int(self._estimate.coordinates.level == 0)
        sections = []
        for t, part in enumerate(np.moveaxis(rows.reshape(len(names), 6, -1), 2, 0)):
            r2, adjusted, std = (
                np.ravel(a)[t] for a in (self.r2, self.adjusted_r2, self.residual_std)
            )
            sections.append(
                (
                    f"target {make_printable(self.target_names[t] if self.target_names else t)}\n"
                    if self.coef.ndim == 2
                    else ""
                )
                + format_coefficient_table(names[first:], part[first:], level)
                + f"\nR² {r2:.4g}, adjusted {adjusted:.4g}, residual standard deviation {std:.4g}"
            )
        return (
            "\n\n".join(sections) + f"\n{float(self._estimate.n_observations):,.10g} observations, "
            f"{self.covariance} standard errors, "
            f"t with {float(self.degrees_of_freedom):,.10g} degrees of freedom"
        )

    def __str__(self) -> str:
        return (
            repr(self)
            if self.identified.ndim > 1
            else if_concrete(Inference.table, self) or repr(self)
        )

    def _shaped(self, values: Array) -> Array:
        return values[..., 0][()] if self.coef.ndim == 1 else values

    def _mean_variance(self, X: MatrixLike) -> Array:
        coordinates, X = self._estimate.coordinates, self.features(X, len(self.coef))
        white = coordinates.transform_centred(coordinates.centre.remove(X))
        return self._shaped(self._estimate.variance(white))

    def _make_interval(self, centre: Array, stderr: Array, level: float) -> Interval:
        margin = _get_critical_value(level, self.degrees_of_freedom) * stderr
        return Interval(centre - margin, centre + margin)


def _get_critical_value(level: float, freedom: Array) -> Array:
    return compute_critical_value(as_between(level, "level", 0, 1), freedom)


def inference(
    X: MatrixLike,
    y: ArrayLike,
    *,
    covariance: Literal["classical", "HC0", "HC1", "HC2", "HC3"] | None = None,
    groups: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    weights_are: Literal["counts", "precisions"] = "counts",
    fit_intercept: bool = True,
) -> Inference:
    """`least_squares`, with standard errors, tests and intervals.

    Args:
        covariance: "classical" assumes independent noise of one size, and is the default. "HC0" to
            "HC3" allow a different size in each row; "HC3" is the safest in small samples.
        groups: A cluster label per row, for standard errors that allow any correlation inside a
            cluster. They have the usual small-sample factor, or none with `covariance="HC0"`.
        weights_are: "counts" if weight 3 is three observations, or "precisions" if it is one
            observation whose noise has a third of the variance.
    """
    inputs = ValidatedInputs.validate(X, y, sample_weight, fit_intercept, True)
    (N, D), Y = inputs.X.shape, inputs.y.reshape(len(inputs.y), -1)
    kinds = KINDS if groups is None else ("HC1", "HC0")
    kind = kinds[0] if covariance is None else covariance
    if kind not in kinds:
        condition = "" if groups is None else "With groups, "
        raise InputError(f"{condition}covariance must be one of {kinds}, not {covariance!r}.")
    if weights_are not in ("counts", "precisions"):
        raise InputError(f'weights_are must be "counts" or "precisions", not {weights_are!r}.')
    if D + inputs.fit_intercept >= N:
        raise InputError(
            f"{N} rows cannot give {D + inputs.fit_intercept} coefficients and the noise; "
            "use more rows or fewer columns, or jf.bootstrap for the variability of ridge."
        )
    require_same_rows(inputs.index, groups=groups)
    clusters, count = (None, 0) if groups is None else get_resampling_units(groups, N)
    if kind != "classical":
        size = 24 * Y.shape[1] * D * (D + count)
        require_memory(size, "The robust covariances", "pass fewer targets at a time")
    one_target, inputs = inputs.y.ndim == 1, inputs.replace(y=Y)
    estimate = inputs.replace_zero_weight_rows().run(
        solve_estimate,
        np.zeros(1),
        clusters,
        CovarianceConfig(kind, count, weights_are == "counts"),
    )
    if if_concrete(lambda e: not (e.degrees_of_freedom > 0 and are_finite(e.factor)), estimate):
        raise InputError(
            "The weights leave too few observations or clusters to estimate the noise. If they "
            'are not counts of observations, pass weights_are="precisions".'
        )
    return _summarize(estimate, one_target, kind if groups is None else "clustered")


def _summarize(estimate: Estimate, one_target: bool, covariance: str) -> Inference:
    coordinates, known = estimate.coordinates, estimate.null_space.identified
    xp, origin = get_namespace(estimate.coef), -coordinates.centre.mean[None]
    slopes = estimate.variance(xp.pad(coordinates.whitening, ((0, 0), (0, 1))))
    level, has_level = (
        estimate.variance(coordinates.transform_centred(origin)),
        estimate.null_space.determines(0 * origin, coordinates.centre),
    )
    fields: dict[str, PyTree] = {
        "coef": _where_known(known[:, None], estimate.coef),
        "stderr": _where_known(known[:, None], safe_sqrt(slopes)),
        "intercept": _where_known(has_level, estimate.intercept),
        "intercept_stderr": _where_known(has_level, safe_sqrt(level[0])),
        "residual_std": safe_sqrt(estimate.residual_variance),
        "r2": estimate.r2,
        "adjusted_r2": estimate.adjusted_r2,
    }
    return Inference(
        **{name: value[..., 0][()] if one_target else value for name, value in fields.items()},
        identified=known,
        degrees_of_freedom=estimate.degrees_of_freedom[()],
        _estimate=estimate,
        covariance=covariance,
        feature_names=estimate.feature_names,
        target_names=estimate.target_names,
    )


def _where_known(known: Array, values: Array) -> Array:
    return get_namespace(known, values).where(known, values, np.nan)


def _divide_by_stderr(estimate: Array, stderr: Array) -> Array:
    with np.errstate(all="ignore"):  # a perfect fit has standard errors of 0
        return estimate / stderr
