"""Evaluates expressions: in Python where they are constant, and into IR where they are not."""

from __future__ import annotations

import ast
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sized
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from adcc.ir.diagnostics import AdccError
from adcc.ir.nodes import Const, Value, const
from adcc.ir.types import DType
from adcc.parse.captures import Captures, Read, constants
from adcc.parse.cells import LocalList, Outcomes, declare, load, pick
from adcc.parse.memory import Memory, element_at
from adcc.parse.snapshots import has_attributes
from adcc.parse.source import MISSING, Source, bind_arguments
from adcc.parse.text import percent_format, show
from adcc.parse.trace import MAX_STEPS, Trace, error, is_internal, suggest
from adcc.parse.values import (
    Late,
    Operand,
    Scalar,
    Tensor,
    apply,
    convert,
    describe,
    is_run_time,
    known,
    leaves,
    members_of,
    not_a_number,
    to_condition,
)

_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv, ast.Mod: operator.mod, ast.Pow: operator.pow, ast.MatMult: operator.matmul,
    ast.LShift: operator.lshift, ast.RShift: operator.rshift,
    ast.BitAnd: operator.and_, ast.BitOr: operator.or_, ast.BitXor: operator.xor,
    ast.USub: operator.neg, ast.UAdd: operator.pos, ast.Invert: operator.invert,
    ast.Lt: operator.lt, ast.LtE: operator.le, ast.Gt: operator.gt, ast.GtE: operator.ge,
    ast.Eq: operator.eq, ast.NotEq: operator.ne, ast.Is: operator.is_, ast.IsNot: operator.is_not,
}  # fmt: skip
_UNSUPPORTED = {
    "FunctionDef": "a nested `def`", "ClassDef": "a class definition", "Set": "a set",
    "SetComp": "a set", "ImportFrom": "`import`", "Delete": "`del`", "YieldFrom": "`yield`", "TryStar": "`try`",
}  # fmt: skip
_LIST_CHANGES = frozenset({"append", "extend", "insert", "pop", "remove", "clear", "reverse", "sort"})
_HAVE_SIGNATURES = (FunctionType, MethodType, functools.partial)
_INQUIRIES = (len, isinstance, hasattr, getattr)
_LARGEST_TABLE = 1024
_LARGEST_EXPONENT = 4096


