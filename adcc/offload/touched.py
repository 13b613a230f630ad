"""Partial results that cost what a scatter touches, in place of a whole copy of its target for each chunk.

A pass before the loop computes only the indices, and notes each chunk's bounding box. Neighbouring chunks are joined
until their boxes are affordable. Each chunk then clears its own box, and the boxes are added in the chunks' order.
All of that depends on the data, and none of it on the number of threads. Where the copies are large, the chunks run
and are added in waves that just fill the threads, which needs less memory and gives the same bits.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import chain

from adcc.ir.boxes import AxisRange, hull
from adcc.ir.builder import Builder
from adcc.ir.nodes import Buffer, Const, Operator, Role, Stmt, Value, const
from adcc.ir.ops import OPS, identity
from adcc.ir.ranges import Ranges
from adcc.ir.rewrite import Speculator
from adcc.ir.types import I64
from adcc.offload.bounds import in_bounds
from adcc.offload.cost import statement_cost
from adcc.offload.privatise import Window
from adcc.offload.spaces import Ends, Space, allocate_temporary
from adcc.offload.vectorise import vector_nest

_ZERO, _ONE = const(0, I64), const(1, I64)
Box = list[Ends]


class Lookahead:
    """What can be computed for an iteration before the loop runs: arithmetic on its indices and on unwritten data."""

    def __init__(self, space: Space) -> None:
        self.space = space
        self.steps: dict[Stmt, None] = {}
        for stmt in space.loop.body.walk():
            is_ready = (stmt.op in OPS or stmt.op == "load") and all(map(self.knows, stmt.args))
            if is_ready and (stmt.op != "load" or space.is_unwritten(space.survey.sites[stmt])):
                self.steps[stmt] = None
        self.ranges = Ranges(space.survey, self.knows)

    def knows(self, value: Value) -> bool:
        return value.stmt in self.steps or value in self.space.axes or self.space.survey.is_fixed(value)

    def needed_for(self, values: Iterable[Value]) -> list[Stmt]:
        wanted = set(values)
        for stmt in reversed(self.steps):
            if stmt.result in wanted:
                wanted.update(stmt.args)
        return [stmt for stmt in self.steps if stmt.result in wanted]

    def compute(self, copier: Speculator, steps: Iterable[Stmt]) -> None:
        """Whatever the loop's conditions say, and with no checks: the loop itself reports a bad index."""
        b = copier.b
        for stmt in steps:
            args = tuple(copier[arg] for arg in stmt.args)
            if stmt.op == "load":
                load = partial(b.load, stmt.target, args)
                copier.copies[stmt.result] = b.choose(
                    in_bounds(b, stmt.target, args), load, const(0, stmt.target.dtype)
                )
            else:
                copier.copies[stmt.result] = copier.rebuild(stmt, args)


