"""Saves just the elements that a stage will write, where data picks a few out of a large box.

A probe lists them before the stage runs. That takes compiling, so it starts only after a comparison has shown that
copies of the box are mostly wasted. Comparisons get rarer as long as they show otherwise.
"""

import ctypes
import struct
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from adcc.compiler.boxes import Box, is_empty, slices
from adcc.compiler.lattices import Lattices
from adcc.compiler.passes import Variant
from adcc.compiler.probes import mover, write_probe
from adcc.emit.abi import CHANNELS, SLOT
from adcc.ir.effects import WRITES
from adcc.ir.survey import Survey
from adcc.ir.types import FROM_NUMPY
from adcc.runtime import memory
from adcc.runtime.binding import Binding
from adcc.runtime.commands import Command, Commands
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.probing import Probe, written_views
from adcc.tape.snapshot import Saved
from adcc.tape.steps import Launch
from adcc.tape.sweep import Tally
from adcc.tape.watch import Watch

_FIRST_TRIAL = 256 << 10  # bytes copied
_NEVER = 2**62
_FEW = 32  # a trial succeeds if at most one element in this many changed
_ROOM = 8  # and logging ends if there is more than one write for this many elements
_HEADER = struct.Struct(f"=Q{(CHANNELS - 1) * SLOT}x")


class _Site(Tally):
    """One stage's writes to one buffer. Native code copies their boxes for as long as `is_copied` would say so."""

    is_dense = False

    def is_copied(self, size: int) -> bool:
        """Counts a box of this size, and returns whether there is nothing to do but copy it."""
        if self.is_logged:
            return False
        self.copied += size
        return self.copied < self.next_trial


class _Sites(dict[tuple[int, int], _Site]):
    """Of one program, by stage and buffer. They outlive a tape, so that later ones need no trials."""

    def __init__(self, program: Program) -> None:
        self._buffers = len(program.build.interface.buffers)
        self.tallies = (Tally * (program.build.stages * self._buffers))()
        self.logged: dict[int, list[int]] = {}
        self.probes: dict[object, tuple[Probe, Any]] = {}
        self.movers: dict[object, Binding] = {}

    def __missing__(self, key: tuple[int, int]) -> _Site:
        site = self[key] = _Site.from_buffer(self.tallies, (key[0] * self._buffers + key[1]) * ctypes.sizeof(Tally))
        site.next_trial = _FIRST_TRIAL
        return site

    def set_logged(self, stage: int, buffer: int, is_logged: bool) -> None:
        self[stage, buffer].is_logged = is_logged
        self.logged[stage] = sorted(b for (s, b), site in self.items() if s == stage and site.is_logged)


_sites: WeakKeyDictionary[Program, _Sites] = WeakKeyDictionary()


class ElementLogs:
    """One tape's. Once it `is_replayed`, no site stops logging, so that a replay saves no more than was counted."""

    def __init__(self) -> None:
        self.is_replayed = False
        self._buffers: dict[object, list[Storage]] = {}
        self._sites: dict[Program, _Sites] = {}

    def sites(self, program: Program) -> _Sites:
        if program not in self._sites:
            self._sites[program] = _sites[program] if program in _sites else _sites.setdefault(program, _Sites(program))
        return self._sites[program]

    def buffers(self, step: Launch, number: int, room: int) -> list[Storage]:
        """For a probe to fill: a count, places, and old values."""
        logs = self._buffers.get(key := (step.program, number))
        if logs is None or logs[1].values.size < room:
            forms = (np.int64, 1), (np.int64, room), (step.prepared.buffers[number].dtype.numpy, room)
            logs = self._buffers[key] = [Storage(_zeros(step.program, *form)) for form in forms]
        logs[0].values.fill(0)
        return logs


