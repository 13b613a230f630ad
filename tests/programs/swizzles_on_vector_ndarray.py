"""Swizzled reads and writes on vector ndarray elements, with a matrix built by a comprehension."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

P0 = np.array([[0.4, 1.1, 2.0], [-0.7, 0.2, 1.5]])
M0 = np.eye(3) + 0.2 * np.sin(np.arange(9.0)).reshape(3, 3)
points = ti.ndarray(ti.math.vec3, shape=2, needs_grad=True)
lens = ti.ndarray(float, shape=(3, 3), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def view(p: ti.types.ndarray(dtype=ti.math.vec3, ndim=1), m: ti.types.ndarray(ndim=2)):
    for i in p:
        q = ti.Matrix([[m[r, c] for c in ti.static(range(3))] for r in ti.static(range(3))]) @ p[i]
        q.xy = q.yx / q.z
        loss[None] += q.xxy.dot(p[i].zyx)


def twin(p, m):
    q = p @ m.T
    return ((q[:, 1] * (p[:, 2] + p[:, 1]) + q[:, 0] * p[:, 0]) / q[:, 2]).sum()


points.from_numpy(P0)
lens.from_numpy(M0)
with ti.ad.Tape(loss):
    view(points, lens)

check("value loss", loss[None], twin(P0, M0))
check("grad points", points.grad.to_numpy(), complex_step(lambda p: twin(p, M0), P0))
check("grad lens", lens.grad.to_numpy(), complex_step(lambda m: twin(P0, m), M0))
