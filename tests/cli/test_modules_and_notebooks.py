"""`-m MODULE`, and `.ipynb` files."""

import json
import linecache
import subprocess
import sys
import textwrap

import pytest
from click.testing import CliRunner

from adcc.cli import main
from adcc.driver.magics import as_python
from adcc.driver.notebook import read_notebook
from adcc.ir.diagnostics import AdccError, Span

FIELDS = """
    import taichi as ti

    x = ti.field(float, 6, needs_grad=True)
    loss = ti.field(float, (), needs_grad=True)
"""
RACY = """
    @ti.kernel
    def racy():
        for i in range(5):
            x[i] = x[i + 1]  # the culprit
            loss[None] += x[i]
"""
TAPE = "with ti.ad.Tape(loss):\n    racy()\n"

# Modules


@pytest.mark.parametrize("name", ["sim", "sim.loose.deeper.tool", "alone"])
def test_a_module_sees_what_it_does_under_python(write, adcc_cli, tmp_path, name):
    report = """
        import sys
        print(__name__, __package__, __spec__.name, __file__, sys.argv, sys.path[0])
        print(vars(sys.modules["__main__"]) is globals())
        sys.exit(4)
    """
    write("sim/__init__.py", "print('once')\nSIZE = 3")
    write("sim/__main__.py", "from . import SIZE\n", report)
    write("sim/loose/deeper/tool.py", "from ... import SIZE\n", report)
    write("alone.py", report)
    python = subprocess.run([sys.executable, "-m", name, "-m", "a"], cwd=tmp_path, capture_output=True, text=True)
    done = adcc_cli("run", "-m", name, "--", "-m", "a")
    assert (done.returncode, done.stdout, done.stderr) == (4, python.stdout, "")


def test_gradcheck_takes_a_module_and_the_defaults(write, adcc_cli):
    write("pyproject.toml", '[tool.adcc]\npaths = ["gone"]\nformat = "json"')
    write("sim/__init__.py", FIELDS)
    write("sim/steps.py", "from . import loss, ti, x\n", RACY)
    write("sim/__main__.py", "from .steps import *\n", TAPE)
    (check,) = json.loads(adcc_cli("gradcheck", "-m", "sim").stdout)["checks"]
    (race,) = check["findings"]
    assert (check["file"], race["kind"], race["file"], race["line"]) == ("sim/__main__.py", "race", "sim/steps.py", 5)


def test_a_path_wins_over_a_default_module(write, adcc_cli):
    write("pyproject.toml", '[tool.adcc]\nmodule = "a"')
    write("a.py", "print('a', __spec__.name)")
    write("b.py", "print('b', __spec__)")
    assert [adcc_cli("run", *paths).stdout for paths in ([], ["b.py"])] == ["a a\n", "b None\n"]


@pytest.mark.parametrize(
    ("args", "wanted"),
    [
        (["sim.stepz"], "did you mean `sim.steps`"),
        (["nowhere_at_all.steps"], "there is no module `nowhere_at_all`"),
        (["sim"], "no `__main__.py`"),
        (["sim.steps.py"], "leave out `-m`"),
        (["sim/steps"], "not the name of a module"),
        ([".steps"], "not the name of a module"),
        ([""], "not the name of a module"),
        (["sys"], "no Python source"),
        (["sim.steps", "sim"], "either PATH or -m"),
    ],
)
def test_bad_modules(write, tmp_path, monkeypatch, args, wanted):
    write("sim/__init__.py", "raise SystemExit('imported')")
    write("sim/steps.py", "")
    monkeypatch.chdir(tmp_path)
    done = CliRunner().invoke(main, ["run", "-m", *args])
    assert done.exit_code == 2 and wanted in done.stderr


# Notebooks


def notebook(*cells, joined=False):
    """After a cell of Markdown, so the first of these is cell 2."""
    texts = [textwrap.dedent(cell).strip("\n") for cell in cells]
    code = [{"cell_type": "code", "outputs": [], "source": t if joined else t.splitlines(True)} for t in texts]
    return {"cells": [{"cell_type": "markdown", "source": ["# Héllo\n", "1 / 0"]}, *code], "nbformat": 4}


SAVED = {
    "by Jupyter": lambda *cells: json.dumps(notebook(*cells), indent=1, ensure_ascii=False).encode(),
    "minified": lambda *cells: json.dumps(notebook(*cells)).encode(),
    "joined": lambda *cells: json.dumps(notebook(*cells, joined=True), indent=2).encode(),
    "on Windows": lambda *cells: (
        json.dumps(notebook(*cells), indent=1).replace("\\n", "\\r\\n").replace("\n", "\r\n").encode("utf-8-sig")
    ),
}


