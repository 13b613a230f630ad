"""A launch's footprint as code for the tape's native sweep (`tape/sweep.py`).

It is finer than `footprint.py`'s. A buffer may have several boxes, and an index may come from memory that the stage
does not change, as `pivot[k]` does. An instruction is a number and its operands:

    INPUT r slot shift          r = that word of the block of arguments, shifted left and back
    LOAD r a size               r = the bytes at the address in a, or 0 if that is 0
    WRAP r a shift              r = a, shifted left and back
    ADD r a b, ...              r = a + b
    NEED buffer BOX             the adjoint will read this, as it is now
    WRITE buffer when n k BOX   the stage may write these n boxes; k numbers the pair of stage and buffer
    ADDS buffer BOX             the adjoint may add to this part of a large field's gradient
    ZEROES buffer BOX           it surely zeroes this part, and only the additions just listed can follow
    RUN stage                   saves what the writes would destroy, and runs the stage
    END

A BOX is registers: one that is zero if it is empty, and then its ends. `when` says when a saved copy is put back.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from adcc.adjoint.overwrites import StageAdjoint
from adcc.emit.abi import SLOT, Layout
from adcc.ir.affine import Affine
from adcc.ir.boxes import AxisRange, hull
from adcc.ir.effects import WRITES
from adcc.ir.nodes import GRAD, Block, Buffer, Const, Kernel, Role, Stmt, Value
from adcc.ir.ranges import Ranges
from adcc.ir.rewrite import loop_bounds, pure_ancestors
from adcc.ir.survey import Guard, Site, Survey
from adcc.ir.types import BOOL, I64, U64, DType

NEED, WRITE, ADDS, ZEROES, RUN, END, INPUT, LOAD, WRAP = range(9)
ADD, SUB, MUL, MIN, MAX, LESS, EQUAL, AND, OR, XOR, SHL, SHR, FLOOR_DIVIDE, DIVIDE = range(9, 23)
AFTER_ADJOINT, BEFORE_ADJOINT = 1, 2  # both, for a stage that its adjoint replays: that write is always saved

_LEAST_MARKED = 128 << 10  # bytes of a field; a smaller gradient is cleared sooner than its zeros are found
_MOST_ZEROED = 32  # boxes of one buffer in one stage
_MOST_BOXES = 4  # of one buffer in one stage
_BINARY = {
    "add": ADD, "sub": SUB, "mul": MUL, "min": MIN, "max": MAX, "and": AND, "or": OR, "xor": XOR,
    "floordiv": FLOOR_DIVIDE, "truncdiv": DIVIDE, "shl": SHL, "shr": SHR,
}  # fmt: skip
_EXACT = {"min", "max", "and", "or", "xor", "shr", "mod", "rem", "select", "wrapped"}
_COMPARED = {"lt", "le", "gt", "ge", "eq", "ne"}
_COMPUTED = {*_BINARY, *_EXACT, *_COMPARED, "neg", "abs", "not", "cast"}


class Bytecode(NamedTuple):
    """`registers` are as they start. `room` is the most words that a stage's saves take to describe."""

    code: list[int]
    registers: list[int]
    room: int


def assemble(
    kernel: Kernel, adjoints: Sequence[StageAdjoint] | None, steering: Sequence[Block], *, may_load: bool
) -> Bytecode:
    """Native code `may_load` indices if the kernel's memory is the host's."""
    assembler, room = _Assembler(kernel), 0
    loadable = set(kernel.buffers) if may_load else set()
    constant = loadable - {stmt.target for stmt in kernel.walk() if stmt.op in WRITES}
    for block in steering:
        boxes = _Boxes(assembler, block, survey := Survey(block), constant)
        reads = (site for sites in survey.accesses.values() for site in sites if site.stmt.results)
        boxes.need(site for site in reads if site.stmt.target.role is not Role.SCRATCH)
    for number, stage in enumerate(kernel.stages):
        adjoint = adjoints[number] if adjoints else None
        block, survey = (adjoint.primal, adjoint.survey) if adjoint else (stage, Survey(stage))
        needed, before, replayed = (adjoint.needed, adjoint.before, adjoint.replayed) if adjoint else ((), (), ())
        writes = [site for sites in survey.accesses.values() for site in sites if site.stmt.op in WRITES]
        unchanged = loadable - {site.stmt.target for site in writes}
        if adjoint and any(_is_marked(buffer.root) for buffer in survey.accesses):
            tasks = Block(stmts=[stmt for task in adjoint.tasks for stmt in task.stmts])
            _Boxes(assembler, tasks, Survey(tasks), unchanged).mark()
        boxes = _Boxes(assembler, block, survey, unchanged)
        boxes.need(site for site in needed if site.stmt.buffer in before)
        room = max(room, boxes.write(number, writes, before, replayed))
        assembler.code += RUN, number
        boxes.need(site for site in needed if site.stmt.buffer not in before)
    return Bytecode([*assembler.code, END], assembler.registers, room)


