"""Forward mode through state that is overwritten on every launch."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

rate = ti.field(float, shape=(), needs_dual=True)
u = ti.field(float, shape=2, needs_dual=True)


@ti.kernel
def step():
    for i in u:
        u[i] = u[i] - 0.1 * rate[None] * ti.sin(u[i])


def twin(r):
    a = np.array([0.5, 2.0])
    for _ in range(8):
        a = a - 0.1 * r * np.sin(a)
    return a


rate[None], u[0], u[1] = 1.3, 0.5, 2.0
with ti.ad.FwdMode(loss=u, param=rate):
    for _ in range(8):
        step()

check("value u", u.to_numpy(), twin(1.3))
check("dual u", u.dual.to_numpy(), twin(1.3 + 1e-30j).imag / 1e-30)
