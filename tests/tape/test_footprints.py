"""What a tape saves and does follows the elements, fields and arrays that a program really touches."""

import runpy
from pathlib import Path

import numpy as np
import pytest

import adcc as ti
from adcc.ir.diagnostics import AdccError
from adcc.tape import checkpoints, probing, reverse, watch
from adcc.tape.recorder import Recorder
from tests.support import close, field, noise

STEPS, WIDTH = 200, 64
SIZE = (STEPS + 1) * WIDTH

long_tapes = runpy.run_path(str(Path(__file__).parents[2] / "benchmarks" / "long_tapes.py"))


class Rollouts:
    """Each method makes a step that writes `WIDTH` elements of `x`, or fewer."""

    def __init__(self):
        self.x, self.loss = ti.Vector.field(2, ti.f64, (STEPS + 1, WIDTH), needs_grad=True), field(0.0)
        self.now, self.ages = field(0), field(np.zeros(WIDTH, int))
        self.table = field(np.random.default_rng(0).integers(STEPS, size=(STEPS, WIDTH)))

    def reset(self):
        self.x.from_numpy(noise(STEPS + 1, WIDTH, 2))
        self.now.fill(0)
        self.ages.fill(0)

    def counter(self):
        x, now, zeros = self.x, self.now, self.ages

        @ti.kernel
        def step(t: ti.i32):
            for i in range(WIDTH):
                x[now[None] + 1 + zeros[i], i] = ti.sin(x[now[None] + zeros[i], i])
            now[None] += 1

        return step

    def counter_read_before_the_loop(self):
        x, now, zeros = self.x, self.now, self.ages

        @ti.kernel
        def step(t: ti.i32):
            later = ti.atomic_add(now[None], 1) + 1
            for i in range(WIDTH):
                x[later + zeros[i], i] = ti.sin(x[later - 1 + zeros[i], i])
            for i in range(WIDTH):
                x[later, i] *= x[later - 1, i]

        return step

    def age_of_each_particle(self):
        x, ages = self.x, self.ages

        @ti.kernel
        def step(t: ti.i32):
            for i in range(WIDTH):
                if (t + i) % 3:
                    ages[i] += 1
                    x[ages[i], i] = ti.sin(x[ages[i] - 1, i])

        return step

    def sparse_in_place(self):
        x, table = self.x, self.table

        @ti.kernel
        def step(t: ti.i32):
            for i in range(WIDTH):
                x[table[t, i], i // 2] = ti.sin(x[table[t, i], i // 2])

        return step

    def steered_by_itself(self):
        x, table = self.x, self.table

        @ti.kernel
        def step(t: ti.i32):
            for i in range(WIDTH // 2):
                row = table[t, i] % 16
                while x[row, i // 4][0] > 0.5:
                    x[row, i // 4] *= ti.cos(x[row, i // 4]) * 0.9
                x[row + 1, i // 4] += 0.3 * x[row, i // 4] ** 2

        return step

    def guarded(self):
        x, table = self.x, self.table

        @ti.kernel
        def step(t: ti.i32):
            for row, i in ti.ndrange(STEPS, WIDTH):
                if table[row, i] == t:
                    x[row, i] = ti.sin(x[row, i])

        return step

    def sometimes_dense(self):
        x, table = self.x, self.table

        @ti.kernel
        def step(t: ti.i32):
            for k in range(SIZE if t == STEPS - 20 else 5):
                if x[table[t, 0], k % WIDTH][0] > 0.1:
                    x[table[t, 0], k % WIDTH] += 1e-3 * ti.sin(x[table[t, 0], k % WIDTH])

        return step

    def runner(self, step):
        x, loss = self.x, self.loss

        @ti.kernel
        def add_up():
            for row, i in x:
                loss[None] += x[row, i].norm_sqr()

        def run():
            for t in range(STEPS):
                step(t)
            add_up()

        return run

    def taped(self, run, **options):
        self.reset()
        with ti.ad.Tape(self.loss, **options):
            run()
        return self.x.to_numpy().tobytes(), self.x.grad.to_numpy().tobytes()


SPARSE = ["counter", "counter_read_before_the_loop", "age_of_each_particle", "sparse_in_place", "steered_by_itself"]


@pytest.mark.parametrize("kind", [*SPARSE, "guarded", "sometimes_dense"])
def test_logging_elements_saves_little_and_gives_the_bits_that_copying_boxes_does(kind, monkeypatch):
    rollouts = Rollouts()
    run, whole = rollouts.runner(getattr(rollouts, kind)()), SIZE * 16

    def second_order():
        rollouts.reset()
        return ti.ad.hvp(run, rollouts.loss, rollouts.x, noise(STEPS + 1, WIDTH, 2, seed=1)).tobytes()

    with monkeypatch.context() as patch:
        patch.setattr(watch, "LEAST_BOX", 2**62)
        expected, curvature = rollouts.taped(run), second_order()
    rollouts.reset()
    with (recorder := Recorder()).opened():
        run()
    assert recorder._undo.meter.bytes < (30 if kind == "sometimes_dense" else 12) * whole
    assert rollouts.taped(run) == expected
    assert rollouts.taped(run, memory_limit=10 * whole) == expected
    assert second_order() == curvature


@pytest.mark.parametrize("kind", SPARSE)
def test_a_limit_cuts_light_steps_into_few_runs(kind, monkeypatch):
    rollouts, runs = Rollouts(), []
    run = rollouts.runner(getattr(rollouts, kind)())
    monkeypatch.setattr(checkpoints, "UndoLog", lambda *args, **kw: runs.append(1) or reverse.UndoLog(*args, **kw))
    rollouts.taped(run, memory_limit=10 * SIZE * 16)
    assert 0 < len(runs) < STEPS / 8


def test_a_bad_index_is_reported_while_elements_are_logged():
    rollouts = Rollouts()
    step = rollouts.counter()
    with pytest.raises(AdccError, match=str(STEPS + 1)), ti.ad.Tape(rollouts.loss):
        [step(t) for t in range(STEPS + 1)]


def test_dense_scatters_and_exact_reads_compile_no_probe(monkeypatch):
    x, grid, control, loss = field(noise(4096)), field(np.zeros(4096)), field(np.zeros(100)), field(0.0)
    cells = field(np.random.default_rng(0).integers(4096, size=4096))

    @ti.kernel
    def step(t: ti.i32):
        for i in x:
            grid[cells[i]] += control[2 * t] * ti.sin(x[i])
        for i in x:
            x[i] += 0.01 * ti.sin(grid[cells[i]])
        loss[None] += control[2 * t] ** 2

    monkeypatch.setattr(probing.Probe, "__init__", None)
    with ti.ad.Tape(loss):
        for t in range(50):
            control[2 * t] = t
            step(t)
    close(control.grad.to_numpy()[::2], 2 * np.arange(50))


@pytest.mark.parametrize("case", long_tapes["CASES"], ids=lambda case: case.__name__)
def test_ten_times_as_many_run_about_ten_times_as_much_python(case):
    if "tensor" in case.__name__:
        pytest.importorskip("torch")
    count = 6 if case.__name__.endswith("fields") else 40
    few, many = (long_tapes["lines"](long_tapes["prepared"](case, n)) for n in (count, 10 * count))
    assert many < 13 * few


@ti.kernel
def advance(old: ti.types.ndarray(), new: ti.types.ndarray(), x: ti.template()):
    for i in new:
        new[i] = 0.5 * new[i] + ti.sin(old[i] + x[i])
    for i in x:
        x[i] = ti.sin(x[i]) * new[i % 4]


@pytest.mark.parametrize("arrays", [12, 40, 121])
@pytest.mark.parametrize("are_rows", [False, True])
def test_many_written_arrays_under_a_limit_keep_their_values_and_pass_gradients_on(arrays, are_rows):
    x, loss = field(noise(256)), field(0.0)

    def taped(limit):
        x.from_numpy(noise(256))
        states = [row if are_rows else row.copy() for row in noise(arrays, 4)]
        with ti.ad.Tape(loss, memory_limit=limit):
            for t in range(120):
                advance(states[t % arrays], states[(t + 1) % arrays], x)
            long_tapes["add_field"](x, loss)
        return np.array(states).tobytes(), x.grad.to_numpy().tobytes()

    assert taped(60_000) == taped(None)
    assert x.grad[0] != 0


@ti.kernel
def advance_row(x: ti.types.ndarray(), now: ti.template(), rate: ti.template()):
    for i in range(WIDTH):
        x[now[None] + 1, i] = ti.sin(x[now[None], i] * rate[i])
    now[None] += 1


@ti.kernel
def add_last_row(x: ti.types.ndarray(), loss: ti.template()):
    for i in range(WIDTH):
        loss[None] += x[STEPS, i]


@pytest.mark.parametrize("kind", ["ndarray", "numpy"])
def test_an_array_whose_step_is_in_a_field(kind):
    now, rate, loss = field(0), field(1 + noise(WIDTH)), field(0.0)
    x = noise(STEPS + 1, WIDTH) if kind == "numpy" else ti.ndarray(ti.f64, (STEPS + 1, WIDTH))
    if kind == "ndarray":
        x.from_numpy(noise(STEPS + 1, WIDTH))
    with (recorder := Recorder()).opened():
        for _ in range(STEPS):
            advance_row(x, now, rate)
        add_last_row(x, loss)
    assert recorder._undo.meter.bytes < 12 * SIZE * 8
    expected = noise(STEPS + 1, WIDTH)[0].astype(complex)
    for _ in range(STEPS):
        expected = np.sin(expected * (rate.to_numpy() + 1e-30j))
    for _ in range(2):
        rate.grad.fill(0)
        loss.grad.fill(1)
        recorder.backward()
        close(rate.grad, expected.imag / 1e-30)


@ti.kernel
def square_into(x: ti.types.ndarray(), y: ti.types.ndarray()):
    y[0] = x[0] ** 2


def test_a_gradient_assigned_by_a_backward_function_passes_other_custom_gradients():
    torch = pytest.importorskip("torch")
    x, y = (torch.full((1,), 3.0, dtype=torch.float64, requires_grad=True) for _ in range(2))
    loss = field(0.0)
    nothing, seeding = ti.ad.grad_replaced(lambda: None), ti.ad.grad_replaced(lambda: None)
    ti.ad.grad_for(nothing)(lambda: None)
    ti.ad.grad_for(seeding)(lambda: setattr(y, "grad", torch.full_like(y, 5.0)))
    with ti.ad.Tape(loss):
        nothing()
        square_into(x, y)
        nothing()
        seeding()
    close(x.grad, 30)
