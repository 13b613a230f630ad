import math

import numpy as np
import pytest

import adcc as ti
from adcc.compiler.passes import Variant
from adcc.ir.printer import format_kernel
from tests.support import close, field, noise


def plan(kernel, direction="forward"):
    return kernel._specialise()[0].pipeline.device_kernel(Variant(direction))


def notes(kernel, direction="forward"):
    return format_kernel(plan(kernel, direction).flattened)


def scatter(values, slots, size, dtype):
    x, at, out = field(values, dtype=dtype), field(slots), ti.field(dtype, size)

    @ti.kernel
    def add():
        for i in x:
            out[at[i]] += x[i]

    def run():
        out.fill(0)
        add()
        return out.to_numpy()

    return add, run


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64], ids=str)
def test_deterministic_scatter_is_accurate_and_has_the_same_bits_in_any_order(gpu, dtype):
    ti.init(ti.cuda, deterministic=True)
    rng, limits = np.random.default_rng(0), np.finfo(dtype.numpy)
    slots = np.concatenate([rng.integers(0, 300, 2500), np.full(500, 7)])
    centres = np.linspace(limits.minexp - 10, limits.maxexp - 50, 300).astype(int)
    values = np.ldexp(rng.normal(size=3000), centres[slots] + rng.integers(-40, 40, 3000)).astype(dtype.numpy)
    add, run = scatter(values, slots, 300, dtype)
    results = []
    for order in range(4):
        gpu(order)
        results.append(run())
    assert len({result.tobytes() for result in results}) == 1
    exact = [math.fsum(values[slots == slot].tolist()) for slot in range(300)]
    np.testing.assert_allclose(results[0], exact, limits.eps, limits.smallest_subnormal)
    assert not plan(add).float_atomics()


def test_deterministic_scatter_of_numbers_that_are_not_finite_or_that_cancel(gpu):
    ti.init(ti.cuda, deterministic=True)
    inf, nan, big = math.inf, math.nan, 1.5e308
    cases = [
        ([1, inf, 2], inf), ([-inf, 5], -inf), ([inf, -inf, 1], nan), ([nan, 1], nan), ([inf, inf], inf),
        ([big, big], inf), ([big, big, -big], big), ([1e18, 1, -1e18], 1), ([5e-324] * 3, 1.5e-323), ([], 0),
    ]  # fmt: skip
    slots = [slot for slot, (addends, _) in enumerate(cases) for _ in addends]
    _, run = scatter([float(x) for addends, _ in cases for x in addends], slots, 300, ti.f64)
    for order in range(3):
        gpu(order)
        np.testing.assert_array_equal(run()[: len(cases)], [total for _, total in cases])


def test_by_default_only_a_scatter_that_follows_data_depends_on_the_order(host):
    values, slots = noise(2000).astype("f4"), np.arange(2000) % 3
    add, run = scatter(values, slots, 300, ti.f32)
    first, host.order_of_threads = run(), 5
    assert run().tobytes() != first.tobytes()
    close(first[:3], np.bincount(slots, values), 1e-5)
    assert len(plan(add).float_atomics()) == 1


@pytest.mark.parametrize("count", [1, 33, 700, 140_000])
def test_reductions_have_a_fixed_order(gpu, count):
    x, total, largest = field(noise(count)), ti.field(float, ()), ti.field(float, ())

    @ti.kernel
    def reduce():
        for i in x:
            total[None] += x[i]
            ti.atomic_max(largest[None], x[i])

    totals = set()
    for order in range(3 if count < 1000 else 1):
        gpu(order)
        total.fill(0)
        reduce()
        totals.add(total[None])
    assert len(totals) == 1
    assert totals.pop() == pytest.approx(math.fsum(noise(count)), 1e-14)
    assert largest[None] == noise(count).max()


def test_sums_along_an_axis_need_no_float_atomics(gpu):
    matrix, x, y = field(noise(6, 300)), field(noise(300, seed=1)), field(np.zeros(6))

    @ti.kernel
    def multiply():
        for i, j in matrix:
            y[i] += matrix[i, j] * x[j]

    weights = noise(6, seed=2)
    close(ti.ad.vjp(multiply, y, x, weights), weights @ noise(6, 300))
    multiply()
    close(y, noise(6, 300) @ noise(300, seed=1))
    assert "by warp, block and grid" in notes(multiply)
    assert "fixed point" in notes(multiply, "adjoint")
    assert not plan(multiply).float_atomics() + plan(multiply, "adjoint").float_atomics()


def test_a_stencils_adjoint_is_a_gather(gpu):
    x, y = field(noise(600)), field(np.zeros(600))

    @ti.kernel
    def smooth():
        for i in range(1, 599):
            y[i] = x[i - 1] + 2 * x[i + 1]

    close(ti.ad.vjp(smooth, y, x, np.arange(600.0)), np.convolve(np.arange(1.0, 599), [1, 0, 2]))
    assert "became this gather" in notes(smooth, "adjoint")
    assert "atomic" not in notes(smooth, "adjoint")


@pytest.mark.parametrize("deterministic", [False, True])
def test_stores_through_an_index_pass_each_gradient_on_once(gpu, deterministic):
    ti.init(ti.cuda, default_fp=ti.f64, deterministic=deterministic)
    chosen = np.random.default_rng(0).integers(0, 400, 700)
    x, y, at = field(noise(400)), field(np.zeros(400)), field(chosen)

    @ti.kernel
    def square():
        for i in at:
            y[at[i]] = x[at[i]] ** 2

    close(ti.ad.vjp(square, y, x, np.ones(400)), 2 * noise(400) * np.isin(np.arange(400), chosen))
    for direction in ("forward", "adjoint"):
        assert "serial:" in notes(square, direction)


@pytest.mark.parametrize("order", [0, 1, 5])
def test_the_last_store_to_an_element_wins_and_gets_the_gradient(gpu, order):
    gpu(order)
    chosen = np.random.default_rng(0).permutation(700) % 50
    x, y, at = field(values := noise(700)), field(np.zeros(50)), field(chosen)

    @ti.kernel
    def square():
        for i in x:
            y[at[i]] = x[i] ** 2

    last = [np.flatnonzero(chosen == k)[-1] for k in range(50)]
    square()
    close(y, values[last] ** 2)
    close(ti.ad.vjp(square, y, x, np.ones(50)), 2 * values * np.isin(np.arange(700), last))


def test_a_long_loop_on_one_thread_draws_one_warning(gpu):
    x = field(np.ones(20_000))

    @ti.kernel
    def running_sum():
        for i in range(1, 20_000):
            x[i] += x[i - 1]

    with pytest.warns(ti.AdccWarning, match="runs on one GPU thread: iterations may depend on each other") as caught:
        running_sum()
        running_sum()
    assert len(caught) == 1
    close(x, np.cumsum(np.arange(1, 20_001)))
