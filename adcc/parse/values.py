"""The values that kernel code computes with. Python numbers stay Python numbers until they meet one of these."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import numpy as np

from adcc.ir.nodes import Const, Value
from adcc.ir.types import BOOL, I32, I64, DType
from adcc.parse.scalars import NUMBERS, compute, literal, lower
from adcc.parse.trace import active, current, error

_UFUNCS = {
    "add": "add", "subtract": "sub", "multiply": "mul", "divide": "div", "floor_divide": "floordiv",
    "remainder": "mod", "power": "pow", "less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge",
    "equal": "eq", "not_equal": "ne", "bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor",
    "left_shift": "shl", "right_shift": "shr",
}  # fmt: skip


def _operator(op: str, reflected: bool = False) -> Callable[..., Any]:
    def method(self: Operand, other: Any) -> Any:
        if not isinstance(other, _OPERANDS) and active.trace is None:
            return NotImplemented
        return apply(op, other, self) if reflected else apply(op, self, other)

    return method


class Operand:
    """Python's operators, element by element."""

    __slots__ = ()
    __add__, __radd__ = _operator("add"), _operator("add", True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", True)
    __pow__, __rpow__ = _operator("pow"), _operator("pow", True)
    __lshift__, __rlshift__ = _operator("shl"), _operator("shl", True)
    __rshift__, __rrshift__ = _operator("shr"), _operator("shr", True)
    __and__, __rand__ = _operator("and"), _operator("and", True)
    __or__, __ror__ = _operator("or"), _operator("or", True)
    __xor__, __rxor__ = _operator("xor"), _operator("xor", True)
    __lt__, __le__, __gt__, __ge__ = _operator("lt"), _operator("le"), _operator("gt"), _operator("ge")
    __eq__: Any = _operator("eq")
    __ne__: Any = _operator("ne")

    def __neg__(self) -> Any:
        return apply("neg", self)

    def __pos__(self) -> Any:
        return self

    def __abs__(self) -> Any:
        return apply("abs", self)

    def __invert__(self) -> Any:
        return apply("not", self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        """`np.float64(2) * v` is a vector, as `2.0 * v` is. Anything else is NumPy's, on constants."""
        if method == "__call__" and not options and (active.trace or isinstance(inputs[0], np.generic)):
            if ufunc.__name__ in _UFUNCS:
                return apply(_UFUNCS[ufunc.__name__], *inputs)
            if ufunc is np.matmul and isinstance(self, Tensor):
                return as_tensor(inputs[0], self) @ inputs[1]
        arrays = [np.array(x) if isinstance(x, Tensor) else known(x) for x in inputs]
        return getattr(ufunc, method)(*arrays, **options)


class Scalar(Operand):
    """A number of the running kernel."""

    __slots__ = ("_value",)

    def __init__(self, value: Value) -> None:
        self._value = value

    @property
    def value(self) -> Value:
        return self._value

    @property
    def dtype(self) -> DType:
        return self._value.dtype

    def __repr__(self) -> str:
        return f"<run-time {self.dtype}>"

    def __bool__(self) -> bool:
        return bool(known(self))

    def __float__(self) -> float:
        return float(known(self))

    def __int__(self) -> int:
        return int(known(self))

    def __index__(self) -> int:
        return known(self).__index__()

    def __format__(self, spec: str) -> str:
        """A marker that `print` and `assert` replace with the number."""
        trace = current()
        trace.formatted.append((self.value, spec))
        return f"\0{len(trace.formatted) - 1}\0"

    def __str__(self) -> str:
        return format(self) if active.trace else repr(self)


class Late(Scalar):
    """A Python number that is fetched or computed anew at each launch. See `captures.py`."""

    __slots__ = ()

    @property
    def value(self) -> Value:
        return self.as_type(self.dtype)

    def as_type(self, dtype: DType) -> Value:
        """The parameter that holds it."""
        raise NotImplementedError

    def pin(self) -> Any:
        """The number as it is now. The kernel is compiled again if that changes."""
        raise NotImplementedError

    def compute(self, function: Callable[..., Any], *operands: Any) -> Any:
        """A function of numbers, among them this one."""
        raise NotImplementedError

    def __bool__(self) -> bool:
        return self.compute(bool, self)

    def item(self) -> Late:
        return self


def is_run_time(value: Any) -> bool:
    """Whether this is a number that only the running kernel has."""
    return isinstance(value, Scalar) and not isinstance(value, Late)


def _is_marked(number: Any) -> bool:
    """Whether this is a float of the subclass by which a tape follows what Python does with its values."""
    return isinstance(number, float) and type(number) not in (float, np.float64)


def _in_place(op: str, marked: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    """`v += w` makes a new vector, but by `+=` on each marked entry: under `no_grad` only that keeps its gradient."""

    def entry(a: Any, b: Any) -> Any:
        return marked(a, b) if _is_marked(a) and isinstance(b, NUMBERS) else apply(op, a, b)

    return lambda self, other: elementwise(entry, self, other)


class Tensor(Operand):
    """A vector or matrix: its entries, row by row, are Python numbers or Scalars."""

    _shape: tuple[int, ...]
    _entries: Any
    __iadd__, __isub__ = _in_place("add", operator.iadd), _in_place("sub", operator.isub)

    def __len__(self) -> int:
        return self._shape[0]

    def __iter__(self) -> Iterator[Any]:
        """The entries of a vector, or the rows of a matrix."""
        if len(self._shape) == 1:
            return iter(self._entries)
        entries, width = list(self._entries), self._shape[1]
        return (self._like((width,), entries[k : k + width]) for k in range(0, len(entries), width))

    def _like(self, shape: tuple[int, ...], entries: list[Any]) -> Any:
        raise NotImplementedError


class Record:
    """A struct."""

    _members: MutableMapping[str, Any]

    def _like(self, members: dict[str, Any]) -> Any:
        raise NotImplementedError


SEQUENCES = (list, tuple, np.ndarray)
_OPERANDS = (Operand, *NUMBERS, *SEQUENCES)


def describe(value: Any) -> str:
    """What a value is, for a message."""
    if isinstance(value, Tensor):
        return describe_shape(value._shape)
    if isinstance(value, Scalar):
        return f"a scalar ({value.dtype})"
    if isinstance(value, Record):
        return f"a struct ({', '.join(value._members)})"
    if isinstance(value, (list, tuple)):
        return f"a {'list' if isinstance(value, list) else 'tuple'} of {len(value)}"
    noun = getattr(type(value), "_noun", None) or type(value).__name__
    return "None" if value is None else f"{'an' if noun[0] in 'aeiouAEIOU' else 'a'} {noun}"


def describe_shape(shape: tuple[int, ...]) -> str:
    if len(shape) == 1:
        return f"a vector of {shape[0]}"
    return f"a {'x'.join(map(str, shape))} matrix" if shape else "a scalar"


def known(value: Any) -> Any:
    """The Python number behind a Scalar, which must be a constant. Other things pass through."""
    if not isinstance(value, Scalar):
        return value
    if isinstance(value, Late):
        return value.pin()
    number = value.value
    if not isinstance(number, Const):
        raise error(
            "not-constant",
            "this needs a compile-time constant, but the value is known only when the kernel runs",
            "use a Python value or a `ti.template()` argument; for run-time maths use `ti.sin`, `ti.exp` and "
            "`@ti.func` in place of `math`, NumPy and plain Python functions",
        )
    return bool(number.value) if number.dtype is BOOL else number.value


def to_value(scalar: Any) -> Value:
    if isinstance(scalar, Scalar):
        return scalar.value
    if isinstance(scalar, np.ndarray) and scalar.shape == ():
        scalar = scalar.item()
    if isinstance(scalar, NUMBERS):
        return literal(current(), scalar)
    raise not_a_number(scalar)


def not_a_number(value: Any) -> Exception:
    if value is None:
        remedy = "a function without a `return` gives None"
    elif hasattr(type(value), "_element"):
        remedy = "index it, as in `x[i]` or `x[None]`"
    else:
        remedy = "pick one component" if isinstance(value, (Tensor, Record, *SEQUENCES)) else "use a number here"
    return error("type-mismatch", f"expected a number, but this is {describe(value)}", remedy)


def to_condition(value: Any) -> Value:
    if isinstance(value, Tensor):
        raise error("type-mismatch", f"a condition cannot be {describe(value)}", "reduce it with `.any()` or `.all()`")
    if hasattr(type(value), "_element"):
        raise not_a_number(value)
    return current().builder.cast(to_value(value if is_run_time(value) else bool(value)), BOOL)


def to_index(scalar: Any) -> Value:
    value = to_value(scalar)
    dtype = value.dtype
    if dtype.is_float:
        raise error("bad-index", f"an index must be an integer, not {dtype}", "convert it with `int(...)`, or use `//`")
    if isinstance(value, Const) and abs(value.value) < 2**31:
        return current().builder.cast(value, I32)
    return value if dtype is I32 else current().builder.cast(value, I32 if dtype.bits < 32 else I64)


def flatten(data: Any) -> tuple[tuple[int, ...], list[Any]]:
    """The shape and the entries of a number, a Tensor, or nested sequences of them."""
    if isinstance(data, Tensor):
        return data._shape, list(data._entries)
    if isinstance(data, (np.ndarray, np.generic)):
        data = data.tolist()
    if isinstance(data, (Scalar, int, float)):
        return (), [data]
    if not isinstance(data, (list, tuple, range)):
        raise not_a_number(data)
    parts = [flatten(part) for part in data]
    shapes = {shape for shape, _ in parts} or {()}
    if len(shapes) > 1:
        raise error("shape-mismatch", "the rows have different lengths", "give every row as many entries")
    return (len(parts), *shapes.pop()), [entry for _, entries in parts for entry in entries]


def as_tensor(data: Any, like: Tensor | None = None) -> Any:
    """Sequences become Tensors, of the class of `like` or else the kernel's own."""
    if not isinstance(data, SEQUENCES):
        return data
    shape, entries = flatten(data)
    if len(shape) > 2:
        raise error("shape-mismatch", f"a matrix cannot have {len(shape)} axes", "use a field")
    if not shape:
        return entries[0]
    return current().dialect.matrix(shape, entries) if like is None else like._like(shape, entries)


def elementwise(function: Callable[..., Any], *operands: Any) -> Any:
    """Applies a function of scalars to each component. Scalars go with any shape."""
    model = next((operand for operand in operands if isinstance(operand, Tensor)), None)
    if model is None and active.trace is None and any(isinstance(x, SEQUENCES) for x in operands):
        return np.vectorize(function)(*operands)[()]
    operands = tuple([as_tensor(operand, model) for operand in operands])
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    if not tensors:
        return function(*operands)
    model = tensors[0]
    for other in tensors:
        if other._shape != model._shape:
            message = f"cannot combine {describe(model)} with {describe(other)}"
            raise error("shape-mismatch", message, "give both one shape; the matrix product is `@`")
    size = len(model._entries)
    columns = [x._entries if isinstance(x, Tensor) else [x] * size for x in operands]
    return model._like(model._shape, list(map(function, *columns)))


_KEEP_THEIR_MARKS = ("floor", "ceil", "round", "floordiv", "select", "min", "max")  # or have no derivative


def apply(op: str, *operands: Any) -> Any:
    """An operation of the language (see `scalars.py`) on numbers, Scalars or Tensors."""
    traced = False
    for operand in operands:
        if isinstance(operand, Scalar):
            traced = True
        elif not isinstance(operand, NUMBERS):
            if not isinstance(operand, _OPERANDS):
                raise not_a_number(operand)
            return elementwise(lambda *entries: apply(op, *entries), *operands)
    if traced and not any(map(is_run_time, operands)):
        return next(operand for operand in operands if isinstance(operand, Late)).compute(_compute, op, *operands)
    if traced:
        return Scalar(lower(current(), op, [to_value(operand) for operand in operands]))
    if active.trace:
        active.trace.spend()
    return _compute(op, *operands)


def _compute(op: str, *operands: Any) -> Any:
    result = compute(op, list(operands))
    if type(result) is float and op not in _KEEP_THEIR_MARKS:
        return next((x.derive(op, operands, result) for x in operands if hasattr(x, "derive")), result)
    return result


def convert(value: Any, dtype: DType) -> Any:
    """A cast, component by component. In a kernel the result is typed; in Python it is rounded to the type."""
    trace = active.trace

    def one(entry: Any) -> Any:
        if trace:
            return Scalar(trace.builder.cast(to_value(entry), dtype))
        if not isinstance(entry, NUMBERS):
            raise not_a_number(entry)
        return entry if dtype.is_float and _is_marked(entry) else dtype.convert(entry)  # type: ignore[arg-type]

    return one(value) if isinstance(value, Scalar) else elementwise(one, value)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """Rebuilds tensors, structs, tuples, lists and dicts with the function applied to whatever they hold."""
    if isinstance(tree, Tensor):
        return tree._like(tree._shape, [function(entry) for entry in tree._entries])
    if isinstance(tree, Record):
        return tree._like({name: map_leaves(function, member) for name, member in tree._members.items()})
    if isinstance(tree, (tuple, list)):
        parts = [map_leaves(function, part) for part in tree]
        return parts if isinstance(tree, list) else getattr(tree, "_make", tuple)(parts)
    if type(tree) is dict:
        return {key: map_leaves(function, part) for key, part in tree.items()}
    return function(tree)


def leaves(tree: Any) -> Iterator[Any]:
    """What `map_leaves` visits, in its order."""
    if isinstance(tree, Tensor):
        yield from tree._entries
    elif isinstance(tree, (Record, tuple, list)) or type(tree) is dict:
        parts = members_of(tree)
        for part in parts if isinstance(parts, (tuple, list)) else parts.values():
            yield from leaves(part)
    else:
        yield tree


def members_of(tree: Any) -> Any:
    """The members of a struct, by name. Anything else, such as a dict, passes through."""
    return tree._members if isinstance(tree, Record) else tree


def layout(tree: Any) -> Any:
    """Equal for two trees whose leaves correspond: numbers to numbers, and other objects to themselves."""
    if isinstance(tree, Tensor):
        return ("tensor", tree._shape)
    if isinstance(tree, Record) or type(tree) is dict:
        return tuple([(key, layout(part)) for key, part in members_of(tree).items()])
    if isinstance(tree, (tuple, list)):
        return tuple([layout(part) for part in tree])
    return "number" if isinstance(tree, (Scalar, *NUMBERS)) else id(tree)


def select(condition: Value, chosen: Any, other: Any) -> Any:
    """A run-time choice between two values of any one structure."""
    test = Scalar(condition)
    if layout(chosen) == layout(other):
        others = leaves(other)
        return map_leaves(lambda a: a if (b := next(others)) is a else apply("select", test, a, b), chosen)
    if any(isinstance(x, Tensor) for x in (chosen, other)) and all(isinstance(x, _OPERANDS) for x in (chosen, other)):
        return apply("select", test, chosen, other)
    raise error(
        "type-mismatch",
        f"the value is {describe(chosen)} on one path and {describe(other)} on another",
        "a run-time choice needs numbers of one shape on both; choose between other things with `ti.static(...)`",
    )
