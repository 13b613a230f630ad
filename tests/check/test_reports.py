"""What CI, a terminal and pre-commit get from `adcc gradcheck`."""

import io
import re
import shlex
import time
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

import adcc as ti
from adcc.check.report import Check, Report, finding
from adcc.cli import gradcheck_terminal
from adcc.cli.gradcheck_formats import as_annotations, as_junit
from adcc.cli.gradcheck_html import page
from adcc.cli.terminal import show_diagnostic
from adcc.ir.diagnostics import AdccError, Diagnostic, Span

# From junit-10.xsd: the attributes that each element must have, and those that it may have besides.
SCHEMA = {
    "testsuites": (set(), {"name", "time", "tests", "failures", "errors"}),
    "testsuite": ({"name", "tests", "failures", "errors"}, {"time", "skipped", "file"}),
    "testcase": ({"name"}, {"time", "classname", "group"}),
    "system-out": (set(), set()),
} | dict.fromkeys(["failure", "error", "skipped"], (set(), {"type", "message"}))


def found(level, file="a.py"):
    return finding("race", Span(file, 3), f"some {level}", "mend it", level=level)


def test_junit_keeps_to_its_schema():
    statuses = ("pass", "fail", "inconclusive", "error")
    root = ElementTree.fromstring(as_junit(Report([Check("a.py", "tape", status) for status in statuses])).encode())
    assert {node.tag for node in root.iter()} == set(SCHEMA)
    for node in root.iter():
        required, optional = SCHEMA[node.tag]
        assert required <= set(node.attrib) <= required | optional, node.tag


def test_annotations_start_from_the_workspace(tmp_path, monkeypatch):
    (folder := tmp_path / "work/sim").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "work")
    monkeypatch.chdir(folder)
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path / "link"))
    files = ("a.py", str(tmp_path / "work/lib/b.py"), str(tmp_path / "installed.py"))
    findings = [*(found("error", file) for file in files), finding("timeout", None, "slow", "")]
    checks = [Check("./a.py", "tape", "fail", findings), Check("../c.py", "tape", "inconclusive")]
    text = as_annotations(Report(checks))
    places = ["sim/a.py,line=3", "lib/b.py,line=3", "sim/a.py", "sim/a.py", "c.py"]
    assert re.findall("file=(.*),title", text) == places and "installed.py:3: some error" in text


def test_a_note_is_shown_but_fails_nothing():
    report = Report([Check("a.py", "tape", "pass", [found("note")])], strict=True)
    assert report.ok and "a.py:3: note[race]" in str(report) and '<b class="note">note[race]</b>' in page(report)
    assert as_annotations(report).startswith("::notice ") and "<failure" not in as_junit(report)
    assert gradcheck_terminal.summary(report, 1).startswith("1 passed, 1 note")
    report.checks[0].findings.append(found("warning"))
    assert not report.ok and '<failure message="some warning"' in as_junit(report)


class Screen(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize("no_colour", ["", "1"])
def test_prose_wraps_on_a_terminal_only(write, monkeypatch, tmp_path, no_colour):
    monkeypatch.chdir(tmp_path)
    for name, value in {"COLUMNS": "40", "NO_COLOR": no_colour, "TERM": "xterm"}.items():
        monkeypatch.setenv(name, value)
    code, prose = " + ".join(["value"] * 12), " ".join(["well-chosen words"] * 8)
    diagnostic = Diagnostic("race", prose, Span(str(write("a.py", code)), 1), prose)
    screen, pipe = Screen(), io.StringIO()
    show_diagnostic(diagnostic, screen)
    show_diagnostic(diagnostic, pipe)
    shown = re.sub("\x1b.*?m", "", screen.getvalue())
    assert [line for line in shown.splitlines() if len(line) > 40] == [f" 1 | {code}", f"   | {'^' * len(code)}"]
    assert shown.split() == pipe.getvalue().split()
    assert pipe.getvalue().splitlines()[0] == f"a.py:1: error[race]: {prose}"


@pytest.mark.parametrize(
    ("mistake", "wanted"),
    [
        (lambda: ti.gradcheck(print, None, eps=np.float64(-1)), "`eps` cannot be -1.0"),
        (lambda: ti.field(float, (np.float64(2.5), np.int64(2))), "not (2.5, 2)"),
        (lambda: ti.init(default_fp=np.float64), "cannot be float64"),
        (lambda: ti.init(arch=ti.kernel(found)), "a kernel is not an arch"),
    ],
)
def test_messages_show_values_as_they_are_written(mistake, wanted):
    with pytest.raises(AdccError) as caught:
        mistake()
    assert wanted in str(caught.value) and wanted in repr(caught.value) and "Diagnostic(" not in repr(caught.value)


def test_a_log_gets_plain_progress_lines(monkeypatch, capsys):
    monkeypatch.setattr(gradcheck_terminal, "_LOG_SECONDS", 0.01)
    with gradcheck_terminal.ProgressBar("a.py", enabled=False):
        time.sleep(0.05)
    assert capsys.readouterr().err == ""
    log, deadline = "", time.monotonic() + 30
    with gradcheck_terminal.ProgressBar("a.py", enabled=True) as bar:
        bar.update("tape: checking x", 5, 2000)
        while "2,000" not in log and time.monotonic() < deadline:
            time.sleep(0.01)
            log += capsys.readouterr().err
    assert re.search(r"^\[\d+ s\] a.py, tape: checking x, 5 of 2,000$", log, re.MULTILINE)


def test_the_pre_commit_hooks_pass_over_files_with_nothing_to_check(write, adcc_cli):
    hooks = (Path(__file__).parents[2] / ".pre-commit-hooks.yaml").read_text()
    (entry,) = set(re.findall("entry: adcc (.*)", hooks))
    write("setup.py", "raise SystemExit('this must not run')")
    write("constants.py", "import math, taichi as ti\nREAL = ti.f32")
    write("broken.py", "from taichi import f32\n1 / 0")
    statuses = [adcc_cli(*shlex.split(entry), "setup.py", other).returncode for other in ("constants.py", "broken.py")]
    assert statuses == [0, 2]
