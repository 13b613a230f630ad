"""A kernel's return value decides how many more launches the host makes on the Tape."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

x = ti.field(float, shape=20, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def damp(t: ti.i32) -> float:
    x[t + 1] = 0.6 * ti.sin(x[t])
    return x[t + 1]


@ti.kernel
def finish(t: ti.i32):
    loss[None] = x[t]


def twin(u):
    n = 0
    while n == 0 or u.real > 0.05:
        u, n = 0.6 * np.sin(u), n + 1
    return u, n


x[0] = 1.2
with ti.ad.Tape(loss):
    t = 0
    while damp(t) > 0.05:
        t += 1
    finish(t + 1)

check("value loss and steps", [loss[None], t + 1], twin(np.float64(1.2)))
check("grad x", x.grad[0], complex_step(lambda u: twin(u)[0], 1.2))
