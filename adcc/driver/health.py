"""What adcc finds on this machine."""

import importlib.metadata
import os
import platform

from adcc._version import __version__
from adcc.compiler import cache, nvrtc
from adcc.emit.llvm.target import host_target
from adcc.ir.diagnostics import AdccError
from adcc.runtime import native
from adcc.runtime.arch import backend_for

_PACKAGES = ("numpy", "llvmlite", "torch", "jax", "matplotlib")
_NOTABLE_FEATURES = ("sse4.2", "avx2", "fma", "avx512f", "avx512vl", "neon", "sve")


def examine() -> list[tuple[str, str]]:
    """Pairs of a subject and what is known of it."""
    return [
        ("adcc", __version__),
        ("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}"),
        *((name, _version(name)) for name in _PACKAGES),
        ("cpu", _processor()),
        ("threads", str(native.threads())),
        ("nvrtc", nvrtc.version() if nvrtc.is_installed() else "not installed"),
        ("cuda", _device()),
        ("cache", _cache()),
    ]


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _processor() -> str:
    target = host_target()
    features = [name for name in _NOTABLE_FEATURES if f"+{name}" in target.features.split(",")]
    return ", ".join([target.cpu, f"{target.vector_bits}-bit vectors", *features])


def _device() -> str:
    try:
        backend_for("cuda")
    except AdccError as error:
        return f"{error.diagnostic.message}; {error.diagnostic.help}"
    return "ready"


def _cache() -> str:
    folder = cache.directory()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    if not (nearest.is_dir() and os.access(nearest, os.R_OK | os.W_OK)):
        return f"{folder} cannot be written, so every run compiles afresh"
    sizes = [path.stat().st_size for path in folder.rglob("*") if path.is_file()]
    return f"{folder}, {len(sizes)} entries, {sum(sizes) / 2**20:.1f} MB"
