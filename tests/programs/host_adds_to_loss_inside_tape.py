"""The host adds a constant to the loss between launches; the earlier launch keeps its gradient."""

import numpy as np

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

x = ti.field(float, shape=(), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def cube():
    loss[None] += x[None] ** 3


x[None] = 2.0
with ti.ad.Tape(loss):
    cube()
    loss[None] += 5.0
    cube()

np.testing.assert_allclose([loss[None], x.grad[None]], [21.0, 24.0], rtol=1e-12)
