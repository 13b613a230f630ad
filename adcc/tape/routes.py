"""Opens and closes the routes by which `express.py` takes a tape's launches."""

from __future__ import annotations

import ctypes
import functools
import struct
import sysconfig
import threading
import weakref
from array import array as Words
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from adcc.emit.abi import SLOT
from adcc.ir.types import BOOL, F32, F64, DType
from adcc.runtime import native
from adcc.runtime.log import Writer, log
from adcc.runtime.monitors import monitors
from adcc.runtime.native.cpython import builtin
from adcc.runtime.watchers import watchers
from adcc.tape import express
from adcc.tape.express import DOUBLE, INTEGER, SAME, SINGLE, TAIL, Entrance, Route
from adcc.tape.plans import BoundPlan
from adcc.tape.reverse import UndoLog
from adcc.tape.steps import Launch, Steps

IS_SUPPORTED = not sysconfig.get_config_var("Py_GIL_DISABLED")  # native code relies on the lock

_MOST_ROUTES = 16  # of one kernel, since a launch goes through them in turn
_TAIL = struct.Struct(f"={TAIL}q")

Witness = tuple[int, object, object, object]  # see `express.py`


def rule_for(dtype: DType) -> tuple[int, ...] | None:
    """None if native code cannot convert numbers to this type."""
    if dtype.is_float or dtype is BOOL:
        return {F64: (DOUBLE, 0, 0, 0), F32: (SINGLE, 0, 0, 0)}.get(dtype)
    least, greatest = dtype.limits
    return INTEGER, least, min(greatest, 2**63 - 1), -1 if dtype.bits == 64 else 2**dtype.bits - 1


class Call(NamedTuple):
    """How Python calls a kernel. `rules` has each argument's, or None for one that must stay the same object."""

    args: Sequence[Any]
    rules: Sequence[tuple[int, ...] | None]
    late_rules: Sequence[tuple[int, ...]]
    guard: Callable[[], Any]
    earlier_guards: tuple[Callable[[], Any], ...]
    witnesses: Witnesses | None
    may_run_long: bool
    is_brief: bool


class Witnesses:
    def __init__(self, witnesses: Sequence[Witness]) -> None:
        self.objects = witnesses
        self.words = Words("q", [word for kind, *objects in witnesses for word in (kind, *map(id, objects))] or [0])


@functools.cache
def _binder() -> Callable[[object], Callable[..., Any]]:
    bind = builtin(native.compiled(express.launch).address("launch"), "launch")
    native.keep_for_ever(bind)
    return bind


class Gate:
    """A kernel's native entry, which passes to `otherwise` what fits none of its routes. `tell` hears of changes."""

    def __init__(self, otherwise: Callable[..., Any], tell: Callable[[], None]) -> None:
        self.routes: list[Route] = []
        self.tell = tell
        shared = monitors, watchers, log.entries, Writer().extend, int, float, None
        interrupts = native.watch_interrupts, native.support().address("adcc_on_interrupt")
        self.launch = _binder()(Entrance(self.routes, otherwise, *shared, *interrupts))


class Routes:
    """One tape's. A launch that took one is in the journal as its block, until somebody looks at it."""

    def __init__(self) -> None:
        self._is_shut = ctypes.c_int64()
        self._open: dict[object, tuple[Gate, Route]] = {}
        self._samples: list[tuple[Launch, weakref.ref[UndoLog]]] = []  # by a route's number

    def has_room(self, gate: Gate, key: object) -> bool:
        return key not in self._open and len(gate.routes) < _MOST_ROUTES

    def open(self, gate: Gate, key: object, call: Call, journal: Steps, undo: UndoLog, source: Writer) -> None:
        """For launches like the journal's last."""
        step = journal[-1]
        assert isinstance(step, Launch)
        plan, layout = undo.own_plan(step) if step.arrays else undo.plans[step.prepared], step.program.layout
        size = layout.header_bytes + SLOT * len(layout.inputs)
        rules = [rule or (SAME, id(arg), 0, 0) for rule, arg in zip(call.rules, call.args, strict=True)]
        words = Words("q", [word for rule in (*rules, *call.late_rules) for word in rule])
        are_inputs = len(step.inputs) == len(rules) and all(rule[0] in (INTEGER, DOUBLE) for rule in rules)
        route = Route(
            thread=threading.get_ident(),
            is_shut=ctypes.addressof(self._is_shut),
            arity=len(rules),
            late=len(call.late_rules),
            rules=words.buffer_info()[0],
            guard=call.guard,
            earlier=call.earlier_guards,
            inputs=None if are_inputs else tuple(step.inputs),
            block=step.block[:size] + bytes(layout.scratch_bytes) + _TAIL.pack(0, 0, len(self._samples)),
            first_input=layout.header_bytes,
            last_input=size,
            scratch=size if layout.cells else 0,
            source=source,
            may_run_long=call.may_run_long,
            journal=journal.entries,
            plan=plan.address,
            finish=functools.partial(_finish, journal, undo, plan),
        )
        plan.keeps_lock = call.is_brief and not step.prepared.bound.executable.uses_threads
        if call.witnesses and not call.earlier_guards:
            route.witnesses, route.witnessed = call.witnesses.words.buffer_info()[0], len(call.witnesses.objects)
        vars(route)["kept"] = words, call, self._is_shut
        self._samples.append((step, weakref.ref(undo)))
        self._open[key] = gate, route
        gate.routes.append(route)
        gate.tell()

    @contextmanager
    def shut(self) -> Iterator[None]:
        self._is_shut.value += 1
        try:
            yield
        finally:
            self._is_shut.value -= 1

    def close(self) -> None:
        while self._open:
            gate, route = self._open.popitem()[1]
            gate.routes.remove(route)
            gate.tell()

    def step_of(self, block: bytes) -> Launch:
        start, stop, number = _TAIL.unpack_from(block, len(block) - _TAIL.size)
        like, undo_log = self._samples[number]
        program, scratch = like.prepared.program, None
        inputs = program.inputs_struct.unpack_from(block, program.layout.header_bytes)
        if like.scratch is not None:
            place = native.contents_address(block) + len(block) - _TAIL.size - program.layout.scratch_bytes
            scratch = type(like.scratch).from_address(place)
        step = Launch(like.prepared, inputs, like.arrays, block, scratch)
        if undo := undo_log():
            undo.note_commands(step, start, stop)
        return step


def _finish(journal: Steps, undo: UndoLog, plan: BoundPlan, status: int, block: bytes) -> None:
    """For a launch that failed, or has a stage that Python must take."""
    step = journal[-1]
    assert isinstance(step, Launch) and step.block is block
    undo.finish(step, plan, status, _TAIL.unpack_from(block, len(block) - _TAIL.size)[0])
