"""What kernel files import: fields, decorators, the tape and the library. Internal, but for `impl` and `util`."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    """Taichi programs write `ti.lang.impl` and `ti.lang.util` without importing them."""
    if name not in ("impl", "util"):
        raise AttributeError(f"module 'adcc.lang' has no attribute {name!r}")
    return importlib.import_module(f"{__name__}.{name}")
