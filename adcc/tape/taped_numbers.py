"""The floats and NumPy arrays that Python gets from an open tape. They act as plain ones, and remember their origin."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from adcc.parse.trace import caller_span
from adcc.parse.values import leaves, map_leaves
from adcc.runtime import memory
from adcc.tape.context import current
from adcc.tape.host_graph import Lost, Node, Operation, Selection, Stack
from adcc.tape.host_rules import SLOPES, STEPS

_REMEDY = (
    "compute it in a kernel, from single elements, or with PyTorch on `to_torch()`; "
    "for a constant, make it plain first with `np.asarray(...)` or `float(...)`"
)
_NO_DERIVATIVE = {np.zeros_like, np.ones_like, np.empty_like, np.round, np.around, np.fix}
_CHANGE_THEIR_FIRST = {np.copyto, np.put, np.place, np.putmask, np.fill_diagonal, np.put_along_axis}
_LANGUAGE = {"sub": "subtract", "mul": "multiply", "div": "divide", "truncdiv": "divide", "pow": "power", "rem": "fmod"}
_LANGUAGE |= {"asin": "arcsin", "acos": "arccos", "atan2": "arctan2"}


class Owner:
    """Stands for one tape. Once that has ended, its numbers are constants."""

    is_open = False
    to_tensor: Callable[[Any], Any] | None = None
    from_tensor: Callable[[Any, np.ndarray], Any] | None = None


def node_of(value: Any) -> Node | None:
    """For a number or an array with a derivative on an open tape."""
    if type(value) is TapedFloat:
        return value.node if value.owner.is_open else None
    return value.node() if type(value) is TapedArray else None


def plain(value: Any) -> Any:
    if type(value) is TapedFloat:
        return float(value) if value.scalar is None else value.scalar
    return value.view(np.ndarray) if type(value) is TapedArray else value


def stacked(numbers: Sequence[Any], array: np.ndarray) -> Any:
    """The array, which holds these numbers, with their derivatives."""
    parents = {place: node for place, number in enumerate(numbers) if (node := node_of(number))}
    if not parents or array.dtype.kind != "f":
        return array
    return TapedArray.of(array, numbers[next(iter(parents))].owner, Stack(array.copy(), parents))


def _result(function: Any, operands: Sequence[Any], result: Any) -> Any:
    """Marks what `function` gave. Only those in the table of slopes, of single numbers, can be followed."""
    parents = {place: node for place, operand in enumerate(operands) if (node := node_of(operand))}
    if not parents or function in STEPS:
        return result
    owner = operands[next(iter(parents))].owner
    if (context := current()) is not None and not context.follows_host:
        return result
    is_followed = function in SLOPES and all(type(operands[place]) is TapedFloat for place in parents)

    def marked(part: Any) -> Any:
        is_array = type(part) is np.ndarray and part.dtype.kind == "f"
        if not (is_array or isinstance(part, float | np.floating)):
            return part
        node: Node
        if is_followed:
            kept = [float(x) if isinstance(x, float | int) else np.array(x, np.float64) for x in operands]
            node = Operation(function, kept, parents, part.copy() if is_array else float(part))
        else:
            node = _lost(np.shape(part))
        return TapedArray.of(part, owner, node) if is_array else TapedFloat(part, owner, node)

    return map_leaves(marked, result)


def _lost(shape: tuple[int, ...]) -> Lost:
    return Lost(shape, "NumPy computed it from what Python read on the tape", _REMEDY, caller_span())


def _operator(function: np.ufunc, operation: Callable[..., Any], *, reflected: bool = False) -> Callable[..., Any]:
    def method(self: TapedFloat, *others: Any) -> Any:
        if others and not isinstance(others[0], int | float):
            return (
                function(*(self, *others)[:: -1 if reflected else 1])
                if isinstance(others[0], np.generic)
                else NotImplemented
            )
        operands = (*others, self) if reflected else (self, *others)
        return _result(function, operands, operation(*map(plain, operands)))

    return method


def _call_ufunc(self: Any, ufunc: np.ufunc, method: str, *operands: Any, **options: Any) -> Any:
    targets = options.get("out", operands[:1] if method == "at" else ())
    result = getattr(ufunc, method)(*map(plain, operands), **map_leaves(plain, options))
    if not targets:
        return _result(ufunc if method == "__call__" and "where" not in options else None, operands, result)
    if any(map(node_of, operands)):
        for target in targets:
            _spoil(target)
    if method == "at":
        return None
    outputs = [target if type(target) is TapedArray else _result(None, operands, target) for target in targets]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _call_function(self: Any, func: Any, types: Any, args: Any, kwargs: Any) -> Any:
    if func is np.clip and len(args) == 3 and not any(bound is None for bound in args) and not kwargs:
        return np.minimum(np.maximum(args[0], args[1]), args[2])
    if func is np.copy and not kwargs.get("subok") and type(args[0]) is TapedArray:
        return args[0].copy()
    result = func(*map_leaves(plain, args), **map_leaves(plain, kwargs))
    operands = list(leaves((args[func is np.full_like :], kwargs)))
    _spoil(args[0] if func in _CHANGE_THEIR_FIRST and args else kwargs.get("out"))
    first = args[0] if args else None
    if type(first) is TapedArray and type(result) is np.ndarray and np.may_share_memory(plain(first), result):
        return first.viewing(result)
    return result if func in _NO_DERIVATIVE else _result(None, operands, result)


def _as_function(name: str) -> Callable[..., Any]:
    """For a method of arrays whose own code would make a plain number."""
    return lambda self, *args, **options: getattr(np, name)(self, *args, **options)


def _spoil(array: Any) -> None:
    if type(array) is TapedArray and array.origin is not None and array.is_taped:
        array.origin.node = _lost(())


class TapedFloat(float):
    """If NumPy would have given a scalar of its own type, that is `scalar`, which this prints and computes as."""

    __slots__ = ("node", "owner", "scalar")
    node: Node
    owner: Owner
    scalar: Any

    def __new__(cls, value: Any, owner: Owner, node: Node) -> TapedFloat:
        self = super().__new__(cls, value)
        self.owner, self.node, self.scalar = owner, node, value if isinstance(value, np.floating) else None
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return type(plain(self)), (float(self),)

    def __repr__(self) -> str:
        return repr(plain(self))

    def __str__(self) -> str:
        return str(plain(self))

    def __format__(self, spec: str) -> str:
        return format(plain(self), spec)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or self.scalar is None:
            raise AttributeError(f"'float' object has no attribute {name!r}")
        found = getattr(self.scalar, name)
        if not callable(found) or name == "round":
            return found
        return lambda *args, **kwargs: _result(None, [self], found(*args, **kwargs))

    @property
    def is_taped(self) -> bool:
        """How the front end, which knows nothing of tapes, tells this from a constant."""
        return self.owner.is_open

    def rounded(self, number: float) -> TapedFloat:
        """The same, as a narrower type holds it."""
        return TapedFloat(number, self.owner, self.node)

    def derive(self, op: str, operands: Sequence[Any], result: float) -> Any:
        """Marks what an operation of the language gave."""
        return _result(getattr(np, _LANGUAGE.get(op, op), None), operands, result)

    def __copy__(self, *memo: object) -> TapedFloat:
        return self

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def tensor(value: Any) -> Any:
            is_followed = type(value) is cls and value.is_taped and value.owner.to_tensor is not None
            return value.owner.to_tensor(value) if is_followed else float(value) if type(value) is cls else value

        return function(*map_leaves(tensor, args), **map_leaves(tensor, kwargs or {}))

    __deepcopy__ = __pos__ = conjugate = __copy__
    real = property(__copy__)
    __array_ufunc__, __array_function__ = _call_ufunc, _call_function
    __neg__, __abs__ = _operator(np.negative, operator.neg), _operator(np.absolute, abs)
    __add__, __radd__ = _operator(np.add, operator.add), _operator(np.add, operator.add, reflected=True)
    __sub__, __rsub__ = _operator(np.subtract, operator.sub), _operator(np.subtract, operator.sub, reflected=True)
    __mul__, __rmul__ = _operator(np.multiply, operator.mul), _operator(np.multiply, operator.mul, reflected=True)
    __mod__, __rmod__ = _operator(np.remainder, operator.mod), _operator(np.remainder, operator.mod, reflected=True)
    __pow__, __rpow__ = _operator(np.power, operator.pow), _operator(np.power, operator.pow, reflected=True)
    __truediv__ = _operator(np.divide, operator.truediv)
    __rtruediv__ = _operator(np.divide, operator.truediv, reflected=True)

    def item(self) -> TapedFloat:
        return self.rounded(float(self))


class _Origin:
    """What all views of one array share. The whole `array` holds the node's elements, or constants if it is None."""

    def __init__(self, owner: Owner, node: Node | None, array: np.ndarray) -> None:
        self.owner, self.node = owner, node
        self.array = array


