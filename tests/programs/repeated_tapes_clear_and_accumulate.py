"""A new Tape zeroes the loss and field gradients, unless clear_gradients=False asks it to add to them."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.5, 1.5, -2.0])
x = ti.field(float, shape=3, needs_grad=True)
y = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def run():
    for i in x:
        y[i] = x[i] ** 2
    for i in x:
        loss[None] += y[i] * x[i]


x.from_numpy(X0)
loss[None] = 50.0
x.grad.fill(7.0)
for _ in range(2):
    with ti.ad.Tape(loss):
        run()
    check("grad x after clearing", x.grad.to_numpy(), 3 * X0**2)
with ti.ad.Tape(loss, clear_gradients=False):
    run()

check("value loss", loss[None], (X0**3).sum())
check("grad x after adding", x.grad.to_numpy(), 6 * X0**2)
