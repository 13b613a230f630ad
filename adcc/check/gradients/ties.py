"""Finds the decision that makes a kink, in a program too large to log its decisions. Loops stay parallel."""

from __future__ import annotations

from collections.abc import Sequence

from adcc.check.gradients.explain import kind_of_edge
from adcc.check.gradients.freeze import Freezer, Holder, Log, Site, requested_cuts
from adcc.check.gradients.objective import Movement, dot
from adcc.check.replay.instrument import KernelEdit
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.check.report import Finding, finding
from adcc.ir.diagnostics import KernelError
from adcc.ir.nodes import Block, Stmt, Value, const
from adcc.ir.ops import COMPARISONS
from adcc.ir.types import I64
from adcc.runtime.storage import Storage

_NUDGE, _STEP, _NEAR = 1e-13, 1e-8, 1e-6  # to flip only ties; to measure a bend; and what still counts as a tie then
_MOST_TRIED = 3
_CHOICES = ("min", "max", "abs")


def joint_edge(replica: Replica, direction: Movement) -> Finding | None:
    """Of the decisions that go another way when all inputs move by next to nothing, the one that bends the result."""
    replayer, totals = Replayer(replica, tally := _Tally()), []

    def result(distance: float) -> float:
        replayer.reset()
        with direction.moved(distance):
            replayer.forward()
            return sum(dot(seed[seed != 0], replica.values(s)[seed != 0]) for s, seed in replica.history.seeds.items())

    def bend(site: Site) -> float:
        tally.held.values[...] = tally.log.numbers[site.stmt]
        return abs(result(_STEP) + result(-_STEP) - 2 * result(0.0))

    try:
        for distance in (_NUDGE, -_NUDGE):
            result(distance)
            totals.append({stmt: int(total.values) for stmt, total in tally.totals.items()})
        sites = [site for site in tally.log.sites if totals[0].get(site.stmt) != totals[1].get(site.stmt)]
        sites.sort(key=lambda site: (site.stmt.op not in COMPARISONS, site.stmt.op not in _CHOICES))
        tried = list({site.stmt.span: site for site in sites if site.stmt.op in (*COMPARISONS, *_CHOICES)}.values())
        site = min(tried[:_MOST_TRIED], key=bend) if len(tried) > 1 else next(iter(sites), None)
    except KernelError:
        return None
    if site is None:
        return None
    message = f"some inputs sit on {kind_of_edge(site.stmt)}, where the gradient is a convention"
    remedy = "nothing is wrong if that is meant; `--wrt` with `--full` finds the entries"
    return finding("nonsmooth", site.stmt.span, message, remedy, level="warning", kernel=site.kernel)


class _Tally(Freezer):
    """Adds up what each site decides. The one that is `held` decides a near tie as it does an exact one."""

    def __init__(self) -> None:
        super().__init__(Log((), decisions=True), logs=False)
        self.totals: dict[Stmt, Storage] = {}
        self.held = Storage.allocate(I64, ())
        self.held.values[...] = -1

    def start(self) -> None:
        for total in self.totals.values():
            total.values.fill(0)

    def rewrite(self, edit: KernelEdit) -> Block | None:
        chosen = self.log.choose(edit) - set(requested_cuts(edit.kernel))
        self.totals |= {stmt: Storage.allocate(I64, ()) for stmt in chosen if stmt not in self.totals}
        return _Counter(self, edit, chosen).run(edit.body) if chosen else None


class _Counter(Holder):
    freezer: _Tally

    def stmt(self, stmt: Stmt) -> None:
        if stmt in self.chosen:
            self.decider = stmt
        super().stmt(stmt)

    def held(self, value: Value) -> Value:
        b, stmt = self.b, self.decider
        b.accumulate(self.table(self.freezer.totals[stmt]), (), b.cast(value, I64))
        if stmt.op not in (*COMPARISONS, *_CHOICES):
            return value
        is_held = b.op("eq", b.load(self.table(self.freezer.held), ()), self.log.numbers[stmt])
        at_tie = const(stmt.op in ("le", "ge", "eq"), value.dtype)
        return b.op("select", b.op("and", is_held, self._is_near(self.all(stmt.args))), at_tie, value)

    def _is_near(self, operands: Sequence[Value]) -> Value:
        gap = operands[0] if len(operands) == 1 else self.b.op("sub", *operands)
        return self.b.op("lt", self.b.op("abs", gap), _NEAR)
