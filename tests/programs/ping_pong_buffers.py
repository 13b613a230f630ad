"""A nonlinear stencil alternates between two buffers passed as template arguments."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

N = 6
U0 = 0.5 + 0.4 * np.sin(np.arange(N) * 1.3)
even = ti.field(float, shape=N, needs_grad=True)
odd = ti.field(float, shape=N, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def flow(old: ti.template(), new: ti.template()):
    for i in old:
        new[i] = old[i] - 0.3 * old[i] * (old[i] - old[(i - 1) % N])


@ti.kernel
def total(u: ti.template()):
    for i in u:
        loss[None] += (i + 1) * u[i] ** 2


def twin(u, steps=7):
    for _ in range(steps):
        u = u - 0.3 * u * (u - np.roll(u, 1))
    return u


even.from_numpy(U0)
odd.fill(5.0)
with ti.ad.Tape(loss):
    a, b = even, odd
    for _ in range(7):
        flow(a, b)
        a, b = b, a
    total(a)

check("value odd", odd.to_numpy(), twin(U0))
check("value even", even.to_numpy(), twin(U0, 6))
check("grad even", even.grad.to_numpy(), complex_step(lambda u: np.arange(1, N + 1) @ twin(u) ** 2, U0))
check("grad odd", odd.grad.to_numpy(), 0.0)
