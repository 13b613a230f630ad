"""Plants faults in emitted code, to show that the stand-in for a GPU catches them."""

import ctypes
import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import adcc as ti
from tests.cuda_host import DeviceFault
from tests.support import field

ROOT = Path(__file__).parent.parent.parent
SCRIPT = """
import ctypes
import adcc as ti
from tests.cuda_host import host_driver

x = ti.field(int, 300)

@ti.kernel
def count():
    for i in x:
        x[i] = (x[i] + 2**30 + i) * 4

"""


def plant(host, monkeypatch, old, new):
    def edit(text):
        assert old in text or "adcc_move" in text
        return text.replace(old, new)

    monkeypatch.setattr(host, "edit", edit)


def histogram():
    """Returns the total and the largest count, which should be 600 and 20."""
    x, at, total, counts = field(np.ones(600)), field(np.arange(600) % 30), field(0.0), ti.field(int, 30)

    @ti.kernel
    def count():
        for i in x:
            total[None] += x[i]
            counts[at[i]] += 1

    count()
    return total[None], counts.to_numpy().max()


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("atomic(Add(), counts", "update(Add(), counts", "two threads race"),
        ("iteration < 600u", "iteration <= 600u", "unallocated memory"),
        ("  __syncthreads();\n", "  if (threadIdx.x < 40) __syncthreads();\n", "barrier"),
        ("reduce_block(Add()", "if (threadIdx.x != 5) reduce_block(Add()", "barrier"),
        ("= args.x.value", "= (const f64*)ADDRESS", "the host's memory"),
    ],
)
def test_faults(host, monkeypatch, old, new, complaint):
    on_host = np.ones(600)
    plant(host, monkeypatch, old, new.replace("ADDRESS", str(on_host.ctypes.data)))
    with pytest.raises(DeviceFault, match=complaint):
        histogram()


def test_a_missing_barrier_gives_a_wrong_sum(host, monkeypatch):
    host.order_of_threads = 0
    assert histogram() == (600, 20)
    plant(host, monkeypatch, "  __syncthreads();\n", "\n")
    assert histogram()[0] != 600


def test_work_on_a_stream_that_did_not_wait_is_refused(host):
    address = ti.ndarray(float, 4)._storage.addresses[0]
    with pytest.raises(DeviceFault, match="not ordered"):
        host.upload(address, ctypes.addressof(ctypes.c_double()), 8, 77)


def run_script(write, ending, *options):
    command = [sys.executable, "-m", "tests.cuda_host", *options, write("script.py", SCRIPT, ending)]
    return subprocess.run(command, cwd=ROOT, env=os.environ, capture_output=True, text=True, timeout=300, check=False)


def test_the_host_cannot_touch_device_memory(needs_gxx, write):
    done = run_script(write, "count(); print(x[1], flush=True); ctypes.string_at(x._storage.addresses[0], 1)")
    assert (done.stdout, done.returncode) == ("4\n", -signal.SIGSEGV)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("", "", None),
        ("iteration < 300u", "iteration <= 300u", "AddressSanitizer"),
        ("T(Wide<T>(a) * Wide<T>(b))", "a * b", "signed integer overflow"),
    ],
)
def test_sanitizers(needs_gxx, write, old, new, complaint):
    ending = f"host_driver().edit = lambda text: text.replace({old!r}, {new!r}); count(); print(x[1])"
    done = run_script(write, ending, "--sanitize")
    if complaint:
        assert done.returncode and complaint in done.stderr
    else:
        assert (done.returncode, done.stdout) == (0, "4\n"), done.stderr


def test_lanes_in_different_branches_are_not_active_together(host, monkeypatch):
    votes = "if (int all; threadIdx.x % 2) __match_all_sync(__activemask(), 0, &all); else __activemask();"
    plant(host, monkeypatch, "  reduce_block(Add()", f"  {votes} reduce_block(Add()")
    assert histogram() == (600, 20)
