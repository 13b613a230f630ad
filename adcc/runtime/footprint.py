"""The index ranges that a launch touches, as functions of its arguments.

They are needed at every taped launch, so they are compiled to Python expressions. The generated source holds
only numbers and names made here, never the user's text.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from adcc.adjoint.overwrites import StageAdjoint
from adcc.ir.affine import Affine
from adcc.ir.boxes import hull
from adcc.ir.nodes import WRITES, Buffer, Const, Kernel, Role, Value
from adcc.ir.ops import evaluate
from adcc.ir.ranges import Ranges
from adcc.ir.survey import Site, Survey

# The least and the greatest index of the first axis, then of the second, and so on. A buffer with no axes has one
# of length 1, so that its box too can be empty. A box may reach outside its buffer.
Box = Sequence[Any]
BoxOf = Callable[..., Box]


def empty_box(rank: int) -> list[Any]:
    return [math.inf, -math.inf] * max(rank, 1)


def whole_box(shape: Sequence[int]) -> list[Any]:
    return [end for extent in shape or (1,) for end in (0, extent - 1)]


def is_empty(box: Box) -> bool:
    return any(box[k] > box[k + 1] for k in range(0, len(box), 2))


def intersection(a: Box, b: Box) -> list[Any]:
    return [min(pair) if k & 1 else max(pair) for k, pair in enumerate(zip(a, b, strict=True))]


def union(a: Box, b: Box) -> list[Any]:
    """The smallest box around both."""
    return [max(pair) if k & 1 else min(pair) for k, pair in enumerate(zip(a, b, strict=True))]


def slices(box: Box) -> tuple[slice, ...]:
    return tuple([slice(max(box[k], 0), max(box[k + 1] + 1, 0)) for k in range(0, len(box), 2)])


class _Source(NamedTuple):
    condition: str
    ends: list[str]


class BoxCompiler:
    def __init__(self, kernel: Kernel) -> None:
        self._names = {value: f"p{number}" for number, value in enumerate(kernel.inputs)}
        self._params = ", ".join(self._names.values())
        self._namespace: dict[str, Any] = {"inf": math.inf}

    def box(self, survey: Survey, sites: Sequence[Site]) -> BoxOf:
        return self.function(self.source(survey, sites))

    def source(self, survey: Survey, sites: Sequence[Site]) -> _Source:
        ends = []
        for axis in hull(Ranges(survey, survey.from_launch), sites):
            ends += [self._extreme("min", axis.lows), self._extreme("max", axis.highs)]
        guards = [guard for guard in sites[0].guards if all(guard in site.guards for site in sites)]
        tests = [f"{'not ' * (not holds)}{self._atom(test)}" for test, holds in guards if survey.from_launch(test)]
        return _Source(" and ".join(tests), ends or ["0", "0"])

    def function(self, source: _Source) -> BoxOf:
        box = f"({', '.join(source.ends)})"
        if source.condition:
            box += f" if {source.condition} else {empty_box(len(source.ends) // 2)}"
        return eval(f"lambda {self._params}: {box}", self._namespace)

    def procedure(self, extra: str, lines: Iterable[str]) -> Callable[..., Any]:
        body = "".join(f"\n {line}" for line in lines)
        exec(f"def procedure({extra}, {self._params}):{body}", self._namespace)
        return self._namespace.pop("procedure")

    def _extreme(self, pick: str, forms: Sequence[Affine]) -> str:
        texts = [self._affine(form) for form in forms]
        return texts[0] if len(texts) == 1 else f"{pick}({', '.join(texts)})"

    def _affine(self, form: Affine) -> str:
        terms = [self._atom(atom) + f" * {factor}" * (factor != 1) for atom, factor in form.terms.items()]
        return " + ".join(terms + [str(form.constant)] * bool(form.constant or not terms))

    def _atom(self, value: Value) -> str:
        if value not in self._names:
            name, positions = f"f{len(self._namespace)}", {v: k for k, v in enumerate(self._names) if v.stmt is None}
            self._namespace[name] = lambda *inputs: _compute(value, positions, inputs)
            self._names[value] = f"{name}({self._params})"
        return self._names[value]


def _compute(value: Value, positions: dict[Value, int], inputs: Sequence[Any]) -> Any:
    stmt = value.stmt
    if stmt is None:
        return value.value if isinstance(value, Const) else value.dtype.convert(inputs[positions[value]])
    try:
        return evaluate(
            stmt.op, [_compute(arg, positions, inputs) for arg in stmt.args], stmt.args[-1].dtype, value.dtype
        )
    except ZeroDivisionError:
        return 0  # the launch reports it, unless a branch avoids it


class StageFootprint(NamedTuple):
    """Buffers are named by their positions in `kernel.buffers`."""

    writes: dict[int, BoxOf]
    needs_before: dict[int, BoxOf]
    needs_after: dict[int, BoxOf]
    replayed: frozenset[int]


class Footprint:
    """What each stage writes, and what its adjoint needs to find again.

    `admit(needed, *inputs)` is the tape's fast path. `needed` has a box for each buffer, to which it adds this
    launch's needs. It returns False as soon as a write would destroy something needed.
    """

    def __init__(self, kernel: Kernel, surveys: Sequence[Survey], adjoints: Sequence[StageAdjoint] | None) -> None:
        self._compiler = BoxCompiler(kernel)
        self._numbers = {buffer: number for number, buffer in enumerate(kernel.buffers)}
        self._lines: list[str] = []
        self.stages = [self._stage(survey, adjoints and adjoints[k] or None) for k, survey in enumerate(surveys)]
        self.admit = self._compiler.procedure("needed", [*self._lines, "return True"])
        self.needs = {number for stage in self.stages for number in (*stage.needs_before, *stage.needs_after)}

    def _stage(self, survey: Survey, adjoint: StageAdjoint | None) -> StageFootprint:
        needed, before = (adjoint.needed, adjoint.before) if adjoint else ((), frozenset())
        replayed = frozenset(
            self._numbers[buffer] for buffer in (adjoint.replayed if adjoint else ()) if not buffer.channel
        )
        if replayed or any(buffer.role is Role.SCRATCH for buffer in before):
            self._lines.append("return False")
        needs_before = self._boxes(survey, (site for site in needed if site.stmt.buffer in before), self._extend)
        written = (site for sites in survey.accesses.values() for site in sites if site.stmt.op in WRITES)
        writes = self._boxes(survey, written, self._refuse)
        needs_after = self._boxes(survey, (site for site in needed if site.stmt.buffer not in before), self._extend)
        return StageFootprint(writes, needs_before, needs_after, replayed)

    def _boxes(self, survey: Survey, sites: Iterable[Site], note: Callable[[_Source], None]) -> dict[int, BoxOf]:
        by_buffer: dict[Buffer, list[Site]] = {}
        for site in sites:
            if not site.stmt.target.channel:  # gradients and tangents are never restored
                by_buffer.setdefault(site.stmt.target, []).append(site)
        boxes = {}
        for buffer, group in by_buffer.items():
            source = self._compiler.source(survey, group)
            boxes[self._numbers[buffer]] = self._compiler.function(source)
            if buffer.role is not Role.SCRATCH:
                self._lines.append(f"box = needed[{self._numbers[buffer]}]")
                note(source)
        return boxes

    def _extend(self, source: _Source) -> None:
        condition = source.condition and f"{source.condition} and "
        for k, end in enumerate(source.ends):
            self._lines.append(f"if {condition}{end} {'>' if k & 1 else '<'} box[{k}]: box[{k}] = {end}")

    def _refuse(self, source: _Source) -> None:
        tests = [f"{end} {'>=' if k & 1 else '<='} box[{k ^ 1}]" for k, end in enumerate(source.ends)]
        self._lines.append(f"if {' and '.join(filter(None, [*tests, source.condition]))}: return False")
