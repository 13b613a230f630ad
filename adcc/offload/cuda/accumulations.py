"""Maps a parallel loop to a grid, and picks how each accumulation that iterations share is carried out."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from adcc.ir.boxes import hull
from adcc.ir.builder import Builder
from adcc.ir.dependence import Dependence
from adcc.ir.nodes import Block, Buffer, Cause, Conflict, Const, Operator, Role, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.ranges import Ranges
from adcc.ir.rewrite import Recomputer, Rewriter
from adcc.ir.sequentialise import in_order
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Survey
from adcc.ir.types import I64
from adcc.offload.cuda.tasks import Reduction, Task, grid, has_growing_stack, iterations, serial_task
from adcc.offload.privatise import Window, combine_rows
from adcc.offload.sharing import Shared, shared_accumulations

_MOST_BLOCKS = 1 << 16
_MOST_BLOCKS_WITH_REDUCTIONS = 512
_MOST_BLOCKS_WITH_STACKS = 256  # every thread keeps its stacks to the end of the launch
_MOST_COPIES_PER_THREAD = 256
_LARGEST_REDUCED_SCATTER = 16  # beyond this, atomics are cheaper wherever they are allowed


class Strategy(enum.Enum):
    REDUCE = "each thread has partial results, combined by warp, block and grid in a fixed order"
    EXACT_ATOMIC = "atomics, whose order cannot change this result"
    FLOAT_ATOMIC = "the index depends on data, so atomics are used, in no fixed order"
    ORDER_FREE = "sums in fixed point, which do not depend on the order, are added afterwards"
    SERIAL = "one thread, in index order"


def map_to_grid(parts: Sequence[Block], *, deterministic: bool) -> tuple[Task, ...]:
    return tuple(task for part in parts for task in _tasks(part, deterministic))


def _tasks(stage: Block, deterministic: bool) -> list[Task]:
    """The stage's own task, and then those that merge its partial results."""
    loop = parallel_loop(stage)
    if loop is None:
        return [serial_task(stage)] if stage.stmts else []
    survey = Survey(stage)
    # The host makes the temporaries, so it must be able to tell their sizes.
    ranges = Ranges(survey, survey.host_knows)
    found = [replace(one, box=hull(ranges, one.sites)) for one in shared_accumulations(loop, Dependence(survey))]
    strategies = _choose(found, deterministic)
    for shared, strategy in strategies.items():
        if strategy is Strategy.SERIAL:
            return [serial_task(in_order(stage, Conflict(Cause.PRODUCT, shared.buffer)))]
    return _Router(stage, loop, survey, strategies).tasks()


def _choose(found: Sequence[Shared], deterministic: bool) -> dict[Shared, Strategy]:
    sizes = {shared: Window(shared, Recomputer()).size for shared in found}
    known = {shared: size.value for shared, size in sizes.items() if isinstance(size, Const) and size.value}
    strategies = {shared: _for_many_elements(shared, deterministic) for shared in found}
    room = _MOST_COPIES_PER_THREAD
    for shared in sorted(known, key=known.__getitem__):
        has_atomics = strategies[shared] in (Strategy.EXACT_ATOMIC, Strategy.FLOAT_ATOMIC)
        if known[shared] <= (min(room, _LARGEST_REDUCED_SCATTER) if has_atomics else room):
            strategies[shared], room = Strategy.REDUCE, room - known[shared]
    return strategies


def _for_many_elements(shared: Shared, deterministic: bool) -> Strategy:
    if not shared.buffer.dtype.is_float or shared.operator in ("min", "max"):
        return Strategy.EXACT_ATOMIC
    if shared.data_dependent and not deterministic:
        return Strategy.FLOAT_ATOMIC
    return Strategy.ORDER_FREE if shared.operator == "add" else Strategy.SERIAL


def _position(window: Window, local: Sequence[Value]) -> Value:
    """Of an element of the window, in a flat copy of it."""
    b = window.b
    total: Value = const(0, I64)
    for index, extent in zip(local, window.shape, strict=True):
        total = b.op("add", b.op("mul", total, extent), b.cast(index, I64))
    return total


