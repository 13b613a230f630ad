"""A back end that runs kernels on the CPU, but keeps memory as a GPU does. So it sees all that is done to it."""

from __future__ import annotations

import bisect
import ctypes
import functools
import math
import struct
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from adcc.compiler.build import Build
from adcc.compiler.passes import Variant
from adcc.driver.export.interface import accessed
from adcc.driver.export.tape.operations import WHOLE, Allocation, Call, Copy, Fill, Kind, Operation, Upload
from adcc.emit.abi import FAILED, SLOT, Layout
from adcc.ir.diagnostics import AdccError
from adcc.ir.nodes import GRAD, Buffer, Const, Role
from adcc.parse.trace import error
from adcc.runtime import memory, native
from adcc.runtime.backend import Backend
from adcc.runtime.cuda.arrays import DeviceArray
from adcc.runtime.cuda.moves import read_move
from adcc.runtime.reports import deferred

_Function = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)


class Tracer(Backend):
    """It lists `operations` from `start` on. Before the host reads anything, it calls `on_read`, which may refuse."""

    on_device = hides_values = True
    largest_stretch, least_logged_box = 0, 2**62  # each save has an allocation, and a size that no value decides

    def __init__(self) -> None:
        self.operations: list[Operation] = []
        self.constants = bytearray()
        self.on_read: Callable[[], None] = lambda: None
        self.refusal: AdccError | None = None  # which the script may have caught
        self._thread: int | None = None
        self._starts: list[int] = []
        self._allocations: dict[int, tuple[Allocation, weakref.ref[np.ndarray]]] = {}
        self._offsets: dict[bytes, int] = {}  # in the constants
        self._uploaded: dict[bytes, Allocation] = {}
        self._mover = _entry_point(self._move)
        self.mover = _address_of(self._mover), 0

    def start(self) -> None:
        self._thread = threading.get_ident()

    def stop(self) -> None:
        self._thread = None

    @property
    def is_tracing(self) -> bool:
        return self._thread is not None

    def refuse(self, message: str, remedy: str) -> AdccError:
        self.refusal = self.refusal or error("not-exportable", message, remedy)
        return self.refusal

    def place(self, address: int) -> tuple[Allocation | None, int]:
        """The allocation that holds the address, and the offset in that."""
        if position := bisect.bisect(self._starts, address):
            allocation, contents = self._allocations[start := self._starts[position - 1]]
            if address < start + allocation.size and contents() is not None:
                return allocation, address - start
        return None, address

    def constant(self, contents: bytes) -> int:
        if contents not in self._offsets:
            self._offsets[contents] = len(self.constants)
            self.constants += contents + bytes(-len(contents) % SLOT)
        return self._offsets[contents]

    # As a back end

    def zeros(self, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]) -> DeviceArray:
        return DeviceArray.zeros(self, dtype, shape, strides)

    def executable(self, build: Build, variant: Variant) -> Any:
        return _Executable(self, build, variant, super().executable(build, variant))

    def scratch(self, slots: int) -> tuple[DeviceArray, int]:
        scratch = self.zeros(np.dtype(np.uint64), (slots,), (SLOT,))
        return scratch, scratch.address

    def scratch_array(self, scratch: DeviceArray) -> DeviceArray:
        return scratch

    def scratch_bytes(self, scratch: DeviceArray) -> np.ndarray:
        return scratch.download()

    def addresses_from_elsewhere(self, storage: Any) -> Sequence[int]:
        return storage.addresses

    # As the memory of a `DeviceArray`

    def allocate(self, size: int) -> tuple[object, int]:
        contents = memory.host_zeros(np.dtype(np.uint8), [size := max(size, 1)], [1])
        address = memory.address(contents)
        first, last = (bisect.bisect_left(self._starts, end) for end in (address, address + size))
        for freed in self._starts[first:last]:
            del self._allocations[freed]
        self._starts[first:last] = [address]
        self._allocations[address] = Allocation(size, not self.is_tracing), weakref.ref(contents)
        return contents, address

    def upload(self, destination: int, source: int, size: int) -> None:
        if self.is_tracing and size:
            self._note(Upload(size), [destination, self.constant(ctypes.string_at(source, size))], [0])
        ctypes.memmove(destination, source, size)

    def download(self, destination: int, source: int, size: int) -> None:
        if self.is_tracing:
            self.on_read()
        ctypes.memmove(destination, source, size)

    def _move(self, block: int) -> int:
        to, source, filling, item, axes = read_move(block)
        shape, dtype = [axis.extent for axis in axes], np.dtype(f"u{item}")
        if not math.prod(shape):
            return 0
        if self.is_tracing and source:
            self._note(Copy(item, axes), [to, source], [0, 1])
        elif self.is_tracing:
            self._note(Fill(item, axes, not filling), [to, *[filling] * bool(filling)], [0])
        values = _view(source, dtype, shape, [axis.src_stride for axis in axes]) if source else filling
        _view(to, dtype, shape, [axis.dst_stride for axis in axes])[...] = values
        return 0

    # Tracing

    def _note(self, kind: Kind, words: list[int], addresses: Sequence[int], lent: Any = None) -> None:
        if self._thread != threading.get_ident():
            raise self.refuse("another thread uses fields here, while the tape is open", "do this on the tape's thread")
        places: list[Allocation | None] = [(lent or {}).get(number) for number in range(len(words))]
        for number in addresses:
            allocation, offset = self.place(words[number])
            assert allocation is not None
            if allocation.is_old and allocation.start is None:
                allocation.start = ctypes.string_at(words[number] - offset, allocation.size)
            places[number], words[number] = allocation, offset
        self.operations.append(Operation(kind, tuple(words), tuple(places)))

    def note_call(self, call: Call, layout: Layout, uses: dict[Buffer, bool], block: int) -> None:
        """Addresses that it does not use become 0."""
        given = list(memoryview(ctypes.string_at(block, struct.calcsize(layout.format))).cast("Q"))
        header = layout.header_bytes // SLOT
        words, addresses, lent = [0] * header + given[header:], [header - 1] * bool(layout.cells), {}
        for buffer, is_written in uses.items():
            number = layout.offset(buffer) // SLOT
            if self.place(given[number])[0]:
                addresses.append(number)
            elif given[number] and buffer.role is Role.ARRAY:
                if is_written or buffer.channel or (buffer.needs_grad and given[number + GRAD]):
                    message = f"`{buffer.root.name}` is an array of Python's, and the kernel writes it or its gradient"
                    raise self.refuse(message, "use a field or a `ti.ndarray` that is made before the tape")
                slots = [layout.input_offset(n) // SLOT if not isinstance(n, Const) else None for n in buffer.shape]
                extents = [given[k] if k else n.value for k, n in zip(slots, buffer.shape, strict=True)]  # type: ignore[attr-defined]
                lent[number] = self._copy_of(given[number], buffer.dtype.numpy.itemsize * math.prod(extents))
        for number in addresses:
            words[number] = given[number]
        self._note(call, words, addresses, lent)

    def _copy_of(self, address: int, size: int) -> Allocation:
        """What a kernel only reads from an array of Python's is a constant."""
        if (contents := ctypes.string_at(address, size)) not in self._uploaded:
            copy = self._uploaded[contents] = Allocation(max(size, 1))
            self.operations.append(Operation(Upload(size), (0, self.constant(contents)), (copy, None)))
        return self._uploaded[contents]


class _Executable:
    uses_threads = True

    def __init__(self, tracer: Tracer, build: Build, variant: Variant, real: Any) -> None:
        self._tracer, self._build, self._variant, self._real = tracer, build, variant, real
        self._layout, self._entries = Layout(build.interface), dict[int, Any]()
        self.address = self._entry(WHOLE, real.address)
        self.call = native.entry(self.address)

    def stage_address(self, stage: int) -> int:
        real = self._real.stage_address(stage)
        return self.address if real == self._real.address else self._entry(stage, real)

    def _entry(self, stage: int, real: int) -> int:
        call, run = Call(self._build, self._variant, stage), _Function(real)

        def traced(block: int) -> int:
            if self._tracer.is_tracing:
                self._tracer.note_call(call, self._layout, self._uses, block)
            return run(block)

        return _address_of(self._entries.setdefault(stage, _entry_point(traced)))

    @functools.cached_property
    def _uses(self) -> dict[Buffer, bool]:
        return accessed([self._build.pipeline.after("tangent", self._variant).kernel])


def _entry_point(function: Callable[[int], int]) -> Any:
    def guarded(block: int) -> int:
        try:
            return function(block)
        except BaseException as failure:  # no exception can cross native code
            deferred[:] = [failure]
            return FAILED

    return _Function(guarded)


def _address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


def _view(address: int, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    contents = (ctypes.c_char * memory.reach(shape, strides, dtype.itemsize)).from_address(address)
    return np.ndarray(shape, dtype, memoryview(contents), 0, strides)
