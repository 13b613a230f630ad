"""Counters of `while` loops, in random loops with exits, against the same text run as Python."""

import random

import numpy as np
import pytest

import adcc as ti
from tests.support import define, field


def random_loop(seed):
    pick = random.Random(seed).choice

    def test():
        return pick(["x[i, n] > 6", "x[i, n] < 2", "j > 5", "k < -3", "j + k == 4", "x[i, n] > 3 and j > 2"])

    lines = [
        *(pick(["j += 1", "j += 2", "j = j + k", f"if {test()}: j += 1"]) for _ in range(pick([1, 1, 2]))),
        *(pick(["k -= 1", "k += 3", "k = j", "k = 2 - k"]) for _ in range(pick([1, 2]))),
        *(f"if {test()}: {pick(['break', 'break', 'continue'])}" for _ in range(pick([0, 1, 2]))),
        "y[i, 0] = (3 * y[i, 0] + j - k) % 1009",
    ]
    random.Random(seed).shuffle(lines)
    go = pick(["j < 7", "j < x[i, 0]", "j < 9 and k > -4", "(j < 5) | (k < 4)", "not (j >= 8 or k == 6)"])
    head = f"def kernel():\n for i in range(20):\n  j, k, n = {pick(['0', 'i % 3'])}, 1, 0\n  while n < 9 and {go}:"
    return "\n   ".join([head, "n += 1", *lines]) + "\n  y[i, 1], y[i, 2], y[i, 3] = j, k, n"


@pytest.mark.parametrize("first", range(0, 60, 20))
def test_counters_have_pythons_values_inside_the_loop_and_after_it(first):
    for seed in range(first, first + 20):
        ti.init()
        x, expected = np.random.default_rng(seed).integers(0, 10, (20, 10), np.int32), np.zeros((20, 4), np.int32)
        y, scope = field(expected), {"x": x, "y": expected}
        define(random_loop(seed), x=field(x), y=y)()
        exec(random_loop(seed), scope)
        scope["kernel"]()
        np.testing.assert_array_equal(y.to_numpy(), expected, random_loop(seed))
