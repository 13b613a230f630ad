"""Right gradients that fool a plain difference."""

import numpy as np
import pytest

import adcc as ti
from tests.check.verdicts import custom, field, ramp, verdict

either_step = pytest.mark.parametrize("eps", [1e-6, 1e-8])


@either_step
def test_large_offset(eps):
    x, loss = ramp(8), field(())

    @ti.kernel
    def energy():
        for i in x:
            loss[None] += 1e8 + ti.sin(x[i])

    check = verdict(energy, loss=loss, eps=eps)
    assert "other steps decided" in check.notes[0]
    assert check.inputs[0].error < 1e-4


@pytest.mark.parametrize("offset", [1e6, 1e9, 1e10])
def test_offset_that_cancels_inside(offset):
    x, y = ramp(8), field(8)

    @ti.kernel
    def shift(by: float):
        for i in x:
            y[i] = (x[i] + by) - by + ti.sin(x[i])

    verdict(lambda: shift(offset), output=y)


@either_step
@pytest.mark.parametrize("dtype", [ti.f32, ti.f16])
def test_narrow_floats(eps, dtype):
    ti.init(default_fp=ti.f32)
    x, y = field(np.linspace(0.2, 1.3, 16), dtype), field(16, dtype)

    @ti.kernel
    def activate(gain: float):
        for i in x:
            y[i] = ti.tanh(gain * x[i]) * x[(i + 1) % 16]

    assert verdict(lambda: activate(0.7), output=y, eps=eps).inputs[0].error < 1e-4


@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1e6, 1e12])
@pytest.mark.parametrize("count", [5, 2000])
def test_inputs_of_any_size(scale, count):
    x, y = field(np.linspace(1, 2, count) * scale), field(count)

    @ti.kernel
    def root():
        for i in x:
            y[i] = ti.log(x[i]) + ti.sqrt(x[i])

    verdict(root, output=y)


def test_inputs_of_very_different_sizes():
    x, y = field(np.logspace(-9, 9, 3000)), field(3000)

    @ti.kernel
    def take_logs():
        for i in x:
            y[i] = ti.log(x[i])

    verdict(take_logs, output=y)


def test_fast_oscillation_and_narrow_bump():
    x, y = field([0.50003, 0.49998, 0.3]), field(3)

    @ti.kernel
    def wiggle():
        for i in x:
            y[i] = ti.exp(-(((x[i] - 0.5) / 1e-4) ** 2)) + 1e-3 * ti.sin(1e6 * x[i])

    verdict(wiggle, output=y)


def test_fine_staircase():
    x, y = field([0.31234, 0.71777]), field(2)

    @ti.kernel
    def quantise():
        for i in x:
            y[i] = ti.floor(x[i] * 1e4 + 0.25) / 1e4 + 0.1 * x[i]

    verdict(quantise, output=y)


@either_step
def test_near_a_kink_but_not_on_it(eps):
    x, y = field([1e-7, -1e-7, 3e-9, 1.0]), field(4)

    @ti.kernel
    def hinge():
        for i in x:
            y[i] = 1 + ti.max(x[i], 0.0)

    verdict(hinge, output=y, eps=eps)


def test_many_kinks_nearby():
    x, y = field(np.random.default_rng(0).normal(size=200_000)), field(200_000)

    @ti.kernel
    def hinge():
        for i in x:
            y[i] = 1 + ti.abs(x[i]) + ti.floor(4 * x[i])

    (row,) = verdict(hinge, output=y).inputs
    assert row.result == "ok" and row.error < 1e-6 * abs(row.numerical)


def test_trip_count_that_depends_on_the_input():
    x, y = ramp(6), field(6)

    @ti.kernel
    def newton():
        for i in x:
            root = 1.0
            while ti.abs(root * root - x[i]) > 1e-4:
                root = 0.5 * (root + x[i] / root)
            y[i] = root

    verdict(newton, output=y)


def test_loop_that_ends_only_at_these_inputs():
    x, y = field([0.25, 0.5]), field(2)

    @ti.kernel
    def count_down():
        for i in x:
            left = 1.0
            while left != 0.0:  # expect warning: nonsmooth
                left -= x[i]
                y[i] += left

    verdict(count_down, output=y)


def test_stiff_simulation():
    x, v = ramp(4), field(np.zeros(4) + 0.1)

    @ti.kernel
    def step():
        for i in x:
            v[i] -= 1e-3 * 1e5 * x[i] ** 3
            x[i] += 1e-3 * v[i]

    verdict(*[step] * 2000, output=x)


