"""Compile and load kernels. They may call libc and the support library (see `adcc.runtime.native`)."""

from adcc.runtime import native
from adcc.runtime.toolchain import Library, assembly, fingerprint, host_object_code, object_code, optimised_text

__all__ = ["Library", "assembly", "fingerprint", "load", "load_object", "object_code", "optimised_text"]


def load(text: str, *, cache: bool) -> Library:
    """Compile LLVM text for this machine and load it. Without `cache`, the disk is neither read nor written."""
    return load_object(host_object_code(text, cache=cache), cache=cache)


def load_object(obj: bytes, *, cache: bool | None = None) -> Library:
    """Load object code made for this machine. `cache`, if given, goes to `native.use_disk_cache`."""
    if cache is not None:
        native.use_disk_cache(cache)
    return Library(obj, native.kernel_imports())
