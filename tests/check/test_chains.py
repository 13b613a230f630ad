"""Backward passes that a program drives by hand are found by watching it, and checked as a whole."""

import numpy as np
import pytest

import adcc as ti
from tests.check import harness
from tests.check.verdicts import field, ramp, watched

T = 6
Array = ti.types.ndarray()


@ti.data_oriented
class Pendulums:
    def __init__(self):
        self.x, self.start, self.gain, self.loss = field((T + 1, 4)), ramp(4), field(np.array(0.3)), field(())

    @ti.kernel
    def begin(self):
        for i in range(4):
            self.x[0, i] = self.start[i] ** 2

    @ti.kernel
    def step(self, t: int):
        for i in range(4):
            self.x[t + 1, i] = self.x[t, i] + self.gain[None] * ti.sin(self.x[t, i])

    @ti.kernel
    def measure(self):
        for i in range(4):
            self.loss[None] += self.x[T, i] ** 2

    @ti.kernel
    def descend(self):
        self.gain[None] -= 0.01 * self.gain.grad[None]
        self.gain.grad[None] = 0

    def forward(self):
        self.loss[None] = 0
        self.begin()
        for t in range(T):
            self.step(t)
        self.measure()

    def backward(self, times=range(T)):
        ti.ad.clear_all_gradients()
        self.loss.grad[None] = 1
        self.measure.grad()
        for t in reversed(times):
            self.step.grad(t)


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64])
def test_each_pass_of_a_training_loop_and_its_gradient_is_left(dtype):
    ti.init(default_fp=dtype)
    gains = []
    for is_watched in (False, True):
        model = Pendulums()
        with watched(*["pass"] * 3 * is_watched) if is_watched else np.errstate():
            for _ in range(3):
                model.forward()
                model.backward()
                model.descend()
        gains.append((model.gain[None], *model.x.grad.to_numpy()[0]))
    assert gains[0] == gains[1]


def test_earlier_evaluations_are_no_part_of_it():
    model = Pendulums()
    with watched("pass") as report:
        for gain in (0.1, 0.2, 0.3):
            model.gain[None] = gain
            model.forward()
        model.forward()
        model.backward()
    assert [row.name for row in report.checks[0].inputs] == ["model.x", "model.gain"]


def test_first_to_last():
    model = Pendulums()
    with watched("fail"):
        model.forward()
        model.loss.grad[None] = 1
        model.measure.grad()
        for t in range(T):
            model.step.grad(t)  # expect error: wrong-gradient


@pytest.mark.parametrize("left_out", [0, 3, T - 1])
def test_a_step_is_left_out(left_out):
    model = Pendulums()
    with watched("fail") as report:
        model.forward()
        model.loss.grad[None] = 1
        model.measure.grad()
        for t in reversed(range(T)):
            if t != left_out:
                model.step.grad(t)  # expect error: wrong-gradient
    assert f"launch {left_out + 1} of {T}" in report.findings[0].message


def test_a_truncated_gradient_is_a_warning():
    model = Pendulums()
    with watched("pass"):
        model.forward()
        model.loss.grad[None] = 1
        model.measure.grad()
        for t in (T - 1, T - 2):
            model.step.grad(t)  # expect warning: cut-gradient


def test_a_gradient_that_is_used_but_never_computed():
    model = Pendulums()
    with watched("fail") as report:
        model.forward()
        model.loss.grad[None] = 1
        model.measure.grad()  # expect error: wrong-gradient
        for t in reversed(range(T)):
            model.step.grad(t)
        assert not model.start.grad.to_numpy().any()
    assert report.findings[0].kernel == "begin"