@pytest.mark.parametrize("steps", [10, 20])
def test_chaos_that_small_steps_still_resolve(steps):
    x = field([0.3, 0.6])

    @ti.kernel
    def logistic():
        for i in x:
            x[i] = 3.99 * x[i] * (1 - x[i])

    verdict(*[logistic] * steps, output=x)


def test_random_numbers_repeat():
    x, y = ramp(8), field(8)

    @ti.kernel
    def jiggle():
        for i in x:
            y[i] += x[i] ** 2 * ti.random()

    verdict(jiggle, jiggle, output=y, order=2)


def test_polar_decomposition_at_the_identity():
    ti.init(default_fp=ti.f32)
    f, loss = ti.Matrix.field(3, 3, float, 2, needs_grad=True), field(())
    f.from_numpy(np.array([np.eye(3), np.eye(3) + 0.1 * np.arange(9).reshape(3, 3)]))

    @ti.kernel
    def energy():
        for i in f:
            rotation, _ = ti.polar_decompose(f[i])
            loss[None] += rotation[0, 1] + (f[i] - rotation).norm_sqr()

    verdict(energy, loss=loss)


def test_no_grad_and_stop_grad_are_notes():
    x, h, mean, y = ramp(8), field(8), field(()), field(8)

    @ti.ad.no_grad
    @ti.kernel
    def average():
        for i in x:
            mean[None] += x[i] / 8

    @ti.kernel
    def centre():
        for i in x:
            h[i] = ti.sin(x[i]) - mean[None]
        for i in x:
            ti.stop_grad(h)
            y[i] = h[i] * x[i]
        for i in x:
            y[i] += h[i]

    assert "no_grad" in verdict(average, centre, output=y, order=2).notes[0]


def test_field_without_gradient_that_only_decides():
    x, y, size = ramp(8), field(8), field(8, needs_grad=False)

    @ti.kernel
    def pick():
        for i in x:
            size[i] = x[i] ** 2
        for i in x:
            y[i] = x[i] * (2.0 if size[i] > 0.5 else 1.0)

    verdict(pick, output=y)


def test_host_reads_and_writes():
    x, y, loss, log = field(4), field(4), field(()), []

    @ti.kernel
    def mix(gain: float):
        for i in x:
            y[i] += gain * ti.sin(x[i] + y[i])

    def run():
        x.from_numpy(np.linspace(0.2, 0.9, 4))
        mix(1.0)
        log.append(y.to_numpy())
        log.append(y[0])
        x[1] = 3.0
        y[2] *= 2.0
        y[3] += 1.0
        mix(0.5)

    assert [row.name for row in verdict(run, output=y, loss=loss, order=2).inputs] == ["x", "y"] * 2


def test_array_that_the_host_reuses():
    x, y, gains = ramp(3), field(3), np.zeros(3, np.float32)

    @ti.kernel
    def gain(by: ti.types.ndarray()):
        for i in x:
            y[i] += ti.sin(by[i] * x[i])

    def run():
        for step in range(3):
            gains[:] = step + 0.5
            gain(gains)

    verdict(run, output=y)


def test_tensors():
    torch = pytest.importorskip("torch")
    x, loss = torch.linspace(0.2, 1.3, 6).requires_grad_(), torch.zeros(1, requires_grad=True)

    @ti.kernel
    def cubes(a: ti.types.ndarray(), total: ti.types.ndarray()):
        for i in a:
            total[0] += a[i] ** 3

    def forward():
        cubes(x, loss)

    def backward():
        x.grad += 3 * x.detach() ** 2 * loss.grad

    assert verdict(forward, loss=loss).inputs[0].entries == 6
    verdict(custom(forward, backward), loss=loss)


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64])
def test_custom_gradient_in_numpy(dtype):
    ti.init(default_fp=dtype)
    x, y = ramp(8), field(8)

    def forward():
        y.from_numpy(np.sin(x.to_numpy()))

    def backward():
        x.grad.from_numpy(x.grad.to_numpy() + np.cos(x.to_numpy()) * y.grad.to_numpy())

    assert [row.name for row in verdict(custom(forward, backward), output=y).inputs] == ["x"]


def test_custom_gradient_of_a_bisection():
    x, y = ramp(4), field(4)

    @ti.kernel
    def search():
        for i in x:
            low, high = 0.0, 2.0
            while high - low > 1e-10:
                middle = (low + high) / 2
                if middle**3 > x[i]:
                    high = middle
                else:
                    low = middle
            y[i] = low

    @ti.kernel
    def implicit():
        for i in x:
            x.grad[i] += y.grad[i] / (3 * y[i] ** 2)

    verdict(custom(search, implicit), output=y)


