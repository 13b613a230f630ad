"""IR as text that `reader/` reads back: Python-like, with the user's names and lines. docs/compiler.md has the syntax.

An operand is written inside its user only where reading from left to right gives the statements in their order.
"""

import hashlib
import json
import os
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from adcc.ir.diagnostics import Span, display_path
from adcc.ir.effects import LOOPS, SPECULATABLE
from adcc.ir.nodes import CHANNEL_SUFFIXES, Block, Buffer, Conflict, Const, Kernel, Role, Stmt, Value
from adcc.ir.ops import OPS
from adcc.ir.rewrite import count_uses, loop_bounds, loop_initials
from adcc.ir.spectrum import Spectrum
from adcc.ir.types import BOOL, F64, I32, DType

# Symbol and binding strength.
INFIX = {
    "or": ("|", 1), "xor": ("^", 1), "and": ("&", 1), "shl": ("<<", 1), "shr": (">>", 1),
    "lt": ("<", 1), "le": ("<=", 1), "gt": (">", 1), "ge": (">=", 1), "eq": ("==", 1), "ne": ("!=", 1),
    "add": ("+", 3), "sub": ("-", 3), "mul": ("*", 4), "div": ("/", 4), "floordiv": ("//", 4), "mod": ("%", 4),
}  # fmt: skip
PLAIN_NAME = re.compile(r"(?!(?:True|False|None|(?:inf|nan)(?:_f\d\d)?)\b)[^\W\d]\w*(?:\.\w+)*")
_ATOM = 9
_LONGEST_INLINED = 56
_PLACE_COLUMN = 72


def format_kernel(
    kernel: Kernel, source_line: Callable[[str, int], str] | None = None, duals: Collection[Buffer] = ()
) -> str:
    """With `source_line`, each run of statements follows the line that it came from. `duals` have tangents."""
    return _Printer(kernel, source_line, _relative).text(duals)


def fingerprint(kernel: Kernel) -> str:
    """A digest of all that can affect the kernel's compiled code. That holds whole paths, so this does too."""
    return hashlib.sha256(_Printer(kernel, None, str).text(()).encode()).hexdigest()


def _relative(file: str) -> str:
    return file if (shown := display_path(file)) == file else f"./{shown}"


def has_columns(stmt: Stmt) -> bool:
    """Whether a message could ever point at the statement."""
    return stmt.op not in SPECULATABLE and stmt.op != "if"


def _string(text: str) -> str:
    return json.dumps(text, ensure_ascii=not text.isprintable())


def _call(name: str, *arguments: object) -> str:
    return f"{name}({', '.join(str(argument) for argument in arguments if argument != '')})"


def _literal(constant: Const, implied: DType | None) -> str:
    dtype, number = constant.dtype, constant.value
    if dtype is BOOL:
        return str(bool(number))
    shortest = str(dtype.numpy.type(number))
    text = repr(number) if dtype.is_float and dtype.convert(float(shortest)) != number else shortest
    return text if dtype is (implied or (F64 if dtype.is_float else I32)) else f"{text}_{dtype}"


def _place(span: Span | None) -> tuple[str, int] | None:
    return (span.file, span.line) if span else None


class _Expression(NamedTuple):
    """`stmts` are those that it computes, in order."""

    text: str
    strength: int
    stmts: list[Stmt]


