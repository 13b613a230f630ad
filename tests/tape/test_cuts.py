"""Each way of losing a gradient draws a warning, and its harmless neighbours draw none."""

import numpy as np
import pytest

import adcc as ti
from tests.support import close, field

pytestmark = pytest.mark.filterwarnings("error")


@pytest.fixture(autouse=True)
def _nothing_warned_yet():
    ti.init(default_fp=ti.f64)


@ti.kernel
def double(x: ti.types.ndarray(), y: ti.types.ndarray()):
    for i in x:
        y[i] = 2 * x[i]


@ti.kernel
def squares(x: ti.types.ndarray(), loss: ti.template()):
    for i in x:
        loss[None] += x[i] ** 2


@ti.kernel
def add(c: float, loss: ti.template()):
    loss[None] += c


def tensor(*values):
    torch = pytest.importorskip("torch")
    return torch.tensor(values, dtype=torch.float64, requires_grad=True)


def warns(text):
    return pytest.warns(ti.AdccWarning, match=text)


@pytest.mark.parametrize(
    "compute",
    [
        lambda a: +a,
        lambda a: a % 2,
        lambda a: np.float64(2) * a,
        lambda a: a * np.float32(2),
        lambda a: np.sqrt(a).item(),
        ti.sqrt,
        lambda a: ti.Vector([a, 4.0]).norm(),
    ],
)
def test_a_taped_float_is_followed_through_host_arithmetic(compute):
    x, loss = field([3.0]), field(0.0)
    with warns("Python read from the tape"), ti.ad.Tape(loss):
        add(compute(x[0]), loss)
    close(loss[None], compute(3.0))


def test_a_step_function_of_a_taped_float_loses_nothing():
    x, loss = field([3.5]), field(0.0)
    with ti.ad.Tape(loss):
        add(ti.floor(x[0]), loss)
    assert loss[None] == 3


def test_a_taped_float_as_a_template_argument():
    x, loss = field([3.0]), field(0.0)

    @ti.kernel
    def scale(c: ti.template()):
        loss[None] += c * x[0]

    with warns("passed to `c`"), ti.ad.Tape(loss):
        scale(x[0])


def test_a_log_kept_by_python_is_a_cut_only_when_read_back():
    x, loss, log = field([3.0]), field(0.0), ti.field(float, 2)
    with ti.ad.Tape(loss):
        squares(x, loss)
        log[0] = loss[None]
    with warns("has no gradient"), ti.ad.Tape(loss):
        log[0] = x[0]
        squares(log, loss)


def test_python_reads_back_from_a_field_without_a_gradient():
    x, loss, plain = field([3.0]), field(0.0), ti.field(float, 1)
    with warns("Python read from the tape"), ti.ad.Tape(loss):
        double(x, plain)
        loss[None] += plain[0]
    with ti.ad.Tape(loss):
        double(x, plain)
        plain[0] = 1.0
        squares(plain, loss)


def test_gradients_used_as_data():
    x, energy, loss = field([3.0]), field(0.0), field(0.0)
    with warns("is launched on a tape"), ti.ad.Tape(loss):
        squares(x, energy)
        squares.grad(x, energy)
    with warns("is read on a tape"), ti.ad.Tape(loss):
        squares(x.grad, loss)


def test_pytorch_changes_a_tensor_between_launches():
    x, y, loss = tensor(1, 2), tensor(0, 0), field(0.0)
    with warns("PyTorch changed"), ti.ad.Tape(loss):
        double(x, y)
        y.detach()[0] = 7
        squares(y, loss)


def test_a_custom_gradient_may_change_a_tensor():
    x, loss = tensor(1, 2), field(0.0)
    triple = ti.ad.grad_replaced(lambda: x.detach().mul_(3))
    ti.ad.grad_for(triple)(lambda: x.grad.mul_(3))
    with ti.ad.Tape(loss):
        squares(x, loss)
        triple()
        squares(x, loss)
    close(x.grad.numpy(), [20, 40])


def test_each_slice_of_a_tensor_has_a_gradient_of_its_own():
    states, loss = tensor([1, 2], [0, 0]), field(0.0)
    first, second = states[0], states[1]
    with ti.ad.Tape(loss):
        double(first, second)
        squares(second, loss)
    close(first.grad.numpy(), [8, 16])
    with warns("of its own"), ti.ad.Tape(loss):
        double(states[0], states[1])
        squares(states[1], loss)


@pytest.mark.parametrize("derivative", [ti.ad.jvp, ti.ad.hvp])
def test_tangents_cannot_follow_a_custom_gradient_into_numpy(derivative):
    x, y, loss = field([1.0, 2.0]), field([0.0, 0.0]), field(0.0)
    square = ti.ad.grad_replaced(lambda: y.from_numpy(x.to_numpy() ** 2))
    ti.ad.grad_for(square)(lambda: x.grad.from_numpy(2 * x.to_numpy() * y.grad.to_numpy()))

    def run():
        square()
        squares(y, loss)

    close(ti.ad.vjp(run, loss, x, 1.0), [4, 32])
    with warns("tangents cannot follow"):
        derivative(run, loss, x, [1, 0])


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


def test_adding_from_python_under_no_grad_keeps_the_gradient_and_yields_constants():
    x, loss = field([3.0]), field(0.0)

    @ti.ad.no_grad
    def penalise():
        loss[None] += x[0]
        return x[0]

    with ti.ad.Tape(loss):
        squares(x, loss)
        add(penalise(), loss)
    assert (loss[None], x.grad[0]) == (15, 6)


@pytest.mark.parametrize("used_again", [False, True])
def test_a_seed_assigned_to_a_tensor_is_not_lost(used_again):
    x, y, loss = tensor(1, 2), tensor(0, 0), field(0.0)
    seed = tensor(3, 5).detach()
    with ti.ad.Tape(loss):
        double(x, y)
        y.grad = seed
        if used_again:
            squares(y, loss)
    close(x.grad.numpy(), [14, 26] if used_again else [6, 10])
    close(seed.numpy(), [3, 5])


def test_a_seed_assigned_to_a_tensor_loss():
    x, loss = tensor(1), tensor(0)
    with ti.ad.Tape(loss):
        double(x, loss)
        loss.grad = tensor(3).detach()
    close(x.grad.numpy(), [6])


def test_a_seed_copied_from_another_field():
    x, loss, seed = field([1.0]), field(0.0), field(5.0, needs_grad=False)
    with ti.ad.Tape(loss):
        squares(x, loss)
        loss.grad.copy_from(seed)
    assert x.grad[0] == 10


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
