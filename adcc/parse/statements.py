"""Translates statements, other than loops.

A jump (`break`, `continue`, `return`) clears the `running` flag of each region that it leaves. What follows a
possible jump goes on the other side of the `if` that jumps, or else under a test of the flag.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import Any, NamedTuple

from adcc.ir.builder import Variable
from adcc.ir.nodes import FALSE, TRUE, Const, Message
from adcc.parse.annotations import conform
from adcc.parse.cells import Cell, LocalList, Outcomes, assign, declare, load, update
from adcc.parse.expressions import Expressions, python
from adcc.parse.memory import Memory
from adcc.parse.source import MISSING, Source
from adcc.parse.text import show, to_template
from adcc.parse.trace import Condition, Trace, error
from adcc.parse.values import describe, leaves

_UPDATES: dict[type, str] = {
    ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.FloorDiv: "floordiv", ast.Mod: "mod",
    ast.Pow: "pow", ast.LShift: "shl", ast.RShift: "shr", ast.BitAnd: "and", ast.BitOr: "or", ast.BitXor: "xor",
}  # fmt: skip


class Region(NamedTuple):
    """A function's body, or one iteration of a loop. `again` says whether the loop goes on."""

    running: Variable
    again: Variable | None = None


def _always_jumps(body: Sequence[ast.stmt]) -> bool:
    last = body[-1] if body else None
    if isinstance(last, ast.If):
        return _always_jumps(last.body) and _always_jumps(last.orelse)
    return isinstance(last, (ast.Break, ast.Continue, ast.Return))


def _has_cells(place: Any) -> bool:
    return any(isinstance(leaf, Cell) for leaf in leaves(place))


