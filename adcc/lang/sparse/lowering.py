"""Replaces a kernel's virtual buffers with pools and index tables, so that the compiler sees only dense memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import replace
from functools import partial

from adcc.ir.builder import Builder
from adcc.ir.effects import WRITES
from adcc.ir.nodes import TRUE, Block, Kernel, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter
from adcc.ir.types import U8
from adcc.lang.sparse.ahead import chunks_for, foresee
from adcc.lang.sparse.levels import Grid, Level
from adcc.lang.sparse.marking import spell_out_marks
from adcc.lang.sparse.tables import ZERO, Point, Tables
from adcc.lang.sparse.virtual import Buffers, Of, Own, Use, Virtual, Write
from adcc.parse.constructs import ParsedKernel
from adcc.parse.functions import Translation
from adcc.tape.context import current


def is_custom() -> bool:
    return (context := current()) is not None and context.in_custom


def lower_translation(translation: Translation) -> Translation:
    if not any(isinstance(key, Grid | Of) for key in translation.buffers):
        return translation
    captures, parsed = translation.captures, translation.kernel
    assert isinstance(parsed, ParsedKernel)
    kernel = lower(
        parsed.original, translation.buffers, captures.dialect.bounds, partial(captures.depend_on, is_custom)
    )
    kernel = ParsedKernel(**vars(kernel), constructs=parsed.constructs, original=kernel)
    return translation._replace(kernel=kernel, conditions=[])


def lower(kernel: Kernel, buffers: Buffers, bounds: str, is_custom: Callable[[], bool]) -> Kernel:
    """Afterwards `buffers` has only real ones."""
    virtual = Virtual(buffers, is_custom)
    lowerer = _Lowerer(virtual, bounds)
    lowerer.block(spell_out_marks(kernel.stages[0], virtual, bounds))
    for pointer in sorted(lowerer.resting, key=lambda level: -len(level.path)):
        if not pointer.has_derivatives:
            lowerer.tables.collect(pointer)
    for key in [key for key in buffers if isinstance(key, Grid | Of)]:
        del buffers[key]
    return replace(kernel, buffers=tuple(buffers.values()), stages=(prune(lowerer.b.finish()),))


class _Lowerer(Rewriter):
    def __init__(self, virtual: Virtual, bounds: str) -> None:
        super().__init__()
        self.virtual, self.bounds_mode, self.tables = virtual, bounds, Tables(self.b, virtual.buffers)
        self.resting: dict[Level, None] = {}  # the pointer levels in which the kernel may deactivate blocks
        self.is_ready = False  # whether the blocks that this loop writes to are active already
        self.own: Own | None = None
        self.own_address: Point = ()
        self.is_visited: Value = TRUE
        self.activated: dict[Hashable, Value] = {}  # by the statements just before, so that components share the work

    def block(self, block: Block) -> None:
        self.activated.clear()
        super().block(block)
        self.activated.clear()

    def stmt(self, stmt: Stmt) -> None:
        meaning = self.virtual.meaning(stmt)
        if stmt.op == "parallel":
            self._parallel(stmt)
        elif isinstance(meaning, Grid):
            self._access(stmt, meaning)
        elif meaning is None:
            super().stmt(stmt)
        elif meaning.use is not Use.ACTIVITY:
            self.bind(stmt.results, [self.is_visited])
        else:
            self._activity(stmt, meaning.level, self.all(stmt.indices))

    # Loops

    def _parallel(self, loop: Stmt) -> None:
        virtual, b, span = self.virtual, self.b, loop.span
        own, over = virtual.own(loop), virtual.visited(loop)
        changes = [stmt for stmt in loop.body.walk() if stmt.op in WRITES and virtual.meaning(stmt)]
        run = self._walker(over, self._may_change(over.level, changes, own)) if over else self._copy
        levels = [
            meaning.level for stmt in changes if virtual.activates(stmt, own) and (meaning := virtual.meaning(stmt))
        ]
        ahead = foresee(loop, virtual, self.bounds_mode) if any(level.owner for level in levels) else None
        for marking, pointers in ahead.rounds() if ahead else ():
            run(marking.stmts[-1])
            for pointer in pointers:
                self.tables.grant(pointer)
        if ahead and ahead.appends:
            run(ahead.counting().stmts[-1])
            for level in ahead.appends:
                builder = Builder()
                builder.span = span
                self.block(chunks_for(level, virtual, builder))
        b.span, self.is_ready = span, ahead is not None
        run(loop)
        self.is_ready = False

    def _may_change(self, level: Level, writes: list[Stmt], own: Own | None) -> bool:
        """Whether the writes may change which of the level's cells are active."""
        for stmt in writes:
            meaning = self.virtual.meaning(stmt)
            assert meaning is not None
            if any(meaning is outer.marks for outer in level.sparse):
                return True
            is_change = self.virtual.deactivates(stmt) or self.virtual.activates(stmt, own)
            if is_change and not set(level.pointers).isdisjoint(meaning.level.pointers):
                return True
        return False

    def _copy(self, loop: Stmt) -> None:
        Rewriter.stmt(self, loop)

    def _walker(self, over: Of, may_change: bool) -> Callable[[Stmt], None]:
        """What lowers loops over the cells that are active now."""
        b, tables, level = self.b, self.tables, over.level
        cells = tables.cells(level, level.owner)

        def is_active(indices: Point) -> Value:
            found, point = cells.locate(indices)
            for outer in level.sparse if over.use is Use.VISIT else ():
                if outer.kind != "pointer":
                    found = b.op("and", found, tables.is_marked(level, point, address(indices), outer))
            return found

        def address(indices: Point) -> Point:
            return (*indices, ZERO)[:2] if level.owner else indices

        def is_listed(indices: Point) -> Value:
            return b.op("ne", b.load(tables.of(level.listed), address(indices)), 0)

        def run(loop: Stmt) -> None:
            def iteration(*indices: Value) -> None:
                self.own, self.own_address = self.virtual.own(loop), address(indices)
                self.is_visited = (is_listed if may_change else is_active)(indices)
                self.inline(loop.body, *cells.locate(indices)[1])

            b.span, names = loop.span, [index.name for index in loop.body.params]
            b.parallel(cells.bounds, iteration, ["slot", "cell"] if level.owner else names)
            self.own = None

        if may_change:
            b.parallel(
                cells.bounds, lambda *at: b.store(tables.of(level.listed), address(at), b.cast(is_active(at), U8))
            )
        return run

    # Accesses

    def _activity(self, stmt: Stmt, pointer: Level, point: Point) -> None:
        tables = self.tables
        if stmt.op == "load":
            self.bind(stmt.results, [self.b.op("gt", tables.slot(pointer, point), 0)])
        elif self.virtual.deactivates(stmt):
            self.activated.clear()
            self.resting.update(dict.fromkeys(level for level in pointer.subtree() if level.kind == "pointer"))
            tables.rest(pointer, tables.address(pointer.marks, point))
        elif not self.is_ready:
            tables.activate(pointer, point)

    def _access(self, stmt: Stmt, grid: Grid) -> None:
        b, tables, channel, rank = self.b, self.tables, stmt.target.channel, len(grid.level.axes)
        point, rest = self.all(stmt.args[:rank]), self.all(stmt.args[rank:])
        is_there: Value = TRUE
        if self.own and self.virtual.is_own(stmt, self.own) and grid.block is self.own.level.owner:
            at = self.own_address
        elif grid.block and self.virtual.activates(stmt, self.own) and not self.is_ready:
            block = tables.above(grid.level, point, grid.block)
            if (key := (grid.block, *block)) not in self.activated:
                self.activated[key] = tables.activate(grid.block, block)
            at = tables.address(grid, point, self.activated[key])
        else:
            at = tables.address(grid, point, resting=bool(channel))
            is_sure = grid.block is None or self.virtual.activates(stmt, self.own)
            is_there = TRUE if is_sure else b.op("ne", at[0], 0)
        buffer, attribute = tables.of(grid).in_channel(channel), None if isinstance(stmt.attr, Write) else stmt.attr
        if stmt.op == "load":  # row 0 has zeros, and the choice keeps gradients out of it
            value = b.load(buffer, (*at, *rest))
            self.bind(stmt.results, [b.op("select", is_there, value, 0) if grid.dtype.is_float else value])
            return
        olds = [b.variable(const(0, result.dtype)) for result in stmt.results]
        made = partial(b.emit, stmt.op, (*at, *rest), [old.dtype for old in olds], buffer=buffer, attr=attribute)
        b.branch(is_there, lambda: self.assign(olds, made().results))
        self.bind(stmt.results, map(b.read, olds))
