"""Functions under `grad_replaced` and `no_grad` as links of a chain off a tape."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from adcc.chains.calls import this_chain
from adcc.chains.chain import Chain
from adcc.chains.cuts import cut_gradients
from adcc.chains.history import Launch, Return
from adcc.chains.recovery import Old, Recovery, gone, swapped_in
from adcc.compiler.boxes import Box, box_of
from adcc.runtime.log import Track, Writer, is_alive, log
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.runtime.threads import interposers, this_thread

_entries = log.entries


class Link(Writer):
    """One function. Its calls are told apart by their integers and their object."""

    def __init__(self, name: str) -> None:
        super().__init__(256)
        self._name = name

    def call(self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        start = log.base + (len(_entries) >> 1)
        result = function(*args, **kwargs)
        if self.left <= 0:
            log.grant(self)
        self.left -= 1
        self.extend((self, (args if not args or (len(args) == 1 and type(args[0]) is int) else _key(args), start)))
        return result

    def backward(self, args: Sequence[Any], function: Callable[[], Any]) -> Any:
        """The function's kernels and reads see fields as the forward call left them."""
        with this_chain() as chain:
            call = self._take(chain, args)
            if call is not None:
                chain.progress.note_call(call.position)
        if call is None:
            return function()
        outer, this_thread.interposer = this_thread.interposer, _AsLeft(call, self._name)
        interposers.append(this_thread.interposer)
        try:
            return function()
        finally:
            interposers.remove(this_thread.interposer)
            this_thread.interposer = outer

    def cut(self, args: Sequence[Any]) -> None:
        """What the call's kernels stored were constants, so the values that they replaced get no gradient."""
        with this_chain() as chain:
            call = self._take(chain, args)
            for launch in reversed(chain.history.between(call.start, call.position) if call else ()):
                if isinstance(launch, Launch) and is_alive(launch.source):
                    _cut(chain, launch)

    def _take(self, chain: Chain, args: Sequence[Any]) -> Return | None:
        calls = chain.history.returns.get((self, _key(args)))
        if not calls:
            return None
        calls[-1].is_open = False
        return calls.pop()


def _key(args: Sequence[Any]) -> tuple[Any, ...]:
    return tuple([arg if type(arg) is int else id(arg) if hasattr(arg, "__dict__") else None for arg in args])


def _cut(chain: Chain, launch: Launch) -> None:
    program = launch.program
    if program is None or not any(buffer.needs_grad and buffer in launch.source.memory for buffer in program.writes):
        return
    places = [launch.source.memory[buffer] for buffer in program.arrays]
    arrays = [place.storage() if isinstance(place, Track) else launch.stand_in(place) for place in places]
    given = [array for array in arrays if array is not None]
    if len(given) == len(arrays):
        detached, progress = program.detached, chain.progress
        progress.note_call(launch.position)
        from_start = bool(detached.accesses.overwritten(launch.inputs))
        boxes = detached.accesses.reads if from_start else detached.accesses.needs
        recovery = Recovery(progress, chain.past, launch.position, f"{launch.source.name}.grad()", is_link=True)
        needs = [(launch.source.memory.get(buffer), box) for buffer, box in boxes(launch.inputs).items()]
        olds = [recovery.recover(at, box, None, before=from_start) for at, box in needs if isinstance(at, Track)]
        cut_gradients(progress, launch)
        with swapped_in([old for old in olds if old]):
            detached.launch_adjoint(launch.inputs, given, from_start=from_start)
        log.calls += 1
        progress.reversed(launch, given)


class _AsLeft:
    def __init__(self, call: Return, name: str) -> None:
        self._call, self._needer, self._start = call, f"{name}.grad()", log.end

    def launching(
        self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]
    ) -> AbstractContextManager[bool]:
        storages, inputs = program.storages(arrays), (*scalars, 0)[: len(program.kernel.inputs)]
        olds = self._recover([(storages[buffer], box) for buffer, box in program.accesses.reads(inputs).items()])
        written = {storages[buffer] for buffer in program.writes}
        for old in (old for old in olds if old.storage in written):
            raise gone(old.storage.name, self._needer, "a later launch", {"they are read here": program.kernel.span})
        return _showing(olds)

    def reading(self, storage: Storage, index: tuple[int, ...] | None) -> AbstractContextManager[bool]:
        return _showing(self._recover([(storage, box_of(index, storage.values.shape))]))

    def _recover(self, reads: Sequence[tuple[Storage, Box]]) -> list[Old]:
        olds = []
        with this_chain() as chain:
            recovery = Recovery(chain.progress, chain.past, self._call.position, self._needer, is_link=True)
            for storage, box in reads:
                track = log.watched.get(id(storage))
                if track and not next(chain.history.writes[track].overlapping(box, self._start), None):
                    olds.append(recovery.recover(track, box, None))
        return [old for old in olds if old and not old.is_current()]


@contextmanager
def _showing(olds: list[Old]) -> Iterator[bool]:
    with swapped_in(olds):
        yield bool(olds)
