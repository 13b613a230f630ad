"""A few hundred random programs. `python -m tests.fuzz` runs any number, and reduces what fails."""

import contextlib

import pytest

from adcc.adjoint.rules import RULES
from tests.fuzz.compare import Unsuitable, compare
from tests.fuzz.generate import generate


@pytest.mark.parametrize("first_seed", range(0, 250, 10))
def test_every_way_of_running_a_program_agrees_with_the_oracle(first_seed):
    compared = 0
    for seed in range(first_seed, first_seed + 10):
        with contextlib.suppress(Unsuitable):
            compare(generate(seed), seed, thorough=seed % 4 == 0)
            compared += 1
    assert compared >= 7


def test_a_slightly_wrong_rule_is_noticed(monkeypatch):
    monkeypatch.setitem(RULES, "sin", (lambda c: c.times(c.mul(c.op("cos", c.x), 1.0001)),))
    with pytest.raises(AssertionError, match="reverse mode"):
        for seed in range(10):
            compare(generate(seed), seed)
