"""`adcc dump-ir`: the pipeline, stopped early."""

from __future__ import annotations

import linecache
from collections.abc import Iterator, Sequence
from pathlib import Path

from adcc.compiler import nvrtc, toolchain
from adcc.compiler.passes import Variant
from adcc.driver.export.interface import identifier
from adcc.driver.selection import Census, Compiled, Request, Selection
from adcc.emit.cuda.module import emit_cuda, prelude
from adcc.emit.llvm.target import Target
from adcc.ir.nodes import Kernel
from adcc.ir.printer import format_kernel
from adcc.runtime.config import settings
from adcc.runtime.program import Program

_COMMENT = {"llvm": ";", "cuda": "//", "ptx": "//"}

_GLOSSES = {
    "scale": "scale(g, d) is g * d, except that it is 0 wherever g is 0.",
    "unscale": "unscale(g, d) is g / d, except that it is 0 wherever g is 0.",
    "ratio": "ratio(g, x, y) is g * x / y**2 with no overflow on the way, and is 0 wherever g is 0.",
    "exceeds": "exceeds(x, limit) is abs(x) > limit.",
    "wrapped": "wrapped(i) is i, whose arithmetic may have wrapped.",
}


def dump_file(path: Path, request: Request, stages: Sequence[str], target: Target | int) -> tuple[Census, list[str]]:
    """One text for each kernel and stage. The target is a CPU, or a GPU's compute capability."""
    selection, sections = Selection(path, request), list[str]()
    for compiled in selection.compiled:
        with selection.noting_errors():
            for stage in stages:
                for label, text in _texts(compiled, stage, target):
                    sections.append(f"{_COMMENT.get(stage, '#')} === {stage}: {label} ({path}) ===\n{text.rstrip()}\n")
    if "cuda" in stages and sections:
        sections.insert(0, prelude())
    return selection.census, sections


def _texts(compiled: Compiled, stage: str, target: Target | int) -> Iterator[tuple[str, str]]:
    program = compiled.program
    if stage == "tangent":
        variants = [Variant("forward", program.buffers_with_duals())]
    else:
        directions = {"parse": ["forward"], "ir": ["forward"], "adjoint": ["adjoint"]}
        variants = [Variant(direction) for direction in directions.get(stage, ["forward", "adjoint"])]
    for variant in variants:
        label = compiled.name + ".grad" * (variant.direction == "adjoint")
        pipeline, symbol = program.cuda_pipeline if isinstance(target, int) else program.pipeline, identifier(label)
        if stage in ("llvm", "asm") and isinstance(target, Target):
            text = pipeline.llvm(variant, target, symbol)
            yield label, text if stage == "llvm" else toolchain.assembly(text, target)
        elif stage in ("cuda", "ptx") and isinstance(target, int):
            module = emit_cuda(pipeline.device_kernel(variant), symbol)
            yield label, module.definitions if stage == "cuda" else nvrtc.compile_source(module.text, target).ptx
        else:
            kernel = pipeline.after(stage, variant, None if isinstance(target, int) else target).kernel
            yield (
                label,
                _legend(program, kernel, variant)
                + format_kernel(kernel, linecache.getline, program.buffers_with_duals()),
            )


def _legend(program: Program, kernel: Kernel, variant: Variant) -> str:
    lines = []
    if variant.direction == "adjoint":
        names = sorted({buffer.name for stage in program.pipeline.stage_adjoints for buffer in stage.before})
        lines += [f"The kernel overwrites `{name}`; a tape restores the old values for this." for name in names]
    used = {stmt.op for stmt in kernel.walk()}
    lines += [text for op, text in _GLOSSES.items() if op in used]
    asked = sorted(settings.asked.keys() & {"bounds", "deterministic"})
    options = ", ".join(f"{name}={getattr(program.pipeline.options, name)}" for name in asked)
    return "".join(f"# {line}\n" for line in lines) + f"options {options}\n" * bool(options)
