"""Where a gradient stops because the program says so."""

import pytest

import adcc as ti
from tests.support import close, field

pytestmark = [pytest.mark.filterwarnings("error"), pytest.mark.usefixtures("f64")]


@ti.kernel
def double(x: ti.types.ndarray(), y: ti.types.ndarray()):
    for i in x:
        y[i] = 2 * x[i]


@ti.kernel
def squares(x: ti.types.ndarray(), loss: ti.template()):
    for i in x:
        loss[None] += x[i] ** 2


def tensor(*values):
    torch = pytest.importorskip("torch")
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def test_a_gradient_is_constant_data_and_an_adjoint_cannot_be_differentiated():
    x, energy, loss = field([3.0]), field(0.0), field(0.0)
    with pytest.raises(ti.AdccError, match=r"(?s)is launched on a tape.*hvp"), ti.ad.Tape(loss):
        squares(x, energy)
        squares.grad(x, energy)
    x.grad[0] = 2
    with ti.ad.Tape(loss, clear_gradients=False):
        squares(x.grad, loss)
        squares(x, loss)
    assert (loss[None], x.grad[0]) == (13, 8)


def test_a_write_through_detach_is_a_constant():
    x, y, loss = tensor(1, 2), tensor(0, 0), field(0.0)
    with ti.ad.Tape(loss):
        double(x, y)
        y.detach()[0] = 7
        squares(y, loss)
    close(x.grad.numpy(), [0, 16])


def test_a_custom_gradient_may_change_a_tensor():
    x, loss = tensor(1, 2), field(0.0)
    triple = ti.ad.grad_replaced(lambda: x.detach().mul_(3))
    ti.ad.grad_for(triple)(lambda: x.grad.mul_(3))
    with ti.ad.Tape(loss):
        squares(x, loss)
        triple()
        squares(x, loss)
    close(x.grad.numpy(), [20, 40])


@pytest.mark.parametrize("style", ["last", "in a function", "under a static test"])
def test_stop_grad_holds_for_the_whole_run_time_block(style):
    x, loss = field([1.0, 2.0]), field(0.0)

    @ti.func
    def stop():
        ti.stop_grad(x)

    @ti.kernel
    def compute():
        for i in x:
            if ti.static(style == "under a static test"):
                ti.stop_grad(x)
            if ti.static(style == "in a function"):
                stop()
            for _ in range(2):
                loss[None] += x[i] ** 3
            ti.stop_grad(x if ti.static(style == "last") else loss)
        for i in x:
            loss[None] += x[i] ** 2

    with ti.ad.Tape(loss):
        compute()
    close(x.grad, [2, 4])
    assert loss[None] == 23


def test_a_parameter_without_a_gradient_stops_reads_and_its_stores_still_overwrite():
    x, y, loss = field([1.0, 2.0]), ti.ndarray(float, 2, needs_grad=True), field(0.0)

    @ti.kernel
    def reset(y: ti.types.ndarray(needs_grad=False)):
        loss[None] += y[1]
        y[0] = 1

    with ti.ad.Tape(loss):
        double(x, y)
        reset(y)
        squares(y, loss)
    close(x.grad, [0, 16])