class Statements(Expressions):
    def __init__(self, trace: Trace, source: Source) -> None:
        super().__init__(trace, source)
        self.regions = [Region(self.builder.variable(TRUE, "running"))]
        self.returns: Any = MISSING  # the annotation
        self.is_kernel = False
        self._depth = self.builder.depth
        self._outcomes = Outcomes(trace)
        self._result: Any = None
        self._returned_nothing = False

    def run(self, names: dict[str, Any]) -> Any:
        """Translates the function's body, given its parameters, and gives what it returns."""
        if not self.source.is_library:
            self.at(self.source.tree)
            self.trace.note("function", self.source.tree)
        with self.scope() as scope:
            scope.update(names)
            self.statements(self.source.tree.body)
        if not self._outcomes:
            return self._result
        if not self.source.is_library:
            self.builder.span = self.source.definition
        text = f"`{self.source.tree.name}` ended without returning a value"
        returned = self.builder.op("not", self.builder.read(self.regions[0].running))
        self.builder.check(returned, Message("error", "missing-return", text, "add a `return` to every path"))
        return self._outcomes.result()

    def block(self, body: Sequence[ast.stmt]) -> None:
        with self.scope():
            self.statements(body)

    def statements(self, body: Sequence[ast.stmt]) -> None:
        builder, running = self.builder, self.regions[-1].running
        for position, node in enumerate(body, 1):
            self.at(node)
            self.trace.spend()
            if not self.source.is_library:
                self.trace.note("statement", node)
            if not isinstance(node, ast.If):
                getattr(self, "on_" + type(node).__name__, self.unsupported)(node)
            elif self._branch(node, body[position:]):
                return
            if isinstance(node, (ast.Assign, ast.AugAssign, ast.Expr)) or position == len(body):
                continue
            alive = builder.read(running)
            if alive is FALSE:
                return
            if alive is not TRUE:
                rest = body[position:]
                self.trace.branch(alive, lambda rest=rest: self._resume(rest), lambda: builder.write(running, FALSE))  # type: ignore[misc]
                return

    def _resume(self, rest: Sequence[ast.stmt]) -> None:
        self.builder.write(self.regions[-1].running, TRUE)
        self.block(rest)

    def _branch(self, node: ast.If, rest: Sequence[ast.stmt]) -> bool:
        """Translates an `if`, and says whether it took the statements after it into one of its sides."""
        is_static, test = self.is_static(node.test), self.condition(node.test)
        if is_static:
            self.block(node.body if test is TRUE else node.orelse)
            return False
        jumps = [_always_jumps(side) for side in (node.body, node.orelse)]
        absorbs = bool(rest) and not isinstance(test, Const) and jumps[0] != jumps[1]

        def side(body: Sequence[ast.stmt], goes_on: bool) -> None:
            self.block(body)
            if absorbs and goes_on:
                running = self.regions[-1].running
                alive = self.builder.read(running)
                self.builder.branch(alive, lambda: self._resume(rest), lambda: self.builder.write(running, FALSE))

        self.at(node.test)
        if test.stmt and (latest := self.builder.latest) and not self.source.is_library:
            has_else = bool(node.orelse) and not isinstance(node.orelse[0], ast.If)
            self.trace.conditions.append(Condition(latest, test, self.source.span(node.test), has_else))
        self.trace.branch(test, lambda: side(node.body, not jumps[0]), lambda: side(node.orelse, not jumps[1]))
        return absorbs

    def _leave(self, regions: Sequence[Region], *, for_good: bool) -> None:
        for region in regions:
            self.builder.write(region.running, FALSE)
            if for_good and region.again:
                self.builder.write(region.again, FALSE)

    def on_Break(self, node: ast.Break) -> None:
        self._leave(self.regions[-1:], for_good=True)

    def on_Continue(self, node: ast.Continue) -> None:
        self._leave(self.regions[-1:], for_good=False)

    def on_Return(self, node: ast.Return) -> None:
        value = self.value(node.value) if node.value else None
        self.at(node)
        if value is not None:
            value = conform(value, self.returns, exact=self.is_kernel)
            if self.builder.depth == self._depth and not self._outcomes:
                self._result = value
            else:
                self._outcomes.add(value)
        else:
            self._returned_nothing = True
        if self._returned_nothing and self._outcomes:
            raise error("missing-return", "one `return` gives a value and another does not", "return one everywhere")
        self._leave(self.regions, for_good=True)

    def on_Pass(self, node: ast.Pass) -> None:
        pass

    def on_Expr(self, node: ast.Expr) -> None:
        self.place(node.value)

    def on_Assert(self, node: ast.Assert) -> None:
        holds = self.condition(node.test)

        def fail() -> None:
            text = python(show, self.value(node.msg)) if node.msg else f"`{ast.unparse(node.test)}` is false"
            template, values = to_template(self.trace, text)
            self.at(node)
            self.builder.check(holds, Message("error", "assertion", template), values)

        if node.msg is None or isinstance(node.msg, ast.Constant):
            fail()
        else:  # the message may read memory that is valid only when the assertion fails
            self.trace.branch(self.builder.op("not", holds), fail)

    # Assignment

    def on_Assign(self, node: ast.Assign) -> None:
        static, value = self.is_static(node.value), self.value(node.value)
        for target in node.targets:
            self.bind(target, value, static=static)

    def on_AnnAssign(self, node: ast.AnnAssign) -> None:
        annotation = self.value(node.annotation)
        value = self.value(node.value) if node.value else 0
        self.at(node)
        self.bind(node.target, python(conform, value, annotation, exact=True))

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        place, value = self.place(node.target), self.value(node.value)
        self.at(node)
        if isinstance(place, LocalList) and isinstance(node.op, ast.Add) and isinstance(value, list):
            self._list_change(place, "extend")(value)
        elif not _has_cells(place):
            raise self._not_assignable(node.target, place)
        elif isinstance(node.op, ast.MatMult):
            assign(place, self._operate(node.op, load(place), value))
        else:
            update(place, _UPDATES[type(node.op)], value)

    def bind(self, target: ast.expr, value: Any, *, new: bool = False, static: bool = False) -> None:
        if isinstance(target, (ast.Tuple, ast.List)):
            self.at(target)
            for part, item in self._unpack(target.elts, value):
                self.bind(part, item, new=new, static=static)
        elif isinstance(target, ast.Name):
            self._bind_name(target, value, new, static)
        else:
            place = self.place(target)
            self.at(target)
            if not _has_cells(place):
                raise self._not_assignable(target, place)
            assign(place, value)

    def _bind_name(self, target: ast.Name, value: Any, new: bool, static: bool) -> None:
        name, scope = target.id, self.scopes[-1]
        owner = None if new else next((outer for outer in reversed(self.scopes) if name in outer), None)
        if owner is not None:
            self.at(target)
            old = owner[name]
            same_block = owner.nesting == self.trace.nesting
            resized = same_block and isinstance(old, list) and isinstance(value, list) and len(old) != len(value)
            if _has_cells(old) and not resized:
                assign(old, value)
                return
            if not same_block:
                raise self._not_assignable(target, old)
            scope = owner
        if isinstance(value, Memory) and not static:
            self.trace.note("field-alias")
        scope[name] = value if static else declare(self.trace, value, name)

    def _unpack(self, targets: list[ast.expr], value: Any) -> list[tuple[ast.expr, Any]]:
        items = list(self.items(value))
        star = next((k for k, target in enumerate(targets) if isinstance(target, ast.Starred)), None)
        if star is not None and len(items) >= len(targets) - 1:
            end = len(items) - (len(targets) - star - 1)
            items[star:end] = [items[star:end]]
        if len(items) != len(targets):
            message = f"cannot unpack {len(items)} values into {len(targets)} names"
            raise error("shape-mismatch", message, "give one name for each value")
        return [(t.value if isinstance(t, ast.Starred) else t, item) for t, item in zip(targets, items, strict=True)]

    def _not_assignable(self, target: ast.expr, place: Any) -> Exception:
        name = ast.unparse(target)
        if isinstance(place, Memory):
            message = f"`{name}` is {describe(place)}, which cannot be assigned as a whole"
            return error("not-assignable", message, f"assign to an element, as in `{name}[i]` or `{name}[None]`")
        return error(
            "not-assignable",
            f"`{name}` is fixed at compile time, so the running kernel cannot change it",
            "copy it to a new local variable, or keep it in a field",
        )
