"""Integers wrap. Each result is compared with NumPy's, whose integers wrap too."""

import numpy as np
import pytest

import adcc as ti
from tests.support import close, define, dump, field, noise

N = 64
I = np.arange(N, dtype=np.int32)
LEAST, GREATEST = -(2**31), 2**31 - 1


@pytest.mark.parametrize(
    "condition",
    ["i * 1103515245 > 0", "i * 1103515245 < 0", "i + 2147483600 < 0", "i + t > t", "t - i - t * 2 < 0", "i * t >= i"],
)
def test_a_comparison_of_wrapped_values_masks_the_gradient(condition):
    x, loss, t = field(np.ones(N)), field(0.0), GREATEST - 9
    kernel = define(f"def kernel(t: int):\n for i in x:\n  if {condition}: loss[None] += x[i]", x=x, loss=loss)
    with ti.ad.Tape(loss):
        kernel(t)
    mask = eval(condition, {"i": I, "t": np.full(N, t, np.int32)})
    assert 0 < mask.sum() < N
    close(x.grad, mask)


@pytest.mark.parametrize("index", ["i * 100000000 // 100000000", "i * t // t", "(i + 2147483600) // 2147483647"])
def test_an_index_that_wraps_out_of_its_field_is_an_error(index):
    kernel = define(f"def kernel(t: int):\n for i in x: x[{index}] = 1.0", x=field(np.ones(N)))
    with pytest.raises(ti.KernelError, match="out of bounds"):
        kernel(10**8)


@pytest.mark.parametrize("index", ["i + t + t", "i * 2147483647 * 2147483647", "i * t * 2 + 5", "i * 1073741824 % 3"])
def test_an_index_that_wraps_into_its_field_is_followed(index):
    x, y, loss = field(noise(N)), field(np.zeros(N)), field(0.0)
    scatter = define(f"def kernel(t: int):\n for i in x: y[{index}] += x[i] ** 2", x=x, y=y)
    measure = define("def kernel():\n for i in y: loss[None] += i * y[i]", y=y, loss=loss)
    with ti.ad.Tape(loss):
        scatter(LEAST)
        measure()
    at = eval(index, {"i": I, "t": np.full(N, LEAST, np.int32)})
    close(y, np.bincount(at, noise(N) ** 2, N))
    close(x.grad, 2 * noise(N) * at)


@pytest.mark.parametrize("index", ["t * 16 + i", "3 * i + t", "t * t + i"])
def test_checks_that_could_wrap_still_come_before_the_loop(index):
    kernel = define(f"def kernel(t: int, n: int):\n for i in range(n): x[{index}] = 1.0", x=field(np.ones(N)))
    before, inside = dump("offload", kernel, 0, 0).split("lanes", 1)
    assert "check" in before
    assert "check" not in inside


@pytest.mark.parametrize("is_constant", [False, True])
@pytest.mark.parametrize(
    "ends", [(-2 * 10**9, 2 * 10**9, 10**9), (GREATEST, LEAST, -(2**30)), (GREATEST - 3, GREATEST, 2), (5, -5, 1)]
)
def test_stepped_ranges_run_as_in_python(ends, is_constant):
    space = f"range{ends}" if is_constant else "range(a, b, c)"
    source = f"def kernel(a: int, b: int, c: int) -> int:\n s = 0\n for i in {space}: s += i % 1001 + 1\n return s"
    assert define(source)(*ends) == sum(i % 1001 + 1 for i in range(*ends))


@pytest.mark.parametrize("space", ["range({}, {})", "reversed(range({}, {}))"])
@pytest.mark.parametrize("start", [LEAST, GREATEST - N, 2**63 - 1 - N, -(2**63) + 1])
@pytest.mark.parametrize("is_serial", [False, True])
def test_a_loop_at_an_end_of_its_type_takes_every_trip(space, start, is_serial):
    x, y = field(noise(N)), field(np.zeros(N))
    source = f"""def kernel(low: int):
    ti.loop_config(serialize={is_serial})
    for shifted in {space.format(start, start + N)}:
        i = shifted - ({start})
        y[i{" + low + low" * (start == LEAST)}] += ti.cos(x[i]) * ti.sin(x[i])"""
    define(source, x=x, y=y)(LEAST)
    close(y, np.sin(2 * noise(N)) / 2)


def test_hoisted_checks_under_separate_branches_share_no_values():
    x, y = field(noise(N)), field(np.zeros(N))
    source = """def kernel(t: int, n: int):
    for i in range(n):
        if t > 0:
            y[i] += x[i + t * t]
        if t < 5:
            y[i] += x[i + t * t + 1]"""
    kernel = define(source, x=x, y=y)
    assert "check" in dump("offload", kernel, 0, 0)
    kernel(0, 8)
    close(y.to_numpy()[:8], noise(N)[1:9])