def python(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls Python at compile time. What it raises becomes an error at the line being translated."""
    try:
        return function(*args, **kwargs)
    except (AdccError, RecursionError, Warning):
        raise
    except Exception as failure:
        message = f"{type(failure).__name__} while compiling: {failure}"
        raise error("python-error", message, "this part runs in Python, at compile time; check its operands") from None


def is_traced(value: Any) -> bool:
    return any(isinstance(leaf, Scalar) for leaf in leaves(value))


def _is_plain_python(callee: Any) -> bool:
    function = callee.func if isinstance(callee, functools.partial) else getattr(callee, "__func__", callee)
    return not (is_internal(type(function).__module__) or is_internal(getattr(function, "__module__", None)))


def _typed(dtype: DType, value: Any) -> Any:
    """`ti.f64(0.1)`: unlike a cast, it does not round a constant to the default type first."""
    if isinstance(value, Late) and dtype.is_float:
        return Scalar(value.as_type(dtype))
    return Scalar(const(value, dtype)) if isinstance(value, (int, float)) else convert(value, dtype)


def _signature_of(header: ast.arguments, defaults: list[Any], named: list[Any]) -> inspect.Signature:
    make, empty = inspect.Parameter, inspect.Parameter.empty
    ordered = [*header.posonlyargs, *header.args]
    pairs = zip(ordered, [*[empty] * (len(ordered) - len(defaults)), *defaults], strict=True)
    parameters = [make(arg.arg, make.POSITIONAL_OR_KEYWORD, default=default) for arg, default in pairs]
    parameters += [make(header.vararg.arg, make.VAR_POSITIONAL)] if header.vararg else []
    for arg, node, default in zip(header.kwonlyargs, header.kw_defaults, named, strict=True):
        parameters.append(make(arg.arg, make.KEYWORD_ONLY, default=default if node else empty))
    return inspect.Signature(parameters + ([make(header.kwarg.arg, make.VAR_KEYWORD)] if header.kwarg else []))


def _refuse_old_spelling(module: ModuleType, name: str) -> None:
    try:
        getattr(module, name)
    except AttributeError as failure:
        if isinstance(failure, AdccError):
            raise error(failure.diagnostic.code, failure.diagnostic.message, failure.diagnostic.help) from None


class Scope(dict[str, Any]):
    nesting: int


class Expressions:
    """One inlined call of a function. `place` gives an expression's cells, if it has any, and `value` reads them."""

    def __init__(self, trace: Trace, source: Source) -> None:
        self.trace = trace
        self.builder = trace.builder
        self.source = source
        self.captures: Captures = trace.captures
        self.scopes: list[Scope] = []
        self.expired: set[str] = set()

    def at(self, node: ast.AST) -> None:
        if not self.source.is_library:
            self.builder.span = self.source.span(node)

    @contextmanager
    def scope(self) -> Iterator[Scope]:
        names = Scope()
        names.nesting = self.trace.nesting
        self.scopes.append(names)
        try:
            yield names
        finally:
            self.expired.update(self.scopes.pop())

    def bind(self, target: ast.expr, value: Any, *, new: bool = False, static: bool = False) -> None:
        """Assigns to a target. `new` names go in the innermost scope; `static` ones name the value, not a copy."""
        raise NotImplementedError

    def value(self, node: ast.expr) -> Any:
        return load(self.place(node))

    def place(self, node: ast.expr) -> Any:
        found = self.reach(node)
        return python(self.captures.take, found) if isinstance(found, Read) else found

    def reach(self, node: ast.expr) -> Any:
        """Like `place`, but leaves a Python container or object as a Read, for a caller that wants only a part."""
        result = getattr(self, "on_" + type(node).__name__, self.unsupported)(node)
        if isinstance(result, Memory) and id(result) not in self.trace.names:
            result._introduce(self.trace, ast.unparse(node))
        return result

    def unsupported(self, node: ast.AST) -> None:
        self.at(node)
        kind = type(node).__name__
        what = _UNSUPPORTED.get(kind, f"`{kind.lower()}`")
        raise error("unsupported", f"{what} cannot be used in a kernel", "move it out to the Python code around it")

    def is_static(self, node: ast.expr) -> bool:
        """Whether this is a call of `ti.static`."""
        if not isinstance(node, ast.Call):
            return False
        root = node.func
        while isinstance(root, ast.Attribute):
            root = root.value
        if not isinstance(root, ast.Name) or any(root.id in scope for scope in self.scopes):
            return False
        return getattr(self.place(node.func), "_is_static", None) is True

    def condition(self, node: ast.expr) -> Value:
        return python(to_condition, self.value(node))

    def items(self, iterable: Any) -> Iterator[Any]:
        """Iterates at compile time."""
        if isinstance(iterable, (Memory, Scalar)) or not (
            isinstance(iterable, Iterable) or hasattr(iterable, "__getitem__")
        ):
            message = f"cannot go through {describe(iterable)} at compile time"
            raise error("not-iterable", message, "use a `range` of constants, a tuple, a list or a vector")
        if isinstance(iterable, Sized) and python(len, iterable) > MAX_STEPS:
            self.trace.spend(MAX_STEPS + 1)
        iterator = python(iter, iterable)
        while (item := python(next, iterator, MISSING)) is not MISSING:
            self.trace.spend()
            yield item

    # Names and their parts

    def on_Constant(self, node: ast.Constant) -> Any:
        return node.value

    def on_Name(self, node: ast.Name) -> Any:
        name = node.id
        for scope in reversed(self.scopes):
            if name in scope:
                return scope[name]
        value = self.source.lookup(name)
        if value is MISSING:
            self.at(node)
            visible = [*(name for scope in self.scopes for name in scope), *self.source.visible(), "range", "print"]
            remedy = suggest(name, visible, "assign it before this line")
            if name in self.expired:
                remedy = "a variable ends with the block that first assigns it; give it a value before that block"
            raise error("unknown-name", f"`{name}` is not defined", remedy)
        holder = self.source.holder(name)
        if holder is None or self.source.is_library or (isinstance(value, ModuleType) and not has_attributes(value)):
            return value
        return self.captures.variable(holder, name)

    def on_Attribute(self, node: ast.Attribute) -> Any:
        owner, name = self.reach(node.value), node.attr
        self.at(node)
        if name.startswith("__") and not name.endswith("__"):
            *_, outer, _ = ("", *self.source.function.__qualname__.split("."))
            name = f"_{outer.lstrip('_')}{name}"
        if isinstance(owner, Tensor) and name != "fill" and callable(getattr(type(owner), name, None)):
            owner = load(owner)
        elif name in _LIST_CHANGES and isinstance(self.captures.peek(owner), list):
            return self._list_change(self.captures.peek(owner), name)
        found = MISSING if is_run_time(owner) else python(self.captures.attribute, owner, name)
        if found is MISSING:
            owner = self.captures.peek(owner)
            if isinstance(owner, Memory) and hasattr(only_list := owner._list([]), name):
                return getattr(only_list, name)
            if isinstance(owner, ModuleType):
                _refuse_old_spelling(owner, name)
            what = f"`{ast.unparse(node.value)}`"
            what += "" if isinstance(owner, (ModuleType, type)) else f", {describe(owner)},"
            names = () if isinstance(owner, Scalar) else dir(owner)
            raise error("unknown-attribute", f"{what} has no `{name}`", suggest(name, names, "check the name"))
        return found

    def _list_change(self, items: list[Any], method: str) -> Callable[..., Any]:
        if not isinstance(items, LocalList) or items.nesting != self.trace.nesting:
            message = "a list can change only at compile time, in the kernel and the block that made it"
            raise error("not-constant", message, "use `ti.static` loops and conditions, or a field and a counter")

        def change(*args: Any) -> Any:
            if args and method in ("append", "extend", "insert"):
                args = (*args[:-1], declare(self.trace, args[-1], "item"))
            return getattr(items, method)(*args)

        return change

    def on_Subscript(self, node: ast.Subscript) -> Any:
        owner, key = self.reach(node.value), self.value(node.slice)
        self.at(node)
        if any(map(is_run_time, leaves(key))):
            owner = python(self.captures.take, owner)
        if isinstance(owner, Memory):
            for vector in (part for part in (key if isinstance(key, tuple) else [key]) if isinstance(part, Tensor)):
                self._note_values("vector-index", vector._entries)
            return element_at(self.trace, owner, key)
        if isinstance(owner, Tensor) and self._is_component(node):
            self._note_values("component-index", leaves(key), node)
        if isinstance(owner, Scalar):
            raise error("index-count", f"{describe(owner)} cannot be indexed", "remove the index")
        if isinstance(owner, (list, tuple, np.ndarray)) and any(map(is_run_time, leaves(key))):
            if is_traced(key := constants(key)):
                self.trace.note("sequence-index")
            return self._lookup(owner, key)
        item = python(self.captures.item, owner, key)
        if isinstance(item, Memory) and isinstance(key, (int, str)) and id(item) not in self.trace.names:
            item._introduce(self.trace, f"{ast.unparse(node.value)}[{key!r}]")
        return item

    def _note_values(self, kind: str, numbers: Iterable[Any], node: ast.AST | None = None) -> None:
        for number in numbers:
            if type(number) is Scalar:  # a cell would be read, and a late number would become a parameter
                self.trace.note(kind, node, number.value)

    def _is_component(self, node: ast.expr) -> bool:
        """Whether this picks from a local vector or matrix."""
        owner = node.value if isinstance(node, (ast.Subscript, ast.Attribute)) else None
        return isinstance(owner, ast.Name) and any(isinstance(scope.get(owner.id), Tensor) for scope in self.scopes)

    def _lookup(self, table: Any, key: Any) -> Any:
        for index in leaves(key):
            if isinstance(index, Scalar) and not isinstance(index.value, Const):
                if python(lambda t: t.size if isinstance(t, np.ndarray) else len(t), table) > _LARGEST_TABLE:
                    message = f"a Python sequence of over {_LARGEST_TABLE} items cannot take a run-time index"
                    raise error("not-constant", message, "copy it to a field, or pass it as an array argument")
                rows = table.tolist() if isinstance(table, np.ndarray) else list(table)
                table = pick(rows, index, describe(rows))
            else:
                table = python(operator.getitem, table, index)
        return table

    def on_Slice(self, node: ast.Slice) -> slice:
        return slice(*[part and self.value(part) for part in (node.lower, node.upper, node.step)])

    def on_NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.bind(node.target, self.value(node.value))
        return self.value(node.target)

    # Containers

    def on_Tuple(self, node: ast.Tuple) -> tuple[Any, ...]:
        return tuple(self.on_List(node))

    def on_List(self, node: ast.List | ast.Tuple) -> list[Any]:
        values: list[Any] = []
        for part in node.elts:
            values += self.items(self.value(part.value)) if isinstance(part, ast.Starred) else [self.value(part)]
        return values

    def on_Dict(self, node: ast.Dict) -> dict[Any, Any]:
        result: dict[Any, Any] = {}
        for key, part in zip(node.keys, node.values, strict=True):
            python(result.update, [(self.value(key), self.value(part))] if key else self.value(part))
        return result

    def on_ListComp(self, node: ast.ListComp | ast.GeneratorExp) -> list[Any]:
        return self._comprehend(node.generators, lambda: self.value(node.elt))

    on_GeneratorExp = on_ListComp

    def on_DictComp(self, node: ast.DictComp) -> dict[Any, Any]:
        return python(dict, self._comprehend(node.generators, lambda: (self.value(node.key), self.value(node.value))))

    def _comprehend(self, clauses: list[ast.comprehension], make: Callable[[], Any]) -> list[Any]:
        if not clauses:
            return [make()]
        results: list[Any] = []
        for item in self.items(self.value(clauses[0].iter)):
            with self.scope():
                self.bind(clauses[0].target, item, new=True, static=True)
                if all(python(bool, self.value(test)) for test in clauses[0].ifs):
                    results += self._comprehend(clauses[1:], make)
        return results

    def on_JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(self.value(part) for part in node.values)

    def on_FormattedValue(self, node: ast.FormattedValue) -> str:
        value, spec = self.value(node.value), self.value(node.format_spec) if node.format_spec else ""
        if is_traced(value):
            return python(show, value, spec)
        if node.conversion >= 0:
            value = python({"r": repr, "s": str, "a": ascii}[chr(node.conversion)], value)
        return python(format, value, spec)

    # Operators

    def on_BinOp(self, node: ast.BinOp) -> Any:
        left, right = self.value(node.left), self.value(node.right)
        self.at(node)
        if isinstance(node.op, ast.Mult):  # a count of repeats
            left, right = (
                known(x) if isinstance(x, Late) and isinstance(other, (list, tuple)) else x
                for x, other in ((left, right), (right, left))
            )
        if isinstance(left, str) and isinstance(node.op, ast.Mod) and is_traced(right):
            return python(percent_format, left, right)
        if isinstance(node.op, (ast.Pow, ast.LShift)) and type(left) is type(right) is int:
            if right > _LARGEST_EXPONENT:
                raise error("bad-constant", "this integer does not fit in 64 bits", "write it as a float")
        elif isinstance(node.op, ast.Mult) and {type(left), type(right)} in ({list, int}, {tuple, int}):
            self.trace.spend(max(0, left * len(right) if type(left) is int else len(left) * right))
        if isinstance(node.op, (ast.Mult, ast.Div, ast.Pow)):
            for part, operand, other in ((node.left, left, right), (node.right, right, left)):
                if isinstance(other, Tensor) or self._is_component(part):
                    self._note_values("component" if self._is_component(part) else "factor", [operand])
        elif isinstance(node.op, ast.MatMult):
            self.trace.note("matmul()")
        return self._operate(node.op, left, right)

    def _operate(self, op: ast.AST, *operands: Any) -> Any:
        if not isinstance(op, (ast.Is, ast.IsNot, ast.Eq, ast.NotEq)):
            for operand in operands:
                if isinstance(operand, Memory):
                    raise not_a_number(operand)
        return python(_OPERATORS[type(op)], *operands)

    def on_UnaryOp(self, node: ast.UnaryOp) -> Any:
        operand = self.value(node.operand)
        self.at(node)
        if isinstance(node.op, ast.Not):
            return apply("logical_not", operand) if isinstance(operand, Operand) else python(operator.not_, operand)
        if isinstance(node.op, ast.Invert):
            self.trace.note("invert()")
        return self._operate(node.op, operand)

    def on_Compare(self, node: ast.Compare) -> Any:
        def rest(left: Any, position: int) -> Any:
            op, right = node.ops[position], self.value(node.comparators[position])
            self.at(node)
            if isinstance(op, (ast.In, ast.NotIn)):
                holds = self._contains(right, left)
                holds = holds if isinstance(op, ast.In) else apply("logical_not", holds)
            else:
                holds = self._operate(op, left, right)
            last = position + 1 == len(node.ops)
            return holds if last else self._short_circuit("and", holds, lambda: rest(right, position + 1))

        if len(node.ops) == 1 and isinstance(node.ops[0], (ast.Is, ast.IsNot)):
            operands = self.reach(node.left), self.value(node.comparators[0])
            return self.captures.inquire(_OPERATORS[type(node.ops[0])], [load(operand) for operand in operands])
        return rest(self.value(node.left), 0)

    def _contains(self, container: Any, item: Any) -> Any:
        if not is_traced((container, item)):
            return python(operator.contains, container, item)
        found: Any = False
        for other in self.items(container):
            for same in leaves(apply("eq", item, other)):
                if isinstance(item, Tensor):
                    raise not_a_number(item)
                found = apply("logical_or", found, same)
        return found

    def on_BoolOp(self, node: ast.BoolOp) -> Any:
        op = "and" if isinstance(node.op, ast.And) else "or"

        def rest(position: int) -> Any:
            left = self.value(node.values[position])
            last = position + 1 == len(node.values)
            return left if last else self._short_circuit(op, left, lambda: rest(position + 1))

        return rest(0)

    def _short_circuit(self, op: str, left: Any, right: Callable[[], Any]) -> Any:
        if isinstance(left, Tensor):
            return apply(f"logical_{op}", left, right())
        if not is_run_time(left):
            return right() if python(bool, left) == (op == "and") else left
        test = to_condition(left)
        # A boolean that decides the result is a known constant, which keeps the merged value simple.
        decided = (op == "or") if left.value is test else left
        return self._either(test, *((right, lambda: decided) if op == "and" else (lambda: decided, right)))

    def on_IfExp(self, node: ast.IfExp) -> Any:
        test = self.value(node.test)
        if isinstance(test, Tensor):
            return apply("select", test, self.value(node.body), self.value(node.orelse))
        if not is_run_time(test):
            return self.place(node.body if python(bool, test) else node.orelse)
        self.at(node)
        return self._either(to_condition(test), lambda: self.value(node.body), lambda: self.value(node.orelse))

    def _either(self, test: Value, then: Callable[[], Any], otherwise: Callable[[], Any]) -> Any:
        outcomes = Outcomes(self.trace)

        def side(compute: Callable[[], Any]) -> None:
            with self.scope():
                outcomes.add(compute())

        self.trace.branch(test, lambda: side(then), lambda: side(otherwise))
        return outcomes.result()

    # Calls

    def on_Lambda(self, node: ast.Lambda) -> Callable[..., Any]:
        """It is inlined where it is called, and sees the variables as they are then."""
        scopes, header = self.scopes[:], node.args
        defaults = [*map(self.value, header.defaults)], [part and self.value(part) for part in header.kw_defaults]
        signature = _signature_of(header, *defaults)

        def call(*args: Any, **kwargs: Any) -> Any:
            outer, span, self.scopes = self.scopes, self.builder.span, scopes[:]
            self.trace.lent_at = span  # it may have outlived its variables
            self.trace.spend()
            try:
                with self.scope() as names:
                    given = bind_arguments("lambda", signature, args, kwargs)
                    names.update({name: declare(self.trace, value, name) for name, value in given.items()})
                    return self.value(node.body)
            finally:
                self.scopes, self.builder.span = outer, span

        self.trace.note("lambda")
        return call

    def on_Call(self, node: ast.Call) -> Any:
        callee = self.place(node.func)
        is_simple = node.args and not node.keywords and not any(isinstance(arg, ast.Starred) for arg in node.args)
        if is_simple and any(callee is inquiry for inquiry in _INQUIRIES):
            args = [load(self.reach(node.args[0])), *map(self.value, node.args[1:])]
            self.at(node)
            return python(self.captures.inquire, callee, args)
        callee = self.trace.dialect.builtins.get(id(callee), callee)
        self.at(node)
        if callee is super and not node.args:
            return python(super, self.source.lookup("__class__"), next(iter(self.scopes[0].values()), None))
        if getattr(type(callee), "_noun", None) == "kernel":
            raise error("kernel-in-kernel", "a kernel cannot call a kernel", "make the callee a `@ti.func`")
        if isinstance(callee, DType):
            callee = functools.partial(_typed, callee)
        if not callable(callee):
            raise error("not-callable", f"{describe(callee)} cannot be called", "index with `[...]`, or add a `*`")
        args, kwargs = self._arguments(node, callee)
        self.at(node)
        is_plain = _is_plain_python(callee) and not self.source.is_library
        if _is_plain_python(callee) and is_traced((args, kwargs)):
            self.trace.lent_at = self.builder.span
        if not self.source.is_library and is_internal(getattr(callee, "__module__", None)):
            self.trace.note(f"{getattr(callee, '__name__', '')}()")
            if isinstance(callee, type) and issubclass(callee, Tensor):
                self._note_values("entry", leaves(args))
        try:
            return python(self.captures.call, callee, args, kwargs) if is_plain else python(callee, *args, **kwargs)
        except AdccError as failure:
            if failure.diagnostic.code == "python-error" and isinstance(callee, _HAVE_SIGNATURES):
                bind_arguments(ast.unparse(node.func), inspect.signature(callee), args, kwargs)
            raise

    def _arguments(self, node: ast.Call, callee: Any) -> tuple[list[Any], dict[str, Any]]:
        """Values, except for the parameters that the callee says it takes by reference."""
        by_reference = getattr(callee, "_by_reference", lambda _: False)
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for arg in node.args:
            places = self.items(self.place(arg.value)) if isinstance(arg, ast.Starred) else [self.place(arg)]
            for place in places:
                args.append(place if by_reference(len(args) + isinstance(callee, MethodType)) else load(place))
        for keyword in node.keywords:
            place = self.place(keyword.value)
            for name, part in ({keyword.arg: place} if keyword.arg else python(dict, members_of(place))).items():
                kwargs[str(name)] = part if by_reference(name) else load(part)
        return args, kwargs
