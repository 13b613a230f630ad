"""Inlines functions, and translates a whole kernel."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple

from adcc.ir.diagnostics import CompileError, Diagnostic, Span
from adcc.ir.nodes import Block, Buffer, Kernel, Stmt, Value
from adcc.ir.types import U64
from adcc.ir.verify import InvalidIR, verify
from adcc.parse.annotations import conform, is_template, tuple_items
from adcc.parse.captures import Captures, History
from adcc.parse.cells import declare, load
from adcc.parse.constructs import ParsedKernel
from adcc.parse.loops import Loops
from adcc.parse.recursion import CALL, run_recursively
from adcc.parse.scalars import NUMBERS
from adcc.parse.snapshots import snapshot
from adcc.parse.source import MISSING, Source, bind_arguments
from adcc.parse.trace import MAX_INLINING, Condition, Dialect, Trace, active, caller_span, error
from adcc.parse.values import Scalar, describe, leaves, map_leaves, to_value

_STEPS_IN_A_CALL = 10
_PYTHON_FRAMES = 12_000  # enough for MAX_INLINING and MAX_NESTING together
_FRAMES_FOR_A_BLOCK, _FRAMES_FOR_THE_CALLER = 30, 600
_MOST_ATTEMPTS = 8
_MOST_INLINED_RECURSION = 12
_UNEVEN_RECURSION = "a recursion must keep its arguments' shapes, and only one function of a cycle may also call itself"
_limits_to_restore: list[int] = []  # a stack, so that the last thread to finish restores the first limit


class Retranslate(BaseException):
    """The kernel's history has learnt something. No handler of Python's errors may stop this on its way out."""


class Function:
    """A function that kernels inline. With `in_python`, Python can call it too; with `serial`, no loop is parallel."""

    def __init__(self, function: Callable[..., Any], *, in_python: bool = False, serial: bool = False) -> None:
        self._serial = serial
        self._is_method = False
        self._source = Source(function)
        self._in_python = in_python
        functools.update_wrapper(self, function)

    def __reduce__(self) -> str:
        """By its name, like a function."""
        return self._source.function.__qualname__

    def __get__(self, owner: Any, kind: type | None = None) -> Any:
        self._is_method |= owner is not None
        return self if owner is None else MethodType(self, owner)

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        return inspect.signature(self._source.function)

    @functools.cached_property
    def _annotations(self) -> dict[str, Any]:
        return {name: self._source.annotation(name) for name in (*self._signature.parameters, "return")}

    def _by_reference(self, parameter: int | str) -> bool:
        names = list(self._signature.parameters)
        name = parameter if isinstance(parameter, str) else names[min(parameter, len(names) - 1)] if names else ""
        annotation = self._annotations.get(name, MISSING)
        is_receiver = name == "self" or (self._is_method and names[:1] == [name])
        return is_template(annotation) or (annotation is MISSING and is_receiver)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        trace, function = active.trace, self._source.function
        name = function.__name__
        if trace is None:
            if self._in_python:
                return function(*args, **kwargs)
            message = f"`{name}` is a `@ti.func`, which only a kernel can call"
            raise error("outside-kernel", message, "call it from a kernel, or make it a `@ti.pyfunc`")
        names = self._bind(trace, args, kwargs)
        return self._call_really(trace, names) if self._serial else self._inline(trace, names)

    def _inline(self, trace: Trace, names: dict[str, Any]) -> Any:
        name = self._source.function.__name__
        if len(trace.calls) >= MAX_INLINING:
            message = f"calls of `{name}` nest more than {MAX_INLINING} deep"
            remedy = "use a loop or a `@ti.real_func`, or end the recursion with `if ti.static(...)`"
            raise error("recursion", message, remedy)
        trace.spend(_STEPS_IN_A_CALL)
        frame, span = Loops(trace, self._source), trace.builder.span
        frame.returns = self._annotations["return"]
        if self._serial:
            trace.note("real-func")
        elif not trace.nesting and not all(map(self._by_reference, names)):
            trace.note("copied-argument")
        trace.calls.append((name, span))
        try:
            with trace.nested() if self._serial else contextlib.nullcontext():
                result = frame.run(names)
        finally:
            trace.calls.pop()
        trace.builder.span = span
        return result

    def _call_really(self, trace: Trace, names: dict[str, Any]) -> Any:
        """It is inlined too, unless it turns out to recurse under a run-time condition, or deeply."""
        references = [value for name, value in names.items() if self._by_reference(name)]
        key = self, *(id(x) if isinstance(x, Scalar) else snapshot(x) for x in leaves(references))
        if self in trace.captures.history.recursive:
            return self._recurse(trace, key, names)
        if (depth := trace.real_calls.get(key)) is not None:
            if depth < trace.builder.depth or len(trace.calls) > _MOST_INLINED_RECURSION:
                trace.captures.history.recursive.add(self)
                raise Retranslate
            return self._inline(trace, names)
        trace.real_calls[key] = trace.builder.depth
        try:
            return self._inline(trace, names)
        finally:
            del trace.real_calls[key]

    def _recurse(self, trace: Trace, key: object, names: dict[str, Any]) -> Any:
        b, draws, returns = trace.builder, trace.draws(), self._annotations["return"]
        passed = {name: load(value) for name, value in names.items() if not self._by_reference(name)}
        model = None if returns in (MISSING, None) else _zero_of(returns)
        arguments = [b.read(draws), *_numbers(passed)]
        types = [U64, *(value.dtype for value in _numbers(model))]

        def body(*params: Value) -> list[Value]:
            b.write(draws, params[0])
            own = {name: declare(trace, value, name) for name, value in _with_numbers(passed, params[1:]).items()}
            result = self._inline(trace, names | own)
            if (result is None) != (model is None):
                raise error(
                    "missing-return", "a recursive function's annotation must say what it returns", "correct it"
                )
            return [b.read(draws), *_numbers(None if result is None else conform(result, returns, exact=True))]

        if (params := trace.recursions.get(key)) is not None:
            if next(reversed(trace.recursions)) != key or len(params) != len(arguments):
                raise error("recursion", _UNEVEN_RECURSION, "merge the functions, and annotate the parameters")
            results = b.emit(CALL, [b.cast(x, p.dtype) for x, p in zip(arguments, params, strict=True)], types).results
        else:
            params = trace.recursions[key] = [Value(value.dtype) for value in arguments]
            # A function that this one calls back is inlined again, so that only one of a cycle needs a stack.
            callers, trace.real_calls = trace.real_calls, {}
            try:
                block, assigned = b.detached(params, body)
            finally:
                del trace.recursions[key]
                trace.real_calls = callers
            if set(assigned) - {draws}:
                raise error(
                    "recursion", "a recursive function cannot assign to its caller's variables", "return the value"
                )
            results = tuple(run_recursively(b, block, arguments, functools.partial(trace.dialect.allocate, trace)))
        b.write(draws, results[0])
        return _with_numbers(model, results[1:])

    def _bind(self, trace: Trace, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        arguments = bind_arguments(self._source.function.__name__, self._signature, args, kwargs)
        return {
            name: value
            if self._by_reference(name)
            else declare(trace, conform(load(value), self._annotations[name], exact=False), name)
            for name, value in arguments.items()
        }


def _numbers(tree: Any) -> list[Value]:
    return [to_value(leaf) for leaf in leaves(tree) if isinstance(leaf, (Scalar, *NUMBERS))]


def _with_numbers(tree: Any, values: Sequence[Value]) -> Any:
    remaining = map(Scalar, values)
    return map_leaves(lambda leaf: next(remaining) if isinstance(leaf, (Scalar, *NUMBERS)) else leaf, tree)


def _zero_of(annotation: Any) -> Any:
    items = tuple_items(annotation, 0)
    return conform(0, annotation, exact=True) if items is None else tuple(map(_zero_of, items))


class Translation(NamedTuple):
    """`result` has the structure of the returned value, or is None; its leaves are `kernel.results`."""

    kernel: Kernel
    buffers: dict[Any, Buffer]
    result: Any
    captures: Captures
    conditions: list[Condition]


Bind = Callable[[Trace, list[Value]], dict[str, Any]]


def translate(source: Source, dialect: Dialect, bind: Bind, history: History) -> Translation:
    """`bind` gives what each parameter's name stands for, and appends the kernel's run-time parameters.

    The captured numbers that `history` has seen change come last among those, unless the kernel needs constants.
    """
    captures = Captures(dialect, history)
    try:
        return _translate(source, Trace(dialect, captures), bind)
    except Retranslate:
        return translate(source, dialect, bind, history)
    except CompileError:
        if not captures.candidates:
            raise
    refused = history.refused
    for site in sorted(captures.candidates)[:_MOST_ATTEMPTS]:
        history.refused = refused | {site}
        with contextlib.suppress(CompileError):
            return _translate(source, Trace(dialect, Captures(dialect, history)), bind)
    history.refused = refused | captures.candidates
    try:
        return translate(source, dialect, bind, history)
    except CompileError:
        history.refused = refused
        raise


def _translate(source: Source, trace: Trace, bind: Bind) -> Translation:
    params = list[Value]()
    span = trace.builder.span = caller_span() if source.is_library else source.definition
    with _activate(trace):
        frame = Loops(trace, source)
        frame.returns, frame.is_kernel = source.annotation("return"), True
        result = frame.run(bind(trace, params))
        trace.builder.span = span
        result = _store_result(trace, result, frame.returns)
    trace.captures.finish()
    params += trace.captures.params.values()
    _make_room_for_passes(trace.deepest)
    stage = Block(stmts=_with_preludes(trace.builder.finish().stmts, trace.preludes))
    results = () if result is None else tuple(leaves(result))
    buffers = tuple(trace.buffers.values())
    kernel = Kernel(source.function.__name__, tuple(params), buffers, (stage,), span, results, trace.seed)
    if trace.lent_at:
        _check_nothing_escaped(kernel, trace.lent_at)
    kernel = ParsedKernel(**vars(kernel), constructs=tuple(trace.constructs), original=kernel)
    return Translation(kernel, trace.buffers, result, trace.captures, trace.conditions)


def _make_room_for_passes(depth: int) -> None:
    """They recurse into nested blocks, and may run at any later launch, so a deep kernel raises the limit for good."""
    needed = depth * _FRAMES_FOR_A_BLOCK + _FRAMES_FOR_THE_CALLER
    _limits_to_restore[:] = [max(limit, needed) for limit in _limits_to_restore]
    sys.setrecursionlimit(max(sys.getrecursionlimit(), needed))


@contextlib.contextmanager
def _activate(trace: Trace) -> Iterator[None]:
    """Makes the trace this thread's, with room to recurse. The recursion limit is the whole process's."""
    outer, active.trace = active.trace, trace
    _limits_to_restore.append(sys.getrecursionlimit())
    sys.setrecursionlimit(max(sys.getrecursionlimit(), _PYTHON_FRAMES))
    try:
        yield
    except RecursionError:
        raise error("recursion", "compiling this recurses too deeply", "use a loop, or split it up") from None
    finally:
        active.trace = outer
        sys.setrecursionlimit(_limits_to_restore.pop())


def _check_nothing_escaped(kernel: Kernel, span: Span) -> None:
    try:
        verify(kernel)
    except InvalidIR:
        message = "plain Python code kept a run-time value, which was then used outside the block that made it"
        remedy = "keep run-time values in variables or fields, and make the function a `@ti.func`"
        raise CompileError(Diagnostic("escaped-value", message, span, remedy)) from None


def _store_result(trace: Trace, result: Any, annotation: Any) -> Any:
    if result is None:
        if annotation is not MISSING and annotation is not None:
            raise error("missing-return", "the kernel has a return type but returns nothing", "add a `return`")
        return None

    def store(leaf: Any) -> Buffer:
        if not isinstance(leaf, (Scalar, *NUMBERS)):
            message = f"a kernel cannot return {describe(leaf)}"
            raise error("type-mismatch", message, "return numbers, vectors, matrices, structs or a tuple of them")
        value = to_value(leaf)
        cell = trace.scratch("result", value.dtype)
        trace.builder.store(cell, (), value)
        return cell

    return map_leaves(store, result)


def _with_preludes(stmts: list[Stmt], preludes: dict[Stmt, int]) -> list[Stmt]:
    """Moves the first stores to a loop's shared cells before it: they were known only once it was translated."""
    for position in [k for k, stmt in enumerate(stmts) if preludes.get(stmt)]:
        stmts.insert(position + preludes[stmts[position]], stmts.pop(position))
    return stmts
