"""Writes LLVM text: types, constants, functions and modules. Plain strings build far faster than object trees."""

import functools
import itertools
import math
import struct
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from adcc.emit.llvm.flow import RETURN, blocks_of
from adcc.emit.llvm.outline import outline, without_excess_inlining
from adcc.ir.types import BOOL, DType

_FLOATS = {16: "half", 32: "float", 64: "double"}
UNLIKELY = ", !prof !0"


@functools.cache
def type_name(dtype: DType, width: int = 1) -> str:
    scalar = _FLOATS[dtype.bits] if dtype.is_float else f"i{dtype.bits}"
    return scalar if width == 1 else f"<{width} x {scalar}>"


class Term(NamedTuple):
    """An LLVM value: a scalar, or a vector of `width` lanes. It formats with its type."""

    name: str
    dtype: DType
    width: int = 1

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __format__(self, spec: str) -> str:
        return f"{type_name(self.dtype, self.width)} {self.name}"

    @property
    def type(self) -> str:
        return type_name(self.dtype, self.width)

    @property
    def suffix(self) -> str:
        """How intrinsics' names spell the type."""
        scalar = f"{'f' if self.dtype.is_float else 'i'}{self.dtype.bits}"
        return scalar if self.width == 1 else f"v{self.width}{scalar}"


def constant(number: float, dtype: DType, width: int = 1) -> Term:
    return _constant(number, dtype, width, dtype.is_float and math.copysign(1, number))  # 0.0 and -0.0 are equal keys


@functools.lru_cache(1 << 12)
def _constant(number: float, dtype: DType, width: int, sign: float) -> Term:
    if dtype.is_float:
        text = f"0x{struct.unpack('Q', struct.pack('d', dtype.convert(number)))[0]:016X}"
    else:
        text = ("true" if number else "false") if dtype is BOOL else str(dtype.convert(number))
    return Term(text if width == 1 else f"splat ({type_name(dtype)} {text})", dtype, width)


def sequence(numbers: Sequence[int], dtype: DType) -> Term:
    return _sequence(tuple(numbers), dtype)


@functools.lru_cache(1 << 8)
def _sequence(numbers: tuple[int, ...], dtype: DType) -> Term:
    return Term(f"<{', '.join(str(constant(number, dtype)) for number in numbers)}>", dtype, len(numbers))


class Module:
    def __init__(self) -> None:
        self.definitions: dict[str, str] = {}

    def declare(self, symbol: str, result: str, params: Sequence[str]) -> None:
        if symbol not in self.definitions:
            self.definitions[symbol] = f"declare {result} @{symbol}({', '.join(params)})"

    def is_inlined(self, symbol: str) -> bool:
        return "alwaysinline" in self.definitions[symbol].partition("\n")[0]

    def add_global(self, hint: str, definition: str) -> str:
        symbol = f"{hint}.{len(self.definitions)}"
        self.definitions[symbol] = f"@{symbol} = {definition}"
        return f"@{symbol}"

    def add_string(self, text: bytes) -> str:
        escaped = "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}" for byte in text)
        return self.add_global("site", f'private constant [{len(text) + 1} x i8] c"{escaped}\\00"')

    def text(self) -> str:
        return "\n".join([*self.definitions.values(), '!0 = !{!"branch_weights", i32 1, i32 100000}', ""])


