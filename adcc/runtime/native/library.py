"""Builds and loads the support library, once for each process, and holds its settings."""

import ctypes
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adcc.compiler.toolchain import host_object_code
from adcc.emit.llvm.target import Target, host_target
from adcc.runtime.linker import Library, keep_for_ever
from adcc.runtime.native.limits import available_cores
from adcc.runtime.native.words import module_text

_FOLDER = Path(__file__).parent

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
    libraries: dict[str, Library] = field(default_factory=dict)
    threads: int | None = None
    reporter: Reporter | None = None
    disk_cache: bool = True


_state = _State()
_lock = threading.RLock()


def support() -> Library:
    """The pool, replay and signal code, which every program needs."""
    return _once("support", _load_support)


def view_support() -> Library:
    """The code that copies and zeroes arrays, which many programs never need."""
    return _once("views", _load_views)


def compiled(*entries: Callable[..., Any], quick: bool = False) -> Library:
    """These functions, which are written as `words.py` wants. They may call libc and the interpreter."""

    def load() -> Library:
        text, foreign = module_text(entries)
        functions = {name: getattr(ctypes.pythonapi, name) for name in foreign if name.startswith("Py")}
        return Library(host_object_code(text, cache=_state.disk_cache, quick=quick), _addresses(functions))

    return _once(entries[0].__module__, load)


def source(target: Target) -> str:
    """The LLVM text of `support`."""
    processor = target.architecture if (_FOLDER / f"{target.architecture}.ll").exists() else "portable"
    return "\n".join((_FOLDER / f"{name}.ll").read_text() for name in (processor, "pool", "calls", "signals"))


def view_source() -> str:
    return (_FOLDER / "views.ll").read_text()


def use_disk_cache(allowed: bool) -> None:
    """Say whether building the support library may touch the disk cache."""
    _state.disk_cache = allowed


def set_threads(n: int | None) -> None:
    """Use `n` threads, the caller included, or with None one for each available core."""
    if n is not None and n < 1:
        raise ValueError(f"the number of threads must be at least 1, not {n}")
    with _lock:
        _state.threads = min(available_cores() if n is None else n, MAX_THREADS)
        if "support" in _state.libraries:
            _size_pool(support())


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


def _once(name: str, load: Callable[[], Library]) -> Library:
    if name not in _state.libraries:
        with _lock:
            if name not in _state.libraries:
                _state.libraries[name] = load()
                keep_for_ever(_state.libraries[name])
    return _state.libraries[name]


def _load_views() -> Library:
    obj = host_object_code(view_source(), cache=_state.disk_cache)
    return Library(obj, {"adcc_parallel": support().address("adcc_parallel")})


def _load_support() -> Library:
    callback = ctypes.CFUNCTYPE(None, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t)(report)
    functions = {name: getattr(ctypes.pythonapi, name) for name in _PYTHON_FUNCTIONS} | {"python_report": callback}
    # This code spends its time on atomics and calls, which optimising does not speed up.
    library = Library(
        host_object_code(source(host_target()), cache=_state.disk_cache, quick=True), _addresses(functions)
    )
    keep_for_ever(callback)
    _size_pool(library)
    os.register_at_fork(after_in_child=ctypes.PYFUNCTYPE(None)(library.address("adcc_forget_workers")))
    return library


def _addresses(functions: dict[str, Any]) -> dict[str, int]:
    return {name: ctypes.cast(function, ctypes.c_void_p).value or 0 for name, function in functions.items()}


def _size_pool(library: Library) -> None:
    variable = ctypes.c_int64.from_address
    variable(library.address("adcc_threads")).value = threads()
    variable(library.address("adcc_spins")).value = _SPINS if threads() <= available_cores() else _CROWDED_SPINS
