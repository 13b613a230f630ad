"""Tuples returned from and passed to ti.func, with one member used twice and one never."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.6, -0.3, 1.4])
x = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.func
def split(u):
    return ti.sin(u), ti.Vector([u, u * u]), ti.exp(u)


@ti.func
def combine(parts: ti.template()):
    return parts[0] * parts[1][1] + parts[0] ** 2


@ti.kernel
def total():
    for i in x:
        wave, powers, _unused = split(x[i])
        loss[None] += combine((wave, powers)) + combine((powers[0], powers))


def twin(u):
    return (np.sin(u) * u**2 + np.sin(u) ** 2 + u**3 + u**2).sum()


x.from_numpy(X0)
with ti.ad.Tape(loss):
    total()

check("value loss", loss[None], twin(X0))
check("grad x", x.grad.to_numpy(), complex_step(twin, X0))
