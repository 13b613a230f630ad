"""How a `Tape` block records and ends. A command that runs a script gives it a handler, to check or stop it."""

from collections.abc import Iterator
from contextlib import contextmanager

from adcc.runtime.storage import Storage
from adcc.tape.recorder import Recorder


class TapeHandler:
    def begin(self, loss: Storage, memory_limit: int | None) -> Recorder:
        """For a block that is being entered. The loss and the gradients are already zeroed."""
        return Recorder(memory_limit=memory_limit)

    def end(self, loss: Storage, recorder: Recorder) -> None:
        """For a block that ends without an exception. The recorder is closed and the seed is set."""
        recorder.backward()


handlers: list[TapeHandler] = []  # the last handles the tapes of all threads


@contextmanager
def handling_tapes(handler: TapeHandler | None) -> Iterator[None]:
    outer = len(handlers)
    handlers.extend([handler] if handler else [])
    try:
        yield
    finally:
        del handlers[outer:]
