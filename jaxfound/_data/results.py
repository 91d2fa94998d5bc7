"""Results as immutable pytrees with a short `repr`, whose fields declare their roles."""

from __future__ import annotations

import dataclasses
import enum
import functools
from typing import Any, dataclass_transform

import jax
import numpy as np

from jaxfound._backend.types import Array
from jaxfound._backend.values import if_concrete


class Role(enum.Flag):
    """How a solver's field is converted for the caller. By default its last axis is the targets."""

    NONE = 0
    SHARED = enum.auto()
    """It has no axis of targets."""
    FINITE = enum.auto()
    """A value that is not finite means that the fit failed."""
    PENALTY = enum.auto()
    """Callers with host data get it exactly as they gave it, whatever the dtype of X."""
    Y_LEVEL = enum.auto()
    """It moves with a constant that is added to y."""
    INTERCEPT = enum.auto()
    """It moves with a constant that is added to X, by the product with the `COEF` field."""
    COEF = enum.auto()
    STATUS = enum.auto()
    """It becomes `Status.FAILED` if the result is invalid."""
    HIDDEN = enum.auto()
    """`repr` omits it."""


def field(role: Role, **options: Any) -> Any:
    """Declare a field with a role."""
    return dataclasses.field(metadata={"role": role}, **options)


def static(**options: Any) -> Any:
    """Declare a hashable field that transforms leave unchanged and `repr` omits."""
    return dataclasses.field(metadata={"static": True, "role": Role.HIDDEN}, **options)


def get_roles(result: object) -> dict[str, Role]:
    """Return the role of each field that holds arrays."""
    return _get_class_roles(type(result))  # type: ignore[arg-type]


@functools.cache
def _get_class_roles(cls: type) -> dict[str, Role]:
    fields = (each for each in dataclasses.fields(cls) if "static" not in each.metadata)
    return {each.name: each.metadata.get("role", Role.NONE) for each in fields}


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field, field, static))
def record[Class](cls: type[Class]) -> type[Class]:
    """Make a class a frozen dataclass and a pytree."""
    cls.__repr__ = _format_record  # type: ignore[method-assign]
    frozen = dataclasses.dataclass(frozen=True, repr=False, eq=False)(cls)
    return jax.tree_util.register_dataclass(frozen)


def _format_record(result: object) -> str:
    shown = [
        f"{name}={_format_value(value)}"
        for name, role in get_roles(result).items()
        if Role.HIDDEN not in role and (value := getattr(result, name)) is not None
    ]
    return f"{type(result).__name__}({', '.join(shown)})"


def _format_value(value: object) -> str:
    if isinstance(value, dict):
        items = (f"{key!r}: {_format_value(item)}" for key, item in value.items())
        return "{" + ", ".join(items) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(map(_format_value, value)) + "]"
    if not isinstance(value, Array | np.generic):
        return repr(value)
    if value.size > 4 or value.ndim > 1 or (values := if_concrete(np.asarray, value)) is None:
        return f"{value.dtype}{list(value.shape)}"
    return np.array2string(values, formatter={"float": "{:.4g}".format})
