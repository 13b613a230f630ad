"""A few hundred random programs. `python -m tests.fuzz` runs any number, and reduces what fails."""

import contextlib
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.fuzz import features, strategies
from tests.fuzz.compare import CI_SEEDS, Trial, Unsuitable, compare, trial_for
from tests.fuzz.faults import FAULTS
from tests.fuzz.oracle import Oracle

ITERATED = """
x, loss = ti.field(ti.f64, 64, needs_grad=True), ti.field(ti.f64, (), needs_grad=True)
w = np.zeros(64)
DATA = dict(x=x, w=w, loss=loss)
@ti.kernel
def iterate(a: ti.types.ndarray()):
    for i in range(64):
        for _ in range({steps}):
            a[i] = ti.cos({rate} * a[i])
        loss[None] += x[i]
def run():
    iterate({data})
"""


def reached_by(family):
    seeds, compared, reached = CI_SEEDS[family], 0, set()
    for seed in seeds:
        with contextlib.suppress(Unsuitable):
            reached |= compare(trial_for(seed, family))
            compared += 1
    assert compared >= 0.9 * len(seeds)
    return reached


def test_generated_kernels_agree_with_the_oracle_and_reach_every_strategy():
    reached = set()
    for family in ("control flow", "loops"):
        reached |= (found := reached_by(family))
        assert found >= features.OF_FAMILY[family]
    assert reached >= strategies.ON_CPU


@pytest.mark.parametrize("family", ["tapes", "flows", "chains", "steps", "sparse"])
def test_other_families_agree_with_the_oracle_and_use_every_feature(family):
    assert reached_by(family) >= features.OF_FAMILY[family]


@pytest.mark.parametrize("fault", FAULTS)
def test_the_same_programs_notice_a_fault(fault, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))  # faulty code must not outlive the test
    command = [sys.executable, "-m", "tests.fuzz.faults", fault]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    has_disagreed = re.match(r"seed \d+: (Assertion|Kernel|Overflow)Error", done.stdout)
    assert has_disagreed or done.returncode == -signal.SIGSEGV, done.stdout + done.stderr


@pytest.mark.parametrize(("data", "steps"), [("w", 100), ("x", 400)], ids=["constant", "past the complex step"])
def test_a_chaotic_program_is_passed_over(data, steps):
    with pytest.raises(Unsuitable):
        compare(Trial(ITERATED.format(data=data, steps=steps, rate=5), seed=0))


def test_a_small_error_in_a_stable_program_is_not_taken_for_rounding(monkeypatch):
    trial = Trial(ITERATED.format(data="w", steps=100, rate=0.5), seed=0)
    compare(trial)
    nearby = ITERATED.format(data="w", steps=100, rate=0.5000001)
    monkeypatch.setattr("tests.fuzz.compare.Oracle", lambda source, **options: Oracle(nearby))
    with pytest.raises(AssertionError, match="compiled values"):
        compare(trial)
