"""Cuts a run into hand-made backward passes, and finds the launches that each is meant to reverse."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from adcc.check.replay.copies import sparse_copy
from adcc.check.watch.events import Cleared, Event, Launched, Looked, Written
from adcc.check.watch.recording import Recording
from adcc.ir.nodes import GRAD
from adcc.runtime.memory import in_use
from adcc.runtime.storage import Storage


@dataclass(eq=False)
class Pass:
    """Events from `begin` up to `end` go backward, and those up to `horizon` may use the result.

    One with an `implied` loss starts with a kernel that takes that loss's seed to be 1.
    """

    recording: Recording
    begin: int
    end: int
    implied: Storage | None = None
    horizon: int | None = None
    stale: dict[Storage, np.ndarray] = field(default_factory=dict)

    @property
    def backward(self) -> list[Event]:
        return self.recording.events[self.begin : self.end]

    @property
    def afterwards(self) -> list[Event]:
        return self.recording.events[self.end : self.horizon]


class Cutter:
    """Hears of each launch before it runs. A hand-made checkpoint's launches and writes do not end a pass."""

    def __init__(self, recording: Recording) -> None:
        self.recording, self.passes = recording, list[Pass]()
        self._computed: set[Storage] = set()
        self._unreversed: Counter[object] = Counter()
        self._loss: Launched | None = None  # the latest launch, if it computed one number with a gradient
        self._heard = 0  # events before this one are summed up in `_since`
        self._since: set[str] = set()  # what has happened since the last step backward
        self._lead: int | None = None  # a launch since then that reads gradients, but only to fill other memory

    def hear(self, event: Launched) -> bool:
        """Whether it starts a pass."""
        roles, position = event.roles, len(self.recording.events)
        self._sum_up()
        latest = self.passes[-1] if self.passes else None
        implied = None if roles.reads or event.is_grad else self._implied_loss(event)
        goes_back = event.is_grad or (
            roles.sets and (self._lead is not None or not roles.reads.isdisjoint(self._computed))
        )
        if not (goes_back or implied):
            self._hear_other(event, position)
            return False
        if implied and latest and latest.implied and not self._since & {"forward"}:
            implied = None  # another term of the same loss
        is_new = latest is None or implied is not None or self._starts_anew(latest, event)
        if latest and not is_new and latest.implied and latest.implied in roles.reads:
            latest.implied, latest.begin = None, position  # the loss has a backward step of its own: those were seeds
        if is_new:
            if latest:
                latest.horizon, latest.stale = position, self._left_by(latest)
            begin = self._lead if self._lead is not None and "seed" in self._since and not implied else position
            self.passes.append(Pass(self.recording, begin, position, implied))
        self.passes[-1].end = self._heard = position + 1
        self._unreversed[event.key] -= event.is_grad and self._unreversed[event.key] > 0
        self._since, self._lead, self._loss = set(), None, None
        return is_new

    def _hear_other(self, event: Launched, position: int) -> None:
        roles = event.roles
        if roles.reads:
            self._since.add("use")
            if self._lead is None and not (roles.sets or roles.reads.isdisjoint(self._computed)):
                self._lead = position
        elif roles.sets:
            self._since.add("seed")
            self._lead = None
        elif roles.writes:
            self._computed |= roles.writes
            self._unreversed[event.key] += 1
            self._since.add("forward")
            self._lead = None
            if roles.sources:
                self._loss = event

    def _sum_up(self) -> None:
        for event in self.recording.events[self._heard :]:
            if type(event) is Cleared:
                self._since.add("clear")
            elif type(event) is Looked and event.channel == GRAD:
                self._since.add("use")
            elif type(event) is Written and event.channel == GRAD and not event.is_zero:
                self._since.add("seed")
                self._lead = None
        self._heard = len(self.recording.events)

    def _implied_loss(self, event: Launched) -> Storage | None:
        """For a kernel that sets the gradients of what the loss was computed from, from their values."""
        loss, roles = self._loss, event.roles
        if loss is None or not roles.sets or not roles.sets <= loss.roles.sources or roles.writes:
            latest = self.passes[-1] if self.passes else None
            return latest.implied if latest and roles.sets and not self._since else None
        totals = [s for s in loss.roles.writes if s.values.size == 1 and s.channels[GRAD] is not None]
        return totals[0] if len(totals) == 1 and totals[0] not in roles.sets and event.program.reads else None

    def _starts_anew(self, latest: Pass, event: Launched) -> bool:
        first, since = self.recording.events[latest.begin], self._since
        assert isinstance(first, Launched)
        is_repeat = event.key == first.key and not (event.is_grad and self._unreversed[event.key])
        if "seed" in since:
            is_link = "use" in since and event.key != first.key and self._unreversed.total() and "clear" not in since
            return is_repeat or "clear" in since or ("forward" in since and not is_link)
        return event.key == first.key and event.stack == first.stack and {"forward", "use"} <= since

    def _left_by(self, done: Pass) -> dict[Storage, np.ndarray]:
        """What is still in the gradients of computed fields, of what that pass put there."""
        left = {s for event in done.backward if isinstance(event, Launched) for s in event.roles.sets} & self._computed
        elements = []
        for event in self.recording.events[done.end :]:
            if isinstance(event, Launched):
                left -= event.roles.sets
            elif isinstance(event, Written) and event.channel == GRAD:
                left -= {event.storage} if event.index is None else set()
                elements.append(event)
        stale = {
            s: sparse_copy(s.channel(GRAD))
            for s in self.recording.storages
            if s in left and in_use(s.channel(GRAD)).any()
        }
        for write in (write for write in elements if write.storage in stale):
            stale[write.storage][write.index] = 0
        return stale


