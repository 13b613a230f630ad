import ctypes
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.cuda_host import exported

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.skipif(not shutil.which("g++"), reason="needs gcc and g++")

IN_A_THREAD = "__import__('concurrent.futures').futures.ThreadPoolExecutor().submit"

# The custom gradient is twice the true one, and `state` declares none.
AWKWARD = """
    import sys
    import numpy as np
    import adcc as ti
    ti.init(default_fp=ti.f64)
    N, STEPS = 300, int(sys.argv[1]) if sys.argv[1:] else 12
    x, push, out = (ti.field(float, N, needs_grad=True) for _ in range(3))
    gain, loss = ti.ndarray(float, 2, needs_grad=True), ti.field(float, (), needs_grad=True)
    state, link = ti.field(float, (2, N)), ti.field(int, N)

    @ti.kernel
    def start():
        for i in x:
            state[0, i], push[i] = x[i], 0

    @ti.kernel
    def step(now: int, time: float, gain: ti.types.ndarray(), table: ti.types.ndarray()):
        for i in x:
            wave = ti.sin(state[now, link[i]] + time) * table[i % 3]
            state[1 - now, i] = gain[now] * state[now, i] + wave + push[i]

    @ti.kernel
    def square():
        for i in x:
            out[i] = x[i] ** 2

    @ti.kernel
    def square_back():
        for i in x:
            x.grad[i] += 4 * x[i] * out.grad[i]
            out.grad[i] = 0

    @ti.ad.grad_replaced
    def penalty():
        square()

    @ti.ad.grad_for(penalty)
    def penalty_back():
        square_back()

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += state[STEPS % 2, i] ** 2 + out[i]

    x.from_numpy(np.linspace(0, 1, N))
    gain.from_numpy(np.array([0.5, 0.6]))
    link.from_numpy(np.arange(N) * 7 % N)
    with ti.ad.Tape(loss):
        start()
        push[3] = 0.25
        for k in range(STEPS):
            step(k % 2, 0.1 * (k % 5), gain, np.array([0.1, 0.2, 0.3]))
        penalty()
        measure()
"""


def awkward_loss(x, gain, link, steps=12, penalty=1):
    state, push = x, 0.25 * (np.arange(300) == 3)
    for k in range(steps):
        state = gain[k % 2] * state + np.sin(state[link] + 0.1 * (k % 5)) * np.tile([0.1, 0.2, 0.3], 100) + push
    return (state**2).sum() + penalty * (x**2).sum()


def run_example(folder, arch):
    if arch == "cuda":
        done = exported.run(folder.glob("*.cu"), capture_output=True, text=True)
    else:
        flags = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror"]
        subprocess.run(["gcc", *flags, "example.c", *folder.glob("*.o"), "-lm"], cwd=folder, check=True)
        done = subprocess.run([folder / "a.out"], capture_output=True, text=True, check=False)
    return done


def printed(done):
    assert done.returncode == 0, done.stderr
    return {name: float(number) for name, number in (line.split(": ") for line in done.stdout.splitlines())}


def from_python(path, *args):
    command = [sys.executable, Path(__file__).with_name("first_tape.py"), path, *args]
    return json.loads(subprocess.run(command, capture_output=True, text=True, check=True).stdout)


@pytest.fixture
def export(adcc_cli, tmp_path):
    def run(path, arch, *options):
        kinds = "cu,h" if arch == "cuda" else "o,h,so"
        done = adcc_cli("compile", path, "--tape", "--arch", arch, "-o", arch, "--emit", kinds, *options)
        assert (done.returncode, done.stderr) == (0, "")
        return tmp_path / arch

    return run


@pytest.mark.parametrize(("name", "source"), [("jacobi", "source"), ("smoke", "gust"), ("soft_body", "throw")])
def test_the_examples_print_what_python_gets(export, name, source):
    expected = from_python(path := ROOT / f"kernels/{name}.py")
    for arch in ("cpu", "cuda"):
        got = printed(run_example(export(path, arch), arch))
        assert {"loss", f"norm of {source}.grad"} <= got.keys()
        assert got == pytest.approx({key: expected[key] for key in got}, rel=1e-12)


