"""A tape's entry clears only what may not be zero, whoever has written to the gradient since the last."""

import contextlib
import threading

import numpy as np
import pytest

import adcc as ti
from adcc.runtime import memory
from tests.support import close, field, noise

STEPS, N = 12, 4096


class Rollout:
    def __init__(self):
        ti.init(default_fp=ti.f64)
        self.x, self.loss = x, loss = field(noise(STEPS + 1, N)), field(0.0)

        @ti.kernel
        def step(t: ti.i32):
            for i in range(1, N - 1):
                x[t + 1, i] = 0.5 * (x[t, i - 1] + x[t, i + 1])

        @ti.kernel
        def add_up(t: ti.i32):
            for i in range(N):
                loss[None] += x[t, i]

        @ti.kernel
        def spoil():
            x.grad[5, 7] = 1

        self.step, self.add_up, self.spoil = step, add_up, spoil

    def run(self, steps=STEPS):
        for t in range(steps):
            self.step(t)
        self.add_up(steps)

    def tape(self, steps=STEPS, then=lambda: None, **options):
        with ti.ad.Tape(self.loss, **options):
            self.run(steps)
            then()


def expected(steps=STEPS):
    gradient = np.zeros((STEPS + 1, N))
    gradient[steps] = 1
    for t in reversed(range(steps)):
        gradient[t, :-2] += 0.5 * gradient[t + 1, 1:-1]
        gradient[t, 2:] += 0.5 * gradient[t + 1, 1:-1]
        gradient[t + 1, 1:-1] = 0
    return gradient


def test_a_time_axis_has_little_but_its_first_step_and_edges_cleared(monkeypatch):
    rollout, cleared, zero = Rollout(), [], memory.zero
    idle = field(noise(N, 16))
    rollout.tape()
    monkeypatch.setattr(memory, "zero", lambda array: (cleared.append(array.size), zero(array)))
    for steps in (STEPS, 3, 7, STEPS):
        rollout.tape(steps)
        close(rollout.x.grad, expected(steps))
    assert sum(cleared) < 4 * 1.1 * N
    assert not idle.grad.to_numpy().any()


def in_a_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def custom(rollout):
    replaced = ti.ad.grad_replaced(lambda: None)
    ti.ad.grad_for(replaced)(lambda: rollout.step.grad(0) or rollout.spoil())
    with ti.ad.Tape(rollout.loss):
        replaced()
        rollout.run()


def through_python(rollout):
    with ti.ad.Tape(rollout.loss):
        earlier = rollout.x[5, 7]
        rollout.run()
        rollout.loss[None] += earlier


def by_hand(rollout):
    rollout.loss.grad[None] = 1
    rollout.add_up.grad(5)


def left_by_an_error(rollout):
    with contextlib.suppress(ZeroDivisionError):
        rollout.tape(then=lambda: (rollout.spoil(), 1 / 0))


def after_a_failed_launch(rollout):
    x = rollout.x

    @ti.kernel
    def overwrite(n: ti.i32):
        for i in range(n):
            x[5, i] = 0

    with ti.ad.Tape(rollout.loss):
        with pytest.raises(ti.AdccError):
            overwrite(N + 1)
        rollout.add_up(5)


def new_input(rollout):
    with ti.ad.Tape(rollout.loss):
        rollout.step(4)
        rollout.x[5, 7] = 2
        rollout.add_up(5)


WRITERS = {
    "an element": lambda r: r.x.grad.__setitem__((5, 7), 1),
    "fill": lambda r: r.x.grad.fill(1),
    "from_numpy": lambda r: r.x.grad.from_numpy(noise(STEPS + 1, N)),
    "copy_from": lambda r: r.x.grad.copy_from(r.x),
    "a kernel": lambda r: r.spoil(),
    "another thread": lambda r: in_a_thread(r.spoil),
    "kernel.grad": by_hand,
    "a custom gradient": custom,
    "a read by Python": through_python,
    "a seed that no adjoint clears": lambda r: r.tape(3, r.spoil),
    "a tape that does not clear": lambda r: (r.tape(3), *(r.tape(n, clear_gradients=False) for n in (7, 2))),
    "a tape that recomputes": lambda r: (r.tape(3, memory_limit="2MB"), r.tape(5, memory_limit="2MB")),
    "a checked tape": lambda r: r.tape(5, grad_check=[r.x]),
    "an exception": left_by_an_error,
    "a failed launch": after_a_failed_launch,
    "a new input": new_input,
}  # fmt: skip


@pytest.mark.parametrize("writer", WRITERS)
def test_what_else_wrote_to_a_gradient_is_cleared(writer):
    rollout = Rollout()
    for _ in range(3):  # later launches take shortcuts
        rollout.tape()
        rollout.tape()
        WRITERS[writer](rollout)
        assert rollout.x.grad.to_numpy()[5].any()
        ti.ad.clear_all_gradients()
        assert not rollout.x.grad.to_numpy().any()
