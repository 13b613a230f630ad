"""Makes a history of a hand-made chain: its forward launches on a tape, and its own backward pass beside that."""

from collections import Counter
from collections.abc import Collection, Sequence

import numpy as np

from adcc.check.replay.history import History
from adcc.check.report import Finding, finding
from adcc.check.watch.events import Event, Launched, Looked, Written, play
from adcc.check.watch.passes import Pass, forward_start, gradients_read
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import GRAD
from adcc.runtime import memory
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.access import host_write


class Chain:
    """The `ByHand` of one pass. It is empty if no launch came before it."""

    name, is_a_step = "this backward pass", False

    def __init__(self, done: Pass) -> None:
        self._pass, events = done, done.recording.events
        self.start, self._left_out = forward_start(done)
        # Several passes may follow one forward pass, as for the rows of a Jacobian.
        self._forward = [e for e in events[self.start : done.begin] if not (isinstance(e, Launched) and e.roles.reads)]
        self._backward = done.backward
        self._launches = [event for event in self._backward if isinstance(event, Launched)]
        self.span: Span | None = self._backward[0].caller
        self.caller: Span | None = None
        self.stale, self._seeded = done.stale, set[Storage]()
        writes = [event for event in self._backward if isinstance(event, Written) and not event.is_zero]
        self.holds_data = any(write.storage.values.dtype.kind == "f" for write in writes) or any(
            isinstance(event, Looked) and not event.channel and event.storage.channels[GRAD] is not None
            for event in self._backward
        )
        others = [*events[done.recording.base : done.begin], *done.afterwards]
        self.scratch: Collection[Storage] | None = _written(self._backward) - _written(others)

    def __bool__(self) -> bool:
        return self.start < self._pass.begin

    @property
    def may_start_earlier(self) -> bool:
        """Whether no launch before its first shows that the forward pass began within the recording."""
        return not any(isinstance(event, Launched) for event in self._pass.recording.events[: max(self.start - 64, 0)])

    def forward(self) -> None:
        play(self._forward, self._note)

    def seed(self, seeds: dict[Storage, np.ndarray]) -> None:
        for storage in self._pass.recording.storages:
            if storage in seeds or (storage.channels[GRAD] is not None and storage in self._seeded):
                host_write(storage, GRAD, None, seeds.get(storage, 0))

    def backward(self) -> None:
        play(self._backward, self._note)

    def place_of(self, program: Program) -> Span | None:
        return next((e.caller for e in self._launches if e.is_grad and e.key[0] == program.origin.family), None)

    def _note(self, event: Event) -> None:
        self.caller = event.caller

    def record(self, memory_limit: int | None, *, is_last: bool) -> History:
        """Leaves the seeds in the gradients."""
        self._pass.recording.rewind(self.start, is_last=is_last)
        history = History(memory_limit=memory_limit)
        history.by_hand, history.caller = self, lambda: self.caller

        def note(event: Event) -> None:
            self._note(event)
            if isinstance(event, Looked) and not event.channel and event.storage.channels[GRAD] is not None:
                history.round_trips.note_read(event.caller)

        with history.recorder.opened():
            play(self._forward, note)
        self._seeded = {s for s in self._pass.recording.storages if s.channels[GRAD] is not None} & _set(self._forward)
        for launch in self._launches:
            for storage in launch.program.storages(launch.arrays).values():
                if storage in self._pass.recording.storages:
                    history.recorder.use(storage)
        history.recorder.seeded.clear()
        self._drop_leftovers(history)
        if (loss := self._pass.implied) is not None and not loss.channel(GRAD).any():
            loss.channel(GRAD).fill(1)
        return history

    def _drop_leftovers(self, history: History) -> None:
        """What an earlier backward pass left in a computed field is no seed, unless the program set it again."""
        events, base = self._pass.recording.events, self._pass.recording.base
        earlier = [k for k in range(self._pass.begin) if isinstance(e := events[k], Launched) and e.roles.reads]
        if not earlier:
            return
        since = events[earlier[-1] + 1 : self._pass.begin] if earlier[-1] < base else self._forward
        left = {s for k in earlier if isinstance(e := events[k], Launched) for s in e.roles.sets}
        for storage in left.intersection(history.storages):
            writes = [e for e in since if isinstance(e, Written) and e.channel == GRAD and e.storage is storage]
            if all(e.index is not None for e in writes) and storage not in _set([e for e in since if e not in writes]):
                memory.zero(storage.channel(GRAD))
                play(writes)

    def inputs(self, history: History) -> list[Storage]:
        """Those whose gradients the program computes or uses, and does not clear or change afterwards."""
        afterwards = self._pass.afterwards
        used = gradients_read(afterwards)
        setters = Counter(storage for launch in self._launches for storage in launch.roles.sets)
        writers = Counter(s for event in self._forward if isinstance(event, Launched) for s in event.roles.writes)
        # What a solver iterates on gets a gradient once, by its last value: that is none by its first.
        computed = {storage for storage, count in setters.items() if count >= min(writers[storage], 2)}
        wiped = set().union(*(launch.roles.wipes for launch in self._launches))
        for event in self._backward:
            if isinstance(event, Written) and event.channel == GRAD:
                (wiped if event.is_zero else computed).add(event.storage)
        patched = {e.storage for e in afterwards if isinstance(e, Written) and e.channel and not e.is_zero}
        chosen = (computed - wiped.intersection(history.written) | used) - patched
        declared = (storage for storage in history.storages if storage.channels[GRAD] is not None)
        return [s for s in declared if s in chosen and not (s.values.size == 1 and s.channel(GRAD).any())]

    def findings(self) -> list[Finding]:
        if (launch := self._left_out) is None:
            return []
        name = launch.program.kernel.name
        message = f"the loop's earlier launches of `{name}` are not reversed, so the gradient leaves those steps out"
        remedy = f"call `{name}.grad` for each of them, unless the gradient is meant to be truncated"
        related = [("they are launched here", launch.caller)]
        span = self.place_of(launch.program)
        return [finding("cut-gradient", span, message, remedy, level="warning", kernel=name, related=related)]


def _written(events: Sequence[Event]) -> set[Storage]:
    by_python = {event.storage for event in events if isinstance(event, Written) and not event.channel}
    return by_python.union(*{event.roles.writes for event in events if isinstance(event, Launched)})


def _set(events: Sequence[Event]) -> set[Storage]:
    """Those whose gradients the events set."""
    by_python = {e.storage for e in events if isinstance(e, Written) and e.channel == GRAD and not e.is_zero}
    return by_python.union(*{event.roles.sets for event in events if isinstance(event, Launched)})
