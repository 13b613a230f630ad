"""Logistic growth stepped in place at the default f32 precision."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu)

X0 = np.array([0.125, 0.5, 0.875])
x = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def step():
    for i in x:
        x[i] += 0.1 * x[i] * (1 - x[i])


@ti.kernel
def total():
    for i in x:
        loss[None] += x[i]


def twin(u):
    for _ in range(15):
        u = u + 0.1 * u * (1 - u)
    return u


x.from_numpy(X0.astype(np.float32))
with ti.ad.Tape(loss):
    for _ in range(15):
        step()
    total()
assert x.to_numpy().dtype == np.float32
check("value x", x.to_numpy(), twin(X0), 1e-5)
check("grad x", x.grad.to_numpy(), complex_step(lambda u: twin(u).sum(), X0), 1e-4)
