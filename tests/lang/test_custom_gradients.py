import numpy as np
import pytest

import adcc as ti
from tests.support import close, field

pytestmark = pytest.mark.filterwarnings("error")


@ti.kernel
def add_double(x: ti.types.ndarray(), y: ti.types.ndarray()):
    for i in x:
        y[i] += 2 * x[i]


@ti.kernel
def squares(x: ti.types.ndarray(), loss: ti.template()):
    for i in x:
        loss[None] += x[i] ** 2


def ndarray(values):
    made = ti.ndarray(float, len(values), needs_grad=True)
    made.from_numpy(np.array(values))
    return made


def tensor(values):
    torch = pytest.importorskip("torch")
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


@pytest.mark.parametrize("make", [field, ndarray, tensor])
def test_a_backward_kernel_takes_gradients_as_arguments(make):
    x, y, loss = make([1.0, 2.0]), make([0.0, 0.0]), field(0.0)
    step = ti.ad.grad_replaced(lambda: add_double(x, y))
    ti.ad.grad_for(step)(lambda: add_double(y.grad, x.grad))
    with ti.ad.Tape(loss):
        step()
        step()
        squares(y, loss)
    close([float(x.grad[i]) for i in range(2)], [32, 64])


def test_vector_arguments_are_kept_by_value():
    x, loss = field([1.0]), field(0.0)

    @ti.kernel
    def weigh(w: ti.math.vec2):
        loss[None] += w[0] * x[0]

    step = ti.ad.grad_replaced(weigh)
    ti.ad.grad_for(step)(weigh.grad)
    w = ti.Vector([1.0, 0.0])
    with ti.ad.Tape(loss):
        step(w)
        w[0] = 10.0
        step(w=w)
        w[0] = 100.0
    assert x.grad[0] == 11


@pytest.mark.parametrize("recomputes", [False, True])
def test_the_backward_function_meets_the_same_random_numbers(recomputes):
    x, loss = field([1.0]), field(0.0)

    @ti.kernel
    def noisy():
        loss[None] += x[0] * ti.random()

    step = ti.ad.grad_replaced(noisy)

    @ti.ad.grad_for(step)
    def backward():
        if recomputes:
            noisy()
        noisy.grad()

    with ti.ad.Tape(loss):
        step()
        step()
        noisy()
    close(x.grad[0], loss[None])  # the loss is linear in x, which is 1


def test_clearing_a_gradient_from_python_holds_to_second_order():
    x, y, loss = field([1.0]), field([0.0]), field(0.0)

    @ti.ad.grad_replaced
    def step():
        y.fill(0)
        add_double(x, y)

    @ti.ad.grad_for(step)
    def backward():
        add_double(y.grad, x.grad)
        y.grad.fill(0)

    def run():
        for _ in range(2):
            step()
            squares(y, loss)

    close(ti.ad.hessian(run, loss, x), [[16]])


def test_a_backward_function_written_in_pytorch():
    x, y, loss = tensor([1.0, 2.0]), tensor([0.0, 0.0]), field(0.0)
    step = ti.ad.grad_replaced(lambda: add_double(x, y))

    @ti.ad.grad_for(step)
    def backward():
        x.grad = x.grad + 2 * y.grad

    def run():
        squares(x, loss)
        step()
        squares(y, loss)

    close(ti.ad.vjp(run, loss, x, 1.0), [10, 20])
    assert not x.grad.any()
    with ti.ad.Tape(loss):
        run()
    close(x.grad.numpy(), [10, 20])
