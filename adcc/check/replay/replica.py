"""Where replays happen: the user's memory and programs, or copies of them in f64."""

from __future__ import annotations

import copy
import ctypes
from collections.abc import Sequence
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import numpy as np

from adcc.check.replay.copies import release, zeros_alike
from adcc.check.replay.history import History
from adcc.check.replay.widen import has_narrow_floats, widen
from adcc.ir.nodes import GRAD, Kernel, Message, Stmt
from adcc.ir.rewrite import Rewriter, map_stages
from adcc.ir.types import I64
from adcc.runtime import memory
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage

ENDLESS_LOOP = Message("error", "endless-loop", "this loop does not end when it is replayed in f64")


class Replica:
    """Memory that needs no widening is used in place, since a custom gradient may reach it behind our back.

    A `wide` replica is for moved inputs, so it also stops any `while` loop after `trip_limit` trips.
    """

    def __init__(self, history: History, *, wide: bool) -> None:
        self.history = history
        self.wide = wide
        self.python_sees_wide = True
        self.trip_limit = Storage.allocate(I64, ())
        self.trip_limit.values[...] = I64.limits[1]
        self._twins: WeakKeyDictionary[Storage, Storage] = WeakKeyDictionary()
        self._mirrored: WeakKeyDictionary[Storage, Storage] = WeakKeyDictionary()
        self._blocks: WeakValueDictionary[tuple[int, int, np.dtype], np.ndarray] = WeakValueDictionary()
        self._kernels: dict[Program, Kernel] = {}
        self._programs: dict[Program, Program] = {}
        self._limit = self.trip_limit.field_buffer("trip_limit", I64, needs_grad=False)

    def of(self, variation: History) -> Replica:
        """The same memory and programs, for a variation of the history."""
        other = copy.copy(self)
        other.history = variation
        return other

    def twin(self, storage: Storage) -> Storage:
        twin = self._twins.get(storage)
        if twin is not None:
            return twin
        values = storage.values
        # PyTorch's graph may have saved a tensor that it computed, so moved values must not go there.
        is_saved = storage.foreign and bool(self.history.followed)
        widens = self.wide and values.dtype.kind == "f" and (values.itemsize < 8 or is_saved)
        if not widens and (values.flags.writeable or storage not in self.history.written):
            return storage
        if behind := self.history.gradient_behind(storage):
            owner, start = behind
            gradient = self.twin(owner).channel(GRAD).reshape(-1)[start : start + values.size]
            return self._twins.setdefault(storage, Storage(gradient.reshape(values.shape), foreign=True))
        twin = self._twins[storage] = self._copy_of(storage, np.dtype(np.float64) if widens else values.dtype)
        if storage.foreign and values.flags.writeable:
            self._mirrored[storage] = twin
        return twin

    def _copy_of(self, storage: Storage, dtype: np.dtype) -> Storage:
        values, gradient = storage.values, storage.channels[GRAD]
        if storage.foreign and values.size:
            values, gradient = (
                self._view_of(values, dtype),
                None if gradient is None else self._view_of(gradient, dtype),
            )
        else:
            values = zeros_alike(values, dtype)
            gradient = None if gradient is None else zeros_alike(values)
            is_reloaded = storage in self.history.written
            values[...] = self.history.initial[storage] if is_reloaded else storage.values
        twin = Storage(values, gradient, foreign=storage.foreign)
        twin.name, twin.stops_gradient = storage.name, storage.stops_gradient
        return twin

    def _view_of(self, array: np.ndarray, dtype: np.dtype) -> np.ndarray:
        """Views of one block of memory stay so."""
        start, size = memory.allocation(array)
        skipped, item = (memory.address(array) - start) % array.itemsize, array.itemsize
        if (block := self._blocks.get(key := (start + skipped, size, array.dtype))) is None:
            contents = ctypes.string_at(start + skipped, (size - skipped) // item * item)
            block = self._blocks[key] = np.frombuffer(contents, array.dtype).astype(dtype)
        offset, *strides = (n // item * block.itemsize for n in (memory.address(array) - key[0], *array.strides))
        return np.ndarray(array.shape, block.dtype, block, offset, strides)

    def values(self, storage: Storage) -> np.ndarray:
        return self.twin(storage).values

    def load(self, contents: dict[Storage, np.ndarray], boxes: dict[Storage, Any]) -> None:
        """Gives all that the tape writes these values: within its box, if it has one."""
        # Last first, since a storage may be a view of one that was copied before it had changed.
        for storage in filter(self.history.written.__contains__, reversed(self.history.storages)):
            box = boxes.get(storage, ...)
            np.copyto(self.values(storage)[box], contents[storage][box])

    def set_gradients(self, seeds: dict[Storage, np.ndarray]) -> None:
        for storage in self.history.storages:
            if (gradient := self.twin(storage).channels[GRAD]) is None:
                continue
            if storage in seeds:
                self.twin(storage).channel(GRAD)[...] = seeds[storage]
            else:
                memory.zero(gradient)

    def release(self, channels: Sequence[int]) -> None:
        """Frees these channels of the fields, for a history that is large. Their next use must write them first."""
        for storage in self.history.storages if self.history.is_large else ():
            for array in (self.twin(storage).channels[channel] for channel in channels):
                if array is not None and not storage.foreign:
                    release(array)

    def release_originals(self) -> None:
        """Frees the declared values that this replica has copies of, and that a reset and a replay bring back."""
        for storage in self.history.written if self.history.is_large and not self.history.final.values else ():
            if self.twin(storage) is not storage and not storage.foreign:
                release(storage.values)

    # NumPy arrays and tensors, which Python reads and writes directly

    def publish(self) -> None:
        for original, twin in self._mirrored_arrays():
            np.copyto(original, twin, casting="unsafe")

    def absorb(self) -> None:
        """Takes what Python has changed since `publish`, and keeps the rest at its full precision."""
        for original, twin in self._mirrored_arrays():
            np.copyto(twin, original, where=original != twin.astype(original.dtype))

    def _mirrored_arrays(self) -> list[tuple[np.ndarray, np.ndarray]]:
        if not self._mirrored:
            return []
        return [
            (storage.channel(channel), twin.channel(channel))
            for storage, twin in self._mirrored.items()
            for channel in (0, GRAD)
            if storage.channels[channel] is not None
        ]

    # Programs

    def kernel(self, program: Program) -> Kernel:
        """The program's IR for this replica, with its buffers in their old order."""
        if program not in self._kernels:
            kernel = program.kernel
            if self.wide and has_narrow_floats(kernel):
                kernel = widen(kernel)
            ops = {stmt.op for stmt in kernel.walk()}
            if "print" in ops or (self.wide and "while" in ops):
                kernel = map_stages(kernel, lambda stage: _Guard(self).run(stage))
                kernel = replace(kernel, buffers=(*kernel.buffers, self._limit))
            self._kernels[program] = kernel
        return self._kernels[program]

    def program(self, program: Program) -> Program:
        if program not in self._programs:
            kernel = self.kernel(program)
            pairs = zip(program.kernel.buffers, kernel.buffers, strict=False)
            fields = {new: self.twin(program.fields[old]) for old, new in pairs if old in program.fields}
            if self._limit in kernel.buffers:
                fields[self._limit] = self.trip_limit
            is_same = kernel is program.kernel and fields == program.fields
            self._programs[program] = program if is_same else Program(kernel, fields, program.pipeline.options)
        return self._programs[program]


class _Guard(Rewriter):
    """Drops prints, and limits `while` loops."""

    def __init__(self, replica: Replica) -> None:
        super().__init__()
        self.limit = replica._limit

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op == "while":
            limit = self.b.load(self.limit, ())
            self.copy_loop(stmt, lambda trip, carried: self.b.check(self.b.op("lt", trip, limit), ENDLESS_LOOP))
        elif stmt.op != "print":
            super().stmt(stmt)
