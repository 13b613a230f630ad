"""Races, bounds, NaNs, leaked state and dependence on order."""

import numpy as np
import pytest

import adcc as ti
from tests.check.verdicts import custom, field, ramp, verdict

# Races


def test_stencil_in_place():
    y = ramp(32)

    @ti.kernel
    def relax():
        for i in range(1, 31):
            left = y[i - 1]
            y[i] = 0.5 * left  # expect error: race

    (race,) = verdict(relax, output=y).findings
    assert race.details == {"element": "y[1]", "iterations": ["i=1", "i=2"]}
    assert race.to_dict()["related"][0]["line"] == race.line - 1


def test_repeated_store_index():
    x, y, slot = ramp(6), field(6), field([0, 3, 1, 3, 5, 2], ti.i32)

    @ti.kernel
    def place():
        for i in x:
            y[slot[i]] = x[i]  # expect error: race

    assert verdict(place, output=y).findings[0].details == {"element": "y[3]", "iterations": ["i=1", "i=3"]}


def test_race_in_two_axes_on_an_ndarray_at_a_late_launch():
    x, y = ramp(4), ti.ndarray(float, (4, 8), needs_grad=True)
    loss = field(())

    @ti.kernel
    def spread(out: ti.types.ndarray(), width: int):
        for i, j in ti.ndrange((1, 3), 3):
            out[0, i * width + j - width] = x[i]  # expect error: race

    @ti.kernel
    def total(out: ti.types.ndarray()):
        loss[None] = out[0, 1] ** 2

    (race,) = verdict(lambda: [spread(y, width) for width in (4, 3, 2)], lambda: total(y), loss=loss).findings
    assert race.details == {"element": "out[0, 2]", "iterations": ["(i=1, j=2)", "(i=2, j=0)"]}


def test_sum_without_an_atomic_and_a_shared_local():
    x, loss = ramp(4), field(())

    @ti.kernel
    def total():
        for i in x:
            loss[None] = loss[None] + x[i]  # expect error: race
        last = 0.0
        for i in x:
            last = x[i]  # expect error: race
        loss[None] += last

    verdict(total, loss=loss)


def test_atomics_with_different_operators_or_a_plain_read():
    x, y, top, total = ramp(4), field(4), field(()), field(())

    @ti.kernel
    def mix():
        for i in x:
            top[None] += x[i]  # expect error: race
            ti.atomic_max(top[None], 0.1)
        for i in x:
            y[i] = total[None]
            total[None] += x[i]  # expect error: race

    verdict(mix, output=y)


def test_race_in_a_backward_kernel_is_not_also_a_wrong_gradient():
    x, y = ramp(8), field(8)

    @ti.kernel
    def smooth():
        for i in range(7):
            y[i] = x[i] + x[i + 1]

    @ti.kernel
    def smooth_backward():
        for i in range(7):
            x.grad[i] = y.grad[i]  # expect error: race
            x.grad[i + 1] = y.grad[i]

    verdict(custom(smooth, smooth_backward), output=y)


def test_loops_that_only_look_like_races():
    x, y, z = ramp(32), field(32), field(32)
    slot, shuffle = field(np.arange(32) % 5, ti.i32), field(np.arange(32) * 7 % 32, ti.i32)

    @ti.kernel
    def scatter():
        for i in x:
            y[slot[i]] += x[i] ** 2
        for i in x:
            z[shuffle[i]] = y[i] + x[i]

    @ti.kernel
    def relax(colour: int):
        for i in range(1, 31):
            if i % 2 == colour:
                z[i] = 0.5 * (z[i - 1] + z[i + 1]) + 0.1 * ti.sin(z[i])

    @ti.kernel
    def scan():
        ti.loop_config(serialize=True)
        for i in range(1, 32):
            z[i] += 0.1 * z[i - 1]

    verdict(scatter, lambda: [relax(sweep % 2) for sweep in range(6)], scan, output=z)


# Bounds


@pytest.mark.filterwarnings("ignore::adcc.AdccWarning")
@pytest.mark.parametrize("bounds", ["error", "warn"])
def test_row_overrun(bounds):
    ti.init(default_fp=ti.f64, bounds=bounds)
    x, loss = field(np.arange(36.0).reshape(6, 6)), field(())

    @ti.kernel
    def roughness():
        for i, j in ti.ndrange(5, 6):
            loss[None] += (x[i, j + 1] - x[i, j]) ** 2  # expect error: out-of-bounds

    (found,) = verdict(roughness, loss=loss).findings
    assert "index 6" in found.message and "(6, 6)" in found.message and found.kernel == "roughness"


