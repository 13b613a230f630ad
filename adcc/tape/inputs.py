"""Decides which of the host's writes are new inputs: those of elements that nothing has read yet.

Whether a read by Python counts is known only at the end, and so is what launches read through data, unless tangents
need it sooner. Until then such a write `may_be_input`. Going back it is an overwrite like any other, except that its
gradient is set aside first, and put back when the pass is over.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from adcc.runtime import memory
from adcc.runtime.storage import Storage
from adcc.tape.host_graph import Reads
from adcc.tape.reverse import Runner
from adcc.tape.snapshot import Saved
from adcc.tape.steps import HostWrite, Step
from adcc.tape.usage import NEVER, Reading, Usage, Usages


class _Candidate(NamedTuple):
    """It `is_first` if nothing but constants was written to its storage before."""

    time: int
    step: HostWrite
    usage: Usage
    is_first: bool


class _Stash:
    """Each element keeps the gradient of its last new input, which the backward pass meets first."""

    def __init__(self, storage: Storage, channels: Sequence[int]) -> None:
        self._gradients = [storage.channel(channel) for channel in channels]
        self._kept = [np.zeros(gradient.shape, gradient.dtype) for gradient in self._gradients]
        self._taken, self._is_kept = (np.zeros(storage.values.shape, bool) for _ in range(2))
        self._on_device: list[Saved] = []  # which spare a GPU the way to the host and back

    def take(self, where: Any) -> None:
        is_mask = isinstance(where, np.ndarray)
        if where is None or not (np.asarray(where & ~self._taken) if is_mask else ~self._taken[where]).any():
            return
        if memory.on_device(self._gradients[0]) and (not is_mask or where.all()):
            self._on_device.append(Saved([gradient[... if is_mask else (*where, ...)] for gradient in self._gradients]))
        else:
            where = np.asarray(where & ~self._taken) if is_mask else where
            self._is_kept[where] = True
            for kept, gradient in zip(self._kept, self._gradients, strict=True):
                kept[where] = gradient[where]
        self._taken[where] = True

    def put_back(self) -> None:
        for saved in reversed(self._on_device):
            saved.restore()
        for kept, gradient in zip(self._kept, self._gradients, strict=True) if self._is_kept.any() else ():
            gradient[self._is_kept] = kept[self._is_kept]


class NewInputs:
    def __init__(self, journal: Sequence[Step], channels: Sequence[int]) -> None:
        self._journal, self._channels = journal, channels
        self.usages = Usages(journal)
        self._candidates: dict[HostWrite, _Candidate] = {}
        self._doubts: dict[Usage, int] = {}  # the last write that depends on a probe
        self._derived: set[Storage] = set()  # those that Python has written more than constants to
        self._custom_reads: dict[Storage, dict[Any, int]] = {}
        self._stashes: dict[Storage, _Stash] = {}
        self._is_decided = False

    # While recording

    def consider(self, step: HostWrite) -> None:
        """For a write to declared memory, before it joins the journal."""
        storage, source, time = step.storage, step.source, len(self._journal)
        if step.old is None and not step.in_custom and (source is None or source.may_be_input):
            usage = self.usages.of(storage)
            for where, earlier in self._custom_reads.pop(storage, {}).items():
                usage.note(where, earlier)
            if not usage.is_all_read and (not usage.is_touched or self._has_unread(step, usage, time)):
                is_first = source is None and not usage.is_written and storage not in self._derived
                self._candidates[step], step.may_be_input = _Candidate(time, step, usage, is_first), True
        if source is not None or step.old is not None or step.in_custom:
            self._derived.add(storage)

    def note_custom_read(self, storage: Storage, index: tuple[int, ...] | None) -> None:
        """A backward function may pass a gradient to whatever its forward function read."""
        self._custom_reads.setdefault(storage, {}).setdefault(... if index is None else index, len(self._journal))

    def _has_unread(self, step: HostWrite, usage: Usage, time: int) -> bool:
        if step.index is not None:
            is_unread = usage.first_read.item(step.index) == NEVER
            if is_unread and usage.unprobed and usage.doubtful.item(step.index):
                self._doubts[usage] = time
            return is_unread
        unread = usage.first_read[step.where] == NEVER
        if usage.unprobed and (unread & usage.doubtful[step.where]).any():
            self._doubts[usage] = time
        usage.is_all_read = step.where is ... and not unread.any()
        return bool(unread.any())

    # At the end

    def decide(self, runner: Runner) -> None:
        """The activity must be settled."""
        if self._is_decided or not self._candidates:
            return
        self._is_decided = True
        self._probe(runner)
        self.note_host_reads()
        overwritten = set[Storage]()  # a write to these may zero a gradient that a later one left where it was
        for time, step, usage, is_first in self._candidates.values():
            if not usage.is_touched:
                some = every = True
            elif step.index is not None:
                some = every = usage.first_read.item(step.index) > time
            else:
                unread = usage.first_read[step.where] > time
                some, every = bool(unread.any()), bool(unread.all())
            if is_first and every and step.storage not in overwritten:
                step.hides = None  # the gradient can simply stay where it is
            elif some:
                step.set_aside = partial(self._set_aside, step)
                overwritten.add(step.storage)

    def unread(self, step: HostWrite) -> Any:
        """Once decided, the elements of a candidate that are new inputs: its index, a mask, or None."""
        time, _, usage, _ = self._candidates[step]
        if step.index is not None:
            return step.index if usage.first_read[step.index] > time else None
        mask = np.asarray((usage.first_read > time) & (True if step.mask is None else step.mask))
        return mask if mask.any() else None

    def _probe(self, runner: Runner) -> None:
        readings: dict[Step, list[tuple[Usage, Reading]]] = {}
        for usage, last in self._doubts.items():
            for reading in (reading for reading in usage.unprobed if reading.time < last):
                if reading.reads.steering.loads:
                    readings.setdefault(reading.step, []).append((usage, reading))
                else:
                    usage.probe(reading)

        def visit(step: Step) -> None:
            for usage, reading in readings.get(step, ()):
                usage.probe(reading)

        if readings:
            runner.revisit(self._journal, visit)
        for usage in self._doubts:
            usage.merge_probes()

    def note_host_reads(self) -> None:
        """Those that came back to the tape, as that of `x[i] += c` does."""
        usages = {candidate.step.storage: candidate.usage for candidate in self._candidates.values()}
        last = next(reversed(self._candidates.values())).time if usages else 0
        for time, step in enumerate(self._journal[:last]):
            for read in step.used if type(step) is Reads else ():
                if read.storage in usages:
                    usages[read.storage].note(... if read.index is None else read.index, time)

    # Going back

    def _set_aside(self, step: HostWrite) -> None:
        if step.storage not in self._stashes:
            self._stashes[step.storage] = _Stash(step.storage, self._channels)
        self._stashes[step.storage].take(self.unread(step))

    def start_pass(self) -> None:
        self._stashes.clear()

    def end_pass(self) -> None:
        while self._stashes:
            self._stashes.popitem()[1].put_back()
