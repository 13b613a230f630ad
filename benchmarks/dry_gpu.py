#!/usr/bin/env python3
"""What a repeated gradient costs the host on a GPU that runs nothing, beside the whole gradient on the CPU.

    python benchmarks/dry_gpu.py [WORKLOAD ...] [--scale 10]

The driver is a library that only counts, so CUDA's own cost of each call is left out. It needs g++.
"""

import argparse
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent))

from gpu import WORKLOADS, adcc, build, milliseconds

from adcc.runtime.cuda import driver
from tests.cuda_host.dry import DryDriver

COUNTED = "launches", "driver calls", "graph launches", "allocations", "waits"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, metavar="WORKLOAD")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--deterministic", action="store_true")
    options, dry = parser.parse_args(), DryDriver()
    driver.Driver = lambda: dry
    print(f"{'workload':16}{'host ms':>9}{'CPU ms':>9}{'ratio':>7}" + "".join(f"{name:>16}" for name in COUNTED))
    for workload in options.workloads:
        on_cpu = milliseconds(build(adcc, workload, "cpu", options).gradient, lambda: None)
        work = build(adcc, workload, "cuda", options)
        on_host, before = milliseconds(work.gradient, lambda: None), dry.counts
        work.gradient()
        counts = "".join(f"{(dry.counts - before)[name]:16}" for name in COUNTED)
        print(f"{workload:16}{on_host:9.2f}{on_cpu:9.2f}{on_host / on_cpu:7.2f}{counts}", flush=True)


if __name__ == "__main__":
    main()
