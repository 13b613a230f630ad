"""Every operation on every type, against the table that defines them."""

import itertools
import math

import numpy as np
import pytest

from adcc.compiler import nvrtc
from adcc.compiler.passes import Variant
from adcc.emit.cuda.module import emit_cuda
from adcc.ir.builder import Builder
from adcc.ir.nodes import Kernel, const
from adcc.ir.ops import COMPARISONS, ELEMENTARY, INTEGER_DIVISIONS, OPS, evaluate, identity
from adcc.ir.types import BOOL, DTYPES, I32, U64
from adcc.runtime import memory
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage


def samples(dtype):
    if dtype.is_float:
        numbers = [0.0, 1.0, -2.5, 0.5, 0.3, 300.7, -70000.0, 3e9, 1e19, 6e-8, math.inf, -math.inf, math.nan]
    else:
        numbers = [0, 1, -1, 2, 7, -7, 35, *dtype.limits]
    return list(dict.fromkeys(map(dtype.convert, numbers)))


def operations(dtype):
    """(op, the type of its result)."""
    for op, (_, accepts, _) in OPS.items():
        if op in ("cast", "bitcast"):
            fits = [other for other in DTYPES.values() if op == "cast" or other.bits == dtype.bits]
            yield from ((op, other) for other in fits if other is not dtype)
        elif dtype is BOOL:
            yield from [(op, BOOL)] * (op in ("not", "and", "or", "xor", "eq", "ne"))
        elif accepts != ("int" if dtype.is_float else "float") and op != "select" and (op != "hash" or dtype is U64):
            yield op, BOOL if op in COMPARISONS else dtype


class Table:
    """One kernel that applies all of a type's operations, and atomics, to all pairs of samples."""

    def __init__(self, dtype):
        self.dtype, self.fields, self.b = dtype, {}, Builder()
        self.pairs = list(itertools.product(samples(dtype), repeat=2))
        self.operands = self.field(dtype, self.pairs)
        self.results = {key: self.field(key[1], np.zeros(len(self.pairs))) for key in operations(dtype)}
        self.constants = self.field(dtype, np.zeros(len(samples(dtype))))
        operators = ["and", "or", "xor"] * (not dtype.is_float) + ["add", "mul", "min", "max"] * (dtype is not BOOL)
        self.slots = self.field(I32, np.arange(len(self.pairs)) % 19)
        self.totals = {
            (op, size): self.field(dtype, [identity(op, dtype)] * size) for op in operators for size in (1, 19)
        }
        for position, number in enumerate(samples(dtype)):
            self.b.store(self.constants, [const(position)], const(number, dtype))
        self.b.parallel([(const(0), const(len(self.pairs)))], self.apply)
        self.program = Program(Kernel("table", (), tuple(self.fields), (self.b.finish(),)), self.fields)

    def field(self, dtype, values):
        storage = Storage.allocate(dtype, np.shape(values))
        storage.values[...] = np.array(values, dtype.numpy)
        buffer = storage.field_buffer("x", dtype, needs_grad=False)
        self.fields[buffer] = storage
        return buffer

    def apply(self, row):
        b = self.b
        x, y = (b.load(self.operands, (row, const(k))) for k in range(2))
        for (op, result), buffer in self.results.items():
            divisor = b.op("select", b.op("eq", y, 0), const(1, self.dtype), y) if op in INTEGER_DIVISIONS else y
            b.store(buffer, [row], b.pure(op, (x, divisor, y)[: OPS[op].arity], result))
        amount = b.cast(
            b.op("sub", b.op("mod", row, 5), 2) if self.dtype.is_signed else b.op("mod", row, 3), self.dtype
        )
        for (op, size), buffer in self.totals.items():
            value = b.cast(b.op("sub", b.op("mul", b.op("mod", row, 2), 2), 1), self.dtype) if op == "mul" else amount
            b.accumulate(buffer, [b.load(self.slots, [row]) if size > 1 else const(0)], value, op)

    def read(self, buffer):
        return memory.to_host(self.fields[buffer].values)

    def expected_totals(self, op, size):
        dtype, totals = self.dtype, [identity(op, self.dtype)] * size
        for row in range(len(self.pairs)):
            value = row % 2 * 2 - 1 if op == "mul" else row % 5 - 2 if dtype.is_signed else row % 3
            totals[row % size] = evaluate(op, (totals[row % size], dtype.convert(value)), dtype, dtype)
        return totals


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_operations(gpu, dtype):
    table = Table(dtype)
    table.program.launch()
    np.testing.assert_array_equal(table.read(table.constants), np.array(samples(dtype), dtype.numpy))
    for (op, result), buffer in table.results.items():
        pairs = [(x, y or dtype.convert(1)) if op in INTEGER_DIVISIONS else (x, y) for x, y in table.pairs]
        expected = np.array(
            [evaluate(op, (*pair, pair[1])[: OPS[op].arity], dtype, result) for pair in pairs], result.numpy
        )
        if op in (*ELEMENTARY, "ratio"):
            limits = np.finfo(dtype.numpy)
            np.testing.assert_allclose(table.read(buffer), expected, 4 * limits.eps, limits.tiny, err_msg=op)
        elif op == "bitcast" and dtype.is_float:  # NaN has many bit patterns
            np.testing.assert_array_equal(table.read(buffer).view(dtype.numpy), expected.view(dtype.numpy))
        else:
            np.testing.assert_array_equal(table.read(buffer), expected, err_msg=f"{op} to {result}")
    for key, buffer in table.totals.items():
        assert table.read(buffer).tolist() == table.expected_totals(*key), key


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_nvrtc_accepts_them(needs_nvrtc, dtype):
    module = emit_cuda(Table(dtype).program.cuda_pipeline.device_kernel(Variant()), "table")
    binary = nvrtc.compile_source(module.text, 80)
    assert set(binary.usage) == set(module.functions.values())
    assert binary.cubin.startswith(b"\x7fELF")
