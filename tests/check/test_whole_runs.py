"""Whole scripts and test suites: `gradcheck` on other gradients than a tape's, `run --sanitize`, and pytest."""

import importlib.util
import json
import subprocess
import sys

import pytest

HEAD = """
    import numpy as np
    import taichi as ti

    ti.init(default_fp=ti.f64)
    x, y = (ti.field(float, 4, needs_grad=True) for _ in range(2))
    loss = ti.field(float, (), needs_grad=True)
    x.from_numpy(np.array([0.0, 1.0, 2.0, 3.0]))

    @ti.kernel
    def cubes():
        for i in x:
            loss[None] += x[i] ** 3

    @ti.kernel
    def roots(shift: float):
        for i in x:
            y[i] = ti.sqrt(x[i] * x[i] - shift)
            loss[None] += y[i]

    @ti.kernel
    def slide(by: int):
        for i in range(2):
            x[i + by] = x[i] + 1

"""
ROOT_LINE, SLIDE_LINE = 17, 23
TAPE = "with ti.ad.Tape(loss):\n    {}\n"


@pytest.fixture
def findings(write, adcc_cli):
    def run(*parts, flags=("run", "--sanitize")):
        write("a.py", HEAD, *parts)
        done = adcc_cli(*flags, "a.py", "--format", "json")
        assert "Traceback" not in done.stderr, done.stderr
        checks = json.loads(done.stdout)["checks"]
        return done, checks, [(f["level"], f["kind"], f["line"]) for check in checks for f in check["findings"]]

    return run


def test_sanitizing_changes_nothing_and_sees_a_late_race(findings, adcc_cli):
    done, _, found = findings(
        TAPE.format("cubes()"), "for k in range(100):\n    slide(2 - (k == 77))\nprint(x, x.grad)"
    )
    assert (done.returncode, found) == (1, [("error", "race", SLIDE_LINE)])
    assert done.stderr == adcc_cli("run", "a.py").stdout
    assert adcc_cli("run", "a.py", "--sanitize", "--ignore", "race").returncode == 0


@pytest.mark.parametrize(
    "work", ["roots(0.5)\nroots(2.0)", TAPE.format("roots(0.0)"), "roots(0.0)\nloss.grad[None] = 1\nroots.grad(0.0)"]
)
def test_the_first_nan(findings, work):
    done, _, found = findings(work + "\nprint('ended')")
    assert (done.returncode, found, done.stderr) == (1, [("error", "non-finite", ROOT_LINE)], "ended\n")


@pytest.mark.parametrize("flags", [("run", "--sanitize"), ("gradcheck",)])
@pytest.mark.parametrize("bounds", ["error", "warn"])
def test_a_bad_index_off_a_tape(findings, flags, bounds):
    done, _, found = findings("slide(3)\n", TAPE.format("cubes()"), flags=(*flags, "--bounds", bounds))
    assert (done.returncode, found) == (1, [("error", "out-of-bounds", SLIDE_LINE)])


def test_an_endless_training_loop_by_hand_is_stopped(findings):
    loop = "while True:\n    cubes()\n    loss.grad[None] = 1\n    cubes.grad()\n    x.grad.fill(0)\n"
    for tapes in (1, 3):
        done, checks, _ = findings(loop, flags=("gradcheck", "--strict", "--tapes", tapes))
        assert done.returncode == 0 and [check["target"] for check in checks] == ["chain at line 28"] * tapes


@pytest.mark.parametrize("keeps_graph", [False, True])
def test_an_endless_loop_under_pytorch_is_stopped(findings, keeps_graph):
    pytest.importorskip("torch")
    loop = f"""
        import torch
        class Cubes(torch.autograd.Function):
            @staticmethod
            def forward(ctx, given):
                x.from_torch(given)
                loss[None] = 0
                cubes()
                return loss.to_torch()
            @staticmethod
            def backward(ctx, slope):
                return 3 * x.to_torch() ** 2 * slope
        while True:
            Cubes.apply(torch.arange(4.0).double().requires_grad_()).backward(retain_graph={keeps_graph})
    """
    done, (check,), _ = findings(loop, flags=("gradcheck", "--strict"))
    assert done.returncode == 0 and check["target"].startswith("function Cubes")


