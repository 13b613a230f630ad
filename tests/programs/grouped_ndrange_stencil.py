"""Grouped ndrange loops at the top level and nested inside it."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

U0 = np.sin(np.arange(16.0)).reshape(4, 4)
u = ti.field(float, shape=(4, 4), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def windows():
    for I in ti.grouped(ti.ndrange(3, 3)):
        product = 1.0
        for D in ti.grouped(ti.ndrange(2, 2)):
            product *= 1 + u[I + D]
        loss[None] += product


def twin(a):
    a = 1 + a
    return (a[:-1, :-1] * a[1:, :-1] * a[:-1, 1:] * a[1:, 1:]).sum()


u.from_numpy(U0)
with ti.ad.Tape(loss):
    windows()

check("value loss", loss[None], twin(U0))
check("grad u", u.grad.to_numpy(), complex_step(twin, U0))
