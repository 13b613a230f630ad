"""Keeps what follows each custom backward function from going through all of a tape's memory."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import islice

from numpy.lib.array_utils import byte_bounds

from adcc.ir.nodes import GRAD
from adcc.runtime import memory
from adcc.runtime.storage import Storage, Tensor
from adcc.tape.host_graph import Reads
from adcc.tape.steps import Custom, HostWrite, Step


class Gradients:
    """For one backward pass. `storages` and `tensors` may grow meanwhile."""

    def __init__(self, journal: Sequence[Step], storages: dict[Storage, None], tensors: dict[int, Tensor]) -> None:
        self._journal, self._storages, self._tensors = journal, storages, tensors
        self._indexed = self._sorted_out = 0
        self._starts: list[int] = []  # of stretches of addresses that do not overlap
        self._stops: list[int] = []
        self._within: list[list[memory.Array]] = []
        self._views: dict[int, Tensor] = {}

    def overlap(self, array: memory.Array) -> bool:
        """Whether the array shares memory with any storage's gradient."""
        for storage in islice(reversed(self._storages), len(self._storages) - self._indexed):
            if (gradient := storage.channels[GRAD]) is not None:
                self._add(gradient)
        self._indexed = len(self._storages)
        return any(memory.overlap(array, other) for some in self._within[self._span(array)] for other in some)

    def adopt_after(self, custom: Custom) -> None:
        """Takes over what its backward function assigned to any `.grad` that the pass will use before the next."""
        for tensor in islice(reversed(self._tensors.values()), len(self._tensors) - self._sorted_out):
            tensor.enter(family := dict[int, Tensor]())
            if len(family) > 1:  # other tensors may share its gradient's memory
                self._views |= family
        self._sorted_out = len(self._tensors)
        soon = self._used_before.get(custom) if self._tensors else None
        for tensor in (self._tensors if soon is None else soon | self._views).values():
            tensor.adopt_gradient()

    @cached_property
    def _used_before(self) -> dict[Custom, dict[int, Tensor]]:
        """For each custom gradient but the first, the tensors that were used since the one before."""
        found: dict[Custom, dict[int, Tensor]] = {}
        used: dict[int, Tensor] = {}
        for step in self._journal:
            if isinstance(step, Custom):
                found[step], used = used, {}
            for storage in _arrays_of(step):
                if storage.tensor:
                    storage.tensor.enter(used)
        return dict(islice(found.items(), 1, None))

    def _span(self, array: memory.Array) -> slice:
        start, stop = _bounds(array)
        return slice(bisect_right(self._stops, start), bisect_left(self._starts, stop))

    def _add(self, gradient: memory.Array) -> None:
        if not gradient.size:
            return
        (start, stop), span = _bounds(gradient), self._span(gradient)
        first, *others = *self._within[span], [gradient]
        for some in others:
            first += some
        self._within[span] = [first]
        self._starts[span], self._stops[span] = [min([start, *self._starts[span]])], [max([stop, *self._stops[span]])]


def _arrays_of(step: Step) -> Iterable[Storage]:
    if isinstance(step, Reads):
        return [read.storage for read in step.used]
    return [step.storage] if isinstance(step, HostWrite) else step.arrays


def _bounds(array: memory.Array) -> tuple[int, int]:
    if memory.on_device(array):
        return array.address, array.address + memory.reach(array.shape, array.strides, array.itemsize)
    return byte_bounds(array)
