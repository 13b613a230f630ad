"""Declarations, statements and blocks."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence
from functools import partial

from adcc.ir.diagnostics import Span
from adcc.ir.nodes import (
    CHANNEL_SUFFIXES,
    MAX_EXTENT,
    Apart,
    Attribute,
    Block,
    Buffer,
    Cause,
    Conflict,
    Const,
    Lanes,
    Message,
    Operator,
    Order,
    Role,
    Stmt,
    Value,
    const,
)
from adcc.ir.printer import INFIX, has_columns
from adcc.ir.reader.expressions import Scope, Tree, parse, parse_element, parse_operand
from adcc.ir.reader.lines import Line, Token, error, unquoted
from adcc.ir.spectrum import Limit, Mark, Rising, Spectrum, Turned
from adcc.ir.types import DTYPES, I32, I64

ROLES = {role.value: role for role in Role}
_OPERATORS = {operator.value: operator for operator in Operator}
_UPDATES = {f"{INFIX[operator][0]}=": operator for operator in Operator if operator in INFIX}
_CALLED_UPDATES = {f"{op}_{operator}": (op, operator) for op in ("accumulate", "atomic") for operator in Operator}
_CAUSES = {cause.name.lower(): cause for cause in Cause}
_LOOPS = {"for": "for", "ordered": "for", "parallel": "parallel", "chunks": "chunks", "lanes": "lanes"}
_QUOTE = re.compile(r"#\s(?:line\s|.+?:)([0-9]{1,9}):\s(.*)")
_MOST_AXES = 64


def keyword(line: Line) -> str:
    """The line's first word, unless that names what it assigns to. So no word is reserved."""
    return "" if line.peek(1).text in ("=", ",", "[") else line.peek().text


