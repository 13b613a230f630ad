"""Top-level statements before, between and after parallel loops, sharing reduced locals."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.4, 1.1, -0.3, 0.8])
x = ti.field(float, shape=4, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def spread():
    mean = 0.0
    for i in x:
        mean += x[i]
    mean /= 4
    scatter = 0.0
    for i in x:
        scatter += (x[i] - mean) ** 2
    loss[None] = ti.sqrt(scatter) * mean


def twin(u):
    return np.sqrt(((u - u.mean()) ** 2).sum()) * u.mean()


x.from_numpy(X0)
with ti.ad.Tape(loss):
    spread()

check("value loss", loss[None], twin(X0))
check("grad x", x.grad.to_numpy(), complex_step(twin, X0))