def test_steps_in_place_after_settling():
    x, loss = ramp(4), field(())

    @ti.kernel
    def step():
        for i in x:
            x[i] += 0.1 * ti.sin(x[i])

    @ti.kernel
    def measure():
        loss[None] = x[0] * x[3]

    with watched("pass"):
        for _ in range(20):
            step()
        for _ in range(5):
            step()
        measure()
        loss.grad[None] = 1
        measure.grad()
        for _ in range(5):
            step.grad()


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64])
@pytest.mark.parametrize("factor", [2.0, 2.1])
def test_checkpoints_and_a_backward_kernel(dtype, factor):
    ti.init(default_fp=dtype)
    x, k, loss = field(np.pad([[0.4, 0.9]], ((0, 3), (0, 0)))), field(np.array(0.2)), field(())

    @ti.kernel
    def step(t: int):
        for i in range(2):
            x[t + 1, i] = x[t, i] - k[None] * x[t, i] ** 2

    @ti.kernel
    def step_back(t: int):  # expect error: wrong-gradient
        for i in range(2):
            x.grad[t, i] += (1 - factor * k[None] * x[t, i]) * x.grad[t + 1, i]
            k.grad[None] -= x[t, i] ** 2 * x.grad[t + 1, i]
            x.grad[t + 1, i] = 0

    @ti.kernel
    def wrap():
        for i in range(2):
            x[0, i] = x[3, i]

    @ti.kernel
    def measure():
        loss[None] = x[0, 0] * x[0, 1]

    with watched("pass" if factor == 2 else "fail", marks=factor != 2):
        saved = []
        for _ in range(3):
            saved.append(x.to_numpy())
            for t in range(3):
                step(t)
            wrap()
        measure()
        loss.grad[None] = 1
        measure.grad()
        for state in reversed(saved):
            wrap.grad()
            x.from_numpy(state)
            for t in range(3):
                step(t)
            for t in reversed(range(3)):
                step_back(t)


@pytest.mark.parametrize("factor", [2.0, 6.0])
def test_a_loss_whose_backward_kernel_takes_its_seed_for_1(factor):
    x, loss = ramp(4), field(())

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += x[i] ** 2

    @ti.kernel
    def measure_back():  # expect error: wrong-gradient
        for i in x:
            x.grad[i] += factor * x[i]

    with watched("pass" if factor == 2 else "fail", marks=factor != 2):
        measure()
        measure_back()


def test_rows_of_a_jacobian_on_ndarrays():
    x, y = (ti.ndarray(float, 3, needs_grad=True) for _ in range(2))
    x.from_numpy(np.array([0.3, 0.5, 0.9]))

    @ti.kernel
    def spin(a: ti.types.ndarray(), b: ti.types.ndarray()):
        for i in a:
            b[i] = a[i] * ti.sin(a[(i + 1) % 3])

    with watched(*["pass"] * 3):
        spin(x, y)
        for row in range(3):
            x.grad.fill(0)
            y.grad[row] = 1
            spin.grad(x, y)
            assert x.grad[row] == pytest.approx(np.sin(x[(row + 1) % 3]))


def test_gradients_passed_as_arguments():
    x, y = (ti.ndarray(float, 3, needs_grad=True) for _ in range(2))
    x.fill(0.5)

    @ti.kernel
    def cube(a: ti.types.ndarray(), b: ti.types.ndarray()):
        for i in a:
            b[i] = a[i] ** 3

    @ti.kernel
    def cube_back(a: Array, db: Array, da: Array):  # expect error: wrong-gradient
        for i in a:
            da[i] += a[i] ** 2 * db[i]

    with watched("fail"):
        cube(x, y)
        y.grad.fill(1)
        cube_back(x, y.grad, x.grad)


def test_a_field_in_between_has_no_gradient():
    x, loss = ramp(4), field(())
    h = ti.field(float, 4)  # expect error: cut-gradient

    @ti.kernel
    def lift():
        for i in x:
            h[i] = ti.sin(x[i])

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += h[i] * x[i]

    with watched("fail"):
        lift()
        measure()
        loss.grad[None] = 1
        measure.grad()
        lift.grad()


def test_links_under_no_grad_and_grad_replaced():
    x, h, y, loss = ramp(4), field(4), field(4), field(())

    @ti.kernel
    def sine(a: ti.template(), b: ti.template()):
        for i in a:
            b[i] = ti.sin(a[i])

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += h[i] * y[i]

    constant, layer = ti.ad.no_grad(lambda: sine(x, h)), ti.ad.grad_replaced(lambda: sine(x, y))
    ti.ad.grad_for(layer)(lambda: sine.grad(x, y))
    with watched("pass"):
        layer()
        constant()
        measure()
        loss.grad[None] = 1
        measure.grad()
        constant.grad()
        layer.grad()


def test_clipping_afterwards_is_no_part_of_it():
    model = Pendulums()

    @ti.kernel
    def clip():
        model.gain.grad[None] = ti.min(model.gain.grad[None], 0.1)

    with watched("pass"):
        model.forward()
        model.backward()
        clip()
        model.descend()


