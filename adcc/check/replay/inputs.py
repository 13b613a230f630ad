"""Which elements are inputs: those with a gradient that the work reads before it stores to them."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from adcc.check.replay.branches import Branches
from adcc.check.replay.copies import pieces, zeros_alike
from adcc.check.replay.history import History
from adcc.check.replay.instrument import Instrument, KernelEdit
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.compiler.boxes import Box, union, view_of
from adcc.ir.effects import ACCESSES
from adcc.ir.nodes import GRAD, Block, Const, Stmt, const
from adcc.ir.rewrite import Rewriter
from adcc.ir.types import U8, DType
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage

# What happens to an element. One that is loaded and then written is `UPDATED`.
# A sum that is read and then added to again, with no clearing between, is a `STATE`.
UNTOUCHED, STORED, LOADED, UPDATED, SUMMED, _SUM_READ, _SUM_CLEARED, STATE = range(8)
_MOVES = {
    "load": {UNTOUCHED: LOADED, SUMMED: _SUM_READ},
    "store": {UNTOUCHED: STORED, LOADED: UPDATED},
    "clear": {UNTOUCHED: STORED, LOADED: UPDATED, SUMMED: _SUM_CLEARED, _SUM_READ: _SUM_CLEARED},
    "accumulate": {UNTOUCHED: SUMMED, LOADED: UPDATED, _SUM_READ: STATE},
}


@dataclass(eq=False)
class Input:
    """The storage's elements within `box` that are in `mask`, or with none all of them. Entries count in C order."""

    name: str
    storage: Storage
    box: tuple[Any, ...]
    mask: np.ndarray | None

    @classmethod
    def where(cls, name: str, storage: Storage, mask: np.ndarray) -> Input:
        box = bounding_box(mask)
        return cls(name, storage, box, None if mask[box].all() else mask[box].copy())

    def pick(self, array: np.ndarray) -> np.ndarray:
        return array[self.box].reshape(-1) if self.mask is None else array[self.box][self.mask]

    def put(self, array: np.ndarray, entries: np.ndarray) -> None:
        view = array[self.box]
        view[... if self.mask is None else self.mask] = entries.reshape(view.shape) if self.mask is None else entries

    @cached_property
    def size(self) -> int:
        return self.storage.values[self.box].size if self.mask is None else int(self.mask.sum())

    @cached_property
    def positions(self) -> np.ndarray:
        """Among the storage's elements, counted in C order."""
        chosen = np.zeros(self.storage.values.shape, bool)
        chosen[self.box] = True if self.mask is None else self.mask
        return np.flatnonzero(chosen)

    def index(self, entry: int) -> tuple[int, ...]:
        return tuple(map(int, np.unravel_index(self.positions[entry], self.storage.values.shape)))


Entries = dict[Input, np.ndarray]  # a number for each entry of each input


def bounding_box(mask: np.ndarray) -> tuple[Any, ...]:
    box: list[slice] = []
    for axis in range(mask.ndim):
        used = np.flatnonzero(mask[tuple(box)].any(tuple(other for other in range(mask.ndim) if other != axis)))
        box.append(slice(used[0], used[-1] + 1) if used.size else slice(0))
    return (*box, ...)


def gradients_of(replica: Replica, inputs: Sequence[Input], channel: int = GRAD) -> Entries:
    return {item: np.array(item.pick(replica.twin(item.storage).channel(channel))) for item in inputs}


def find_inputs(
    replica: Replica, loss: Storage | None, wrt: Sequence[Storage] | None, branches: Branches | None = None
) -> list[Input]:
    """A sum that starts at zero is no input, unless it is a state. The same replay also fills in `branches`."""
    history = replica.history
    loaded = _loaded(history)
    chosen = [s for s in history.storages if s.channels[GRAD] is not None and s is not loss] if wrt is None else wrt
    touches = FirstTouches(history, [storage for storage in chosen if storage in history.written], branches)
    replayer = Replayer(replica, touches)
    if replayer.is_instrumented or touches.watched:
        replayer.reset()
        replayer.forward()
    inputs = []
    for storage in chosen:
        if storage in touches.watched:
            first = touches.of(storage)
            mask = _input_mask(history, storage, first)
            inputs += [Input.where(history.name(storage), storage, mask)] if mask.any() else []
            if history.is_large:
                history.live[storage] = bounding_box(np.asarray(first != STORED))
            del touches.shadows[storage, None]
        elif storage.values.size and (history.are_inputs_named or storage in loaded):
            inputs.append(Input(history.name(storage), storage, (...,), None))
    return inputs


