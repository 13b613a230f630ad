"""Launches use the Python values of the moment, without a compilation for each."""

import math
from types import SimpleNamespace

import numpy as np
import pytest

import adcc as ti
from adcc.lang import registry
from tests.support import close, define, field

GAIN = 1.0


@pytest.fixture
def compilations(monkeypatch):
    ti.init(default_fp=ti.f64)
    seen = []
    monkeypatch.setattr(registry, "compile_observers", [lambda kernel, args, program: seen.append(program)])
    return seen


@ti.data_oriented
class Solver:
    def __init__(self):
        self.dt, self.x, self.v = 0.5, field(0.0), field(1.0)

    @property
    def half(self):
        return self.dt / 2

    def decay(self):
        return math.exp(-self.dt)

    @ti.func
    def speed(self):
        return GAIN * self.v[None]

    @ti.kernel
    def step(self):
        self.x[None] += self.half * self.decay() * self.speed()


def test_a_tape_remembers_the_value_that_each_launch_had(compilations, monkeypatch):
    solver, steps = Solver(), np.linspace(0.1, 0.9, 40).tolist()
    with ti.ad.Tape(solver.x):
        for solver.dt in steps:
            monkeypatch.setitem(globals(), "GAIN", 1 + solver.dt)
            solver.step()
        solver.dt = 100.0
    expected = sum(dt / 2 * math.exp(-dt) * (1 + dt) for dt in steps)
    close([solver.x[None], solver.v.grad[None]], expected)
    assert len(compilations) <= 3


CHANGES = {
    "an attribute": ("o.a", "o.a = v"),
    "a nested attribute": ("o.inner.a", "o.inner = type(o)(a=v)"),
    "a list's item": ("o.row[1]", "o.row[1] = v"),
    "a dictionary's item": ("o.table['k']", "o.table['k'] = v"),
    "a NumPy element": ("o.array[1]", "o.array[1] = v"),
    "a vector's component": ("o.vector.sum()", "o.vector[0] = v"),
    "a list made into a vector": ("ti.Vector(o.row).sum()", "o.row[1] = v"),
    "an argument of Python's maths": ("math.sqrt(o.a * o.a)", "o.a = v"),
    "an integer": ("o.count / 4", "o.count = round(4 * v)"),
}


@pytest.mark.parametrize(("expression", "change"), CHANGES.values(), ids=CHANGES)
def test_a_number_may_change_at_every_launch(compilations, expression, change):
    o = SimpleNamespace(a=0.0, inner=SimpleNamespace(a=0.0), row=[0.0, 0.0], table={"k": 0.0}, count=0)
    o.array, o.vector = np.zeros(3), ti.Vector([0.0, 0.0])
    kernel = define(f"def kernel() -> float:\n return {expression}", o=o, math=math)
    for v in np.arange(0.25, 5, 0.25).tolist():
        exec(change, {"o": o, "v": v})
        assert kernel() == v
    assert len(compilations) <= 3


def test_a_number_that_shapes_the_code_compiles_once_for_each_value(compilations):
    count = 1

    @ti.kernel
    def unrolled() -> int:
        total = 0
        for k in ti.static(range(count)):
            total += k
        return total

    for count in [1, 2, 3, 4, 5] * 2:
        assert unrolled() == count * (count - 1) // 2
    assert len(compilations) == 5


def test_swapped_fields_are_followed(compilations):
    old, new = field(1.0), field(0.0)

    @ti.kernel
    def double():
        new[None] = 2 * old[None]

    for _ in range(6):
        double()
        old, new = new, old
    assert (old[None], len(compilations)) == (64, 2)


def test_a_name_that_is_gone_or_reused_keeps_its_value():
    x, rate = field(1.0), 3.0
    kept = x

    @ti.kernel
    def grow():
        x[None] *= rate  # noqa: F821

    grow()
    x = x.to_numpy()
    del rate
    grow()
    assert kept[None] == 9


def test_a_custom_backward_function_finds_the_values_of_its_forward_function():
    ti.init(default_fp=ti.f64)
    solver = Solver()

    @ti.ad.grad_replaced
    def step():
        solver.step()

    @ti.ad.grad_for(step)
    def _():
        solver.step.grad()

    with ti.ad.Tape(solver.x):
        for solver.dt in (0.2, 0.4, 0.8):
            step()
    close(solver.v.grad, sum(dt / 2 * math.exp(-dt) for dt in (0.2, 0.4, 0.8)))
    assert solver.dt == 0.8
