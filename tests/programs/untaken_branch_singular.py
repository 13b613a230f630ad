"""normalized(), a fractional power and a quotient sit in branches not taken at zero."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

V0 = np.array([[0.0, 0.0], [0.6, -0.8], [1.5, 2.0]])
v = ti.Vector.field(2, float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def friction():
    for i in v:
        force = 4 * v[i]
        if v[i].norm_sqr() > 0.01:
            force = v[i].normalized() * v[i].norm_sqr() ** 0.25
        loss[None] += force.sum() + (1 / v[i][0] if v[i][0] > 0.1 else 0.0)


def twin(u):
    return 4 * u[0].sum() + (u[1:].sum(1) * (u[1:] ** 2).sum(1) ** -0.25 + 1 / u[1:, 0]).sum()


v.from_numpy(V0)
with ti.ad.Tape(loss):
    friction()

check("value loss", loss[None], twin(V0))
check("grad v", v.grad.to_numpy(), complex_step(twin, V0))
