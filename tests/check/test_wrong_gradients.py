"""Wrong and lost gradients are found, however small, and traced to their step."""

import numpy as np
import pytest

import adcc as ti
from adcc.adjoint.rules import RULES
from tests.check.verdicts import custom, field, ramp, verdict


@pytest.mark.parametrize("eps", [1e-6, 1e-8])
@pytest.mark.parametrize("dtype", [ti.f32, ti.f64])
@pytest.mark.parametrize("factor", [0.0, -1.0, 0.5, 1.001])
def test_wrong_factor(eps, dtype, factor):
    ti.init(default_fp=dtype)
    x, h, y = ramp(16), field(16), field(16)

    @ti.kernel
    def lift():
        for i in x:
            h[i] = ti.sin(x[i])

    @ti.kernel
    def square():
        for i in h:
            y[i] = h[i] * h[i]

    @ti.kernel
    def square_backward(by: float):  # expect error: wrong-gradient
        for i in h:
            h.grad[i] += 2 * by * h[i] * y.grad[i]

    def backward():
        square_backward(factor)

    details = verdict(lift, custom(square, backward), output=y, eps=eps).findings[0].details
    start = np.linspace(0.2, 1.3, 16)
    true = 4 * np.arange(1, 17) * np.sin(start) ** 3 * np.cos(start)
    assert details["entry"] == f"x[{true.argmax()}]"
    assert details["numerical"] == pytest.approx(true.max(), rel=1e-6)


@pytest.mark.parametrize(("count", "factor"), [(4096, 0.0), (1_000_000, 1.01)])
def test_one_wrong_entry_among_many(count, factor):
    x, y, bad = ramp(count), field(count), count // 3

    @ti.kernel
    def sine():
        for i in x:
            y[i] = ti.sin(x[i])

    @ti.kernel
    def sine_backward():  # expect error: wrong-gradient
        for i in x:
            x.grad[i] += y.grad[i] * ti.cos(x[i]) * (factor if i == bad else 1.0)

    assert verdict(custom(sine, sine_backward), output=y).findings[0].details["entry"] == f"x[{bad}]"


def test_wrong_entry_among_kinks():
    x, y = field(np.random.default_rng(1).normal(size=20_000).round(3)), field(20_000)
    x[777] = 0.5

    @ti.kernel
    def relu():
        for i in x:
            y[i] = 1 + ti.max(x[i], 0.0)

    @ti.kernel
    def relu_backward():  # expect error: wrong-gradient
        for i in x:
            if x[i] >= 0:
                x.grad[i] += y.grad[i] * (1.01 if i == 777 else 1.0)

    assert verdict(custom(relu, relu_backward), output=y).findings[0].details["entry"] == "x[777]"


def test_reversed_gradient():
    x, y = ramp(10_000), field(10_000)

    @ti.kernel
    def copy():
        for i in x:
            y[i] = x[i]

    @ti.kernel
    def reverse():  # expect error: wrong-gradient
        for i in x:
            x.grad[i] += y.grad[9999 - i]

    verdict(custom(copy, reverse), output=y)


@pytest.mark.parametrize(("offset", "size"), [(0.0, 1e-9), (1.0, 1e-9), (0.0, 1e-30), (1e8, 1.0), (1e18, 1.0)])
@pytest.mark.parametrize("factor", [0.0, 2.0])
def test_tiny_beside_the_loss(offset, size, factor):
    x, loss = ramp(4), field(())

    @ti.kernel
    def faint(base: float, gain: float):
        for i in x:
            loss[None] += base + gain * ti.sin(x[i])

    @ti.kernel
    def faint_backward(gain: float):  # expect error: wrong-gradient
        for i in x:
            x.grad[i] += gain * ti.cos(x[i]) * loss.grad[None]

    def backward():
        faint_backward(size * factor)

    verdict(custom(lambda: faint(offset, size), backward), loss=loss)


def test_one_step_of_thousands():
    x = field(np.pad([[0.5, 0.9]], ((0, 2000), (0, 0))))
    loss = field(())

    @ti.kernel
    def advance(t: int):
        for i in range(2):
            x[t + 1, i] = x[t, i] + 1e-3 * ti.sin(x[t, i])

    @ti.kernel
    def retreat(t: int):  # expect error: wrong-gradient
        for i in range(2):
            x.grad[t, i] += x.grad[t + 1, i] * (1 + 1e-3 * ti.cos(x[t, i]) * (t != 1234))

    @ti.kernel
    def total():
        loss[None] = x[2000, 0] * x[2000, 1]

    def backward(t):
        retreat(t)

    step = custom(advance, backward)
    (found,) = verdict(lambda: [step(t) for t in range(2000)], total, loss=loss).findings
    assert "call 1,235 of 2,000" in found.message


def test_right_custom_gradients_on_shared_scratch_are_not_blamed():
    x, scratch = field(np.pad([[0.5, 0.9]], ((0, 3), (0, 0)))), field(2)
    y = field(2)

    @ti.kernel
    def advance(t: int):
        for i in range(2):
            scratch[i] = ti.sin(x[t, i])
            x[t + 1, i] = 2 * scratch[i]

    @ti.kernel
    def retreat(t: int, gain: float):  # expect error: wrong-gradient
        for i in range(2):
            scratch.grad[i] = gain * x.grad[t + 1, i]
            x.grad[t, i] += scratch.grad[i] * ti.cos(x[t, i])

    @ti.kernel
    def last():
        for i in y:
            y[i] = x[3, i]

    def wrong(t):
        retreat(t, 2.1)

    good, bad = custom(advance, lambda t: retreat(t, 2.0)), custom(advance, wrong)
    verdict(lambda: (good(0), good(1), bad(2)), last, output=y)


