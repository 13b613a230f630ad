"""Notices when another thread's launch takes part in what a tape differentiates."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from adcc.ir.diagnostics import AdccError, Diagnostic
from adcc.ir.nodes import GRAD
from adcc.parse.trace import caller_span
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.runtime.watchers import onlookers
from adcc.tape.activity import targets_of
from adcc.tape.journal import Journal

_REMEDY = "launch it from the thread that opened the tape, or before the tape"


@contextmanager
def refusing_strays(tape: Journal) -> Iterator[None]:
    """Such a launch may write constants to memory that the tape has not used yet, and anything to other memory."""
    spoiled: dict[Storage, Diagnostic] = {}

    def notice(program: Program, arrays: Sequence[Storage]) -> None:
        storages = program.fields if isinstance(arrays, bytes) else program.storages(arrays)

        def is_varied(storage: Storage | None) -> bool:
            return storage is not None and (
                storage.channels[GRAD] is not None or storage in tape.stand_ins or storage in spoiled
            )

        varied = {
            b for source, targets in targets_of(program).items() if is_varied(storages.get(source)) for b in targets
        }
        for buffer in program.writes:
            storage = storages.get(buffer)
            if (
                storage
                and storage not in spoiled
                and (storage in tape.storages or (buffer in varied and not storage.stops_gradient))
            ):
                message = f"`{program.kernel.name}` writes to `{buffer.name}` from another thread than the tape's"
                spoiled[storage] = Diagnostic("cut-gradient", message, caller_span() or program.kernel.span, _REMEDY)

    onlookers.append(notice)
    try:
        yield
    finally:
        onlookers.remove(notice)
    for storage, diagnostic in list(spoiled.items()):
        if storage in tape.storages:
            raise AdccError(diagnostic)
