"""Expressions: first as trees, since a number takes its type from its neighbours, and then as statements."""

from __future__ import annotations

import difflib
import math
import re
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from adcc.ir.diagnostics import CompileError, Span
from adcc.ir.effects import STACK_ACCESSES
from adcc.ir.nodes import CHANNEL_SUFFIXES, Attribute, Block, Buffer, Role, Stmt, Value, const
from adcc.ir.ops import COMPARISONS, OPS
from adcc.ir.printer import INFIX
from adcc.ir.reader.lines import Line, Token, error, unquoted
from adcc.ir.types import BOOL, DTYPES, F64, I32, DType
from adcc.ir.verify import is_well_typed

_BINARY = {symbol: (op, strength) for op, (symbol, strength) in INFIX.items()}
_UNARY = 5
_DEEPEST = 100
_SIGNATURES = {
    "select": "give it a condition (u1) and two values of one type",
    "bitcast": "convert between types of the same width",
    "if": "give it a condition (u1), and yield the results' types from both sides",
    "check": "give it a condition (u1)",
    "for": "yield the types that it carries",
    "while": "give it a condition (u1), and yield the next one and then the types that it carries",
    "custom": "give it floats and a parameter for each, and yield a tangent of each value's type",
    **dict.fromkeys(["parallel", "lanes", "chunks"], "remove its `yield`"),
}


class Tree(NamedTuple):
    """`kind` is "name", "number", "element", or an operation."""

    kind: str
    token: Token
    operands: Sequence[Tree] = ()


def parse(line: Line, least: int = 0, depth: int = 0) -> Tree:
    """An expression whose operators bind at least so strongly. Those of strength 1 do not chain."""
    tree = parse_operand(line, depth)
    while (found := _BINARY.get(line.peek().text)) and found[1] >= least:
        depth += 1
        tree = Tree(found[0], line.next(), (tree, parse(line, found[1] + 1, depth)))
        least = max(least, 2) if found[1] == 1 else least
    return tree


def parse_operand(line: Line, depth: int = 0) -> Tree:
    token = line.peek()
    if depth > _DEEPEST:
        raise error(token.span, "this expression is nested too deeply", "give a part of it a line of its own")
    if token.text in ("-", "~"):
        line.next()
        if token.text == "-" and line.peek().kind == "number":
            number = line.next()
            return Tree("number", number._replace(text=f"-{number.text}"))
        return Tree("neg" if token.text == "-" else "not", token, [parse(line, _UNARY, depth + 1)])
    if line.accept("("):
        tree = parse(line, 0, depth + 1)
        line.expect(")")
        return tree
    if token.kind not in ("name", "number"):
        raise line.expected("a value")
    if token.kind == "name" and line.peek(1).text == "[":
        return parse_element(line, depth)
    line.next()
    if token.kind == "number" or line.peek().text != "(":
        return Tree(token.kind, token)
    kind = "bitcast" if token.text.endswith(".from_bits") else token.text
    if token.text.removesuffix(".from_bits") in DTYPES:
        kind = "bitcast" if kind == "bitcast" else "cast"
    elif kind not in OPS or kind in ("cast", "bitcast"):
        raise unknown(token, "operation", [*OPS, *DTYPES], "docs/compiler.md says where they are listed")
    return Tree(kind, token, line.enclosed(lambda: parse(line, 0, depth + 1)))


def parse_element(line: Line, depth: int = 0) -> Tree:
    token = line.name()
    if line.peek(1).text == "None":
        line.expect("[", "None", "]")
        return Tree("element", token)
    return Tree("element", token, line.enclosed(lambda: parse(line, 0, depth + 1), "[]"))


def unknown(token: Token, what: str, known: Iterable[str], otherwise: str) -> CompileError:
    near = [name for name in difflib.get_close_matches(token.text, list(known), 2, 0.7) if name != token.text]
    remedy = f"did you mean `{near[0]}`? If not, {otherwise}" if near else otherwise
    return error(token.span, f"there is no {what} `{token.text}` here", remedy)


