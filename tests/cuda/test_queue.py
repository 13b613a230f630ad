"""Batches, graphs and what a launch asks of the driver."""

import threading

import numpy as np
import pytest

import adcc as ti
from adcc.lang import express
from adcc.runtime.cuda import queue
from tests.support import close, field, noise


class Rollout:
    """Steps in place, with a sum, a strided save, and a value that passes between loops."""

    def __init__(self):
        self.x, self.loss = ti.Vector.field(2, float, (20, 30), needs_grad=True), field(0.0)
        x, loss = self.x, self.loss

        @ti.kernel
        def step(scale: float):
            for i, j in ti.ndrange(20, (1, 29)):
                x[i, j] = ti.sin(x[i, j]) * scale

        @ti.kernel
        def measure():
            total = 0.0
            for i, j in x:
                total += x[i, j].sum()
            loss[None] += total**2

        self.step, self.measure = step, measure

    def check(self, seed, scale=0.9, steps=12):
        start = noise(20, 30, 2, seed=seed)
        self.x.from_numpy(start)
        with ti.ad.Tape(self.loss):
            for _ in range(steps):
                self.step(scale)
            self.measure()
        value, slope = start.copy(), np.ones_like(start)
        for _ in range(steps):
            slope[:, 1:29] *= np.cos(value[:, 1:29]) * scale
            value[:, 1:29] = np.sin(value[:, 1:29]) * scale
        close(self.x, value)
        close(self.x.grad, 2 * value.sum() * slope)


@pytest.mark.parametrize("often", [1, 10**6], ids=["native entry", "through Python"])
def test_a_repeated_tape_is_replayed_as_graphs_and_allocates_nothing(host, monkeypatch, often):
    monkeypatch.setattr(express, "OFTEN", often)
    rollout = Rollout()
    for seed in range(3):
        rollout.check(seed)
    before, free = host.counts, host.free_bytes()
    rollout.check(3)
    used = host.counts - before
    assert (used["graph launches"], used["graphs made"], host.free_bytes()) == (2, 0, free)
    assert used["launches"] > 50 > 3 * used["driver calls"]


def test_a_graph_is_never_used_for_other_work(gpu):
    rollout = Rollout()
    for seed, (scale, steps) in enumerate([(0.9, 6)] * 3 + [(0.8, 6)] * 2 + [(0.9, 7), (0.9, 6)]):
        rollout.check(seed, scale, steps)


def test_a_driver_that_makes_no_graphs_still_runs_the_work(host, monkeypatch):
    monkeypatch.setattr(host.libcuda.variable("fake_refuses_graphs"), "value", 1)
    rollout, before = Rollout(), host.counts
    for seed in range(3):
        rollout.check(seed, steps=6)
    assert not (host.counts - before)["graph launches"]


def counter():
    n, at = ti.field(int, 4), field(np.zeros(1, int))

    @ti.kernel
    def count(by: int):
        n[at[0]] += by

    return n, at, count


def test_an_error_in_a_graph_stops_the_rest_of_it(host):
    (n, at, count), loss = counter(), field(0.0)

    @ti.kernel
    def tick():
        n[3] += 1

    def run():
        with ti.ad.Tape(loss):
            for _ in range(9):
                count(1)
                tick()
        ti.sync()

    for _ in range(3):
        run()
    at[0], before = 4, host.counts
    with pytest.raises(ti.AdccError, match="index 4 is out of bounds"):
        run()
    assert (host.counts - before)["graph launches"]
    at[0] = 1
    run()
    assert n.to_numpy().tolist() == [27, 9, 0, 36]


def test_graphs_are_bounded_and_go_at_reset(host):
    (n, _, count), loss = counter(), field(0.0)
    for by in [by for by in range(queue.MOST_KNOWN + 20) for _ in range(2)]:
        with ti.ad.Tape(loss):
            for _ in range(8):
                count(by)
    assert queue.MOST_KNOWN // 2 < host.counts["graphs alive"] <= queue.MOST_KNOWN
    assert n[0] == 16 * sum(range(queue.MOST_KNOWN + 20))
    ti.reset()
    assert not host.counts["graphs alive"]


def test_a_launch_off_a_tape_is_sent_at_once_even_beside_another_threads_tape(host):
    n, _, count = counter()
    count(1)
    with ti.ad.Tape(field(0.0)):
        before = host.counts["launches"]
        thread = threading.Thread(target=count, args=[2])
        thread.start()
        thread.join()
        assert host.counts["launches"] == before + 1
    assert n[0] == 3


def test_temporaries_follow_the_arguments(gpu):
    loss = field(0.0)

    @ti.kernel
    def total(a: ti.types.ndarray(), share: float):
        for i in range(int(a.shape[0] * share)):
            loss[None] += a[i]

    for size, share in (300, 1.0), (0, 1.0), (40_000, 0.5), (700, -1.0), (700, 0.1):
        a, loss[None] = ti.ndarray(float, size), 0
        a.fill(1)
        total(a, share)
        assert loss[None] == max(int(size * share), 0)
