"""Integer values as linear combinations of other values."""

from __future__ import annotations

from collections.abc import Callable

from adcc.ir.builder import Builder
from adcc.ir.nodes import Const, Value, const
from adcc.ir.rewrite import pure_ancestors
from adcc.ir.types import I32, I64, DType

_MOST_TERMS = 12


class Affine:
    """`constant` plus a whole multiple of each atom in `terms`, in exact arithmetic. Immutable."""

    __slots__ = ("constant", "terms")

    def __init__(self, constant: int = 0, terms: dict[Value, int] | None = None) -> None:
        self.constant = constant
        self.terms = terms or {}

    def __repr__(self) -> str:
        return " + ".join([*(f"{factor}*{atom}" for atom, factor in self.terms.items()), str(self.constant)])

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Affine) and self.constant == other.constant and self.terms == other.terms

    def __hash__(self) -> int:
        return hash((self.constant, frozenset(self.terms.items())))

    def __add__(self, other: Affine | int) -> Affine:
        if isinstance(other, int):
            return Affine(self.constant + other, self.terms)
        if not other.terms:
            return Affine(self.constant + other.constant, self.terms)
        terms = dict(self.terms)
        for atom, factor in other.terms.items():
            terms[atom] = terms.get(atom, 0) + factor
            if not terms[atom]:
                del terms[atom]
        return Affine(self.constant + other.constant, terms)

    def __mul__(self, factor: int) -> Affine:
        if factor == 1:
            return self
        return Affine(self.constant * factor, {atom: own * factor for atom, own in self.terms.items() if factor})

    def __neg__(self) -> Affine:
        return self * -1

    def __sub__(self, other: Affine | int) -> Affine:
        return self + -other

    @classmethod
    def of(cls, atom: Value) -> Affine:
        return cls(atom.value) if isinstance(atom, Const) else cls(0, {atom: 1})

    def modulo(self, dtype: DType) -> Affine:
        """The congruent form whose numbers the type can hold."""
        least, greatest = dtype.limits
        if all(least <= number <= greatest for number in (self.constant, *self.terms.values())):
            return self
        factors = {atom: int(dtype.convert(factor)) for atom, factor in self.terms.items()}
        return Affine(int(dtype.convert(self.constant)), {atom: factor for atom, factor in factors.items() if factor})

    @property
    def number(self) -> int | None:
        """The value, if it is a constant."""
        return None if self.terms else self.constant

    def only(self, keep: Callable[[Value], bool]) -> Affine:
        """The terms whose atoms pass the test, without the constant."""
        return Affine(0, {atom: factor for atom, factor in self.terms.items() if keep(atom)})

    def build(self, b: Builder, copy_of: Callable[[Value], Value], dtype: DType = I64) -> Value:
        terms = (b.op("mul", b.cast(copy_of(atom), dtype), factor) for atom, factor in self.terms.items())
        total = b.reduce("add", terms, const(0, dtype))
        return b.op("add" if self.constant >= 0 else "sub", total, abs(self.constant))


class Forms:
    """Finds and remembers the affine forms of values.

    Integers wrap, so a value is only congruent to its form, modulo 2**bits. `Ranges` proves that they are equal, and
    `wrapping.py` makes sure that they are for indices and dividends.
    """

    def __init__(self) -> None:
        self._known: dict[Value, Affine] = {}
        self._wrapped: dict[tuple[Affine, DType], Value] = {}  # one atom for equal values in different blocks

    def __call__(self, value: Value) -> Affine:
        known = self._known
        if value not in known:
            # Operands first, so that a long unrolled sum does not recurse.
            for stmt in pure_ancestors(value, lambda other: other in known or other.dtype not in (I32, I64)):
                form = self._find(stmt.result).modulo(stmt.result.dtype)
                known[stmt.result] = form if len(form.terms) <= _MOST_TERMS else Affine.of(stmt.result)
            if value not in known:
                known[value] = self._find(value)
        return known[value]

    def _find(self, value: Value) -> Affine:
        stmt = value.stmt
        if stmt is not None and value.dtype in (I32, I64):
            if stmt.op in ("add", "sub", "mul"):
                a, b = self(stmt.args[0]), self(stmt.args[1])
                if stmt.op != "mul":
                    return a + b if stmt.op == "add" else a - b
                if not (a.terms and b.terms):
                    return a * b.constant if a.terms else b * a.constant
            elif stmt.op == "wrapped":
                return Affine.of(self._wrapped.setdefault((self(stmt.args[0]), value.dtype), value))
            elif stmt.op == "neg":
                return -self(stmt.args[0])
            elif stmt.op == "cast" and stmt.args[0].dtype is I64:
                return self(stmt.args[0])
            elif stmt.op == "cast" and stmt.args[0].dtype is I32:
                narrow = self(stmt.args[0])
                if not narrow.constant and [(atom.dtype, k) for atom, k in narrow.terms.items()] == [(I32, 1)]:
                    return narrow  # a sum would have wrapped at 32 bits, not at 64
        return Affine.of(value)
