"""Receives what compiled code prints, warns and fails with, on whichever thread it runs."""

import ctypes
import functools
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

from adcc.emit.abi import INTERRUPTED, ReportSite
from adcc.ir.messages import deliver
from adcc.runtime import native

_decode = functools.lru_cache(maxsize=1024)(ReportSite.decode)

# By the address of the launch's block of arguments.
_failures: dict[int, list[tuple[tuple[Any, ...], ReportSite]]] = {}
_silenced: set[int] = set()

# What delivering a print or a warning raised, such as a closed pipe. No exception can cross native code.
deferred: list[BaseException] = []


def _receive(block: int, text: bytes, values: int) -> None:
    site = _decode(text)
    numbers = struct.unpack(site.format, ctypes.string_at(values, site.size))
    if site.message.level == "error":
        _failures.setdefault(block, []).append((numbers, site))
        return
    if block in _silenced:
        return
    try:
        deliver(site.message, site.span, numbers)
    except Exception as error:
        deferred[:] = [error]


@contextmanager
def silenced(block: bytes, is_repeat: bool = True) -> Iterator[None]:
    """Around a launch that has run before, and so should print nothing."""
    address = _address(block)
    _silenced.update([address] * is_repeat)
    try:
        yield
    finally:
        _silenced.discard(address)


def is_silenced(block: bytes | int) -> bool:
    """For a block, or its address."""
    return bool(_silenced) and (block if isinstance(block, int) else _address(block)) in _silenced


def _address(block: bytes) -> int:
    return ctypes.cast(ctypes.c_char_p(block), ctypes.c_void_p).value or 0


def raise_failure(status: int, block: bytes) -> NoReturn:
    """Call it when a launch returned a status other than 0, or left something in `deferred`."""
    failures = _failures.pop(_address(block), [])
    if status == INTERRUPTED:
        native.acknowledge_interrupt()
        raise KeyboardInterrupt
    if failures:
        # Several chunks may have failed, in any order: always show the same one.
        numbers, site = min(failures, key=lambda failure: (failure[1].span or (), failure[0]))
        deliver(site.message, site.span, numbers)
    raise deferred.pop()


native.set_reporter(_receive)
