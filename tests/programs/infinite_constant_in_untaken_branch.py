"""Infinite masses mark pinned particles; the branch that would multiply by them is skipped."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.5, -1.5, 2.0])
x = ti.field(float, shape=3, needs_grad=True)
mass = ti.field(float, shape=3)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def kinetic():
    for i in x:
        e = x[i] ** 2
        if mass[i] < 1e6:
            e += mass[i] * e
        loss[None] += e


x.from_numpy(X0)
mass.from_numpy(np.array([2.0, np.inf, 3.0]))
with ti.ad.Tape(loss):
    kinetic()

check("value loss", loss[None], X0**2 @ [3, 1, 4])
check("grad x", x.grad.to_numpy(), 2 * X0 * [3, 1, 4])
