"""Gives sums tasks of their own, with threads enough to fill a GPU, a fixed order and no atomics.

    parallel for i:                    parallel for i: held[i] = f(i)
      g = f(i)                         parallel for chunk, j: rows[chunk, j] = sum of held[i] * w[i, j] in the chunk
      for j:                    ==>    parallel for j: x[j] += sum of rows[:, j]
        x[j] += g * w[i, j]

A sum that a long inner loop carries is cut into chunks too, by a task that runs first. A nest whose trips are all
independent becomes one parallel loop.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

from adcc.ir.builder import Builder
from adcc.ir.effects import OBSERVABLE, STACK_ACCESSES
from adcc.ir.nodes import FALSE, TRUE, Apart, Block, Buffer, Role, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Recomputer, Rewriter, loop_initials, nest_loops
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Site
from adcc.ir.types import I64
from adcc.offload.bounds import in_bounds
from adcc.offload.cost import trip_count
from adcc.offload.cuda import rows
from adcc.offload.cuda.terms import Nest, Trip
from adcc.offload.inner_lanes import decisive_values, only_sums
from adcc.offload.nests import alone, collapse
from adcc.offload.privatise import is_touched
from adcc.offload.sharing import shared_accumulations
from adcc.offload.spaces import Ends, Space

OWN_TASK, CUT = "a sum in a task of its own", "a long sum, in chunks"
_ENOUGH_THREADS = 1 << 17
_FEW_THREADS = 1 << 15
_LEAST_WORK = 1 << 12  # trips; with fewer, one more launch costs more than it saves
_LONG_LOOP = 32
_FEWEST_TERMS = 8
_FEW_ELEMENTS = 16  # each thread can hold a copy of so many
_MOST_CHUNKS = 2048
_MOST_TASKS = 8


class _Group(NamedTuple):
    """Accumulations in the same loops, whose elements the `free` counters name."""

    loops: tuple[Stmt, ...]
    free: tuple[Value, ...]
    summed: tuple[Value, ...]


def separate_sums(stage: Block) -> list[Block]:
    loop = parallel_loop(stage)
    if loop is None or loop.attr is not None:
        return [stage]
    nest, moved, after = Nest(stage), set[Stmt](), list[Block]()
    if not all(map(nest.has_hull, nest.axes)):
        return [stage]
    for group, sites in list(_groups(nest).items())[:_MOST_TASKS]:
        if tasks := _Summer(nest, group, [site.stmt for site in sites]).tasks():
            moved.update(site.stmt for site in sites)
            after += tasks
    cut = {loop: found for loop in _long_sums(nest) if (found := _Cut.of(nest, loop))}
    if moved or cut:
        stage = prune(_Remainder(nest, moved, cut).run(stage))
    temporaries = Apart((*nest.held, *(buffer for one in cut.values() for buffer in one.partials)))
    return [*(one.task for one in cut.values()), *_widened(stage, temporaries), *after]


def _groups(nest: Nest) -> dict[_Group, list[Site]]:
    groups, is_narrow = defaultdict(list), nest.volume(nest.axes) < _FEW_THREADS
    for site in (site for sites in nest.survey.accesses.values() for site in sites):
        update, counters = site.stmt, nest.counters(site)
        if update.op != "accumulate" or update.operator != "add" or update.results or not update.target.dtype.is_float:
            continue
        leaves = {leaf for index in update.indices for leaf in nest.leaves(index)}
        if any(loop.op == "while" for loop in site.loops) or not leaves <= set(counters) or not site.loops:
            continue
        free, summed = (tuple([k for k in counters if (k in leaves) is wanted]) for wanted in (True, False))
        is_shared = not leaves >= set(nest.axes) and nest.volume(free) > _FEW_ELEMENTS
        lacks_threads = is_narrow and nest.volume(counters[len(nest.axes) :]) >= _LONG_LOOP
        is_worthwhile = (is_shared and nest.volume(summed) >= _FEWEST_TERMS) or lacks_threads
        is_large = nest.volume(counters) >= _LEAST_WORK
        if is_worthwhile and is_large and all(map(nest.has_hull, counters)) and nest.is_isolated(site):
            groups[_Group(site.loops, free, summed)].append(site)
    return groups


def _chunks(b: Builder, elements: Value, trips: Value) -> Value:
    """They depend on the problem's size alone, so the bits do too."""
    wanted = b.op("truncdiv", _ENOUGH_THREADS, b.op("max", elements, 1))
    wanted = b.op("select", b.op("lt", elements, _FEW_THREADS), wanted, 1)
    return b.op("max", b.op("min", b.op("min", wanted, _MOST_CHUNKS), b.op("truncdiv", trips, _FEWEST_TERMS)), 1)


