import copy
import gc
import subprocess
import sys
import weakref

import numpy as np
import pytest

import adcc as ti
from adcc.lang import registry

Row = ti.types.ndarray(ti.f64, ndim=1)


@ti.kernel
def double_into(source: Row, target: Row):
    for i in source:
        target[i] = 2 * source[i]


@ti.kernel
def add_indices(data: ti.types.ndarray()):
    for I in ti.grouped(data):
        data[I] += 10 * I[0] + I[1]


def test_scalar_arguments_on_the_first_and_on_later_calls():
    x = ti.field(ti.f64, 2)

    @ti.kernel
    def put(i: int, value: float = 1.5):
        x[i] = value

    for _ in range(2):
        put(np.int64(0))
        put(value=np.float32(2), i=True)
        assert x.to_numpy().tolist() == [1.5, 2]
        put(0, 1e300)
        assert x[0] == np.inf
        for bad in [(0.5, 1), (2**31, 1), (0, "one"), (0, x), (), (0, 1, 2)]:
            with pytest.raises(ti.TaichiRuntimeTypeError, match="bad-argument"):
                put(*bad)


def test_templates_specialise_by_value_and_type():
    @ti.kernel
    def show(value: ti.template(), offset: int):
        return value, offset

    for value in (1, 1.0, True, 1, (1, 2), (1, 2.0), [1, 2]):
        assert repr(show(value, 5)) == repr((value, 5))


def test_field_templates():
    a, b = ti.field(int, ()), ti.field(int, ())

    @ti.kernel
    def add(target: ti.template(), amount: int) -> int:
        target[None] += amount
        return target[None]

    assert [add(a, 1), add(b, 2), add(a, 3), add(b, amount=4)] == [1, 2, 4, 6]
    assert (a._storage.name, b._storage.name) == ("a", "b")
    with pytest.raises(TypeError):
        add(a, 1, 2)


@ti.data_oriented
class Counter:
    def __init__(self):
        self.count = ti.field(int, ())

    @property
    def stride(self):
        return 2

    @ti.func
    def amount(self, times):
        return times * self.stride

    @ti.kernel
    def advance(self, times: int):
        self.count[None] += self.amount(times)

    @staticmethod
    @ti.kernel
    def square(n: int) -> int:
        return n * n


class FastCounter(Counter):
    @ti.func
    def amount(self, times):
        return 100 * super().amount(times)

    def advance(self, times):
        super().advance(times)
        Counter.advance(self, 1)


def test_methods_inheritance_and_copies():
    slow, fast = Counter(), FastCounter()
    slow.advance(1)
    twin = copy.copy(slow)
    twin.count = ti.field(int, ())
    for counter in (slow, fast, twin, fast):
        counter.advance(3)
    assert [counter.count[None] for counter in (slow, fast, twin)] == [8, 1600, 6]
    assert slow.square(3) == 9
    assert Counter.advance in registry.defined_kernels()
    assert slow.advance not in registry.defined_kernels()


def test_an_object_dies_with_its_compiled_methods():
    counter = Counter()
    counter.advance(1)
    alive = weakref.ref(counter)
    del counter
    gc.collect()
    assert alive() is None


ARRAYS = {
    "plain": lambda: np.ones((2, 3)),
    "integers": lambda: np.ones((2, 3), np.int16),
    "fortran": lambda: np.ones((2, 3), order="F"),
    "strided": lambda: np.ones((4, 6))[::2, ::-2],
    "byte-swapped": lambda: np.ones((2, 3), np.dtype("f4").newbyteorder()),
    "unaligned": lambda: np.ndarray((2, 3), "f8", bytearray(b"\0" + np.ones(6).tobytes()), 1),
    "empty": lambda: np.ones((0, 3)),
}


@pytest.mark.parametrize("kind", ARRAYS)
def test_numpy_arrays_of_any_layout(kind):
    data = ARRAYS[kind]()
    add_indices(data)
    assert data.tolist() == [[1, 2, 3], [11, 12, 13]][: len(data)]


def test_one_compilation_serves_every_shape():
    programs = {add_indices._specialise(data)[0] for data in (np.ones((1, 1)), ti.ndarray(ti.f64, (5, 2)))}
    assert len(programs) == 1


def test_read_only_arrays():
    constant, target = np.broadcast_to(3.0, 2), np.zeros(2)
    double_into(constant, target)
    assert target.tolist() == [6, 6]
    target.flags.writeable = False
    with pytest.raises(ti.AdccError, match="writes to `target`, but that array is read-only"):
        double_into(constant, target)


