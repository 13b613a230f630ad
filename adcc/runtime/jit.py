"""Loads kernels. They may call libc and the support library (see `adcc.runtime.native`)."""

import functools

from adcc.compiler.build import SYMBOL
from adcc.emit.abi import can_warn
from adcc.emit.llvm.module import stage_symbol
from adcc.runtime import native
from adcc.runtime.linker import Library

_ON_ONE_THREAD = {"adcc_report", "adcc_interrupted"}


def load_object(code: bytes, *, cache: bool) -> Library:
    """For code made for this machine. Without `cache`, the disk is neither read nor written."""
    native.use_disk_cache(cache)
    return Library(code, native.kernel_imports())


# LLVM keeps some memory for each load, even after unloading, and programs that reset often load the same code again.
_load_once = functools.lru_cache(maxsize=256)(load_object)


class Executable:
    """Loaded machine code. `call(block)` runs all the stages and returns a status; addresses are for native replay."""

    def __init__(self, code: bytes, stages: int, *, cache: bool) -> None:
        # Whether a warning has been given is kept in the loaded code, so code that can warn is loaded afresh.
        self._library = (load_object if can_warn(code) else _load_once)(code, cache=cache)
        self._stages = stages
        self.uses_threads = any(name.encode() in code for name in native.kernel_imports().keys() - _ON_ONE_THREAD)
        self.address = self._library.address(SYMBOL)
        self.call = native.entry(self.address)

    def stage_address(self, stage: int) -> int:
        return self._library.address(stage_symbol(SYMBOL, stage, self._stages))
