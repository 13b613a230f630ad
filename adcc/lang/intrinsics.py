"""The calls that steer compilation, and what Python's built-in functions mean in a kernel."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from adcc.ir.nodes import Message
from adcc.ir.types import BOOL
from adcc.lang import ops
from adcc.lang.dtypes import ArgumentError, resolve
from adcc.lang.layout import SNode
from adcc.lang.matrix import make_matrix
from adcc.parse.expressions import is_traced
from adcc.parse.memory import IndexSpace, Memory
from adcc.parse.text import show, to_template
from adcc.parse.trace import current, error
from adcc.parse.values import Late, Operand, Scalar, Tensor, apply, convert, describe, known, leaves, to_value


def static(x: Any, *xs: Any) -> Any:
    """Evaluates at compile time: unrolls a `for`, decides an `if`, or gives a field or a constant another name."""
    values = [value if isinstance(value, Late) else known(value) for value in (x, *xs)]
    return tuple(values) if xs else values[0]


static._is_static = True  # type: ignore[attr-defined]


def static_assert(cond: Any, msg: Any = None) -> None:
    """Stops the compilation unless the constant `cond` holds."""
    if not known(cond):
        raise error("static-assertion", str(msg or "this static assertion is false"))


def static_print(*args: Any, **kwargs: Any) -> None:
    """Prints once, while compiling."""
    print(
        *[repr(arg) if isinstance(arg, Scalar) else describe(arg) if is_traced(arg) else arg for arg in args], **kwargs
    )


def ndrange(*args: Any) -> IndexSpace:
    """Every combination of indices. Each axis is given as its end, or as a pair of its start and end."""
    bounds = [tuple(axis) if isinstance(axis, (tuple, list, Tensor)) else (0, axis) for axis in args]
    for axis in bounds:
        if len(axis) != 2 or not all(_is_integer(end) for end in axis):
            message = "each axis of `ti.ndrange` must be an integer or a pair of integers"
            raise error("bad-arguments", message, "write `ti.ndrange(n, (start, stop))`", ArgumentError)
    return IndexSpace(bounds)


def _is_integer(value: Any) -> bool:
    return not value.dtype.is_float if isinstance(value, Scalar) else hasattr(value, "__index__")


def grouped(x: Any) -> IndexSpace:
    """Loops over a field, an array or an `ndrange` with one vector of indices."""
    if not isinstance(x, (Memory, SNode, IndexSpace)) or (isinstance(x, IndexSpace) and x._step is not None):
        message = f"`ti.grouped` cannot take {describe(x)}"
        raise error("not-iterable", message, "pass a field, an array or a `ti.ndrange`", ArgumentError)
    space = IndexSpace(x._ends) if isinstance(x, IndexSpace) else x._space()
    space._vector = make_matrix
    space._over = x
    return space


def loop_config(
    *,
    block_dim: Any = None,
    serialize: bool = False,
    parallelize: Any = None,
    block_dim_adaptive: bool = True,
    bit_vectorize: bool = False,
) -> None:
    """`serialize=True` or `parallelize=1` runs the next loop in order. The other options change nothing."""
    current("`ti.loop_config`").serialize_next_loop |= bool(serialize or parallelize == 1)


def stop_grad(x: Any) -> None:
    """Throughout the enclosing run-time block, what is read from the field passes no gradient back to it."""
    trace = current("`ti.stop_grad`")
    if not isinstance(x, Memory):
        raise error("type-mismatch", f"`ti.stop_grad` cannot take {describe(x)}", "pass a field or an array")
    for buffer in x._buffers(trace):
        trace.builder.stop_gradient(buffer)


def _hint(*args: Any) -> None:
    """A tuning hint for GPUs, which changes nothing."""


block_local = cache_read_only = no_activate = _hint


def assume_in_range(val: Any, base: Any, low: int, high: int) -> Any:
    """A tuning hint; gives `val`."""
    return val


def _print(*args: Any, sep: Any = " ", end: Any = "\n", flush: bool = False) -> None:
    trace = current()
    template, values = to_template(trace, str(sep).join(map(show, args)) + str(end))
    trace.builder.print(Message("print", "print", template), values)


def _range(*args: Any) -> Any:
    if all(hasattr(arg, "__index__") and not isinstance(arg, Scalar) for arg in args) or not 0 < len(args) <= 3:
        return range(*args)
    start, stop, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    for arg in args:
        to_value(arg)
    return IndexSpace([(start, stop)], step=step)


def _reversed(sequence: Any) -> Any:
    if isinstance(sequence, range):
        return sequence[::-1]
    if isinstance(sequence, IndexSpace) and type(sequence._step) is int and sequence._step == 1:
        return IndexSpace(sequence._ends, step=1, is_reversed=not sequence._is_reversed)
    return list(reversed(sequence))


def _conversion(kind: type) -> Callable[..., Any]:
    def call(*args: Any) -> Any:
        if len(args) == 1 and isinstance(args[0], Late):
            return args[0].compute(kind, *args)
        if len(args) == 1 and isinstance(args[0], (Operand, list, tuple)) and (kind is not bool or is_traced(args)):
            return convert(args[0], resolve(kind))
        return kind(*args)

    return call


def _extreme(builtin: Callable[..., Any], ours: Callable[..., Any]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs or not (is_traced(args) or any(isinstance(arg, Tensor) for arg in args)):
            return builtin(*args, **kwargs)
        return ours(*(args[0] if len(args) == 1 else args))

    return call


def _quantifier(op: str, builtin: Callable[[Any], bool]) -> Callable[[Any], Any]:
    def call(values: Any) -> Any:
        if not (is_traced(values) or isinstance(values, Tensor)):
            return builtin(values)
        return functools.reduce(functools.partial(apply, op), leaves(values), convert(builtin(()), BOOL))

    return call


BUILTINS: dict[int, Callable[..., Any]] = {
    id(print): _print,
    id(range): _range,
    id(reversed): _reversed,
    id(min): _extreme(min, ops.min),
    id(max): _extreme(max, ops.max),
    id(any): _quantifier("logical_or", any),
    id(all): _quantifier("logical_and", all),
    **{id(kind): _conversion(kind) for kind in (int, float, bool)},
}
