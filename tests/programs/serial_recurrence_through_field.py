"""A serialized top-level loop reads element t and writes element t + 1."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

T = 10
drive = ti.field(float, shape=(), needs_grad=True)
temp = ti.field(float, shape=T + 1, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def heat():
    ti.loop_config(serialize=True)
    for t in range(T):
        temp[t + 1] = temp[t] + drive[None] - 0.1 * temp[t] ** 2
        loss[None] += temp[t + 1]


def twin(z):
    path = [z[0]]
    for _ in range(T):
        path.append(path[-1] + z[1] - 0.1 * path[-1] ** 2)
    return np.array(path)


Z0 = np.array([0.2, 0.6])
temp[0], drive[None] = Z0
with ti.ad.Tape(loss):
    heat()
want = complex_step(lambda z: twin(z)[1:].sum(), Z0)
check("value temp", temp.to_numpy(), twin(Z0))
check("grad drive", drive.grad[None], want[1])
check("grad temp", temp.grad.to_numpy(), [want[0]] + [0] * T)
