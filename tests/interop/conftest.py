from types import SimpleNamespace

import pytest

import adcc as ti


@pytest.fixture(autouse=True)
def fresh_start():
    ti.init(default_fp=ti.f64)
    yield
    ti.reset()


@pytest.fixture
def pendulum(fresh_start):
    """`run` overwrites its input, and reads two kinds of hidden state: the field `pull` and the number `steps`."""
    speed, place = (ti.field(float, shape=3, needs_grad=True) for _ in range(2))
    pull = ti.field(float, shape=())
    pull[None] = 1.0

    @ti.kernel
    def step():
        for i in place:
            place[i] += 0.2 * speed[i]
            speed[i] -= 0.2 * pull[None] * ti.sin(place[i])

    def run():
        place.fill(0)
        for _ in range(model.steps):
            step()

    def twin(v, sin, pull=1.0, steps=6):
        p = 0 * v
        for _ in range(steps):
            p = p + 0.2 * v
            v = v - 0.2 * pull * sin(p)
        return p, v

    model = SimpleNamespace(speed=speed, place=place, pull=pull, steps=6, run=run, twin=twin)
    return model


@pytest.fixture
def blend(fresh_start):
    @ti.kernel
    def blend(x: ti.types.ndarray(), where: ti.types.ndarray(), out: ti.types.ndarray(), gain: float = 2.0):
        for i in where:
            out[i] = out[i] * ti.sin(gain * x[where[i]])

    return blend