class Function:
    """A function that returns a status. Every way out goes through one exit, which frees its heap memory."""

    def __init__(self, module: Module, symbol: str, params: str, *, internal: bool = False) -> None:
        self.module = module
        self.symbol = symbol
        self.label = "start"
        self._params = params
        self._head = f"define {'internal ' * internal}i32 @{symbol}({params}) nounwind {{"
        self._entry: list[str] = []
        self._body = ["start:"]
        self._heap: list[str] = []
        self._numbers = itertools.count()
        self._known: dict[str, str] = {}
        self._known_at_entry: dict[str, str] = {}
        module.definitions[symbol] = ""

    def close(self) -> None:
        self.leave("0")
        body = without_excess_inlining(self._body, self.module.is_inlined)
        entry, body, parts = outline(self.symbol, self._params, self._entry, body)
        lines, exits = [self._head, *entry, "  br label %start"], []
        for line, block in zip(body, blocks_of(body), strict=True):
            if leaves := line.startswith(RETURN):
                exits.append(f"[{line.removeprefix(RETURN)}, %{block}]")
            lines.append("  br label %exit" if leaves else line)
        lines += ["exit:", f"  %status = phi i32 {', '.join(exits)}"]
        for k, slot in enumerate(self._heap):
            lines += [f"  %free{k} = load ptr, ptr {slot}", f"  call void @free(ptr %free{k})"]
        self.module.definitions |= {**parts, self.symbol: "\n".join([*lines, "  ret i32 %status", "}"])}

    # Instructions

    def fresh(self, hint: str = "v") -> str:
        return f"%{hint}{next(self._numbers)}"

    def do(self, instruction: str) -> None:
        self._body.append(f"  {instruction}")

    def get(self, instruction: str) -> str:
        name = f"%v{next(self._numbers)}"
        self._body.append(f"  {name} = {instruction}")
        return name

    def pure(self, instruction: str) -> str:
        """Reuses the result of an equal instruction that is still in scope."""
        name = self._known.get(instruction)
        if name is None:
            name = self._known[instruction] = self.get(instruction)
        return name

    def at_entry(self, instruction: str, *, shared: bool = True) -> str:
        if not shared or instruction not in self._known_at_entry:
            name = self._known_at_entry[instruction] = self.fresh()
            self._entry.append(f"  {name} = {instruction}")
        return self._known_at_entry[instruction]

    def stack_memory(self, size: int, first: str = "") -> str:
        """`first`, a typed value, is stored there on entry."""
        memory = self.at_entry(f"alloca [{size} x i8], align {64 if size >= 64 else 8}", shared=False)
        if first:
            self._entry.append(f"  store {first}, ptr {memory}")
        return memory

    def heap_slot(self) -> str:
        """Holds a pointer that the exit frees."""
        self.module.declare("free", "void", ["ptr"])
        self._heap.append(self.stack_memory(8, "ptr null"))
        return self._heap[-1]

    def call(self, symbol: str, result: str, *args: object, flags: str = "") -> str:
        """Declares the function from its arguments: terms, or texts that start with a type."""
        types = [
            arg.type if isinstance(arg, Term) else str(arg).rpartition(" ")[0].partition(" align")[0] for arg in args
        ]
        self.module.declare(symbol, result, types)
        instruction = f"call {flags}{result} @{symbol}({', '.join(map(str, args))})"
        if result == "void":
            self.do(instruction)
            return ""
        return self.get(instruction)

    # Control flow

    def new_label(self, hint: str) -> str:
        return self.fresh(hint)[1:]

    def begin(self, label: str) -> None:
        self._body.append(f"{label}:")
        self.label = label

    def leave(self, status: str) -> None:
        self._body.append(f"{RETURN}{status}")

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Around code that does not dominate what follows it."""
        count = len(self._known)
        yield
        while len(self._known) > count:
            self._known.popitem()

    def leave_if(self, condition: str, status: str, before: Callable[[], object] = lambda: None) -> None:
        cold, onward = self.new_label("fail"), self.new_label("ok")
        self.do(f"br i1 {condition}, label %{cold}, label %{onward}{UNLIKELY}")
        self.begin(cold)
        with self.scope():
            before()
        self.leave(status)
        self.begin(onward)

    def branch(
        self,
        condition: str,
        then: Callable[[], Sequence[Term] | None],
        otherwise: Callable[[], Sequence[Term] | None] = lambda: None,
        weights: str = "",
    ) -> list[Term]:
        """Merges what the two sides return."""
        labels, after, arrivals = [self.new_label("then"), self.new_label("else")], self.new_label("endif"), []
        self.do(f"br i1 {condition}, label %{labels[0]}, label %{labels[1]}{weights}")
        for label, side in zip(labels, (then, otherwise), strict=True):
            self.begin(label)
            with self.scope():
                arrivals.append((side() or (), self.label))
            self.do(f"br label %{after}")
        self.begin(after)
        (first, here), (second, there) = arrivals
        return [
            a._replace(name=self.get(f"phi {a.type} [{a.name}, %{here}], [{b.name}, %{there}]"))
            for a, b in zip(first, second, strict=True)
        ]

    def loop(
        self,
        initial: Sequence[Term],
        test: Callable[[list[Term]], str],
        body: Callable[[list[Term]], Sequence[Term]],
    ) -> list[Term]:
        """While `test(state)`, replaces the state with `body(state)`. Returns the final state."""
        before, (head, inside, after) = self.label, map(self.new_label, ("loop", "body", "endloop"))
        state = [term._replace(name=self.fresh()) for term in initial]
        self.do(f"br label %{head}")
        self.begin(head)
        phis = len(self._body)
        self._body += [""] * len(state)
        self.do(f"br i1 {test(state)}, label %{inside}, label %{after}")
        self.begin(inside)
        with self.scope():
            updated = body(state)
        self.do(f"br label %{head}")
        self._body[phis : phis + len(state)] = [
            f"  {own.name} = phi {own.type} [{first.name}, %{before}], [{again.name}, %{self.label}]"
            for own, first, again in zip(state, initial, updated, strict=True)
        ]
        self.begin(after)
        return state