class Touched:
    """Each chunk's box within one window. The copies are stacked along the first axis on which boxes can differ."""

    def __init__(self, window: Window, ahead: Lookahead) -> None:
        self.window, self.b, self.shared = window, window.b, window.shared
        box, is_fixed = hull(ahead.ranges, self.shared.sites), ahead.space.survey.is_fixed
        self.moving = {axis: box[axis] for axis in window.axes if not all(map(is_fixed, _atoms(box[axis])))}
        self.inputs = {*(atom for axis in self.moving.values() for atom in _atoms(axis))}
        self.inputs |= {arg for stmt in ahead.needed_for(self.inputs) for arg in stmt.args}

    def moves_with(self, index: Value) -> bool:
        return index in self.inputs

    def start(self, chunks: Value) -> None:
        """`boxes` has a start and a stop for each moving axis, and then where the chunk's rows are in the copies."""
        shape = [chunks, const(2 * len(self.moving) + 1, I64)]
        self.boxes = allocate_temporary(self.b, f"{self.shared.buffer.name}.boxes", _ZERO, shape)
        self._shape = [self.b.variable(_ZERO, "extent") for _ in self.window.axes]
        self._around = [self.b.variable(_ZERO) for _ in 2 * self.window.axes]

    def whole(self, axis: int) -> Ends:
        """The window's range on the buffer."""
        b, window = self.b, self.window
        origin, extent = window.origin[axis], b.cast(self.shared.buffer.shape[axis], I64)
        start = b.op("min", b.op("max", origin, 0), extent)
        return start, b.op(
            "max", start, b.op("min", b.op("add", origin, window.shape[window.axes.index(axis)]), extent)
        )

    def box(self, chunk: Value) -> Box:
        ends = iter([self.b.load(self.boxes, (chunk, const(k, I64))) for k in range(2 * len(self.moving))])
        return [(next(ends), next(ends)) if axis in self.moving else self.whole(axis) for axis in self.window.axes]

    def note(self, chunk: Value, box: Box) -> None:
        ends = [end for axis, pair in zip(self.window.axes, box, strict=True) if axis in self.moving for end in pair]
        for k, end in enumerate(ends):
            self.b.store(self.boxes, (chunk, const(k, I64)), end)

    def extents(self, box: Box) -> list[Value]:
        return [self.b.op("sub", stop, start) for start, stop in box]

    def union(self, first: Box, second: Box) -> Box:
        op = self.b.op
        return [(op("min", a, c), op("max", b, d)) for (a, b), (c, d) in zip(first, second, strict=True)]

    @property
    def stacked(self) -> int:
        """Where among the window's axes."""
        return self.window.axes.index(next(iter(self.moving)))

    def survey(self, chunks: Ends) -> None:
        """Stacks the chunks' boxes, and finds the `shape` that holds them and the box `around` them."""
        b, variables = self.b, [*self._shape, *self._around]
        for variable, start in zip(variables, [*[_ZERO] * len(self._shape), *chain(*self.box(chunks[0]))], strict=True):
            b.write(variable, start)

        def add(chunk: Value) -> None:
            box, rows = self.box(chunk), self.shape[self.stacked]
            b.store(self.boxes, self._shift_at(chunk), b.op("sub", rows, box[self.stacked][0]))
            shape = [b.op("max", *pair) for pair in zip(self.shape, self.extents(box), strict=True)]
            shape[self.stacked] = b.op("add", rows, b.op("add", self.extents(box)[self.stacked], self._gap))
            for variable, value in zip(variables, [*shape, *chain(*self.union(self.around, box))], strict=True):
                b.write(variable, value)

        b.loop(*chunks, add, "chunk")

    @property
    def shape(self) -> list[Value]:
        pairs = zip(self.window.axes, self._shape, self.window.shape, strict=True)
        return [self.b.read(found) if axis in self.moving else whole for axis, found, whole in pairs]

    @property
    def size(self) -> Value:
        return self.b.reduce("mul", self.shape, _ONE)

    @property
    def around(self) -> Box:
        ends = [self.b.read(end) for end in self._around]
        return list(zip(ends[::2], ends[1::2], strict=True))

    def allocate(self) -> None:
        self.copies = allocate_temporary(self.b, f"{self.shared.buffer.name}.partial", self.shared.buffer, self.shape)

    @property
    def _gap(self) -> int:
        """Keeps chunks off each other's cache lines."""
        return 16 if self.stacked == len(self.window.axes) - 1 else 0

    def _shift_at(self, chunk: Value) -> tuple[Value, Value]:
        return chunk, const(2 * len(self.moving), I64)

    def locator(self, chunk: Value) -> Callable[[Sequence[Value]], list[Value]]:
        """From the buffer's indices along the window's axes to those of the chunk's copy."""
        b = self.b
        shifts = [b.op("neg", start) for start, _ in self.box(chunk)]
        shifts[self.stacked] = b.load(self.boxes, self._shift_at(chunk))
        return lambda indices: [_shifted(b, index, shift) for index, shift in zip(indices, shifts, strict=True)]

    def open(self, chunk: Value, lanes: int) -> Callable[[Sequence[Value], Value], None]:
        """Clears the chunk's copy, and gives the way to update it."""
        b, operator, locate = self.b, self.shared.operator, self.locator(chunk)
        start = const(identity(operator, self.copies.dtype), self.copies.dtype)
        vector_nest(b, lanes, self.box(chunk), lambda *at: b.store(self.copies, locate(at), start))
        return lambda at, value: b.accumulate(self.copies, locate([at[k] for k in self.window.axes]), value, operator)

    def merge(self, chunks: Ends, rows: Ends, lanes: int) -> None:
        """Adds these rows of every copy to the buffer."""
        b, window, buffer = self.b, self.window, self.shared.buffer

        def add(chunk: Value) -> None:
            box, locate = self.box(chunk), self.locator(chunk)
            start, stop = box[self.stacked]
            box[self.stacked] = b.op("max", start, rows[0]), b.op("min", stop, rows[1])

            def element(*at: Value) -> None:
                indices = dict(enumerate(window.origin)) | dict(zip(window.axes, at, strict=True))
                b.accumulate(buffer, list(indices.values()), b.load(self.copies, locate(at)), self.shared.operator)

            b.branch(b.op("lt", *box[self.stacked]), partial(vector_nest, b, lanes, box, element))

        corner = [_ZERO if axis in window.axes else origin for axis, origin in enumerate(window.origin)]
        b.branch(in_bounds(b, buffer, corner), partial(b.loop, *chunks, add, "chunk"))


