"""Carries out a schedule: replaces a parallel loop with chunks for threads, serial loops, and a loop over lanes."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from adcc.ir.builder import Builder
from adcc.ir.nodes import Block, Const, Lanes, Stmt, Value, const
from adcc.ir.rewrite import Recomputer, Rewriter, nest_loops
from adcc.ir.stages import parallel_loop
from adcc.ir.survey import Site
from adcc.ir.types import I64
from adcc.offload.nests import reshape_nests
from adcc.offload.privatise import LARGEST_PER_LANE_WINDOW, PerChunk, PerLane, Update, Window, row_box
from adcc.offload.schedule import Schedule, Strategy, Tuning
from adcc.offload.sharing import Shared
from adcc.offload.vectorise import static_trips

_Bounds = Sequence[tuple[Value, Value]]
_FEWEST_VECTORS_IN_ROW = 3  # for lanes' copies of a window to pay for their clearing and summing


def partition(b: Builder, stage: Block, tuning: Tuning, *, shares_nothing: bool = False) -> None:
    """Appends the stage, with its parallel loop mapped to threads and lanes, to the builder's current block.

    With `shares_nothing`, the caller has proved that no two iterations update one element.
    """
    if shares_nothing or not parallel_loop(stage):
        return _partition(b, stage, tuning, shares_nothing)
    for nest in reshape_nests(b, stage, tuning.vector_bits):
        _partition(b, nest, tuning, False)
    return None


def _partition(b: Builder, stage: Block, tuning: Tuning, shares_nothing: bool) -> None:
    loop = parallel_loop(stage)
    copier = Rewriter(b)
    copier.block(Block(stmts=stage.stmts[: -1 if loop else None]))
    if loop is None:
        return
    b.span = loop.span
    schedule = Schedule(stage, loop, Recomputer(b, copier.copies), tuning, shares_nothing)
    whole = partial(_Nest(schedule, copier.copies, {}).build, schedule.bounds)
    threaded = partial(_threaded, schedule, copier.copies)
    if isinstance(schedule.chunks, Const) or not schedule.partials_are_cheap:
        b.branch(b.op("gt", schedule.chunks, 1), threaded, whole)
    else:
        threaded()


def _threaded(schedule: Schedule, copies: dict[Value, Value]) -> None:
    b = schedule.b
    partials = {
        shared: PerChunk(schedule.windows[shared], schedule.chunks) for shared in schedule.using(Strategy.PARTIALS)
    }

    def run(chunk: Value) -> None:
        routes: dict[Shared, Update] = {
            shared: partial(b.atomic, shared.buffer, operator=shared.operator)
            for shared in schedule.using(Strategy.ATOMIC)
        }
        for shared, own in partials.items():
            own.clear(chunk, partial(_vector_nest, b, schedule.tuning.vector_bits // max(shared.buffer.dtype.bits, 32)))
            routes[shared] = partial(own.update, chunk)
        _Nest(schedule, copies, routes).build(_chunk_bounds(schedule, chunk))

    def spawn(count: Value, body: Callable[[Value], None]) -> None:
        notes = [f"{shared.buffer.name}: {strategy.value}" for shared, strategy in schedule.strategies.items()]
        b.region("chunks", [count], [Value(I64, "chunk")], body).note = "\n".join(notes)

    def every_other(turn: Value) -> None:
        count = b.op("floordiv", b.op("sub", b.op("add", schedule.chunks, 1), turn), 2)
        spawn(count, lambda pair: run(b.op("add", b.op("mul", pair, 2), turn)))

    if schedule.using(Strategy.BANDS):
        b.loop(const(0, I64), const(2, I64), every_other, "turn")
    else:
        spawn(schedule.chunks, run)
    for own in partials.values():
        _partition(b, own.merge(), schedule.tuning, False)


def _chunk_bounds(schedule: Schedule, chunk: Value) -> _Bounds:
    b, bounds = schedule.b, list(schedule.bounds)
    start = bounds[schedule.axis][0]

    def edge(number: Value, name: str) -> Value:
        steps = b.op("mul", b.op("floordiv", b.op("mul", number, schedule.granules), schedule.chunks), schedule.granule)
        return b.read(
            b.variable(b.op("add", b.cast(b.op("min", steps, schedule.trips[schedule.axis]), start.dtype), start), name)
        )

    bounds[schedule.axis] = (edge(chunk, "first"), edge(b.op("add", chunk, 1), "last"))
    return bounds


def _vector_nest(b: Builder, width: int, bounds: _Bounds, body: Callable[..., None]) -> None:
    def row(*outer: Value) -> None:
        trips = static_trips(*bounds[-1])
        lanes = Lanes(width, trips is not None and trips % width == 0)
        b.region("lanes", bounds[-1], [Value(I64, "k")], partial(body, *outer), lanes)

    if bounds:
        nest_loops(b, bounds[:-1], ["k"] * len(bounds), row)
    else:
        body()


class _Nest(Rewriter):
    """The loops of one chunk. `routes` replace the plain updates of shared accumulations."""

    def __init__(self, schedule: Schedule, copies: dict[Value, Value], routes: dict[Shared, Update]) -> None:
        super().__init__(schedule.b, dict(copies))
        self.schedule = schedule
        self.routes = routes
        self.updates: dict[Stmt, Update] = {}
        self.by_row: dict[object, tuple[Shared, list[Site]]] = {}

    def route(self, shared: Shared) -> Update:
        return self.routes.get(shared) or partial(self.b.accumulate, shared.buffer, operator=shared.operator)

    def build(self, bounds: _Bounds) -> None:
        schedule, per_lane = self.schedule, dict[Shared, PerLane]()
        for shared, window in schedule.windows.items():
            is_small = isinstance(window.size, Const) and window.size.value <= LARGEST_PER_LANE_WINDOW
            for site in shared.sites:
                self.updates[site.stmt] = self.route(shared)
                if schedule.uniformity.varies(*site.stmt.indices) or (schedule.width == 1 and shared.data_dependent):
                    continue
                if site.loops[-1].op == "lanes":
                    continue
                if is_small:
                    per_lane[shared] = per_lane.get(shared) or PerLane(window)
                    self.updates[site.stmt] = per_lane[shared].update
                else:
                    self.by_row.setdefault((shared, self.place_in_row(site)), (shared, []))[1].append(site)
        names = [index.name for index in schedule.loop.body.params]
        nest_loops(self.b, bounds[:-1], names, partial(self.row, bounds[-1]))
        for shared, own in per_lane.items():
            own.flush(self.route(shared))

    def place_in_row(self, site: Site) -> object:
        """Equal for the accumulations that are one element, or one window, for the whole of a row."""
        survey, outer = self.schedule.survey, self.schedule.loop.body.params[:-1]
        forms = [survey.form(index) for index in site.stmt.indices]
        known = [form.only(lambda atom: survey.is_fixed(atom) or atom in outer) for form in forms]
        return tuple(form if form.terms == part.terms else (part,) for form, part in zip(forms, known, strict=True))

    def row(self, ends: tuple[Value, Value], *outer: Value) -> None:
        b, schedule, body = self.b, self.schedule, self.schedule.loop.body
        self.bind(body.params[:-1], outer)
        per_lane = [(own, shared) for shared, sites in self.by_row.values() if (own := self.start_row(shared, sites))]
        trips = static_trips(*schedule.bounds[-1])
        lanes = Lanes(schedule.width, schedule.width == 1 or (trips is not None and trips % schedule.width == 0))
        index = Value(ends[0].dtype, body.params[-1].name)
        loop = b.region("lanes", ends, [index], partial(self.inline, body, *outer), lanes)
        loop.note = "\n".join(
            [*schedule.loop.note.splitlines(), *[f"scalar: {schedule.why_scalar}"] * (schedule.width == 1)]
        )
        for own, shared in per_lane:
            own.flush(self.route(shared))

    def start_row(self, shared: Shared, sites: list[Site]) -> PerLane | None:
        schedule = self.schedule
        box = row_box(schedule.survey, sites, schedule.loop.body.params[:-1])
        trips = static_trips(*schedule.bounds[-1])
        is_short = trips is not None and trips < _FEWEST_VECTORS_IN_ROW * schedule.width
        if box is None or (is_short and any(axis.static_extent != 1 for axis in box)):
            return None
        own = PerLane(Window(replace(shared, sites=sites, box=box), Recomputer(self.b, self.copies)))
        self.updates.update(dict.fromkeys((site.stmt for site in sites), own.update))
        return own

    def stmt(self, stmt: Stmt) -> None:
        if update := self.updates.get(stmt):
            update(self.all(stmt.indices), self[stmt.args[-1]])
        else:
            super().stmt(stmt)
