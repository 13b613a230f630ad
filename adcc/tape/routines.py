"""A loop that steps in place saves the same few boxes each time round, so that is worked out only once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from adcc.runtime import native
from adcc.runtime.commands import Command, Commands
from adcc.tape.watch import LEAST_BOX, Meter, Watch


class Routine:
    """What a step did to its watches, and its restores.

    Make it before the step, which must save all that it does before it runs, and then let it `learn`.
    """

    def __init__(self, key: object, watches: Sequence[Watch]) -> None:
        self.key, self._watches = key, watches
        self._found, self._sizes = [watch.needed[:] for watch in watches], [watch.saved_bytes for watch in watches]
        self._needed = [watch.needed for watch in watches]

    @staticmethod
    def suits(watches: Sequence[Watch]) -> bool:
        """Larger saves may go element by element, and foreign ones are shared."""
        return all(not watch.foreign and watch.is_on_host and watch.nbytes < LEAST_BOX for watch in watches)

    def learn(self, added: Sequence[Command]) -> bool:
        """Returns whether it can be repeated."""
        changes = zip(self._watches, self._sizes, strict=True)
        self._changes = [(watch, watch.needed[:], watch.saved_bytes - size) for watch, size in changes]
        self._size = sum(size for *_, size in self._changes)
        restores = [command for command in added if type(command.subject) is tuple]
        self._restores = [(f, subject[0], *native.around_source(block)) for f, block, subject in restores]
        self._own = next((k for k, command in enumerate(added) if type(command.subject) is not tuple), len(added))
        return len({id(command.subject[1]) for command in restores}) == len(restores) >= len(added) - 1

    def fits(self, key: object, meter: Meter) -> bool:
        return self.key == key and self._needed == self._found and meter.bytes + self._size <= meter.limit

    def repeat(self, commands: Commands, meter: Meter, own: Sequence[Command] = ()) -> None:
        """Saves, and lists the restores around the step's `own` command."""
        meter.admit(self._size)
        for watch, needed, size in self._changes:
            watch.needed[:] = needed
            watch.saved_bytes += size
        added: list[Any] = []
        for function, view, head, tail in self._restores:
            copy = view.copy(order="K")
            added.append((function, head + native.address(copy).to_bytes(8, "little") + tail, (view, copy)))
        added[self._own : self._own] = own
        commands.extend(added)
