"""Gradient descent and SGD for linear models."""

from __future__ import annotations

import dataclasses
import functools

import jax
import numpy as np

from jaxfound import losses
from jaxfound._backend.arrays import cast_for_xla
from jaxfound._backend.base import Backend
from jaxfound._backend.concrete import ConcreteBackend
from jaxfound._backend.select import run_in_caller_precision, select_backend
from jaxfound._backend.sharding import with_automatic_axes
from jaxfound._backend.types import Array, ArrayLike, MatrixLike, PyTree, Scalar
from jaxfound._backend.values import if_concrete
from jaxfound._data.blockwise import to_dense
from jaxfound._data.dataset import get_working_dtype
from jaxfound._data.folds import require_count, require_key
from jaxfound._data.inputs import ValidatedInputs
from jaxfound._data.model import LinearModel
from jaxfound._data.validation import as_alpha, as_between, as_numbers
from jaxfound._errors import DivergenceError, InputError, Status
from jaxfound._linalg.whitening import Whitening, whiten
from jaxfound._models.descent.objective import Data, Loss
from jaxfound._models.descent.solve import (
    DescentConfig,
    DescentResult,
    Job,
    compute_max_stable_step,
    solve,
)
from jaxfound._optimize.loop import Limits, report_progress, trim_history, warn_unless_converged
from jaxfound._optimize.step_sizes import Schedule
from jaxfound._optimize.stochastic import Sampling


def gradient_descent(
    X: MatrixLike,
    y: ArrayLike,
    *,
    alpha: ArrayLike = 0.0,
    learning_rate: Scalar | Schedule | None = None,
    steps: int = 1000,
    loss: Loss = losses.mse,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
    init: LinearModel | None = None,
    tolerance: float | None = None,
    validation: tuple | None = None,
    patience: int = 10,
    return_iterates: bool = False,
    progress: bool = False,
) -> DescentResult:
    """Minimise `loss + (alpha / 2N) Σ coefⱼ²` by steps along its gradient.

    Args:
        X: Shape (N, D).
        y: Shape (N,), or (N, T) for T targets.
        alpha: The penalty, as in `ridge`.
        learning_rate: A step size η, or a schedule of them, for exactly β ← β − η∇L on the data as
            given. By default the columns are whitened and the step is derived.
        steps: The most steps to take.
        loss: A function `(model, X, y)` that is a mean over rows, like those of `jaxfound.losses`.
            With weights it also gets the keyword `sample_weight`.
        sample_weight: Shape (N,). N in the loss becomes their sum.
        fit_intercept: Whether to fit an unpenalised intercept.
        init: With `learning_rate`, the model to start from in place of zeros.
        tolerance: The run has converged when the gradient, for standardised columns, is this small
            beside the spread of y. By default 1e-9, or 1e-5 in float32. With 0 it takes every step
            and does not warn.
        validation: `(X, y)` or `(X, y, sample_weight)`. The run stops when their loss has not
            fallen for `patience` steps, and returns the model at which it was least.
        return_iterates: Whether `history` keeps the model of every step.
        progress: Whether to show a progress bar.

    Raises:
        DivergenceError: If `learning_rate` is too large. It gives the largest stable one.

    Warns:
        ConvergenceWarning: If the run ends short of the minimum.
    """
    inputs = ValidatedInputs.validate(X, y, sample_weight, fit_intercept)
    limits = Limits.of("steps", steps, tolerance, patience, return_iterates)
    job = _validate_job(inputs, alpha, learning_rate, init, validation)
    return _fit(inputs, job, DescentConfig(loss, inputs.fit_intercept, None), limits, progress)


def sgd(
    X: MatrixLike,
    y: ArrayLike,
    *,
    key: jax.Array,
    alpha: ArrayLike = 0.0,
    learning_rate: Scalar | Schedule | None = None,
    batch_size: int = 1,
    epochs: int = 200,
    replace: bool = False,
    average: bool = False,
    loss: Loss = losses.mse,
    sample_weight: ArrayLike | None = None,
    fit_intercept: bool = True,
    init: LinearModel | None = None,
    tolerance: float | None = None,
    validation: tuple | None = None,
    patience: int = 10,
    return_iterates: bool = False,
    progress: bool = False,
) -> DescentResult:
    """`gradient_descent` with the gradient of one random row, or a mini-batch, at each update.

    The result's `steps` and `history`, and `patience`, count epochs.

    Args:
        key: A JAX random key, which orders the rows.
        learning_rate: A step size, or a schedule such as `robbins_monro(0.1)`, for the textbook
            iteration. By default the columns are whitened, the step is derived and the noise of
            the gradients is corrected (SVRG), so the run reaches the minimum itself.
        batch_size: Rows per update. A short last batch takes a step in proportion to its size.
        epochs: The most passes over the data.
        replace: Whether to draw rows with replacement. Otherwise each epoch is a new shuffle.
        average: With `learning_rate`, whether to report the mean of all iterates.

    The other arguments are those of `gradient_descent`.
    """
    inputs = ValidatedInputs.validate(X, y, sample_weight, fit_intercept)
    limits = Limits.of("epochs", epochs, tolerance, patience, return_iterates)
    require_key(key)
    require_count(batch_size, "batch_size", 1)
    job = _validate_job(inputs, alpha, learning_rate, init, validation)._replace(key=key)
    config = DescentConfig(
        loss, inputs.fit_intercept, Sampling(int(batch_size), bool(replace), bool(average), False)
    )
    config = _specialize(select_backend((), (job, inputs.arrays)), config, job, inputs.weights)
    return _fit(inputs, job, config, limits, progress)


