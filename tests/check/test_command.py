"""`adcc gradcheck`: targets, formats and exit statuses."""

import json
import os
import pty
import signal
import subprocess
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from adcc.cli import main

HEAD = """
    import numpy as np
    import taichi as ti

    ti.init(default_fp=ti.f64)
    x, y = (ti.field(float, 6, needs_grad=True) for _ in range(2))
    loss = ti.field(float, (), needs_grad=True)
    x.from_numpy(np.linspace(0.0, 1.0, 6))

    @ti.kernel
    def cubes():
        for i in x:
            loss[None] += x[i] ** 3 + y[i]

    @ti.kernel
    def racy():
        for i in range(5):
            x[i] = x[i + 1] * (1 < 2)  # <b>&"bold"

    @ti.kernel
    def kinked():
        for i in x:
            loss[None] += ti.abs(x[i])

"""
RACE_LINE, TAPE_LINE = 17, 24


def tape(*calls):
    return "with ti.ad.Tape(loss):\n" + "".join(f"    {call}\n" for call in calls)


@pytest.fixture
def check(adcc_cli):
    def run(*args):
        done = adcc_cli("gradcheck", "--format", "json", *args)
        assert "Traceback" not in done.stderr
        return done.returncode, json.loads(done.stdout)["checks"], done.stderr

    return run