def test_seeds_that_python_adds_on_the_way_are_not_called_wrong():
    model = Pendulums()
    with watched("inconclusive"):
        model.forward()
        model.loss.grad[None] = 1
        model.measure.grad()
        for t in reversed(range(T)):
            model.x.grad[t + 1, 0] += 0.5
            model.step.grad(t)


@pytest.mark.parametrize("clears", [False, True])
def test_a_sum_that_the_backward_pass_must_clear(clears):
    x, y, total = ramp(4), field(4), field((), needs_grad=False)

    @ti.kernel
    def centre():
        for i, j in ti.ndrange(4, 4):
            y[i] += (x[i] - x[j]) / 4

    @ti.kernel
    def centre_back():
        for i in y:
            total[None] += y.grad[i] / 4
        for i in x:
            x.grad[i] += y.grad[i] - total[None]

    with watched("pass" if clears else "fail", marks=not clears) as report:
        if clears:
            total[None] = 0
        centre()
        y.grad[1] = 1
        centre_back()  # expect error: not-reentrant
    assert clears or report.findings[0].details["state"] == "total"


def test_a_gradient_left_for_the_next_pass():
    x, h, loss = ramp(4), field(4), field(())

    @ti.kernel
    def spread():
        for i in x:
            h[i // 2] += ti.sin(x[i])

    @ti.kernel
    def measure():
        loss[None] = h[0] * h[1]

    with watched("fail", "pass") as report:
        for _ in range(2):
            h.fill(0)
            x.grad.fill(0)
            spread()
            measure()
            loss.grad[None] = 1
            measure.grad()  # expect error: not-reentrant
            spread.grad()
    assert report.findings[0].details["state"].endswith("h.grad")


def test_a_race_and_a_nan_in_backward_kernels():
    x, y = field([1.0, 0.0, 2.0]), field(3)

    @ti.kernel
    def square():
        for i in x:
            y[i] = x[i] ** 2

    @ti.kernel
    def racy():
        for i in x:
            x.grad[0] = x.grad[0] + y.grad[i]  # expect error: race

    @ti.kernel
    def singular():
        for i in x:
            slope = 2 * y[i] / x[i]  # expect error: non-finite
            x.grad[i] += slope * y.grad[i]

    with watched("fail", "fail"):
        for backward in (racy, singular):
            ti.ad.clear_all_gradients()
            square()
            y.grad.fill(1)
            backward()


def test_slots_from_a_counter():
    x, y, count = ramp(8), field(8), field((), ti.i32)

    @ti.kernel
    def compact():
        for i in x:
            y[ti.atomic_add(count[None], 1)] = x[i]  # expect error: nondeterministic

    with watched("fail"):
        compact()
        y.grad.from_numpy(np.arange(8.0))
        compact.grad()


def test_a_call_with_no_launch_is_not_a_pass():
    model = Pendulums()
    with watched("inconclusive"):
        model.loss.grad[None] = 1
        model.measure.grad()


@pytest.mark.parametrize("seed", [13, 18, 19])
def test_a_sample_of_the_harness(seed):
    assert harness.corrupt_by_hand("chains", seed)[0] == "caught"


@pytest.mark.parametrize("gain", [1.0, 1.01])
def test_a_solver_with_an_adjoint_solve(gain):
    b, u, spare, loss = ramp(8), field(8), field(8), field(())
    first, second = (field(8, needs_grad=False) for _ in range(2))

    @ti.kernel
    def sweep(old: ti.template(), new: ti.template(), source: ti.template()):
        for i in new:
            new[i] = (source[i] + old[(i + 1) % 8] + old[(i - 1) % 8]) / 3

    @ti.kernel
    def measure():
        for i in u:
            loss[None] += (u[i] - 1) ** 2

    @ti.kernel
    def finish():
        for i in b:
            b.grad[i] += gain * first[i]

    def solve(one, other, source):
        one.fill(0)
        for _ in range(40):
            sweep(one, other, source), sweep(other, one, source)

    with watched("pass" if gain == 1 else "fail", marks=gain != 1):
        solve(u, spare, b)
        measure()
        loss.grad[None] = 1
        measure.grad()  # expect error: wrong-gradient
        solve(first, second, u.grad)
        finish()
