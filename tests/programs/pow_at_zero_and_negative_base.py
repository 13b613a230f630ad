"""Polynomial terms with run-time integer exponents, including exponent 0, at zero and negative bases."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.0, -1.5, 0.8])
x = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def polynomial():
    for i, k in ti.ndrange(3, 4):
        loss[None] += (k + 1) * x[i] ** k


x.from_numpy(X0)
with ti.ad.Tape(loss):
    polynomial()

check("value loss", loss[None], np.polyval([4, 3, 2, 1], X0).sum())
check("grad x", x.grad.to_numpy(), np.polyval([12, 6, 2], X0))
