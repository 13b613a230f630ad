import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import adcc
from adcc.runtime.config import settings

ROOT = Path(__file__).parent.parent


@pytest.fixture(autouse=True, scope="session")
def temporary_cache(tmp_path_factory):
    """Tests neither read nor fill the user's cache of compiled kernels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def default_options():
    """No test inherits another's fields, options or command-line overrides."""
    yield
    settings.overrides = {}
    adcc.reset()


@pytest.fixture
def adcc_cli(tmp_path):
    """Runs the command in a process of its own, by default in the test's folder."""

    def run(*args, cwd=tmp_path, env=None, **options):
        command = [sys.executable, "-m", "adcc", *map(str, args)]
        environment = os.environ | {"PYTHONPATH": str(ROOT)} | (env or {})
        return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=300, **options)

    return run


@pytest.fixture
def write(tmp_path):
    """Writes a file under the test's folder from parts, each dedented."""

    def write(name, *parts):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("".join(textwrap.dedent(part).lstrip("\n") for part in parts), encoding="utf-8")
        return path

    return write
