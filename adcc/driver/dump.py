"""`adcc dump-ir`: the pipeline, stopped early."""

from __future__ import annotations

import linecache
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from adcc.compiler import nvrtc, toolchain
from adcc.compiler.options import Options
from adcc.compiler.passes import PASSES, STAGING, Pass, Unit, Variant
from adcc.compiler.pipeline import Pipeline
from adcc.driver.export.interface import identifier
from adcc.driver.failures import bad_input, nearest
from adcc.driver.selection import Census, Request, Selection
from adcc.driver.session import Session
from adcc.emit.cuda.module import emit_cuda, support_text
from adcc.emit.llvm.target import Target
from adcc.ir.nodes import Buffer, Kernel
from adcc.ir.printer import format_kernel
from adcc.ir.reader.dumps import read_dump_file
from adcc.ir.reader.kernels import Listing
from adcc.ir.rewrite import map_stages
from adcc.ir.sequentialise import sequentialise
from adcc.runtime.config import settings
from adcc.runtime.program import Program

_COMMENT = {"llvm": ";", "cuda": "//", "ptx": "//"}

_GLOSSES = {
    "scale": "scale(g, d) is g * d, except that it is 0 wherever g is 0.",
    "unscale": "unscale(g, d) is g / d, except that it is 0 wherever g is 0.",
    "ratio": "ratio(g, x, y) is g * x / y**2 with no overflow on the way, and is 0 wherever g is 0.",
    "exceeds": "exceeds(x, limit) is abs(x) > limit.",
    "threads": "threads(n) is how many of n chunks can run at once.",
    "wrapped": "wrapped(i) is i, whose arithmetic may have wrapped.",
}
_RESUMING: dict[str, Pass] = {
    **dict.fromkeys(STAGING, lambda unit, _: unit),
    "multiversion": lambda unit, _: Unit(map_stages(unit.kernel, sequentialise)),  # the dump may have been edited
}


class Subject(NamedTuple):
    """A kernel to dump. `asked` has the options that it was given, of those that change its code."""

    name: str
    source: str
    pipeline: Pipeline
    asked: dict[str, Any]
    duals: frozenset[Buffer]
    source_line: Callable[[str, int], str] = linecache.getline

    @classmethod
    def of_program(cls, name: str, source: str, program: Program, arch: str) -> Subject:
        pipeline = program.cuda_pipeline if arch == "cuda" else program.pipeline
        asked = {key: getattr(pipeline.options, key) for key in settings.asked.keys() & {"bounds", "deterministic"}}
        return cls(name, source, pipeline, asked, program.buffers_with_duals())

    @classmethod
    def of_listing(cls, listing: Listing, arch: str, session: Session) -> Subject:
        if session.bounds not in (None, bounds := listing.options.get("bounds", "error")):
            message = f"`{listing.name}` was dumped with `--bounds {bounds}`, which has shaped its IR"
            raise bad_input("bad-value", message, f"dump its source again with `--bounds {session.bounds}`")
        asked = listing.options | {key: value for key, value in session.overrides.items() if key == "deterministic"}
        pipeline = Pipeline(listing.kernel, replace(Options(arch, deterministic=arch == "cpu"), **asked), _RESUMING)
        return cls(listing.name, listing.source, pipeline, asked, listing.duals, lambda *at: listing.quotes.get(at, ""))


def arch_with_pass(name: str, arch: str | None) -> str:
    """A pass that only one arch has implies it."""
    owners = [owner for owner in ([arch] if arch else PASSES) if name in PASSES[owner]]
    if not owners:
        remedy = nearest(name, PASSES[arch or "cpu"], "`adcc dump-ir --list-passes` lists them")
        raise bad_input("bad-value", f"there is no pass `{name}` for `--arch {arch or 'cpu'}`", remedy)
    return owners[0]


def dump_file(path: Path, request: Request, stages: Sequence[str], target: Target | int) -> tuple[Census, list[str]]:
    """One text for each kernel and stage, or pass. The target is a CPU, or a GPU's compute capability."""
    arch = "cuda" if isinstance(target, int) else "cpu"
    if path.suffix.lower() == ".ir":
        stages = [stage for stage in stages if stage not in ("parse", *list(STAGING)[:-1])]
        if not stages:
            raise bad_input(
                "bad-value", f"{path} is already past that point", "ask for `ir` or later, or dump its source"
            )
        listings = read_dump_file(path)
        chosen = [one for one in listings if not request.kernels or one.names.intersection(request.kernels)]
        census = Census(
            [one.name for one in listings], {name for one in chosen for name in one.names}, usable=len(chosen)
        )
        subjects = [Subject.of_listing(listing, arch, request.session) for listing in chosen]
    else:
        selection = Selection(path, request)
        census = selection.census
        subjects = [Subject.of_program(one.name, str(path), one.program, arch) for one in selection.compiled]
    by_source: dict[str, list[str]] = {}
    for subject in subjects:
        sections = by_source.setdefault(subject.source, [support_text("prelude.cuh")] * ("cuda" in stages))
        with census.noting_errors():
            sections += (section for stage in stages for section in dump(subject, stage, target))
    return census, [section for sections in by_source.values() for section in sections]


def dump(subject: Subject, stage: str, target: Target | int) -> Iterator[str]:
    pipeline, variants = subject.pipeline, [Variant()]
    if stage in ("adjoint", "tangent"):
        variants = [Variant("adjoint") if stage == "adjoint" else Variant("forward", subject.duals)]
    elif stage not in ("parse", "ir", *STAGING):
        variants.append(Variant("adjoint"))
    for variant in variants:
        label = subject.name + ".grad" * (variant.direction == "adjoint")
        if stage in ("llvm", "asm") and isinstance(target, Target):
            text = pipeline.llvm(variant, target, identifier(label))
            text = text if stage == "llvm" else toolchain.assembly(text, target)
        elif stage in ("cuda", "ptx") and isinstance(target, int):
            module = emit_cuda(pipeline.device_kernel(variant), identifier(label))
            text = module.definitions if stage == "cuda" else nvrtc.compile_source(module.text, target).ptx
        else:
            kernel = pipeline.after(stage, variant, None if isinstance(target, int) else target).kernel
            text = _legend(subject, kernel, variant) + format_kernel(kernel, subject.source_line, subject.duals)
        yield f"{_COMMENT.get(stage, '#')} === {stage}: {label} ({subject.source}) ===\n{text.rstrip()}\n"


def _legend(subject: Subject, kernel: Kernel, variant: Variant) -> str:
    lines = []
    if variant.direction == "adjoint":
        names = sorted({buffer.name for stage in subject.pipeline.stage_adjoints for buffer in stage.before})
        lines += [f"The kernel overwrites `{name}`; a tape restores the old values for this." for name in names]
    used = {stmt.op for stmt in kernel.walk()}
    lines += [text for op, text in _GLOSSES.items() if op in used]
    options = ", ".join(f"{name}={value}" for name, value in sorted(subject.asked.items()))
    return "".join(f"# {line}\n" for line in lines) + f"options {options}\n" * bool(options)
