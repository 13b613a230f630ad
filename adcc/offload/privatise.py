"""Privatisation: private copies of the part of a buffer that iterations share, combined later in a fixed order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from functools import partial

from adcc.ir.boxes import AxisRange, hull
from adcc.ir.builder import Builder
from adcc.ir.nodes import Block, Buffer, Const, Role, Value, const
from adcc.ir.ops import identity
from adcc.ir.ranges import Ranges
from adcc.ir.rewrite import Recomputer, nest_loops
from adcc.ir.survey import Site, Survey
from adcc.ir.types import I64
from adcc.offload.bounds import in_bounds
from adcc.offload.lower import decide_branches
from adcc.offload.sharing import Shared
from adcc.offload.spaces import Space, allocate_temporary
from adcc.offload.vectorise import element_strides

Update = Callable[[Sequence[Value], Value], None]
_LARGEST_UNROLLED_FLUSH = 16
LARGEST_PER_LANE_WINDOW = 512


class Window:
    """A shared box, evaluated before the loop. `axes` are those along which it extends, in memory order."""

    def __init__(self, shared: Shared, fixed: Recomputer) -> None:
        self.b = fixed.b
        self.shared = shared
        ends = [self._ends(*pair, fixed) for pair in zip(shared.box, shared.buffer.shape, strict=True)]
        self.origin = [origin for origin, _ in ends]
        strides = element_strides(shared.buffer)
        extended = [axis for axis, (_, extent) in enumerate(ends) if extent is not const(1, I64)]
        self.axes = sorted(extended, key=lambda axis: -(strides[axis] or 2**62))
        self.shape = [ends[axis][1] for axis in self.axes]
        self.size = self.b.reduce("mul", self.shape, const(1, I64))

    def _ends(self, axis: AxisRange, extent: Value, fixed: Recomputer) -> tuple[Value, Value]:
        b, whole = self.b, self.b.cast(extent, I64)
        lows, highs = ([form.build(b, fixed.__getitem__) for form in forms] for forms in axis)
        span = axis.static_extent
        if span is not None and span >= (extent.value if isinstance(extent, Const) else 2**16):
            return const(0, I64), whole
        if span is not None:
            return lows[0], const(span, I64)
        low = b.op("max", b.reduce("min", lows, whole), 0)
        stop = b.op("min", b.op("add", b.reduce("max", highs, whole), 1), whole)
        return low, b.op("max", b.op("sub", stop, low), 0)

    def local(self, indices: Sequence[Value]) -> list[Value]:
        b = self.b
        return [b.op("sub", indices[axis], b.cast(self.origin[axis], indices[axis].dtype)) for axis in self.axes]

    def update(self, b: Builder, local: Sequence[Value], value: Callable[[], Value], apply: Update) -> None:
        """Applies `value()` to the buffer's element at a position in the window, unless that is off the buffer."""
        indices = list(self.origin)
        for axis, index in zip(self.axes, local, strict=True):
            indices[axis] = b.op("add", index, indices[axis])
        b.branch(in_bounds(b, self.shared.buffer, indices), lambda: apply(indices, value()))

    def bounds(self) -> list[tuple[Value, Value]]:
        return [(const(0, I64), extent) for extent in self.shape]

    def merge(self, b: Builder, total: Callable[[Sequence[Value]], Value]) -> None:
        """Applies to each of the buffer's elements the total for its position in the window."""
        b.span = self.shared.sites[0].stmt.span

        def element(*local: Value) -> None:
            apply = partial(b.accumulate, self.shared.buffer, operator=self.shared.operator)
            self.update(b, local, partial(total, local), apply)

        if self.axes:
            b.parallel(self.bounds(), element, ["k"] * len(self.axes))
        else:
            element()


def combine_rows(
    b: Builder, copies: Buffer, rows: Callable[[], Value], at: Sequence[Value], operator: str, name: str
) -> Value:
    """One element of each copy, combined in order. `name` is for the copy's number."""

    def add(row: Value) -> None:
        b.write(total, b.op(operator, b.read(total), b.load(copies, (row, *at))))

    total = b.variable(b.load(copies, (const(0, I64), *at)), "total")
    b.loop(const(1, I64), rows(), add, name)
    return b.read(total)


