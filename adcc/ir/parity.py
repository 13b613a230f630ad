"""Tells accesses apart by which integers are odd, as a red-black sweep does. Wrapping changes no parity."""

from __future__ import annotations

import functools
import operator
from collections.abc import Iterable

from adcc.ir.digits import residue
from adcc.ir.nodes import Value
from adcc.ir.survey import Guard, Site, Survey, integer_comparisons

# Unknown bits whose sum is meant, modulo 2. None stands for the number 1.
_Parity = frozenset[Value | None]
_ONE: _Parity = frozenset([None])
_DEEPEST = 4


class Parities:
    def __init__(self, survey: Survey) -> None:
        self.survey = survey
        self._of: dict[tuple[Value, int], _Parity] = {}
        self._even: dict[tuple[Guard, ...], list[_Parity]] = {}

    def never_meet(self, a: Site, b: Site, depth: int) -> bool:
        """Whether equal indices would contradict the conditions, given equal values outside the loop at `depth`."""
        level = self.survey.level

        def at(side: int, parity: _Parity) -> frozenset[object]:
            return frozenset(bit if bit is None or level(bit) < depth else (bit, side) for bit in parity)

        sums = [at(side, parity) for side, site in enumerate((a, b)) for parity in self._known_even(site.guards)]
        sums += [at(0, self.of(x)) ^ at(1, self.of(y)) for x, y in zip(a.stmt.indices, b.stmt.indices, strict=True)]
        return _contradict(sums)

    def of(self, value: Value, depth: int = 0) -> _Parity:
        if (value, depth) not in self._of:
            form = self.survey.form(value)
            odd = [self._of_atom(atom, depth) for atom, factor in form.terms.items() if factor % 2]
            self._of[value, depth] = functools.reduce(operator.xor, odd, _ONE if form.constant % 2 else frozenset())
        return self._of[value, depth]

    def _of_atom(self, atom: Value, depth: int) -> _Parity:
        stmt = atom.stmt
        if stmt is not None and depth < _DEEPEST:
            found = residue(atom)
            if stmt.op == "wrapped" or (found and found[1] % 2 == 0):
                return self.of(stmt.args[0], depth + 1)
            if stmt.op == "xor":
                return self.of(stmt.args[0], depth + 1) ^ self.of(stmt.args[1], depth + 1)
        return frozenset([atom])

    def _known_even(self, guards: tuple[Guard, ...]) -> list[_Parity]:
        if guards not in self._even:
            self._even[guards] = [
                self.of(left) ^ self.of(right) ^ (_ONE if op == "ne" else frozenset())
                for op, left, right in integer_comparisons(guards)
                if op == "eq" or (op == "ne" and self._is_bit(left) and self._is_bit(right))
            ]
        return self._even[guards]

    def _is_bit(self, value: Value) -> bool:
        found = residue(value)
        return found[1] == 2 if found else self.survey.form(value).number in (0, 1)


def _contradict(sums: Iterable[frozenset[object]]) -> bool:
    """Whether the sums cannot all be even, by Gaussian elimination."""
    pivots: list[tuple[object, frozenset[object]]] = []
    for bits in sums:
        rest = functools.reduce(lambda rest, pivot: rest ^ pivot[1] if pivot[0] in rest else rest, pivots, bits)
        if rest == _ONE:
            return True
        if rest:
            pivots.append((next(bit for bit in rest if bit is not None), rest))
    return False
