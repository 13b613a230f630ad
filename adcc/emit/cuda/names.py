"""Users' names and text, made safe for C++."""

from __future__ import annotations

import re

from adcc.ir.nodes import Buffer, Value

# Keywords, macros in lower case, and whatever emitted code refers to.
_RESERVED = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char char8_t char16_t char32_t class
    co_await co_return co_yield compl concept const const_cast consteval constexpr constinit continue decltype default
    delete do double dynamic_cast else enum explicit export extern false float for friend goto if inline int long
    mutable namespace new noexcept not not_eq nullptr operator or or_eq private protected public register
    reinterpret_cast requires restrict return short signed sizeof static static_assert static_cast struct switch
    template this thread_local throw true try typedef typeid typename typeof union unsigned using virtual void
    volatile wchar_t while xor xor_eq
    errno i386 linux math_errhandling stderr stdin stdout unix I
    i8 i16 i32 i64 u8 u16 u32 u64 f16 f32 f64 args launch scratch temporary iteration finish warned
    add sub mul neg magnitude shl shr popcount clz minimum maximum truncdiv rem floordiv mod hash to_integer scale
    bit_cast infinity not_a_number is_cancelled fail say first_time first_iteration grid_size trips update atomic
    reduce_block warp_total add_by_warp fill_by_block unscale ratio wide_ratio
"""
MATHS = {
    **{name: name for name in ("exp", "log", "sin", "cos", "tan", "tanh", "asin", "acos", "atan2", "pow")},
    **{name: name for name in ("sqrt", "floor", "ceil", "round")},
    "abs": "fabs",
    "rem": "fmod",
}


def identifier(name: str) -> str:
    """Letters outside ASCII are spelled by their code points."""
    spelled = re.sub(r"(?![\x00-\x7f])\w", lambda letter: f"u{ord(letter[0]):04x}", name)
    plain = "_".join(re.findall(r"[A-Za-z0-9]+", spelled))
    return plain if plain[:1].isalpha() else f"v{plain}"


def string(text: str) -> str:
    """As a C string literal."""
    raw = text.encode(errors="backslashreplace")
    return (
        '"' + "".join(chr(byte) if 32 <= byte < 127 and byte not in b'"\\?' else f"\\{byte:03o}" for byte in raw) + '"'
    )


def comment(text: str) -> str:
    """On one line, which nothing in it can continue."""
    return "// " + re.sub(r"[^ -~]|\\|\?(?=\?)", "_", text)


class Names:
    """The identifiers of one scope. `names[item]` is the same every time, and `new` is never."""

    def __init__(self, outer: Names | None = None) -> None:
        reserved = [*_RESERVED.split(), *MATHS.values(), *(f"{name}f" for name in MATHS.values())]
        self._taken: dict[str, int] = dict(outer._taken) if outer else dict.fromkeys(reserved, 0)
        self._given: dict[Value | Buffer, str] = dict(outer._given) if outer else {}

    def __getitem__(self, item: Value | Buffer) -> str:
        if item not in self._given:
            self._given[item] = self.new(item.name)
        return self._given[item]

    def share(self, item: Value, other: Value) -> None:
        self._given[item] = self[other]

    def new(self, name: str) -> str:
        stem = identifier(name) if name else "t"
        if len(stem) > 1 and not stem.islower():
            stem += "_"  # headers have countless macros with capitals, but none of this form
        candidate = stem if name else "t0"
        while candidate in self._taken:
            self._taken[stem] = self._taken.get(stem, 0) + 1
            candidate = f"{stem}{'_' * (stem[-1].isdigit())}{self._taken[stem]}"
        self._taken[candidate] = 0
        return candidate
