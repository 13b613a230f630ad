"""Which loops are proved independent. Every other one must still give the result of running in order."""

import numpy as np
import pytest

import adcc as ti
from tests.support import close, complex_step, define, dump, field, noise

INDEPENDENT = {
    "pointwise": "for i in range(24): x[i] = x[i] * 2",
    "time axis": "for i in range(1, 23): g[t + 1, i] = g[t, i - 1] + g[t, i + 1]",
    "ping-pong by parity": "for i in range(1, 23): g[(t + 1) % 2, i] = g[t % 2, i - 1]",
    "ping-pong by complement": "for i in range(1, 23): g[1 - t, i] = g[t, i - 1]",
    "even from odd": "for i in range(11): x[2 * i] = x[2 * i + 1] + x[2 * i + 3]",
    "halves": "for i in range(12): x[i] = x[23 - i]",
    "flattened": "for i, j in ti.ndrange(4, 6): x[6 * i + j] += x[6 * i + j] ** 2",
    "flattened by an argument": "for i, j in ti.ndrange(4, t + 3): x[i * (t + 3) + j] = i + j",
    "unflattened": "for k in range(96): g[k // 24, k % 24] = k",
    "unflattened by an argument": "for k in range(8): g[k // (t + 3), k % (t + 3)] = k",
    "rotated": "for i in range(24): g[0, (i + 5) % 24] = x[i]",
    "own row": "for i in range(4):\n  for j in range(1, 24): g[i, j] = g[i, j - 1] * g[i, j]",
    "boundary": "for i in range(24):\n  if i == 0: x[i] = x[i + 1]",
    "red-black": "for i in range(1, 23):\n  if i % 2 == t: x[i] = x[i - 1] + x[i + 1]",
    "one flag": "for i in range(24): x[at[i]] = 1.0",
    "scatter-add": "for i in range(24): x[at[i]] += i",
}
DEPENDENT = {
    "recurrence": "for i in range(1, 24): x[i] = x[i - 1] * x[i]",
    "reversal": "for i in range(24): x[i] = x[23 - i] + 1",
    "repeated store": "for i in range(24): x[at[i]] = i",
    "read of a sum": "for i in range(24):\n  x[0] += x[i]",
    "rows overlap": "for i, j in ti.ndrange(4, 7): x[5 * i + j] = i",
    "wraps onto itself": "for i in range(30): x[i % 24] = i",
    "missing digit": "for k in range(96): g[k // 24, k % 12] = k",
    "same colour": "for i in range(2, 24):\n  if i % 2 == t: x[i] = x[i - 2] + 1",
    "clamped store": "for i in range(24): x[min(i + 2, 23)] = i",
    "shift by an argument": "for i in range(20): x[i + t] = x[i] + 1",
}


def run_both_ways(body):
    start = {"x": noise(24), "g": noise(4, 24), "at": np.arange(24) * 7 % 5}
    fields = {name: field(values) for name, values in start.items()}
    kernel = define(f"def kernel(t: ti.i32):\n {body}", **fields)
    kernel(1)
    exec(body.replace("ti.ndrange", "np.ndindex"), {**start, "t": 1, "np": np})
    for name, expected in start.items():
        close(fields[name], expected)
    return dump("ir", kernel, 1)


@pytest.mark.parametrize("body", INDEPENDENT.values(), ids=INDEPENDENT)
def test_independent_loops_stay_parallel(body):
    text = run_both_ways(body)
    assert "parallel for" in text
    assert "serial" not in text


@pytest.mark.parametrize("body", DEPENDENT.values(), ids=DEPENDENT)
def test_other_loops_run_in_order_and_say_why(body):
    assert "serial: iterations may depend on each other" in run_both_ways(body)


@pytest.mark.parametrize(("new", "old"), [(0, 1), (1, 1)])
def test_slices_named_by_arguments_are_told_apart_at_launch(new, old):
    start = noise(2, 20)
    x, loss = field(start), field(0.0)

    @ti.kernel
    def step(new: ti.i32, old: ti.i32):
        for i in range(1, 20):
            x[new, i] = x[old, i - 1] * x[old, i]
            loss[None] += x[new, i]

    def twin(u):
        for i in range(1, 20):
            u[new, i] = u[old, i - 1] * u[old, i]
        return u[new, 1:].sum()

    with ti.ad.Tape(loss):
        step(new, old)
    close(x.grad, complex_step(twin, start))
    assert "parallel for" in dump("ir", step, 0, 1)
