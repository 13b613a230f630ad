"""Object code into memory. Every function here is thread-safe."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Mapping

import llvmlite.binding as llvm

from adcc.compiler.toolchain import target_machine
from adcc.emit.llvm.target import host_target

_library_numbers = itertools.count()
_lookup_lock = threading.RLock()


class Library:
    """Loaded code. Its addresses are valid until this object is dropped."""

    def __init__(self, obj: bytes, imports: Mapping[str, int]) -> None:
        builder = llvm.JITLibraryBuilder().add_object_img(obj).add_current_process()
        for name, address in imports.items():
            builder.import_symbol(name, address)
        self._linker = _linker()
        self._code = builder.link(self._linker, f"adcc{next(_library_numbers)}")
        self._found: dict[str, llvm.ResourceTracker] = {}  # Dropping any one of these unloads the code too.

    def address(self, name: str) -> int:
        """Where a function or global is. RuntimeError if it, or a symbol that the library imports, is missing."""
        if name not in self._found:
            with _lookup_lock:
                if name not in self._found:
                    self._found[name] = self._linker.lookup(self._code.name, name)
        return self._found[name][name]


def keep_for_ever(thing: object) -> None:
    """Keep `thing` alive even through interpreter shutdown, when native threads may still be using it."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


@functools.cache
def _linker() -> llvm.LLJIT:
    linker = llvm.create_lljit_compiler(target_machine(host_target(), False), use_jit_link=True)
    keep_for_ever(linker)
    return linker