@functools.singledispatch
def _specialize(
    backend: Backend, config: DescentConfig, job: Job, weights: Array | None
) -> DescentConfig:
    """Leave out a penalty that is known to be 0, which is worth a program of its own in a sweep."""
    return config._replace(
        penalised=if_concrete(lambda a, _: bool(a.any()), job.alpha, weights) is not False
    )


@_specialize.register(ConcreteBackend)
def _(backend: Backend, config: DescentConfig, job: Job, weights: Array | None) -> DescentConfig:
    """No transform will process the program, so it can ask XLA for a single kernel."""
    assert config.sampling is not None
    one_kernel = config.sampling.batch_size == 1 and config.loss is losses.mse
    return config._replace(sampling=config.sampling._replace(one_kernel=one_kernel))


def _validate_job(
    inputs: ValidatedInputs,
    alpha: ArrayLike,
    rate: Scalar | Schedule | None,
    init: LinearModel | None,
    validation: tuple | None,
) -> Job:
    if callable(rate):
        rate = rate if isinstance(rate, jax.tree_util.Partial) else jax.tree_util.Partial(rate)
    elif rate is not None:
        rate = as_between(rate, "learning_rate", 0)

    shape = (inputs.X.shape[1], *inputs.y.shape[1:])
    if init is not None:
        if rate is None:
            raise InputError("init applies to the textbook iteration; pass a learning_rate too.")
        init = LinearModel(as_numbers(init.coef, "init"), as_numbers(init.intercept, "init"))
        if init.coef.shape != shape or init.intercept.shape not in ((), shape[1:]):
            raise InputError(f"init needs coef of shape {shape} and intercept {shape[1:]}.")

    if validation is not None:
        if not isinstance(validation, tuple | list) or len(validation) not in (2, 3):
            raise InputError("validation must be (X, y) or (X, y, sample_weight).")
        held = inputs.validate_other_rows("validation", *validation).drop_zero_weight_rows()
        validation = Data(to_dense(held.X), held.y, held.weights)
    return Job(None, as_alpha(alpha, inputs.y, inputs.target_names), rate, init, validation)  # type: ignore[arg-type]


def _fit(
    inputs: ValidatedInputs, job: Job, config: DescentConfig, limits: Limits, progress: bool
) -> DescentResult:
    if not callable(config.loss):
        raise InputError(f"loss must be a function such as jf.losses.mae, not {config.loss!r}.")
    unit = "step" if config.sampling is None else "epoch"

    def compute(data: dict[str, PyTree]) -> DescentResult:
        ready = _attach_data(job, inputs.replace(**data).drop_zero_weight_rows())
        with report_progress(limits, progress, unit) as shown:
            result = solve(ready, config, shown)
        if_concrete(lambda done: _require_success(done, inputs, ready, config), result)
        return result

    result = run_in_caller_precision(
        lambda: with_automatic_axes(compute, inputs.row_data), inputs.X, inputs.y
    )
    history = trim_history(result.history, result.steps)
    result = inputs.attach_names(dataclasses.replace(result, history=history))
    if_concrete(warn_unless_converged, result, limits, _describe_remedy(job, config, unit))
    return result


def _attach_data(job: Job, inputs: ValidatedInputs) -> Job:
    """The job with its rows, whitened if it has no learning rate, all in the working type."""
    dtype = jax.dtypes.canonicalize_dtype(get_working_dtype(inputs.X, inputs.y))
    X: PyTree = inputs.X  # whitening reads a sparse matrix in blocks
    job = job._replace(data=Data(X, inputs.y, inputs.weights))
    if inputs.weights is not None:  # only their ratios to each other and to alpha matter
        largest = inputs.weights.max()
        job = job._replace(
            data=job.data._replace(weights=inputs.weights / largest), alpha=job.alpha / largest
        )
    if job.learning_rate is None:
        white, held = whiten(inputs, dtype), job.validation
        no_rows = np.zeros((0, white.coordinates.shape[1]), dtype)
        job = job._replace(
            data=job.data._replace(X=white.coordinates),
            validation=held and held._replace(X=white.predict(held.X)),
            whitening=Whitening(white.coef, white.intercept, no_rows),
        )

    return jax.tree.map(lambda leaf: cast_for_xla(leaf, dtype), job._replace(key=None))._replace(
        key=job.key
    )


def _require_success(
    result: DescentResult, inputs: ValidatedInputs, job: Job, config: DescentConfig
) -> None:
    if result.status == Status.FAILED:
        inputs.require_finite()
        if job.learning_rate is None and config.loss is not losses.mse:
            raise InputError(
                "Without a learning_rate, loss may use the model and X only through their "
                "predictions, and must be finite at 0. For a penalty of your own, pass a "
                "learning_rate or use jf.minimize."
            )
        raise InputError("The loss is NaN or infinite at the start; rescale y, or check the loss.")
    if result.status == Status.DIVERGED:
        whose = "" if config.loss is losses.mse else " for squared error"
        raise DivergenceError(
            "The run diverged. On these data the largest stable learning_rate"
            f"{whose} is about {compute_max_stable_step(job, config):.3g}; pass a smaller one, "
            "or none to have the columns conditioned and the step derived."
        )


def _describe_remedy(job: Job, config: DescentConfig, unit: str) -> str:
    if job.learning_rate is None:
        return (
            f"Allow more {unit}s. If the loss has a corner, as mae has, its gradient never "
            "vanishes: jf.quantile_regression solves that exactly."
        )
    noise = ""
    if config.sampling is not None:
        fades = callable(job.learning_rate) or config.sampling.average
        noise = (
            "The noise of SGD fades slowly. " if fades else "A constant step stalls at its noise. "
        )
    return f"{noise}Allow more {unit}s, or omit learning_rate to have the step derived."
