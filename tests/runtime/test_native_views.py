import numpy as np
import pytest

from adcc.runtime import native


@pytest.fixture(autouse=True)
def three_threads():
    native.set_threads(3)
    yield
    native.set_threads(None)


def random_view(rng, shape, dtype):
    """An array of nonzero bytes, and a function that takes the same strided view of `shape` from it or a copy."""
    order = rng.permutation(len(shape)) if rng.random() < 0.5 else np.arange(len(shape))
    steps, margins = rng.choice([1, 1, 1, -1, 2], len(shape)), rng.choice([0, 0, 1], len(shape))
    sizes = [shape[axis] * abs(step) + margin for axis, step, margin in zip(order, steps, margins, strict=True)]
    base = rng.integers(1, 100, int(np.prod(sizes)) * np.dtype(dtype).itemsize, np.uint8).view(dtype).reshape(sizes)
    trim = tuple(slice(margin, None) for margin in margins)
    stride = tuple(slice(None, None, step) for step in steps)
    return base, lambda array: array[*trim, ...][*stride, ...].transpose(np.argsort(order))


@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.float32, np.float64, np.complex128])
@pytest.mark.parametrize("shape", [(), (0, 3), (1,), (77,), (5, 1, 40), (2, 3, 4, 5), (100_003,), (211, 149, 3)])
def test_calls_match_numpy_and_touch_nothing_else(shape, dtype):
    rng = np.random.default_rng(0)
    for _ in range(8):
        (target, dst), (source, src) = random_view(rng, shape, dtype), random_view(rng, shape, dtype)
        expected = target.copy()
        for call, value in [
            (native.copy_call(dst(target), src(source)), src(source)),
            (native.zero_call(dst(target)), 0),
        ]:
            dst(expected)[...] = value
            assert native.Replay([call[0]], [call[1]]).run() == (0, 1)
            assert target.tobytes() == expected.tobytes()


@pytest.mark.parametrize("index", [np.s_[1:-1], np.s_[:, 3:-2], np.s_[:, 1:4000], np.s_[3:5, 7:9]])
def test_zeroing_large_arrays(index):
    array = np.ones((4301, 5003), np.uint8)
    native.zero(array[index])
    assert not array[index].any()
    assert np.count_nonzero(array) == array.size - array[index].size


def test_copy_from_a_broadcast():
    src = np.broadcast_to(np.arange(500.0), (500, 500))
    dst = np.empty((500, 500))
    native.copy(dst, src)
    assert np.array_equal(dst, src)


def test_the_address_of_a_view():
    view = np.zeros((4, 5))[1:, ::-2]
    assert native.address(view) == view.ctypes.data


def test_overlap():
    array = np.arange(500_000)
    native.copy(array[1:], array[:-1])
    assert np.array_equal(array[1:], np.arange(499_999))


@pytest.mark.parametrize(
    ("dst", "src", "message"),
    [
        (np.zeros(3), np.zeros(4), "shape"),
        (np.zeros(3), np.zeros(3, np.float32), "float32"),
        (np.broadcast_to(0.0, 3), np.zeros(3), "read-only"),
        (np.zeros(3, object), np.zeros(3, object), "objects"),
    ],
)
def test_bad_copies(dst, src, message):
    with pytest.raises(ValueError, match=message):
        native.copy_call(dst, src)
