import json
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest

from adcc.ir.diagnostics import KernelError
from adcc.runtime.cuda import driver

ROOT = Path(__file__).parent.parent.parent
PROGRAM = """
import numpy as np
import adcc as ti

ti.init(default_fp=ti.f64)
x, y, loss = (ti.field(float, shape, needs_grad=True) for shape in (400, 300, ()))
at = ti.field(int, 400)

@ti.kernel
def spread():
    for i in x:
        weight = ti.sin(x[i])
        y[at[i]] += weight

@ti.kernel
def measure():
    for i in y:
        loss[None] += y[i] ** 2

if __name__ == "__main__":
    x.from_numpy(np.linspace(0.1, 0.9, 400))
    at.from_numpy(np.arange(400) % 3)
    with ti.ad.Tape(loss):
        spread()
        measure()
"""


@pytest.fixture
def with_stand_in(needs_gxx, tmp_path):
    def run(*args, prelude="pass"):
        start = f"from tests.cuda_host import *; from adcc.cli import main; install(); {prelude}; main()"
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        command = [sys.executable, "-c", start, *args]
        return subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, check=False)

    return run


def test_the_examples_compile_without_spills(needs_nvrtc, adcc_cli, tmp_path):
    done = adcc_cli("compile", ROOT / "kernels", "--arch", "cuda", "--sm", "sm_90", "-o", "out")
    assert done.returncode == 0, done.stderr
    assert "registers" in done.stderr
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert (manifest["arch"], manifest["target"]["sm"]) == ("cuda", 90)
    for file in manifest["files"]:
        assert (tmp_path / "out" / file["outputs"]["cubin"]).read_bytes().startswith(b"\x7fELF")
        ptx = (tmp_path / "out" / file["outputs"]["ptx"]).read_text()
        stages = [
            stage for kernel in file["kernels"] for key in ("forward", "adjoint") for stage in kernel[key]["stages"]
        ]
        for function in (function for stage in stages for function in stage):
            assert f".entry {function['symbol']}(" in ptx
            assert (function["registers"] > 0, function["spill_stores"]) == (True, 0)


def test_nvcc_accepts_the_source(adcc_cli, write, tmp_path):
    if not shutil.which("nvcc"):
        pytest.skip("nvcc is not installed")
    write("p.py", PROGRAM)
    options = ["--deterministic", "--bounds", "warn", "--emit", "cu"]
    assert adcc_cli("compile", "p.py", "--arch", "cuda", *options, "-o", ".").returncode == 0
    command = ["nvcc", "-cubin", "-arch=sm_80", "--fmad=false", "p.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert (done.returncode, done.stderr) == (0, "")


def test_without_nvrtc_the_source_is_still_written(adcc_cli, write, tmp_path):
    write("p.py", PROGRAM)
    write("hidden/sitecustomize.py", "import sys; sys.modules['cuda'] = sys.modules['cuda.bindings'] = None")
    env = {"PYTHONPATH": f"{tmp_path / 'hidden'}{os.pathsep}{ROOT}"}
    done = adcc_cli("compile", "p.py", "--arch", "cuda", "-o", "out", env=env)
    assert (done.returncode, done.stdout.split()) == (0, ["out/p.cu", "out/p.h", "out/manifest.json"])
    assert "pip install '.[cuda]'" in done.stderr
    refused = adcc_cli("dump-ir", "p.py", "--stage", "ptx", env=env)
    assert (refused.returncode, refused.stderr.count("pip install '.[cuda]'")) == (2, 1)


def test_dumps(needs_nvrtc, adcc_cli, write):
    write("p.py", PROGRAM)
    text = adcc_cli("dump-ir", "p.py", "--arch", "cuda", "--stage", "all", "-k", "spread").stdout
    for expected in ("atomics are used", '#line 10 "p.py"', "const f64 weight = sin(x[i]);", ".target sm_80"):
        assert expected in text
    fixed = adcc_cli("dump-ir", "p.py", "--stage", "cuda", "--deterministic").stdout
    assert "y_sums[" in fixed
    old = adcc_cli("dump-ir", "p.py", "--stage", "ptx", "--sm", "20")
    assert (old.returncode, old.stderr.count("cannot compile for sm_20")) == (2, 1)


@pytest.mark.parametrize("command", ["run", "gradcheck"])
def test_asking_for_a_gpu_that_is_not_there(without_a_gpu, adcc_cli, write, command):
    done = adcc_cli(command, write("p.py", PROGRAM), "--arch", "cuda")
    assert done.returncode == 2
    assert "error[no-gpu]" in done.stderr
    assert "Traceback" not in done.stderr


def test_run_one_kernel(with_stand_in, write):
    write("k.py", "import adcc as ti\n@ti.kernel\ndef f(a: ti.types.ndarray(float, 1)) -> float:\n return a[0] * a[1]")
    options = ["run", "k.py", "--kernel", "f", "--arg", "a=[2.0, 3.0]", "--backward", "--seed-grad", "return=2"]
    cpu, device = (with_stand_in(*options, "--arch", arch) for arch in ("cpu", "cuda"))
    assert (device.returncode, device.stdout) == (0, cpu.stdout), device.stderr
    assert "a.grad" in device.stdout


@pytest.mark.parametrize("how", [["run", "p.py", "--arch", "cuda"], []])
def test_an_error_in_the_last_launch_is_not_lost(with_stand_in, write, how):
    write("p.py", PROGRAM.replace("ti.init(", "ti.init(ti.gpu, "), "at.fill(300)\nspread()")
    done = with_stand_in(*how, prelude="pass" if how else "import runpy; runpy.run_path('p.py'); exit()")
    assert done.returncode in (1, 2)
    assert "index 300 is out of bounds" in done.stderr


def test_gradcheck_compares_the_device_with_the_cpu(with_stand_in, write):
    write("p.py", PROGRAM)

    def check(*options, prelude="pass"):
        done = with_stand_in("gradcheck", "p.py", "--arch", "cuda", "--format", "json", *options, prelude=prelude)
        return json.loads(done.stdout)["checks"][0]

    sound = check("--deterministic")
    assert (sound["status"], sound["notes"][-1]) == ("pass", "no float atomics on the GPU")
    broken = check(prelude="host_driver().edit = lambda text: text.replace('cos(', '1.000001 * cos(')")
    assert [found["kind"] for found in broken["findings"]] == ["wrong-gradient"]
    assert "`x.grad` differs between the GPU and the CPU" in broken["findings"][0]["message"]
    assert broken["notes"][-1] == "on the GPU, float atomics are used at p.py:12"


def test_cupy_takes_our_calls_as_far_as_the_missing_driver(without_a_gpu):
    """Its bindings check names, counts and types of arguments before they reach CUDA."""
    cuda = pytest.importorskip("cupy").cuda
    layer = object.__new__(driver.Driver)
    layer._cuda, layer._runtime, layer._pool, layer.device = cuda, Mock(wraps=cuda.runtime), cuda.MemoryPool(), 0
    layer._failures, layer._runtime.getDevice = cuda.runtime.CUDARuntimeError, lambda: 0
    for name in ("memcpyHostToDevice", "memcpyDeviceToHost"):
        setattr(layer._runtime, name, getattr(cuda.runtime, name))
    calls = {"allocate": (8,), "free_bytes": (), "mark": (0,), "synchronise": (0,), "device_of": (8,)}
    for name, arguments in (calls | dict.fromkeys(("upload", "download"), (8, 16, 8, 0))).items():
        with pytest.raises(KernelError, match="the GPU failed"):
            getattr(layer, name)(*arguments)
