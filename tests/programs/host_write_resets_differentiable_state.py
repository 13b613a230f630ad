"""The host pins one element after a launch has read it; later launches send no gradient to its old value."""

from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

x = ti.field(float, shape=2, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def couple():
    loss[None] += x[0] ** 2 * x[1]


x[0], x[1] = 1.5, -0.5
with ti.ad.Tape(loss):
    couple()
    x[0] = 3.0
    couple()

check("value x", x.to_numpy(), [3.0, -0.5])
check("value loss", loss[None], (1.5**2 + 9.0) * -0.5)
check("grad x", x.grad.to_numpy(), [2 * 1.5 * -0.5, 1.5**2 + 9.0])
