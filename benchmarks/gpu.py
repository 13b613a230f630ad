#!/usr/bin/env python3
"""On a machine with an NVIDIA GPU: the `gpu` tests, the copy bandwidth, and each workload beside Taichi and JAX.

    python benchmarks/gpu.py [WORKLOAD ...] [--scale 10] [--deterministic] [--no-tests] [--timeout SECONDS]
    python benchmarks/gpu.py [WORKLOAD ...] --stand-in --scale 0.01

It runs the checkout that it lies in. Every measurement has a process and a time limit of its own. Errors are against
adcc's results on the CPU. The exit status is 1 if there is no GPU, or if adcc fails, times out or is wrong.

`--stand-in` rehearses all this without a GPU, with the peers on the CPU; its times mean nothing.
"""

import argparse
import importlib.util
import os
import pickle
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent))

import adcc  # noqa: E402
from adcc.runtime.arch import backend_for  # noqa: E402

WORKLOADS = sorted(path.stem for path in HERE.glob("programs/*.py"))
LARGEST_ERROR = {"float32": 1e-2, "float64": 1e-6}  # far beyond what another order of summation explains


def load(folder, workload):
    spec = importlib.util.spec_from_file_location(f"{folder}_{workload}", HERE / folder / f"{workload}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build(ti, workload, arch, options):
    sys.modules["taichi"] = ti
    module = load("programs", workload)
    own = {"deterministic": options.deterministic} if ti is adcc else {}
    ti.init(getattr(ti, arch), default_fp=getattr(ti, module.DTYPE), enable_fallback=False, **own)
    return module.build(options.scale)


def milliseconds(call, sync):
    """The fastest of the runs that fill a second, or of two, after one that compiles. Each waits for the device."""
    times = []
    while len(times) < 3 or sum(times[1:]) < 1:
        begin = time.perf_counter()
        call()
        sync()
        times.append(time.perf_counter() - begin)
    return 1e3 * min(times[1:])


# What a child process can be asked for.


def copy_bandwidth(_, options):
    """In GB/s, counting what is read and what is written."""
    device = backend_for("cuda").device
    adcc.init(adcc.cuda)
    size = min(device.free_bytes() // 8, 1 << 30)
    source, destination = (backend_for("cuda").zeros(np.dtype("u1"), (size,), (1,)) for _ in range(2))
    return 2 * size / 1e6 / milliseconds(lambda: destination.__setitem__(..., source), adcc.sync)


def on_cpu(workload, options):
    work = build(adcc, workload, "cpu", options)
    work.gradient()
    return results(work)


def on_adcc(workload, options):
    return timed(build(adcc, workload, "cuda", options), adcc.sync)


def on_taichi(workload, options):
    ti = importlib.import_module("taichi")
    return timed(build(ti, workload, "cpu" if options.stand_in else "cuda", options), ti.sync)


def on_jax(workload, options):
    if importlib.import_module("jax").default_backend() != "gpu" and not options.stand_in:
        sys.exit("JAX has no GPU")
    return timed(load("jax_twins", workload).build(options.scale), lambda: None)  # a twin waits by itself


def timed(work, sync):
    return milliseconds(work.forward, sync), milliseconds(work.gradient, sync), results(work)


def results(work):
    return {name: np.array(value) for name, value in work.result().items()}


def serve(job, workload, path, options):
    if options.stand_in:
        importlib.import_module("tests.cuda_host").install()
    Path(path).write_bytes(pickle.dumps(globals()[job](workload, options)))


# The parent, which never opens the device.


class Failed(Exception):
    pass


def in_child(job, workload, options):
    env = os.environ | {"TI_SKIP_VERSION_CHECK": "ON", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
    with tempfile.TemporaryDirectory() as scratch:
        path = Path(scratch, "answer")
        command = [sys.executable, __file__, "--child", job.__name__, workload, path, *sys.argv[1:]]
        try:
            done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=options.timeout)
        except subprocess.TimeoutExpired:
            raise Failed(f"no result within {options.timeout:g} s") from None
        if done.returncode:
            raise Failed(f"exit status {done.returncode}\n{done.stderr[-1500:].strip()}")
        return pickle.loads(path.read_bytes())


def race(workload, options):
    """Prints a row for each engine. Returns whether adcc's is good."""
    engines = {"adcc": on_adcc, "taichi": on_taichi, "jax": on_jax}
    if not (HERE / "jax_twins" / f"{workload}.py").exists():
        del engines["jax"]
    try:
        expected = in_child(on_cpu, workload, options)
    except Failed as failure:
        print(f"{workload:16}{'cpu':8}failed: {failure}", flush=True)
        return False
    allowed = max(LARGEST_ERROR[value.dtype.name] for value in expected.values())
    own, is_good = np.nan, False
    for engine in filter(importlib.util.find_spec, engines):
        try:
            forward, gradient, got = in_child(engines[engine], workload, options)
        except Failed as failure:
            print(f"{workload:16}{engine:8}failed: {failure}", flush=True)
            continue
        error = np.max([relative_error(got[name], value) for name, value in expected.items()])
        if engine == "adcc":
            own, is_good = gradient, error <= allowed
        figures = f"{forward:10.2f}{gradient:10.2f}{gradient / own:8.2f}  {error:.0e}"
        print(f"{workload:16}{engine:8}{figures}{'' if error <= allowed else '  WRONG'}", flush=True)
    return is_good


def relative_error(got, expected):
    return np.linalg.norm(np.float64(got) - expected) / (np.linalg.norm(np.float64(expected)) or 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=WORKLOADS, metavar="WORKLOAD")
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--timeout", type=float, default=120, metavar="SECONDS", help="for each measurement")
    parser.add_argument("--stand-in", action="store_true")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.workloads) - set(WORKLOADS):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}; choose from {', '.join(WORKLOADS)}")
    if options.child:
        return serve(*options.child, options)
    bandwidth = in_child(copy_bandwidth, "", options)
    tests = [sys.executable, "-m", "pytest", "-m", "not gpu" if options.stand_in else "gpu", "-rs", "tests/cuda"]
    tests_pass = options.no_tests or not subprocess.run(tests, cwd=HERE.parent).returncode
    print("A rehearsal on the CPU: these figures say nothing about a GPU.\n" * options.stand_in, end="")
    print(f"copy bandwidth: {bandwidth:.0f} GB/s")
    print("workload        engine      fwd ms   grad ms   ratio  error")
    races = [race(workload, options) for workload in options.workloads]
    return 0 if tests_pass and all(races) else 1


if __name__ == "__main__":
    try:
        sys.exit(main())
    except adcc.AdccError as failure:
        sys.exit(str(failure))
    except Failed as failure:
        sys.exit(f"The GPU cannot be used: {failure}")
