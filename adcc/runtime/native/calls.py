"""Calls from Python to functions of the form `i32 fn(ptr args)`, singly or many at once."""

import ctypes
import functools
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from adcc.runtime.native.cpython import CONTENTS, ITEMS
from adcc.runtime.native.library import support

INTERRUPTED = 2


class _Entry(ctypes._CFuncPtr):  # type: ignore[name-defined]
    """Declares no argument types: ctypes passes bytes as a pointer anyway, and checking adds a quarter to a call."""

    _flags_ = ctypes.CFUNCTYPE(None)._flags_
    _restype_ = ctypes.c_int


def entry(address: int) -> Callable[[bytes], int]:
    """The function at `address`. It runs without the GIL."""
    return _Entry(address)


def contents_address(block: bytes) -> int:
    return id(block) + CONTENTS


class Replay:
    """A sequence of calls, `functions[k](blocks[k])`. The caller keeps alive all that they point to."""

    def __init__(self, functions: Sequence[int], blocks: Sequence[bytes]) -> None:
        if len(functions) != len(blocks):
            raise ValueError(f"{len(functions)} functions were given {len(blocks)} argument blocks")
        self._functions, self._blocks = struct.pack(f"{len(functions)}n", *functions), tuple(blocks)
        self._addresses = contents_address(self._functions), id(self._blocks) + ITEMS  # a table of ids

    def run(self, start: int = 0, stop: int | None = None) -> tuple[int, int]:
        """Make the calls in order until one fails. Returns its status and index, or 0 and where it stopped."""
        count, (functions, blocks) = (len(self._blocks) if stop is None else stop) - start, self._addresses
        args = struct.pack("4Q", count, functions + 8 * start, blocks + 8 * start, CONTENTS)
        index, status = divmod(_native_replay()(args), 1 << 32)
        return status, start + index


@contextmanager
def ieee_floats() -> Iterator[None]:
    """Around work on another library's thread, which may flush subnormal numbers to zero."""
    swap = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(support().address("adcc_swap_float_mode"))
    theirs = swap(-1)
    try:
        yield
    finally:
        swap(theirs)


@functools.cache
def _native_replay() -> Callable[[bytes], int]:
    return ctypes.CFUNCTYPE(ctypes.c_uint64, ctypes.c_char_p)(support().address("adcc_replay"))
