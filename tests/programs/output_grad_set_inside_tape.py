"""Setting the output's grad to 3 inside the Tape scales the whole gradient by 3."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.3, -0.8])
x = ti.field(float, shape=2, needs_grad=True)
y = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def measure(src: ti.template(), dst: ti.template()):
    dst[None] = ti.exp(src[0]) * src[1]


x.from_numpy(X0)
with ti.ad.Tape(y):
    measure(x, y)
    y.grad[None] = 3.0

check("value y", y[None], np.exp(X0[0]) * X0[1])
check("grad x", x.grad.to_numpy(), 3 * np.exp(X0[0]) * np.array([X0[1], 1.0]))
