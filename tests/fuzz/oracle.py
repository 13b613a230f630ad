"""Runs a random program as plain Python on complex numbers. The complex step gives derivatives with no rules at all."""

import ast
import cmath
import contextlib
import functools
import inspect
import itertools
import math
import operator
from types import SimpleNamespace
from unittest import mock

import mpmath
import numpy as np

from tests.fuzz.integers import TYPES, common_type, typed_range

STEP = 1e-40
_MARGIN = 1e-7
_VAST = 1e30
_complex = complex


class TooClose(Exception):
    """The program came so near a branch, a kink or overflow that rounding could decide it."""


class BadIndex(Exception):
    """The program's result depends on an element outside a field."""


class MayFail(Exception):
    """It reads an integer from outside a field, which is an error only if anything uses it."""


@contextlib.contextmanager
def extended_precision():
    """Oracles compute with 50 digits in here, and far more slowly."""
    with mpmath.workdps(50), mock.patch.multiple(__name__, cmath=mpmath, _complex=mpmath.mpc):
        yield


class Z:
    """A complex number that branches on its real part."""

    __slots__ = ("z",)

    def __init__(self, z):
        self.z = z

    def __neg__(self):
        return Z(-self.z)

    def __float__(self):
        return float(self.z.real)

    def __lt__(self, other):
        return _below(self, other)

    def __gt__(self, other):
        return _below(other, self)


def _raw(x):
    return x.z if isinstance(x, Z) else x


def _below(a, b):
    a, b = _raw(a), _raw(b)
    if cmath.isnan(a) or cmath.isnan(b):
        raise MayFail
    if abs(a.real - b.real) < _MARGIN:
        raise TooClose
    return a.real < b.real


def _floor(x, dtype=None):
    real = _raw(x).real
    if abs(real - round(real)) < _MARGIN:
        raise TooClose
    return dtype(math.floor(real)) if dtype else Z(float(math.floor(real)))


def _power(a, b):
    return a * a if b == 2 else cmath.exp(b * cmath.log(a))


for _name, _operation in {**{n: getattr(operator, n) for n in ("add", "sub", "mul", "truediv")}, "pow": _power}.items():
    setattr(Z, f"__{_name}__", lambda a, b, f=_operation: Z(f(a.z, b.z if isinstance(b, Z) else float(b))))
    setattr(Z, f"__r{_name}__", lambda a, b, f=_operation: Z(f(float(b), a.z)))
Z.__mod__ = lambda a, b: a - b * _floor(a / b)


def _ties(a, b):
    """Then either operand gives the same derivative along the direction, but not the same gradient by each element."""
    Oracle.has_tied |= _raw(a) == _raw(b)
    return _raw(a) == _raw(b)


def _max(a, b):
    if isinstance(a, int) and isinstance(b, int):
        return common_type(a, b)(max(a, b))
    return a if _ties(a, b) or _below(b, a) else b


def _min(a, b):
    if isinstance(a, int) and isinstance(b, int):
        return common_type(a, b)(min(a, b))
    return a if _ties(a, b) or _below(a, b) else b


def _select(condition, a, b):
    chosen = a if condition else b
    return common_type(a, b)(chosen) if isinstance(a, int) and isinstance(b, int) else chosen


class Field:
    """A read from outside gives NaN, since only one that is used must be an error. A `lenient` field gives 0."""

    def __init__(self, dtype, shape, components=0, needs_grad=False):
        self.dtype, self.shape = dtype, (shape,) if isinstance(shape, int) else shape
        self.components = components
        self.cells = {}
        self.lenient = self.was_read_outside = False

    def __getitem__(self, key):
        found = self.cells.get(_cell(key))
        if found is not None:
            return found
        self.was_read_outside = True
        if self.dtype is not float and not self.lenient:
            raise MayFail
        return self.dtype(0) if self.dtype is not float else Z(0j if self.lenient else complex(math.nan))

    def __setitem__(self, key, value):
        at = _cell(key)
        if abs(_raw(value)) > _VAST:  # it would soon overflow into the NaN that marks a read from outside
            raise TooClose
        if at in self.cells and not cmath.isnan(_raw(value)):
            self.cells[at] = Z(_raw(value)) if self.dtype is float else self.dtype(value)
        elif not self.lenient:
            raise BadIndex

    def load(self, array):
        def number(x):
            return Z(_complex(x)) if self.dtype is float else self.dtype(x)

        for at in np.ndindex(self.shape):
            self.cells[at] = [number(x) for x in array[at]] if self.components else number(array[at])

    def dump(self):
        values = [[_raw(x) for x in cell] if self.components else _raw(cell) for cell in self.cells.values()]
        return np.array(values, complex).reshape(self.shape + (self.components,) * bool(self.components))


