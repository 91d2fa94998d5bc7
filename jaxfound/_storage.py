"""Save results to a .npz file without pickle, and load them again.

The entry `jaxfound` is JSON: `{"format": 1, "value": ...}`. In a value, None, booleans, numbers and
text stand for themselves, and anything else is a pair `[tag, content]` that `_encode` defines.
"""

from __future__ import annotations

import json
import os
import secrets
import shutil
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxfound import features
from jaxfound._assessment.bootstrap import BiasVariance, BootstrapResult
from jaxfound._assessment.covariance import Coordinates, Estimate
from jaxfound._assessment.curves import Curve
from jaxfound._assessment.diagnose import Diagnosis
from jaxfound._assessment.identification import NullSpace
from jaxfound._assessment.inference import Inference
from jaxfound._assessment.nested import NestedCVResult
from jaxfound._assessment.risk import Risk
from jaxfound._backend.memory import require_memory
from jaxfound._backend.types import Array
from jaxfound._backend.values import if_concrete
from jaxfound._data.factored import Factored
from jaxfound._data.model import LinearModel
from jaxfound._errors import InputError
from jaxfound._linalg.moments.centre import Centre
from jaxfound._linalg.moments.moments import Moments
from jaxfound._models.descent.solve import DescentResult
from jaxfound._models.ridge.banded import BandedCVResult
from jaxfound._models.ridge.fits import RidgePath
from jaxfound._models.ridge.path_solver import RidgeCVResult
from jaxfound._models.ridge.polynomial_cv import PolynomialCVResult
from jaxfound._models.robust.fits import RobustResult
from jaxfound._optimize.grid_search import GridSearchResult
from jaxfound._optimize.loop import History, MinimizeResult
from jaxfound._selection.cross_validate import CrossValidationResult, predict_method
from jaxfound._streaming.fold_moments import DtypeNames, FoldMoments

FORMAT = 1
"""The tags and keys of `_SCHEMAS` are part of it: to change them, increment it and migrate."""


class _Schema(NamedTuple):
    """How one class is stored. Renaming the class or a field changes only `cls` or `renamed`."""

    cls: type
    keys: str
    """The keys in the file, separated by spaces."""
    renamed: Mapping[str, str] = {}
    """The field name for each key that differs from it."""

    @property
    def fields(self) -> dict[str, str]:
        return {key: self.renamed.get(key, key) for key in self.keys.split()}


_MODEL, _BASIS = "coef intercept feature_names target_names", "shift scale input_names"
_PATH, _ERRORS = f"{_MODEL} alphas degrees_of_freedom", "error fold_error standard_error"
_SCHEMAS = {
    "LinearModel": _Schema(LinearModel, _MODEL),
    "Factored": _Schema(Factored, "left right"),
    "RidgePath": _Schema(RidgePath, _PATH),
    "RidgeCVResult": _Schema(RidgeCVResult, f"{_PATH} {_ERRORS} alpha score predictions"),
    "BandedCVResult": _Schema(
        BandedCVResult, f"{_MODEL} alpha share error fold_error single_alpha_error bands"
    ),
    "PolynomialCVResult": _Schema(
        PolynomialCVResult, f"{_MODEL} {_ERRORS} basis degree alpha degrees alphas"
    ),
    "CrossValidationResult": _Schema(
        CrossValidationResult, f"{_ERRORS} model params predictor n_features feature_names"
    ),
    "NestedCVResult": _Schema(NestedCVResult, f"{_ERRORS} alpha score predictions"),
    "RobustResult": _Schema(RobustResult, f"{_MODEL} scale steps status"),
    "DescentResult": _Schema(DescentResult, f"{_MODEL} loss steps history status"),
    "MinimizeResult": _Schema(MinimizeResult, "params loss steps status history"),
    "History": _Schema(History, "loss validation_loss iterates"),
    "GridSearchResult": _Schema(GridSearchResult, "params loss index status surface"),
    "FoldMoments": _Schema(
        FoldMoments,
        "rows batches rows_with_weight parts folds one_target types feature_names target_names",
    ),
    "Moments": _Schema(Moments, "weight x y xx xy yy"),
    "Centre": _Schema(Centre, "shift rest"),
    "Types": _Schema(DtypeNames, "features results products"),
    "Basis": _Schema(features.Basis, _BASIS),
    "Polynomial": _Schema(features.Polynomial, f"{_BASIS} degree interactions raw two_valued"),
    "Radial": _Schema(features.Radial, f"{_BASIS} centres"),
    "Fourier": _Schema(features.Fourier, f"{_BASIS} frequencies phases"),
    "Inference": _Schema(
        Inference,
        f"{_MODEL} stderr intercept_stderr identified residual_std r2 adjusted_r2 "
        "degrees_of_freedom _estimate covariance",
    ),
    "Estimate": _Schema(
        Estimate,
        f"{_MODEL} coordinates null_space root factor confounded residual_variance r2 "
        "adjusted_r2 n_observations residual_freedom degrees_of_freedom",
    ),
    "Coordinates": _Schema(Coordinates, "centre whitening level"),
    "NullSpace": _Schema(NullSpace, "vectors scale slack"),
    "Diagnosis": _Schema(
        Diagnosis,
        "rank singular_values condition_number gram_condition_number penalised_condition_number "
        "largest_stable_step variance_inflation constant_columns collinear_columns",
    ),
    "BootstrapResult": _Schema(
        BootstrapResult,
        f"{_PATH} error coef_variability intercept_variability prediction_variability",
    ),
    "BiasVariance": _Schema(BiasVariance, "alphas error variance bias2_plus_noise"),
    "Curve": _Schema(Curve, "axis values train_error error standard_error"),
    "Risk": _Schema(
        Risk,
        "axes error noise bias2 variance model_bias2 estimation_bias2 cross_term "
        "estimation_error train_error optimism standard_error",
    ),
}
_CONTAINERS = {"tuple": tuple, "list": list, "dict": dict, "OrderedDict": OrderedDict}
_TAGS: dict[type, str] = {schema.cls: tag for tag, schema in _SCHEMAS.items()}
_TAGS |= {cls: tag for tag, cls in _CONTAINERS.items()}


