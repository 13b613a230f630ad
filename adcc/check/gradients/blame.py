"""Finds the one kernel or call at fault within a hand-written backward pass.

The derived adjoints of the forward launches give the true effects, in order. The first of them that nothing in the
backward pass reproduces is where it goes wrong, and whatever should have produced it is to blame.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from adcc.check.gradients.effects import Act, Effect, Spy, true_effects
from adcc.check.gradients.matching import Matching, fits
from adcc.check.replay.instrument import Scope
from adcc.check.replay.off_tape import OffTape
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.check.replay.touched import read_parts
from adcc.compiler.boxes import overlaps
from adcc.ir.diagnostics import AdccError
from adcc.ir.nodes import GRAD
from adcc.runtime.storage import Storage
from adcc.tape.context import current
from adcc.tape.steps import Custom, Launch, Step, flattened, launches

_MOST_REPEATS = 8
_SHARE = 1e-4  # of the worst mismatch, below which one is put down to rounding or to a solver's tolerance

Truth = list[tuple[Launch, Effect]]


class Blame(NamedTuple):
    """`act` should have reversed `launch`, into the gradient of `storage`. With no `act`, nothing did.

    If the act itself is right, its `timing` is `late` or `twice`. It `follows_python`
    if Python had set gradients in the middle of the pass by then.
    """

    act: Act | None
    launch: Launch | None = None
    storage: Storage | None = None
    timing: str = ""
    follows_python: bool = False


class _Spying(Replayer):
    target: Custom
    spy: Spy

    def call_backward(self, custom: Custom) -> None:
        if custom is not self.target:
            return super().call_backward(custom)
        inner = current()
        assert inner is not None
        self.spy = Spy(self, inner, Scope.BACKWARD)
        return self.spy.call(custom.backward)


def blame_in_custom(
    replica: Replica, position: int, seeds: dict[Storage, np.ndarray], wrong: Storage, noise: float
) -> Blame:
    """`seeds` are the gradients that reach the custom gradient at this position of the tape."""
    replayer, custom = _Spying(replica), replica.history.steps[position]
    assert isinstance(custom, Custom)
    replayer.target = custom
    replayer.reset()
    replayer.differentiate()
    replayer.reset()
    replayer.forward(0, position)
    return _blame(replayer.spy.acts, _truth(replayer, custom.steps, seeds), wrong, noise)


def spy_by_hand(replayer: Replayer) -> Spy:
    replayer.reset()
    replayer.forward_by_hand()
    replayer.backward_by_hand(spy := Spy(replayer, OffTape(), Scope.LIVE))
    return spy


def blame_by_hand(replica: Replica, wrong: Storage, noise: float) -> Blame:
    """`wrong` is an input whose gradient is."""
    history, replayer = replica.history, Replayer(replica)
    spy, steps = spy_by_hand(replayer), list(flattened(history.steps))
    seeds = history.seeds
    if history.calls_python:  # Python took the results from the kernels, and gave their gradients back
        replayer.reset()
        replayer.record_steps(replayer.new_tape(), steps, derives=True)
        computed = {launch.storages[buffer] for launch in launches(steps) for buffer in launch.program.writes}
        seeds = (spy.at_start or {}) | {
            storage: seed.reshape(storage.values.shape)
            for result, seed in history.seeds.items()
            for storage in computed
            if storage.values.size == seed.size and _are_alike(replica.values(storage), replica.values(result))
        }
        seeds = {storage: seed for storage, seed in seeds.items() if storage in computed}
    replayer.reset()
    return _blame(spy.acts, _truth(replayer, steps, seeds), wrong, noise)


def _are_alike(a: np.ndarray, b: np.ndarray) -> bool:
    return bool(abs(a.ravel() - b.ravel()).max() <= 1e-4 * abs(b).max())


def _truth(replayer: Replayer, steps: Sequence[Step], seeds: dict[Storage, np.ndarray]) -> Truth:
    try:
        return true_effects(replayer, steps, seeds)
    except AdccError:  # the forward kernels may have no derivative of their own
        return []


def _blame(acts: Sequence[Act], truth: Truth, wrong: Storage, noise: float) -> Blame:
    found = Blame(None) if _iterates(acts) else _first_fault(acts, truth, wrong, noise)
    if found is None:
        # All that it added was right, so it cleared too much, or else Python is at fault.
        kernels = {act.program for act in acts}
        is_alone = len(kernels) == 1 and None not in kernels and not acts[0].is_derived
        found = Blame(acts[0] if is_alone and all(e.is_gradient for act in acts for e in act.effects) else None)
    before = acts[: acts.index(found.act)] if found.act else acts
    return found._replace(follows_python=any(act.program is None for act in before))


def _iterates(acts: Sequence[Act]) -> bool:
    """Whether it solves for the gradient in fields of its own, so that its steps stand for no forward launch."""
    plain = (a for a in acts if a.effects and not any(e.is_gradient or e.storage.foreign for e in a.effects))
    return max(Counter((act.program, *act.scalars) for act in plain).values(), default=0) > _MOST_REPEATS


def _first_fault(acts: Sequence[Act], truth: Truth, wrong: Storage, noise: float) -> Blame | None:
    if not truth:
        return None
    matching = Matching(acts, [effect for _, effect in truth])
    worst = max((miss for _, effect in truth if (miss := matching.misses.get(effect, np.inf)) < np.inf), default=0.0)
    limit = max(noise, _SHARE * min(worst, 1.0))

    def is_right(effect: Effect) -> bool:
        return matching.misses.get(effect, np.inf) <= limit

    found, repeat = (
        _first_missing(acts, truth, matching.partners, is_right, wrong),
        min(matching.repeats, default=len(acts)),
    )
    if repeat < (acts.index(found.act) if found and found.act else len(acts)):
        return Blame(acts[repeat], timing="twice")
    extras = (act for act in acts if any(e.size and e.is_gradient and not is_right(e) for e in act.effects))
    return found or next(map(Blame, extras), None)


def _first_missing(
    acts: Sequence[Act], truth: Truth, partners: dict[Effect, int], is_right: Callable[[Effect], bool], wrong: Storage
) -> Blame | None:
    used = {effect.storage for act in acts for effect in act.effects}
    done: list[tuple[Launch, Effect]] = []
    unheeded = None
    for launch, missing in truth:
        if is_right(missing):
            done.append((launch, missing))
            continue
        family, storage = launch.program.origin.family, missing.storage
        own = [act for act in acts if act.is_derived and act.program and act.program.origin.family == family]
        if own and storage.channels[GRAD] is None:
            if _is_computed(storage, truth):
                return Blame(None, launch, storage)
            continue
        calls = [act for act in own if tuple(act.scalars) == tuple(launch.inputs[: len(act.scalars)])]
        writers = [
            position
            for position, act in enumerate(acts)
            if (act in calls if own else not act.is_derived)
            and any(fits(effect, storage) and not is_right(effect) for effect in act.effects)
        ]
        if writers:
            return _among(writers, acts, done, partners, launch, storage)
        if own or storage in used or _is_needed(storage, acts):
            return Blame(None, launch, storage)
        unheeded = Blame(None, launch, storage) if storage is wrong else unheeded
    return unheeded


def _among(
    writers: Sequence[int],
    acts: Sequence[Act],
    done: Truth,
    partners: dict[Effect, int],
    launch: Launch,
    storage: Storage,
) -> Blame:
    """`writers` are the positions of acts that could have given the missing effect, and gave a wrong one or none."""
    results = {launch.storages[buffer] for buffer in launch.program.writes}
    feeders = [
        (source, partners[effect]) for source, effect in done if effect.storage in results and source is not launch
    ]
    source, fed_at = feeders[-1] if feeders else (None, -1)
    since = max((partners[effect] for other, effect in done if other is not source and other is not launch), default=-1)
    if any(since < position < fed_at and acts[position].takes(launch) for position in writers):
        return Blame(acts[fed_at], source, timing="late")
    act = acts[next((position for position in writers if position > max(since, fed_at)), writers[0])]
    is_for_it = act.is_derived or not act.sources or act.takes(launch)
    # A kernel that starts from other gradients either stands for several launches, or follows one that is left out.
    return Blame(act if is_for_it or not _follows_gap(act, launch) else None, launch, storage)


def _follows_gap(act: Act, launch: Launch) -> bool:
    reads = read_parts(launch.program, launch.inputs, launch.arrays)
    return not act.is_fed or any(a.storage is b.storage and overlaps(a.box, b.box) for a in act.sources for b in reads)


def _is_computed(storage: Storage, truth: Truth) -> bool:
    """Whether a launch with a true effect wrote it, so that a gradient has to pass through."""
    return any(launch.storages[buffer] is storage for launch, _ in truth for buffer in launch.program.writes)


def _is_needed(storage: Storage, acts: Sequence[Act]) -> bool:
    """Whether the backward pass takes this gradient further, though nothing in it sets the gradient."""
    kinds = {(act.program, act.is_derived) for act in acts if act.program}
    return any(
        program.fields.get(buffer) is storage
        for program, is_derived in kinds
        for buffer in (program.writes if is_derived else program.touches_gradients)
    )
