"""The thread pool, replay, reports and Ctrl-C."""

import ctypes
import functools
import os
import signal
import struct
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from adcc.runtime import native, reports
from adcc.runtime.native.limits import available_cores
from tests.support import load_llvm

KERNELS = r"""
declare i32 @adcc_parallel(ptr, ptr, i64)
declare void @adcc_report(ptr, ptr, ptr)
declare i32 @raise(i32)
@adcc_interrupted = external global i32
@site = private constant [4 x i8] c"\C3\A9!\00"

define i32 @launch(ptr %args) {
  %all = load { ptr, ptr, i64 }, ptr %args
  %fn = extractvalue { ptr, ptr, i64 } %all, 0
  %env = extractvalue { ptr, ptr, i64 } %all, 1
  %chunks = extractvalue { ptr, ptr, i64 } %all, 2
  %status = call i32 @adcc_parallel(ptr %fn, ptr %env, i64 %chunks)
  ret i32 %status
}
define i32 @count(ptr %counts, i64 %chunk) {
  %at = getelementptr i32, ptr %counts, i64 %chunk
  atomicrmw add ptr %at, i32 1 monotonic
  ret i32 0
}
define i32 @look_up(ptr %statuses, i64 %chunk) {
  %at = getelementptr i32, ptr %statuses, i64 %chunk
  %status = load i32, ptr %at
  ret i32 %status
}
define i32 @tell(ptr %env, i64 %chunk) {
  %values = alloca i64
  store i64 %chunk, ptr %values
  call void @adcc_report(ptr %env, ptr @site, ptr %values)
  ret i32 0
}
define i32 @first_word(ptr %args) {
  %word = load i32, ptr %args
  ret i32 %word
}
define i32 @flag(ptr %args) {
  %flag = load volatile i32, ptr @adcc_interrupted
  ret i32 %flag
}
define i32 @press_ctrl_c(ptr %args) {
  call i32 @raise(i32 2)
  ret i32 0
}
"""


@functools.cache
def kernels():
    return load_llvm(KERNELS, cache=False)


def block(function, env, chunks):
    return struct.pack("3Q", kernels().address(function), env, chunks)


def launch(function, env, chunks):
    return native.entry(kernels().address("launch"))(block(function, env, chunks))


def each_chunk_runs_once(chunks, launches):
    counts = np.zeros(chunks + 1, np.int32)
    calls = [kernels().address("launch")] * launches, [block("count", counts.ctypes.data, chunks)] * launches
    return native.Replay(*calls).run() == (0, launches) and counts.tolist() == [launches] * chunks + [0]


def on_every_thread(count, action):
    """Runs `action` in one chunk for each thread, all at the same time, and returns the results."""
    barrier, results = threading.Barrier(count, timeout=30), []

    def handler(args, site, values):
        barrier.wait()
        results.append(action())

    native.set_threads(count)
    native.set_reporter(handler)
    launch("tell", 0, count)
    return results


@pytest.fixture(autouse=True)
def default_settings():
    # A shell starts background jobs with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    native.use_disk_cache(False)
    native.watch_interrupts()
    yield
    signal.signal(signal.SIGINT, previous)
    native.set_threads(None)
    native.set_reporter(reports._receive)


@pytest.mark.parametrize("threads", [1, 2, 5, 23])
@pytest.mark.parametrize("chunks", [1, 2, 3, 17, 4096])
def test_every_chunk_runs_once(threads, chunks):
    native.set_threads(threads)
    assert native.threads() == threads
    assert each_chunk_runs_once(chunks, 20_000 // (chunks + 20))


@pytest.mark.parametrize("threads", [1, 3])
def test_the_largest_status_wins(threads):
    native.set_threads(threads)
    for statuses, expected in [([0, 1, 0, 0], 1), ([2, 0, 0, 1], 2), ([0, 0, 0, 0], 0)]:
        array = np.array(statuses, np.int32)
        assert launch("look_up", array.ctypes.data, 4) == expected


def test_sleeping_workers_all_wake():
    for _ in range(3):
        assert len(set(on_every_thread(23, threading.get_ident))) == 23
        time.sleep(0.02)


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="needs Linux's scheduler statistics")
def test_an_idle_pool_stops_running():
    workers = set(on_every_thread(3, threading.get_native_id)) - {threading.get_native_id()}

    def time_on_cores():
        time.sleep(0.1)
        return [Path(f"/proc/self/task/{worker}/schedstat").read_text() for worker in workers]

    assert len(workers) == 2
    assert any(time_on_cores() == time_on_cores() for _ in range(50))


