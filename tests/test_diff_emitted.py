"""`tools/diff_emitted.py`, in a repository of its own."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PROGRAM = """
    import adcc as ti

    x = ti.field(float, 4, needs_grad=True)

    @ti.kernel
    def bend():
        for i in x:
            x[i] = ti.math.mix(x[i], x[i] * x[i], 0.25)

    bend()
"""


@pytest.fixture
def diff_emitted(tmp_path, write):
    if not shutil.which("git"):
        pytest.skip("needs git")
    for folder in ("adcc", "tools"):
        shutil.copytree(ROOT / folder, tmp_path / folder, ignore=shutil.ignore_patterns("__pycache__"))
    write("kernels/bend.py", PROGRAM)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"]
    for step in (["init"], ["add", "."], ["commit", "-m", "Start"]):
        subprocess.run([*git, *step], cwd=tmp_path, capture_output=True, check=True)
    command = [sys.executable, "tools/diff_emitted.py"]
    return lambda *args: subprocess.run([*command, *args], cwd=tmp_path, capture_output=True, text=True)


def test_an_unchanged_tree_is_the_same_at_every_stage(diff_emitted):
    done = diff_emitted("--all-stages", "--arch", "cpu")
    assert (done.returncode, done.stdout) == (0, ""), done.stderr


def test_a_change_shows_in_both_targets_and_both_directions(diff_emitted, tmp_path):
    with (tmp_path / "adcc/lang/math.py").open("a") as library:
        library.write("\n\ndef mix(a, b, share):\n    return a * a * b\n")
    done = diff_emitted()
    assert done.returncode == 1, done.stderr
    assert [line for line in done.stdout.splitlines() if line.startswith("--- ")] == [
        f"--- HEAD, {stage}: {kernel} (kernels/bend.py)"
        for stage in ("cpu, llvm", "cuda, cuda")
        for kernel in ("bend", "bend.grad")
    ]


def test_what_cannot_be_compared_does_not_pass_for_the_same(diff_emitted, write):
    assert diff_emitted("--revision", "nowhere").returncode == 2
    done = diff_emitted("--arch", "cpu", write("broken.py", "import adcc as ti\nti.nothing\n"))
    assert done.returncode == 2
    assert "broken.py:2" in done.stderr
