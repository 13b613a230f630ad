"""`adcc dump-ir` with passes and with `.ir` files."""

import re
import shutil
from pathlib import Path

import pytest

from adcc.compiler.passes import PASSES

ROOT = Path(__file__).parents[2]

SOURCE = """
    import adcc as ti
    ti.init({options})
    x, y = (ti.field(ti.f32, 8, needs_grad=True) for _ in range(2))
    t, p = ti.field(ti.f32, 8, needs_dual=True), ti.field(ti.i32, 8)

    @ti.kernel
    def scatter():
        for i in x:
            y[p[i]] = x[i] * t[i] + ti.random()

    @ti.kernel
    def pick(n: ti.i32) -> ti.f32:
        assert n > 0, f"{{n}} is \\"small\\""
        print("n is", n)
        return x[n]
"""


def output(adcc_cli, *args, **options):
    done = adcc_cli("dump-ir", *args, **options)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def without_parse(text):
    return re.sub(r"(?ms)^# === parse:.*?^end\n\n", "", text)


@pytest.mark.parametrize(("arch", "code"), [("cpu", "llvm"), ("cuda", "cuda")])
def test_the_gallery_compiles_the_same_from_its_dump(adcc_cli, tmp_path, arch, code):
    shutil.copytree(ROOT / "kernels", tmp_path / "kernels")
    direct = {stage: adcc_cli("dump-ir", "--trace", "--arch", arch, "--stage", stage).stdout for stage in ("ir", code)}
    assert direct["ir"].count("\nkernel ") > 10
    (tmp_path / "all.ir").write_text(direct["ir"])
    shutil.rmtree(tmp_path / "kernels")
    for stage, expected in direct.items():
        assert output(adcc_cli, "all.ir", "--arch", arch, "--stage", stage) == expected


@pytest.mark.parametrize("options", ["", "bounds='warn', deterministic=True"])
def test_a_dump_keeps_its_options_and_serves_either_target(adcc_cli, write, options):
    write("k.py", SOURCE.format(options=options))
    write("k.ir", output(adcc_cli, "k.py"))
    assert output(adcc_cli, "k.ir", "--stage", "all") == without_parse(output(adcc_cli, "k.py", "--stage", "all"))
    assert output(adcc_cli, "k.ir", "--stage", "cuda") == output(adcc_cli, "k.py", "--stage", "cuda")


def test_no_comment_changes_the_code(adcc_cli, write):
    text = output(adcc_cli, write("k.py", SOURCE.format(options="")).name)
    assert "# serial" in text
    write("k.ir", re.sub(r"(?m)^ *#.*\n", "", text))
    assert output(adcc_cli, "k.ir", "--stage", "llvm").replace("(k.ir)", "(k.py)") == output(
        adcc_cli, "k.py", "--stage", "llvm"
    )


@pytest.mark.parametrize("arch", PASSES)
def test_passes_are_listed_with_no_file(adcc_cli, arch):
    assert output(adcc_cli, "--list-passes", "--arch", arch).splitlines() == list(PASSES[arch])


def test_after_stops_at_a_pass(adcc_cli, write):
    write("k.py", SOURCE.format(options=""))
    write("k.ir", output(adcc_cli, "k.py", "--after", "multiversion"))
    assert "parallel for" in output(adcc_cli, "k.py", "--after", "split-stages", "-k", "scatter")
    checked = output(adcc_cli, "k.ir", "--after", "insert-checks", "-k", "scatter")
    assert re.findall(r"=== (.*) \(", checked) == ["insert-checks: scatter", "insert-checks: scatter.grad"]
    assert "out-of-bounds" in checked
    last = output(adcc_cli, "k.py", "--after", "map-to-grid").replace("map-to-grid", "offload")
    assert last == output(adcc_cli, "k.py", "--arch", "cuda", "--stage", "offload")


@pytest.mark.parametrize(
    ("args", "expected"),
    [
        (["--after", "simplfy"], "did you mean `simplify`?"),
        (["--after", "map-to-grid", "--arch", "cpu"], "no pass `map-to-grid` for `--arch cpu`"),
        (["--after", "simplify", "--stage", "ir"], "either --stage or --after"),
        (["--after", "simplify"], "already past"),
        (["--stage", "parse"], "already past"),
        (["--bounds", "warn"], "dump its source again"),
        (["-k", "other"], "the kernels are k"),
    ],
)
def test_bad_requests(adcc_cli, write, args, expected):
    done = adcc_cli("dump-ir", write("k.ir", "kernel k():\nend\n"), *args)
    assert (done.returncode, done.stdout) == (2, "")
    assert expected in done.stderr


def test_damage_is_shown_at_its_line(adcc_cli, write):
    write("k.ir", "kernel k(n: i32):\n  field x: f32\n  x[None] = sqrt(n)\nend\n")
    done = adcc_cli("dump-ir", "k.ir", "--stage", "llvm")
    assert done.returncode == 2
    assert done.stderr.splitlines() == [
        "k.ir:3: error[bad-ir]: `sqrt` cannot take (i32)",
        " 3 | x[None] = sqrt(n)",
        "   |           ^^^^",
        "help: give it float operands of one type; a conversion is written `f32(x)`",
    ]
