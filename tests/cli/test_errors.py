import subprocess
import sys

import pytest

import adcc

KERNEL = """\
import taichi as ti
größe = ti.field(ti.f32, 4)
@ti.kernel
def fill():
    for i in größe:
        größe[i] = i  # é
fill()
print(größe[3])
"""


def test_help_loads_no_heavy_library_and_no_project(write, tmp_path):
    write("pyproject.toml", "broken = \n")
    script = """
import sys, adcc.cli
for args in [[], *([name] for name in adcc.cli.main.commands)]:
    assert adcc.cli.main([*args, "--help"], standalone_mode=False) == 0
assert not {"numpy", "llvmlite"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, capture_output=True)


def test_version(adcc_cli):
    assert adcc_cli("--version").stdout == adcc_cli("run", "--version").stdout == f"adcc {adcc.__version__}\n"


@pytest.mark.parametrize(
    ("source", "status", "expected"),
    [
        ("x = (\n", 2, ["s.py:1: error[syntax]", " 1 | x = ("]),
        ("import taichi as ti\nti.feild(float)\n", 2, ["s.py:2:", "did you mean `field`?"]),
        ("import taichi.no_such_part\n", 2, ["s.py:1:", "adcc does not have this part of Taichi"]),
        ("count = 1\nprint(cuont)\n", 2, ["s.py:2:", "did you mean `count`?"]),
        (KERNEL.replace("= i ", "= j "), 2, ["s.py:6: error[", "größe[i] = j", "help: "]),
        (KERNEL.replace("[i]", "[i + 1]"), 2, ["s.py:6: error[out-of-bounds]"]),
        ("import json\ndef f():\n    json.loads('[b]')\nf()\n", 1, ["s.py:3:", "JSONDecodeError", "s.py:4: note"]),
    ],
)
def test_mistakes_show_only_the_users_lines(adcc_cli, write, source, status, expected):
    write("s.py", source)
    done = adcc_cli("run", "s.py")
    assert done.returncode == status
    assert [part for part in expected if part not in done.stderr] == []
    assert not any(noise in done.stderr for noise in ("Traceback", "adcc/", "decoder.py", "\x1b"))


def test_an_exception_while_loading_is_bad_input(adcc_cli, write):
    write("kernels/a.py", "raise ValueError('no')\n")
    write("kernels/b.py", "import sys\nsys.exit(4)\n")
    write("kernels/c.py", KERNEL)
    done = adcc_cli("dump-ir")
    assert done.returncode == 2
    assert "a.py:1: error[python]: ValueError: no" in done.stderr
    assert "b.py exited with status 4" in done.stderr
    assert done.stdout.startswith("# === ir: fill")


def test_a_fault_inside_adcc_is_called_a_bug(adcc_cli, write):
    write("s.py", "import adcc.compiler.passes\nadcc.compiler.passes.split_stages = None\n", KERNEL)
    done = adcc_cli("run", "s.py")
    assert done.returncode == 3
    assert "s.py:9: error[internal]: this is a bug in adcc" in done.stderr


def test_files_as_editors_save_them(adcc_cli, tmp_path):
    folder = tmp_path / "my kernels"
    folder.mkdir()
    (folder / "bom crlf.py").write_bytes(KERNEL.replace("\n", "\r\n").encode("utf-8-sig"))
    (folder / "latin.py").write_bytes(("# coding: latin-1\n" + KERNEL).encode("latin-1"))
    (folder / "tabs.py").write_bytes(("from __future__ import annotations\n" + KERNEL.replace("    ", "\t")).encode())
    done = adcc_cli("run", folder)
    assert (done.returncode, done.stdout) == (0, "3.0\n" * 3)
    assert adcc_cli("compile", folder).returncode == 0


def test_files_that_python_cannot_read(adcc_cli, tmp_path):
    (tmp_path / "wide.py").write_bytes(KERNEL.encode("utf-16"))
    (tmp_path / "latin.py").write_bytes(KERNEL.encode("latin-1"))
    (tmp_path / "comment.py").write_bytes("x = 1\n# é\n".encode("latin-1"))
    done = adcc_cli("run", ".")
    assert (done.returncode, done.stderr.count("UTF-8\n") >= 3) == (2, True), done.stderr
    assert "comment.py:2:" in done.stderr


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        ("thraeds = 2", "did you mean `threads`?"),
        ("threads = 0", "0 is not in the range"),
        ("threads = 1.5", "not a valid integer"),
        ("threads = true", "`threads` cannot be True"),
        ("deterministic = 'no'", "write `true` or `false`"),
        ("run = 1", "write `[tool.adcc.run]`"),
        ("threads = ", "not valid TOML"),
    ],
)
def test_bad_defaults_point_at_their_line(adcc_cli, write, table, expected):
    write("pyproject.toml", f"[project]\nthreads = 1\n[tool.adcc]\n{table}\n")
    done = adcc_cli("run", write("s.py", ""))
    assert done.returncode == 2
    assert done.stderr.startswith("pyproject.toml:4: error[bad-config]")
    assert expected in done.stderr


def test_defaults_yield_to_the_commands_table_and_to_the_command_line(adcc_cli, write, tmp_path):
    write(
        "pyproject.toml", "[tool.adcc]\npaths = ['src']\nthreads = 3\nbounds = 'warn'\n[tool.adcc.run]\nthreads = 5\n"
    )
    write("src/s.py", "from adcc.runtime.config import settings as s\nprint(s.options.threads, s.options.bounds)\n")
    assert adcc_cli("run", cwd=tmp_path / "src").stdout == "5 warn\n"
    assert adcc_cli("run", "--threads", 1).stdout == "1 warn\n"


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["compile"], "no path was given"),
        (["compile", "empty.py"], "no kernels were found"),
        (["compile", "emtpy.py"], "did you mean `empty.py`?"),
        (["compile", "empty.py", "--arch", "cuda", "--emit", "o"], "or pass `--arch cpu`"),
        (["compile", "empty.py", "--emit", "exe"], "choose among ll, o, h, s and so"),
        (["compile", "empty.py", "--cpu", "z80"], "choose one of portable, native"),
        (["compile", "empty.py", "-o", "empty.py"], "empty.py is not a folder"),
        (["dump-ir", "empty.py", "--sm", "hopper"], "such as 80 or 90"),
    ],
)
def test_bad_usage(adcc_cli, write, tmp_path, args, expected):
    write("empty.py", "")
    done = adcc_cli(*args)
    assert (done.returncode, done.stdout) == (2, "")
    assert expected in done.stderr
    assert not (tmp_path / "build").exists()
