"""The pure operations, on scalars and vectors alike.

A program's own arithmetic is never fused or reassociated, so an adjoint recomputes exactly what the forward launch
computed. No operation traps or yields poison: lanes that are masked off still run them.
"""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from adcc.emit.llvm import maths
from adcc.emit.llvm.maths.writer import bit_pattern
from adcc.emit.llvm.text import UNLIKELY, Function, Term, constant, sequence, type_name
from adcc.ir.ops import COMPARISONS, ELEMENTARY, HASH_STEPS, INTEGER_DIVISIONS
from adcc.ir.types import BOOL, F16, F32, F64, I32, I64, DType

_FLOAT_INSTRUCTIONS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv"}
_FLOAT_INTRINSICS = {
    "abs": "fabs", "sqrt": "sqrt", "floor": "floor", "ceil": "ceil", "round": "round", "min": "minnum", "max": "maxnum",
}  # fmt: skip
_INTEGER_INSTRUCTIONS = frozenset({"add", "sub", "mul", "and", "or", "xor"})
_LITERAL = re.compile(r"(?:splat \(\w+ )?(-?\d+)\)?")


class Operations:
    def __init__(self, function: Function) -> None:
        self.f = function

    def __call__(self, op: str, *operands: Term | float) -> Term:
        """A Python number takes the type and width of the other operands."""
        like = next(term for term in operands[op == "select" :] if isinstance(term, Term))
        args = [term if isinstance(term, Term) else constant(term, like.dtype, like.width) for term in operands]
        if op == "select":
            return Term(self.f.pure(f"select {args[0]}, {args[1]}, {args[2]}"), like.dtype, like.width)
        if op in COMPARISONS:
            return self._compare(op, *args)
        return self._float(op, *args) if like.dtype.is_float else self._integer(op, *args)

    def _binary(self, instruction: str, a: Term, b: Term) -> Term:
        return Term(self.f.pure(f"{instruction} {a}, {b.name}"), a.dtype, a.width)

    def _intrinsic(self, name: str, *args: Term) -> Term:
        return args[0]._replace(name=self.f.call(f"llvm.{name}.{args[0].suffix}", args[0].type, *args))

    def _compare(self, op: str, a: Term, b: Term) -> Term:
        if op == "exceeds":
            return self("gt", self("abs", a), b)
        if a.dtype.is_float:
            instruction = "fcmp une" if op == "ne" else f"fcmp o{op}"
        else:
            instruction = f"icmp {'' if op in ('eq', 'ne') else 's' if a.dtype.is_signed else 'u'}{op}"
        return self._binary(instruction, a, b)._replace(dtype=BOOL)

    def _float(self, op: str, *args: Term) -> Term:
        a = args[0]
        if op in _FLOAT_INSTRUCTIONS:
            return self._binary(_FLOAT_INSTRUCTIONS[op], *args)
        if op == "neg":
            return a._replace(name=self.f.pure(f"fneg {a}"))
        if op in ("scale", "unscale"):
            return self("select", self("ne", a, 0), self("mul" if op == "scale" else "div", *args), 0)
        if a.dtype is F16:
            return self.cast(self(op, *(self.cast(arg, F32) for arg in args)), F16)
        if op in _FLOAT_INTRINSICS:
            return self._intrinsic(_FLOAT_INTRINSICS[op], *args)
        if op == "ratio":
            return self._ratio(*args)
        assert op in ELEMENTARY or op == "rem", op
        return self._library("fmod" if op == "rem" else op, *args)

    def multiply_add(self, a: Term, b: Term, c: Term) -> Term:
        """In one instruction, where the processor has it."""
        return self._intrinsic("fmuladd", a, b, c)

    def _library(self, name: str, *args: Term) -> Term:
        key = (name, args[0].dtype.bits, args[0].width)
        self.f.module.definitions.update(maths.definitions(*key))
        return args[0]._replace(name=self.f.call(maths.call_name(*key), args[0].type, *args))

    def _ratio(self, a: Term, b: Term, c: Term) -> Term:
        """b / c^2 nearly always lies well within range, and then so does all that it is computed from."""
        inverse, limits = self("div", 1, c), np.finfo(a.dtype.numpy)
        factor = self("mul", self("mul", b, inverse), inverse)
        is_unusual, usual = self._is_outside(factor, float(limits.tiny / limits.eps)), self("mul", a, factor)

        def mended() -> list[Term]:
            is_rare = self("and", is_unusual, self("ne", b, 0))

            def widely() -> list[Term]:
                return [self("select", is_rare, self._library("wide_ratio", a, b, c), usual)]

            return self.f.branch(self.any(is_rare), widely, lambda: [usual], UNLIKELY)

        (product,) = self.f.branch(self.any(is_unusual), mended, lambda: [usual], UNLIKELY)
        return self("select", self("ne", a, 0), product, 0)

    def _is_outside(self, a: Term, least: float) -> Term:
        """Whether it is smaller than `least` or not finite. Doubling its bits drops the sign."""
        whole = I32 if a.dtype is F32 else I64
        bits, lowest = self.bitcast(a, whole), whole.limits[0]
        low, high = (2 * bit_pattern(end, a.dtype.bits) for end in (least, math.inf))
        return self("ge", self("add", self("add", bits, bits), lowest - low), lowest + high - low)

    def _integer(self, op: str, *args: Term) -> Term:
        a, signed = args[0], args[0].dtype.is_signed
        if op in _INTEGER_INSTRUCTIONS:
            return self._binary(op, *args)
        if op in INTEGER_DIVISIONS:
            return self._divide(op, *args)
        if op in ("min", "max"):
            return self._intrinsic(("s" if signed else "u") + op, *args)
        if op in ("shl", "shr"):
            instruction = "shl" if op == "shl" else "ashr" if signed else "lshr"
            return self._binary(instruction, a, self("and", args[1], a.dtype.bits - 1))
        if op == "wrapped":
            return a
        if op == "threads":
            self.f.module.definitions["adcc_threads"] = "@adcc_threads = external global i64"
            return self("min", a, self.cast(Term(self.f.get("load i64, ptr @adcc_threads"), I64), a.dtype))
        if op == "neg":
            return self("sub", 0, a)
        if op == "not":
            return self("xor", a, -1)
        if op == "abs":
            return self("max", a, self("neg", a)) if signed else a
        if op == "popcount":
            return self._intrinsic("ctpop", a)
        if op == "clz":
            return self._intrinsic("ctlz", a, constant(0, BOOL))
        assert op == "hash", op
        for shift, factor in HASH_STEPS:
            a = self("mul", self("xor", a, self("shr", a, shift)), factor)
        return a

    def _divide(self, op: str, a: Term, b: Term) -> Term:
        signed = a.dtype.is_signed
        literal = _LITERAL.fullmatch(b.name)
        known = int(literal[1]) if literal else 0
        if known > 0 and known.bit_count() == 1 and op in ("floordiv", "mod"):
            return self("shr", a, known.bit_length() - 1) if op == "floordiv" else self("and", a, known - 1)
        if known in (0, -1):
            traps = self("eq", b, 0)
            if signed:
                traps = self("or", traps, self("and", self("eq", b, -1), self("eq", a, a.dtype.limits[0])))
            b = self("select", traps, 1, b)
        if a.width > 1 and a.dtype.bits <= 32 and not literal:
            # Vectors have no integer division, and for 32 bits f64's is exact.
            quotient = self.cast(self("div", self.cast(a, F64), self.cast(b, F64)), a.dtype)
        else:
            quotient = self._binary("sdiv" if signed else "udiv", a, b)
        remainder = self("sub", a, self("mul", quotient, b))
        if signed and op in ("floordiv", "mod"):
            went_up = self("and", self("ne", remainder, 0), self("lt", self("xor", remainder, b), 0))
            quotient = self("sub", quotient, self.cast(went_up, a.dtype))
            remainder = self("add", remainder, self("select", went_up, b, 0))
        return quotient if op in ("floordiv", "truncdiv") else remainder

    def cast(self, a: Term, dtype: DType) -> Term:
        source = a.dtype
        if dtype is BOOL and source is not BOOL:
            return self("ne", a, 0)
        if source.is_float == dtype.is_float and source.bits == dtype.bits:
            return a._replace(dtype=dtype)
        if dtype is F16 and source is F64:
            return self.cast(self.cast(a, F32), F16)
        if source.is_float and not dtype.is_float:
            return self._truncate(a, dtype)
        if source.is_float:
            instruction = "fpext" if dtype.bits > source.bits else "fptrunc"
        elif dtype.is_float:
            instruction = "sitofp" if source.is_signed else "uitofp"
        else:
            instruction = "trunc" if dtype.bits < source.bits else "sext" if source.is_signed else "zext"
        return self._convert(instruction, a, dtype)

    def _truncate(self, a: Term, dtype: DType) -> Term:
        def frozen(instruction: str, wide: DType) -> Term:
            return Term(self.f.pure(f"freeze {self._convert(instruction, a, wide)}"), wide, a.width)

        whole = self.cast(frozen("fptosi", I32 if dtype.is_signed and dtype.bits <= 32 else I64), dtype)
        if dtype.bits == 64 and not dtype.is_signed:
            return self("select", self("gt", a, 0), frozen("fptoui", dtype), whole)
        return whole

    def bitcast(self, a: Term, dtype: DType) -> Term:
        return a._replace(dtype=dtype) if a.dtype.is_float == dtype.is_float else self._convert("bitcast", a, dtype)

    def _convert(self, instruction: str, a: Term, dtype: DType) -> Term:
        return Term(self.f.pure(f"{instruction} {a} to {type_name(dtype, a.width)}"), dtype, a.width)

    # Across lanes

    def splat(self, a: Term, width: int) -> Term:
        if a.width == width:
            return a
        vector = type_name(a.dtype, width)
        first = self.f.pure(f"insertelement {vector} poison, {a}, i64 0")
        spread = f"shufflevector {vector} {first}, {vector} poison, <{width} x i32> zeroinitializer"
        return Term(self.f.pure(spread), a.dtype, width)

    def lane(self, a: Term, position: Term) -> Term:
        return a if a.width == 1 else Term(self.f.pure(f"extractelement {a}, {position}"), a.dtype)

    def bits(self, mask: Term) -> Term:
        """The mask as an i64 with a bit for each lane."""
        packed = self.f.pure(f"bitcast {mask} to i{mask.width}")
        return Term(packed if mask.width == 64 else self.f.pure(f"zext i{mask.width} {packed} to i64"), I64)

    def first_bit(self, bits: Term) -> Term:
        return self._intrinsic("cttz", bits, constant(0, BOOL))

    def reduce(self, operator: str, a: Term, width: int = 1) -> Term:
        """Combines the lanes by halves until so many are left, in an order that the widths alone decide."""
        while a.width > width:
            half = a.width // 2
            a = self(operator, self._part(a, 0, half), self._part(a, half, half))
        return a

    def _part(self, a: Term, start: int, count: int) -> Term:
        return self.lane(a, constant(start, I64)) if count == 1 else self.shuffle(a, range(start, start + count))

    def shuffle(self, a: Term, positions: Sequence[int]) -> Term:
        """The lanes at these positions. One past the last gives zero."""
        picked = self.f.pure(f"shufflevector {a}, {a.type} zeroinitializer, {sequence(positions, I32)}")
        return Term(picked, a.dtype, len(positions))

    def any(self, mask: Term) -> str:
        return mask.name if mask.width == 1 else self("ne", self.bits(mask), 0).name