def is_marked(nbytes: int) -> bool:
    """Whether a field of this size, if it has a gradient, gets ADDS and ZEROES."""
    return nbytes >= _LEAST_MARKED


def _is_marked(buffer: Buffer) -> bool:
    size = (buffer.static_size or 0) * buffer.dtype.numpy.itemsize
    return buffer.role is Role.FIELD and buffer.needs_grad and is_marked(size)


def piece_words(rank: int) -> int:
    """A saved box is described by its watch, when it goes back, its copy, and its ends."""
    return 3 + 2 * max(rank, 1)


class _Assembler:
    def __init__(self, kernel: Kernel) -> None:
        self.layout, self.numbers = Layout(kernel), {buffer: number for number, buffer in enumerate(kernel.buffers)}
        self.code: list[int] = []
        self.registers: list[int] = []
        self.needs: set[tuple[int, ...]] = set()  # since their buffer was last written
        self._known: dict[object, int] = {}

    def constant(self, number: float) -> int:
        if (word := int(I64.convert(number))) not in self._known:
            self._known[word] = len(self.registers)
            self.registers.append(word)
        return self._known[word]

    def op(self, op: int, a: int, b: int) -> int:
        """Memory may change between stages, so loads are never shared."""
        if op == LOAD or (op, a, b) not in self._known:
            self._known[op, a, b] = len(self.registers)
            self.code += op, len(self.registers), a, b
            self.registers.append(0)
        return self._known[op, a, b]

    def wrapped(self, register: int, dtype: DType) -> int:
        if not dtype.is_signed:
            return self.op(AND, register, self.constant(dtype.limits[1]))
        return register if dtype is I64 else self.op(WRAP, register, 64 - dtype.bits)

    def input(self, value: Value) -> int:
        slot, dtype = self.layout.input_offset(value) // SLOT, value.dtype
        if dtype.is_signed:
            return self.op(INPUT, slot, 64 - dtype.bits)
        return self.wrapped(self.op(INPUT, slot, 0), dtype)

    def operation(self, stmt: Stmt, operands: Sequence[int]) -> int:
        op, number, name, dtype = self.op, self.constant, stmt.op, stmt.result.dtype
        a, b = operands[0], operands[-1]
        if name in _COMPARED:
            test = op(EQUAL, a, b) if name in ("eq", "ne") else op(LESS, *((a, b) if name in ("lt", "ge") else (b, a)))
            return op(XOR, test, number(1)) if name in ("ne", "le", "ge") else test
        if name == "cast" and dtype is BOOL:
            return op(XOR, op(EQUAL, a, number(0)), number(1))
        if name in _BINARY:
            result = op(_BINARY[name], a, op(AND, b, number(dtype.bits - 1)) if name in ("shl", "shr") else b)
        elif name in ("mod", "rem"):
            result = op(SUB, a, op(MUL, op(FLOOR_DIVIDE if name == "mod" else DIVIDE, a, b), b))
        elif name == "select":
            result = op(ADD, b, op(MUL, a, op(SUB, operands[1], b)))
        elif name in ("neg", "abs"):
            result = op(SUB, number(0), a) if name == "neg" else op(MAX, op(SUB, number(0), a), a)
        else:
            result = op(XOR, a, number(-1)) if name == "not" else a
        return result if name in _EXACT else self.wrapped(result, dtype)

    def load(self, buffer: Buffer, indices: Sequence[int], extents: Sequence[int]) -> int:
        """A bad index gives 0. The kernel then fails, or does not come to the load."""
        op, number, size = self.op, self.constant, buffer.dtype.numpy.itemsize
        if buffer.role is Role.SCRATCH:
            address = op(ADD, op(INPUT, self.layout.scratch_offset // SLOT, 0), number(self.layout.offset(buffer)))
        else:
            address = op(INPUT, self.layout.offset(buffer) // SLOT, 0)
        is_inside, stride = number(1), number(size)
        for axis in reversed(range(len(indices))):
            stride = number(buffer.strides[axis] * size) if buffer.strides else stride
            address, stride = op(ADD, address, op(MUL, indices[axis], stride)), op(MUL, stride, extents[axis])
            for low, high in ((number(-1), indices[axis]), (indices[axis], extents[axis])):
                is_inside = op(AND, is_inside, op(LESS, low, high))
        return self.wrapped(op(LOAD, op(MUL, address, is_inside), size), buffer.dtype)


class _Boxes:
    """Of one block, in which the `unchanged` buffers may supply indices."""

    def __init__(self, assembler: _Assembler, block: Block, survey: Survey, unchanged: Collection[Buffer]) -> None:
        self._assembler, self._survey = assembler, survey
        self._fixed = {value for value in assembler.layout.inputs if _fits_a_word(value)}
        self._registers: dict[Value, int] = {}
        for stmt in block.walk():
            is_index = stmt.op == "load" and stmt.target in unchanged and stmt.result.dtype is not BOOL
            if (is_index or stmt.op in _COMPUTED) and _fits_a_word(stmt.result) and all(map(self._knows, stmt.args)):
                self._fixed.add(stmt.result)
        self._ranges = Ranges(survey, self._knows)

    def need(self, sites: Iterable[Site]) -> None:
        for buffer, boxes in self._by_buffer(sites).items():
            for box in boxes:
                if (need := (self._assembler.numbers[buffer], *box)) not in self._assembler.needs:
                    self._assembler.needs.add(need)
                    self._assembler.code += NEED, *need

    def write(self, stage: int, sites: Iterable[Site], before: Collection[Buffer], replayed: Collection[Buffer]) -> int:
        """Returns the room that their saves may take."""
        assembler, written = self._assembler, self._by_buffer(sites)
        for buffer, boxes in written.items():
            when = AFTER_ADJOINT if buffer not in before else BEFORE_ADJOINT | AFTER_ADJOINT * (buffer in replayed)
            number = assembler.numbers[buffer]
            assembler.code += WRITE, number, when, len(boxes), stage * len(assembler.numbers) + number
            assembler.code += [register for box in boxes for register in box]
        numbers = {assembler.numbers[buffer] for buffer in written}
        assembler.needs = {need for need in assembler.needs if need[0] not in numbers}
        return sum(len(boxes) * piece_words(len(buffer.shape)) for buffer, boxes in written.items())

    def mark(self) -> None:
        """For an adjoint. A store of zero leaves a gradient no dirtier than it was."""
        assembler = self._assembler
        for gradient, sites in self._survey.accesses.items():
            if gradient.channel == GRAD and _is_marked(gradient.root):
                zeroing = [site for site in sites if site.stmt.op == "store" and _is_zero(site.stmt.args[-1])]
                zero_stores = {site.stmt for site in zeroing}
                adding = [site for site in sites if site.stmt.op in WRITES and site.stmt not in zero_stores]
                for box in self._boxes(adding):
                    assembler.code += ADDS, assembler.numbers[gradient.root], *box
                for box in dict.fromkeys(filter(None, map(self._filled_box, zeroing[:_MOST_ZEROED]))):
                    assembler.code += ZEROES, assembler.numbers[gradient.root], *box

    def _filled_box(self, site: Site) -> tuple[int, ...] | None:
        """If an access surely touches every element of a box: each axis has at most one counter, of its own."""
        op, number = self._assembler.op, self._assembler.constant
        if any(loop.op == "while" for loop in site.loops):
            return None
        loops = {index: (start, stop) for loop in site.loops for index, start, stop in loop_bounds(loop)}
        forms = [self._survey.form(index) for index in site.stmt.indices]
        moving = [[atom for atom in form.terms if not self._knows(atom)] for form in forms]
        counters = [atom for atoms in moving for atom in atoms]
        if not (
            all(self._knows(value) for value in (*dict(site.guards), *(end for ends in loops.values() for end in ends)))
            and all(len(atoms) <= 1 for atoms in moving)
            and all(abs(form.terms[atom]) == 1 for form, atoms in zip(forms, moving, strict=True) for atom in atoms)
            and len(counters) == len(loops.keys() & counters)
        ):
            return None
        tests = [*self._tests(site.guards), *(op(LESS, *map(self._register, ends)) for ends in loops.values())]
        ends: list[int] = []
        for form, atoms in zip(forms, moving, strict=True):
            low = high = self._affine(form.only(self._knows) + form.constant)
            for counter in atoms:
                first, last = self._register(loops[counter][0]), op(SUB, self._register(loops[counter][1]), number(1))
                is_rising = form.terms[counter] > 0
                low, high = (
                    (op(ADD, low, first), op(ADD, high, last))
                    if is_rising
                    else (op(SUB, low, last), op(SUB, high, first))
                )
            ends += low, high
        return self._fold(AND, tests), *(ends or [number(0)] * 2)

    def _knows(self, value: Value) -> bool:
        return value in self._fixed or (isinstance(value, Const) and _fits_a_word(value))

    def _by_buffer(self, sites: Iterable[Site]) -> dict[Buffer, list[tuple[int, ...]]]:
        groups: dict[Buffer, list[Site]] = {}
        for site in sites:
            if site.stmt.target in self._assembler.numbers:  # gradients and tangents are never restored
                groups.setdefault(site.stmt.target, []).append(site)
        return {buffer: self._boxes(group) for buffer, group in groups.items()}

    def _boxes(self, sites: Sequence[Site]) -> list[tuple[int, ...]]:
        """Accesses to a buffer share a box if their ends differ only by constants."""
        groups: dict[object, list[Site]] = {}
        for site in sites:
            ends = [end - end.constant for axis in hull(self._ranges, [site]) for end in (*axis.lows, *axis.highs)]
            groups.setdefault(tuple(ends), []).append(site)
        return [self._box(group) for group in groups.values()] if len(groups) <= _MOST_BOXES else [self._box(sites)]

    def _box(self, sites: Sequence[Site]) -> tuple[int, ...]:
        guards = [guard for guard in sites[0].guards if self._knows(guard[0]) and all(guard in s.guards for s in sites)]
        ends = [end for axis in hull(self._ranges, sites) for end in self._ends(axis)]
        return self._fold(AND, self._tests(guards)), *(ends or [self._assembler.constant(0)] * 2)

    def _tests(self, guards: Iterable[Guard]) -> list[int]:
        op, one = self._assembler.op, self._assembler.constant(1)
        return [self._register(test) if holds else op(XOR, self._register(test), one) for test, holds in guards] or [
            one
        ]

    def _ends(self, axis: AxisRange) -> tuple[int, int]:
        """The ends of a short range may overflow a word, but only where the whole of it is out of bounds."""
        if (axis.static_extent or 0) >= 2**32:
            return self._assembler.constant(0), self._assembler.constant(2**62)
        return self._fold(MIN, [*map(self._affine, axis.lows)]), self._fold(MAX, [*map(self._affine, axis.highs)])

    def _affine(self, form: Affine) -> int:
        op, number = self._assembler.op, self._assembler.constant
        terms = [
            self._register(atom) if factor == 1 else op(MUL, self._register(atom), number(factor))
            for atom, factor in form.terms.items()
        ]
        return self._fold(ADD, terms + [number(form.constant)] * bool(form.constant or not terms))

    def _fold(self, op: int, registers: Sequence[int]) -> int:
        result = registers[0]
        for register in registers[1:]:
            result = self._assembler.op(op, result, register)
        return result

    def _register(self, value: Value) -> int:
        assembler, known = self._assembler, self._registers
        if isinstance(value, Const):
            return assembler.constant(value.value)
        for step in pure_ancestors(value, known.__contains__):
            known[step.result] = assembler.operation(step, [self._register(arg) for arg in step.args])
        if value not in known and (load := value.stmt) is not None:
            indices, extents = ([self._register(part) for part in parts] for parts in (load.indices, load.target.shape))
            known[value] = assembler.load(load.target, indices, extents)
        return known[value] if value in known else assembler.input(value)


def _is_zero(value: Value) -> bool:
    return isinstance(value, Const) and repr(float(value.value)) == "0.0"


def _fits_a_word(value: Value) -> bool:
    return not value.dtype.is_float and value.dtype is not U64
