"""Random loop nests against the oracle, with the limits shrunk so that small ones are reshaped as large ones are."""

import contextlib

from tests.fuzz import strategies
from tests.fuzz.compare import Unsuitable, compare, trial_for

SEEDS = range(40)


def test_nests_agree_with_the_oracle_and_reach_each_reshaping():
    reached, compared = set(), 0
    for seed in SEEDS:
        with contextlib.suppress(Unsuitable):
            reached |= compare(trial_for(seed, "nests"))
            compared += 1
    assert compared >= 0.8 * len(SEEDS)
    assert reached >= strategies.IN_NESTS.keys()