def test_backward_that_overwrites_instead_of_adding():
    x, h, y = ramp(4), field(4), field(4)

    @ti.kernel
    def double():
        for i in x:
            h[i] = 2 * x[i]

    @ti.kernel
    def double_backward():  # expect error: wrong-gradient
        for i in x:
            x.grad[i] = 2 * h.grad[i]

    @ti.kernel
    def combine():
        for i in x:
            y[i] = h[i] * x[i]

    verdict(custom(double, double_backward), combine, output=y)


def test_wrong_gradient_in_numpy():
    x, y = ramp(8), field(8)

    def backward():  # expect error: wrong-gradient
        x.grad.from_numpy(np.sin(x.to_numpy()) * y.grad.to_numpy())

    verdict(custom(lambda: y.from_numpy(np.sin(x.to_numpy())), backward), output=y)


def test_wrong_rule_is_traced_to_its_launch(monkeypatch):
    ti.init(default_fp=ti.f64, offline_cache=False)
    monkeypatch.setitem(RULES, "tanh", (lambda c: c.times(c.out),))
    x = ramp(4)

    @ti.kernel
    def fine():
        for i in x:
            x[i] = ti.sin(x[i])

    @ti.kernel
    def spoilt():  # expect error: wrong-gradient
        for i in x:
            x[i] = ti.tanh(x[i])

    assert verdict(fine, fine, spoilt, fine, output=x).findings[0].kernel == "spoilt"


def test_tolerances_mean_what_they_mean_in_torch():
    x, loss = field([1.0]), field(())

    @ti.kernel
    def triple():
        loss[None] += 3 * x[0]

    @ti.kernel
    def nearly():
        x.grad[0] += 3.03 * loss.grad[None]

    def passes(**tolerances):
        return ti.gradcheck(custom(triple, nearly), loss, x, raise_exception=False, **tolerances).ok

    assert passes(rtol=0.0101) and passes(atol=0.031) and passes(atol=0.016, rtol=0.005)
    assert not (passes() or passes(rtol=0.0099) or passes(atol=0.029) or passes(atol=0.014, rtol=0.005))


def test_second_order_sees_a_backward_that_is_right_only_here():
    x, h, y = ramp(4), field(4), field(4)
    saved = field(4, needs_grad=False)

    @ti.kernel
    def lift():
        for i in x:
            h[i] = ti.sin(x[i])

    @ti.kernel
    def cube():
        for i in h:
            y[i] = h[i] ** 3
            saved[i] = 3 * h[i] ** 2

    @ti.kernel
    def cube_backward():  # expect error: wrong-gradient
        for i in h:
            h.grad[i] += saved[i] * y.grad[i]

    check = verdict(lift, custom(cube, cube_backward), output=y, order=2)
    assert [(row.order, row.result) for row in check.inputs] == [(1, "ok"), (2, "wrong")]


@pytest.mark.parametrize("count", [8, 3000])
def test_field_without_a_gradient(count):
    x, y = ramp(count), field(count)
    hidden, relay, harmless = (field(count, needs_grad=False) for _ in range(3))

    @ti.kernel
    def first():
        for i in x:
            harmless[i] = x[i]
            hidden[i] = ti.exp(x[i])  # expect warning: cut-gradient

    @ti.kernel
    def second():
        for i in x:
            relay[i] = 2 * hidden[i]
        for i in x:
            y[i] = relay[i] + x[i] * (harmless[i] > 0)

    verdict(first, second, output=y)


def test_lost_and_wrong_gradients_are_two_findings():
    x, h, y, hidden = ramp(4), field(4), field(4), field(4, needs_grad=False)

    @ti.kernel
    def double():
        for i in x:
            h[i] = 2 * x[i]

    @ti.kernel
    def double_backward():  # expect error: wrong-gradient
        for i in x:
            x.grad[i] += h.grad[i]

    @ti.kernel
    def combine():
        for i in x:
            hidden[i] = x[i] ** 2  # expect warning: cut-gradient
        for i in x:
            y[i] = h[i] + hidden[i]

    verdict(custom(double, double_backward), combine, output=y)


def test_all_of_the_gradient_is_lost():
    x, y, h = ramp(8), field(8), field(8, needs_grad=False)

    @ti.kernel
    def a():
        for i in x:
            h[i] = ti.sin(x[i])  # expect warning: cut-gradient

    @ti.kernel
    def b():
        for i in x:
            y[i] = h[i]

    verdict(a, b, output=y)


def test_the_fault_is_found_among_undeclared_fields_and_pythons_arithmetic():
    x, h, y, scratch = ramp(4), field(4), field(4), ti.field(float, 4)

    @ti.kernel
    def lift(by: float):
        for i in x:
            scratch[i] = ti.sin(x[i] * by)

    @ti.kernel
    def double():
        for i in x:
            h[i] = 2 * x[i]

    @ti.kernel
    def double_backward():  # expect error: wrong-gradient
        for i in x:
            x.grad[i] += h.grad[i]

    @ti.kernel
    def combine(by: float):
        for i in x:
            y[i] += by * h[i] * scratch[i]

    wrong = custom(double, double_backward)
    verdict(lambda: lift(x[1] * 2), wrong, lambda: combine(x[0]), lambda: combine(scratch[1]), output=y)
