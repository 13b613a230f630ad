"""An inner for loop of 3000 iterations carries a nonlinear value."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.4, 1.1])
x = ti.field(float, shape=2, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def integrate(steps: ti.i32):
    for i in x:
        y = x[i]
        for _ in range(steps):
            y += 5e-4 * ti.sin(y)
        loss[None] += y


def twin(y):
    for _ in range(3000):
        y = y + 5e-4 * np.sin(y)
    return y.sum()


x.from_numpy(X0)
with ti.ad.Tape(loss):
    integrate(3000)

check("value loss", loss[None], twin(X0))
check("grad x", x.grad.to_numpy(), complex_step(twin, X0))
