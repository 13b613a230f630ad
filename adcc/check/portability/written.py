"""A program's kernel as the user wrote it, whatever a tape has made of it since."""

import ast
from collections.abc import Iterator

from adcc.ir.diagnostics import Span
from adcc.ir.nodes import Kernel
from adcc.parse.constructs import Construct, ParsedKernel
from adcc.runtime.program import Program


def original(program: Program) -> Kernel:
    kernel = program.kernel
    return kernel.original if isinstance(kernel, ParsedKernel) else kernel


def constructs(program: Program) -> tuple[Construct, ...]:
    """Empty for a kernel that adcc built, such as that of `copy_from`."""
    return program.kernel.constructs if isinstance(program.kernel, ParsedKernel) else ()


def is_under_no_grad(program: Program) -> bool:
    """A tape rewrites a kernel for that, and otherwise only to give it more arrays."""
    kernel = program.kernel
    if not isinstance(kernel, ParsedKernel):
        return any(stmt.op == "detach" for stmt in kernel.walk())
    return kernel.stages is not kernel.original.stages and kernel.buffers == kernel.original.buffers


def statements(program: Program) -> Iterator[tuple[Construct, tuple[ast.AST, ...]]]:
    """Those that were compiled, each with the function and then the run-time branches and all loops around it."""
    met = constructs(program)
    paths: dict[ast.AST | None, tuple[ast.AST, ...]] = {}

    def visit(node: ast.AST, path: tuple[ast.AST, ...]) -> None:
        paths[node] = path
        inner = path if isinstance(node, ast.If) and is_static(node.test) else (*path, node)
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.stmt):
                visit(child, inner)

    for function in {construct.node for construct in met if construct.kind == "function" and construct.node}:
        visit(function, ())
    return ((construct, paths[construct.node]) for construct in met if construct.kind == "statement")


def called_name(node: ast.AST | None) -> str:
    """The last part of the name that is called, or nothing if this is not a call."""
    return ast.unparse(node.func).rpartition(".")[2] if isinstance(node, ast.Call) else ""


def is_static(node: ast.AST) -> bool:
    return called_name(node) == "static"


def is_unrolled(node: ast.AST) -> bool:
    return isinstance(node, ast.For) and is_static(node.iter)


def span_of(node: ast.stmt | ast.expr | ast.keyword, file: str) -> Span:
    end = node.end_col_offset if node.end_lineno == node.lineno else None
    return Span(file, node.lineno, node.col_offset, end) if end else Span(file, node.lineno)
