"""Restores, for second order, the curvature that a square root hides at zero, as in `exp(-v.norm() ** 2)`.

With r = sqrt(s), a value a + k r + c r^2 has the slope c by s. The chain rule through r cannot give that at r = 0,
where it meets zero times infinity. So this pass follows each root's slope k through the operations after it, and adds
each one's own c s, which is zero but has a derivative, to its result.
"""

from adcc.adjoint.activity import ActivityGraph, Node
from adcc.adjoint.rules import RULES, Chain
from adcc.adjoint.tangent import Tangent
from adcc.ir.builder import Builder
from adcc.ir.effects import WRITES
from adcc.ir.nodes import Block, Buffer, Const, Kernel, Role, Stmt, Value, const
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter, map_stages

_MOST_ROOTS = 8  # followed through one value, which keeps the code linear in the kernel's size


def add_curvature(kernel: Kernel) -> Kernel:
    """For a kernel as the front end made it. One with no such root is returned as it is."""
    flow = ActivityGraph(kernel.stages[0], through=lambda buffer: buffer.role is Role.SCRATCH)
    active = flow.varied(lambda buffer: True) & flow.useful(lambda buffer: True)  # a tape may follow any of them
    if not any(_may_be_zero_root(stmt) and stmt.result in active for stmt in kernel.walk()):
        return kernel
    return map_stages(kernel, lambda stage: prune(_Curver(active).run(stage)))


def _may_be_zero_root(stmt: Stmt) -> bool:
    if stmt.op != "sqrt":
        return False
    square = stmt.args[0].stmt
    terms = square.args if square is not None and square.op == "add" else ()
    return not any(isinstance(term, Const) and term.value > 0 for term in terms)


class _Curver(Rewriter):
    enters_rules = False

    def __init__(self, active: set[Node]) -> None:
        super().__init__()
        self.active = active
        self.slopes: dict[Value, dict[Value, Value]] = {}  # of a value, by the root of each square
        self.loads: dict[tuple[Buffer, tuple[Value, ...]], Value] = {}  # shared, so that equal roots are one root

    def block(self, block: Block) -> None:
        self.loads.clear()
        super().block(block)
        self.loads.clear()

    def stmt(self, stmt: Stmt) -> None:
        super().stmt(stmt)
        if stmt.op == "load":
            self.copies[stmt.result] = self.loads.setdefault((stmt.target, self.all(stmt.args)), self[stmt.result])
        elif stmt.op in WRITES:
            self.loads = {key: value for key, value in self.loads.items() if key[0] is not stmt.buffer}
        if stmt.op not in RULES or stmt.result not in self.active:
            return
        b, result = self.b, stmt.result
        squares = list(dict.fromkeys(square for arg in stmt.args for square in self.slopes.get(arg, ())))
        slopes = self.slopes[result] = {}
        for square in squares[-_MOST_ROOTS:]:
            slopes[square], bend = self.derivatives(stmt, square)
            if bend is not None:
                term = b.op("scale", b.cast(square, result.dtype), b.op("detach", b.op("mul", bend, 0.5)))
                self.copies[result] = b.op("add", self[result], b.op("select", b.op("eq", square, 0), term, 0))
        if _may_be_zero_root(stmt):
            slopes[self[stmt.args[0]]] = const(1, result.dtype)

    def derivatives(self, stmt: Stmt, square: Value) -> tuple[Value, Value | None]:
        """The operation's first and second derivative along its operands' slopes. None stands for zero."""
        own, dtype = Builder(), stmt.result.dtype
        own.span = stmt.span
        args = tuple([arg if isinstance(arg, Const) else Value(arg.dtype) for arg in stmt.args])
        out, copies = own.pure(stmt.op, args, dtype), dict(zip(args, self.all(stmt.args), strict=True))
        dots, parts = {}, []
        for original, arg, rule in zip(stmt.args, args, RULES[stmt.op], strict=True):
            if rule and square in self.slopes.get(original, ()):
                held = Value(arg.dtype)
                dots[arg] = copies[held] = self.slopes[original][square]
                parts.append(own.cast(rule(Chain(own, args, out, held, forward=False)), dtype))
        slope, block = own.reduce("add", parts, const(0, dtype)), own.finish()
        tangent = Tangent(ActivityGraph(block).downstream(dots), lambda buffer: False, self.b, copies)
        tangent.dots |= dots
        tangent.block(block)
        return tangent[slope], tangent.dots.get(slope)
