"""A struct value flows by copy through ti.func and a method, with one member used twice."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

X0 = np.array([0.6, -0.3, 1.4])
x = ti.field(float, shape=3, needs_grad=True)
loss = ti.field(float, shape=(), needs_grad=True)


@ti.dataclass
class Body:
    mass: float
    vel: ti.math.vec2
    tag: ti.i32

    @ti.func
    def energy(self):
        return 0.5 * self.mass * self.vel.dot(self.vel)


@ti.func
def heavier(b):
    b.mass = b.mass * b.mass + b.tag
    return b


@ti.kernel
def total():
    for i in x:
        light = Body(mass=x[i], vel=ti.math.vec2(ti.cos(x[i]), x[i]), tag=i)
        heavy = heavier(light)
        loss[None] += heavy.energy() + light.mass * heavy.mass


def twin(u):
    m = u * u + np.arange(3)
    return (0.5 * m * (np.cos(u) ** 2 + u**2) + u * m).sum()


x.from_numpy(X0)
with ti.ad.Tape(loss):
    total()

check("value loss", loss[None], twin(X0))
check("grad x", x.grad.to_numpy(), complex_step(twin, X0))
