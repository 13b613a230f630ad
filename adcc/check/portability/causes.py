"""The places that can make Taichi's gradient differ, as far as the record of a tape shows them."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from adcc.adjoint.flows import flows
from adcc.check.portability.backward import whole_writes
from adcc.check.portability.loops import Loops, loops_in, outside_loops
from adcc.check.portability.overwrites import Reads
from adcc.check.portability.rules import Problem
from adcc.check.portability.written import is_under_no_grad, original
from adcc.check.replay.history import History
from adcc.check.replay.inputs import Input
from adcc.ir.diagnostics import Span
from adcc.ir.effects import WRITES
from adcc.ir.nodes import GRAD, Block, Buffer, Operator, Role, Stmt
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.activity import Activity
from adcc.tape.host_graph import Read
from adcc.tape.steps import HostWrite, Launch


def in_kernel(program: Program) -> Iterator[Problem]:
    """Writes whose derivatives Taichi gets wrong or leaves out."""
    kernel = original(program)
    for stmt in kernel.walk():
        if stmt.op in WRITES and stmt.target.needs_grad and stmt.target.role is not Role.SCRATCH:
            if kernel.results:
                yield Problem("returning", stmt.span, kernel.name)
            elif stmt.op == "accumulate" and stmt.operator in (Operator.MAX, Operator.MIN):
                yield Problem("atomic", stmt.span, kernel.name, {"name": f"atomic_{stmt.operator}"})


def undeclared(launches: Iterable[Launch], activity: Activity) -> Iterator[tuple[Launch, Stmt, Storage]]:
    """Writes that put a derivative which matters into memory that declares none."""
    for launch in launches:
        storages = launch.storages
        for source, writes in flows(launch.program.kernel).items() if not launch.in_custom else ():
            for write in writes if activity.is_varied(storages[source]) else ():
                if (target := storages[write.target]) in activity.stand_ins and activity.is_useful(target):
                    yield launch, write, target


def cuts(history: History) -> Iterator[Problem]:
    """Where the gradient leaves the memory that declares one."""
    activity = history.recorder.activity
    numbers: dict[Storage, Launch] = {}  # the arrays that stand in for scalars and results
    for launch in history.distinct_launches:
        added = launch.program.kernel.buffers[len(original(launch.program).buffers) :]
        numbers.update((launch.storages[buffer], launch) for buffer in added)
    for launch, write, storage in undeclared(history.distinct_launches, activity):
        if storage in numbers:
            yield Problem("returned", launch.caller, launch.program.kernel.name)
        else:
            yield Problem("undeclared", write.span, launch.program.kernel.name, {"name": history.name(storage)})
    for step in history.recorder.journal:
        if isinstance(step, HostWrite) and step.source is not None and activity.is_useful(step.storage):
            if step.storage in numbers:
                yield Problem("scalar-argument", step.caller, numbers[step.storage].program.kernel.name)
            elif not _only_shifts(step):
                yield Problem("through-python", step.caller, None, {"name": history.name(step.storage)})


def _only_shifts(write: HostWrite) -> bool:
    """As `x[i] += 1` does, which Taichi gets right by doing nothing."""
    function, parents = getattr(write.source, "function", None), list(getattr(write.source, "parents", ()))
    if getattr(function, "__name__", "") not in ("add", "subtract") or len(parents) != 1:
        return False
    return isinstance(read := parents[0], Read) and (read.storage, read.index) == (write.storage, write.index)


def loaded_inputs(history: History, differing: Iterable[Input]) -> Iterator[Problem]:
    storages = {item.storage for item in differing}
    for write in whole_writes(history):
        if write.storage in storages and write.source is None:
            yield Problem("loaded-input", write.caller, None, {"name": history.name(write.storage)})


def repeated_writes(history: History, needed: dict[Program, Reads]) -> Iterator[Problem]:
    """Updates of memory without a gradient, which the backward pass makes again and then depends on."""
    launches = [launch for launch in history.distinct_launches if launch.program in needed and not launch.in_custom]
    read = {launch.storages[buffer] for launch in launches for _, buffer in needed[launch.program]}
    for launch in (launch for launch in launches if not is_under_no_grad(launch.program)):
        for stmt in Loops(launch.program).body.walk():
            is_update = stmt.op == "accumulate" and stmt.target in launch.storages and not stmt.target.needs_grad
            if is_update and (stmt.results or launch.storages[stmt.target] in read):
                yield Problem("repeated-write", stmt.span, launch.program.kernel.name, {"name": stmt.target.name})


def unseen_stores(history: History) -> Iterator[Problem]:
    """Stores that end a gradient here, and that Taichi's tape does not record."""
    for step in history.steps:
        is_store = (
            isinstance(step, HostWrite) and step.index is not None and step.old is None and not _only_shifts(step)
        )
        if is_store and isinstance(step, HostWrite) and step.storage.channels[GRAD] is not None:
            yield Problem("host-write", step.caller, None, {"name": history.name(step.storage)})
    for program in filter(is_under_no_grad, history.programs):
        for stmt in program.kernel.walk():
            if stmt.op == "store" and stmt.target.needs_grad and stmt.target.role is not Role.SCRATCH:
                yield Problem("no-grad-store", stmt.span, program.kernel.name, {"name": stmt.target.name})


def loop_orders(program: Program) -> Iterator[Problem]:
    """Loops that Taichi takes in the wrong order, or in which it takes statements as they stand."""
    loops, kernel = Loops(program), program.kernel.name

    def around_units(body: Block) -> Iterator[Problem]:
        if loops.is_unit(body):
            return
        for stmt in outside_loops(body):
            if stmt.op == "store" and stmt.target.needs_grad:
                yield Problem("outer-store", stmt.span, kernel, {"name": stmt.target.name})
        for earlier, later in itertools.combinations(loops_in(body), 2):
            for buffer in _passed_on(earlier, later):
                yield Problem("sibling-loops", later.span, kernel, {"name": buffer.name})
        for inner in loops_in(body):
            yield from around_units(inner.body)

    for loop in (stmt for stmt in loops.body.stmts if stmt.op == "for"):
        for buffer in _passed_on(loop, loop) if loop.span not in loops.parallel else ():
            yield Problem("serial-order", loop.span, kernel, {"name": buffer.name})
        yield from around_units(loop.body)


def _passed_on(earlier: Stmt, later: Stmt) -> list[Buffer]:
    written = {stmt.target for stmt in earlier.body.walk() if stmt.op in WRITES and stmt.target.needs_grad}
    return [stmt.target for stmt in later.body.walk() if stmt.op == "load" and stmt.target in written]


def seed(history: History, loss: Storage, place: Span | None) -> Iterator[Problem]:
    """A seed that a kernel sets is safe, since the kernel's adjoint sets it again."""
    set_by_kernels = {launch.storages[b] for launch in history.distinct_launches for b in launch.program.sets_gradients}
    if np.any(history.seeds.get(loss, 0) != 1) and loss not in set_by_kernels:
        yield Problem("seed", place, None, {"name": history.name(loss)})
