"""The package as a user gets it."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np

ROOT = Path(__file__).parent.parent


def test_an_installed_wheel_checks_a_gradient_outside_the_checkout_with_no_compiler(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT / "adcc", source / "adcc", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*install, "--target", site, source], check=True)
    shutil.rmtree(source)
    shutil.copy(ROOT / "kernels" / "jacobi.py", tmp_path)

    # -S leaves out the editable install of the checkout; the dependencies come from beside NumPy.
    search = os.pathsep.join([str(site), str(Path(np.__file__).parent.parent)])
    environment = {"PATH": "", "PYTHONPATH": search, "XDG_CACHE_HOME": str(tmp_path / "cache")}
    command = [sys.executable, "-S", site / "bin" / "adcc", "gradcheck", "jacobi.py", "--format", "json"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert '"status": "pass"' in done.stdout
    assert (site / "adcc" / "py.typed").exists()
    command = [sys.executable, "-S", "-c", "from adcc.math import *; import adcc.ui; print(vec3(1), adcc.ui.UP)"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.stdout == "[1. 1. 1.] Up\n", done.stderr


def test_doctor(adcc_cli):
    done = adcc_cli("doctor")
    findings = dict(line.split(maxsplit=1) for line in done.stdout.splitlines())
    assert done.returncode == 0
    assert findings["numpy"] == np.__version__
    assert "-bit vectors" in findings["cpu"]
    assert findings["cache"].startswith(os.environ["XDG_CACHE_HOME"])
    assert findings["cuda"]


def test_the_shell_completes_commands_and_options(adcc_cli):
    def completions(*words):
        request = {"_ADCC_COMPLETE": "bash_complete", "COMP_WORDS": " ".join(words), "COMP_CWORD": str(len(words) - 1)}
        return adcc_cli(env=request).stdout.split()

    assert completions("adcc", "grad") == ["plain,gradcheck"]
    assert completions("adcc", "dump-ir", "--stage", "adj") == ["plain,adjoint"]
    assert completions("adcc", "run", "ker") == ["file,ker"]
