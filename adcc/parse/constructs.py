"""How a kernel was written, where its IR no longer shows that. Only the checker reads it."""

import ast
from dataclasses import dataclass
from typing import NamedTuple

from adcc.ir.diagnostics import Span
from adcc.ir.nodes import Kernel, Value


class Construct(NamedTuple):
    """Something that the translation met. It `is_outermost` if no run-time branch or loop encloses it.

    A "function" or a "statement" has its `node`. A call of one of the language's functions is named as in "tan()".
    """

    kind: str
    span: Span | None
    is_outermost: bool
    node: ast.AST | None = None
    value: Value | None = None


@dataclass(frozen=True, eq=False, kw_only=True)
class ParsedKernel(Kernel):
    """Copies that passes make keep the `constructs`, whose values are those of the `original`."""

    constructs: tuple[Construct, ...]
    original: Kernel
