"""The state of one kernel's translation, and the errors and limits that apply to it."""

from __future__ import annotations

import ast
import difflib
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

from adcc.ir.builder import Builder, Variable
from adcc.ir.diagnostics import AdccError, CompileError, Diagnostic, Span, warn_once
from adcc.ir.nodes import Buffer, Stmt, Value, const, scratch
from adcc.ir.types import U64, DType
from adcc.parse.constructs import Construct

MAX_STEPS = 400_000  # statements, unrolled iterations and scalar operations in one kernel
MAX_INLINING = 64
MAX_NESTING = 100
_GOLDEN = 0x9E3779B97F4A7C15  # SplitMix64's increment


@dataclass(frozen=True)
class Dialect:
    """What the language above tells the front end. `builtins` replaces Python's functions, by their `id`."""

    default_fp: DType
    default_ip: DType
    bounds: str
    matrix: Callable[[tuple[int, ...], list[Any]], Any]
    builtins: dict[int, Callable[..., Any]]
    allocate: Callable[[Trace, DType, Sequence[int]], Buffer]  # memory of the kernel's own


@dataclass
class ParallelLoop:
    """Top-level variables that iterations assign move to `shared` cells; `copied` were read without one."""

    number: int
    indices: Sequence[Value] = ()
    shared: dict[Variable, Buffer] = field(default_factory=dict)
    copied: set[Variable] = field(default_factory=set)
    draws: Variable | None = None


class Condition(NamedTuple):
    """An `if` statement of the user's, which is decided just `after` a statement of the IR."""

    after: Stmt
    test: Value
    span: Span
    has_else: bool


class Trace:
    def __init__(self, dialect: Dialect, captures: Any) -> None:
        self.dialect = dialect
        self.captures = captures  # see `captures.py`
        self.deepest = 0
        self.builder = Builder()
        self.buffers: dict[Hashable, Buffer] = {}
        self.names: dict[int, tuple[object, str]] = {}  # what the user calls each field, by `id`
        self.loop: ParallelLoop | None = None
        self.preludes: dict[Stmt, int] = {}  # how many statements after a parallel loop belong before it
        self.conditions: list[Condition] = []
        self.loop_count = 0
        self.nesting = 0  # run-time branches and loops around the next statement
        self.serialize_next_loop = False
        self.calls: list[tuple[str, Span | None]] = []
        self.formatted: list[tuple[Value, str]] = []
        self.lent_at: Span | None = None  # the last call that gave run-time values to the user's plain Python
        self.seed: Value | None = None
        self.constructs: dict[Construct, None] = {}
        self._draws = self.builder.variable(const(0, U64), "draws")
        self._steps = 0
        self.real_calls: dict[object, int] = {}  # the builder's depth at each `real_func` that is being inlined
        self.recursions: dict[object, list[Value]] = {}  # the parameters of those that run with a stack

    def spend(self, steps: int = 1) -> None:
        self._steps += steps
        if self._steps > MAX_STEPS:
            raise error(
                "too-large",
                f"the kernel unrolls to more than {MAX_STEPS:,} steps",
                "use a run-time loop in place of `ti.static`, or a field in place of a large matrix",
            )

    @contextmanager
    def nested(self) -> Iterator[None]:
        """Marks code that runs under a run-time condition or loop."""
        if self.nesting >= MAX_NESTING:
            raise error("too-deep", f"branches and loops nest more than {MAX_NESTING} deep", "split the kernel")
        self.nesting += 1
        self.deepest = max(self.deepest, self.builder.depth)
        try:
            yield
        finally:
            self.nesting -= 1

    def branch(self, test: Value, then: Callable[[], object], otherwise: Callable[[], object] | None = None) -> None:
        with self.nested():
            self.builder.branch(test, then, otherwise)

    def scratch(self, name: str, dtype: DType) -> Buffer:
        cell = scratch(name, dtype)
        self.buffers[cell] = cell
        return cell

    def note(self, kind: str, node: ast.AST | None = None, value: Value | None = None) -> None:
        self.constructs[Construct(kind, self.builder.span, not self.nesting, node, value)] = None

    def warn(self, code: str, message: str, help: str) -> None:
        warn_once(Diagnostic(code, message, self.builder.span, help, "warning"))

    def draws(self) -> Variable:
        """How many random numbers this iteration has drawn."""
        if not (loop := self.loop):
            return self._draws
        loop.draws = loop.draws or self.builder.variable(const(0, U64), "draws", depth=1)
        return loop.draws

    def random_bits(self) -> Value:
        """64 bits that depend only on the launch, the loop, the iteration and the number of earlier draws."""
        builder, loop = self.builder, self.loop
        self.seed = self.seed or Value(U64, "seed")

        def mix(key: Value, word: Value) -> Value:
            return builder.op("hash", builder.op("add", key, builder.op("mul", word, _GOLDEN)))

        key = mix(builder.op("hash", self.seed), const(loop.number if loop else 0, U64))
        draws = self.draws()
        for index in loop.indices if loop else ():
            key = mix(key, builder.cast(index, U64))
        builder.write(draws, builder.op("add", builder.read(draws), 1))
        return mix(key, builder.read(draws))


class _Active(threading.local):
    trace: Trace | None = None


active = _Active()


def current(what: str = "this") -> Trace:
    """The translation under way on this thread. `what` names the caller in the error if there is none."""
    trace = active.trace
    if trace is None:
        raise error("outside-kernel", f"{what} works only inside a kernel", "use it in a `@ti.kernel` or `@ti.func`")
    return trace


def is_internal(module: str | None) -> bool:
    return (module or "").partition(".")[0] == "adcc"


_GO_BETWEENS = frozenset({"adcc", "contextlib", "copy", "functools", "jax", "numpy", "torch"})


def is_go_between(module: str | None) -> bool:
    """Whether its code only stands between a program and the kernels."""
    return str(module).partition(".")[0] in _GO_BETWEENS


def caller_span() -> Span | None:
    """The innermost line on the stack that is not adcc's own."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        if not is_go_between(frame.f_globals.get("__name__")):
            return Span(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def error(code: str, message: str, help: str = "", kind: type[AdccError] = AdccError) -> AdccError:
    """A CompileError at the line being translated, or outside kernels a `kind` at the user's calling line."""
    trace = active.trace
    if trace is None:
        return kind(Diagnostic(code, message, caller_span(), help))
    span = trace.builder.span
    calls = dict.fromkeys((f"`{name}` is called here", at) for name, at in reversed(trace.calls) if at and at != span)
    return CompileError(Diagnostic(code, message, span, help, notes=tuple(calls)[:4]))


def suggest(name: str, known: Iterable[str], otherwise: str) -> str:
    """A help line that offers the nearest known name."""
    public = [other for other in known if not other.startswith("_") or name.startswith("_")]
    near = [other for other in public if other.lower() == name.lower()] or difflib.get_close_matches(name, public, 1)
    return f"did you mean `{near[0]}`?" if near else otherwise
