"""IR as text for people: Python-like, with the user's names and line numbers."""

from __future__ import annotations

import linecache
import os
from collections import Counter
from collections.abc import Iterable, Sequence

from adcc.ir.diagnostics import Span
from adcc.ir.effects import READS_ONLY
from adcc.ir.nodes import Block, Buffer, Const, Kernel, Role, Stmt, Value
from adcc.ir.ops import OPS, identity
from adcc.ir.rewrite import loop_bounds, loop_initials
from adcc.ir.types import BOOL

# Symbol and binding strength.
_INFIX = {
    "or": ("|", 1), "xor": ("^", 1), "and": ("&", 1), "shl": ("<<", 1), "shr": (">>", 1),
    "lt": ("<", 1), "le": ("<=", 1), "gt": (">", 1), "ge": (">=", 1), "eq": ("==", 1), "ne": ("!=", 1),
    "add": ("+", 3), "sub": ("-", 3), "mul": ("*", 4), "div": ("/", 4), "floordiv": ("//", 4), "mod": ("%", 4),
}  # fmt: skip
_ATOM = 9
_LONGEST_INLINED = 56
_COMMENT_COLUMN = 72
_LOOKAHEAD = 32


def format_kernel(kernel: Kernel, *, quote: bool = False) -> str:
    """With `quote`, each run of statements follows the source line that it came from."""
    return _Printer(kernel, quote).text()


def _is_offset(stmt: Stmt) -> bool:
    return stmt.op in ("add", "sub") and not stmt.result.dtype.is_float and isinstance(stmt.args[1], Const)


def _place(span: Span | None) -> tuple[str, int] | None:
    return (span.file, span.line) if span else None


