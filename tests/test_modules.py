"""The public modules, such as `adcc.math`, which have no file of their own."""

import importlib
import importlib.util
import inspect
import pickle
import subprocess
import sys
from pathlib import Path

import pytest

import adcc as ti

ROOT = Path(__file__).parent.parent
A_MEMBER = {
    "ad": "Tape",
    "algorithms": "parallel_sort",
    "experimental": "real_func",
    "linalg": "SparseSolver",
    "math": "vec3",
    "profiler": "print_kernel_profiler_info",
    "sparse": "grid",
    "tools": "imwrite",
    "types": "ndarray",
    "ui": "ESCAPE",
}
OUT_OF_SCOPE = ["aot", "graph", "simt"]


@pytest.mark.parametrize("name", sorted({*A_MEMBER, *OUT_OF_SCOPE}))
def test_a_module_is_one_object_under_its_public_name(name):
    path = f"adcc.{name}"
    module = importlib.import_module(path)
    assert module.__name__ == importlib.util.find_spec(path).name == path
    assert getattr(ti, name) is module


def test_every_public_module_has_its_public_name():
    modules = {name: item.__name__ for name in ti.__all__ if inspect.ismodule(item := getattr(ti, name))}
    assert modules == {name: f"adcc.{name}" for name in {*A_MEMBER, *OUT_OF_SCOPE, "lang"}}


@pytest.mark.parametrize(("name", "member"), A_MEMBER.items())
def test_a_star_imports_the_members_and_nothing_internal(name, member):
    names = {}
    exec(f"from adcc.{name} import *", names)
    assert names[member] is getattr(getattr(ti, name), member)
    assert not {"annotations", "np", "error", "tape"} & {*names, *dir(getattr(ti, name))}


@pytest.mark.parametrize("name", OUT_OF_SCOPE)
def test_what_is_out_of_scope_imports_and_says_so_when_used(name):
    names = {}
    exec(f"from adcc.{name} import Thing", names)
    with pytest.raises(ti.AdccError, match=rf"`ti\.{name}\.Thing` is not available"):
        names["Thing"]()


def test_mistakes_name_the_public_path():
    assert importlib.util.find_spec("adcc.maths") is None
    with pytest.raises(AttributeError, match=r"module 'adcc\.math' has no attribute 'vec9'"):
        _ = ti.math.vec9
    with pytest.raises(ModuleNotFoundError, match=r"adcc\.ad\.tape"):
        importlib.import_module("adcc.ad.tape")  # which would be a second copy of an internal module


def test_members_pickle():
    members = [ti.ad.Tape, ti.tools.imwrite, ti.profiler.query_kernel_profiler_info]
    assert pickle.loads(pickle.dumps(members)) == members


def test_finding_a_module_loads_nothing():
    script = "import importlib.util, sys; print(importlib.util.find_spec('adcc.math').name, 'numpy' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "adcc.math False\n", done.stderr


def test_taichis_paths_work_in_a_script_and_its_spawned_workers(adcc_cli, write):
    script = """
        import importlib.util, multiprocessing
        import taichi.math as tm
        from taichi._lib import core
        from taichi.ad import Tape
        import adcc

        def facts(kind):
            found = [bool(importlib.util.find_spec(f"taichi.{name}")) for name in ("tools", "nothing")]
            return tm is adcc.math, kind is adcc.ad.Tape, core.with_metal(), *found

        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(*{facts(Tape), pool.apply(facts, [Tape])})
    """
    done = adcc_cli("run", write("s.py", script))
    assert done.stdout == "(True, True, False, True, False)\n", done.stderr


def test_a_type_checker_sees_the_members(write, tmp_path):
    pytest.importorskip("mypy")
    uses = "ti.math.vec3, ti.types.f32, ti.ad.Tape, ti.tools.imread, ti.algorithms.parallel_sort, ti.ui.UP"
    imports = "import adcc as ti, adcc.math as tm; from adcc.ad import Tape; from adcc.types import f32"
    file = write("use.py", f"{imports}\nprint({uses}, tm.vec3)\nprint(tm.vec9)\n")
    options = ["--follow-imports=silent", "--no-site-packages", "--no-error-summary", "--cache-dir", tmp_path / "cache"]
    done = subprocess.run([sys.executable, "-m", "mypy", *options, file], cwd=ROOT, capture_output=True, text=True)
    (complaint,) = done.stdout.splitlines()
    assert 'use.py:3: error: Module has no attribute "vec9"' in complaint