def _cell(key):
    return tuple(map(int, key)) if isinstance(key, tuple) else () if key is None else (int(key),)


class _Array:
    """An array parameter's annotation, and a one-dimensional argument seen through it."""

    def __init__(self, needs_grad=None, boundary=None, memory=None):
        self.needs_grad, self.boundary, self.memory = needs_grad, boundary, memory

    def __call__(self, argument):
        is_plain = self.needs_grad is None and self.boundary is None and isinstance(argument, Field)
        return argument if is_plain else _Array(self.needs_grad, self.boundary, argument)

    def __getitem__(self, index):
        found = _raw(self.memory[min(max(int(index), 0), self.memory.shape[0] - 1) if self.boundary else index])
        return Z(_complex(found.real if self.needs_grad is False else found))

    def __setitem__(self, index, value):
        self.memory[index] = value


def _kernel(function):
    """Each annotation converts its argument."""
    signature = inspect.signature(function)

    @functools.wraps(function)
    def launch(*args, **kwargs):
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        function(*(signature.parameters[name].annotation(value) for name, value in given.arguments.items()))

    return launch


def _atomic(combine):
    def atomic(holder, key, value):
        old = holder[key]
        holder[key] = combine(old, value)
        return old

    return atomic


class _Vector:
    def __new__(cls, entries):
        return list(entries)

    @staticmethod
    def field(components, dtype, shape, needs_grad):
        return Field(dtype, shape, components)


def _elementary(name, x):
    if abs(_raw(x).imag) > STEP * _VAST:  # so steep that the step is no longer small
        raise TooClose
    return Z(getattr(cmath, name)(_raw(x)))


_TI = SimpleNamespace(
    **{
        name: functools.partial(_elementary, name)
        for name in ("sin", "cos", "tan", "tanh", "exp", "log", "sqrt", "asin", "acos")
    },
    atan2=lambda y, x: Z(cmath.atan(_raw(y) / _raw(x))),  # the generator keeps x positive
    abs=lambda x: _max(x, -x),
    floor=_floor,
    max=_max,
    min=_min,
    select=_select,
    cast=lambda x, dtype: dtype(x),
    atomic_add=_atomic(operator.add),
    atomic_max=_atomic(_max),
    atomic_min=_atomic(_min),
    ndrange=lambda *axes: itertools.product(*(typed_range(*(a if isinstance(a, tuple) else (0, a))) for a in axes)),
    loop_config=lambda **options: None,
    kernel=_kernel,
    func=lambda function: function,
    template=lambda: lambda argument: argument,
    types=SimpleNamespace(ndarray=_Array),
    ad=SimpleNamespace(grad_replaced=lambda function: function, grad_for=lambda primal: lambda function: function),
    field=Field,
    ndarray=Field,
    Vector=_Vector,
    f64=float,
    f32=lambda x: float(np.float32(x)),
    u1=bool,
    **TYPES,
)


class _PassPlaces(ast.NodeTransformer):
    """`ti.atomic_add(x[i], v)` becomes `ti.atomic_add(x, i, v)`."""

    def visit_Call(self, node):
        self.generic_visit(node)
        if getattr(node.func, "attr", "").startswith("atomic_"):
            node.args[:1] = [node.args[0].value, node.args[0].slice]
        return node


class Oracle:
    """With `lenient`, a read outside a field gives 0 and a write there is dropped."""

    has_tied = False  # in the latest program

    def __init__(self, source, *, lenient=False):
        Oracle.has_tied = False
        self.lenient = lenient
        self.names = {"ti": _TI, "np": np, "range": typed_range}
        exec(compile(_PassPlaces().visit(ast.parse(source)), "<oracle>", "exec"), self.names)
        self.fields = [item for item in self.names["DATA"].values() if isinstance(item, Field)]
        for field in self.fields:
            field.lenient = lenient

    @property
    def has_read_outside(self):
        return any(field.was_read_outside for field in self.fields)

    def run(self, start, direction):
        """The final contents of each field, and their derivatives along `direction`."""
        data = self.names["DATA"]
        for name, values in start.items():
            load = data[name].load if isinstance(data[name], Field) else functools.partial(np.copyto, data[name])
            load(values + 1j * STEP * direction[name] if name in direction else values)
        self.names["run"]()
        final = {name: item.dump() if isinstance(item, Field) else item.copy() for name, item in data.items()}
        return {name: z.real for name, z in final.items()}, {name: final[name].imag / STEP for name in direction}
