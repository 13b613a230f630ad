"""Chains inside decorated functions and `autograd.Function`s."""

import numpy as np
import pytest

import adcc as ti
from tests.chains.support import START, N, bend, bend_arrays, bent, copy, cube
from tests.support import close, field

pytestmark = pytest.mark.filterwarnings("error")


def test_tensors_stepped_in_place_inside_an_autograd_function():
    torch = pytest.importorskip("torch")
    u = torch.full((N,), 0.8, dtype=torch.float64)

    class Steps(torch.autograd.Function):
        @staticmethod
        def forward(ctx, given):
            ctx.x = given.detach().clone().requires_grad_()
            for _ in range(3):
                bend_arrays(ctx.x, u)
            return ctx.x.detach().clone()

        @staticmethod
        def backward(ctx, upstream):
            ctx.x.grad = upstream.clone()
            for _ in range(3):
                bend_arrays.grad(ctx.x, u)
            return ctx.x.grad.clone()

    x = torch.tensor(START, requires_grad=True)
    total = Steps.apply(Steps.apply(x)).sum()
    for _ in range(2):
        close(torch.autograd.grad(total, x, retain_graph=True)[0].numpy(), bent([0.8] * 6))


def test_an_autograd_function_on_fields_applied_twice():
    torch = pytest.importorskip("torch")
    x, y = field(np.zeros(N)), field(np.zeros(N))

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, given):
            x.from_torch(given)
            cube(x, y)
            return y.to_torch()

        @staticmethod
        def backward(ctx, upstream):
            x.grad.fill(0), y.grad.from_torch(upstream)
            cube.grad(x, y)
            return x.grad.to_torch()

    given = torch.tensor(START, requires_grad=True)
    total = Cube.apply(Cube.apply(given)).sum()
    for _ in range(2):
        close(torch.autograd.grad(total, given, retain_graph=True)[0].numpy(), 9 * START**8)


def test_decorated_functions_in_a_chain():
    x, y = field(START), field(np.zeros(N))

    @ti.kernel
    def by_hand():
        for i in x:
            x.grad[i] += 3 * x[i] ** 2 * y.grad[i]
            y.grad[i] = 0.0

    @ti.kernel
    def pin():
        x[0] = 0.9

    step = ti.ad.grad_replaced(lambda: cube(x, y))
    ti.ad.grad_for(step)(lambda: by_hand())
    pinned = ti.ad.no_grad(lambda: pin())
    for _ in range(2):
        step(), copy(y, x), pinned()
    x.grad.fill(1)
    for _ in range(2):
        pinned.grad(), copy.grad(y, x), step.grad()
    close(x.grad, [0, *9 * START[1:] ** 8])


@pytest.mark.parametrize("steps", [1, 2])
def test_a_custom_backward_function_over_launches_in_place(steps):
    x, u, loss = field(START), field(np.ones(N)), field(0.0)

    @ti.kernel
    def total():
        for i in x:
            loss[None] += x[i]

    step = ti.ad.grad_replaced(lambda: [bend(x, u) for _ in range(steps)])
    ti.ad.grad_for(step)(lambda: [bend.grad(x, u) for _ in range(steps)])
    with ti.ad.Tape(loss):
        step(), step(), total()
    close(x.grad, bent([1] * 2 * steps))


@pytest.mark.parametrize("make", [list, np.array, lambda values: dict(enumerate(values))])
def test_a_custom_gradient_sees_its_arguments_as_they_were(make):
    x, loss, weights = field(1.0), field(0.0), make([1.0])

    @ti.kernel
    def weigh(weight: float):
        loss[None] += weight * x[None]

    step = ti.ad.grad_replaced(lambda nested: weigh(nested[0][0]))
    ti.ad.grad_for(step)(lambda nested: weigh.grad(nested[0][0]))
    with ti.ad.Tape(loss):
        for weights[0] in (1.0, 5.0):
            step([weights])
        weights[0] = 100.0
    assert (x.grad[None], weights[0]) == (6, 100)


def test_a_retained_graph_means_the_same_launches_each_time():
    torch = pytest.importorskip("torch")
    source, total = ti.field(float, 3, needs_grad=True), ti.field(float, 3, needs_grad=True)

    @ti.kernel
    def square():
        for i in source:
            total[i] = source[i] ** 2

    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, given):
            source.from_torch(given)
            square()
            return total.to_torch()

        @staticmethod
        def backward(ctx, slope):
            total.grad.from_torch(slope)
            before = source.grad.to_torch()
            square.grad()
            return source.grad.to_torch() - before

    Square.apply(torch.ones(3, dtype=torch.float64))
    x = torch.tensor([2.0, 3.0, 4.0], dtype=torch.float64, requires_grad=True)
    result = Square.apply(x).sum()
    for _ in range(3):
        assert torch.autograd.grad(result, x, retain_graph=True)[0].tolist() == [4, 6, 8]
