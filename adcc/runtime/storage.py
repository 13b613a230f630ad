"""The memory behind fields and arrays."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol

import numpy as np

from adcc.compiler.boxes import Box
from adcc.ir.nodes import GRAD, Buffer, Role, const
from adcc.ir.types import DType
from adcc.parse.trace import error
from adcc.runtime import memory
from adcc.runtime.arch import backend_for
from adcc.runtime.config import settings

_CACHE_LINE, _PAGE = memory.CACHE_LINE, 4096


class Tensor(Protocol):
    """What a tape needs of the PyTorch tensor that a storage views."""

    @property
    def edits(self) -> int:
        """How often PyTorch has changed it in place."""

    def storage(self) -> Storage: ...

    def enter(self, tensors: dict[int, Tensor]) -> None:
        """If it has a gradient, lists it, and the tensor that it is a view of."""

    def show_gradient(self) -> None:
        """Makes the gradient that kernels add to its `.grad`."""

    def adopt_gradient(self) -> None:
        """Takes over what Python has assigned to its `.grad`."""

    def keep_leftover(self) -> None:
        """After a backward pass: what is in its `.grad` now is no seed."""

    @property
    def has_leftover(self) -> bool:
        """Ask just before a backward pass."""

    def watch(self) -> None:
        """After a launch wrote values with a derivative: PyTorch's operations on it are the tape's business."""


class Pool(Protocol):
    """What the checker needs of the blocks in which a sparse field lies, one to a row."""

    def narrowed(self, storages: Iterable[Storage]) -> AbstractContextManager[None]:
        """In the block, these have few more rows than are in use."""

    def cell_at(self, storage: Storage, index: Sequence[int]) -> Sequence[int]:
        """The field's own index of an element of the storage."""


class Storage:
    """One buffer's four channels (see `Buffer`), each an array with the element's axes last, or None.

    A foreign storage is memory that the host can change without telling us, such as a NumPy array.
    The arrays of a storage `on_device` only stand in for NumPy's; see `memory.py`.

    The gradient is zero outside the `dirty` boxes, unless that is None. So whatever may write to a gradient must get it
    from `channel`, each time, or else set `dirty` to None.
    """

    moves = 0  # how often any storage has changed its addresses after a block of arguments was given them

    def __init__(self, values: np.ndarray, grad: np.ndarray | None = None, *, foreign: bool = False) -> None:
        self.name = ""
        self.values = values
        self.foreign = foreign
        self.original: np.ndarray | None = None  # the strided array that this is a copy of
        self.source: Storage | None = None  # that array's own storage, on a tape
        self.is_gradient = False  # another storage's gradient, passed as an array; no tape restores it
        self.leftover: bool | set[tuple[int, ...]] = False  # its gradient is as a backward pass left it, but for these
        self.is_seeded_by_kernels = False  # through an argument, which leaves `leftover` as it is
        self.stops_gradient = False  # it was made with `needs_grad=False`
        self.tensor: Tensor | None = None
        self.pool: Pool | None = None
        self.is_bookkeeping = False  # adcc's own, as for a sparse layout or a solver, and no part of the program's data
        self.claimant: threading.Thread | None = None  # see `claims.py`
        self.spare_watches: list[Any] = []  # what one tape leaves for the next
        self.on_device = memory.on_device(values)
        self.channels: list[np.ndarray | None] = [None] * 4
        self.addresses = [0] * 4
        self.is_bound = False
        self.dirty: Sequence[Box] | None = None
        self.attach(0, values)
        if grad is not None:
            self.attach(GRAD, grad)

    @classmethod
    def allocate(
        cls, dtype: DType, shape: Sequence[int], element_shape: Sequence[int] = (), *, planar: bool = False
    ) -> Storage:
        """Zeroed memory. A planar layout keeps each component together, so that vector code loads it directly."""
        full, item = (*shape, *element_shape), dtype.numpy.itemsize
        strides = _c_strides(full)
        rank = _planar_rank(shape) if planar else len(full)
        if rank < len(full):
            plane = math.prod(full[:rank])
            if plane * item >= _PAGE:
                # An odd number of cache lines keeps the planes from competing for one cache set.
                plane = (-(-plane * item // _CACHE_LINE) | 1) * _CACHE_LINE // item
            strides = [*_c_strides(full[:rank]), *(plane * stride for stride in _c_strides(full[rank:]))]
        return cls(backend_for(settings.options.arch).zeros(dtype.numpy, full, [stride * item for stride in strides]))

    @property
    def nbytes(self) -> int:
        """What a copy of the values takes."""
        return memory.in_use(self.values).nbytes

    @property
    def has_moved(self) -> bool:
        """Whether its owner has freed the memory, as PyTorch does when it resizes a tensor."""
        return self.foreign and any(map(memory.has_moved, self.channels))

    def note_seed(self, index: tuple[int, ...] | None) -> None:
        """The program has set this element of a leftover gradient or, with no index, all."""
        if index is None:
            self.leftover = False
        elif isinstance(self.leftover, set):
            self.leftover.add(index)
        else:
            self.leftover = {index}

    def attach(self, channel: int, array: np.ndarray | None) -> None:
        """`array` must have the layout of `values`."""
        self.channels[channel] = array
        Storage.moves += self.is_bound
        self.dirty = None
        self.addresses[channel] = 0 if array is None else memory.address(array)

    def channel(self, channel: int) -> np.ndarray:
        """The channel's array, made on first use."""
        if channel == GRAD:
            self.dirty = None
        array = self.channels[channel]
        if array is None:
            array = memory.zeros_like(self.values)
            self.attach(channel, array)
        return array

    def field_buffer(
        self, name: str, dtype: DType, *, needs_grad: bool, element_rank: int = 0, offset: Sequence[int] = ()
    ) -> Buffer:
        """An IR buffer compiled for exactly this shape and layout."""
        values = self.values
        return Buffer(
            name,
            dtype,
            [const(extent) for extent in values.shape],
            Role.FIELD,
            needs_grad=needs_grad,
            strides=[stride // values.itemsize for stride in values.strides],
            element_rank=element_rank,
            offset=offset,
        )


def refuse_moved(storages: Iterable[Storage]) -> None:
    """Call it before a tape goes back to memory that it was lent earlier."""
    for storage in storages:
        if storage.has_moved:
            message = f"PyTorch resized the tensor `{storage.name}` while a tape was still using its memory"
            raise error("bad-array", message, "make a new tensor, or resize it after the tape")


def _planar_rank(shape: Sequence[int]) -> int:
    """Very short axes after a long one, as in `(steps, particles, 3)`, are components in all but name."""
    last_long = max((axis for axis, extent in enumerate(shape) if extent > 4), default=None)
    return len(shape) if last_long is None or shape[last_long] < 16 else last_long + 1


def _c_strides(shape: Sequence[int]) -> list[int]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