def test_overrun_in_a_backward_kernel():
    x, y = ramp(4), field(4)

    @ti.kernel
    def copy():
        for i in x:
            y[i] = x[i]

    @ti.kernel
    def copy_backward():
        for i in x:
            x.grad[i + 1] += y.grad[i]  # expect error: out-of-bounds

    assert verdict(custom(copy, copy_backward), output=y).findings[0].kernel == "copy_backward"


# NaN and infinity


def test_infinite_slope():
    x, y = field([2.0, 3.0, 1.0]), field(3)

    @ti.kernel
    def root():
        for i in x:
            shifted = x[i] - 1.0
            y[i] = ti.sqrt(shifted) + 1.0  # expect error: non-finite

    assert verdict(root, output=y).findings[0].details == {"element": "x.grad[2]", "direction": "backward"}


def test_harmless_nans_are_not_blamed():
    x, y, unused = field([2.0, -3.0, 1.0]), field(3), field(3)

    @ti.kernel
    def harmless():
        for i in x:
            unused[i] = ti.log(x[i])
            y[i] = ti.select(x[i] > 0, ti.sqrt(x[i]), 0.5) + 1 / (1 + ti.exp(1000 * x[i]) * 0 if i == 1 else 1)

    @ti.kernel
    def step(t: int):
        for i in x:
            total = 0.0
            for k in range(3):
                total += ti.acos(0.01 * y[i] + (t == 40) * k)  # expect error: non-finite
            y[i] = 0.1 * total

    verdict(harmless, lambda: [step(t) for t in range(50)], output=y)


def test_norm_at_zero():
    p, loss = ti.Vector.field(2, float, 3, needs_grad=True), field(())
    p[0] = [1, 2]

    @ti.kernel
    def lengths():
        for i in p:
            doubled = 2 * p[i]
            loss[None] += doubled.norm()  # expect error: non-finite

    assert verdict(lengths, loss=loss).findings[0].details["element"] == "p.grad[1][0]"


def test_overflow_in_single_precision():
    ti.init(default_fp=ti.f32)
    x, y = field([1.0, 100.0]), field(2)

    @ti.kernel
    def softplus():
        for i in x:
            grown = ti.exp(x[i])  # expect error: non-finite
            y[i] = ti.log(1 + grown)

    verdict(softplus, output=y)


def test_nan_among_the_inputs():
    x, y = field([1.0, np.nan]), field(2)

    @ti.kernel
    def double():
        for i in x:
            value = x[i]  # expect error: non-finite
            y[i] = 2 * value

    verdict(double, output=y)


def test_nan_from_a_backward_kernel():
    x, y = field([1.0, 0.0]), field(2)

    @ti.kernel
    def square():
        for i in x:
            y[i] = x[i] ** 2

    @ti.kernel
    def square_backward():
        for i in x:
            slope = 2 * y[i] / x[i]  # expect error: non-finite
            x.grad[i] += slope * y.grad[i]

    verdict(custom(square, square_backward), output=y)


def test_nan_from_a_backward_function_in_numpy():
    x, y = field([1.0, 0.0]), field(2)

    def backward():  # expect error: non-finite
        x.grad.from_numpy(np.array([2.0, np.inf]))

    verdict(custom(lambda: y.from_numpy(x.to_numpy()), backward), output=y)


# Reentrancy


@pytest.mark.parametrize("calls", [1, 3])
def test_backward_leaves_a_sum_behind(calls):
    x, y, scratch, tidy = ramp(8), field(8), field((), needs_grad=False), field((), needs_grad=False)

    @ti.kernel
    def centre():
        for i, j in ti.ndrange(8, 8):
            y[i] += (x[i] - x[j]) / 8

    @ti.kernel
    def centre_backward():  # expect error: not-reentrant
        tidy[None] = 1.0
        for i in y:
            scratch[None] += y.grad[i] / 8
        for i in x:
            x.grad[i] += tidy[None] * y.grad[i] - scratch[None]

    assert verdict(*[custom(centre, centre_backward)] * calls, output=y).findings[0].details == {"state": "scratch"}


