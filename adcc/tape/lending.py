"""Carries derivatives into and out of the NumPy arrays and tensors that launches borrow."""

from collections.abc import Sequence

import numpy as np

from adcc.parse.trace import caller_span
from adcc.runtime.memory import bits
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.activity import Allocation
from adcc.tape.host import HostJournal
from adcc.tape.host_graph import Lost, Node
from adcc.tape.steps import HostWrite
from adcc.tape.taped_numbers import TapedArray

_REMEDY = (
    "change it in a kernel, or use a `ti.ndarray`, whose writes the tape sees; "
    "for a constant, annotate the parameter `ti.types.ndarray(needs_grad=False)`"
)


class Lending:
    """The host changes this memory unseen, so what launches left in it is kept, and compared at the next launch."""

    def __init__(self) -> None:
        self._tensors: dict[Storage, tuple[int, np.ndarray]] = {}  # the declared ones, with their edits so far
        self.taped: dict[Storage, TapedArray] = {}  # those that Python got from the tape

    def before(self, tape: HostJournal, arrays: Sequence[Storage]) -> None:
        for array in arrays:
            if array.foreign and not array.on_device and tape.activity.is_varied(source := array.source or array):
                self.notice_changes(tape, source)
                if source is not array:
                    tape.record_write(HostWrite(array, None, None, None, _read(tape, source)))

    def after(self, tape: HostJournal, program: Program, arrays: Sequence[Storage]) -> None:
        for buffer, array in zip(program.arrays, arrays, strict=True):
            if array.foreign and buffer in program.writes and tape.activity.is_varied(array):
                if array.source is not None:
                    tape.record_write(HostWrite(array.source, None, array.values, None, _read(tape, array)))
                self.remember(tape, array.source or array)
                if tensor := (array.source or array).tensor:
                    tensor.watch()
                elif (taped := self.taped.get(array)) is not None:
                    taped.becomes(_read(tape, array))

    def remember(self, tape: HostJournal, storage: Storage) -> None:
        if storage.on_device:
            return
        if tape.activity.is_declared(storage):
            self._tensors[storage] = storage.tensor.edits if storage.tensor else 0, storage.values.copy()
        elif allocation := tape.activity.allocation(storage):
            np.invert(bits(storage.values), out=_known(allocation, storage))

    def forget_tensors(self) -> None:
        """A custom gradient answers for what its function did to them."""
        self._tensors.clear()

    def notice_changes(self, tape: HostJournal, storage: Storage) -> None:
        if tape.activity.is_declared(storage):
            edits, before = self._tensors.get(storage, (None, None))
            if storage.tensor is None or edits == storage.tensor.edits:
                return
            # PyTorch lets nothing with a derivative change it unseen, so these are constants.
            if before is not None and (changed := bits(before) != bits(storage.values)).any():
                tape.record_write(HostWrite(storage, None, None, None, mask=changed))
            self.remember(tape, storage)
        elif allocation := tape.activity.allocation(storage):
            known = _known(allocation, storage)
            if (changed := (known != 0) & (known != ~bits(storage.values))).any():
                lost = Lost(
                    known.shape, f"Python changed `{storage.name}` after a kernel wrote it", _REMEDY, caller_span()
                )
                lost.mask = changed & (storage.values != 0)  # clearing loses nothing
                tape.record_write(HostWrite(storage, None, None, None, lost if lost.mask.any() else None, mask=changed))
                known[changed] = 0


def _read(tape: HostJournal, storage: Storage) -> Node:
    return tape.read_node(tape.use(storage), None, storage.values.copy() if tape.observer else None)


def _known(allocation: Allocation, storage: Storage) -> np.ndarray:
    """The inverted bits of what launches wrote, so that zero can mean that none did."""
    return allocation.shadow("known", bits(storage.values))
