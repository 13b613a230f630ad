import math
import tracemalloc

import numpy as np
import pytest

import adcc as ti
from adcc.runtime.native import limits
from adcc.runtime.native.limits import available_memory
from adcc.runtime.sizes import parse_size
from adcc.tape import budget
from adcc.tape.schedule import Schedule
from tests.fuzz.compare import least_limit
from tests.support import field, noise


class Simulation:
    """Has a while loop, random numbers, host writes, a custom gradient that clears a gradient, and NumPy arguments."""

    def __init__(self, size=50):
        self.x, self.rate, self.work, self.loss = field(noise(size)), field(0.3), field(0.0), field(0.0)
        self.wind, self.batch, self.tally = field(noise(size), needs_grad=False), np.zeros(size), np.zeros(size)

    @ti.kernel
    def step(self, batch: ti.types.ndarray(), tally: ti.types.ndarray()):
        for i in self.x:
            v = self.x[i] + 0.01 * ti.random()
            while v < 1.5:
                v += self.rate[None] * (1 + ti.sin(v * batch[i] + self.wind[i] + tally[i]) ** 2)
            self.x[i] = v - 1.4
            tally[i] += 0.01 * batch[i]

    @ti.kernel
    def collect(self):
        self.work[None] = 0.0
        self.work.grad[None] = 0.0
        for i in self.x:
            self.work[None] += self.x[i] ** 2
        self.loss[None] += self.work[None]

    @ti.kernel
    def collect_by_hand(self):
        for i in self.x:
            self.x.grad[i] += 2 * self.x[i] * (self.loss.grad[None] + self.work.grad[None])

    @ti.kernel
    def use_work(self):
        self.loss[None] += ti.sin(self.work[None])

    @ti.ad.grad_replaced
    def score(self):
        self.collect()

    @ti.ad.grad_for(score)
    def score_backward(self):
        self.collect_by_hand()

    def run(self, steps):
        for t in range(steps):
            if t % 40 == 0:
                self.batch[:] = noise(len(self.batch), seed=t)
                self.wind.from_numpy(self.batch)
            self.step(self.batch, self.tally)
            if t % 7 == 0:
                self.score()
                self.x[1] += 0.1
                self.x[2] = 0.5
            self.use_work()
        self.batch[:] = -1


def outcome(limit, steps=150):
    ti.init(default_fp=ti.f64)
    s = Simulation()
    with ti.ad.Tape(s.loss, memory_limit=limit):
        s.run(steps)
    arrays = [item.to_numpy() for item in (s.x, s.x.grad, s.rate.grad, s.work.grad, s.wind, s.loss)]
    assert np.abs(arrays[1]).max() > 0
    return [array.tobytes() for array in (*arrays, s.batch, s.tally)]


def test_the_limit_that_the_error_names_gives_the_same_bits_and_one_byte_less_does_not_do():
    least = least_limit(outcome)
    assert outcome(least) == outcome(3 * least) == outcome(None)
    with pytest.raises(ti.AdccError, match=f"needs at least {least} bytes"):
        outcome(least - 1)


def test_a_default_limit_follows_the_available_memory(monkeypatch):
    expected, reached = outcome(None), []
    monkeypatch.setattr(budget, "_NEGLIGIBLE", 1000)
    monkeypatch.setattr(limits, "available_memory", lambda: 60_000)
    monkeypatch.setattr(Schedule, "reach", lambda *args, reach=Schedule.reach: reached.append(reach(*args)))
    assert outcome(None) == expected
    assert reached


def bending(size, says=False):
    ti.init(default_fp=ti.f64)
    x, loss = field(noise(size)), field(0.0)

    @ti.kernel
    def bend(t: ti.i32):
        if ti.static(says):
            print("step", t)
        for i in x:
            x[i] += 0.01 * ti.sin(x[i])
            loss[None] += x[i]

    def differentiate(steps, limit):
        with ti.ad.Tape(loss, memory_limit=limit):
            for t in range(steps):
                bend(t)

    return differentiate


def test_prints_are_not_repeated(capsys):
    bending(100, says=True)(60, "10KB")
    assert capsys.readouterr().out == "".join(f"step {t}\n" for t in range(60))


def test_the_memory_held_stays_within_the_limit():
    differentiate = bending(12_000)
    differentiate(2, None)
    tracemalloc.start()
    differentiate(600, "3MB")  # it overwrites 55 MB
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * 3 * 2**20  # the list of launches is not counted


@pytest.mark.parametrize(("steps", "slots"), [(1000, 10), (225, 15), (300, 3), (2000, 40)])
def test_recomputation_is_close_to_the_binomial_optimum(steps, slots):
    schedule, advances = Schedule(None), 0

    def advance(start, stop):
        for step in range(start + 1, stop):
            schedule.reach(step, slots, lambda: None)
            assert len(schedule.checkpoints) <= slots
        return stop - start

    advances += advance(0, steps)
    for step in reversed(range(steps)):
        advances += advance(schedule.return_to(step).step, step)
    repeats = next(r for r in range(steps) if math.comb(slots + r, slots) >= steps)
    assert advances <= 1.25 * (repeats * steps - math.comb(slots + repeats, repeats - 1))


@pytest.mark.parametrize(("text", "size"), [("64MB", 2**26), ("1.5 GiB", 3 * 2**29), ("2k", 2048), (1e6, 10**6)])
def test_sizes(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("limit", ["lots", -1, 0, "64 MBs", True, float("nan")])
def test_a_bad_limit_is_explained(limit):
    with pytest.raises(ti.AdccError, match="not an amount of memory"):
        ti.ad.Tape(field(0.0), memory_limit=limit)


def test_a_control_group_lowers_the_available_memory(tmp_path):
    files = {
        "proc/meminfo": "MemAvailable:   1000 kB\n",
        "proc/self/cgroup": "0::/job\n",
        "sys/fs/cgroup/job/memory.max": "max\n",
        "sys/fs/cgroup/memory.max": "5000\n",
        "sys/fs/cgroup/memory.current": "2000\n",
        "sys/fs/cgroup/memory.stat": "anon 1500\ninactive_file 500\n",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert available_memory(tmp_path) == 3500
    (tmp_path / "sys/fs/cgroup/memory.max").unlink()
    assert available_memory(tmp_path) == 1024000
