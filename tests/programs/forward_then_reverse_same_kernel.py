"""One kernel is launched twice under FwdMode and afterwards under a Tape."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

x = ti.field(float, shape=(), needs_grad=True, needs_dual=True)
y = ti.field(float, shape=(), needs_grad=True, needs_dual=True)


@ti.kernel
def add_wave(k: float):
    y[None] += ti.sin(k * x[None])


x[None] = 0.4
with ti.ad.FwdMode(loss=y, param=x):
    add_wave(1.0)
    add_wave(2.0)
tangent = y.dual[None]
with ti.ad.Tape(y):
    add_wave(1.0)
    add_wave(2.0)

check("value y", y[None], np.sin(0.4) + np.sin(0.8))
check("dual y", tangent, np.cos(0.4) + 2 * np.cos(0.8))
check("grad x", x.grad[None], np.cos(0.4) + 2 * np.cos(0.8))
