"""`adcc run --kernel`: one kernel forward, and perhaps backward, on given or generated inputs."""

import math
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from adcc.driver.failures import bad_input, nearest
from adcc.driver.given import fitted
from adcc.driver.inputs import Call, generate_call, known_names
from adcc.driver.inventory import Inventory
from adcc.driver.outputs import atomic_file
from adcc.driver.profile import Profiler, Row
from adcc.driver.script import Script
from adcc.driver.selection import Census, Request
from adcc.ir.diagnostics import KernelError
from adcc.ir.nodes import GRAD
from adcc.ir.types import F64, FROM_NUMPY
from adcc.runtime import memory, native
from adcc.runtime.storage import Storage
from adcc.tape.recorder import Recorder

RETURNED = "return"
_LARGEST_SPARSE_FIELD = 1 << 26  # cells, of one that is shown and saved as an array


@dataclass(frozen=True)
class LaunchRequest(Request):
    backward: bool = False
    seeds: dict[str, Any] = field(default_factory=dict)
    profile: bool = False


class Summary(NamedTuple):
    name: str
    dtype: str
    shape: tuple[int, ...]
    statistics: tuple[float, ...]  # the least, mean and greatest value, unless it is empty


@dataclass(frozen=True)
class Launched:
    """`arrays` has the final values under NAME and, after a backward pass, the gradients under NAME.grad."""

    file: Path
    kernel: str
    scalars: dict[str, Any]
    arrays: dict[str, np.ndarray]
    profile: list[Row] | None

    def summaries(self) -> list[Summary]:
        with np.errstate(all="ignore"):
            return [
                Summary(
                    name,
                    FROM_NUMPY[array.dtype].name,
                    array.shape,
                    (float(array.min()), float(array.mean(dtype=float)), float(array.max())) if array.size else (),
                )
                for name, array in self.arrays.items()
            ]

    def save(self, path: str) -> None:
        """As `np.savez` would, which cannot take arrays named like its own parameters."""
        scalars = {name: np.asarray(value) for name, value in self.scalars.items()}
        with atomic_file(path) as file, zipfile.ZipFile(file, "w") as archive:
            for name, array in (scalars | self.arrays).items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.lib.format.write_array(member, array, allow_pickle=False)


def launch_in_file(path: Path, request: LaunchRequest) -> tuple[Census, Launched | None]:
    """Nothing is launched if the file has no such kernel."""
    inventory = Inventory(Script(path, request.session).run(as_main=False).refuse_failed_exit())
    census, entries = Census.of(inventory, request.kernels), inventory.kernels(request.kernels)
    entries = [entry for entry in entries if entry.name in request.kernels] or entries
    if not entries:
        return census, None
    if len(entries) > 1:
        remedy = f"pass `--kernel` with one of {', '.join(entry.name for entry in entries)}"
        raise bad_input("ambiguous", f"{len(entries)} kernels of {path} fit, and `run` launches one", remedy)
    request.given.refuse_unknown(known_names(entries, inventory))
    call = generate_call(entries[0], inventory, request.given)
    profiler = Profiler().start() if request.profile else None
    try:
        returned = _forward_and_backward(call, request.seeds) if request.backward else _forward(call)
        call.program.backend.synchronise()
    except KernelError as error:
        remedy = "inputs that you did not give were generated; `--arg NAME=VALUE` and `--inputs FILE.npz` set them"
        guesses = "".join(f" (`{name}` was {value})" for name, value in call.guessed.items() if type(value) is int)
        raise KernelError(replace(error.diagnostic, help=remedy + guesses)) from None
    pairs = zip(call.kernel._parameters, call.args, strict=True)
    scalars = {part.name: argument for part, argument in pairs if part.kind == "scalar"}
    arrays = _contents(call, inventory, request.backward) | ({RETURNED: np.squeeze(returned)} if returned else {})
    return census, Launched(path, entries[0].name, scalars, arrays, profiler.rows() if profiler else None)


def _forward(call: Call) -> list[Any]:
    return _typed(call, call.program.launch(call.scalars, call.arrays))


def _typed(call: Call, numbers: Sequence[Any]) -> list[Any]:
    return [cell.dtype.numpy.type(number) for cell, number in zip(call.program.kernel.results, numbers, strict=True)]


def _forward_and_backward(call: Call, seeds: dict[str, Any]) -> list[Any]:
    """On a tape, which restores what the kernel overwrites."""
    for storage in call.memory.values():
        if (gradient := storage.channels[GRAD]) is not None:
            memory.zero(gradient)
    native.watch_interrupts()
    recorder = Recorder()
    with recorder.opened():
        returned = call.program.launch(call.scalars, call.arrays)
        results = Storage.allocate(F64, (len(returned),))
        results.channel(GRAD)
        for position, number in enumerate(returned):
            recorder.host_write(results, 0, (position,), number)
    _seed(call, seeds, results)
    recorder.backward()
    return _typed(call, returned)


def _seed(call: Call, seeds: dict[str, Any], results: Storage) -> None:
    kernel = call.program.kernel
    storages = {
        storage for buffer, storage in call.storages.items() if buffer.needs_grad and buffer in call.program.writes
    }
    outputs = {name: memory.in_use(s.channel(GRAD)) for name, s in call.memory.items() if s in storages}
    if any(cell.needs_grad for cell in kernel.results):
        outputs[RETURNED] = np.zeros(len(kernel.results))
    if not outputs:
        remedy = "make its outputs with `needs_grad=True`"
        raise bad_input("no-gradient", f"`{kernel.name}` writes nothing that has a gradient", remedy, kernel.span)
    seeds = {name if name in outputs else name.removesuffix(".grad"): value for name, value in seeds.items()}
    for name in sorted(seeds.keys() - outputs.keys()):
        remedy = nearest(name, outputs, f"its outputs with a gradient are {', '.join(outputs)}")
        raise bad_input("unknown-name", f"`--seed-grad {name}` names no output of `{kernel.name}`", remedy)
    for name, gradient in outputs.items():
        gradient[...] = fitted(f"{name}.grad", seeds.get(name, 1), FROM_NUMPY[gradient.dtype], gradient.shape)
    results.channel(GRAD)[...] = outputs.get(RETURNED, 0)


def _contents(call: Call, inventory: Inventory, with_gradients: bool) -> dict[str, np.ndarray]:
    arrays = {}
    for name, storage in call.memory.items():
        field: Any = inventory.containers.get(name) if storage.pool else None
        if field is not None and math.prod(field.shape) > _LARGEST_SPARSE_FIELD:
            continue
        arrays[name] = memory.to_host(storage.values) if field is None else field.to_numpy()
        if with_gradients and (gradient := storage.channels[GRAD]) is not None:
            arrays[f"{name}.grad"] = memory.to_host(gradient) if field is None else field.grad.to_numpy()
    return arrays