class Scope:
    """The names in scope, and the block that is being built. Nothing is folded, so the IR is just what was written."""

    def __init__(self) -> None:
        self.values: ChainMap[str, Value] = ChainMap()
        self.buffers: ChainMap[str, Buffer] = ChainMap()
        self.stmts: list[Stmt] = []
        self.written_at: dict[Stmt, Span] = {}
        self._offsets: ChainMap[tuple[str, tuple[Value, ...]], Value] = ChainMap()

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        outer = self.values, self.buffers, self._offsets, self.stmts
        self.values, self.buffers = self.values.new_child(), self.buffers.new_child()
        self._offsets, self.stmts = self._offsets.new_child(), block.stmts
        yield
        self.values, self.buffers, self._offsets, self.stmts = outer

    def define(self, token: Token, value: Value) -> None:
        if token.text in self.values:
            raise error(
                token.span, f"`{token.text}` is defined twice", "give each value a name of its own, as in `x'1`"
            )
        value.name = unquoted(token)
        self.values[token.text] = value

    def buffer(self, token: Token) -> Buffer:
        root = re.sub(r"(\.grad)?(\.dual)?$", "", token.text, count=1)
        if root not in self.buffers:
            raise unknown(token._replace(text=root), "buffer", self.buffers, "declare it at the top of the kernel")
        return self.buffers[root].in_channel(CHANNEL_SUFFIXES.index(token.text[len(root) :]))

    def emit(
        self,
        at: Span,
        op: str,
        args: Sequence[Value],
        dtypes: Sequence[DType] = (),
        buffer: Buffer | None = None,
        attr: Attribute = None,
        blocks: tuple[Block, ...] = (),
    ) -> Stmt:
        """One with blocks is the caller's to `check`, once they are filled."""
        stmt = Stmt(op, tuple(args), tuple(map(Value, dtypes)), blocks, buffer, attr)
        self.stmts.append(stmt)
        self.written_at[stmt] = at
        if not blocks:
            self.check(stmt)
        return stmt

    def check(self, stmt: Stmt) -> None:
        if is_well_typed(stmt):
            return
        message = f"`{stmt.op}` cannot take {_types(stmt.args)}"
        if stmt.blocks and any(block.yields for block in stmt.blocks):
            message += f" and yield {' or '.join(_types(block.yields) for block in stmt.blocks)}"
        if buffer := stmt.buffer:
            message += f" on the {buffer.role.value} `{buffer.name}`"
            axes = f"{len(buffer.shape)} {'axis' if len(buffer.shape) == 1 else 'axes'}"
            remedy = f"it holds {buffer.dtype} and has {axes}; an index is an i32 or an i64"
            remedy += ", and the operator must suit the type" * bool(stmt.attr)
            if (buffer.role is Role.STACK) != (stmt.op in STACK_ACCESSES):
                remedy = "use `save` and `fetch` on a stack, and on nothing else"
        elif stmt.op in _SIGNATURES:
            remedy = _SIGNATURES[stmt.op]
        else:
            accepts = OPS[stmt.op].accepts
            kind = {"any": "numeric", "int": "integer"}.get(accepts, accepts)
            remedy = f"give it {kind} operands of one type; a conversion is written `f32(x)`"
        raise error(self.written_at[stmt], message, remedy)

    def value(self, tree: Tree, implied: DType | None = None, *, is_new: bool = False) -> Value:
        """An offset such as `i + 1` is computed only once in its scope, unless it `is_new`."""
        kind, token, operands = tree
        if kind == "number":
            return _number(token, implied)
        if kind == "name":
            if token.text not in self.values:
                raise unknown(token, "value", self.values, "define it before this line, in this block or one around it")
            return self.values[token.text]
        if kind == "element":
            buffer = self.buffer(token)
            return self.emit(token.span, "load", self.all(operands), [buffer.dtype], buffer).result
        if len(operands) != OPS[kind].arity:
            message = f"`{token.text}` takes {OPS[kind].arity} operands, not {len(operands)}"
            raise error(token.span, message, "add or remove operands")
        args = (*self.all(operands[:1]), *self.alike(operands[1:])) if kind == "select" else self.alike(operands)
        dtype = BOOL if kind in COMPARISONS else DTYPES.get(token.text.removesuffix(".from_bits"), args[-1].dtype)
        is_offset = kind in ("add", "sub") and [one.kind for one in operands] == ["name", "number"]
        if is_new or dtype.is_float or not is_offset:
            return self.emit(token.span, kind, args, [dtype]).result
        if (kind, args) not in self._offsets:
            self._offsets[kind, args] = self.emit(token.span, kind, args, [dtype]).result
        return self._offsets[kind, args]

    def all(self, trees: Iterable[Tree]) -> tuple[Value, ...]:
        return tuple(map(self.value, trees))

    def alike(self, trees: Sequence[Tree]) -> tuple[Value, ...]:
        values = [None if tree.kind == "number" else self.value(tree) for tree in trees]
        implied = next((value.dtype for value in values if value), None)
        return tuple(value or self.value(tree, implied) for value, tree in zip(values, trees, strict=True))


def _types(values: Iterable[Value]) -> str:
    return f"({', '.join(value.dtype.name for value in values)})"


def _number(token: Token, implied: DType | None) -> Value:
    if token.text in ("True", "False"):
        return const(token.text == "True", BOOL)
    digits, _, suffix = token.text.partition("_")
    is_whole = digits.removeprefix("-").isdecimal()
    dtype = DTYPES.get(suffix) if suffix else implied or (I32 if is_whole else F64)
    if dtype is None or digits in ("-True", "-False"):
        raise error(token.span, f"`{token.text}` is not a number", "write one such as `2`, `0.5` or `2_i64`")
    if dtype.is_float and (math.isfinite(dtype.convert(float(digits))) or digits.endswith(("inf", "nan"))):
        return const(float(digits), dtype)
    if not dtype.is_float and is_whole and dtype.limits[0] <= int(digits) <= dtype.limits[1]:
        return const(int(digits), dtype)
    raise error(token.span, f"{dtype} cannot hold {digits}", "correct the number, or name its type, as in `2_i64`")
