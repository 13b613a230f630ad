"""norm() ** 2 is smooth at the origin, so self-pairs contribute a zero gradient instead of NaN."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

P0 = np.array([[0.1, 0.2], [1.5, -2.0], [0.7, 0.4]])
p = ti.Vector.field(2, float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def springs():
    for i, j in ti.ndrange(3, 3):
        loss[None] += (p[i] - p[j]).norm() ** 2


p.from_numpy(P0)
with ti.ad.Tape(loss):
    springs()

check("value loss", loss[None], ((P0[:, None] - P0) ** 2).sum())
check("grad p", p.grad.to_numpy(), 4 * (3 * P0 - P0.sum(0)))
