"""atomic_max and atomic_min reductions send the gradient to the unique winners only."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.4, 1.7, -0.3, -1.2, 0.8])
x = ti.field(float, shape=5, needs_grad=True)
top = ti.field(float, shape=(), needs_grad=True)
bottom = ti.field(float, shape=(), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def extremes():
    for i in x:
        ti.atomic_max(top[None], x[i] ** 3)
        ti.atomic_min(bottom[None], 2 * x[i])


@ti.kernel
def span():
    loss[None] = top[None] * bottom[None]


x.from_numpy(X0)
top[None], bottom[None] = -100.0, 100.0
with ti.ad.Tape(loss):
    extremes()
    span()

check("value extremes", [top[None], bottom[None]], [1.7**3, -2.4])
check("grad x", x.grad.to_numpy(), [0, 3 * 1.7**2 * -2.4, 0, 2 * 1.7**3, 0])
check("grad start values", [top.grad[None], bottom.grad[None]], 0.0)
