"""Two kernels on any kind of array."""

import adcc as ti

Array = ti.types.ndarray()


@ti.kernel
def bend(a: Array, b: Array):
    for i in a:
        b[i] = ti.sin(a[i]) * a[i]


@ti.kernel
def score(a: Array, loss: ti.template()):
    for i in a:
        loss[None] += (i + 1) * a[i] ** 2
