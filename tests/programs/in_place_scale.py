"""A value multiplied in place by a function of a parameter, twice."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

level = ti.field(float, shape=(), needs_grad=True)
rate = ti.field(float, shape=(), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def decay():
    level[None] = level[None] * ti.exp(-rate[None])


@ti.kernel
def report():
    loss[None] += level[None]


level[None], rate[None] = 1.7, 0.3
with ti.ad.Tape(loss):
    decay()
    decay()
    report()

check("value level", level[None], 1.7 * np.exp(-0.6))
check("grad level", level.grad[None], np.exp(-0.6))
check("grad rate", rate.grad[None], -2 * 1.7 * np.exp(-0.6))
