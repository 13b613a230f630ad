"""Every other file here is a whole program that asserts its values and gradients against an independent oracle."""

import runpy
from pathlib import Path

import pytest

import adcc as ti

HERE = Path(__file__).parent
PROGRAMS = sorted(path for path in HERE.glob("*.py") if path.name not in ("oracles.py", "test_programs.py"))


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda path: path.stem)
def test_program(program, monkeypatch):
    for package in ("torch", "jax"):
        if f"import {package}" in program.read_text():
            pytest.importorskip(package)
    monkeypatch.syspath_prepend(HERE)
    try:
        runpy.run_path(str(program), run_name="__main__")
    finally:
        ti.reset()
