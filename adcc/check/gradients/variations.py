"""Other seeds and inputs, under which a hand-written backward pass cannot hide behind zeros."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from adcc.check.faults.reentrancy import Uses
from adcc.check.gradients.objective import generator_for, signed
from adcc.check.replay.history import History
from adcc.check.replay.inputs import LOADED, STATE, UPDATED, FirstTouches, Input
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.ir.nodes import GRAD
from adcc.runtime.storage import Storage
from adcc.tape.activity import targets_of
from adcc.tape.snapshot import Snapshot
from adcc.tape.steps import Custom, HostWrite, launches

_NUDGE = 0.05
_LOOK_AHEAD = 64  # steps, in a tape that is costly to replay


class Variation(NamedTuple):
    history: History
    label: str
    moved: Sequence[Input] = ()

    @contextmanager
    def applied(self, replica: Replica) -> Iterator[None]:
        """A reset restores only what the tape writes."""
        for item in self.moved:
            replica.values(item.storage)[...] = self.history.initial[item.storage]
        try:
            yield
        finally:
            for item in self.moved:
                replica.values(item.storage)[...] = 0


def variations(
    replica: Replica, inputs: Sequence[Input], uses: Uses, seed: int, *, is_costly: bool
) -> Iterator[Variation]:
    history = replica.history
    calls: dict[object, list[int]] = {}
    for position, step in enumerate(history.steps if history.by_hand is None else ()):
        if isinstance(step, Custom):
            calls.setdefault(step.span, []).append(position)
    useful = _useful(history, uses.gradients)
    for positions in calls.values():
        position = positions[0 if is_costly else -1]
        stop = position + _LOOK_AHEAD if is_costly else None
        if seeds := _own_seeds(replica, position, stop, useful, np.random.default_rng([seed, position])):
            yield Variation(history.variation(history.steps[: position + 1], seeds), "with random seeds on its results")
    idle = [item for item in inputs if _is_all_zero(history, item)]
    if idle and not uses.holds_data:
        moved = history.variation(history.steps, history.seeds)
        for item in idle:
            moved.initial[item.storage] = values = np.zeros_like(item.storage.values)
            item.put(values, generator_for(seed, item, 4).uniform(-_NUDGE, _NUDGE, item.size))
        yield Variation(moved, f"with {', '.join(f'`{item.name}`' for item in idle[:4])} moved away from zero", idle)


@contextmanager
def recorded_anew(replica: Replica) -> Iterator[Replica]:
    """For a variation whose forward pass is Python's: the recorded steps hold what that made of the first inputs."""
    old, new = replica.history, History(memory_limit=replica.history.memory_limit)
    assert old.by_hand is not None
    new.by_hand, new.name_of, new.variables = old.by_hand, old.name_of, old.variables
    with Snapshot() as snapshot:
        Replayer(Replica(old, wide=False)).reset()
        for storage in (s for s in old.storages if s not in old.written and not s.foreign):
            snapshot.add(storage)
            storage.values[...] = old.initial[storage]
        with new.recorder.intercepting():
            new.recorder.call_custom(old.by_hand.forward, lambda: None)
        new.finish(None)
        new.seeds = old.seeds
        anew = Replica(new, wide=replica.wide)
        anew.python_sees_wide = replica.python_sees_wide
        yield anew


def _is_all_zero(history: History, item: Input) -> bool:
    return item.storage not in history.written and not history.initial[item.storage].any()


def _useful(history: History, consumed: Collection[Storage]) -> set[Storage]:
    """Those that a gradient can reach, for other weights. A solver's warm start, which has none, is not among them."""
    useful = {*consumed, *history.seeds, *(history.read_by_python if history.followed else ())}
    edges = [
        (launch.storages[source], launch.storages[target])
        for launch in history.distinct_launches
        for source, targets in targets_of(launch.program).items()
        for target in targets
        if not launch.in_custom
    ]
    while more := {source for source, target in edges if target in useful} - useful:
        useful |= more
    return useful


def _own_seeds(
    replica: Replica, position: int, stop: int | None, useful: set[Storage], generator: np.random.Generator
) -> dict[Storage, np.ndarray]:
    """For what the call wrote and later steps read."""
    history, custom = replica.history, replica.history.steps[position]
    assert isinstance(custom, Custom)
    written = {step.storage for step in custom.steps if isinstance(step, HostWrite)}
    written.update(launch.storages[buffer] for launch in launches(custom.steps) for buffer in launch.program.writes)
    results = [s for s in history.storages if s in written and s in useful and s.channels[GRAD] is not None]
    touches, plain = FirstTouches(history, results), Replayer(replica)
    plain.reset()
    plain.forward(0, position + 1)
    Replayer(replica, touches).forward(position + 1, stop)
    seeds = {}
    for storage in results:
        read = np.isin(touches.of(storage), (LOADED, UPDATED, STATE))
        if count := int(read.sum()):
            seeds[storage] = np.zeros(storage.values.shape)
            seeds[storage][read] = signed(generator, count)
    return seeds