class Statements(Scope):
    """`quotes` gathers the source lines that comments show, by file and number. They are only ever shown again."""

    def __init__(self) -> None:
        super().__init__()
        self.quotes: dict[tuple[str, int], str] = {}
        self.duals: set[Buffer] = set()
        self._place: Span | None = None

    def locate(self, line: Line, stmts: Sequence[Stmt] = ()) -> Span | None:
        """Reads the rest of the line, and gives its statements their places in the source."""
        columns: list[tuple[int, int]] = []
        if line.turn_to_place():
            self._place = None if line.accept("None") else self._source_line(line)
            while line.peek().text:
                start = line.integer()
                line.expect("-")
                columns.append((start, line.integer()))
        if place := self._place:
            for stmt in stmts:
                stmt.span = Span(place.file, place.line, *(columns.pop(0) if columns and has_columns(stmt) else ()))
            for quote in filter(None, map(_QUOTE.fullmatch, line.comments)):
                self.quotes[place.file, int(quote[1])] = quote[2]
        return place

    def _source_line(self, line: Line) -> Span:
        if self._place and line.peek().kind == "number":
            return Span(self._place.file, line.integer(0, 2**31 - 1))
        span, file = line.peek().span, line.string()
        if not file or "\0" in file or re.search(r"[\ud800-\udc7f\udd00-\udfff]", file):
            raise error(span, "no file can have this name", "correct it, or remove all from the `@` on")
        line.expect(":")
        return Span(os.path.abspath(file) if file.startswith("./") else file, line.integer(0, 2**31 - 1))

    # Buffers

    def declare(self, line: Line) -> Buffer:
        role, token = line.choice(ROLES, "a kind of buffer"), line.name()
        if token.text in self.buffers or token.text.endswith(CHANNEL_SUFFIXES[1:]):
            message = "is declared twice" if token.text in self.buffers else "names a derivative of another buffer"
            raise error(token.span, f"`{token.text}` {message}", "give each buffer a name of its own, as in `x'1`")
        line.expect(":")
        dtype = line.choice(DTYPES, "a type")
        shape = line.enclosed(lambda: self._extent(line, role), "[]") if line.peek().text == "[" else []
        buffer = Buffer(unquoted(token), dtype, shape, role, needs_grad=role is Role.SCRATCH and dtype.is_float)
        buffer.needs_grad |= line.accept("needs_grad")
        if line.accept("strides"):
            buffer.strides = tuple(line.enclosed(line.integer))
        if line.accept("element_rank"):
            line.expect("(")
            buffer.element_rank = line.integer(0, len(shape))
            line.expect(")")
        if line.accept("offset"):
            buffer.offset = tuple(line.enclosed(lambda: line.integer(*I32.limits)))
        if line.accept("needs_dual"):
            self.duals.add(buffer)
        if (buffer.needs_grad or buffer in self.duals) and not dtype.is_float:
            raise error(token.span, f"{dtype} has no derivative", "remove `needs_grad` and `needs_dual`")
        if len(shape) > {Role.SCRATCH: 0, Role.STACK: 1}.get(role, _MOST_AXES):
            raise error(token.span, f"a {role.value} buffer cannot have {len(shape)} axes", "remove some")
        if len(buffer.offset) > len(shape) or len(shape if buffer.strides is None else buffer.strides) != len(shape):
            raise error(token.span, f"`{token.text}` has {len(shape)} axes", "give a stride and an offset for each")
        self.buffers[token.text] = buffer
        return buffer

    def _extent(self, line: Line, role: Role) -> Value:
        if role is Role.TEMPORARY and line.accept("?"):
            return Stmt("wrapped", (Value(I64),), (Value(I64),)).result  # the host computes it
        tree = parse(line)
        extent = self.value(tree)
        is_fixed = isinstance(extent, Const) and 0 <= extent.value <= MAX_EXTENT
        may_vary = role is Role.TEMPORARY or (role is Role.ARRAY and tree.kind == "name" and extent.dtype is I32)
        if extent.dtype not in (I32, I64) or not (is_fixed or may_vary):
            remedy = f"give a whole number up to {MAX_EXTENT}, or for an array an i32 parameter"
            raise error(tree.token.span, f"this cannot be the extent of a {role.value} buffer", remedy)
        return extent

    # Blocks

    def block(self, lines: Sequence[Line], block: Block, params: Sequence[Token] = ()) -> Block:
        with self.inside(block):
            for token, param in zip(params, block.params, strict=True):
                self.define(token, param)
            pending = list(reversed(lines))
            while pending:
                line, count = pending.pop(), len(self.stmts)
                if line.opens_block:
                    self._compound(line, pending)
                    continue
                if keyword(line) == "yield":
                    if pending:
                        raise error(
                            line.span, "`yield` must end its block", "move it down, or indent what follows less"
                        )
                    line.next()
                    block.yields = self.all(line.several(partial(parse, line)))
                else:
                    self._simple(line)
                self.locate(line, self.stmts[count:])
        return block

    def body(self, head: Line, block: Block, params: Sequence[Token] = ()) -> Block:
        if not head.body:
            raise error(head.span, "this block is empty", "indent its statements under it, or write `pass` there")
        return self.block(head.body, block, params)

    def _results(self, line: Line) -> list[Token]:
        if line.peek(1).text not in ("=", ","):
            return []
        names = line.several(line.name)
        line.expect("=")
        return names

    def _bind(self, line: Line, names: Sequence[Token], results: Sequence[Value]) -> None:
        if len(names) != len(results):
            message = f"the statement has {len(results)} results, but the line names {len(names)}"
            raise error(line.span, message, "name each result before the `=`")
        for token, result in zip(names, results, strict=True):
            self.define(token, result)

    # Statements on one line

    def _simple(self, line: Line) -> None:
        word, names, at = keyword(line), self._results(line), line.peek().span
        called = line.peek().text if line.peek(1).text == "(" else ""
        results: Sequence[Value] = ()
        if called in ("save", "fetch", "prefetch") or called in _CALLED_UPDATES:
            results = self._called_access(line, has_result=bool(names))
        elif names:
            tree = parse(line)
            if tree.kind in ("name", "number"):
                raise error(at, "this only renames a value", "use that value itself")
            results = [self.value(tree, is_new=True)]
        elif word in ("pass", "let", "allocate", "check", "print"):
            line.next()
            self._worded(word, line, at)
        elif line.peek(1).text == "[":
            self._write(line)
        else:
            raise line.expected("a statement")
        self._bind(line, names, results)

    def _worded(self, word: str, line: Line, at: Span) -> None:
        if word == "let":
            self.value(parse(line))
        elif word == "allocate":
            buffer = self.declare(line)
            operator = line.choice(_OPERATORS, "an operator") if line.accept("for") else None
            self.emit(at, word, buffer.shape if buffer.role is Role.TEMPORARY else (), (), buffer, operator)
        elif word == "print":
            (template,), values = self._message(line, 1)
            self.emit(at, word, values, attr=Message("print", "print", template))
        elif word == "check":
            ok = self.value(parse(line))
            line.expect("else")
            level = line.choice({"error": "error", "warning": "warning"}, "a level")
            texts, values = self._message(line, 3)
            self.emit(at, word, (ok, *values), attr=Message(level, *texts))

    def _message(self, line: Line, count: int) -> tuple[list[str], list[Value]]:
        texts, values = list[str](), list[Value]()
        for separator in ("(", *"," * (count - 1)):
            line.expect(separator)
            texts.append(line.string())
        while line.accept(","):
            values.append(self.value(parse(line)))
        line.expect(")")
        return texts, values

    def _write(self, line: Line) -> None:
        element = parse_element(line)
        buffer, operator = self.buffer(element.token), line.choice({"=": None, **_UPDATES}, "an assignment")
        if operator is None:  # as in Python, the value comes first
            value = self.value(parse(line), buffer.dtype)
            self.emit(element.token.span, "store", (*self.all(element.operands), value), (), buffer)
        else:
            args = (*self.all(element.operands), self.value(parse(line), buffer.dtype))
            self.emit(element.token.span, "accumulate", args, (), buffer, operator)

    def _called_access(self, line: Line, *, has_result: bool) -> Sequence[Value]:
        token = line.next()
        op, operator = _CALLED_UPDATES.get(token.text, (token.text, None))
        line.expect("(")
        element = parse_element(line)
        buffer, args = self.buffer(element.token), self.all(element.operands)
        if op not in ("fetch", "prefetch"):
            line.expect(",")
            args += (self.value(parse(line), buffer.dtype),)
        line.expect(")")
        dtypes = [buffer.dtype] * (op == "fetch" or (has_result and op in ("accumulate", "atomic")))
        return self.emit(token.span, op, args, dtypes, buffer, operator).results

    # Statements with blocks

    def _compound(self, line: Line, following: list[Line]) -> None:
        names, count = self._results(line), len(self.stmts)
        heads = {"if": self._if, "while": self._while, "custom": self._custom, **dict.fromkeys(_LOOPS, self._counted)}
        if line.peek().text not in heads:
            raise line.expected(f"a statement with a block ({', '.join(heads)})")
        stmt, params = heads[line.peek().text](line)
        line.expect(":")
        self.locate(line, self.stmts[count:])
        self.body(line, stmt.body, params)
        if stmt.op == "if":
            if following and following[-1].peek().text == "else" and following[-1].opens_block:
                other = following.pop()
                other.expect("else", ":")
                self.locate(other)
                self.body(other, stmt.blocks[1])
            stmt.results = tuple(Value(value.dtype) for value in stmt.body.yields)
            for result in stmt.results:
                result.stmt = stmt
        self.check(stmt)
        self._bind(line, names, stmt.results)

    def _if(self, line: Line) -> tuple[Stmt, list[Token]]:
        at = line.next().span
        return self.emit(at, "if", [self.value(parse(line))], blocks=(Block(), Block())), []

    def _custom(self, line: Line) -> tuple[Stmt, list[Token]]:
        at = line.next().span
        values = self.all(line.enclosed(partial(parse, line)))
        line.expect("of")
        args = values + self.all(line.enclosed(partial(parse, line)))
        line.expect("with")
        params = line.several(line.name)
        if len(params) != len(args):
            raise error(at, f"`custom` has {len(args)} operands, but {len(params)} parameters", "give each one")
        mark = self._mark(line, values) if line.accept("as") else None
        block = Block(Value(arg.dtype) for arg in args)
        return self.emit(at, "custom", args, [value.dtype for value in values], None, mark, (block,)), params

    def _mark(self, line: Line, values: Sequence[Value]) -> Mark:
        at = line.peek().span
        mark: Mark | None
        if kind := next((kind for kind in (Turned, Rising, Limit) if line.accept(kind.__name__.lower())), None):
            mark = kind() if len(values) == 1 else None
        else:
            line.expect("spectrum", "(")
            size = line.integer(1, _MOST_AXES)
            line.expect(",")
            spectrum = Spectrum(size, line.integer(1, 2))
            line.expect(")")
            fits = len(values) == size + len(spectrum.pairs) + spectrum.factors * size**2
            mark = spectrum if fits and len({value.dtype for value in values}) == 1 else None
        if mark is None:
            raise error(at, "the mark does not fit these values", "correct it, or remove all from the `as` on")
        return mark

    def _while(self, line: Line) -> tuple[Stmt, list[Token]]:
        at, go = line.next().span, self.value(parse(line))
        line.expect("counting")
        counter = line.name()
        names, initial = self._carried(line)
        return self._loop(at, "while", [go], [Value(I64)], initial, None), [counter, *names]

    def _counted(self, line: Line) -> tuple[Stmt, list[Token]]:
        token = line.next()
        op, size, whole = _LOOPS[token.text], 0, False
        if token.text in ("ordered", "lanes"):
            line.expect("(")
            size = line.integer(1, _MOST_AXES)
            if whole := op == "lanes" and line.accept(","):
                line.expect("whole")
            line.expect(")")
        line.expect(*["for"] * (token.text != "for"))
        indices = line.several(line.name)
        line.expect("in")
        reverse = op == "for" and line.peek(1).text not in ("..", "[") and line.accept("reversed")
        ranges = [self.alike(ends) for ends in line.several(lambda: _range(line))]
        if len(indices) != len(ranges) or (op != "parallel" and len(ranges) > 1):
            message = f"the loop has {len(indices)} indices and {len(ranges)} ranges"
            raise error(token.span, message, "give each index a range; only a parallel loop has several")
        if not all({start.dtype, stop.dtype} in ({I32}, {I64}) for start, stop in ranges):
            raise error(token.span, "this loop cannot count over such a range", "give it two i32 or two i64 ends")
        if op == "chunks" and ranges[0][0] is not const(0, ranges[0][0].dtype):
            raise error(token.span, "chunks are numbered from 0", "start the range at 0")
        names, initial = self._carried(line) if op == "for" else ([], [])
        attr: Attribute = Lanes(size, whole) if op == "lanes" else None
        if op == "for":
            line.expect(*["because"] * bool(size))
            attr = Order(reverse, size, tuple(line.several(lambda: self._conflict(line))) if size else ())
        elif op == "parallel" and line.accept("apart"):
            attr = Apart(tuple(line.enclosed(lambda: self.buffer(line.name()))))
        ends = [end for pair in ranges for end in pair][op == "chunks" :]
        counters = [Value(stop.dtype) for _, stop in ranges]
        return self._loop(token.span, op, ends, counters, initial, attr), [*indices, *names]

    def _carried(self, line: Line) -> tuple[list[Token], list[Value]]:
        def one() -> tuple[Token, Value]:
            name = line.name()
            line.expect("=")
            return name, self.value(parse(line))

        carried = line.several(one) if line.accept("carrying") else []
        return [name for name, _ in carried], [value for _, value in carried]

    def _loop(
        self, at: Span, op: str, args: Sequence[Value], counters: list[Value], initial: list[Value], attr: Attribute
    ) -> Stmt:
        dtypes = [value.dtype for value in initial]
        return self.emit(at, op, (*args, *initial), dtypes, None, attr, (Block([*counters, *map(Value, dtypes)]),))

    def _conflict(self, line: Line) -> Conflict:
        cause, lines = line.choice(_CAUSES, "a conflict"), list[int]()
        line.expect("(")
        buffer = None if cause in (Cause.SLICES, Cause.WRAPPING) else self.buffer(line.name())
        while buffer and line.accept(","):
            lines.append(line.integer())
        line.expect(")")
        return Conflict(cause, buffer, tuple(lines))


def _range(line: Line) -> tuple[Tree, Tree]:
    start = parse_operand(line)
    line.expect("..")
    return start, parse_operand(line)
