"""Every loop body of two accesses to one field, compiled against the interpreter and the oracle, both ways."""

import itertools

import pytest

from tests.fuzz.compare import Trial, compare

ACCESSES = {
    "load": "held = a[{}]",
    "store": "a[{}] = 0.5 * b[i] + held",
    "copy": "a[{}] = b[i]",
    "clear": "a[{}] = 0.0",
    "accumulate": "a[{}] += 0.25 * b[i]",
}
SHAPES = {
    "straight": "{}\n{}",
    "first guarded": "if b[i] > 0:\n {}\n{}",
    "second guarded": "{}\nif b[i] > 0:\n {}",
    "both guarded": "if b[i] > 0:\n {}\n {}",
    "two arms": "if b[i] > 0:\n {}\nelse:\n {}",
    "two branches": "if b[i] > 0:\n {}\nif i % 3:\n {}",
}
INDICES = {
    "own": ("i", "i"),
    "next": ("i", "i + 1"),
    "previous": ("i + 1", "i"),
    "backwards": ("19 - i", "19 - i"),
    "strided": ("2 * i", "2 * i + 1"),
    "one element": ("3", "3"),
    "through data": ("ids[i]", "ids[i]"),
}

# 19 iterations are some whole vectors and a masked one, at every width.
PROGRAM = """
a, b, out = (ti.field(ti.f64, size, needs_grad=True) for size in (38, 19, 19))
ids, loss = ti.field(ti.i32, 19), ti.field(ti.f64, (), needs_grad=True)
DATA = dict(a=a, b=b, out=out, ids=ids, loss=loss)
@ti.kernel
def body():
    for i in range(19):
        held = b[i] * b[i]
        {}
        out[i] = held * b[i]
def run():
    body()
"""


@pytest.mark.parametrize("indices", INDICES)
@pytest.mark.parametrize("shape", SHAPES)
def test_small_bodies(shape, indices):
    for seed, pair in enumerate(itertools.product(ACCESSES.values(), repeat=2)):
        body = SHAPES[shape].format(*map(str.format, pair, INDICES[indices]))
        source = PROGRAM.format(body.replace("\n", "\n        "))
        try:
            compare(Trial(source, seed, forward_mode=False, steps=("offload",)))
        except AssertionError as error:
            error.add_note(body)
            raise
