"""Finds the file that `python -m` would run. It imports nothing, since a package's code must run only in the job."""

import os
import pkgutil
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from adcc.driver.failures import bad_input, nearest
from adcc.ir.diagnostics import display_path


def find_module(name: str) -> Path:
    """A package stands for its `__main__.py`."""
    if not all(name.split(".")) or os.sep in name:
        remedy = "give a full dotted name, such as `sim.train`, or a path without `-m`"
        raise bad_input("no-module", f"`{name}` is not the name of a module", remedy)
    spec = _find(name)
    if spec.submodule_search_locations is not None:
        main = PathFinder.find_spec("__main__", list(spec.submodule_search_locations))
        if main is None:
            remedy = f"add one, or name a module in it, as in `-m {name}.MODULE`"
            raise bad_input("no-module", f"`{name}` is a package with no `__main__.py`", remedy)
        spec = main
    if not (spec.origin and spec.origin.endswith(".py") and os.path.isfile(spec.origin)):
        raise bad_input("no-module", f"`{name}` has no Python source file", "give a module that is a .py file")
    return Path(display_path(spec.origin))


def _find(name: str) -> ModuleSpec:
    package, _, last = name.rpartition(".")
    if package:
        folders = list(_find(package).submodule_search_locations or ())
        spec = PathFinder.find_spec(last, folders)
    else:
        folders = [os.getcwd(), *sys.path]
        spec = _top_level(name, folders)
    if spec is None:
        known = [name.removesuffix(last) + module.name for module in pkgutil.iter_modules(folders)]
        remedy = nearest(name, known, "run from the folder that holds it, or install it")
        if last in ("py", "ipynb"):
            remedy = "leave out `-m` to give a file"
        raise bad_input("no-module", f"there is no module `{name}`", remedy)
    return spec


def _top_level(name: str, folders: Sequence[str]) -> ModuleSpec | None:
    """An editable install has a finder of its own."""
    specs = (finder.find_spec(name, folders if finder is PathFinder else None) for finder in sys.meta_path)
    return next(filter(None, specs), None)
