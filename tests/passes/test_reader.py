import codecs
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from adcc.ir.builder import Builder
from adcc.ir.diagnostics import CompileError
from adcc.ir.nodes import Buffer, Kernel, Role, Value, const
from adcc.ir.printer import format_kernel
from adcc.ir.reader.dumps import read_dump, read_dump_file
from adcc.ir.types import DTYPES, F32, I32
from tests.passes.mutate import outcome
from tests.passes.structure import structure

CLEAN = """\
# === ir: k (k.py) ===
kernel k(n: i32, a: f32):
  field x: f32[8] needs_grad strides(1)
  field counts: i32[8]
  parallel for i in 0..8:
    total = for j in 0..n carrying sum = a:
      next = if j < i:
        yield sum
      else:
        if j > 7:
          if j > 8:
            counts[i] += 1
        yield a
      yield next
    x[i] = total * 2.0
end
"""

# What to replace, with what, the line that is blamed, and a part of the message.
DAMAGE = [
    ("total * 2.0", "total * n", 15, "`mul` cannot take (f32, i32)"),
    ("total * 2.0", "totl * 2.0", 15, "did you mean `total`?"),
    ("total * 2.0", "next", 15, "there is no value `next` here"),
    ("total * 2.0", "sine(total)", 15, "did you mean `sin`?"),
    ("total * 2.0", "pow(total)", 15, "takes 2 operands, not 1"),
    ("total * 2.0", "(total * 2.0", 15, "expected `)`, but the line ends"),
    ("total * 2.0", "total \u00d7 2.0", 15, "cannot be here"),
    ("total * 2.0", "(" * 500 + "a" + ")" * 500, 15, "nested too deeply"),
    ("total * 2.0", " + ".join("a" * 5000), 15, "nested too deeply"),
    ("x[i] =", "x[i, i] =", 15, "has 1 axis"),
    ("x[i] =", "x[a] =", 15, "`store` cannot take (f32, f32)"),
    ("x[i] =", "x[i] &=", 15, "the operator must suit the type"),
    ("x[i] =", "z[i] =", 15, "there is no buffer `z`"),
    ("+= 1", "+= 0.5", 12, "i32 cannot hold 0.5"),
    ("+= 1", "+= 2147483648", 12, "i32 cannot hold"),
    ("yield a", "yield n", 7, "yield (f32) or (i32)"),
    ("if j < i:", "if j:", 7, "give it a condition"),
    ("      yield next\n", "", 6, "yield the types that it carries"),
    ("total = for", "total, i = for", 6, "has 1 results, but the line names 2"),
    ("sum = a", "n = a", 6, "`n` is defined twice"),
    ("0..n", "0.0..a", 6, "two i32 or two i64 ends"),
    ("i32[8]", "i32[8] needs_grad", 4, "i32 has no derivative"),
    ("i32[8]", "i32[n]", 4, "cannot be the extent"),
    ("strides(1)", "strides(1, 8)", 3, "give a stride"),
    ("f32[8]", "f33[8]", 3, "expected a type"),
    ("field counts", "per_lane counts", 12, "belongs to a later stage"),
    ("    x[i]", "   x[i]", 15, "matches no block"),
    ("  parallel", "  x[0] = a\n  parallel", 5, "may come before a parallel loop"),
    ("end", "  x[0] = a\nend", 5, "must end its stage"),
    ("if j > 8:", "parallel for m in 0..2:", 11, "cannot be inside a block"),
    ("end\n", "", 15, "has no `end`"),
    ("=== ir:", "=== offload:", 1, "only one of the `ir` stage"),
    (CLEAN, "# nothing\n", 1, "holds no kernel"),
]


def reprinted(listings):
    return [(listing.name, format_kernel(listing.kernel)) for listing in listings]


@pytest.mark.parametrize(("old", "new", "line", "expected"), DAMAGE, ids=[case[3] for case in DAMAGE])
def test_damage_gets_its_line_and_a_remedy(old, new, line, expected):
    with pytest.raises(CompileError) as raised:
        read_dump(CLEAN.replace(old, new), "k.ir")
    text = str(raised.value)
    assert text.startswith(f"k.ir:{line}: error[bad-ir]")
    assert expected in text
    assert "\nhelp: " in text


def test_a_damaged_dump_is_refused_or_compiles():
    outcomes = Counter(map(outcome, range(400)))
    assert min(outcomes[kind] for kind in ("refused", "ill typed", "compiled")) >= 10


def with_tabs(width):
    return re.sub(r"(?m)^ +", lambda margin: margin[0].replace(" " * width, "\t"), CLEAN).encode()