def test_an_array_that_changes_between_launches():
    data = np.zeros((2, 3))
    add_indices(data)
    add_indices(data)
    assert data.tolist() == [[0, 2, 4], [20, 22, 24]]
    data.fill(0)
    add_indices(data.reshape(3, 2))
    assert data.tolist() == [[0, 1, 10], [11, 20, 21]]
    data.fill(0)
    add_indices(data.view(np.int64))
    assert data.view(np.int64).tolist() == [[0, 1, 2], [10, 11, 12]]
    square = np.zeros((2, 2))
    add_indices(square)
    add_indices(square.T)
    assert square.tolist() == [[0, 11], [11, 22]]
    square.flags.writeable = False
    with pytest.raises(ti.AdccError, match="read-only"):
        add_indices(square)


def test_a_launch_keeps_no_array_alive():
    for make in (np.ones, lambda shape: ti.ndarray(ti.f64, shape)):
        data = make((2, 2))
        add_indices(data)
        add_indices(data)
        alive = weakref.ref(data)
        del data
        gc.collect()
        assert alive() is None


def test_a_tape_sees_an_array_that_was_launched_before_it():
    x, loss = (ti.field(ti.f64, (), needs_grad=True) for _ in range(2))

    @ti.kernel
    def weigh(weights: Row):
        loss[None] += x[None] * weights[0]

    weights = np.array([3.0])
    weigh(weights)
    with ti.ad.Tape(loss):
        weigh(weights)
        weights[0] = 4
        weigh(weights)
    assert x.grad[None] == 7


def test_shared_and_overlapping_memory():
    data = np.arange(4.0)
    double_into(data, data[:])
    double_into(data[::2], data[::2])
    double_into(data[::2], data[1::2])
    assert data.tolist() == [0, 0, 8, 16]
    assert len(double_into._specialise(data, data[:])[2]) == 1
    with pytest.raises(ti.AdccError, match="partly overlaps"):
        double_into(data[1:], data[:-1])


@pytest.mark.parametrize(
    ("argument", "text"),
    [
        (np.zeros(2, np.float32), "an array of f64, but is one of f32"),
        (np.zeros((2, 2)), "ndim=1"),
        (np.zeros(2, complex), "complex128"),
        ([1.0, 2.0], "a list of 2"),
    ],
)
def test_wrong_arrays(argument, text):
    with pytest.raises(TypeError, match=text):
        double_into(argument, np.zeros(2))


def test_arrays_of_vectors_and_clamped_indices():
    @ti.kernel
    def shift(points: ti.types.ndarray(ti.math.vec2, 1), steps: ti.types.ndarray(boundary="clamp")):
        for i in points:
            points[i] = points[i].yx + steps[i - 1]

    plain, wrapped = np.arange(8, dtype=np.float32).reshape(4, 2), ti.Vector.ndarray(2, float, 4)
    wrapped.from_numpy(plain)
    for points in (plain, wrapped):
        shift(points, np.array([10, 20]))
    assert plain.tolist() == wrapped.to_numpy().tolist() == [[11, 10], [13, 12], [25, 24], [27, 26]]
    with pytest.raises(TypeError, match="last axes"):
        shift(np.zeros((4, 3), np.float32), np.zeros(1))


def test_nested_tuples():
    field = ti.field(float, 2)
    field.fill(100)

    @ti.kernel
    def typed(parts: tuple[Row, tuple[ti.template(), float]]):
        row, (other, gain) = parts
        for i in row:
            row[i] += other[i] * gain

    @ti.kernel
    def inferred(gain: int, parts: tuple) -> float:
        return gain * (parts[0][1] + parts[1][0][0] * parts[1][1] + parts[2].y)

    row = np.array([1.0, 2.0])
    typed((row, (field, 2)))
    assert row.tolist() == [201, 202]
    assert inferred(2, (row, (field, 0.5), ti.Vector([1, 2]))) == 508
    assert inferred(1, (field, (row, 2), ti.Vector([1, 0.5]))) == 502.5
    with pytest.raises(TypeError, match=r"`parts\[1\]` must be a tuple of 2"):
        typed((row, (field,)))


def test_tensors_are_used_in_place_with_their_gradients():
    torch = pytest.importorskip("torch")

    @ti.kernel
    def mark(data: Row):
        for i in data:
            data[i] += 1
            data.grad[i] += i

    tensor = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    mark(tensor)
    assert (tensor.tolist(), tensor.grad.tolist()) == ([1, 1, 1], [0, 1, 2])
    columns = torch.zeros(3, 2).T
    add_indices(columns)
    assert columns.tolist() == [[0, 1, 2], [10, 11, 12]]
    with pytest.raises(TypeError, match="not contiguous"):
        mark(tensor[::2])


def test_importing_adcc_loads_nothing_heavy():
    script = "import adcc, sys; print({'numpy', 'llvmlite'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "set()\n"


def test_every_public_name_resolves():
    assert [name for name in ti.__all__ if not hasattr(ti, name)] == []
