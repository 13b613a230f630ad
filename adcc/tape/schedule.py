"""Where to keep checkpoints when the number of steps is not known in advance.

This is the level scheme of Wang, Moin and Iaccarino's dynamic checkpointing. A checkpoint is dispensable once a later
one has a higher level. When every slot is taken and none is dispensable, the step goes without, and the level rises.
The recomputation stays close to that of the binomial schedule, which knows the number of steps.
"""

import math
from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

State = TypeVar("State")


class Checkpoint(NamedTuple, Generic[State]):
    step: int
    level: float
    state: State


class Schedule(Generic[State]):
    def __init__(self, first: State) -> None:
        self.checkpoints = [Checkpoint(0, math.inf, first)]
        self._level = 0

    def reach(self, step: int, slots: int, capture: Callable[[], State]) -> None:
        """Call it before each step but the first. Holds at most `slots` checkpoints, the first among them."""
        held = self.checkpoints
        while len(held) > max(slots, 1):
            del held[self._dispensable() or -1]
        if len(held) >= slots:
            position = self._dispensable()
            if position is None:
                self._level += 1
                return
            del held[position]
        held.append(Checkpoint(step, self._level, capture()))
        self._level = 0

    def return_to(self, step: int) -> Checkpoint[State]:
        """Drops the checkpoints after the step, and gives the last one left."""
        while self.checkpoints[-1].step > step:
            self.checkpoints.pop()
        self._level = 0
        return self.checkpoints[-1]

    def _dispensable(self) -> int | None:
        highest: float = self._level
        for position in range(len(self.checkpoints) - 1, 0, -1):
            if self.checkpoints[position].level < highest:
                return position
            highest = self.checkpoints[position].level
        return None
