"""The tape saves rows, columns and corners, and finds them through the indices that memory holds at the launch."""

import contextlib
import itertools

import numpy as np
import pytest

import adcc as ti
from adcc.tape.context import Context
from adcc.tape.recorder import Recorder
from adcc.tape.spares import Loan
from tests.fuzz.compare import Loaded
from tests.fuzz.steps import generate_steps
from tests.support import close, field, noise


def saved_by(run):
    with (recorder := Recorder()).opened():
        run()
    return recorder


@pytest.mark.parametrize("n", [20, 96])
def test_elimination_with_pivoting_saves_next_to_nothing(n):
    ti.init(default_fp=ti.f64)
    start = np.random.default_rng(n).standard_normal((n, n))
    u, pivot, loss = field(start), field(np.zeros(n, int)), field(0.0)

    @ti.kernel
    def choose(k: ti.i32):
        best = k
        ti.loop_config(serialize=True)
        for i in range(k + 1, n):
            if abs(u[i, k]) > abs(u[best, k]):
                best = i
        pivot[k] = best

    @ti.kernel
    def eliminate(k: ti.i32):
        for j in range(k, n):
            u[k, j], u[pivot[k], j] = u[pivot[k], j], u[k, j]
        for i in range(k + 1, n):
            ratio = u[i, k] / u[k, k]
            for j in range(k + 1, n):
                u[i, j] -= ratio * u[k, j]
        loss[None] += ti.log(abs(u[k, k]))

    recorder = saved_by(lambda: [(choose(k), eliminate(k)) for k in range(n)])
    assert recorder._meter.bytes < 2 * start.nbytes
    final, loss.grad[None] = u.to_numpy(), 1
    recorder.backward()
    close(u.grad, np.linalg.inv(start).T, 1e-9)
    np.testing.assert_array_equal(u.to_numpy(), final)


@pytest.mark.parametrize("dtype", [ti.i8, ti.u8, ti.i32, ti.i64])
@pytest.mark.parametrize("is_read_before_the_loop", [False, True])
def test_a_step_that_a_field_counts_needs_no_row_saved(dtype, is_read_before_the_loop):
    steps = 200 if dtype is ti.u8 else 100
    x, now = field(noise(steps + 1, 64)), field(0, dtype=dtype)

    @ti.kernel
    def step():
        earlier = ti.cast(now[None], ti.i32)
        for i in range(64):
            t = earlier if ti.static(is_read_before_the_loop) else ti.cast(now[None], ti.i32)
            x[t + 1, i] = ti.sin(x[t, i])
        now[None] += ti.cast(1, dtype)

    recorder = saved_by(lambda: [step() for _ in range(steps)])
    assert recorder._meter.bytes <= 8 * steps
    x.grad[steps, 3] = 1
    recorder.backward()
    close(x.grad[0, 3], np.prod(np.cos(x.to_numpy()[:-1, 3])))


@pytest.mark.parametrize("row", [-1, 4, 2**31 - 1])
@pytest.mark.parametrize("is_in_table", [False, True])
def test_a_bad_row_is_the_kernels_error(row, is_in_table):
    x, table, loss = field(noise(4, 8)), field([0, row, 1, 2]), field(0.0)

    @ti.kernel
    def bend(k: ti.i32):
        for i in range(8):
            x[table[k], i] = ti.sin(x[table[k], i])

    with pytest.raises(ti.AdccError, match=str(row)), ti.ad.Tape(loss):
        bend(1 if is_in_table else row)


@pytest.mark.parametrize("dtype", [ti.f16, ti.f32, ti.f64])
@pytest.mark.parametrize("shape", [(3, 5, 4), (20, 17, 2), (1, 40, 1)])
def test_boxes_of_any_layout_are_put_back(dtype, shape):
    x, rng = ti.Vector.field(3, dtype, shape, needs_grad=True), np.random.default_rng(0)
    x.from_numpy(start := noise(*shape, 3).astype(dtype.numpy))

    @ti.kernel
    def bend(a: ti.i32, b: ti.i32, c: ti.i32, d: ti.i32):
        for i, j, k in ti.ndrange((a, b), (c, d), shape[2]):
            x[i, j, k][1] = ti.sin(x[i, j, k][1] * x[i, j, k][2])

    boxes = [[int(end) for n in shape[:2] for end in np.sort(rng.integers(0, n + 1, 2))] for _ in range(30)]
    recorder = saved_by(lambda: [bend(*box) for box in boxes])
    assert (x.to_numpy() != start).any()
    recorder._undo.commands.restore_only(0, len(recorder._undo.commands.functions))
    np.testing.assert_array_equal(x.to_numpy(), start)


@pytest.mark.parametrize("size", [2048, 8192, 65536])
def test_large_dense_saves_give_the_gradient_tape_after_tape(size):
    x, y, loss = field(noise(size)), field(noise(size)), field(0.0)

    @ti.kernel
    def bend(n: ti.i32):
        for i in range(n):
            x[i] = ti.sin(x[i] * y[i])

    @ti.kernel
    def add_up():
        for i in x:
            loss[None] += x[i]

    for seed in range(3):
        x.from_numpy(start := noise(size, seed=seed))
        expected = start + 1e-30j
        with ti.ad.Tape(loss):
            for k in range(40):
                bend(n := size - k % 2)
                expected[:n] = np.sin(expected[:n] * noise(size)[:n])
                if k == 20:
                    y.fill(0)
                    y.from_numpy(noise(size))
            add_up()
        np.testing.assert_allclose(x.grad.to_numpy(), expected.imag / 1e-30, rtol=1e-11)


def test_an_interrupted_save_loses_no_earlier_value(monkeypatch):
    x, y, loss = field(noise(4096)), field(noise(4096)), field(0.0)
    room, calls = Loan.room, itertools.count()

    def interrupted(self, *request):
        if next(calls) == 5:
            raise KeyboardInterrupt
        return room(self, *request)

    @ti.kernel
    def bend():
        for i in x:
            x[i], y[i] = ti.sin(x[i]), ti.sin(y[i])
            loss[None] += x[i] + y[i]

    monkeypatch.setattr(Loan, "room", interrupted)
    with ti.ad.Tape(loss):
        for _ in range(8):
            with contextlib.suppress(KeyboardInterrupt):
                bend()
    values, total = noise(4096) + 1e-30j, 0
    for _ in range(7):
        total = total + (values := np.sin(values))
    close(x.grad, total.imag / 1e-30)
    close(y.grad, total.imag / 1e-30)


class Undoing(Context):
    """Takes each launch on a tape that needs everything, undoes it, and then takes it for good."""

    launches = 0

    def launch(self, program, scalars, arrays):
        storages, recorder = program.storages(arrays).values(), Recorder()
        before = [storage.values.tobytes() for storage in storages]
        recorder._undo.need_everything()
        recorder.launch(program, scalars, arrays)
        recorder._undo.commands.restore_only(0, len(recorder._undo.commands.functions))
        assert [storage.values.tobytes() for storage in storages] == before
        self.launches += 1
        return super().launch(program, scalars, arrays)


@pytest.mark.parametrize("seed", range(100, 110))
def test_the_boxes_of_random_kernels_cover_what_they_write(seed):
    ti.init(default_fp=ti.f64)
    program = Loaded(generate_steps(seed), seed)
    with (context := Undoing()).opened():
        program.run()
    assert context.launches >= 7
