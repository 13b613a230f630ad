"""The maths functions. Each takes numbers, vectors and matrices, in kernels and in Python."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from adcc.ir.types import F16, F32, F64, I32, I64
from adcc.lang.dtypes import ArgumentError, resolve
from adcc.parse.cells import update
from adcc.parse.trace import active, current, error
from adcc.parse.values import Scalar, apply, convert, elementwise, map_leaves, to_value

_SIGNIFICAND_BITS = {F16: 11, F32: 24, F64: 53}


def _named(function: Callable[..., Any], name: str, doc: str) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _unary(op: str) -> Callable[..., Any]:
    return _named(lambda x: apply(op, x), op, f"`{op}` of each component.")


sqrt, exp, log, abs = map(_unary, ("sqrt", "exp", "log", "abs"))
sin, cos, tan, tanh, asin, acos = map(_unary, ("sin", "cos", "tan", "tanh", "asin", "acos"))


def rsqrt(x: Any) -> Any:
    root = sqrt(x)
    return apply("div", elementwise(one, root), root)


def atan2(x1: Any, x2: Any) -> Any:
    return apply("atan2", x1, x2)


def pow(base: Any, exponent: Any) -> Any:
    return apply("pow", base, exponent)


def _rounded(op: str, x: Any, dtype: Any) -> Any:
    return apply(op, x) if dtype is None else cast(apply(op, x), dtype)


def floor(x: Any, dtype: Any = None) -> Any:
    """A float, unless `dtype` says otherwise."""
    return _rounded("floor", x, dtype)


def ceil(x: Any, dtype: Any = None) -> Any:
    return _rounded("ceil", x, dtype)


def round(x: Any, dtype: Any = None) -> Any:
    """Halves go away from zero."""
    return _rounded("round", x, dtype)


def _extreme(op: str, args: tuple[Any, ...]) -> Any:
    if not args:
        raise error("bad-arguments", f"`{op}` needs at least one value", "pass the values to compare", ArgumentError)
    return functools.reduce(lambda later, earlier: apply(op, earlier, later), reversed(args))


def max(*args: Any) -> Any:
    """Component by component. At a tie, the gradient goes to the later argument."""
    return _extreme("max", args)


def min(*args: Any) -> Any:
    """Component by component. At a tie, the gradient goes to the later argument."""
    return _extreme("min", args)


def select(cond: Any, x1: Any, x2: Any) -> Any:
    """`x1` where `cond` holds and `x2` elsewhere. Both are evaluated."""
    if active.trace:
        cond = elementwise(lambda entry: Scalar(to_value(entry)), cond)  # so that the two sides are promoted
    return apply("select", cond, x1, x2)


def raw_div(x1: Any, x2: Any) -> Any:
    """Division that truncates integers."""
    return apply("truncdiv", x1, x2)


def raw_mod(x1: Any, x2: Any) -> Any:
    """The remainder with the sign of `x1`."""
    return apply("rem", x1, x2)


def bit_shr(x1: Any, x2: Any) -> Any:
    """A right shift that brings in zeros."""
    return apply("bit_shr", x1, x2)


def cast(obj: Any, dtype: Any) -> Any:
    return convert(obj, resolve(dtype))


def bit_cast(obj: Any, dtype: Any) -> Any:
    """The same bits as another type of the same width."""
    builder, target = current("`ti.bit_cast`").builder, resolve(dtype)

    def reinterpret(entry: Any) -> Scalar:
        value = to_value(entry)
        if value.dtype.bits != target.bits:
            raise error("bad-type", f"{value.dtype} and {target} differ in width", "`ti.cast` it to that width first")
        return Scalar(builder.bitcast(value, target))

    return elementwise(reinterpret, obj)


def frexp(x: Any) -> tuple[Any, Any]:
    """A fraction, of magnitude from 0.5 up to 1, and the power of 2 that scales it to `x`."""
    exponent = elementwise(_exponent, x)
    half = exponent // 2  # in two factors, since one could overflow
    two = elementwise(lambda entry: convert(2, entry.dtype) if isinstance(entry, Scalar) else 2.0, x)
    return x * two**-half * two ** (half - exponent), exponent


def _exponent(x: Any) -> Any:
    if not isinstance(x, Scalar):
        return int(np.frexp(x)[1])
    wide = abs(cast(x, F64))
    is_tiny = wide < convert(2, F64) ** -1000
    field = cast(bit_cast(select(is_tiny, wide * 2.0**64, wide), I64) >> 52, I32) & 2047
    return select((field == 0) | (field == 2047), 0, field - select(is_tiny, 1022 + 64, 1022))


def _constant_like(x: Any, number: int) -> Any:
    return map_leaves(lambda leaf: convert(number, leaf.dtype) if isinstance(leaf, Scalar) else type(leaf)(number), x)


def zero(x: Any) -> Any:
    """Zeros of the shape and type of `x`."""
    return _constant_like(x, 0)


def one(x: Any) -> Any:
    """Ones of the shape and type of `x`."""
    return _constant_like(x, 1)


def random(dtype: Any = float) -> Any:
    """A float from 0 up to 1, or any integer of the type. It depends on the seed, not on the number of threads."""
    trace, kind = current("`ti.random`"), resolve(dtype)
    builder = trace.builder
    width = _SIGNIFICAND_BITS.get(kind, kind.bits)
    bits = trace.random_bits()
    if width < 64:
        bits = builder.op("shr", bits, 64 - width)
    if not kind.is_float:
        return Scalar(builder.cast(bits, kind))
    whole = builder.cast(bits, I32 if width < 32 else I64)
    return Scalar(builder.op("mul", builder.cast(whole, kind), 2.0**-width))


def _atomic(op: str) -> Callable[..., Any]:
    def atomic(x: Any, y: Any) -> Any:
        current(f"`ti.atomic_{op}`")
        return update(x, op, y, want_old=True)

    atomic._by_reference = (0, "x").__contains__  # type: ignore[attr-defined]
    return _named(atomic, f"atomic_{op}", f"Sets `x` to the `{op}` of `x` and `y` in one step, and gives the old `x`.")


atomic_add, atomic_sub, atomic_mul, atomic_min = map(_atomic, ("add", "sub", "mul", "min"))
atomic_max, atomic_and, atomic_or, atomic_xor = map(_atomic, ("max", "and", "or", "xor"))
