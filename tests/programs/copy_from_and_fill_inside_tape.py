"""copy_from() carries gradient and fill() stops it when both recycle buffers on a Tape."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.7, -0.2, 1.3])
x = ti.field(float, shape=3, needs_grad=True)
scratch = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def deposit():
    for i in x:
        scratch[i] += ti.sin(x[i]) + 0.5 * x[i]


@ti.kernel
def total():
    for i in x:
        loss[None] += x[i] * scratch[i]


def twin(u):
    for _ in range(3):
        u = np.sin(u) + 0.5 * u
    return u


x.from_numpy(X0)
with ti.ad.Tape(loss):
    for _ in range(3):
        deposit()
        x.copy_from(scratch)
        scratch.fill(0.0)
    scratch.fill(2.0)
    total()

check("value x", x.to_numpy(), twin(X0))
check("grad x", x.grad.to_numpy(), complex_step(lambda u: 2 * twin(u).sum(), X0))
