"""Taichi's module paths, and where the members of each are in adcc. A module is made from this when it is imported.

A source is a module of `adcc.lang`, for all that it lists as public, or `module:name`, or `module:name as alias`.
A name that starts with "/" is from the top of adcc instead.
"""

import importlib
import importlib.util
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_TYPES = ("matrix_types:MatrixType", "matrix_types:VectorType", "/parse.annotations:CompoundType")
_SOURCES: dict[str, tuple[str, ...]] = {
    "algorithms": ("library.algorithms",),
    "experimental": ("kernel:real_func",),
    "linalg": ("linalg.names",),
    "math": ("math",),
    "profiler": ("profiler",),
    "sparse": ("library.sparse_grids",),
    "tools": ("library.tools",),
    "types": ("types",),
    "ui": ("ui.names",),
    "types.annotations": ("types:template", "types:sparse_matrix_builder", "/parse.annotations:Template"),
    "types.compound_types": (*_TYPES, "types:vector", "types:matrix", "types:struct", "types:argpack"),
    "types.ndarray_type": ("parameters:NdarrayType", "types:ndarray"),
    "types.primitive_types": ("types", "util:integer_types", "util:real_types", "util:all_types"),
    "lang._ndarray": (),
    "lang.any_array": ("/parse.memory:ArrayView as AnyArray",),
    "lang.argpack": ("argpacks:ArgPackType",),
    "lang.enums": (),
    "lang.exception": (),
    "lang.expr": ("/parse.values:Scalar as Expr",),
    "lang.field": (),
    "lang.kernel_impl": ("kernel:Kernel", "/parse.functions:Function as Func"),
    "lang.misc": ("impl:is_extension_supported", "impl:is_arch_supported", "impl:get_runtime"),
    "lang.runtime_ops": (),
    "lang.snode": (),
    "lang.struct": ("structs:StructType",),
    "_lib": (),
    "_lib.core": ("impl:CORE",),
    "_lib.core.taichi_python": ("impl:CORE",),
    "_snode": (),
    "_snode.fields_builder": (),
    "_snode.snode_tree": ("layout:SNodeTree",),
}
# These are adcc's own modules too, which ask `member` for what Taichi's have besides.
_SHARED: dict[str, tuple[str, ...]] = {"lang": (), "lang.impl": (), "lang.matrix": _TYPES}
# Each of these has its package's members.
_PARTS = {
    "linalg": "matrixfree_cg sparse_cg sparse_matrix sparse_solver",
    "math": "mathimpl",
    "profiler": "kernel_profiler",
    "tools": "image np2ply video",
    "types": "utils",
    "ui": "camera canvas constants gui imgui scene window",
}
_SOURCES |= {f"{package}.{part}": _SOURCES[package] for package, parts in _PARTS.items() for part in parts.split()}
_WARPS, _GRAPHS = "threads, warps and addresses", "compute graphs and ahead-of-time modules"
_OUT_OF_SCOPE = {
    **{
        f"{top}{part}": _WARPS
        for top in ("simt", "lang.simt")
        for part in ("", ".block", ".grid", ".subgroup", ".warp")
    },
    "aot": _GRAPHS,
    "graph": _GRAPHS,
    "lang.mesh": "meshes",
    "types.quant": "quantised types",
    "types.texture_type": "textures",
}
PATHS = frozenset(f"adcc.{path}" for path in (*_SOURCES, *_OUT_OF_SCOPE))


def _members(sources: tuple[str, ...]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for source in sources:
        path, _, name = source.partition(":")
        home = importlib.import_module(f"adcc.{path[1:]}" if path.startswith("/") else f"adcc.lang.{path}")
        name, _, alias = name.partition(" as ")
        if not name:
            found |= {name: getattr(home, name) for name in home.__all__}
        elif name.isupper():  # a table of members
            found |= getattr(home, name)
        else:
            found[alias or name] = getattr(home, name)
    return found


def member(module: str, name: str) -> Any:
    """What a module has on demand: those under it and, among Taichi's internals, all of its public names."""
    path, inner, adcc = module.removeprefix("adcc."), f"{module}.{name}", importlib.import_module("adcc")
    if not name.startswith("__"):
        if inner in PATHS or (path == "lang" and importlib.util.find_spec(inner)):
            return importlib.import_module(inner)
        if path in _OUT_OF_SCOPE and not name.startswith("_"):
            return importlib.import_module("adcc.lang.library.out_of_scope").Absent(
                f"ti.{path}.{name}", _OUT_OF_SCOPE[path]
            )
        if name in (extra := _members(_SHARED.get(path, ()))):
            return extra[name]
        if path.startswith(("lang", "_snode")) and name in adcc.__all__:
            return getattr(adcc, name)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")


class Importer:
    """Makes the modules, with no file for each."""

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name in PATHS else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        """Python's default will do."""

    def exec_module(self, module: ModuleType) -> None:
        """Copies the members, so that errors give the public path and suggest no internal name."""
        members = _members(_SOURCES.get(module.__name__.removeprefix("adcc."), ()))
        vars(module).update(members, __all__=list(members), __getattr__=lambda name: member(module.__name__, name))
