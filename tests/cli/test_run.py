import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
HEAD = "import taichi as ti\nti.init(default_fp=ti.f64)\n"
SQUARE = """
    x = ti.field(float, 3, needs_grad=True)
    y = ti.field(float, 3, needs_grad=True)

    @ti.kernel
    def square(gain: float):
        for i in x:
            y[i] = gain * x[i] ** 2
"""


def test_script_gets_its_arguments_input_and_status(adcc_cli, write):
    write("s.py", "import sys\nprint(__name__, sys.argv, input())\nsys.exit(7)\n")
    done = adcc_cli("run", "s.py", "--", "--help", "--", "b", input="typed\n")
    assert (done.returncode, done.stdout, done.stderr) == (7, "__main__ ['s.py', '--help', '--', 'b'] typed\n", "")


def test_script_ends_as_it_would_under_python(adcc_cli, write, tmp_path):
    script = """
        import atexit, threading, time
        log = open("log", "w")
        log.write("main ")
        atexit.register(log.write, "exit")
        threading.Thread(target=lambda: (time.sleep(0.1), log.write("thread "))).start()
    """
    assert adcc_cli("run", write("s.py", script)).returncode == 0
    assert (tmp_path / "log").read_text() == "main thread exit"


def test_script_can_use_a_pool_of_processes(adcc_cli, write):
    script = """
        import multiprocessing, time
        def double(n):
            return 2 * n
        context = multiprocessing.get_context("fork")
        context.Process(target=time.sleep, args=(1000,), daemon=True).start()
        print(context.Pool(2).map(double, [1, 2]))
    """
    done = adcc_cli("run", write("s.py", script))
    assert (done.returncode, done.stdout) == (0, "[2, 4]\n")


@pytest.mark.parametrize("method", ["spawn", "forkserver"])
def test_workers_get_adcc_and_the_commands_options(adcc_cli, write, method):
    script = f"""
        import multiprocessing
        import taichi as ti
        def describe():
            ti.init()
            x = ti.field(int, 1)
            @ti.kernel
            def outside(i: int) -> int:
                return x[i]
            return ti.__name__, outside(9)
        if __name__ == "__main__":
            print(*multiprocessing.get_context("{method}").Pool(1).apply(describe))
    """
    done = adcc_cli("run", write("s.py", script), "--bounds", "warn")
    assert done.stdout == "adcc 0\n", done.stderr


def test_taichi_is_adcc_even_where_a_taichi_is_installed(adcc_cli, write, tmp_path):
    write("site/taichi/__init__.py", "raise SystemExit('the other one')\n")
    write("site/taichi/examples/patterns.py", "import taichi as ti\nLOGO = ti.f32\n")
    write("job/helper.py", "import taichi.math as tm\nfrom taichi.types import vector\n")
    script = """
        import adcc, helper, taichi
        from taichi.examples.patterns import LOGO
        print(taichi.kernel is adcc.kernel, helper.tm is adcc.math, helper.vector is adcc.types.vector, LOGO)
    """
    done = adcc_cli("run", write("job/s.py", script), env={"PYTHONPATH": f"{ROOT}{os.pathsep}{tmp_path / 'site'}"})
    assert done.stdout == "True True True f32\n", done.stderr


def test_no_file_affects_the_next(adcc_cli, write):
    write("kernels/a.py", "import builtins, os\nbuiltins.leak = 1\nos.chdir('/')\nos._exit(5)\n")
    write("kernels/b.py", "import os, signal\nos.kill(os.getpid(), signal.SIGKILL)\n")
    write("kernels/c.py", "import time\ntime.sleep(1000)\n")
    write("kernels/d.py", "import builtins, os\nprint(hasattr(builtins, 'leak'), os.path.isdir('kernels'))\n")
    done = adcc_cli("run", "--timeout", 2)
    assert (done.returncode, done.stdout) == (5, "False True\n")
    assert "b.py was ended by signal 9" in done.stderr
    assert "c.py did not finish in 2 seconds" in done.stderr


def test_interrupt_stops_an_endless_kernel_and_the_remaining_files(write, tmp_path):
    endless = """
        n = ti.field(int, ())
        @ti.kernel
        def spin(go: int):
            while go > 0:
                n[None] += 1
        spin(0)
        print("ready", flush=True)
        spin(1)
    """
    write("kernels/a.py", HEAD, endless)
    write("kernels/b.py", "print('next')\n")
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "text": True, "start_new_session": True}
    launcher = "import signal, adcc.cli; signal.signal(2, signal.default_int_handler); adcc.cli.main(['run'])"
    with subprocess.Popen([sys.executable, "-c", launcher], stdout=-1, stderr=-1, **options) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            process.send_signal(signal.SIGINT)
            output, errors = process.communicate(timeout=60)
        finally:
            process.kill()
    assert (process.returncode, output) == (130, "")
    assert "Traceback" not in errors


