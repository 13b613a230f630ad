"""Whether a gradient is meant to be exact to rounding."""

from adcc.check.faults.reentrancy import Uses
from adcc.check.replay.history import History
from adcc.check.replay.widen import has_narrow_floats
from adcc.tape.activity import targets_of
from adcc.tape.steps import flattened, launches


def is_approximate(history: History, uses: Uses) -> bool:
    """Hand-written gradients of iterative methods are only as right as the iteration, and f32 constants as f32.

    A backward pass with one step for each forward launch is taken to be no such method.
    """
    customs, is_narrow = list(history.customs), any(has_narrow_floats(program.kernel) for program in history.programs)
    inside = list(launches(flattened(history.steps if history.by_hand else customs)))
    if not history.is_hand_written:
        return is_narrow and any(stmt.op == "custom" for program in history.programs for stmt in program.kernel.walk())
    programs = {launch.program for launch in inside}
    if is_narrow or any(stmt.op in ("while", "for") and stmt.results for p in programs for stmt in p.kernel.walk()):
        return True
    is_stepwise = 0 < uses.steps == sum(any(targets_of(launch.program).values()) for launch in inside)
    if history.by_hand:
        return not is_stepwise or any(storage.values.itemsize < 8 for storage in history.seeds)
    return history.calls_python or (not is_stepwise and any(len(custom.steps) > 4 for custom in customs))
