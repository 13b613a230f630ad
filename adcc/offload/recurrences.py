"""Carries in a register what one trip of a serial loop writes and the next one loads, which is a scan's longest wait.

for k in 0..n:                      for k in 0..n carrying last:
    y[k + 1] = f(y[k])      ==>         v = f(y[k] if k == 0 else last)
                                        y[k + 1] = v; yield v
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from adcc.ir.builder import Variable
from adcc.ir.dependence import Dependence, is_write
from adcc.ir.nodes import Block, Stmt, Value, const
from adcc.ir.rewrite import Rewriter
from adcc.ir.survey import Site, Survey

NOTE = "what a trip writes for the next one stays in a register"
_LONGEST_BODY = 200  # in a longer one, other work hides the wait


def carry_recurrences(stage: Block) -> Block:
    loops = [stmt for stmt in stage.walk() if stmt.op == "for" and len(stmt.body.stmts) <= _LONGEST_BODY]
    if not loops:
        return stage
    dependence = Dependence(Survey(stage))
    links = {loop: found for loop in loops if (found := dict(_links(loop, dependence)))}
    return _Carrier(links).run(stage) if links else stage


def _links(loop: Stmt, dependence: Dependence) -> Iterator[tuple[Stmt, Stmt]]:
    """Each load with the write of the trip before that gave the element its value."""
    survey, always = dependence.survey, set(loop.body.stmts)
    for sites in survey.within(loop).values():
        writes = [site for site in sites if is_write(site.stmt)]
        if not writes or not all(site.stmt in always and site.stmt.op != "atomic" for site in writes):
            continue
        for load in (site for site in sites if site.stmt.op == "load" and site.stmt in always):
            write = _last_write(load, writes, survey)
            # What other iterations may also add to must stay an accumulation.
            if write and not (write.stmt.op == "accumulate" and _is_shared(write, dependence)):
                yield load.stmt, write.stmt


def _last_write(load: Site, writes: Sequence[Site], survey: Survey) -> Site | None:
    """All the writes must be at constant offsets from the load, so that it is known which of them meet it."""
    loop, depth = load.loops[-1], len(load.loops)
    counter, forms = loop.body.params[0], [survey.form(index) for index in load.stmt.indices]
    if any(atom is not counter and survey.level(atom) >= depth for form in forms for atom in form.terms):
        return None
    step = [form.terms.get(counter, 0) * (-1 if loop.order.reverse else 1) for form in forms]
    last = None
    for write in writes:
        offset = [(survey.form(index) - form).number for index, form in zip(write.stmt.indices, forms, strict=True)]
        if None in offset or (not any(offset) and write.order < load.order):
            return None
        last = write if offset == step else last
    return last


def _is_shared(update: Site, dependence: Dependence) -> bool:
    return update.loops[0].op == "parallel" and any(dependence.crossing(update, 1, is_write))


class _Carrier(Rewriter):
    def __init__(self, links: dict[Stmt, dict[Stmt, Stmt]]) -> None:
        super().__init__()
        self.links = links
        self.written: dict[Stmt, Variable] = {}
        self.loaded: dict[Stmt, Value] = {}
        self.is_first: dict[Stmt, Value] = {}

    def loop(self, stmt: Stmt) -> None:
        b, links = self.b, self.links.get(stmt, {})
        if not links:
            return super().loop(stmt)
        for write in dict.fromkeys(links.values()):
            self.written[write] = b.variable(const(0, write.target.dtype), "last")
        first = b.op("sub", self[stmt.args[1]], 1) if stmt.order.reverse else self[stmt.args[0]]

        def start_trip(index: Value, _: Sequence[Value]) -> None:
            for load, write in links.items():
                self.is_first[load], self.loaded[load] = b.op("eq", index, first), b.read(self.written[write])

        self.copy_loop(stmt, start_trip).note = "\n".join([*stmt.note.splitlines(), NOTE])
        return None

    def stmt(self, stmt: Stmt) -> None:
        b = self.b
        if stmt in self.loaded:
            load = partial(b.load, stmt.target, self.all(stmt.indices))
            self.bind(stmt.results, [b.choose(self.is_first[stmt], load, self.loaded[stmt])])
        elif stmt in self.written:
            indices, value = self.all(stmt.indices), self[stmt.args[-1]]
            if stmt.op == "accumulate":
                old = b.load(stmt.target, indices)
                self.bind(stmt.results, [old] * len(stmt.results))
                value = b.op(stmt.operator, old, value)
            b.store(stmt.target, indices, value)
            b.write(self.written[stmt], value)
        else:
            super().stmt(stmt)
