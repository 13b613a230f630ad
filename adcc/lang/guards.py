"""Tests, at each launch, that the Python values compiled into a kernel still hold, and fetches the late ones."""

import keyword
import operator
import sys
from collections.abc import Callable
from types import CellType, FunctionType
from typing import Any

from adcc.lang.parameters import ScalarParameter
from adcc.parse.captures import Captures, Read
from adcc.parse.memory import Memory
from adcc.parse.snapshots import FLOATS, INTEGERS, can_change_inside, snapshot
from adcc.parse.source import MISSING
from adcc.parse.values import Tensor
from adcc.tape.express import ATTRIBUTE, CELL, ENTRY, ITEM
from adcc.tape.routes import Witness, Witnesses
from adcc.tape.taped_numbers import TapedFloat

Guard = Callable[[], tuple[Any, ...] | None]


def compile_guard(captures: Captures) -> Guard:
    """The guard gives the arguments for `captures.params`, or None if the kernel must be compiled again.

    It is generated, since a loop over the reads would take several times as long as the rest of a launch.
    """
    writer = _Writer()
    used = {read for read, _ in captures.params}
    for read in reversed(captures.reads.values()):
        if read in used or read.pinned is not MISSING:
            writer.lines[:0] = writer.check(read, is_used=read in used)
            used.update(operand for operand in read.operands if isinstance(operand, Read))
    arguments = []
    for read, dtype in captures.params:
        own, constant = writer.name(read), writer.name
        if isinstance(read.value, FLOATS):
            writer.lines.append(f"if not isinstance({own}, {constant(FLOATS)}): return None")
        else:
            writer.lines.append(f"if not isinstance({own}, {constant(INTEGERS)}): return None")
        arguments.append(f"{constant(ScalarParameter(read.name, dtype).convert)}({own}), ")
    # Compiling again meets the same failure, and reports it at its line.
    body = "".join(f"\n   {line}" for line in [*writer.lines, f"return ({''.join(arguments)})"])
    source = f"def enclose({', '.join(writer.cells)}):\n def guard():\n  try:{body}\n  except Exception: return None"
    exec(f"{source}\n return guard.__code__", writer.constants)
    code = writer.constants.pop("enclose")(*writer.cells)
    return FunctionType(code, writer.constants, closure=tuple([writer.cells[name] for name in code.co_freevars]))


def witnesses_of(captures: Captures) -> Witnesses | None:
    """Lookups that native code can make in place of the guard: if each finds the very object that the translation
    found, the guard would pass. None if it would take more to tell.
    """
    witnesses: list[Witness] = []
    needed = set[Read]()
    for read in reversed(captures.reads.values()):
        if read not in needed and read.pinned is MISSING:
            continue
        needed.update(operand for operand in read.operands if isinstance(operand, Read))
        if read.function not in (getattr, operator.getitem) or len(read.operands) != 2:
            return None
        if read.pinned is not MISSING and can_change_inside(read.value):
            return None
        holder, key = (operand.value if isinstance(operand, Read) else operand for operand in read.operands)
        if read.function is getattr:
            kind, key = CELL if isinstance(holder, CellType) else ATTRIBUTE, sys.intern(key)
        else:
            kind = ENTRY if type(holder) is dict and type(key) is str else ITEM
        witnesses.append((kind, holder, key, read.value))
    return None if captures.params else Witnesses(witnesses[::-1])


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.cells: dict[
            str, CellType
        ] = {}  # the guard shares the kernel's own, which is the quickest way to read them
        self.constants: dict[str, Any] = {"__name__": __name__}

    def name(self, thing: Any) -> str:
        if isinstance(thing, Read):
            return f"v{thing.site}"
        name = f"c{id(thing)}"
        self.constants[name] = thing
        return name

    def check(self, read: Read, *, is_used: bool) -> list[str]:
        """Fetches the value if later lines use it, and tests it if it is pinned."""
        own, (expression, gone) = self.name(read), self.expression(read)
        is_inline = not is_used and read.is_variable and not can_change_inside(read.value)
        lines = [] if is_inline else [f"{own} = {expression}"]
        if read.pinned is MISSING:
            return lines
        lines.append(f"if {self.has_changed(read, expression if is_inline else own)}: return None")
        if not read.is_variable:
            return lines
        # A variable that was deleted keeps its value, as in Taichi.
        return ["try:", *(f" {line}" for line in lines), f"except {gone}: {own} = {self.name(read.value)}"]

    def expression(self, read: Read) -> tuple[str, str]:
        """With the exception that it raises for a variable that no longer exists."""
        holder, key, *_ = *read.operands, None, None
        if isinstance(holder, CellType):
            self.cells[f"cell{read.site}"] = holder
            return f"cell{read.site}", "NameError"
        if read.function is operator.getitem:
            return f"{self.name(holder)}[{self.name(key)}]", "KeyError"
        if (
            read.function is getattr
            and read.is_variable
            and str(key).isidentifier()
            and not keyword.iskeyword(str(key))
        ):
            return f"{self.name(holder)}.{key}", "AttributeError"
        return f"{self.name(read.function)}({', '.join(map(self.name, read.operands))})", "AttributeError"

    def has_changed(self, read: Read, own: str) -> str:
        value = read.value
        differs = f"{self.name(snapshot)}({own}) != {self.name(read.pinned)}"
        if isinstance(value, Memory):  # a script may reuse a field's name, as in `x = x.to_numpy()`
            differs = f"isinstance({own}, {self.name(Memory)})"
        is_replaced = f"{own} is not {self.name(value)}"
        if not can_change_inside(value):
            return f"{is_replaced} and {differs}"
        entries, suffix = (value._entries, "._entries") if isinstance(value, Tensor) else (value, "")
        if type(entries) is list and all(type(entry) in (int, float) for entry in entries):
            is_unequal = f"{own}{suffix} != {self.name(entries[:])}"
            if float in map(type, entries):  # an equal float may have a derivative
                is_unequal += f" or {self.name(TapedFloat)} in map(type, {own}{suffix})"
            return f"({is_replaced} or {is_unequal}) and {differs}"
        return differs
