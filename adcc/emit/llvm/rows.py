"""Gathers of neighbouring elements, such as `rows[p, 0]` to `rows[p, 3]`: a load for each lane and a transposition."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from adcc.emit.llvm.text import Function, Term, sequence
from adcc.ir.affine import Affine, Forms
from adcc.ir.effects import WRITES
from adcc.ir.nodes import Block, Buffer, Stmt
from adcc.ir.types import I32
from adcc.offload.uniformity import Uniformity
from adcc.offload.vectorise import element_strides, memory_stride

_BITS = 128  # shuffles within so many are the cheapest
_Row = tuple[Buffer, tuple[Affine, ...]]


def neighbouring_gathers(block: Block, uniformity: Uniformity, width: int) -> Iterator[list[Stmt]]:
    """Each in the order of its elements. All its loads may be made where the earliest stands."""
    form, rows = Forms(), defaultdict[_Row, dict[int, Stmt]](dict)

    def close(row: _Row) -> Iterator[list[Stmt]]:
        loads, count = rows.pop(row), _BITS // row[0].dtype.bits
        for first in sorted(loads) if count <= width else ():
            if all(first + k in loads for k in range(count)):
                yield [loads.pop(first + k) for k in range(count)]

    for stmt in block.stmts:
        if (axis := _row_axis(stmt, uniformity)) is not None:
            forms = [form(index) for index in stmt.indices]
            column, forms[axis] = forms[axis].constant, forms[axis] - forms[axis].constant
            rows[stmt.target, tuple(forms)].setdefault(column, stmt)
        elif stmt.blocks or stmt.op == "check" or stmt.op in WRITES:
            # A later load may rely on a check, or see a write.
            for row in [row for row in rows if stmt.op not in WRITES or stmt.buffer is row[0]]:
                yield from close(row)
        for inner in stmt.blocks:
            yield from neighbouring_gathers(inner, uniformity, width)
    for row in list(rows):
        yield from close(row)


def _row_axis(stmt: Stmt, uniformity: Uniformity) -> int | None:
    if stmt.op != "load" or stmt.target.dtype.bits < 32 or memory_stride(stmt, uniformity, usual=True) in range(5):
        return None
    return next((axis for axis, step in reversed(list(enumerate(element_strides(stmt.target)))) if step == 1), None)


def transposed(f: Function, rows: Sequence[Term]) -> list[Term]:
    """From a short vector for each lane, a whole vector for each position in those."""
    count = rows[0].width

    def shuffle(a: Term, b: Term, positions: Sequence[int]) -> Term:
        return Term(f.pure(f"shufflevector {a}, {b}, {sequence(positions, I32)}"), a.dtype, len(positions))

    def joined(parts: Sequence[Term]) -> Term:
        while len(parts) > 1:
            parts = [shuffle(a, b, range(2 * a.width)) for a, b in zip(parts[::2], parts[1::2], strict=True)]
        return parts[0]

    def zipped(a: Term, b: Term, half: int) -> Term:
        starts = (block + half * count // 2 for block in range(0, a.width, count))
        return shuffle(a, b, [start + k + side for start in starts for k in range(count // 2) for side in (0, a.width)])

    vectors = [joined(rows[k::count]) for k in range(count)]
    for _ in range(count.bit_length() - 1):
        vectors = [zipped(vectors[k], vectors[k + count // 2], half) for k in range(count // 2) for half in (0, 1)]
    return vectors
