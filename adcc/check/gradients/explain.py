"""Turns verdicts on gradients into findings, each at the line that caused it."""

from __future__ import annotations

import math

from adcc.adjoint.flows import flows
from adcc.check.faults.nonfinite import forward_origin
from adcc.check.gradients.coverage import Coverage
from adcc.check.gradients.differences import sharpest, window_at
from adcc.check.gradients.freeze import Site, is_lossy
from adcc.check.gradients.judge import MARGIN, Outcome, Verdict, changed_decisions
from adcc.check.gradients.objective import Objective
from adcc.check.replay.history import History
from adcc.check.report import Finding, counted, finding
from adcc.ir.diagnostics import Span
from adcc.ir.effects import WRITES
from adcc.ir.nodes import Buffer, Stmt
from adcc.ir.ops import COMPARISONS
from adcc.lang import registry
from adcc.runtime.storage import Storage
from adcc.tape.steps import HostWrite, launches

_MOST_SUSPECTS = 32
SHORTEN = "take large constants out of the loss, or check a shorter simulation if this one is chaotic"


def declaration(history: History, storage: Storage) -> Span | None:
    """Where the field was made, or else where a kernel first uses the array."""
    for field in registry.live_fields():
        if field._storage is storage and field._span:
            return field._span
    for launch in history.distinct_launches:
        for stmt in launch.program.kernel.walk():
            if stmt.buffer and launch.storages.get(stmt.buffer) is storage:
                return stmt.span
    return None


def subject(verdict: Verdict, suffix: str = "") -> str:
    direction = verdict.direction
    item = direction.input
    if len(direction.entries) > 1:
        return item.name + suffix
    return direction.replica.history.element(item.storage, item.index(direction.entries[0]), suffix)


def symptom_of(verdict: Verdict) -> str:
    analytic, (slope, error, step) = verdict.analytic, verdict.estimate
    is_entry = len(verdict.direction.entries) == 1
    if verdict.objective.probe is not None:
        what = f"the Hessian-vector product at `{subject(verdict)}`"
    else:
        what = f"`{subject(verdict, '.grad')}`" + " along a random direction" * (not is_entry)
    if verdict.by_forward_mode:
        return f"{what} is {analytic:.9g}, but forward mode gives {slope:.9g} (no step resolves it)"
    text = f"{what} is {analytic:.9g}, but differences give {slope:.9g} (step {step:.1e}, error {error:.0e})"
    witness = verdict.objective.forward_mode(verdict.direction)
    if abs(witness - slope) < 0.1 * verdict.difference:
        return f"{text}, and so does forward mode"
    return f"{text}; forward mode gives {witness:.9g}" if math.isfinite(witness) else text


# Gradients that are lost in a field


def lossy_buffers(history: History) -> dict[Buffer, Storage]:
    """Those that the tape writes but cannot follow, and that a launch outside any custom gradient uses."""
    inside = [step for custom in history.customs for step in custom.steps]
    unfollowed = {step.storage for step in inside if isinstance(step, HostWrite)}
    unfollowed.update(step.storages[buffer] for step in launches(inside) for buffer in step.program.writes)
    return {
        buffer: storage
        for launch in history.distinct_launches
        for buffer, storage in launch.storages.items()
        if not launch.in_custom and is_lossy(buffer) and storage in history.written
        if storage.stops_gradient or storage in unfollowed
    }


def lost_gradients(verdict: Verdict, held: Objective, coverage: Coverage) -> list[Finding]:
    """Lets one field at a time move, to see through which the missing slope passes."""
    history, log, direction = held.history, held.log, verdict.direction
    lossy = lossy_buffers(history)
    assert log is not None
    if not held.is_usable:
        return [_lost_in(history, s, None, symptom_of(verdict)) for s in lossy.values() if _varied_store(history, s)][
            :1
        ]

    def slope() -> tuple[float, float]:
        return sharpest(held.differences(direction, coverage.analytic).slopes(window_at(verdict.estimate.step)))[:2]

    def matters(moving: list[Storage], reference: tuple[float, float]) -> bool:
        log.thawed.values[: len(log.sites)] = [bool(site.lost and lossy[site.lost] in moving) for site in log.sites]
        found = slope()
        log.thawed.values[: len(log.sites)] = False
        return abs(found[0] - reference[0]) > max(MARGIN * (found[1] + reference[1]), 1e-6 * verdict.difference)

    storages = list(dict.fromkeys(lossy.values()))
    if not matters(storages, slope()):
        return []
    whole = verdict.estimate[:2]
    needed = [s for s in storages if matters([other for other in storages if other is not s], whole)] or storages
    sources = [storage for storage in needed if _varied_store(history, storage)] or needed[:1]
    reads = {lossy[site.lost]: site.stmt.span for site in reversed(log.sites) if site.lost}
    return [_lost_in(history, storage, reads.get(storage), symptom_of(verdict)) for storage in sources]


