"""The pure operations and what they compute. Constant folding and the tests' interpreter use this table.

Operands of one operation have one type, which is also the result's, except that comparisons give a boolean,
`select` starts with one, and `cast` and `bitcast` change the type. Integers wrap.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from adcc.ir.types import BOOL, DType

_WORD = (1 << 64) - 1
HASH_STEPS = ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1))  # the SplitMix64 finaliser


class Op(NamedTuple):
    arity: int
    accepts: str  # "float", "int" or "any"
    compute: Callable[..., Any]


def _hash(word: int) -> int:
    for shift, factor in HASH_STEPS:
        word = (word ^ word >> shift) * factor & _WORD
    return word


def _round(x: Any) -> Any:
    whole = np.trunc(x)
    return whole + np.sign(x) if abs(x - whole) >= 0.5 else whole


def _truncated_quotient(a: int, b: int) -> int:
    return abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


def _remainder(a: Any, b: Any) -> Any:
    return a - b * _truncated_quotient(a, b) if isinstance(a, int) else np.fmod(a, b)


def _ratio(a: Any, b: Any, c: Any) -> Any:
    (x, of_x), (y, of_y), (z, of_z) = (np.frexp(np.float64(number)) for number in (a, b, c))
    return np.ldexp(x * y / (z * z), of_x + of_y - 2 * of_z) if a != 0 else 0.0


def _rounded_once(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *numbers: function(*map(np.float64, numbers))


_ELEMENTARY = {
    "exp": np.exp, "log": np.log, "sin": np.sin, "cos": np.cos, "tan": np.tan, "tanh": np.tanh,
    "asin": np.arcsin, "acos": np.arccos, "atan2": np.arctan2, "pow": np.float_power,
}  # fmt: skip
ELEMENTARY = frozenset(_ELEMENTARY)
COMPARISONS = frozenset({"lt", "le", "gt", "ge", "eq", "ne", "exceeds"})
INTEGER_DIVISIONS = frozenset({"floordiv", "mod", "truncdiv", "rem"})

OPS: dict[str, Op] = {
    **{name: Op(function.nin, "float", _rounded_once(function)) for name, function in _ELEMENTARY.items()},
    **{name: Op(2, "any", getattr(operator, name)) for name in (*(COMPARISONS - {"exceeds"}), "add", "sub", "mul")},
    "exceeds": Op(2, "float", lambda a, b: abs(a) > b),  # only to choose between two formulas for one value
    "neg": Op(1, "any", operator.neg),
    "abs": Op(1, "any", abs),
    "min": Op(2, "any", lambda a, b: a if a < b or b != b else b),  # a NaN operand is ignored
    "max": Op(2, "any", lambda a, b: a if a > b or b != b else b),
    "div": Op(2, "float", operator.truediv),
    "sqrt": Op(1, "float", np.sqrt),
    "floor": Op(1, "float", np.floor),
    "ceil": Op(1, "float", np.ceil),
    "round": Op(1, "float", _round),  # halves go away from zero
    "scale": Op(2, "float", lambda a, b: a * b if a != 0 else 0.0),  # a product in which a zero `a` always wins
    "unscale": Op(2, "float", lambda a, b: a / b if a != 0 else 0.0),  # likewise a quotient
    "ratio": Op(3, "float", _ratio),  # likewise a * b / c**2, which overflows or underflows only if its result does
    "detach": Op(1, "float", lambda a: a),  # the value without its derivative
    "wrapped": Op(1, "int", lambda a: a),  # the value, which has no affine form: its arithmetic may have wrapped
    "threads": Op(1, "int", lambda a: a),  # how many of `a` chunks can run at once; no result may depend on it
    "floordiv": Op(2, "int", operator.floordiv),
    "mod": Op(2, "int", operator.mod),
    "truncdiv": Op(2, "int", _truncated_quotient),
    "rem": Op(2, "any", _remainder),  # has the sign of the dividend
    "not": Op(1, "int", operator.invert),
    "and": Op(2, "int", operator.and_),
    "or": Op(2, "int", operator.or_),
    "xor": Op(2, "int", operator.xor),
    "shl": Op(2, "int", operator.lshift),  # shift counts are taken modulo the width
    "shr": Op(2, "int", operator.rshift),  # keeps the sign of a signed type
    "popcount": Op(1, "int", int.bit_count),
    "clz": Op(1, "int", int.bit_length),
    "hash": Op(1, "int", _hash),  # u64 only
    "select": Op(3, "any", lambda condition, a, b: a if condition else b),
    "cast": Op(1, "any", lambda a: a),  # to a boolean: whether it is non-zero; float to integer truncates
    "bitcast": Op(1, "any", lambda a: a),
}


def identity(combine: str, dtype: DType) -> float:
    """The number that leaves any other unchanged under an accumulation's operator."""
    least, greatest = (math.nan, math.nan) if dtype.is_float else dtype.limits  # an infinity would replace a NaN
    return dtype.convert({"mul": 1, "and": -1, "min": greatest, "max": least}.get(combine, 0))


def evaluate(op: str, operands: Sequence[Any], source: DType, result: DType) -> Any:
    """Applies `op` to Python numbers, the last of which has type `source`. May raise ZeroDivisionError."""
    if op == "select":
        return OPS[op].compute(*operands)
    if op == "bitcast":
        return np.array(operands[0], source.numpy).view(result.numpy).item()
    if op == "cast":
        return _cast(operands[0], result)
    if source.is_float:
        with np.errstate(all="ignore"):
            return result.convert(OPS[op].compute(*map(source.numpy.type, operands)))
    if op in ("shl", "shr"):
        operands = (operands[0], operands[1] % source.bits)
    elif op in ("popcount", "clz"):
        count = OPS[op].compute(operands[0] % (1 << source.bits))
        return count if op == "popcount" else source.bits - count
    number = OPS[op].compute(*operands)
    return number & 1 if result is BOOL else result.convert(number)


def _cast(number: Any, result: DType) -> Any:
    if isinstance(number, float) and not result.is_float and result is not BOOL:
        # A float that does not fit has no portable result; this is what x86 gives.
        wide = 64 if result.bits == 64 or not result.is_signed else 32
        if not math.isfinite(number) or (abs(number) >= 2.0 ** (wide - 1) and not 0 < number <= result.limits[1]):
            number = -(1 << (wide - 1))
    return result.convert(number)
