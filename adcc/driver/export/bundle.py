"""The files that `adcc compile` writes, and the manifest that lists them."""

import functools
import json
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from adcc._version import __version__
from adcc.compiler import toolchain
from adcc.driver.export import libraries
from adcc.driver.export.code import linked_module
from adcc.driver.export.custom import withheld_adjoints
from adcc.driver.export.header import header, prototype
from adcc.driver.export.interface import Field, Function, Interface, Names, identifier
from adcc.driver.outputs import write_atomically
from adcc.driver.selection import Census, Request, Selection
from adcc.emit.llvm.target import Target
from adcc.ir.diagnostics import display_path
from adcc.ir.nodes import CHANNEL_SUFFIXES, Buffer, Const

MANIFEST, MANIFEST_VERSION = "manifest.json", 1


@dataclass(frozen=True)
class Bundle:
    """One source file's outputs by name, and its entry in the manifest."""

    contents: dict[str, str | bytes]
    entry: dict[str, Any]

    def write(self, folder: Path) -> list[Path]:
        for name, content in self.contents.items():
            write_atomically(folder / name, content)
        return [folder / name for name in self.contents]


def prefixes(files: Sequence[Path]) -> dict[Path, str]:
    """What each file's outputs and symbols start with: its stem and, where stems clash, its folder."""
    stems, names = Counter(identifier(file.stem).lower() for file in files), Names()
    return {
        file: names.new(f"{file.absolute().parent.name}_" * (stems[identifier(file.stem).lower()] > 1) + file.stem)
        for file in files
    }


def compile_file(
    path: Path, prefix: str, request: Request, target: Target, kinds: Sequence[str]
) -> tuple[Census, Bundle | None]:
    """No bundle if the file has no kernel to compile, or one that does not compile."""
    selection = Selection(path, request)
    interface = interface_of(selection, prefix, "cpu")
    if selection.census.errors or not interface.functions:
        return selection.census, None
    contents = outputs(interface, path, linked_module(interface, target), target, kinds)
    return selection.census, Bundle(contents, entry(path, interface, dict(zip(kinds, contents, strict=True))))


def interface_of(selection: Selection, prefix: str, arch: str) -> Interface:
    interface, withheld = Interface(prefix, selection.inventory, arch), withheld_adjoints(selection)
    for compiled in selection.compiled:
        with selection.census.noting_errors():
            interface.add(compiled, with_adjoint=compiled.kernel._source not in withheld)
    return interface


def outputs(
    interface: Interface, path: Path, module: str, target: Target, kinds: Sequence[str], more: Sequence[str] = ()
) -> dict[str, str | bytes]:
    """The header gets `more` declarations."""
    object_code = functools.cache(lambda: toolchain.object_code(module, target))
    makers: dict[str, Callable[[], str | bytes]] = {
        "ll": lambda: toolchain.optimised_text(module, target),
        "o": object_code,
        "so": lambda: libraries.of_object(object_code()),
        "s": lambda: toolchain.assembly(module, target),
        "h": lambda: header(interface, str(path), f"{target.cpu} ({target.triple})", more),
    }
    return {f"{interface.prefix}.{kind}": makers[kind]() for kind in kinds}


def described(target: Target) -> dict[str, Any]:
    return {"triple": target.triple, "cpu": target.cpu, "features": target.features}


def write_manifest(folder: Path, bundles: Sequence[Bundle], arch: str, machine: dict[str, Any]) -> Path:
    manifest = {"version": MANIFEST_VERSION, "adcc": __version__, "arch": arch, "target": machine}
    write_atomically(folder / MANIFEST, json.dumps(manifest | {"files": [b.entry for b in bundles]}, indent=2) + "\n")
    return folder / MANIFEST


def entry(path: Path, interface: Interface, outputs: dict[str, str]) -> dict[str, Any]:
    kernels: dict[str, dict[str, Any]] = {}
    for function in interface.functions:
        name, span = function.compiled.name, function.compiled.kernel._source.definition
        options = function.compiled.program.pipeline.options
        kernel = {"name": name, "file": display_path(span.file), "line": span.line}
        kernel |= {"deterministic": options.deterministic, "bounds": options.bounds}
        kernel = kernels.setdefault(name, kernel | {"forward": None, "adjoint": None})
        kernel[function.role] = _function(interface, function)
    return {
        "source": str(path),
        "outputs": outputs,
        "struct": {"name": interface.struct, "members": interface.members} if interface.fields else None,
        "fields": [_field(field) for field in interface.fields.values()],
        "kernels": list(kernels.values()),
    }


def _field(field: Field) -> dict[str, Any]:
    return {
        "name": field.name,
        "dtype": field.buffer.dtype.name,
        "shape": field.shape,
        "strides": field.strides,
        "size": field.size,
        "element_rank": field.buffer.element_rank,
        "offset": field.buffer.offset,
        "members": {CHANNEL_SUFFIXES[channel][1:] or "value": name for channel, name in sorted(field.members.items())},
    }


def _function(interface: Interface, function: Function) -> dict[str, Any]:
    names = {argument.source: argument.name for argument in function.arguments}
    arguments = []
    for argument in function.arguments:
        described: dict[str, Any] = {"name": argument.name, "kind": argument.kind, "dtype": argument.dtype.name}
        if argument.kind == "array" and isinstance(argument.source, Buffer):
            shape = [axis.value if isinstance(axis, Const) else names[axis] for axis in argument.source.shape]
            described |= {"shape": shape, "written": argument.is_written}
        arguments.append(described)
    return {
        "symbol": function.symbol,
        "prototype": prototype(interface, function),
        **({} if function.direction == "forward" else {"from_start": function.direction == "adjoint-from-start"}),
        "fields": list(function.fields.values()),
        "arguments": arguments,
    }
