"""A matrix function assembled from the 2x2 symmetric eigendecomposition."""

import numpy as np
from oracles import check, five_point

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

A0 = np.array([[1.3, 0.4], [-0.2, 0.7]])
W = np.cos(np.arange(4.0) + 1).reshape(2, 2)
a = ti.Matrix.field(2, 2, float, shape=1, needs_grad=True)
weight = ti.Matrix.field(2, 2, float, shape=())
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def measure():
    for i in a:
        values, vectors = ti.sym_eig(a[i] + a[i].transpose())
        for k in ti.static(range(2)):
            axis = vectors[:, k]
            loss[None] += ti.sin(values[k]) * axis.dot(weight[None] @ axis)


def twin(m):
    values, vectors = np.linalg.eigh(m + m.T)
    return (W * (vectors * np.sin(values) @ vectors.T)).sum()


a.from_numpy(A0[None])
weight.from_numpy(W)
with ti.ad.Tape(loss):
    measure()

check("value loss", loss[None], twin(A0), 1e-7)
check("grad a", a.grad.to_numpy()[0], five_point(twin, A0), 1e-7)
