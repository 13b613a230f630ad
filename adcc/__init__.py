"""A compiler and gradient verifier for differentiable kernels.

The public names are listed once, in `__init__.pyi`, where editors and type checkers see them too. Each is imported
on first use, so that `adcc --help` loads neither NumPy nor LLVM.
"""

import ast as _ast
import importlib as _importlib
import sys as _sys
from importlib.util import find_spec as _find_spec

from adcc import _paths
from adcc._version import __version__ as __version__


def _read_exports() -> dict[str, tuple[str, str]]:
    """Each public name, with the module that defines it and its name there."""
    homes = {}
    for node in _ast.parse(__spec__.loader.get_data(__file__ + "i")).body:
        if isinstance(node, _ast.ImportFrom):
            homes |= {alias.asname: (node.module, alias.name) for alias in node.names}
        else:
            homes[node.targets[0].id] = homes[node.value.id]
    return homes


_HOMES = _read_exports()
__all__ = [name for name in _HOMES if not name.startswith("_")]
_sys.meta_path.insert(0, _paths.Importer())


def __getattr__(name: str) -> object:
    if f"adcc.{name}" in _paths.PATHS or _HOMES.get(name, [""])[0] == __name__:
        return _importlib.import_module(f"adcc.{name}")
    if name in _HOMES:
        value = globals()[name] = getattr(_importlib.import_module(_HOMES[name][0]), _HOMES[name][1])
        return value
    # The import system asks for a package here before it loads it, and must not load anything else meanwhile.
    if not (name.startswith("_") or _find_spec(f"adcc.{name}")):
        spellings = _importlib.import_module("adcc.lang.old_spellings")
        if name in spellings.SPELLINGS:
            raise spellings.old_spelling(f"ti.{name}", spellings.SPELLINGS[name])
    raise AttributeError(f"module 'adcc' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted(__all__)
