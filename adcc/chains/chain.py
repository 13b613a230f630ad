"""One call of `kernel.grad`: matches it, recovers the values, and runs the adjoint on them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from adcc.chains.history import History, HostWrite, Launch, Twins, key_of
from adcc.chains.matching import Progress
from adcc.chains.recovery import REMEDY, Old, Recovery, gone, same
from adcc.chains.rewinding import Past
from adcc.compiler.boxes import Box, overlaps, view_of, whole_box
from adcc.ir.diagnostics import KernelError
from adcc.ir.nodes import GRAD, Buffer
from adcc.parse.trace import error
from adcc.runtime import memory
from adcc.runtime.copies import sample
from adcc.runtime.log import Place, Track, address_of, is_alive, places_of
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage

_DIGESTED = 1 << 20
_MOST_REMEMBERED = 1024


class Plan(NamedTuple):
    """With no `launch`, memory is taken as it is."""

    program: Program
    inputs: Sequence[Any]
    olds: list[Old]
    from_start: bool
    launch: Launch | None = None


class Chain:
    """One thread's calls, on one history."""

    def __init__(self, history: History) -> None:
        self.history, self.progress, self.past = history, Progress(history), Past(history)

    def plan(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Plan:
        history, progress = self.history, self.progress
        source = history.log.source(program, arrays)
        call = Launch(history.end, source, scalars, places_of(arrays))
        twins = history.twins.get(key_of(source, scalars)) or Twins()
        launch = self._match(twins, call, arrays)
        if launch is not None and launch.program is None:
            _adopt(launch, call)
        if launch is None or self._python_was_put_back(launch, call):
            equal = progress.choose(twins, lambda twin: _python(twin) == _python(call), arrays) if launch else None
            if equal is None and launch is not None and launch.program is program and not launch.reversals:
                inputs = (*scalars, *launch.inputs[len(scalars) :])
                return self._plan(replace(launch, inputs=inputs), call, arrays)._replace(launch=launch)
            if equal is None:
                return self._unmatched(call, arrays, is_new=launch is not None)
            launch = equal
        plan = self._plan(launch, call, arrays)
        doubts = [old for old in plan.olds if old.doubt and not old.is_current()]
        is_first = progress.run_of(launch.position) >= len(progress.ends) - 1 and not launch.reversals
        if is_first and (doubts or _python(launch) != _python(call)) and progress.matched[-1] == launch.position:
            if other := self._seen_by_twin(twins, launch, call, arrays):
                progress.matched[-1] = other.position
                return Plan(program, other.inputs, [], self._starts_over(other), other)
            if doubts and not self._is_fed(launch):
                name, writer = doubts[0].storage.name, doubts[0].doubt
                message = f"{writer} overwrote `{name}` after `{source.name}` was launched, with values that no launch"
                message += f" saw, so `{source.name}.grad()` cannot tell which of them is meant"
                remedy = "launch the kernel again for the new values, or use `ti.ad.Tape` for the old ones"
                raise error("overwritten-value", message, remedy, KernelError)
        return plan

    def finish(self, plan: Plan, arrays: Sequence[Storage]) -> None:
        self.history.log.calls += 1
        if plan.launch is not None:
            self.progress.reversed(plan.launch, arrays)

    def _match(self, twins: Twins, call: Launch, arrays: Sequence[Storage]) -> Launch | None:
        """A foreign array must lie where the launch's did, or hold the same; one with a gradient rather the first."""
        lent = [array for array in arrays if array.foreign]

        def fits(twin: Launch, *, is_strict: bool = True) -> bool:
            if not lent:
                return is_alive(twin.source)
            return is_alive(twin.source) and all(
                twin.places[k] == call.places[k]
                or (not (is_strict and array.channels[GRAD] is not None) and _holds(twin, k, array) is not False)
                for k, array in enumerate(lent)
            )

        found = self.progress.choose(twins, fits, arrays)
        if found is None and lent:
            return self.progress.choose(twins, lambda twin: fits(twin, is_strict=False), arrays)
        return found

    def _python_was_put_back(self, launch: Launch, call: Launch) -> bool:
        """Whether captured values differ from the launch's because the program set them after a call of `grad`."""
        seen, family, now = self.progress.python, call.source.origin.family, _python(call)
        when, then, counted = seen.get(family, (-1, now, False))
        counts = now != _python(launch) and when > launch.position
        counts = counts and (then != now or (counted and launch.reversals > 0))
        _remember(seen, family, (call.position, now, counts))
        return counts

    def _unmatched(self, call: Launch, arrays: Sequence[Storage], *, is_new: bool) -> Plan:
        program, source = call.program, call.source
        assert program is not None
        lost = None if is_new else self.history.lost.get((source.origin.family, source.arrays))
        if is_new or not ((lost and is_alive(lost.source)) or source.origin.is_lost):
            inputs = program.inputs(call.inputs)
            return Plan(program, inputs, [], bool(program.accesses.overwritten(inputs)))
        return self._forgotten(lost.position if lost else -1, call, arrays)

    def _forgotten(self, position: int, call: Launch, arrays: Sequence[Storage]) -> Plan:
        """For a launch that came no later than this position, and of which nothing else is known."""
        program = call.program
        assert program is not None
        if program.kernel.seed is not None:
            message = f"`{call.source.name}.grad()` needs the random numbers of a launch that is no longer remembered"
            raise error("overwritten-value", message, REMEDY.partition(", or")[0], KernelError)
        launch = replace(call, position=position, contents=[None] * len(call.places), is_thinned=True, is_open=False)
        plan = self._recover(launch, call, arrays)
        if plan.from_start and not self._was_written_late(launch):
            (buffer, *_), name = program.accesses.overwritten(call.inputs), call.source.name
            raise gone(
                buffer.name, f"{name}.grad()", f"`{name}`", {"they are overwritten here": program.writes[buffer]}
            )
        return plan._replace(launch=None)

    def _was_written_late(self, launch: Launch) -> bool:
        """Whether all that the launch would overwrite has been written since the last but one call of `grad`."""
        program, ends = launch.program, self.progress.ends
        assert program is not None
        since = ends[-2] if len(ends) > 1 else self.history.base
        tracks = [launch.memory(b) for b in program.accesses.overwritten(launch.inputs) if b in launch.source.memory]
        return bool(tracks) and all(self.history.writes[track].first_from(since) < float("inf") for track in tracks)

    def _plan(self, launch: Launch, call: Launch, arrays: Sequence[Storage]) -> Plan:
        if launch.program is None or (launch.is_thinned and not launch.is_open):
            return self._forgotten(launch.position, call, arrays)
        return self._recover(launch, call, arrays)

    def _starts_over(self, launch: Launch) -> bool:
        return launch.program is not None and bool(launch.program.accesses.overwritten(launch.inputs))

    def _recover(self, launch: Launch, call: Launch, arrays: Sequence[Storage], *, is_trial: bool = False) -> Plan:
        program, progress = launch.program, self.progress
        assert program is not None
        progress.note_call(launch.position)
        accesses, storages = program.accesses, program.storages(arrays)
        overwritten = accesses.overwritten(launch.inputs)
        needs = accesses.needs(launch.inputs)
        from_start = bool(overwritten) or any(self._was_reused(launch, buffer) for buffer in needs)
        boxes = accesses.reads if from_start else accesses.needs
        past = None if launch.is_thinned and not launch.is_open else self.past
        is_link = not launch.reversals and progress.feeds(launch)
        recovery = Recovery(progress, past, launch.position, f"{launch.source.name}.grad()", is_link=is_link)
        olds = []
        for buffer, box in (boxes(launch.inputs) if from_start else needs).items():
            if isinstance(place := launch.source.memory[buffer], Track):
                is_input = not from_start or buffer in overwritten or buffer not in program.writes
                old = recovery.recover(place, box, boxes.spans[buffer], before=from_start, is_input=is_input)
            else:
                old = self._recover_lent(launch, buffer, storages[buffer], box, from_start, is_trial)
            olds += [old] if old else []
        return Plan(program, launch.inputs, olds, from_start, launch)

    def _was_reused(self, launch: Launch, buffer: Buffer) -> bool:
        """Whether a later launch overwrote this one's result in a foreign array. Only its inputs were kept."""
        if not (isinstance(written := launch.memory(buffer), int) and launch.program):
            return False
        is_later = self.history.writes[written].first_from(launch.position + 1) < float("inf")
        number = launch.source.memory[buffer]
        return is_later and buffer in launch.program.writes and launch.given(number) is not None  # type: ignore[arg-type]

    def _recover_lent(
        self, launch: Launch, buffer: Buffer, array: Storage, box: Box, from_start: bool, is_trial: bool
    ) -> Old | None:
        """The host writes these unseen. What has changed since the last call of `grad` was put back."""
        program, history, address = launch.program, self.history, address_of(array)
        number = launch.source.memory[buffer]
        assert program is not None and isinstance(number, int)
        if not is_trial:
            when, then, counted = self.progress.lent.get(view := (address, array.values.shape), (-1, None, None))
            digest = _digest(array.values)
            is_put_back = when > launch.position and (digest != then or counted is launch)
            _remember(self.progress.lent, view, (history.end, digest, launch if is_put_back else None))
            if is_put_back:
                return None
        is_written = buffer in program.writes
        if address != launch.places[number][0] and not is_trial:
            return None
        writes = history.writes[address].overlapping((0, 0), launch.position + (not from_start))
        later = next((pair for pair in writes if _reaches(pair[0], launch.places[number], box)), None)
        given = None if is_written and not from_start else launch.given(number)
        if given is not None:
            is_last = history.last_lent.get(address) == launch.position and later is None
            whole = whole_box(array.values.shape)
            old = Old(array, whole, view_of(given, whole), "Python" if is_last else None)
            return None if same(view_of(array.values, box), view_of(given, box)) else old
        has_changed = not (is_written and not from_start) and _holds(launch, number, array) is False
        if has_changed or later:
            spans = {"they are read here": program.accesses.reads.spans.get(buffer)}
            raise gone(buffer.name, f"{launch.source.name}.grad()", later[0].name if later else "Python", spans)
        return None

    def _seen_by_twin(self, twins: Twins, launch: Launch, call: Launch, arrays: Sequence[Storage]) -> Launch | None:
        """Another launch that saw all that its adjoint needs just as it is now."""
        for twin in reversed(twins.all):
            if twin is not launch and _python(twin) == _python(call) and is_alive(twin.source) and twin.program:
                try:
                    if all(old.is_current() for old in self._recover(twin, call, arrays, is_trial=True).olds):
                        return twin
                except KernelError:
                    return None
        return None

    def _is_fed(self, launch: Launch) -> bool:
        """Whether earlier launches that are still to be reversed computed some of what it read."""
        program = launch.program
        assert program is not None
        for buffer, box in program.accesses.reads(launch.inputs).items():
            read = launch.memory(buffer)
            writes = self.history.writes[read].overlapping(
                box if isinstance(read, Track) else (0, 0), 0, launch.position
            )
            for write, _ in writes:
                if isinstance(write, Launch) and write.is_open and write.program and not write.source.opaque:
                    if any(other.needs_grad for other in write.program.reads):
                        return True
                    break
        return False


def _adopt(launch: Launch, call: Launch) -> None:
    """For a launch whose program is gone, as after `ti.init`."""
    if launch.source.origin.is_evicted:
        message = f"`{call.source.name}.grad()` needs Python values of a launch that is no longer remembered"
        raise error("overwritten-value", message, REMEDY, KernelError)
    if call.program and len(launch.inputs) == len(call.program.kernel.inputs):
        launch.source = call.source


def _python(launch: Launch) -> Any:
    """What the launch took from Python's variables."""
    program, origin = launch.program, launch.source.origin
    count = len(program.kernel.params) if program else 0
    return origin, tuple(map(repr, launch.inputs[origin.explicit : count])) if origin.explicit < count else ()


def _reaches(write: Launch | HostWrite, place: Place, box: Box) -> bool:
    """Whether a launch that writes a foreign array at this address may have written within the box."""
    if not isinstance(write, Launch) or write.program is None or place not in write.places:
        return True
    boxes = write.program.accesses.writes(write.inputs).items()
    return any(write.memory(buffer) == place[0] and overlaps(written, box) for buffer, written in boxes)


def _holds(launch: Launch, number: int, array: Storage) -> bool | None:
    """Whether the array holds what the launch's did, as far as can be told."""
    given, sampled = launch.given(number), launch.sample(number)
    if given is not None:
        return same(array.values, given)
    return None if sampled is None else sampled == sample(array.values)


def _digest(array: memory.Array) -> Any:
    return hash(array.tobytes()) if isinstance(array, np.ndarray) and array.nbytes <= _DIGESTED else sample(array)


def _remember(seen: dict[Any, Any], key: Any, value: Any) -> None:
    seen.pop(key, None)
    seen[key] = value
    if len(seen) > _MOST_REMEMBERED:
        del seen[next(iter(seen))]
