"""The context at the end of a redirection whose launches must happen as they would with no tape."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

from adcc.chains.calls import reverse
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.access import host_read, host_write
from adcc.tape.context import Context, in_context


class OffTape(Context):
    is_off_tape = True

    def launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        with no_context():
            return program.launch(scalars, arrays)

    def launch_adjoint(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None:
        with no_context():
            reverse(program, scalars, arrays)

    def host_read(self, storage: Storage, channel: int, index: tuple[int, ...] | None) -> Any:
        with no_context():
            return host_read(storage, channel, index)

    def host_write(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        with no_context():
            host_write(storage, channel, index, value)


def no_context() -> AbstractContextManager[None]:
    return in_context(None)