@pytest.mark.parametrize("options", [[], ["--memory-limit", "100KB"]])
def test_another_input_gets_its_own_gradient(export, write, options):
    folder = export(write("sim.py", AWKWARD), "cpu", *options, "--", "60")
    (file,) = json.loads((folder / "manifest.json").read_text())["files"]
    assert sorted(file["tape"]["inputs"]) == ["gain", "push", "x"]
    assert "x_grad" not in file["tape"]["forward"]["fields"]
    assert file["tape"]["forward"]["workspace_bytes"] < 100
    assert (file["tape"]["gradient"]["workspace_bytes"] <= 100 << 10) == bool(options)
    memory = {
        member: np.full(field["size"], 7, field["dtype"].replace("f", "float").replace("i", "int"))
        for field in file["fields"]
        for member in field["members"].values()
    }
    rng = np.random.default_rng(0)
    x, gain, link = rng.random(300), rng.random(2), rng.integers(0, 300, 300)
    memory["x"][:], memory["gain"][:], memory["link"][:] = x, gain, link
    fields = (ctypes.c_void_p * len(memory))(*(memory[member].ctypes.data for member in file["struct"]["members"]))
    library = ctypes.CDLL(str(folder / "sim.so"))
    for role in ("forward", "gradient", "gradient"):
        workspace = ctypes.create_string_buffer(b"\xff" * file["tape"][role]["workspace_bytes"])
        assert library[f"sim_{role}"](fields, workspace) == 0
        np.testing.assert_allclose(memory["loss"], awkward_loss(x, gain, link, 60), rtol=1e-12)
    slopes = [awkward_loss(x + 1e-30j * unit, gain, link, 60, penalty=2).imag * 1e30 for unit in np.eye(300)]
    np.testing.assert_allclose(memory["x_grad"], slopes, rtol=1e-10)
    slopes = [awkward_loss(x, gain + 1e-30j * unit, link, 60).imag * 1e30 for unit in np.eye(2)]
    np.testing.assert_allclose(memory["gain_grad"], slopes, rtol=1e-10)
    memory["link"][5] = 300
    assert library.sim_gradient(fields, workspace) == 1
    assert b"out-of-bounds" in ctypes.c_char_p.in_dll(library, "adcc_last_report").value


def test_a_sparse_field_carries_over_to_the_next_call(export, write):
    script = """
        import adcc as ti
        ti.init(default_fp=ti.f64)
        x, loss = (ti.field(float, (), needs_grad=True) for _ in range(2))
        ti.FieldsBuilder().pointer(ti.i, 8).bitmasked(ti.i, 4).place(grid := ti.field(float))

        @ti.kernel
        def measure():
            grid[int(x[None])] += x[None]
            for i in grid:
                loss[None] += grid[i] ** 2

        with ti.ad.Tape(loss):
            measure()
    """
    folder = export(write("sim.py", script), "cpu")
    (file,) = json.loads((folder / "manifest.json").read_text())["files"]
    memory = {member: np.zeros(field["size"]) for field in file["fields"] for member in field["members"].values()}
    fields = (ctypes.c_void_p * len(memory))(*(memory[member].ctypes.data for member in file["struct"]["members"]))
    for memory["x"][0] in (3, 20, 3):
        workspace = ctypes.create_string_buffer(file["tape"]["gradient"]["workspace_bytes"])
        assert ctypes.CDLL(str(folder / "sim.so")).sim_gradient(fields, workspace) == 0
    assert (memory["loss"][0], memory["x_grad"][0]) == (6**2 + 20**2, 12)


def test_checkpoints_and_custom_gradients_on_cuda(export, write):
    path = write("sim.py", AWKWARD)
    folder, expected = export(path, "cuda", "--memory-limit", "100KB", "--", "60"), from_python(path, "60")
    got = printed(run_example(folder, "cuda"))
    assert got == pytest.approx({key: expected[key] for key in got}, rel=1e-11)
    assert len(got) == 4
    if shutil.which("nvcc"):
        command = ["nvcc", "--fmad=false", "example.cu", "sim.cu"]
        built = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        assert (built.returncode, built.stderr) == (0, "")


