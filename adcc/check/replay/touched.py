"""The parts of memory that a launch reads and writes, values and gradients alike, as views to copy or compare."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from adcc.compiler.boxes import Box, view_of
from adcc.compiler.hazards import Boxes, is_read
from adcc.ir.effects import WRITES
from adcc.ir.nodes import GRAD, Stmt
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage


class Part(NamedTuple):
    buffer: Any  # its `Buffer`, unless Python touches it
    storage: Storage
    channel: int
    box: Box

    def view(self, storage: Storage | None = None) -> np.ndarray:
        """Of its own storage, or of another with that shape."""
        return view_of((storage or self.storage).channel(self.channel), self.box)


class _Touched:
    def __init__(self, program: Program) -> None:
        self._accesses, self._length = program.accesses, len(program.kernel.inputs)

    def _boxes(self, accepts: Callable[[Stmt], bool]) -> dict[int, Boxes]:
        return {c: self._accesses.boxes(lambda _, site: accepts(site.stmt), channel=c) for c in (0, GRAD)}

    @cached_property
    def reads(self) -> dict[int, Boxes]:
        return self._boxes(is_read)

    @cached_property
    def writes(self) -> dict[int, Boxes]:
        return self._boxes(lambda stmt: stmt.op in WRITES)


_known: WeakKeyDictionary[Program, _Touched] = WeakKeyDictionary()


def _parts(program: Program, scalars: Sequence[Any], arrays: Sequence[Storage], kind: str) -> list[Part]:
    touched = _known.get(program) or _known.setdefault(program, _Touched(program))
    storages, inputs = program.storages(arrays), (*scalars, 0)[: touched._length]
    return [
        Part(buffer.root, storages[buffer.root], channel, box)
        for channel, boxes in getattr(touched, kind).items()
        for buffer, box in boxes(inputs).items()
    ]


def read_parts(program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> list[Part]:
    return _parts(program, scalars, arrays, "reads")


def written_parts(program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> list[Part]:
    return _parts(program, scalars, arrays, "writes")
