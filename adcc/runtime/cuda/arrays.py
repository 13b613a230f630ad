"""Strided arrays in a GPU's memory, with the part of NumPy's interface that `memory.py` lists."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np

from adcc.runtime import memory, native
from adcc.runtime.cuda.moves import move_block
from adcc.runtime.cuda.queue import ADD, COPY, DIGEST

_LARGEST_ELEMENT = 256  # that is worth a look for equal components


class Memory(Protocol):
    """A device, as its arrays need it."""

    largest_stretch: int
    least_logged_box: int

    @property
    def mover(self) -> tuple[int, int]: ...

    def allocate(self, size: int) -> tuple[object, int]: ...

    def upload(self, destination: int, source: int, size: int) -> None: ...

    def download(self, destination: int, source: int, size: int) -> None: ...


class Flags(NamedTuple):
    writeable: bool
    c_contiguous: bool
    aligned: bool


def packed_strides(shape: Sequence[int], itemsize: int, order: Sequence[int] | None = None) -> tuple[int, ...]:
    """`order` lists the axes, the one that varies fastest first. The default is C's."""
    strides, step = [0] * len(shape), itemsize
    for axis in reversed(range(len(shape))) if order is None else order:
        strides[axis], step = step, step * max(shape[axis], 1)
    return tuple(strides)