def _varied_store(history: History, storage: Storage) -> tuple[Stmt, str] | None:
    for launch in history.distinct_launches:
        moves = flows(launch.program.kernel).items()
        is_varied = history.recorder.activity.is_varied
        for store in (write for source, writes in moves if is_varied(launch.storages[source]) for write in writes):
            if launch.storages.get(store.target) is storage:
                return store, launch.program.kernel.name
    return None


def _lost_in(history: History, storage: Storage, read: Span | None, symptom: str) -> Finding:
    writes = (
        (stmt, launch.program.kernel.name)
        for launch in history.distinct_launches
        if storage in map(launch.storages.get, launch.program.writes)
        for stmt in launch.program.kernel.walk()
        if stmt.op in WRITES and launch.storages.get(stmt.target) is storage
    )
    store, kernel = _varied_store(history, storage) or next(writes, (None, None))
    return _cut_finding(history, storage, store, kernel, read, symptom)


def _cut_finding(
    history: History, storage: Storage, store: Stmt | None, kernel: str | None, read: Span | None, symptom: str
) -> Finding:
    name, declared = history.name(storage), declaration(history, storage)
    return finding(
        "cut-gradient",
        store.span if store else declared,
        f"`{name}` has no gradient, so the gradient through this value is lost: {symptom}",
        f"declare `{name}` with needs_grad=True, or compute it under `ti.ad.no_grad` if the cut is meant",
        level="warning" if storage.stops_gradient else "error",
        kernel=kernel,
        related=[("the tape reads it back here", read), (f"`{name}` comes from here", declared)],
        field=name,
    )


# Warnings


def nonsmooth(coverage: Coverage, plain: Objective) -> list[Finding]:
    """One for each place, of the first few entries'."""
    verdicts, found = coverage.having(Outcome.NONSMOOTH), dict[object, Finding]()
    is_all = len(verdicts) > 1 and not coverage.directions
    more = f" ({counted(len(verdicts), 'entry', 'entries')} of `{coverage.input.name}` are not smooth)" * is_all
    for verdict in verdicts[:8]:
        stmt, kernel, what = _edge(verdict, plain)
        span = stmt.span if stmt else declaration(plain.history, coverage.input.storage)
        message = (
            f"`{subject(verdict)}` sits on {what}, where the gradient, {verdict.analytic:.6g}, is a convention{more}"
        )
        remedy = "nothing is wrong if that is meant; to check this entry, move it a little"
        warning = finding("nonsmooth", span, message, remedy, level="warning", kernel=kernel, entry=subject(verdict))
        found.setdefault(span, warning)
    return list(found.values())


def _edge(verdict: Verdict, plain: Objective) -> tuple[Stmt | None, str | None, str]:
    direction, step = verdict.direction, 1e-7 * verdict.direction.size
    for distance in (step, -step):
        if math.isnan(plain.rise(direction, distance)):
            origin = forward_origin(plain.replica, direction.moved(distance))
            if origin:
                return origin.stmt, origin.kernel, "the edge of this operation's domain"
    piece = plain.smooth_piece
    if piece is None or not (sites := changed_decisions(piece, direction)):
        return None, None, "a kink"
    site = _most_telling(piece, verdict, sites[:_MOST_SUSPECTS], step)
    return site.stmt, site.kernel, kind_of_edge(site.stmt)


def kind_of_edge(stmt: Stmt) -> str:
    op = stmt.operator if stmt.op == "accumulate" else stmt.op
    kinds = dict.fromkeys(COMPARISONS, "the boundary of this condition") | {"cast": "a jump of this conversion"}
    return kinds.get(op) or f"a {'kink' if op in ('min', 'max', 'abs') else 'jump'} of this `{op}`"


def _most_telling(piece: Objective, verdict: Verdict, numbers: list[int], step: float) -> Site:
    """The decision that changes the result most when it alone is let go."""
    log, direction = piece.log, verdict.direction
    assert log is not None
    held = [piece.rise(direction, distance) for distance in (step, -step)]

    def effect(number: int) -> float:
        log.thawed.values[number] = True
        change = sum(abs(piece.rise(direction, d) - rise) for d, rise in zip((step, -step), held, strict=True))
        log.thawed.values[number] = False
        return change if math.isfinite(change) else math.inf

    return log.sites[max(numbers, key=effect)]


def unresolved(coverage: Coverage) -> Finding:
    item = coverage.input
    verdict = max(coverage.having(Outcome.UNDECIDED), key=lambda one: abs(one.analytic))
    slope, error, _ = verdict.estimate
    best = f"the best is {slope:.3g} give or take {error:.1e}" if math.isfinite(error) else "none gives a number"
    witness = verdict.objective.forward_mode(verdict.direction)
    agrees = abs(witness - verdict.analytic) <= 1e-4 * abs(witness)
    return finding(
        "ill-conditioned",
        declaration(verdict.objective.history, item.storage),
        f"no step gives a usable difference for `{subject(verdict)}`: "
        + f"the gradient is {verdict.analytic:.6g}, and {best}"
        + "; forward mode agrees with the gradient" * agrees,
        SHORTEN,
        level="warning",
        input=item.name,
    )
