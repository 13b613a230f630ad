"""A compiler and gradient verifier for differentiable kernels.

The public names are listed once, in `__init__.pyi`, where editors and type checkers see them too. Each is imported
on first use, so that `adcc --help` loads neither NumPy nor LLVM.
"""

import ast as _ast
import importlib as _importlib
import sys as _sys
from importlib.machinery import ModuleSpec as _ModuleSpec
from types import ModuleType as _ModuleType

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
# What the stub takes from these is a module, such as `adcc.math`.
_HOLDERS = ("adcc.lang", "adcc.lang.library", "adcc.lang.namespaces")
_MODULES = {f"adcc.{name}": home for name, home in _HOMES.items() if home[0] in _HOLDERS}


class _Importer:
    """Makes those modules importable, with no file for each."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> _ModuleSpec | None:
        return _ModuleSpec(name, self) if name in _MODULES else None

    def create_module(self, spec: _ModuleSpec) -> None:
        """Python's default will do."""

    def exec_module(self, module: _ModuleType) -> None:
        """Copies the public members, so that errors give the public path and suggest no internal name."""
        holder, name = _MODULES[module.__name__]
        home = getattr(__import__(holder, fromlist=[name]), name)
        names = getattr(home, "__all__", [name for name in vars(home) if not name.startswith("_")])
        vars(module).update({name: getattr(home, name) for name in names}, __all__=names)
        if hasattr(home, "__getattr__"):
            module.__getattr__ = home.__getattr__


_sys.meta_path.insert(0, _Importer())


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'adcc' has no attribute {name!r}")
    module, defined = _HOMES[name]
    if module == __name__ or f"{__name__}.{name}" in _MODULES:
        return _importlib.import_module(f"{__name__}.{name}")
    value = globals()[name] = getattr(_importlib.import_module(module), defined)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
