"""What a check knows of one tape: its steps, and the memory before and after them."""

from __future__ import annotations

import copy
import functools
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from adcc.check.replay.copies import sparse_copy
from adcc.check.replay.round_trips import RoundTrips
from adcc.check.replay.variables import Changes, Variables
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import DUAL, GRAD, Buffer
from adcc.parse.trace import caller_span
from adcc.runtime import memory
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.foreign import LatestCopies
from adcc.tape.host_graph import HostGraph, Node, Read, Reads, State
from adcc.tape.observer import Observer
from adcc.tape.recorder import Recorder
from adcc.tape.snapshot import RandomState, Snapshot
from adcc.tape.steps import Custom, HostWrite, Launch, Step, flattened, launches
from adcc.tape.taped_numbers import TapedFloat

_MOST_VIEWS = 16
_LARGE = 8 << 20  # bytes that a tape writes, past which replaying it is better than copying its results


class ByHand(Protocol):
    """A gradient that the program computed off any tape. Both passes can run again, on whatever memory is current.

    One that `holds_data` hands numbers from the first run to its kernels, so it is right only for the first inputs.
    With `scratch`, what only its backward pass writes, it is repeated as a whole; with None, backward twice in a row.
    `stale` has the gradients that the program's next pass found, of those that this one left.
    """

    name: str
    span: Span | None
    caller: Span | None  # of what is being launched, unless the program's own code is running
    holds_data: bool
    scratch: Collection[Storage] | None
    stale: dict[Storage, np.ndarray]

    @property
    def is_a_step(self) -> bool:
        """Whether its state, and so its gradients, pass from call to call through fields."""

    def forward(self) -> None: ...

    def seed(self, seeds: dict[Storage, np.ndarray]) -> None: ...

    def backward(self) -> None: ...

    def place_of(self, program: Program) -> Span | None:
        """Where the backward pass calls this program's `grad`, if that is known."""


class _PartlyInput(Node):
    """An array that is its parent within the mask, and constant elsewhere."""

    __slots__ = ("mask",)

    def __init__(self, parent: Read, mask: np.ndarray, value: np.ndarray) -> None:
        super().__init__([parent], value.shape, value)
        self.mask = mask

    def forward(self, graph: HostGraph) -> State:
        value, dot = graph.states[self.parents[0]]
        value = np.where(self.mask, value, self.value) if graph.has_moved(self.parents) else self.value
        return State(value, np.where(self.mask, dot, 0.0))

    def backward(self, graph: HostGraph, bar: np.ndarray) -> None:
        graph.bar(self.parents[0])[...] += np.where(self.mask, bar, 0.0)


