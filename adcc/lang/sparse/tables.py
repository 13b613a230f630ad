"""Builds the IR that looks blocks up, activates them and deactivates them. Cells are given by i32 coordinates."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial

from adcc.ir.builder import Builder
from adcc.ir.nodes import GRAD, TRUE, Apart, Buffer, Const, Message, Value, const
from adcc.ir.rewrite import nest_loops
from adcc.ir.types import I32, U8
from adcc.lang.container import compiled_in
from adcc.lang.sparse.levels import ACTIVE, FREE, RESTING, Grid, Level, Pool
from adcc.parse.memory import Cells
from adcc.runtime.storage import Storage

Point = Sequence[Value]
ZERO: Value = const(0)
ONE: Value = const(1)
_SEGMENT = 64  # entries of a table, which take their slots from the counter together
_FULL = Message(
    "error",
    "out-of-room",
    "this activates more than the {} blocks that a pointer level has room for",
    "pass a larger `device_memory_GB` to `ti.init`, or deactivate the blocks that are no longer needed",
)


class Tables:
    """`buffers` are the kernel's, by their storages."""

    def __init__(self, b: Builder, buffers: dict[Hashable, Buffer]) -> None:
        self.b, self.buffers = b, buffers

    def buffer(self, storage: Storage) -> Buffer:
        return compiled_in(self.buffers, storage)

    def of(self, grid: Grid) -> Buffer:
        return compiled_in(self.buffers, grid.storage, len(grid.element_shape), () if grid.block else grid.offset)

    def load(self, storage: Storage, *indices: Value) -> Value:
        return self.b.load(self.buffer(storage), indices)

    def store(self, storage: Storage, indices: Point, value: Value | int) -> None:
        buffer = self.buffer(storage)
        self.b.store(buffer, indices, value if isinstance(value, Value) else const(value, buffer.dtype))

    # Looking up

    def above(self, level: Level, point: Point, outer: Level) -> list[Value]:
        """The cell of a level above that holds this one."""
        parts = zip(level.axes, point, level.extents_in(outer), strict=True)
        return [self.b.op("floordiv", index, extent) for axis, index, extent in parts if axis in outer.extents]

    def address(self, grid: Grid, point: Point, slot: Value | None = None, *, resting: bool = False) -> list[Value]:
        """In row 0 if the block is inactive or, with `resting`, if there is none."""
        if grid.block is None:
            return list(point)
        b, cell = self.b, ZERO
        for index, extent in zip(point, grid.level.extents_in(grid.block), strict=True):
            cell = b.op("add", b.op("mul", cell, extent), b.op("mod", index, extent))
        return [slot or self.slot(grid.block, self.above(grid.level, point, grid.block), resting=resting), cell]

    def slot(self, pointer: Level, point: Point, *, resting: bool = False) -> Value:
        b, entry = self.b, self.b.load(self.of(pointer.marks), self.address(pointer.marks, point, resting=resting))
        # It is never past the top, but saying so bounds what a loop may touch.
        return b.op("min", b.op("max", b.op("abs", entry) if resting else entry, 0), self.top(pointer))

    def is_marked(self, level: Level, point: Point, address: Point, outer: Level) -> Value:
        """Whether a bitmasked or dynamic level has the cell that holds this one, of a level under it."""
        b, grid = self.b, outer.marks
        if (grid.block, grid.level.extents) != (level.owner, level.extents):
            slot = address[0] if grid.block is level.owner else None
            address = self.address(grid, self.above(level, point, grid.level), slot)
        mark = b.load(self.of(grid), address)
        if outer.kind == "bitmasked":
            return b.op("ne", mark, 0)
        return b.op("lt", self.above(level, point, outer)[outer.list_axis], mark)

    # Looping

    def cells(self, level: Level, block: Level | None) -> Cells:
        """A level's cells, in the blocks that are active when each is reached."""
        b = self.b
        if block is None:
            return Cells([(ZERO, const(extent)) for extent in level.extents.values()], lambda point: (TRUE, point))
        pool, extents = block.pool, level.extents_in(block)

        def locate(indices: Point) -> tuple[Value, Point]:
            slot, cell = (*indices, ZERO)[:2]
            point = []
            for k, axis in enumerate(level.axes):
                digit = b.op("mod", b.op("floordiv", cell, math.prod(extents[k + 1 :])), extents[k])
                first = self.load(pool.origin, slot, const(block.axes.index(axis))) if axis in block.axes else ZERO
                point.append(b.op("add", b.op("mul", first, extents[k]), digit))
            return b.op("eq", self.load(pool.state, slot, ZERO), ACTIVE), point

        size = math.prod(extents)
        return Cells([self.slots(block), *[(ZERO, const(size))] * (size > 1)], locate)

    def slots(self, pointer: Level) -> tuple[Value, Value]:
        return ONE, self.b.op("add", self.top(pointer), 1)

    def top(self, pointer: Level) -> Value:
        """In a form that spares the slots their bounds checks."""
        return self.b.op("min", self.b.op("max", self.load(pointer.pool.top), 0), pointer.pool.rows - 1)

    def each(self, grid: Grid, body: Callable[[Point, Callable[[], Point]], object]) -> None:
        """A parallel loop over a grid's rows, active or not. The body gets the address, and a way to its cell."""
        cells = self.cells(grid.level, grid.block)

        def iteration(*indices: Value) -> None:
            body((*indices, ZERO)[:2] if grid.block else indices, lambda: cells.locate(indices)[1])

        if cells.bounds:
            self.b.parallel(cells.bounds, iteration)
        else:
            iteration()

    # Activating

    def activate(self, pointer: Level, point: Point) -> Value:
        """With the levels above. Gives the slot."""
        b, table, pool = self.b, pointer.marks, pointer.pool
        outer = self.activate(table.block, self.above(pointer, point, table.block)) if table.block else None
        entry = self.address(table, point, outer)
        found = b.load(self.of(table), entry)

        def take() -> Value:
            count = self.load(pool.used)
            self._settle(pointer, b.op("add", count, 1))
            return self._take(pointer, count, point)

        def revive() -> Value:
            return self._wake(pointer, entry, b.choose(b.op("eq", found, 0), take, b.op("neg", found)))

        return b.choose(b.op("le", found, 0), revive, found)

    def grant(self, pointer: Level) -> None:
        """Activates the cells that are `wanted`, in the order of their entries, for as long as there is room."""
        b, pool, cells = self.b, pointer.pool, self.cells(pointer, pointer.marks.block)
        wanted, table = self.of(pointer.wanted), self.of(pointer.marks)
        *outer, (_, extent) = (
            cells.bounds if pointer.marks.cells > 1 or not pointer.marks.block else [*cells.bounds, (ZERO, ONE)]
        )
        assert isinstance(extent, Const)
        length = max(divisor for divisor in range(1, _SEGMENT + 1) if extent.value % divisor == 0)

        def for_wanted(indices: Point, body: Callable[[Point], object]) -> None:
            def trip(step: Value) -> None:
                entry = (*indices[:-1], b.op("add", b.op("mul", indices[-1], length), step))
                b.branch(b.op("ne", b.load(wanted, entry), 0), partial(body, entry))

            b.loop(ZERO, const(length), trip)

        def segment(*indices: Value) -> None:
            new, count = b.variable(ZERO, "new"), b.variable(ZERO, "count")

            def tally(entry: Point) -> None:
                b.write(new, b.op("add", b.read(new), b.cast(b.op("eq", b.load(table, entry), 0), I32)))

            def take(entry: Point) -> None:
                self._wake(pointer, entry, self._take(pointer, b.read(count), cells.locate(entry)[1]))

            def give(entry: Point) -> None:
                found = b.load(table, entry)
                b.store(wanted, entry, const(0, U8))
                b.branch(b.op("lt", found, 0), partial(self._wake, pointer, entry, b.op("neg", found)))
                is_new = b.op("eq", found, 0)
                b.branch(b.op("and", is_new, b.op("lt", b.read(count), self._room(pool))), partial(take, entry))
                b.write(count, b.op("add", b.read(count), b.cast(is_new, I32)))

            for_wanted(indices, tally)
            b.write(count, b.exchange(self.buffer(pool.used), (), b.read(new), "add"))
            for_wanted(indices, give)

        loop = b.parallel([*outer, (ZERO, const(extent.value // length))], segment)
        loop.attr = Apart((table, wanted, self.buffer(pool.state), self.buffer(pool.origin)))
        self._settle(pointer, self.load(pool.used))

    def _wake(self, pointer: Level, entry: Point, slot: Value) -> Value:
        self.store(pointer.marks.storage, entry, slot)
        self.store(pointer.pool.state, (slot, ZERO), ACTIVE)
        return slot

    def _take(self, pointer: Level, count: Value, point: Point) -> Value:
        """The slot that comes after `count` others."""
        b, spare = self.b, self.load(pointer.pool.spare, count, ZERO)
        slot = b.op("select", b.op("eq", spare, 0), b.op("add", count, 1), spare)
        for axis, index in enumerate(point):
            self.store(pointer.pool.origin, (slot, const(axis)), index)
        return slot

    def _room(self, pool: Pool) -> Value:
        b, limit = self.b, self.load(pool.limit)
        return b.op("sub", b.op("select", b.op("eq", limit, 0), pool.rows, limit), 1)

    def _settle(self, pointer: Level, needed: Value) -> None:
        """The counts come first, so that the pool is sound even if this fails."""
        b, pool = self.b, pointer.pool
        room = self._room(pool)
        used = b.op("min", needed, room)
        self.store(pool.used, (), used)
        self.store(pool.top, (), b.op("max", self.load(pool.top), used))
        b.accumulate(self.buffer(pool.peak), (ZERO,), used, "max")
        b.check(b.op("le", needed, room), _FULL, [room])

    # Deactivating

    def zero(self, grid: Grid, at: Point, channels: Sequence[int]) -> None:
        """Of those channels, the ones that the grid has."""
        for channel, component in itertools.product(channels, components(grid)):
            if not channel or channel in grid.channels:
                self.b.store(self.of(grid).in_channel(channel), (*at, *component), const(0, grid.dtype))

    def rest(self, pointer: Level, entry: Point) -> None:
        """Deactivates the cell whose entry has this address, and all under it. Its gradients go too."""
        b, slot = self.b, self.b.load(self.of(pointer.marks), entry)

        def clear() -> None:
            self.store(pointer.marks.storage, entry, b.op("neg", slot))
            self.store(pointer.pool.state, (slot, ZERO), RESTING)
            for level, grid in contents(pointer):
                action = partial(self.rest, level) if level else partial(self.zero, grid, channels=(0, GRAD))
                nest_loops(b, [(ZERO, const(grid.cells))], [""], lambda cell, action=action: action((slot, cell)))

        b.branch(b.op("gt", slot, 0), clear)

    def collect(self, pointer: Level) -> None:
        """Frees the resting blocks. Those under them must have been freed."""
        b, pool = self.b, pointer.pool

        def free(slot: Value) -> None:
            point = [self.load(pool.origin, slot, const(axis)) for axis in range(len(pointer.axes))]
            self.store(pointer.marks.storage, self.address(pointer.marks, point, resting=True), 0)
            self.store(pool.state, (slot, ZERO), FREE)
            count = b.exchange(self.buffer(pool.used), (), const(-1), "add")
            self.store(pool.spare, (b.op("sub", count, 1), ZERO), slot)

        def visit(slot: Value) -> None:
            b.branch(b.op("eq", self.load(pool.state, slot, ZERO), RESTING), partial(free, slot))

        loop = b.parallel([self.slots(pointer)], visit, ["slot"])
        loop.attr = Apart((self.of(pointer.marks), self.buffer(pool.spare)))


def components(grid: Grid) -> list[tuple[Value, ...]]:
    return list(itertools.product(*[map(const, range(extent)) for extent in grid.element_shape]))


def contents(pointer: Level) -> Iterator[tuple[Level | None, Grid]]:
    """What one of its blocks holds: fields, masks and lengths, and the tables of other pointer levels, with those."""
    yield from ((None, grid) for grid in pointer.fields() if grid.block is pointer)
    for level in pointer.subtree():
        if level.kind != "dense" and level is not pointer and level.marks.block is pointer:
            yield level if level.kind == "pointer" else None, level.marks
