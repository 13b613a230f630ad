"""python -m tests.fuzz.faults [FAULT]: puts a fault into adcc, and prints the first of CI's programs that notices it.

It needs a process of its own, since a guard page may end it. Without an argument, it lists the faults.
"""

import contextlib
import sys
from unittest import mock

from adcc.adjoint.rules import RULES
from adcc.compiler import toolchain
from adcc.ir import wrapping
from adcc.ir.ranges import Ranges
from adcc.ir.types import F32
from adcc.lang.ad.python_state import PythonState
from adcc.lang.parameters import ArrayParameter, ScalarParameter
from adcc.parse import loops
from adcc.runtime import commands
from adcc.tape.foreign import ForeignArrays
from tests.fuzz.compare import CI_SEEDS, Unsuitable, family_of, outcome, trial_for

_convert = ScalarParameter.convert


def _unrounded(self, argument):
    return argument if self.dtype is F32 and type(argument) is float else _convert(self, argument)


def _steps_in_own_type(b, start, stop, step, dtype):
    distance = b.op("sub", b.cast(stop, dtype), b.cast(start, dtype))
    rounding = b.op("select", b.op("gt", step, 0), b.op("sub", step, 1), b.op("add", step, 1))
    return b.op("floordiv", b.op("add", b.cast(distance, step.dtype), rounding), step)


def _only_itself(self, array):
    return next((slice(k, k + 1) for k, other in enumerate(self._computed) if other is array), slice(0, 0))


# The family that should notice each, and the patch.
FAULTS = {
    "a slightly wrong rule": (
        "control flow",
        mock.patch.dict(RULES, sin=(lambda c: c.times(c.mul(c.op("cos", c.x), 1.0001)),)),
    ),
    "LLVM combines instructions": (
        "loops",
        mock.patch.object(
            toolchain, "_PASSES", (*toolchain._PASSES[:4], "instruction_combine", *toolchain._PASSES[4:])
        ),
    ),
    "indices never wrap": ("loops", mock.patch.object(wrapping.Wrapping, "_consider_index", lambda *args: None)),
    "compared values never wrap": (
        "loops",
        mock.patch.object(Ranges, "limit", lambda self, value, *args: self.survey.form(value)),
    ),
    "the length of a range wraps": ("loops", mock.patch.object(loops, "_count_steps", _steps_in_own_type)),
    "shortcuts convert nothing": ("tapes", mock.patch.object(ScalarParameter, "needs_converting", lambda *a: "False")),
    "f32 arguments are not rounded": ("tapes", mock.patch.object(ScalarParameter, "convert", _unrounded)),
    "restores do nothing": ("tapes", mock.patch.object(commands, "restore", lambda *args: commands.python(int))),
    "overwrites clear nothing": ("tapes", mock.patch.object(commands, "zero", lambda array: commands.python(int))),
    "views never overlap": ("tapes", mock.patch.object(ForeignArrays, "_span", _only_itself)),
    "strided arrays are not restored": ("tapes", mock.patch.object(PythonState, "_keep_contents", lambda *args: None)),
    "annotations are ignored": ("tapes", mock.patch.object(ArrayParameter, "_annotated", lambda self, memory: memory)),
}


def main(name):
    family, patch = FAULTS[name]
    with patch:
        for seed in (seed for seed in CI_SEEDS if family_of(seed) == family):
            with contextlib.suppress(Unsuitable):
                if symptom := outcome(trial_for(seed))[1]:
                    return print(f"seed {seed}: {symptom}")
    return print("unnoticed")


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else print(*FAULTS, sep="\n")