def test_backward_destroys_what_it_reads():
    x, y = ramp(4), field(4)

    @ti.kernel
    def exponential():
        for i in x:
            y[i] = ti.exp(x[i])

    @ti.kernel
    def exponential_backward():  # expect error: not-reentrant
        for i in x:
            y[i] *= y.grad[i]
            x.grad[i] += y[i]

    assert verdict(custom(exponential, exponential_backward), output=y).findings[0].details == {"state": "y"}


@pytest.mark.parametrize("pops", [False, True])
def test_backward_changes_python_state(pops):
    x, h, y, state = ramp(4), field(4), field(4), [1.0]

    @ti.kernel
    def add(source: ti.template(), target: ti.template(), gain: float):
        for i in source:
            target[i] += gain * source[i]

    def leaky():  # expect error: not-reentrant
        add(y.grad, h.grad, state.pop() if pops else state[0])
        state[:] = [2 * gain for gain in state]

    innocent = custom(lambda: add(x, h, 1.0), lambda: add(h.grad, x.grad, 1.0))
    verdict(innocent, custom(lambda: add(h, y, 1.0), leaky), output=y)


# Order


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64])
def test_slots_from_a_counter(dtype):
    ti.init(default_fp=dtype)
    x, y, count = ramp(16), field(16), field((), ti.i32)

    @ti.kernel
    def compact():
        for i in x:
            slot = ti.atomic_add(count[None], 1)  # expect error: nondeterministic
            y[slot] = x[i]

    assert verdict(compact, output=y).findings[0].details["cause"] == "logic"


def test_counter_whose_order_does_not_matter():
    ti.init(default_fp=ti.f32)
    x, y, count, loss = ramp(500), field(500), field((), ti.i32), field(())

    @ti.kernel
    def compact():
        for i in x:
            if x[i] > 0.5:
                y[ti.atomic_add(count[None], 1)] = x[i]
        for i in range(count[None]):
            loss[None] += ti.sin(y[i])

    verdict(compact, loss=loss)


def _large_scatter():
    generator = np.random.default_rng(0)
    return field(generator.normal(size=200_000)), field(64), field(generator.integers(64, size=200_000), ti.i32)


def test_scatter_add_with_atomics():
    ti.init(default_fp=ti.f32, deterministic=False, cpu_max_num_threads=1)
    x, y, slot = _large_scatter()

    @ti.kernel
    def scatter():
        for i in x:
            y[slot[i]] += x[i]  # expect error: nondeterministic

    check = verdict(scatter, output=y)
    assert check.findings[0].details["cause"] == "rounding" and "--deterministic" in check.findings[0].help
    assert any("float atomics" in note for note in check.notes)


def test_gather_whose_adjoint_has_atomics():
    ti.init(default_fp=ti.f64, deterministic=False, cpu_max_num_threads=1)
    y, _, slot = _large_scatter()
    x = ramp(64)

    @ti.kernel
    def gather():
        for i in y:
            y[i] *= x[slot[i]]  # expect error: nondeterministic

    assert "adjoint" in verdict(gather, output=y, wrt=x).findings[0].message


@pytest.mark.parametrize(("deterministic", "tolerance"), [(True, 0.0), (False, 1e-4)])
def test_scatter_add_in_a_fixed_order_or_with_a_tolerance(deterministic, tolerance):
    ti.init(default_fp=ti.f64, deterministic=deterministic)
    x, y, slot = _large_scatter()

    @ti.kernel
    def scatter():
        for i in x:
            y[slot[i]] += x[i]

    verdict(scatter, output=y, nondet_tol=tolerance)


def test_running_sum_from_an_atomic():
    x, first = ramp(8), field(8)
    loss = field(())

    @ti.kernel
    def a():
        for i in x:
            old = ti.atomic_add(first[0], x[i])  # expect error: nondeterministic
            loss[None] += old * old

    verdict(a, loss=loss)


def test_scatter_add_whose_rounding_the_loss_hides():
    ti.init(default_fp=ti.f64, deterministic=False, cpu_max_num_threads=1)
    (x, y, slot), loss = _large_scatter(), field(())

    @ti.kernel
    def scatter():
        for i in x:
            y[slot[i]] += x[i]  # expect error: nondeterministic
        loss[None] = 1e6 + y[0]

    assert "changes `y`" in verdict(scatter, loss=loss).findings[0].message
