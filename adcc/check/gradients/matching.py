"""Pairs the effects of a hand-written backward pass with the true ones that come nearest."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from adcc.check.gradients.effects import Act, Effect
from adcc.runtime.storage import Storage

_MOST_FUSED = 4  # launches whose adjoints one kernel may stand for, apart from all since the last match
_EXACT, _CLOSE = 1e-10, 1e-5


class _Match(NamedTuple):
    """An effect, with the `shared` ones before it, against the true ones from `first` up to `stop`."""

    miss: float
    shared: int
    first: int
    stop: int


def fits(effect: Effect, storage: Storage) -> bool:
    """Plain memory may hold the gradient of anything with its shape."""
    if effect.is_gradient and not effect.storage.foreign:
        return effect.storage is storage
    return effect.storage.values.shape == storage.values.shape


class Matching:
    """`misses` are relative, for effects of both kinds. `partners` has the position of each true one's act.

    `repeats` has the positions of acts that give a true effect which an equal act has given already.
    """

    def __init__(self, acts: Sequence[Act], truth: Sequence[Effect]) -> None:
        self._acts = acts
        self.misses: dict[Effect, float] = {}
        self.partners: dict[Effect, int] = {}
        self.repeats: set[int] = set()
        for storage in dict.fromkeys(effect.storage for effect in truth):
            given = [(k, e) for k, act in enumerate(acts) for e in act.effects if e.size and fits(e, storage)]
            self._match([effect for effect in truth if effect.storage is storage], given)

    def _match(self, true: list[Effect], given: list[tuple[int, Effect]]) -> None:
        single = np.array([effect.added for effect in true])
        sums = np.cumsum([np.zeros(single.shape[1]), *single], axis=0)
        windows = [single, *(sums[length:] - sums[:-length] for length in range(2, _MOST_FUSED + 1))]
        done, pending = 0, dict[Storage, list[Effect]]()
        for position, effect in given:
            earlier = pending.setdefault(effect.storage, [])[-_MOST_FUSED:]  # several kernels may share one adjoint
            matches = []
            for shared in range(len(earlier) + 1):
                parts = [*earlier[len(earlier) - shared :], effect]
                size = max(part.size for part in parts)
                for sketch in [sum(part.added for part in parts), *([] if shared else [effect.stored])]:
                    for length, window in [*enumerate(windows, 1), (0, sums[done + 1 :] - sums[done])]:
                        misses = np.nan_to_num(abs(window - sketch).max(1, initial=0) / size, nan=np.inf)
                        for k in _nearest(misses, done if length else 0):
                            stretch = (k, k + length) if length else (done, done + k + 1)
                            matches.append(_Match(float(misses[k]), shared, *stretch))
            # Sums of right effects match too, so the simplest good match is the one that counts.
            best = min(matches, key=lambda match: (max(match.miss, _EXACT), match.shared, match.stop - match.first))
            if best.miss < _CLOSE and not best.shared and self._is_repeat(position, true[best.first]):
                self.repeats.add(position)
                continue
            for part in [*earlier[len(earlier) - best.shared :], effect, *true[best.first : best.stop]]:
                if best.miss < self.misses.get(part, np.inf):
                    self.misses[part], self.partners[part] = best.miss, position
            pending[effect.storage].append(effect)
            if best.miss < _CLOSE:
                done, pending[effect.storage] = best.stop, []

    def _is_repeat(self, position: int, true: Effect) -> bool:
        if self.misses.get(true, np.inf) >= _CLOSE or self.partners[true] == position:
            return False
        act, other = self._acts[position], self._acts[self.partners[true]]
        adds_to_gradients = all(effect.is_gradient for effect in act.effects)
        return adds_to_gradients and act.program is other.program and tuple(act.scalars) == tuple(other.scalars)


def _nearest(misses: np.ndarray, start: int) -> list[int]:
    """Of equal effects, as a linear step has, the next one that is still to come."""
    close = np.flatnonzero(misses[start:] <= max(2 * misses.min(initial=np.inf), _EXACT))
    return [start + int(close[0])] if close.size else [int(misses.argmin())] if misses.size else []
