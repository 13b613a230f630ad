"""Follows the gradient through a tape for the report page: along which kernels and fields, and how large it is."""

from __future__ import annotations

import math
import re
import statistics
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import numpy as np

from adcc.check.replay.history import History
from adcc.check.replay.inputs import Input
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.check.report import Flow, FlowNode
from adcc.compiler.boxes import Box, box_of, union, view_of
from adcc.ir.diagnostics import AdccError
from adcc.ir.nodes import GRAD, Role
from adcc.runtime.storage import Storage
from adcc.tape.activity import targets_of
from adcc.tape.host_graph import Reads
from adcc.tape.steps import Custom, HostWrite, Launch, Step

_MOST_POINTS, _FEWEST_ROUNDS = 100, 5
_MOST_ALIKE = 4  # of the fields in one list; more are shown as one
_NUMBERS = {"arguments": "arguments of {}", "returned": "{}()"}  # the arrays through which the tape passes scalars
_PYTHON = FlowNode("Python", "python")


def trace_flow(declared: Replica, inputs: Sequence[Input]) -> Flow:
    """Takes one more gradient, so it changes the replica's values and gradients."""
    history = declared.history
    names = _field_names(history)
    flow = _Wiring(history, names, inputs).flow()
    flow.steps = sum(map(_is_counted, history.steps))
    if history.seeds and not (history.by_hand and history.calls_python):  # such a backward pass has no steps
        try:
            flow.norms = _norms(declared, inputs, names)
        except Exception as failure:
            # A custom gradient may refuse to run again, which the findings say.
            if not (isinstance(failure, AdccError) or any(history.customs)):
                raise
    return flow


def _is_counted(step: Step) -> bool:
    return isinstance(step, Launch | Custom)


def _field_names(history: History) -> dict[Storage, str]:
    """A list with a field for each step is one field with a time axis."""
    names = {storage: history.name(storage) for storage in history.storages}
    for launch in history.distinct_launches:
        for storage in launch.arrays:
            if names.get(storage) in _NUMBERS:
                names[storage] = _NUMBERS[names[storage]].format(launch.program.kernel.name)
    families = {name: re.sub(r"\[\d+\]|#\d+", "[:]", name) for name in names.values()}
    sizes = Counter(families.values())
    return {storage: families[name] if sizes[families[name]] > _MOST_ALIKE else name for storage, name in names.items()}


# The norms


