"""Runs a scheduled loop as chunks on threads, each with private copies of what it shares with the others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from adcc.ir.nodes import TRUE, Block, Value, const
from adcc.ir.rewrite import Speculator
from adcc.ir.types import I64
from adcc.offload.chunk_loops import ChunkLoops
from adcc.offload.privatise import PerChunk, Update
from adcc.offload.schedule import FEW_CHUNKS, MOST_COPIED, WORK_PER_ELEMENT, Schedule, Strategy
from adcc.offload.sharing import Shared
from adcc.offload.spaces import Ends
from adcc.offload.touched import BoxFinder
from adcc.offload.vectorise import vector_nest

_ZERO = const(0, I64)
_COPIES_AT_ONCE = 4  # of what a scatter covers; below that, waves would cost more time than they save memory
_COST_OF_AN_ELEMENT = 4  # to clear it in a copy, and to add it to the buffer


class Chunks:
    """`count` is final once this is made, which may take a pass over the indices."""

    def __init__(self, schedule: Schedule, copies: dict[Value, Value]) -> None:
        self.schedule, self.copies, self.b = schedule, copies, schedule.b
        self.scatters = list(schedule.scatters.values())
        self.count = schedule.chunks
        if self.scatters:
            self._inspect()
            self._join()

    def run(self) -> list[Block]:
        """Returns the stages that then merge whole copies."""
        b, schedule = self.b, self.schedule
        partials = {
            shared: PerChunk(schedule.windows[shared], self.count) for shared in schedule.using(Strategy.PARTIALS)
        }

        def run(chunk: Value) -> None:
            routes: dict[Shared, Update] = {
                shared: partial(b.atomic, shared.buffer, operator=shared.operator)
                for shared in schedule.using(Strategy.ATOMIC)
            }
            for shared, own in partials.items():
                own.clear(chunk, partial(vector_nest, b, self._lanes(shared)))
                routes[shared] = partial(own.update, chunk)
            for shared, scatter in schedule.scatters.items():
                routes[shared] = scatter.open(chunk, self._lanes(shared))
            ChunkLoops(schedule, self.copies, routes).build(self._bounds(chunk))

        def every_other(turn: Value) -> None:
            count = b.op("floordiv", b.op("sub", b.op("add", self.count, 1), turn), 2)
            self._spawn(count, lambda pair: run(b.op("add", b.op("mul", pair, 2), turn)), note)

        note = "\n".join(f"{shared.buffer.name}: {strategy.value}" for shared, strategy in schedule.strategies.items())

        def wave(first: Value, stop: Value) -> None:
            for scatter in self.scatters:
                scatter.allocate()
            if schedule.using(Strategy.BANDS):
                b.loop(_ZERO, const(2, I64), every_other, "turn")
            else:
                self._spawn(b.op("sub", stop, first), lambda chunk: run(b.op("add", chunk, first)), note)
            if self.scatters:
                self._merge((first, stop))

        # Two scatters to one buffer would take turns at being added, once in each wave.
        buffers = [shared.buffer for shared in schedule.scatters]
        if buffers and len(set(buffers)) == len(buffers) and not schedule.using(Strategy.BANDS):
            self._in_waves(wave)
        else:
            wave(_ZERO, self.count)
        return [own.merge() for own in partials.values()]

    def _spawn(self, count: Value, body: Callable[[Value], None], note: str) -> None:
        self.b.region("chunks", [count], [Value(I64, "chunk")], body).note = note

    def _lanes(self, shared: Shared) -> int:
        """Some processors slow down for a while after the widest vectors, which a scalar loop would only lose by."""
        bits = self.schedule.tuning.vector_bits
        return (min(bits, 256) if self.schedule.width == 1 else bits) // max(shared.buffer.dtype.bits, 32)

    def _bounds(self, chunk: Value) -> Sequence[Ends]:
        b, schedule, bounds = self.b, self.schedule, list(self.schedule.bounds)
        start = bounds[schedule.axis][0]

        def edge(number: Value, name: str) -> Value:
            steps = b.op("mul", b.op("floordiv", b.op("mul", number, schedule.granules), self.count), schedule.granule)
            steps = b.cast(b.op("min", steps, schedule.trips[schedule.axis]), start.dtype)
            return b.read(b.variable(b.op("add", steps, start), name))

        bounds[schedule.axis] = (edge(chunk, "first"), edge(b.op("add", chunk, 1), "last"))
        return bounds

    # Scatters that cost what they touch

    def _inspect(self) -> None:
        b, schedule = self.b, self.schedule
        finder = BoxFinder(schedule.lookahead, self.scatters)
        is_worthwhile = b.op("and", schedule.repays(finder), b.op("gt", schedule.most_chunks, 1))
        self.count = b.op("select", is_worthwhile, schedule.most_chunks, schedule.chunks)
        for scatter in self.scatters:
            scatter.start(self.count)

        def inspect(chunk: Value) -> None:
            lanes = schedule.tuning.vector_bits // 64
            finder.inspect(Speculator(b, dict(self.copies)), chunk, self._bounds(chunk), lanes)

        def assume_all(chunk: Value) -> None:
            for scatter in self.scatters:
                scatter.note(chunk, [scatter.whole(axis) for axis in scatter.window.axes])

        look = partial(self._spawn, self.count, inspect, "finds the box that each chunk touches")
        b.branch(is_worthwhile, look, partial(b.loop, _ZERO, self.count, assume_all, "chunk"))

    def _join(self) -> None:
        """Halves the number of chunks until their copies are affordable, as whole ones are for `schedule.chunks`."""
        b, count = self.b, self.b.variable(self.count, "chunks")

        def join_pair(pair: Value) -> None:
            first = b.op("mul", pair, 2)
            for scatter in self.scatters:
                scatter.note(pair, scatter.union(scatter.box(first), scatter.box(b.op("add", first, 1))))

        def halve() -> None:
            b.write(count, b.op("shr", b.read(count), 1))
            b.loop(_ZERO, b.read(count), join_pair, "pair")

        def attempt(_: Value) -> Value:
            for scatter in self.scatters:
                scatter.survey((_ZERO, b.read(count)))
            is_too_costly = b.op("and", self._is_costly(b.read(count)), b.op("gt", b.read(count), self.schedule.chunks))
            b.branch(is_too_costly, halve)
            return is_too_costly

        b.repeat(TRUE, attempt)
        self.count = b.read(count)

    def _size(self) -> Value:
        """Of the copies that were last surveyed."""
        return self.b.reduce("add", [scatter.size for scatter in self.scatters], _ZERO)

    def _covered(self) -> Value:
        """The size of the boxes around those copies."""
        b = self.b
        return b.reduce("add", [b.reduce("mul", one.extents(one.around), _ZERO) for one in self.scatters], _ZERO)

    def _in_waves(self, wave: Callable[[Value, Value], None]) -> None:
        b, threads = self.b, self.b.op("threads", self.count)
        room = b.op("max", b.op("mul", self._covered(), _COPIES_AT_ONCE), self.schedule.tuning.wave)
        fitting = b.op("floordiv", b.op("mul", self.count, room), b.op("max", self._size(), 1))
        width = b.op("mul", threads, b.op("max", b.op("floordiv", fitting, threads), 2))

        def trip(number: Value) -> None:
            first = b.op("mul", number, width)
            stop = b.op("min", b.op("add", first, width), self.count)
            for scatter in self.scatters:
                scatter.survey((first, stop))
            wave(first, stop)

        b.loop(_ZERO, b.op("floordiv", b.op("add", self.count, b.op("sub", width, 1)), width), trip, "wave")

    def _is_costly(self, count: Value) -> Value:
        b, size = self.b, self._size()
        overlap = b.op("sub", size, self._covered())
        few, many = (b.op("floordiv", self.schedule.work, factor) for factor in WORK_PER_ELEMENT)
        is_large = b.op("gt", size, b.op("min", few, MOST_COPIED))
        return b.op("or", is_large, b.op("and", b.op("gt", overlap, many), b.op("gt", count, FEW_CHUNKS)))

    def _merge(self, chunks: Ends) -> None:
        b, tuning = self.b, self.schedule.tuning
        work = b.op("mul", self._size(), _COST_OF_AN_ELEMENT)
        pieces = b.op("max", b.op("min", b.op("floordiv", work, tuning.chunk_work), self.count), 1)

        def merge(piece: Value) -> None:
            for scatter in self.scatters:
                first, height = scatter.around[scatter.stacked][0], scatter.extents(scatter.around)[scatter.stacked]
                edges = (b.op("floordiv", b.op("mul", k, height), pieces) for k in (piece, b.op("add", piece, 1)))
                start, stop = (b.op("add", first, edge) for edge in edges)
                scatter.merge(chunks, (start, stop), self._lanes(scatter.shared))

        self._spawn(pieces, merge, "adds the boxes, in the order of their chunks")
