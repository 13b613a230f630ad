"""A coefficient field without needs_grad is rewritten each step, yet the adjoint needs every version."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.3, 1.1, -0.7])
x = ti.field(float, shape=3, needs_grad=True)
wind = ti.field(float, shape=3)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def gust(t: ti.i32):
    for i in wind:
        wind[i] = ti.cos(0.8 * t + i)


@ti.kernel
def work():
    for i in x:
        loss[None] += wind[i] * x[i] ** 2


x.from_numpy(X0)
with ti.ad.Tape(loss):
    for t in range(4):
        gust(t)
        work()
WIND = np.cos(0.8 * np.arange(4)[:, None] + np.arange(3))
check("value wind", wind.to_numpy(), WIND[-1])
check("value loss", loss[None], WIND.sum(0) @ X0**2)
check("grad x", x.grad.to_numpy(), 2 * WIND.sum(0) * X0)
