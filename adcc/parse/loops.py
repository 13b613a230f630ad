"""Translates loops: unrolled, parallel, counted, or open-ended where a jump can leave them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from adcc.ir.builder import Builder, Variable
from adcc.ir.nodes import FALSE, TRUE, Const, Message, Value, const
from adcc.ir.types import I32, I64, U64, DType
from adcc.parse.memory import IndexSpace, Memory
from adcc.parse.statements import Region, Statements
from adcc.parse.trace import ParallelLoop, error
from adcc.parse.values import Scalar, Tensor, describe, to_index, to_value

Bounds = Sequence[tuple[Value, Value]]
Body = Callable[[Sequence[Value]], None]
_ZERO_STEP = Message("error", "zero-step", "the step of `range` is zero", "test the step first")


class _Retrace(Exception):
    """A top-level variable was read before the loop turned out to assign it."""


def _can_leave(body: Sequence[ast.stmt], jumps: tuple[type, ...] = (ast.Break, ast.Return)) -> bool:
    for node in body:
        if isinstance(node, ast.If):
            if _can_leave([*node.body, *node.orelse], jumps):
                return True
        elif isinstance(node, jumps) or (
            isinstance(node, (ast.For, ast.While)) and _can_leave(node.body, (ast.Return,))
        ):
            return True
    return False


def _count_steps(b: Builder, start: Value, stop: Value, step: Value, dtype: DType) -> Value:
    """The length of a range of i64s whose ends came from `dtype`. It may be negative if the range is empty."""
    is_up = b.op("gt", step, 0)
    low, high = b.op("select", is_up, start, stop), b.op("select", is_up, stop, start)
    distance, stride = b.op("sub", high, low), b.op("abs", step)
    if dtype is I32 and (isinstance(step, Const) and abs(step.value) < 2**32):
        return b.op("floordiv", b.op("add", distance, b.op("sub", stride, 1)), stride)
    # The distance may need all 64 bits.
    further = b.op("floordiv", b.bitcast(b.op("sub", distance, 1), U64), b.bitcast(stride, U64))
    count = b.op("add", b.bitcast(b.op("min", further, I64.limits[1] - 1), I64), 1)
    return b.op("select", b.op("lt", low, high), count, 0)


def _most_steps(start: Value, stop: Value, step: Value) -> float:
    """A bound on the magnitude of that length."""
    (a, b), (c, d) = ((end.value,) * 2 if isinstance(end, Const) else end.dtype.limits for end in (start, stop))
    return max(d - a, b - c) / (abs(step.value) or 1 if isinstance(step, Const) else 1) + 1


class Loops(Statements):
    def _iteration(self, node: ast.For | ast.While, again: Variable | None, begin: Callable[[], None]) -> None:
        builder = self.builder
        if again and _can_leave(node.body, (ast.Return,)):
            # Known to hold here; saying so spares the flags a dependence on the iteration before.
            for region in self.regions:
                builder.write(region.running, TRUE)
        if again:
            builder.write(again, TRUE)
        self.regions.append(Region(builder.variable(TRUE, "running"), again))
        try:
            with self.scope():
                begin()
                self.statements(node.body)
        finally:
            self.regions.pop()
        self.at(node)

    def _refuse_else(self, node: ast.For | ast.While) -> None:
        if node.orelse:
            raise error("unsupported", "a loop in a kernel cannot have an `else`", "set a flag before the `break`")

    def on_While(self, node: ast.While) -> None:
        self._refuse_else(node)
        builder = self.builder

        def body(_: Value) -> Value:
            again = builder.variable(TRUE, "again")
            self._iteration(node, again, lambda: None)
            return builder.choose(builder.read(again), lambda: self.condition(node.test), FALSE)

        go = self.condition(node.test)
        self.at(node)
        with self.trace.nested():
            builder.repeat(go, body)

    def on_For(self, node: ast.For) -> None:
        self._refuse_else(node)
        is_static, space = self.is_static(node.iter), self.value(node.iter)
        self.at(node.iter)
        if is_static or isinstance(space, (list, tuple, Tensor, Iterator)):
            if not is_static:
                self.trace.note("sequence-loop")
            self._unroll(node, space)
            return
        if isinstance(over := getattr(space, "_over", space), Memory) and over._noun != "array":
            self.trace.note("field-loop", node)
        elif over is not space and isinstance(over, IndexSpace):
            self.trace.note("grouped-loop", node)
        if isinstance(space, range) and (space.step, space.stop) == (-1, I32.limits[0] - 1):
            # As `reversed` left it. Its stop must not widen the index.
            space = IndexSpace([(space.stop + 1, space.start + 1)], step=1, is_reversed=True)
        elif isinstance(space, range):
            space = IndexSpace([(space.start, space.stop)], step=space.step)
        elif hasattr(type(space), "_space"):
            space = space._space()
        elif not isinstance(space, IndexSpace):
            remedy = "loop over a `range`, `ti.ndrange`, a field or an array argument"
            if isinstance(space, np.ndarray):
                remedy = "pass it as an array argument, or unroll the loop with `ti.static(...)`"
            raise error("not-iterable", f"a kernel cannot loop over {describe(space)}", remedy)
        self._run_time_loop(node, space)

    def _unroll(self, node: ast.For, iterable: Any) -> None:
        builder = self.builder
        again = builder.variable(TRUE, "again")
        for item in self.items(iterable):

            def body(item: Any = item) -> None:
                self._iteration(node, again, lambda: self.bind(node.target, item, new=True, static=True))

            go = builder.read(again)
            if go is FALSE:
                break
            if go is TRUE:
                body()
            else:
                self.trace.branch(go, body)

    def _run_time_loop(self, node: ast.For, space: IndexSpace) -> None:
        trace, names = self.trace, self._index_names(node.target, space)
        serial, trace.serialize_next_loop = trace.serialize_next_loop, False
        bounds = [self._ends(*pair) for pair in space._ends]
        position: Callable[[Value], Value] | None = None
        if space._is_reversed:
            start, stop = bounds[0]
            bounds[0], position = self._stepped(stop, start, const(-1), offset=-1)
            serial = True
        elif space._step is not None and not (type(space._step) is int and space._step == 1):
            step = to_index(space._step)
            bounds[0], position = self._stepped(*bounds[0], step)
            serial |= isinstance(step, Const) and step.value < 0  # nobody counts down unless the order matters
        again = self.builder.variable(TRUE, "again") if _can_leave(node.body) else None

        def body(indices: Sequence[Value]) -> None:
            if cells is None:
                visit(indices)
            else:
                is_active, point = cells.locate(indices)
                self.builder.branch(is_active, lambda: visit(point))

        def visit(indices: Sequence[Value]) -> None:
            point: Any = [Scalar(position(index) if position else index) for index in indices]
            if space._vector:
                point = space._vector((len(point),), point)
            elif isinstance(node.target, ast.Name):
                point = point[0]
            self._iteration(node, again, lambda: self.bind(node.target, point, new=True))

        self.at(node)
        is_parallel = bounds and not (serial or again or trace.nesting or self.builder.depth)
        if cells := space._cells and space._cells(trace, bool(is_parallel)):
            bounds, names = list(cells.bounds), names if is_parallel else [""] * len(cells.bounds)
        with trace.nested():
            if is_parallel:
                self._parallel(bounds, names, body)
            else:
                self._serial(bounds, names, body, again)

    def _index_names(self, target: ast.expr, space: IndexSpace) -> list[str]:
        rank = len(space._ends)
        targets = target.elts if isinstance(target, (ast.Tuple, ast.List)) else [target]
        if not all(isinstance(part, ast.Name) for part in targets):
            raise error("unsupported", "a loop variable must be a plain name", "assign to the element in the loop")
        names = [ast.unparse(part) for part in targets]
        if space._vector and isinstance(target, ast.Name):
            return [f"{target.id}.{axis}" for axis in range(rank)]
        if len(names) != rank:
            message = f"the loop has {rank} {'axis' if rank == 1 else 'axes'}, but names {len(names)}"
            raise error("index-count", message, "name one index for each axis, or use `ti.grouped(...)`")
        return names

    def _ends(self, start: Any, stop: Any) -> tuple[Value, Value]:
        ends = [to_value(start), to_value(stop)]
        if any(end.dtype.is_float for end in ends):
            self.trace.warn("lost-fraction", "a float bound of a loop is truncated", "convert it with `int(...)`")
        ends = [self.builder.cast(end, I32) if end.dtype.is_float else to_index(Scalar(end)) for end in ends]
        dtype = I64 if any(end.dtype is I64 for end in ends) else I32
        return self.builder.cast(ends[0], dtype), self.builder.cast(ends[1], dtype)

    def _stepped(
        self, start: Value, stop: Value, step: Value, offset: int = 0
    ) -> tuple[tuple[Value, Value], Callable[[Value], Value]]:
        """The bounds of a loop that counts the steps from 0, and the index that each count stands for."""
        op, cast = self.builder.op, self.builder.cast
        self.builder.check(op("ne", step, 0), _ZERO_STEP)
        count = _count_steps(self.builder, cast(start, I64), cast(stop, I64), cast(step, I64), start.dtype)
        count = cast(count, I32) if _most_steps(start, stop, step) <= I32.limits[1] else count

        def position(trip: Value) -> Value:
            return op("add", op("add", start, op("mul", cast(trip, start.dtype), cast(step, start.dtype))), offset)

        return (const(0, count.dtype), count), position

    def _serial(self, bounds: Bounds, names: Sequence[str], body: Body, again: Variable | None) -> None:
        builder = self.builder

        def axis(outer: tuple[Value, ...]) -> None:
            if len(outer) == len(bounds):
                body(outer)
                return
            (start, stop), name = bounds[len(outer)], names[len(outer)]
            if again is None:
                builder.loop(start, stop, lambda index: axis((*outer, index)), name)
                return

            def trip(number: Value) -> Value:
                index = builder.op("add", start, builder.cast(number, start.dtype))
                axis((*outer, index))
                return builder.op("and", builder.read(again), builder.op("lt", builder.op("add", index, 1), stop))

            builder.repeat(builder.op("lt", start, stop), trip, name if start is const(0) else "")

        axis(())

    def _parallel(self, bounds: Bounds, names: Sequence[str], body: Body) -> None:
        trace, builder, span = self.trace, self.builder, self.builder.span
        trace.loop_count += 1
        loop = trace.loop = ParallelLoop(trace.loop_count)

        def attempt(*indices: Value) -> None:
            loop.indices, loop.copied, loop.draws = indices, set(), None
            body(indices)
            if not loop.copied.isdisjoint(loop.shared):
                raise _Retrace

        stmt = None
        while stmt is None:
            try:
                stmt = builder.parallel(bounds, attempt, names)
            except _Retrace:
                builder.span = span
        trace.loop = None
        for variable, cell in loop.shared.items():
            builder.store(cell, (), builder.read(variable))
        trace.preludes[stmt] = len(loop.shared)
        for variable, cell in loop.shared.items():
            builder.write(variable, builder.load(cell, ()))
