"""Turns what `print` and `assert` are given into a message template and its run-time values."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from adcc.ir.messages import literal
from adcc.ir.nodes import Value
from adcc.ir.types import F64
from adcc.parse.trace import Trace, error
from adcc.parse.values import Record, Scalar, Tensor, to_value

_MARKER = re.compile("\0([0-9]+)\0")
_PERCENT = re.compile(r"%%|%([-+ #0]*[0-9]*(?:\.[0-9]+)?)l{0,2}([a-zA-Z])")


def show(value: Any, spec: str = "") -> str:
    """The text that a kernel prints for the value, with markers in place of run-time numbers."""
    if isinstance(value, (Tensor, list, tuple)):
        return "[" + ", ".join(show(part, spec) for part in value) + "]"
    if isinstance(value, Record):
        return "{" + ", ".join(f"{name}: {show(part, spec)}" for name, part in value._members.items()) + "}"
    if isinstance(value, (float, bool, np.floating, np.bool_)):
        value = Scalar(to_value(value))
    return format(value, spec)


def percent_format(template: str, values: Any) -> str:
    """`template % values`, where some of the values are known only at run time."""
    remaining = list(values) if isinstance(values, tuple) else [values]
    if len(remaining) != sum(match[0] != "%%" for match in _PERCENT.finditer(template)):
        raise error("bad-format", "the text does not have one `%` field for each value", "use an f-string")

    def fill(match: re.Match[str]) -> str:
        if match[0] == "%%":
            return "%"
        return show(remaining.pop(0), "" if match[2] in "sr" else match[1].replace("-", "<") + match[2])

    return _PERCENT.sub(fill, template)


def to_template(trace: Trace, text: str) -> tuple[str, list[Value]]:
    pieces = _MARKER.split(text)
    template, values = literal(pieces[0]), []
    for number, after in zip(pieces[1::2], pieces[2::2], strict=True):
        value, spec = trace.formatted[int(number)]
        template += "{:" + _checked(value, spec) + "}" + literal(after)
        values.append(value)
    return template, values


def _checked(value: Value, spec: str) -> str:
    kind: Callable[[], float] = float if value.dtype.is_float else int
    spec = re.sub("[iu]$", "d", spec) or (".12f" if value.dtype is F64 else ".6f" if kind is float else "d")
    try:
        ("{:" + spec + "}").format(kind())
    except (ValueError, IndexError, KeyError):
        message = f"`{spec}` is not a format for {value.dtype}"
        raise error("bad-format", message, "use `d` for integers, and `f`, `e` or `g` for floats") from None
    return spec
