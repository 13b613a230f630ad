"""The same kernel runs first on distinct ndarrays and then with its input and output aliased."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.7, -0.2, 1.3])
x = ti.ndarray(float, shape=3, needs_grad=True)
y = ti.ndarray(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.kernel
def bend(src: ti.types.ndarray(ndim=1), dst: ti.types.ndarray(ndim=1)):
    for i in range(src.shape[0]):
        dst[i] = src[i] * ti.cos(src[i])


@ti.kernel
def total(src: ti.types.ndarray(ndim=1)):
    for i in src:
        loss[None] += src[i]


def twin(u):
    u = u * np.cos(u)
    return u * np.cos(u)


x.from_numpy(X0)
with ti.ad.Tape(loss):
    bend(x, y)
    bend(y, y)
    total(y)

check("value y", y.to_numpy(), twin(X0))
check("grad x", x.grad.to_numpy(), complex_step(lambda u: twin(u).sum(), X0))
check("grad y", y.grad.to_numpy(), 0.0)