def test_options_override_init_and_warnings_come_once(adcc_cli, write):
    script = """
        import taichi as ti
        from adcc.runtime.config import settings
        for _ in range(2):
            ti.init(arch=ti.gpu, cpu_max_num_threads=1, bounds="error")
        print(settings.options.threads, settings.options.deterministic, settings.options.bounds)
    """
    write("s.py", script)
    plain = adcc_cli("run", "s.py")
    assert (plain.stdout, plain.stderr.count("s.py:4: warning[no-gpu]")) == ("1 True error\n", 1)
    forced = adcc_cli("run", "s.py", "--arch", "cpu", "--threads", 3, "--no-deterministic", "--bounds", "warn")
    assert (forced.stdout, forced.stderr) == ("3 False warn\n", "")
    assert adcc_cli("run", "s.py", "--quiet").stderr == ""


def test_profile_counts_launches_and_saved_memory_and_changes_no_result(adcc_cli, write):
    script = """
        x = ti.field(float, 1000, needs_grad=True)
        loss = ti.field(float, (), needs_grad=True)
        @ti.kernel
        def step():
            for i in x:
                x[i] = ti.sin(x[i])
        @ti.kernel
        def total():
            for i in x:
                loss[None] += x[i]
        for _ in range(2):
            x.fill(1)
            with ti.ad.Tape(loss):
                for _ in range(5):
                    step()
                total()
        print(x.grad[7])
    """
    gradient, _, _, *rows = adcc_cli("run", write("s.py", HEAD, script), "--profile").stdout.splitlines()
    value, slope = 1.0, 1.0
    for _ in range(5):
        value, slope = np.sin(value), slope * np.cos(value)
    assert float(gradient) == pytest.approx(slope, rel=1e-12)
    step = next(row.split() for row in rows if row.startswith("step"))
    assert (step[1:3], step[-2:]) == (["10", "0"], ["40.0", "kB"])
    write("s.py", HEAD, script.replace("range(5)", "range(50)"))
    rows = adcc_cli("run", "s.py", "--profile", "--memory-limit", "150kB").stdout.splitlines()
    step = next(row.split() for row in rows if row.startswith("step"))
    assert step[1] == "100"
    assert int(step[2]) > 0
    assert float(step[-2]) <= 150


def test_kernel_forward_and_backward(adcc_cli, write, tmp_path):
    write("k.py", HEAD, SQUARE, "if __name__ == '__main__':\n    raise SystemExit(9)\n")
    np.savez(tmp_path / "in.npz", x=[1, 2, 3], gain=9.0)
    options = ["--inputs", "in.npz", "--arg", "gain=0.5", "--seed-grad", "y=[1, 10, 100]", "-o", "new/out.npz"]
    done = adcc_cli("run", "k.py", "--kernel", "square", "--backward", *options)
    assert done.stdout.startswith("k.py: square(gain=0.5) forward and backward\n"), done.stderr
    saved = np.load(tmp_path / "new/out.npz")
    assert saved["y"].tolist() == [0.5, 2, 4.5]
    assert saved["x.grad"].tolist() == [1, 20, 300]
    again = adcc_cli("run", "k.py", "--inputs", "new/out.npz", "-o", "again.npz")
    assert again.stderr == "saved again.npz\n"
    assert np.load(tmp_path / "again.npz")["y"].tolist() == [0.5, 2, 4.5]


def test_backward_through_an_overwrite_and_a_return_value(adcc_cli, write, tmp_path):
    kernel = """
        @ti.kernel
        def cube(file: ti.types.ndarray(ti.f64, 1)) -> float:
            total = 0.0
            for i in file:
                file[i] = file[i] ** 3
                total += 2 * file[i]
            return total
    """
    np.save(tmp_path / "a.npy", np.array([1.0, 2.0], ">f4"))
    options = ["--backward", "--arg", "file=@a.npy", "--seed-grad", "return=10", "-o", "out.npz"]
    done = adcc_cli("run", write("k.py", HEAD, kernel), "--kernel", "cube", *options)
    assert done.returncode == 0, done.stderr
    saved = np.load(tmp_path / "out.npz")
    assert (saved["file"].tolist(), saved["return"]) == ([1, 8], 18)
    assert saved["file.grad"].tolist() == [21 * 3, 21 * 12]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--kernel", "sqare"], "did you mean `square`?"),
        (["--arg", "gian=1"], "did you mean `gain`?"),
        (["--arg", "x=[1, 2]"], "`x` has the shape (3,), but was given the shape (2,)"),
        (["--backward", "--seed-grad", "x=1"], "its outputs with a gradient are y"),
        (["--seed-grad", "y=1"], "add `--backward`"),
        (["-o", "k.py/out.npz"], "cannot write k.py/out.npz: k.py is not a folder"),
    ],
)
def test_bad_requests(adcc_cli, write, options, expected):
    write("k.py", HEAD, SQUARE)
    done = adcc_cli("run", "k.py", *options)
    assert (done.returncode, done.stdout) == (2, "")
    assert expected in done.stderr
    assert "Traceback" not in done.stderr


def test_the_examples_run_with_no_path(adcc_cli):
    done = adcc_cli("run", "--quiet", cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    assert float(done.stdout.partition("attempt 30: squared miss")[2].split()[0]) < 1e-6
