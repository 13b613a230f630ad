"""From which gradients a backward pass starts."""

import pytest

import adcc as ti
from tests.support import close, field
from tests.tape.test_cuts import double, squares, tensor

pytestmark = pytest.mark.usefixtures("f64")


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


@pytest.mark.parametrize(("of_loss", "of_other", "expected"), [(0, 0, 6), (0, 5, 10), (2, 5, 22), (None, 5, 16)])
@pytest.mark.parametrize("by_kernel", [False, True])
def test_the_seed_is_one_unless_the_block_sets_some_other(of_loss, of_other, expected, by_kernel):
    x, y, loss = field([3.0]), field([0.0]), field(0.0)

    @ti.kernel
    def seed(gradient: ti.template(), value: float):
        gradient.fill(value)

    for _ in range(2):
        x.grad.fill(0)
        with ti.ad.Tape(loss, clear_gradients=False):
            squares(x, loss)
            double(x, y)
            for gradient, value in ((loss.grad, of_loss), (y.grad, of_other)):
                if value is not None:
                    seed(gradient, value) if by_kernel else gradient.fill(value)
        assert x.grad[0] == expected


@ti.kernel
def add_squares(x: ti.types.ndarray(), y: ti.types.ndarray()):
    for i in x:
        y[i] += x[i] ** 2


@ti.kernel
def add_up(y: ti.types.ndarray(), loss: ti.template()):
    for i in y:
        loss[None] += y[i]


@ti.kernel
def fill(array: ti.types.ndarray()):
    for i in array:
        array[i] = 1


SCRATCH = {
    "field": lambda: field([0.0, 0.0]),
    "ndarray": lambda: ti.ndarray(float, 2, needs_grad=True),
    "tensor": lambda: tensor(0, 0),
}


@pytest.mark.parametrize("kind", SCRATCH)
def test_what_a_backward_pass_left_is_no_seed(kind):
    x, y, loss = field([1.0, 2.0]), SCRATCH[kind](), field(0.0)
    for epoch in (1, 2, 3):
        with ti.ad.Tape(loss, clear_gradients=False):
            add_squares(x, y)
            add_up(y, loss)
        close(x.grad, [2 * epoch, 4 * epoch])
        assert y.grad[0] == epoch


@pytest.mark.parametrize("how", ["fill", "element", "kernel"])
@pytest.mark.parametrize("kind", SCRATCH)
def test_a_seed_that_is_set_again_to_what_was_left_counts(kind, how):
    x, y, loss = field([1.0, 0.0]), SCRATCH[kind](), field(0.0)
    if kind == "tensor":
        y.grad = y.detach().clone()
    for _ in range(3):
        x.grad.fill(0)
        if how == "fill":
            y.grad.fill_(1) if kind == "tensor" else y.grad.fill(1)
        elif how == "element":
            y.grad[0] = 1
        else:
            fill(y.grad)
        with ti.ad.Tape(loss, clear_gradients=False):
            add_squares(x, y)
        close(x.grad, [2, 0])
