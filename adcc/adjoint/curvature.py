"""Restores, for second order, the curvature that a square root hides at zero, as in `exp(-v.norm() ** 2)`.

With r = sqrt(s), the adjoint of s is r.grad / 2r, which is 0 / 0 there. By l'Hopital's rule it is the quotient of their
tangents, wherever r went in between: through branches, loops, fields or other kernels. That needs r to have a tangent,
although s has none at its minimum. So this pass adds to each root a zero that rises at the root's one-sided slope.
"""

from collections.abc import Sequence

import numpy as np

from adcc.adjoint.activity import ActivityGraph, Node
from adcc.ir.builder import Builder
from adcc.ir.nodes import Const, Kernel, Role, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, map_stages
from adcc.ir.spectrum import Limit, Rising
from adcc.ir.types import F32, DType


def add_curvature(kernel: Kernel) -> Kernel:
    """For a kernel as the front end made it. One with no such root is returned as it is."""
    flow = ActivityGraph(kernel.stages[0], through=lambda buffer: buffer.role is Role.SCRATCH)
    active = flow.varied(lambda buffer: True) & flow.useful(lambda buffer: True)  # a tape may follow any of them
    if not any(_may_be_zero_root(stmt) and stmt.result in active for stmt in kernel.walk()):
        return kernel
    return map_stages(kernel, lambda stage: prune(_Curver(active).run(stage)))


def adjoint_of_square(b: Builder, rising: Value, bar: Value) -> Value:
    """What a `Rising` zero with this adjoint passes to the square."""
    nudge = _nudge(rising.dtype)

    def quotient(_: Sequence[Value], dots: Sequence[Value]) -> list[Value]:
        rate = b.op("div", dots[0], dots[1])
        # What is out of all proportion to a nudge did not come from it.
        is_foreign = b.op("and", b.op("eq", dots[1], nudge), b.op("not", b.op("le", b.op("abs", rate), nudge**-0.5)))
        return [b.op("select", b.op("or", b.op("eq", dots[1], 0), is_foreign), 0, b.op("mul", rate, 0.5))]

    return b.custom([const(0, rising.dtype)], [bar, rising], quotient, Limit())[0]


def _nudge(dtype: DType) -> float:
    """Stands in for a slope that is out of sight. The quotient is the same for any, and no sum notices this one."""
    return 2.0 ** (np.finfo(dtype.numpy).minexp * 5 // 8)


def _may_be_zero_root(stmt: Stmt) -> bool:
    if stmt.op != "sqrt":
        return False
    square = stmt.args[0].stmt
    if square is not None and square.op == "max" and isinstance(square.args[1], Const):
        return square.args[1].value < 0  # otherwise the constant wins at zero, and no derivative passes
    terms = square.args if square is not None and square.op == "add" else ()
    return not any(isinstance(term, Const) and term.value > 0 for term in terms)


def _factors(square: Value) -> list[Value]:
    """The operands, two by two, of the products that the value is the sum of."""
    pending, seen, factors = [square], set[Stmt](), list[Value]()
    while pending:
        stmt = pending.pop().stmt
        if stmt is not None and stmt not in seen and stmt.op in ("add", "mul"):
            seen.add(stmt)
            (pending if stmt.op == "add" else factors).extend(stmt.args)
    return factors


class _Curver(Rewriter):
    enters_rules = False

    def __init__(self, active: set[Node]) -> None:
        super().__init__()
        self.active = active

    def stmt(self, stmt: Stmt) -> None:
        super().stmt(stmt)
        if not (_may_be_zero_root(stmt) and stmt.result in self.active):
            return
        b, root = self.b, self[stmt.result]
        dtype = root.dtype if root.dtype.bits >= 32 else F32  # a narrower type has no room for the nudge
        inputs = [b.cast(value, dtype) for value in self.all([stmt.args[0], *_factors(stmt.args[0])])]

        def slope(_: Sequence[Value], dots: Sequence[Value]) -> list[Value]:
            terms = [b.op("abs", b.op("mul", *pair)) for pair in zip(dots[1::2], dots[2::2], strict=True)]
            length = b.op("max", b.op("sqrt", b.reduce("add", terms, const(0, dtype))), _nudge(dtype))
            return [b.op("select", b.op("eq", inputs[0], 0), length, 0)]

        (rising,) = b.custom([const(0, dtype)], inputs, slope, Rising())
        self.copies[stmt.result] = b.op("add", root, b.cast(rising, root.dtype))
