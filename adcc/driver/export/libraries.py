"""Shared libraries, which take a linker that the machine has."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from adcc.driver.failures import bad_input

_TOOLS = {"cpu": ("cc", "gcc", "clang", "ld"), "cuda": ("nvcc",)}
_REMEDIES = {
    "cpu": "install binutils or a C compiler, or use `--emit o` and link elsewhere",
    "cuda": "put the CUDA toolkit on the PATH, or use `--emit cu` and build elsewhere",
}


def find_linker(arch: str) -> str:
    if found := next(filter(None, map(shutil.which, _TOOLS[arch])), None):
        return found
    raise bad_input("no-linker", f"`--emit so` needs {' or '.join(_TOOLS[arch])}", _REMEDIES[arch])


def of_object(code: bytes) -> bytes:
    linker = find_linker("cpu")
    return _built("cpu", "code.o", code, [linker, "-shared"], ["-lm"] * (Path(linker).name != "ld"))


def of_cuda_source(text: str, sm: int) -> bytes:
    options = ["-shared", "-Xcompiler", "-fPIC", "-std=c++17", "--fmad=false", f"-arch=sm_{sm}"]
    return _built("cuda", "code.cu", text.encode(), [find_linker("cuda"), *options], [])


def _built(arch: str, name: str, contents: bytes, command: list[str], libraries: list[str]) -> bytes:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, name).write_bytes(contents)
        command = [*command, name, "-o", "code.so", *libraries]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
        if done.returncode:
            raise bad_input("no-linker", f"{command[0]} failed: {done.stderr.strip()[:500]}", _REMEDIES[arch])
        return Path(folder, "code.so").read_bytes()
