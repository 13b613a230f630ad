"""A chain is right or an error when the log runs out of room."""

import gc
import weakref

import numpy as np
import pytest

import adcc as ti
from adcc.runtime import log
from tests.chains.support import START, N, bend, bend_arrays, bent, clear, copy, cube, ndarray
from tests.support import close, complex_step, field

pytestmark = pytest.mark.filterwarnings("error")


def test_what_is_gone_is_an_error_that_names_the_launch(no_copies):
    x, y = field(START), field(np.zeros(N))
    cube(x, y), clear(x)
    with pytest.raises(ti.KernelError, match=r"(?s)`cube.grad\(\)` needs values of `x` that `clear` overwrote.*Tape"):
        cube.grad(x, y)


def test_a_chain_longer_than_the_log_is_right_or_an_error(short_log):
    x, u, axis = field(START), field(np.ones(N)), field(np.tile(START, (1001, 1)))

    @ti.kernel
    def advance(t: ti.i32):
        for i in range(N):
            axis[t + 1, i] = axis[t, i] + 1e-3 * ti.sin(axis[t, i])

    def twin(v):
        for _ in range(1000):
            v = v + 1e-3 * np.sin(v)
        return v[0]

    for t in range(1000):
        advance(t)
    axis.grad[1000, 0] = 1
    for t in reversed(range(1000)):
        advance.grad(t)
    close(axis.grad.to_numpy()[0], complex_step(twin, START))
    for _ in range(1000):
        bend(x, u)
    x.grad.fill(1)
    with pytest.raises(ti.KernelError, match="no longer kept"):
        [bend.grad(x, u) for _ in range(1000)]


@pytest.mark.parametrize("steps", range(300, 306))
def test_the_last_launch_dropped_from_the_log_does_not_lend_its_values_to_earlier_ones(short_log, steps):
    x, y = field(START), field(np.zeros(N))
    for _ in range(steps):
        cube(x, y), copy(y, x)
    x.grad.fill(1)
    with pytest.raises(ti.KernelError, match="no longer kept"):
        [(copy.grad(y, x), cube.grad(x, y)) for _ in range(steps)]


def test_many_epochs_with_an_update_from_the_gradients(short_log):
    x, u, expected = field(START), field(np.ones(N)), np.ones(N)

    @ti.kernel
    def descend():
        for i in u:
            u[i] -= 0.01 * u.grad[i]

    def twin(v):
        state = START
        for _ in range(8):
            state = np.sin(state) * v + 0.5
        return state.sum()

    for _ in range(60):
        x.from_numpy(START)
        for _ in range(8):
            bend(x, u)
        x.grad.fill(1), u.grad.fill(0)
        for _ in range(8):
            bend.grad(x, u)
        descend()
        expected = expected - 0.01 * complex_step(twin, expected)
    close(u, expected)


def test_a_launch_before_init_is_not_taken_for_none():
    x, u = ndarray(START), ndarray(np.ones(N))
    bend_arrays(x, u)
    ti.init(default_fp=ti.f64)
    with pytest.raises(ti.KernelError, match="no longer kept"):
        bend_arrays.grad(x, u)


def test_the_log_is_bounded_and_keeps_nothing_alive(short_log):
    def run(x, u):
        for _ in range(20_000):
            bend_arrays(x, u)
        return [weakref.ref(x._storage), weakref.ref(u)]

    alive = run(ndarray(START), np.ones(N))
    assert log.log.end - log.log.base <= 4 * log._BATCH  # a short segment holds one batch
    gc.collect()
    assert [ref() for ref in alive] == [None, None]


def test_a_long_loop_of_writes_does_not_push_the_launches_out(monkeypatch):
    monkeypatch.setattr(log, "SEGMENT", 1 << 20)
    x, u = field(START), field(np.ones(N))
    for value in (0.7, 0.9):
        bend(x, u)
        for k in range(30_000):
            u[k % N] = value
    bend(x, u)
    x.grad.fill(1)
    for _ in range(3):
        bend.grad(x, u)
    close(x.grad, bent([1, 0.7, 0.9]))
