"""Decides from which gradients a backward pass starts."""

from collections.abc import Iterator
from contextlib import contextmanager

from adcc.ir.nodes import GRAD
from adcc.runtime import memory
from adcc.runtime.storage import Storage
from adcc.tape.context import add_to
from adcc.tape.recorder import Recorder


def seed_loss(recorder: Recorder, loss: Storage) -> None:
    """Its seed is 1, unless the block set another, or set it to zero beside a seed elsewhere."""
    seed = loss.channel(GRAD)
    may_be_set = loss in recorder.seeded or loss.foreign or loss.is_seeded_by_kernels  # looking waits for a GPU
    is_set = may_be_set and seed.any()
    if not (is_set or (loss in recorder.seeded and any(map(_has_gradient, recorder.seeded)))):
        seed.fill(1)


def _has_gradient(storage: Storage) -> bool:
    return memory.in_use(storage.channel(GRAD)).any()


@contextmanager
def leftovers_aside(recorder: Recorder, loss: Storage) -> Iterator[None]:
    """Around a backward pass. What an earlier one left in memory that the tape wrote is added to, but is no seed."""
    written = [s for s in recorder.written if s.channels[GRAD] is not None and s is not loss and not s.has_moved]
    aside = []
    for storage in [s for s in written if _has_leftover(s, recorder)]:
        gradient = memory.in_use(storage.channel(GRAD))
        leftover = gradient.copy()
        seeds = {index: leftover[index] for index in storage.leftover} if isinstance(storage.leftover, set) else {}
        gradient.fill(0)
        for index, seed in seeds.items():
            gradient[index], leftover[index] = seed, 0
        aside.append((storage, leftover))
    try:
        yield
    finally:
        for storage, leftover in aside:
            add_to(storage, GRAD, None, leftover)
        for storage in recorder.storages:
            storage.leftover = True
        for tensor in recorder.tensors.values():
            tensor.keep_leftover()


def _has_leftover(storage: Storage, recorder: Recorder) -> bool:
    if storage.tensor:
        return storage not in recorder.seeded and storage.tensor.has_leftover
    return storage.leftover is not False and not storage.is_seeded_by_kernels
