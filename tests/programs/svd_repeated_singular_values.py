"""U V^T and a symmetric function of the singular values are smooth at the identity."""

import numpy as np
from oracles import check, five_point

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

A0 = np.array([[1.0, 0.0], [0.0, 1.0]])
W = np.cos(np.arange(4.0) + 1).reshape(2, 2)
a = ti.Matrix.field(2, 2, float, shape=1, needs_grad=True)
weight = ti.Matrix.field(2, 2, float, shape=())
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def measure():
    for i in a:
        u, s, v = ti.svd(a[i])
        loss[None] += (weight[None] * (u @ v.transpose())).sum() + (s @ s @ s).trace()


def twin(m):
    u, s, vt = np.linalg.svd(m)
    return (W * (u @ vt)).sum() + (s**3).sum()


a.from_numpy(A0[None])
weight.from_numpy(W)
with ti.ad.Tape(loss):
    measure()

check("value loss", loss[None], twin(A0), 1e-7)
check("grad a", a.grad.to_numpy()[0], five_point(twin, A0), 1e-7)
