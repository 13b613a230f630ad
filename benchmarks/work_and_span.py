"""python work_and_span.py WORKLOAD [SCALE]: prints, as JSON, how far a gradient could spread over more cores.

One thread runs and times every chunk. The projection gives each chunk to the core that is free first, and leaves all
else serial. It charges nothing for barriers, or for the memory that cores share, so it is an upper bound.
"""

import ctypes
import heapq
import importlib
import json
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

import adcc
from adcc.runtime.linker import Library

CORES = (2, 16, 64)
REPEATS = 5
Chunk = ctypes.CFUNCTYPE(ctypes.c_int32, ctypes.c_void_p, ctypes.c_int64)
loops = []  # for each parallel loop, the times between its chunks


@ctypes.CFUNCTYPE(ctypes.c_int32, Chunk, ctypes.c_void_p, ctypes.c_int64)
def timed_parallel(function, environment, count):
    marks, status = [time.thread_time()], 0
    for chunk in range(count):
        status = max(status, function(environment, chunk))
        marks.append(time.thread_time())
    loops.append(marks)
    return status


def load_with_timer(library, code, imports, load=Library.__init__):
    timer = {"adcc_parallel": ctypes.cast(timed_parallel, ctypes.c_void_p).value}
    load(library, code, imports | timer if "adcc_parallel" in imports else imports)


def measure(gradient):
    """The serial seconds, and each loop's chunks' seconds: the least of several runs for each."""
    runs = []
    for _ in range(REPEATS):
        loops.clear()
        start = time.thread_time()
        gradient()
        total = time.thread_time() - start
        runs.append((total - sum(marks[-1] - marks[0] for marks in loops), [np.diff(marks) for marks in loops]))
    serial, chunks = zip(*runs, strict=True)
    return min(serial), [np.min(times, axis=0) for times in zip(*chunks, strict=True)]


def finish_time(chunks, cores):
    busy = [0.0] * cores
    for seconds in chunks:
        heapq.heapreplace(busy, busy[0] + seconds)
    return max(busy)


def main(workload, scale=1.0):
    sys.modules["taichi"] = adcc
    sys.path.insert(0, str(Path(__file__).parent / "programs"))
    module = importlib.import_module(workload)
    adcc.init(adcc.cpu, default_fp=getattr(adcc, module.DTYPE), cpu_max_num_threads=max(CORES))
    gradient = module.build(float(scale)).gradient
    for _ in range(3):
        gradient()
    serial, chunks = measure(gradient)
    work = serial + sum(map(sum, chunks))
    gains = {cores: work / (serial + sum(finish_time(loop, cores) for loop in chunks)) for cores in CORES}
    figures = {"work": 1e3 * work, "span": 1e3 * (serial + sum(map(max, chunks))), "serial": 1e3 * serial}
    print(json.dumps(figures | {"loops": len(chunks), "gains": gains}))


if __name__ == "__main__":
    with mock.patch.object(Library, "__init__", load_with_timer):
        main(*sys.argv[1:])
