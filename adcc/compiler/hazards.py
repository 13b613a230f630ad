"""What a launch reads and writes, what `kernel.grad()` needs of that, and what the launch itself destroys."""

from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, reduce
from typing import Any

from adcc.compiler.boxes import Box, intersection, is_empty, union
from adcc.compiler.footprint import BoxOf, box_source
from adcc.compiler.pipeline import Pipeline
from adcc.ir.diagnostics import Span
from adcc.ir.effects import WRITES
from adcc.ir.nodes import GRAD, Buffer, Const, Role, Stmt, Value
from adcc.ir.ranges import Ranges
from adcc.ir.survey import Site, Survey


class Boxes:
    """For some accesses to one channel, the box around those to each field and array."""

    def __init__(self, pipeline: Pipeline, groups: Iterable[tuple[Survey, Iterable[Site]]], channel: int = 0) -> None:
        self._boxes: dict[Buffer, list[BoxOf]] = {}
        self.spans: dict[Buffer, Span | None] = {}
        for survey, sites in groups:
            by_buffer: dict[Buffer, list[Site]] = {}
            for site in sites:
                if site.stmt.target.role in (Role.FIELD, Role.ARRAY) and site.stmt.target.channel == channel:
                    by_buffer.setdefault(site.stmt.target, []).append(site)
            for buffer, group in by_buffer.items():
                source = box_source(pipeline.parsed, survey, group)
                self._boxes.setdefault(buffer, []).append(source.compile(pipeline.parsed))
                self.spans.setdefault(buffer, group[0].stmt.span)

    def __call__(self, inputs: Sequence[Any]) -> dict[Buffer, Box]:
        found = {}
        for buffer, parts in self._boxes.items():
            if boxes := [box for part in parts if not is_empty(box := part(*inputs))]:
                found[buffer] = reduce(union, boxes)
        return found


class Accesses:
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline

    def overwritten(self, inputs: Sequence[Any]) -> set[Buffer]:
        """Where the launch may destroy a value that its adjoint needs, which must then start from before it."""
        pairs = self._hazards
        return {b for b, read, written in pairs if not is_empty(intersection(read(*inputs), written(*inputs)))}

    @cached_property
    def _hazards(self) -> list[tuple[Buffer, BoxOf, BoxOf]]:
        kernel, boxes = self._pipeline.parsed, dict[Stmt, BoxOf]()
        hazards = self._pipeline.standalone[1]
        for hazard in hazards:
            for survey, site in ((hazard.load_survey, hazard.load), (hazard.write_survey, hazard.write)):
                if site.stmt not in boxes:
                    boxes[site.stmt] = box_source(kernel, survey, [site]).compile(kernel)
        return [(hazard.load.stmt.target, boxes[hazard.load.stmt], boxes[hazard.write.stmt]) for hazard in hazards]

    @cached_property
    def needs(self) -> Boxes:
        """As the launch left them, unless it has `overwritten` any."""
        return Boxes(self._pipeline, self._pipeline.standalone[1].needed)

    @cached_property
    def reads(self) -> Boxes:
        return self.boxes(lambda _, site: is_read(site.stmt))

    @cached_property
    def writes(self) -> Boxes:
        return self.boxes(lambda _, site: site.stmt.op in WRITES)

    @cached_property
    def certain_uses(self) -> Boxes:
        """The writes, and the reads whose indices do not come from data."""

        def is_certain(survey: Survey, site: Site) -> bool:
            ranges, unguarded = Ranges(survey, survey.host_knows), site._replace(guards=())
            return site.stmt.op in WRITES or all(ranges.is_exact(survey.form(i), unguarded) for i in site.stmt.indices)

        return self.boxes(is_certain)

    @cached_property
    def copied(self) -> set[Buffer]:
        """Those that get nothing but other memory's elements."""
        return self._only_stored(_is_loaded)

    @cached_property
    def filled(self) -> set[Buffer]:
        """Those that get nothing but constants."""
        return self._only_stored(lambda value: isinstance(value, Const))

    @cached_property
    def wiped(self) -> set[Buffer]:
        """Those whose gradients get a zero."""
        stores = (stmt for stmt in self._pipeline.staged.walk() if stmt.op == "store" and stmt.target.channel == GRAD)
        return {stmt.target.root for stmt in stores if isinstance(value := stmt.args[-1], Const) and not value.value}

    def _only_stored(self, accepts: Callable[[Value], bool]) -> set[Buffer]:
        writes = [stmt for stmt in self._pipeline.staged.walk() if stmt.op in WRITES]
        others = {stmt.target for stmt in writes if stmt.op != "store" or not accepts(stmt.args[-1])}
        return {stmt.target for stmt in writes} - others

    def boxes(self, accepts: Callable[[Survey, Site], bool], channel: int = 0) -> Boxes:
        def sites(survey: Survey) -> list[Site]:
            return [site for group in survey.accesses.values() for site in group if accepts(survey, site)]

        return Boxes(self._pipeline, [(survey, sites(survey)) for survey in self._surveys], channel)

    @cached_property
    def _surveys(self) -> list[Survey]:
        return [Survey(stage) for stage in self._pipeline.staged.stages]


def is_read(stmt: Stmt) -> bool:
    """Whether a result or a derivative can depend on what the element held. That of a plain sum does not."""
    return stmt.op == "load" or (stmt.op in ("accumulate", "atomic") and (bool(stmt.results) or stmt.operator != "add"))


def _is_loaded(value: Value) -> bool:
    stmt = value.stmt
    return stmt is not None and (stmt.op == "load" or (stmt.op == "cast" and _is_loaded(stmt.args[0])))
