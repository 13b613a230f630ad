"""python benchmarks/run.py [SECTION ...]: reproduces docs/performance.md. Needs taichi, jax, torch and gcc."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import race

HERE = Path(__file__).resolve().parent
WORKLOADS = sorted(path.stem for path in (HERE / "programs").glob("*.py"))
ENGINES = ["adcc", "taichi", "jax", "c"]
SCALED = ["jacobi", "mixture", "mpm2d", "nbody", "scatter_gather", "springs"]


def output_of(script, *args, **env):
    """The JSON on a script's last line."""
    environment = os.environ | {"TI_SKIP_VERSION_CHECK": "ON"} | env
    done = subprocess.run([sys.executable, HERE / script, *args], env=environment, stdout=subprocess.PIPE, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def gradients():
    races = race.table(HERE, WORKLOADS, ENGINES, rounds=3).values()
    ratios = [rows["taichi"]["compile"] / rows["adcc"]["compile"] for rows in races if "taichi" in rows]
    print(f"adcc compiles {race.geomean(ratios):.1f}x as fast as taichi (geometric mean of {len(ratios)})")


def threads():
    for workload in WORKLOADS:
        distinct = {race.run(HERE, workload, "adcc", threads=count)["digest"] for count in (1, 2, 5)}
        print(f"{workload:16}{'the same bits' if len(distinct) == 1 else 'DIFFERENT BITS'} on 1, 2 and 5 threads")


def scaling():
    for workload in SCALED:
        small, large = (race.race(HERE, workload, ["adcc"], 2, scale)["adcc"] for scale in (1, 10))
        growth = {key: large[key] / small[key] for key in ("gradient", "rss")}
        print(f"{workload:16}10x the work takes {growth['gradient']:.1f}x the time and {growth['rss']:.1f}x the memory")


def cores():
    for workload in WORKLOADS:
        for scale in ("1", "10"):
            work, span, serial, loops, gains = output_of("work_and_span.py", workload, scale).values()
            times = f"work {work:7.1f} ms  span {span:6.2f}  serial {serial:6.2f}  {loops:5} loops"
            print(f"{workload:16}x{scale:3}{times}", *(f"{gain:5.1f}x on {count}" for count, gain in gains.items()))


def launches():
    ours, theirs = (output_of("launches.py", engine) for engine in ("adcc", "taichi"))
    for argument, figures in ours.items():
        for where, mine, other in zip(("off a tape", "on a tape"), figures, theirs[argument], strict=False):
            print(f"{argument:13}{where:12}adcc {mine:5.2f} us   taichi {other:6.1f} us   {other / mine:5.1f}x")


def cache():
    pairs = []
    for _ in range(3):
        with tempfile.TemporaryDirectory() as folder:
            pairs.append([output_of("first_gradient.py", "mpm2d", XDG_CACHE_HOME=folder) for _ in ("cold", "warm")])
    cold, warm = map(min, zip(*pairs, strict=True))
    print(f"mpm2d's first gradient: {cold:.2f} s cold, {warm:.2f} s warm, {cold / warm:.1f}x")


def checkpoints():
    for arguments in ([], ["64MB"], ["8MB"], ["64MB", "40000"]):
        runs = [output_of("long_rollout.py", *arguments) for _ in range(3)]
        seconds, peak, _, digest = min(runs, key=lambda run: run["seconds"]).values()
        print(f"{' '.join(arguments) or 'no limit':12}{seconds:6.2f} s{peak:7.0f} MB  gradient's digest {digest[:12]}")


def tapes():
    for script in ("closed_loop.py", "long_tapes.py"):
        subprocess.run([sys.executable, HERE / script], check=True)


def sparse():
    subprocess.run([sys.executable, HERE / "sparse_race.py"], check=True)


_ALL = gradients, sparse, threads, scaling, cores, launches, tapes, cache, checkpoints
SECTIONS = {one.__name__: one for one in _ALL}

if __name__ == "__main__":
    for name in sys.argv[1:] or SECTIONS:
        print(f"\n== {name}", flush=True)
        SECTIONS[name]()
