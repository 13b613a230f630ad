"""Elementary functions as LLVM text, for scalars and vectors, within 3 ulp.

Every width runs the same operations on each lane, so a lane's result depends neither on the width nor on its
neighbours. The error bounds hold whether or not the processor fuses multiply and add.
"""

import functools
from collections.abc import Callable

from adcc.emit.llvm.maths import circular, exponential, power, ratio
from adcc.emit.llvm.maths.writer import Function, Value

# Each operation's formula and number of arguments.
_FORMULAS: dict[str, tuple[Callable[..., Value], int]] = {
    "exp": (exponential.exp, 1),
    "log": (exponential.log, 1),
    "tanh": (exponential.tanh, 1),
    "sin": (circular.sin, 1),
    "cos": (circular.cos, 1),
    "tan": (circular.tan, 1),
    "asin": (circular.asin, 1),
    "acos": (circular.acos, 1),
    "atan2": (circular.atan2, 2),
    "pow": (power.power, 2),
    "fmod": (power.fmod, 2),
    "wide_ratio": (ratio.wide_ratio, 3),
}
_INLINED = frozenset({"exp", "log", "tanh", "sin", "cos"})


def call_name(op: str, bits: int, lanes: int) -> str:
    """The function's symbol, without the @. Its arguments and result are all of one type."""
    if op not in _FORMULAS or bits not in (32, 64) or lanes not in (1, 2, 4, 8, 16, 32, 64):
        raise ValueError(f"there is no {op} for {lanes} lanes of f{bits}")
    return f"adcc.{op}.f{bits}x{lanes}"


def definitions(op: str, bits: int, lanes: int) -> dict[str, str]:
    """The text of the function and of all that it refers to, by symbol."""
    return dict(_definitions(op, bits, lanes))


@functools.cache
def _definitions(op: str, bits: int, lanes: int) -> dict[str, str]:
    name = call_name(op, bits, lanes)
    formula, arity = _FORMULAS[op]
    function = Function(lanes)
    arguments = [Value(function, f"f{bits}", f"%{letter}") for letter in "xyz"[:arity]]
    text = function.text(name, arguments, formula(*arguments), "alwaysinline" if op in _INLINED else "noinline")
    return {**function.needs, name: text}
