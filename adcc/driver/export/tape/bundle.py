"""The files that `adcc compile --tape` writes, and their entry in the manifest."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from adcc.driver.export.bundle import Bundle, entry, outputs
from adcc.driver.export.header import comment
from adcc.driver.export.tape.cpu import module_of
from adcc.driver.export.tape.cuda import source_of
from adcc.driver.export.tape.example import example
from adcc.driver.export.tape.recording import record
from adcc.driver.export.tape.simulation import Routine, Simulation
from adcc.driver.session import Session
from adcc.emit.llvm.target import Target
from adcc.ir.diagnostics import display_path

_CONTRACTS = {
    "forward": "The block of the tape at {place}. It zeroes the loss, and then changes the fields as the block does.",
    "gradient": "The same, and then the backward pass. It sets the gradients, and leaves the values as the block did.",
}


def compile_tape(
    path: Path, prefix: str, session: Session, target: Target | int, kinds: Sequence[str], *, is_alone: bool
) -> Bundle:
    """For a CPU, or a GPU's compute capability. The example has the file's `prefix` unless it `is_alone`."""
    recording = record(path, session)
    simulation = Simulation(recording, prefix, "cpu" if isinstance(target, Target) else "cuda")
    interface, span = simulation.interface, simulation.span
    routines = {"forward": simulation.forward, "gradient": simulation.gradient}
    declarations = [_declaration(simulation, role, routine) for role, routine in routines.items()]
    tape: dict[str, Any] = {"file": span and display_path(span.file), "line": span and span.line}
    tape["loss"] = recording.inventory.name_of(simulation.loss)
    tape["inputs"] = [interface.fields[storage].name for storage in simulation.inputs]
    for role, routine in routines.items():
        tape[role] = {"symbol": routine.symbol, "prototype": routine.prototype}
        tape[role] |= {"fields": routine.members, "workspace_bytes": routine.workspace}
    if isinstance(target, Target):
        contents = outputs(interface, path, module_of(simulation, target), target, kinds, declarations)
    else:
        source = source_of(simulation)
        contents = source.outputs(path, target, kinds, declarations)
        parts = source.parts.values()
        tape["device_code"] = [{"name": part.kernel.kernel.name} | part.entry(source.usage) for part in parts]
    names = dict(zip(kinds, contents, strict=True))
    stem = "example" if is_alone and prefix.lower() != "example" else f"{prefix}.example"
    name = names["example"] = stem + (".cu" if interface.context else ".c")
    return Bundle(contents | {name: example(simulation, name)}, entry(path, interface, names) | {"tape": tape})


def _declaration(simulation: Simulation, role: str, routine: Routine) -> str:
    span = simulation.span
    contract = _CONTRACTS[role].format(place=f"{os.path.basename(span.file)}:{span.line}" if span else "the start")
    remark = f"{contract} Uses the fields {', '.join(routine.members)}."
    remark += " The workspace has so many bytes, aligned to 16, and holds nothing between calls."
    size = f"#define {routine.workspace_macro} {routine.workspace}"
    return f"{comment(remark)}\n{size}\n{routine.prototype};"
