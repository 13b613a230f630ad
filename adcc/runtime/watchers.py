"""Lets the checker see a whole run, and change nothing in it. While none is listed, an access pays for one test."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from adcc.runtime.storage import Storage

# Puts some work's inputs in place, calls its second argument, records the work, and gives inputs and outputs.
Rerun = Callable[[Any, Callable[[], None]], tuple[Sequence[Storage], Sequence[Storage]]]


class Watcher:
    """It hears of all threads' launches, but of the rest only off a tape. This one does nothing."""

    def launching(self, program: Any, scalars: Sequence[Any], arrays: Sequence[Storage]) -> AbstractContextManager[Any]:
        return nullcontext()

    def reversing(self, program: Any, scalars: Sequence[Any], arrays: Sequence[Storage]) -> AbstractContextManager[Any]:
        """Around `kernel.grad`."""
        return nullcontext()

    def reading(self, storage: Storage, channel: int, index: tuple[int, ...] | None) -> None: ...

    def writing(self, storage: Storage, channel: int, index: tuple[int, ...] | None, value: Any) -> None: ...

    def linking(
        self, again: Callable[[Callable[[], None]], object], *, is_detached: bool
    ) -> AbstractContextManager[Any]:
        """Around a function under `grad_replaced` or `no_grad`, or its `grad`. `again` runs other work in its place."""
        return nullcontext()

    def cleared(self) -> None:
        """All fields' gradients have been zeroed."""

    def differentiating(self, what: str, rerun: Rerun | None, *, is_step: bool) -> None:
        """Before adcc takes a derivative with no `Tape`. It `is_step` if a framework's backward pass asks."""


watchers: list[Watcher] = []  # only the last is told
onlookers: list[Callable[[Any, Sequence[Storage]], None]] = []  # told of launches that no tape intercepts


class no_shortcuts:
    """In the block, all threads' launches go through `Program.launch`."""

    def __enter__(self) -> None:
        onlookers.append(_ignore)

    def __exit__(self, *details: object) -> None:
        onlookers.remove(_ignore)


def _ignore(program: Any, arrays: Sequence[Storage]) -> None:
    pass


@contextmanager
def watched_by(*chosen: Watcher) -> Iterator[None]:
    """In place of any others."""
    outer, watchers[:] = watchers[:], chosen
    try:
        with no_shortcuts() if chosen else nullcontext():
            yield
    finally:
        watchers[:] = outer


def unwatched() -> AbstractContextManager[None]:
    return watched_by()


def linking(again: Callable[[Callable[[], None]], object], *, is_detached: bool = False) -> AbstractContextManager[Any]:
    return watchers[-1].linking(again, is_detached=is_detached) if watchers else nullcontext()


def differentiating(what: str, rerun: Rerun | None, *, is_step: bool = False) -> None:
    if watchers:
        watchers[-1].differentiating(what, rerun, is_step=is_step)


def launching(program: Any, scalars: Sequence[Any], arrays: Sequence[Storage]) -> AbstractContextManager[Any]:
    return watchers[-1].launching(program, scalars, arrays) if watchers else nullcontext()
