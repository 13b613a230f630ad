"""bit_cast and isnan feed only branch conditions of a differentiated kernel."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.5, -1.5, 2.0])
x = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def signed():
    for i in x:
        if not ti.math.isnan(x[i]):
            if ti.bit_cast(x[i], ti.i64) < 0:
                loss[None] += x[i] ** 3
            else:
                loss[None] += x[i] ** 2


x.from_numpy(X0)
with ti.ad.Tape(loss):
    signed()

check("value loss", loss[None], 0.25 - 1.5**3 + 4)
check("grad x", x.grad.to_numpy(), [1.0, 3 * 1.5**2, 4.0])
