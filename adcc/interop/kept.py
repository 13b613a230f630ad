"""The tapes that calls keep for their backward passes, within one allowance of memory for all of them.

Dropping a tape is always safe, since its call can record it again. Everything here needs the bridges' lock.
"""

from __future__ import annotations

import itertools
import weakref
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from adcc.interop.functions import Lent, give_back
from adcc.interop.isolation import isolated
from adcc.runtime import claims, memory
from adcc.runtime.config import settings
from adcc.runtime.storage import Storage
from adcc.tape.budget import PLAIN_SHARE
from adcc.tape.recorder import Recorder
from adcc.tape.snapshot import Saved

_ALLOWANCE = 256 << 20
OBJECT_BYTES = 512  # roughly, Python's objects for a step or for a copy


def allowance() -> int:
    """Under a limit, what one tape may hold before it turns to checkpoints."""
    limit = settings.options.memory_limit
    return _ALLOWANCE if limit is None else limit // PLAIN_SHARE


class KeptTape:
    """A reversing recorder, with the memory as its forward pass left it. Make it before that memory is put back.

    `start` has the call's first values, `inputs` the storages of the arrays `given`, and `outputs` the results'.
    """

    def __init__(
        self,
        recorder: Recorder,
        start: Mapping[Storage, Saved],
        given: Sequence[np.ndarray],
        inputs: Sequence[Storage],
        outputs: Sequence[Storage],
    ) -> None:
        self._recorder, self._inputs, self._outputs = recorder, inputs, outputs
        self._borrowed = {n: memory.address(array) for n, array in enumerate(given) if inputs[n].values is array}
        self._final = {key: saved if saved.is_current() else Saved([key.values]) for key, saved in start.items()}
        self._keep_channels()
        own = [key.values for key, saved in self._final.items() if saved is not start[key]]
        own += [s.values for n, s in enumerate(inputs) if isinstance(s, Lent) and n not in self._borrowed]
        own += [array for channels in self._channels.values() for array in channels[1:] if array is not None]
        objects = OBJECT_BYTES * (len(recorder.journal) + len(own))
        self.nbytes = recorder._meter.bytes + sum(array.nbytes for array in own) + objects
        weakref.finalize(self, give_back, inputs)

    def fits(self, given: Sequence[np.ndarray]) -> bool:
        """Whether the inputs that it reads in place are still where they were."""
        return all(memory.address(given[number]) == address for number, address in self._borrowed.items())

    @contextmanager
    def resumed(self) -> Iterator[tuple[Recorder, Sequence[Storage], Sequence[Storage]]]:
        """Gives the recorder, the inputs and the outputs, as the forward pass left them but with no derivatives."""
        with isolated(self._recorder) as snapshot:
            for storage in self._channels:
                claims.claim(storage)
                if not isinstance(storage, Lent):
                    snapshot.isolate(storage)
            for storage, channels in self._channels.items():
                for channel, array in enumerate(channels[1:], 1):
                    storage.attach(channel, array)
                    if array is not None:
                        memory.zero(array)
            for saved in self._final.values():
                saved.restore()
            try:
                yield self._recorder, self._inputs, self._outputs
            finally:
                self._keep_channels()  # a custom backward function may have bound more

    def _keep_channels(self) -> None:
        """The recorder's blocks hold the addresses of these very arrays."""
        self._channels = {storage: storage.channels[:] for storage in self._recorder.storages}


class Shelf:
    """Holds a call's tape until the tape is dropped, the shelf dies, or newer tapes need the room."""

    def __init__(self) -> None:
        self.tape: KeptTape | None = None

    def put(self, tape: KeptTape) -> None:
        self.tape = tape
        _ledger.add(self, tape)

    def clear(self) -> None:
        """Needs no lock."""
        self.tape = None


class _Ledger:
    """A tape may die on any thread and between any two lines, so its death is only noted then, and counted later."""

    def __init__(self) -> None:
        self._entries: OrderedDict[int, tuple[weakref.ref[Shelf], int]] = OrderedDict()
        self._numbers, self._dead, self._bytes = itertools.count(), deque[int](), 0

    def add(self, shelf: Shelf, tape: KeptTape) -> None:
        self._entries[number := next(self._numbers)] = weakref.ref(shelf), tape.nbytes
        self._bytes += tape.nbytes
        weakref.finalize(tape, self._dead.append, number)

    def make_room(self) -> None:
        """Call it before recording a tape. The oldest go first, since a backward pass comes to them last."""
        while self._dead:
            self._bytes -= self._entries.pop(self._dead.pop(), (None, 0))[1]
        while self._bytes > allowance():
            reference, size = self._entries.popitem(last=False)[1]
            self._bytes -= size
            if shelf := reference():
                shelf.clear()


_ledger = _Ledger()
make_room = _ledger.make_room
