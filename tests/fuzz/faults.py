"""python -m tests.fuzz.faults [FAULT]: puts a fault into adcc, and prints the first of CI's programs that notices it.

It needs a process of its own, since a guard page may end it. Without an argument, it lists the faults.
"""

import contextlib
import sys
from dataclasses import replace
from unittest import mock

import numpy as np

from adcc.adjoint.rules import RULES
from adcc.compiler import bytecode, toolchain
from adcc.ir import wrapping
from adcc.ir.ranges import Ranges
from adcc.ir.types import F32
from adcc.lang.ad import python_state
from adcc.lang.parameters import ArrayParameter, ScalarParameter
from adcc.lang.sparse.tables import Tables
from adcc.parse import loops
from adcc.runtime import commands
from adcc.runtime.storage import Storage
from adcc.tape import host_rules
from adcc.tape.activity import Activity, Allocation
from adcc.tape.foreign import ForeignArrays
from adcc.tape.host_graph import HostGraph
from adcc.tape.reverse import UndoLog
from adcc.tape.steps import HostWrite
from tests.fuzz.compare import CI_SEEDS, Unsuitable, outcome, trial_for

_convert, _add = ScalarParameter.convert, HostGraph.add
_connect, _shadow, _settled = Activity.connect, Allocation.shadow, UndoLog._settled


def _unrounded(self, argument):
    return argument if self.dtype is F32 and type(argument) is float else _convert(self, argument)


def _steps_in_own_type(b, start, stop, step, dtype):
    distance = b.op("sub", b.cast(stop, dtype), b.cast(start, dtype))
    rounding = b.op("select", b.op("gt", step, 0), b.op("sub", step, 1), b.op("add", step, 1))
    return b.op("floordiv", b.op("add", b.cast(distance, step.dtype), rounding), step)


def _only_itself(self, array):
    return next((slice(k, k + 1) for k, other in enumerate(self._computed) if other is array), slice(0, 0))


class _NeverRestored(python_state.Saved):
    def restore(self):
        pass


def _connect_only_host(self, source, target):
    takes_it = _connect(self, source, target)
    if isinstance(source, Storage) and not self.is_declared(target):
        self._sources.get(self._place(target), {}).pop(source, None)
    return takes_it


def _shadow_per_view(self, key, view):
    return _shadow(self, key if key == "known" else (key, view.ctypes.data, view.strides), view)


def _hiding_only_declared(self, adjoints, work, block):
    is_undeclared = type(work) is HostWrite and work.storage in self.activity.stand_ins
    return _settled(self, adjoints, replace(work, hides=None) if is_undeclared else work, block)


def _add_only_once(self, node, bar):
    return None if node in self.bars else _add(self, node, bar)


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
    "every store fills its box": ("steps", mock.patch.object(bytecode._Boxes, "_filled_box", lambda b, s: b._box([s]))),
    "overwrites clear nothing": ("tapes", mock.patch.object(commands, "zero", lambda array: commands.python(int))),
    "views never overlap": ("tapes", mock.patch.object(ForeignArrays, "_span", _only_itself)),
    "strided arrays are not restored": ("tapes", mock.patch.object(python_state, "Saved", _NeverRestored)),
    "annotations are ignored": ("tapes", mock.patch.object(ArrayParameter, "_annotated", lambda self, memory: memory)),
    "nothing undeclared is useful": ("control flow", mock.patch.object(Activity, "is_useful", Activity.is_declared)),
    "a chain sees the latest values": ("chains", mock.patch("adcc.chains.calls.swapped_in", contextlib.nullcontext)),
    "a chain forgets NumPy arrays": ("chains", mock.patch("adcc.chains.chain.Chain._recover_lent", lambda *args: None)),
    "usefulness misses a path": ("flows", mock.patch.object(Activity, "connect", _connect_only_host)),
    "a stand-in's gradient is not cleared": ("flows", mock.patch.object(UndoLog, "_settled", _hiding_only_declared)),
    "views share no gradient": ("flows", mock.patch.object(Allocation, "shadow", _shadow_per_view)),
    "a host slope is wrong": ("flows", mock.patch.dict(host_rules.SLOPES, {np.remainder: lambda a, b: (1, 0)})),
    "the host has no curvature": (
        "flows",
        mock.patch("adcc.tape.host_graph.slope_tangents", lambda f, x, _: [0.0] * len(x)),
    ),
    "a deactivated block keeps its values": ("sparse", mock.patch.object(Tables, "zero", lambda *args, **_: None)),
    "a value used twice counts once": ("flows", mock.patch.object(HostGraph, "add", _add_only_once)),
}


# The seeds that noticed these when last tried, which go first to save time.
_LIKELY = {
    "LLVM combines instructions": [14, 106],
    "indices never wrap": [61],
    "compared values never wrap": [11],
    "the length of a range wraps": [99],
    "f32 arguments are not rounded": [98],
    "views never overlap": [298],
    "strided arrays are not restored": [228],
    "a stand-in's gradient is not cleared": [10],
    "every store fills its box": [5],
    "views share no gradient": [21],
    "a host slope is wrong": [31],
    "a value used twice counts once": [21],
    "a deactivated block keeps its values": [2],
}


def main(name):
    family, patch = FAULTS[name]
    with patch:
        for seed in sorted(CI_SEEDS[family], key=lambda seed: seed not in _LIKELY.get(name, ())):
            with contextlib.suppress(Unsuitable):
                if symptom := outcome(trial_for(seed, family))[1]:
                    return print(f"seed {seed}: {symptom}")
    return print("unnoticed")


if __name__ == "__main__":
    main(sys.argv[1]) if sys.argv[1:] else print(*FAULTS, sep="\n")
