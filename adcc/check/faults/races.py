"""Races. What the dependence analysis cannot rule out is watched in shadow memory, on the real data.

A watched loop runs in index order. For each kind of access, an element's shadow holds the first iteration that made
one and the statement that did. Iterations are numbered on from loop to loop, so shadows are never cleared.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from adcc.check.replay.history import element_name
from adcc.check.replay.instrument import Instrument, KernelEdit, Scope
from adcc.check.report import Finding, finding
from adcc.ir.dependence import Dependence, crosses_iterations
from adcc.ir.effects import ACCESSES
from adcc.ir.nodes import Block, Buffer, Const, Role, Stmt, Value, const
from adcc.ir.rewrite import Rewriter, loop_bounds, nest_loops
from adcc.ir.simplify import simplify
from adcc.ir.survey import Survey
from adcc.ir.types import I64
from adcc.ir.wrapping import Wrapping
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage

_SITE_BITS = 20

Kind = str | Const


@dataclass
class _Watched:
    """A buffer in a loop. `record` gets both shadow entries, the loop's bounds and the element of the first race."""

    kernel: str
    loop: Stmt
    buffer: Buffer
    kinds: list[Kind]
    record: Storage
    scope: Scope
    storage: Storage | None


class RaceDetector(Instrument):
    def __init__(self) -> None:
        super().__init__()
        self.watched: list[_Watched] = []
        self.sites: list[Stmt] = []
        self.races: dict[object, Finding] = {}
        self.spoiling: set[object] = set()  # the keys of those races that are within hand-written gradients
        self.clock = Storage.allocate(I64, ())

    def rewrite(self, edit: KernelEdit) -> Block | None:
        body = Wrapping(simplify(edit.body)).marked()
        watched = {}
        for (loop, buffer), kinds in _doubts(body).items():
            storage = edit.origin.fields.get(edit.original(buffer)) if buffer.role is Role.FIELD else None
            if not (storage and storage.is_bookkeeping):
                record = Storage.allocate(I64, (2 + len(loop.args) + len(buffer.shape),))
                watched[loop, buffer] = _Watched(edit.kernel.name, loop, buffer, kinds, record, edit.scope, storage)
        self.watched += watched.values()
        return _Shadower(self, edit, watched).run(body) if watched else None

    def collect(self) -> None:
        """Call it after a pass, and after each custom backward function: the tape undoes what those write."""
        for watched in self.watched:
            if watched.record.values[0]:
                race = self._describe(watched)
                self.races.setdefault(race._key, race)
                # adcc differentiates a racy loop in the order that it runs in, but a custom gradient cannot.
                self.spoiling.update([race._key] * (watched.scope is not Scope.PLAIN))
                watched.record.values.fill(0)

    def _describe(self, watched: _Watched) -> Finding:
        loop, buffer, (first, second, *rest) = watched.loop, watched.buffer, watched.record.values.tolist()
        bounds, index = rest[: len(loop.args)], rest[len(loop.args) :]
        accesses = [
            (self.sites[entry & ((1 << _SITE_BITS) - 1)], _iteration(loop, bounds, (entry >> _SITE_BITS) - 1))
            for entry in (first, second)
        ]
        element = (
            buffer.name if buffer.role is Role.SCRATCH else element_name(buffer.name, buffer, index, watched.storage)
        )
        both = " and ".join(f"iteration {iteration} {_verb(stmt)} it" for stmt, iteration in accesses)
        (other, other_iteration), (write, _) = sorted(accesses, key=lambda access: access[0].op != "load")
        return finding(
            "race",
            write.span,
            f"two iterations of a parallel loop touch `{element}`: {both}",
            _remedy({other.op, write.op}),
            kernel=watched.kernel,
            related=[(f"iteration {other_iteration} {_verb(other)} it here", other.span)],
            element=element,
            iterations=[iteration for _, iteration in accesses],
        )


def may_race(program: Program) -> bool:
    return bool(_doubts(Wrapping(simplify(program.kernel.stages[0])).marked()))


def _kind(access: Stmt) -> Kind:
    """Stores of one constant, as to a flag, agree with each other in any order."""
    if access.op == "store" and isinstance(value := access.args[-1], Const):
        return value
    return access.operator if access.op == "accumulate" else access.op


def _clash(a: Kind, b: Kind) -> bool:
    return a != b or a == "store"


