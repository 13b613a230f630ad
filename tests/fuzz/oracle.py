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

from tests.fuzz import sparse_oracle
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

    def __abs__(self):
        return _max(self, -self)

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
    return a * a if b == 2 else a * a * a if b == 3 else cmath.exp(b * cmath.log(a))


def _arithmetic(operation):
    def method(a, b):
        return NotImplemented if isinstance(b, Vector) else Z(operation(a.z, b.z if isinstance(b, Z) else float(b)))

    return method


for _name, _operation in {**{n: getattr(operator, n) for n in ("add", "sub", "mul", "truediv")}, "pow": _power}.items():
    setattr(Z, f"__{_name}__", _arithmetic(_operation))
    setattr(Z, f"__r{_name}__", lambda a, b, f=_operation: Z(f(float(b), a.z)))
Z.__mod__ = lambda a, b: a - b * _floor(a / b)
Z.__rmod__ = lambda b, a: Z(float(a)) % b


def _cut(x):
    """The number as a constant. Differences of slopes see a cut only if its value is held as the inputs move."""
    real = _raw(x).real
    Oracle.cuts.append(real)
    return Z(_complex(next(Oracle.held, real)))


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


class Vector:
    """An element of a field is a view of it, and `keep` is how that field stores a number."""

    def __init__(self, entries, keep=lambda x: x):
        self.entries, self.keep = list(entries), keep

    @staticmethod
    def field(components, dtype, shape=None, needs_grad=None):
        return _field(dtype, shape, components, needs_grad)

    def __getitem__(self, index):
        return self.entries[index]

    def __setitem__(self, index, value):
        self.entries[index] = self.keep(value)

    def __iter__(self):
        return iter(self.entries)

    def _with(self, operation, other):
        return Vector(map(operation, self, other if isinstance(other, Vector) else itertools.repeat(other)))

    __add__ = __radd__ = lambda a, b: a._with(operator.add, b)
    __mul__ = __rmul__ = lambda a, b: a._with(operator.mul, b)

    def __sub__(self, other):
        return self._with(operator.sub, other)

    def __truediv__(self, other):
        return self._with(operator.truediv, other)

    def __neg__(self):
        return self * -1

    def sum(self):
        return sum(self)

    def dot(self, other):
        return sum(self * other)

    def norm_sqr(self):
        return self.dot(self)

    def norm(self, eps=0):
        return _elementary("sqrt", self.norm_sqr() + eps)

    def normalized(self):
        return self / self.norm()

    def cross(self, other):
        return Vector(self[k - 2] * other[k - 1] - self[k - 1] * other[k - 2] for k in range(3))


class Field:
    """A read from outside gives NaN, since only one that is used must be an error. A `lenient` field gives 0."""

    def __init__(self, dtype, shape, components=0, needs_grad=None):
        self.dtype, self.shape = dtype, (shape,) if isinstance(shape, int) else shape
        self.components, self.needs_grad = components, needs_grad
        self.cells = {}
        self.lenient = self.was_read_outside = False

    def _keep(self, value):
        if self.dtype is not float:
            return self.dtype(value)
        is_cut = self.needs_grad is False or (Oracle.is_off_tape and not self.needs_grad)
        return _cut(value) if is_cut else Z(_raw(value))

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
        if self.components:
            self.cells[at].entries = [self._keep(x) for x in value]
        elif abs(_raw(value)) > _VAST:  # it would soon overflow into the NaN that marks a read from outside
            raise TooClose
        elif at in self.cells and not cmath.isnan(_raw(value)):
            self.cells[at] = self._keep(value)
        elif not self.lenient:
            raise BadIndex

    def load(self, array):
        def number(x):
            return Z(_complex(x)) if self.dtype is float else self.dtype(x)

        for at in np.ndindex(self.shape):
            self.cells[at] = Vector(map(number, array[at]), self._keep) if self.components else number(array[at])

    def to_numpy(self):
        values = [cell.entries if self.components else cell for cell in self.cells.values()]
        return np.array(values, object).reshape(self.shape + (self.components,) * bool(self.components))

    def from_numpy(self, array):
        for at in self.cells:
            self[at] = array[at]

    def copy_from(self, other):
        self.from_numpy(other.to_numpy())

    def fill(self, value):
        for at in self.cells:
            self[at] = [value] * self.components if self.components and not isinstance(value, Vector) else value

    def __deepcopy__(self, memo):
        twin = Field(self.dtype, self.shape, needs_grad=self.needs_grad)
        twin.cells = dict(self.cells)
        return twin


def _field(dtype, shape=None, components=0, needs_grad=None):
    """One with no shape will be placed in a sparse layout."""
    field = Field(dtype, shape or (), components, needs_grad)
    return sparse_oracle.SparseField(field._keep, components, Vector, BadIndex) if shape is None else field


