"""Decides how a parallel loop is cut into chunks, and how its shared accumulations are carried out.

Chunks depend on the problem's size alone, never on the number of threads, so neither do the results.
"""

import enum
import math
from dataclasses import dataclass

from adcc.ir.dependence import Dependence
from adcc.ir.nodes import Block, Const, Stmt, Value, const
from adcc.ir.rewrite import Recomputer
from adcc.ir.survey import Survey
from adcc.ir.types import I64
from adcc.offload.cost import trip_count, work
from adcc.offload.privatise import Window
from adcc.offload.segments import Segments
from adcc.offload.sharing import Shared, shared_accumulations
from adcc.offload.uniformity import Uniformity
from adcc.offload.vectorise import choose_width, static_trips

_FEWEST_BANDS = 8
_WIDEST_BAND = 16
_SMALL_WINDOW = 1024
_WORK_PER_PARTIAL_ELEMENT = 12


@dataclass(frozen=True)
class Tuning:
    """What offload knows of the target. `chunk_work` is the least cost that a chunk should have."""

    vector_bits: int
    deterministic: bool
    chunk_work: int
    most_chunks: int = 64


class Strategy(enum.Enum):
    DIRECT = "plain updates, since no two chunks share an element"
    BANDS = "nearby iterations share elements, so even and odd chunks take turns"
    SEGMENTS = "plain updates, in one chunk unless the iterations' segments turn out to ascend"
    PARTIALS = "each chunk has partial results of its own, combined in order"
    ATOMIC = "the index depends on data, so atomics are used, in no fixed order"


class Schedule:
    """Builds, before the loop, the values that the decisions depend on."""

    def __init__(self, stage: Block, loop: Stmt, fixed: Recomputer, tuning: Tuning, shares_nothing: bool) -> None:
        b = self.b = fixed.b
        self.loop, self.tuning = loop, tuning
        self.survey = Survey(stage)
        self.uniformity = Uniformity(loop.body, loop.body.params[-1])
        self.width, self.why_scalar = choose_width(loop, self.uniformity, tuning.vector_bits)
        self.bounds = fixed.bounds(loop)
        self.trips = [trip_count(b, *ends) for ends in self.bounds]
        self.iterations = b.reduce("mul", self.trips, const(1, I64))
        each = work(b, loop.body, lambda value: fixed[value] if self.survey.is_fixed(value) else None)
        self.work = b.op("mul", self.iterations, b.op("mul", each, 4 if self.width == 1 else 1))
        self.chunks = b.op("min", b.op("floordiv", self.work, tuning.chunk_work), tuning.most_chunks)
        self.is_small = isinstance(self.chunks, Const) and self.chunks.value < 2
        self.is_tiny = self.is_small and isinstance(self.iterations, Const) and self.iterations.value < 4 * self.width

        self.axis = self._axis_to_cut()
        found = [] if self.is_tiny or shares_nothing else shared_accumulations(loop, Dependence(self.survey))
        self.windows = {shared: Window(shared, fixed) for shared in found}
        self.segments = Segments(loop, self.survey)
        self.strategies = {shared: self._strategy(shared) for shared in self.windows}
        self.granule = self._granule()
        self.granules = b.op("floordiv", b.op("add", self.trips[self.axis], self.granule - 1), self.granule)
        self.chunks = self._settle_chunks()
        for shared in self.using(Strategy.SEGMENTS):
            self.chunks = b.op("select", self.segments.ascend(shared, fixed), self.chunks, 1)

    def using(self, strategy: Strategy) -> list[Shared]:
        return [shared for shared, chosen in self.strategies.items() if chosen is strategy]

    @property
    def partials_are_cheap(self) -> bool:
        """Whether partial results cost little even when the loop turns out to be a single chunk."""
        return all(_is_small(self.windows[shared]) for shared in self.using(Strategy.PARTIALS))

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
        if self.segments.cover(shared) and not _is_small(self.windows[shared]):
            return Strategy.SEGMENTS
        may_race = shared.data_dependent and shared.operator == "add" and not self.tuning.deterministic
        return Strategy.ATOMIC if may_race else Strategy.PARTIALS

    def _granule(self) -> int:
        """Chunks start at multiples of this along the axis that is cut."""
        reach = max([1, *(int(shared.reach[self.axis]) for shared in self.using(Strategy.BANDS))])
        unit = self.width if self.axis == len(self.bounds) - 1 else 1
        return -(-reach // unit) * unit

    def _settle_chunks(self) -> Value:
        b, chunks = self.b, self.b.op("min", self.chunks, self.granules)
        if partials := self.using(Strategy.PARTIALS):
            size = b.reduce("add", (self.windows[shared].size for shared in partials), const(0, I64))
            affordable = b.op("floordiv", self.work, b.op("max", b.op("mul", size, _WORK_PER_PARTIAL_ELEMENT), 1))
            most = b.op("select", b.op("gt", size, _SMALL_WINDOW), const(16, I64), self.tuning.most_chunks)
            chunks = b.op("min", chunks, b.op("min", affordable, most))
        # A power of two divides evenly among the usual numbers of threads.
        return b.op("shl", const(1, I64), b.op("sub", 63, b.op("clz", b.op("max", chunks, 1))))


def _is_small(window: Window) -> bool:
    return isinstance(window.size, Const) and window.size.value <= _SMALL_WINDOW
