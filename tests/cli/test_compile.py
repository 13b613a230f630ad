import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
needs_gcc = pytest.mark.skipif(not shutil.which("gcc"), reason="needs gcc")

MODEL = """
    import numpy as np
    import adcc as ti
    ti.init(default_fp=ti.f64)
    N = 20000
    p = ti.Vector.field(2, float, N, needs_grad=True)
    loss = ti.field(float, (), needs_grad=True)

    @ti.kernel
    def step(dt: ti.f32, gain: ti.types.ndarray(float, 1), double: bool):
        scale = 1.0 + double
        for i in p:
            p[i] += dt * ti.sin(p[i].yx) * gain[i % gain.shape[0]]
        for k in gain:
            gain[k] *= gain[k]
            gain[k] = ti.tanh(gain[k]) * scale
        for i in p:
            p[i] *= gain[0]

    @ti.kernel
    def energy():
        for i in p:
            loss[None] += p[i].norm_sqr() / N

    @ti.kernel
    def peek(i: int) -> float:
        return p[i].x * p[i].y

    if __name__ == "__main__":
        p.from_numpy(np.arange(2 * N).reshape(N, 2) / N)
        gain = ti.ndarray(float, 3, needs_grad=True)
        gain.from_numpy(np.array([0.5, 0.75, 1.0]))
        with ti.ad.Tape(loss):
            step(0.25, gain, True)
            energy()
        print(loss[None], peek(77), p.grad[77].y, *gain.grad.to_numpy(), gain[1])
"""

CALLER = r"""
    #include <stdio.h>
    #include <string.h>
    #include "model.h"
    #define CHECK(call) if (call) return __LINE__
    static double p[model_p_SIZE], p_grad[model_p_SIZE], start[model_p_SIZE], loss, loss_grad = 1;

    int main(void) {
        double gain[] = {0.5, 0.75, 1.0}, first_gain[] = {0.5, 0.75, 1.0}, gain_grad[3] = {0}, peeked, unused;
        model_fields f = {.p = p, .p_grad = p_grad, .loss = &loss, .loss_grad = &loss_grad};
        for (int i = 0; i < 20000; i++)
            for (int c = 0; c < 2; c++) p[model_p_index(i, c)] = (2 * i + c) / 20000.0;
        memcpy(start, p, sizeof p);
        CHECK(model_step(&f, 0.25f, gain, 3, true));
        CHECK(model_energy(&f));
        CHECK(model_peek(&f, 77, &peeked));
        CHECK(model_peek(&f, 20000, &unused) != 1 || !strstr(adcc_last_report, "out-of-bounds"));
        CHECK(model_energy_grad(&f));
        memcpy(p, start, sizeof p);
        CHECK(model_step_grad_from_start(&f, 0.25f, first_gain, gain_grad, 3, true));
        CHECK(memcmp(p, start, sizeof p) || first_gain[1] != 0.75);
        printf("%.17g %.17g %.17g ", loss, peeked, p_grad[model_p_index(77, 1)]);
        printf("%.17g %.17g %.17g %.17g\n", gain_grad[0], gain_grad[1], gain_grad[2], gain[1]);
        memset(p_grad, 0, sizeof p_grad);
        CHECK(model_peek_grad(&f, 5, 3.0));
        CHECK(p_grad[model_p_index(5, 0)] != 3.0 * p[model_p_index(5, 1)]);
        return 0;
    }
"""


def build_and_run(folder, source, objects):
    command = ["gcc", "-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror", "-I", folder, source, *objects, "-lm"]
    built = subprocess.run([*command, "-o", folder / "program"], capture_output=True, text=True)
    assert (built.returncode, built.stderr) == (0, "")
    return subprocess.run([folder / "program"], capture_output=True, text=True, check=True).stdout


@needs_gcc
@pytest.mark.parametrize("cpu", ["portable", "native"])
def test_a_c_program_gets_what_python_gets(adcc_cli, write, tmp_path, cpu):
    done = adcc_cli("compile", write("model.py", MODEL), "--arch", "cpu", "--cpu", cpu)
    assert (done.returncode, done.stderr) == (0, "")
    folder = tmp_path / "build/adcc"
    from_c = build_and_run(folder, write("main.c", CALLER), [folder / "model.o"])
    from_python = adcc_cli("run", "model.py").stdout
    np.testing.assert_allclose(np.array(from_c.split(), float), np.array(from_python.split(), float), rtol=1e-12)


@needs_gcc
def test_the_examples_and_awkward_names_link_into_one_program(adcc_cli, write, tmp_path):
    awkward = """
        import adcc as ti
        grids = {"*/ a": ti.field(ti.f16, 2), "/* a": ti.field(ti.u8, 2)}
        größe = ti.field(ti.i64, ())

        @ti.kernel
        def put(fields: ti.i16, I: ti.types.vector(2, ti.i64), unsigned: ti.u8):
            größe[None] = fields + I[0] * I[1] + unsigned
            grids["*/ a"][0] = ti.random() + grids["/* a"][1]

        @ti.kernel
        def put_grad():
            pass
    """
    files = [write("a/2 d.py", awkward), write("b/2 d.py", awkward), ROOT / "kernels"]
    done = adcc_cli("compile", *files, "-o", "out")
    assert (done.returncode, done.stderr) == (0, "")
    folder = tmp_path / "out"
    includes = "".join(f'#include "{header.name}"\n' for header in folder.glob("*.h"))
    body = """
        int main(void) {
            int64_t sum; uint16_t halves[2]; uint8_t bytes[2] = {0};
            a_2_d_fields f = {.gru00f6u00dfe = &sum, .grids_a = bytes, .grids_a_2 = halves};
            return a_2_d_put(&f, -3, 1LL << 33, 2, 200, 0) || sum != (1LL << 34) + 197;
        }
    """
    objects = list(folder.glob("*.o"))
    assert len(objects) == 2 + len(list((ROOT / "kernels").glob("[a-z]*.py")))
    build_and_run(folder, write("main.c", includes, body), objects)


def test_the_manifest_describes_the_outputs(adcc_cli, write, tmp_path):
    write("model.py", MODEL)
    done = adcc_cli("compile", "model.py", "--kernel", "step", "--emit", "h,asm", "-o", "out")
    assert done.stdout.split() == ["out/model.h", "out/model.s", "out/manifest.json"]
    assert len(list((tmp_path / "out").iterdir())) == 3
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert (manifest["version"], manifest["arch"], manifest["target"]["features"]) == (1, "cpu", "")
    ((kernel,), (field,)) = (manifest["files"][0][key] for key in ("kernels", "fields"))
    assert (field["name"], field["dtype"], field["shape"], field["strides"][0]) == ("p", "f64", [20000, 2], 1)
    assert field["size"] == field["strides"][1] + 20000
    assert (kernel["line"], kernel["adjoint"]["from_start"]) == (9, True)
    kinds = [argument["kind"] for argument in kernel["adjoint"]["arguments"]]
    assert kinds == ["scalar", "array", "array", "extent", "scalar"]


def test_a_broken_file_keeps_its_old_outputs_and_spares_the_others(adcc_cli, write, tmp_path):
    write("kernels/a.py", MODEL.replace("p[i].norm_sqr()", "missing"))
    write("kernels/b.py", "import adcc as ti\n@ti.kernel\ndef one() -> int:\n    return 1\n")
    old = write("build/adcc/a.h", "old")
    assert adcc_cli("compile").returncode == 2
    assert old.read_text() == "old"
    assert sorted(path.name for path in old.parent.iterdir()) == ["a.h", "b.h", "b.ll", "b.o", "manifest.json"]
