"""Notices where a tape loses a gradient, and says so once for each place."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from adcc.adjoint.cuts import Cuts
from adcc.ir.diagnostics import Diagnostic, Span, warn
from adcc.ir.nodes import GRAD, Buffer, Stmt
from adcc.parse.trace import caller_span
from adcc.runtime.config import settings
from adcc.runtime.memory import overlap
from adcc.runtime.storage import Storage
from adcc.tape.steps import HostWrite, Launch
from adcc.tape.taped_float import TapedFloat

_RECENT_TENSORS = 32  # so that a tape of many tensors stays linear


class CutFinder:
    """`version` changes whenever a launch that was already noted could have something new to report."""

    def __init__(self, *, warns: bool) -> None:
        self.version = 0
        self.token = object()  # the owner of the floats that Python reads from this tape
        self._warns = warns
        self._holds_derivative: dict[Storage, tuple[str, Span | None]] = {}  # where the value was first stored
        self._edits: dict[Storage, int] = {}
        self._written: deque[Storage] = deque(maxlen=_RECENT_TENSORS)

    def has_derivative(self, value: Any) -> bool:
        return type(value) is TapedFloat and value.owner is self.token

    def note_launch(self, step: Launch, *, is_detached: bool, reverses: bool) -> None:
        prepared, program = step.prepared, step.prepared.program
        if prepared.in_custom:
            prepared.cuts_version = self.version
            return
        if prepared.takes_floats and not is_detached and any(map(self.has_derivative, step.inputs)):
            self.note_round_trip(f"`{program.kernel.name}`")
        for buffer, array in zip(program.arrays, step.arrays, strict=True) if step.arrays else ():
            if array.foreign and array.channels[GRAD] is not None:
                self._note_tensor(array, is_written=buffer in program.writes)
        if step.arrays or prepared.cuts_version != self.version:
            cuts = program.cuts if reverses else program.forward_mode_cuts
            is_uncut = not (cuts.stores or cuts.gradient_loads or self._holds_derivative)
            if is_uncut or self._follow(cuts, step.storages, lambda access: program.may_run(access, step.inputs)):
                prepared.cuts_version = self.version

    def _follow(self, cuts: Cuts, storages: Mapping[Buffer, Storage], may_run: Callable[[Stmt], bool]) -> bool:
        """Returns whether other arguments could not show more."""
        skipped: list[Stmt] = []

        def runs(access: Stmt) -> bool:
            if not may_run(access):
                skipped.append(access)
            return access not in skipped

        for store in filter(runs, cuts.stores):
            self._mark(storages[store.target], (store.target.name, store.span))
        for source, store in cuts.relays:
            if storages[source] in self._holds_derivative and runs(store):
                self._mark(storages[store.target], self._holds_derivative[storages[source]])
        for load in cuts.loads:
            if (origin := self._holds_derivative.get(storages[load.target])) and runs(load):
                name, span = origin
                self.report(
                    f"`{name}` has no gradient, so the gradient through this value is lost",
                    span,
                    f"declare `{name}` with needs_grad=True, or compute it under `ti.ad.no_grad` if that is meant",
                    (("the tape reads it back here", load.span),) if load.span else (),
                )
        for load in filter(runs, cuts.gradient_loads):
            self.note_gradient_as_data(f"`{load.target.root.name}.grad` is read", load.span)
        return not skipped

    def note_gradient_as_data(self, event: str, span: Span | None) -> None:
        remedy = "copy the gradient to another field before the tape; for second derivatives use `ti.ad.hvp`"
        self.report(f"{event} on a tape, which cannot differentiate through gradients", span, remedy)

    def _note_tensor(self, storage: Storage, *, is_written: bool) -> None:
        """For a tensor with a gradient. The tape cannot see what PyTorch does with it."""
        if storage not in self._edits and any(_is_split(storage, other) for other in self._written):
            self.report(
                f"`{storage.name}` shares values with a tensor that the tape wrote, but has a `.grad` of its own",
                caller_span(),
                "pass the same tensor object each time, and index it in the kernel",
            )
        if is_written and storage not in self._written:
            self._written.append(storage)
        if self._edits.setdefault(storage, storage.edits) != storage.edits:
            self._edits[storage] = storage.edits
            self.report(
                f"PyTorch changed `{storage.name}` between launches, and the gradient does not follow that change",
                caller_span(),
                "change it in a kernel, or use a `ti.ndarray`, whose writes the tape sees",
            )

    def forget_edits(self) -> None:
        """A custom gradient answers for what its function did to tensors."""
        self._edits.clear()

    def holds_derivative(self, storage: Storage) -> bool:
        return storage in self._holds_derivative

    def note_host_write(self, step: HostWrite, keeps_derivative: bool) -> None:
        storage = step.storage
        if not self.has_derivative(step.value):
            return
        if not keeps_derivative:  # that loses nothing until it is read back
            self._mark(storage, (storage.name or "field", caller_span()))
        elif step.slope is None or step.value.is_partial:
            self.note_round_trip(f"`{storage.name}`" if storage.name else "a field")

    def note_tangent_lost(self) -> None:
        self.report(
            "this custom gradient computes outside fields and kernels, where tangents cannot follow",
            caller_span(),
            "for forward mode and second order, write both of its functions as kernels on fields",
        )

    def note_overwritten(self, storage: Storage) -> None:
        if self._holds_derivative.pop(storage, None):
            self.version += 1

    def note_round_trip(self, destination: str) -> None:
        self.report(
            f"a value that Python read from the tape is passed to {destination}, so the gradient through it is lost",
            caller_span(),
            "keep the value in a field with needs_grad=True, or wrap it in float() if the cut is meant",
        )

    def report(self, message: str, span: Span | None, remedy: str, notes: tuple[tuple[str, Span], ...] = ()) -> None:
        if self._warns and (message, span) not in settings.warned:
            settings.warned.add((message, span))
            warn(Diagnostic("cut-gradient", message, span, remedy, "warning", notes))

    def _mark(self, storage: Storage, origin: tuple[str, Span | None]) -> None:
        if storage not in self._holds_derivative:
            self._holds_derivative[storage] = origin
            self.version += 1


def _is_split(a: Storage, b: Storage) -> bool:
    return overlap(a.values, b.values) and not overlap(a.channel(GRAD), b.channel(GRAD))
