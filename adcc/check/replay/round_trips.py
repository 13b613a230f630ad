"""Finds values that Python reads from the tape and hands back to it as plain numbers, which cuts the gradient.

`float` and `math` strip any mark from a value, so the value is followed through the names in the user's source.
"""

import ast
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

from adcc.check.report import Finding, finding
from adcc.ir.diagnostics import Span
from adcc.parse.source import syntax_tree
from adcc.runtime.storage import Storage
from adcc.tape.host_graph import Reads
from adcc.tape.steps import HostWrite, Launch, Step, flattened

_COLLECTS = frozenset({"append", "extend", "insert", "add", "update"})
_REMEDY = "use `ti`'s functions in place of `math` and `float`, or `ti.ad.no_grad` if the cut is meant"


class RoundTrips:
    def __init__(self) -> None:
        self._reads: dict[Span, None] = {}
        self._launches: dict[Span, Launch] = {}
        self._writes: dict[tuple[Span, Storage], int] = {}

    def note_read(self, span: Span | None) -> None:
        if span:
            self._reads[span] = None

    def note_launch(self, launch: Launch, is_followed: bool, returns_floats: bool) -> None:
        if self._reads and not is_followed and launch.caller and launch.caller not in self._launches:
            takes_floats = any(param.dtype.is_float for param in launch.program.kernel.params)
            takes_floats |= any(array.foreign and array.values.dtype.kind == "f" for array in launch.arrays)
            if takes_floats and not launch.is_linalg:
                self._launches[launch.caller] = launch
        if returns_floats:
            self.note_read(launch.caller)

    def note_write(self, write: HostWrite, position: int) -> None:
        if self._reads and write.caller and write.storage.values.dtype.kind == "f":
            self._writes.setdefault((write.caller, write.storage), position)

    def findings(self, steps: Sequence[Step], results: set[Storage], name: Callable[[Storage], str]) -> list[Finding]:
        steps = [step for step in steps if not isinstance(step, Reads)]
        sinks: dict[Span, tuple[str, str | None]] = {}
        for span, launch in self._launches.items():
            sinks[span] = f"is passed to `{launch.program.kernel.name}`", launch.program.kernel.name
        for (span, storage), position in self._writes.items():
            later = (step for step in flattened(steps[position:]) if isinstance(step, Launch))
            if storage in results or any(storage in launch.storages.values() for launch in later):
                sinks[span] = f"is written to `{name(storage)}`", None
        taint = _Taint(list(self._reads), {span.file for span in (*sinks, *self._reads)}) if sinks else None
        return [
            finding(
                "cut-gradient",
                span,
                f"a value that Python read from the tape {fate}, so the gradient through it is lost",
                _REMEDY,
                level="warning",
                kernel=kernel,
                related=[("it is read here", read)],
            )
            for span, (fate, kernel) in sinks.items()
            if taint and (read := taint.reaching(span))
        ]


class _Taint:
    """Which names may hold a value that was read, whatever their scope and the order of the statements."""

    def __init__(self, reads: list[Span], files: set[str]) -> None:
        self._reads = reads
        self._names: dict[str, Span] = {}
        self._trees = {file: syntax_tree(file) for file in sorted(files)}
        self._parameters: dict[str, list[str]] = defaultdict(list)
        for tree in self._trees.values():
            for node in ast.walk(tree):
                if isinstance(node, ast.FunctionDef) and not any("kernel" in _names(d) for d in node.decorator_list):
                    self._parameters[node.name] += [arg.arg for arg in node.args.args if arg.arg != "self"]
        flows = [(file, *flow) for file, tree in self._trees.items() for flow in self._flows(tree)]
        known = -1
        while known != len(self._names):
            known = len(self._names)
            for file, value, targets in flows:
                if read := self._source(file, value):
                    self._names = dict.fromkeys(targets, read) | self._names

    def reaching(self, sink: Span) -> Span | None:
        """A read that may reach what is written or passed on this line. Without source, any may."""
        here = [n for n in ast.walk(self._trees[sink.file]) if isinstance(n, ast.Call | ast.Assign | ast.AugAssign)]
        here = [node for node in here if _covers(node, sink.line)]
        if not here:
            return self._reads[0]
        return next(filter(None, (self._source(sink.file, value) for node in here for value in _given(node))), None)

    def _source(self, file: str, value: ast.AST) -> Span | None:
        if any(isinstance(node, ast.Call | ast.Subscript) for node in ast.walk(value)):
            for read in self._reads:
                if read.file == file and _covers(value, read.line):
                    return read
        return next((self._names[name] for name in _names(value) if name in self._names), None)

    def _flows(self, tree: ast.AST) -> Iterator[tuple[ast.AST, list[str]]]:
        for node in ast.walk(tree):
            if isinstance(node, ast.Assign):
                yield node.value, [name for target in node.targets for name in _holders(target)]
            elif isinstance(node, ast.AugAssign | ast.AnnAssign | ast.NamedExpr) and node.value:
                yield node.value, _holders(node.target)
            elif isinstance(node, ast.For | ast.comprehension):
                yield node.iter, _holders(node.target)
            elif isinstance(node, ast.FunctionDef):
                yield from ((r.value, [node.name]) for r in ast.walk(node) if isinstance(r, ast.Return) and r.value)
            elif isinstance(node, ast.Call):
                callee = "".join(_holders(node.func))
                yield from ((arg, [name]) for arg, name in zip(node.args, self._parameters[callee], strict=False))
                yield from (
                    (given.value, [given.arg]) for given in node.keywords if given.arg in self._parameters[callee]
                )
                if isinstance(node.func, ast.Attribute) and callee in _COLLECTS:
                    yield from ((arg, _holders(node.func.value)) for arg in node.args)


def _covers(node: ast.AST, line: int) -> bool:
    return getattr(node, "lineno", 0) <= line <= getattr(node, "end_lineno", 0)


def _given(node: ast.Call | ast.Assign | ast.AugAssign) -> list[ast.expr]:
    return [*node.args, *(given.value for given in node.keywords)] if isinstance(node, ast.Call) else [node.value]


def _names(value: ast.AST) -> list[str]:
    nodes = [node for node in ast.walk(value) if isinstance(node, ast.Name | ast.Attribute)]
    return [node.id if isinstance(node, ast.Name) else node.attr for node in nodes]


def _holders(target: ast.AST) -> list[str]:
    """The names under which an assignment to this target can be found again."""
    if isinstance(target, ast.Tuple | ast.List):
        return [name for item in target.elts for name in _holders(item)]
    if isinstance(target, ast.Subscript | ast.Starred):
        return _holders(target.value)
    return _names(target)[:1] if isinstance(target, ast.Name | ast.Attribute) else []
