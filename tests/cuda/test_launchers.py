"""What `adcc compile --arch cuda` gives to C programs."""

import shutil
import subprocess

import numpy as np
import pytest

from tests.cli.test_compile import MODEL
from tests.cuda_host import exported

CALLER = r"""
    #include <stdio.h>
    #include <string.h>
    #include <cuda_runtime.h>
    #include "model.h"
    #include "other.h"
    #define CHECK(call) if (call) return fprintf(stderr, "line %d", __LINE__), 1
    static double start[model_p_SIZE];

    static double *on_gpu(const double *values, size_t count) {
        void *memory;
        cudaMalloc(&memory, 8 * count);
        values ? cudaMemcpy(memory, values, 8 * count, cudaMemcpyDefault) : cudaMemset(memory, 0, 8 * count);
        return (double *)memory;
    }

    static double at(const double *element) {
        double value;
        cudaMemcpy(&value, element, 8, cudaMemcpyDefault);
        return value;
    }

    int main(void) {
        const double first[] = {0.5, 0.75, 1.0}, one = 1;
        for (int i = 0; i < 20000; i++)
            for (int c = 0; c < 2; c++) start[model_p_index(i, c)] = (2 * i + c) / 20000.0;
        model_fields f;
        f.p = on_gpu(start, model_p_SIZE), f.p_grad = on_gpu(0, model_p_SIZE);
        f.loss = on_gpu(0, 1), f.loss_grad = on_gpu(&one, 1);
        double *gain = on_gpu(first, 3), *first_gain = on_gpu(first, 3), *gain_grad = on_gpu(0, 3), peeked, unused;
        cudaStream_t stream;
        cudaStreamCreate(&stream);
        model_context *c = model_open(stream);
        CHECK(model_step(c, &f, 0.25f, gain, 3, true) || model_energy(c, &f) || model_peek(c, &f, 77, &peeked));
        CHECK(model_wait(c));
        CHECK(model_peek(c, &f, 20000, &unused) || model_energy(c, &f));  // which the failure cancels
        CHECK(model_wait(c) != 1 || !strstr(model_error(c), "out-of-bounds"));
        CHECK(model_energy_grad(c, &f));
        f.p = on_gpu(start, model_p_SIZE);
        CHECK(model_step_grad_from_start(c, &f, 0.25f, first_gain, gain_grad, 3, true) || model_wait(c));
        CHECK(at(f.p + 9) != start[9] || at(first_gain + 1) != 0.75);
        printf("%.17g %.17g %.17g ", at(f.loss), peeked, at(f.p_grad + model_p_index(77, 1)));
        printf("%.17g %.17g %.17g %.17g\n", at(gain_grad), at(gain_grad + 1), at(gain_grad + 2), at(gain + 1));
        f.p_grad = on_gpu(0, model_p_SIZE);
        CHECK(model_peek_grad(c, &f, 5, 3.0) || model_wait(c));
        CHECK(at(f.p_grad + model_p_index(5, 0)) != 3.0 * start[model_p_index(5, 1)]);
        model_close(c);

        const double numbers[] = {9, 100};
        double *x = on_gpu(numbers, 2), *x_grad = on_gpu(0, 2), *y = on_gpu(0, 2), *y_grad = on_gpu(numbers, 2);
        other_context *d = other_open(stream);
        CHECK(other_open_2(d, x, 2, y, 2, 2.5f, 7) || other_open_grad(d, x, x_grad, 2, y, y_grad, 2, 2.5f, 7));
        CHECK(other_wait(d) || at(y + 1) != 100 / 64. || at(x_grad) != 9 / 8.);
        other_close(d);
    }
"""
OTHER = """
    import adcc as ti
    Array = ti.types.ndarray(ti.f64, 1, needs_grad=True)

    @ti.kernel
    def open(host: Array, block: Array, context: ti.f32, word: ti.u8):
        for i in range(min(int(context), ti.math.popcnt(word), ti.math.clz(word))):
            x = host[i]
            while x * x > 4:
                x = x * 0.5
            block[i] = x
"""


@pytest.fixture
def sources(adcc_cli, write, tmp_path):
    files = write("model.py", MODEL), write("other.py", OTHER)
    done = adcc_cli("compile", *files, "--arch", "cuda", "--emit", "cu,h", "-o", ".")
    assert done.returncode == 0, done.stderr
    return [write("main.cpp", CALLER), tmp_path / "model.cu", tmp_path / "other.cu"]


@pytest.mark.parametrize("where", ["stand-in", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_program_gets_what_python_gets(request, adcc_cli, sources, tmp_path, where):
    request.getfixturevalue("real_gpu" if where == "gpu" else "needs_gxx")
    if where == "gpu":
        if not shutil.which("nvcc"):
            pytest.skip("nvcc is not installed")
        subprocess.run(["nvcc", "--fmad=false", "-arch=native", *sources], cwd=tmp_path, check=True)
        done = subprocess.run([tmp_path / "a.out"], capture_output=True, text=True, check=False)
    else:
        done = exported.run(sources, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    from_python = adcc_cli("run", "model.py").stdout
    np.testing.assert_allclose(np.array(done.stdout.split(), float), np.array(from_python.split(), float), rtol=1e-12)


@pytest.mark.skipif(not shutil.which("nvcc"), reason="nvcc is not installed")
def test_nvcc_builds_a_library_that_c_can_call(adcc_cli, write, tmp_path):
    done = adcc_cli("compile", write("other.py", OTHER), "--arch", "cuda", "--emit", "cu,h,so", "-o", ".")
    assert done.returncode == 0, done.stderr
    write("main.c", '#include "other.h"\nint main(void) { other_close(other_open(0)); }')
    strict = ["-std=c11", "-Wall", "-Wextra", "-pedantic", "-Werror"]
    for command in (["gcc", *strict, "main.c", "./other.so"], ["./a.out"], ["nvcc", "-c", "other.cu"]):
        ran = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
        assert (ran.returncode, ran.stderr) == (0, "")


def test_compile_warns_of_a_loop_on_one_thread(adcc_cli, write):
    program = """
        import adcc as ti
        x, at = ti.field(float, 50, needs_grad=True), ti.field(int, 50)

        @ti.kernel
        def chain():
            for i in range(1, 50):
                x[i] = ti.sin(x[i - 1])

        @ti.kernel
        def in_place():
            for i in x:
                x[at[i]] = ti.sin(x[at[i]])
    """
    done = adcc_cli("compile", write("p.py", program), "--arch", "cuda", "--emit", "cu")
    assert (done.returncode, done.stderr.count("warning[one-thread]")) == (0, 1)
    assert "this loop runs on one GPU thread" in done.stderr
