"""Nondeterminism, found without waiting for it: loops run in other orders, and on other numbers of threads."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from adcc.check.faults.outcomes import Outcomes, distance, outcomes
from adcc.check.options import CheckOptions
from adcc.check.replay.inputs import Input
from adcc.check.replay.instrument import Instrument, KernelEdit
from adcc.check.replay.replayer import Replayer
from adcc.check.replay.replica import Replica
from adcc.check.report import Finding, finding
from adcc.compiler.passes import Variant
from adcc.ir.diagnostics import KernelError, Span
from adcc.ir.nodes import Block, Kernel, Stmt, Value, const
from adcc.ir.rewrite import Rewriter, loop_bounds
from adcc.ir.simplify import simplify
from adcc.ir.types import I64
from adcc.runtime import native
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage

# Step k runs iteration (stride * k + shift) % count. The first order is the reverse; the other strides are prime.
_ORDERS = [(-1, -1), (1_000_003, 1), (15_485_863, 7), (982_451_653, 3), (32_452_843, 11), (179_424_673, 5)]
_IN_ORDER = (1, 0)
_ROUNDING = 1e-9


class Suspect(NamedTuple):
    """A statement whose effect may depend on the order: through its `logic`, or else by rounding."""

    stmt: Stmt
    kernel: str
    logic: bool
    in_adjoint: bool = False


@contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = native.threads()
    native.set_threads(count)
    try:
        yield
    finally:
        native.set_threads(before)


class Ordering:
    def __init__(self, declared: Replica, wide: Replica, inputs: Sequence[Input], options: CheckOptions) -> None:
        self._declared, self._wide, self._inputs, self._options = declared, wide, inputs, options
        self._history = declared.history
        self.atomics: list[Suspect] = []

    def findings(
        self, backward_programs: Sequence[Program], place: Span | None, first: Outcomes | None
    ) -> list[Finding]:
        """With the `first` run's outcomes, one more run on other threads will do."""
        reversed_here = {launch.program for launch in self._history.distinct_launches if not launch.in_custom}
        found = []
        # Python sorts a matrix's triplets only once, so a replay must give them the same slots.
        assemblers = {launch.program for launch in self._history.distinct_launches if launch.is_linalg}
        for program in dict.fromkeys([*self._history.programs, *backward_programs]):
            atomics = _float_atomics(program, with_adjoint=program in reversed_here)
            self.atomics += atomics
            if program in assemblers:
                continue
            change = self._reorder(program, _counters(program.kernel)) or self._reorder(program, atomics)
            if not (change or self._options.nondet_tol):
                # The loss may happen to round the change away on this data, and not on the next.
                change = self._reorder(program, [a for a in atomics if not a.in_adjoint], self._sums(program, atomics))
            found += [change] if change else []
        found = list({item._key: item for item in found}.values())
        return found or self._vary_threads(place, first)

    def _sums(self, program: Program, atomics: list[Suspect]) -> list[Storage]:
        """What the program's forward atomics add to, if it has a gradient."""
        targets = {atomic.stmt.target for atomic in atomics if atomic.stmt.target.needs_grad}
        launches = [launch for launch in self._history.distinct_launches if launch.program is program]
        return [storage for launch in launches for buffer, storage in launch.storages.items() if buffer in targets]

    def _changes(self, before: Outcomes, after: Outcomes) -> np.ndarray:
        return np.array([distance(a, b) for (_, a), (_, b) in zip(before, after, strict=True)])

    def _reorder(self, program: Program, suspects: list[Suspect], also: Sequence[Storage] = ()) -> Finding | None:
        """Logic is tried in f64, where it stands far above rounding. Rounding is measured as declared."""
        if not suspects:
            return None
        logic, permuter = suspects[0].logic, _Permuter(program, only_counters=suspects[0].logic)
        replayer = Replayer(self._wide if logic else self._declared, permuter)
        with using_threads(1):
            permuter.order.values[:] = _IN_ORDER
            baseline = outcomes(replayer, self._inputs, also)
            sizes = np.array([abs(result).max(initial=0) for _, result in baseline])
            harmless = np.full(len(baseline), self._options.nondet_tol)
            if logic:
                amplified = 1e3 * self._changes(baseline, outcomes(replayer, self._inputs, jitter=True))
                rounding = np.clip(amplified, _ROUNDING * sizes, 1e-3 * sizes) + 1e-13 * sizes.max()
                harmless = np.maximum(harmless, rounding)
            changes = np.zeros(len(baseline))
            for order in _ORDERS[: self._options.repeats + 1]:
                permuter.order.values[:] = order
                try:
                    changes = np.maximum(changes, self._changes(baseline, outcomes(replayer, self._inputs, also)))
                except KernelError as failure:
                    return self._report(
                        suspects, f"another iteration order fails: {failure.diagnostic.message}", np.inf
                    )
        if not (changes > harmless).any():
            return None
        worst = int(np.where(changes > harmless, changes, 0).argmax())
        effect = f"another iteration order changes `{baseline[worst][0]}` by {changes[worst]:.3g}"
        relative = f" ({changes[worst] / sizes[worst]:.1e} of its size)" if sizes[worst] else ""
        return self._report(suspects, effect + relative, float(changes[worst]))

    def _report(self, suspects: list[Suspect], effect: str, size: float) -> Finding:
        first, *others = suspects
        if first.logic:
            message = f"{effect}; this is logic, not rounding: what this atomic returns depends on who came first"
            remedy = "compute positions with a prefix sum, or put `ti.loop_config(serialize=True)` before the loop"
        else:
            what = "the adjoint of this statement" if first.in_adjoint else "this statement"
            message = f"{effect}; this is rounding: {what} adds floats with atomics, in no fixed order"
            remedy = f"`--deterministic` fixes the order, or `--nondet-tol {4 * size:.0e}` accepts the rounding"
        return finding(
            "nondeterministic",
            first.stmt.span,
            message,
            remedy,
            kernel=first.kernel,
            related=[("so does this one", other.stmt.span) for other in others[:3]],
            cause="logic" if first.logic else "rounding",
            size=size,
        )

    def _vary_threads(self, place: Span | None, first: Outcomes | None) -> list[Finding]:
        replayer, usual = Replayer(self._declared), native.threads()
        counts = (usual, 1 if usual > 1 else 3) if first else (1, max(usual, 2) + 1)
        with using_threads(counts[0]):
            alone = first or outcomes(replayer, self._inputs)
        with using_threads(counts[1]):
            changes = self._changes(alone, outcomes(replayer, self._inputs))
        if not (changes > self._options.nondet_tol).any():
            return []
        size = float(changes.max())
        name = alone[int(changes.argmax())][0]
        effect = f"`{name}` changes by {size:.3g} between runs on {min(counts)} and {max(counts)} threads"
        if self.atomics:
            return [self._report(self.atomics, effect, size)]
        remedy = "unless Python code in a custom gradient depends on the threads, this is a bug in adcc"
        return [finding("nondeterministic", place, effect, remedy, size=size)]


