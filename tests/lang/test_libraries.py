"""What code bases that are built on Taichi do besides launching kernels."""

import copy
import gc
import os
import pickle
import pty
import subprocess
import sys
import warnings
import weakref

import numpy as np
import pytest

import adcc as ti
from adcc.ir.diagnostics import AdccError
from tests.conftest import ROOT
from tests.support import close, complex_step, field, noise


@ti.dataclass
class Elastic:
    stiffness: float

    @ti.func
    def stress(self, strain):
        return self.stiffness * strain


@ti.dataclass
class Plastic(Elastic):
    limit: float


@ti.data_oriented
class Bar:
    def __init__(self):
        self.materials, self.energy = Plastic.field(shape=2, needs_grad=True), field(0.0)
        self.strain = ti.ndarray(float, 2, needs_grad=True)

    @ti.kernel
    def measure(self):
        for i in self.strain:
            self.energy[None] += ti.min(self.materials[i].stress(self.strain[i]), self.materials[i].limit)

    def gradient(self):
        with ti.ad.Tape(self.energy):
            self.measure()
        return self.materials.stiffness.grad.to_numpy().tolist()


@ti.kernel
def square(x: ti.types.ndarray()):
    for i in x:
        x[i] *= x[i]


def through_pickle(thing):
    return pickle.loads(pickle.dumps(thing))


@pytest.mark.parametrize("clone", [copy.deepcopy, through_pickle])
def test_a_copied_solver_has_its_own_state(clone):
    ti.init(default_fp=ti.f64)
    bar = Bar()
    bar.materials[0] = bar.materials[1] = Plastic(2, 3)
    bar.strain.from_numpy(np.array([1.0, 2.0]))
    assert bar.gradient() == [1, 0]
    twin = clone(bar)
    twin.strain[1] = 0.5
    assert (twin.gradient(), bar.gradient()) == ([1, 0.5], [1, 0])
    assert clone(square) is square


@pytest.mark.parametrize("clone", [copy.deepcopy, through_pickle])
def test_a_copied_bridge(clone):
    torch = pytest.importorskip("torch")
    x = torch.tensor([3.0], requires_grad=True)
    clone(ti.to_torch(square, outputs=["x"]))(x).backward()
    assert x.grad == 6


def test_argpacks_and_arrays_of_structs():
    pack = ti.types.argpack(materials=ti.types.ndarray(Plastic, 1), gain=float)

    @ti.kernel
    def harden(given: pack):
        for i in given.materials:
            given.materials[i].limit = given.materials[i].stress(given.gain)

    materials = ti.ndarray(Plastic, 3)
    materials[1] = Plastic(2, 0)
    harden(pack(materials, gain=4))
    assert [materials[i].limit for i in range(3)] == [0, 8, 0]


def test_dlpack_shares_an_ndarray():
    view = np.from_dlpack(x := ti.ndarray(float, 2))
    view[:] = 2, 3
    square(x)
    assert view.tolist() == [4, 9]


def test_recursion_and_lambdas_have_gradients():
    ti.init(default_fp=ti.f64)
    x, loss = field(noise(4)), field(0.0)

    @ti.real_func
    def tree(depth: int, v: float) -> float:
        if depth <= 0:
            return ti.sin(v)
        total = v
        for k in range(1, 3):
            total *= tree(depth - k, v + total)
        return total

    def twin(depth, v):
        total = v
        for k in range(1, 3) if depth > 0 else ():
            total = total * twin(depth - k, v + total)
        return total if depth > 0 else np.sin(v)

    @ti.func
    def twice(f: ti.template(), v):
        return f(f(v))

    @ti.kernel
    def measure(depth: int):
        for i in x:
            loss[None] += tree(i + depth, twice(lambda v: v * x[i], 2.0))  # noqa: B023

    with ti.ad.Tape(loss):
        measure(1)
    close(x.grad, complex_step(lambda u: sum(twin(i + 1, 2 * u[i] ** 2) for i in range(4)), noise(4)))
    with pytest.raises(AdccError, match="4,096 calls deep"):
        measure(5000)


def test_functions_that_call_each_other():
    @ti.real_func
    def up(n: int) -> int:
        return 0 if n == 0 else 1 + down(n - 1)

    @ti.real_func
    def down(n: int) -> int:
        return 0 if n == 0 else 10 + up(n - 1)

    @ti.kernel
    def both(n: int) -> tuple[int, int]:
        return up(n), down(n)

    assert both(5) == (23, 32)


def test_a_kernel_typed_at_the_prompt(tmp_path):
    pytest.importorskip("readline")
    typed = "import adcc as ti\n@ti.kernel\ndef double(x: int) -> int:\n return 2 * x\n\nprint(double(617))\nexit()\n"
    leader, follower = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), follower)
    environment = os.environ | {"HOME": str(tmp_path), "TERM": "dumb"}
    with subprocess.Popen([sys.executable, "-q"], cwd=ROOT, env=environment, **streams), open(leader, "r+b", 0) as tty:
        os.close(follower)
        for line in typed.splitlines(keepends=True):
            shown = b""
            while not shown.endswith((b">>> ", b"... ")):
                shown += tty.read(4096)
            tty.write(line.encode())
    assert b"1234" in shown


def test_taichi_has_its_version_and_its_module_paths(write, adcc_cli):
    script = """
        import taichi as ti
        from taichi._snode.snode_tree import SNodeTree
        from taichi.lang.field import ScalarField
        from taichi.lang.matrix import MatrixField, VectorType
        from taichi.lang.simt import block

        wind = ti.Vector.field(2, float, 3)
        assert isinstance(wind, MatrixField) and isinstance(wind.get_scalar_field(0), ScalarField)
        assert isinstance(ti.math.vec2, VectorType) and not isinstance(ti.math.mat2, VectorType)
        assert isinstance(ti.FieldsBuilder().finalize(), SNodeTree) and ti.__version__ >= (1, 7, 0)
        block.sync()
    """
    done = adcc_cli("run", write("library.py", script))
    assert "library.py:11: error[unsupported]" in done.stderr and "out of adcc's scope" in done.stderr


def test_an_old_spelling_names_the_new_one():
    assert not hasattr(ti, "var")
    with pytest.raises(AdccError, match=r"ti\.field"):
        ti.var(ti.f32, 3)


def test_a_dropped_field_is_freed():
    @ti.kernel
    def ramp(scratch: ti.template()):
        for i in scratch:
            scratch[i] = i

    def step():
        ramp(scratch := ti.field(float, 8))
        return weakref.ref(scratch._storage.values)

    memory = step()
    gc.collect()
    assert memory() is None


def test_destroying_a_tree_keeps_other_kernels_compiled():
    x, builder = field(noise(3)), ti.FieldsBuilder()
    square(x)
    before = square._specialise(x)[0]
    builder.dense(ti.i, 8).place(ti.field(float))
    builder.finalize().destroy()
    assert square._specialise(x)[0] is before


def test_a_line_warns_once_and_only_with_cause():
    ti.init(bounds="warn")
    x, whole = field(noise(3, 3)), ti.field(int, (3, 3))

    @ti.kernel
    def blur():
        for i, j in x:
            whole[i, j] = ti.floor(4 * (x[i - 1, j] + x[i + 1, j] + x[i, j + 1])) + 1

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        blur()
    assert [warning.message.diagnostic.code for warning in caught] == ["out-of-bounds"]