class History(Observer):
    """Open its `recorder`, set the seeds, and call `finish`.

    `steps` are the journal's, with each custom gradient standing for its own. A new input goes into `initial`.
    If its write must stay, to undo an earlier one, it copies what a first step read there. A change to a foreign array
    is a write too. The backward pass is the recorder's, unless the program made one `by_hand`.
    """

    def __init__(
        self, on_first_use: Callable[[Storage], None] = lambda storage: None, memory_limit: int | None = None
    ) -> None:
        self.memory_limit = memory_limit
        self.by_hand: ByHand | None = None
        self.are_inputs_named = False  # then even a sum that starts at zero is one
        self.start_random = RandomState(of_host=True)
        self.recorder = Recorder(memory_limit=memory_limit, on_first_use=self._first_use, observer=self)
        self.storages = self.recorder.storages
        self.steps: list[Step] = []
        self.initial: dict[Storage, np.ndarray] = {}
        self.live: dict[Storage, Any] = {}  # where known, a box around the elements whose initial values matter
        self.seeds: dict[Storage, np.ndarray] = {}
        self.variables = Variables()
        self.python_changes: dict[Custom, tuple[Changes, Changes]] = {}  # since the call before, and in this one
        self.written: dict[Storage, None] = {}
        self.read_by_python: set[Storage] = set()
        self.followed: set[Storage] = set()  # those that hold what Python computed from the tape
        self.buffers: dict[Storage, Buffer] = {}
        self.leftovers: dict[Storage, np.ndarray] = {}
        self.name_of: Callable[[Storage], str] = lambda storage: storage.name
        self.caller: Callable[[], Span | None] = caller_span
        self.round_trips = RoundTrips()
        self.last_program: Program | None = None
        self._tell_of_first_use = on_first_use
        self._custom: Custom | None = None
        self._adding_to = self.steps
        self._passive = 0  # among the steps: reads, and writes that may be inputs
        self._programs_seen: set[Program] = set()
        self._foreign = LatestCopies()
        self._views: dict[int, list[Storage]] = {}  # of each allocation

    @contextmanager
    def narrowed(self) -> Iterator[None]:
        """Around `finish` and the checks, so that sparse fields cost what they use and not what they have room for."""
        with ExitStack() as stack:
            for pool in dict.fromkeys(storage.pool for storage in self.storages if storage.pool):
                stack.enter_context(pool.narrowed(storage for storage in self.storages if storage.pool is pool))
            for storage, initial in self.initial.items():
                self.initial[storage] = initial[: len(storage.values)] if storage.pool else initial
            yield

    def finish(self, loss: Storage | None) -> None:
        """The gradients that are set now become the seeds. Leftovers in those of mere inputs do not count."""
        self._notice_unseen_writes(self._foreign)
        self.recorder.settle()
        self._fold_new_inputs()
        self.steps[:] = [step for step in self.steps if not isinstance(step, Reads) or step.used]
        self.read_by_python.update(read.storage for step in self.steps if isinstance(step, Reads) for read in step.used)
        self.last_changes, self.final_variables = self.variables.changes(), self.variables.now()
        self.is_large = sum(storage.values.nbytes for storage in self.written) > _LARGE
        self.final = Snapshot(of_host=any(self.customs))
        keeps_values = not self.is_large or (self.calls_python and self.by_hand is None)
        for storage in self.storages:
            self.final.add(storage, (0, DUAL) if storage in self.written and keeps_values else (DUAL,))
            seed = storage.channels[GRAD]
            is_result = storage is loss or storage in self.recorder.seeded or storage in self.written
            if seed is not None and seed.any():
                (self.seeds if is_result else self.leftovers)[storage] = sparse_copy(seed, np.float64)
        self.results = {storage: storage.values[seed != 0] for storage, seed in self.seeds.items()}

    def variation(self, steps: Sequence[Step], seeds: dict[Storage, np.ndarray]) -> History:
        """Some of the first steps, with other seeds. Only replays know of it: its recorder is still the whole's."""
        other = copy.copy(self)
        other.steps, other.seeds, other.initial = list(steps), seeds, dict(self.initial)
        other.last_changes = self.last_changes if len(steps) == len(self.steps) else []
        for cached in ("calls_python", "distinct_launches", "last_launches", "programs"):
            vars(other).pop(cached, None)
        return other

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
        return element_name(self.name(storage) + suffix, self.buffers.get(storage), index, storage)

    @property
    def customs(self) -> Iterator[Custom]:
        return (step for step in self.steps if isinstance(step, Custom))

    @property
    def is_hand_written(self) -> bool:
        """Whether any of the backward pass is the program's own."""
        return self.by_hand is not None or any(self.customs)

    @functools.cached_property
    def calls_python(self) -> bool:
        """Whether a forward replay has to."""
        return any(custom.is_live for custom in self.customs)

    @functools.cached_property
    def distinct_launches(self) -> list[Launch]:
        """One for each way in which a program was bound to memory."""
        first: dict[object, Launch] = {}
        for launch in launches(flattened(self.steps)):
            first.setdefault((launch.program, launch.in_custom, *launch.arrays), launch)
        return list(first.values())

    @functools.cached_property
    def last_launches(self) -> list[Launch]:
        return list({launch.program: launch for launch in launches(flattened(self.steps))}.values())

    @functools.cached_property
    def programs(self) -> list[Program]:
        return list(dict.fromkeys(launch.program for launch in self.distinct_launches))

    # Observing

    def before_launch(self, step: Launch) -> None:
        self.last_program, step.caller = step.program, self.caller()
        self._notice_unseen_writes([*step.arrays, *self._views_written_by(step)])

    def after_launch(self, step: Launch, results: Sequence[Any]) -> None:
        self._adding_to.append(step)
        if step.arrays or step.program not in self._programs_seen:
            self._programs_seen.add(step.program)
            for buffer, storage in step.storages.items():
                self.buffers.setdefault(storage, buffer)
                self.written.update({storage: None} if buffer in step.program.writes else {})
        foreign = [self._foreign.of(array) for array in (*step.arrays, *self._views_written_by(step)) if array.foreign]
        if self._custom:
            self._custom.is_live |= bool(results or foreign)
        elif not self.recorder.is_detached:
            is_followed = TapedFloat in map(type, step.inputs) or not self.followed.isdisjoint(step.arrays)
            self.round_trips.note_launch(step, is_followed, any(type(result) is float for result in results))

    def before_custom(self, step: Custom) -> None:
        self._notice_unseen_writes(self._foreign)
        step.caller, step.random = self.caller(), RandomState(of_host=True)
        self.variables.watch(step.forward, step.backward)
        self.python_changes[step] = self.variables.changes(), []
        self.steps.append(step)
        self._custom, self._adding_to = step, []

    def after_custom(self, step: Custom) -> None:
        self._notice_unseen_writes(self._foreign)
        step.steps, self._custom, self._adding_to = self._adding_to, None, self.steps
        self.python_changes[step][1].extend(self.variables.changes())
        step.is_live |= all(isinstance(inner, HostWrite) and inner.unseen for inner in step.steps)

    def before_read(self, storage: Storage, channel: int) -> None:
        recorder = self.recorder
        if self._custom:
            self._custom.is_live = True
            self.read_by_python.add(storage)
        elif not (channel or recorder.is_detached or storage.is_bookkeeping) and recorder.activity.is_varied(storage):
            self.round_trips.note_read(self.caller())

    def after_reads(self, step: Reads) -> None:
        self.steps.append(step)
        self._passive += 1

    def after_write(self, step: HostWrite, number: Any) -> None:
        storage = step.storage
        if storage.foreign:
            self._notice_unseen_writes([storage] if storage.channels[GRAD] is None else [])
            for view in (storage, *self._views_of(storage)):
                self._foreign.of(view)
        self.written[storage] = None
        step.value, step.caller = np.array(storage.values[... if step.index is None else step.index]), self.caller()
        is_constant = step.source is None and step.old is None
        if step.source is not None:
            self.followed.add(storage)
        elif is_constant and self.recorder.follows_host and not storage.is_bookkeeping:
            self.round_trips.note_write(step, len(self.steps) - self._passive)
        is_setup = is_constant and not step.in_custom and len(self.steps) == self._passive
        if is_setup and storage.channels[GRAD] is None:
            self._set_initial(step, step.where)
        else:
            self._adding_to.append(step)
            self._passive += step.may_be_input

    def _set_initial(self, step: HostWrite, where: Any) -> None:
        self.initial[step.storage][where] = step.value[where] if isinstance(where, np.ndarray) else step.value

    def _fold_new_inputs(self) -> None:
        start, steps = Reads(), self.steps[:]
        self.steps[:] = [start]
        for step in steps:
            if not (isinstance(step, HostWrite) and step.may_be_input):
                self.steps.append(step)
            elif step.hides is None:
                self._set_initial(step, step.where)
            else:
                self.steps.append(replace(step, source=self._as_input(step, start), may_be_input=False, set_aside=None))
        for read in start.used:
            initial = self.initial[read.storage]
            read.value = initial if read.index is None else initial.item(read.index)

    def _as_input(self, step: HostWrite, start: Reads) -> Node | None:
        if (where := self.recorder.inputs.unread(step)) is None:
            return None
        self._set_initial(step, where)
        start.used[read := Read(start, step.storage, step.index, None)] = None
        return read if step.index is not None else _PartlyInput(read, where, step.value)

    def _views_written_by(self, step: Launch) -> list[Storage]:
        written = (
            array
            for buffer, array in zip(step.program.arrays, step.arrays, strict=True)
            if buffer in step.program.writes
        )
        return [view for array in written for view in self._views_of(array)]

    def _views_of(self, storage: Storage) -> list[Storage]:
        """If it has a derivative. A write to it changes them too, and that is not the host's doing."""
        if not (storage.foreign and self.recorder.activity.is_varied(storage)):
            return []
        return [view for view in self._foreign if memory.overlap(view.values, storage.values)]

    def _notice_unseen_writes(self, storages: Iterable[Storage]) -> None:
        for storage in filter(self._foreign.__contains__, storages):
            earlier, latest = self._foreign[storage], self._foreign.of(storage)
            if latest is not earlier:
                before, now = (saved.pairs[0][1].copy() for saved in (earlier, latest))
                # The tape cannot see the write, so it lets the gradient through as it would for `+=`.
                old = None if storage.channels[GRAD] is None else before
                write = HostWrite(storage, None, now, None, old=old, mask=now != before, unseen=True)
                write.caller, self.written[storage] = self.caller(), None
                self._adding_to.append(write)

    def _first_use(self, storage: Storage) -> None:
        self._tell_of_first_use(storage)
        self.initial[storage] = sparse_copy(storage.values)
        if storage.foreign and storage.values.size and not storage.on_device:
            views = self._views.setdefault(memory.allocation(storage.values)[0], [])
            # A replay's launches will write there, so what Python has put there since must be a step.
            self._notice_unseen_writes([view for view in views[-_MOST_VIEWS:] if view in self.written])
            views.append(storage)


def element_name(name: str, buffer: Buffer | None, index: Sequence[int], storage: Storage | None = None) -> str:
    if storage and storage.pool:
        index = storage.pool.cell_at(storage, index)
    rank = len(index) - (buffer.element_rank if buffer else 0)
    offset = buffer.offset if buffer and buffer.offset and not (storage and storage.pool) else [0] * rank
    outer = ", ".join(str(i + start) for i, start in zip(index[:rank], offset, strict=True))
    inner = ", ".join(map(str, index[rank:]))
    return f"{name}[{outer or 'None'}]" + (f"[{inner}]" if inner else "")
