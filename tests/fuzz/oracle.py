"""Runs a random program as plain Python on complex numbers. The complex step gives derivatives with no rules at all."""

import ast
import cmath
import itertools
import math
import operator
from types import SimpleNamespace

import numpy as np

STEP = 1e-40
_MARGIN = 1e-7


class TooClose(Exception):
    """The program came so near a branch or a kink that rounding could decide it."""


class Z:
    """A complex number that branches on its real part."""

    __slots__ = ("z",)

    def __init__(self, z):
        self.z = z

    def __neg__(self):
        return Z(-self.z)

    def __lt__(self, other):
        return _below(self, other)

    def __gt__(self, other):
        return _below(other, self)


def _raw(x):
    return x.z if isinstance(x, Z) else x


def _below(a, b):
    a, b = _raw(a), _raw(b)
    if abs(a.real - b.real) < _MARGIN:
        raise TooClose
    return a.real < b.real


def _floor(x, dtype=None):
    real = _raw(x).real
    if abs(real - round(real)) < _MARGIN:
        raise TooClose
    return math.floor(real) if dtype else Z(float(math.floor(real)))


def _power(a, b):
    return a * a if b == 2 else cmath.exp(b * cmath.log(a))


for _name, _operation in {**{n: getattr(operator, n) for n in ("add", "sub", "mul", "truediv")}, "pow": _power}.items():
    setattr(Z, f"__{_name}__", lambda a, b, f=_operation: Z(f(a.z, _raw(b))))
    setattr(Z, f"__r{_name}__", lambda a, b, f=_operation: Z(f(b, a.z)))
Z.__mod__ = lambda a, b: a - b * _floor(a / b)


def _max(a, b):
    if isinstance(a, int) and isinstance(b, int):
        return max(a, b)
    return a if _raw(a) == _raw(b) or _below(b, a) else b


def _min(a, b):
    if isinstance(a, int) and isinstance(b, int):
        return min(a, b)
    return a if _raw(a) == _raw(b) or _below(a, b) else b


class Field:
    def __init__(self, dtype, shape, components=0, needs_grad=False):
        self.shape = (shape,) if isinstance(shape, int) else shape
        self.components = components
        self.cells = {}

    def __getitem__(self, key):
        return self.cells[key if isinstance(key, tuple) else () if key is None else (key,)]

    def __setitem__(self, key, value):
        self[key]  # an index outside the field is the generator's mistake
        self.cells[key if isinstance(key, tuple) else () if key is None else (key,)] = value

    def load(self, array):
        def number(x):
            return int(x) if array.dtype.kind == "i" else Z(complex(x))

        for at in np.ndindex(self.shape):
            self.cells[at] = [number(x) for x in array[at]] if self.components else number(array[at])

    def dump(self):
        values = [[_raw(x) for x in cell] if self.components else _raw(cell) for cell in self.cells.values()]
        return np.array(values, complex).reshape(self.shape + (self.components,) * bool(self.components))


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


_TI = SimpleNamespace(
    **{
        name: lambda x, name=name: Z(getattr(cmath, name)(_raw(x)))
        for name in ("sin", "cos", "tan", "tanh", "exp", "log", "sqrt", "asin", "acos")
    },
    atan2=lambda y, x: Z(cmath.atan(_raw(y) / _raw(x))),  # the generator keeps x positive
    abs=lambda x: _max(x, -x),
    floor=_floor,
    max=_max,
    min=_min,
    select=lambda condition, a, b: a if condition else b,
    atomic_add=_atomic(operator.add),
    atomic_max=_atomic(_max),
    atomic_min=_atomic(_min),
    ndrange=lambda *ends: itertools.product(*(range(*pair) for pair in ends)),
    loop_config=lambda **options: None,
    kernel=lambda function: function,
    func=lambda function: function,
    template=lambda: None,
    types=SimpleNamespace(ndarray=lambda: None),
    field=Field,
    ndarray=Field,
    Vector=_Vector,
    f64=float,
    i32=int,
)


class _PassPlaces(ast.NodeTransformer):
    """`ti.atomic_add(x[i], v)` becomes `ti.atomic_add(x, i, v)`."""

    def visit_Call(self, node):
        self.generic_visit(node)
        if getattr(node.func, "attr", "").startswith("atomic_"):
            node.args[:1] = [node.args[0].value, node.args[0].slice]
        return node


class Oracle:
    def __init__(self, source):
        self.names = {"ti": _TI}
        exec(compile(_PassPlaces().visit(ast.parse(source)), "<oracle>", "exec"), self.names)

    def run(self, start, direction):
        """The final contents of each field, and their derivatives along `direction`."""
        data = self.names["DATA"]
        for name, values in start.items():
            data[name].load(values + 1j * STEP * direction[name] if name in direction else values)
        self.names["run"]()
        final = {name: field.dump() for name, field in data.items()}
        return {name: z.real for name, z in final.items()}, {name: final[name].imag / STEP for name in direction}
