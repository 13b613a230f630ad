"""Dead-code elimination: of the statements, carried and merged values, and whole stacks that no effect needs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable

from adcc.ir.effects import OBSERVABLE, SERIAL_LOOPS, Effect, having
from adcc.ir.nodes import Block, Buffer, Stmt, Value
from adcc.ir.rewrite import loop_initials, loop_updates

_ROOTS = OBSERVABLE | having(Effect.ALLOCATE | Effect.HINT)


def prune(stage: Block) -> Block:
    """Edits the stage in place, so it is for a pass to call on the IR that it has just built."""
    marker = _Marker(stage)
    _sweep(stage, marker.mark(marker.effects))
    return stage


class Slices:
    """Finds what a few of a block's statements need, at a cost that follows what it finds."""

    def __init__(self, block: Block) -> None:
        self._marker = _Marker(block)
        blocks = [block, *(inner for stmt in block.walk() for inner in stmt.blocks)]
        self._places = {stmt: (k, inner) for inner in blocks for k, stmt in enumerate(inner.stmts)}

    def needed_by(self, stmts: Iterable[Stmt]) -> dict[Block, list[Stmt]]:
        """These and all that they need, by block and in order."""
        places, found = self._places, defaultdict(list)
        live = [item for item in self._marker.mark(stmts) if isinstance(item, Stmt) and item in places]
        for stmt in sorted(live, key=lambda stmt: places[stmt][0]):
            found[places[stmt][1]].append(stmt)
        return found


class _Marker:
    def __init__(self, stage: Block) -> None:
        self.effects: list[Stmt] = []
        self.needs: dict[Value | Stmt | Buffer, list[Value | Stmt | Buffer]] = defaultdict(list)
        self.index(stage, None)

    def index(self, block: Block, parent: Stmt | None) -> None:
        """Notes what each thing needs beyond the obvious: a value its statement, a plain statement its arguments."""
        for stmt in block.stmts:
            if parent is not None:
                self.needs[stmt].append(parent)
            if stmt.op in _ROOTS:
                if parent is None or parent.op != "custom":
                    self.effects.append(stmt)
                else:
                    self.needs[parent].append(stmt)
            elif stmt.op == "save":
                self.needs[stmt.target].append(stmt)
            elif stmt.op == "fetch":
                self.needs[stmt].append(stmt.target)
            if stmt.blocks:
                self.index_compound(stmt)

    def index_compound(self, stmt: Stmt) -> None:
        needs = self.needs
        for block in stmt.blocks:
            self.index(block, stmt)
        if stmt.op == "if":
            for result, *sides in zip(stmt.results, *(block.yields for block in stmt.blocks), strict=True):
                needs[result] += sides
        elif stmt.op == "custom":
            needs[stmt] += (*stmt.body.yields, *stmt.results)
        elif stmt.op in SERIAL_LOOPS:
            needs[stmt] += stmt.body.yields[: stmt.op == "while"]
            carried = zip(stmt.results, stmt.body.params[1:], loop_initials(stmt), loop_updates(stmt), strict=True)
            for result, param, initial, update in carried:
                needs[result] += (initial, update, param)
                needs[param].append(result)

    def mark(self, roots: Iterable[Stmt]) -> set[Value | Stmt | Buffer]:
        live, pending, needs = set[Value | Stmt | Buffer](), list[Value | Stmt | Buffer](roots), self.needs
        while pending:
            item = pending.pop()
            if item in live:
                continue
            live.add(item)
            if item in needs:
                pending += needs[item]
            if type(item) is Value:
                if item.stmt is not None:
                    pending.append(item.stmt)
            elif type(item) is Stmt:
                is_loop = item.op in SERIAL_LOOPS
                pending += item.args[: len(item.args) - len(item.results)] if is_loop else item.args
        return live


def _sweep(block: Block, live: set[Value | Stmt | Buffer]) -> None:
    block.stmts = [stmt for stmt in block.stmts if stmt in live]
    for stmt in block.stmts:
        for inner in stmt.blocks:
            _sweep(inner, live)
        if (stmt.blocks or stmt.op == "accumulate") and not live.issuperset(stmt.results):
            _drop_results(stmt, [result in live for result in stmt.results])


def _drop_results(stmt: Stmt, wanted: list[bool]) -> None:
    def trimmed(values: tuple[Value, ...]) -> tuple[Value, ...]:
        head = len(values) - len(wanted)
        return (*values[:head], *(value for value, keep in zip(values[head:], wanted, strict=True) if keep))

    stmt.results = trimmed(stmt.results)
    for block in stmt.blocks:
        block.yields = trimmed(block.yields)
    if stmt.op in SERIAL_LOOPS:
        stmt.args, stmt.body.params = trimmed(stmt.args), trimmed(stmt.body.params)
