"""The loops that one chunk runs: serial ones around a loop over lanes, with each lane's own sums."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from adcc.ir.nodes import Const, Lanes, Stmt, Value
from adcc.ir.rewrite import Recomputer, Rewriter, nest_loops
from adcc.ir.survey import Site
from adcc.offload.privatise import LARGEST_PER_LANE_WINDOW, PerLane, Update, Window, row_box
from adcc.offload.schedule import Schedule
from adcc.offload.sharing import Shared
from adcc.offload.spaces import Ends
from adcc.offload.vectorise import static_trips

_FEWEST_VECTORS_IN_ROW = 3  # for lanes' copies of a window to pay for their clearing and summing


class ChunkLoops(Rewriter):
    """The loops of one chunk. `routes` replace the plain updates of shared accumulations."""

    def __init__(self, schedule: Schedule, copies: dict[Value, Value], routes: dict[Shared, Update]) -> None:
        super().__init__(schedule.b, dict(copies))
        self.schedule = schedule
        self.routes = routes
        self.updates: dict[Stmt, Update] = {}
        self.by_row: dict[object, tuple[Shared, list[Site]]] = {}

    def route(self, shared: Shared) -> Update:
        return self.routes.get(shared) or partial(self.b.accumulate, shared.buffer, operator=shared.operator)

    def build(self, bounds: Sequence[Ends]) -> None:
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

    def row(self, ends: Ends, *outer: Value) -> None:
        schedule, (*axes, index) = self.schedule, self.schedule.loop.body.params
        self.bind(axes, outer)
        per_lane = [(own, shared) for shared, sites in self.by_row.values() if (own := self.start_row(shared, sites))]
        if schedule.compaction:
            schedule.compaction.build(self, index, ends, schedule.width).note = schedule.loop.note
        else:
            self.lanes(ends, outer)
        for own, shared in per_lane:
            own.flush(self.route(shared))

    def lanes(self, ends: Ends, outer: Sequence[Value]) -> None:
        schedule, body = self.schedule, self.schedule.loop.body
        trips = static_trips(*schedule.bounds[-1])
        lanes = Lanes(schedule.width, schedule.width == 1 or (trips is not None and trips % schedule.width == 0))
        index = Value(ends[0].dtype, body.params[-1].name)
        loop = self.b.region("lanes", ends, [index], partial(self.inline, body, *outer), lanes)
        loop.note = "\n".join(
            [*schedule.loop.note.splitlines(), *[f"scalar: {schedule.why_scalar}"] * (schedule.width == 1)]
        )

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