@pytest.fixture
def save(tmp_path):
    def save(*cells, name="n.ipynb", how="by Jupyter"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(SAVED[how](*cells))
        return path

    return save


def line_in_file(path, text):
    return next(number for number, line in enumerate(path.read_bytes().split(b"\n"), 1) if text.encode() in line)


@pytest.mark.parametrize("how", SAVED)
def test_a_span_finds_its_line_its_cell_and_its_place_in_the_file(save, how):
    path = save("%matplotlib inline", "", FIELDS, RACY, how=how)
    span = Span(str(path), read_notebook(path)[-1].first_line + 3)
    linecache.checkcache()
    assert linecache.getline(span.file, span.line) == "        x[i] = x[i + 1]  # the culprit\n"
    assert str(span).endswith("n.ipynb:cell 5:4") and span.file_line == line_in_file(path, "the culprit")


def test_findings_in_a_notebook(save, adcc_cli):
    path = save("!pip install taichi\nn = 1", FIELDS, "%%time" + textwrap.dedent(RACY), TAPE, how="joined")
    text = adcc_cli("gradcheck", "n.ipynb").stdout
    assert "n.ipynb, tape at cell 5, line 1: fail" in text and "\nn.ipynb:cell 4:5: error[race]: " in text
    assert " 5 | x[i] = x[i + 1]  # the culprit\n   | ^^^^\n" in text
    (race,) = json.loads(adcc_cli("gradcheck", "n.ipynb", "--format", "json").stdout)["checks"][0]["findings"]
    line = line_in_file(path, "the culprit")
    assert (race["file"], race["line"], race["cell"], race["cell_line"]) == ("n.ipynb", line, 4, 5)
    annotation = adcc_cli("gradcheck", "n.ipynb", "--format", "github", env={"GITHUB_WORKSPACE": ""}).stdout
    assert annotation.startswith(f"::error file=n.ipynb,line={line},title=race::n.ipynb:cell 4:5: ")


def test_a_notebook_runs_without_ipython_or_a_shell(save, write, adcc_cli, tmp_path):
    write("books/data.txt", "beside")
    save("shared = 'run'", name="books/other.ipynb")
    save(
        "%load_ext autoreload\n!touch made\nfound = !touch made\nlen?",
        "%%bash\ntouch made",
        "%%writefile helper.py\nWORD = 'written'",
        "from __future__ import annotations\nfrom IPython.display import HTML, clear_output, display as show",
        "%%capture out\nfrom IPython import get_ipython\nimport IPython.core.display",
        "out.show()",
        "import asyncio, os, helper\nawait asyncio.sleep(0)\n%env WORD=set\n%run other.ipynb\nlate: Unknown = 1",
        "get_ipython().system('touch made')\nget_ipython().run_cell_magic('time', '', 'timed = 2')\nclear_output()",
        "show(HTML('<b>'))\ndisplay([found, timed, helper.WORD, os.environ['WORD'], shared, open('data.txt').read()])",
        name="books/n.ipynb",
    )
    done = adcc_cli("run", "books/n.ipynb")
    assert done.returncode == 0 and done.stdout.endswith("[[], 2, 'written', 'set', 'run', 'beside']\n")
    places = [line.partition(": warning[skipped]")[0] for line in done.stderr.splitlines() if "warning[" in line]
    assert places == [f"books/n.ipynb:cell {place}" for place in ("2:2", "2:3", "3:1")]
    assert not list(tmp_path.rglob("made"))


@pytest.mark.parametrize(
    ("cell", "result"),
    [
        ("%time r = 1", 1),
        ("r = %time 1 + 1", 2),
        ("%timeit -n 10 -r3 -q r = 3", 3),
        ("\n%%capture --no-stderr\n%%time\nr = 4", 4),
        ("%%timeit -n 1 a = 5\nr = a", 5),
        ("for r in range(7):\n    !echo it's ({r}\n    %matplotlib inline", 6),
        ("!pip install a \\\n    b\nr = 7", 7),
        ("r = (17\n%len('123456789'))\n%ls", 8),
        ("r = len('''\n!ls\n%ls''')\n!ls", 8),
        ("r = (1\n!= 2)\nr??\n?r\n%time?\nnp.*load*?", True),
        ("pip install taichi\nr = 9", 9),
        ("  r = 5\n  r *= 2  # why?", 10),
        ("%time for r in range(12): pass", 11),
    ],
)
def test_magics(cell, result):
    lines, _ = as_python(cell.split("\n"))
    names = {}
    exec("\n".join(lines), names)
    assert (names["r"], len(lines)) == (result, cell.count("\n") + 1)


def test_errors_name_the_cell(save, adcc_cli):
    mistakes = {
        "a = 1\n1 / 0": "2: error[python]: ZeroDivisionError: division by zero\n 2 | 1 / 0\n",
        "%ls\nif a:\nb = 1": "3: error[syntax]: expected an indented block after 'if' statement on line 2",
        "a = 1\nreturn a": "2: error[syntax]: 'return' outside function",
        "a = '\0'": "1: error[syntax]",
        "%run gone.py": "1: error[python]: FileNotFoundError",
    }
    paths = [save("a = 0", cell, "a = 2", name=f"{k}.ipynb", how="minified") for k, cell in enumerate(mistakes)]
    done = adcc_cli("run", *paths)
    assert done.returncode == 2 and "Traceback" not in done.stderr
    for path, wanted in zip(paths, mistakes.values(), strict=True):
        assert f"{path.name}:cell 3:{wanted}" in done.stderr


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        (b"", "n.ipynb:1: error[bad-notebook]: this notebook is not valid JSON"),
        (b'{\n "cells": [\n<<<<<<< HEAD\n', "resolve the merge conflict"),
        (b'{"cells": "\xe9"}', "not valid UTF-8"),
        (b"[]", "no list of cells"),
        (b'{"worksheets": []}', "older than version 4"),
        (b'{"cells": [{"cell_type": "code", "source": [1]}]}', "cell 1 lacks"),
        (b'{"cells": [null]}', "cell 1 lacks"),
        (b'{"cells": [], "metadata": {"kernelspec": {"language": "julia"}}}', "a notebook in julia"),
    ],
)
def test_bad_notebooks(tmp_path, content, wanted):
    (tmp_path / "n.ipynb").write_bytes(content)
    with pytest.raises(AdccError) as caught:
        read_notebook(tmp_path / "n.ipynb")
    assert wanted in str(caught.value)


def test_a_folder_stands_for_its_python_files_only(save, write, adcc_cli):
    save("print('notebook')")
    write("a.py", "print('script')")
    assert adcc_cli("run", ".").stdout == "script\n"
