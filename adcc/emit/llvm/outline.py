"""Cuts a long function into short ones, because LLVM's time to schedule and allocate registers is quadratic.

    %a = load ...                 call @f.part0(%values)      part0: %a = load ...; store %a, %values[0]
    %b = fmul %a, %a      ==>     call @f.part1(%values)      part1: %a = load %values[0]; %b = fmul %a, %a

A value that crosses a cut would nearly always have been spilled, so passing it through memory costs little.
"""

from __future__ import annotations

import bisect
import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from adcc.emit.llvm.flow import BRANCHES, NAME, RETURN, blocks_of, defined_by, innermost_loops, is_phi, runs


class Limits(NamedTuple):
    """A function of more than `whole` lines is cut into parts of about `part`."""

    whole: int = 3000
    part: int = 700
    phis: int = 48  # more values than this are carried in memory
    inlined: int = 64  # a loop with more calls of the inlined functions really calls them


LIMITS = Limits()
_GOES_ON = -1  # no status
_TYPE = r"<\d+ x \w+>|\b(?:i\d+|half|float|double|ptr)\b"
_ANY_TYPE = re.compile(_TYPE)
_TYPED_NAME = re.compile(rf"({_TYPE})(?: align \d+)? (%[\w.]+)")
_ARRIVAL = re.compile(r"\[([^\]]+), %([\w.]+)\]")
_ALLOCA = re.compile(r"  (%[\w.]+) = alloca \[(\d+) x i(\d+)\]")
_CONSTANT_STEP = re.compile(r"  %[\w.]+ = getelementptr [^,]+, ptr (%[\w.]+), i64 -?\d+")
_CALLEE = re.compile(r" = call [^@]*@([\w.]+)\(")
_BITS = {"half": 16, "float": 32, "double": 64, "ptr": 64}


class Outlined(NamedTuple):
    """What is left of the function, and the definitions of its parts by symbol."""

    entry: list[str]
    body: list[str]
    parts: dict[str, str]


def without_excess_inlining(body: list[str], is_inlined: Callable[[str], bool]) -> list[str]:
    """Many copies of one formula take long to compile, and crowd the processor's cache."""
    calls = [number for number, line in enumerate(body) if (found := _CALLEE.search(line)) and is_inlined(found[1])]
    if len(calls) <= LIMITS.inlined:
        return body
    loops, body = innermost_loops(body), body.copy()
    counts = Counter(loops[number] for number in calls)
    for number in calls:
        body[number] += " noinline" * (counts[loops[number]] > LIMITS.inlined)
    return body


def outline(symbol: str, params: str, entry: list[str], body: list[str]) -> Outlined:
    """`body` starts with a label, and leaves by `ret i32`. `entry` runs before it, and has every `alloca`."""
    if len(body) <= LIMITS.whole:
        return Outlined(entry, body, {})
    allocas = [line for line in entry if _ALLOCA.match(line)]
    lines = [body[0], *(line for line in entry if not _ALLOCA.match(line)), *body[1:]]
    return _Cutter(symbol, params, allocas, lines).outlined()


class _Frame:
    """Stack memory of the whole function, which its parts are lent."""

    def __init__(self, name: str) -> None:
        self.name, self.size = name, 0

    def reserve(self, size: int) -> str:
        alignment = min(1 << max(size - 1, 0).bit_length(), 64)
        offset = self.size + -self.size % alignment
        self.size = offset + size
        return f"getelementptr i8, ptr {self.name}, i64 {offset}"

    def alloca(self) -> str:
        return f"  {self.name} = alloca [{self.size} x i8], align 64"


@dataclass(eq=False)
class _Part:
    """The lines from `start` to `stop`, less those of its `inner` parts. `steps` are the places in its own run."""

    start: int
    stop: int
    steps: list[int]
    inner: list[_Part] = field(default_factory=list)
    symbol: str = ""

    def items(self) -> Iterator[int | _Part]:
        at = self.start
        for part in self.inner:
            yield from range(at, part.start)
            yield part
            at = part.stop
        yield from range(at, self.stop)


