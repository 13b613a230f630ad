"""Hands out the slots of `slot = atomic_add(count[c], n)` as index order would, without running in that order.

count       each iteration notes its counter and its amount
rank        each run of iterations adds those up in order, in a row of totals of its own
scan        for each counter, each run's total becomes the sum of those of the runs before it
the loop    slot = count[c] + that sum + the iteration's place in its run + what it has taken so far
commit      count[c] += the sum of all runs
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from adcc.ir.builder import Builder
from adcc.ir.iterations import rank
from adcc.ir.nodes import Apart, Block, Buffer, Const, Role, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Recomputer, Rewriter, Speculator, loop_bounds
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Site, Survey
from adcc.ir.types import I32, I64
from adcc.offload.cost import trip_count
from adcc.offload.inspection.caution import Cautious
from adcc.offload.inspection.flags import Flag
from adcc.offload.inspection.foresight import Foresight, quiet_prelude

_SHORTEST_RUN = 16
_MOST_ITERATIONS = 1 << 27  # each takes memory
_MOST_DISTINCT_STEP = 16  # that so many iterations can take without wrapping


def is_counter(sites: Sequence[Site]) -> bool:
    are_sums = all(site.stmt.op == "accumulate" and site.stmt.operator == "add" for site in sites)
    return are_sums and not sites[0].stmt.target.dtype.is_float


def counter(sites: Sequence[Site], foresight: Foresight, most_runs: int) -> Counter | None:
    """None if the updates cannot be foreseen, or if an iteration may use any number of counters."""
    survey = foresight.survey
    if not all(foresight.is_certain(site) and foresight.knows(*site.stmt.args) for site in sites):
        return None
    places = {tuple(map(survey.form, site.stmt.indices)) for site in sites}
    if len(places) == 1 and all(survey.level(index) <= 1 for site in sites for index in site.stmt.indices):
        columns = {site.stmt: 0 for site in sites}
    elif all(len(site.loops) == 1 for site in sites):
        columns = {site.stmt: number for number, site in enumerate(sites)}
    else:
        return None
    room = _most_iterations(sites[0].loops[0], survey)
    return None if room is None else Counter(foresight, columns, room, most_runs)


def _most_iterations(loop: Stmt, survey: Survey) -> Value | None:
    """As the host can tell it. A loop whose length is in memory is taken to stay within an axis that it indexes."""
    sizes = Speculator()
    b, lengths = sizes.b, []
    for index, start, stop in loop_bounds(loop):
        accesses = (site.stmt for sites in survey.accesses.values() for site in sites)
        axes = (n for stmt in accesses for i, n in zip(stmt.indices, stmt.target.shape, strict=True) if i is index)
        if survey.host_knows(start) and survey.host_knows(stop):
            lengths.append(trip_count(b, sizes[start], sizes[stop]))
        elif extent := next(axes, None):
            lengths.append(b.cast(extent, I64))
        else:
            return None
    most: Value = const(1, I64)
    for length in lengths:
        most = b.op("min", b.op("mul", most, b.op("min", length, _MOST_ITERATIONS)), _MOST_ITERATIONS)
    return most


class Counter:
    """Each iteration has an entry for each of the `columns`, which says which updates share one."""

    def __init__(self, foresight: Foresight, columns: dict[Stmt, int], room: Value, most_runs: int) -> None:
        self.foresight, self.stage, self.columns, self.room = foresight, foresight.stage, columns, room
        self.width = max(columns.values()) + 1
        self.buffer = buffer = next(iter(columns)).target
        used = [set(column) for column in zip(*(update.indices for update in columns), strict=True)]
        is_fixed = [len(column) == 1 and foresight.survey.from_launch(*column) for column in used]
        self.fixed = {axis: column.pop() for axis, column in enumerate(used) if is_fixed[axis]}
        self.axes = [axis for axis in range(len(used)) if not is_fixed[axis]]

        b = Builder()  # of what the host computes
        self.bins = b.reduce("mul", [b.cast(buffer.shape[axis], I64) for axis in self.axes], const(1, I64))
        affordable = b.op("floordiv", b.op("mul", room, max(most_runs // 16, 2)), b.op("max", self.bins, 1))
        runs = b.op("min", b.op("min", affordable, b.op("floordiv", room, _SHORTEST_RUN)), most_runs)
        self.runs = b.op("max", runs, 2)
        entries, totals = b.op("mul", room, self.width), b.op("mul", b.op("add", self.runs, 1), self.bins)
        is_narrow = len(self.axes) < 2 or (isinstance(self.bins, Const) and self.bins.value < 2**31)
        self.keys = Buffer(f"{buffer.name}.keys", I32 if is_narrow else I64, [entries], Role.TEMPORARY)
        self.slots = Buffer(f"{buffer.name}.slots", buffer.dtype, [entries], Role.TEMPORARY)
        self.totals = Buffer(f"{buffer.name}.totals", buffer.dtype, [totals], Role.TEMPORARY)
        self.length = b.op("max", b.op("floordiv", b.op("add", room, b.op("sub", self.runs, 1)), self.runs), 1)

    def fits(self, copier: Rewriter, iterations: Value, bins_per_iteration: int) -> Value:
        """Whether there is room for the iterations, and they are worth a visit to every counter."""
        b, sizes = copier.b, Recomputer(copier.b)
        is_dense = b.op("le", sizes[self.bins], b.op("mul", iterations, bins_per_iteration))
        return b.op(
            "and", b.op("le", iterations, sizes[self.room]), b.op("and", is_dense, b.op("gt", sizes[self.bins], 0))
        )

    def count(self, serial: Flag, failed: Flag) -> Block:
        def note(update: Stmt, copier: Rewriter) -> None:
            copier.b.emit("accumulate", copier.all(update.args), buffer=self.buffer, attr=update.attr)
            columns[copier.b.latest] = self.columns[update]

        columns: dict[Stmt | None, int] = {}
        sliced = self.foresight.sliced({update: partial(note, update) for update in self.columns})
        return _Tally(self, sliced, columns, failed).task(serial.is_clear, [self.keys, self.slots])

    def scan(self, serial: Flag) -> list[Block]:
        return [self._task(serial, self.runs, self._rank, "run"), self._task(serial, self.bins, self._scan, "counter")]

    def filled(self) -> Block:
        """The stage, with the slots looked up."""
        stage = prune(_Filler(self).run(self.stage))
        if (loop := parallel_loop(stage)) and (apart := (*loop.apart.buffers, *self._only_at_slots())):
            loop.attr = Apart(apart)
        return stage

    def _only_at_slots(self) -> Iterator[Buffer]:
        """Those that are read and written only at slots, if no two iterations can get the same one."""
        survey, steps = self.foresight.survey, [update.args[-1] for update in self.columns]
        sizes = [step.value for step in steps if isinstance(step, Const) and step.value > 0]
        if len(sizes) < len(steps) or sum(sizes) > _MOST_DISTINCT_STEP or self.buffer.dtype.bits < 32:
            return
        if any(len(survey.sites[update].loops) > 1 for update in self.columns):
            return
        taken = [
            [survey.form(value) for value in (update.result, *(update.indices[axis] for axis in self.axes))]
            for update in self.columns
            if update.results
        ]

        def layout(access: Stmt) -> tuple[int, ...]:
            """The axes that have the slot and its counter's indices."""
            forms = [survey.form(index) for index in access.indices]
            found = (tuple(map(forms.index, parts)) for parts in taken if all(part in forms for part in parts))
            return next(found, ()) if access.op != "accumulate" else ()

        for buffer, sites in survey.accesses.items():
            layouts = {layout(site.stmt) for site in sites if site.loops}
            if len(layouts) == 1 and () not in layouts:
                yield buffer

    def commit(self, serial: Flag) -> Block:
        def add(copier: Rewriter, key: Value) -> None:
            b, sizes = copier.b, Recomputer(copier.b)
            total = b.load(self.totals, [self.place(b, sizes[self.runs], key)])
            indices = {axis: Speculator(b)[index] for axis, index in self.fixed.items()}
            for axis in reversed(self.axes[1:]):
                extent = b.op("max", b.cast(self.buffer.shape[axis], I64), 1)
                indices[axis], key = b.op("mod", key, extent), b.op("floordiv", key, extent)
            at = [indices.get(axis, key) for axis in range(len(self.buffer.shape))]
            b.branch(
                b.op("ne", total, 0), lambda: b.store(self.buffer, at, b.op("add", b.load(self.buffer, at), total))
            )

        return self._task(serial, self.bins, add, "counter")

    def key(self, b: Builder, indices: Sequence[Value]) -> Value:
        key: Value = const(0, self.keys.dtype)
        for axis in self.axes:
            extent = b.cast(self.buffer.shape[axis], key.dtype)
            key = b.op("add", b.op("mul", key, extent), b.cast(indices[axis], key.dtype))
        return key

    def place(self, b: Builder, run: Value, key: Value) -> Value:
        return b.op("add", b.op("mul", run, Recomputer(b)[self.bins]), b.cast(key, I64))

    def entry(self, b: Builder, iteration: Value, column: int) -> list[Value]:
        return [b.op("add", b.op("mul", iteration, self.width), column)]

    def _task(self, serial: Flag, count: Value, body: Callable[[Rewriter, Value], None], name: str) -> Block:
        copier = Rewriter()
        b, loop = copier.b, self.stage.stmts[-1]
        quiet_prelude(copier, self.stage)
        b.span = loop.span
        runs, bounds = serial.is_clear(copier), [(const(0, I64), Recomputer(b)[count])]
        task = b.parallel(bounds, lambda index: b.branch(runs, partial(body, copier, index)), [name])
        task.attr = Apart((self.slots, self.totals, self.buffer))
        return prune(b.finish())

    def _rank(self, copier: Rewriter, run: Value) -> None:
        b, sizes, zero = copier.b, Recomputer(copier.b), const(0, self.totals.dtype)
        trips = [trip_count(b, *ends) for ends in copier.bounds(self.stage.stmts[-1])]
        iterations, length = b.reduce("mul", trips, const(1, I64)), sizes[self.length]

        def visit(iteration: Value) -> None:
            for entry in (self.entry(b, iteration, column) for column in range(self.width)):
                at = [self.place(b, run, b.load(self.keys, entry) if self.axes else const(0))]
                total = b.load(self.totals, at)
                b.store(self.totals, at, b.op("add", total, b.load(self.slots, entry)))
                b.store(self.slots, entry, total)

        def trip(step: Value) -> None:
            iteration = b.op("add", b.op("mul", run, length), step)
            b.branch(b.op("lt", iteration, iterations), partial(visit, iteration))

        b.loop(const(0, I64), sizes[self.bins], lambda key: b.store(self.totals, [self.place(b, run, key)], zero))
        b.loop(const(0, I64), length, trip)

    def _scan(self, copier: Rewriter, key: Value) -> None:
        b, runs = copier.b, Recomputer(copier.b)[self.runs]
        before = b.variable(const(0, self.totals.dtype), "before")

        def trip(run: Value) -> None:
            at = [self.place(b, run, key)]
            own = b.load(self.totals, at)
            b.store(self.totals, at, b.read(before))
            b.write(before, b.op("add", b.read(before), own))

        b.loop(const(0, I64), runs, trip, "run")
        b.store(self.totals, [self.place(b, runs, key)], b.read(before))


