"""A sign-independent function of the 3x3 singular value decomposition."""

import numpy as np
from oracles import check, five_point

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

A0 = np.array([[1.6, 0.4, -0.1], [-0.2, 1.0, 0.3], [0.25, 0.1, 0.6]])
W = np.cos(np.arange(9.0) + 1).reshape(3, 3)
a = ti.Matrix.field(3, 3, float, shape=1, needs_grad=True)
weight = ti.Matrix.field(3, 3, float, shape=())
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def measure():
    for i in a:
        u, s, v = ti.svd(a[i])
        loss[None] += (weight[None] * (u @ s @ s @ v.transpose())).sum() + s[0, 0]


def twin(m):
    u, s, vt = np.linalg.svd(m)
    return (W * (u * s**2 @ vt)).sum() + s[0]


a.from_numpy(A0[None])
weight.from_numpy(W)
with ti.ad.Tape(loss):
    measure()

check("value loss", loss[None], twin(A0), 1e-6)
check("grad a", a.grad.to_numpy()[0], five_point(twin, A0), 1e-6)
