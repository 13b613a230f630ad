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


def test_the_manual_has_the_table_of_todays_device_code(needs_gxx, needs_nvrtc):
    """If not, run `python benchmarks/device_code.py --write`."""
    done = subprocess.run([sys.executable, SCRIPT.with_name("device_code.py")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    manual = (SCRIPT.parents[1] / "docs" / "cuda.md").read_text()
    # Registers, spills and stacks are the assembler's doing.
    columns = range(1, 8) if done.stdout.splitlines()[-1] in manual else (1, 2, 3, 7)

    def rows(text):
        lines = (line.split("|") for line in text.splitlines() if line.startswith("| `") and line.count("|") == 8)
        return [[cells[k] for k in columns] for cells in lines]

    assert rows(done.stdout) == rows(manual) != []