def _part(b: Builder, ends: Ends, chunk: Value, chunks: Value) -> Ends:
    trips, start = trip_count(b, *ends), b.cast(ends[0], I64)
    length = b.op("truncdiv", b.op("add", trips, b.op("sub", chunks, 1)), chunks)
    low, high = (b.op("min", b.op("mul", k, length), trips) for k in (chunk, b.op("add", chunk, 1)))
    return b.cast(b.op("add", start, low), ends[0].dtype), b.cast(b.op("add", start, high), ends[0].dtype)


def _only_if(b: Builder, condition: Value, bounds: Sequence[Ends]) -> list[Ends]:
    (start, stop), *rest = bounds
    return [(start, b.op("select", condition, stop, start)), *rest]


def _rows_for(name: str, like: Value, chunks: Value, bounds: Sequence[Ends], b: Builder) -> Buffer:
    size = b.op("select", b.op("gt", chunks, 1), b.op("mul", chunks, rows.volume(b, bounds)), 0)
    return Buffer(f"{name}.rows", like.dtype, [size], Role.TEMPORARY)


class _Summer:
    """A thread adds up one chunk of the longest summed loop, for one element of each update."""

    def __init__(self, nest: Nest, group: _Group, updates: Sequence[Stmt]) -> None:
        self.nest, self.loops, self.updates = nest, group.loops, updates
        # A few elements are left to the reduction by warp, block and grid, which takes any number of threads.
        self.is_reduced = nest.volume(group.free) <= _FEW_ELEMENTS
        self.free = list(dict.fromkeys([*(nest.axes if self.is_reduced else ()), *group.free]))
        self.summed = sorted((k for k in group.summed if k not in self.free), key=lambda k: -nest.trips(k))
        self.note = f"{', '.join(dict.fromkeys(update.target.name for update in updates))}: {OWN_TASK}"
        b = Builder()
        chunks, bounds = self.chunks(b), nest.hulls(b, self.free)
        self.partials = [_rows_for(one.target.name, one.args[-1], chunks, bounds, b) for one in updates]
        self.has_rows = FALSE if self.is_reduced else b.op("gt", chunks, 1)

    def tasks(self) -> list[Block] | None:
        """If the arguments decide whether there are rows, the tasks of the other case have no iterations."""
        builders = [partial(self.add_up, in_rows=False)] * (self.has_rows is not TRUE)
        builders += [partial(self.add_up, in_rows=True), partial(self.merge)] * (self.has_rows is not FALSE)
        tasks = [self.nest.task(build, self.note) for build in builders]
        return None if None in tasks else [task for task in tasks if task]

    def chunks(self, b: Builder) -> Value:
        trips = rows.volume(b, self.nest.hulls(b, self.summed[:1]))
        return _chunks(b, rows.volume(b, self.nest.hulls(b, self.free)), trips)

    def add_up(self, outer: Recomputer, *, in_rows: bool) -> Stmt:
        b, chunks = outer.b, self.chunks(outer.b)
        free, summed = self.nest.hulls(b, self.free), self.nest.hulls(b, self.summed)

        def element(*indices: Value) -> None:
            chunk, at = indices[0] if len(indices) > len(free) else const(0, I64), indices[-len(free) :]
            totals = {update: b.variable(const(0, update.target.dtype), "total") for update in self.updates}

            def term(*rest: Value) -> None:
                def add(update: Stmt) -> None:
                    b.write(totals[update], b.op("add", b.read(totals[update]), trip[update.args[-1]]))

                trip = Trip(self.nest, outer, self.loops, follows=True)
                trip.instead = dict.fromkeys(self.updates, add)
                trip.bind([*self.free, *self.summed], [*at, *rest])
                trip.block(self.nest.loop.body)

            own = [_part(b, summed[0], chunk, chunks), *summed[1:]] if summed and len(indices) > len(free) else summed
            nest_loops(b, own, [k.name for k in self.summed], term)
            for update, partials in zip(self.updates, self.partials, strict=True):
                if in_rows:
                    place = rows.position(b, [(const(0, I64), chunks), *free], indices)
                    b.store(partials, [place], b.read(totals[update]))
                else:
                    self.apply(outer, update, b.read(totals[update]), *at)

        names = [k.name for k in self.free]
        if not (in_rows or self.is_reduced):
            return b.parallel(_only_if(b, b.op("eq", chunks, 1), free), element, names)
        runs = b.op("gt", chunks, 1) if in_rows else TRUE
        return b.parallel(_only_if(b, runs, [(const(0, I64), chunks), *free]), element, ["chunk", *names])

    def merge(self, outer: Recomputer) -> Stmt:
        b, chunks = outer.b, self.chunks(outer.b)
        free = _only_if(b, b.op("gt", chunks, 1), self.nest.hulls(b, self.free))
        appliers = [partial(self.apply, outer, update) for update in self.updates]
        return rows.merge(b, dict(zip(self.partials, appliers, strict=True)), chunks, free, "add")

    def apply(self, outer: Recomputer, update: Stmt, total: Value, *at: Value) -> None:
        """There may have been no term, and so no check of the index."""
        b, copier = outer.b, Recomputer(outer.b, outer.copies | dict(zip(self.free, at, strict=True)))
        b.span, indices = update.span, [copier[index] for index in update.indices]
        is_safe = b.op("and", in_bounds(b, update.target, indices), is_touched(b, total, "add"))
        b.branch(is_safe, lambda: b.accumulate(update.target, indices, total))


