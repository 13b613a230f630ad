from dataclasses import replace

import numpy as np
import pytest

from adcc.ir.builder import Builder
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import Block, Kernel, Operator, Stmt, Value, const, scratch
from adcc.ir.printer import fingerprint, format_kernel
from adcc.ir.simplify import simplify
from adcc.ir.types import F32, F64, I32
from adcc.ir.verify import InvalidIR, verify
from tests.interpreter import interpret


def collatz(limit=1):
    b, start, result = Builder(), Value(I32, "start"), scratch("steps", I32)
    n, steps, unused = b.variable(start, "n"), b.variable(const(0), "steps"), b.variable(const(1), "unused")

    def trip(_):
        value = b.read(n)
        b.branch(
            b.op("eq", b.op("mod", value, 2), 0),
            lambda: b.write(n, b.op("floordiv", value, 2)),
            lambda: b.write(n, b.op("add", b.op("mul", value, 3), 1)),
        )
        b.write(steps, b.op("add", b.read(steps), 1))
        b.write(unused, b.op("mul", b.read(unused), value))
        return b.op("gt", b.read(n), limit)

    b.repeat(b.op("gt", start, limit), trip)
    b.store(result, (), b.read(steps))
    return Kernel("collatz", (start,), (result,), (b.finish(),), results=(result,))


@pytest.mark.parametrize(("start", "steps"), [(1, 0), (6, 8), (27, 111)])
def test_variables_become_carried_and_merged_values(start, steps):
    assert interpret(verify(collatz()), {}, [start]) == [steps]


def test_simplification_drops_a_carried_value_that_only_feeds_itself():
    kernel = collatz()
    lean = Kernel("collatz", kernel.params, kernel.buffers, (simplify(kernel.stages[0]),), results=kernel.results)
    assert "unused" in format_kernel(kernel)
    assert "unused" not in format_kernel(verify(lean))
    assert interpret(lean, {}, [27]) == [111]


def test_equal_expressions_are_shared_only_while_in_scope():
    b, x, inner = Builder(), Value(F64), []
    assert b.op("sin", x) is b.op("sin", x)
    b.branch(b.op("gt", x, 0), lambda: inner.append(b.op("cos", x)))
    assert b.op("cos", x) is not inner[0]


def test_constants_fold_in_their_own_type():
    b = Builder()
    assert b.op("add", const(2**31 - 1), 1).value == -(2**31)
    assert b.op("add", const(0.1, F32), 0.2).value == float(np.float32(0.1) + np.float32(0.2))
    assert b.op("mul", Value(F64), 0).stmt.op == "mul"  # the other factor may be infinite


def test_the_fingerprint_follows_the_code_and_nothing_else():
    assert fingerprint(collatz()) == fingerprint(collatz())
    assert fingerprint(collatz()) != fingerprint(collatz(limit=2))


def test_the_fingerprint_tells_apart_files_of_one_relative_path(tmp_path, monkeypatch):
    found = set()
    for folder in (tmp_path / "a", tmp_path / "b"):
        folder.mkdir()
        monkeypatch.chdir(folder)
        found.add(fingerprint(replace(collatz(), span=Span(str(folder / "k.py"), 1))))
    assert len(found) == 2


def test_the_verifier_refuses_an_attribute_of_the_wrong_type():
    cell = scratch("cell", F32)
    update = Stmt("accumulate", (const(1, F32),), buffer=cell, attr=Operator.ADD)
    kernel = verify(Kernel("k", (), (cell,), (Block(stmts=[update]),)))
    update.attr = "add"
    with pytest.raises(InvalidIR, match="ill typed"):
        verify(kernel)


def test_the_verifier_refuses_mixed_types_and_values_out_of_scope():
    x, y = Value(F32), Value(F64)
    mixed = Block(stmts=[Stmt("add", (x, y), (Value(F64),))])
    with pytest.raises(InvalidIR, match="ill typed"):
        verify(Kernel("k", (x, y), (), (mixed,)))
    with pytest.raises(InvalidIR, match="outside its scope"):
        verify(Kernel("k", (x,), (), (mixed,)))