def _number(copier: Rewriter, loop: Stmt) -> Value:
    """Of the iteration, from 0."""
    b = copier.b
    return b.op("sub", b.cast(rank(b, copier.bounds(loop), copier.all(loop.body.params)), I64), 1)


class _Tally(Cautious):
    def __init__(self, counter: Counter, sliced: Block, columns: dict[Stmt | None, int], failed: Flag) -> None:
        super().__init__(sliced)
        self.counter, self.columns, self.failed = counter, columns, failed

    def iteration(self, indices: Sequence[Value]) -> None:
        b, counter = self.b, self.counter
        self.keys = [b.variable(const(0, counter.keys.dtype), "key") for _ in range(counter.width)]
        self.amounts = [b.variable(const(0, counter.slots.dtype), "amount") for _ in range(counter.width)]
        super().iteration(indices)
        for column, (key, amount) in enumerate(zip(self.keys, self.amounts, strict=True)):
            entry = counter.entry(b, _number(self, self.outer), column)
            if counter.axes:
                b.store(counter.keys, entry, b.read(key))
            b.store(counter.slots, entry, b.read(amount))
        b.branch(b.op("not", self.is_sound), partial(self.failed.set, b))

    def stmt(self, stmt: Stmt) -> None:
        if stmt not in self.columns:
            return super().stmt(stmt)
        b, amount = self.b, self.amounts[self.columns[stmt]]
        self.can_reach(stmt)
        b.write(self.keys[self.columns[stmt]], self.counter.key(b, self.all(stmt.indices)))
        return b.write(amount, b.op("add", b.read(amount), self[stmt.args[-1]]))


class _Filler(Rewriter):
    def __init__(self, counter: Counter) -> None:
        super().__init__()
        self.counter, self.outer = counter, counter.stage.stmts[-1]

    def block(self, block: Block) -> None:
        if block is self.outer.body:
            zero = const(0, self.counter.slots.dtype)
            self.taken = [self.b.variable(zero, "taken") for _ in range(self.counter.width)]
        super().block(block)

    def stmt(self, stmt: Stmt) -> None:
        b, counter = self.b, self.counter
        if stmt not in counter.columns:
            return super().stmt(stmt)
        indices, column, number = self.all(stmt.indices), counter.columns[stmt], _number(self, self.outer)
        run = b.op("floordiv", number, Recomputer(b)[counter.length])
        parts = [
            b.load(counter.buffer, indices),
            b.load(counter.totals, [counter.place(b, run, counter.key(b, indices))]),
            b.load(counter.slots, counter.entry(b, number, column)),
            b.read(self.taken[column]),
        ]
        self.bind(stmt.results, [b.reduce("add", parts, parts[0])] * len(stmt.results))
        return b.write(self.taken[column], b.op("add", parts[-1], self[stmt.args[-1]]))
