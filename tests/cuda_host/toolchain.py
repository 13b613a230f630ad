"""Builds the grid runner and device code with g++."""

import ctypes
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parent.parent / "build" / "cuda_host"

_END_OF_PRELUDE = "using namespace adcc;\n#endif\n"
_COMMON = ["-std=c++17", "-fPIC", "-ffp-contract=off", "-fno-strict-aliasing", "-fno-threadsafe-statics", "-pipe"]
_SANITIZERS = ["-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all", "-g"]
_HOOKS = ["-fsanitize=thread", "--param=tsan-distinguish-volatile=1", "--param=tsan-instrument-func-entry-exit=0"]


def is_sanitized():
    return "libasan" in os.environ.get("LD_PRELOAD", "")


def sanitized_environment():
    """For a process whose device code is to run under ASan and UBSan."""
    names = ("libasan.so", "libstdc++.so")
    libraries = [_gxx(f"-print-file-name={name}").strip() for name in names]
    options = "detect_leaks=0:detect_stack_use_after_return=0:allocator_may_return_null=1"
    return os.environ | {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": options}


def _gxx(*arguments):
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    done = subprocess.run(["g++", *map(str, arguments)], capture_output=True, text=True, env=environment, check=False)
    if done.returncode:
        raise RuntimeError(f"g++ failed:\n{done.stderr[:6000]}")
    return done.stdout


def _kept(text, suffix, build):
    """The path of a product that is made once for each text, even by several processes at a time."""
    path = CACHE / (hashlib.sha256((text + _gxx("--version")).encode()).hexdigest()[:16] + suffix)
    if not path.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.{os.getpid()}")
        build(draft)
        draft.replace(path)
    return path


@functools.cache
def grid_runner():
    source, flags = HERE / "grid.cpp", [*_COMMON, "-O1", "-shared", *["-fsanitize=address"] * is_sanitized()]
    path = _kept(source.read_text() + str(flags), ".so", lambda draft: _gxx(*flags, source, "-o", draft))
    return ctypes.CDLL(str(path), ctypes.RTLD_GLOBAL)


def new_libcuda():
    """A copy of the library, which so has variables of its own."""
    source, toolkit = HERE / "libcuda.cpp", Path(shutil.which("nvcc") or "/nowhere/bin/nvcc").resolve().parents[1]
    flags = [*_COMMON, "-O1", "-shared", "-Wl,-Bsymbolic", f"-I{toolkit / 'include'}"]
    path = _kept(source.read_text() + str(flags), ".so", lambda draft: _gxx(*flags, source, "-o", draft))
    with tempfile.TemporaryDirectory() as folder:
        return ctypes.CDLL(shutil.copy(path, folder))


def build_program(sources, folder, flags):
    """Of exported code, and of its callers in C++ or, if they end in `.c`, in C."""
    objects = []
    for source in (HERE / "grid.cpp", HERE / "cuda_runtime.cpp"):
        build = functools.partial(_gxx, *_COMMON, "-O1", "-c", source, "-o")
        objects.append(_kept(source.read_text() + (HERE / "cuda_runtime.h").read_text(), ".o", build))
    for number, source in enumerate(sources):
        is_device = "__global__" in source.read_text()
        own = [*_COMMON, "-x", "c++", *[*_HOOKS, "-w", "-include", HERE / "device.h"] * is_device]
        objects.append(folder / f"{number}.o")
        _gxx(*(["-x", "c"] if source.suffix == ".c" else own), *flags, f"-I{HERE}", "-c", source, "-o", objects[-1])
    _gxx(*objects, "-o", folder / "program")
    return folder / "program"


def prelude_of(text):
    return text.partition(_END_OF_PRELUDE)[0] + _END_OF_PRELUDE


def compile_together(modules):
    """For each (text, names), an (entry, start, end) for each name. The texts are included as they are."""
    lines = [f'#include "{HERE / "device.h"}"', '#include "prelude.cuh"']
    # All texts start with the same prelude, whose guard then skips the copies.
    prelude = prelude_of(modules[0][0])
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "prelude.cuh").write_text(prelude)
        for number, (text, names) in enumerate(modules):
            (folder / f"{number}.cu").write_text(text)
            lines += _wrapped(number, names)
        (folder / "all.cpp").write_text(_ENTRIES.replace("MODULES", "\n".join(lines)))
        checks = _SANITIZERS if is_sanitized() else _HOOKS
        _gxx(*_COMMON, *checks, "-fvisibility=hidden", "-w", "-c", folder / "all.cpp", "-o", folder / "all.o")
        _gxx("-shared", *(_SANITIZERS if is_sanitized() else ["-nostdlib"]), folder / "all.o", "-o", folder / "all.so")
        library = ctypes.CDLL(str(folder / "all.so"))
    ends = list((ctypes.c_void_p * 2).in_dll(library, "host_extent"))
    return [
        [(ctypes.cast(library[f"entry_{number}_{name}"], ctypes.c_void_p).value, *ends) for name in names]
        for number, (_, names) in enumerate(modules)
    ]


def _wrapped(number, names):
    yield from (f"#define {name} module{number}_{name}" for name in names)
    yield f'namespace module{number} {{\n#include "{number}.cu"\n}}'
    for name in names:
        yield f"HOST_ENTRY void entry_{number}_{name}(const void* at) {{ host_call(module{number}::{name}, at); }}"
        yield f"#undef {name}"


_ENTRIES = """
#define HOST_ENTRY extern "C" __attribute__((visibility("default")))
template <class Args> __attribute__((no_sanitize("thread"))) void host_call(void (*kernel)(Args), const void* bytes) {
  Args args;
  __builtin_memcpy(&args, bytes, sizeof args);
  kernel(args);
}
extern "C" char __ehdr_start[] __attribute__((visibility("hidden"))), _end[] __attribute__((visibility("hidden")));
HOST_ENTRY char* const host_extent[2] = {__ehdr_start, _end};
MODULES
"""