class _Printer:
    def __init__(self, kernel: Kernel, quote: bool) -> None:
        self.kernel = kernel
        self.quote = quote
        self.lines: list[str] = []
        self.names: dict[Value | Buffer, str] = {}
        self.taken: Counter[str] = Counter()
        self.inlined: dict[Value, tuple[str, int]] = {}
        self.last_place = ""
        self.uses = Counter(
            value for stmt in kernel.walk() for value in (*stmt.args, *(y for b in stmt.blocks for y in b.yields))
        )

    def text(self) -> str:
        kernel = self.kernel
        params = ", ".join(f"{self.name(param)}: {param.dtype}" for param in kernel.inputs)
        place = f"{os.path.basename(kernel.span.file)}:{kernel.span.line}" if kernel.span else ""
        self.line(0, f"kernel {kernel.name}({params}):", place)
        for buffer in kernel.buffers:
            self.line(1, self.declaration(buffer))
        for number, stage in enumerate(kernel.stages):
            several = len(kernel.stages) > 1
            if several:
                self.line(1, f"stage {number}:")
            self.block(stage, 1 + several)
        if kernel.results:
            self.line(1, "return " + ", ".join(map(self.buffer_name, kernel.results)))
        return "\n".join(self.lines) + "\n"

    def line(self, depth: int, text: str, comment: str = "") -> None:
        text = "  " * depth + text
        self.lines.append(f"{text:{_COMMENT_COLUMN}}  # {comment}" if comment else text)

    def statement(self, depth: int, stmt: Stmt, text: str) -> None:
        place = ""
        if stmt.span:
            same_file = self.kernel.span and stmt.span.file == self.kernel.span.file
            place = f"line {stmt.span.line}" if same_file else f"{os.path.basename(stmt.span.file)}:{stmt.span.line}"
        comment, self.last_place = place if place != self.last_place else "", place
        if comment and self.quote and stmt.span and (source := linecache.getline(*stmt.span[:2]).strip()):
            self.line(depth, f"# {comment}: {source}")
            comment = ""
        for remark in stmt.remarks:
            self.line(depth, f"# {remark}")
        self.line(depth, text, comment)

    def name(self, item: Value | Buffer) -> str:
        if item not in self.names:
            count = self.taken[item.name]
            self.taken[item.name] += 1
            self.names[item] = f"{item.name}'{count}" if item.name and count else item.name or f"%{count}"
        return self.names[item]

    def buffer_name(self, buffer: Buffer) -> str:
        return self.name(buffer.root) + buffer.name.removeprefix(buffer.root.name)

    def declaration(self, buffer: Buffer) -> str:
        shape = f"[{self.join(buffer.shape)}]" if buffer.shape else ""
        gradient = " needs_grad" if buffer.needs_grad and buffer.role is not Role.SCRATCH else ""
        return f"{buffer.role.value} {self.buffer_name(buffer)}: {buffer.dtype}{shape}{gradient}"

    def value(self, value: Value, strength: int = 0) -> str:
        if isinstance(value, Const):
            return str(bool(value.value) if value.dtype is BOOL else value.dtype.numpy.type(value.value))
        if value in self.inlined:
            text, own = self.inlined[value]
            return text if own >= strength else f"({text})"
        return self.name(value)

    def join(self, values: Iterable[Value]) -> str:
        return ", ".join(map(self.value, values))

    def block(self, block: Block, depth: int, ending: Sequence[str] = ()) -> None:
        count = len(self.lines)
        for position, stmt in enumerate(block.stmts):
            if stmt.op in OPS:
                self.operation(stmt, depth)
            elif stmt.op == "load" and self.can_wait(stmt, block.stmts[position + 1 : position + _LOOKAHEAD]):
                self.inlined[stmt.result] = (self.effect(stmt), _ATOM)
            elif stmt.blocks:
                self.compound(stmt, depth)
            else:
                self.statement(depth, stmt, self.assignment(stmt) + self.effect(stmt))
        if block.yields and ending:
            self.line(depth, f"{', '.join(ending)} = {self.join(block.yields)}")
        if len(self.lines) == count:
            self.line(depth, "pass")

    def can_wait(self, load: Stmt, following: Sequence[Stmt]) -> bool:
        """Whether the load can be shown where it is used: once, for the same line, with no write in between."""
        value = load.result
        if value.name or self.uses[value] != 1 or len(self.effect(load)) > _LONGEST_INLINED:
            return False
        for stmt in following:
            if value in stmt.args and stmt.op in OPS and not stmt.result.name and self.uses[stmt.result] == 1:
                value = stmt.result
            elif value in stmt.args:
                is_repeated = stmt.op in OPS and _is_offset(stmt) and not stmt.result.name
                return not is_repeated and _place(stmt.span) == _place(load.span)
            elif stmt.blocks or (stmt.buffer is load.buffer and stmt.op != "load"):
                break
        return False

    def assignment(self, stmt: Stmt) -> str:
        return f"{', '.join(map(self.name, stmt.results))} = " if stmt.results else ""

    def operation(self, stmt: Stmt, depth: int) -> None:
        strength = _ATOM
        if stmt.op in _INFIX:
            symbol, strength = _INFIX[stmt.op]
            left, right = self.value(stmt.args[0], max(strength, 2)), self.value(stmt.args[1], strength + 1)
            text = f"{left} {symbol} {right}"
        elif stmt.op in ("neg", "not"):
            text, strength = ("-" if stmt.op == "neg" else "~") + self.value(stmt.args[0], _ATOM), 5
        elif stmt.op in ("cast", "bitcast"):
            text = f"{stmt.result.dtype}{'.from_bits' * (stmt.op == 'bitcast')}({self.join(stmt.args)})"
        else:
            text = f"{stmt.op}({self.join(stmt.args)})"
        result = stmt.result
        if not result.name and (self.uses[result] == 1 or _is_offset(stmt)) and len(text) <= _LONGEST_INLINED:
            self.inlined[result] = (text, strength)
        else:
            self.statement(depth, stmt, self.assignment(stmt) + text)

    def effect(self, stmt: Stmt) -> str:
        if stmt.op == "check":
            level, code, _, _ = stmt.message
            return f"check {self.value(stmt.args[0])} else {level}[{code}]({self.join(stmt.args[1:])})"
        if stmt.op == "print":
            return f"print({stmt.message.template!r}{''.join(', ' + self.value(arg) for arg in stmt.args)})"
        if stmt.op == "allocate":
            start = f" = {identity(stmt.operator, stmt.target.dtype)}" if stmt.attr else ""
            return self.declaration(stmt.target) + start
        element = f"{self.buffer_name(stmt.target)}[{self.join(stmt.indices) or 'None'}]"
        if stmt.op in READS_ONLY:
            return element if stmt.op == "load" else f"fetch {element}"
        value = self.value(stmt.args[-1])
        if stmt.op in ("store", "save"):
            return f"{'save ' * (stmt.op == 'save')}{element} = {value}"
        if stmt.op == "accumulate" and stmt.attr in _INFIX and not stmt.results:
            return f"{element} {_INFIX[stmt.operator][0]}= {value}"
        return f"atomic_{stmt.attr}({element}, {value})"

    def compound(self, stmt: Stmt, depth: int) -> None:
        results = [self.name(result) for result in stmt.results]
        if stmt.op == "if":
            self.statement(depth, stmt, f"if {self.value(stmt.args[0])}:")
            self.block(stmt.blocks[0], depth + 1, results)
            if results or stmt.blocks[1].stmts:
                self.line(depth, "else:")
                self.block(stmt.blocks[1], depth + 1, results)
        elif stmt.op == "custom":
            values, inputs = stmt.args[: len(results)], stmt.args[len(results) :]
            self.names.update(zip(stmt.body.params, results, strict=False))
            tangents = self.join(stmt.body.params[len(results) :])
            head = f"{self.join(values)} with tangents {tangents} of {self.join(inputs)}:"
            self.statement(depth, stmt, self.assignment(stmt) + head)
            self.block(stmt.body, depth + 1, [f"tangent({name})" for name in results])
        else:
            outer = self.taken.copy()
            self.loop(stmt, depth, results)
            self.taken = outer | Counter({"": self.taken[""]})  # the next loop may use this one's names again

    def loop(self, stmt: Stmt, depth: int, carried: list[str]) -> None:
        # A carried value reads best under one name: before, inside and after the loop.
        self.names.update(zip(stmt.body.params[1:], carried, strict=False))
        if carried:
            self.statement(depth, stmt, f"{', '.join(carried)} = {self.join(loop_initials(stmt))}")
        if stmt.op == "while":
            go = self.name(Value(BOOL, "go"))
            self.line(depth, f"{go} = {self.value(stmt.args[0])}")
            self.statement(depth, stmt, f"for {self.name(stmt.body.params[0])} in 0.. while {go}:")
            carried = [go, *carried]
        else:
            bounds = loop_bounds(stmt)
            ranges = ", ".join(f"{self.value(start, _ATOM)}..{self.value(stop, _ATOM)}" for _, start, stop in bounds)
            kind = (
                f"lanes({stmt.lanes.width}) for"
                if stmt.op == "lanes"
                else "for"
                if stmt.op == "for"
                else f"{stmt.op} for"
            )
            order = "reversed " if stmt.order.reverse else ""
            self.statement(depth, stmt, f"{kind} {self.join(index for index, _, _ in bounds)} in {order}{ranges}:")
        self.block(stmt.body, depth + 1, carried)
