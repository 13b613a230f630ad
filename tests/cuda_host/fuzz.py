"""python -m tests.cuda_host.fuzz COUNT [FIRST_SEED [FAMILY]]: holds that many random programs on CUDA to the oracle."""

import itertools
import random
import sys
from collections import Counter
from contextlib import nullcontext
from unittest import mock

import adcc as ti
from adcc.compiler.passes import Variant
from adcc.lang import registry
from adcc.offload.cuda import accumulations, separate_sums
from tests.cuda_host import host_driver, install
from tests.fuzz import strategies
from tests.fuzz.compare import Loaded, Unsuitable, bits, compare_first_order, generated, strict_warnings
from tests.fuzz.oracle import MayFail, Oracle, TooClose


def compare(seed, reorder=lambda order: None, family=None):
    """Values, reverse mode and forward mode. Returns the strategies that it reached.

    `reorder` changes the order in which blocks and threads run.
    """
    choices, programs = random.Random(seed), []
    source = generated(seed, family or ("loops" if seed % 2 else "control flow"))
    deterministic, bounds = choices.random() < 0.5, choices.choice(["error"] * 9 + ["warn"])
    ti.init(ti.cuda, default_fp=ti.f64, offline_cache=False, deterministic=deterministic, bounds=bounds)
    # These programs are so small that their sums would otherwise all fit in each thread's own copies.
    copies = mock.patch.object(accumulations, "_MOST_COPIES_PER_THREAD", choices.choice([0, 1, 256]))
    least = {"_LEAST_WORK": 1, "_LONG_LOOP": 2, "_FEWEST_TERMS": choices.choice([1, 2])}
    least |= {"_FEW_ELEMENTS": choices.choice([1, 4]), "_FEW_THREADS": choices.choice([4, 1 << 15, 1 << 15])}
    separated = mock.patch.multiple(separate_sums, **least) if choices.random() < 0.75 else nullcontext()
    in_blocks = mock.patch.object(accumulations, "_LEAST_UPDATES_IN_SHARED", choices.choice([0, 16]))
    observed = mock.patch.object(registry, "compile_observers", [lambda kernel, args, made: programs.append(made)])
    with copies, separated, in_blocks, observed, strict_warnings():
        program = Loaded(source, seed)
        reorder(seed)
        try:
            found = compare_first_order(program, Oracle(source, lenient=bounds == "warn"))
        except (TooClose, MayFail):
            raise Unsuitable from None
        if found and deterministic:
            reorder(seed + 1)
            again = bits(program.gradients(found[1]), program.values())
            assert again == found[2], "the bits depend on the order of the threads"
        kernels = [made.pipeline.device_kernel(Variant(way)) for made in programs for way in ("forward", "adjoint")]
    return {name for kernel in kernels for name in strategies.reached(kernel.flattened, on_cuda=True)}


def main(count, first_seed=0, family=None):
    install()
    compared = failed = 0
    reached = Counter(dict.fromkeys(sorted(strategies.ON_CUDA), 0))
    for seed in itertools.count(first_seed):
        try:
            reached.update(compare(seed, lambda order: setattr(host_driver(), "order_of_threads", order), family))
        except Unsuitable:
            continue
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:600]}", flush=True)
        compared += 1
        if compared == count or compared % 100 == 0:
            print(f"seeds {first_seed} to {seed}: {compared - failed} passed, {failed} failed", flush=True)
        if compared == count:
            print(", ".join(f"{name} {number}" for name, number in reached.items()))
            return bool(failed)
    return None


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:3]), *sys.argv[3:]))
