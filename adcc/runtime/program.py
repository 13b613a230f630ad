"""A kernel's IR bound to its fields, ready to launch."""

from __future__ import annotations

import struct
import threading
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from functools import cached_property, partial
from typing import Any, NoReturn, Protocol

from adcc.adjoint.curvature import add_curvature
from adcc.adjoint.flows import detach_loads
from adcc.compiler.build import Build
from adcc.compiler.footprint import Footprint
from adcc.compiler.hazards import Accesses, is_read
from adcc.compiler.options import Options
from adcc.compiler.passes import Variant
from adcc.compiler.pipeline import Pipeline
from adcc.emit.abi import CHANNELS, SLOT, Layout, slot_format
from adcc.ir.diagnostics import Span
from adcc.ir.effects import ACCESSES, WRITES
from adcc.ir.nodes import DUAL, GRAD, Buffer, Kernel, Role
from adcc.parse.captures import Captures
from adcc.parse.trace import Condition
from adcc.runtime.arch import backend_for
from adcc.runtime.config import settings
from adcc.runtime.copies import SMALL, sample_step
from adcc.runtime.from_start import FromStart
from adcc.runtime.jit import Executable
from adcc.runtime.log import Origin, Place, Source, Writer, log, places_of
from adcc.runtime.monitors import monitors, timing
from adcc.runtime.reports import deferred, raise_failure
from adcc.runtime.storage import Storage
from adcc.runtime.watchers import launching, onlookers, watchers


class Interceptor(Protocol):
    """Takes over a thread's launches; see `tape/context.py`."""

    def launch(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]: ...

    def launch_adjoint(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> None: ...


class Scope(Protocol):
    """Is told what a custom gradient's functions do on a tape; see `chains/scopes.py`."""

    def launching(self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]) -> list[Any]:
        """Gives the launch's inputs, to which its seed must be added."""

    def write(self, storage: Storage, index: tuple[int, ...] | None) -> None: ...


class Interposer(Protocol):
    """Shows earlier values to a custom backward function off a tape; see `chains/functions.py`."""

    def launching(
        self, program: Program, scalars: Sequence[Any], arrays: Sequence[Storage]
    ) -> AbstractContextManager[bool]:
        """Gives whether it changed any."""

    def reading(self, storage: Storage, index: tuple[int, ...] | None) -> AbstractContextManager[bool]: ...


class _PerThread(threading.local):
    context: Interceptor | None = None
    scope: Scope | None = None
    interposer: Interposer | None = None
    seed = 0  # of the latest launch that drew random numbers


this_thread = _PerThread()
interposers: list[Interposer] = []  # of all threads, since this is quicker to test than `this_thread`
_NOT_GRANTED = Writer()


class Quick:
    """All that an ordinary launch off a tape takes; `lang/shortcuts.py` spells it out, to save the calls."""

    __slots__ = ("call", "header", "pack", "program", "source")

    def __init__(self, bound: Binding | None = None, source: Writer = _NOT_GRANTED, header: bytes = b"") -> None:
        self.program, self.source, self.header = bound and bound.program, source, header
        self.pack, self.call = bound and bound.pack, bound and bound.call


def fail(status: int, block: bytes) -> NoReturn:
    log.start_generation()  # a replay would not stop where the launch did
    raise_failure(status, block)


class SameArrays(list[Storage]):
    """Arrays that are launched together again and again, so that their addresses are worth remembering."""

    header: tuple[Binding | None, bytes] = (None, b"")
    source: tuple[Program | None, Any] = (None, None)
    quick = Quick()
    taped_source: tuple[Program | None, Any] = (None, None)


class PackedArrays(bytes):
    """Arrays in the host's memory as a block of arguments holds them. Keeps none alive, and no tape can take it.

    It serves one program. The foreign arrays lie at `places`, and are at `positions` among the kernel's arguments.
    """

    source: Source
    places: tuple[Place, ...]
    positions: Sequence[int]
    sampled: Sequence[tuple[int, int]]  # each position, with the step between the elements that the log keeps, or 0
    quick = Quick()

    @classmethod
    def of(cls, program: Program, arrays: Sequence[Storage], positions: Sequence[int]) -> PackedArrays:
        packed = cls(b"".join([struct.pack(f"={CHANNELS}Q", *array.addresses) for array in arrays]))
        packed.source, packed.places, packed.positions = log.source(program, arrays), places_of(arrays), positions
        steps = [1 if a.values.nbytes <= SMALL else sample_step(a.values.size) for a in arrays if a.foreign]
        packed.sampled = [(k, step * kept) for k, step, kept in zip(positions, steps, packed.source.kept, strict=True)]
        return packed


