"""The 3x3 polar decomposition at the identity, where a simulation of elastic material starts."""

import numpy as np
from oracles import check, five_point

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

A0 = np.array([[1.0, 0.0, 0.0], [0.0, 1.0, 0.0], [0.0, 0.0, 1.0]])
W = np.cos(np.arange(9.0) + 1).reshape(3, 3)
a = ti.Matrix.field(3, 3, float, shape=1, needs_grad=True)
weight = ti.Matrix.field(3, 3, float, shape=())
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def measure():
    for i in a:
        turn, stretch = ti.polar_decompose(a[i])
        loss[None] += (weight[None] * (turn + stretch)).sum()


def twin(m):
    u, s, vt = np.linalg.svd(m)
    return (W * (u @ vt + vt.T * s @ vt)).sum()


a.from_numpy(A0[None])
weight.from_numpy(W)
with ti.ad.Tape(loss):
    measure()

check("value loss", loss[None], twin(A0), 1e-6)
check("grad a", a.grad.to_numpy()[0], five_point(twin, A0), 1e-6)
