"""Forward mode with two outputs and a seed that f32 cannot represent exactly."""

import numpy as np
from oracles import check

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0, SEED = np.array([0.5, 1.5, -2.0]), [0.1, -1 / 3, 0.7]
x = ti.field(float, shape=3, needs_dual=True)
y = ti.field(float, shape=3, needs_dual=True)
z = ti.field(float, shape=(), needs_dual=True)


@ti.kernel
def spread():
    for i in x:
        y[i] = ti.exp(x[i])
        z[None] += x[i] ** 2


x.from_numpy(X0)
with ti.ad.FwdMode(loss=[y, z], param=x, seed=SEED):
    spread()

check("value y", y.to_numpy(), np.exp(X0))
check("dual y", y.dual.to_numpy(), np.exp(X0) * SEED)
check("dual z", z.dual[None], 2 * X0 @ SEED)
