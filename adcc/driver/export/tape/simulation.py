"""A recording as two functions over the caller's fields and a workspace."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adcc.driver.export.header import signature
from adcc.driver.export.interface import Interface
from adcc.driver.export.tape.dispatch import dispatched
from adcc.driver.export.tape.loops import Item, Loop, roll
from adcc.driver.export.tape.operations import Allocation, Call, Fill, Kind, Operation, Upload
from adcc.driver.export.tape.recording import Recording
from adcc.driver.export.tape.workspace import lay_out
from adcc.ir.nodes import GRAD, Buffer
from adcc.ir.types import FROM_NUMPY
from adcc.lang.container import Container
from adcc.lang.fields import PlainField
from adcc.runtime.native.views import Axis
from adcc.runtime.storage import Storage

WORKSPACE = ""  # which is no member's name


class Step(NamedTuple):
    """The key of an `Item`. A word that has a base, a member or the `WORKSPACE`, is an offset from that."""

    kind: Kind
    bases: tuple[str | None, ...]


class Routine(NamedTuple):
    symbol: str
    prototype: str
    workspace_macro: str
    workspace: int
    members: list[str]
    body: list[Item | Loop]


class Simulation:
    """`starts` has the contents with which the tape found each member that the caller must fill."""

    def __init__(self, recording: Recording, prefix: str, arch: str) -> None:
        self.interface, self.span = Interface(prefix, recording.inventory, arch), recording.span
        self._tracer, operations = recording.tracer, recording.tracer.operations
        self._memory_limit = recording.recorder._budget.limit or math.inf
        symbols = {
            name: (self.interface.symbol(name), self.interface.symbol(f"{name}_WORKSPACE"))
            for name in ("forward", "gradient")
        }
        touched = dict.fromkeys(place for operation in operations for place in operation.places if place)
        self._members: dict[Allocation, str] = {}
        self.starts: dict[str, np.ndarray] = {}
        results = set[Allocation]()
        containers = {container._storage: container for container in recording.inventory.containers.values()}
        for storage in dict.fromkeys([*containers, *recording.recorder.storages]):
            for channel, address in enumerate(storage.addresses if storage.on_device else ()):
                place = self._tracer.place(address)[0]
                if place and place in touched and (storage in containers or place.is_old):
                    buffer = _buffer(storage, containers.get(storage)).in_channel(channel)
                    member = self._members[place] = self.interface.member(storage, buffer)
                    results.update([place] * (channel != GRAD))
                    if place.start is not None and channel != GRAD and storage is not recording.loss:
                        self.starts[member] = np.frombuffer(place.start, storage.values.dtype)
        given = {place for place, member in self._members.items() if member in self.starts}
        first = [self._setting(place) for place in touched if place.start is not None and place not in given]
        forward = _needed([*first, *operations[: recording.forward]], results)
        self.forward = self._routine(forward, *symbols["forward"])
        self.gradient = self._routine(_needed([*first, *operations], set(self._members)), *symbols["gradient"])
        self.calls = list(dict.fromkeys(operation.kind for operation in operations if type(operation.kind) is Call))
        self.constants = bytes(self._tracer.constants)
        self.loss = recording.loss
        self.inputs = [
            storage
            for storage, field in self.interface.fields.items()
            if GRAD in field.members and storage is not self.loss
            if storage not in recording.recorder.written or storage.channel(GRAD).any()
        ]

    def _setting(self, place: Allocation) -> Operation:
        """Entering a tape sets the loss and the gradients, so each call does too."""
        assert place.start is not None
        if np.frombuffer(place.start, np.uint8).any():
            return Operation(Upload(place.size), (0, self._tracer.constant(place.start)), (place, None))
        return Operation(Fill(1, (Axis(1, 0, place.size),), is_zero=True), (0,), (place,))

    def _routine(self, operations: Sequence[Operation], symbol: str, macro: str) -> Routine:
        offsets, size = lay_out(operations, self._members, self._memory_limit)
        steps, words = [], []
        for kind, own, places in operations:
            steps.append(
                Step(kind, tuple([self._members.get(place, WORKSPACE) if place else None for place in places]))
            )
            words.append([word + offsets.get(place, 0) for word, place in zip(own, places, strict=True)])  # type: ignore[arg-type]
        used = {base for step in set(steps) for base in step.bases}
        members = [member for member in self.interface.members if member in used]
        prototype = signature(self.interface, symbol, True, ["void *workspace"])
        return Routine(symbol, prototype, macro, size, members, dispatched(roll(steps, words)))


def _needed(operations: Sequence[Operation], results: set[Allocation]) -> list[Operation]:
    """Without the copies and fills that neither the `results` nor a later operation gain from."""
    live, kept = set[Allocation | None](results), []
    for operation in reversed(operations):
        if type(operation.kind) is Call or operation.places[0] in live:
            live.update(operation.places)
            kept.append(operation)
    return kept[::-1]


def _buffer(storage: Storage, container: Container | None) -> Buffer:
    rank = 0 if container is None else len(container._element_shape)
    offset = [start for start, _ in container._home.bounds] if isinstance(container, PlainField) else []
    dtype = FROM_NUMPY[storage.values.dtype]
    return storage.field_buffer(storage.name, dtype, needs_grad=True, element_rank=rank, offset=offset * any(offset))
