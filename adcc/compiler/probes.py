"""Kernels that tell which elements a launch touches, where only its data can."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from adcc.compiler.steering import Steering
from adcc.ir.builder import Builder
from adcc.ir.effects import WRITES
from adcc.ir.nodes import TRUE, Block, Buffer, Kernel, Message, Order, Role, Stmt, Value, const
from adcc.ir.rewrite import Rewriter, nest_loops
from adcc.ir.stages import parallel_loop, split_stages
from adcc.ir.survey import Site, Survey
from adcc.ir.types import I32, I64, DType
from adcc.ir.wrapping import Wrapping
from adcc.offload.bounds import in_bounds


def reads_of(buffer: Buffer, survey: Survey) -> list[Site]:
    """An accumulation reads its element too."""
    return [site for site in survey.accesses.get(buffer, ()) if site.stmt.op != "store"]


def steering_stages(parsed: Kernel) -> Sequence[Block]:
    """They load all that a `read_probe` of any buffer with a gradient would."""
    survey = Survey(parsed.stages[0])
    sites = [site for buffer in parsed.buffers if _may_be_input(buffer) for site in reads_of(buffer, survey)]
    steering = Steering(parsed.stages[0], survey, sites)
    if not steering.loads:
        return []

    def keep_indices(b: Builder, stmt: Stmt, indices: Sequence[Value], access: Callable[[], None]) -> None:
        b.print(Message("print", "", ""), indices)
        access()

    staged = split_stages(replace(parsed, stages=(steering.sliced(keep_indices),)))
    return [Wrapping(stage).marked() for stage in staged.stages]


def _may_be_input(buffer: Buffer) -> bool:
    return buffer.needs_grad and buffer.role is not Role.SCRATCH


def read_probe(parsed: Kernel, buffer: Buffer, steering: Steering) -> Kernel:
    """Takes one more array, shaped like the buffer, and one more i32. Where the kernel reads, it keeps the lesser."""
    marks, time = Buffer("first_read", I32, buffer.shape, Role.ARRAY), Value(I32, "time")

    def mark(b: Builder, stmt: Stmt, indices: Sequence[Value], access: Callable[[], None]) -> None:
        b.accumulate(marks, indices, time, "min")
        access()

    buffers, stages = (*parsed.buffers, marks), (steering.sliced(mark),)
    return Kernel(parsed.name, (*parsed.inputs, time), buffers, stages, parsed.span)


class WriteProbe(NamedTuple):
    """For one stage. Its arrays are the kernel's, then its `cells`, and then three for each logged buffer.

    Those are a count of the writes, their places in elements from the buffer's start, and what the places held. An
    i32 for each buffer, after the kernel's inputs, is the room in the last two. Of the buffers in `written` the probe
    changes what the stage would, but of a logged one only as much as it has room to log.
    """

    kernel: Kernel
    cells: list[Buffer]
    written: set[Buffer]


def write_probe(staged: Kernel, stage: Block, logged: Sequence[Buffer]) -> WriteProbe:
    survey = Survey(stage)
    sites = [site for buffer in logged for site in survey.accesses[buffer] if site.stmt.op in WRITES]
    steering = Steering(stage, survey, sites)
    rooms = {buffer: Value(I32, "room") for buffer in logged}
    logs = {
        buffer: (_array("count", I64), _array("places", I64, room), _array("old", buffer.dtype, room))
        for buffer, room in rooms.items()
    }

    def log(b: Builder, stmt: Stmt, indices: Sequence[Value], access: Callable[[], None]) -> None:
        buffer, (count, places, old) = stmt.target, logs[stmt.target]

        def enter(slot: Value) -> None:
            b.store(places, [slot], _place(b, buffer, indices))
            if buffer in steering.written:
                b.store(old, [slot], b.load(buffer, indices))

        def take_slot() -> None:
            slot = b.exchange(count, (), const(1, I64), "add")
            b.branch(b.op("lt", slot, b.cast(rooms[buffer], I64)), partial(enter, slot))

        b.branch(in_bounds(b, buffer, indices), take_slot)
        access()

    body = steering.sliced(log)
    cells = {cell: _array(cell.name, cell.dtype) for cell in staged.buffers if cell.role is Role.SCRATCH}
    limits = {buffer: (logs[buffer][0], rooms[buffer]) for buffer in logged if buffer in steering.written}
    buffers = [buffer for buffer in staged.buffers if buffer not in cells]
    buffers += [*cells.values(), *(array for arrays in logs.values() for array in arrays)]
    stages = (_Confined(cells, limits).run(body),)
    kernel = Kernel(staged.name, (*staged.inputs, *rooms.values()), tuple(buffers), stages, staged.span)
    return WriteProbe(kernel, list(cells), steering.written)


class _Confined(Rewriter):
    """Reaches scratch cells as arrays. With `limits`, it runs in order, and writes nothing that a log has missed."""

    def __init__(self, cells: dict[Buffer, Buffer], limits: dict[Buffer, tuple[Buffer, Value]]) -> None:
        super().__init__()
        self._cells, self._limits = cells, limits
        self._whiles: set[Block] = set()

    def run(self, block: Block) -> Block:
        if not (self._limits and parallel_loop(block)):
            return super().run(block)
        loop = self.prelude(block)
        nest_loops(self.b, self.bounds(loop), [""] * len(loop.body.params), partial(self.inline, loop.body))
        return self.b.finish()

    def stmt(self, stmt: Stmt) -> None:
        b = self.b
        if stmt.buffer in self._cells:
            dtypes = [result.dtype for result in stmt.results]
            copy = b.emit(stmt.op, self.all(stmt.args), dtypes, buffer=self._cells[stmt.target], attr=stmt.attr)
            self.bind(stmt.results, copy.results)
        elif stmt.op in WRITES and stmt.buffer in self._limits:
            old = [b.load(stmt.target, self.all(stmt.indices)) for _ in stmt.results]
            b.branch(self._has_room([stmt.target]), partial(super().stmt, stmt))
            self.bind(stmt.results, old)
        else:
            super().stmt(stmt)

    def inline(self, block: Block, *params: Value) -> tuple[Value, ...]:
        yields = super().inline(block, *params)
        if block in self._whiles:  # it might wait for ever for a write that was left out
            return self.b.op("and", yields[0], self._has_room(self._limits)), *yields[1:]
        return yields

    def loop(self, stmt: Stmt) -> None:
        if stmt.op == "while":
            self._whiles.add(stmt.body)
        super().loop(stmt)

    def _has_room(self, buffers: Collection[Buffer]) -> Value:
        b, limits = self.b, (self._limits[buffer] for buffer in buffers)
        return b.reduce("and", [b.op("le", b.load(count, ()), b.cast(room, I64)) for count, room in limits], TRUE)


def mover(dtype: DType, *, is_scatter: bool) -> Kernel:
    """Between `memory[places[k]]` and `kept[k]`. If a scatter meets a place twice, the first entry stays."""
    b, size, count = Builder(), Value(I64, "size"), Value(I32, "count")
    memory, places, kept = _array("memory", dtype, size), _array("places", I64, count), _array("kept", dtype, count)

    def move(k: Value) -> None:
        place = [b.load(places, [k])]
        if is_scatter:
            b.store(memory, place, b.load(kept, [k]))
        else:
            b.store(kept, [k], b.load(memory, place))

    if is_scatter:
        b.loop(const(0), count, move, order=Order(reverse=True))
    else:
        b.parallel([(const(0), count)], move)
    return Kernel("restore" if is_scatter else "save", (size, count), (memory, places, kept), (b.finish(),))


def _array(name: str, dtype: DType, *shape: Value) -> Buffer:
    return Buffer(name, dtype, shape, Role.ARRAY)


def _place(b: Builder, buffer: Buffer, indices: Sequence[Value]) -> Value:
    place: Value = const(0, I64)
    for axis, index in enumerate(b.cast(index, I64) for index in indices):
        if buffer.strides is None:
            place = b.op("add", b.op("mul", place, b.cast(buffer.shape[axis], I64)), index)
        else:
            place = b.op("add", place, b.op("mul", index, buffer.strides[axis]))
    return place