def test_checkpointing():
    x, scratch = field(np.pad([[0.5, 1.5]], ((0, 4), (0, 0)))), field(())
    loss = field(())

    @ti.kernel
    def wipe():
        scratch[None] = 0.0
        scratch.grad[None] = 0.0

    @ti.kernel
    def collect(t: int):
        for i in range(2):
            scratch[None] += x[t, i] ** 2

    @ti.kernel
    def apply(t: int):
        for i in range(2):
            x[t + 1, i] = x[t, i] * ti.cos(scratch[None]) + 0.01 * ti.random()

    def forward(t):
        wipe()
        collect(t)
        apply(t)

    def backward(t):
        wipe()
        collect(t)
        apply.grad(t)
        collect.grad(t)

    @ti.kernel
    def total():
        loss[None] = x[4, 0] + x[4, 1]

    step = custom(forward, backward)
    assert verdict(lambda: [step(t) for t in range(4)], total, loss=loss).inputs[0].entries == 2


def test_custom_gradient_caches_in_a_field_without_gradient():
    x, y, h = ramp(8), field(8), field(8, needs_grad=False)

    @ti.kernel
    def a():
        for i in x:
            h[i] = ti.cos(x[i])
            y[i] = ti.sin(x[i])

    @ti.kernel
    def b():
        for i in x:
            x.grad[i] += h[i] * y.grad[i]

    verdict(custom(a, b), output=y)


def test_gradient_that_cancels_to_zero():
    x, loss = ramp(8), field(())

    @ti.kernel
    def a():
        for i in x:
            loss[None] += ti.sin(x[i]) ** 2 + ti.cos(x[i]) ** 2

    verdict(a, loss=loss, is_empty=True)


@pytest.mark.parametrize("dt", [ti.f32, ti.f64])
@pytest.mark.parametrize("n", [8, 3000])
def test_at_a_minimum(dt, n):
    ti.init(default_fp=dt)
    x, loss = field(np.zeros(n)), field(())

    @ti.kernel
    def a():
        for i in x:
            loss[None] += x[i] ** 2 + 1 - ti.cos(x[i]) + x[i] ** 3

    verdict(a, loss=loss, is_empty=True)


@pytest.mark.parametrize("dt", [ti.f32, ti.f64])
def test_log_sum_exp(dt):
    ti.init(default_fp=dt)
    x, b, m, s, loss = field(np.linspace(-30, 30, 50)), field(np.array(0.3)), field(()), field(()), field(())

    @ti.kernel
    def a():
        m[None] = -1e30
        for i in x:
            ti.atomic_max(m[None], x[i] + b[None])
        for i in x:
            s[None] += ti.exp(x[i] + b[None] - m[None])
        loss[None] = ti.log(s[None]) + m[None] - x[3] - b[None]

    verdict(a, loss=loss)


def test_implicit_gradient_of_a_solver_that_stops_early():
    n = 32
    b, u = ramp(n), field(n)
    t = field(n, needs_grad=False)
    w = field(n, needs_grad=False)

    @ti.kernel
    def sweep(r: ti.template(), p: ti.template()):
        for i in r:
            t[i] = (r[i] + p[(i + 1) % n] + p[(i - 1) % n]) / 3
        for i in r:
            p[i] = t[i]

    @ti.kernel
    def add():
        for i in b:
            b.grad[i] += w[i]

    def f():
        u.fill(0)
        for _ in range(45):
            sweep(b, u)

    def g():
        w.fill(0)
        for _ in range(40):
            sweep(u.grad, w)
        add()

    verdict(custom(f, g), output=u)


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64])
@pytest.mark.parametrize("kind", ["ndarray", "tensor"])
def test_gradients_passed_to_a_backward_kernel_as_arrays(dtype, kind):
    start, loss = np.linspace(0.2, 1.3, 4, dtype=dtype.numpy), field((), dtype)
    if kind == "tensor":
        torch = pytest.importorskip("torch")
        x, y = (torch.tensor(start, requires_grad=True) for _ in range(2))
    else:
        x, y = (ti.ndarray(dtype, 4, needs_grad=True) for _ in range(2))
        x.from_numpy(start)

    @ti.kernel
    def square(a: ti.types.ndarray(), b: ti.types.ndarray()):
        for i in a:
            b[i] = a[i] ** 2

    @ti.kernel
    def square_backward(a: ti.types.ndarray(), da: ti.types.ndarray(), db: ti.types.ndarray()):
        for i in a:
            da[i] += 2 * a[i] * db[i]

    @ti.kernel
    def total(b: ti.types.ndarray()):
        for i in b:
            loss[None] += ti.sin(b[i])

    verdict(custom(lambda: square(x, y), lambda: square_backward(x, x.grad, y.grad)), lambda: total(y), loss=loss)
