"""The runtime under interruption, forks, long use and very large fields."""

import gc
import os
import signal
import subprocess
import sys
import time
import tracemalloc

import numpy as np
import pytest

import adcc as ti
from tests.support import close, define, field, noise

ENDLESS = """
import signal, sys
import adcc as ti

x = ti.field(float, 100_000, needs_grad=True)
loss = ti.field(float, (), needs_grad=True)

@ti.kernel
def spin(limit: float):
    for i in x:
        v = x[i]
        while v < limit:
            v = ti.sin(v)
        loss[None] += v

spin(-1)
{}
try:
    print("spinning", flush=True)
    spin(2)
except KeyboardInterrupt:
    with ti.ad.Tape(loss):
        spin(-1)
    sys.exit(40 + int(x.grad[7]))
"""


@pytest.mark.parametrize("between_cells", ["", "signal.signal(signal.SIGINT, signal.getsignal(signal.SIGINT))"])
def test_ctrl_c_stops_an_endless_kernel_and_the_next_tape_works(write, between_cells):
    script = write("spin.py", ENDLESS.format(between_cells))
    with subprocess.Popen([sys.executable, script], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            time.sleep(0.3)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 41
        finally:
            process.kill()


def squares(size):
    x, loss = field(noise(size)), field(0.0)

    @ti.kernel
    def square():
        for i in x:
            x[i] = ti.sin(x[i])
            loss[None] += x[i]

    def differentiate():
        x.from_numpy(noise(size))
        with ti.ad.Tape(loss):
            square()
        return x.grad.to_numpy()

    return differentiate


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_can_launch_on_threads():
    ti.init(cpu_max_num_threads=3)
    differentiate = squares(200_000)
    expected = differentiate()
    child = os.fork()
    if not child:
        try:
            os._exit(0 if differentiate().tobytes() == expected.tobytes() else 1)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    close(differentiate(), np.cos(noise(200_000)))


def growth(action, times):
    """How much more Python and NumPy hold after the action has been repeated."""
    for _ in range(20):
        action()
    gc.collect()
    tracemalloc.start()
    for _ in range(times):
        action()
    gc.collect()
    held = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    return held


def test_memory_stays_flat_over_many_tapes():
    assert growth(squares(8), 2000) < 100_000


def test_memory_stays_flat_over_many_resets():
    def session():
        ti.reset()
        squares(10_000)()

    assert growth(session, 100) < 1_000_000


def test_a_field_of_more_than_two_to_the_31_elements_indexes_correctly():
    x, at = ti.field(ti.u8, (40_000, 60_000)), field(np.arange(39_980, 40_000))

    @ti.kernel
    def mark(row: ti.i32) -> ti.i32:
        total = 0
        for j in range(59_980, 60_000):
            x[row, j] = ti.u8(1)
        for k in at:
            x[at[k], 59_999] += ti.u8(2)
        for k in at:
            total += x[at[k], 59_999] + ti.i32(ti.sin(0.0 * k))
        return total

    assert mark(39_999) == 41
    assert (x[39_999, 59_999], x[39_999, 59_980], x[39_980, 59_999], x[0, 0]) == (3, 1, 2, 0)


def test_a_long_unrolled_chain_compiles():
    x, loss = field(noise(4)), field(0.0)

    @ti.kernel
    def chain(seed: ti.i32):
        n = seed
        for _ in ti.static(range(600)):
            n = (n * n + n) % 1009
        for i in x:
            loss[None] += x[(i + n) % 4] * i

    n = 5
    for _ in range(600):
        n = (n * n + n) % 1009
    with ti.ad.Tape(loss):
        chain(5)
    close(x.grad, np.roll(np.arange(4), n))


def test_branches_nested_to_the_limit_compile():
    x, loss = field(2.5), field(0.0)
    chain = "".join(f" elif s < {k}: s = {k} * s * s\n" for k in range(1, 95))
    with ti.ad.Tape(loss):
        define(f"def kernel():\n s = x[None]\n if s < 0: s = 0.0\n{chain} loss[None] = s", x=x, loss=loss)()
    close([loss[None], x.grad[None]], [3 * 2.5**2, 6 * 2.5])


CROWDED = """
import os
import threading
import adcc as ti

ti.init(cpu_max_num_threads=3)
x = ti.field(int, 100_000)

@ti.kernel
def count():
    for i in x:
        x[i] += 1

count()
core = {min(os.sched_getaffinity(0))}
for thread in map(int, os.listdir("/proc/self/task")):
    os.sched_setaffinity(thread, core)
    if thread != threading.get_native_id():
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))
for _ in range(19_999):
    count()
print(x.to_numpy().min(), x.to_numpy().max())
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux's scheduler")
def test_launches_finish_when_the_workers_hardly_get_to_run(write):
    done = subprocess.run([sys.executable, write("crowded.py", CROWDED)], capture_output=True, text=True, timeout=240)
    assert done.stdout == "20000 20000\n", done.stderr
