"""An integer neighbour list is rebuilt between launches that gather through it."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.3, 1.1, -0.7, 0.9, 1.6])
x = ti.field(float, shape=5, needs_grad=True)
partner = ti.field(ti.i32, shape=5)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def pair_up(shift: ti.i32):
    for i in partner:
        partner[i] = (i * i + shift) % 5


@ti.kernel
def interact():
    for i in x:
        loss[None] += x[i] * x[partner[i]] ** 2


def twin(u):
    return sum(u @ u[(np.arange(5) ** 2 + s) % 5] ** 2 for s in range(3))


x.from_numpy(X0)
with ti.ad.Tape(loss):
    for shift in range(3):
        pair_up(shift)
        interact()

check("value partner", partner.to_numpy(), (np.arange(5) ** 2 + 2) % 5)
check("value loss", loss[None], twin(X0))
check("grad x", x.grad.to_numpy(), complex_step(twin, X0))
