"""What PyTorch may rely on after a kernel has had its tensors."""

import pytest

import adcc as ti

torch = pytest.importorskip("torch")
Array = ti.types.ndarray()


@ti.kernel
def cube(x: Array, y: Array):
    for i in x:
        y[i] = x[i] ** 3


def test_a_written_tensor_spoils_a_saved_graph_and_a_read_one_does_not():
    weight, read, written = torch.ones(3, requires_grad=True), torch.full((3,), 2.0), torch.ones(3)
    losses = (weight * read).sum(), (weight * written).sum()
    cube(read, written[:])
    losses[0].backward()
    assert weight.grad.tolist() == [2, 2, 2]
    with pytest.raises(RuntimeError, match="inplace"):
        losses[1].backward()


def test_a_skip_connection_keeps_the_gradient_that_a_kernel_was_lent():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.x, ctx.y = x.detach().clone().requires_grad_(), torch.zeros_like(x, requires_grad=True)
            cube(ctx.x, ctx.y)
            return ctx.y.detach().clone()

        @staticmethod
        def backward(ctx, incoming):
            ctx.y.grad = incoming
            cube.grad(ctx.x, ctx.y)
            return ctx.x.grad

    x = torch.tensor([0.5, -1.5, 2.0], dtype=torch.float64, requires_grad=True)
    weights = torch.tensor([1.0, 2.0, 3.0], dtype=torch.float64)
    ((x.sin() + Cube.apply(x)) * weights).sum().backward()
    torch.testing.assert_close(x.grad, (weights * (x.cos() + 3 * x**2)).detach())


def test_a_tensor_that_no_gradient_can_reach_gets_no_grad():
    @ti.kernel
    def first(w: ti.types.ndarray(needs_grad=False)) -> float:
        return w[0]

    weight = torch.nn.Parameter(torch.ones(2))
    assert first(weight) == 1
    with torch.no_grad():
        cube(weight, torch.zeros(2))
    assert weight.grad is None


def test_a_tensor_stays_resizable():
    x, y = torch.ones(4), torch.zeros(4)
    cube(x, y)
    cube(x.resize_(64).fill_(2), y.resize_(64))
    assert y.tolist() == [8] * 64


def test_resizing_a_tensor_under_a_tape_is_an_error():
    x, y, loss = torch.ones(4, requires_grad=True), torch.zeros(4), ti.field(float, (), needs_grad=True)
    with pytest.raises(ti.AdccError, match="resized the tensor `y`"), ti.ad.Tape(loss):
        cube(x, y)
        y.resize_(1 << 16)