def _dump(item):
    array = item.to_numpy() if isinstance(item, Field) else item
    return np.array([_raw(x) for x in array.flat], complex).reshape(array.shape)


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
        return _cut(found) if self.needs_grad is False else Z(_complex(found))

    def __setitem__(self, index, value):
        self.memory[index] = _cut(value) if Oracle.is_off_tape and not isinstance(self.memory, Field) else value


def _kernel(function):
    """Each annotation converts its argument."""
    signature = inspect.signature(function)

    def convert(kind, value):
        return value if kind is float and isinstance(value, Z) else kind(value)

    @functools.wraps(function)
    def launch(*args, **kwargs):
        given = signature.bind(*args, **kwargs)
        given.apply_defaults()
        return function(*(convert(signature.parameters[name].annotation, x) for name, x in given.arguments.items()))

    return launch


def _atomic(combine):
    def atomic(holder, key, value):
        old = holder[key]
        holder[key] = combine(old, value)
        return old

    return atomic


def _elementary(name, x):
    if isinstance(x, Vector):
        return Vector(_elementary(name, entry) for entry in x)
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
    types=SimpleNamespace(ndarray=_Array, vector=lambda components, dtype: Vector),
    ad=SimpleNamespace(grad_replaced=lambda function: function, grad_for=lambda primal: lambda function: function),
    field=_field,
    ndarray=Field,
    Vector=Vector,
    f64=float,
    f32=lambda x: float(np.float32(x)),
    u1=bool,
    **TYPES,
)


# An array of objects can hold derivatives, and its views share them.
_NUMPY = SimpleNamespace(
    **{name: getattr(np, name) for name in dir(np) if name.startswith(("int", "uint", "float", "True_"))},
    **{name: functools.partial(_elementary, name) for name in ("sin", "cos", "tanh", "sinh", "cosh", "sqrt")},
    array=np.array,
    zeros=lambda shape: np.zeros(shape, object),
    abs=_TI.abs,
    arctan=functools.partial(_elementary, "atan"),
    arctan2=_TI.atan2,
    clip=lambda x, low, high: _min(_max(x, low), high),
    expm1=lambda x: _TI.exp(x) - 1,
    hypot=lambda x, y: _TI.sqrt(x * x + y * y),
    log1p=lambda x: _TI.log(1 + x),
    maximum=_max,
    minimum=_min,
    negative=operator.neg,
    square=lambda x: x * x,
)


class _PassPlaces(ast.NodeTransformer):
    """`ti.atomic_add(x[i], v)` becomes `ti.atomic_add(x, i, v)`."""

    def visit_Call(self, node):
        self.generic_visit(node)
        if getattr(node.func, "attr", "").startswith("atomic_"):
            node.args[:1] = [node.args[0].value, node.args[0].slice]
        return node


class Oracle:
    """With `lenient`, a read outside a field gives 0 and a write there is dropped.

    With `is_off_tape`, only declared memory holds derivatives.
    """

    has_tied = is_off_tape = False  # in the latest program
    cuts, held = (), iter(())  # in the latest run

    def __init__(self, source, *, lenient=False, is_off_tape=False):
        Oracle.has_tied, Oracle.is_off_tape = False, is_off_tape
        self.lenient = lenient
        self.ti = SimpleNamespace(**vars(_TI), **vars(sparse_oracle.names()))
        self.names = {"ti": self.ti, "np": _NUMPY, "range": typed_range, "float": _cut, "max": _max, "min": _min}
        tree = _PassPlaces().visit(ast.parse(source)) if "atomic_" in source else source
        exec(compile(tree, "<oracle>", "exec"), self.names)
        self.fields = [item for item in self.names["DATA"].values() if isinstance(item, Field)]
        for field in self.fields:
            field.lenient = lenient

    @property
    def has_read_outside(self):
        return any(field.was_read_outside for field in self.fields)

    def run(self, start, direction, held=()):
        """The final contents of each field, and their derivatives along `direction`. `held` is another run's `cuts`."""
        Oracle.cuts, Oracle.held = [], iter(held)
        data = self.names["DATA"]
        for node in self.ti.root.below():
            node.active.clear()
            for field in node.fields:
                field.cells.clear()
        for name, values in start.items():
            load = data[name].load if isinstance(data[name], Field) else functools.partial(np.copyto, data[name])
            load(values + 1j * STEP * direction[name] if name in direction else values)
        self.names["run"]()
        final = {name: _dump(item) for name, item in data.items()}
        return {name: z.real for name, z in final.items()}, {name: final[name].imag / STEP for name in direction}
