"""The index ranges that a launch touches, as functions of its arguments.

They are compiled to Python. The generated source holds only numbers and names made here, never the user's text.
"""

from __future__ import annotations

import json
import math
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from adcc.adjoint.overwrites import StageAdjoint
from adcc.compiler.boxes import Box, empty_box
from adcc.compiler.bytecode import assemble
from adcc.ir.affine import Affine
from adcc.ir.boxes import hull
from adcc.ir.effects import WRITES
from adcc.ir.nodes import Block, Const, Kernel, Role, Stmt, Value
from adcc.ir.ops import COMPARISONS, evaluate
from adcc.ir.ranges import Ranges
from adcc.ir.rewrite import pure_ancestors
from adcc.ir.survey import Site, Survey
from adcc.ir.types import BOOL, DTYPES, F64, I32, I64

BoxOf = Callable[..., Box]

_EXACT = {
    "lt": "{} < {}", "le": "{} <= {}", "gt": "{} > {}", "ge": "{} >= {}", "eq": "{} == {}", "ne": "{} != {}",
    "min": "min({}, {})", "max": "max({}, {})", "and": "{} & {}", "or": "{} | {}", "wrapped": "{}",
}  # fmt: skip
_ARITHMETIC = {"add": "{} + {}", "sub": "{} - {}", "mul": "{} * {}", "abs": "abs({})"}


