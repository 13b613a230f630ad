"""A few hundred random programs. `python -m tests.fuzz` runs any number, and reduces what fails."""

import contextlib
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz import strategies
from tests.fuzz.compare import CI_SEEDS, Unsuitable, compare, trial_for
from tests.fuzz.faults import FAULTS


@pytest.mark.parametrize("seeds", [CI_SEEDS[::2], CI_SEEDS[1::2]], ids=["even", "odd"])
def test_programs_agree_with_the_oracle_and_reach_every_strategy(seeds):
    compared, reached = 0, set()
    for seed in seeds:
        with contextlib.suppress(Unsuitable):
            reached |= compare(trial_for(seed))
            compared += 1
    assert compared >= 0.9 * len(seeds)
    assert reached >= strategies.ON_CPU


@pytest.mark.parametrize("fault", FAULTS)
def test_the_same_programs_notice_a_fault(fault, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # faulty code must not outlive the test
    command = [sys.executable, "-m", "tests.fuzz.faults", fault]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    has_disagreed = re.match(r"seed \d+: (Assertion|Kernel|Overflow)Error", done.stdout)
    assert has_disagreed or done.returncode == -signal.SIGSEGV, done.stdout + done.stderr
