import re
from pathlib import Path

ROOT = Path(__file__).parents[2]

LATE = """
    import taichi as ti
    x = ti.field(ti.f32, needs_grad=True)
    gain = None

    @ti.kernel
    def plain(a: ti.types.ndarray(ti.f32, 1)):
        a[0] = 1

    @ti.kernel
    def unplaced():
        x[0] = 1

    @ti.kernel
    def scale(f: ti.template(), loss: ti.template()):
        for i in f:
            loss[None] += f[i]

    @ti.kernel
    def late() -> float:
        return 2 * gain

    def main():
        global gain
        gain = 3
        ti.root.dense(ti.i, 5).place(x, x.grad)
        other, loss = ti.field(ti.f32, 7, needs_grad=True), ti.field(ti.f32, (), needs_grad=True)
        print("set up")
        with ti.ad.Tape(loss):
            scale(x, loss)
            scale(other, loss)
        print("too far")

    if __name__ == "__main__":
        main()
"""


def headings(done):
    return re.findall(r"=== (\w+): (\S+)", done.stdout)


def test_the_adjoint_reads_like_the_source(adcc_cli):
    done = adcc_cli("dump-ir", "--stage", "adjoint", cwd=ROOT)
    assert (done.returncode, done.stderr) == (0, "")
    assert "pressure.grad[i + 1, j] += around.grad" in done.stdout
    assert "messages.grad[edge] += nodes.grad[end[edge]]" in done.stdout
    assert "The kernel overwrites `velocity`" in done.stdout
    line = (ROOT / "kernels/rolling_ball.py").read_text().splitlines().index("        pace = v.norm()") + 1
    assert f"# line {line}: pace = v.norm()" in done.stdout


def test_every_stage_has_the_same_text_under_any_hash_seed(adcc_cli):
    first, second = (adcc_cli("dump-ir", "--stage", "all", cwd=ROOT, env={"PYTHONHASHSEED": seed}) for seed in "12")
    assert first.stdout == second.stdout
    assert [f"{stage} {name}" for stage, name in headings(first) if name.startswith("roll")] == [
        *("parse roll", "ir roll", "adjoint roll.grad", "tangent roll", "offload roll", "offload roll.grad"),
        *("llvm roll", "llvm roll.grad", "asm roll", "asm roll.grad"),
    ]


def test_a_load_is_not_shown_after_a_store_that_it_precedes(adcc_cli, write):
    swap = """
        import adcc as ti
        x = ti.field(ti.f32, 2)
        @ti.kernel
        def swap():
            x[0], x[1] = x[1], x[0]
    """
    lines = [line.partition("@")[0].strip() for line in adcc_cli("dump-ir", write("k.py", swap)).stdout.splitlines()]
    assert lines[-6:] == ["%0 = x[1]", "%1 = x[0]", "x[0] = %0", "x[1] = %1", "end", ""]


def test_kernels_that_need_the_script_are_skipped(adcc_cli, write):
    done = adcc_cli("dump-ir", write("k.py", LATE))
    assert (done.returncode, headings(done)) == (0, [("ir", "plain")])
    assert re.findall(r"`(\w+)` is skipped", done.stderr) == ["unplaced", "scale", "late"]
    assert done.stderr.count("--trace") == 3
    assert adcc_cli("dump-ir", "k.py", "--kernel", "scale").returncode == 2


def test_trace_stops_after_the_first_tape(adcc_cli, write):
    done = adcc_cli("dump-ir", write("k.py", LATE), "--trace")
    assert [name for _, name in headings(done)] == ["plain", "unplaced", "scale", "scale#2", "late"]
    assert (done.returncode, done.stderr) == (0, "set up\n")


def test_arg_stands_in_for_a_trace(adcc_cli, write):
    done = adcc_cli("dump-ir", write("k.py", LATE), "-k", "scale", "--arg", "f=shape:13", "--arg", "loss=shape:")
    assert "field f: f32[13]" in done.stdout, done.stderr


def test_every_broken_kernel_is_reported(adcc_cli, write):
    kernels = [f"@ti.kernel\ndef k{n}():\n    print({body})\n" for n, body in enumerate(["one", "1", "two"])]
    done = adcc_cli("dump-ir", write("k.py", "import adcc as ti\n", *kernels))
    assert (done.returncode, headings(done)) == (2, [("ir", "k1")])
    assert re.findall(r"k.py:(\d+): error", done.stderr) == ["4", "10"]