def _doubts(body: Block) -> dict[tuple[Stmt, Buffer], list[Kind]]:
    """The kinds of access to each buffer that a parallel loop may race on."""
    survey = Survey(body)
    dependence, doubts = Dependence(survey), {}
    for loop in (stmt for stmt in body.stmts if stmt.op == "parallel"):
        for buffer, sites in survey.accesses.items():
            inside = [site for site in sites if site.loops[:1] == (loop,)]
            kinds = list(dict.fromkeys(_kind(site.stmt) for site in inside))
            if (len(kinds) > 1 or "store" in kinds) and any(
                _clash(_kind(a.stmt), _kind(b.stmt)) and crosses_iterations(dependence.distances(a, b, 1))
                for a, b in itertools.combinations_with_replacement(inside, 2)
            ):
                doubts[loop, buffer] = kinds
    return doubts


class _Shadower(Rewriter):
    def __init__(self, detector: RaceDetector, edit: KernelEdit, watched: dict[tuple[Stmt, Buffer], _Watched]) -> None:
        super().__init__()
        self.detector, self.edit, self.watched = detector, edit, watched
        self.running: Stmt | None = None

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op == "parallel" and any(loop is stmt for loop, _ in self.watched):
            self.run_in_order(stmt)
            return
        super().stmt(stmt)
        if self.running and stmt.op in ACCESSES and (self.running, stmt.target) in self.watched:
            self.note(stmt, self.watched[self.running, stmt.target])

    def run_in_order(self, loop: Stmt) -> None:
        b, clock = self.b, self.edit.table(self.detector.clock)
        self.began = b.load(clock, ())
        ticks = b.variable(self.began)

        def iteration(*indices: Value) -> None:
            b.write(ticks, b.op("add", b.read(ticks), 1 << _SITE_BITS))
            self.now = b.read(ticks)
            self.inline(loop.body, *indices)

        self.running = loop
        nest_loops(
            b, [(self[start], self[stop]) for _, start, stop in loop_bounds(loop)], [""] * len(loop.args), iteration
        )
        self.running = None
        b.store(clock, (), b.read(ticks))

    def note(self, access: Stmt, watched: _Watched) -> None:
        b, indices, kind = self.b, self.all(access.indices), _kind(access)
        entry = b.op("add", self.now, len(self.detector.sites))
        self.detector.sites.append(access)
        for other in watched.kinds:
            shadow = self.edit.shadow(access.target, (access.target.channel, other), I64)
            earlier = b.load(shadow, indices)
            in_this_loop = b.op("ge", earlier, b.op("add", self.began, 1 << _SITE_BITS))
            if _clash(kind, other):
                is_race = b.op("and", in_this_loop, b.op("lt", earlier, self.now))
                b.branch(is_race, partial(self.record, watched, (earlier, entry), indices))
            if other == kind:
                b.store(shadow, indices, b.op("select", in_this_loop, earlier, entry))

    def record(self, watched: _Watched, entries: Sequence[Value], indices: Sequence[Value]) -> None:
        b, record = self.b, self.edit.table(watched.record)

        def fill() -> None:
            relative = [b.op("sub", entry, self.began) for entry in entries]
            for position, value in enumerate((*relative, *self.all(watched.loop.args), *indices)):
                b.store(record, [const(position)], b.cast(value, I64))

        b.branch(b.op("eq", b.load(record, [const(0)]), 0), fill)


def _iteration(loop: Stmt, bounds: Sequence[int], number: int) -> str:
    starts, stops = bounds[::2], bounds[1::2]
    offsets = np.unravel_index(number, [stop - start for start, stop in zip(starts, stops, strict=True)])
    indices = [int(start + offset) for start, offset in zip(starts, offsets, strict=True)]
    names = [index.name for index in loop.body.params]
    if len(indices) == 1:
        return f"{names[0]}={indices[0]}" if names[0] else str(indices[0])
    parts = [f"{name}={index}" if name else str(index) for name, index in zip(names, indices, strict=True)]
    return f"({', '.join(parts)})"


def _verb(access: Stmt) -> str:
    if access.op == "accumulate":
        return "adds to" if access.operator == "add" else f"applies atomic_{access.operator} to"
    return "reads" if access.op == "load" else "writes"


def _remedy(ops: set[str]) -> str:
    serial = "or put `ti.loop_config(serialize=True)` before the loop"
    if ops == {"store"}:
        return f"give each iteration its own element, combine the values with `+=` or `ti.atomic_max`, {serial}"
    if ops == {"load", "store"}:
        return f"read from one field and write to another, use `+=` for a sum, {serial}"
    return f"move one of the two accesses to a loop of its own, {serial}"
