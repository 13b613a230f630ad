"""Builds and loads the support library, once for each process, and holds its settings."""

import ctypes
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from adcc.emit.llvm.target import Target, host_target
from adcc.runtime.native.cores import available_cores
from adcc.runtime.toolchain import Library, host_object_code, keep_for_ever

MAX_THREADS = 1024  # The length of @slots in pool.ll.

# Pauses before a waiting thread sleeps: enough to bridge the Python between two launches, unless threads must
# share cores, where spinning keeps the awaited thread from running.
_SPINS = 8192
_CROWDED_SPINS = 128

_PYTHON_FUNCTIONS = (
    "PyThread_allocate_lock",
    "PyThread_acquire_lock",
    "PyThread_release_lock",
    "PyErr_SetInterruptEx",
)

Reporter = Callable[[int, bytes, int], object]


@dataclass
class _State:
    library: Library | None = None
    threads: int | None = None
    reporter: Reporter | None = None
    disk_cache: bool = True


_state = _State()
_lock = threading.RLock()


def support(cache: bool | None = None) -> Library:
    """The support library. `cache` overrides `use_disk_cache`, should it have to be built now."""
    if _state.library is None:
        with _lock:
            if _state.library is None:
                _state.library = _load(_state.disk_cache if cache is None else cache)
    return _state.library


def source(target: Target) -> str:
    """The support library's LLVM text."""
    folder = Path(__file__).parent
    processor = target.architecture if (folder / f"{target.architecture}.ll").exists() else "portable"
    return "\n".join((folder / f"{name}.ll").read_text() for name in (processor, "pool", "calls", "signals", "views"))


def use_disk_cache(allowed: bool) -> None:
    """Say whether building the support library may touch the disk cache."""
    _state.disk_cache = allowed


def set_threads(n: int | None) -> None:
    """Use `n` threads, the caller included, or with None one for each available core."""
    if n is not None and n < 1:
        raise ValueError(f"the number of threads must be at least 1, not {n}")
    with _lock:
        _state.threads = min(available_cores() if n is None else n, MAX_THREADS)
        if _state.library is not None:
            _size_pool(_state.library)


def threads() -> int:
    if _state.threads is None:
        _state.threads = min(available_cores(), MAX_THREADS)
    return _state.threads


def set_reporter(handler: Reporter | None) -> None:
    """Send `adcc_report` calls to `handler(args_address, site, values_address)`, which must not raise."""
    _state.reporter = handler


def report(args: int, site: bytes, values: int) -> None:
    """Where native code enters Python."""
    if _state.reporter is not None:
        _state.reporter(args, site, values)


def _load(cache: bool) -> Library:
    callback = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t)(report)
    functions = {name: getattr(ctypes.pythonapi, name) for name in _PYTHON_FUNCTIONS} | {"python_report": callback}
    imports = {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}
    library = Library(host_object_code(source(host_target()), cache=cache), imports)
    keep_for_ever((library, callback))
    _size_pool(library)
    os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(library.address("adcc_forget_workers")))
    return library


def _size_pool(library: Library) -> None:
    variable = ctypes.c_int64.from_address
    variable(library.address("adcc_threads")).value = threads()
    variable(library.address("adcc_spins")).value = _SPINS if threads() <= available_cores() else _CROWDED_SPINS
