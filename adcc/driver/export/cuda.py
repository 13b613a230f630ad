"""The files that `adcc compile --arch cuda` writes, and what their manifest says."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from adcc.compiler import nvrtc
from adcc.compiler.passes import Variant
from adcc.driver.export.bundle import Bundle
from adcc.driver.export.interface import Names
from adcc.driver.selection import Census, Compiled, Request, Selection
from adcc.emit.abi import SLOT, Layout
from adcc.emit.cuda.module import LAUNCH, Module, emit_cuda, source_file
from adcc.ir.diagnostics import display_path
from adcc.ir.nodes import Const
from adcc.offload.cuda.tasks import DeviceKernel, Task

USAGE_HEADINGS = ("kernel", "function", "threads", "registers", "spilled bytes", "stack bytes", "shared bytes")

_DIRECTIONS = ("forward", "adjoint")


def compile_file(
    path: Path, prefix: str, request: Request, sm: int, kinds: Sequence[str]
) -> tuple[Census, Bundle | None]:
    """No bundle if the file has no kernel to compile, or one that does not compile. "cu" alone needs no NVRTC."""
    selection, names = Selection(path, request), Names()
    parts: list[_Kernel] = []
    for compiled in selection.compiled:
        with selection.census.noting_errors():
            parts.append(_Kernel(compiled, names.new(compiled.name)))
    if selection.census.errors or not parts:
        return selection.census, None
    text = source_file([module for part in parts for module in part.modules.values()])
    binary = nvrtc.compile_source(text, sm) if set(kinds) - {"cu"} else nvrtc.Binary("", b"", {})
    products: dict[str, str | bytes] = {"cu": text, "ptx": binary.ptx, "cubin": binary.cubin}
    outputs = {kind: f"{prefix}.{kind}" for kind in kinds}
    entry = {"source": str(path), "outputs": outputs, "kernels": [part.entry(binary.usage) for part in parts]}
    return selection.census, Bundle({name: products[kind] for kind, name in outputs.items()}, entry)


def target(sm: int) -> dict[str, Any]:
    return {"sm": sm, "nvrtc": nvrtc.version() if nvrtc.is_installed() else None, "options": nvrtc.OPTIONS}


def usage_rows(bundle: Bundle) -> list[list[str]]:
    return [
        [kernel["name"] + ".grad" * (direction == "adjoint"), function["symbol"]]
        + [str(function[key]) for key in ("threads", "registers", "spill_stores", "stack", "shared")]
        for kernel in bundle.entry["kernels"]
        for direction in _DIRECTIONS
        for stage in kernel[direction]["stages"]
        for function in stage
        if "registers" in function
    ]


class _Kernel:
    def __init__(self, compiled: Compiled, symbol: str) -> None:
        self.compiled, self.pipeline = compiled, compiled.program.cuda_pipeline
        self.offloaded = {direction: self.pipeline.device_kernel(Variant(direction)) for direction in _DIRECTIONS}
        self.modules = {key: emit_cuda(kernel, f"{symbol}_{key}") for key, kernel in self.offloaded.items()}

    def entry(self, usage: dict[str, nvrtc.Usage]) -> dict[str, Any]:
        span, options = self.compiled.kernel._source.definition, self.pipeline.options
        entry = {"name": self.compiled.name, "file": display_path(span.file), "line": span.line}
        entry |= {"deterministic": options.deterministic, "bounds": options.bounds}
        directions = {key: _direction(self.offloaded[key], module, usage) for key, module in self.modules.items()}
        restored = {buffer.name for stage in self.pipeline.stage_adjoints for buffer in stage.before}
        directions["adjoint"]["needs_old_values_of"] = sorted(restored)
        return entry | directions


def _direction(kernel: DeviceKernel, module: Module, usage: dict[str, nvrtc.Usage]) -> dict[str, Any]:
    def function(task: Task) -> dict[str, Any]:
        symbol, blocks = module.functions[task], task.blocks.value if isinstance(task.blocks, Const) else None
        measured = usage[symbol]._asdict() if symbol in usage else {}
        return {"symbol": symbol, "blocks": blocks, "threads": task.threads} | measured

    return {
        "argument_bytes": LAUNCH.size + struct.calcsize(Layout(kernel.kernel).format) + SLOT * module.temporaries,
        "stages": [[function(task) for task in stage] for stage in kernel.stages],
        "float_atomics": list(dict.fromkeys(str(stmt.span) for stmt in kernel.float_atomics())),
    }
