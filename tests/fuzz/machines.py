"""Other machines on this one: each level of processor that it can run, and memory that faults just outside an array."""

import contextlib
import ctypes
import dataclasses
import functools
import mmap
import os
from unittest import mock

import llvmlite.binding as llvm
import numpy as np

from adcc.compiler import build
from adcc.emit.llvm import outline, target
from adcc.runtime import memory

_LEVELS = {"x86-64": "sse2", "x86-64-v2": "sse4.2", "x86-64-v3": "avx2", "x86-64-v4": "avx512vl"}
_WIDEST = "native, as if it had 512 bits"
_GUARD = 256 * mmap.PAGESIZE
_mprotect = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)(
    ("mprotect", ctypes.CDLL(None))
)


@functools.cache
def cpu_levels():
    """Without AVX-512, LLVM splits the widest vectors, which still tests adcc's side of them."""
    has = llvm.get_host_cpu_features()
    return [
        "native",
        *(name for name, needs in _LEVELS.items() if has.get(needs)),
        *[_WIDEST] * (not has.get("avx512vl")),
    ]


@contextlib.contextmanager
def cpu_level(name):
    with contextlib.ExitStack() as undo:
        for cached in (target.host_target, build._compiler):
            cached.cache_clear()
            undo.callback(cached.cache_clear)
        if name == _WIDEST:
            tuned = target._tuned
            widen = lambda *args: dataclasses.replace(tuned(*args), vector_bits=512)  # noqa: E731
            undo.enter_context(mock.patch.object(target, "_tuned", widen))
        elif name != "native":
            undo.enter_context(mock.patch.dict(os.environ, ADCC_CPU=name))
        yield


def short_functions(really=True):
    """Meanwhile all but the shortest functions are cut into parts. The disk cache must be off."""
    return mock.patch.object(outline, "LIMITS", outline.Limits(12, 9, 1, 1) if really else outline.LIMITS)


def guard_pages(*, at_end):
    """Meanwhile every field and ndarray, and each derivative, ends or starts at pages that cannot be touched."""

    def zeros(dtype, shape, strides):
        size = memory.reach(shape, strides, dtype.itemsize)
        room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        raw = np.frombuffer(mmap.mmap(-1, room + 2 * _GUARD), np.uint8)
        for start in (0, _GUARD + room):
            assert _mprotect(raw.ctypes.data + start, _GUARD, 0) == 0
        return np.ndarray(shape, dtype, raw, _GUARD + (room - size) * at_end, strides)

    return mock.patch.object(memory, "host_zeros", zeros)
