"""Finds in a file's text the names, options and calls that work only in adcc, whether or not those lines run."""

import ast
from collections.abc import Iterator

from adcc.check.portability.rules import Problem
from adcc.check.portability.written import called_name, span_of
from adcc.parse.source import syntax_tree

_BY_A_TAPE = "launch the kernels under `ti.ad.Tape` or `ti.ad.FwdMode`, and read the fields' derivatives"
_BY_DIFFERENCES = "Taichi has no second derivatives: take differences of the gradient"
_NAMES = {
    "to_torch": "write a `torch.autograd.Function` whose backward pass calls each kernel's `grad`",
    "to_jax": "write a `jax.custom_vjp` whose callbacks launch the kernels and their `grad`",
    "gradcheck": "pass `grad_check=[...]` to `ti.ad.Tape`",
    "Tape": "write `ti.ad.Tape`",
    "classkernel": "write `ti.kernel`",
    "classfunc": "write `ti.func`",
    **dict.fromkeys(("gather_nd", "scatter_nd"), "write a kernel that loops over the indices"),
    **dict.fromkeys(("ad.jvp", "ad.vjp", "ad.jacobian"), _BY_A_TAPE),
    **dict.fromkeys(("ad.hvp", "ad.hessian"), _BY_DIFFERENCES),
}
_OPTIONS = """
    auto_mesh_local bounds constant_folding deterministic dynamic_index excepthook external_optimization_level packed
    validate_autodiff
"""
_KEYWORDS = {
    ("ad.Tape", "memory_limit"): "remove it, and checkpoint by hand with `ti.ad.grad_replaced`",
    ("ad.Tape", "parameters"): "keep the parameters in fields, or wrap the kernels in a `torch.autograd.Function`",
    ("init", "default_ad_stack_size"): "pass `ad_stack_size`",
    **{("init", option): "remove it" for option in _OPTIONS.split()},
}


def names_in(file: str) -> Iterator[Problem]:
    tree = syntax_tree(file)
    imported = _imports(tree)

    def public(node: ast.AST) -> str:
        """The name without the package's, or nothing."""
        first, dot, rest = ast.unparse(node).partition(".")
        return (imported[first] + dot + rest).partition(".")[2] if first in imported else ""

    yield from _dropped_results(tree, file)
    for node in ast.walk(tree):
        if isinstance(node, ast.Name | ast.Attribute) and (name := public(node)) in _NAMES:
            yield Problem("adcc-name", span_of(node, file), None, {"name": f"ti.{name}", "remedy": _NAMES[name]})
        elif isinstance(node, ast.Call):
            for keyword in node.keywords:
                if remedy := _KEYWORDS.get((name := public(node.func), keyword.arg or "")):
                    words = {"name": f"ti.{name}({keyword.arg}=...)", "remedy": remedy}
                    yield Problem("adcc-name", span_of(keyword, file), None, {**words})
        elif isinstance(node, ast.With) and any(called_name(item.context_expr) == "Tape" for item in node.items):
            for call in _calls_under(node, tree):
                if public(call.func) == "ad.clear_all_gradients":
                    yield Problem("cleared-gradients", span_of(call, file))


def _dropped_results(tree: ast.Module, file: str) -> Iterator[Problem]:
    """Calls whose value is used, of functions whose decorator in Taichi gives none."""
    nodes = list(ast.walk(tree))
    decorated = {
        node.name
        for node in nodes
        if isinstance(node, ast.FunctionDef)
        and any(ast.unparse(line).endswith(("ad.no_grad", "ad.grad_replaced")) for line in node.decorator_list)
        and any(isinstance(part, ast.Return) and part.value for part in ast.walk(node))
    }
    unused = {node.value for node in nodes if isinstance(node, ast.Expr)}
    for node in nodes:
        if isinstance(node, ast.Call) and called_name(node) in decorated and node not in unused:
            yield Problem("dropped-result", span_of(node, file), None, {"name": called_name(node)})


def _calls_under(block: ast.With, tree: ast.Module) -> Iterator[ast.Call]:
    """Those in the block, and in the file's plain functions that it calls by name."""
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef) and not node.decorator_list}
    pending: list[ast.AST] = [*block.body]
    while pending:
        for call in (node for node in ast.walk(pending.pop()) if isinstance(node, ast.Call)):
            yield call
            if (name := ast.unparse(call.func)) in functions:
                pending.append(functions.pop(name))


def _imports(tree: ast.Module) -> dict[str, str]:
    """The full name of all that the file imports from the package, under either of its names."""
    found: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            found |= {alias.asname or alias.name: alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            found |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
    return {name: full for name, full in found.items() if full.partition(".")[0] in ("taichi", "adcc")}