class TapedArray(np.ndarray):
    """Views, copies and elements keep their derivatives. Arithmetic gives what is `Lost`."""

    origin: _Origin | None

    @classmethod
    def of(cls, array: np.ndarray, owner: Owner, node: Node | None) -> TapedArray:
        """Only what is lost may lie in another order than C's."""
        marked = array.view(cls)
        marked.origin = _Origin(owner, node, array)
        return marked

    def __array_finalize__(self, parent: Any) -> None:
        origin = self.origin = parent.origin if type(parent) is TapedArray else None
        if origin is None or not origin.owner.is_open or self.dtype.kind != "f":
            self.origin = None
        elif self.dtype != origin.array.dtype or not np.may_share_memory(plain(self), plain(parent)):
            self.origin = _Origin(origin.owner, origin.node and _lost(()), plain(self))

    @property
    def owner(self) -> Owner:
        assert self.origin is not None
        return self.origin.owner

    @property
    def is_taped(self) -> bool:
        return self.origin is not None and self.origin.node is not None and self.origin.owner.is_open

    def node(self) -> Node | None:
        origin = self.origin
        if origin is None or origin.node is None or not origin.owner.is_open or not self.size:
            return None
        if isinstance(origin.node, Lost):
            return Lost(self.shape, origin.node.cause, origin.node.remedy, origin.node.made_at)
        if self.shape == origin.node.shape and self.flags.c_contiguous:
            return origin.node
        axes: Any = zip(np.indices(self.shape, sparse=True), self.strides, strict=True)
        offsets = sum(index * stride for index, stride in axes) + (memory.address(self) - memory.address(origin.array))
        return Selection(origin.node, offsets // self.itemsize)

    def becomes(self, node: Node) -> None:
        """After a kernel has written to it."""
        if self.origin is not None and self.size == self.origin.array.size and self.flags.c_contiguous:
            self.origin.node = node
        elif self.origin is not None:
            self.origin.node = _lost(())

    def viewing(self, view: np.ndarray) -> TapedArray:
        marked = view.view(TapedArray)
        marked.origin = self.origin
        return marked

    def _moved(self, move: Callable[[np.ndarray], Any]) -> Any:
        """For a function that only copies elements."""
        result, node = move(plain(self)), self.node()
        if node is None or result.dtype.kind != "f":
            return result
        if not isinstance(node, Lost):
            places = np.arange(self.size, dtype=np.float64).reshape(self.shape)
            result, node = np.asarray(result, order="C"), Selection(node, move(places).astype(np.intp))
        return TapedArray.of(result, self.owner, node)

    def __getitem__(self, key: Any) -> Any:
        key = map_leaves(plain, key)
        part = plain(self)[key]
        if isinstance(part, np.ndarray):
            return self.viewing(part) if np.may_share_memory(part, plain(self)) else self._moved(lambda a: a[key])
        where = (*key, ...) if type(key) is tuple else (key, ...)
        element = plain(self)[tuple([operator.index(k) if hasattr(k, "__index__") else k for k in where])]
        node = self.viewing(element).node()
        if isinstance(node, Selection) and node.value is None:
            node.value = float(part)
        return part if node is None else TapedFloat(part, self.owner, node)

    def tolist(self) -> Any:
        if self.node() is None:
            return plain(self).tolist()
        return [part.tolist() if self.ndim > 1 else part.item() for part in self] if self.ndim else self[()].item()

    def item(self, *index: Any) -> Any:
        number = plain(self).item(*index)
        if self.node() is None:
            return number
        return (
            self.reshape(-1)[index[0] if index else 0] if np.size(index) <= 1 else self[tuple(np.ravel(index))]
        ).item()

    def __iter__(self) -> Any:
        return map(self.__getitem__, range(len(self)))

    def __setitem__(self, key: Any, value: Any) -> None:
        plain(self)[key] = value
        _spoil(self)

    def astype(self, dtype: Any, *args: Any, **options: Any) -> Any:
        result, node = plain(self).astype(dtype, *args, **options), self.node()
        if node is None or result.dtype.kind != "f":
            return result
        return (
            self
            if np.may_share_memory(result, plain(self))
            else TapedArray.of(np.asarray(result, order="C"), self.owner, node)
        )

    def copy(self, order: Any = "C") -> Any:
        return self.astype(self.dtype, order)

    def __copy__(self, *memo: object) -> Any:
        return self.copy()

    def flatten(self, order: Any = "C") -> Any:
        return self._moved(lambda array: array.flatten(order))

    def reshape(self, *shape: Any, **options: Any) -> Any:
        result = plain(self).reshape(*shape, **options)
        is_view = np.may_share_memory(result, plain(self))
        return self.viewing(result) if is_view else self._moved(lambda array: array.reshape(*shape, **options))

    def ravel(self, order: Any = "C") -> Any:
        return self.reshape(-1, order=order) if order in "CF" else _result(None, [self], plain(self).ravel(order))

    def round(self, *args: Any, **options: Any) -> Any:
        return plain(self).round(*args, **options)

    def fill(self, value: Any) -> None:
        plain(self).fill(value)
        if node_of(value) or self.origin is None or self.size != self.origin.array.size:
            _spoil(self)
        else:
            self.origin.node = None

    def sort(self, *args: Any, **options: Any) -> None:
        plain(self).sort(*args, **options)
        _spoil(self)

    def __repr__(self) -> str:
        return repr(plain(self))

    def __str__(self) -> str:
        return str(plain(self))

    def __reduce_ex__(self, protocol: Any) -> Any:
        return plain(self).__reduce_ex__(protocol)

    mean, var, std, dot, trace, take = map(_as_function, ["mean", "var", "std", "dot", "trace", "take"])
    __deepcopy__ = __copy__
    __array_ufunc__, __array_function__ = _call_ufunc, _call_function
