"""Rolling a tape's operations into loops, and laying out its workspace."""

import itertools
import random

import pytest

from adcc.driver.export.tape.dispatch import dispatched
from adcc.driver.export.tape.loops import Counter, Loop, Table, roll
from adcc.driver.export.tape.operations import Allocation, Operation, Upload
from adcc.driver.export.tape.workspace import lay_out

OPS = {
    "add": lambda a, b: a + b, "mul": lambda a, b: a * b, "div": lambda a, b: a // b, "rem": lambda a, b: a % b,
    "excess": lambda a, b: max(a - b, 0), "equal": lambda a, b: int(a == b),
}  # fmt: skip


def value(formula, counters):
    if isinstance(formula, int):
        return formula
    if isinstance(formula, Counter):
        return counters[formula.depth]
    if isinstance(formula, Table):
        return formula.numbers[value(formula.position, counters)]
    return OPS[formula.op](value(formula.a, counters), value(formula.b, counters)) % 2**64


def unrolled(nodes, counters=()):
    for node in nodes:
        if isinstance(node, Loop):
            for trip in range(value(node.trips, counters)):
                yield from unrolled(node.body, (*counters, trip))
        else:
            yield node.key, [value(word, counters) for word in node.words]


def size(tree):
    return sum(map(size, tree)) if isinstance(tree, (tuple, list)) else 1


def rolled(items):
    nodes = roll([key for key, _ in items], [words for _, words in items])
    assert list(unrolled(nodes)) == list(unrolled(dispatched(nodes))) == items
    return nodes


def random_keys(rng, depth):
    if not depth or rng.random() < 0.3:
        return [rng.choice("abc")]
    return [key for _ in range(rng.randint(1, 3)) for key in random_keys(rng, depth - 1)] * rng.randint(1, 6)


@pytest.mark.parametrize("seed", range(4))
def test_any_sequence_comes_back(seed):
    rng = random.Random(seed)
    assert rolled([]) == []
    for _ in range(50):
        period, bend = rng.randint(1, 9), rng.randint(0, 40)
        items = [
            (key, [7, -8 * k % 2**64, k % period, k // period, min(k, bend), rng.getrandbits(64)])
            for k, key in enumerate(random_keys(rng, 3))
        ]
        rolled(items)


@pytest.mark.parametrize(
    "word",
    [lambda t: t, lambda t: t % 2, lambda t: 10**6 - t, lambda t: t // 3, lambda t: 5 * (t > 40), lambda t: t or 9],
)
def test_size_does_not_depend_on_the_trips(word):
    def items(frames):
        for frame in range(frames):
            yield from (("substep", [word(7 * frame + k), frame]) for k in range(7))
            yield "frame", [word(frame)]

    assert size(rolled(list(items(60)))) == size(rolled(list(items(600))))


def test_a_sequence_without_a_period_shares_its_code():
    rng, items = random.Random(0), []
    for _ in range(300):
        start = rng.randrange(1000)
        items += [
            ("restore", [start]),
            *(("step", [start + k, k % 3, rng.getrandbits(9)]) for k in range(rng.randint(3, 90))),
        ]
    (loop,) = dispatched(rolled(items))
    assert len(loop.body) < 40


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("share", [1.25, 3])
def test_allocations_that_live_together_lie_apart(seed, share):
    rng = random.Random(seed)
    lives = {Allocation(rng.choice([1, 24, 9000])): sorted(rng.choices(range(200), k=2)) for _ in range(150)}
    operations = [Operation(Upload(0), (), tuple(one for one in lives if time in lives[one])) for time in range(200)]
    peak = max(sum(one.size for one, (first, last) in lives.items() if first <= time <= last) for time in range(200))
    offsets, total = lay_out(operations, (), limit := share * peak)
    for a, b in itertools.combinations(lives, 2):
        if lives[a][0] <= lives[b][1] and lives[b][0] <= lives[a][1]:
            assert offsets[a] + a.size <= offsets[b] or offsets[b] + b.size <= offsets[a]
    assert max(offsets[one] + one.size for one in lives) <= total <= limit
