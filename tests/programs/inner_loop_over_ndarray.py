"""An inner loop iterates directly over an ndarray, accumulating into a local and into a global cell."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

A0, B0 = np.array([0.5, -1.0, 2.0, 0.25]), np.array([0.3, 0.9, -0.4])
a = ti.ndarray(float, shape=4, needs_grad=True)
b = ti.ndarray(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def all_pairs(p: ti.types.ndarray(ndim=1), q: ti.types.ndarray(ndim=1)):
    for i in p:
        pull = 0.0
        for j in q:
            pull += q[j]
            loss[None] += p[i] * q[j] ** 2
        loss[None] += pull


a.from_numpy(A0)
b.from_numpy(B0)
with ti.ad.Tape(loss):
    all_pairs(a, b)

check("value loss", loss[None], A0.sum() * (B0**2).sum() + 4 * B0.sum())
check("grad a", a.grad.to_numpy(), (B0**2).sum())
check("grad b", b.grad.to_numpy(), 2 * A0.sum() * B0 + 4)
