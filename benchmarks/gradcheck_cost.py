#!/usr/bin/env python3
"""What `adcc gradcheck` costs beside the program's own gradient, in time and in peak memory.

    python benchmarks/gradcheck_cost.py [WORKLOAD ...] [--rounds 3]

`long_mpm` is `mpm2d` with 6,400 particles and 1,024 steps. The check's time is the one that it reports, which leaves
out starting Python and the program's own forward pass. Each side runs once first, to fill the cache of compiled code.
"""

import argparse
import importlib
import os
import subprocess
import sys
import time
from pathlib import Path
from xml.etree import ElementTree

HERE = Path(__file__).resolve().parent
WORKLOADS = ["jacobi", "mixture", "mpm2d", "nbody", "scatter_gather", "springs", "long_mpm"]


def build(name):
    """Under `adcc`, `taichi` is adcc."""
    import taichi as ti

    sys.path.insert(0, os.environ.get("PROGRAMS", str(HERE / "programs")))
    module = importlib.import_module("mpm2d" if name == "long_mpm" else name)
    ti.init(arch=ti.cpu, default_fp=getattr(ti, module.DTYPE))
    if name == "long_mpm":
        module._STEPS = 1024
    return module.build(6400 / 8192 if name == "long_mpm" else 1.0)


def time_gradients(name):
    work, times = build(name), []
    for _ in range(5):
        began = time.perf_counter()
        work.gradient()
        times.append(time.perf_counter() - began)
    print(min(times))


def measure(*arguments):
    """The output, and the peak memory in MB of the command or any child of it."""
    command = [sys.executable, "-m", "adcc", arguments[0], "--quiet", __file__, *arguments[1:]]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        output = process.stdout.read()
        return output, os.wait4(process.pid, 0)[2].ru_maxrss / 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--as", dest="role", choices=["gradient", "check"], help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.role:
        (name,) = arguments.workloads
        return time_gradients(name) if arguments.role == "gradient" else build(name).gradient()
    print(f"{'workload':16}{'gradient':>10}{'check':>9}{'ratio':>7}{'memory':>9}{'check':>9}{'ratio':>7}  result")
    for name in arguments.workloads:
        own, checked = [], []
        for _ in range(arguments.rounds + 1):
            seconds, own_peak = measure("run", "--", name, "--as", "gradient")
            report, peak = measure("gradcheck", "--format", "junit", "--", name, "--as", "check")
            case = ElementTree.fromstring(report).find(".//testcase")
            own.append(float(seconds))
            checked.append(float(case.get("time")))
        gradient, check = min(own[1:]), min(checked[1:])
        result = "".join(case.itertext()).strip().splitlines()[0].rpartition(": ")[2]
        times = f"{gradient * 1e3:7.1f} ms{check:7.2f} s{check / gradient:7.1f}"
        print(f"{name:16}{times}{own_peak:6.0f} MB{peak:6.0f} MB{peak / own_peak:7.1f}  {result}", flush=True)
    return None


if __name__ == "__main__":
    main()
