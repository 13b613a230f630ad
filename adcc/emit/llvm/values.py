"""What each IR value is in the function being written, and which vector lanes are running."""

from __future__ import annotations

from collections.abc import Sequence

from adcc.emit.abi import FAILED, SLOT, Layout, ReportSite
from adcc.emit.llvm.operations import Operations
from adcc.emit.llvm.text import UNLIKELY, Function, Term, constant, sequence, type_name
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import Buffer, Const, Message, Value
from adcc.ir.types import BOOL, I32, U8, DType
from adcc.offload.uniformity import Uniformity


class Values:
    """A value that steps evenly from lane to lane is held as its first lane, and widened only on demand.

    Inside a `lanes` loop `mask` says which lanes run (None for all). Code that acts on memory for all lanes at
    once is only ever reached with at least one lane running.
    """

    def __init__(self, function: Function, layout: Layout, args: str) -> None:
        self.f = function
        self.op = Operations(function)
        self.layout = layout
        self.args = args
        self.terms: dict[Value, Term] = {}
        self.uniformity: Uniformity | None = None
        self.width = 1
        self.mask: Term | None = None

    def varies(self, *values: Value | Buffer) -> bool:
        return self.uniformity is not None and self.uniformity.varies(*values)

    def stride(self, value: Value) -> int | None:
        return 0 if self.uniformity is None else self.uniformity.stride(value)

    def is_available(self, value: Value) -> bool:
        return value in self.terms or value in self.layout.inputs

    def scalar(self, value: Value) -> Term:
        """The first lane of a value whose stride is known."""
        if isinstance(value, Const):
            return constant(value.value, value.dtype)
        if value not in self.terms:
            slot = self.f.at_entry(f"getelementptr i8, ptr {self.args}, i64 {self.layout.input_offset(value)}")
            self.terms[value] = Term(self.f.at_entry(f"load {type_name(value.dtype)}, ptr {slot}"), value.dtype)
        return self.terms[value]

    def vector(self, value: Value) -> Term:
        if isinstance(value, Const):
            return constant(value.value, value.dtype, self.width)
        term, stride = self.scalar(value), self.stride(value)
        if term.width == self.width:
            return term
        spread = self.op.splat(term, self.width)
        if not stride:
            return spread
        return self.op("add", spread, sequence([lane * stride for lane in range(self.width)], value.dtype))

    def lane_numbers(self) -> Term:
        return sequence(range(self.width), I32)

    def shaped(self, value: Value, like: Value | Buffer) -> Term:
        """As a vector if `like` varies, and otherwise as a scalar."""
        return self.vector(value) if self.varies(like) else self.scalar(value)

    def within_mask(self, condition: Term) -> Term:
        return condition if self.mask is None else self.op("and", self.mask, condition)

    def masked(self, term: Term, otherwise: float) -> Term:
        return term if self.mask is None else self.op("select", self.mask, term, otherwise)

    # Memory holds booleans as bytes.

    def to_memory(self, term: Term) -> Term:
        return self.op.cast(term, U8) if term.dtype is BOOL else term

    def read(self, pointer: str, dtype: DType, width: int = 1) -> Term:
        held = memory_type(dtype)
        term = Term(self.f.get(f"load {type_name(held, width)}, ptr {pointer}, align {held.bits // 8}"), held, width)
        return self.op.cast(term, dtype)

    def write(self, pointer: str, term: Term) -> None:
        term = self.to_memory(term)
        self.f.do(f"store {term}, ptr {pointer}, align {term.dtype.bits // 8}")

    def slot(self, memory: str, number: int) -> str:
        return self.f.pure(f"getelementptr i8, ptr {memory}, i64 {number * SLOT}")

    # Reports

    def report(self, message: Message, span: Span | None, values: Sequence[Value], terms: Sequence[Term]) -> None:
        site = self.f.module.add_string(ReportSite.of(message, span, values).encode())
        slots = self.f.at_entry(f"alloca [{len(values)} x i64]")
        for number, term in enumerate(terms):
            self.write(self.slot(slots, number), term)
        self.f.call("adcc_report", "void", f"ptr {self.args}", f"ptr {site}", f"ptr {slots}")

    def report_if(self, bad: Term, message: Message, span: Span | None, values: Sequence[Value] = ()) -> None:
        """Reports the values of the first lane that is bad. An error leaves the function; a warning is made once."""

        def say() -> None:
            terms = [self.shaped(value, value) for value in values]
            if self.width > 1:
                lanes = self.within_mask(self.op.splat(bad, self.width))
                terms = [self.op.lane(term, self.op.first_bit(self.op.bits(lanes))) for term in terms]
            self.report(message, span, values, terms)

        def say_once() -> None:
            flag = self.f.module.add_global("warned", "internal global i8 0")
            earlier = Term(self.f.get(f"atomicrmw xchg ptr {flag}, i8 1 monotonic"), U8)
            self.f.branch(self.op("eq", earlier, 0).name, say)

        happened = self.op.any(self.within_mask(bad) if bad.width > 1 else bad)
        if message.level == "error":
            self.f.leave_if(happened, str(FAILED), say)
        else:
            self.f.branch(happened, say_once, weights=UNLIKELY)


def memory_type(dtype: DType) -> DType:
    return U8 if dtype is BOOL else dtype
