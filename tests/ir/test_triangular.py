"""Loops that update a field in place, and keep off what they read: by a range, a condition or a colour."""

import numpy as np
import pytest

import adcc as ti
from adcc.adjoint.overwrites import differentiate
from tests.fuzz.compare import compare, trial_for
from tests.support import close, complex_step, define, dump, field, noise, product_of

N = 20
APART = {
    "elimination": """for i in range(k + 1, N):
  ratio = u[i, k] / u[k, k]
  for j in range(k + 1, N): u[i, j] -= ratio * u[k, j]""",
    "elimination on two axes": "for i, j in ti.ndrange((k + 1, N), (k + 1, N)): u[i, j] -= u[i, k] * u[k, j]",
    "elimination under a branch": "for i, j in ti.ndrange(N, N):\n  if i > k and j > k: u[i, j] -= u[i, k] * u[k, j]",
    "forward substitution": "for i in range(k + 1, N): u[0, i] -= u[0, k] * u[1, i]",
    "back substitution": "for i in range(k): u[0, i] -= u[0, k] * u[1, i]",
    "short of the row before": "for i in range(k - 1): u[i, 0] -= u[k - 1, 0] * u[k, 0]",
    "fold": "for i in range(k // 2): u[0, i] += u[0, i + k // 2] ** 2",
    "every other row": "for i, j in ti.ndrange(N, (k + 1, N)):\n  if i != k: u[i, j] -= u[i, k] * u[k, j]",
    "across the diagonal": "for i in range(N):\n  for j in range(i): u[i, j] = u[j, i] ** 2",
    "one colour, periodic": """for i, j in ti.ndrange(N, N):
  if (i + j) % 2 == k % 2: u[i, j] = u[(i - 1) % N, j] * u[i, (j + 1) % N]""",
    "one colour, by stepping": """for i, h in ti.ndrange((1, N), N // 2 - 1):
  j = 2 * h + (i + k) % 2
  u[i, j] = u[i - 1, j] * u[i, j + 1]""",
}
MEETING = {
    "from the row itself": "for i in range(k, N): u[i, 0] = u[i, 0] * u[k, 0]",
    "up to the row itself": "for i in range(k + 1): u[N - 1, i] = u[N - 1, i] + u[N - 1, k] ** 2",
    "the next row": "for i in range(k + 1, N): u[i, 0] = u[i, 0] * u[k + 1, 0]",
    "fold by too little": "for i in range(k): u[0, i] = u[0, i] * u[0, i + k - 1]",
    "a branch that admits the row": "for i in range(N):\n  if i >= k: u[i, 0] = u[i, 0] * u[k, 0]",
    "a row that moves": "for i in range(k + 1, N): u[i, 0] = u[i, 0] * u[i - 1, 0]",
    "beside the diagonal": "for i in range(N - 1):\n  for j in range(i + 2): u[i, j] = u[j, i] ** 2",
    "one colour, with an odd period": """for i, j in ti.ndrange(N - 1, N - 1):
  if (i + j) % 2 == k % 2: u[i, j] = u[(i - 1) % (N - 1), j] ** 2""",
    "all but one colour": "for i in range(1, N):\n  if i % 2 != k: u[0, i] = u[0, i - 1] ** 2",
}


def ndrange(*axes):
    (a, b), (c, d) = (axis if isinstance(axis, tuple) else (0, axis) for axis in axes)
    return [(i, j) for i in range(a, b) for j in range(c, d)]


def checked_kernel(body, rows):
    start, weights = noise(N, N), noise(N, N, seed=1)
    u, w, loss = field(start), field(weights), field(0.0)
    kernel = define(f"def kernel(k: ti.i32):\n {body}", u=u, N=N)
    measure = define("def kernel():\n for i, j in u: loss[None] += u[i, j] * w[i, j]", u=u, w=w, loss=loss)
    code = compile(body.replace("ti.ndrange", "ndrange"), "<twin>", "exec")

    def twin(values, k):
        exec(code, {"u": values, "k": k, "N": N, "ndrange": ndrange})
        return values

    for k in rows:
        u.from_numpy(start)
        with ti.ad.Tape(loss):
            kernel(k)
            measure()
        close(u, twin(start.copy(), k))
        close(u.grad, complex_step(lambda values, k=k: (twin(values, k) * weights).sum(), start))
    return kernel


