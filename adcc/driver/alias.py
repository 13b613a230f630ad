"""Makes `import taichi` give adcc, in this process and in the workers that it starts."""

import importlib
import importlib.abc
import importlib.util
import json
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import adcc
from adcc.runtime.config import settings

_FOR_WORKERS = str(Path(__file__).with_name("for_workers"))
_OVERRIDES = "ADCC_WORKER_OPTIONS"


def stand_in_for_taichi(overrides: dict[str, Any]) -> None:
    """`overrides` are the command line's options, which workers get too."""
    _resolve_taichi_to_adcc()
    if _FOR_WORKERS not in sys.path:
        sys.path.insert(0, _FOR_WORKERS)
    os.environ[_OVERRIDES] = json.dumps(overrides)
    settings.overrides = overrides
    settings.configure()


def become_worker() -> None:
    stand_in_for_taichi(json.loads(os.environ.get(_OVERRIDES, "{}")))


class _Taichi(ModuleType):
    """adcc, but for its version: libraries choose by that which of Taichi's interfaces to use."""

    def __init__(self, name: str) -> None:
        super().__init__(name, adcc.__doc__)
        names = ("__all__", "__file__", "__package__", "__path__", "__spec__")
        vars(self).update({name: getattr(adcc, name) for name in names}, __version__=(1, 7, 4))

    def __getattr__(self, name: str) -> Any:
        return vars(self).setdefault(name, getattr(adcc, name))

    def __dir__(self) -> list[str]:
        return dir(adcc)


class _TaichiFinder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if f"{name}.".startswith("taichi.examples."):
            # These are programs, not the language: they come from Taichi's own files if it is installed.
            installed = PathFinder.find_spec("taichi", [entry for entry in sys.path if entry != _FOR_WORKERS])
            is_top = name == "taichi.examples"
            return PathFinder.find_spec(name, installed.submodule_search_locations) if installed and is_top else None
        if name.startswith("taichi.") and importlib.util.find_spec(_translated(name)):
            return ModuleSpec(name, self)
        return None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(_translated(module.__name__))


def _translated(name: str) -> str:
    return "adcc" + name.removeprefix("taichi")


def _resolve_taichi_to_adcc() -> None:
    if not isinstance(sys.modules.get("taichi"), _Taichi):
        for name in [name for name in sys.modules if name.startswith("taichi.")]:
            del sys.modules[name]
        sys.modules["taichi"] = _Taichi("adcc")
    if not any(isinstance(finder, _TaichiFinder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _TaichiFinder())