def _returns_old_value(stmt: Stmt) -> bool:
    return stmt.op == "accumulate" and bool(stmt.results)


def _counters(kernel: Kernel) -> list[Suspect]:
    """The atomics in parallel loops whose returned value is used."""
    loops = [stmt for stmt in simplify(kernel.stages[0]).stmts if stmt.op == "parallel"]
    return [Suspect(stmt, kernel.name, True) for loop in loops for stmt in loop.body.walk() if _returns_old_value(stmt)]


def _float_atomics(program: Program, *, with_adjoint: bool) -> list[Suspect]:
    if program.pipeline.options.deterministic:
        return []
    found: dict[Span | None, Suspect] = {}
    for direction in ("forward", "adjoint")[: 1 + with_adjoint]:
        for stmt in program.pipeline.after("offload", Variant(direction)).kernel.walk():
            if stmt.op == "atomic" and stmt.target.dtype.is_float:
                found.setdefault(stmt.span, Suspect(stmt, program.kernel.name, False, direction == "adjoint"))
    return list(found.values())


class _Permuter(Instrument):
    """Reorders one program's parallel loops. Their adjoints follow."""

    def __init__(self, program: Program, *, only_counters: bool) -> None:
        super().__init__()
        self.target, self.only_counters = program, only_counters
        self.order = Storage.allocate(I64, (2,))

    def rewrite(self, edit: KernelEdit) -> Block | None:
        if edit.origin is not self.target:
            return None
        return _Reorderer(self, edit).run(simplify(edit.body))


class _Reorderer(Rewriter):
    def __init__(self, permuter: _Permuter, edit: KernelEdit) -> None:
        super().__init__()
        self.only_counters, self.order = permuter.only_counters, edit.table(permuter.order)

    def stmt(self, stmt: Stmt) -> None:
        if stmt.op != "parallel" or (self.only_counters and not any(map(_returns_old_value, stmt.body.walk()))):
            super().stmt(stmt)
            return
        b = self.b
        bounds = [(self[start], self[stop]) for _, start, stop in loop_bounds(stmt)]
        extents = [b.op("max", b.op("sub", b.cast(stop, I64), b.cast(start, I64)), 0) for start, stop in bounds]
        count = b.reduce("mul", extents, const(1, I64))

        def iteration(step: Value) -> None:
            stride, shift = (b.load(self.order, [const(k)]) for k in range(2))
            rest, indices = b.op("mod", b.op("add", b.op("mul", step, stride), shift), count), list[Value]()
            for (start, _), extent in zip(reversed(bounds), reversed(extents), strict=True):
                indices.insert(0, b.op("add", start, b.cast(b.op("mod", rest, extent), start.dtype)))
                rest = b.op("floordiv", rest, extent)
            self.inline(stmt.body, *indices)

        b.parallel([(const(0, I64), count)], iteration)