def _long_sums(nest: Nest) -> Iterator[Stmt]:
    if nest.volume(nest.axes) >= _FEW_THREADS:
        return
    loops = [site.stmt for site in nest.survey.sites.values() if site.stmt.op == "for" and site.loops == (nest.loop,)]
    for loop in [loop for loop in loops if loop.results][:_MOST_TASKS]:
        counter = loop.body.params[0]
        is_long = nest.trips(counter) >= _LONG_LOOP and nest.volume([*nest.axes, counter]) >= _LEAST_WORK
        if is_long and nest.has_hull(counter) and only_sums(loop, decisive_values(nest.loop.body)):
            yield loop


class _Cut:
    """Of a loop that only carries sums. Its `task` leaves each chunk's totals in `partials`, if there are several."""

    task: Block

    def __init__(self, nest: Nest, loop: Stmt) -> None:
        self.nest, self.loop, b = nest, loop, Builder()
        chunks, bounds = self.chunks(b), nest.hulls(b, nest.axes)
        self.partials = [_rows_for(result.name or "total", result, chunks, bounds, b) for result in loop.results]
        self.is_possible = b.op("gt", chunks, 1) is not FALSE

    @classmethod
    def of(cls, nest: Nest, loop: Stmt) -> _Cut | None:
        cut = cls(nest, loop)
        if not cut.is_possible or (task := nest.task(cut.add_up, CUT, checks=True)) is None:
            return None
        cut.task = task
        return cut

    def chunks(self, b: Builder) -> Value:
        trips = rows.volume(b, self.nest.hulls(b, self.loop.body.params[:1]))
        most = b.op("min", trips, _LONG_LOOP * _LONG_LOOP)  # one thread adds the rows up
        return _chunks(b, rows.volume(b, self.nest.hulls(b, self.nest.axes)), most)

    def add_up(self, outer: Recomputer) -> Stmt:
        b, nest, chunks = outer.b, self.nest, self.chunks(outer.b)
        bounds = [(const(0, I64), chunks), *nest.hulls(b, nest.axes)]

        def iteration(chunk: Value, *at: Value) -> None:
            def own_part(loop: Stmt) -> None:
                totals = [b.variable(const(0, result.dtype), result.name) for result in loop.results]

                def one(index: Value) -> None:
                    trip.assign(totals, trip.inline(loop.body, index, *map(b.read, totals)))

                start, stop = _part(b, (trip[loop.args[0]], trip[loop.args[1]]), chunk, chunks)
                b.loop(start, stop, one, loop.body.params[0].name)
                for partials, total in zip(self.partials, totals, strict=True):
                    b.store(partials, [rows.position(b, bounds, [chunk, *at])], b.read(total))
                trip.without(loop.results)
                trip.is_done = True

            trip = Trip(nest, outer, (nest.loop, self.loop), follows=False)
            trip.instead[self.loop] = own_part
            trip.inline(nest.loop.body, *at)

        return b.parallel(
            _only_if(b, b.op("gt", chunks, 1), bounds), iteration, ["chunk", *(k.name for k in nest.axes)]
        )

    def finish(self, copier: Rewriter) -> None:
        b, nest, loop = copier.b, self.nest, self.loop
        chunks, bounds = self.chunks(b), nest.hulls(b, nest.axes)
        totals = [b.variable(const(0, result.dtype), result.name) for result in loop.results]

        def from_rows() -> None:
            copier.copy_loop(loop)  # for its effects
            first, size = rows.position(b, bounds, copier.all(nest.axes)), rows.volume(b, bounds)
            for total, start, partials in zip(totals, copier.all(loop_initials(loop)), self.partials, strict=True):
                b.write(total, b.op("add", start, rows.combine(b, partials, chunks, first, size, "add")))

        def whole() -> None:
            copier.copy_loop(loop)
            copier.assign(totals, copier.all(loop.results))

        b.branch(b.op("gt", chunks, 1), from_rows, whole)
        copier.bind(loop.results, map(b.read, totals))


