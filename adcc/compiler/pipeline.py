"""From the front end's IR to LLVM text: the whole compiler in order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from adcc.adjoint.overwrites import StageAdjoint, adjoint_kernel, differentiate
from adcc.adjoint.standalone import Hazard, standalone_adjoint
from adcc.adjoint.tangent import tangent
from adcc.compiler.options import Options
from adcc.emit.llvm.module import emit_llvm
from adcc.emit.llvm.target import Target
from adcc.ir.nodes import Buffer, Kernel, Role
from adcc.ir.rewrite import map_stages
from adcc.ir.sequentialise import versions
from adcc.ir.simplify import simplify
from adcc.ir.stages import split_stages
from adcc.offload.bounds import skip_bad_accesses
from adcc.offload.cpu import offload
from adcc.offload.cuda.scattered_stores import is_scattered_store
from adcc.offload.plan import Machine


class Variant(NamedTuple):
    """What to compile: "forward", "adjoint" (for a tape) or "standalone" (for `kernel.grad()`).

    With `duals`, the code also carries the tangents of those buffers and of scratch cells.
    """

    direction: str = "forward"
    duals: frozenset[Buffer] | None = None


class Pipeline:
    """Keeps the steps that a kernel's variants have in common."""

    def __init__(self, parsed: Kernel, options: Options) -> None:
        self.parsed = parsed
        self.options = options

    def steps(self, variant: Variant, target: Target, symbol: str = "kernel") -> Iterator[tuple[str, Kernel | str]]:
        """Each step's name and product. Stop reading to stop early."""
        for name, kernel in self.portable_steps(variant):
            yield name, kernel
        machine = Machine(target.vector_bits, self.options.deterministic, self.options.chunk_work)
        kernel = offload(kernel, machine, check_indices=self.options.bounds == "error")
        yield "offload", kernel
        yield "llvm", emit_llvm(kernel, symbol)

    def portable_steps(self, variant: Variant) -> Iterator[tuple[str, Kernel]]:
        """The steps that come before any choice of processor. `cuda/compiler.py` goes on from them too."""
        yield "parse", self.parsed
        kernel = self.staged
        yield "ir", kernel
        if variant.direction != "forward":
            kernel = self.adjoint if variant.direction == "adjoint" else self.standalone[0]
            yield "adjoint", kernel
        if (duals := variant.duals) is not None:
            kernel = tangent(
                kernel, lambda buffer: buffer in duals or (buffer.role is Role.SCRATCH and buffer.needs_grad)
            )
            yield "tangent", kernel

    @cached_property
    def staged(self) -> Kernel:
        kernel = map_stages(self.parsed, skip_bad_accesses) if self.options.bounds == "warn" else self.parsed
        kernel = split_stages(map_stages(kernel, simplify))
        tolerated = is_scattered_store if self.options.arch == "cuda" and not self.options.deterministic else None
        parts = (part for stage in kernel.stages for part in versions(stage, tolerated))
        return replace(kernel, stages=tuple(parts))

    @cached_property
    def stage_adjoints(self) -> list[StageAdjoint]:
        return [differentiate(stage) for stage in self.staged.stages]

    @cached_property
    def adjoint(self) -> Kernel:
        return adjoint_kernel(self.staged, self.stage_adjoints)

    @cached_property
    def standalone(self) -> tuple[Kernel, list[Hazard]]:
        return standalone_adjoint(self.staged)
