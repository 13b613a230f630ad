"""A sparse field as Python sees it. Whole contents move through programs, so a tape follows them as it does kernels."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from adcc.ir.builder import Builder
from adcc.ir.nodes import GRAD, TRUE, Buffer, Kernel, Role, Value, const
from adcc.ir.types import FROM_NUMPY, I32
from adcc.lang.container import compiled_in
from adcc.lang.sparse.levels import Grid, Level
from adcc.lang.sparse.lowering import is_custom, lower
from adcc.lang.sparse.tables import Point, Tables, components
from adcc.lang.sparse.virtual import Buffers, grid_buffer, level_buffer, visiting
from adcc.lang.sparse.wiping import program_of
from adcc.parse.trace import caller_span
from adcc.runtime.log import Origin
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.access import host_read, host_write
from adcc.tape.context import current

End = tuple[Grid | Storage, int]  # a sparse field or dense memory, and a channel


class Host:
    """Indices count from 0, and cover the element's axes too."""

    def __init__(self, grid: Grid) -> None:
        self.grid, self._rank = grid, len(grid.level.axes)
        self._programs: dict[Hashable, Program] = {}

    def read(self, channel: int, index: tuple[int, ...]) -> Any:
        at = _address(self.grid, index[: self._rank], resting=bool(channel))
        if self.grid.block and not at[0]:
            return self.grid.dtype.numpy.type(0).item()
        return host_read(self.grid.storage, channel, (*at, *index[self._rank :]))

    def write(self, channel: int, index: tuple[int, ...], value: Any) -> None:
        grid, point = self.grid, index[: self._rank]
        if not (channel and is_custom()) and not _is_active(grid.level, point):
            self._program("activate", self._activation).launch(point)
        at = _address(grid, point, resting=True)
        if at[0] or not grid.block:
            host_write(grid.storage, channel, (*at, *index[self._rank :]), value)

    def export(self, channel: int, array: Storage) -> None:
        """Copies the active cells to an array of the field's shape. A gradient is also had from resting blocks."""
        self.copy((array, 0), (self.grid, channel), lent=array)

    def take(self, channel: int, array: Storage) -> None:
        """Copies to the active cells from an array of the field's shape, or of an element's."""
        context = current()
        # As after any write by Python of a constant that comes before all reads, the gradient is by the new value.
        is_input = context is not None and context.follows_host and self.grid.storage not in context.storages
        is_input = is_input and not channel and GRAD in self.grid.channels and array not in context.stand_ins  # type: ignore[union-attr]
        self.copy((self.grid, channel), (array, 0), lent=array, is_input=is_input)

    def _program(self, key: Hashable, build: Callable[[Builder, Buffers], Sequence[Value]]) -> Program:
        key = key, *self.grid.channels, is_custom()
        if key not in self._programs:
            b, buffers = Builder(), Buffers()
            b.span = caller_span()
            params = tuple(build(b, buffers))
            kernel = Kernel(build.__name__.strip("_"), params, (), (b.finish(),), b.span)
            self._programs[key] = program_of(lower(kernel, buffers, "error", is_custom), buffers)
        return self._programs[key]

    def _activation(self, b: Builder, buffers: Buffers) -> Sequence[Value]:
        point = [Value(I32, f"index{axis}") for axis in range(self._rank)]
        b.store(level_buffer(buffers, self.grid.level), point, TRUE)
        return point

    def copy(self, target: End, source: End, lent: Storage | None = None, *, is_input: bool = False) -> None:
        """To all of the target's active cells. One of the two is this field, and the other may be a `lent` array."""
        own, element = self.grid, self.grid.element_shape
        over = own if lent else target[0]

        def buffer_of(buffers: Buffers, end: End) -> Buffer:
            place, channel = end
            if isinstance(place, Grid):
                return grid_buffer(buffers, place).in_channel(channel)
            if place is not lent:
                return compiled_in(buffers, place, len(element)).in_channel(channel)
            shape, dtype = [*map(const, place.values.shape)], FROM_NUMPY[place.values.dtype]
            return buffers.setdefault("array", Buffer("array", dtype, shape, Role.ARRAY, element_rank=len(element)))

        def copy(b: Builder, buffers: Buffers) -> Sequence[Value]:
            writes, reads = (buffer_of(buffers, end) for end in (target, source))

            def cell(point: Point) -> None:
                for component in components(own):
                    at = (*point, *component)
                    value = b.cast(b.load(reads, at[len(at) - len(reads.shape) :]), writes.dtype)
                    b.store(writes, at, _as_input(b, value, b.load(writes, at)) if is_input else value)

            if target[0] is lent and source[1] and own.block:
                _resting_too(Tables(b, buffers), own, reads.channel, writes)
            elif isinstance(over, Grid):
                cells = visiting(b, buffers, over.level)
                b.parallel(cells.bounds, lambda *point: b.branch(cells.locate(point)[0], lambda: cell(point)))
            else:
                b.parallel([(const(0), const(n)) for n in own.level.shape], lambda *point: cell(point))
            return ()

        ends = [(p.values.shape if p is lent else p, c) for p, c in (target, source)]
        program = self._program((*ends, is_input), copy)
        if target[0] is own and lent:
            is_whole = all(level.kind == "pointer" for level in own.level.sparse)
            program.origin = program.origin if program.origin.clears else Origin(clears="all" if is_whole else "some")
        program.launch((), [lent] if lent else [])


def _resting_too(tables: Tables, grid: Grid, channel: int, array: Buffer) -> None:
    """A free slot has zeros and a cell that is out of date, so this adds."""
    b = tables.b

    def add(at: Point, locate: Callable[[], Point]) -> None:
        point = [b.op("min", index, size - 1) for index, size in zip(locate(), grid.level.shape, strict=True)]
        for component in components(grid):
            b.accumulate(array, (*point, *component), b.load(tables.of(grid).in_channel(channel), (*at, *component)))

    tables.each(grid, add)


def _as_input(b: Builder, value: Value, old: Value) -> Value:
    """The value, with the derivative of the old one."""
    finite = b.op("select", b.op("eq", b.op("sub", old, old), 0), old, 0)
    return b.op("add", value, b.op("sub", finite, b.op("detach", finite)))


def _above(level: Level, point: Sequence[int], outer: Level) -> list[int]:
    parts = zip(level.axes, point, level.extents_in(outer), strict=True)
    return [index // extent for axis, index, extent in parts if axis in outer.extents]


def _address(grid: Grid, point: Sequence[int], *, resting: bool) -> tuple[int, ...]:
    """As `Tables.address` computes it in a kernel."""
    if (block := grid.block) is None:
        return tuple(point)
    entry, extents = _mark(block, _above(grid.level, point, block), resting=resting), grid.level.extents_in(block)
    return abs(entry) if resting else max(entry, 0), int(np.ravel_multi_index(point, extents, mode="wrap"))


def _mark(level: Level, point: Sequence[int], *, resting: bool = False) -> int:
    return host_read(level.marks.storage, 0, _address(level.marks, point, resting=resting))


def _is_active(level: Level, point: Sequence[int]) -> bool:
    for outer in level.sparse:
        least = _above(level, point, outer)[outer.list_axis] if outer.kind == "dynamic" else 0
        if _mark(outer, _above(level, point, outer.marks.level)) <= least:
            return False
    return True
