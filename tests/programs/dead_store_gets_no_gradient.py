"""A store that is replaced before anyone reads it passes no gradient; untouched elements keep theirs."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.7, 1.9, -1.3, 0.4])
first = ti.field(float, shape=4, needs_grad=True)
out = ti.field(float, shape=4, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def paint():
    for i in range(3):
        out[i] = first[i] ** 2


@ti.kernel
def erase():
    for i in range(2):
        out[i] = 1.0


@ti.kernel
def total():
    for i in out:
        loss[None] += 5 * out[i]


first.from_numpy(X0)
out.fill(2.0)
with ti.ad.Tape(loss):
    paint()
    erase()
    total()

check("value out", out.to_numpy(), [1, 1, X0[2] ** 2, 2])
check("grad first", first.grad.to_numpy(), [0, 0, 10 * X0[2], 0])
check("grad out", out.grad.to_numpy(), [0, 0, 0, 5])