def _input_mask(history: History, storage: Storage, first: np.ndarray) -> np.ndarray:
    if history.are_inputs_named:
        return np.asarray(first >= LOADED)
    initial, mask = history.initial[storage], np.asarray((first == LOADED) | (first == UPDATED) | (first == STATE))
    if any((filled := initial[at] != 0).any() and (first[at] >= SUMMED)[filled].any() for at in pieces(initial)):
        return np.asarray(first >= LOADED)
    # Zeros that a kernel might have written, and did not, are no inputs: the cells of a grid that nothing reached.
    # The first slice alone is the start of a time axis, along which data may say which step is next.
    if mask.ndim and mask[1:].any():
        for box in _write_boxes(history, storage):
            part, zeros, touch = (view_of(array, box) for array in (mask, initial, first))
            for at in pieces(zeros):
                part[at] &= (touch[at] != LOADED) | (zeros[at] != 0)
    return mask


def _write_boxes(history: History, storage: Storage) -> list[Box]:
    """Each is around a kernel's first and last launches."""
    boxes: dict[Program, Box] = {}
    for launch in (*history.distinct_launches, *history.last_launches):
        for buffer, box in launch.program.accesses.writes(launch.inputs).items():
            if launch.storages[buffer] is storage:
                boxes[launch.program] = union(boxes.get(launch.program, box), box)
    return list(boxes.values())


def _loaded(history: History) -> set[Storage]:
    loads = {p: {stmt.target for stmt in p.kernel.walk() if stmt.op == "load"} for p in history.programs}
    return history.read_by_python | {
        storage
        for launch in history.distinct_launches
        for buffer, storage in launch.storages.items()
        if buffer in loads[launch.program]
    }


class FirstTouches(Instrument):
    """Notes what first happens to each element of the watched storages. It serves one forward pass."""

    def __init__(self, history: History, watched: Collection[Storage], branches: Branches | None = None) -> None:
        super().__init__()
        self.watched, self._branches = set(watched), branches
        self._buffers = {
            buffer
            for launch in history.distinct_launches
            for buffer, storage in launch.storages.items()
            if storage in self.watched
        }

    def of(self, storage: Storage) -> np.ndarray:
        return self.shadow(None, U8, storage).values

    def allocate(self, dtype: DType, storage: Storage) -> Storage:
        """A field's own layout lets its marks go in lanes."""
        is_plain = storage.values.flags.c_contiguous or storage.foreign
        return super().allocate(dtype, storage) if is_plain else Storage(zeros_alike(storage.values, dtype.numpy))

    def start(self) -> None:
        for shadow in self.shadows.values():
            shadow.values.fill(0)

    def host_access(self, storage: Storage, where: Any, op: str) -> None:
        if storage in self.watched:
            first, moves = self.of(storage), _MOVES["clear" if op == "store" else op]
            first[where] = np.array([moves.get(state, state) for state in range(STATE + 1)], np.uint8)[first[where]]

    def rewrite(self, edit: KernelEdit) -> Block | None:
        pairs = zip(edit.origin.kernel.buffers, edit.kernel.buffers, strict=False)
        watched = {b for old, b in pairs if old in self._buffers or edit.origin.fields.get(old) in self.watched}

        class Marker(Rewriter):
            def stmt(self, stmt: Stmt) -> None:
                super().stmt(stmt)
                if stmt.op in ACCESSES and stmt.target in watched:
                    b, shadow, indices = self.b, edit.shadow(stmt.target, None, U8), self.all(stmt.indices)
                    is_clearing = stmt.op == "store" and isinstance(stmt.args[-1], Const)
                    new = old = b.load(shadow, indices)
                    for before, after in _MOVES["clear" if is_clearing else stmt.op].items():
                        new = b.op("select", b.op("eq", old, before), const(after, U8), new)
                    b.store(shadow, indices, new)

        body = self._branches.rewrite(edit) if self._branches else None
        return Marker().run(body or edit.body) if watched else body
