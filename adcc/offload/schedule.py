"""Decides how a parallel loop is cut into chunks, and how its shared accumulations are carried out.

Chunks depend on the problem alone, never on the number of threads, so neither do the results.
"""

import enum
import math
from functools import cached_property

from adcc.ir.nodes import FALSE, Block, Const, Stmt, Value, const
from adcc.ir.rewrite import Recomputer
from adcc.ir.types import I64
from adcc.offload.compaction import find_compaction
from adcc.offload.cost import trip_count, work
from adcc.offload.privatise import Window
from adcc.offload.sharing import Shared, shared_accumulations
from adcc.offload.spaces import Space
from adcc.offload.touched import BoxFinder, Lookahead, Touched
from adcc.offload.tuning import Tuning
from adcc.offload.uniformity import Uniformity
from adcc.offload.vectorise import choose_width, register_lanes, static_trips

_FEWEST_BANDS = 8
_WIDEST_BAND = 16
FEW_CHUNKS = 16
# For each element of the chunks' copies: with few chunks, and with more, which only a larger machine gains from.
WORK_PER_ELEMENT = (12, 384)
MOST_COPIED = 2**30  # elements, so that an i32 can index the copies
_MANY_CHUNKS, _MOST_CHUNKS = 64, 256
_LONG_CHUNK = 8  # times the usual work, which chunks have beyond the many


class Strategy(enum.Enum):
    DIRECT = "plain updates, since no two chunks share an element"
    BANDS = "nearby iterations share elements, so even and odd chunks take turns"
    PARTIALS = "each chunk has partial results of its own, combined in order"
    TOUCHED = "each chunk has partial results for the box that it touches, combined in order"
    ATOMIC = "the index depends on data, so atomics are used, in no fixed order"


