"""The buffers that stand for sparse memory until a kernel is lowered. They have the shapes that the program sees.

A grid's is read and written like a dense field's. A level has some too, which are told apart by their `Use`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

from adcc.ir.builder import Builder
from adcc.ir.effects import ACCESSES, WRITES
from adcc.ir.nodes import FALSE, GRAD, TRUE, Buffer, Role, Stmt, Value, const
from adcc.ir.types import BOOL
from adcc.lang.sparse.levels import Grid, Level
from adcc.lang.sparse.tables import ZERO, Point, Tables
from adcc.parse.memory import Cells, IndexSpace
from adcc.parse.trace import Trace

Buffers = dict[Hashable, Buffer]


class Use(enum.Enum):
    ACTIVITY = "load to ask whether a cell is active, and store to make it so or not"
    VISIT = "a parallel loop whose body is under a load of this goes through the active cells"
    BLOCKS = "the same, through all cells of the active blocks"


class Of(NamedTuple):
    level: Level
    use: Use


class Write(enum.Enum):
    """The attribute of a write to a grid that needs no activation of its own."""

    QUIET = "its cell is active, or is meant to stay inactive"
    APPENDED = "the list's length already covers it"


def grid_buffer(buffers: Buffers, grid: Grid) -> Buffer:
    if grid not in buffers:
        shape = [*map(const, (*grid.level.shape, *grid.element_shape))]
        options: Any = {"needs_grad": GRAD in grid.channels, "element_rank": len(grid.element_shape)}
        buffers[grid] = Buffer(
            grid.storage.name, grid.dtype, shape, Role.FIELD, offset=grid.offset * any(grid.offset), **options
        )
    return buffers[grid]


def level_buffer(buffers: Buffers, level: Level, use: Use = Use.ACTIVITY) -> Buffer:
    if Of(level, use) not in buffers:
        buffers[Of(level, use)] = Buffer(f"the {level.kind} level", BOOL, [*map(const, level.shape)], Role.FIELD)
    return buffers[Of(level, use)]


def write(b: Builder, buffer: Buffer, indices: Point, value: Value, kind: Write) -> None:
    attribute: Any = kind
    b.emit("store", (*indices, value), buffer=buffer, attr=attribute)


class Own(NamedTuple):
    """The cell that an iteration visits, and so knows to be active."""

    level: Level
    point: tuple[Value, ...]


class Virtual:
    """One kernel's. `is_custom` tells whether it runs inside a custom gradient."""

    def __init__(self, buffers: Buffers, is_custom: Callable[[], bool]) -> None:
        self.buffers, self._is_custom = buffers, is_custom
        self._meanings: dict[Buffer, Grid | Of] = {}
        self._count = 0

    def meaning(self, stmt: Stmt) -> Grid | Of | None:
        if self._count != len(self.buffers):
            self._meanings = {buffer: key for key, buffer in self.buffers.items() if isinstance(key, Grid | Of)}
            self._count = len(self.buffers)
        return self._meanings.get(stmt.target.root) if stmt.op in ACCESSES else None

    def visited(self, loop: Stmt) -> Of | None:
        """What a parallel loop goes through, if that is a level."""
        found = map(self.meaning, loop.body.stmts)
        return next((one for one in found if isinstance(one, Of) and one.use is not Use.ACTIVITY), None)

    def deactivates(self, stmt: Stmt) -> bool:
        return stmt.op == "store" and isinstance(self.meaning(stmt), Of) and stmt.args[-1] is FALSE

    def own(self, loop: Stmt) -> Own | None:
        over = self.visited(loop)
        return Own(over.level, loop.body.params) if over and not any(map(self.deactivates, loop.body.walk())) else None

    def is_own(self, access: Stmt, own: Own | None) -> bool:
        meaning = self.meaning(access)
        if own is None or meaning is None or meaning.level.extents != own.level.extents:
            return False
        return access.indices[: len(own.point)] == own.point and set(meaning.level.sparse) <= set(own.level.sparse)

    def activates(self, stmt: Stmt, own: Own | None) -> bool:
        """A custom backward function's activations are undone, so they could not keep a gradient that it wrote."""
        if stmt.op not in WRITES or self.meaning(stmt) is None or stmt.attr is Write.QUIET:
            return False
        return not (self.deactivates(stmt) or self.is_own(stmt, own) or (stmt.target.channel and self._is_custom()))


def visiting(b: Builder, buffers: Buffers, level: Level, use: Use = Use.VISIT) -> Cells:
    """For a parallel loop."""
    mark = level_buffer(buffers, level, use)
    return Cells([(ZERO, extent) for extent in mark.shape], lambda point: (b.load(mark, point), point))


def space(level: Level, offset: Sequence[int]) -> IndexSpace:
    made = IndexSpace([(start, start + extent) for start, extent in zip(offset, level.shape, strict=True)])
    if level.sparse:
        made._cells = partial(_cells, level, offset)
    return made


def _cells(level: Level, offset: Sequence[int], trace: Trace, is_parallel: bool) -> Cells:
    b, buffers, tables = trace.builder, trace.buffers, Tables(trace.builder, trace.buffers)
    cells = visiting(b, buffers, level) if is_parallel else tables.cells(level, level.owner)

    def is_active(point: Point) -> Value:
        """A serial loop asks as it goes."""
        found: Value = TRUE
        for index, size in zip(point, level.shape, strict=True):
            found = b.op("and", found, b.op("lt", index, size))
        for outer in level.sparse:
            ask = partial(b.load, level_buffer(buffers, outer), tables.above(level, point, outer))
            found = b.choose(found, ask, const(0, BOOL))
        return found

    def locate(indices: Point) -> tuple[Value, Point]:
        found, point = cells.locate(indices)
        found = found if is_parallel else b.choose(found, partial(is_active, point), const(0, BOOL))
        return found, [b.op("add", index, start) for index, start in zip(point, offset, strict=True)]

    return Cells(cells.bounds, locate)