def _atoms(axis: AxisRange) -> list[Value]:
    return [atom for form in (*axis.lows, *axis.highs) for atom in form.terms]


def _shifted(b: Builder, index: Value, shift: Value) -> Value:
    """A constant offset stays last, so that neighbouring updates still share the rest of their address."""
    stmt = index.stmt
    if stmt is not None and stmt.op in ("add", "sub") and isinstance(stmt.args[1], Const):
        return b.op(stmt.op, b.op("add", stmt.args[0], b.cast(shift, index.dtype)), stmt.args[1])
    return b.op("add", index, b.cast(shift, index.dtype))


class BoxFinder:
    """Finds the boxes of all of a loop's scatters in one pass."""

    def __init__(self, ahead: Lookahead, scatters: Sequence[Touched]) -> None:
        self.ahead, self.scatters = ahead, scatters
        axes = [axis for scatter in scatters for axis in scatter.moving.values()]
        self.ends = dict.fromkeys(
            (operator, forms)
            for axis in axes
            for operator, forms in zip((Operator.MIN, Operator.MAX), axis, strict=True)
        )
        self.steps = ahead.needed_for(atom for axis in axes for atom in _atoms(axis))
        self.cost = sum(map(statement_cost, self.steps)) + len(self.ends)

    def inspect(self, copier: Speculator, chunk: Value, bounds: Sequence[Ends], lanes: int) -> None:
        b = copier.b
        cells = {end: Buffer(f"{end[0]}.lanes", I64, (), Role.PER_LANE) for end in self.ends}
        for (operator, _), cell in cells.items():
            b.emit("allocate", (), buffer=cell, attr=operator)

        def iteration(*indices: Value) -> None:
            own = Speculator(b, copier.copies | dict(zip(self.ahead.space.axes, indices, strict=True)))
            self.ahead.compute(own, self.steps)
            for (operator, forms), cell in cells.items():
                values = [form.build(b, own.__getitem__) for form in forms]
                b.accumulate(cell, (), b.reduce(operator, values, _ZERO), operator)

        vector_nest(b, lanes, bounds, iteration)
        found = {end: b.load(cell, ()) for end, cell in cells.items()}
        for scatter in self.scatters:
            box = []
            for axis in scatter.window.axes:
                start, stop = scatter.whole(axis)
                if reach := scatter.moving.get(axis):
                    start = b.op("max", start, b.op("min", found[Operator.MIN, reach.lows], stop))
                    last = b.op("min", found[Operator.MAX, reach.highs], b.op("sub", stop, 1))
                    stop = b.op("max", start, b.op("add", last, 1))
                box.append((start, stop))
            scatter.note(chunk, box)
