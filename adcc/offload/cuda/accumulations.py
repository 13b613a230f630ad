"""Maps a parallel loop to a grid, and picks how each accumulation that iterations share is carried out."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from adcc.ir.boxes import hull
from adcc.ir.builder import Builder
from adcc.ir.dependence import Dependence
from adcc.ir.effects import OBSERVABLE
from adcc.ir.nodes import Block, Buffer, Cause, Conflict, Const, Operator, Role, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.ranges import Ranges
from adcc.ir.rewrite import Recomputer, Rewriter
from adcc.ir.sequentialise import in_order
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Survey
from adcc.ir.types import I64
from adcc.offload.cuda import rows
from adcc.offload.cuda.tasks import Reduction, Task, grid, has_growing_stack, iterations, serial_task
from adcc.offload.privatise import Window, unless_untouched
from adcc.offload.sharing import Shared, shared_accumulations

_MOST_BLOCKS = 1 << 16
_MOST_BLOCKS_WITH_COPIES = 1024
_MOST_BLOCKS_WITH_STACKS = 256  # every thread keeps its stacks to the end of the launch
_MOST_COPIES_PER_THREAD = 256
_LARGEST_REDUCED_SCATTER = 16  # beyond this, atomics are cheaper wherever they are allowed
_SHARED_BYTES = 16 << 10  # of a block
_LEAST_UPDATES_IN_SHARED = 16  # iterations for each element


class Strategy(enum.Enum):
    REDUCE = "each thread has partial results, combined by warp, block and grid in a fixed order"
    EXACT_ATOMIC = "atomics, whose order cannot change this result"
    FLOAT_ATOMIC = "the index depends on data, so atomics are used, in no fixed order"
    IN_BLOCK = "atomics in each block's shared memory, and then one for each element that it changed"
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
    found = [
        replace(one, box=hull(ranges, one.sites), data_dependent=one.data_dependent or _has_ragged_index(survey, one))
        for one in shared_accumulations(loop, Dependence(survey))
    ]
    strategies = _choose(found, deterministic, iterations(Builder(), loop, survey))
    for shared, strategy in strategies.items():
        if strategy is Strategy.SERIAL:
            return [serial_task(in_order(stage, Conflict(Cause.PRODUCT, shared.buffer)))]
    return _Router(stage, loop, survey, strategies).tasks()


def _has_ragged_index(survey: Survey, shared: Shared) -> bool:
    """As `k` is in `for k in range(start[i], start[i + 1])`."""
    atoms = {atom for site in shared.sites for index in site.stmt.indices for atom in survey.form(index).terms}
    starts = [survey.counters[atom][0] for atom in atoms if atom in survey.counters]
    return any(survey.level(atom) and atom not in survey.counters for at in starts for atom in survey.form(at).terms)


def _choose(found: Sequence[Shared], deterministic: bool, count: Value | None) -> dict[Shared, Strategy]:
    sizes = {shared: Window(shared, Recomputer()).size for shared in found}
    known = {shared: size.value for shared, size in sizes.items() if isinstance(size, Const) and size.value}
    strategies = {shared: _for_many_elements(shared, deterministic) for shared in found}
    room, shared_bytes = _MOST_COPIES_PER_THREAD, _SHARED_BYTES
    for shared in sorted(known, key=known.__getitem__):
        has_atomics = strategies[shared] in (Strategy.EXACT_ATOMIC, Strategy.FLOAT_ATOMIC)
        if known[shared] <= (min(room, _LARGEST_REDUCED_SCATTER) if has_atomics else room):
            strategies[shared], room = Strategy.REDUCE, room - known[shared]
            continue
        size = known[shared] * max(shared.buffer.dtype.numpy.itemsize, 4)
        is_busy = not isinstance(count, Const) or count.value >= _LEAST_UPDATES_IN_SHARED * known[shared]
        if has_atomics and is_busy and size <= shared_bytes:
            strategies[shared], shared_bytes = Strategy.IN_BLOCK, shared_bytes - size
    return strategies


def _for_many_elements(shared: Shared, deterministic: bool) -> Strategy:
    if not shared.buffer.dtype.is_float or shared.operator in ("min", "max"):
        return Strategy.EXACT_ATOMIC
    if shared.data_dependent and not deterministic:
        return Strategy.FLOAT_ATOMIC
    return Strategy.ORDER_FREE if shared.operator == "add" else Strategy.SERIAL


def _position(window: Window, local: Sequence[Value]) -> Value:
    return rows.position(window.b, window.bounds(), local)


class _Router(Rewriter):
    """Copies the stage, sending each shared update where its strategy says."""

    def __init__(self, stage: Block, loop: Stmt, survey: Survey, strategies: dict[Shared, Strategy]) -> None:
        super().__init__()
        self.stage, self.parallel, self.strategies = stage, loop, strategies
        self.routes: dict[Stmt, Callable[[Sequence[Value], Value], object]] = {}
        self.reductions: list[Reduction] = []
        self.sums: list[Buffer] = []
        self.merges: list[Task] = []
        self.epilogue: list[Block] = []
        self.b.span = loop.span
        has_copies = not {Strategy.REDUCE, Strategy.IN_BLOCK}.isdisjoint(strategies.values())
        most = _MOST_BLOCKS_WITH_COPIES if has_copies else _MOST_BLOCKS
        most = _MOST_BLOCKS_WITH_STACKS if has_growing_stack(stage) else most
        # An empty loop still gets a block if a check before it may fail.
        least = any(stmt.op in OBSERVABLE for stmt in Block(stmts=stage.stmts[:-1]).walk())
        self.blocks, self.threads = grid(self.b, iterations(self.b, loop, survey), most, least)

    def tasks(self) -> list[Task]:
        routes = {Strategy.REDUCE: self.reduce, Strategy.IN_BLOCK: self.in_block, Strategy.ORDER_FREE: self.sum_freely}
        for shared, strategy in self.strategies.items():
            route = routes.get(strategy, self.use_atomics)
            self.routes |= dict.fromkeys((site.stmt for site in shared.sites), route(shared))
        body = self.run(self.stage)
        notes = [f"{shared.buffer.name}: {strategy.value}" for shared, strategy in self.strategies.items()]
        body.stmts[-1].note = "\n".join([*self.parallel.note.splitlines(), *notes])
        parts = tuple(self.reductions), tuple(self.sums), tuple(self.epilogue)
        return [Task(prune(body), self.blocks, self.threads, *parts), *self.merges]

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
        partials = Buffer(f"{name}.partials", dtype, [b.op("mul", self.blocks, window.size)], Role.TEMPORARY)
        b.emit("allocate", (), buffer=own, attr=shared.operator)
        self.reductions.append(Reduction(own, partials, shared.operator))
        merge = _merge(shared, partials, self.blocks)
        if self.blocks is const(1, I64):
            self.epilogue.append(merge)
        else:
            self.add_merge(merge)
        return lambda at, value: b.accumulate(own, [_position(window, window.local(at))], value, shared.operator)

    def in_block(self, shared: Shared) -> Callable[[Sequence[Value], Value], object]:
        b, window = self.b, Window(shared, Recomputer(self.b))
        copy = Buffer(f"{shared.buffer.name}.block", shared.buffer.dtype, [window.size], Role.PER_BLOCK)
        b.emit("allocate", (), buffer=copy, attr=shared.operator)
        self.epilogue.append(_merge(shared, copy, const(1, I64), is_atomic=True))
        return lambda at, value: b.atomic(copy, [_position(window, window.local(at))], value, shared.operator)

    def sum_freely(self, shared: Shared) -> Callable[[Sequence[Value], Value], object]:
        b, window = self.b, Window(shared, Recomputer(self.b))
        sums = Buffer(f"{shared.buffer.name}.sums", shared.buffer.dtype, [window.size], Role.TEMPORARY)
        self.sums.append(sums)
        self.add_merge(_merge(shared, sums, const(1, I64)))
        return lambda at, value: b.atomic(sums, [_position(window, window.local(at))], value, Operator.ADD)

    def add_merge(self, stage: Block) -> None:
        """It is launched only if the loop itself is."""
        b = Builder()
        blocks, threads = grid(b, iterations(b, stage.stmts[-1], Survey(stage)), _MOST_BLOCKS)
        self.merges.append(Task(stage, b.op("mul", blocks, b.op("min", Recomputer(b)[self.blocks], 1)), threads))


def _merge(shared: Shared, partials: Buffer, count: Value, *, is_atomic: bool = False) -> Block:
    """Applies to each element of the window its total over that many rows."""
    b = Builder()
    b.span = shared.sites[0].stmt.span
    window = Window(shared, Recomputer(b))
    apply = partial(b.atomic if is_atomic else b.accumulate, shared.buffer, operator=shared.operator)

    def use(total: Value, *local: Value) -> None:
        window.update(b, local, lambda: total, unless_untouched(b, shared, apply) if is_atomic else apply)

    rows.merge(b, {partials: use}, Recomputer(b)[count], window.bounds(), shared.operator)
    return prune(b.finish())
