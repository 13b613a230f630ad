"""CUDA C++ to PTX and cubin, with NVIDIA's compiler library. It needs neither a GPU nor a driver."""

from __future__ import annotations

import functools
import re
from typing import Any, NamedTuple

from adcc.compiler import cache
from adcc.ir.diagnostics import AdccError, CompileError, Diagnostic

INSTALL = "in adcc's checkout, run `pip install '.[cuda]'`, or `pip install '.[cuda12]'` for a CUDA 12 driver"
OPTIONS = ("--std=c++17", "--fmad=false")

_USAGE = re.compile(
    r"Function properties for (?P<name>\w+)\s+.*?(?P<stack>\d+) bytes stack frame, (?P<stores>\d+) bytes spill stores,"
    r" (?P<loads>\d+) bytes spill loads\s+.*Used (?P<registers>\d+) registers(?:.*?(?P<shared>\d+) bytes smem)?"
)


class Usage(NamedTuple):
    """What one function takes: registers and bytes for each thread, and shared bytes for each block."""

    registers: int
    spill_stores: int
    spill_loads: int
    stack: int
    shared: int


class Binary(NamedTuple):
    ptx: str
    cubin: bytes
    usage: dict[str, Usage]


@functools.cache
def library() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()  # loads the shared library
    except (ImportError, RuntimeError, OSError):
        raise AdccError(Diagnostic("no-nvrtc", "NVIDIA's compiler, NVRTC, is not installed", None, INSTALL)) from None
    return nvrtc


def is_installed() -> bool:
    try:
        return bool(library())
    except AdccError:
        return False


def version() -> str:
    return "{}.{}".format(*library().nvrtcVersion()[1:])


def check_architecture(sm: int) -> None:
    known = library().nvrtcGetSupportedArchs()[1]
    if sm not in known:
        remedy = f"it has {', '.join(map(str, known))}"
        remedy += "; CUDA 12 has older ones: `pip install '.[cuda12]'` in adcc's checkout" * (sm < min(known))
        raise AdccError(Diagnostic("bad-value", f"NVRTC {version()} cannot compile for sm_{sm}", None, remedy))


def compile_source(text: str, sm: int) -> Binary:
    nvrtc = library()
    check_architecture(sm)
    options = [option.encode() for option in (*OPTIONS, f"--gpu-architecture=sm_{sm}", "--ptxas-options=-v")]
    status, program = nvrtc.nvrtcCreateProgram(text.encode(), b"kernels.cu", 0, [], [])
    _require(status, "")

    def fetch(product: str) -> bytes:
        data = bytearray(getattr(nvrtc, f"nvrtcGet{product}Size")(program)[1])
        _require(getattr(nvrtc, f"nvrtcGet{product}")(program, data)[0], "")
        return bytes(data)

    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        log = fetch("ProgramLog").rstrip(b"\0").decode(errors="replace")
        _require(status, log)
        return Binary(fetch("PTX").rstrip(b"\0").decode(errors="replace"), fetch("CUBIN"), _usage(log))
    finally:
        nvrtc.nvrtcDestroyProgram(program)


def _require(status: int, log: str) -> None:
    if "parameter space overflowed" in log or "too much parameter space" in log:
        message = "a kernel has more fields and arguments than a GPU launch can carry"
        raise CompileError(Diagnostic("too-large", message, None, "split the kernel, or pass its numbers in an array"))
    if status:
        raise RuntimeError(f"NVRTC refused the code that adcc wrote ({status!r}):\n{log}")


def _usage(log: str) -> dict[str, Usage]:
    parts = ("registers", "stores", "loads", "stack", "shared")
    return {found["name"]: Usage(*(int(found[part] or 0) for part in parts)) for found in _USAGE.finditer(log)}


def cubin(text: str, sm: int, *, use_cache: bool) -> bytes:
    """Through the disk cache."""
    key = f"nvrtc {version()} {OPTIONS} sm_{sm}\n{text}"
    code = cache.get(key) if use_cache else None
    if code is None:
        code = compile_source(text, sm).cubin
        if use_cache:
            cache.put(key, code)
    return code
