"""Scatter-add of slices with repeated indices; the gradient is a gather, and the prior contents keep theirs."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

U0 = np.cos(np.arange(10.0)).reshape(5, 2)
B0 = np.linspace(-1, 1, 12).reshape(2, 3, 2)
WHERE = np.array([[0, 1, 0, 1, 0], [2, 0, 2, 1, 2]], dtype=np.int32)
updates = ti.ndarray(float, shape=(5, 2), needs_grad=True)
out = ti.ndarray(float, shape=(2, 3, 2), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def scatter(src: ti.types.ndarray(ndim=2), where: ti.types.ndarray(ndim=2), dst: ti.types.ndarray(ndim=3)):
    for n, c in src:
        dst[where[0, n], where[1, n], c] += src[n, c]


@ti.kernel
def total(dst: ti.types.ndarray(ndim=3)):
    for I in ti.grouped(dst):
        loss[None] += dst[I] ** 3


updates.from_numpy(U0)
out.from_numpy(B0)
with ti.ad.Tape(loss):
    scatter(updates, WHERE, out)
    total(out)
want = B0.copy()
np.add.at(want, tuple(WHERE), U0)
check("value out", out.to_numpy(), want)
check("grad updates", updates.grad.to_numpy(), 3 * want[WHERE[0], WHERE[1]] ** 2)
check("grad out", out.grad.to_numpy(), 3 * want**2)
