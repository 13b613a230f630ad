"""Lets a recorder work in the program's own fields and arrays, and leave no trace in them."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from adcc.interop.functions import Lent
from adcc.lang.ad.operands import refuse_nesting
from adcc.runtime.storage import Storage
from adcc.tape.recorder import Recorder
from adcc.tape.snapshot import Snapshot

# Any two functions may share fields, and frameworks call from threads of their own.
lock = threading.RLock()


def refuse_open_tape() -> None:
    refuse_nesting("a function from `to_torch` or `to_jax`")


@contextmanager
def isolated(recorder: Recorder, on_first_use: Callable[[Storage], None] | None = None) -> Iterator[Snapshot]:
    """Undoes all that is done to the storages that the recorder first uses in the block. Hold the lock."""
    refuse_open_tape()

    def add(storage: Storage) -> None:
        if not isinstance(storage, Lent):
            snapshot.isolate(storage)
            if on_first_use:
                on_first_use(storage)

    with Snapshot() as snapshot:
        recorder.on_first_use = add
        try:
            yield snapshot
        finally:
            recorder.observer = recorder.on_first_use = None  # so that the copies are freed at once
            for storage in recorder.storages:
                storage.claimant = None  # a framework's thread lives on, but has done with it
