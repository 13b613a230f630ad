"""A simulation as C++ that launches its kernels."""

import textwrap
from collections.abc import Iterable, Sequence

import numpy as np

from adcc.driver.export.cuda import Source
from adcc.driver.export.tape.loops import Counter, Formula, Item, Loop, Table
from adcc.driver.export.tape.operations import WHOLE, Call, Copy, Fill, Kind, Upload
from adcc.driver.export.tape.simulation import WORKSPACE, Routine, Simulation
from adcc.emit.cuda.lines import Lines

_SYMBOLS = {"add": "+", "mul": "*", "div": "/", "rem": "%", "equal": "=="}


def source_of(simulation: Simulation) -> Source:
    writer = _Writer(simulation)
    for routine in (simulation.forward, simulation.gradient):
        writer.routine(routine)
    arrays = {f"u{Table(numbers, 0).bits} {name}": numbers for numbers, name in writer.tables.items()}
    if simulation.constants:
        arrays["u64 constants"] = tuple(np.frombuffer(simulation.constants, np.uint64).tolist())
    for name, numbers in arrays.items():
        listed = textwrap.wrap(", ".join(map(_literal, numbers)), 120, break_on_hyphens=False)
        writer.source.functions += [f"static const {name}[] = {{", *listed, "};"]
    writer.source.functions += writer.out.lines
    return writer.source


class _Writer:
    def __init__(self, simulation: Simulation) -> None:
        self.interface, self.source, self.out = simulation.interface, Source(simulation.interface), Lines()
        self.bases = {WORKSPACE: "u64(workspace)"} | {member: f"{member}_" for member in self.interface.members}
        self.tables: dict[tuple[int, ...], str] = {}

    def routine(self, routine: Routine) -> None:
        out = self.out
        out.plain("")
        with out.braces(f'extern "C" {routine.prototype}'):
            out.plain("Host& host = *context;")
            for member in routine.members:
                out.plain(f"const u64 {self.bases[member]} = member(fields, {self.interface.members.index(member)});")
            self.nodes(routine.body, 0)
            out.plain("return host.has_failed;")

    def nodes(self, nodes: Sequence[Item | Loop], depth: int) -> None:
        for node in nodes:
            if isinstance(node, Loop):
                trips = _closed(self.value(node.trips))
                with self.out.braces(f"for (u64 k{depth} = 0; k{depth} < {trips}; ++k{depth})"):
                    self.nodes(node.body, depth + 1)
                continue
            kind, bases = node.key
            words = [self.word(base, word) for base, word in zip(bases, node.words, strict=True)]
            for statement in self.statements(kind, words):
                self.out.plain(statement)

    def statements(self, kind: Kind, words: list[str]) -> Iterable[str]:
        if isinstance(kind, Call):
            pipeline = kind.build.pipeline
            stages = self.source.part(pipeline, kind.variant, pipeline.parsed.name).stages
            chosen = stages if kind.stage == WHOLE else [stages[kind.stage]]
            return [f"{stage}(host, {{{', '.join(words)}}});" for stage in chosen]
        if isinstance(kind, Upload):
            return [f"host.copy({words[0]}, u64(constants) + {words[1]}, {kind.size});"]
        is_copy, item = isinstance(kind, Copy), kind.item
        if len(kind.axes) <= 1 and all(axis[:2] == (item, item * is_copy) for axis in kind.axes):
            size = item * (kind.axes[0].extent if kind.axes else 1)
            if not isinstance(kind, Fill) or kind.is_zero:
                return [f"host.{'copy' if is_copy else 'clear'}({', '.join(words)}, {size});"]
        source, filling = (words[1], "0") if is_copy else ("0", [*words, "0"][1])
        axes = ", ".join(f"{{{axis.extent}, {axis.dst_stride}, {axis.src_stride}}}" for axis in kind.axes)
        return [f"host.move({words[0]}, {source}, {filling}, {item}, {{{axes}}});"]

    def word(self, base: str | None, offset: Formula) -> str:
        if base is None:
            return self.value(offset)
        return self.bases[base] if offset == 0 else f"{self.bases[base]} + {self.value(offset)}"

    def value(self, formula: Formula) -> str:
        if isinstance(formula, int):
            return _literal(formula)
        if isinstance(formula, Counter):
            return f"k{formula.depth}"
        if isinstance(formula, Table):
            name = self.tables.setdefault(formula.numbers, f"table{len(self.tables)}")
            return f"u64({name}[{self.value(formula.position)}])"
        a, b = self.value(formula.a), self.value(formula.b)
        if formula.op == "excess":
            return f"excess({a}, {b})"
        return f"{a} + {b}" if formula.op == "add" else f"{_closed(a)} {_SYMBOLS[formula.op]} {_closed(b)}"


def _closed(text: str) -> str:
    return f"({text})" if " " in text else text


def _literal(number: int) -> str:
    return str(number) if number < 2**31 else f"-{2**64 - number}ull" if number > 2**64 - 2**48 else f"{number:#x}ull"
