"""Manual checkpointing: the custom backward clears and recomputes a shared scratch field, then calls kernel.grad()."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.5, 1.5])
x = ti.field(float, shape=(4, 2), needs_grad=True)
scratch = ti.field(float, shape=(), needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def wipe():
    scratch[None] = 0.0
    scratch.grad[None] = 0.0


@ti.kernel
def collect(t: ti.i32):
    for i in range(2):
        scratch[None] += x[t, i] ** 2


@ti.kernel
def apply(t: ti.i32):
    for i in range(2):
        x[t + 1, i] = x[t, i] * ti.cos(scratch[None])


@ti.ad.grad_replaced
def step(t):
    wipe()
    collect(t)
    apply(t)


@ti.ad.grad_for(step)
def step_backward(t):
    wipe()
    collect(t)
    apply.grad(t)
    collect.grad(t)


@ti.kernel
def total():
    loss[None] = x[3, 0] + x[3, 1]


def twin(u):
    for _ in range(3):
        u = u * np.cos(u @ u)
    return u


x[0, 0], x[0, 1] = X0
with ti.ad.Tape(loss):
    for t in range(3):
        step(t)
    total()

check("value x", x.to_numpy()[3], twin(X0))
check("grad x", x.grad.to_numpy()[0], complex_step(lambda u: twin(u).sum(), X0))
