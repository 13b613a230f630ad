"""ti.select discards a sqrt, log or quotient that is singular at the input; no NaN may leak out."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.0, -1.0, 2.0])
x = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def guarded():
    for i in x:
        loss[None] += ti.select(x[i] > 0.5, ti.sqrt(x[i]) + ti.log(x[i]) + 1 / x[i], 3 * x[i])


x.from_numpy(X0)
with ti.ad.Tape(loss):
    guarded()

check("value loss", loss[None], -3 + 2**0.5 + np.log(2) + 0.5)
check("grad x", x.grad.to_numpy(), [3, 3, 0.5 / 2**0.5 + 0.5 - 0.25])
