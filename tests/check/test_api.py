"""`adcc.gradcheck` and `Tape(grad_check=...)`."""

import json

import numpy as np
import pytest

import adcc as ti
from tests.check import harness
from tests.check.verdicts import custom, field, ramp


@ti.kernel
def _square_in_place(x: ti.template(), loss: ti.template()):
    for i in x:
        x[i] = x[i] ** 2
        loss[None] += x[i]


def test_leaves_everything_as_it_was_and_calls_run_once():
    x, loss, calls = ramp(4), field(np.array(7.0)), []
    x.grad.fill(5)
    report = ti.gradcheck(lambda: calls.append(_square_in_place(x, loss)), loss, x)
    assert report and len(calls) == 1 and json.dumps(report.to_dict(), allow_nan=False)
    assert (x.to_numpy() == np.linspace(0.2, 1.3, 4)).all() and (x.grad.to_numpy() == 5).all() and loss[None] == 7


def test_failure_reads_as_the_report():
    x, loss = ramp(4), field(())

    def forgets():
        pass

    with pytest.raises(AssertionError, match=r"error\[wrong-gradient\]: `forgets` is not(.|\n)*def forgets") as caught:
        ti.gradcheck(custom(lambda: _square_in_place(x, loss), forgets), loss, [x])
    assert not caught.value.report.ok


@pytest.mark.parametrize(
    "arguments", [{"eps": 0}, {"atol": -1}, {"order": 3}, {"repeats": 1.5}, {"wrt": "x"}, {"run": 1}]
)
def test_bad_arguments(arguments):
    with pytest.raises(ti.AdccError):
        ti.gradcheck(**{"run": lambda: None, "loss": field(())} | arguments)


def test_tape_checks_and_still_gives_its_gradient():
    x, loss = ramp(4), field(())
    with ti.ad.Tape(loss, grad_check=[x]):
        _square_in_place(x, loss)
    start = np.linspace(0.2, 1.3, 4)
    np.testing.assert_allclose([x.to_numpy(), x.grad.to_numpy()], [start**2, 2 * start])
    with pytest.raises(ti.GradcheckError), ti.ad.Tape(loss, grad_check=[x]):
        custom(lambda: _square_in_place(x, loss), lambda: None)()


@pytest.mark.parametrize("seed", range(4))
def test_a_sample_of_the_harness(seed):
    assert harness.sound(seed)[0].startswith("pass")
    assert harness.corrupt_custom(seed)[0] == "caught"


def test_a_corrupt_rule_is_caught():
    assert next(outcome for seed in range(9) if (outcome := harness.corrupt_rule(seed)[0]) != "no change") == "caught"
