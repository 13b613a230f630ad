"""Turns Python arithmetic on `Value`s into the text of one LLVM function."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from dataclasses import dataclass

_SCALAR_TYPES = {"f32": "float", "f64": "double"}


class Function:
    """The instructions so far, and the declarations that they need."""

    def __init__(self, lanes: int) -> None:
        self.lanes = lanes
        self.lines = ["entry:"]
        self.block = "entry"
        self.needs: dict[str, str] = {}

    def scalar_type(self, kind: str) -> str:
        return _SCALAR_TYPES.get(kind, kind)

    def type(self, kind: str) -> str:
        return self.scalar_type(kind) if self.lanes == 1 else f"<{self.lanes} x {self.scalar_type(kind)}>"

    def emit(self, kind: str, instruction: str) -> Value:
        name = f"%v{len(self.lines)}"
        self.lines.append(f"  {name} = {instruction}")
        return Value(self, kind, name)

    def start_block(self, label: str) -> None:
        self.lines.append(f"{label}:")
        self.block = label

    def text(self, name: str, arguments: Sequence[Value], result: Value, attributes: str) -> str:
        head = f"define internal {result.type} @{name}({listed(arguments)}) {attributes} nounwind {{"
        return "\n".join([head, *self.lines, f"  ret {result.typed}", "}"])


@dataclass(frozen=True)
class Value:
    """One number for each lane. Comparisons are false for NaN and signed for integers; `>>` shifts in zeros."""

    function: Function
    kind: str  # f32, f64, i32, i64 or i1
    name: str

    @property
    def type(self) -> str:
        return self.function.type(self.kind)

    @property
    def typed(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def bits(self) -> int:
        return int(self.kind[1:])

    @property
    def is_float(self) -> bool:
        return self.kind[0] == "f"

    @property
    def fraction_bits(self) -> int:
        return 23 if self.bits == 32 else 52

    @property
    def bias(self) -> int:
        return 127 if self.bits == 32 else 1023

    def like(self, other: Operand) -> Value:
        """`other` as a value; a Python number takes this value's type."""
        if isinstance(other, Value):
            return other
        if self.is_float:
            literal = "0x" + struct.pack(">d", rounded(other, self.bits)).hex().upper()
        else:
            literal = str(int(other))
        if self.function.lanes > 1:
            literal = f"splat ({self.function.scalar_type(self.kind)} {literal})"
        return Value(self.function, self.kind, literal)

    def convert(self, instruction: str, kind: str) -> Value:
        return self.function.emit(kind, f"{instruction} {self.typed} to {self.function.type(kind)}")

    def as_int(self) -> Value:
        return self.convert("bitcast", f"i{self.bits}")

    def as_float(self) -> Value:
        return self.convert("bitcast", f"f{self.bits}")

    def equals(self, other: Operand) -> Value:
        return self._compare("oeq", "eq", other)

    def either_is_nan(self, other: Operand) -> Value:
        return self._compare("uno", "", other)

    def _binary(self, instruction: str, other: Operand) -> Value:
        return self.function.emit(self.kind, f"{instruction} {self.typed}, {self.like(other).name}")

    def _compare(self, for_floats: str, for_integers: str, other: Operand) -> Value:
        instruction = f"fcmp {for_floats}" if self.is_float else f"icmp {for_integers}"
        return self.function.emit("i1", f"{instruction} {self.typed}, {self.like(other).name}")

    def __add__(self, other: Operand) -> Value:
        return self._binary("fadd" if self.is_float else "add", other)

    def __sub__(self, other: Operand) -> Value:
        return self._binary("fsub" if self.is_float else "sub", other)

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Operand) -> Value:
        return self._binary("fmul", other)

    def __truediv__(self, other: Operand) -> Value:
        return self._binary("fdiv", other)

    def __rtruediv__(self, other: float) -> Value:
        return self.like(other) / self

    def __neg__(self) -> Value:
        return self.function.emit(self.kind, f"fneg {self.typed}")

    def __abs__(self) -> Value:
        return intrinsic("fabs", self)

    def __and__(self, other: Operand) -> Value:
        return self._binary("and", other)

    def __or__(self, other: Operand) -> Value:
        return self._binary("or", other)

    def __xor__(self, other: Operand) -> Value:
        return self._binary("xor", other)

    def __invert__(self) -> Value:
        return self ^ -1

    def __lshift__(self, other: int) -> Value:
        return self._binary("shl", other)

    def __rshift__(self, other: int) -> Value:
        return self._binary("lshr", other)

    def __lt__(self, other: Operand) -> Value:
        return self._compare("olt", "slt", other)

    def __gt__(self, other: Operand) -> Value:
        return self._compare("ogt", "sgt", other)


Operand = Value | float


def listed(values: Sequence[Value]) -> str:
    return ", ".join(value.typed for value in values)


def rounded(number: float, bits: int) -> float:
    return struct.unpack("f", struct.pack("f", number))[0] if bits == 32 else float(number)


def bit_pattern(number: float, bits: int) -> int:
    return int.from_bytes(struct.pack(">f" if bits == 32 else ">d", number), signed=True)


def intrinsic(name: str, first: Value, *rest: Operand) -> Value:
    function = first.function
    arguments = [first, *map(first.like, rest)]
    symbol = f"llvm.{name}.{first.kind}" if function.lanes == 1 else f"llvm.{name}.v{function.lanes}{first.kind}"
    function.needs[symbol] = f"declare {first.type} @{symbol}({', '.join([first.type] * len(arguments))})"
    return function.emit(first.kind, f"call {first.type} @{symbol}({listed(arguments)})")


def select(condition: Value, if_true: Operand, if_false: Operand) -> Value:
    model = if_true if isinstance(if_true, Value) else if_false
    assert isinstance(model, Value), "one side must say what the type is"
    return model.function.emit(model.kind, f"select {listed([condition, model.like(if_true), model.like(if_false)])}")