def test_python_threads_share_the_pool():
    native.set_threads(3)
    kernels()
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(lambda chunks: each_chunk_runs_once(chunks, 300), range(1, 40)))


def test_a_launch_inside_a_launch():
    assert on_every_thread(3, lambda: each_chunk_runs_once(9, 2)) == [True] * 3


def test_workers_round_as_the_caller_does():
    libc, one, tiny = ctypes.CDLL(None), 1.0, 1e-30
    upward = 0x800 if os.uname().machine == "x86_64" else 0x400000
    assert on_every_thread(3, lambda: one + tiny > one) == [False] * 3
    libc.fesetround(upward)
    try:
        assert on_every_thread(3, lambda: one + tiny > one) == [True] * 3
    finally:
        libc.fesetround(0)


def test_fork_and_exit():
    script = f"""
import os, runpy, threading
tests = runpy.run_path({__file__!r})
count_threads = lambda: len(set(tests["on_every_thread"](3, threading.get_ident)))
assert count_threads() == 3
if os.fork() == 0:
    raise SystemExit(count_threads())
print(os.waitstatus_to_exitcode(os.wait()[1]), count_threads())
"""
    result = subprocess.run([sys.executable, "-W", "ignore", "-c", script], capture_output=True, text=True, timeout=90)
    assert (result.returncode, result.stdout, result.stderr) == (0, "3 3\n", "")


def test_bad_thread_count():
    with pytest.raises(ValueError, match="at least 1"):
        native.set_threads(0)


@pytest.mark.parametrize(
    ("groups", "files", "limit"),
    [
        ("0::/a/b", {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000"}, 3),
        ("0::/", {"cpu.max": "5000 100000"}, 1),
        ("3:cpu,cpuacct:/job", {"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, 4),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ("", {}, 8),
    ],
)
def test_control_groups_limit_the_cores(groups, files, limit, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(8)), raising=False)
    for name, text in (
        {f"sys/fs/cgroup/{name}": text for name, text in files.items()} | {"proc/self/cgroup": groups}
    ).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert available_cores(tmp_path) == limit


def test_reports_carry_their_arguments():
    seen = []
    native.set_reporter(lambda args, site, values: seen.append((args, site, ctypes.c_int64.from_address(values).value)))
    launch("tell", 1 << 40, 5)
    assert sorted(seen) == [(1 << 40, "é!".encode(), chunk) for chunk in range(5)]


def test_replay_stops_at_the_first_failure():
    counts = np.zeros(1, np.int32)
    count = kernels().address("launch"), block("count", counts.ctypes.data, 1)
    fail = kernels().address("first_word"), struct.pack("i", 7)
    recorded = native.Replay(*zip(count, count, fail, count, strict=True))
    assert [recorded.run(), recorded.run()] == [(7, 2), (7, 2)]
    assert counts[0] == 4
    assert native.Replay([], []).run() == (0, 0)


def test_bad_replays():
    with pytest.raises(ValueError, match="argument blocks"):
        native.Replay([1], [])


def flag():
    return native.entry(kernels().address("flag"))(b"")


def interrupted_after(function, args):
    """Whether the call is the last that a replay makes, with KeyboardInterrupt raised and the flag cleared after."""
    counts = np.zeros(1, np.int32)
    functions = [kernels().address(function), kernels().address("launch")]
    with pytest.raises(KeyboardInterrupt):
        native.Replay(functions, [args, block("count", counts.ctypes.data, 1)]).run()
    return counts[0] == 0 and flag() == 0


def test_ctrl_c_stops_native_code():
    assert interrupted_after("press_ctrl_c", b"")


def test_ctrl_c_during_a_report_is_not_lost():
    native.set_reporter(lambda *_: signal.raise_signal(signal.SIGINT))
    assert interrupted_after("launch", block("tell", 0, 1))


def test_ctrl_c_caught_in_python_leaves_no_trace():
    with pytest.raises(KeyboardInterrupt):
        signal.raise_signal(signal.SIGINT)
    assert flag() == 0


def test_the_programs_own_handler_is_left_alone():
    seen = []
    signal.signal(signal.SIGINT, lambda number, frame: seen.append(number))
    native.watch_interrupts()
    assert native.Replay([kernels().address("press_ctrl_c"), kernels().address("flag")], [b"", b""]).run() == (0, 2)
    assert seen == [signal.SIGINT]
