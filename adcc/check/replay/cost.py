"""Roughly how long a replay takes. It goes by the program's size, not by the clock, so that a check is repeatable."""

from collections import Counter

from adcc.check.replay.history import History
from adcc.ir.effects import LOOPS
from adcc.ir.nodes import Block
from adcc.ir.rewrite import loop_bounds
from adcc.offload.vectorise import static_trips
from adcc.tape.steps import Custom, Launch, flattened

# Seconds for a replay as such, a launch, a statement, a byte that is reset, and a step that needs Python.
_REPLAY, _LAUNCH, _STATEMENT, _BYTE, _PYTHON = 1e-4, 4e-7, 2e-10, 3e-10, 2e-5
_UNKNOWN_TRIPS = 16


def replay_seconds(history: History) -> float:
    steps = list(flattened(history.steps))
    counts = Counter((step.program, tuple(step.arrays)) for step in steps if isinstance(step, Launch))
    live = [step for step in history.steps if isinstance(step, Custom) and step.is_live]
    seconds = _REPLAY + _BYTE * sum(storage.values.nbytes for storage in history.written)
    seconds += _PYTHON * (len(steps) - counts.total() + sum(len(custom.steps) + 5 for custom in live))
    for (program, arrays), count in counts.items():
        extents = [max(storage.values.shape, default=1) for storage in program.storages(arrays).values()]
        seconds += count * (_LAUNCH + _STATEMENT * _statements(program.kernel.stages[0], max(extents, default=1)))
    return seconds


def _statements(block: Block, longest: int) -> float:
    """A parallel loop of unknown length is taken to cover the `longest` axis."""
    total: float = len(block.stmts)
    for stmt in (stmt for stmt in block.stmts if stmt.blocks):
        trips = _UNKNOWN_TRIPS if stmt.op == "while" else 1
        for _, *ends in loop_bounds(stmt) if stmt.op in LOOPS - {"while"} else ():
            trips *= static_trips(*ends) or (longest if stmt.op == "parallel" else min(longest, _UNKNOWN_TRIPS))
        total += trips * sum(_statements(inner, longest) for inner in stmt.blocks)
    return total
