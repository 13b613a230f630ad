"""Slots handed out by an atomic counter must be the same ones the backward pass uses."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.4, -1.7, 0.9, -1.2, 1.3, 2.1])
x = ti.field(float, shape=6, needs_grad=True)
packed = ti.field(float, shape=12, needs_grad=True)
used = ti.field(ti.i32, shape=())
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def compact():
    for i in x:
        if x[i] > 0:
            packed[ti.atomic_add(used[None], 1)] = x[i] ** 2


@ti.kernel
def total():
    for s in packed:
        if s < used[None]:
            loss[None] += ti.sin(packed[s])


x.from_numpy(X0)
with ti.ad.Tape(loss):
    compact()
    total()

check("value loss", loss[None], np.sin(X0[X0 > 0] ** 2).sum())
check("value used", used[None], 4)
check("grad x", x.grad.to_numpy(), (X0 > 0) * 2 * X0 * np.cos(X0**2))