def _norms(replica: Replica, inputs: Sequence[Input], names: dict[Storage, str]) -> dict[str, list[tuple[int, float]]]:
    """At a step, the gradient by what that step wrote: it is whole by then, and holds no other time's slices."""
    history, replayer = replica.history, Replayer(replica)
    tape = replayer.new_tape()
    positions = [position for position, step in enumerate(history.steps) if _is_counted(step)]
    works = [_work(history.steps[position]) for position in positions]
    stride, found = _stride(works), dict[str, dict[int, float]]()

    def note(number: int, storage: Storage, gradient: np.ndarray) -> None:
        norms = found.setdefault(names[storage], {})
        norms[number] = math.hypot(norms.get(number, 0), _norm(gradient))

    def measure(number: int, step: Step) -> None:
        for storage, box in _written(step).items():
            gradient = tape.activity.carrier(replica.twin(storage)).channels[GRAD]
            if gradient is not None:
                note(number, storage, view_of(gradient, box))

    replayer.reset()
    done = 0
    # Each kernel's last launch in each stretch, so that no stride can hide a kernel.
    for number in sorted({(k // stride, work): k + 1 for k, work in enumerate(works)}.values()):
        position = positions[number - 1]
        replayer.record(tape, done, done := position + 1)
        tape.call_custom(lambda: None, partial(measure, number, history.steps[position]))
    replayer.record(tape, done)
    replayer.backward(tape)
    for item in inputs:
        note(0, item.storage, item.pick(replica.twin(item.storage).channel(GRAD)))
    for storage in [storage for storage in history.seeds if names[storage] not in found]:  # Python wrote it
        note(len(works), storage, history.seeds[storage])
    return {name: _envelope(norms, stride) for name, norms in found.items()}


def _stride(works: Sequence[FlowNode]) -> int:
    """Whole rounds of the program's loop, or a line would zigzag between the kernels within one."""
    launches: dict[FlowNode, list[int]] = {}
    for number, work in enumerate(works):
        launches.setdefault(work, []).append(number)
    gaps = [round((at[-1] - at[0]) / (len(at) - 1)) for at in launches.values() if len(at) >= _FEWEST_ROUNDS]
    period = statistics.median_low(gaps or [1])
    return period * max(math.ceil(len(works) / _MOST_POINTS / period), 1)


def _envelope(norms: dict[int, float], stride: int) -> list[tuple[int, float]]:
    """The largest in each stretch. Several kernels may write a field, and one that clears it often gets nothing."""
    by_size = sorted(norms.items(), key=lambda point: (math.isnan(point[1]), point[1]))
    return sorted({(number - 1) // stride: (number, norm) for number, norm in by_size}.values())


def _written(step: Step) -> dict[Storage, Box]:
    boxes: dict[Storage, Box] = {}
    for storage, box in _writes(step):
        boxes[storage] = union(boxes.get(storage, box), box)
    return boxes


def _writes(step: Step) -> Iterator[tuple[Storage, Box]]:
    if isinstance(step, Launch):
        storages = step.storages
        yield from ((storages[buffer], box) for buffer, box in step.program.accesses.writes(step.inputs).items())
    elif isinstance(step, HostWrite):
        yield step.storage, box_of(step.index, step.storage.values.shape)
    elif isinstance(step, Custom):
        for inner in step.steps:
            yield from _writes(inner)


def _norm(gradient: np.ndarray) -> float:
    """Scaled, since the gradients that matter most here are those whose squares overflow or vanish."""
    largest = float(abs(gradient).max(initial=0))
    return largest * float(np.linalg.norm(gradient.astype(np.float64) / largest)) if 0 < largest < math.inf else largest


# The graph


def _work(step: Step) -> FlowNode:
    if isinstance(step, Launch):
        return FlowNode(step.program.kernel.name, "kernel")
    return FlowNode(step.name, "custom") if isinstance(step, Custom) else _PYTHON


class _Wiring:
    """Who reads and writes what. The path is by whole fields, and takes no account of the order of the steps."""

    def __init__(self, history: History, names: dict[Storage, str], inputs: Sequence[Input]) -> None:
        self._history = history
        self._fields = {storage: FlowNode(name, "field") for storage, name in names.items()}
        self._inputs = [item.storage for item in inputs]
        self._calls = Counter(_work(step) for step in history.steps if _is_counted(step))
        self._edges: dict[tuple[FlowNode, FlowNode], None] = {}
        self._passages: set[tuple[FlowNode, FlowNode, FlowNode]] = set()  # from a field, through work, to a field
        self._parts: dict[str, FlowNode] = {}
        self._launched: set[object] = set()
        for step in history.steps:
            self._add(step)
        read = [read.storage for step in history.steps if isinstance(step, Reads) for read in step.used]
        computed = [step.storage for step in history.steps if isinstance(step, HostWrite) and step.source]
        self._pass(_PYTHON, read, computed)

    def flow(self) -> Flow:
        inputs, results = ({self._fields[s] for s in storages} for storages in (self._inputs, self._history.seeds))
        varied = _reached(inputs, [(source, target) for source, _, target in self._passages])
        useful = _reached(results, [(target, source) for source, _, target in self._passages])
        used = [passage for passage in self._passages if passage[0] in varied and passage[2] in useful]
        path = {edge for source, work, target in used for edge in ((source, work), (work, target))}
        return Flow(list(self._edges), path, inputs, results, dict(self._calls), self._parts)

    def _add(self, step: Step) -> None:
        work = _work(step)
        if isinstance(step, Reads):
            self._connect(work, [read.storage for read in step.used], [])
        elif isinstance(step, HostWrite):
            self._connect(work, [], [step.storage])
        elif isinstance(step, Custom):
            self._add_custom(step, work)
        elif (key := (step.program, *step.arrays)) not in self._launched:
            self._launched.add(key)
            self._connect(work, *_operands(step))
            storages = step.storages
            for source, targets in targets_of(step.program).items():
                self._pass(work, [storages[source]], [storages[target] for target in targets])

    def _add_custom(self, custom: Custom, work: FlowNode) -> None:
        """Its backward function may join any of what it reads to any of what it writes."""
        history, reads, writes = self._history, dict[Storage, None](), dict[Storage, None]()
        self._parts[custom.backward_name] = work
        for step in custom.steps:
            if isinstance(step, Launch):
                self._parts[step.program.kernel.name] = work
                read, written = _operands(step)
                reads |= dict.fromkeys(storage for storage in read if storage not in writes)
                writes |= dict.fromkeys(written)
            elif isinstance(step, HostWrite):
                writes[step.storage] = None
        if custom.is_live and self._calls.total() == 1:  # its Python may be all that joins the inputs to the results
            reads, writes = reads | dict.fromkeys(self._inputs), writes | dict.fromkeys(history.seeds)
        elif custom.is_live and not reads:
            reads = dict.fromkeys(storage for storage in history.storages if storage in history.read_by_python)
        self._connect(work, reads, writes)
        self._pass(work, reads, writes)

    def _connect(self, work: FlowNode, reads: Iterable[Storage], writes: Iterable[Storage]) -> None:
        self._edges |= {(self._fields[storage], work): None for storage in reads}
        self._edges |= {(work, self._fields[storage]): None for storage in writes}

    def _pass(self, work: FlowNode, sources: Iterable[Storage], targets: Iterable[Storage]) -> None:
        carries = self._history.recorder.activity.is_varied
        starts, ends = ({self._fields[s] for s in storages if carries(s)} for storages in (sources, targets))
        self._passages.update((start, work, end) for start in starts for end in ends)


def _operands(launch: Launch) -> tuple[list[Storage], list[Storage]]:
    """What it reads, and what it writes."""
    program = launch.program
    memory = [(buffer, storage) for buffer, storage in launch.storages.items() if buffer.role is not Role.SCRATCH]
    return [s for b, s in memory if b in program.reads], [s for b, s in memory if b in program.writes]


def _reached(starts: set[FlowNode], links: Sequence[tuple[FlowNode, FlowNode]]) -> set[FlowNode]:
    reached = set(starts)
    while more := {end for start, end in links if start in reached} - reached:
        reached |= more
    return reached
