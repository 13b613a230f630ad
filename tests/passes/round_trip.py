"""python -m tests.passes.round_trip COUNT [FIRST_SEED]: holds that many random programs' dumps to their kernels.

A dump that is read back must print the same, and compile to the same code, forward and backward, for both targets.
"""

import sys
import warnings
from unittest import mock

import adcc as ti
from adcc.compiler.passes import Context, Unit, Variant
from adcc.driver.dump import Subject, dump
from adcc.driver.session import Session
from adcc.emit.llvm.target import named_target
from adcc.ir.printer import format_kernel
from adcc.ir.reader.dumps import read_dump
from adcc.ir.reader.kernels import read_kernels
from adcc.ir.verify import verify
from adcc.lang import registry
from adcc.runtime.program import Program
from tests.fuzz.compare import Loaded, trial_for
from tests.support import define

TARGETS = {"cpu": (named_target("x86-64-v3"), "llvm"), "cuda": (80, "cuda")}


def random_programs(seed):
    """The kernels that one of `tests.fuzz`'s programs launches. None is compiled or run."""
    trial, programs = trial_for(seed), []
    asked = {"bounds": "warn"} if trial.bounds == "warn" else {}
    ti.init(default_fp=ti.f64, **asked, **({"deterministic": trial.deterministic} if seed % 2 else {}))

    def launch(program, scalars=(), arrays=()):
        return [0] * len(program.kernel.results)

    observed = mock.patch.object(registry, "compile_observers", [lambda kernel, args, made: programs.append(made)])
    with observed, mock.patch.object(Program, "launch", launch), warnings.catch_warnings(action="ignore"):
        Loaded(trial.source, seed).run()
    return programs


def decompositions():
    """Kernels with hand-written derivatives, which the random programs lack."""
    ti.init(default_fp=ti.f32)
    a = ti.Matrix.field(2, 2, ti.f32, 4, needs_grad=True)
    bodies = ["U, S, V = ti.svd(a[i])", "U, V = ti.polar_decompose(a[i])", "S, U = ti.sym_eig(a[i]); V = U"]
    source = "def kernel():\n for i in a:\n  {}\n  a[i] = U @ V.transpose()"
    return [define(source.format(body), a=a)._specialise()[0] for body in bodies]


def text_of(subject, stage, arch):
    return "\n".join(dump(subject, stage, TARGETS[arch][0]))


def read_back(text, arch):
    (listing,) = read_dump(text, "dump.ir")
    verify(listing.kernel)
    return Subject.of_listing(listing, arch, Session())


def check_round_trip(program):
    for arch, (_, code) in TARGETS.items():
        original = Subject.of_program("kernel", "source.py", program, arch)
        text = text_of(original, "ir", arch)
        copy = read_back(text, arch)
        assert text_of(copy, "ir", arch) == text, f"{arch}: the text differs"
        assert text_of(copy, code, arch) == text_of(original, code, arch), f"{arch}: the code differs"


def check_every_pass(program):
    """Each product is valid, and reads back as itself but for remarks."""
    variants = (Variant(), Variant("adjoint"), Variant("standalone"), Variant("adjoint", program.buffers_with_duals()))
    for arch in TARGETS:
        pipeline = Subject.of_program("kernel", "source.py", program, arch).pipeline
        for variant in variants:
            for name, kernel in products(pipeline, variant):
                try:
                    text = code_of(verify(kernel))
                    assert code_of(verify(read_kernels(text)[0].kernel)) == text
                except Exception as error:
                    error.add_note(f"after {name}, for {arch} and {variant.direction}")
                    raise


def products(pipeline, variant):
    unit, context = Unit(pipeline.parsed), Context(pipeline.options, variant, 256)
    yield "parse", unit.kernel
    for name, run in pipeline.passes.items():
        before, unit = unit, run(unit, context)
        if unit.kernel.stages != before.kernel.stages:
            yield name, unit.kernel


def code_of(kernel):
    return "\n".join(line for line in format_kernel(kernel).split("\n") if not line.lstrip().startswith("#"))


def main(count, first_seed=0):
    kernels = failed = 0
    for seed in range(first_seed, first_seed + count):
        try:
            programs = random_programs(seed)
            kernels += len(programs)
            for program in programs:
                check_round_trip(program)
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:600]}", flush=True)
    print(f"seeds {first_seed} to {seed}, {kernels} kernels: {count - failed} passed, {failed} failed")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
