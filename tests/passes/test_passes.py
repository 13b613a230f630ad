from pathlib import Path

import pytest

from adcc.compiler.passes import PASSES
from tests.passes.round_trip import check_every_pass, check_round_trip, decompositions, random_programs
from tests.passes.text_cases import CASES, SEPARATOR, product

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_a_pass_gives_the_text_that_its_case_has(case):
    assert product(case) == case.read_text().partition(SEPARATOR)[2]


def test_every_pass_has_a_case_and_a_row_in_the_manual():
    names = {name for passes in PASSES.values() for name in passes}
    assert names == {case.name.partition(".")[0] for case in CASES}
    manual = (ROOT / "docs/compiler.md").read_text()
    assert [name for name in names if f"`{name}`" not in manual] == []


@pytest.mark.parametrize("seed", range(5))
def test_every_pass_makes_valid_ir_that_reads_back(seed):
    programs = random_programs(seed)
    assert programs
    for program in programs:
        check_every_pass(program)


@pytest.mark.parametrize("seed", range(25))
def test_a_random_program_compiles_the_same_from_its_dump(seed):
    programs = random_programs(seed)
    assert programs
    for program in programs:
        check_round_trip(program)


def test_hand_written_derivatives_read_back():
    for program in decompositions():
        check_round_trip(program)
    check_every_pass(program)