class Binding:
    """One variant of a program, bound to the addresses that its fields' channels have now.

    `stand_ins` take the places of storages, to lend them derivatives that they do not declare.
    """

    def __init__(self, program: Program, variant: Variant, stand_ins: Mapping[Storage, Storage] | None = None) -> None:
        self.program, self.variant, self._stand_ins = program, variant, stand_ins
        self.executable = program.executable(variant)
        self.call = self.executable.call
        layout = program.layout
        self.pack = struct.Struct(layout.format).pack
        self._with_duals = variant.duals or frozenset()
        self.header = self._addresses(layout.fields, [program.fields[buffer] for buffer in layout.fields])
        self.moves = Storage.moves
        self._writes_gradients = variant.direction != "forward" or bool(program.sets_gradients)
        self.pack_plain = partial(self.pack, self.header)
        self.is_plain = not (layout.arrays or layout.cells or program.kernel.seed or program.sets_gradients)

    def _addresses(self, buffers: Sequence[Buffer], storages: Sequence[Storage]) -> bytes:
        backend, addresses = self.program.backend, list[int]()
        is_for_a_tape = self.variant.direction == "adjoint"  # which keeps track of what it writes to gradients
        for buffer, given in zip(buffers, storages, strict=True):
            storage = self._stand_ins.get(given, given) if self._stand_ins else given
            for channel in self.program.channels[buffer] | ({GRAD} if buffer in self.variant.followed else set()):
                if storage.channels[channel] is None or not is_for_a_tape:
                    storage.channel(channel)
                if buffer in self._with_duals:
                    storage.channel(channel | DUAL)
            storage.is_bound = True
            is_here = storage.on_device is backend.on_device
            addresses += storage.addresses if is_here else backend.addresses_from_elsewhere(storage)
        return struct.pack(f"={len(addresses)}Q", *addresses)

    def block(self, inputs: Sequence[Any], arrays: Sequence[Storage]) -> tuple[bytes, Any]:
        """The block of arguments, and the scratch memory that it points to."""
        layout, header, scratch = self.program.layout, self.header, None
        if type(arrays) is SameArrays:
            known = arrays.header
            if known[0] is not self:
                known = arrays.header = self, header + self._addresses(layout.arrays, arrays)
            header = known[1]
        elif isinstance(arrays, PackedArrays):
            header += arrays
        elif layout.arrays:
            header += self._addresses(layout.arrays, arrays)
        if layout.cells:
            scratch, address = self.program.backend.scratch(len(layout.cells) * CHANNELS)
            header += address.to_bytes(SLOT, "little")
        return self.pack(header, *inputs), scratch

    def run(self, inputs: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        if self.program.sets_gradients and not isinstance(arrays, PackedArrays):
            self.program.note_seeds(arrays)
        if self._writes_gradients:
            for storage in self.program.fields.values():
                storage.dirty = None
        block, scratch = self.block(inputs, arrays)
        status = self.call(block)
        if status or deferred:
            raise_failure(status, block)
        return () if scratch is None else self.program.results(scratch)


class Program:
    """`fields` gives the storage of each field buffer; arrays come with each launch. Compiles on first use."""

    def __init__(self, kernel: Kernel, fields: Mapping[Buffer, Storage], options: Options | None = None) -> None:
        self.kernel = kernel
        self.fields = dict(fields)
        self.pipeline = Pipeline(kernel, options or settings.options)
        self.backend = backend_for(self.pipeline.options.arch)
        self._executables: dict[Variant, Executable] = {}
        self.quick = Quick()
        self.plain_taped: Writer = _NOT_GRANTED  # the source on tapes, if its scalars are all that the log needs
        self._taped: Source | None = None
        self._takes_taped = False
        self.origin = Origin()
        self.for_tapes: dict[object, Any] = {}  # what one tape prepares for the next
        self._footprints: dict[frozenset[Buffer] | None, Footprint] = {}
        self.captures: Captures | None = None  # how the front end got the kernel's values from Python
        self.conditions: Sequence[Condition] = ()

    def renamed(self, origin: Origin) -> Program:
        """The same compiled code, which the log takes for another program."""
        other = Program(self.kernel, self.fields, self.pipeline.options)
        other.pipeline, other.build, other.accesses, other.origin = self.pipeline, self.build, self.accesses, origin
        other._executables, other._footprints = self._executables, self._footprints
        return other

    def launch(
        self, scalars: Sequence[Any] = (), arrays: Sequence[Storage] = (), is_timed: bool = False
    ) -> Sequence[Any]:
        """Runs the kernel, on this thread's tape if one is open, and returns the values of `kernel.results`.

        `scalars` are Python numbers for `kernel.params`, already rounded to their types. `arrays` are C-contiguous,
        one for each array buffer in the order of `kernel.buffers`.
        """
        if (monitors or watchers) and not is_timed:
            with launching(self, scalars, arrays), timing("forward", self):
                return self.launch(scalars, arrays, True)
        context = this_thread.context
        if context is not None:
            source = self.plain_taped
            if source.left <= 0 or this_thread.scope is not None:
                return self._launch_in(context, scalars, arrays)
            source.left -= 1
            extend = source.extend
            extend((source, scalars))
            return context.launch(self, scalars, arrays)
        if onlookers or interposers:
            return self._launch_observed(scalars, arrays)
        return self._launch_logged(scalars, arrays)

    def launch_packed(self, scalars: Sequence[Any], arrays: PackedArrays, args: Sequence[Any]) -> Sequence[Any]:
        """Off a tape, while nothing looks on. `args` are the kernel's."""
        inputs, source = self.inputs(scalars), arrays.source
        if source.left <= 0:
            log.grant(source)
        source.left -= 1
        contents = log.contents(source, [args[position] for position in arrays.positions])
        source.extend((source, (inputs, arrays.places, contents)))
        bound = self._forward
        if arrays.quick.program is None and self._is_simple:
            arrays.quick = Quick(bound, source, bound.header + arrays)
        try:
            return bound.run(inputs, arrays)  # type: ignore[arg-type]
        except BaseException:
            log.start_generation()
            raise

    def _launch_logged(self, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        inputs, bound = scalars if self.kernel.seed is None else self.inputs(scalars), self._forward
        if not arrays:
            source = self._source
        elif type(arrays) is not SameArrays:
            source = log.source(self, arrays)
        elif arrays.source[0] is self:
            source = arrays.source[1]
        else:
            source = log.source(self, arrays)
            arrays.source = self, source
            if self._is_simple:
                arrays.quick = Quick(bound, source, bound.block(inputs, arrays)[0][: self.layout.header_bytes])
        if source.left > 0 and not source.kept:
            source.left -= 1
            source.extend((source, inputs))
        else:
            log.add(source, inputs, arrays)
        try:
            if not bound.is_plain:
                return bound.run(inputs, arrays)
            block = bound.pack_plain(*scalars)
            status = bound.call(block)
            if status or deferred:
                raise_failure(status, block)
            return ()
        except BaseException:
            log.start_generation()
            raise

    def _launch_observed(self, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        for onlooker in onlookers[:]:
            onlooker(self, arrays)
        if this_thread.interposer is None:
            return self._launch_logged(scalars, arrays)
        with this_thread.interposer.launching(self, scalars, arrays) as has_changed:
            if not has_changed:
                return self._launch_logged(scalars, arrays)
            inputs = self.inputs(scalars)
            log.add(log.source(self, arrays, is_taped=True), inputs, arrays)
            return Binding(self, Variant()).run(inputs, arrays)

    def _launch_in(self, context: Interceptor, scalars: Sequence[Any], arrays: Sequence[Storage]) -> Sequence[Any]:
        """The log notes it too, since `kernel.grad` must know what was overwritten."""
        source, scope = self._taped, this_thread.scope
        if source is None:
            source = self.taped_source(arrays)
        scoped = None if scope is None else scope.launching(self, scalars, arrays)
        results = context.launch(self, scalars, arrays)
        if self.kernel.seed is not None:
            scalars = (*scalars, this_thread.seed)
            if scoped is not None:
                scoped.append(this_thread.seed)
        inputs = self._plain_inputs(scalars) if self._takes_taped else scalars
        if source.left > 0 and not arrays:
            source.left -= 1
            source.extend((source, inputs))
        else:
            log.add(source, inputs, arrays)
        return results

    def taped_source(self, arrays: Sequence[Storage]) -> Source:
        if type(arrays) is SameArrays:
            if arrays.taped_source[0] is not self:
                arrays.taped_source = self, log.source(self, arrays, is_taped=True)
            return arrays.taped_source[1]
        source = log.source(self, arrays, is_taped=True)
        self._taped = None if arrays else source
        if not (arrays or self._takes_taped or self.kernel.seed):
            self.plain_taped = source
        return source

    def note_taped_scalars(self) -> None:
        """From now on the log gets plain copies of the scalars."""
        self._takes_taped, self.plain_taped = True, _NOT_GRANTED

    def _plain_inputs(self, inputs: Sequence[Any]) -> Sequence[Any]:
        """A tape's floats keep the memory that they came from alive."""
        return self.inputs_struct.unpack(self.inputs_struct.pack(*inputs))

    def launch_adjoint(self, inputs: Sequence[Any], arrays: Sequence[Storage], *, from_start: bool = False) -> None:
        """Adds to the gradients. `inputs` end with the launch's seed, if any. See `run_adjoint` for the values."""
        context = this_thread.context
        with timing("backward", self):
            if context is None:
                (self._run_from_start if from_start else self._run_alone)(inputs, arrays)
                for storage in (*self.fields.values(), *arrays):
                    storage.leftover = True
            else:
                context.launch_adjoint(self, inputs, arrays)

    def run_adjoint(self, bound: Binding, inputs: Sequence[Any], arrays: Sequence[Storage]) -> None:
        """Memory must be as the launch left it or, if the launch has `overwritten` any, as it found it."""
        if self.accesses.overwritten(inputs):
            self._run_from_start(inputs, arrays, bound.variant.duals)
        else:
            bound.run(inputs, arrays)

    def _run_alone(self, inputs: Sequence[Any], arrays: Sequence[Storage]) -> None:
        self._standalone.run(inputs, arrays)

    def _run_from_start(
        self, inputs: Sequence[Any], arrays: Sequence[Storage], duals: frozenset[Buffer] | None = None
    ) -> None:
        bound, storages = Binding(self, Variant("forward", duals)), self.storages(arrays)
        block, scratch = bound.block(inputs, arrays)

        def state(buffer: Buffer) -> list[Any]:
            if buffer in storages:
                return [storages[buffer].channel(channel) for channel in (0, DUAL)[: 1 + (buffer in (duals or ()))]]
            return self.cell_state(scratch, buffer)

        executables = bound.executable, self.executable(Variant("adjoint", duals))
        states = [state(buffer) for buffer in self.build.interface.buffers]
        sweep = FromStart(executables, self.footprint(frozenset()).stages, block, inputs, states)
        sweep.run([storages[buffer].channel(GRAD) for buffer in self.sets_gradients if buffer in storages])

    def cell_state(self, scratch: Any, cell: Buffer) -> list[Any]:
        """Views of a scratch cell's value and tangent."""
        slots = self.backend.scratch_array(scratch)[self.layout.offset(cell) // SLOT :]
        return [slots[:1], slots[DUAL : DUAL + 1]]

    def overwrites(self, scalars: Sequence[Any]) -> bool:
        """Whether a launch may destroy values that its adjoint needs."""
        return bool(self.accesses.overwritten((*scalars, 0) if self.kernel.seed else scalars))

    def inputs(self, scalars: Sequence[Any]) -> Sequence[Any]:
        """The scalars, and a new seed if the kernel draws random numbers."""
        if self.kernel.seed is None:
            return scalars
        seed = this_thread.seed = settings.next_seed()
        return (*scalars, seed)

    def storages(self, arrays: Sequence[Storage]) -> dict[Buffer, Storage]:
        """The memory of each field and array in a launch."""
        return self.fields | dict(zip(self.arrays, arrays, strict=True))

    def note_seeds(self, arrays: Sequence[Storage]) -> None:
        """The gradients that a launch sets are no leftovers."""
        for buffer, storage in self.storages(arrays).items():
            if buffer in self.sets_gradients:
                storage.leftover, storage.dirty = False, None

    def footprint(self, followed: frozenset[Buffer] | None) -> Footprint:
        """For the adjoint that follows these buffers or, with None, for no adjoint."""
        if followed not in self._footprints:
            with timing("compile", self):
                self._footprints[followed] = self.build.footprint(followed)
        return self._footprints[followed]

    def results(self, scratch: Any) -> Sequence[Any]:
        slots = self.backend.scratch_bytes(scratch) if self._result_readers else b""
        return [unpack(slots, offset)[0] for unpack, offset in self._result_readers]

    def executable(self, variant: Variant) -> Executable:
        if variant not in self._executables:
            with timing("compile", self):
                self._executables[variant] = self.backend.executable(self.build, variant)
        return self._executables[variant]

    def buffers_with_duals(self) -> frozenset[Buffer]:
        """Under forward mode, all that can hold a derivative of either kind gets a tangent."""
        return frozenset(
            buffer
            for buffer in self.kernel.buffers
            if buffer.needs_grad or (buffer in self.fields and self.fields[buffer].channels[DUAL] is not None)
        )

    @property
    def cuda_pipeline(self) -> Pipeline:
        """Also for a kernel that was made on the CPU."""
        return Pipeline(self.kernel, settings.on_cuda(self.pipeline.options))

    @cached_property
    def arrays(self) -> list[Buffer]:
        return [buffer for buffer in self.kernel.buffers if buffer.role is Role.ARRAY]

    @cached_property
    def build(self) -> Build:
        return Build(self.pipeline)

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.build.interface)

    @cached_property
    def channels(self) -> dict[Buffer, set[int]]:
        """The channels of each field and array that the kernel or its adjoint may touch."""
        used = {buffer: {0, GRAD} if buffer.needs_grad else {0} for buffer in self.kernel.buffers}
        for stmt in self.kernel.walk():
            if stmt.op in ACCESSES:
                used[stmt.target.root].add(stmt.target.channel)
        return used

    @cached_property
    def touches_gradients(self) -> set[Buffer]:
        """The fields and arrays whose gradients the kernel itself reads or writes."""
        return {stmt.target.root for stmt in self.kernel.walk() if stmt.op in ACCESSES and stmt.target.channel == GRAD}

    @cached_property
    def sets_gradients(self) -> set[Buffer]:
        return {stmt.target.root for stmt in self.kernel.walk() if stmt.op in WRITES and stmt.target.channel == GRAD}

    @cached_property
    def writes(self) -> dict[Buffer, Span | None]:
        """The fields and arrays whose values the kernel may change, each with the first place that does."""
        writes = [stmt for stmt in self.kernel.walk() if stmt.op in WRITES and not stmt.target.channel]
        return {stmt.target: stmt.span for stmt in reversed(writes) if stmt.target.role is not Role.SCRATCH}

    @cached_property
    def prints(self) -> bool:
        return any(stmt.op == "print" for stmt in self.kernel.walk())

    @cached_property
    def detached(self) -> Program:
        return Program(detach_loads(self.kernel), self.fields, self.pipeline.options)

    @cached_property
    def curved(self) -> Program:
        """The program to run for second derivatives. It computes the same values."""
        kernel = add_curvature(self.kernel)
        if kernel is self.kernel:
            return self
        return Program(kernel, self.fields, self.pipeline.options)

    @cached_property
    def _standalone(self) -> Binding:
        return Binding(self, Variant("standalone"))

    @cached_property
    def accesses(self) -> Accesses:
        return Accesses(self.pipeline)

    @cached_property
    def reads(self) -> set[Buffer]:
        """Those whose old contents can matter to more than the same element."""
        return {stmt.target for stmt in self.kernel.walk() if is_read(stmt)}

    @cached_property
    def reads_gradients(self) -> bool:
        return any(buffer.channel for buffer in self.reads)

    @cached_property
    def is_differentiable(self) -> bool:
        return any(buffer.needs_grad and buffer.role is not Role.SCRATCH for buffer in self.kernel.buffers)

    @cached_property
    def _source(self) -> Source:
        source = log.source(self, ())
        if self._is_simple:
            self.quick = Quick(self._forward, source, self._forward.header)
        return source

    @cached_property
    def _forward(self) -> Binding:
        return Binding(self, Variant())

    @cached_property
    def _is_simple(self) -> bool:
        return not (self.layout.cells or self.kernel.seed or self.sets_gradients)

    @cached_property
    def inputs_struct(self) -> struct.Struct:
        return struct.Struct("=" + "".join(slot_format(value.dtype) for value in self.kernel.inputs))

    @cached_property
    def _result_readers(self) -> list[tuple[Callable[[Any, int], tuple[Any, ...]], int]]:
        return [
            (struct.Struct(slot_format(cell.dtype)).unpack_from, self.layout.offset(cell))
            for cell in self.kernel.results
        ]
