"""Float %, //, floor, ceil and round away from their jumps, with a differentiable negative-side modulus."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([2.3, -3.7, 0.4])
x = ti.field(float, shape=3, needs_grad=True)
period = ti.field(float, shape=(), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def wrap():
    for i in x:
        steps = ti.floor(x[i]) + ti.ceil(x[i]) + ti.round(x[i]) + x[i] // period[None]
        loss[None] += (x[i] % period[None]) ** 2 + steps * x[i]


x.from_numpy(X0)
period[None] = 1.5
with ti.ad.Tape(loss):
    wrap()
STEPS = np.floor(X0) + np.ceil(X0) + np.round(X0) + X0 // 1.5
check("value loss", loss[None], ((X0 % 1.5) ** 2 + STEPS * X0).sum())
check("grad x", x.grad.to_numpy(), 2 * (X0 % 1.5) + STEPS)
check("grad period", period.grad[None], -2 * (X0 % 1.5) @ (X0 // 1.5))