class _Router(Rewriter):
    """Copies the stage, sending each shared update where its strategy says."""

    def __init__(self, stage: Block, loop: Stmt, survey: Survey, strategies: dict[Shared, Strategy]) -> None:
        super().__init__()
        self.stage, self.parallel, self.strategies = stage, loop, strategies
        self.routes: dict[Stmt, Callable[[Sequence[Value], Value], object]] = {}
        self.reductions: list[Reduction] = []
        self.sums: list[Buffer] = []
        self.merges: list[Task] = []
        self.b.span = loop.span
        most = _MOST_BLOCKS_WITH_REDUCTIONS if Strategy.REDUCE in strategies.values() else _MOST_BLOCKS
        most = _MOST_BLOCKS_WITH_STACKS if has_growing_stack(stage) else most
        self.blocks, self.threads = grid(self.b, iterations(self.b, loop, survey), most)

    def tasks(self) -> list[Task]:
        for shared, strategy in self.strategies.items():
            route = {Strategy.REDUCE: self.reduce, Strategy.ORDER_FREE: self.sum_freely}.get(strategy, self.use_atomics)
            self.routes |= dict.fromkeys((site.stmt for site in shared.sites), route(shared))
        body = self.run(self.stage)
        notes = [f"{shared.buffer.name}: {strategy.value}" for shared, strategy in self.strategies.items()]
        body.stmts[-1].note = "\n".join([*self.parallel.note.splitlines(), *notes])
        own = Task(prune(body), self.blocks, self.threads, tuple(self.reductions), tuple(self.sums))
        return [own, *self.merges]

    def stmt(self, stmt: Stmt) -> None:
        if route := self.routes.get(stmt):
            route(self.all(stmt.indices), self[stmt.args[-1]])
        else:
            super().stmt(stmt)

    def use_atomics(self, shared: Shared) -> Callable[[Sequence[Value], Value], object]:
        return partial(self.b.atomic, shared.buffer, operator=shared.operator)

    def reduce(self, shared: Shared) -> Callable[[Sequence[Value], Value], object]:
        b, window = self.b, Window(shared, Recomputer(self.b))
        name, dtype = shared.buffer.name, shared.buffer.dtype
        own = Buffer(f"{name}.own", dtype, [window.size], Role.PER_LANE)
        partials = Buffer(f"{name}.partials", dtype, [self.blocks, window.size], Role.TEMPORARY)
        b.emit("allocate", (), buffer=own, attr=shared.operator)
        self.reductions.append(Reduction(own, partials, shared.operator))

        def total(b: Builder, position: Value) -> Value:
            return combine_rows(b, partials, lambda: Recomputer(b)[self.blocks], [position], shared.operator, "block")

        self.merges.append(_merge(shared, total))
        return lambda at, value: b.accumulate(own, [_position(window, window.local(at))], value, shared.operator)

    def sum_freely(self, shared: Shared) -> Callable[[Sequence[Value], Value], object]:
        b, window = self.b, Window(shared, Recomputer(self.b))
        sums = Buffer(f"{shared.buffer.name}.sums", shared.buffer.dtype, [window.size], Role.TEMPORARY)
        self.sums.append(sums)
        self.merges.append(_merge(shared, lambda b, position: b.load(sums, [position])))
        return lambda at, value: b.atomic(sums, [_position(window, window.local(at))], value, Operator.ADD)


def _merge(shared: Shared, total: Callable[[Builder, Value], Value]) -> Task:
    """Applies to each element of the window the total for its position."""
    b = Builder()
    b.span = shared.sites[0].stmt.span
    window = Window(shared, Recomputer(b))
    blocks, threads = grid(b, window.size, _MOST_BLOCKS)
    window.merge(b, lambda local: total(b, _position(window, local)))
    return Task(prune(b.finish()), blocks, threads if window.axes else 1)