class StageLog:
    """For one stage of one launch, from before its saves until it has run."""

    def __init__(self, logs: ElementLogs, step: Launch, stage: int, watches: Sequence[Watch | None]) -> None:
        self._logs, self._step, self._stage, self._watches = logs, step, stage, watches
        self._sites = logs.sites(step.program)
        self._places: dict[int, memory.Array] | None = None
        self._trials: list[tuple[int, memory.Array, np.ndarray]] = []

    def save(self, buffer: int, watch: Watch, box: Box) -> list[Command] | None:
        """For a write that its site does not say `is_copied`. None if the box is to be copied after all."""
        site = self._sites[self._stage, buffer]
        if not site.is_logged:
            self._begin_trial(site, buffer, watch.arrays[0][slices(box)])
            return None
        if self._places is None:
            self._places = self._probe()
        if (places := self._places.get(buffer)) is None:
            return None
        if not places.size or not watch.admit_elements(
            box, places.size * (SLOT + sum(a.itemsize for a in watch.arrays))
        ):
            return []
        places, restores = places.copy(), []
        for array in watch.arrays:
            kept = _zeros(self._step.program, array.dtype, places.size)
            Commands([self._move(array, places, kept, is_scatter=False)]).run()
            restores.append(self._move(array, places, kept, is_scatter=True))
        return restores

    def finish(self) -> None:
        for buffer, view, before in self._trials:
            if np.count_nonzero(memory.bits(memory.to_host(view)) != memory.bits(before)) * _FEW <= view.size:
                self._sites.set_logged(self._stage, buffer, True)

    def _begin_trial(self, site: _Site, number: int, view: memory.Array) -> None:
        site.next_trial = 2 * site.copied
        staged = self._step.program.pipeline.staged
        survey = Survey(staged.stages[self._stage])
        writes = [access for access in survey.accesses[staged.buffers[number]] if access.stmt.op in WRITES]
        if Lattices(staged, survey, writes).fill_their_box:
            site.is_dense, site.next_trial = True, _NEVER
        else:
            self._trials.append((number, view, memory.to_host(view)))

    def _probe(self) -> dict[int, memory.Array]:
        """The places that the stage will write in each logged buffer. There are none if any has too many."""
        step, program, numbers = self._step, self._step.program, tuple(self._sites.logged[self._stage])
        if (key := (self._stage, numbers)) not in self._sites.probes:
            staged = program.pipeline.staged
            made = write_probe(staged, staged.stages[self._stage], [staged.buffers[number] for number in numbers])
            self._sites.probes[key] = Probe(made.kernel, program), made
        probe, made = self._sites.probes[key]
        values = {n: watch.arrays[0] for n in numbers if (watch := self._watches[n])}
        boxes = step.prepared.footprint.stages[self._stage].writes
        rooms = [min(_size(values[n], boxes[n](*step.inputs)) // _ROOM + 1, 2**30) for n in numbers]
        logs = [self._logs.buffers(step, number, room) for number, room in zip(numbers, rooms, strict=True)]
        cells = self._cells(len(made.cells))
        others = made.written - {step.prepared.buffers[number] for number in numbers}
        changed = Saved(written_views(step, [self._stage], others) + [c.values for c in cells] * bool(made.written))
        try:
            is_whole = probe.run(
                (*step.inputs, *rooms), [*step.arrays, *cells, *(log for three in logs for log in three)]
            )
        finally:
            changed.restore()
            counts = [count.values.item((0,)) for count, _, _ in logs]
            for number, count, room, (_, places, old) in zip(numbers, counts, rooms, logs, strict=True):
                if step.prepared.buffers[number] in made.written:
                    undo = self._move(values[number], places.values[: min(count, room)], old.values, is_scatter=True)
                    Commands([undo]).run()
        crowded = [number for number, count, room in zip(numbers, counts, rooms, strict=True) if count > room]
        for number in () if self._logs.is_replayed else crowded:
            self._sites.set_logged(self._stage, number, False)
            site = self._sites[self._stage, number]
            site.next_trial = min(16 * site.next_trial, _NEVER)
        if crowded or not is_whole:
            return {}
        return {number: log[1].values[:count] for number, count, log in zip(numbers, counts, logs, strict=True)}

    def _cells(self, count: int) -> list[Storage]:
        if not count:
            return []
        slots = self._step.program.backend.scratch_array(self._step.scratch)
        return [Storage(slots[k * CHANNELS : k * CHANNELS + 1]) for k in range(count)]

    def _move(self, array: memory.Array, places: memory.Array, kept: memory.Array, *, is_scatter: bool) -> Command:
        options = self._step.program.pipeline.options
        if (key := (array.itemsize, is_scatter)) not in self._sites.movers:
            kernel = mover(FROM_NUMPY[np.dtype(f"u{array.itemsize}")], is_scatter=is_scatter)
            self._sites.movers[key] = Binding(Program(kernel, {}, options), Variant())
        bound, arrays = self._sites.movers[key], (array, places, kept)
        header = b"".join([_HEADER.pack(memory.address(each)) for each in arrays])
        size = memory.reach(array.shape, array.strides, array.itemsize) // array.itemsize
        return Command(bound.executable.address, bound.pack(header, size, places.size), (*arrays, bound))


def _zeros(program: Program, dtype: Any, size: int) -> memory.Array:
    dtype = np.dtype(dtype)
    return (
        program.backend.zeros(dtype, (size,), (dtype.itemsize,)) if program.backend.on_device else np.zeros(size, dtype)
    )


def _size(array: memory.Array, box: Box) -> int:
    return 0 if is_empty(box) else array[slices(box)].size
