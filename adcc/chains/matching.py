"""Which launch a call of `grad` belongs to.

It is the latest with the same arguments whose `grad` has not been called. A backward pass is over once the program
has cleared what it gave and set new seeds, as for the rows of a Jacobian; the next one starts from the top again.
"""

from __future__ import annotations

import sys
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

from adcc.chains.history import History, Launch, Memory, Twins, position_of
from adcc.compiler.boxes import view_of
from adcc.ir.nodes import GRAD
from adcc.runtime.log import Track, address_of
from adcc.runtime.memory import in_use
from adcc.runtime.storage import Storage

_MOST_CARRIED = 4096


@dataclass
class _Carried:
    """A gradient that this pass has added to."""

    call: int
    additions: int = 0
    was_nonzero: bool = False


class Progress:
    """One thread's calls. Call `k` came when the log ended at `ends[k]`, and was for the event at `matched[k]`.

    The events between two calls are a *run*.
    """

    def __init__(self, history: History) -> None:
        self.history = history
        self.ends: list[int] = []
        self.matched: list[int] = []
        self.carried: dict[Memory, _Carried] = {}
        self.python: dict[Hashable, tuple[int, Any, bool]] = {}  # by family: when, what it was given, and if it counted
        self.lent: dict[Hashable, tuple[int, Any, Any]] = {}  # by view: when, a digest, and for whom it was put back
        self.cuts: dict[Track, Any] = {}  # see `cuts.py`
        self.cursor = -1  # the position of the latest launch reversed
        self._reversed: list[Launch] = []
        self.last_call = -1
        self._node: Any = None
        self._by_node: dict[
            int, tuple[int, list[Launch]]
        ] = {}  # what PyTorch's latest graph reversed, and in which run

    def run_of(self, position: int) -> int:
        return bisect_right(self.ends, position)

    def note_call(self, position: int) -> None:
        """Only the first call after a run says what that run was for."""
        if not self.ends or self.ends[-1] != self.history.end:
            self.ends.append(self.history.end)
            self.matched.append(position)
            if (old := bisect_left(self.ends, self.history.base) - 1) > len(self.ends) // 2:
                del self.ends[:old], self.matched[:old]
                self._reversed = [launch for launch in self._reversed if launch.position >= self.history.base]

    def choose(self, twins: Twins, fits: Callable[[Launch], bool], arrays: Sequence[Storage]) -> Launch | None:
        latest = next((twin for twin in reversed(twins.all) if fits(twin)), None)
        if latest is None:
            return None
        self._follow_autograd()
        choice = self._next(twins, fits)
        if choice is latest:
            if self.run_of(latest.position) == len(self.ends) and self._is_over(latest, arrays):
                self._start_pass()
            return choice
        if not latest.is_open and self._is_over(choice or latest, arrays):
            start = self._run_start(latest.position)
            while self._reversed and self._reversed[-1].position >= start:
                self._reopen(self._reversed.pop())
            self._reopen(latest)
            self._start_pass()
            return self._next(twins, fits)
        if choice is None:
            first = twins.all[0]
            if first.is_thinned and first is not latest and 0 <= self.cursor < latest.position:
                return first
            for twin in twins.all[bisect_left(twins.all, self._run_start(latest.position), key=position_of) :]:
                self._reopen(twin)
            return latest
        return choice

    def _follow_autograd(self) -> None:
        """A node that goes backward again, in a graph that was retained, means the same launches as before."""
        task, node = _autograd_node()
        if task < 0:
            return
        if node not in self._by_node and (self._node is None or self._node[0] != task):
            self._by_node.clear()
        earlier, launches = self._by_node.setdefault(node, (task, []))
        if earlier != task:
            self._by_node[node] = task, []
            for launch in launches:
                self._reopen(launch)
            self._start_pass()

    def _run_start(self, position: int) -> int:
        run = self.run_of(position)
        return self.ends[run - 1] if run else 0

    def _start_pass(self) -> None:
        self.carried.clear()
        self.cuts.clear()
        self.cursor = -1

    def _next(self, twins: Twins, fits: Callable[[Launch], bool]) -> Launch | None:
        """A launch that the chain has passed by is skipped if an earlier one feeds what has been reversed."""
        latest = next((twin for twin in reversed(twins.open) if fits(twin)), None)
        if latest and latest.position > self.cursor >= 0 and self.run_of(latest.position) == self.run_of(self.cursor):
            at = bisect_left(twins.open, self.cursor, key=position_of)
            if at and fits(earlier := twins.open[at - 1]) and self.feeds(earlier):
                return earlier
        return latest

    def _reopen(self, launch: Launch) -> None:
        if not launch.is_open and (twins := self.history.twins.get(launch.key)):
            launch.is_open = True
            insort(twins.open, launch, key=position_of)

    def feeds(self, launch: Launch) -> bool:
        """Whether this pass has left a gradient in something that the launch wrote."""
        return any(written in self.carried and not self._was_wiped(written) for written in _outputs(launch))

    def _was_wiped(self, memory: Memory) -> bool:
        if not isinstance(memory, Track) or memory.wiped < self.carried[memory].call:
            return False
        storage = memory.storage()
        return storage is None or None in memory.gradient_writes or storage.values.size == 1

    def _is_over(self, launch: Launch, arrays: Sequence[Storage]) -> bool:
        task, node = _autograd_node()
        if self._node is not None and task == self._node[0] and node != self._node[1]:
            return False
        outputs = _outputs(launch)
        if not any(isinstance(written, int) or written.seeded >= self.last_call for written in outputs):
            return False
        lent = {address_of(array): array for array in arrays if array.foreign}

        def is_wiped(memory: Memory) -> bool:
            if self._was_wiped(memory):
                return True
            storage = memory.storage() if isinstance(memory, Track) else lent.get(memory)
            return self.carried[memory].was_nonzero and storage is not None and not in_use(storage.channel(GRAD)).any()

        fed = [written for written in outputs if written in self.carried]
        return all(map(is_wiped, fed)) if fed else any(map(is_wiped, self.carried))

    def reversed(self, launch: Launch, arrays: Sequence[Storage]) -> None:
        """Call it after the adjoint has run."""
        twins, log = self.history.twins.get(launch.key), self.history.log
        if launch.is_open and twins:
            launch.is_open = False
            del twins.open[bisect_left(twins.open, launch.position, key=position_of)]
            self._reversed.append(launch)
        launch.reversals += 1
        self.cursor, self.last_call = launch.position, log.calls
        self._node = node if (node := _autograd_node())[0] >= 0 else None
        if node[1] in self._by_node:
            self._by_node[node[1]][1].append(launch)
        if len(self.carried) > _MOST_CARRIED:
            self.carried.clear()
        program = launch.program
        storages = program.storages(arrays) if program else {}
        for buffer in (buffer for buffer in storages if program and buffer.needs_grad and buffer in program.reads):
            carried = self.carried.setdefault(launch.memory(buffer), _Carried(log.calls))
            carried.call, carried.additions = log.calls, carried.additions + 1
            # Some ways of clearing a gradient cannot be seen. Looking is slow, and only matters if there is a choice.
            if twins and twins.open and not carried.was_nonzero and carried.additions.bit_count() == 1:
                box = program.accesses.reads(launch.inputs).get(buffer) if program else None
                if program and box is not None:
                    gradient = view_of(storages[buffer].channel(GRAD), box)
                    carried.was_nonzero = program.backend.hides_values or bool(gradient.any())


def _outputs(launch: Launch) -> list[Memory]:
    program = launch.program
    return [launch.memory(buffer) for buffer in program.writes if buffer.needs_grad] if program else []


def _autograd_node() -> tuple[int, int]:
    """PyTorch's backward pass under way, and its node. One pass visits its functions last first, as a chain does."""
    native = getattr(sys.modules.get("torch"), "_C", None)
    node = native._current_autograd_node() if native and hasattr(native, "_current_autograd_node") else None
    return (-1, -1) if node is None or native is None else (native._current_graph_task_id(), node._sequence_nr())
