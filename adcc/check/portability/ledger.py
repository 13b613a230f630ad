"""Memory in which an imitation of Taichi's adjoint notes where it went astray."""

from collections.abc import Hashable, Iterator

from adcc.check.portability.rules import Problem
from adcc.ir.builder import Builder
from adcc.ir.nodes import Value, const
from adcc.ir.types import F64
from adcc.runtime.storage import Storage


class Ledger:
    """A number for each key, up to `size` of them. All start as zero."""

    def __init__(self, size: int) -> None:
        self.storage = Storage.allocate(F64, (size,))
        self.buffer = self.storage.field_buffer("ledger", F64, needs_grad=False)
        self._slots: dict[Hashable, int] = {}
        self._problems: dict[Hashable, Problem] = {}

    def _at(self, key: Hashable) -> list[Value]:
        return [const(self._slots.setdefault(key, len(self._slots)))]

    def get(self, b: Builder, key: Hashable) -> Value:
        return b.load(self.buffer, self._at(key))

    def set(self, b: Builder, key: Hashable, value: Value) -> None:
        b.store(self.buffer, self._at(key), b.cast(value, F64))

    def note(self, b: Builder, problem: Problem, measure: Value) -> None:
        """Keeps the largest measure, which may be a condition."""
        self._problems.setdefault(key := (problem.rule, problem.span), problem)
        self.set(b, key, b.op("max", self.get(b, key), b.cast(measure, F64)))

    def noted(self) -> Iterator[tuple[Problem, float]]:
        measures = ((problem, self.storage.values[self._slots[key]]) for key, problem in self._problems.items())
        return ((problem, float(measure)) for problem, measure in measures if measure)
