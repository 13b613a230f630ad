"""The gradient crosses f64 to f32 to f64 casts and fields, and stops at an integer cast."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.75, -1.25, 2.5])
x = ti.field(ti.f64, shape=3, needs_grad=True)
narrow = ti.field(ti.f32, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def squeeze():
    for i in x:
        narrow[i] = ti.cast(x[i], ti.f32) * ti.cast(x[i], ti.i32)


@ti.kernel
def total():
    for i in x:
        loss[None] += ti.cast(narrow[i], ti.f64) * x[i]


x.from_numpy(X0)
with ti.ad.Tape(loss):
    squeeze()
    total()

check("value narrow", narrow.to_numpy(), X0 * np.trunc(X0), 1e-6)
check("grad x", x.grad.to_numpy(), 2 * X0 * np.trunc(X0), 1e-6)
