"""python -m tests.passes.mutate COUNT [FIRST_SEED]: damages that many dumps. Each must compile or be refused."""

import functools
import random
import re
import sys
import traceback
from collections import Counter

from adcc.driver.dump import Subject
from adcc.driver.session import Session
from adcc.ir.diagnostics import CompileError
from adcc.ir.ops import OPS
from adcc.ir.reader.dumps import read_dump
from adcc.ir.types import DTYPES
from adcc.ir.verify import verify
from tests.passes.round_trip import TARGETS, decompositions, random_programs, text_of

_PIECE = re.compile(r'"[^"\n]*"|[\w%][\w\']*(?:\.\w+)*|[-+*/<>=!&|^]+|\s+|.')
_KINDS = [
    [*DTYPES],
    [*OPS],
    ["+", "-", "*", "/", "//", "%", "<", "==", "&", "|", "<<"],
    ["=", "+=", "*=", "&=", "^="],
    ["field", "array", "scratch", "stack", "temporary", "per_lane"],
    ["for", "parallel for", "chunks for", "lanes(4) for", "ordered(2) for"],
]
_NUMBERS = ["0", "-1", "1", "0.5", "2147483647", "-2147483648", "99999999999999999999", "1_i64", "nan", "1e999", "True"]


@functools.cache
def dumps():
    programs = [program for seed in range(25) for program in random_programs(seed)[:2]] + decompositions() * 3
    texts = [text_of(Subject.of_program("kernel", "source.py", program, "cpu"), "ir", "cpu") for program in programs]
    return [text for text in texts if len(text) < 12_000]


def damaged(text, rng):
    """Most changes swap like for like, so that the text still parses and may be ill typed."""
    lines, how = text.split("\n"), rng.randrange(16)
    at = rng.choice([k for k, line in enumerate(lines) if line.strip() and not line.lstrip().startswith("#")])
    if how == 0:
        return text[: rng.randrange(len(text))]
    if how == 1:
        column = rng.randrange(len(lines[at]))
        lines[at] = lines[at][:column] + rng.choice(["", *"\0\"'\\(]:,@?\u00e9\u200b\t"]) + lines[at][column + 1 :]
    elif how == 2:
        del lines[at]
    elif how == 3:
        lines.insert(rng.randrange(len(lines)), lines.pop(at) if rng.random() < 0.5 else lines[at])
    elif how == 4:
        lines[at] = rng.choice([lines[at][2:], "  " + lines[at]])
    else:
        code, separator, place = lines[at].partition("@")
        pieces = _PIECE.findall(code)
        position = rng.choice(
            [k for k, piece in enumerate(pieces) if how == 5 or not re.fullmatch(r"\s+|[][(),:.]", piece)]
        )
        pieces[position] = _like(pieces[position], text, rng)
        lines[at] = "".join(pieces) + separator + place
    return "\n".join(lines)


def _like(piece, text, rng):
    if piece[0].isdigit():
        return rng.choice(_NUMBERS)
    names = [*re.findall(r"(\S+) = ", text), *re.findall(r"(?:for|field|array|scratch) ([\w.']+)", text), ""]
    return rng.choice(next((kind for kind in _KINDS if piece in kind), names))


def outcome(seed):
    rng = random.Random(seed)
    text, arch = damaged(rng.choice(dumps()), rng), rng.choice(list(TARGETS))
    try:
        listings = read_dump(text, "damaged.ir")
    except CompileError as error:
        found = error.diagnostic
        assert found.span.file == "damaged.ir" and 1 <= found.span.line <= text.count("\n") + 1 and found.help
        return "ill typed" if "cannot take" in found.message else "refused"
    for listing in listings:
        verify(listing.kernel)
        subject = Subject.of_listing(listing, arch, Session())
        for stage in ("ir", "tangent", TARGETS[arch][1]):
            text_of(subject, stage, arch)
    return "compiled"


def main(count, first_seed=0):
    outcomes = Counter()
    for seed in range(first_seed, first_seed + count):
        try:
            outcomes[outcome(seed)] += 1
        except Exception:
            outcomes["crashed"] += 1
            print(f"seed {seed}: {traceback.format_exc(-2)}", flush=True)
    print(", ".join(f"{name} {number}" for name, number in outcomes.items()))
    return bool(outcomes["crashed"])


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