class _Cutter:
    def __init__(self, symbol: str, params: str, allocas: list[str], lines: list[str]) -> None:
        self.symbol = symbol
        # Addresses in `memory` may pass through `values`, so only the latter is free of aliases.
        self.values, self.memory = _Frame("%.values"), _Frame("%.memory")
        self.params = ", ".join(filter(None, [params, "ptr noalias %.values", "ptr %.memory"]))
        self.allocas = {found[1]: found for found in map(_ALLOCA.match, allocas) if found}
        self.slots: dict[str, tuple[str, str]] = {}  # the type and the place of each value that crosses a cut
        self.lent: dict[str, str] = {}  # the place of each `alloca` that a part uses
        self.lines = lines = self._with_few_phis(lines)
        self.blocks = blocks_of(lines)
        self.names = list(map(defined_by, lines))
        self.origins = {name: number for number, name in enumerate(self.names) if name}
        self.definitions: dict[str, str] = {}

    def outlined(self) -> Outlined:
        whole, parts = _partition(self.lines)
        needs = {part: self._needs(part, is_whole=part is whole) for part in (*parts, whole)}
        for number, part in enumerate(parts):
            part.symbol = f"{self.symbol}.part{number}"
        for part in parts:
            head = f"define internal i32 @{part.symbol}({self.params}) noinline nounwind {{"
            body = [f"{self.blocks[part.start]}:", *self._write(part, needs[part]), f"{RETURN}{_GOES_ON}"]
            self.definitions[part.symbol] = "\n".join([head, *body, "}"])
        entry = [self.values.alloca(), self.memory.alloca()]
        entry += [
            f"  {name} = {self.lent[name]}" if name in self.lent else own.string for name, own in self.allocas.items()
        ]
        return Outlined(entry, list(self._write(whole, needs[whole])), self.definitions)

    def _with_few_phis(self, lines: list[str]) -> list[str]:
        """Loads and stores can be cut apart, which a block's phis cannot."""
        leaving: dict[str, list[str]] = defaultdict(list)
        plain: list[str] = []
        for are_phis, run in itertools.groupby(lines, is_phi):
            group = list(run)
            if not are_phis or len(group) <= LIMITS.phis:
                plain += group
                continue
            for phi in group:
                name, kind = defined_by(phi), _first_type(phi)
                place = self.values.reserve(_size(kind))
                plain += [f"  {name}.in = {place}", f"  {name} = load {kind}, ptr {name}.in"]
                for value, block in _ARRIVAL.findall(phi):
                    pointer = f"{name}.{block}"
                    leaving[block] += [f"  {pointer} = {place}", f"  store {kind} {value}, ptr {pointer}"]
        stored: list[str] = []
        for line, block in zip(plain, blocks_of(plain), strict=True):
            stored += [*leaving.pop(block, ()), line] if line.startswith(BRANCHES) else [line]
        return stored

    def _needs(self, part: _Part, *, is_whole: bool) -> dict[int, list[str]]:
        """The lines that fetch what the part does not compute, by the line before which they go."""
        own = [item for item in part.items() if isinstance(item, int)]
        known = {self.names[number] for number in own}
        stops, needs = [inner.stop for inner in part.inner], defaultdict(list)

        def need(name: str, user: str, step: int) -> None:
            known.add(name)
            if name in self.allocas and not is_whole:
                needs[part.start].append(f"  {name} = {self._lend(name)}")
            elif (origin := self.origins.get(name)) is None:
                return
            elif part.start <= origin < part.stop:
                needs[stops[bisect.bisect(stops, origin)]] += self._fetch(name, user)
            elif found := _CONSTANT_STEP.fullmatch(self.lines[origin]):  # it is free to redo, inside an access
                if found[1] not in known:
                    need(found[1], found.string, step)
                needs[step].append(found.string)
            else:
                needs[step] += self._fetch(name, user)

        for number in own:
            for name in NAME.findall(self.lines[number]):
                if name not in known:
                    need(name, self.lines[number], part.steps[bisect.bisect(part.steps, number) - 1])
        return needs

    def _lend(self, name: str) -> str:
        if name not in self.lent:
            _, count, bits = self.allocas[name].groups()
            self.lent[name] = self.memory.reserve(max(int(count) * int(bits) // 8, 8))
        return self.lent[name]

    def _fetch(self, name: str, user: str) -> list[str]:
        if name not in self.slots:
            kind = _type_in(user, name)
            self.slots[name] = kind, self.values.reserve(_size(kind))
        kind, place = self.slots[name]
        return [f"  {name}.at = {place}", f"  {name} = load {kind}, ptr {name}.at"]

    def _write(self, part: _Part, needs: dict[int, list[str]]) -> Iterator[str]:
        computed: list[str] = []
        for item in part.items():
            number = item if isinstance(item, int) else item.start
            line = self.lines[number]
            if computed and not is_phi(line):
                yield from self._shared(computed)
                computed.clear()
            yield from needs.get(number, ())
            if isinstance(item, _Part):
                yield from self._call(item)
                continue
            yield line
            if (defined := self.names[number]) in self.slots:
                computed.append(defined)
        yield from self._shared(computed)

    def _shared(self, names: list[str]) -> Iterator[str]:
        for name in names:
            kind, place = self.slots[name]
            yield from (f"  {name}.at = {place}", f"  store {kind} {name}, ptr {name}.at")

    def _call(self, part: _Part) -> Iterator[str]:
        """What follows keeps the label of the part's last block, since phis name it."""
        status, after = f"%.status{part.start}", self.blocks[part.stop]
        yield f"  {status} = call i32 @{part.symbol}({self.params})"
        if after != self.blocks[part.start]:
            yield f"  {status}.ok = icmp eq i32 {status}, {_GOES_ON}"
            yield f"  br i1 {status}.ok, label %{after}, label %.left{part.start}"
            yield from (f".left{part.start}:", f"{RETURN}{status}", f"{after}:")


def _partition(lines: list[str]) -> tuple[_Part, list[_Part]]:
    """The whole and its parts. Inner runs are cut first, and each of their parts then counts as one line."""
    places = runs(lines)
    lasts = {run: number for number, run in enumerate(places)}
    steps: dict[object, list[tuple[int, int]]] = defaultdict(list)  # a line, and how many are kept before it
    parts, outermost, kept = list[_Part](), list[_Part](), 0
    for number, run in enumerate(places):
        if run is not None:
            steps[run].append((number, kept))
            if lasts[run] == number and kept - steps[run][0][1] > 1.5 * LIMITS.part:
                made = [_Part(group[0], group[-1], group[:-1]) for group in _grouped(steps[run])]
                for part in reversed(made):
                    while outermost and outermost[-1].start >= part.start:
                        part.inner.append(outermost.pop())
                    part.inner.reverse()
                parts += made
                outermost += made
                kept = steps[run][0][1] + len(made)
        kept += 1
    return _Part(0, len(lines), [0], outermost), parts


def _grouped(steps: list[tuple[int, int]]) -> Iterator[list[int]]:
    """Each group ends at the line at which the next starts."""
    group, first = [steps[0][0]], steps[0][1]
    for number, kept in steps[1:]:
        group.append(number)
        if kept - first >= LIMITS.part or number == steps[-1][0]:
            yield group
            group, first = [number], kept


def _first_type(line: str) -> str:
    return _ANY_TYPE.findall(line)[0]


def _type_in(line: str, name: str) -> str:
    """An operand follows its type, or else shares the first on its line, as in a phi or a sum."""
    return next((kind for kind, operand in _TYPED_NAME.findall(line) if operand == name), _first_type(line))


def _size(kind: str) -> int:
    lanes, _, element = kind.strip("<>").rpartition(" x ")
    return -(-int(lanes or 1) * (_BITS.get(element) or int(element[1:])) // 8)
