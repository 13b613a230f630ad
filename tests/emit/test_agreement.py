"""Branches on indices, which a vector's first and last lanes decide for all of them."""

import numpy as np
import pytest

import adcc as ti
from adcc.runtime.config import settings
from tests.fuzz.machines import cpu_level, cpu_levels
from tests.support import close, define, field, noise

COUNT = 500
CONDITIONS = [
    *(
        f"{left} {op} {right}"
        for op in ("<", "<=", ">", ">=", "!=")
        for left, right in [("i + t", "u"), ("u", "t - i")]
    ),
    "3 * i + t != u - i",
    "2 * i + t > i + u",
    "not (i + t < u or i == 77)",
    "i + t == u",
    "i % 100 > 3 and i + t >= u and t != 5",
]


@pytest.mark.parametrize("cpu", cpu_levels())
def test_every_lane_takes_its_own_side_even_where_the_index_wraps(cpu):
    with cpu_level(cpu):
        ti.init(offline_cache=False)
        y = field(np.zeros((len(CONDITIONS), COUNT)))
        lines = [f"  if {condition}: y[{row}, i] = 1.0" for row, condition in enumerate(CONDITIONS)]
        kernel = define("\n".join(["def kernel(t: int, u: int):", f" for i in range({COUNT}):", *lines]), y=y)
        for t, u in [(0, 203), (5, 5), (300, 101), (2**31 - 203, 0), (2**31 - 203, 2**31 - 1), (203 - 2**31, -(2**31))]:
            y.fill(0)
            kernel(t, u)
            scopes = [{"i": np.int32(i), "t": np.int32(t), "u": np.int32(u)} for i in range(COUNT)]
            with np.errstate(over="ignore"):
                expected = [[eval(code, {}, scope) for scope in scopes] for code in map(compiled, CONDITIONS)]
            np.testing.assert_array_equal(y.to_numpy(), expected)


def compiled(condition):
    return compile(condition, "<condition>", "eval")


@pytest.mark.parametrize("cpu", cpu_levels())
def test_part_of_the_condition_is_computed_before_the_threads_start(cpu, monkeypatch):
    monkeypatch.setitem(settings.overrides, "chunk_work", 8)
    with cpu_level(cpu):
        ti.init(default_fp=ti.f64, offline_cache=False)
        a, w, y = field(noise(9, 4)), field(noise(6, 9, 12, seed=1)), field(np.zeros((8, 12)))
        body = "for i, j, k in ti.ndrange((t, 4), (t, 12), 9):\n  for c in range(3):\n"
        body += "   if k < j: y[2 * i, j] += a[k, i] * w[2 * c, k, j]"
        kernel = define(f"def kernel(t: int):\n {body}", a=a, w=w, y=y)
        (by_a,) = ti.ad.vjp(lambda: kernel(0), y, [a], np.ones((8, 12)))
        close(by_a, np.triu(w.to_numpy()[::2].sum(0), 1).sum(1)[:, None] * np.ones(4))
