"""The tape, the seeds and the kernel all see the same arguments."""

import numpy as np
import pytest

import adcc as ti
from tests.fuzz.compare import least_limit
from tests.support import close, field


@pytest.mark.parametrize("spell", [int, np.uint32, np.int8, np.array])
def test_every_spelling_of_an_integer_runs_each_stage_once(spell):
    x, gain, loss = field([1.0, 0, 0, 0, 0]), field(1.01), field(0.0)

    @ti.kernel
    def step(t: int):
        gain[None] = gain[None] ** 2
        for _ in range(1):
            x[t] += x[t - 1] * gain[None]
        loss[None] = x[t]

    with ti.ad.Tape(loss):
        for t in range(1, 5):
            step(spell(t))
    close([loss[None], gain.grad[None]], [1.01**30, 30 * 1.01**29])


def test_the_tape_saves_the_element_that_a_rounded_float_picks():
    x, loss = field([1.0, 3, 5]), field(0.0)

    @ti.kernel
    def square(time: ti.f32):
        x[int(time)] = x[int(time)] ** 2

    @ti.kernel
    def measure():
        loss[None] = x[1]

    square(2.0)
    with ti.ad.Tape(loss):
        square(1 - 1e-12)
        measure()
    close(x.grad, [0, 6, 0])


def test_a_default_argument_draws_the_same_numbers_as_a_given_one():
    def draws(*args):
        ti.init(random_seed=1)

        @ti.kernel
        def draw(size: float = 1.0) -> float:
            return size * ti.random()

        return [draw(*args) for _ in range(3)]

    assert draws() == draws(1.0)


@pytest.mark.parametrize("make", [ti.field, ti.ndarray])
def test_each_parameter_keeps_its_annotation(make):
    x, loss = make(ti.f64, (2,), needs_grad=True), field(0.0)
    x.from_numpy(np.array([3.0, 4.0]))

    @ti.kernel
    def product(frozen: ti.types.ndarray(needs_grad=False), clamped: ti.types.ndarray(boundary="clamp"), i: int):
        loss[None] += frozen[0] * clamped[i]

    with ti.ad.Tape(loss):
        product(x, x, 5)
    assert (loss[None], x.grad.to_numpy().tolist()) == (12, [0, 3])


@ti.kernel
def stir(w: ti.types.ndarray()):
    for i in w:
        w[i] = ti.cos(w[i])


@ti.kernel
def blend(x: ti.template(), w: ti.types.ndarray(), loss: ti.template()):
    for i in x:
        x[i] = ti.sin(x[i] * w[i]) + 0.5
        loss[None] += x[i]


@pytest.mark.parametrize("view", [np.s_[:8], np.s_[4:12], np.s_[::2]], ids=str)
@pytest.mark.parametrize("puts_back", [False, True])
def test_views_that_the_host_fills_give_the_same_gradient_under_any_limit(view, puts_back):
    ti.init(default_fp=ti.f64)
    x, loss, expected = field(np.zeros(8)), field(0.0), []

    def gradient(limit):
        x.fill(0.1)
        w, z, total = np.full(16, 0.3), 0.1 + 1e-30j, 0
        with ti.ad.Tape(loss, memory_limit=limit):
            for t in range(20):
                stir(w)
                kept = w.copy()
                w[:] = 1 + t / 10
                blend(x, w[view], loss)
                w[:] = kept if puts_back else w
                blend(x, w, loss)
                for weight in (1 + t / 10, w[0]):
                    z = np.sin(z * weight) + 0.5
                    total += z
        expected[:] = [total.imag * 1e30]
        return x.grad.to_numpy()

    least = least_limit(gradient)
    for limit in (None, *range(least, 3 * least, least // 4)):
        close(gradient(limit), expected[0])


def test_a_custom_gradient_sees_a_strided_array_as_its_kernel_did():
    x, loss, table = field([1.0, 1.0]), field(0.0), np.zeros((2, 2))

    @ti.kernel
    def weigh(w: ti.types.ndarray()):
        for i in x:
            loss[None] += w[i] * x[i]

    @ti.ad.grad_replaced
    def forward(w):
        weigh(w)

    @ti.ad.grad_for(forward)
    def _(w):
        weigh.grad(w)

    with ti.ad.Tape(loss):
        for table[:] in (1.0, 10.0):
            forward(table[:, 0])
    close(x.grad, [11, 11])
    close(table, 10)
