"""Keeps a path that never reaches the loss from filling memory.

A tape saves for a launch on undeclared memory before it knows whether that will be useful. Once it has saved more in
this hope than a checkpoint takes, it stops saving, and on the way back recomputes just what turned out to matter.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

from adcc.runtime.storage import Storage
from adcc.tape.activity import Activity
from adcc.tape.late import useful_buffers
from adcc.tape.steps import Custom, Launch, Prepared, Step, launches
from adcc.tape.watch import Watch


def saved_in_hope(journal: Sequence[Step], watches: Mapping[Storage, Watch], activity: Activity) -> int:
    """The bytes saved of storages that no adjoint is yet known to read."""
    if any(isinstance(step, Custom) for step in journal):  # which may read anything
        return 0
    activity.settle()
    needed = set[Storage | None]()
    for step in _distinct(journal):
        if (useful := useful_buffers(step, activity)) is not None:
            storages, buffers = step.storages, step.prepared.buffers
            needed.update(storages.get(buffers[number]) for number in step.program.footprint(useful).needs)
    return sum(watch.saved_bytes for storage, watch in watches.items() if storage not in needed)


class Narrowing:
    """For a journal whose activity is settled."""

    def __init__(self, journal: Sequence[Step], activity: Activity) -> None:
        distinct = _distinct(journal)
        self._prepared: dict[object, Prepared] = {}
        has_customs, read = any(isinstance(step, Custom) for step in journal), set[Storage]()
        count = -1
        while count != len(self._prepared):
            count = len(self._prepared)
            for step in distinct:
                storages, useful = step.storages, useful_buffers(step, activity)
                written = [storages[buffer] for buffer in step.program.writes]
                matters = useful is not None or has_customs or any(s.foreign or s in read for s in written)
                if matters and _key(step) not in self._prepared:
                    old, followed = step.prepared, useful or frozenset()
                    reverses = old.reverses and useful is not None
                    self._prepared[_key(step)] = Prepared(
                        old.bound, followed, reverses=reverses, in_custom=old.in_custom
                    )
                    read.update(storages.values())

    def of(self, steps: Iterable[Step]) -> Iterator[Step]:
        for step in steps:
            if not isinstance(step, Launch):
                yield step
            elif prepared := self._prepared.get(_key(step)):
                yield replace(step, prepared=prepared)


def _key(step: Launch) -> object:
    return step.prepared, *step.arrays


def _distinct(journal: Sequence[Step]) -> list[Launch]:
    return list({_key(step): step for step in launches(journal)}.values())
