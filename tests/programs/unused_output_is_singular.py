"""A stored square root is singular at an element that the loss never reads."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.0, 4.0, 0.25])
x = ti.field(float, shape=3, needs_grad=True)
root = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def roots():
    for i in x:
        root[i] = ti.sqrt(x[i])


@ti.kernel
def total():
    loss[None] = root[1] * root[2] + x[0]


x.from_numpy(X0)
with ti.ad.Tape(loss):
    roots()
    total()

check("value root", root.to_numpy(), np.sqrt(X0))
check("grad x", x.grad.to_numpy(), [1.0, 0.125, 2.0])
