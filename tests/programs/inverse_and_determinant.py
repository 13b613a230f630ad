"""inverse() and determinant() of 2x2, 3x3 and 4x4 blocks, and the determinant of a singular matrix."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

A0 = 2 * np.eye(4) + np.sin(np.arange(16.0) ** 2).reshape(4, 4)
FLAT = np.arange(1.0, 10.0).reshape(3, 3)
a = ti.Matrix.field(4, 4, float, shape=(), needs_grad=True)
flat = ti.Matrix.field(3, 3, float, shape=(), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def blocks():
    for n in ti.static((2, 3, 4)):
        m = ti.Matrix([[a[None][r, c] for c in ti.static(range(n))] for r in ti.static(range(n))])
        loss[None] += m.inverse()[0, 1] + m.determinant()
    loss[None] += flat[None].determinant()


def twin(m):
    return sum(np.linalg.inv(m[:n, :n])[0, 1] + np.linalg.det(m[:n, :n]) for n in (2, 3, 4))


a.from_numpy(A0)
flat.from_numpy(FLAT)
with ti.ad.Tape(loss):
    blocks()

check("value loss", loss[None], twin(A0))
check("grad a", a.grad.to_numpy(), complex_step(twin, A0))
check("grad flat", flat.grad.to_numpy(), np.cross(np.roll(FLAT, -1, 0), np.roll(FLAT, -2, 0)))
