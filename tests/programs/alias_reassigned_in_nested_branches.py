"""A local starts as a copy of another and is reassigned in nested branches and a conditional expression."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([-1.3, -0.4, 0.6, 1.7])
x = ti.field(float, shape=4, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def shape():
    for i in x:
        given = x[i]
        out = given
        if out > 0:
            out = out * out
            if out > 1:
                out = ti.log(out) * given
        elif out < -1:
            given = 2.0
        loss[None] += out * (given if out < 0.5 else -given)


def twin(u):
    return 2 * u[0] + u[1] ** 2 + u[2] ** 3 - np.log(u[3] ** 2) * u[3] ** 2


x.from_numpy(X0)
with ti.ad.Tape(loss):
    shape()

check("value loss", loss[None], twin(X0))
check("grad x", x.grad.to_numpy(), complex_step(twin, X0))
