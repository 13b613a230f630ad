"""Rolling balls with `continue` in a struct-for; gradient by a launch speed in a field, and in an ndarray."""

import numpy as np
from oracles import check, complex_step

import adcc as ti

ti.init(arch=ti.cpu, default_fp=ti.f64)

STEPS, DT, DRAG, WALL = 12, 0.05, 0.4, 0.3
V0 = np.array([[1.1, 0.4], [0.7, 0.7], [-0.5, 0.9]])
pos = ti.Vector.field(2, float, shape=(STEPS + 1, 3), needs_grad=True)
vel = ti.Vector.field(2, float, shape=(STEPS + 1, 3), needs_grad=True)
asleep = ti.field(ti.i32, shape=3)
loss = ti.field(float, shape=(), needs_grad=True)
speed = ti.Vector.field(2, float, shape=3, needs_grad=True)


@ti.kernel
def launch():
    for b in asleep:
        vel[0, b] = speed[b]


@ti.kernel
def launch_from_array(given: ti.types.ndarray(ndim=2), gain: float):
    for b in asleep:
        vel[0, b] = gain * ti.Vector([given[b, 0], given[b, 1]])


@ti.kernel
def advance(t: ti.i32):
    for b in asleep:
        if asleep[b] == 1:
            pos[t + 1, b] = pos[t, b]
            continue
        v = vel[t, b]
        v -= DT * DRAG * v / v.norm()
        if pos[t, b][0] > WALL and v[0] > 0:
            v[0] = -0.8 * v[0]
        vel[t + 1, b] = v
        pos[t + 1, b] = pos[t, b] + DT * v


@ti.kernel
def miss():
    for b in asleep:
        loss[None] += (pos[STEPS, b] - ti.Vector([0.2, 0.5])).norm_sqr()


def twin(v0):
    p = np.zeros((3, 2), dtype=v0.dtype)
    for b in (0, 2):
        v = v0[b].copy()
        for _ in range(STEPS):
            v = v - DT * DRAG * v / np.sqrt(v @ v)
            if p[b, 0].real > WALL and v[0].real > 0:
                v[0] *= -0.8
            p[b] += DT * v
    return ((p - [0.2, 0.5]) ** 2).sum(), p


def differentiate(start):
    with ti.ad.Tape(loss):
        start()
        for t in range(STEPS):
            advance(t)
        miss()
    check("value loss", loss[None], twin(V0)[0])
    check("value pos", pos.to_numpy()[STEPS], twin(V0)[1])


asleep[1] = 1
expected = complex_step(lambda v: twin(v)[0], V0)

speed.from_numpy(V0)
differentiate(launch)
check("grad speed", speed.grad.to_numpy(), expected)

half_speed = ti.ndarray(float, shape=(3, 2), needs_grad=True)
half_speed.from_numpy(V0 / 2)
differentiate(lambda: launch_from_array(half_speed, 2.0))
check("grad half speed", half_speed.grad.to_numpy(), 2 * expected)
