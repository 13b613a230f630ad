"""Text as a tree of lines, each a cursor over its tokens."""

import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from adcc.ir.diagnostics import CompileError, Diagnostic, Span
from adcc.ir.printer import PLAIN_NAME

T = TypeVar("T")

SEE_THE_MANUAL = "correct the line, or dump the kernel again; docs/compiler.md has the syntax"

_STRING = r'"(?:[^"\\]|\\.)*"'
_TOKEN = re.compile(
    rf"""\s*(?:
      (?P<name>(?:{PLAIN_NAME.pattern}|{_STRING})(?:'[0-9]+)?(?:\.grad)?(?:\.dual)?|%[0-9]+(?:\.grad)?(?:\.dual)?)
    | (?P<number>(?:[0-9]+(?:\.[0-9]+)?(?:e[-+]?[0-9]+)?|inf|nan)(?:_[iuf][0-9]+)?\b|True\b|False\b)
    | (?P<symbol>None\b|\.\.|<<|>>|//|[-+*&|^<>=!]=|[-+*/%&|^<>=~(),:\[\]@?])
    | (?P<comment>\#.*)
    | (?P<stray>\S)
    )""",
    re.VERBOSE,
)
_INDENT = "indent the lines of a block alike, under a line that ends with `:`"
_DEEPEST = 2000
_LONGEST_NUMBER = 400
_FRAMES_FOR_A_BLOCK, _FRAMES_FOR_THE_CALLER = 30, 1500


class Token(NamedTuple):
    kind: str
    text: str
    span: Span


def error(span: Span, message: str, remedy: str = SEE_THE_MANUAL) -> CompileError:
    return CompileError(Diagnostic("bad-ir", message, span, remedy))


class Line:
    """`comments` are those on lines of their own just above it, and `body` is the lines indented under it."""

    def __init__(self, text: str, span: Span, comments: Sequence[str]) -> None:
        self.span, self.comments = span, comments
        self.margin = text[: len(text) - len(text.lstrip())]
        self.body: list[Line] = []
        tokens = list(_tokens(text, span))
        at = next((k for k, token in enumerate(tokens) if token.text == "@"), len(tokens))
        self._tokens, self._place, self._position = tokens[:at], tokens[at:], 0
        self._end = Token("end", "", span._replace(column=len(text.rstrip()) - 1, end_column=len(text.rstrip())))
        self.opens_block = at > 0 and tokens[at - 1].text == ":"

    def peek(self, ahead: int = 0) -> Token:
        position = self._position + ahead
        return self._tokens[position] if position < len(self._tokens) else self._end

    def next(self) -> Token:
        token = self.peek()
        self._position += 1
        return token

    def accept(self, text: str) -> bool:
        found = self.peek().text == text
        self._position += found
        return found

    def expect(self, *texts: str) -> None:
        for text in texts:
            if not self.accept(text):
                raise self.expected(f"`{text}`")

    def expected(self, what: str) -> CompileError:
        token = self.peek()
        found = f"found `{token.text[:40]}`" if token.text else "the line ends"
        return error(token.span, f"expected {what}, but {found}")

    def finish(self) -> None:
        if self.peek().text:
            raise self.expected("the end of the line")

    def turn_to_place(self) -> bool:
        """Ends the line's code, and goes on to what follows its `@`, if it has one."""
        self.finish()
        self._tokens, self._place, self._position = self._place, [], 0
        return self.accept("@")

    def name(self) -> Token:
        if self.peek().kind != "name":
            raise self.expected("a name")
        return self.next()

    def choice(self, choices: dict[str, T], what: str) -> T:
        if self.peek().text not in choices:
            raise self.expected(f"{what} ({', '.join(choices)})")
        return choices[self.next().text]

    def integer(self, least: int = 0, most: int = 2**62) -> int:
        sign = -1 if least < 0 and self.accept("-") else 1
        if not (self.peek().text.isdecimal() and least <= sign * int(self.peek().text) <= most):
            raise self.expected(f"a whole number from {least} to {most}" if most < 2**62 else "a whole number")
        return sign * int(self.next().text)

    def string(self) -> str:
        if not re.fullmatch(_STRING, self.peek().text):
            raise self.expected("a string in double quotes")
        return unquoted(self.next())

    def several(self, item: Callable[[], T]) -> list[T]:
        items = [item()]
        while self.accept(","):
            items.append(item())
        return items

    def enclosed(self, item: Callable[[], T], brackets: str = "()") -> list[T]:
        self.expect(brackets[0])
        items = [] if self.peek().text == brackets[1] else self.several(item)
        self.expect(brackets[1])
        return items


def unquoted(token: Token) -> str:
    """The user's name, without what makes it unique; or a string's text."""
    if quoted := re.match(_STRING, token.text):
        try:
            return str(json.loads(quoted[0], strict=False))
        except ValueError:
            raise error(token.span, "this string has a bad escape", "write a backslash as `\\\\`") from None
    return "" if token.text[0] == "%" else token.text.partition("'")[0]


def _tokens(text: str, line: Span) -> Iterator[Token]:
    for match in _TOKEN.finditer(text.rstrip()):
        kind = str(match.lastgroup)
        span = line._replace(column=match.start(kind), end_column=match.end())
        if kind == "stray" and match[kind] == '"':
            raise error(span, "this string does not end", 'close it with `"`')
        if kind == "stray":
            shown = f"`{match[kind]}`" if match[kind].isprintable() else f"the character U+{ord(match[kind]):04X}"
            raise error(span, f"{shown} cannot be here")
        if kind == "number" and len(match[kind]) > _LONGEST_NUMBER:
            raise error(span, "this number is too long")
        if kind != "comment":
            yield Token(kind, match[kind], span)


def split_lines(text: str) -> list[str]:
    return re.split(r"\r\n|\r|\n", text.removeprefix("\ufeff"))


def read_lines(text: str, file: str) -> list[Line]:
    """The outermost lines. A tab is as wide as makes the indentation consistent."""
    lines, comments = list[Line](), list[str]()
    for number, raw in enumerate(split_lines(text), 1):
        raw = raw.removeprefix("\ufeff")  # where files were joined
        if raw.lstrip().startswith("#"):
            comments.append(raw.strip())
        elif raw.strip():
            lines.append(Line(raw, Span(file, number), comments))
            comments = []
    failures = []
    for tab in (8, 4, 2):
        try:
            return _nest(lines, tab)
        except CompileError as failure:
            failures.append(failure)
    raise failures[0]


def _nest(lines: Sequence[Line], tab: int) -> list[Line]:
    outermost: list[Line] = []
    levels = [(len(lines[0].margin.expandtabs(tab)) if lines else 0, outermost)]
    for previous, line in zip([None, *lines], lines, strict=False):
        line.body, width = [], len(line.margin.expandtabs(tab))
        if previous and width > levels[-1][0]:
            if not previous.opens_block:
                raise error(line.span, "this line is indented, but the one before opens no block", _INDENT)
            if len(levels) > _DEEPEST:
                raise error(line.span, "the blocks are nested too deeply", "split the kernel up")
            levels.append((width, previous.body))
            # The passes recurse into nested blocks too.
            sys.setrecursionlimit(
                max(sys.getrecursionlimit(), len(levels) * _FRAMES_FOR_A_BLOCK + _FRAMES_FOR_THE_CALLER)
            )
        while len(levels) > 1 and width < levels[-1][0]:
            levels.pop()
        if width != levels[-1][0]:
            raise error(line.span, "this line's indentation matches no block around it", _INDENT)
        levels[-1][1].append(line)
    return outermost
