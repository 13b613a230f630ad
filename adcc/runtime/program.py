"""A kernel's IR bound to its fields, ready to launch."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

from adcc.adjoint.curvature import add_curvature
from adcc.adjoint.flows import detach_loads
from adcc.compiler.options import Options
from adcc.compiler.passes import Variant
from adcc.ir.nodes import DUAL, GRAD, Buffer, Kernel
from adcc.parse.captures import Captures
from adcc.parse.trace import Condition
from adcc.runtime.binding import NOT_GRANTED, Binding, PackedArrays, Quick, SameArrays
from adcc.runtime.code import Code
from adcc.runtime.config import settings
from adcc.runtime.from_start import FromStart
from adcc.runtime.log import Origin, Source, Writer, log
from adcc.runtime.monitors import monitors, timing
from adcc.runtime.reports import deferred, raise_failure
from adcc.runtime.storage import Storage
from adcc.runtime.threads import Interceptor, interposers, this_thread
from adcc.runtime.watchers import launching, onlookers, watchers


class Program(Code):
    """Passes each launch to this thread's context, or notes it in the log and runs it."""

    def __init__(self, kernel: Kernel, fields: Mapping[Buffer, Storage], options: Options | None = None) -> None:
        super().__init__(kernel, fields, options)
        self.quick = Quick()
        self.plain_taped: Writer = NOT_GRANTED  # the source on tapes, if its scalars are all that the log needs
        self._taped: Source | None = None
        self._takes_taped = False
        self.origin = Origin()
        self.for_tapes: dict[object, Any] = {}  # what one tape prepares for the next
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
        self._takes_taped, self.plain_taped = True, NOT_GRANTED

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

    def inputs(self, scalars: Sequence[Any]) -> Sequence[Any]:
        """The scalars, and a new seed if the kernel draws random numbers."""
        if self.kernel.seed is None:
            return scalars
        seed = this_thread.seed = settings.next_seed()
        return (*scalars, seed)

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
