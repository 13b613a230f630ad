"""A compiler and gradient verifier for differentiable kernels.

The public names are listed once, in `__init__.pyi`, where editors and type checkers see them too. Each is imported
on first use, so that `adcc --help` loads neither NumPy nor LLVM.
"""

import ast as _ast
import importlib as _importlib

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


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'adcc' has no attribute {name!r}")
    module, defined = _HOMES[name]
    if module == __name__:
        return _importlib.import_module(f"{module}.{defined}")
    value = globals()[name] = getattr(_importlib.import_module(module), defined)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