class BoxSource(NamedTuple):
    """After the statements of `setup`, the box has these `ends`, or is empty if `condition` is false."""

    setup: Sequence[str]
    condition: str
    ends: Sequence[str]

    def compile(self, kernel: Kernel) -> BoxOf:
        otherwise = empty_box(len(self.ends) // 2)
        return _define(
            _parameters(kernel), [*self.setup, f"return ({', '.join(self.ends)}) if {self.condition} else {otherwise}"]
        )


def _speller(kernel: Kernel, setup: list[str]) -> Callable[[Value], str]:
    """Names values that the host knows, and adds the statements that compute them to `setup`."""
    names = {value: f"p{number}" for number, value in enumerate(kernel.inputs)}

    def atom(value: Value) -> str:
        if isinstance(value, Const):
            return repr(value.value)
        for stmt in pure_ancestors(value, names.__contains__):
            names[stmt.result] = name = f"t{len(setup)}"
            setup.append(f"{name} = {_expression(stmt, [f'({atom(arg)})' for arg in stmt.args])}")
        return names[value]

    return atom


def host_function(kernel: Kernel, values: Sequence[Value]) -> Callable[..., tuple[Any, ...]]:
    """Computes values that the host knows from a launch's inputs."""
    setup: list[str] = []
    names = "".join(f"{name}, " for name in map(_speller(kernel, setup), values))
    return _define(_parameters(kernel), [*setup, f"return ({names})"])


def box_source(kernel: Kernel, survey: Survey, sites: Sequence[Site]) -> BoxSource:
    """For the box around some accesses to one buffer."""
    setup: list[str] = []
    atom = _speller(kernel, setup)

    def affine(form: Affine) -> str:
        terms = [atom(value) + f" * {factor}" * (factor != 1) for value, factor in form.terms.items()]
        return " + ".join(terms + [str(form.constant)] * bool(form.constant or not terms))

    def extreme(pick: str, forms: Sequence[Affine]) -> str:
        return affine(forms[0]) if len(forms) == 1 else f"{pick}({', '.join(map(affine, forms))})"

    axes = hull(Ranges(survey, survey.host_knows), sites)
    ends = [end for axis in axes for end in (extreme("min", axis.lows), extreme("max", axis.highs))]
    guards = [guard for guard in sites[0].guards if all(guard in site.guards for site in sites)]
    tests = ["not " * (not holds) + atom(test) for test, holds in guards if survey.host_knows(test)]
    return BoxSource(setup, " and ".join(tests) or "True", ends or ["0", "0"])


def _expression(stmt: Stmt, operands: Sequence[str]) -> str:
    """The usual operations are spelled out, which is many times quicker than calling `evaluate`."""
    source, result = stmt.args[-1].dtype, stmt.result.dtype
    is_widening = stmt.op == "cast" and source in (BOOL, I32) and result in (I32, I64, F64)
    if stmt.op in _EXACT and (not source.is_float or stmt.op in COMPARISONS):
        return _EXACT[stmt.op].format(*operands)
    if is_widening:
        return f"{'float' if result is F64 else 'int'}{operands[0]}"
    if stmt.op in ("floordiv", "mod") and isinstance(stmt.args[1], Const) and stmt.args[1].value > 0:
        return (" // " if stmt.op == "floordiv" else " % ").join(operands)
    if stmt.op in _ARITHMETIC and (result is F64 or not result.is_float):
        exact = _ARITHMETIC[stmt.op].format(*operands)
        return exact if result is F64 else f"({exact} - {result.limits[0]}) % {2**result.bits} + {result.limits[0]}"
    return f"compute({stmt.op!r}, '{source}', '{result}', {', '.join(operands)})"


def _compute(op: str, source: str, result: str, *operands: Any) -> Any:
    try:
        return evaluate(op, operands, DTYPES[source], DTYPES[result])
    except ZeroDivisionError:
        return 0  # the launch reports it, unless a branch avoids it


def _parameters(kernel: Kernel) -> str:
    return ", ".join(f"p{number}" for number in range(len(kernel.inputs)))


def _define(params: str, lines: Sequence[str]) -> Callable[..., Any]:
    names: dict[str, Any] = {"inf": math.inf, "nan": math.nan, "compute": _compute}
    exec(f"def function({params}):" + "".join(f"\n {line}" for line in lines), names)
    return names["function"]


def describe(
    kernel: Kernel, adjoints: Sequence[StageAdjoint] | None, steering: Sequence[Block] = (), *, on_host: bool = False
) -> bytes:
    """What a `Footprint` is made from, in a form that can be cached. Without adjoints, only `steering` needs any."""
    numbers = {buffer: number for number, buffer in enumerate(kernel.buffers)}

    def boxes(survey: Survey, sites: Iterable[Site]) -> list[tuple[int, BoxSource]]:
        by_buffer: dict[int, list[Site]] = {}
        for site in sites:
            if site.stmt.target in numbers:  # gradients and tangents are never restored
                by_buffer.setdefault(numbers[site.stmt.target], []).append(site)
        return [(number, box_source(kernel, survey, group)) for number, group in by_buffer.items()]

    def stage(number: int) -> list[Any]:
        adjoint = adjoints[number] if adjoints else None
        survey = adjoint.survey if adjoint else Survey(kernel.stages[number])
        writes = boxes(survey, (site for sites in survey.accesses.values() for site in sites if site.stmt.op in WRITES))
        if adjoint is None:
            return [[], writes, [], []]
        return [
            boxes(survey, (site for site in adjoint.needed if site.stmt.buffer in adjoint.before)),
            writes,
            boxes(survey, (site for site in adjoint.needed if site.stmt.buffer not in adjoint.before)),
            sorted(numbers[buffer] for buffer in adjoint.replayed if buffer in numbers),
        ]

    def loads(survey: Survey) -> list[tuple[int, BoxSource]]:
        sites = (site for sites in survey.accesses.values() for site in sites if site.stmt.results)
        return boxes(survey, (site for site in sites if site.stmt.target.role is not Role.SCRATCH))

    stages = [stage(number) for number in range(len(kernel.stages))]
    written = {number for _, writes, _, _ in stages for number, _ in writes}
    covered = [need for _, _, after, _ in stages for need in after if need[0] not in written]
    at_entry = [need for block in steering for need in loads(Survey(block)) if need not in covered]
    return json.dumps([stages, at_entry, assemble(kernel, adjoints, steering, may_load=on_host)]).encode()


class StageFootprint(NamedTuple):
    """Buffers are named by their positions in `kernel.buffers`."""

    needs_before: dict[int, BoxOf]
    writes: dict[int, BoxOf]
    needs_after: dict[int, BoxOf]
    replayed: Sequence[int]


class Footprint:
    """What each stage writes, and what its adjoint needs to find again.

    `code` and `registers`, which end with the `room` for saves, say the same to native code: see `bytecode.py`.
    `steering` is needed as the launch finds it, to tell later which elements the launch read.
    """

    def __init__(self, kernel: Kernel, description: bytes) -> None:
        self._kernel = kernel
        stages, steering, (code, registers, self.room) = json.loads(description)
        self.code, self.registers = array("q", code), array("q", registers + [0] * self.room)
        self._steering = [(number, BoxSource(*source)) for number, source in steering]
        self._stages = [
            ([{number: BoxSource(*source) for number, source in group} for group in groups], replayed)
            for *groups, replayed in stages
        ]
        self.needs = {number for (before, _, after), _ in self._stages for number in (*before, *after)}
        self.all_needs = self.needs | {number for number, _ in steering}
        overwritten = {number for (before, _, _), _ in self._stages for number in before}
        self.overwritten_cells = [number for number in overwritten if kernel.buffers[number].role is Role.SCRATCH]

    @cached_property
    def stages(self) -> list[StageFootprint]:
        def compiled(sources: dict[int, BoxSource]) -> dict[int, BoxOf]:
            return {number: source.compile(self._kernel) for number, source in sources.items()}

        return [
            StageFootprint(compiled(before), compiled(writes), compiled(after), replayed)
            for (before, writes, after), replayed in self._stages
        ]

    @cached_property
    def steering(self) -> list[tuple[int, BoxOf]]:
        return [(number, source.compile(self._kernel)) for number, source in self._steering]
