"""ti.solve on a 3x3 system that needs pivoting, differentiated in matrix and right-hand side."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

A0 = np.array([[0.0, 1.0, -0.5], [1.5, 0.3, 0.7], [-0.4, 2.0, 0.9]])
B0 = np.array([1.0, -2.0, 0.5])
a = ti.Matrix.field(3, 3, float, shape=1, needs_grad=True)
b = ti.Vector.field(3, float, shape=1, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def respond():
    for i in a:
        loss[None] += ti.solve(a[i], b[i]).norm_sqr()


a.from_numpy(A0[None])
b.from_numpy(B0[None])
with ti.ad.Tape(loss):
    respond()
X = np.linalg.solve(A0, B0)
L = np.linalg.solve(A0.T, 2 * X)
check("value loss", loss[None], X @ X)
check("grad a", a.grad.to_numpy()[0], -np.outer(L, X))
check("grad b", b.grad.to_numpy()[0], L)
