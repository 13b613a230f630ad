"""Notices where a tape loses a gradient, and says so once for each place."""

from __future__ import annotations

from collections.abc import Mapping

from adcc.adjoint.cuts import Cuts
from adcc.ir.diagnostics import Diagnostic, Span, warn
from adcc.ir.nodes import Buffer, Stmt
from adcc.parse.trace import caller_span
from adcc.runtime.config import settings
from adcc.runtime.storage import Storage


class CutFinder:
    """`version` changes whenever a launch that was already noted could have something new to report."""

    def __init__(self) -> None:
        self.version = 0
        self._holds_derivative: dict[Storage, Stmt] = {}

    def note_launch(self, cuts: Cuts, storages: Mapping[Buffer, Storage]) -> None:
        for store in cuts.stores:
            self._mark(storages[store.target], store)
        for source, store in cuts.relays:
            if storages[source] in self._holds_derivative:
                self._mark(storages[store.target], self._holds_derivative[storages[source]])
        for load in cuts.loads:
            if origin := self._holds_derivative.get(storages[load.target]):
                name = origin.target.name
                self.report(
                    f"`{name}` has no gradient, so the gradient through this value is lost",
                    origin.span,
                    f"declare `{name}` with needs_grad=True, or compute it under `ti.ad.no_grad` if that is meant",
                    (("the tape reads it back here", load.span),) if load.span else (),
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
        if (message, span) not in settings.warned:
            settings.warned.add((message, span))
            warn(Diagnostic("cut-gradient", message, span, remedy, "warning", notes))

    def _mark(self, storage: Storage, store: Stmt) -> None:
        if storage not in self._holds_derivative:
            self._holds_derivative[storage] = store
            self.version += 1
