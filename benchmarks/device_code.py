#!/usr/bin/env python3
"""What each workload's gradient asks of a GPU. It needs NVRTC and g++, but no GPU.

    python benchmarks/device_code.py [WORKLOAD ...] [--functions] [--write]

`--functions` gives a row for each device function. `--write` puts the table in docs/cuda.md.
"""

import argparse
import functools
import math
import re
import sys
from pathlib import Path
from types import SimpleNamespace

sys.path.insert(0, str(Path(__file__).resolve().parent))

from gpu import HERE, WORKLOADS, adcc, build

from adcc.compiler import nvrtc
from adcc.ir.nodes import Role
from adcc.ir.rewrite import loop_bounds
from adcc.offload.vectorise import static_trips
from adcc.runtime.cuda import driver, executable
from tests.cuda_host.dry import DryDriver

DOCUMENT, SM = HERE.parent / "docs" / "cuda.md", 80
TABLE = re.compile(r"^\| Workload \| Launches (?:.+\n)+", re.MULTILINE)
HEADINGS = "Launches", "Blocks", "Registers", "Spilled bytes", "Stack bytes", "Atomics per element"
GUESSED_TRIPS = 8


def trips(stmt):
    if stmt.op == "while":
        return GUESSED_TRIPS
    bounds = loop_bounds(stmt) if stmt.op in ("for", "parallel") else ()
    return math.prod(static_trips(start, stop) or GUESSED_TRIPS for _, start, stop in bounds)


def work(block):
    return sum(1 + trips(stmt) * sum(map(work, stmt.blocks)) for stmt in block.stmts)


def atomics(block):
    """On global memory, for one iteration. A loop whose length depends on data counts once."""
    total = 0
    for stmt in block.stmts:
        repeats = (static_trips(*stmt.args[:2]) or 1) if stmt.op == "for" else 1
        is_global = stmt.op == "atomic" and stmt.target.role is not Role.PER_BLOCK
        total += is_global + repeats * max(map(atomics, stmt.blocks), default=0)
    return total


def measure(workload, dry, tasks):
    """A row for each function, and its estimated share of the work."""
    gradient = build(adcc, workload, "cuda", SimpleNamespace(scale=1.0, deterministic=False)).gradient
    dry.launches()
    gradient()
    adcc.sync()
    usage, rows = functools.cache(lambda text: nvrtc.compile_source(text, SM).usage), {}
    for function, blocks, _ in dry.launches():
        if function not in rows:
            rows[function] = row = SimpleNamespace(name=function.name, launches=0, blocks=0, used=None)
            if task := tasks.get((function.text, function.name)):  # or else it copies or fills
                row.used, row.atomics = usage(function.text)[function.name], atomics(task.body)
                row.work = work(task.body) * (task.threads > 1)  # a loop's version for races only looks at a flag
        rows[function].launches += 1
        rows[function].blocks = max(rows[function].blocks, blocks)
    return list(rows.values())


def line(name, rows):
    own = [row for row in rows if row.used]
    heaviest = max(own, key=lambda row: row.work * row.launches)
    most = [max(getattr(row.used, key) for row in own) for key in ("registers", "spill_stores", "stack")]
    cells = [sum(row.launches for row in rows), heaviest.blocks, *most, max(row.atomics for row in own)]
    return f"| `{name}` | " + " | ".join(f"{cell:,}" for cell in cells) + " |"


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, metavar="WORKLOAD")
    parser.add_argument("--functions", action="store_true")
    parser.add_argument("--write", action="store_true")
    options, dry, tasks, emit = parser.parse_args(), DryDriver(keeps_log=True), {}, executable.emit_cuda

    def noting_tasks(kernel, symbol):
        module = emit(kernel, symbol)
        tasks.update({(module.text, name): task for task, name in module.functions.items()})
        return module

    driver.Driver, executable.emit_cuda = lambda: dry, noting_tasks
    lines = [f"| Workload | {' | '.join(HEADINGS)} |", "| --- |" + " ---: |" * len(HEADINGS)]
    for workload in options.workloads:
        rows = measure(workload, dry, tasks)
        if options.functions:
            lines += [line(f"{workload} {row.name}", [row]) for row in rows if row.used]
        else:
            lines.append(line(workload, rows))
    table = "\n".join([*lines, ""])
    print(f"{table}\nFor sm_{SM}, by NVRTC {nvrtc.version()}.")
    if options.write:
        DOCUMENT.write_text(TABLE.sub(table, DOCUMENT.read_text()))


if __name__ == "__main__":
    main()
