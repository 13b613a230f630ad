"""What Taichi refuses or loses in the arrays that launches are given."""

from collections.abc import Iterable, Iterator

from adcc.check.portability.rules import Problem
from adcc.lang.tensors import LentTensor
from adcc.runtime.storage import Storage
from adcc.tape.steps import Launch


def layouts(launches: Iterable[Launch]) -> Iterator[Problem]:
    for launch in launches:
        for buffer, array in zip(launch.program.arrays, launch.arrays, strict=True):
            # It copies a NumPy array that is in Fortran's order.
            if array.original is not None and (array.tensor or not array.original.flags.f_contiguous):
                yield Problem("strided-array", launch.caller, launch.program.kernel.name, {"name": buffer.name})


def views(launches: Iterable[Launch]) -> Iterator[Problem]:
    """On a tape, Taichi gives a view a `.grad` of its own."""
    for launch in (launch for launch in launches if not launch.in_custom):
        for buffer, array in zip(launch.program.arrays, launch.arrays, strict=True):
            if buffer.needs_grad and isinstance(array.tensor, LentTensor) and array.tensor.base is not None:
                yield Problem("tensor-view", launch.caller, launch.program.kernel.name, {"name": buffer.name})


def leftovers(launches: Iterable[Launch], loss: Storage) -> Iterator[Problem]:
    """Sums that still have the gradient of an earlier tape. Entering a tape clears only those of fields."""
    stored: set[Storage | None] = {loss}
    summed: dict[Storage, Problem] = {}
    for launch in launches:
        kernel, given = launch.program.kernel, dict(zip(launch.program.arrays, launch.arrays, strict=True))
        for stmt in kernel.walk():
            if stmt.op == "store":
                stored.add(given.get(stmt.target))
            elif stmt.op == "accumulate" and stmt.target in given and stmt.target.needs_grad:
                name = given[stmt.target].name or stmt.target.name
                summed.setdefault(given[stmt.target], Problem("leftover", stmt.span, kernel.name, {"name": name}))
    yield from (problem for array, problem in summed.items() if array not in stored and array.leftover is True)
