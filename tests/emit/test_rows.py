"""Gathers of neighbouring elements, which share one load for each lane."""

import numpy as np
import pytest

import adcc as ti
from adcc.compiler.passes import Variant
from adcc.emit.llvm.target import host_target
from tests.fuzz.machines import cpu_level, cpu_levels, guard_pages
from tests.support import define, field

SOURCE = """def kernel():
 for i in ids:
  if i % 5 != 1:
   p = ids[i]
   for k in ti.static((2, 0, 3, 1, 8, 7, 6, 5, 4)): out[k, i] = rows[p, k] + ti.cast(ti.sin(0.0 * i), rows.dtype)
   rows[p, 10] += 1
   for k in ti.static(range(9, 13)): out[k, i] = rows[p, k]
"""


@pytest.mark.parametrize("cpu", cpu_levels())
@pytest.mark.parametrize("dtype", ["f32", "f64", "i32"])
def test_each_lane_gets_its_own_row(dtype, cpu):
    with cpu_level(cpu), guard_pages(at_end=True):
        ti.init(offline_cache=False)
        n, kind = 3001, getattr(ti, dtype)
        values, places = np.arange(n * 13).reshape(n, 13), np.random.default_rng(0).permutation(n)
        rows, out = ti.field(kind, (n, 13)), ti.field(kind, (13, n))
        rows.from_numpy(values.astype(kind.numpy))
        kernel = define(SOURCE, ids=field(np.int32(places)), rows=rows, out=out)
        kernel()
        values[:, 10] += 1
        np.testing.assert_array_equal(out.to_numpy(), values[places].T * (np.arange(n) % 5 != 1))
        text = kernel._specialise()[0].pipeline.llvm(Variant(), host_target())
    assert f"load <{128 // kind.bits} x" in text