def gradients_read(events: Sequence[Event]) -> set[Storage]:
    looks = {event.storage for event in events if isinstance(event, Looked) and event.channel == GRAD}
    return looks.union(*{event.roles.reads for event in events if isinstance(event, Launched)})


def forward_start(done: Pass) -> tuple[int, Launched | None]:
    """The position of the first launch that the pass should reverse, and the last before it that it leaves out.

    That is the earliest launch that a `grad` call is for, or that reads what a hand-written kernel gives a gradient.
    A loop's first trip belongs to it too. More trips than that are taken to be left out on purpose.
    """
    events, base = done.recording.events, done.recording.base
    backward = [
        event for event in done.backward if isinstance(event, Launched) and event.roles.sets | event.roles.reads
    ]
    calls = Counter(event.key[0] for event in backward if event.is_grad)
    keys = Counter(event.key for event in backward if event.is_grad)
    written = Counter(event.key[0] for event in backward if not event.is_grad and event.roles.sets)
    claimed = set().union(*(event.roles.sets for event in backward if not event.is_grad))
    patched = {e.storage for e in done.afterwards if isinstance(e, Written) and e.channel and not e.is_zero}
    wanted = gradients_read(done.afterwards) - patched - set().union(*(event.roles.sets for event in backward))
    earlier = [(k, events[k]) for k in reversed(range(base, done.begin))]
    forward = [(k, e) for k, e in earlier if isinstance(e, Launched) and not (e.is_grad or e.roles.reads)]
    start = done.begin
    for position, launch in forward:
        if calls[launch.key[0]] > 0 or keys[launch.key] > 0:
            calls[launch.key[0]] -= 1
            keys[launch.key] -= 1
            start = position
    walk = _Walk([e for k, e in forward if k >= start], set(calls), max(written.values(), default=0))
    parameters = (claimed | wanted | set().union(*(e.roles.sets for e in backward))).difference(
        *(launch.roles.writes for _, launch in forward if launch.roles.sources)
    )
    matched = start
    for position, event in earlier[done.begin - start :]:
        if _ends_walk(event, parameters):
            break
        if isinstance(event, Launched):
            verdict = walk.meet(event, claimed | wanted)
            if verdict is None:
                return (matched, event) if walk.is_truncated else (start, None)
            start = position if verdict else start
    return start, None


def _ends_walk(event: Event, parameters: set[Storage]) -> bool:
    """An earlier backward pass, or new values for a parameter."""
    if isinstance(event, Launched):
        return event.is_grad or bool(event.roles.reads) or not parameters.isdisjoint(event.roles.writes)
    return isinstance(event, Written) and not event.channel and event.storage in parameters


class _Walk:
    """Goes back over launches that no `grad` call is for. One hand-written kernel is launched `most` times."""

    def __init__(self, known: Sequence[Launched], derived: set[object], most: int) -> None:
        self._derived, self._most = derived, most
        self._counts, self._extra = Counter[object](), Counter[object]()
        self._sites: dict[object, Counter[object]] = {}  # the arguments that each line has given each kernel
        self._last: object = None
        self.is_truncated = False
        for launch in known:
            self._add(launch)

    def _add(self, launch: Launched) -> None:
        self._last = self._last or _site(launch)
        self._counts[launch.key[0]] += 1
        self._sites.setdefault(_site(launch), Counter())[launch.key] += 1

    @staticmethod
    def _is_loss(launch: Launched) -> bool:
        return all(storage.values.size == 1 for storage in launch.roles.writes)

    def meet(self, launch: Launched, wanted: set[Storage]) -> bool | None:
        """Whether the launch belongs to the pass. None if neither it nor any before it does."""
        family, site = launch.key[0], _site(launch)
        seen = self._sites.get(site, Counter())
        # A step number that comes round again, or the loss, marks the end of an earlier evaluation.
        starts_over = launch.key in seen and len(seen) > 1
        is_loss_again = site == self._last and launch.key in seen and self._is_loss(launch)
        if family in self._derived:
            is_in_loop = bool(seen) and (seen.total() > 1 or len(launch.key) > 1) and not starts_over
            self._extra[site] += 1
            self.is_truncated = is_in_loop and self._extra[site] > 1
            if not is_in_loop or self.is_truncated:
                return None
        elif launch.roles.sources.isdisjoint(wanted):
            return False
        elif self._counts[family] >= max(self._most, 1) and (not seen or starts_over or is_loss_again):
            return None
        self._add(launch)
        return True


def _site(launch: Launched) -> object:
    return launch.stack, launch.key[0]
