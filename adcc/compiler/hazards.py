"""Stops `kernel.grad()` from giving a wrong gradient when the forward launch destroyed what it needs."""

from collections.abc import Sequence
from typing import Any

from adcc.adjoint.standalone import Hazard
from adcc.compiler.boxes import intersection, is_empty
from adcc.compiler.footprint import box_source
from adcc.ir.diagnostics import Diagnostic, KernelError, warn
from adcc.ir.nodes import Kernel


class HazardCheck:
    def __init__(self, kernel: Kernel, hazards: Sequence[Hazard]) -> None:
        self._name = kernel.name
        self._hazards = [
            (
                hazard,
                box_source(kernel, hazard.load_survey, [hazard.load]).compile(kernel),
                box_source(kernel, hazard.write_survey, [hazard.write]).compile(kernel),
            )
            for hazard in sorted(hazards, key=lambda hazard: not hazard.certain)
        ]

    def check(self, inputs: Sequence[Any]) -> None:
        for hazard, read, written in self._hazards:
            if not is_empty(intersection(read(*inputs), written(*inputs))):
                if hazard.certain:
                    raise KernelError(self._diagnostic(hazard))
                self._hazards = [entry for entry in self._hazards if entry[0].certain]
                warn(self._diagnostic(hazard))
                return

    def _diagnostic(self, hazard: Hazard) -> Diagnostic:
        read = hazard.load.stmt
        verb = "overwrites" if hazard.certain else "may overwrite"
        return Diagnostic(
            "overwritten-value",
            f"`{self._name}` {verb} values of `{read.target.name}` that `{self._name}.grad()` needs",
            hazard.write.stmt.span,
            "launch the kernel inside `ti.ad.Tape`, which saves them",
            "error" if hazard.certain else "warning",
            (("they are read here", read.span),) if read.span else (),
        )