class Schedule:
    """Builds, before the loop, the values that the decisions depend on."""

    def __init__(self, stage: Block, loop: Stmt, fixed: Recomputer, tuning: Tuning, shares_nothing: bool) -> None:
        b = self.b = fixed.b
        self.loop, self.tuning = loop, tuning
        self.space = Space(stage)
        self.survey = self.space.survey
        self.uniformity = Uniformity(loop.body, loop.body.params[-1])
        self.width, self.why_scalar = choose_width(loop, self.uniformity, tuning.vector_bits)
        self.compaction = find_compaction(loop.body, self.uniformity) if self.width > 1 else None
        if self.compaction:
            self.width = min(self.width, register_lanes(loop, tuning.vector_bits))
        self.bounds = fixed.bounds(loop)
        self.trips = [trip_count(b, *ends) for ends in self.bounds]
        self.iterations = b.reduce("mul", self.trips, const(1, I64))
        each = work(b, loop.body, lambda value: fixed[value] if self.survey.is_fixed(value) else None)
        self.work = b.op("mul", self.iterations, b.op("mul", each, 4 if self.width == 1 else 1))
        self.chunks = self._shares(tuning.chunk_work, _MANY_CHUNKS, _LONG_CHUNK * tuning.chunk_work)
        self.is_small = isinstance(self.chunks, Const) and self.chunks.value < 2
        self.is_tiny = self.is_small and isinstance(self.iterations, Const) and self.iterations.value < 4 * self.width

        self.axis = self._axis_to_cut()
        found = [] if self.is_tiny or shares_nothing else shared_accumulations(loop, self.space.dependence)
        self.windows = {shared: Window(shared, fixed) for shared in found}
        self.scatters: dict[Shared, Touched] = {}
        self.strategies = {shared: self._strategy(shared) for shared in self.windows}
        self.granule = self._granule()
        self.granules = b.op("floordiv", b.op("add", self.trips[self.axis], self.granule - 1), self.granule)
        # What would do if the scatters touched little, and what will do if they touch all that they may.
        self.most_chunks = self._settle_chunks(self.using(Strategy.PARTIALS))
        self.chunks = self._settle_chunks([*self.using(Strategy.PARTIALS), *self.scatters])

    @cached_property
    def lookahead(self) -> Lookahead:
        return Lookahead(self.space)

    def using(self, strategy: Strategy) -> list[Shared]:
        return [shared for shared, chosen in self.strategies.items() if chosen is strategy]

    @property
    def partials_are_cheap(self) -> bool:
        """Whether partial results cost little even when the loop turns out to be a single chunk."""
        return not self.scatters and all(map(self._is_small, self.using(Strategy.PARTIALS)))

    def repays(self, finder: BoxFinder) -> Value:
        """Whether whole copies would cost much beside the loop's own work, and beside a look at its indices."""
        b = self.b
        size = b.op("min", b.reduce("add", [scatter.window.size for scatter in finder.scatters], const(0, I64)), 2**40)
        is_cheap = b.op("lt", b.op("mul", self.iterations, finder.cost), b.op("mul", size, 2 * FEW_CHUNKS))
        return b.op("and", is_cheap, b.op("lt", self.work, b.op("mul", size, 2 * WORK_PER_ELEMENT[0] * FEW_CHUNKS)))

    def _steps(self, axis: int) -> float:
        """How many pieces the axis can be cut into."""
        trips = static_trips(*self.bounds[axis])
        return math.inf if trips is None else trips / (self.width if axis == len(self.bounds) - 1 else 1)

    def _axis_to_cut(self) -> int:
        axes = range(len(self.bounds))
        return next((axis for axis in axes if self._steps(axis) >= 16), max(axes, key=self._steps))

    def _strategy(self, shared: Shared) -> Strategy:
        reach = shared.reach[self.axis]
        if reach == 0 or self.is_small:
            return Strategy.DIRECT
        trips = static_trips(*self.bounds[self.axis])
        if reach <= _WIDEST_BAND and (trips is None or trips >= _FEWEST_BANDS * reach):
            return Strategy.BANDS
        if shared.data_dependent and shared.operator == "add" and not self.tuning.deterministic:
            return Strategy.ATOMIC
        if self._is_small(shared):
            return Strategy.PARTIALS
        scatter = Touched(self.windows[shared], self.lookahead)
        differs_by_chunk = scatter.moves_with(self.loop.body.params[self.axis])
        if not differs_by_chunk or self.repays(BoxFinder(self.lookahead, [scatter])) is FALSE:
            return Strategy.PARTIALS
        self.scatters[shared] = scatter
        return Strategy.TOUCHED

    def _is_small(self, shared: Shared) -> bool:
        size = self.windows[shared].size
        return isinstance(size, Const) and size.value < self.tuning.large_window

    def _granule(self) -> int:
        """Chunks start at multiples of this along the axis that is cut."""
        reach = max([1, *(int(shared.reach[self.axis]) for shared in self.using(Strategy.BANDS))])
        unit = self.width if self.axis == len(self.bounds) - 1 else 1
        return -(-reach // unit) * unit

    def _shares(self, each: Value | int, most: int, beyond: Value | int) -> Value:
        """How many shares of `each` the work has; or, past `most` of them, of `beyond`."""
        b = self.b
        few, many = (b.op("floordiv", self.work, share) for share in (each, beyond))
        return b.op("max", b.op("min", few, most), b.op("min", many, _MOST_CHUNKS))

    def _settle_chunks(self, copied: list[Shared]) -> Value:
        b, chunks = self.b, self.chunks
        if copied:
            size = b.op("max", b.reduce("add", (self.windows[shared].size for shared in copied), const(0, I64)), 1)
            few, many = (b.op("mul", size, factor) for factor in WORK_PER_ELEMENT)
            chunks = b.op("min", chunks, self._shares(few, FEW_CHUNKS, many))
            beyond_many = b.op("floordiv", self.work, b.op("mul", many, _LONG_CHUNK))
            chunks = b.op("min", chunks, b.op("max", beyond_many, _MANY_CHUNKS))
            chunks = b.op("min", chunks, b.op("floordiv", const(MOST_COPIED, I64), size))
        if not self.scatters:
            return b.op("max", b.op("min", self._power_of_two(chunks), self.granules), 1)
        return self._power_of_two(b.op("min", chunks, self.granules))

    def _power_of_two(self, count: Value) -> Value:
        """It divides evenly among the usual numbers of threads, and lets neighbouring chunks be joined."""
        b = self.b
        return b.op("shl", const(1, I64), b.op("sub", 63, b.op("clz", b.op("max", count, 1))))
