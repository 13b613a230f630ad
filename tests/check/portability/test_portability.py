"""In `programs/`, a line marked `# RULE` is where Taichi 1.7.4 refuses the program or goes wrong.

`python -m tests.check.portability.test_portability FOLDER` writes them out, for `calibrate.py` to run under Taichi.
"""

import json
import math
import re
import sys
import textwrap
from pathlib import Path

import pytest

from adcc.check.portability.rules import RULES

_FOLDER, _GROUPS = Path(__file__).with_name("programs"), ("refused", "wrong", "right")
_HEAD = """\
import numpy as np
import taichi as ti

ti.init(arch=ti.cpu, default_fp=ti.f64{options})
N, Array = 4, ti.types.ndarray()
x, y, z = (ti.field(float, N, needs_grad=True) for _ in range(3))
v = ti.Vector.field(2, float, N, needs_grad=True)
c, n, loss = ti.field(float, N), ti.field(int, N), ti.field(float, (), needs_grad=True)
x.from_numpy(np.array([0.5, -0.7, 1.3, 0.9]))
v.from_numpy(np.sin(np.arange(1.0, 9.0) ** 2).reshape(N, 2))
n.from_numpy(np.array([2, 0, 3, 1], np.int32))

@ti.kernel
def squares(of: ti.template()):
    for i in of:
        loss[None] += of[i] ** 2

"""
_TAPE = "with ti.ad.Tape(loss):\n    run()\n"
_TAIL = "print(x.grad.to_numpy().tolist(), v.grad.to_numpy().ravel().tolist())\n"
_STOPS = {
    "unchecked-index": "@ti.kernel\ndef run():\n    loss[None] += x[n[2] + 1]\n",
    "lost-silently": "def run():\n    y.from_numpy(2 * x.to_numpy())\n    squares(y)\n",
    "tied-factors": """
u = ti.Matrix.field(2, 2, float, (), needs_grad=True)
@ti.kernel
def factor():
    u[None] = ti.svd(ti.Matrix([[1.0, x[0] - 0.5], [0.0, 1.0]]))[0]
@ti.kernel
def use():
    loss[None] += u[None][0, 1]
def run():
    factor()
    use()
""",
}


def programs(group):
    """Each takes its own gradient, or defines what to `run` on a tape, or is the body of that one kernel."""
    found = {}
    for part in f"\n{(_FOLDER / f'{group}.txt').read_text()}".split("\n== ")[1:]:
        heading, source = part.split("\n", 1)
        (name, *options), has_tape = heading.split(), re.search(r"\.(Tape|FwdMode)\(|\n\w+\.grad\(", source)
        if not (has_tape or "def " in source):
            source = "@ti.kernel\ndef run():\n" + textwrap.indent(source, "    ")
        head = _HEAD.format(options="".join(f", {option}" for option in options))
        found[f"{name}.py"] = f"{head}{source}\n{'' if has_tape else _TAPE}{_TAIL}"
    return found


def marks(sources):
    lines = ((name, *pair) for name, source in sources.items() for pair in enumerate(source.splitlines(), 1))
    return {(name, number, rule) for name, number, line in lines for rule in line.partition("  # ")[2].split()}


@pytest.fixture
def check(write, adcc_cli):
    def run(sources, *options):
        done = adcc_cli("gradcheck", "--format=json", *options, *[write(*pair).name for pair in sources.items()])
        checks = json.loads(done.stdout)["checks"]
        assert all(each["status"] != "error" for each in checks), done.stderr
        return done.returncode, [found for each in checks for found in each["findings"] if found["level"] == "error"]

    return run


@pytest.mark.parametrize("group", _GROUPS)
def test_findings_are_the_marked_ones(group, check):
    status, found = check(sources := programs(group), "--target=taichi")
    assert {(each["file"], each["line"], each["details"].get("rule")) for each in found} == marks(sources)
    assert all(each["kind"] == "not-portable" and each["help"] for each in found)
    assert status == (group != "right")


def test_a_difference_is_that_of_taichi_and_only_with_the_option(check):
    sources = {"in_place.py": programs("wrong")["in_place.py"]}
    (found,) = check(sources, "--target=taichi")[1]
    assert f"`x.grad[2]` would be {math.cos(math.sin(1.3)):.6g}, not {math.cos(1.3):.6g}" in found["message"]
    assert [(note["line"], note["message"]) for note in found["related"]] == [(found["line"], "it is read here")]
    assert check(sources) == (0, [])


def test_where_adcc_stops_taichi_goes_wrong(write, adcc_cli):
    for rule, source in _STOPS.items():
        write(f"{rule}.py", _HEAD.format(options="") + source + _TAPE)
    checks = json.loads(adcc_cli("gradcheck", ".", "--format=json", "--target=taichi").stdout)["checks"]
    rules = {(each["file"], found["details"].get("rule")) for each in checks for found in each["findings"]}
    assert {(f"{rule}.py", rule) for rule in _STOPS} <= rules


def test_every_rule_has_a_program():
    marked = {rule for group in _GROUPS for *_, rule in marks(programs(group))}
    # One needs PyTorch, and the other an unknown cause.
    assert RULES.keys() - marked - _STOPS.keys() == {"tensor-view", "unexplained"}


if __name__ == "__main__":
    for file, text in (pair for group in _GROUPS for pair in programs(group).items()):
        Path(sys.argv[1], file).write_text(text)
