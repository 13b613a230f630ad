"""A simulation as one LLVM module."""

from collections.abc import Sequence

from adcc.compiler.build import Build
from adcc.compiler.passes import Variant
from adcc.driver.export.code import linked
from adcc.driver.export.tape.loops import Counter, Formula, Item, Loop, Table
from adcc.driver.export.tape.operations import WHOLE, Call, Copy, Fill
from adcc.driver.export.tape.simulation import WORKSPACE, Routine, Simulation
from adcc.emit.abi import SLOT
from adcc.emit.llvm import text
from adcc.emit.llvm.module import stage_symbol
from adcc.emit.llvm.target import Target
from adcc.ir.types import I64
from adcc.runtime.native import views
from adcc.runtime.native.library import view_source

_INSTRUCTIONS = {"add": "add", "mul": "mul", "div": "udiv", "rem": "urem"}


def module_of(simulation: Simulation, target: Target) -> str:
    kernels = {key: f"adcc.{k}" for k, key in enumerate(dict.fromkeys(call[:2] for call in simulation.calls))}
    module, routines = text.Module(), (simulation.forward, simulation.gradient)
    constants, tables = module.add_string(simulation.constants), dict[tuple[int, ...], str]()
    for routine in routines:
        _Writer(module, routine, simulation.interface.members, kernels, constants, tables).write()
    parts = [build.pipeline.llvm(variant, target, symbol) for (build, variant), symbol in kernels.items()]
    return linked([module.text(), *parts, view_source()], {routine.symbol for routine in routines})


class _Writer:
    def __init__(
        self,
        module: text.Module,
        routine: Routine,
        members: list[str],
        kernels: dict[tuple[Build, Variant], str],
        constants: str,
        tables: dict[tuple[int, ...], str],
    ) -> None:
        self.routine, self.kernels, self.constants, self.tables = routine, kernels, constants, tables
        self.f = f = text.Function(module, routine.symbol, "ptr %fields, ptr %workspace")
        self.bases = {WORKSPACE: f.get("ptrtoint ptr %workspace to i64")}
        for member in routine.members:
            self.bases[member] = f.get(f"load i64, ptr {self.at('%fields', members.index(member))}")
        self.blocks: dict[int, str] = {}  # by their lengths
        self.cell = f.stack_memory(SLOT)

    def write(self) -> None:
        self.nodes(self.routine.body, [])
        self.f.close()

    def at(self, base: str, number: object) -> str:
        return self.f.get(f"getelementptr i64, ptr {base}, i64 {number}")

    def nodes(self, nodes: Sequence[Item | Loop], counters: list[str]) -> None:
        for node in nodes:
            if isinstance(node, Loop):
                self.loop(node, counters)
            else:
                self.item(node, counters)

    def loop(self, loop: Loop, counters: list[str]) -> None:
        def trip(state: list[text.Term]) -> list[text.Term]:
            self.nodes(loop.body, [*counters, state[0].name])
            return [text.Term(self.f.get(f"add {state[0]}, 1"), I64)]

        trips = self.value(loop.trips, counters)
        self.f.loop([text.constant(0, I64)], lambda state: self.f.get(f"icmp ne {state[0]}, {trips}"), trip)

    def item(self, item: Item, counters: list[str]) -> None:
        f, (kind, bases) = self.f, item.key
        words = [self.value(word, counters) for word in item.words]
        for number, base in enumerate(bases):
            if base is not None:
                words[number] = f.get(f"add i64 {self.bases[base]}, {words[number]}")
        if isinstance(kind, Call):
            symbol = self.kernels[kind[:2]]
            self.call(symbol if kind.stage == WHOLE else stage_symbol(symbol, kind.stage, kind.build.stages), words)
        elif isinstance(kind, (Copy, Fill)):
            if isinstance(kind, Fill):  # a copy from one word
                f.do(f"store i64 {0 if kind.is_zero else words[1]}, ptr {self.cell}")
                words[1:] = [f.get(f"ptrtoint ptr {self.cell} to i64")]
            before, after = views.move_words(kind.item, kind.axes, zeroes=isinstance(kind, Fill) and kind.is_zero)
            self.call(views.MOVE, [*before, *words, *after])
        else:
            to = f.get(f"inttoptr i64 {words[0]} to ptr")
            source = f.get(f"getelementptr i8, ptr {self.constants}, i64 {words[1]}")
            f.call("llvm.memcpy.p0.p0.i64", "void", f"ptr {to}", f"ptr {source}", f"i64 {kind.size}", "i1 false")

    def call(self, symbol: str, words: Sequence[object]) -> None:
        f = self.f
        if len(words) not in self.blocks:
            self.blocks[len(words)] = f.stack_memory(SLOT * (len(words) + 1))
        for number, word in enumerate(words):
            f.do(f"store i64 {word}, ptr {self.at(self.blocks[len(words)], number)}")
        status = f.call(symbol, "i32", f"ptr {self.blocks[len(words)]}")
        f.leave_if(f.get(f"icmp ne i32 {status}, 0"), status)

    def value(self, formula: Formula, counters: list[str]) -> str:
        if isinstance(formula, int):
            return text.constant(formula, I64).name
        if isinstance(formula, Counter):
            return counters[formula.depth]
        if isinstance(formula, Table):
            return self.entry(formula, self.value(formula.position, counters))
        a, b = self.value(formula.a, counters), self.value(formula.b, counters)
        if formula.op == "excess":
            return self.f.call("llvm.usub.sat.i64", "i64", f"i64 {a}", f"i64 {b}")
        if formula.op == "equal":
            return self.f.get(f"zext i1 {self.f.get(f'icmp eq i64 {a}, {b}')} to i64")
        return self.f.get(f"{_INSTRUCTIONS[formula.op]} i64 {a}, {b}")

    def entry(self, table: Table, position: str) -> str:
        f, numbers, kind = self.f, table.numbers, f"i{table.bits}"
        if numbers not in self.tables:
            words = ", ".join(f"{kind} u{number:#x}" for number in numbers)
            self.tables[numbers] = f.module.add_global("table", f"private constant [{len(numbers)} x {kind}] [{words}]")
        number = f.get(f"load {kind}, ptr {f.get(f'getelementptr {kind}, ptr {self.tables[numbers]}, i64 {position}')}")
        return number if kind == "i64" else f.get(f"zext {kind} {number} to i64")
