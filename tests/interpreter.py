"""The reference interpreter: slow, serial and simple, so that tests can hold every stage to it."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from adcc.ir.messages import DIVISION_BY_ZERO, bad_index, deliver
from adcc.ir.nodes import Block, Buffer, Const, Kernel, Role, Stmt, Value
from adcc.ir.ops import OPS, evaluate, identity
from adcc.ir.rewrite import loop_bounds, loop_initials


def interpret(kernel: Kernel, memory: Mapping[Buffer, np.ndarray], inputs: Sequence[Any] = ()) -> list[Any]:
    """Runs the kernel on `memory`, which holds an array for each buffer it touches, and returns its results.

    Scratch cells that `memory` lacks start at zero. Chunks that would race on threads raise an AssertionError.
    """
    interpreter = _Interpreter(memory, dict(zip(kernel.inputs, inputs, strict=True)))
    for stage in kernel.stages:
        interpreter.block(stage)
    return [interpreter.array(cell).item() for cell in kernel.results]


class _Interpreter:
    def __init__(self, memory: Mapping[Buffer, np.ndarray], inputs: dict[Value, Any]) -> None:
        self.memory = dict(memory)
        self.values = {value: value.dtype.convert(number) for value, number in inputs.items()}
        self.stacks: dict[Buffer, dict[int, Any]] = defaultdict(dict)
        self.warned: set[Stmt] = set()
        self.chunk: int | None = None
        self.own: set[Buffer] = set()  # allocated within a chunk
        self.touched: dict[tuple[Buffer, tuple[int, ...]], dict[object, set[int]]] = {}

    def get(self, values: Iterable[Value]) -> list[Any]:
        return [value.value if isinstance(value, Const) else self.values[value] for value in values]

    def array(self, buffer: Buffer) -> np.ndarray:
        if buffer.role not in (Role.FIELD, Role.ARRAY) and buffer not in self.memory:
            self.memory[buffer] = np.zeros(self.get(buffer.shape), buffer.dtype.numpy)
        return self.memory[buffer]

    def block(self, block: Block, params: Sequence[Any] = ()) -> list[Any]:
        self.values.update(zip(block.params, params, strict=True))
        for stmt in block.stmts:
            args = self.get(stmt.args)
            results = self.operation(stmt, args) if stmt.op in OPS else getattr(self, f"run_{stmt.op}")(stmt, args)
            self.values.update(zip(stmt.results, results or (), strict=False))
        return self.get(block.yields)

    def operation(self, stmt: Stmt, args: list[Any]) -> list[Any]:
        try:
            return [evaluate(stmt.op, args, stmt.args[-1].dtype, stmt.result.dtype)]
        except ZeroDivisionError:
            deliver(DIVISION_BY_ZERO, stmt.span, ())
            raise

    def element(self, stmt: Stmt, args: list[Any]) -> tuple[np.ndarray, tuple[int, ...]]:
        array = self.array(stmt.target)
        indices = tuple(args[: array.ndim])
        for axis, index in enumerate(indices):
            if not 0 <= index < array.shape[axis]:
                message, values = bad_index(stmt.target, axis, "error")
                deliver(message, stmt.span, [index + sum(stmt.target.offset[axis : axis + 1]), *self.get(values)])
        if self.chunk is not None and stmt.target not in self.own:
            self.watch(stmt, indices, self.chunk)
        return array, indices

    def watch(self, stmt: Stmt, indices: tuple[int, ...], chunk: int) -> None:
        """Chunks may share an element only if all load it, all use atomics, or all store one constant.

        In a test for races, any of the chunks that claim an entry may win it.
        """
        if stmt.op == "store" and stmt.target.role is Role.TEMPORARY and stmt.target.name.endswith(".owner"):
            return
        is_constant = stmt.op == "store" and isinstance(stmt.args[-1], Const)
        kind = stmt.args[-1] if is_constant else stmt.op
        by_kind = self.touched.setdefault((stmt.target, indices), {})
        for other, chunks in by_kind.items():
            if chunks - {chunk} and (other != kind or kind in ("store", "accumulate")):
                raise AssertionError(f"chunks race on {stmt.target.name}{list(indices)} at {stmt.span}")
        by_kind.setdefault(kind, set()).add(chunk)

    def run_load(self, stmt: Stmt, args: list[Any]) -> list[Any]:
        array, indices = self.element(stmt, args)
        return [stmt.target.dtype.convert(array[indices].item())]

    def run_store(self, stmt: Stmt, args: list[Any]) -> None:
        array, indices = self.element(stmt, args)
        array[indices] = args[-1]

    def run_accumulate(self, stmt: Stmt, args: list[Any]) -> list[Any]:
        old, dtype = self.run_load(stmt, args), stmt.target.dtype
        self.run_store(stmt, [*args[:-1], evaluate(stmt.operator, (old[0], args[-1]), dtype, dtype)])
        return old

    def run_save(self, stmt: Stmt, args: list[Any]) -> None:
        self.stacks[stmt.target][args[0]] = args[1]

    def run_fetch(self, stmt: Stmt, args: list[Any]) -> list[Any]:
        return [self.stacks[stmt.target][args[0]]]

    def run_allocate(self, stmt: Stmt, args: list[Any]) -> None:
        dtype = stmt.target.dtype
        if self.chunk is not None:
            self.own.add(stmt.target)
        start = identity(stmt.operator, dtype) if stmt.attr else 0
        self.memory[stmt.target] = np.full(self.get(stmt.target.shape), start, dtype.numpy)

    def run_check(self, stmt: Stmt, args: list[Any]) -> None:
        if not args[0] and stmt not in self.warned:
            self.warned.add(stmt)
            deliver(stmt.message, stmt.span, args[1:])

    def run_print(self, stmt: Stmt, args: list[Any]) -> None:
        deliver(stmt.message, stmt.span, args)

    def run_prefetch(self, stmt: Stmt, args: list[Any]) -> None:
        pass

    def run_custom(self, stmt: Stmt, args: list[Any]) -> list[Any]:
        return args

    def run_if(self, stmt: Stmt, args: list[Any]) -> list[Any]:
        return self.block(stmt.blocks[0 if args[0] else 1])

    def run_for(self, stmt: Stmt, args: list[Any]) -> list[Any]:
        carried, indices = args[2:], range(args[0], args[1])
        for index in reversed(indices) if stmt.order.reverse else indices:
            carried = self.block(stmt.body, [index, *carried])
        return carried

    def run_while(self, stmt: Stmt, args: list[Any]) -> list[Any]:
        go, carried, trip = args[0], self.get(loop_initials(stmt)), 0
        while go:
            go, *carried = self.block(stmt.body, [trip, *carried])
            trip += 1
        return carried

    def run_parallel(self, stmt: Stmt, args: list[Any]) -> None:
        for indices in itertools.product(*(range(*self.get(ends)) for _, *ends in loop_bounds(stmt))):
            self.block(stmt.body, indices)

    def run_chunks(self, stmt: Stmt, args: list[Any]) -> None:
        for self.chunk in range(args[0]):
            self.block(stmt.body, [self.chunk])
        self.chunk, self.own, self.touched = None, set(), {}

    run_atomic = run_accumulate
    run_lanes = run_parallel
