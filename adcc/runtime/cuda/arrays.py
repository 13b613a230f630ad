"""Strided arrays in a GPU's memory, with the part of NumPy's interface that `memory.py` lists."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from adcc.runtime import memory
from adcc.runtime.cuda.device import Device
from adcc.runtime.native.views import Axis, merged_axes

_MOST_AXES = 16
_MOVE = struct.Struct(f"=3Q3q{3 * _MOST_AXES}q")  # see move.cu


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
        device: Device,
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
    def empty(cls, device: Device, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]) -> DeviceArray:
        return cls(device, *device.allocate(memory.reach(shape, strides, dtype.itemsize)), dtype, shape, strides)

    @classmethod
    def zeros(cls, device: Device, dtype: np.dtype, shape: Sequence[int], strides: Sequence[int]) -> DeviceArray:
        array = cls.empty(device, dtype, shape, strides)
        device.clear(array.address, memory.reach(shape, strides, dtype.itemsize))
        return array

    def zeros_like(self) -> DeviceArray:
        return self.zeros(self.device, self.dtype, self.shape, self.strides)

    def __array__(self, *args: object, **kwargs: object) -> None:
        raise NotImplementedError("NumPy cannot use a GPU's memory; go through adcc.runtime.memory")

    @property
    def flags(self) -> Flags:
        axes = zip(self.shape, self.strides, packed_strides(self.shape, self.itemsize), strict=True)
        is_packed = not self.size or all(extent == 1 or stride == packed for extent, stride, packed in axes)
        return Flags(self._writeable, is_packed, self.address % self.itemsize == 0)

    def __getitem__(self, key: Any) -> Any:
        """A view, or the number itself for an integer on every axis. A mask gives a NumPy array."""
        if isinstance(key, np.ndarray):
            return self.download()[key]
        view = self._view(key)
        return view.download()[()] if not view.ndim and key is not ... else view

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
            self.device.deliver_reports()
        return contents

    def _view(self, key: Any) -> DeviceArray:
        address, shape, strides = self.address, [], []
        axes = iter(zip(self.shape, self.strides, strict=True))
        for part in key if isinstance(key, tuple) else () if key is ... else (key,):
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
        strides = np.broadcast_to(contents, self.shape).strides
        if contents.size == 1:  # as a kernel's argument, since an upload may wait for the device
            self._move(0, strides, int.from_bytes(contents.tobytes(), "little"))
        elif contents.size == self.size and self.flags.c_contiguous:
            self.device.upload(self.address, contents.ctypes.data, self.nbytes)
        else:
            staged = self.empty(self.device, self.dtype, contents.shape, packed_strides(contents.shape, self.itemsize))
            self.device.upload(staged.address, contents.ctypes.data, contents.nbytes)
            self._move(staged.address, strides)

    def _move(self, source: int, source_strides: Sequence[int], filling: int = 0) -> None:
        """Copies from the address `source` or, if that is 0, fills with the bits of `filling`."""
        if not self.size:
            return
        merged = merged_axes(map(Axis, self.strides, source_strides, self.shape))
        axes = [(axis.extent, axis.dst_stride, axis.src_stride) for axis in merged]
        is_dense = not axes or axes == [(self.size, self.itemsize, self.itemsize if source else 0)]
        if is_dense and source:
            self.device.copy(self.address, source, self.nbytes)
        elif is_dense and not filling:
            self.device.clear(self.address, self.nbytes)
        else:
            numbers = [number for axis in axes for number in axis] + [0] * (3 * (_MOST_AXES - len(axes)))
            header = (self.address, source, filling, self.itemsize, self.size, len(axes))
            self.device.move(self.size, _MOVE.pack(*header, *numbers))
