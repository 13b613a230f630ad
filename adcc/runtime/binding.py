"""Blocks of arguments: a program's code bound to the addresses of its memory."""

from __future__ import annotations

import struct
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Generic, NoReturn, TypeVar

from adcc.compiler.passes import Variant
from adcc.emit.abi import CHANNELS, SLOT
from adcc.ir.nodes import DUAL, GRAD, Buffer
from adcc.runtime.code import Code
from adcc.runtime.copies import SMALL, sample_step
from adcc.runtime.log import Place, Source, Writer, log, places_of
from adcc.runtime.reports import deferred, raise_failure
from adcc.runtime.storage import Storage

_Code = TypeVar("_Code", bound=Code)
NOT_GRANTED = Writer()


class Quick:
    """All that an ordinary launch off a tape takes; `lang/shortcuts.py` spells it out, to save the calls."""

    __slots__ = ("call", "header", "pack", "program", "source")

    def __init__(self, bound: Binding | None = None, source: Writer = NOT_GRANTED, header: bytes = b"") -> None:
        self.program, self.source, self.header = bound and bound.program, source, header
        self.pack, self.call = bound and bound.pack, bound and bound.call


def fail(status: int, block: bytes) -> NoReturn:
    log.start_generation()  # a replay would not stop where the launch did
    raise_failure(status, block)


class SameArrays(list[Storage]):
    """Arrays that are launched together again and again, so that their addresses are worth remembering."""

    header: tuple[Binding | None, bytes] = (None, b"")
    source: tuple[Code | None, Any] = (None, None)
    quick = Quick()
    taped_source: tuple[Code | None, Any] = (None, None)


class PackedArrays(bytes):
    """Arrays in the host's memory as a block of arguments holds them. Keeps none alive, and no tape can take it.

    It serves one program. The foreign arrays lie at `places`, and are at `positions` among the kernel's arguments.
    """

    source: Source
    places: tuple[Place, ...]
    positions: Sequence[int]
    sampled: Sequence[tuple[int, int]]  # each position, with the step between the elements that the log keeps, or 0
    quick = Quick()

    @classmethod
    def of(cls, program: Code, arrays: Sequence[Storage], positions: Sequence[int]) -> PackedArrays:
        packed = cls(b"".join([struct.pack(f"={CHANNELS}Q", *array.addresses) for array in arrays]))
        packed.source, packed.places, packed.positions = log.source(program, arrays), places_of(arrays), positions
        steps = [1 if a.values.nbytes <= SMALL else sample_step(a.values.size) for a in arrays if a.foreign]
        packed.sampled = [(k, step * kept) for k, step, kept in zip(positions, steps, packed.source.kept, strict=True)]
        return packed


class Binding(Generic[_Code]):
    """One variant of a program, bound to the addresses that its fields' channels have now.

    `stand_ins` take the places of storages, to lend them derivatives that they do not declare.
    """

    def __init__(self, program: _Code, variant: Variant, stand_ins: Mapping[Storage, Storage] | None = None) -> None:
        self.program, self.variant, self._stand_ins = program, variant, stand_ins
        self.executable = program.executable(variant)
        self.call = self.executable.call
        layout = program.layout
        self.pack = struct.Struct(layout.format).pack
        self._with_duals = variant.duals or frozenset()
        self.header = self._addresses(layout.fields, [program.fields[buffer] for buffer in layout.fields])
        self.moves = Storage.moves
        self._writes_gradients = variant.direction != "forward" or bool(program.sets_gradients)
        self.pack_plain = partial(self.pack, self.header)
        self.is_plain = not (layout.arrays or layout.cells or program.kernel.seed or program.sets_gradients)

    def _addresses(self, buffers: Sequence[Buffer], storages: Sequence[Storage]) -> bytes:
        backend, addresses = self.program.backend, list[int]()
        is_for_a_tape = self.variant.direction == "adjoint"  # which keeps track of what it writes to gradients
        for buffer, given in zip(buffers, storages, strict=True):
            storage = self._stand_ins.get(given, given) if self._stand_ins else given
            for channel in self.program.channels[buffer] | ({GRAD} if buffer in self.variant.followed else set()):
                if storage.channels[channel] is None or not is_for_a_tape:
                    storage.channel(channel)
                if buffer in self._with_duals:
                    storage.channel(channel | DUAL)
            storage.is_bound = True
            is_here = storage.on_device is backend.on_device
            addresses += storage.addresses if is_here else backend.addresses_from_elsewhere(storage)
        return struct.pack(f"={len(addresses)}Q", *addresses)

    def block(self, inputs: Sequence[Any], arrays: Sequence[Storage]) -> tuple[bytes, Any]:
        """The block of arguments, and the scratch memory that it points to."""
        layout, header, scratch = self.program.layout, self.header, None
        if type(arrays) is SameArrays:
            known = arrays.header
            if known[0] is not self:
                known = arrays.header = self, header + self._addresses(layout.arrays, arrays)
            header = known[1]
        elif isinstance(arrays, PackedArrays):
            header += arrays
        elif layout.arrays:
            header += self._addresses(layout.arrays, arrays)
        if layout.cells:
            scratch, address = self.program.backend.scratch(len(layout.cells) * CHANNELS)
            header += address.to_bytes(SLOT, "little")
        return self.pack(header, *inputs), scratch

    def run(self, inputs: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        if self.program.sets_gradients and not isinstance(arrays, PackedArrays):
            self.program.note_seeds(arrays)
        if self._writes_gradients:
            for storage in self.program.fields.values():
                storage.dirty = None
        block, scratch = self.block(inputs, arrays)
        status = self.call(block)
        if status or deferred:
            raise_failure(status, block)
        return () if scratch is None else self.program.results(scratch)
