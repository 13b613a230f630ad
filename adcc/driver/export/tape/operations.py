"""All that a tape does to memory, as data."""

from dataclasses import dataclass
from typing import NamedTuple

from adcc.compiler.build import Build
from adcc.compiler.passes import Variant
from adcc.runtime.native.views import Axis

WHOLE = -1


@dataclass(eq=False, slots=True)
class Allocation:
    """One that is older than the tape has the contents with which that found it at the `start`, once it is touched."""

    size: int
    is_old: bool = False
    start: bytes | None = None


class Call(NamedTuple):
    """Of a stage, or the `WHOLE` kernel. Its words are the block of arguments."""

    build: Build
    variant: Variant
    stage: int


class Copy(NamedTuple):
    """Its words are the destination and the source."""

    item: int
    axes: tuple[Axis, ...]


class Fill(NamedTuple):
    """Its words are the destination and, unless it `is_zero`, the item's bits."""

    item: int
    axes: tuple[Axis, ...]
    is_zero: bool


class Upload(NamedTuple):
    """Its words are the destination, and an offset in the constants."""

    size: int


Kind = Call | Copy | Fill | Upload


class Operation(NamedTuple):
    """A word that has a place is an offset in that."""

    kind: Kind
    words: tuple[int, ...]
    places: tuple[Allocation | None, ...]
