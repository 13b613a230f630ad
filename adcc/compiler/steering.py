"""Cuts a kernel down to what decides which elements some of its accesses touch."""

from collections.abc import Callable, Iterator, Sequence

from adcc.ir.builder import Builder
from adcc.ir.effects import ACCESSES, REPORTS, SERIAL_LOOPS, WRITES
from adcc.ir.nodes import Block, Buffer, Stmt, Value
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, loop_bounds, loop_initials, loop_updates
from adcc.ir.survey import Site, Survey

# Builds what stands for an access, given its indices. It must call the last argument once, where the access belongs.
Note = Callable[[Builder, Stmt, Sequence[Value], Callable[[], None]], None]


class Steering:
    """Of the `sites` of a block: the `loads` that their indices, branches and loops depend on.

    `writes` are those of the block that such a load may see. What they write steers too.
    """

    def __init__(self, block: Block, survey: Survey, sites: Sequence[Site]) -> None:
        self._block, self._survey, self._noted = block, survey, {site.stmt for site in sites}
        self.loads: set[Stmt] = set()
        self.writes: set[Stmt] = set()
        self._owners = {param: stmt for stmt in survey.sites for inner in stmt.blocks for param in inner.params}
        self._placed: set[object] = set()
        pending, seen = [value for site in sites for value in self._place(site.stmt)], set()
        while pending:
            if (value := pending.pop()) not in seen:
                seen.add(value)
                pending += self._operands(value)

    @property
    def read(self) -> set[Buffer]:
        return {stmt.target for stmt in self.loads}

    @property
    def written(self) -> set[Buffer]:
        return {stmt.target for stmt in self.writes}

    def sliced(self, note: Note) -> Block:
        """It reports nothing, and changes only the `written` buffers and what the notes do."""
        return prune(_Slicer(self._noted, self.writes, note).run(self._block))

    def _place(self, stmt: Stmt) -> Iterator[Value]:
        """What decides whether the statement runs, how often, and on which element."""
        site = self._survey.sites[stmt]
        yield from stmt.indices if stmt.op in ACCESSES else ()
        if (site.loops, site.guards) not in self._placed:
            self._placed.add((site.loops, site.guards))
            yield from (condition for condition, _ in site.guards)
            yield from (value for loop in site.loops for value in _trips(loop))

    def _operands(self, value: Value) -> Iterator[Value]:
        stmt = value.stmt or self._owners.get(value)
        if stmt is None:
            return
        if stmt not in self._survey.sites:
            yield from stmt.args
            return
        yield from self._place(stmt)
        if stmt.op in ACCESSES:
            yield from self._seen_by(self._survey.sites[stmt])
        elif stmt.op == "custom":
            yield stmt.args[stmt.results.index(value)]
        elif stmt.op == "if":
            yield from (stmt.args[0], *(side.yields[stmt.results.index(value)] for side in stmt.blocks))
        else:
            yield from _trips(stmt)
            if stmt.op in SERIAL_LOOPS and value is not stmt.body.params[0]:
                number = (stmt.results if value.stmt else stmt.body.params[1:]).index(value)
                yield from (loop_initials(stmt)[number], loop_updates(stmt)[number])

    def _seen_by(self, load: Site) -> Iterator[Value]:
        self.loads.add(load.stmt)
        # No tape puts gradients back, so one that is used as data steers as it is found.
        for site in () if load.stmt.target.channel else self._survey.accesses[load.stmt.target]:
            if site.stmt.op in WRITES and site.stmt not in self.writes and _may_precede(self._survey, site, load):
                self.writes.add(site.stmt)
                yield from (site.stmt.args[-1], *self._place(site.stmt))


def _trips(loop: Stmt) -> list[Value]:
    if loop.op == "while":
        return [loop.args[0], loop.body.yields[0]]
    return [end for _, *ends in loop_bounds(loop) for end in ends]


def _may_precede(survey: Survey, write: Site, load: Site) -> bool:
    """Unlike `Dependence`, this holds for the front end's IR, where indices may wrap."""
    pairs = list(zip(write.stmt.indices, load.stmt.indices, strict=True))
    for a, b in pairs:
        here, there = survey.form(a), survey.form(b)
        is_still = here.terms == there.terms and not any(map(survey.level, here.terms))
        if is_still and (here.constant - there.constant) % 2**32:
            return False
    shared = {a for a, b in pairs if a is b}
    return write.order < load.order or not all(
        loop.op != "while" and all(index in shared for index, _, _ in loop_bounds(loop))
        for loop in write.loops
        if loop in load.loops
    )


class _Slicer(Rewriter):
    def __init__(self, noted: set[Stmt], writes: set[Stmt], note: Note) -> None:
        super().__init__()
        self._noted, self._writes, self._note = noted, writes, note

    def stmt(self, stmt: Stmt) -> None:
        if stmt in self._noted:
            self._note(self.b, stmt, self.all(stmt.indices), lambda: self._copy(stmt))
        else:
            self._copy(stmt)

    def _copy(self, stmt: Stmt) -> None:
        if stmt.op == "custom":
            self.bind(stmt.results, self.all(stmt.args[: len(stmt.results)]))
        elif stmt.op in WRITES and stmt not in self._writes:
            self.bind(stmt.results, [self.b.load(stmt.target, self.all(stmt.indices)) for _ in stmt.results])
        elif stmt.op not in REPORTS:
            super().stmt(stmt)
