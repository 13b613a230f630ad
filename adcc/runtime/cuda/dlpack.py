"""DLPack for a GPU's memory. NumPy makes and reads the capsules, as views that nothing ever looks through."""

import ctypes
from types import SimpleNamespace
from typing import Any

import numpy as np

CPU, CUDA = 1, 2
LEGACY_DEFAULT_STREAM = 1  # how DLPack and the array interface spell stream 0

_contents = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _device_in(capsule: object) -> Any:
    """Its type and its number, which follow the address in a `DLTensor`."""
    return (ctypes.c_int32 * 2).from_address(_contents(capsule, b"dltensor") + 8)


def capsule_of(array: Any, owner: object, device: tuple[int, int]) -> object:
    """It keeps the `owner` alive."""
    layout = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str}
    interface = {"version": 3, "data": (array.address, False), **layout}
    capsule = np.asarray(SimpleNamespace(__array_interface__=interface, owner=owner)).__dlpack__()
    _device_in(capsule)[:] = device
    return capsule


def view_of(capsule: object) -> np.ndarray:
    """Only its address and its layout mean anything. It keeps the memory alive."""
    device = _device_in(capsule)
    theirs, device[:] = device[:], (CPU, 0)
    try:
        return np.from_dlpack(SimpleNamespace(__dlpack__=lambda **_: capsule, __dlpack_device__=lambda: (CPU, 0)))
    finally:
        device[:] = theirs
