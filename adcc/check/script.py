"""Checks one file: its tapes as it runs, or else its kernels one by one. Call it in an isolated job."""

from __future__ import annotations

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from adcc.check.options import CheckOptions, Progress
from adcc.check.replay.history import History
from adcc.check.report import Check, from_diagnostic
from adcc.check.verify import FINDINGS_THAT_STOP, stopping_finding, verify
from adcc.driver.failures import bad_input, nearest
from adcc.driver.given import Given
from adcc.driver.inputs import CannotGuess, generate_call, known_names
from adcc.driver.inventory import Entry, Inventory
from adcc.driver.script import Script, StopScript
from adcc.driver.session import Session
from adcc.ir.diagnostics import AdccError, KernelError, Span
from adcc.ir.nodes import GRAD
from adcc.lang import registry
from adcc.lang.ad.handlers import TapeHandler, handling_tapes
from adcc.lang.kernel import Kernel
from adcc.parse.trace import caller_span
from adcc.runtime.arch import backend_for
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.recorder import Recorder
from adcc.tape.snapshot import Snapshot

# The optional packages, each with what to install. A file that lacks one is skipped, not failed.
_OPTIONAL = {"torch": "torch", "jax": "jax", "matplotlib": "matplotlib", "cupy": "cupy-cuda13x"}


@dataclass(frozen=True)
class Request:
    """`tapes` is how many to check, or None for all."""

    options: CheckOptions
    given: Given
    kernels: Sequence[str] = ()
    wrt: Sequence[str] = ()
    tapes: int | None = 1


class _Call(NamedTuple):
    """A launch, with what its memory held just before."""

    program: Program
    scalars: Sequence[Any]
    arrays: Sequence[Storage]
    contents: Snapshot


