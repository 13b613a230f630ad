"""to_numpy() and element reads between launches on a Tape leave the gradient alone."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.4, -1.2, 2.0])
x = ti.field(float, shape=3, needs_grad=True)
y = ti.field(float, shape=3, needs_grad=True)
plain = ti.field(float, shape=3)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def lift():
    for i in x:
        y[i] = ti.sin(x[i]) + plain[i]


@ti.kernel
def total():
    for i in y:
        loss[None] += y[i] ** 2


x.from_numpy(X0)
plain.fill(0.5)
with ti.ad.Tape(loss):
    seen_plain = plain.to_numpy()
    lift()
    seen_y, seen_one = y.to_numpy(), y[1]
    total()
    seen_loss = loss[None]
Y = np.sin(X0) + 0.5
check("value plain", seen_plain, 0.5)
check("value y", seen_y, Y)
check("value element", seen_one, Y[1])
check("value loss", [seen_loss, loss[None]], (Y**2).sum())
check("grad x", x.grad.to_numpy(), 2 * Y * np.cos(X0))
