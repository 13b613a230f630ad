"""tan, rsqrt, asin, acos and atan2 applied to a value that changes on every trip of a loop."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.3, 0.55])
x = ti.field(float, shape=2, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def sweep():
    for i in x:
        u = x[i]
        for _ in range(3):
            loss[None] += ti.tan(u) + ti.rsqrt(u) + ti.asin(u) * ti.acos(u) + ti.atan2(u, 1 - u)
            u = 0.8 * u + 0.05


def twin(u):
    total = 0
    for _ in range(3):
        total += (np.tan(u) + u**-0.5 + np.arcsin(u) * np.arccos(u) + np.arctan(u / (1 - u))).sum()
        u = 0.8 * u + 0.05
    return total


x.from_numpy(X0)
with ti.ad.Tape(loss):
    sweep()

check("value loss", loss[None], twin(X0))
check("grad x", x.grad.to_numpy(), complex_step(twin, X0))
