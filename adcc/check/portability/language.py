"""The parts of adcc's language that Taichi does not compile, in any kernel."""

import ast
from collections.abc import Iterator

from adcc.check.portability.rules import RULES, Problem
from adcc.check.portability.written import called_name, constructs, is_static, is_unrolled, span_of, statements
from adcc.parse.constructs import Construct
from adcc.runtime.program import Program

_OPERATORS: dict[type, str] = {ast.Is: "is", ast.IsNot: "is not", ast.In: "in", ast.NotIn: "not in"}
_ONLY_IN_GRADIENTS = ("real-func", "struct-argument")

_Found = Iterator[tuple[str, ast.stmt | ast.expr, str]]  # the rule, the place, and the name for its message


def extensions(program: Program) -> Iterator[Problem]:
    met, kernel = constructs(program), program.kernel.name
    nested = _nested_loops(program)
    for construct in met:
        if construct.kind in RULES and construct.kind not in _ONLY_IN_GRADIENTS:
            yield Problem(construct.kind, construct.span, kernel)
        elif construct.kind == "field-loop" and construct.span and construct.span.line in nested:
            yield Problem("nested-field-loop", construct.span, kernel)
    own = next((construct.node for construct in met if construct.kind == "function"), None)
    if isinstance(own, ast.FunctionDef) and own.args.defaults:
        yield Problem("default-argument", program.kernel.span, kernel)
    for construct, path in statements(program):
        assert construct.span is not None and isinstance(construct.node, ast.stmt)
        found = [*_control(construct, path), *_expressions(construct.node)]
        found += _in_kernel(construct.node, own) if isinstance(own, ast.FunctionDef) and path[0] is own else ()
        for rule, node, name in found:
            yield Problem(rule, span_of(node, construct.span.file), kernel, {"name": name})


def _nested_loops(program: Program) -> set[int]:
    """The lines of those that are still inside a loop or a branch once constant conditions are decided."""
    tops = program.kernel.stages[0].stmts
    inner = ((top, stmt) for top in tops for block in top.blocks for stmt in block.walk())
    return {stmt.span.line for top, stmt in inner if stmt.op == "for" and stmt.span and stmt.span != top.span}


def _control(construct: Construct, path: tuple[ast.AST, ...]) -> _Found:
    node, (function, *around) = construct.node, path
    if isinstance(node, ast.Return) and not all(map(is_unrolled, around)) and not _is_real_func(function):
        yield "early-return", node, ""
    elif isinstance(node, ast.Break | ast.Continue):
        if is_unrolled(loop_around(path)) and isinstance(path[-1], ast.If):
            yield "unrolled-jump", node, type(node).__name__.lower()
    elif isinstance(node, ast.For) and not is_unrolled(node):
        called = called_name(node.iter)
        if called == "reversed" or (called == "range" and len(node.iter.args) == 3):  # type: ignore[attr-defined]
            yield "range-form", node.iter, ""
        taken = {name for outer in around if isinstance(outer, ast.For) for name in _names(outer.target)}
        yield from (("reused-index", node.target, name) for name in _names(node.target) if name in taken)
        yield from (
            ("assigned-index", target, target.id) for target in _assigned(node) if target.id in _names(node.target)
        )
        if construct.is_outermost and not _follows_loop_config(node, path[-1]):
            yield from (("outermost-break", jump, "") for jump in _breaks(node.body))


def loop_around(path: tuple[ast.AST, ...]) -> ast.AST:
    return next(node for node in reversed(path) if isinstance(node, ast.For | ast.While))


def _names(target: ast.expr) -> list[str]:
    return [node.id for node in ast.walk(target) if isinstance(node, ast.Name)]


def _breaks(body: list[ast.stmt]) -> Iterator[ast.Break]:
    for node in body:
        if isinstance(node, ast.Break):
            yield node
        elif isinstance(node, ast.If) and not is_static(node.test):
            yield from _breaks([*node.body, *node.orelse])


def _follows_loop_config(loop: ast.For, parent: ast.AST) -> bool:
    return any(called_name(node) == "loop_config" and node.lineno < loop.lineno for node in ast.walk(parent))  # type: ignore[attr-defined]


def _is_real_func(function: ast.AST) -> bool:
    return any(ast.unparse(line).endswith("real_func") for line in getattr(function, "decorator_list", ()))


def _expressions(node: ast.AST, *, in_static: bool = False) -> _Found:
    """Within one statement, less the statements inside it."""
    if isinstance(node, ast.GeneratorExp):
        yield "generator", node, ""
    elif isinstance(node, ast.Compare) and not in_static:
        yield from (("python-operator", node, _OPERATORS[type(op)]) for op in node.ops if type(op) in _OPERATORS)
    elif isinstance(node, ast.Call) and is_static(node):
        yield from (("static-iterator", arg, "") for arg in node.args if called_name(arg) == "reversed")
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, ast.stmt):
            is_constant = called_name(node).startswith("static") or isinstance(node, ast.comprehension)
            yield from _expressions(child, in_static=in_static or is_constant)


def _in_kernel(node: ast.stmt, kernel: ast.FunctionDef) -> _Found:
    if isinstance(node, ast.Return) and node.value and not kernel.returns:
        yield "unannotated-return", node, ""
    parameters = [parameter.arg for parameter in kernel.args.args]
    if isinstance(node, ast.Assign | ast.AugAssign):
        yield from (("assigned-argument", target, target.id) for target in _assigned(node) if target.id in parameters)


def _assigned(node: ast.stmt) -> Iterator[ast.Name]:
    """In the statement and those inside it."""
    for part in ast.walk(node):
        targets = (
            part.targets if isinstance(part, ast.Assign) else [part.target] if isinstance(part, ast.AugAssign) else []
        )
        yield from (target for target in targets if isinstance(target, ast.Name))
