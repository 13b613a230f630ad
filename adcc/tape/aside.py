"""Work that a tape must not record: it runs at once, and all that it writes is put back."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.context import Context, current
from adcc.tape.snapshot import Snapshot


class _Aside(Context):
    def __init__(self, snapshot: Snapshot) -> None:
        super().__init__()
        self._snapshot = snapshot

    def _keep(self, storage: Storage) -> None:
        if storage not in self._snapshot.values:
            self._snapshot.add(storage)

    def launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        storages = program.storages(arrays)
        for buffer in program.writes:
            self._keep(storages[buffer])
        return super().launch(program, scalars, arrays)

    def host_write(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None:
        self._keep(storage)
        super().host_write(storage, channel, index, value)


@contextmanager
def nested(inner: Context) -> Iterator[None]:
    """Opens a context of adcc's own, on the memory that the program's launches would go to now."""
    outer = current() or inner
    with inner.opened(), outer.redirecting(inner):
        yield


@contextmanager
def aside() -> Iterator[None]:
    with Snapshot() as snapshot, nested(_Aside(snapshot)):
        yield
