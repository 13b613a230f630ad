"""One entry of a local matrix is rewritten repeatedly from itself, after the matrix was copied."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.4, 1.1, -0.3])
x = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def assemble():
    m = ti.Matrix([[x[0], 1.0], [x[1], x[2]]])
    before = m
    for k in ti.static(range(3)):
        m[0, 0] = m[0, 0] + x[k] * m[0, 0]
    loss[None] = (m @ before).trace()


def twin(u):
    return u[0] ** 2 * (1 + u).prod() + 2 * u[1] + u[2] ** 2


x.from_numpy(X0)
with ti.ad.Tape(loss):
    assemble()

check("value loss", loss[None], twin(X0))
check("grad x", x.grad.to_numpy(), complex_step(twin, X0))