SAVED = {
    "BOM": codecs.BOM_UTF8 + CLEAN.encode(),
    "UTF-16": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "CRLF": CLEAN.replace("\n", "\r\n").encode(),
    "CR": CLEAN.replace("\n", "\r").encode(),
    "no final newline": CLEAN.rstrip().encode(),
    "trailing blanks": CLEAN.replace("\n", " \t\n\n").encode(),
    "no-break spaces": CLEAN.replace(" ", "\u00a0").encode(),
    "all indented": re.sub(r"(?m)^", "    ", CLEAN).encode(),
    "tabs everywhere": re.sub(" +", lambda gap: "\t" * max(len(gap[0]) // 2, 1), CLEAN).encode(),
    "one line with tabs": CLEAN.replace("    x[i]", "\t\tx[i]").encode(),
    **{f"tabs of {width}": with_tabs(width) for width in (2, 4, 8)},
}


@pytest.mark.parametrize("data", SAVED.values(), ids=SAVED)
def test_a_file_as_people_save_it_reads_like_a_clean_one(data, tmp_path):
    (tmp_path / "k.ir").write_bytes(data)
    listings = read_dump_file(tmp_path / "k.ir")
    assert reprinted(listings) == reprinted(read_dump(CLEAN, "k.ir"))
    assert listings[0].source == "k.py"


def test_another_encoding_is_named(tmp_path):
    (tmp_path / "k.ir").write_bytes(CLEAN.replace("counts", "z\u00e4hler").encode("latin-1"))
    with pytest.raises(CompileError, match=r"k\.ir:4: .* not UTF-8"):
        read_dump_file(tmp_path / "k.ir")


def assert_reads_back(kernel):
    text = format_kernel(kernel)
    (listing,) = read_dump(text, "k.ir")
    assert format_kernel(listing.kernel) == text
    assert structure(listing.kernel) == structure(kernel)


NAMES = ["end", "field", "let", "yield", "stage", "else", "reversed", "fetch", "min", "f32", "inf", "nan.x", "True"]
NAMES += ["x.grad", "x.dual", "levels[0]", "p['a \"b\"']", "a#b", "a@b", "x'1", "%0", "\u03b8", "a\nb", "0"]


@pytest.mark.parametrize("name", NAMES)
def test_any_name_reads_back(name):
    b, n = Builder(), Value(I32, name)
    buffers = [Buffer(name, F32, [const(8)], Role.FIELD, needs_grad=True) for _ in range(2)]

    def trip(index):
        value = b.read(b.variable(b.load(buffers[0].grad, [index]), name))
        b.store(buffers[1], [index], value)

    b.loop(n, const(8), trip, name)
    assert_reads_back(Kernel(name, (n,), tuple(buffers), (b.finish(),)))


@pytest.mark.parametrize("dtype", DTYPES.values(), ids=str)
def test_any_constant_reads_back(dtype):
    b, x = Builder(), Buffer("x", dtype, (), Role.FIELD)
    numbers = [0, 1] if dtype.bits == 1 else np.frombuffer(np.random.default_rng(0).bytes(1600), dtype.numpy).tolist()
    special = [0.0, -0.0, np.inf, -np.inf, np.nan, 7.038530691851209e-26] if dtype.is_float else dtype.limits
    for number in (*numbers, *special):
        b.store(x, (), const(number, dtype))
        b.branch(b.op("eq", b.load(x, ()), number), lambda: b.store(x, (), const(0, dtype)))
        cell = b.variable(const(number, dtype))
        b.loop(const(0), const(2), lambda _, cell=cell: b.write(cell, b.load(x, ())))
    assert_reads_back(Kernel("k", (), (x,), (b.finish(),)))


ALIKE = """\
kernel k(a: f32, n: i32):
  field x: f32[8, 2] needs_grad strides(2, 1) element_rank(1) offset(1, 0)
  p = a * 2.0
  q = a * 3.0
  check n > 0 else error("assertion", "one", "")
  for i in 0..8:
    %0 = x[i, 0]
    accumulate_min(x[i, 1], p + q)
    x[0, 0] = %0
end
"""


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("strides(2, 1)", "strides(1, 8)"),
        ("offset(1, 0)", "offset(2, 0)"),
        (" element_rank(1)", ""),
        ('"one"', '"two"'),
        ("x[0, 0]", "x[0_i64, 0]"),
        ("0..8", "0_i64..8_i64"),
        ("  p = a * 2.0\n  q = a * 3.0\n", "  q = a * 3.0\n  p = a * 2.0\n"),
    ],
)
def test_programs_that_differ_a_little_print_differently(old, new):
    for text in (ALIKE, ALIKE.replace(old, new)):
        assert format_kernel(read_dump(text, "k.ir")[0].kernel) == text
    assert old in ALIKE


def test_an_offset_is_computed_where_it_was_even_if_a_later_operand_shares_it():
    b, i, x = Builder(), Value(I32, "i"), Buffer("x", F32, [const(8)], Role.FIELD)
    first = b.load(x, [i])
    neighbour = b.op("add", i, 1)
    b.accumulate(x, [neighbour], b.op("mul", first, b.load(x, [neighbour])))
    assert_reads_back(Kernel("k", (i,), (x,), (b.finish(),)))


def test_a_deep_kernel_reads_back():
    branches = "".join(f"{'  ' * depth}if n > {depth}:\n" for depth in range(1, 400))
    text = f"kernel k(n: i32):\n  field x: i32\n{branches}{'  ' * 400}x[None] = n\nend\n"
    assert format_kernel(read_dump(text, "k.ir")[0].kernel) == text


def test_the_manual_s_example_reads():
    manual = (Path(__file__).parents[2] / "docs/compiler.md").read_text()
    (listing,) = read_dump(re.search(r"(?s)```text\n(.*?)```", manual)[1], "spread.ir")
    assert (listing.name, listing.options) == ("spread", {"bounds": "warn"})
