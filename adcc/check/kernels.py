"""Checks a file's kernels one by one, each on the arguments of its first launch or on generated ones."""

import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from adcc.check.gradients.objective import signed
from adcc.check.replay.copies import sparse_copy
from adcc.check.replay.history import History
from adcc.check.report import Check, from_diagnostic
from adcc.check.verify import FINDINGS_THAT_STOP, stopping_finding
from adcc.check.watch.checker import Checker, Namer, NoSuchInput
from adcc.driver.given import Given
from adcc.driver.inputs import CannotGuess, generate_call, known_names
from adcc.driver.inventory import Entry, Inventory
from adcc.driver.script import Script, StopScript
from adcc.ir.diagnostics import KernelError
from adcc.ir.nodes import GRAD
from adcc.lang.arrays import is_array, memory_of
from adcc.lang.kernel import Kernel
from adcc.lang.ndarrays import ndarray_over
from adcc.lang.trees import map_tree
from adcc.runtime import memory
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.context import current
from adcc.tape.snapshot import Snapshot


class _Call(NamedTuple):
    """A launch, with what its memory held just before."""

    program: Program
    scalars: Sequence[Any]
    arrays: Sequence[Storage]
    contents: dict[Storage, np.ndarray]


class KernelChecker:
    """With `wanted` names, it stops the script once those kernels are about to be launched."""

    def __init__(self, script: Script, checker: Checker, wanted: Sequence[str], given: Given) -> None:
        self._script, self._checker, self._wanted, self._given = script, checker, wanted, given
        self.first_calls: dict[Kernel, _Call | None] = {}

    def note_first_call(self, kernel: Kernel, args: Sequence[Any], program: Program) -> None:
        wanted, is_needless = self._wanted, not self._wanted and (current() is not None or self._checker.counts)
        if kernel._source.is_library or kernel in self.first_calls or is_needless:
            return
        entries = Inventory(self._script).kernels(wanted) if wanted else []
        if wanted and not any(entry.kernel is kernel for entry in entries):
            return
        self.first_calls[kernel] = None
        program, scalars, arrays = kernel._specialise(*_with_gradients(kernel, args))
        contents = {storage: sparse_copy(storage.values) for storage in program.storages(arrays).values()}
        self.first_calls[kernel] = _Call(program, scalars, arrays, contents)
        launched = [entry for entry in entries if entry.kernel in self.first_calls]
        if wanted and all(any(entry.is_called(name) for entry in launched) for name in wanted):
            raise StopScript

    def check_all(self) -> None:
        inventory, checker = Inventory(self._script), self._checker
        entries = inventory.kernels(self._wanted)
        if entries:
            self._given.refuse_unknown(known_names(entries, inventory))
        unused = []
        for entry in entries:
            try:
                checker.deliver(entry.kernel, self._check_kernel(entry, inventory), takes_others=False)
            except NoSuchInput as failure:
                unused.append(failure)
            except (CannotGuess, KernelError) as failure:
                # One kernel that cannot run must not keep the others from their checks.
                status = "error" if self._wanted or isinstance(failure, KernelError) else "inconclusive"
                found = from_diagnostic(failure.diagnostic, entry.kernel.__name__)
                found = replace(found, level="error" if status == "error" else "warning")
                checker.on_check(Check("", f"kernel {entry.name}", status, [found]))
        if entries and len(unused) == len(entries):
            raise unused[0]

    def _check_kernel(self, entry: Entry, inventory: Inventory) -> Check:
        call, given = self.first_calls.get(entry.kernel), self._given
        names, guessed = dict[Storage, str](), dict[str, Any]()
        is_generated = call is None or bool(given.values)
        with Snapshot() as snapshot:
            if is_generated:
                for container in inventory.containers.values():
                    snapshot.add_and_clear(container._storage)
                if call:
                    _restore(call)
                made = generate_call(entry, inventory, given)
                call = _Call(made.program, made.scalars, made.arrays, {})
                names, guessed = {storage: name for name, storage in made.memory.items()}, made.guessed
            assert call is not None
            for storage in call.program.storages(call.arrays).values():
                snapshot.add_and_clear(storage)
            _restore(call)
            check = self._check_call(entry, call, lambda storage: names.get(storage) or inventory.name_of(storage))
        if is_generated:
            values = ", ".join(f"{name}={value:.3g}" for name, value in guessed.items())
            check.notes.insert(0, "the inputs were generated" + f", with {values}; `--arg` sets them" * bool(values))
        return check

    def _check_call(self, entry: Entry, call: _Call, name_of: Namer) -> Check:
        history, kernel = History(memory_limit=self._checker.memory_limit), call.program.kernel
        check = Check("", f"kernel {entry.name}")
        try:
            with history.recorder.opened():
                call.program.launch(call.scalars, call.arrays)
        except KernelError as failure:
            if failure.diagnostic.code not in FINDINGS_THAT_STOP:
                raise
            return replace(check, status="inconclusive", findings=[stopping_finding(failure, history)])
        storages = call.program.storages(call.arrays)
        generator = np.random.default_rng([self._checker.options.seed, zlib.crc32(kernel.name.encode())])
        for storage in (storages[buffer] for buffer in call.program.writes if buffer.needs_grad):
            storage.channel(GRAD)[...] = signed(generator, storage.values.shape)
        return self._checker.verify(history, None, None, check, kernel.span, name_of=name_of)


def _restore(call: _Call) -> None:
    for storage, values in call.contents.items():
        memory.put_back(storage.values, values)


def _with_gradients(kernel: Kernel, args: Sequence[Any]) -> list[Any]:
    """NumPy arrays and tensors of floats declare no gradient, so copies that do take their places."""
    copies: dict[int, Any] = {}

    def stand_in(value: Any) -> Any:
        if is_array(value) and id(value) not in copies:
            values, gradient, _ = memory_of(value, "the array")
            if gradient is None and values.dtype.kind == "f":
                copy = np.array(values, values.dtype.newbyteorder("="), order="C")
                copies[id(value)] = ndarray_over(Storage(copy, np.zeros_like(copy)))
        return copies.get(id(value), value)

    pairs = zip(kernel._parameters, args, strict=True)
    return [map_tree(stand_in, arg) if parameter.kind in ("array", "tuple") else arg for parameter, arg in pairs]
