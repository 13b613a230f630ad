"""Kinks, jumps, and gradients that no difference can resolve."""

import math

import numpy as np
import pytest

import adcc as ti
from tests.check.verdicts import custom, field, ramp, verdict


@pytest.mark.parametrize("eps", [1e-6, 1e-8])
@pytest.mark.parametrize("count", [5, 5000])
def test_hinge(eps, count):
    x, loss = field(np.resize([-1.0, 0.0, 0.5, 2.0, -0.3], count)), field(())

    @ti.kernel
    def hinge():
        for i in x:
            loss[None] += ti.min(x[i], 0.0) ** 2
            loss[None] += ti.max(x[i], 0.0)  # expect warning: nonsmooth

    verdict(hinge, loss=loss, eps=eps)


def test_one_kink_among_many_entries():
    x, loss = field(np.linspace(-1, 1, 20_001).round(9)), field(())

    @ti.kernel
    def absolute():
        for i in x:
            loss[None] += ti.sin(x[i]) + ti.abs(x[i])  # expect warning: nonsmooth

    assert verdict(absolute, loss=loss).findings[0].details["entry"] == "x[10000]"


def test_jumps():
    x, y = field([0.3, 1.0, 2.5, 7.0]), field(4)

    @ti.kernel
    def steps():
        for i in x:
            y[i] = x[i]
            if x[i] >= 2.5:  # expect warning: nonsmooth
                y[i] += 1.0
            if i == 1:
                y[i] += ti.floor(x[i])  # expect warning: nonsmooth
            if i == 3:
                y[i] += int(x[i])  # expect warning: nonsmooth

    verdict(steps, output=y)


def test_tie_in_an_atomic_max():
    x, loss = field([1.0, 2.0, 2.0]), field(())

    @ti.kernel
    def largest():
        for i in x:
            ti.atomic_max(loss[None], x[i])  # expect warning: nonsmooth

    verdict(largest, loss=loss)


def test_edge_of_a_domain():
    x, loss = field([0.0, 1.0]), field(())

    @ti.kernel
    def power():
        for i in x:
            loss[None] += x[i] ** 2.5  # expect warning: nonsmooth

    verdict(power, loss=loss)


@pytest.mark.parametrize("count", [4, 4000])
def test_custom_gradient_takes_the_other_side_of_a_kink(count):
    x, y = field(np.resize([0.0, 1.0, -1.0, 0.0], count)), field(count)

    @ti.kernel
    def relu():
        for i in x:
            y[i] = 1 + ti.max(x[i], 0.0)  # expect warning: nonsmooth

    @ti.kernel
    def relu_backward():
        for i in x:
            if x[i] >= 0:
                x.grad[i] += y.grad[i]

    verdict(custom(relu, relu_backward), output=y)


@pytest.mark.parametrize("steps", [70, 100, 300])
def test_chaos(steps):
    x = ti.field(float, 2, needs_grad=True)  # expect warning: ill-conditioned
    x.from_numpy(np.array([0.3, 0.6]))

    @ti.kernel
    def logistic():
        for i in x:
            x[i] = 3.99 * x[i] * (1 - x[i])

    check = verdict(*[logistic] * steps, output=x, status="inconclusive")
    assert "forward mode agrees" in check.findings[0].message


def test_offset_that_swallows_everything():
    x, loss = ti.field(float, 2, needs_grad=True), field(())  # expect warning: ill-conditioned

    @ti.kernel
    def energy():
        for i in x:
            loss[None] += 1e20 + ti.sin(x[i])

    verdict(energy, loss=loss, status="inconclusive")


def test_single_precision_loses_the_gradient():
    ti.init(default_fp=ti.f32)
    x, y = ti.field(float, 4, needs_grad=True), field(4)  # expect warning: ill-conditioned
    x.fill(0.3)

    @ti.kernel
    def cancel(big: float):
        for i in x:
            y[i] = (x[i] + big) - big

    assert "declared precision" in verdict(lambda: cancel(1e8), output=y).findings[0].message


def test_nothing_to_differentiate():
    y = field(4)

    @ti.kernel
    def fill():
        for i in y:
            y[i] = i

    verdict(fill, output=y, is_empty=True)


def test_round_trips_through_the_host():
    x, h, y = ramp(8), field(8), field(8)

    @ti.kernel
    def lift() -> float:
        for i in x:
            h[i] = ti.sin(x[i])
        return x[0]

    @ti.kernel
    def scale(by: float):
        for i in y:
            y[i] *= by

    def hand_back(numbers):
        y[0] = float(numbers.sum())  # expect warning: cut-gradient

    def run():
        first = lift()
        y.from_numpy(2 * np.asarray(h.to_numpy()))  # expect warning: cut-gradient
        doubled = 2 * h.to_numpy()
        hand_back(doubled)
        scale(math.exp(first))  # expect warning: cut-gradient
        scale(0.5)
        scale(first * h[2])
        y[1] = 4.0

    verdict(run, output=y)


def test_a_round_trip_that_stops_a_run_is_an_error():
    x, y = ramp(8), field(8)

    def run():
        y.from_numpy(2 * x.to_numpy())  # expect error: cut-gradient

    verdict(run, output=y)


def test_forward_function_that_cannot_be_repeated():
    x, y, generator, masks = ramp(8), field(8), np.random.default_rng(0), []

    def dropout():
        masks.append(generator.random(8))
        y.from_numpy(masks[-1] * x.to_numpy())

    layer = custom(dropout, lambda: x.grad.from_numpy(masks[-1] * y.grad.to_numpy()))
    assert "`dropout`" in verdict(layer, output=y, status="inconclusive").notes[0]


def test_ties_everywhere():
    x, y = field(np.ones(300)), field(300)

    @ti.kernel
    def a():
        for i in range(299):
            y[i] = ti.max(x[i], x[i + 1])  # expect warning: nonsmooth

    verdict(a, output=y)


def test_many_entries_on_the_edge_of_a_domain():
    x, y = field(np.resize([0, 1.0, 2], 3000)), field(3000)

    @ti.kernel
    def a():
        for i in x:
            y[i] = 1 + x[i] ** 1.5  # expect warning: nonsmooth

    verdict(a, output=y)


def test_branch_cut_and_remainder():
    x, y = field([0.0, 1.5]), field(2)

    @ti.kernel
    def a():
        y[0] = ti.atan2(x[0], -1.0) + 1  # expect warning: nonsmooth
        y[1] = x[1] % 0.5 + 1  # expect warning: nonsmooth

    verdict(a, output=y)
