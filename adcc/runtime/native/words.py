"""Compiles small Python functions to native code, for support code that would be unreadable as LLVM text.

Every value is a signed 64-bit word, and arithmetic wraps. `p[k]` is the k-th word at the address `p`, and `p.name` a
field of the `record` with which `p` is annotated. `//` truncates. Globals are whole numbers, `Foreign` functions, or
functions marked `native` or `inline`. None of these functions ever runs as Python.
"""

from __future__ import annotations

import ast
import ctypes
import functools
import inspect
import itertools
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

Word = Any
Object = Any  # a word that is a Python object's address. A record keeps the object alive.

_F = TypeVar("_F", bound=Callable[..., Any])
_R = TypeVar("_R", bound=type)

_ARITHMETIC = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.FloorDiv: "sdiv", ast.BitAnd: "and", ast.BitOr: "or",
    ast.BitXor: "xor", ast.LShift: "shl", ast.RShift: "ashr",
}  # fmt: skip
_COMPARISONS = {ast.Lt: "slt", ast.LtE: "sle", ast.Gt: "sgt", ast.GtE: "sge", ast.Eq: "eq", ast.NotEq: "ne"}
_NARROWING = "bitcast i64 {} to double", "fptrunc double {} to float", "bitcast float {} to i32", "zext i32 {} to i64"
_WIDENING = "trunc i64 {} to i32", "bitcast i32 {} to float", "fpext float {} to double", "bitcast double {} to i64"


class Foreign(NamedTuple):
    """A C function. Its `result` is "void", "i32", "i64" or "double"; a word holds a double's bits."""

    name: str
    result: str = "i64"
    takes: str = "i64"

    def __call__(self, *words: Word) -> Word:
        raise TypeError(f"only native code can call `{self.name}`")


stack = Foreign("stack")  # the address of a constant number of words, which last until the function returns
call = Foreign("call")  # calls the function at an address, which takes words and returns an i32
narrowed = Foreign("narrowed")  # the bits of the f32 nearest to an f64
widened = Foreign("widened")  # and back
memcpy = Foreign("memcpy")


def native(function: _F) -> _F:
    vars(function)["linkage"] = "noinline"
    return function


def inline(function: _F) -> _F:
    vars(function)["linkage"] = "alwaysinline"
    return function


def record(cls: _R) -> _R:
    """For a `ctypes.Structure` whose fields are annotated `Word` or `Object`."""
    fields = inspect.get_annotations(cls).items()
    cls._fields_ = [(name, ctypes.py_object if kind == "Object" else ctypes.c_int64) for name, kind in fields]  # type: ignore[attr-defined]
    return cls


def module_text(entries: Sequence[Callable[..., Any]]) -> tuple[str, list[str]]:
    """LLVM text that exports these functions by their names, and the names of the C functions that it calls."""
    reached: list[Any] = list(entries)  # it grows as they are translated
    declared: dict[str, str] = {}
    parts = [_Translator(function, reached, declared).text(is_entry=function in entries) for function in reached]
    return "\n".join([*parts, *declared.values()]), list(declared)


@functools.cache
def _definitions(module: Any) -> dict[str, ast.FunctionDef]:
    return {node.name: node for node in ast.parse(inspect.getsource(module)).body if isinstance(node, ast.FunctionDef)}