def test_size_does_not_grow_with_the_steps(export, write):
    path = write("sim.py", AWKWARD)
    sizes = [(export(path, "cpu", "--", steps) / "sim.o").stat().st_size for steps in ("100", "3000")]
    assert sizes[1] < sizes[0] + 200


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("push[3] = 0.25", "push[3] = x[0]", "Python reads"),
        ("push[3] = 0.25", "for _ in range(link[1]): start()", "Python reads"),
        ("push[3] = 0.25", "with __import__('contextlib').suppress(Exception): x.to_numpy()", "Python reads"),
        ("        square_back()", "        x.grad[0] += 1", "Python reads"),
    ],
)
def test_what_depends_on_python_is_refused_at_its_line(adcc_cli, write, tmp_path, old, new, message):
    path = write("sim.py", AWKWARD.replace(old, new))
    line = next(k for k, text in enumerate(path.read_text().splitlines(), 1) if text.strip() == new.strip())
    done = adcc_cli("compile", path, "--tape")
    assert (done.returncode, (tmp_path / "build").exists()) == (2, False)
    assert f"sim.py:{line}: error[not-exportable]: {message}" in done.stderr


@pytest.mark.parametrize(
    ("old", "new", "options", "message"),
    [
        ("+ wave + push[i]", "+ wave\n            table[0] += 0", [], "`table` is an array of Python's"),
        ("push[3] = 0.25", f"{IN_A_THREAD}(link.fill, 0).result()", [], "another thread uses fields"),
        ("with ti.ad.Tape(loss):", "if True:", [], "without finishing a tape"),
        ("", "", ["--kernel", "step"], "leave out --kernel"),
    ],
)
def test_other_refusals(adcc_cli, write, old, new, options, message):
    done = adcc_cli("compile", write("sim.py", AWKWARD.replace(old, new)), "--tape", *options)
    assert (done.returncode, message in done.stderr, "Traceback" in done.stderr) == (2, True, False)


REPLACED = """
    import adcc as ti
    x, y = (ti.field(float, 4, needs_grad=True) for _ in range(2))

    def make():
        @ti.kernel
        def move():
            for i in x:
                y[i] = x[i] ** 2
        return move

    @ti.ad.grad_replaced
    @ti.kernel
    def direct():
        y[0] = x[0] ** 2

    @ti.data_oriented
    class Solver:
        @ti.kernel
        def sweep(self):
            y[1] = x[1] ** 2

        def iterate(self):
            self.sweep()

        @ti.ad.grad_replaced
        def solve(self):
            self.iterate()
            reused()

        @ti.ad.grad_for(solve)
        def solve_back(self):
            reused.grad()

    @ti.kernel
    def reused():
        y[2] = x[2] ** 2

    plain, solver = make(), Solver()
"""


@pytest.mark.parametrize("arch", ["cpu", "cuda"])
def test_a_derived_adjoint_never_stands_in_for_a_custom_one(adcc_cli, write, tmp_path, arch):
    done = adcc_cli("compile", write("p.py", REPLACED), "--arch", arch, "--emit", "h", "-o", ".")
    assert (done.returncode, done.stderr.count("warning[custom-gradient]"), "--tape" in done.stderr) == (0, 2, True)
    kernels = json.loads((tmp_path / "manifest.json").read_text())["files"][0]["kernels"]
    has_adjoint = {kernel["name"]: kernel["adjoint"] is not None for kernel in kernels}
    assert has_adjoint == {"direct": False, "solver.sweep": False, "reused": True, "plain": True}
    assert (tmp_path / "p.h").read_text().count("_grad(") == 2


def test_a_library_needs_a_linker(adcc_cli, write, tmp_path):
    done = adcc_cli("compile", write("p.py", REPLACED), "--emit", "so", env={"PATH": str(tmp_path)})
    assert (done.returncode, "error[no-linker]" in done.stderr) == (2, True)
