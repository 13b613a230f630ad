"""Activates the blocks that a parallel loop will write to before it starts, so that the loop itself only looks them up.

For each depth of pointer level, a slice of the loop marks the cells that it wants, and another loop grants them. So
the slots depend on the data alone, and the writes keep their threads and lanes.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator
from functools import partial

from adcc.ir.builder import Builder
from adcc.ir.dependence import Dependence
from adcc.ir.nodes import TRUE, Block, Stmt, Value, const
from adcc.ir.rewrite import Rewriter
from adcc.ir.simplify import simplify
from adcc.ir.survey import Survey
from adcc.ir.types import U8
from adcc.ir.wrapping import Wrapping
from adcc.lang.sparse.levels import Level
from adcc.lang.sparse.tables import ZERO, Point, Tables
from adcc.lang.sparse.virtual import Of, Use, Virtual, Write, grid_buffer, level_buffer, visiting, write
from adcc.offload.inspection.foresight import Foresight


def foresee(loop: Stmt, virtual: Virtual, bounds: str) -> Ahead | None:
    """None if what the loop activates depends on what it writes, or if it could tell that that was done early."""
    if any(map(virtual.deactivates, loop.body.walk())):
        return None
    stage = Wrapping(simplify(Block(stmts=[loop]), keeps_cuts=False)).marked()
    ahead = Ahead(stage, virtual, bounds)
    return ahead if ahead.is_exact() else None


class Ahead:
    def __init__(self, stage: Block, virtual: Virtual, bounds: str) -> None:
        self.virtual, self.survey, self._may_stray = virtual, Survey(stage), bounds == "warn"
        self.foresight, own = Foresight(stage, Dependence(self.survey), floats=True), virtual.own(stage.stmts[-1])
        self.levels = {stmt: meaning.level for stmt in stage.walk() if (meaning := virtual.meaning(stmt))}
        writes = [stmt for stmt, level in self.levels.items() if level.owner and virtual.activates(stmt, own)]
        self.writes = [stmt for stmt in writes if stmt.attr is not Write.APPENDED]
        lists = [self.levels[stmt].sparse[-1] for stmt in writes if stmt.attr is Write.APPENDED]
        sums = [stmt for stmt in self.levels if stmt.op == "accumulate" and stmt.operator == "add"]
        self.appends = {level: [stmt for stmt in sums if virtual.meaning(stmt) is level.marks] for level in lists}

    def is_exact(self) -> bool:
        sites = [self.survey.sites[stmt] for stmts in (self.writes, *self.appends.values()) for stmt in stmts]
        if not all(self.foresight.is_certain(site) and self.foresight.knows(*site.stmt.indices) for site in sites):
            return False
        levels = [*(self.levels[stmt] for stmt in self.writes), *self.appends]
        changed = {pointer for level in levels for pointer in level.pointers}
        asked = (self.virtual.meaning(stmt) for stmt in self.levels if stmt.op == "load")
        is_seen = any(isinstance(one, Of) and one.use is Use.ACTIVITY and one.level in changed for one in asked)
        return all(self.appends.values()) and not is_seen

    def rounds(self) -> Iterator[tuple[Block, list[Level]]]:
        """From the top down: a loop that marks cells as wanted, and the levels to grant them in."""
        writes = self.writes if self._may_stray else list(self._corners())
        for depth in range(max((len(self.levels[stmt].pointers) for stmt in writes), default=0)):
            pointers = {s: self.levels[s].pointers[depth] for s in writes if depth < len(self.levels[s].pointers)}
            notes = {stmt: partial(self._want, stmt, pointer) for stmt, pointer in pointers.items()}
            yield self.foresight.sliced(notes), list(dict.fromkeys(pointers.values()))

    def counting(self) -> Block:
        """A loop that finds how much each list will grow."""

        def count(level: Level, append: Stmt, copier: Rewriter) -> None:
            tables = Tables(copier.b, self.virtual.buffers)
            at = tables.address(level.wanted, self._point(append, copier))
            copier.b.accumulate(tables.of(level.wanted), at, copier[append.args[-1]])

        return self.foresight.sliced({s: partial(count, level, s) for level, ss in self.appends.items() for s in ss})

    def _want(self, access: Stmt, pointer: Level, copier: Rewriter) -> None:
        b, tables = copier.b, Tables(copier.b, self.virtual.buffers)
        at = tables.address(pointer.marks, tables.above(self.levels[access], self._point(access, copier), pointer))
        is_inactive = b.op("le", b.load(tables.of(pointer.marks), at), 0)
        b.branch(is_inactive, partial(b.store, tables.of(pointer.wanted), at, const(1, U8)))

    def _point(self, access: Stmt, copier: Rewriter) -> Point:
        """Clamped, since it is for the loop itself to report a bad index."""
        pairs = zip(copier.all(access.indices), self.levels[access].shape, strict=False)
        return [copier.b.op("min", copier.b.op("max", index, 0), size - 1) for index, size in pairs]

    def _corners(self) -> Iterator[Stmt]:
        """Of a stencil that is no wider than a block, the corners alone reach every block that it does."""
        stencils: dict[Hashable, dict[tuple[int, ...], Stmt]] = defaultdict(dict)
        for stmt in self.writes:
            level, site = self.levels[stmt], self.survey.sites[stmt]
            forms = [self.survey.form(index) for index in stmt.indices[: len(level.axes)]]
            key = (
                level.owner,
                *level.extents.items(),
                site.loops,
                site.guards,
                *(form - form.constant for form in forms),
            )
            stencils[key].setdefault(tuple([form.constant for form in forms]), stmt)
        for stencil in stencils.values():
            level, offsets = self.levels[next(iter(stencil.values()))], list(stencil)
            for axis, width in enumerate(level.extents_in(level.owner)):
                offsets = list(_thinned(offsets, axis, width))
            yield from map(stencil.__getitem__, offsets)


def _thinned(offsets: Iterable[tuple[int, ...]], axis: int, width: int) -> Iterator[tuple[int, ...]]:
    """Without those that lie between two others which are at most `width` apart along the axis."""
    lines: dict[tuple[int, ...], list[tuple[int, ...]]] = defaultdict(list)
    for offset in sorted(offsets):
        line = lines[(*offset[:axis], *offset[axis + 1 :])]
        if len(line) > 1 and offset[axis] - line[-2][axis] <= width:
            line.pop()
        line.append(offset)
    return (offset for line in lines.values() for offset in line)


def chunks_for(level: Level, virtual: Virtual, b: Builder) -> Block:
    """Activates the chunks into which a dynamic level's lists will grow."""
    assert level.lists and level.owner
    pointer, axis, (chunk,) = level.owner, level.list_axis, level.factors.values()
    lengths, wanted = (grid_buffer(virtual.buffers, grid) for grid in (level.marks, level.wanted))

    def grow(point: Point) -> None:
        length, more = b.load(lengths, point), b.load(wanted, point)
        write(b, wanted, point, ZERO, Write.QUIET)
        end = b.op("min", b.op("add", length, more), level.shape[axis])
        start, stop = (b.op("floordiv", b.op("add", n, chunk - 1), chunk) for n in (length, end))
        marks = level_buffer(virtual.buffers, pointer)
        first = b.op("select", b.op("gt", more, 0), b.op("floordiv", length, chunk), start)
        b.loop(first, stop, lambda number: b.store(marks, (*point[:axis], number, *point[axis:]), TRUE))

    def iteration(*point: Value) -> None:
        b.branch(cells.locate(point)[0], partial(grow, point))

    cells = visiting(b, virtual.buffers, level.lists, Use.BLOCKS)
    if cells.bounds:
        b.parallel(cells.bounds, iteration)
    else:
        grow(())
    return b.finish()