@pytest.mark.parametrize("body", APART.values(), ids=APART)
def test_they_are_parallel_both_ways_and_need_nothing_restored(body):
    kernel = checked_kernel(body, (0, 1, 9, N - 1))
    (stage,) = product_of("ir", kernel, 1).stages
    assert stage.stmts[-1].op == "parallel"
    adjoint = differentiate(stage)
    assert not adjoint.before
    assert "serial" not in dump("offload", kernel, 1, direction="adjoint")


@pytest.mark.parametrize("body", MEETING.values(), ids=MEETING)
def test_those_that_reach_the_row_run_in_order(body):
    assert "parallel for" not in dump("ir", checked_kernel(body, (2, 9)), 1)


def test_a_sweep_whose_clamped_neighbour_may_be_the_cell_itself_is_parallel_both_ways():
    body = """for i, j in ti.ndrange(N, N):
  if (i + j) % 2 == k: u[i, j] = u[max(i - 1, 0), j] * u[i, min(j + 1, N - 1)] * u[min(i + 1, N - 1), j]"""
    kernel = checked_kernel(body, (0, 1))
    assert not differentiate(*product_of("ir", kernel, 1).stages).replayed
    assert "serial" not in dump("offload", kernel, 1, direction="adjoint")


@pytest.mark.parametrize("update", ["= 0.25 * ({})", "+= 0.25 * ({}) - u[i, j]"])
def test_a_linear_sweep_is_not_made_a_gather_that_would_race(update):
    around = "u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]"
    body = f"for i, j in ti.ndrange((1, N - 1), (1, N - 1)):\n  if (i + j) % 2 == k: u[i, j] {update.format(around)}"
    assert "serial" not in dump("offload", checked_kernel(body, (0, 1)), 1, direction="adjoint")


def test_random_sweeps_agree_with_the_oracle():
    reached = [compare(trial_for(seed, "sweeps")._replace(steps=("offload",))) for seed in range(20)]
    assert 0 < sum("in order" in found for found in reached) < len(reached)


def test_a_start_that_wraps_proves_nothing():
    """The range starts at 2 although k is positive, and no index says that k is small."""
    start = noise(N)
    x = field(start)

    @ti.kernel
    def kernel(k: ti.i32):
        for i in range(2 * k + 6, N):
            if k > 10:
                x[i] = x[i] + x[5]

    kernel(2**31 - 2)
    for i in range(2, N):
        start[i] += start[5]
    close(x, start)
    assert "parallel for" not in dump("ir", kernel, 1)


def test_an_index_of_another_access_bounds_nothing():
    """`y[k]` may not run, so `k` may be large enough for `4 * k + 8` to wrap."""
    start = noise(N)
    x, y = field(start), field(noise(N))

    @ti.kernel
    def kernel(k: ti.i32):
        for i in range(4 * k + 8, N):
            if k < N:
                y[k] += 1.0
            if k >= 0:
                x[i] = x[i] + x[5]

    kernel(2**30 - 2)
    for i in range(N):
        start[i] += start[5]
    close(x, start)


@pytest.mark.parametrize("k", [-3, 2**31 - 1])
def test_a_row_outside_the_axis_is_still_reported(k):
    kernel = define(f"def kernel(k: ti.i32):\n {APART['elimination']}", u=field(noise(N, N)), N=N)
    with pytest.raises(Exception, match="out of bounds"):
        kernel(k)
        ti.sync()


def test_an_inner_loop_whose_start_wraps_keeps_its_indices():
    start = noise(4, N)
    u = field(start)

    @ti.kernel
    def kernel(k: ti.i32):
        for i in range(4):
            for j in range(2 * k + 4, N):
                if k > N:
                    u[i, j] += u[i, 5]

    kernel(2**31 - 2)
    for j in range(N):
        start[:, j] += start[:, 5]
    np.testing.assert_array_equal(u.to_numpy(), start)
