"""The order of saves and restores within one launch, for the tape and for exported code.

forward sweep, for each stage           return sweep, last stage first
save what it overwrites                 restore what its adjoint reads as it was before the stage
run it                                  run its adjoint
note what its adjoint will read         restore the rest, and what the adjoint's replay wrote again
"""

from collections.abc import Iterator, Sequence
from typing import Protocol, TypeVar

from adcc.compiler.footprint import BoxOf, StageFootprint

Action = TypeVar("Action", covariant=True)


class Sweep(Protocol[Action]):
    """Each method acts at once, and returns what the return sweep must do about it. Buffers go by their positions."""

    def stage(self, number: int) -> Sequence[Action]: ...

    def need(self, buffer: int, box_of: BoxOf) -> Sequence[Action]:
        """An adjoint will read this box as it is now."""

    def save(self, buffer: int, box_of: BoxOf) -> Sequence[Action]: ...

    def save_needed(self, buffer: int, box_of: BoxOf) -> Sequence[Action]:
        """Before a write within the box. What no adjoint reads may be left out."""


def forward_sweep(stages: Sequence[StageFootprint], sweep: Sweep[Action]) -> Iterator[Action]:
    """Yields the actions of the return sweep, last first."""
    for number, stage in enumerate(stages):
        before_adjoint: list[Action] = []
        for buffer, written in stage.writes.items():
            if buffer not in stage.needs_before:
                yield from sweep.save_needed(buffer, written)
                continue
            before_adjoint += sweep.need(buffer, stage.needs_before[buffer])
            restore = (sweep.save if buffer in stage.replayed else sweep.save_needed)(buffer, written)
            before_adjoint += restore
            if buffer in stage.replayed:
                yield from restore
        yield from sweep.stage(number)
        for buffer, read in stage.needs_after.items():
            before_adjoint += sweep.need(buffer, read)
        yield from before_adjoint
