import gc
import weakref
from dataclasses import replace
from types import SimpleNamespace

import pytest

import adcc as ti
from adcc.interop.kept import KeptTape
from adcc.runtime.config import settings
from adcc.tape.recorder import Recorder
from adcc.tape.steps import Launch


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
def jitter(fresh_start):
    """Multiplies by noise, in two launches. It is linear, so its result at one is its slope."""
    x = ti.field(float, shape=3, needs_grad=True)

    @ti.kernel
    def shake():
        for i in x:
            x[i] *= 0.5 + ti.random()

    return SimpleNamespace(x=x, shake=shake, run=lambda: (shake(), shake()))


@pytest.fixture
def launched(monkeypatch):
    """For each forward launch of a kernel called `step` or `blend`, first or replayed: whether it has an adjoint."""
    seen, add = [], Recorder.add

    def counting(recorder, step):
        if isinstance(step, Launch) and step.program.kernel.name in ("step", "blend"):
            seen.append(step.prepared.adjoint is not None)
        return add(recorder, step)

    monkeypatch.setattr(Recorder, "add", counting)
    return seen


@pytest.fixture
def tapes(monkeypatch):
    """The recorders of the kept tapes that are alive. The collector is off, so a cycle shows as a leak."""
    alive, initialise = weakref.WeakSet(), KeptTape.__init__

    def noting(tape, recorder, *rest):
        alive.add(recorder)
        initialise(tape, recorder, *rest)

    monkeypatch.setattr(KeptTape, "__init__", noting)
    gc.collect()
    gc.disable()
    yield alive
    gc.enable()


@pytest.fixture
def limit_memory(monkeypatch):
    return lambda size: monkeypatch.setattr(settings, "options", replace(settings.options, memory_limit=size))


@pytest.fixture
def blend(fresh_start):
    @ti.kernel
    def blend(x: ti.types.ndarray(), where: ti.types.ndarray(), out: ti.types.ndarray(), gain: float = 2.0):
        for i in where:
            out[i] = out[i] * ti.sin(gain * x[where[i]])

    return blend
