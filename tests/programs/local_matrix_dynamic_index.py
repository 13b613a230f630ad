"""Gaussian elimination on a local matrix with a run-time pivot row and run-time indices."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

A0 = np.array([[0.2, 1.0, -0.5], [1.5, 0.3, 0.7], [-0.4, 2.0, 0.9]])
a = ti.Matrix.field(3, 3, float, shape=1, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def log_volume():
    for b in a:
        m = a[b]
        for c in range(3):
            pivot = c
            for r in range(c + 1, 3):
                if ti.abs(m[r, c]) > ti.abs(m[pivot, c]):
                    pivot = r
            for k in range(3):
                m[c, k], m[pivot, k] = m[pivot, k], m[c, k]
            for r in range(c + 1, 3):
                ratio = m[r, c] / m[c, c]
                for k in range(3):
                    m[r, k] -= ratio * m[c, k]
            loss[None] += ti.log(ti.abs(m[c, c]))


a.from_numpy(A0[None])
with ti.ad.Tape(loss):
    log_volume()

check("value loss", loss[None], np.linalg.slogdet(A0)[1])
check("value a", a.to_numpy()[0], A0)
check("grad a", a.grad.to_numpy()[0], np.linalg.inv(A0).T)
