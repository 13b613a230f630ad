"""`benchmarks/gpu.py` gets few chances on a real GPU, so it is rehearsed here."""

import subprocess
import sys
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / "benchmarks" / "gpu.py"


def benchmark(*args):
    return subprocess.run([sys.executable, SCRIPT, "--no-tests", *args], capture_output=True, text=True)


def test_it_fails_without_a_gpu(without_a_gpu):
    done = benchmark("mixture")
    assert done.returncode == 1
    assert "The GPU cannot be used" in done.stderr


def test_it_races_a_workload_on_the_stand_in(needs_gxx):
    done = benchmark("tetrahedra", "--stand-in", "--scale", "0.002")
    assert done.returncode == 0, done.stdout + done.stderr
    (row,) = [line.split() for line in done.stdout.splitlines() if line.split()[:2] == ["tetrahedra", "adcc"]]
    assert float(row[-1]) < 1e-5
