"""A value produced under no_grad acts as a constant while the direct path is still differentiated."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.5, 1.5, -2.0])
x = ti.field(float, shape=3, needs_grad=True)
frozen = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def squares():
    for i in x:
        frozen[i] = x[i] ** 2


@ti.ad.no_grad
def snapshot():
    squares()


@ti.kernel
def total():
    for i in x:
        loss[None] += frozen[i] * x[i]


x.from_numpy(X0)
with ti.ad.Tape(loss):
    snapshot()
    total()

check("value loss", loss[None], (X0**3).sum())
check("grad x", x.grad.to_numpy(), X0**2)