def test_json_holds_only_the_report(write, adcc_cli):
    write("a.py", HEAD, tape("print('noise')", "racy()", "cubes()"), "raise SystemExit(7)")
    done = adcc_cli("gradcheck", "a.py", "--format", "json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["version"], report["ok"], done.stderr) == (1, 1, False, "noise\n")
    (only,) = report["checks"]
    assert (only["file"], only["target"], only["status"]) == ("a.py", f"tape at line {TAPE_LINE}", "fail")
    (race,) = only["findings"]
    wanted = {"kind": "race", "level": "error", "file": "a.py", "line": RACE_LINE, "kernel": "racy"}
    assert wanted.items() <= race.items() and race["message"] and race["help"]


def test_text_junit_github_and_html(write, adcc_cli, tmp_path):
    write("a,<1>.py", HEAD, tape("racy()", "cubes()"))
    write("b.py", HEAD, tape("cubes()"))
    text = adcc_cli("gradcheck", ".", "--report", "out/page.html").stdout
    assert f"a,<1>.py:{RACE_LINE}: error[race]" in text and "1 passed, 1 failed" in text and "\x1b" not in text
    page = (tmp_path / "out/page.html").read_text()
    assert "a,&lt;1&gt;.py" in page and "&lt;b&gt;&amp;" in page and page.count("<svg") == 20
    assert not any(outside in page for outside in ("<script", "src=", "http"))
    suites = ElementTree.fromstring(adcc_cli("gradcheck", ".", "--format", "junit").stdout.encode())
    assert (suites.get("tests"), suites.get("failures")) == ("2", "1")
    assert suites.find(".//failure").get("type") == "race" and "<b>&" in suites.find(".//failure").text
    first, summary = adcc_cli("gradcheck", ".", "--format", "github").stdout.splitlines()
    assert first.startswith(f"::error file=a%2C<1>.py,line={RACE_LINE},title=race::") and "%0Ahelp:" in first
    assert "1 of 2" in summary


def test_strict_fails_on_a_warning(write, check):
    write("a.py", HEAD, tape("kinked()"))
    assert [check("a.py", *flags)[0] for flags in ([], ["--strict"])] == [0, 1]


def test_later_tapes_see_the_gradients_of_checked_ones(write, check):
    unchanged = "assert np.allclose(x.grad.to_numpy(), 3 * x.to_numpy() ** 2) and np.isclose(loss[None], 1.8)\n"
    write("a.py", HEAD, tape("cubes()"), unchanged, tape("racy()"), "raise ValueError('late')")
    statuses = {tapes: [one["status"] for one in check("a.py", "--tapes", tapes)[1]] for tapes in ("1", "2", "all")}
    assert statuses == {"1": ["pass"], "2": ["pass", "fail"], "all": ["pass", "fail", "error"]}


def test_wrt(write, check):
    write("a.py", HEAD, tape("cubes()"))
    assert [row["name"] for row in check("a.py", "--wrt", "y")[1][0]["inputs"]] == ["y"]
    status, _, errors = check("a.py", "--wrt", "yy")
    assert status == 2 and "did you mean `y`" in errors


def test_kernels_without_a_tape(write, check):
    write("a.py", HEAD, "cubes()\nx.fill(0.5)\ncubes()")
    status, checks, _ = check("a.py")
    assert status == 1
    assert {one["target"]: [found["kind"] for found in one["findings"]] for one in checks} == {
        "kernel cubes": [],
        "kernel racy": ["race"],
        "kernel kinked": [],
    }


def test_kernel_is_checked_on_its_first_launch(write, check):
    write("a.py", HEAD, tape("kinked()"), "raise ValueError('late')")
    status, (only,), _ = check("a.py", "--kernel", "kinked")
    assert (status, only["target"], only["findings"][0]["kind"]) == (0, "kernel kinked", "nonsmooth")
    assert check("a.py", "--kernel", "kinky")[0] == 2


def test_generated_arguments(write, check):
    source = """
        import adcc as ti

        @ti.kernel
        def shift(a: ti.types.ndarray(ti.f32, 1), b: ti.types.ndarray(ti.f32, 1), by: ti.i32):
            for i in range(8):
                b[i] = ti.sin(a[i + by])
    """
    write("a.py", source)
    assert check("a.py", "--arg", "by=0")[1][0]["inputs"][0]["name"] == "a"
    assert check("a.py", "--arg", "by=3")[1][0]["findings"][0]["kind"] == "out-of-bounds"
    assert check("a.py", "--arg", "by=3", "--arg", "a=shape:11")[0] == 0


def test_bad_scripts_do_not_spoil_the_others(write, check):
    write("1_exits.py", "import os\nos._exit(0)")
    write("2_raises.py", HEAD, "1 / 0")
    write(
        "4_catches.py",
        HEAD,
        "for _ in range(3):\n    try:\n        with ti.ad.Tape(loss):\n            cubes()\n    except:\n        pass",
    )
    write("5_overruns.py", HEAD, "@ti.kernel\ndef far(k: int):\n    y[k] = 1.0\n", tape("far(6)"))
    status, checks, _ = check(".")
    assert status == 2
    assert [(one["status"], *(found["kind"] for found in one["findings"])) for one in checks] == [
        ("error", "exited"),
        ("error", "python"),
        ("pass",),
        ("fail", "out-of-bounds"),
    ]


def test_timeout_applies_to_each_file(write, check):
    for name in "ab":
        write(f"{name}.py", "import time\ntime.sleep(600)")
    status, checks, _ = check(".", "--timeout", "0.2")
    assert status == 2 and [one["findings"][0]["kind"] for one in checks] == ["timeout", "timeout"]


def test_shards_cover_each_file_once(write, check):
    for name in "abc":
        write(f"{name}.py", HEAD, tape("cubes()"))
    shards = [[one["file"] for one in check(".", "--shard", shard)[1]] for shard in ("1/2", "2/2")]
    assert shards == [["a.py", "c.py"], ["b.py"]]
    assert check(".", "--shard", "4/4")[:2] == (0, [])


@pytest.mark.parametrize(
    "flags",
    [["--eps", "0"], ["--eps", "nan"], ["--shard", "0/2"], ["--tapes", "0"], ["--order", "3"], ["--report", "."]],
)
def test_bad_usage(write, flags):
    done = CliRunner().invoke(main, ["gradcheck", str(write("a.py", HEAD, tape("cubes()"))), *flags])
    assert (done.exit_code, done.stdout) == (2, "") and "Traceback" not in done.stderr


def test_nothing_to_do(write, check):
    write("a.py", "x = 1")
    assert check("a.py")[0] == 2


def test_progress_bar_and_ctrl_c(write, tmp_path):
    big = "x, y = (ti.field(float, 1_000_000, needs_grad=True) for _ in range(2))\n"
    write("a.py", HEAD, big, tape("cubes()"))
    screen, terminal = pty.openpty()
    environment = {key: value for key, value in os.environ.items() if key != "NO_COLOR"} | {"TERM": "xterm"}
    command = [sys.executable, "-m", "adcc", "gradcheck", "a.py", "--full"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=terminal, env=environment) as process:
        os.close(terminal)
        try:
            shown = b""
            while b"/1000000" not in shown:
                shown += os.read(screen, 4096)
        finally:
            process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    os.close(screen)
