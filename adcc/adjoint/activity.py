"""Which values carry a derivative. The rest keep a symbolic zero and cost nothing."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from adcc.adjoint.rules import RULES
from adcc.ir.effects import ACCESSES, READS_ONLY, SERIAL_LOOPS, STACK_ACCESSES, WRITES
from adcc.ir.nodes import Block, Buffer, Stmt, Value
from adcc.ir.rewrite import loop_initials, loop_updates

Node = Value | Buffer


class ActivityGraph:
    """The graph along which derivatives travel within a block: between values, and through stacks.

    `through` names other buffers to follow values into and out of.
    """

    def __init__(self, block: Block, through: Callable[[Buffer], bool] = lambda buffer: False) -> None:
        self.loads: list[Stmt] = []
        self.writes: list[Stmt] = []
        self._onward: dict[Node, list[Node]] = defaultdict(list)
        self._backward: dict[Node, list[Node]] = defaultdict(list)
        for stmt in block.walk():
            if stmt.op == "load" and stmt.result.dtype.is_float:
                self.loads.append(stmt)
            elif stmt.op in WRITES and stmt.target.dtype.is_float:
                self.writes.append(stmt)
            for source, target in _edges(stmt, through):
                if source.dtype.is_float and target.dtype.is_float:
                    self._onward[source].append(target)
                    self._backward[target].append(source)

    def downstream(self, sources: Iterable[Node]) -> set[Node]:
        return _reach(sources, self._onward)

    def upstream(self, sinks: Iterable[Node]) -> set[Node]:
        return _reach(sinks, self._backward)

    def varied(self, has_derivative: Callable[[Buffer], bool]) -> set[Node]:
        """What depends on a load from a buffer that has a derivative."""
        return self.downstream(load.result for load in self.loads if has_derivative(load.target))

    def useful(self, has_derivative: Callable[[Buffer], bool]) -> set[Node]:
        """What a write to a buffer that has a derivative depends on."""
        return self.upstream(write.args[-1] for write in self.writes if has_derivative(write.target))


def _edges(stmt: Stmt, through: Callable[[Buffer], bool]) -> Iterator[tuple[Node, Node]]:
    if stmt.op in RULES:
        yield from ((arg, stmt.result) for arg, rule in zip(stmt.args, RULES[stmt.op], strict=True) if rule)
    elif stmt.op == "if":
        for block in stmt.blocks:
            yield from zip(block.yields, stmt.results, strict=True)
    elif stmt.op in SERIAL_LOOPS:
        params = stmt.body.params[1:]
        yield from zip(loop_initials(stmt), params, strict=True)
        yield from zip(loop_updates(stmt), params, strict=True)
        yield from zip(params, stmt.results, strict=True)
    elif stmt.op == "custom":
        yield from ((arg, result) for arg in stmt.args[len(stmt.results) :] for result in stmt.results)
    elif stmt.op in STACK_ACCESSES or (stmt.op in ACCESSES and through(stmt.target)):
        yield from ((stmt.target, result) for result in stmt.results)
        if stmt.op not in READS_ONLY:
            yield stmt.args[-1], stmt.target


def _reach(starts: Iterable[Node], edges: dict[Node, list[Node]]) -> set[Node]:
    pending = list(starts)
    reached = set(pending)
    while pending:
        for node in edges.get(pending.pop(), ()):
            if node not in reached:
                reached.add(node)
                pending.append(node)
    return reached