class FileChecker(TapeHandler):
    """Hands over each check as soon as it is done, so that a later crash or timeout cannot lose it."""

    def __init__(
        self, path: Path, session: Session, request: Request, deliver: Callable[[Check], None], progress: Progress
    ) -> None:
        self._script, self._request, self._progress = Script(path, replace(session, arch="cpu")), request, progress
        self._deliver = lambda check: deliver(replace(check, file=str(path)))
        self._tapes_checked = 0
        self._open: tuple[History, Span | None] | None = None
        self._first_calls: dict[Kernel, _Call] = {}
        self._failure: Exception | None = None

    def run(self) -> None:
        backend_for("cuda" if self._request.options.on_gpu else "cpu")  # refuses a GPU that is not there
        registry.compile_observers.append(self._note_first_call)
        try:
            with handling_tapes(None if self._request.kernels else self):
                self._script.run(as_main=True)
        except ModuleNotFoundError as failure:
            if failure.name not in _OPTIONAL:
                raise
            reason = f"skipped: it needs `{failure.name}`; pip install {_OPTIONAL[failure.name]}"
            self._deliver(Check("", "script", "inconclusive", notes=[reason]))
            return
        except AdccError as failure:
            if failure.diagnostic.code not in FINDINGS_THAT_STOP:
                raise
            history, place = self._open or (None, None)
            found = stopping_finding(failure, history)
            found = replace(found, kernel=found.kernel or self._kernel_at(failure.diagnostic.span))
            self._deliver(Check("", _tape_name(place) if self._open else "script", "fail", [found]))
            return
        finally:
            registry.compile_observers.remove(self._note_first_call)
        if self._failure:
            raise self._failure
        self._script.refuse_failed_exit()
        if not self._tapes_checked:
            self._check_kernels()

    def _kernel_at(self, span: Span | None) -> str | None:
        kernels = [compilation.program.kernel for compilation in self._script.compilations]
        return next((kernel.name for kernel in kernels if any(stmt.span == span for stmt in kernel.walk())), None)

    # Tapes

    def begin(self, loss: Storage, memory_limit: int | None) -> Recorder:
        if self._failure or self._tapes_checked == self._request.tapes:
            raise StopScript  # the script caught the last one
        if self._request.given.values:
            self._failure = bad_input(
                "bad-usage",
                "`--arg` and `--inputs` are for single kernels, but this file opens a Tape",
                "choose kernels with `--kernel`",
            )
            raise StopScript
        self._first_calls.clear()
        self._open = History(memory_limit=memory_limit), caller_span()
        self._open[0].recorder.use(loss)
        return self._open[0].recorder

    def end(self, loss: Storage, recorder: Recorder) -> None:
        assert self._open is not None
        (history, place), self._open = self._open, None
        try:
            inventory = Inventory(self._script)
            self._deliver(self._verify(history, loss, inventory.name_of, _tape_name(place), place))
        except Exception as failure:
            self._failure = failure  # not for the script to catch
            raise StopScript from None
        self._tapes_checked += 1
        if self._tapes_checked == self._request.tapes:
            raise StopScript

    def _verify(
        self, history: History, loss: Storage | None, name_of: Callable[[Storage], str], target: str, place: Span | None
    ) -> Check:
        history.name_of = name_of
        wrt = _chosen(history, self._request.wrt, target) if self._request.wrt else None

        def progress(label: str, done: int, total: int) -> None:
            self._progress(f"{target}: {label}", done, total)

        return verify(history, loss, wrt, self._request.options, target=target, place=place, progress=progress)

    # Single kernels

    def _note_first_call(self, kernel: Kernel, args: Sequence[Any], program: Program) -> None:
        wanted = self._request.kernels
        if kernel._source.is_library or kernel in self._first_calls or self._open or self._tapes_checked:
            return
        entries = Inventory(self._script).kernels(wanted) if wanted else []
        if wanted and not any(entry.kernel is kernel for entry in entries):
            return
        _, scalars, arrays = kernel._specialise(*args)
        self._first_calls[kernel] = call = _Call(program, scalars, arrays, Snapshot())
        for storage in program.storages(arrays).values():
            call.contents.add(storage)
        launched = [entry for entry in entries if entry.kernel in self._first_calls]
        if wanted and all(any(entry.is_called(name) for entry in launched) for name in wanted):
            raise StopScript

    def _check_kernels(self) -> None:
        inventory, request = Inventory(self._script), self._request
        entries = inventory.kernels(request.kernels)
        if entries:
            request.given.refuse_unknown(known_names(entries, inventory))
        unused = []
        for entry in entries:
            try:
                self._deliver(self._check_kernel(entry, inventory))
            except _NoSuchInput as failure:
                unused.append(failure)
            except (CannotGuess, KernelError) as failure:
                # One kernel that cannot run must not keep the others from their checks.
                status = "error" if request.kernels or isinstance(failure, KernelError) else "inconclusive"
                found = from_diagnostic(failure.diagnostic, entry.kernel.__name__)
                found = replace(found, level="error" if status == "error" else "warning")
                self._deliver(Check("", f"kernel {entry.name}", status, [found]))
        if entries and len(unused) == len(entries):
            raise unused[0]

    def _check_kernel(self, entry: Entry, inventory: Inventory) -> Check:
        call, given = self._first_calls.get(entry.kernel), self._request.given
        names, guessed = dict[Storage, str](), dict[str, Any]()
        is_generated = call is None or bool(given.values)
        with Snapshot() as snapshot:
            if is_generated:
                for container in inventory.containers.values():
                    snapshot.add_and_clear(container._storage)
                if call:
                    call.contents.restore_memory()
                made = generate_call(entry, inventory, given)
                call = _Call(made.program, made.scalars, made.arrays, Snapshot())
                names, guessed = {storage: name for name, storage in made.memory.items()}, made.guessed
            assert call is not None
            for storage in call.program.storages(call.arrays).values():
                snapshot.add_and_clear(storage)
            call.contents.restore_memory()
            check = self._check_call(entry, call, lambda storage: names.get(storage) or inventory.name_of(storage))
        if is_generated:
            values = ", ".join(f"{name}={value:.3g}" for name, value in guessed.items())
            check.notes.insert(0, "the inputs were generated" + f", with {values}; `--arg` sets them" * bool(values))
        return check

    def _check_call(self, entry: Entry, call: _Call, name_of: Callable[[Storage], str]) -> Check:
        """Each output gets signed random seeds, so that an adjoint which mixes outputs up cannot pass."""
        history, target, kernel = History(), f"kernel {entry.name}", call.program.kernel
        try:
            with history.recorder.opened():
                call.program.launch(call.scalars, call.arrays)
        except KernelError as failure:
            if failure.diagnostic.code not in FINDINGS_THAT_STOP:
                raise
            return Check("", target, "fail", [stopping_finding(failure, history)])
        storages = call.program.storages(call.arrays)
        generator = np.random.default_rng([self._request.options.seed, zlib.crc32(kernel.name.encode())])
        for storage in (storages[buffer] for buffer in call.program.writes if buffer.needs_grad):
            shape = storage.values.shape
            storage.channel(GRAD)[...] = generator.uniform(0.5, 1.5, shape) * generator.choice([-1, 1], shape)
        return self._verify(history, None, name_of, target, kernel.span)


class _NoSuchInput(AdccError):
    pass


def _tape_name(place: Span | None) -> str:
    return f"tape at {place.position}" if place else "tape"


def _chosen(history: History, wanted: Sequence[str], target: str) -> list[Storage]:
    """A name may leave out the objects that hold the field, or stand for all that an object holds."""
    known = {storage: history.name(storage) for storage in history.storages}
    chosen: dict[Storage, None] = {}
    for name in wanted:
        matches = [s for s, full in known.items() if full == name] or [
            storage
            for storage, full in known.items()
            if full.endswith(f".{name}")
            or full.startswith((f"{name}.", f"{name}["))
            or _is_alias(history, storage, name)
        ]
        with_gradient = [storage for storage in matches if storage.channels[GRAD] is not None]
        if not with_gradient:
            names = [full for storage, full in known.items() if storage.channels[GRAD] is not None]
            problem = "has no gradient" if matches else f"is not among the fields of the {target}"
            remedy = (
                "declare it with needs_grad=True" if matches else nearest(name, names, f"they are {', '.join(names)}")
            )
            raise _NoSuchInput(bad_input("unknown-name", f"`--wrt {name}`: `{name}` {problem}", remedy).diagnostic)
        chosen.update(dict.fromkeys(with_gradient))
    return list(chosen)


def _is_alias(history: History, storage: Storage, name: str) -> bool:
    """The name by which a kernel knows it."""
    return storage in history.buffers and history.buffers[storage].name == name