class _Printer:
    def __init__(
        self, kernel: Kernel, source_line: Callable[[str, int], str] | None, path: Callable[[str], str]
    ) -> None:
        self.kernel, self.source_line, self.path = kernel, source_line, path
        self.lines: list[str] = []
        self.depth = 0
        self.place: tuple[str, int] | None = None
        self.names: dict[Value | Buffer, str] = {}
        self.taken: Counter[str] = Counter()
        self.pending: dict[Value, _Expression] = {}  # not yet shown, since the next statements may take them in
        self.inlined: dict[Value, _Expression] = {}
        self.offsets: set[tuple[str, tuple[Value, ...]]] = set()  # those such as `i + 1` that are in scope
        self.uses = count_uses(kernel.walk())

    def text(self, duals: Collection[Buffer]) -> str:
        kernel = self.kernel
        params = [f"{self.name(param)}: {param.dtype}{' random' * (param is kernel.seed)}" for param in kernel.inputs]
        self.line(f"kernel {_call(_spelled(kernel.name), *params)}:", self.move_to(kernel.span))
        self.depth = 1
        allocated = {stmt.buffer for stmt in kernel.walk() if stmt.op == "allocate"}
        used = [stmt.target.root for stmt in kernel.walk() if stmt.buffer and stmt.buffer not in allocated]
        for buffer in dict.fromkeys([*kernel.buffers, *used]):
            shape = [self.value(extent) if extent.stmt is None else "?" for extent in buffer.shape]
            self.line(self.declaration(buffer, shape) + " needs_dual" * (buffer in duals and not buffer.needs_grad))
        for number, stage in enumerate(kernel.stages):
            if len(kernel.stages) > 1:
                self.line(f"stage {number}:")
            self.block(stage, indent=len(kernel.stages) > 1)
        if kernel.results:
            self.line("return " + ", ".join(map(self.name, kernel.results)))
        return "\n".join([*self.lines, "end", ""])

    # Lines

    def line(self, text: str, place: str = "") -> None:
        text = "  " * self.depth + text
        self.lines.append(f"{text:{_PLACE_COLUMN}}  {place}" if place else text)

    def move_to(self, span: Span | None, columns: Sequence[str] = ()) -> str:
        """What a line ends with: as much of its place as the line before does not imply."""
        before, self.place = self.place, _place(span)
        if span is None or (before == self.place and not columns):
            return "@None" * (before != self.place)
        file = "" if before and before[0] == span.file else f"{_string(self.path(span.file))}:"
        return " ".join([f"@{file}{span.line}", *columns])

    def statement(self, text: str, stmts: Sequence[Stmt]) -> None:
        span, own = stmts[-1].span, self.kernel.span
        if span and self.source_line and _place(span) != self.place and (source := self.source_line(*span[:2]).strip()):
            file = "line " if own and span.file == own.file else f"{os.path.basename(span.file)}:"
            self.line(f"# {file}{span.line}: {source}")
        for remark in stmts[-1].remarks:
            self.line(f"# {remark}")
        columns = [f"{stmt.span.column}-{stmt.span.end_column}" for stmt in stmts if stmt.span and has_columns(stmt)]
        self.line(text, self.move_to(span, columns if set(columns) != {"0-0"} else ()))

    def block(self, block: Block, *, indent: bool = True) -> None:
        self.depth += indent
        outer, count = set(self.offsets), len(self.lines)
        for stmt in block.stmts:
            self.stmt(stmt)
        self.flush()
        if block.yields or len(self.lines) == count:
            self.line(f"yield {self.join(block.yields)}" if block.yields else "pass")
        self.offsets = outer
        self.depth -= indent

    def stmt(self, stmt: Stmt) -> None:
        stmts = self.take_operands(stmt)
        if stmt.op in OPS or stmt.op == "load":
            expression, result = _Expression(*self.expression(stmt), stmts), stmt.result
            is_offset = stmt.op in ("add", "sub") and not result.dtype.is_float and self.is_name_and_number(*stmt.args)
            is_short = self.uses[result] == 1 and len(expression.text) <= _LONGEST_INLINED
            if not result.name and ((stmt.op, stmt.args) not in self.offsets if is_offset else is_short):
                self.pending[result] = expression
                if is_offset:
                    self.offsets.add((stmt.op, stmt.args))
                    self.inlined[result] = expression
                return
        self.flush()
        results = f"{self.join(stmt.results)} = " if stmt.results else ""
        outer = self.taken.copy() if stmt.op in LOOPS else None
        self.statement(results + (self.head(stmt) + ":" if stmt.blocks else self.expression(stmt)[0]), stmts)
        if stmt.blocks:
            self.block(stmt.body)
        if stmt.op == "if" and (stmt.results or stmt.blocks[1].stmts):
            self.line("else:")
            self.block(stmt.blocks[1])
        if outer is not None:
            self.taken = outer | Counter({"": self.taken[""]})  # the next loop may use this one's names again

    def is_name_and_number(self, left: Value, right: Value) -> bool:
        return isinstance(right, Const) and not isinstance(left, Const) and left not in self.inlined

    def take_operands(self, stmt: Stmt) -> list[Stmt]:
        """Inlines those that were computed just before, for the same line. Returns all that the text will compute."""
        operands = list(dict.fromkeys((stmt.args[-1], *stmt.indices) if stmt.op == "store" else stmt.args))
        stmts = [stmt]
        for position, value in reversed(list(enumerate(operands))):
            taken = self.pending[value].stmts if value is next(reversed(self.pending), None) else []
            is_first = not any(earlier.stmt in taken for earlier in operands[:position])  # to spell its offsets
            if taken and is_first and _place(taken[-1].span) == _place(stmt.span):
                self.inlined[value] = self.pending.pop(value)
                stmts[:0] = taken
        if not self.pending.keys().isdisjoint(operands):
            self.flush()
        return stmts

    def flush(self) -> None:
        for value, (text, _, stmts) in self.pending.items():
            self.statement(f"let {text}" if value in self.inlined else f"{self.name(value)} = {text}", stmts)
        self.pending.clear()

    # Names and values

    def name(self, item: Value | Buffer) -> str:
        if isinstance(item, Buffer) and item.channel:
            return self.name(item.root) + CHANNEL_SUFFIXES[item.channel]
        if item not in self.names:
            count = self.taken[item.name]
            self.taken[item.name] += 1
            is_like_channel = isinstance(item, Buffer) and item.name.endswith(CHANNEL_SUFFIXES[1:])
            name = _string(item.name) if is_like_channel else _spelled(item.name)
            self.names[item] = name + f"'{count}" * bool(count) if item.name else f"%{count}"
        return self.names[item]

    def value(self, value: Value, strength: int = 0, implied: DType | None = None) -> str:
        if isinstance(value, Const):
            return _literal(value, implied)
        if value in self.inlined:
            text, own, _ = self.inlined[value]
            return text if own >= strength else f"({text})"
        return self.name(value)

    def join(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.value, values))

    def alike(self, values: Sequence[Value], *strengths: int) -> list[str]:
        """Values of one type, which a number among them need not repeat."""
        implied = next((value.dtype for value in values if not isinstance(value, Const)), None)
        return [self.value(value, own, implied) for value, own in zip(values, strengths or (0, 0, 0), strict=False)]

    def declaration(self, buffer: Buffer, shape: Sequence[str]) -> str:
        text = f"{buffer.role.value} {self.name(buffer)}: {buffer.dtype}" + f"[{', '.join(shape)}]" * bool(shape)
        text += " needs_grad" * (buffer.needs_grad and buffer.role is not Role.SCRATCH)
        text += _call(" strides", *buffer.strides) if buffer.strides else ""
        text += _call(" element_rank", buffer.element_rank) * bool(buffer.element_rank)
        return text + _call(" offset", *buffer.offset) * any(buffer.offset)

    # Statements

    def expression(self, stmt: Stmt) -> tuple[str, int]:
        op, args = stmt.op, stmt.args
        if op in INFIX:
            symbol, strength = INFIX[op]
            return f" {symbol} ".join(self.alike(args, max(strength, 2), strength + 1)), strength
        if op in ("neg", "not") and not isinstance(args[0], Const):
            return ("-" if op == "neg" else "~") + self.value(args[0], _ATOM), 5
        if op in ("cast", "bitcast"):
            return _call(f"{stmt.result.dtype}{'.from_bits' * (op == 'bitcast')}", self.value(args[0])), _ATOM
        if op == "select":
            return _call(op, self.value(args[0]), *self.alike(args[1:])), _ATOM
        return _call(op, *self.alike(args)) if op in OPS else self.effect(stmt), _ATOM

    def effect(self, stmt: Stmt) -> str:
        op, args = stmt.op, stmt.args
        if op == "check":
            level, *texts = stmt.message
            return f"check {self.value(args[0])} else {_call(level, *map(_string, texts), self.join(args[1:]))}"
        if op == "print":
            return _call(op, _string(stmt.message.template), self.join(args))
        if op == "allocate":
            shape = list(map(self.value, args or stmt.target.shape))
            return f"allocate {self.declaration(stmt.target, shape)}" + (f" for {stmt.operator}" if stmt.attr else "")
        element = f"{self.name(stmt.target)}[{self.join(stmt.indices) or 'None'}]"
        if op in ("load", "fetch", "prefetch"):
            return element if op == "load" else _call(op, element)
        value = self.value(args[-1], implied=stmt.target.dtype)
        if op in ("store", "save"):
            return f"{element} = {value}" if op == "store" else _call(op, element, value)
        if op == "accumulate" and stmt.operator in INFIX and not stmt.results:
            return f"{element} {INFIX[stmt.operator][0]}= {value}"
        return _call(f"{op}_{stmt.operator}", element, value)

    def head(self, stmt: Stmt) -> str:
        op, args, params, order = stmt.op, stmt.args, stmt.body.params, stmt.order
        if op == "if":
            return f"if {self.value(args[0])}"
        if op == "custom":
            values, inputs = self.join(args[: len(stmt.results)]), self.join(args[len(stmt.results) :])
            mark = (
                _call("spectrum", *stmt.attr) if isinstance(stmt.attr, Spectrum) else type(stmt.attr).__name__.lower()
            )
            return f"custom({values}) of({inputs}) with {self.join(params)}" + f" as {mark}" * bool(stmt.attr)
        if op == "while":
            text = f"while {self.value(args[0])} counting {self.name(params[0])}"
        else:
            kind = _call(op, stmt.lanes.width, "whole" * stmt.lanes.whole) if op == "lanes" else op * (op != "for")
            kind = _call("ordered", order.axes) if order.conflicts else kind
            indices = self.join(index for index, *_ in loop_bounds(stmt))
            ranges = ", ".join("..".join(self.alike(ends, _ATOM, _ATOM)) for _, *ends in loop_bounds(stmt))
            text = f"{kind} for {indices} in {'reversed ' * order.reverse}{ranges}".lstrip()
        if stmt.results:
            carried = zip(params[1:], loop_initials(stmt), strict=True)
            text += " carrying " + ", ".join(f"{self.name(param)} = {self.value(start)}" for param, start in carried)
        if stmt.apart.buffers:
            text += _call(" apart", *map(self.name, stmt.apart.buffers))
        return text + " because " * bool(order.conflicts) + ", ".join(map(self.conflict, order.conflicts))

    def conflict(self, conflict: Conflict) -> str:
        return _call(
            conflict.cause.name.lower(), self.name(conflict.buffer) if conflict.buffer else "", *conflict.lines
        )


def _spelled(name: str) -> str:
    return name if PLAIN_NAME.fullmatch(name) else _string(name)
