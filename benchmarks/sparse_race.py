"""python sparse_race.py: the forward speed and peak memory of `sparse/mpm.py`, under adcc and under Taichi."""

import importlib
import json
import os
import resource
import subprocess
import sys
import time
from pathlib import Path

CASES = [(2, 100), (2, 200_000), (3, 200_000)]
_STEPS, _ROUNDS = 10, 3


def measure(engine, dim, count):
    ti = sys.modules["taichi"] = importlib.import_module(engine)
    sys.path.insert(0, str(Path(__file__).parent / "sparse"))
    ti.init(ti.cpu, offline_cache=False)
    simulation, times = importlib.import_module("mpm").Simulation(dim, count), []
    for _ in range(1 + _STEPS):
        start = time.perf_counter()
        simulation.step()
        ti.sync()
        times.append(time.perf_counter() - start)
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    simulation.measure()
    return {"step": min(times[1:]), "compile": times[0], "memory": megabytes, "loss": simulation.loss[None]}


def in_a_process(*args):
    command = [sys.executable, __file__, *map(str, args)]
    done = subprocess.run(command, env=os.environ | {"TI_SKIP_VERSION_CHECK": "ON"}, capture_output=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main():
    print("| Domain | Particles | adcc, ms | Taichi | First step, s: adcc, Taichi | Peak MB: adcc, Taichi |")
    print("| --- " * 6 + "|")
    for dim, count in CASES:
        rounds = [[in_a_process(engine, dim, count) for engine in ("adcc", "taichi")] for _ in range(_ROUNDS)]
        ours, theirs = ({key: min(r[k][key] for r in rounds) for key in rounds[0][k]} for k in range(2))
        assert abs(ours["loss"] / theirs["loss"] - 1) < 1e-3, (ours, theirs)
        print(
            f"| {('65,536²', '4,096³')[dim - 2]} | {count:,} | {ours['step'] * 1e3:.3g} "
            f"| {theirs['step'] / ours['step']:.2g} | {ours['compile']:.1f}, {theirs['compile']:.1f} "
            f"| {ours['memory']:.0f}, {theirs['memory']:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1], *map(int, sys.argv[2:]))))
    else:
        main()