class _Translator:
    """Of one function. Variables live in memory, from which LLVM lifts them."""

    def __init__(self, function: FunctionType, reached: list[Any], declared: dict[str, str]) -> None:
        self._function, self._reached, self._declared = function, reached, declared
        self._slots: dict[str, str] = {}  # each with the instruction that makes it
        self._records: dict[str, Any] = {}
        self._lines: list[str] = []
        self._loops: list[tuple[str, str]] = []  # where `continue` and `break` go
        self._numbers = itertools.count()

    def text(self, *, is_entry: bool) -> str:
        node = _definitions(inspect.getmodule(self._function))[self._function.__name__]
        for param in node.args.args:
            self._annotate(param.arg, param.annotation)
            self._assign(ast.Name(param.arg), f"%{param.arg}.given")
        self._block(node.body[bool(ast.get_docstring(node)) :])
        params = ", ".join(f"i64 %{param.arg}.given" for param in node.args.args)
        head = f"define {'internal ' * (not is_entry)}i64 @{node.name}({params}) {vars(self._function)['linkage']}"
        slots = [f"{name} = {instruction}" for name, instruction in self._slots.items()]
        return "\n".join([head + " nounwind {", *slots, *self._lines, "ret i64 0", "}"])

    def _emit(self, instruction: str) -> str:
        self._lines.append(f"%.{(number := next(self._numbers))} = {instruction}")
        return f"%.{number}"

    def _labels(self, count: int) -> list[str]:
        return [f"label.{next(self._numbers)}" for _ in range(count)]

    def _jump(self, target: str, then: str) -> None:
        self._lines += [f"br label %{target}", f"{then}:"]

    def _slot(self, name: str = "", words: int = 1) -> str:
        slot = f"%{name or f'.{next(self._numbers)}'}"
        self._slots[slot] = f"alloca [{words} x i64]" if words > 1 else "alloca i64"
        return slot

    def _annotate(self, name: str, annotation: ast.expr | None) -> None:
        if isinstance(annotation, ast.Name):
            self._records[name] = self._function.__globals__.get(annotation.id)

    def _refuse(self, node: ast.AST) -> Exception:
        return SyntaxError(f"`{self._function.__name__}` cannot be made native: {ast.unparse(node)}")

    # Statements

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        match node:
            case ast.Expr(value):
                self._value(value)
            case ast.Assign([ast.Tuple(targets)], ast.Tuple(values)):
                for target, word in zip(targets, [self._value(value) for value in values], strict=True):
                    self._assign(target, word)
            case ast.Assign([target], value):
                self._assign(target, self._value(value))
            case ast.AnnAssign(ast.Name(name) as target, annotation, ast.expr() as value):
                self._annotate(name, annotation)
                self._assign(target, self._value(value))
            case ast.AugAssign(target, op, value):
                self._assign(target, self._value(ast.BinOp(target, op, value)))
            case ast.If(test, body, orelse):
                self._either(test, lambda: self._block(body), lambda: self._block(orelse))
            case ast.While(test, body, []):
                self._loop(lambda yes, no: self._branch(test, yes, no), body, lambda: None)
            case ast.For(ast.Name() as target, ast.Call(ast.Name("range"), ends), body, []):
                self._count(target, [self._value(end) for end in ends], body)
            case ast.Break() | ast.Continue():
                self._jump(self._loops[-1][isinstance(node, ast.Break)], *self._labels(1))
            case ast.Return(value):
                self._lines += [f"ret i64 {self._value(value) if value else 0}", f"{self._labels(1)[0]}:"]
            case _:
                raise self._refuse(node)

    def _assign(self, target: ast.expr, word: str) -> None:
        place = self._slot(target.id) if isinstance(target, ast.Name) else self._place(target)
        self._lines.append(f"store i64 {word}, ptr {place}")

    def _either(self, test: ast.expr, first: Callable[[], None], second: Callable[[], None]) -> None:
        yes, no, done = self._labels(3)
        self._branch(test, yes, no)
        self._lines.append(f"{yes}:")
        first()
        self._jump(done, no)
        second()
        self._jump(done, done)

    def _loop(self, test: Callable[[str, str], None], body: Sequence[ast.stmt], advance: Callable[[], None]) -> None:
        head, inside, onward, done = self._labels(4)
        self._jump(head, head)
        test(inside, done)
        self._lines.append(f"{inside}:")
        self._loops.append((onward, done))
        self._block(body)
        self._loops.pop()
        self._jump(onward, onward)
        advance()
        self._jump(head, done)

    def _count(self, counter: ast.Name, ends: list[str], body: Sequence[ast.stmt]) -> None:
        """The step must be positive."""
        start, stop, step, *_ = *["0"] * (len(ends) == 1), *ends, "1"

        def test(yes: str, no: str) -> None:
            self._fork(f"icmp slt i64 {self._value(counter)}, {stop}", yes, no)

        self._assign(counter, start)
        self._loop(test, body, lambda: self._assign(counter, self._emit(f"add i64 {self._value(counter)}, {step}")))

    def _fork(self, comparison: str, yes: str, no: str) -> None:
        self._lines.append(f"br i1 {self._emit(comparison)}, label %{yes}, label %{no}")

    def _branch(self, test: ast.expr, yes: str, no: str) -> None:
        match test:
            case ast.UnaryOp(ast.Not(), operand):
                self._branch(operand, no, yes)
            case ast.BoolOp(op, [*earlier, last]):
                for operand, onward in zip(earlier, self._labels(len(earlier)), strict=True):
                    self._branch(operand, *((onward, no) if isinstance(op, ast.And) else (yes, onward)))
                    self._lines.append(f"{onward}:")
                self._branch(last, yes, no)
            case ast.Compare(left, [op], [right]):
                self._fork(f"icmp {_COMPARISONS[type(op)]} i64 {self._value(left)}, {self._value(right)}", yes, no)
            case _:
                self._fork(f"icmp ne i64 {self._value(test)}, 0", yes, no)

    # Expressions

    def _place(self, node: ast.expr) -> str:
        match node:
            case ast.Subscript(base, index):
                start, words = self._value(base), self._value(index)
            case ast.Attribute(ast.Name(name) as base, field):
                start, words = self._value(base), str(getattr(self._records[name], field).offset // 8)
            case _:
                raise self._refuse(node)
        return self._emit(f"getelementptr i64, ptr {self._emit(f'inttoptr i64 {start} to ptr')}, i64 {words}")

    def _value(self, node: ast.expr) -> str:
        match node:
            case ast.Constant(int(number)):
                return str(int(number))
            case ast.Name(name) if f"%{name}" in self._slots:
                return self._emit(f"load i64, ptr %{name}")
            case ast.Name() | ast.Attribute() if isinstance(found := self._global(node), int):
                return str(int(found))
            case ast.Subscript() | ast.Attribute():
                return self._emit(f"load i64, ptr {self._place(node)}")
            case ast.UnaryOp(ast.USub(), operand):
                return self._emit(f"sub i64 0, {self._value(operand)}")
            case ast.BinOp(left, op, right):
                return self._emit(f"{_ARITHMETIC[type(op)]} i64 {self._value(left)}, {self._value(right)}")
            case ast.Compare() | ast.BoolOp() | ast.UnaryOp(ast.Not()):
                return self._value(ast.IfExp(node, ast.Constant(1), ast.Constant(0)))
            case ast.IfExp(test, body, orelse):
                result = ast.Name(self._slot()[1:])
                self._statement(ast.If(test, [ast.Assign([result], body)], [ast.Assign([result], orelse)]))
                return self._value(result)
            case ast.Call(callee, args, []):
                return self._call(callee, [self._value(arg) for arg in args])
        raise self._refuse(node)

    def _global(self, node: ast.expr) -> Any:
        """What a name means outside the function, or a name in a module."""
        if isinstance(node, ast.Attribute):
            return getattr(self._global(node.value), node.attr, None)
        if isinstance(node, ast.Name) and f"%{node.id}" not in self._slots:
            return self._function.__globals__.get(node.id)
        return None

    def _call(self, node: ast.expr, words: list[str]) -> str:
        emit, operands = self._emit, ", ".join(f"i64 {word}" for word in words)
        if isinstance(node, ast.Name) and node.id in ("min", "max"):
            return emit(f"call i64 @llvm.s{node.id}.i64({operands})")
        callee = self._global(node)
        if callee is stack:
            return emit(f"ptrtoint ptr {self._slot(words=int(words[0]))} to i64")
        if callee is call:
            function = emit(f"inttoptr i64 {words[0]} to ptr")
            status = emit(f"call i32 {function}({operands.partition(', ')[2]})")
            return emit(f"sext i32 {status} to i64")
        if callee in (narrowed, widened):
            casts = _NARROWING if callee is narrowed else _WIDENING
            return functools.reduce(lambda word, cast: emit(cast.format(word)), casts, words[0])
        if isinstance(callee, Foreign):
            return self._call_foreign(callee, words)
        if callee not in self._reached:
            self._reached.append(callee)
        return emit(f"call i64 @{callee.__name__}({operands})")

    def _call_foreign(self, callee: Foreign, words: list[str]) -> str:
        name, result, takes = callee
        self._declared[name] = f"declare {result} @{name}({', '.join([takes] * len(words))})"
        operands = ", ".join(f"{takes} {self._emit(f'bitcast i64 {word} to {takes}')}" for word in words)
        if result == "void":
            self._lines.append(f"call void @{name}({operands})")
            return "0"
        returned = self._emit(f"call {result} @{name}({operands})")
        return self._emit(f"{'sext' if result == 'i32' else 'bitcast'} {result} {returned} to i64")
