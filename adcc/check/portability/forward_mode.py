"""What Taichi's `FwdMode` would refuse or get wrong."""

from collections.abc import Iterator

import numpy as np

from adcc.check.portability.causes import undeclared
from adcc.check.portability.refusals import in_either_mode
from adcc.check.portability.rules import Problem
from adcc.check.portability.written import is_under_no_grad
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import DUAL
from adcc.tape.recorder import Recorder
from adcc.tape.steps import Launch, launches


def seed_problems(recorder: Recorder, place: Span | None) -> Iterator[Problem]:
    """Ask before the first launch, when only the parameter has a tangent."""
    for storage in recorder.storages:
        if (seed := storage.channels[DUAL]) is not None and seed.any():
            if seed.ndim > 1:
                yield Problem("forward-parameter", place, None, {"name": storage.name or "the parameter"})
            elif (seed.astype(np.float32) != seed).any():
                yield Problem("forward-seed", place, None, {"name": storage.name or "the parameter"})


def launch_problems(recorder: Recorder) -> Iterator[Problem]:
    distinct: dict[tuple[object, ...], Launch] = {}
    seen, repeated = set[object](), set[object]()
    for launch in launches(recorder.journal):
        if not is_under_no_grad(launch.program):
            distinct.setdefault(binding := (launch.program, *launch.arrays), launch)
            if (call := (binding, *launch.inputs)) in seen:
                repeated.add(binding)
            seen.add(call)
    for binding, launch in distinct.items():
        yield from in_either_mode(launch.program)
        yield from _stores_over_tangents(launch, is_repeated=binding in repeated)
    for launch, write, _ in undeclared(distinct.values(), recorder.activity):
        yield Problem("forward-undeclared", write.span, launch.program.kernel.name, {"name": write.target.name})


def _stores_over_tangents(launch: Launch, *, is_repeated: bool) -> Iterator[Problem]:
    """An element has a tangent already if it is updated in place, or if the very same launch came before."""
    kernel, storages = launch.program.kernel, launch.storages
    read = {(stmt.target, stmt.indices) for stmt in kernel.walk() if stmt.op == "load"}
    for stmt in kernel.walk():
        has_tangent = (
            stmt.op == "store" and stmt.target in storages and storages[stmt.target].channels[DUAL] is not None
        )
        if has_tangent and (is_repeated or (stmt.target, stmt.indices) in read):
            yield Problem("forward-store", stmt.span, kernel.name, {"name": stmt.target.name})
