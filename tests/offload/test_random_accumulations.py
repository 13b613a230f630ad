"""Random patterns of accumulation, offloaded and interpreted, which finds a race between chunks without threads."""

import random
from dataclasses import replace

import numpy as np
import pytest

import adcc as ti
from adcc.compiler.options import Options
from adcc.compiler.passes import Variant
from adcc.compiler.pipeline import Pipeline
from adcc.emit.llvm.target import host_target
from tests.interpreter import interpret
from tests.support import define, field

SIDE = 48


def random_kernel(seed):
    pick = random.Random(seed).choice
    extents = pick([(40,), (40,), (20, 9), (9, 20), (18, 17), (20, 2)])
    own = ["i", "j"][: len(extents)]

    def index(names):
        name, shift = pick(names), pick([0, 1, 2, 5])
        return pick(
            [
                *[f"{name} + {shift}"] * 6,
                *[str(shift)] * 3,
                f"t + {shift}",
                f"{name} // 2",
                f"({name} + {shift}) % 7",
                f"max({name} - {shift}, 0)",
                f"{SIDE - 1} - {name}",
                f"({name} + {pick(names)}) // 2",
                f"table[{name}]",
            ]
        )

    def update(names, usual):
        guard = pick(["True", "True", "{} == 3", "{} < 4", "{} > 6", "{} % 2 == 0", "table[{}] > 9"])
        at = [index(names) if pick([0, 0, 1]) else same for same in usual]
        return f"if {guard.format(pick(names))}: y[{', '.join(at)}] += x[{index(names)}, {index(names)}]"

    def overwrite(names):
        """Costly, so that what need not run in order is taken out of the serial loop."""
        source = pick(["x[{}]", "x[{}]", "y[{}]", "ti.atomic_add(y[{}], 1)"]).format(f"{index(names)}, {index(names)}")
        value = f"ti.floor(9 * ti.sin({source})) * x[{index(names)}, {index(names)}]"
        return f"{pick('yyz')}[{index(names)}, {index(names)}] {pick(['=', '=', '+='])} {value}"

    usual = [index(own), index(own)]
    body = [update(own, usual) for _ in range(pick([1, 1, 2, 3]))]
    if seed % 3 == 0:
        body[pick([0, 1]) :] = [overwrite(own) for _ in range(pick([1, 2]))]
    elif seed % 3 == 1:
        body[0] += f" * ti.floor(9 * ti.sin(ti.exp(x[i, 0])))\n  y[{index(own)}, {usual[1]}] += 1"
        body.append(f"if {pick(own)} > {pick([-1, 0, 6])}: z[{', '.join([*own, '0'][:2])}] = y[{', '.join(usual)}]")
    if space := pick([None, None, "3", "17", "table[i] % 3", "start[i], start[i + 1]", "table[i], table[i] + 2"]):
        names = [*own, "k", "k"]
        body[: seed % 2] = [f"for k in range({space}):\n   {update(names, [index(names), index(names)])}"]
    return "\n  ".join([f"def kernel(t: int):\n for {', '.join(own)} in ti.ndrange{extents}:", *body])


def check(seed):
    rng = np.random.default_rng(seed)
    ti.init(default_fp=ti.f64)
    names = {name: field(rng.integers(1, 9, (SIDE, SIDE)).astype(float)) for name in "xyz"}  # whose sums are exact
    table = rng.integers(0, 40, SIDE, np.int32)
    names |= {"table": field(table), "start": field(np.sort(table))}
    program = define(random_kernel(seed), **names)._specialise(2)[0]
    target = replace(host_target(), vector_bits=int(rng.choice([128, 256, 512])))
    pipeline = Pipeline(program.kernel, Options(deterministic=seed % 5 > 0, chunk_work=int(rng.choice([4, 40]))))
    replayed = {buffer for stage in pipeline.stage_adjoints for buffer in stage.replayed}
    for variant, restored_later in ((Variant(), ()), (Variant("adjoint"), replayed)):
        results = []
        for kernel in (pipeline.after(name, variant, target).kernel for name in ("adjoint", "offload")):
            memory = {buffer: storage.values.copy() for buffer, storage in program.fields.items()}
            memory |= {buffer.grad: values.copy() for buffer, values in memory.items() if buffer.needs_grad}
            interpret(kernel, memory, [2])
            results.append([values.tolist() for buffer, values in memory.items() if buffer not in restored_later])
        assert results[0] == results[1]


@pytest.mark.parametrize("first", range(0, 150, 10))
def test_chunks_do_not_race_and_the_sums_are_right(first):
    for seed in range(first, first + 10):
        check(seed)
