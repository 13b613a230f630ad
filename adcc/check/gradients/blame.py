"""Finds the one kernel or call at fault within a hand-written backward pass.

The derived adjoints of the forward launches give the true effects, in order. The first of them that nothing in the
backward pass reproduces is where it goes wrong, and whatever should have produced it is to blame.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adcc.check.gradients.effects import Act, Effect, Spy, true_effects
from adcc.check.replay.instrument import Scope
from adcc.check.replay.off_tape import OffTape
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.ir.diagnostics import AdccError
from adcc.ir.nodes import GRAD
from adcc.runtime.storage import Storage
from adcc.tape.context import current
from adcc.tape.steps import Custom, Launch, Step, flattened, launches

_MOST_FUSED = 4  # launches whose adjoints one kernel may stand for, apart from all so far
_SHARE = 1e-4  # of the worst mismatch, below which one is put down to rounding or to a solver's tolerance

Truth = list[tuple[Launch, Effect]]


class Blame(NamedTuple):
    """`act` should have reversed `launch`, into the gradient of `storage`. With no `act`, nothing did.

    It `follows_python` if Python had set gradients in the middle of the pass by then.
    """

    act: Act | None
    launch: Launch | None = None
    storage: Storage | None = None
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


def blame_in_custom(replica: Replica, position: int, seeds: dict[Storage, np.ndarray], noise: float) -> Blame:
    """`seeds` are the gradients that reach the custom gradient at this position of the tape."""
    replayer, custom = _Spying(replica), replica.history.steps[position]
    assert isinstance(custom, Custom)
    replayer.target = custom
    replayer.reset()
    replayer.differentiate()
    replayer.reset()
    replayer.forward(0, position)
    return _blame(replayer.spy.acts, _truth(replayer, custom.steps, seeds), noise)


def spy_by_hand(replayer: Replayer) -> Spy:
    replayer.reset()
    replayer.forward_by_hand()
    replayer.backward_by_hand(spy := Spy(replayer, OffTape(), Scope.LIVE))
    return spy


def blame_by_hand(replica: Replica, noise: float) -> Blame:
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
            if storage.values.size == seed.size
            and np.allclose(replica.values(storage).ravel(), replica.values(result).ravel(), rtol=1e-5, atol=1e-30)
        }
        seeds = {storage: seed for storage, seed in seeds.items() if storage in computed}
    replayer.reset()
    return _blame(spy.acts, _truth(replayer, steps, seeds), noise)


def _truth(replayer: Replayer, steps: Sequence[Step], seeds: dict[Storage, np.ndarray]) -> Truth:
    try:
        return true_effects(replayer, steps, seeds)
    except AdccError:  # the forward kernels may have no derivative of their own
        return []


def _blame(acts: Sequence[Act], truth: Truth, noise: float) -> Blame:
    found = _first_fault(acts, truth, noise)
    if found is None:
        # All that it added was right, so it cleared too much, or else Python is at fault.
        kernels = {act.program for act in acts}
        is_alone = len(kernels) == 1 and None not in kernels and not acts[0].is_derived
        found = Blame(acts[0] if is_alone and all(e.is_gradient for act in acts for e in act.effects) else None)
    before = acts[: acts.index(found.act)] if found.act else acts
    return found._replace(follows_python=any(act.program is None for act in before))


class _Matching:
    """How far each effect of the acts is from the true effects that come nearest, and the reverse."""

    def __init__(self, acts: Sequence[Act], truth: Truth) -> None:
        self._known = {effect.storage for _, effect in truth}
        self.misses: dict[Effect, float] = {}
        self.partners: dict[Effect, int] = {}  # of each true effect, the position of the nearest act
        for storage in self._known:
            true = [effect for _, effect in truth if effect.storage is storage]
            given = [(k, e) for k, act in enumerate(acts) for e in act.effects if e.size and self.fits(e, storage)]
            self._match(true, given)

    def fits(self, effect: Effect, storage: Storage) -> bool:
        """Plain memory may hold the gradient of anything with its shape."""
        if effect.is_gradient and not effect.storage.foreign:
            return effect.storage is storage
        return effect.storage.values.shape == storage.values.shape

    def _match(self, true: list[Effect], given: list[tuple[int, Effect]]) -> None:
        sums = np.cumsum([np.zeros_like(true[0].added), *(effect.added for effect in true)], axis=0)
        single = np.array([effect.added for effect in true])
        windows = [single, *(sums[length:] - sums[:-length] for length in range(2, _MOST_FUSED + 1))]
        done, pending = 0, dict[Storage, list[Effect]]()
        for position, effect in given:
            earlier = pending.setdefault(effect.storage, [])[-_MOST_FUSED:]  # several kernels may share one adjoint
            best = (np.inf, 0, 0, 0)
            for shared in range(len(earlier) + 1):
                parts = [*earlier[len(earlier) - shared :], effect]
                size = max(part.size for part in parts)
                for sketch in [sum(part.added for part in parts), *([] if shared else [effect.stored])]:
                    for length, window in [*enumerate(windows, 1), (0, sums[done + 1 :] - sums[done])]:
                        if len(window):
                            misses = np.nan_to_num(abs(window - sketch).max(1) / size, nan=np.inf)
                            k = int(misses.argmin())
                            first, stop = (k, k + length) if length else (done, done + k + 1)
                            best = min(best, (float(misses[k]), shared, first, stop))
            miss, shared, first, stop = best
            for part in [*earlier[len(earlier) - shared :], effect, *true[first:stop]]:
                if miss < self.misses.get(part, np.inf):
                    self.misses[part], self.partners[part] = miss, position
            pending[effect.storage].append(effect)
            done = stop if miss < 1e-3 else done


def _first_fault(acts: Sequence[Act], truth: Truth, noise: float) -> Blame | None:
    if not truth:
        return None
    matching = _Matching(acts, truth)
    misses = [matching.misses.get(effect, np.inf) for _, effect in truth]
    worst = max((miss for miss in misses if miss < np.inf), default=0.0)
    limit, anchor = max(noise, _SHARE * min(worst, 1.0)), 0

    def is_right(effect: Effect) -> bool:
        return matching.misses.get(effect, np.inf) <= limit

    used = {effect.storage for act in acts for effect in act.effects}
    for launch, missing in truth:
        if is_right(missing):
            anchor = matching.partners[missing]
            continue
        family, storage = launch.program.origin.family, missing.storage
        own = [a for a in acts if a.is_derived and a.program and a.program.origin.family == family]
        if own and storage.channels[GRAD] is None:
            if _is_computed(storage, truth):
                return Blame(None, launch, storage)
            continue
        writers = [
            (k, act)
            for k, act in enumerate(acts)
            if any(matching.fits(effect, storage) and not is_right(effect) for effect in act.effects)
        ]
        if own:
            same = [act for act in own if tuple(act.scalars) == tuple(launch.inputs[: len(act.scalars)])]
            return Blame(next((act for _, act in writers if act in same), None), launch, storage)
        by_hand = [(k, act) for k, act in writers if not act.is_derived]
        if by_hand:
            later = [act for k, act in by_hand if k >= anchor] or [act for _, act in by_hand]
            return Blame(next((act for act in later if act.is_fed), later[0]), launch, storage)
        if storage in used or _is_needed(storage, acts):
            return Blame(None, launch, storage)
    extras = (act for act in acts if any(e.size and e.is_gradient and not is_right(e) for e in act.effects))
    return next((Blame(act) for act in extras), None)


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
