"""The index of accesses finds every pair that really meets."""

import itertools
import random

import pytest

import adcc as ti
from adcc.ir.dependence import Dependence
from adcc.ir.survey import Survey
from tests.support import define, product_of

TERMS = [
    "0",
    "i",
    "j",
    "t",
    "t + i",
    "2 * i",
    "4 * i + j",
    "6 * i - j",
    "8 * j + i + t",
    "12 * i + 2 * j",
    "-i",
    "2 * t",
]
TRIPS = list(itertools.product(range(3), range(4)))


@pytest.mark.parametrize("seed", range(25))
def test_no_pair_that_meets_is_missed_and_the_spread_holds_for_all(seed):
    draw = random.Random(seed)
    pools = [draw.sample(TERMS, draw.choice([1, 1, 2, 3, 12])) for _ in range(2)]
    places = [", ".join(f"{draw.choice(pool)} + {draw.randrange(6)}" for pool in pools) for _ in range(16)]
    body = "".join(f"\n   u[{place}] += 1.0" for place in places)
    kernel = define(
        f"def kernel(t: int):\n for i in range(3):\n  for j in range(4):{body}", u=ti.field(float, (64, 64))
    )
    survey = Survey(*product_of("parse", kernel, 1).stages)
    dependence, (sites,) = Dependence(survey), survey.accesses.values()
    elements = [{(i, j): eval(place, {"i": i, "j": j, "t": seed % 3}) for i, j in TRIPS} for place in places]
    ((low, high),) = dependence.spread(sites, 1)
    for site, own in zip(sites, elements, strict=True):
        meeting, crossing = (
            [{other.stmt for other in find(site, depth, bool)} for depth in (1, 2)]
            for find in (dependence.meeting, dependence.crossing)
        )
        following = {other.stmt for other in dependence.following(site, bool)}
        for other, theirs in zip(sites, elements, strict=True):
            for here, there in (pair for pair in itertools.product(TRIPS, TRIPS) if own[pair[0]] == theirs[pair[1]]):
                assert other.stmt in meeting[0] and low <= there[0] - here[0] <= high
                if here[0] != there[0]:
                    assert other.stmt in crossing[0]
                    continue
                assert other.stmt in (meeting if here == there else crossing)[1]
                assert other.stmt in following or (there[1], other.order) <= (here[1], site.order)
