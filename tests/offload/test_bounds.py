import numpy as np
import pytest

import adcc as ti
from tests.support import close, define, dump, field, noise

BAD = {
    "past the row, inside the allocation": ("for i, j in ti.ndrange(3, 20): y[j] += x[i, j + 1]", "index 20 .* axis 1"),
    "negative": ("for j in y: y[j] = x[0, j - 1]", "index -1 .* axis 1"),
    "from an argument": ("for j in y: x[t + 1, j] = 0.0", "index 4 .* axis 0"),
    "from data": ("for j in y: y[j] = ti.sin(x[0, at[j]])", "index 99 .* axis 1"),
    "under a branch": ("for j in y:\n  if y[j] > 0: x[0, j + 2] += 1", "index 20 .* axis 1"),
    "in a gathered scatter": ("for j in y:\n  x[0, j + 1] += y[j]; x[0, j] += y[j]", "index 20 .* axis 1"),
    "in a running total": ("for j in y:\n  for k in range(t): x[t + 1, j] += k", "index 4 .* axis 0"),
    "from a NaN": ("for j in y:\n  c = int(ti.sqrt(-y[j]))\n  if c - 1 >= 0 and c < 20: y[j] = x[0, c - 1]", "axis 1"),
}
GUARDED = {
    "by the index": "for j in y:\n  if j > 0: y[j] = x[0, j - 1]",
    "by data": "for j in y:\n  if at[j] < 20: y[j] = x[0, at[j]]",
    "for all lanes": "for j in y:\n  if y[j] > 5: y[j] = x[t + 9, 0]",
    "by an empty loop": "for j in y:\n  for k in range(t - 3): x[t + 9, j] += x[k + 9, j]",
    "a divisor": "for j in y:\n  if at[j] != 0: y[j] = 5 // at[j]",
}


def build(body):
    at = np.arange(20)
    at[13] = 99
    return define(f"def kernel(t: ti.i32):\n {body}", x=field(noise(4, 20)), y=field(noise(20)), at=field(at))


@pytest.mark.parametrize(("body", "message"), BAD.values(), ids=BAD)
def test_a_bad_index_is_an_error_at_its_line(body, message):
    with pytest.raises(ti.KernelError, match=message + r" of `x`, whose shape is \(4, 20\)") as caught:
        build(body)(3)
    assert caught.value.diagnostic.span.line == 2 + body.count("\n")


@pytest.mark.parametrize("body", GUARDED.values(), ids=GUARDED)
def test_an_access_that_never_happens_is_no_error(body):
    assert build(body)(3) is None


def test_affine_checks_are_proved_or_made_before_the_loop():
    assert "check" not in dump("offload", build(GUARDED["by the index"]), 0)
    before, inside = dump("offload", build(BAD["from an argument"][0]), 0).split("lanes")
    assert "check" in before
    assert "check" not in inside


def test_the_shape_of_an_array_argument_is_reported():
    @ti.kernel
    def shift(a: ti.types.ndarray(), b: ti.types.ndarray()):
        for i, j in a:
            b[i, j] = a[i, j]

    with pytest.raises(ti.KernelError, match=r"index 4 .* axis 1 of `b`, whose shape is \(2, 3\)"):
        shift(np.zeros((2, 5)), np.zeros((2, 3)))


def test_integer_division_by_zero_is_an_error_and_the_next_launch_works():
    kernel = build("for j in y: y[j] = j // t")
    with pytest.raises(ti.KernelError, match="division by zero"):
        kernel(0)
    kernel(1)


def test_bounds_warn_reads_zero_drops_writes_and_warns_once(recwarn):
    ti.init(default_fp=ti.f64, bounds="warn")
    x, y, loss = field(noise(20)), field(np.zeros(20)), field(0.0)

    @ti.kernel
    def shift():
        for i in x:
            y[i + 1] = x[i]
        for i in x:
            loss[None] += x[i] * x[i + 1]

    for _ in range(2):
        with ti.ad.Tape(loss):
            shift()
    padded = np.pad(noise(20), 1)
    close(y, padded[:-2])
    close(x.grad, padded[:-2] + padded[2:])
    assert [warning.message.diagnostic.code for warning in recwarn] == ["out-of-bounds"] * 2
