"""The files that `adcc compile --arch cuda` writes, and what their manifest says."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from adcc.compiler import nvrtc
from adcc.compiler.options import Options
from adcc.compiler.passes import Variant
from adcc.compiler.pipeline import Pipeline
from adcc.driver.export import libraries
from adcc.driver.export.bundle import Bundle, entry, interface_of
from adcc.driver.export.cuda_functions import definition
from adcc.driver.export.header import header
from adcc.driver.export.interface import Interface
from adcc.driver.selection import Census, Request, Selection
from adcc.emit.abi import SLOT, Layout
from adcc.emit.cuda.launchers import Launchers
from adcc.emit.cuda.module import LAUNCH, Module
from adcc.ir.messages import deliver
from adcc.ir.nodes import Const
from adcc.offload.cuda.tasks import DeviceKernel, Task, on_one_thread
from adcc.runtime.config import settings

USAGE_HEADINGS = ("kernel", "function", "threads", "registers", "spilled bytes", "stack bytes", "shared bytes")


class Part(NamedTuple):
    """One variant of a kernel. `stages` names its launchers."""

    options: Options
    kernel: DeviceKernel
    module: Module
    stages: list[str]

    def entry(self, usage: dict[str, nvrtc.Usage]) -> dict[str, Any]:
        def function(task: Task) -> dict[str, Any]:
            symbol, blocks = self.module.functions[task], task.blocks.value if isinstance(task.blocks, Const) else None
            measured = usage[symbol]._asdict() if symbol in usage else {}
            return {"symbol": symbol, "blocks": blocks, "threads": task.threads} | measured

        block = struct.calcsize(Layout(self.kernel.kernel).format)
        return {
            "argument_bytes": LAUNCH.size + block + SLOT * self.module.temporaries,
            "stages": [[function(task) for task in stage] for stage in self.kernel.stages],
            "float_atomics": list(dict.fromkeys(str(stmt.span) for stmt in self.kernel.float_atomics())),
        }


class Source:
    """One file of device code and launchers. It has the CPU's stages, so that the same saves and restores serve."""

    def __init__(self, interface: Interface) -> None:
        self._interface, self._launchers = interface, Launchers(interface.prefix)
        self.parts: dict[tuple[Pipeline, Variant], Part] = {}
        self.functions = [f"struct {interface.struct};"]
        self.usage: dict[str, nvrtc.Usage] = {}

    def part(self, pipeline: Pipeline, variant: Variant, name: str) -> Part:
        if (pipeline, variant) not in self.parts:
            options = settings.on_cuda(pipeline.options)
            kernel = pipeline.with_options(options).device_kernel(variant)
            name += "_forward" if variant.direction == "forward" else "_adjoint"
            self.parts[pipeline, variant] = Part(options, kernel, *self._launchers.add(kernel, name))
            for loop in kernel.serial_loops():
                deliver(on_one_thread(loop), loop.span, ())
        return self.parts[pipeline, variant]

    def outputs(self, path: Path, sm: int, kinds: Sequence[str], more: Sequence[str] = ()) -> dict[str, str | bytes]:
        """Only "ptx" and "cubin" need NVRTC, and give the `usage`. The header gets `more` declarations."""
        text = self._launchers.text(self.functions)
        binary = functools.cache(lambda: nvrtc.compile_source(text, sm))
        makers: dict[str, Callable[[], str | bytes]] = {
            "cu": lambda: text,
            "h": lambda: header(self._interface, str(path), "CUDA", more),
            "ptx": lambda: binary().ptx,
            "cubin": lambda: binary().cubin,
            "so": lambda: libraries.of_cuda_source(text, sm),
        }
        self.usage = binary().usage if {"ptx", "cubin"} & set(kinds) else {}
        return {f"{self._interface.prefix}.{kind}": makers[kind]() for kind in kinds}


def compile_file(
    path: Path, prefix: str, request: Request, sm: int, kinds: Sequence[str]
) -> tuple[Census, Bundle | None]:
    """No bundle if the file has no kernel to compile, or one that does not compile."""
    selection = Selection(path, request)
    interface = interface_of(selection, prefix, "cuda")
    source, own_parts = Source(interface), list[Part]()
    for function in interface.functions:
        with selection.census.noting_errors():
            name, _, program = function.compiled
            parts = [source.part(program.pipeline, Variant(direction), name) for direction in function.variants]
            source.functions += definition(interface, function, [part.stages for part in parts])
            own_parts.append(parts[-1])
    if selection.census.errors or not own_parts:
        return selection.census, None
    contents = source.outputs(path, sm, kinds)
    described = entry(path, interface, dict(zip(kinds, contents, strict=True)))
    kernels = {kernel["name"]: kernel for kernel in described["kernels"]}
    for function, part in zip(interface.functions, own_parts, strict=True):
        kernel = kernels[function.compiled.name]
        kernel["deterministic"] = part.options.deterministic
        kernel[function.role] |= part.entry(source.usage)
        if function.direction != "forward":
            adjoints = function.compiled.program.pipeline.stage_adjoints
            kernel["adjoint"]["needs_old_values_of"] = sorted({b.name for stage in adjoints for b in stage.before})
    return selection.census, Bundle(contents, described)


def target(sm: int) -> dict[str, Any]:
    return {"sm": sm, "nvrtc": nvrtc.version() if nvrtc.is_installed() else None, "options": nvrtc.OPTIONS}


def usage_rows(bundle: Bundle) -> list[list[str]]:
    kernels, endings = bundle.entry["kernels"], {"forward": "", "adjoint": ".grad"}
    parts = [(kernel["name"] + end, kernel[key]) for kernel in kernels for key, end in endings.items() if kernel[key]]
    parts += [(part["name"], part) for part in bundle.entry.get("tape", {}).get("device_code", ())]
    return [
        [name, function["symbol"]]
        + [str(function[key]) for key in ("threads", "registers", "spill_stores", "stack", "shared")]
        for name, part in parts
        for stage in part["stages"]
        for function in stage
        if "registers" in function
    ]
