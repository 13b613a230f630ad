"""What Taichi compiles, but refuses to differentiate. It looks at the whole kernel, whatever has a gradient."""

import ast
from collections.abc import Iterator

from adcc.check.portability.language import loop_around
from adcc.check.portability.loops import Loops
from adcc.check.portability.rules import Problem
from adcc.check.portability.written import called_name, constructs, is_static, is_unrolled, original, statements
from adcc.ir.diagnostics import Span
from adcc.ir.nodes import Const, Role
from adcc.ir.ops import OPS
from adcc.ir.prune import prune
from adcc.ir.rewrite import Rewriter
from adcc.runtime.program import Program

_ELSEWHERE = "compute it in a kernel under `@ti.ad.no_grad`, and keep the result in a field"
_DRAW_FIRST = "draw the numbers into a field before the tape"
_BY_HAND = "put it in a kernel of its own, and write that kernel's gradient with `ti.ad.grad_replaced`"
_OPERATIONS = {
    "tan": "write `ti.sin(x) / ti.cos(x)`",
    "round": "write `ti.floor(x + 0.5)`",
    "invert": "write `not x`, or `-1 - x` for an integer",
    "atomic_mul": "store the product in another field",
    "isnan": _ELSEWHERE,
    "isinf": _ELSEWHERE,
    **dict.fromkeys(("random", "randn"), _DRAW_FIRST),
    **dict.fromkeys(("bit_cast", "popcnt", "clz", "frexp"), _ELSEWHERE),
}
_ITERATIVE_AT_3X3 = ("svd", "polar_decompose", "sym_eig")


def in_either_mode(program: Program) -> Iterator[Problem]:
    kernel = program.kernel.name
    for construct, path in statements(program):
        if isinstance(construct.node, ast.While):
            yield Problem("while", construct.span, kernel)
        elif isinstance(construct.node, ast.Break | ast.Continue) and not is_unrolled(loop_around(path)):
            yield Problem("jump", construct.span, kernel, {"name": type(construct.node).__name__.lower()})
    yield from (Problem(met.kind, met.span, kernel) for met in constructs(program) if met.kind == "real-func")
    yield from _operations(program)


def in_reverse_mode(program: Program) -> Iterator[Problem]:
    yield from (refused := [*in_either_mode(program), *_mixed(program), *_picked_components(program)])
    for loop in Loops(program).with_unreachable_bounds() if not refused else ():
        yield Problem("inner-bound", loop.span, program.kernel.name)


def _operations(program: Program) -> Iterator[Problem]:
    """Taichi too folds constants and drops what is unused, before it differentiates."""
    kernel, live = program.kernel.name, list(prune(Rewriter().run(original(program).stages[0])).walk())
    spans, loops = {stmt.span for stmt in live}, {stmt.span for stmt in live if stmt.op == "for"}
    shared = {stmt.span for stmt in live if stmt.op == "accumulate"}
    for met in constructs(program):
        name = met.kind.removesuffix("()")
        if name in _OPERATIONS and met.span in (shared if name == "atomic_mul" else spans):
            words = {"name": "`~`" if name == "invert" else f"`{name}`", "remedy": _OPERATIONS[name]}
            yield Problem("operation", met.span, kernel, {**words})
        elif name in _ITERATIVE_AT_3X3 and met.span in loops:
            yield Problem("operation", met.span, kernel, {"name": f"`{name}` of a 3x3 matrix", "remedy": _BY_HAND})
    operands = {arg for stmt in live if stmt.op in OPS for arg in stmt.args}
    for stmt in live:
        is_used = stmt.op == "accumulate" and not operands.isdisjoint(stmt.results)
        if is_used and stmt.target.needs_grad and stmt.target.role is not Role.SCRATCH:
            yield Problem("old-value", stmt.span, kernel, {"name": stmt.target.name})


def _mixed(program: Program) -> Iterator[Problem]:
    """Inlined functions and `ti.static` blocks add to the top level of the kernel that they are in."""
    kernel, outermost = program.kernel.name, [met for met in constructs(program) if met.is_outermost]
    loops = [met.span for met in outermost if met.kind == "statement" and _is_loop(met.node)]
    filled = {stmt.span for stmt in original(program).stages[0].stmts if stmt.op == "parallel"}
    loops += [met.span for met in outermost if met.kind == "fill()" and met.span in filled]
    if not loops:
        return
    own = next((met.node for met in outermost if met.kind == "function"), None)
    returns = [node for node in ast.walk(own) if isinstance(node, ast.Return) and node.value] if own else []
    others: list[Span | None] = []
    for met in outermost:
        if met.kind == "struct-argument":
            yield Problem(met.kind, met.span, kernel)
        elif met.kind == "copied-argument" or (met.kind == "statement" and (_acts(met.node) or met.node in returns)):
            others.append(met.span)
    yield from (Problem("mixed", span, kernel, related=("a loop is here", loops[0])) for span in others)


def _picked_components(program: Program) -> Iterator[Problem]:
    """A local vector that is read by a run-time index may be assigned only by constant ones, and only before."""
    picks = {
        met.node for met in constructs(program) if met.kind == "component-index" and not isinstance(met.value, Const)
    }
    reads: dict[tuple[ast.AST, str], int] = {}  # the first line, by function and vector
    writes = []
    for met, (function, *_) in statements(program) if picks else ():
        for node in ast.walk(met.node) if met.node else ():
            if not isinstance(node, ast.Subscript):
                continue
            vector, is_written = (function, ast.unparse(node.value)), isinstance(node.ctx, ast.Store)
            if node in picks and (not is_written or (isinstance(met.node, ast.AugAssign) and node is met.node.target)):
                reads.setdefault(vector, node.lineno)
            if is_written and isinstance(met.node, ast.Assign | ast.AugAssign):
                writes.append((vector, node, met.span))
    for vector, node, span in writes:
        if vector in reads and (node in picks or node.lineno >= reads[vector]):
            yield Problem("picked-component", span, program.kernel.name, {"name": vector[1]})


def _is_loop(node: ast.AST | None) -> bool:
    return isinstance(node, ast.For) and not is_unrolled(node)


def _acts(node: ast.AST | None) -> bool:
    """Whether the statement leaves something of itself in the compiled kernel."""
    if isinstance(node, ast.Assign | ast.If):
        return not is_static(node.value if isinstance(node, ast.Assign) else node.test)
    if isinstance(node, ast.Expr):
        return called_name(node.value) == "print" or called_name(node.value).startswith("atomic_")
    return isinstance(node, ast.AugAssign | ast.AnnAssign | ast.While | ast.Assert)
