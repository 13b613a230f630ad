"""Tests, at each launch, that the Python values compiled into a kernel still hold, and fetches the late ones."""

from __future__ import annotations

import keyword
import operator
from collections.abc import Callable, Iterator
from typing import Any

from adcc.lang.parameters import ScalarParameter
from adcc.parse.captures import Captures, Read
from adcc.parse.memory import Memory
from adcc.parse.snapshots import FLOATS, INTEGERS, can_change_inside, snapshot
from adcc.parse.source import MISSING
from adcc.parse.values import Tensor

Guard = Callable[[], tuple[Any, ...] | None]


def compile_guard(captures: Captures) -> Guard:
    """The guard gives the arguments for `captures.params`, or None if the kernel must be compiled again.

    It is generated, since a loop over the reads would take several times as long as the rest of a launch.
    """
    writer = _Writer()
    for read in needed_reads(captures):
        writer.lines += writer.fetch(read)
        if read.pinned is not MISSING:
            writer.lines.append(f"if {writer.has_changed(read)}: return None")
    arguments = []
    for read, dtype in captures.params:
        own, constant = writer.name(read), writer.name
        if isinstance(read.value, FLOATS):
            writer.lines.append(f"if not isinstance({own}, {constant(FLOATS)}): return None")
        else:
            writer.lines.append(f"if not isinstance({own}, {constant(INTEGERS)}): return None")
        arguments.append(f"{constant(ScalarParameter(read.name, dtype).convert)}({own}), ")
    # Compiling again meets the same failure, and reports it at its line.
    body = "".join(f"\n  {line}" for line in [*writer.lines, f"return ({''.join(arguments)})"])
    exec(f"def guard():\n try:{body}\n except Exception: return None", writer.constants)
    return writer.constants["guard"]


def needed_reads(captures: Captures) -> list[Read]:
    needed = {read for read, _ in captures.params} | {r for r in captures.reads.values() if r.pinned is not MISSING}
    for read in reversed(captures.reads.values()):
        if read in needed:
            needed.update(operand for operand in read.operands if isinstance(operand, Read))
    return [read for read in captures.reads.values() if read in needed]


class _Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.constants: dict[str, Any] = {"__name__": __name__}

    def name(self, thing: Any) -> str:
        if isinstance(thing, Read):
            return f"v{thing.site}"
        name = f"c{id(thing)}"
        self.constants[name] = thing
        return name

    def fetch(self, read: Read) -> Iterator[str]:
        operands, key = [self.name(operand) for operand in read.operands], read.operands[1] if read.is_variable else ""
        if read.function is operator.getitem:
            expression = "{}[{}]".format(*operands)
        elif read.function is getattr and read.is_variable and key.isidentifier() and not keyword.iskeyword(key):
            expression = f"{operands[0]}.{key}"
        else:
            expression = f"{self.name(read.function)}({', '.join(operands)})"
        if read.is_variable and read.pinned is not MISSING:  # one that was deleted keeps its value, as in Taichi
            yield f"try: {self.name(read)} = {expression}"
            gone = (
                "KeyError"
                if read.function is operator.getitem
                else "ValueError"
                if key == "cell_contents"
                else "AttributeError"
            )
            yield f"except {gone}: {self.name(read)} = {self.name(read.value)}"
        else:
            yield f"{self.name(read)} = {expression}"

    def has_changed(self, read: Read) -> str:
        own, value = self.name(read), read.value
        differs = f"{self.name(snapshot)}({own}) != {self.name(read.pinned)}"
        if isinstance(value, Memory):  # a script may reuse a field's name, as in `x = x.to_numpy()`
            differs = f"isinstance({own}, {self.name(Memory)})"
        is_replaced = f"{own} is not {self.name(value)}"
        if not can_change_inside(value):
            return f"{is_replaced} and {differs}"
        entries, suffix = (value._entries, "._entries") if isinstance(value, Tensor) else (value, "")
        if type(entries) is list and all(type(entry) in (int, float) for entry in entries):
            return f"({is_replaced} or {own}{suffix} != {self.name(entries[:])}) and {differs}"
        return differs
