"""Work as data: launches, copies and clearing, which run in one native call until Python is needed."""

from __future__ import annotations

import itertools
from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from functools import cached_property, partial
from typing import Any, NamedTuple

from adcc.runtime import memory, native
from adcc.runtime.arch import backend_for
from adcc.runtime.config import settings
from adcc.runtime.monitors import monitors, timing
from adcc.runtime.program import Program
from adcc.runtime.reports import deferred, raise_failure


class Command(NamedTuple):
    """Calls `function(block)`. `subject` is the Program that this launches, the array that it clears, or a
    tuple of what it needs to put values back.

    With no function, the subject is work for Python.
    """

    function: int
    block: bytes
    subject: Any


_new = tuple.__new__  # a named tuple's own takes three times as long


class Restore(partial[None]):
    """Work for Python that only puts values back."""


def python(work: object) -> Command:
    return _new(Command, (0, b"", work))


def restore(array: memory.Array, copy: memory.Array) -> Command:
    if memory.reservation(array) or not (memory.on_device(array) or array.flags.writeable):
        return python(Restore(memory.put_back, array, copy))
    if memory.on_device(array):
        return _new(Command, (*array.move_call(copy.address, copy.strides), (array, copy)))
    return Command(*native.copy_call(array, copy), (array, copy))


def zero(array: memory.Array) -> Command:
    if memory.reservation(array):
        return python(partial(memory.zero, array))
    if memory.on_device(array):
        return _new(Command, (*array.move_call(0, [0] * array.ndim), array))
    return Command(*native.zero_call(array), array)


class Commands:
    """Kept by column, so that neither a launch nor a run makes an object for each. Add none after the first run."""

    def __init__(self, commands: Iterable[Command] = ()) -> None:
        self.functions: list[int] = []
        self.blocks: list[bytes] = []
        self.subjects: list[Any] = []
        self.for_python: list[int] = []  # positions
        self.extend(commands)

    def __iter__(self) -> Iterator[Command]:
        return map(Command, self.functions, self.blocks, self.subjects)

    def extend(self, commands: Iterable[Command]) -> None:
        for function, block, subject in commands:
            if not function:
                self.for_python.append(len(self.functions))
            self.functions.append(function)
            self.blocks.append(block)
            self.subjects.append(subject)

    def add_work(self, work: object) -> None:
        self.for_python.append(len(self.functions))
        self.functions.append(0)
        self.blocks.append(b"")
        self.subjects.append(work)

    def truncate(self, count: int) -> None:
        del self.functions[count:], self.blocks[count:], self.subjects[count:]
        del self.for_python[bisect_left(self.for_python, count) :]

    def drop_launches(self, start: int) -> None:
        """Of the commands from this position on, keeps only those that put values back."""
        columns = self.functions[start:], self.blocks[start:], self.subjects[start:]
        self.truncate(start)
        self.extend(c for c in map(Command, *columns) if type(c.subject) in (tuple, Restore))

    def reversed(self) -> Commands:
        other = Commands()
        other.functions, other.blocks, other.subjects = self.functions[::-1], self.blocks[::-1], self.subjects[::-1]
        other.for_python = [len(self.functions) - 1 - position for position in reversed(self.for_python)]
        return other

    def expanded(self, expand: Callable[[Any, bytes], Iterable[Command]]) -> Commands:
        """With other commands in place of each piece of work for Python, which `expand` is given with its block."""
        if not self.for_python:
            return self
        other, start = Commands(), 0
        for stop in [*self.for_python, len(self.functions)]:
            if start < stop:
                other.functions += self.functions[start:stop]
                other.blocks += self.blocks[start:stop]
                other.subjects += self.subjects[start:stop]
            if stop < len(self.functions):
                other.extend(expand(self.subjects[stop], self.blocks[stop]))
            start = stop + 1
        return other

    def restore_only(self, start: int, stop: int) -> None:
        """Runs those of a stretch of commands that put values back, last first."""
        for position in reversed(range(start, stop)):
            subject, block = self.subjects[position], self.blocks[position]
            if type(subject) is Restore:
                subject()
            elif type(subject) is tuple and ((status := native.entry(self.functions[position])(block)) or deferred):
                raise_failure(status, block)

    def run(self) -> None:
        for work in self.running():
            work()

    def running(self) -> Iterator[Any]:
        """Runs the commands, and yields the work for Python in its turn."""
        run_natively, start = self._run_timed if monitors else self._run, 0
        for stop in self.for_python:
            if start < stop:
                run_natively(start, stop)
            yield self.subjects[stop]
            start = stop + 1
        run_natively(start, len(self.functions))

    @cached_property
    def _replay(self) -> native.Replay:
        return native.Replay(self.functions, self.blocks)

    def _run(self, start: int, stop: int) -> None:
        if start < stop:
            if settings.options.arch == "cpu":  # a closed loop with PyTorch comes here at every step
                status, index = self._replay.run(start, stop)
            else:
                with backend_for(settings.options.arch).holding(is_firm=True):
                    status, index = self._replay.run(start, stop)
            if status or deferred:
                raise_failure(status, self.blocks[min(index, stop - 1)])

    def _run_timed(self, start: int, stop: int) -> None:
        programs = (subject if isinstance(subject, Program) else None for subject in self.subjects[start:stop])
        for program, run in itertools.groupby(programs):
            count = len(list(run))
            with timing("backward", program) if program else nullcontext():
                self._run(start, start + count)
            start += count
