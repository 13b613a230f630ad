"""A tape that also remembers the forward pass: its steps, and the memory that it started from."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from adcc.check.round_trips import RoundTrips
from adcc.check.steps import Custom, Launch, RandomState, Step, Write, bound_storages, flattened
from adcc.ir.diagnostics import Span
from adcc.ir.effects import WRITES
from adcc.ir.nodes import GRAD, Buffer, Kernel, Role
from adcc.parse.trace import caller_span
from adcc.runtime.config import settings
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape import Tape
from adcc.tape.cuts import CutFinder
from adcc.tape.taped_float import TapedFloat
from adcc.tape.usage import Usage


class _Silent(CutFinder):
    """A check measures whether a cut matters, and then reports it as a finding."""

    def report(self, *details: Any, **more: Any) -> None:
        pass


class QuietTape(Tape):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.cut_finder = _Silent()


class History(QuietTape):
    """Use it as a tape, set the seeds, and call `finish`.

    A host write to elements that no launch has used is a new input, so it goes into `initial` and is no step.
    """

    outlives_block = True

    def __init__(self, on_first_use: Callable[[Storage], None] = lambda storage: None) -> None:
        super().__init__(on_first_use=self._note_first_use)
        self._tell_of_first_use = on_first_use
        self.steps: list[Step] = []
        self.initial: dict[Storage, np.ndarray] = {}
        self.final: dict[Storage, np.ndarray] = {}
        self.seeds: dict[Storage, np.ndarray] = {}
        self.written: dict[Storage, None] = {}
        self.read_by_python: set[Storage] = set()
        self.buffers: dict[Storage, Buffer] = {}
        self.leftovers: dict[Storage, np.ndarray] = {}
        self.name_of: Callable[[Storage], str] = lambda storage: storage.name
        self.round_trips = RoundTrips()
        self.last_program: Program | None = None
        self.call_backward: Callable[[Custom], object] = lambda custom: custom.backward()
        self._custom: Custom | None = None
        self._programs_seen: set[Program] = set()
        self._uses: dict[Storage, Usage] = {}
        self._foreign_contents: dict[Storage, np.ndarray] = {}

    def finish(self, loss: Storage | None) -> None:
        """The gradients that are set now become the seeds. Leftovers in those of mere inputs do not count."""
        self._notice_unseen_writes(list(self._foreign_contents))
        self.final = {storage: storage.values.copy(order="K") for storage in self.written}
        self.final_draws = RandomState(of_host=any(self.customs))
        for storage in self.storages:
            seed = storage.channels[GRAD]
            is_result = storage is loss or storage in self.seeded or storage in self.written
            if seed is not None and seed.any():
                (self.seeds if is_result else self.leftovers)[storage] = seed.astype(np.float64, order="C")

    def gradient_behind(self, storage: Storage) -> tuple[Storage, int] | None:
        """If this array is another's `.grad`, passed as an argument: its owner, and the element at which it starts."""
        for owner in self.storages if storage.foreign else ():
            gradient, offset = owner.channels[GRAD], storage.addresses[0] - owner.addresses[GRAD]
            if gradient is not None and gradient.flags.c_contiguous and 0 <= offset < gradient.nbytes:
                return owner, offset // gradient.itemsize
        return None

    def name(self, storage: Storage) -> str:
        name, buffer = self.name_of(storage), self.buffers.get(storage)
        return buffer.name if buffer and name in ("", "array") else name or "array"

    def element(self, storage: Storage, index: Sequence[int], suffix: str = "") -> str:
        """An element as the user would write it."""
        return element_name(self.name(storage) + suffix, self.buffers.get(storage), index)

    @property
    def customs(self) -> Iterator[Custom]:
        return (step for step in self.steps if isinstance(step, Custom))

    @functools.cached_property
    def calls_python(self) -> bool:
        """Whether a forward replay has to."""
        return any(custom.is_live for custom in self.customs)

    @functools.cached_property
    def distinct_launches(self) -> list[Launch]:
        """One for each way in which a program was bound to memory."""
        launches = [step for step in flattened(self.steps) if isinstance(step, Launch)]
        first: dict[object, Launch] = {}
        for launch in launches:
            first.setdefault((launch.program, launch.in_custom, *launch.arrays), launch)
        return list(first.values())

    @property
    def programs(self) -> list[Program]:
        return list(dict.fromkeys(launch.program for launch in self.distinct_launches))

    # Recording

    def launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        self.last_program, draws = program, settings.launches_with_random
        foreign = [array for array in arrays if array.foreign]
        self._notice_unseen_writes(foreign)
        results = super().launch(program, scalars, arrays)
        launched = program.detached if self.is_detached and not self.in_custom else program
        step = Launch(launched, tuple(scalars), tuple(arrays), draws, caller_span(), self.in_custom)
        self._add(step)
        if arrays or program not in self._programs_seen:
            self._programs_seen.add(program)
            self._note_storages(program, arrays)
        self._foreign_contents.update((array, array.values.copy()) for array in foreign)
        if self._custom:
            self._custom.is_live |= bool(results or foreign)
        elif not self.is_detached:
            self.round_trips.note_launch(step, any(type(result) is TapedFloat for result in results))
        return results

    def call_custom(self, forward: Callable[[], Any], backward: Callable[[], object]) -> Any:
        if not self.needs_backward:
            return forward()
        self._notice_unseen_writes(list(self._foreign_contents))
        custom = Custom(forward, backward, caller_span(), RandomState(of_host=True))
        self.steps.append(custom)
        self._custom = custom
        try:
            result = super().call_custom(forward, lambda: self.call_backward(custom))
            self._notice_unseen_writes(list(self._foreign_contents))
        finally:
            self._custom = None
        custom.is_live |= all(isinstance(step, Write) and step.unseen for step in custom.steps)
        return result

    def host_read(self, storage: Storage, channel: int, index: tuple[int, ...] | None) -> Any:
        if self._custom:
            self._custom.is_live = True
            self.read_by_python.add(storage)
        elif not (channel or self.is_detached) and storage.channels[GRAD] is not None:
            self.round_trips.note_read(caller_span())
        return super().host_read(storage, channel, index)

    def host_write(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        if channel:
            return super().host_write(storage, channel, index, value)
        where: Any = ... if index is None else index
        slope = None if self.in_custom else self.slope_of_update(storage, index, value)
        old = None if slope is None else storage.values.item(where)
        super().host_write(storage, channel, index, value)
        self.written[storage] = None
        step = Write(storage, index, np.array(storage.values[where]), caller_span(), slope=slope, old=old)
        if not (self.in_custom or self.is_detached) and (slope is None or value.is_partial):
            self.round_trips.note_write(step, len(self.steps))
        if self.in_custom or slope is not None or self._fold_unused(step):
            self._add(step)
        return None

    def _fold_unused(self, step: Write) -> bool:
        """Returns whether anything is left of the write."""
        storage = step.storage
        if storage in self.read_by_python or (self.steps and storage.channels[GRAD] is None):
            return True
        if storage not in self._uses:
            self._uses[storage] = Usage(storage)
        used = self._uses[storage].mask(self.launches)
        if step.index is not None:
            if not used[step.index]:
                self.initial[storage][step.index] = step.value
            return bool(used[step.index])
        np.copyto(self.initial[storage], step.value, where=~used)
        step.mask = None if used.all() else used.copy()
        return bool(used.any())

    def _notice_unseen_writes(self, storages: Sequence[Storage]) -> None:
        for storage in storages:
            before = self._foreign_contents.get(storage)
            if before is not None and before.tobytes() != storage.values.tobytes():
                now = self._foreign_contents[storage] = storage.values.copy()
                # The tape cannot see the write, so it lets the gradient through as it would for `+=`.
                slope = None if storage.channels[GRAD] is None else 1.0
                self._add(Write(storage, None, now, caller_span(), now != before, slope, before, unseen=True))
                self.written[storage] = None

    def _add(self, step: Launch | Write) -> None:
        if self._custom:
            self._custom.steps.append(step)
        else:
            self.steps.append(step)

    def _note_first_use(self, storage: Storage) -> None:
        self._tell_of_first_use(storage)
        self.initial[storage] = storage.values.copy(order="K")

    def _note_storages(self, program: Program, arrays: Sequence[Storage]) -> None:
        written = written_buffers(program.kernel)
        for buffer, storage in bound_storages(program, arrays).items():
            self.buffers.setdefault(storage, buffer)
            if buffer in written:
                self.written[storage] = None


@functools.lru_cache(maxsize=256)
def written_buffers(kernel: Kernel) -> dict[Buffer, Span | None]:
    """The fields and arrays whose values the kernel may change, each with the first place that does."""
    writes = [stmt for stmt in kernel.walk() if stmt.op in WRITES and not stmt.target.channel]
    return {stmt.target: stmt.span for stmt in reversed(writes) if stmt.target.role is not Role.SCRATCH}


def element_name(name: str, buffer: Buffer | None, index: Sequence[int]) -> str:
    rank = len(index) - (buffer.element_rank if buffer else 0)
    offset = buffer.offset if buffer and buffer.offset else [0] * rank
    outer = ", ".join(str(i + start) for i, start in zip(index[:rank], offset, strict=True))
    inner = ", ".join(map(str, index[rank:]))
    return f"{name}[{outer or 'None'}]" + (f"[{inner}]" if inner else "")