def save(path: str | os.PathLike, result: Any) -> None:
    """Write a result, a basis or moments to `path`. A file already there is replaced at once."""
    if _TAGS.get(type(result)) not in _SCHEMAS:
        remedy = (
            "its result_" if hasattr(result, "result_") else "what a jaxfound function returned"
        )
        raise InputError(f"A {type(result).__name__} cannot be saved; pass {remedy}.")
    arrays: dict[str, Any] = {}
    arrays["jaxfound"] = np.bytes_(json.dumps({"format": FORMAT, "value": _encode(result, arrays)}))
    path = Path(path).resolve()
    draft = path.with_name(f".jaxfound-{secrets.token_hex(8)}")
    try:
        with draft.open("xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            np.savez(file, **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except OSError as error:
        raise type(error)(error.errno, error.strerror or str(error), str(path)) from None
    finally:
        draft.unlink(missing_ok=True)


def load(path: str | os.PathLike) -> Any:
    """Read what `save` wrote, with NumPy arrays. Nothing in the file can run as code."""
    with open(path, "rb") as file:
        try:
            with np.lib.npyio.NpzFile(file) as arrays:
                return _read(arrays, path)
        except InputError:
            raise
        except Exception as error:  # zipfile, NumPy and json each have their own, and many
            raise InputError(
                f"{path} is damaged, or jaxfound.save did not write it ({error}); use another copy."
            ) from None


def _read(arrays: Any, path: Any) -> Any:
    if "jaxfound" not in arrays:
        raise InputError(f"jaxfound.save did not write {path}; open it with numpy.load.")
    size = sum(entry.file_size for entry in arrays.zip.infolist())
    require_memory(size, str(path), "load it on a larger machine", share=1)
    if (damaged := arrays.zip.testzip()) is not None:  # NumPy may stop reading before the checksum
        raise ValueError(f"the checksum of {damaged} is wrong")
    header = json.loads(arrays["jaxfound"].item())
    if header["format"] > FORMAT:
        raise InputError(
            f"{path} has format {header['format']}, and this jaxfound reads up to {FORMAT}; "
            "upgrade jaxfound."
        )
    return _decode(header["value"], arrays)


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    kind = type(value)
    if isinstance(value, str):
        return str(value)
    if isinstance(value, Array | np.generic):
        array, name = if_concrete(np.asarray, value), str(len(arrays))
        if array is not None and array.dtype.kind in "biufmM":
            arrays[name] = array
            return ["scalar" if isinstance(value, np.generic) else "array", name]
    elif value is None or isinstance(value, int | float):
        return value
    elif value is predict_method:
        return ["predict_method", None]
    elif (tag := _TAGS.get(kind, "")) in _CONTAINERS:
        items = value.items() if isinstance(value, dict) else value
        return [tag, [_encode(item, arrays) for item in items]]
    elif tag in _SCHEMAS:
        fields = _SCHEMAS[tag].fields.items()
        return [tag, {key: _encode(getattr(value, name), arrays) for key, name in fields}]
    raise InputError(
        f"The result holds a {kind.__name__}, which cannot be saved. A file takes jaxfound's "
        "results, concrete arrays, and names that are text or numbers."
    )


def _decode(value: Any, arrays: Any) -> Any:
    if not isinstance(value, list):
        return value
    tag, content = value
    if tag in ("array", "scalar"):
        return arrays[content] if tag == "array" else arrays[content][()]
    if tag == "predict_method":
        return predict_method
    if tag in _CONTAINERS:
        return _CONTAINERS[tag]([_decode(item, arrays) for item in content])
    schema = _SCHEMAS[tag]
    return schema.cls(
        **{name: _decode(content[key], arrays) for key, name in schema.fields.items()}
    )