def is_touched(b: Builder, total: Value, operator: str) -> Value:
    """Whether a running total differs from the identity that it started at."""
    start = identity(operator, total.dtype)
    return b.op("eq", total, total) if math.isnan(start) else b.op("ne", total, start)


def unless_untouched(b: Builder, shared: Shared, apply: Update) -> Update:
    """An element that this chunk never updated may be another's, and even adding zero to it would race."""
    return lambda indices, value: b.branch(is_touched(b, value, shared.operator), lambda: apply(indices, value))


class PerChunk:
    """One copy of the window for each chunk."""

    def __init__(self, window: Window, chunks: Value) -> None:
        self.window, self.chunks = window, chunks
        shared = window.shared
        self.buffer = allocate_temporary(
            window.b, f"{shared.buffer.name}.partial", shared.buffer, [chunks, *window.shape]
        )

    def clear(self, chunk: Value, loops: Callable[..., None]) -> None:
        """`loops(bounds, body)` builds a vectorised nest."""
        b, dtype = self.window.b, self.buffer.dtype
        start = const(identity(self.window.shared.operator, dtype), dtype)
        loops(self.window.bounds(), lambda *local: b.store(self.buffer, (chunk, *local), start))

    def update(self, chunk: Value, indices: Sequence[Value], value: Value) -> None:
        self.window.b.accumulate(self.buffer, (chunk, *self.window.local(indices)), value, self.window.shared.operator)

    def merge(self) -> Block:
        """A stage that adds the copies to the buffer, in chunk order."""
        b, operator = Builder(), self.window.shared.operator
        self.window.merge(b, lambda at: combine_rows(b, self.buffer, lambda: self.chunks, at, operator, "chunk"))
        return decide_branches(b.finish())


def row_box(survey: Survey, sites: Sequence[Site], outer: Collection[Value]) -> list[AxisRange] | None:
    """What the sites touch while the `outer` indices stand still, if it is small enough for a copy in each lane."""
    box = hull(Ranges(survey, lambda atom: survey.is_fixed(atom) or atom in outer), sites)
    shape = zip(box, sites[0].stmt.target.shape, strict=True)
    spans = [(axis.static_extent, whole.value if isinstance(whole, Const) else math.inf) for axis, whole in shape]
    size = math.prod(math.inf if span is None else min(span, whole) for span, whole in spans)
    return box if size <= LARGEST_PER_LANE_WINDOW else None


def has_lane_copies(space: Space, site: Site, lane: Value) -> bool:
    return row_box(space.survey, [site], [axis for axis in space.axes if axis is not lane]) is not None


class PerLane:
    """One copy of a small window for each vector lane, which saves a sum across the lanes at every update."""

    def __init__(self, window: Window) -> None:
        self.window = window
        shared = window.shared
        self.buffer = Buffer(f"{shared.buffer.name}.lanes", shared.buffer.dtype, window.shape, Role.PER_LANE)
        window.b.emit("allocate", (), buffer=self.buffer, attr=shared.operator)

    def update(self, indices: Sequence[Value], value: Value) -> None:
        self.window.b.accumulate(self.buffer, self.window.local(indices), value, self.window.shared.operator)

    def flush(self, apply: Update) -> None:
        b, shared = self.window.b, self.window.shared

        def element(*local: Value) -> None:
            self.window.update(b, local, partial(b.load, self.buffer, local), unless_untouched(b, shared, apply))

        if (self.buffer.static_size or 0) > _LARGEST_UNROLLED_FLUSH:
            nest_loops(b, self.window.bounds(), ["k"] * len(self.window.axes), element)
            return
        # Constant positions let the copies live in registers.
        for local in itertools.product(*(range(e.value) for e in self.buffer.shape if isinstance(e, Const))):
            element(*(const(position, I64) for position in local))
