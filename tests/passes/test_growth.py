"""The compiler's work grows in proportion to a kernel's size. Work is counted in calls, since time is noisy."""

import cProfile

import pytest

import adcc as ti
from adcc.compiler.passes import Variant
from adcc.emit.llvm.target import host_target
from tests.fuzz.machines import short_functions
from tests.support import define

ROWS = "for i in range(64):\n  s = x[i]\n  for k in ti.static(range(N)):\n   {}\n  y[i] = s"
KERNELS = {
    "stores": ROWS.format("u[i, k] = x[i] * x[k]"),
    "flattened stores": ROWS.format("z[i * N + k] = s"),
    "stores by component": ROWS.format("z[k * 64 + i] = s"),
    "flattened rows": ROWS.format("for j in range(3): z[(i * N + k) * 3 + j] = s"),
    "stores by data": ROWS.format("u[i, ids[k]] = s"),
    "stores beside a loop": ROWS.format("u[i, t + k] = s") + "\n  for j in range(t): u[i, j] = 0.0",
    "sums under conditions": ROWS.format("if s > k: y[i] += s"),
    "updates in place": ROWS.format("u[i, k] *= u[i, k + 1]"),
    "a stencil under conditions": ROWS.format("if s > k: y[i] += x[i + k] ** 2"),
    "inner loops": ROWS.format("for j in range(20): u[i, k] += s * x[j]"),
    "a scatter": ROWS.format("z[ids[i] + k] += s"),
    "a scatter at offsets": ROWS.format("z[i + k] += x[ids[i]]"),
    "a serial chain": "for k in ti.static(range(N)):\n  y[k + 1] = y[k] * x[k]",
    "a loop in order": ROWS.format("u[i + 1, k] = s + u[i, k]"),
}


def calls(body, count):
    ti.init(offline_cache=False)
    shapes = {"x": 999, "y": 999, "z": 64 * 999, "u": (65, 999)}
    fields = {name: ti.field(float, shape, needs_grad=True) for name, shape in shapes.items()}
    kernel = define(f"def kernel(t: int):\n {body}", N=count, ids=ti.field(int, 999), **fields)
    with short_functions(), cProfile.Profile() as profile:
        pipeline = kernel._specialise(1)[0].pipeline
        for direction in ("forward", "adjoint"):
            pipeline.llvm(Variant(direction), host_target())
    return {entry.code: entry.callcount for entry in profile.getstats()}


@pytest.mark.parametrize("body", KERNELS.values(), ids=KERNELS)
def test_no_function_is_called_for_each_pair_of_statements(body):
    few, many = calls(body, 16), calls(body, 64)
    pairs = 64 * 63 // 2
    assert not {code: (few[code], many[code]) for code in few if many.get(code, 0) > max(7 * few[code], pairs)}
