"""`gather_nd`, `scatter_nd` and `ti.algorithms` against NumPy."""

import numpy as np
import pytest

import adcc as ti

# The data's shape, the coordinates in each index, and the shape of the set of indices.
SHAPES = [((5,), 1, (7,)), ((2, 3), 2, (2,)), ((3, 2, 4), 1, (2, 3)), ((2, 3, 2, 2, 3), 3, (4, 1, 2)), ((3, 4), 2, ())]


def holding(kind, values, needs_grad=False):
    if kind == "numpy":
        return values
    if kind == "tensor":
        return pytest.importorskip("torch").tensor(values, requires_grad=needs_grad)
    make = ti.field if kind == "field" else ti.ndarray
    made = make(ti.lang.util.to_taichi_type(values.dtype), values.shape, needs_grad=needs_grad)
    made.from_numpy(values)
    return made


def contents(array):
    return array.to_numpy() if hasattr(array, "to_numpy") else np.asarray(array)


def sample(shape, count, lead):
    rng = np.random.default_rng(0)
    return rng.normal(size=shape), np.array([rng.integers(0, extent, lead) for extent in shape[:count]])


def scattered(updates, where, shape):
    total = np.zeros(shape)
    np.add.at(total, tuple(where), updates)
    return total


@pytest.mark.parametrize("kind", ["field", "ndarray", "numpy", "tensor"])
@pytest.mark.parametrize("axis", [0, -1])
@pytest.mark.parametrize(("shape", "count", "lead"), SHAPES)
def test_values(kind, axis, shape, count, lead):
    data, where = sample(shape, count, lead)
    wanted = np.asarray(data[tuple(where)])
    indices = holding(kind, np.moveaxis(where, 0, axis))
    picked, spread = holding(kind, np.ones_like(wanted)), holding(kind, np.ones(shape))
    ti.gather_nd(holding(kind, data), indices, picked, index_axis=axis)
    ti.scatter_nd(picked, indices, spread, index_axis=axis)
    np.testing.assert_array_equal(contents(picked), wanted)
    np.testing.assert_allclose(contents(spread), scattered(wanted, where, shape), rtol=1e-14)


@pytest.mark.parametrize("kind", ["field", "ndarray", "tensor"])
@pytest.mark.parametrize(("shape", "count", "lead"), SHAPES[:3])
def test_first_and_second_order(kind, shape, count, lead):
    ti.init(default_fp=ti.f64)
    values, where = sample(shape, count, lead)
    data, picked, spread = (holding(kind, array, True) for array in (values, values[tuple(where)], values))
    loss = ti.field(float, (), needs_grad=True)

    @ti.kernel
    def cubes(array: ti.types.ndarray()):
        for index in ti.grouped(array):
            loss[None] += array[index] ** 3

    def run():
        ti.gather_nd(data, where, picked)
        ti.scatter_nd(picked, where, spread)
        cubes(spread)

    repeats, direction = scattered(1, where, shape), np.cos(values)
    np.testing.assert_allclose(ti.ad.hvp(run, loss, data, direction), 6 * repeats**3 * values * direction, atol=1e-12)
    with ti.ad.Tape(loss):
        run()
    np.testing.assert_allclose(contents(data.grad), 3 * repeats**3 * values**2, atol=1e-12)


@pytest.mark.parametrize("vectors", [ti.Vector.field, ti.Vector.ndarray])
def test_the_axes_of_elements_count_as_axes(vectors):
    values, where = sample((4, 3), 2, (5,))
    data, indices, rows = vectors(3, ti.f64, 4), vectors(2, ti.i32, 5), vectors(3, ti.f64, 5)
    data.from_numpy(values)
    indices.from_numpy(where.T)
    picked = np.zeros(5)
    ti.gather_nd(data, indices, picked, index_axis=-1)
    ti.gather_nd(data, where[:1].astype(np.uint8), rows)
    np.testing.assert_array_equal(picked, values[tuple(where)])
    np.testing.assert_array_equal(rows.to_numpy(), values[where[0]])
    ti.scatter_nd(picked, indices, data, index_axis=-1)
    np.testing.assert_allclose(data.to_numpy(), scattered(picked, where, (4, 3)))


def test_offsets_do_not_count_and_no_indices_give_zeros():
    data, out = ti.field(int, 3, offset=-5), np.zeros(2, np.int32)
    data.from_numpy(np.array([7, 8, 9]))
    ti.gather_nd(data, np.array([[2, 0]]), out)
    ti.scatter_nd(out[:0], np.zeros((1, 0), int), data)
    assert (out.tolist(), data.to_numpy().tolist()) == ([9, 7], [0, 0, 0])


@pytest.mark.parametrize("bounds", ["error", "warn"])
@pytest.mark.parametrize("bad", [-1, 3, 2**32, -(2**32)])
def test_a_bad_index_is_an_error_at_the_callers_line(bounds, bad):
    ti.init(bounds=bounds)
    ti.gather_nd(np.ones((2, 3)), np.array([[0], [0]]), np.ones(1))
    for move, first, last in (ti.gather_nd, (2, 3), 1), (ti.scatter_nd, 1, (2, 3)):
        with pytest.raises(ti.KernelError, match=f"holds {bad}, .* axis 1, whose size is 3\n.*move\\(np.ones"):
            move(np.ones(first), np.array([[0], [bad]]), np.ones(last))


SAME = np.ones(2)


@pytest.mark.parametrize(
    ("data", "indices", "out", "axis", "message"),
    [
        (np.ones((2, 3)), np.zeros((1, 4), int), np.ones((4, 2)), 0, r"must have the shape \(4, 3\)"),
        (np.ones((2, 3)), np.zeros((4, 2), int), np.ones(4), 0, "has 4 coordinates"),
        (np.ones(2), np.zeros((1, 2), int), np.ones(2), 2, "has no axis 2"),
        (np.ones(2), np.zeros((1, 2)), np.ones(2), 0, "must hold integers"),
        (np.ones(2), np.zeros((1, 2), int), np.ones(2, int), 0, "`out` holds i64"),
        (np.ones(2), [[0, 1]], np.ones(2), 0, "`indices` must be an array"),
        (SAME, np.zeros((1, 2), int), SAME, 0, "shares memory"),
    ],
)
def test_bad_arguments_are_errors(data, indices, out, axis, message):
    with pytest.raises(ti.AdccError, match=message):
        ti.gather_nd(data, indices, out, index_axis=axis)


def test_sorting_and_prefix_sums_pass_gradients():
    keys, values = holding("field", np.array([3, 1, 2, 1])), holding("field", np.array([1.0, 2, 3, 4]), True)

    def run():
        ti.algorithms.parallel_sort(keys, values)
        ti.algorithms.PrefixSumExecutor(4).run(values)

    np.testing.assert_array_equal(ti.ad.jacobian(run, values, values), np.eye(4)[[1, 3, 2, 0]].cumsum(0))
    run()
    assert (keys.to_numpy().tolist(), values.to_numpy().tolist()) == ([1, 1, 2, 3], [2, 6, 9, 10])


def test_rescale_index():
    fine, coarse = ti.field(int, (8, 2)), ti.field(int, (2, 6))

    @ti.kernel
    def run(i: int, j: int):
        return ti.rescale_index(fine, coarse, [i, j])

    assert run(7, 1).to_list() == [1, 3]