class _Remainder(Rewriter):
    def __init__(self, nest: Nest, moved: set[Stmt], cut: dict[Stmt, _Cut]) -> None:
        super().__init__()
        self.nest, self.moved, self.cut = nest, moved, cut
        self.held = {value: buffer for buffer, value in nest.held.items()}

    def stmt(self, stmt: Stmt) -> None:
        if stmt in self.cut:
            self.cut[stmt].finish(self)
        elif stmt not in self.moved:
            super().stmt(stmt)
        for value in filter(self.held.__contains__, stmt.results):
            self.b.store(self.held[value], self.nest.place_of(value, self), self[value])


def _widened(stage: Block, temporaries: Apart) -> list[Block]:
    """With the inner loops as axes for as long as threads are few, and no sum comes to be shared."""
    if not parallel_loop(stage):  # only what came before it is left
        return [stage] if any(stmt.op in OBSERVABLE for stmt in stage.walk()) else []
    stage.stmts[-1].attr = temporaries if temporaries.buffers else None
    b = Builder()
    first = space = Space(alone(b, stage))
    while space.volume(space.axes) < _FEW_THREADS and _ends_in_long_loop(space):
        wider = collapse(b, space)
        if wider is None or _shared_sites(wider) > _shared_sites(space):
            break
        space = wider
    return [stage if space is first else prune(Block(stmts=[*b.finish().stmts, space.loop]))]


def _ends_in_long_loop(space: Space) -> bool:
    inner = space.loop.body.stmts[-1]
    if inner.op != "for" or any(stmt.op in STACK_ACCESSES for stmt in space.loop.body.walk()):
        return False
    counter = inner.body.params[0]
    return space.trips(counter) >= _LONG_LOOP and space.volume([*space.axes, counter]) >= _LEAST_WORK


def _shared_sites(space: Space) -> int:
    return sum(len(shared.sites) for shared in shared_accumulations(space.loop, space.dependence))
