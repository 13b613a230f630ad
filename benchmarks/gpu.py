#!/usr/bin/env python3
"""On a machine with an NVIDIA GPU: the `gpu` tests, the device's copy bandwidth, and each workload beside JAX.

    python benchmarks/gpu.py [WORKLOAD ...] [--scale 10] [--deterministic] [--no-tests]
    python benchmarks/gpu.py [WORKLOAD ...] --compile DIR

`--compile` needs no GPU. It writes each workload's CUDA source, builds it for sm_80 and sm_90, and lists what spills.
"""

import argparse
import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

import adcc as ti
from adcc.emit.cuda.module import emit_cuda, source_file
from adcc.lang import registry
from adcc.runtime.backend import backend_for
from adcc.runtime.cuda import compiler, nvrtc
from adcc.runtime.pipeline import Variant

HERE = Path(__file__).resolve().parent


def load(folder, workload):
    spec = importlib.util.spec_from_file_location(f"{folder}_{workload}", HERE / folder / f"{workload}.py")
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def build(workload, arch, options):
    module = load("programs", workload)
    ti.init(arch, default_fp=getattr(ti, module.DTYPE), deterministic=options.deterministic)
    return module.build(options.scale)


def milliseconds(call):
    """The fastest of at least five runs, after one that compiles. Each waits for the device."""
    times = []
    while len(times) < 6 or sum(times[1:]) < 1:
        begin = time.perf_counter()
        call()
        ti.sync()
        times.append(time.perf_counter() - begin)
    return 1e3 * min(times[1:])


def copy_bandwidth():
    """In GB/s, counting what is read and what is written."""
    ti.init(ti.cuda)
    device = backend_for("cuda").device
    size = min(device.driver.free_bytes() // 8, 1 << 30)
    source, destination = (device.zeros(np.dtype("u1"), (size,), (1,)) for _ in range(2))
    return 2 * size / 1e6 / milliseconds(lambda: device.copy(destination.address, source.address, size))


def jax_on_gpu():
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    return importlib.util.find_spec("jax") and importlib.import_module("jax").default_backend() == "gpu"


def race(workload, options, with_jax):
    """Errors are against adcc's own results on the CPU."""
    on_cpu = build(workload, ti.cpu, options)
    on_cpu.gradient()
    expected = {name: np.float64(value) for name, value in on_cpu.result().items()}
    engines = {"adcc": build(workload, ti.cuda, options)}
    if with_jax and (HERE / "jax_twins" / f"{workload}.py").exists():
        engines["jax"] = load("jax_twins", workload).build(options.scale)
    for engine, work in engines.items():
        forward, gradient = milliseconds(work.forward), milliseconds(work.gradient)
        got = work.result()
        error = max(np.linalg.norm(got[name] - value) / np.linalg.norm(value) for name, value in expected.items())
        print(f"{workload:16}{engine:8}{forward:10.2f}{gradient:10.2f}  {error:.0e}", flush=True)


def compile_only(workload, options):
    programs = []
    registry.compile_observers[:] = [lambda kernel, args, program: programs.append(program)]
    build(workload, ti.cpu, options).gradient()
    modules = [
        emit_cuda(compiler.offloaded(pipeline, Variant(direction)), f"{pipeline.parsed.name}{number}_{direction}")
        for number, pipeline in enumerate(compiler.pipeline_for_cuda(program.pipeline) for program in programs)
        for direction in ("forward", "adjoint")
    ]
    text = source_file(modules)
    options.compile.mkdir(parents=True, exist_ok=True)
    (options.compile / f"{workload}.cu").write_text(text)
    for sm in (80, 90):
        usage = nvrtc.compile_source(text, sm).usage
        spills = ", ".join(f"{name} {used.spill_stores} B" for name, used in usage.items() if used.spill_stores)
        registers, stack = (max(getattr(used, key) for used in usage.values()) for key in ("registers", "stack"))
        print(f"{workload:16}sm_{sm}{len(usage):11}{registers:11}{stack:9}  {spills or 'none'}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("workloads", nargs="*", default=sorted(path.stem for path in HERE.glob("programs/*.py")))
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--no-tests", action="store_true")
    parser.add_argument("--compile", type=Path, metavar="DIR")
    options = parser.parse_args()
    sys.modules["taichi"] = ti
    if options.compile:
        print("workload        target functions  registers  stack B  spills")
        for workload in options.workloads:
            compile_only(workload, options)
        return 0
    backend_for("cuda")
    tests = [sys.executable, "-m", "pytest", "-m", "gpu", "-rs", "tests/cuda"]
    status = 0 if options.no_tests else subprocess.run(tests, cwd=HERE.parent, check=False).returncode
    with_jax = jax_on_gpu()
    print(f"copy bandwidth: {copy_bandwidth():.0f} GB/s" + "; JAX is left out, as it has no GPU" * (not with_jax))
    print("workload        engine      fwd ms   grad ms  error")
    for workload in options.workloads:
        race(workload, options, with_jax)
    return status


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ti.AdccError as failure:
        sys.exit(str(failure))
