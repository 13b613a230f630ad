"""python -m tests.cuda_host.fuzz COUNT [FIRST_SEED]: holds that many random programs on CUDA to the oracle."""

import itertools
import random
import sys
import warnings
from unittest import mock

import numpy as np

import adcc as ti
from adcc.offload.cuda import accumulations
from tests.cuda_host import host_driver, install
from tests.fuzz.compare import Loaded, Unsuitable
from tests.fuzz.generate import generate
from tests.fuzz.oracle import Oracle, TooClose

_STEEPEST = 1e4


def compare(seed, reorder=lambda order: None):
    """Values, reverse mode and forward mode. `reorder` changes the order in which blocks and threads run."""
    choices, source = random.Random(seed), generate(seed)
    deterministic, bounds = choices.random() < 0.5, choices.choice(["error"] * 9 + ["warn"])
    ti.init(ti.cuda, default_fp=ti.f64, offline_cache=False, deterministic=deterministic, bounds=bounds)
    # These programs are so small that their sums would otherwise all fit in each thread's own copies.
    copies = mock.patch.object(accumulations, "_MOST_COPIES_PER_THREAD", choices.choice([0, 1, 256]))
    with copies, warnings.catch_warnings(action="error"):
        program = Loaded(source, seed)
        direction, weights = program.random_direction(), program.random_direction()
        values, slopes = _expected(source, program.start, direction)
        reorder(seed)
        gradients = program.gradients(weights)
        got = program.values()
        _agree(got, values)
        _agree({"reverse mode": _dot(gradients, direction)}, {"reverse mode": _dot(slopes, weights)})
        _agree(program.along(ti.ad.jvp, None, direction), slopes)
        if deterministic:
            reorder(seed + 1)
            again = program.gradients(weights), program.values()
            assert _bits(*again) == _bits(gradients, got), "the bits depend on the order of the threads"


def _expected(source, start, direction):
    try:
        values, slopes = Oracle(source).run(start, direction)
    except TooClose:
        raise Unsuitable from None
    if max(np.abs(slope).max() for slope in slopes.values()) > _STEEPEST:
        raise Unsuitable
    return values, slopes


def _dot(a, b):
    return sum(np.sum(a[name] * b[name]) for name in b)


def _bits(*groups):
    return [array.tobytes() for group in groups for array in group.values()]


def _agree(got, expected):
    for name, array in expected.items():
        np.testing.assert_allclose(got[name], array, 1e-9, 1e-9, equal_nan=False, err_msg=name)


def main(count, first_seed=0):
    install()
    compared = failed = 0
    for seed in itertools.count(first_seed):
        try:
            compare(seed, lambda order: setattr(host_driver(), "order_of_threads", order))
        except Unsuitable:
            continue
        except Exception as error:
            failed += 1
            print(f"seed {seed}: {type(error).__name__}: {str(error)[:600]}", flush=True)
        compared += 1
        if compared == count or compared % 100 == 0:
            print(f"seeds {first_seed} to {seed}: {compared - failed} passed, {failed} failed", flush=True)
        if compared == count:
            return bool(failed)
    return None


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
