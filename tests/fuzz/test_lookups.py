"""Random loops through tables and counters against the oracle, and faults in their tests at launch that must show."""

import contextlib
from unittest import mock

import pytest

from adcc.offload.inspection import counters, inspector
from tests.fuzz import strategies
from tests.fuzz.compare import Unsuitable, compare, outcome, trial_for

SEEDS = range(5, 19)
FAULTS = {
    "every test passes": mock.patch.object(inspector._Verifier, "iteration", lambda *args: None),
    "runs are not scanned": mock.patch.object(counters.Counter, "_scan", lambda *args: None),
}


def test_lookups_agree_with_the_oracle_and_reach_each_test():
    reached, compared = set(), 0
    for seed in SEEDS:
        with contextlib.suppress(Unsuitable):
            reached |= compare(trial_for(seed, "lookups"))
            compared += 1
    assert compared >= 0.8 * len(SEEDS)
    assert reached >= strategies.IN_LOOKUPS


@pytest.mark.parametrize("fault", FAULTS)
def test_they_notice_a_fault(fault):
    def fails(seed):
        with contextlib.suppress(Unsuitable):
            return outcome(trial_for(seed, "lookups"))[1]

    with FAULTS[fault]:
        assert any(map(fails, SEEDS))
