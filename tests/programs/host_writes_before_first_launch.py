"""Element writes made inside a Tape before any launch set the inputs that the gradient refers to."""

from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

x = ti.field(float, shape=2, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def measure():
    loss[None] = x[0] ** 3 * x[1]


x.fill(9.0)
with ti.ad.Tape(loss):
    x[0] = 1.5
    x[1] = -0.5
    measure()

check("value x", x.to_numpy(), [1.5, -0.5])
check("value loss", loss[None], 1.5**3 * -0.5)
check("grad x", x.grad.to_numpy(), [3 * 1.5**2 * -0.5, 1.5**3])
