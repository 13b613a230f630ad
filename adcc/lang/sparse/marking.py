"""The first step of lowering: checks indices, and spells out what happens to masks and to the lengths of lists.

Those are grids like any other, so only pointer levels are left for the second step.
"""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial
from typing import Any

from adcc.ir.nodes import FALSE, GRAD, TRUE, Block, Stmt, Value, const
from adcc.ir.rewrite import Rewriter, nest_loops
from adcc.ir.types import I32, U8
from adcc.lang.sparse.levels import Grid, Level
from adcc.lang.sparse.tables import ZERO, Point, Tables, components
from adcc.lang.sparse.virtual import Own, Use, Virtual, Write, grid_buffer, level_buffer, write
from adcc.offload.bounds import Prover, skip_bad_accesses


def spell_out_marks(stage: Block, virtual: Virtual, bounds: str) -> Block:
    stage = Rewriter().run(stage)  # so that an index which a loop only passes on is the loop's own again
    if bounds == "warn":
        stage = skip_bad_accesses(stage)
    return _Marker(stage, virtual, checks=bounds != "warn").run(stage)


class _Marker(Prover):
    def __init__(self, stage: Block, virtual: Virtual, *, checks: bool) -> None:
        super().__init__(stage)
        self.virtual, self.buffers, self.checks = virtual, virtual.buffers, checks
        self.tables = Tables(self.b, self.buffers)
        self.own: Own | None = None
        self.checked: set[Hashable] = set()
        self.marked: set[Hashable] = set()

    def block(self, block: Block) -> None:
        checked, self.checked = self.checked, set(self.checked)
        self.marked.clear()
        super().block(block)
        self.checked = checked
        self.marked.clear()

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op == "parallel":
            self.own = self.virtual.own(stmt)
            super().stmt(stmt)
            self.own = None
        elif (meaning := self.virtual.meaning(stmt)) is None:
            super().stmt(stmt)
        else:
            rank = len(meaning.level.axes)
            self._check(stmt)
            point = [self.b.cast(index, I32) for index in self.all(stmt.indices[:rank])]
            if isinstance(meaning, Grid):
                self._access(stmt, meaning, point)
            elif meaning.use is Use.ACTIVITY:
                self._activity(stmt, meaning.level, point)
            else:
                super().stmt(stmt)

    def _check(self, access: Stmt) -> None:
        for axis in self.doubtful_axes(self.survey.sites[access]) if self.checks else ():
            if (key := (self[access.indices[axis]], access.target.shape[axis])) not in self.checked:
                self.checked.add(key)
                self.check_index(access.target, axis, key[0], "error")

    def _access(self, stmt: Stmt, grid: Grid, point: Point) -> None:
        if self.virtual.activates(stmt, self.own):
            self._mark(grid.level, point, is_appended=stmt.attr is Write.APPENDED)
        args = (*point, *self.all(stmt.args[len(point) :]))
        made = self.b.emit(stmt.op, args, [r.dtype for r in stmt.results], buffer=stmt.buffer, attr=stmt.attr)
        self.bind(stmt.results, made.results)

    def _mark(self, level: Level, point: Point, *, is_appended: bool = False) -> None:
        b = self.b
        for outer in level.sparse:
            cell = self.tables.above(level, point, outer)
            if outer.kind == "pointer" or (outer, *cell) in self.marked:
                continue
            self.marked.add((outer, *cell))
            marks = grid_buffer(self.buffers, outer.marks)
            if outer.kind == "bitmasked":
                b.store(marks, cell, const(1, U8))
            elif not is_appended:
                position = cell.pop(outer.list_axis)
                b.accumulate(marks, cell, b.op("add", position, 1), "max")

    def _activity(self, stmt: Stmt, level: Level, point: list[Value]) -> None:
        b = self.b
        if stmt.op == "load":
            self.bind(stmt.results, [self._is_active(level, point)])
        elif stmt.args[-1] is TRUE:
            self._mark(level, point)
            if level.owner:
                b.store(level_buffer(self.buffers, level.owner), self.tables.above(level, point, level.owner), TRUE)
        else:
            self.marked.clear()
            if level.kind == "pointer":
                b.store(stmt.target, point, FALSE)
            elif level.kind == "bitmasked":
                write(b, grid_buffer(self.buffers, level.marks), point, const(0, U8), Write.QUIET)
            else:
                self._empty(level, point)

    def _is_active(self, level: Level, point: list[Value]) -> Value:
        b = self.b
        if level.kind == "pointer":
            return b.load(level_buffer(self.buffers, level), point)
        if level.kind == "bitmasked":
            return b.op("ne", b.load(grid_buffer(self.buffers, level.marks), point), 0)
        position = point.pop(level.list_axis)
        return b.op("lt", position, b.load(grid_buffer(self.buffers, level.marks), point))

    def _empty(self, level: Level, point: list[Value]) -> None:
        """A list keeps its chunks, so that a loop which empties lists stays parallel."""
        b, axis, lengths = self.b, level.list_axis, grid_buffer(self.buffers, level.marks)
        owner = [*point[:axis], *point[axis + 1 :]]

        def clear(grid: Grid, first: dict[int, Value], *digits: Value) -> None:
            parts = zip(grid.level.axes, grid.level.extents_in(level), digits, strict=True)
            cell = [b.op("add", b.op("mul", first.get(a, ZERO), n), digit) for a, n, digit in parts]
            for channel in (0, GRAD)[: 1 + (GRAD in grid.channels)]:
                for component in components(grid):
                    buffer = grid_buffer(self.buffers, grid).in_channel(channel)
                    write(b, buffer, (*cell, *component), const(0, grid.dtype), Write.QUIET)

        def item(position: Value) -> None:
            first = dict(zip(level.axes, [*owner[:axis], position, *owner[axis:]], strict=True))
            for grid in level.fields():
                bounds: Any = [(ZERO, const(n)) for n in grid.level.extents_in(level)]
                nest_loops(b, bounds, [""] * len(bounds), partial(clear, grid, first))

        b.loop(ZERO, b.load(lengths, owner), item)
        write(b, lengths, owner, ZERO, Write.QUIET)