class DeviceArray:
    """`owner` keeps the memory alive. Only reading its contents from the host waits for the device."""

    def __init__(
        self,
        device: Memory,
        owner: object,
        address: int,
        dtype: np.dtype,
        shape: Sequence[int],
        strides: Sequence[int] | None = None,
        *,
        writeable: bool = True,
    ) -> None:
        self.device, self.owner, self.address, self.dtype, self._writeable = device, owner, address, dtype, writeable
        self.shape, self.ndim, self.size = tuple(shape), len(shape), math.prod(shape)
        self.itemsize, self.nbytes = dtype.itemsize, self.size * dtype.itemsize
        self.strides = packed_strides(shape, dtype.itemsize) if strides is None else tuple(strides)

    @classmethod
    def empty(cls, device: Memory, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]) -> DeviceArray:
        return cls(device, *device.allocate(memory.reach(shape, strides, dtype.itemsize)), dtype, shape, strides)

    @classmethod
    def zeros(cls, device: Memory, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]) -> DeviceArray:
        array = cls.empty(device, dtype, shape, strides)
        cls(device, None, array.address, np.dtype("u1"), [memory.reach(shape, strides, dtype.itemsize)])._move(0, [0])
        return array

    def owned_by(self, owner: object) -> DeviceArray:
        """Which must keep this array alive."""
        return DeviceArray(self.device, owner, self.address, self.dtype, self.shape, self.strides)

    def zeros_like(self) -> DeviceArray:
        return self.zeros(self.device, self.dtype, self.shape, self.strides)

    def __array__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError("NumPy cannot use a GPU's memory; go through adcc.runtime.memory")

    def __dlpack__(self, *, stream: int | None = None, **_: object) -> object:
        """The consumer gets this very memory."""
        return self.device.export(self, stream)  # type: ignore[attr-defined]

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.device.dlpack_device  # type: ignore[attr-defined]

    @property
    def flags(self) -> Flags:
        axes = zip(self.shape, self.strides, packed_strides(self.shape, self.itemsize), strict=True)
        is_packed = not self.size or all(extent == 1 or stride == packed for extent, stride, packed in axes)
        return Flags(self._writeable, is_packed, self.address % self.itemsize == 0)

    def __getitem__(self, key: Any) -> Any:
        """A view, or the number itself for an integer on every axis. A mask gives a NumPy array."""
        if isinstance(key, np.ndarray):
            return self.download()[key]
        view, is_view = self._view(key), key is ... or (isinstance(key, tuple) and ... in key)
        return view if view.ndim or is_view else view.download()[()]

    def __setitem__(self, key: Any, value: Any) -> None:
        if isinstance(key, np.ndarray):
            contents = self.download()
            contents[key] = value
            self[...] = contents
        elif isinstance(value, DeviceArray):
            self._view(key)._move(value.address, value.strides)
        else:
            self._view(key)._upload(value)

    def __mul__(self, factor: float) -> np.ndarray:
        return self.download() * factor

    def item(self, index: tuple[int, ...]) -> Any:
        return self._view(index).download().item()

    def fill(self, value: float) -> None:
        self._upload(value)

    def any(self) -> bool:
        return bool(self.download().any())

    def copy(self, order: str = "C") -> DeviceArray:
        """Without gaps. Order "K" keeps the axes in the order that they have in memory."""
        fastest = sorted(range(self.ndim), key=self.strides.__getitem__) if order == "K" else None
        twin = self.empty(self.device, self.dtype, self.shape, packed_strides(self.shape, self.itemsize, fastest))
        twin._move(self.address, self.strides)
        return twin

    def download(self) -> np.ndarray:
        contents, packed = np.empty(self.shape, self.dtype), self if self.flags.c_contiguous else self.copy()
        if self.size:
            self.device.download(contents.ctypes.data, packed.address, self.nbytes)
        return contents

    def _view(self, key: Any) -> DeviceArray:
        address, shape, strides = self.address, [], []
        axes = iter(zip(self.shape, self.strides, strict=True))
        for part in key if isinstance(key, tuple) else (key,):
            if part is ...:  # only at the end
                break
            extent, stride = (1, 0) if part is None else next(axes)
            chosen = range(extent)[slice(None) if part is None else part]
            address += stride * (chosen.start if isinstance(chosen, range) else chosen)
            if isinstance(chosen, range):
                shape.append(len(chosen))
                strides.append(stride * chosen.step)
        for extent, stride in axes:
            shape.append(extent)
            strides.append(stride)
        return DeviceArray(self.device, self.owner, address, self.dtype, shape, strides, writeable=self._writeable)

    def _upload(self, value: Any) -> None:
        contents = np.empty(np.shape(value), self.dtype)
        contents[...] = value
        if not contents.ndim:  # as a kernel's argument, since an upload may wait for the device
            self._move(0, [0] * self.ndim, int.from_bytes(contents.tobytes(), "little"))
            return
        strides = np.broadcast_to(contents, self.shape).strides
        first = contents.reshape(-1)[:1]
        if 0 < contents.size <= _LARGEST_ELEMENT and contents.tobytes() == first.tobytes() * contents.size:
            self._upload(first.reshape(()))
        elif contents.size == self.size and self.flags.c_contiguous:
            self.device.upload(self.address, contents.ctypes.data, self.nbytes)
        else:
            staged = self.empty(self.device, self.dtype, contents.shape, packed_strides(contents.shape, self.itemsize))
            self.device.upload(staged.address, contents.ctypes.data, contents.nbytes)
            self._move(staged.address, strides)

    def add(self, other: DeviceArray) -> None:
        """Floats of the same type and shape."""
        self._move(other.address, other.strides, operation=ADD)

    def digest(self) -> bytes:
        """Of the contents, which stay on the device."""
        words = self.zeros(self.device, np.dtype("u8"), (2,), (8,))
        packed = self if self.flags.c_contiguous else self.copy()
        total = DeviceArray(self.device, words, words.address, self.dtype, (self.size,), (0,))
        total._move(packed.address, (self.itemsize,), operation=DIGEST)
        return words.download().tobytes()

    def move_call(
        self, source: int, strides: Sequence[int], filling: int = 0, operation: int = COPY
    ) -> tuple[int, bytes]:
        """The function and the block that copy from the address `source` or, if that is 0, fill with those bits."""
        function, first = self.device.mover
        places = self.address, source, self.itemsize, self.shape, self.strides, strides
        return function, move_block(first, *places, filling, operation)

    def _move(self, source: int, strides: Sequence[int], filling: int = 0, operation: int = COPY) -> None:
        function, block = self.move_call(source, strides, filling, operation)
        native.entry(function)(block)
