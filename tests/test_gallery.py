"""The examples in kernels/ and examples/, run as a user runs them."""

import json
import os
import re
import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import adcc as ti

ROOT = Path(__file__).parent.parent
GALLERY = sorted((ROOT / "kernels").glob("[a-z]*.py"))


@pytest.fixture
def base_install(write):
    """An environment in which the optional packages cannot be imported."""
    site = write("site/sitecustomize.py", "import sys\nsys.modules.update(torch=None, jax=None, matplotlib=None)\n")
    return {"PYTHONPATH": os.pathsep.join([str(site.parent), str(ROOT)])}


@pytest.fixture
def load(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "kernels")
    yield lambda path: runpy.run_path(str(ROOT / path))
    ti.reset()


def test_every_gradient_checks_out_on_a_base_install(adcc_cli, base_install):
    done = adcc_cli("gradcheck", "--eps", "1e-8", "--strict", "--format", "json", cwd=ROOT, env=base_install)
    assert done.returncode == 0, done.stdout + done.stderr
    checks = json.loads(done.stdout)["checks"]
    assert [Path(check["file"]).name for check in checks] == [path.name for path in GALLERY]
    assert all(check["target"].startswith("tape") for check in checks)


def test_a_file_without_its_optional_package_is_skipped(adcc_cli, base_install, write):
    write("kernels/a.py", "import torch\n")
    write("kernels/b.py", "import adcc as ti\nti.to_jax(lambda: None, [], [ti.field(int, shape=())])\n")
    done = adcc_cli("gradcheck", env=base_install)
    assert done.returncode == 0
    assert "skipped: it needs `torch`" in done.stdout and "pip install jax" in done.stdout
    write("kernels/c.py", "import no_such_package\n")
    assert adcc_cli("gradcheck", "kernels/c.py").returncode == 2


@pytest.mark.parametrize("name, share", [("rolling_ball", 0.1), ("newton", 1e-10), ("gather_scatter", 1e-10)])
def test_optimising_lowers_the_loss(load, capsys, tmp_path, name, share):
    if name == "rolling_ball":
        pytest.importorskip("torch")
    load(f"kernels/{name}.py")["optimise"]()
    shown = capsys.readouterr().out
    first, last = map(float, re.search(r"loss: (\S+) -> (\S+)", shown).groups())
    assert last < share * first
    assert "no plot" in shown or (tmp_path / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_two_ranks_get_the_gradient_of_one(load, tmp_path):
    torch = pytest.importorskip("torch")
    script = "examples/distributed_training.py"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    ranks = ["--nnodes=1", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, "-m", "torch.distributed.run", *ranks, ROOT / script]
    loopback = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        [*command, "--rounds=3", "--save-gradient=two.pt"], env=os.environ | loopback, capture_output=True, timeout=300
    )
    assert done.returncode == 0, done.stderr.decode()
    alone = load(script)["train"](rounds=3, rank=0, ranks=1)
    assert all(gradient.any() for gradient in alone)
    torch.testing.assert_close(torch.load(tmp_path / "two.pt"), alone, rtol=1e-10, atol=1e-14)
