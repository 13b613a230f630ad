"""`--arch cuda`: replays a tape that has passed on the CPU with every launch on the GPU, and compares the results."""

from collections.abc import Sequence

import numpy as np

from adcc.check.faults.outcomes import distance, outcomes
from adcc.check.options import CheckOptions
from adcc.check.replay.history import History
from adcc.check.replay.inputs import Input
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.check.report import Check, Finding, finding
from adcc.compiler.passes import Variant
from adcc.ir.diagnostics import Span
from adcc.runtime.config import settings
from adcc.runtime.program import Program

_NOISE_FACTOR = 100
_ROUNDINGS = 256

_Results = dict[str, np.ndarray]


class _DeviceReplica(Replica):
    """The memory stays on the host, where the checker can reach it, and each launch copies it in and back."""

    def __init__(self, history: History) -> None:
        super().__init__(history, wide=False)
        self.on_device: dict[Program, Program] = {}

    def program(self, program: Program) -> Program:
        if program not in self.on_device:
            host = super().program(program)
            self.on_device[program] = Program(host.kernel, host.fields, settings.on_cuda(host.pipeline.options))
        return self.on_device[program]


class DeviceComparison:
    def __init__(self, declared: Replica, wide: Replica, inputs: Sequence[Input], options: CheckOptions) -> None:
        self._declared, self._wide, self._inputs, self._options = declared, wide, inputs, options
        self._history = declared.history
        self._device = _DeviceReplica(declared.history)

    def add_to(self, check: Check, place: Span | None) -> None:
        expected, runs = self._results(self._declared), [self._results(self._device)]
        atomics = self._float_atomics()
        runs += [self._results(self._device) for _ in range(self._options.repeats - 1)]
        found = self._disagreement(expected, runs[0], place) or self._variation(runs, atomics, place)
        check.findings += [found] if found else []
        worst = max(distance(runs[0][name], expected[name]) for name in expected)
        check.notes.append(f"the GPU's results and gradients differ from the CPU's by at most {worst:.1e}")
        places = ", ".join(dict.fromkeys(map(str, atomics)))
        check.notes.append(
            f"on the GPU, float atomics are used at {places}" if places else "no float atomics on the GPU"
        )

    def _results(self, replica: Replica, *, jitter: bool = False) -> _Results:
        return dict(outcomes(Replayer(replica), self._inputs, jitter=jitter))

    def _disagreement(self, expected: _Results, got: _Results, place: Span | None) -> Finding | None:
        """Without tolerances, the GPU may differ as much as rounding is seen to move the CPU's results."""
        options = self._options
        nearby = [self._results(self._wide), self._results(self._declared, jitter=True)]
        precision = max(float(np.finfo(item.storage.values.dtype).eps) for item in self._inputs)
        for name, values in expected.items():
            size, error = float(abs(values).max(initial=0)), distance(got[name], values)
            noise = max(distance(other[name], values) for other in nearby)
            allowed = _NOISE_FACTOR * noise + min(_ROUNDINGS * precision, 0.01) * size
            if options.atol is not None or options.rtol is not None:
                allowed = (options.atol or 0) + (options.rtol or 0) * size
            if error > allowed:
                message = (
                    f"`{name}` differs between the GPU and the CPU by {error:.3g}; rounding explains {allowed:.1e}"
                )
                remedy = (
                    "if no branch or index hangs on the last bits of a number, this is a bug in adcc; please report it"
                )
                return finding("wrong-gradient", place, message, remedy, error=error, allowed=allowed)
        return None

    def _variation(self, runs: Sequence[_Results], atomics: Sequence[Span], place: Span | None) -> Finding | None:
        size, name = max((distance(run[name], runs[0][name]), name) for run in runs for name in run)
        if size <= self._options.nondet_tol:
            return None
        message = f"`{name}` changes by {size:.3g} from one run on the GPU to the next"
        message += "; this is rounding: floats are added with atomics, in no fixed order" * bool(atomics)
        remedy = f"`--deterministic` fixes the order, or `--nondet-tol {4 * size:.0e}` accepts the change"
        others = [("float atomics are used here too", span) for span in atomics[1:]]
        return finding("nondeterministic", atomics[0] if atomics else place, message, remedy, related=others, size=size)

    def _float_atomics(self) -> list[Span]:
        reversed_here = {launch.program for launch in self._history.distinct_launches if not launch.in_custom}
        spans = []
        for origin, program in self._device.on_device.items():
            for direction in ("forward", "adjoint" if origin in reversed_here else "standalone"):
                if Variant(direction) in program._executables:
                    spans += [stmt.span for stmt in program.pipeline.device_kernel(Variant(direction)).float_atomics()]
        return list(dict.fromkeys(filter(None, spans)))
