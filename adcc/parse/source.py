"""Finds a function's syntax tree, the names that it can see, and its annotations."""

from __future__ import annotations
import __future__

import ast
import builtins
import functools
import inspect
import linecache
import sys
import warnings
from collections.abc import Sequence
from types import FrameType, FunctionType
from typing import Any

from adcc.ir.diagnostics import AdccError, CompileError, Diagnostic, Span
from adcc.parse.prompt import typed_file
from adcc.parse.trace import error, is_internal

MISSING: Any = object()


@functools.lru_cache(maxsize=32)
def _parsed(text: str) -> ast.Module:
    with warnings.catch_warnings(action="ignore"):  # Python gave them when it ran the file
        return ast.parse(text.removeprefix("\ufeff"))


def syntax_tree(file: str) -> ast.Module:
    """Of a file that has run. It is empty if the file has since been edited into something else than Python."""
    try:
        return _parsed("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return _parsed("")


@functools.lru_cache(maxsize=32)
def _definitions(text: str) -> dict[tuple[str, int], ast.FunctionDef]:
    """Every function in a file, by its name and its first line, counting decorators."""
    pending: list[ast.AST] = [_parsed(text)]
    found = {}
    while pending:
        node = pending.pop()
        if isinstance(node, ast.FunctionDef):
            found[node.name, min([node.lineno, *(line.lineno for line in node.decorator_list)])] = node
        for name in ("body", "orelse", "finalbody", "handlers", "cases"):
            pending += getattr(node, name, ())
    return found


class Source:
    """Made when the function is decorated, since by its first call the file may have been edited."""

    def __init__(self, function: Any) -> None:
        function = inspect.unwrap(function) if callable(function) else function
        if not isinstance(function, FunctionType) or function.__code__.co_name == "<lambda>":
            message = "only a function written with `def` can be compiled"
            raise error("bad-decorator", message, "put the decorator directly above a `def`, with no parentheses")
        self.function = function
        self.file = function.__code__.co_filename
        if self.file == "<stdin>":
            self.file = typed_file(function.__code__) or self.file
        self.is_library = is_internal(function.__module__)
        linecache.checkcache(self.file)
        self._lines = linecache.getlines(self.file, function.__globals__)
        self._cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        quoted = any(isinstance(annotation, str) for annotation in function.__annotations__.values())
        postponed = quoted or function.__code__.co_flags & __future__.annotations.compiler_flag
        self._surroundings = defining_locals(function.__code__) if postponed and not self.is_library else {}

    @functools.cached_property
    def tree(self) -> ast.FunctionDef:
        code = self.function.__code__
        try:
            return _definitions("".join(self._lines))[code.co_name, code.co_firstlineno]
        except (KeyError, SyntaxError, ValueError):
            message = f"cannot find the source of `{code.co_name}`"
            remedy = "define it with a plain `def` in a file or a notebook cell, not under `exec`, `%%time` or `-c`"
            raise CompileError(Diagnostic("no-source", message, Span(self.file, code.co_firstlineno), remedy)) from None

    @property
    def definition(self) -> Span:
        return Span(self.file, self.tree.lineno)

    def span(self, node: Any) -> Span:
        line = self._lines[node.lineno - 1]
        start, end = node.col_offset, node.end_col_offset if node.end_lineno == node.lineno else None
        if not line.isascii():  # the tree counts bytes
            start, end = (len(line.encode()[:at].decode(errors="ignore")) for at in (start, end))
        return Span(self.file, node.lineno, start, len(line) if end is None else end)

    def lookup(self, name: str) -> Any:
        """The value of a name from outside the function, or MISSING."""
        if name in self._cells:
            try:
                return self._cells[name].cell_contents
            except ValueError:
                return MISSING
        value = self.function.__globals__.get(name, MISSING)
        if value is MISSING and name not in vars(builtins):
            return self._surroundings.get(name, MISSING)  # a postponed annotation captures no variables
        return vars(builtins).get(name, MISSING) if value is MISSING else value

    def holder(self, name: str) -> Any:
        """The closure's cell or the globals that hold a name which `lookup` finds. None for a built-in one."""
        return self._cells.get(name, self.function.__globals__ if name in self.function.__globals__ else None)

    def visible(self) -> dict[str, Any]:
        return {**self.function.__globals__, **{name: self.lookup(name) for name in self._cells}}

    def annotation(self, name: str) -> Any:
        """The annotation of a parameter or of "return", or MISSING."""
        annotation = self.function.__annotations__.get(name, MISSING)
        try:
            while isinstance(annotation, str):
                annotation = eval(annotation, self.visible() | self._surroundings)
        except Exception as failure:
            message = f"cannot evaluate the annotation `{annotation}`: {failure}"
            raise CompileError(Diagnostic("bad-annotation", message, self.definition, "correct it")) from None
        return annotation


def bind_arguments(
    name: str,
    signature: inspect.Signature,
    args: Sequence[Any],
    kwargs: dict[str, Any],
    kind: type[AdccError] = AdccError,
) -> dict[str, Any]:
    """Each parameter's argument or default, in order."""
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as failure:
        remedy = f"it takes ({', '.join(signature.parameters)})"
        raise error("bad-arguments", f"bad call of `{name}`: {failure}", remedy, kind) from None
    bound.apply_defaults()
    return bound.arguments


def defining_locals(code: Any = None) -> dict[str, Any]:
    """The local names around the running `def` of this code, or else around the user's running line."""
    names: dict[str, Any] = {}
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if code is None:
            encloses = not is_internal(frame.f_globals.get("__name__"))
        else:
            encloses = any(constant is code for constant in frame.f_code.co_consts)
        if encloses:
            if frame.f_locals is not frame.f_globals:
                names = dict(frame.f_locals) | names
            code = frame.f_code
        frame = frame.f_back
    return names
