"""Loop and invariance analysis: where each statement of a stage sits, and in which loops each value can change."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from adcc.ir.affine import Forms
from adcc.ir.effects import ACCESSES, LOOPS, WRITES
from adcc.ir.nodes import Block, Buffer, Stmt, Value
from adcc.ir.ops import ELEMENTARY, OPS
from adcc.ir.rewrite import loop_bounds
from adcc.ir.types import F16

Guard = tuple[Value, bool]


class Site(NamedTuple):
    """A statement, its rank in program order, the loops around it (outermost first) and the conditions it is under."""

    stmt: Stmt
    order: int
    loops: tuple[Stmt, ...]
    guards: tuple[Guard, ...]


# When a value is known.
_TO_HOST, _AT_LAUNCH, _BEFORE_LOOP, _LATE = range(4)


class Survey:
    def __init__(self, stage: Block) -> None:
        self.form = Forms()
        self.sites: dict[Stmt, Site] = {}
        self.accesses: dict[Buffer, list[Site]] = defaultdict(list)
        self.counters: dict[Value, tuple[Value, Value]] = {}
        self._levels: dict[Value, int] = {}
        self._known: dict[Value, int] = {}
        self._within: dict[Stmt, dict[Buffer, list[Site]]] = {}
        self._written: dict[Stmt, set[Buffer | None]] = {}
        self._visit(stage, (), (), is_top=True)

    def level(self, value: Value) -> int:
        """The depth of the innermost loop in which the value changes from trip to trip; 0 if there is none."""
        return self._levels.get(value, 0)

    def within(self, loop: Stmt) -> dict[Buffer, list[Site]]:
        """The accesses inside a loop, in program order."""
        if loop not in self._within:
            found = self._within[loop] = {}
            for stmt in loop.body.walk():
                if stmt.op in ACCESSES:
                    found.setdefault(stmt.target, []).append(self.sites[stmt])
        return self._within[loop]

    def host_knows(self, value: Value) -> bool:
        """Whether the host can compute the value, to the bit, from the kernel's parameters."""
        return self._known.get(value, _TO_HOST) == _TO_HOST

    def from_launch(self, value: Value) -> bool:
        """Whether the value follows from the kernel's parameters alone."""
        return self._known.get(value, _TO_HOST) <= _AT_LAUNCH

    def is_fixed(self, value: Value) -> bool:
        """Whether the value is known, or can be recomputed, before the top-level loop that uses it."""
        return self._known.get(value, _TO_HOST) <= _BEFORE_LOOP

    def _visit(self, block: Block, loops: tuple[Stmt, ...], guards: tuple[Guard, ...], *, is_top: bool = False) -> None:
        levels, known = self._levels, self._known
        for param in block.params:
            levels[param], known[param] = len(loops), _LATE
        for stmt in block.stmts:
            if stmt.op in OPS:
                level = 0
                # Libraries round differently, and a C++ host has no f16.
                latest = _AT_LAUNCH if stmt.op in ELEMENTARY or stmt.args[0].dtype is F16 else _TO_HOST
                for arg in stmt.args:
                    if arg in levels:
                        level = levels[arg] if levels[arg] > level else level
                        latest = known[arg] if known[arg] > latest else latest
                levels[stmt.results[0]], known[stmt.results[0]] = level, latest
                continue
            site = self.sites[stmt] = Site(stmt, len(self.sites), loops, guards)
            if stmt.op in ACCESSES:
                self.accesses[stmt.target].append(site)
            if stmt.op == "if":
                for side, holds in zip(stmt.blocks, (True, False), strict=True):
                    self._visit(side, loops, (*guards, *implied(stmt.args[0], holds)))
            elif stmt.op in LOOPS:
                self._written[stmt] = {inner.buffer for inner in stmt.body.walk() if inner.op in WRITES}
                if stmt.op != "while":
                    self.counters.update((index, (start, stop)) for index, start, stop in loop_bounds(stmt))
                self._visit(stmt.body, (*loops, stmt), guards)
            elif stmt.blocks:
                self._visit(stmt.body, loops, guards)
            for result in stmt.results:
                levels[result] = self._load_level(stmt, loops) if stmt.op == "load" else len(loops)
                known[result] = _BEFORE_LOOP if is_top else _LATE

    def _load_level(self, load: Stmt, loops: tuple[Stmt, ...]) -> int:
        rewritten = sum(load.buffer in self._written[loop] for loop in loops)
        return max([rewritten, *map(self.level, load.args)])


def implied(condition: Value, holds: bool, may_split: Callable[[Value], bool] = bool) -> Iterator[Guard]:
    """The simple conditions whose conjunction says that `condition` is `holds`."""
    pending, seen = [(condition, holds)], set()
    while pending:
        guard = condition, holds = pending.pop()
        stmt = condition.stmt
        if guard in seen:
            continue
        seen.add(guard)
        if stmt is not None and stmt.op in ("not", "and" if holds else "or") and may_split(condition):
            pending += [(arg, holds != (stmt.op == "not")) for arg in reversed(stmt.args)]
        else:
            yield guard


_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}


def integer_comparisons(guards: tuple[Guard, ...]) -> Iterator[tuple[str, Value, Value]]:
    """(op, left, right) for each comparison of integers that the guards show to be true."""
    for condition, holds in guards:
        stmt = condition.stmt
        if stmt is not None and stmt.op in _NEGATED and not stmt.args[0].dtype.is_float:
            yield stmt.op if holds else _NEGATED[stmt.op], stmt.args[0], stmt.args[1]