def test_an_endless_loop_under_jax_is_stopped(findings):
    pytest.importorskip("jax")
    loop = """
        import jax
        jax.config.update("jax_enable_x64", True)
        slope = jax.jit(jax.grad(ti.to_jax(cubes, [x], [loss])))
        while True:
            slope(jax.numpy.arange(4.0)).block_until_ready()
    """
    done, (check,), _ = findings(loop, flags=("gradcheck", "--strict"))
    assert done.returncode == 0 and check["target"].startswith("the bridged cubes")


def test_a_kernel_on_numpy_arrays(write, adcc_cli):
    source = """
        import numpy as np
        import taichi as ti

        @ti.kernel
        def gather(data: ti.types.ndarray(ti.math.vec2), where: ti.types.ndarray(), out: ti.types.ndarray()):
            for k in out:
                out[k] = data[where[k]].norm()

        gather(np.ones((5, 4), np.float32)[:, ::2], np.array([0, 3, 3, 1], np.int32), np.zeros(4, np.float32))
    """
    done = adcc_cli("gradcheck", write("a.py", source), "--format", "json", "--strict")
    assert done.returncode == 0 and json.loads(done.stdout)["checks"][0]["inputs"][0]["entries"] == 10


def test_generators_follow_the_seed(findings):
    torch = "import torch\nprint(torch.rand(1))\n" if importlib.util.find_spec("torch") else ""
    draws = "import random\nprint(random.random(), np.random.rand(), np.random.default_rng().random())\n" + torch
    first, again, other = (
        findings(draws, TAPE.format("cubes()"), flags=("gradcheck", "--seed", seed))[0].stderr.split()
        for seed in (1, 1, 2)
    )
    assert first == again and not set(first) & set(other)


def test_a_time_out_keeps_what_was_found(findings):
    big = "slide(1)\nx = ti.field(float, 1_000_000, needs_grad=True)\nx.fill(1)\n"
    done, (partial, _), found = findings(big, TAPE.format("cubes()"), flags=("gradcheck", "--full", "--timeout", "6"))
    assert done.returncode == 2 and found == [("error", "race", SLIDE_LINE), ("error", "timeout", None)]
    assert partial["status"] == "fail" and partial["notes"][-1].startswith("it was stopped at this stage")


def test_under_pytest(write, tmp_path):
    tests = """
        def test_sound():
            assert ti.__name__ == "adcc"
            with ti.ad.Tape(loss):
                cubes()
            assert x.grad[2] == 12

        def test_wrong():
            layer = ti.ad.grad_replaced(lambda: cubes())
            ti.ad.grad_for(layer)(lambda: None)
            with ti.ad.Tape(loss):
                layer()

        @__import__("pytest").mark.adcc_no_gradcheck
        def test_exempt():
            test_wrong()
    """
    write("test_a.py", HEAD, tests)
    write("conftest.py", "import taichi")

    def run(*flags):
        return subprocess.run(
            [sys.executable, "-m", "pytest", "-q", *flags], cwd=tmp_path, capture_output=True, text=True
        )

    assert "3 passed" in run("--adcc").stdout
    checked = run("--adcc-gradcheck").stdout
    assert "1 failed, 2 passed" in checked and "error[wrong-gradient]" in checked and "::test_wrong" in checked
    assert run("--adcc-gradcheck", "--adcc-ignore", "wrong-gradient").returncode == 0


def test_pytorchs_own_failures_are_the_scripts(findings):
    pytest.importorskip("torch")
    rounded = "bridged = ti.to_torch(cubes, [x], [loss])\nshaky = lambda v: bridged(v).float().double()\n"
    check = "torch.autograd.gradcheck(shaky, torch.rand(4).double().requires_grad_())"
    done, _, found = findings("import torch\n", rounded, check, flags=("gradcheck",))
    assert (done.returncode, [kind for _, kind, _ in found]) == (0, ["ill-conditioned"])
    done, _, found = findings("import torch\ntorch.ones(()).backward()", flags=("gradcheck",))
    assert (done.returncode, [kind for _, kind, _ in found]) == (2, ["python"])
