"""Tangents through a custom gradient agree with its backward function, or are an error."""

import numpy as np
import pytest

import adcc as ti
from tests.support import close, field, noise
from tests.tape.test_cuts import double, squares

pytestmark = pytest.mark.usefixtures("f64")


def program(kind, size=2):
    """The loss is the sum of (2 f(2 x))^2, times a number that Python read before the custom gradient."""
    x, y, z = field(1 + noise(size)), field(np.zeros(size)), field(np.zeros(size))
    w, loss = ti.field(float, size), field(0.0)

    @ti.kernel
    def apply():
        for i in y:
            z[i] = ti.round(y[i]) if ti.static(kind == "straight through") else y[i]

    @ti.kernel
    def back():
        for i in y:
            y.grad[i] += z.grad[i]

    custom = ti.ad.grad_replaced(lambda: z.from_numpy(1 * y.to_numpy()) if kind == "numpy" else apply())
    ti.ad.grad_for(custom)(back)

    def run():
        double(x, y)
        double(x, w)
        first = x[0]
        custom()
        squares(z, loss)
        squares(w, loss)
        loss[None] *= first

    return x, z, loss, run


@pytest.mark.parametrize("kind", ["exact", "straight through", "numpy"])
def test_a_few_outputs_get_the_tangents_that_reverse_mode_implies(kind):
    x, _, loss, run = program(kind)
    x.grad.fill(7)
    close(ti.ad.jvp(run, loss, x, [1, 2]), ti.ad.vjp(run, loss, x, 1.0) @ [1, 2])
    close(x.grad, 7)


@pytest.mark.parametrize("kind", ["straight through", "numpy"])
def test_elsewhere_a_disagreement_is_an_error(kind):
    x, z, loss, run = program(kind, 300)
    refused = pytest.raises(ti.AdccError, match="do not agree")
    with refused:
        ti.ad.jvp(run, z, x, np.ones(300))
    with refused:
        ti.ad.hvp(run, loss, x, np.ones(300))
    with refused, ti.ad.FwdMode(loss, x, np.ones(300)):
        run()


def test_forward_mode_through_an_exact_one_leaves_gradients_alone():
    x, _, loss, run = program("exact")
    expected = ti.ad.vjp(run, loss, x, 1.0) @ [1, 2]
    x.grad.fill(7)
    with ti.ad.FwdMode(loss, x, [1, 2]):
        run()
    close(loss.dual[None], expected)
    close(x.grad, 7)
    assert loss.grad[None] == 0


def test_the_bridge_refuses_too():
    torch = pytest.importorskip("torch")
    x, _, loss, run = program("straight through")
    start = torch.tensor(x.to_numpy())
    with pytest.raises(ti.AdccError, match="do not agree"):
        torch.func.jvp(ti.to_torch(run, inputs=[x], outputs=[loss]), (start,), (start,))
