"""Python's own run of a function is the oracle for its native form."""

from __future__ import annotations

import ctypes
import itertools

import pytest

from adcc.runtime import native
from adcc.runtime.native import words
from adcc.runtime.native.words import Word, inline, module_text, record, stack

LIMIT = 7


@record
class Pair(ctypes.Structure):
    first: Word
    second: Word


@inline
def _clamped(a: Word) -> Word:
    return max(-LIMIT, min(a, LIMIT))


@words.native
def mixed(a: Word, b: Word) -> Word:
    total = 0
    for k in range(a, b, 2):
        if k == 3 or (k > 4 and not k & 1):
            continue
        while True:
            total += _clamped(k * a) << 2 if total < 9 else -(total >> 1)
            if total != 12:
                break
    a, b = b, a
    return total ^ (a - b) | (a <= b)


@words.native
def exchange(pair: Pair) -> Word:
    kept = stack(2)
    kept[0], kept[1] = pair.first, pair.second
    pair.first, pair.second = kept[1], kept[0]
    return pair.first // pair.second


@words.native
def unfit(a: Word) -> Word:
    return [a]


def function(name, arity):
    return ctypes.CFUNCTYPE(*[ctypes.c_int64] * (arity + 1))(native.compiled(mixed, exchange).address(name))


def test_control_flow_and_arithmetic():
    cases = list(itertools.product(range(-6, 0), range(-3, 12)))
    assert list(itertools.starmap(function("mixed", 2), cases)) == list(itertools.starmap(mixed, cases))


def test_records_and_division():
    pair = Pair(2, -7)
    assert function("exchange", 1)(ctypes.addressof(pair)) == -3
    assert (pair.first, pair.second) == (-7, 2)


def test_what_has_no_native_form_is_refused():
    with pytest.raises(SyntaxError, match="unfit"):
        module_text([unfit])
