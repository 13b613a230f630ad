"""A norm is zero for one element, where it only feeds a comparison and the losing side of max."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

V0 = np.array([[0.0, 0.0], [1.5, 2.0]])
v = ti.Vector.field(2, float, shape=2, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def limit():
    for i in v:
        speed = v[i].norm()
        if speed > 1:
            loss[None] += speed
        loss[None] += v[i].sum() / ti.max(speed, 0.5)


def twin(u):
    speed = np.sqrt(u[1] @ u[1])
    return 2 * u[0].sum() + speed + u[1].sum() / speed


v.from_numpy(V0)
with ti.ad.Tape(loss):
    limit()

check("value loss", loss[None], twin(V0))
check("grad v", v.grad.to_numpy(), complex_step(twin, V0))
