"""A local computed before a run-time loop is used only after it, for trip counts 0 and 4."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.4, 1.1])
x = ti.field(float, shape=2, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def slab(layers: ti.i32):
    for i in x:
        area = ti.exp(x[i])
        stress = 1.0
        for k in range(layers):
            stress += k * x[i] ** 2
        loss[None] += area * stress


def twin(u):
    return (np.exp(u) * (2 + 6 * u**2)).sum()


x.from_numpy(X0)
with ti.ad.Tape(loss):
    slab(0)
    slab(4)

check("value loss", loss[None], twin(X0))
check("grad x", x.grad.to_numpy(), complex_step(twin, X0))
