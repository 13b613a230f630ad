"""`*=` and `/=` applied to the loss after it has been accumulated."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.7, 1.9, -1.3])
x = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def build():
    loss[None] += ti.cos(x[0])
    loss[None] *= x[1]
    loss[None] /= x[2]
    loss[None] *= loss[None]


def twin(u):
    return (np.cos(u[0]) * u[1] / u[2]) ** 2


x.from_numpy(X0)
with ti.ad.Tape(loss):
    build()

check("value loss", loss[None], twin(X0))
check("grad x", x.grad.to_numpy(), complex_step(twin, X0))
