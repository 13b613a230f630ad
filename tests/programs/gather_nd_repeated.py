"""Gathering slices through repeated 2-D indices sums their gradients."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

D0 = np.sin(np.arange(12.0) + 1).reshape(2, 3, 2)
WHERE = np.array([[0, 1, 0, 1, 0], [2, 0, 2, 1, 2]], dtype=np.int32)
data = ti.field(float, shape=(2, 3, 2), needs_grad=True)
where = ti.field(ti.i32, shape=(2, 5))
out = ti.field(float, shape=(5, 2), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def gather():
    for n, c in out:
        out[n, c] = data[where[0, n], where[1, n], c]


@ti.kernel
def total():
    for n, c in out:
        loss[None] += (n + 1) * out[n, c] ** 2


data.from_numpy(D0)
where.from_numpy(WHERE)
with ti.ad.Tape(loss):
    gather()
    total()
picked = D0[WHERE[0], WHERE[1]]
want = np.zeros_like(D0)
np.add.at(want, tuple(WHERE), 2 * np.arange(1, 6)[:, None] * picked)
check("value out", out.to_numpy(), picked)
check("grad data", data.grad.to_numpy(), want)
check("grad out", out.grad.to_numpy(), 0.0)
