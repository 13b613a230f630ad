"""Long functions are cut into short ones, which give the same bits."""

import re

import numpy as np
import pytest

import adcc as ti
from adcc.compiler import toolchain
from adcc.compiler.passes import Variant
from adcc.emit.llvm import outline
from adcc.emit.llvm.target import host_target
from tests.fuzz.compare import Loaded, trial_for
from tests.fuzz.machines import short_functions
from tests.support import close, define, field, noise

CHAIN = "def kernel():\n for i in x:\n  s = x[i]\n  for k in ti.static(range(N)):\n   {}\n  loss[None] += s"


def llvm(kernel, direction):
    return kernel._specialise()[0].pipeline.llvm(Variant(direction), host_target())


def test_a_long_kernel_reaches_llvm_in_short_functions_and_has_the_right_gradient():
    start = noise(19)
    x, loss = field(start), field(0.0)
    kernel = define(CHAIN.format("s = s * x[i] + 0.125"), x=x, loss=loss, N=700)
    with ti.ad.Tape(loss):
        kernel()
    value, slope = start, 1.0
    for _ in range(700):
        value, slope = value * start + 0.125, slope * start + value
    close(x.grad, slope)
    lengths = [body.count("\n") for body in re.findall(r"(?ms)^define .*?^}", llvm(kernel, "adjoint"))]
    assert sum(lengths) > 2 * outline.LIMITS.whole > 2 * max(lengths)


def test_many_sines_are_calls_of_one_copy():
    def copies(count):
        kernel = define(CHAIN.format("s = ti.sin(s)"), x=field(noise(64)), loss=field(0.0), N=count)
        return toolchain.optimised_text(llvm(kernel, "forward"), host_target()).count("@llvm.fabs")

    assert copies(200) == copies(100) < copies(10)


def test_an_error_in_a_part_stops_the_launch():
    ti.init(offline_cache=False)
    x, ids = field(np.zeros(8)), field([0, 1, 9, 3])
    kernel = define("def kernel():\n for k in ti.static(range(4)): x[ids[k]] = k + 1", x=x, ids=ids)
    with short_functions(), pytest.raises(ti.AdccError, match="out of bounds"):
        assert "kernel.part" in llvm(kernel, "forward")
        kernel()
        ti.sync()
    assert x.to_numpy()[3] == 0


@pytest.mark.parametrize("seed", range(6))
def test_cutting_changes_no_bit_of_a_random_program(seed):
    def outcome():
        ti.init(default_fp=ti.f64, offline_cache=False, bounds="warn")
        program = Loaded(trial_for(seed, ["loops", "control flow"][seed % 2]).source, seed)
        gradients = program.gradients(program.random_direction())
        return [array.tobytes() for array in (*gradients.values(), *program.values().values())]

    whole = outcome()
    with short_functions():
        assert outcome() == whole
