"""What a Python value holds, in a form that tells later whether it has changed."""

import sys
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from adcc.parse.trace import is_internal
from adcc.parse.values import Record, Tensor, members_of

FLOATS, INTEGERS = (float, np.floating), (int, np.integer)

_IMMUTABLE = (str, bytes, bool, int, complex, range, type(None), np.generic)
_OPAQUE = (*_IMMUTABLE, float, tuple, slice, set, frozenset, FunctionType, MethodType, BuiltinFunctionType, np.ufunc)
_LIBRARIES = sys.stdlib_module_names | {"adcc", "numpy", "scipy", "torch", "jax", "cupy"}


TAPED = "a value with a derivative"


def is_taped(value: Any) -> bool:
    """Whether this is a float or an array whose derivative an open tape is following."""
    return hasattr(type(value), "is_taped") and value.is_taped


def holds_taped(shot: Any) -> bool:
    """For a snapshot."""
    return shot is TAPED or (type(shot) is tuple and any(map(holds_taped, shot)))


def snapshot(value: Any, keep: list[Any] | None = None) -> Any:
    """Data counts by its contents, and anything else by its `id`. Those objects are added to `keep`."""
    if is_taped(value):
        return TAPED, value.hex() if isinstance(value, float) else snapshot(np.asarray(value))
    if isinstance(value, FLOATS):
        return float(value).hex()  # tells the zeros apart, and makes NaN equal to itself
    if isinstance(value, _IMMUTABLE):
        return type(value), value
    if isinstance(value, np.ndarray) and value.dtype != object:
        return value.shape, value.dtype, value.tobytes()
    if is_array_like(value):
        return type(value), snapshot(value.tolist(), keep)
    if isinstance(value, Tensor):
        return Tensor, value._shape, *[snapshot(entry, keep) for entry in value._entries]
    if isinstance(value, (Record, dict)):
        return type(value), *[(key, snapshot(part, keep)) for key, part in members_of(value).items()]
    if isinstance(value, (list, tuple, set, frozenset)):
        return type(value), *[snapshot(part, keep) for part in value]
    parts = (value.__self__, value.__func__) if isinstance(value, MethodType) else (value,)
    if keep is not None:
        keep += parts
    return tuple(map(id, parts))


def is_array_like(value: Any) -> bool:
    """A NumPy array, or another library's."""
    return hasattr(type(value), "tolist") and hasattr(type(value), "shape") and not isinstance(value, np.generic)


def is_container(value: Any) -> bool:
    return isinstance(value, (list, tuple, dict, set, frozenset, Tensor, Record)) or is_array_like(value)


def can_change_inside(value: Any) -> bool:
    """Whether the very same object can have another snapshot."""
    return any(map(can_change_inside, value)) if isinstance(value, tuple) else is_container(value)


def is_library(module: str | None) -> bool:
    return (module or "builtins").partition(".")[0] in _LIBRARIES


def has_attributes(value: Any) -> bool:
    """Whether this is an object, class or module in which a program may keep its settings."""
    if isinstance(value, ModuleType):
        return not is_library(value.__name__)
    if isinstance(value, type):
        return not is_library(value.__module__)
    return not (isinstance(value, _OPAQUE) or is_container(value) or is_internal(type(value).__module__))
