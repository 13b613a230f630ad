"""The annotations that the front end understands."""

import typing
from typing import Any

import numpy as np

from adcc.ir.types import BOOL, FROM_NUMPY, DType
from adcc.parse.trace import current, error
from adcc.parse.values import Tensor, convert, describe


class Template:
    """Annotates a parameter that is bound at compile time, by reference: a field, a constant, any object."""

    def __init__(self, tensor: Any = None, dim: Any = None) -> None:
        pass

    def __repr__(self) -> str:
        return "template()"


class CompoundType:
    """The type of a vector, a matrix or a struct."""

    def _convert(self, value: Any) -> Any:
        """The value with this type's shape and element types, or an error."""
        raise NotImplementedError

    def _check(self, value: Any) -> Any:
        """The value with this type's shape and its own element types, or an error."""
        raise NotImplementedError


def is_template(annotation: Any) -> bool:
    return annotation is Template or isinstance(annotation, Template)


def scalar_type(annotation: Any, default_fp: DType, default_ip: DType) -> DType | None:
    if isinstance(annotation, DType):
        return annotation
    if annotation is float or annotation is int or annotation is bool:
        return {float: default_fp, int: default_ip, bool: BOOL}[annotation]
    if isinstance(annotation, np.dtype) or (isinstance(annotation, type) and issubclass(annotation, np.number)):
        return FROM_NUMPY.get(np.dtype(annotation))
    return None


def tuple_items(annotation: Any, length: int) -> list[Any] | None:
    """The annotation of each item, if this annotates a tuple. Items left open are `Any`."""
    if isinstance(annotation, (tuple, list)):
        return list(annotation)
    if (typing.get_origin(annotation) or annotation) is not tuple:
        return None
    items = typing.get_args(annotation) or (Any, ...)
    return [items[0]] * length if items[-1] is ... else list(items)


def conform(value: Any, annotation: Any, *, exact: bool) -> Any:
    """The value as the annotation describes it. Compound values keep their element types unless `exact`."""
    dialect = current().dialect
    if dtype := scalar_type(annotation, dialect.default_fp, dialect.default_ip):
        if exact and isinstance(value, (Tensor, tuple, list)):
            message = f"expected a scalar ({dtype}), but this is {describe(value)}"
            raise error("type-mismatch", message, "change the annotation, or pick one component")
        return convert(value, dtype)
    if isinstance(annotation, CompoundType):
        return annotation._convert(value) if exact else annotation._check(value)
    length = len(value) if isinstance(value, (tuple, list)) else -1
    items = tuple_items(annotation, length)
    if items is None:
        return value
    if len(items) != length:
        message = f"expected a tuple of {len(items)}, but this is {describe(value)}"
        raise error("type-mismatch", message, "make the value and the annotation agree")
    return tuple([conform(part, item, exact=exact) for part, item in zip(value, items, strict=True)])
