"""The value returned by a float atomic_add in a serial loop is a differentiable prefix sum."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.4, -1.7, 0.9, 1.3])
x = ti.field(float, shape=4, needs_grad=True)
tally = ti.field(float, shape=(), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def scan():
    ti.loop_config(serialize=True)
    for i in range(4):
        earlier = ti.atomic_add(tally[None], x[i])
        loss[None] += earlier * x[i]


x.from_numpy(X0)
with ti.ad.Tape(loss):
    scan()

check("value loss", loss[None], (X0.sum() ** 2 - X0 @ X0) / 2)
check("value tally", tally[None], X0.sum())
check("grad x", x.grad.to_numpy(), X0.sum() - X0)
