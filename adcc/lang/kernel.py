"""`@ti.kernel` and the other decorators."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import operator
import struct
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from adcc.ir.diagnostics import AdccError, CompileError, Diagnostic
from adcc.ir.nodes import WRITES, Buffer, Role, Value
from adcc.ir.types import BOOL
from adcc.lang import registry
from adcc.lang.dtypes import ArgumentError, defaults
from adcc.lang.intrinsics import BUILTINS
from adcc.lang.matrix import make_matrix
from adcc.lang.parameters import ANNOTATION_HELP, Arguments, Inputs, Parameter, parameter
from adcc.lang.profiler import stopwatch
from adcc.parse.functions import Function, Translation, translate
from adcc.parse.memory import Memory
from adcc.parse.source import MISSING, Source, bind_arguments
from adcc.parse.trace import Dialect, Trace, active, error
from adcc.parse.values import map_leaves
from adcc.runtime.config import settings
from adcc.runtime.context import current
from adcc.runtime.memory import overlap
from adcc.runtime.program import Program, SameArrays
from adcc.runtime.storage import Storage

_MISFITS = (struct.error, TypeError, OverflowError)  # what packing the scalars can raise


class _Compiled:
    """A kernel compiled for one kind of arguments."""

    def __init__(self, translation: Translation, templates: list[Any]) -> None:
        kernel = translation.kernel
        fields = {buffer: key for key, buffer in translation.buffers.items() if isinstance(key, Storage)}
        self.program = Program(kernel, fields)
        self.result = translation.result
        self.arrays = [buffer for buffer in kernel.buffers if buffer.role is Role.ARRAY]
        stored = {stmt.buffer for stmt in kernel.walk() if stmt.op in WRITES} if self.arrays else ()
        self.written = [position for position, buffer in enumerate(self.arrays) if buffer in stored]
        self._templates = templates

    def returned(self, numbers: Sequence[Any]) -> Any:
        if isinstance(self.result, Buffer):
            return bool(numbers[0]) if self.result.dtype is BOOL else numbers[0]
        remaining = iter(numbers)
        return map_leaves(lambda cell: bool(next(remaining)) if cell.dtype is BOOL else next(remaining), self.result)

    def check_writes(self, arguments: Arguments) -> None:
        """Refuses to write to a foreign array that is read-only, or that partly overlaps another."""
        memory = [arguments.copies.get(k, storage.values) for k, storage in enumerate(arguments.arrays)]
        for position in self.written:
            name = self.arrays[position].name
            if not memory[position].flags.writeable:
                message = f"the kernel writes to `{name}`, but that array is read-only"
                raise error("bad-array", message, "pass a copy", ArgumentError)
            for other, buffer in zip(memory, self.arrays, strict=True):
                if buffer is not self.arrays[position] and overlap(memory[position], other):
                    message = f"the kernel writes to `{name}`, which partly overlaps `{buffer.name}`"
                    raise error("bad-array", message, "pass the very same array for both, or a copy", ArgumentError)


class _BoundKernels(dict["Kernel", "Kernel"]):
    """An object's own compilations of its methods, which a copy of the object must not inherit."""

    def __reduce__(self) -> Any:
        return _BoundKernels, ()


def _getter(positions: list[int]) -> Callable[[tuple[Any, ...]], tuple[Any, ...]]:
    if len(positions) > 1:
        return operator.itemgetter(*positions)
    return operator.itemgetter(slice(positions[0], positions[0] + 1) if positions else slice(0))


class Kernel:
    """A function that is compiled at its first call, and again for each new template or kind of array."""

    _noun = "kernel"
    __name__: str

    def __init__(self, source: Source, owner: Any = None) -> None:
        self._source = source
        self._owner = owner
        self._forget()
        functools.update_wrapper(self, source.function)
        registry.add_kernel(self)

    def _forget(self) -> None:
        self._plain: Program | None = None  # when every parameter is a scalar and nothing is returned
        self._shortcuts: dict[Hashable, _Compiled] = {}  # by the template arguments, when the rest are scalars
        self._array_shortcuts: dict[tuple[int, ...], tuple[_Compiled, list[Storage], tuple[int, ...], Any]] = {}
        self._compiled: dict[Hashable, _Compiled] = {}
        self._described: list[Parameter] | None = None

    def __repr__(self) -> str:
        return f"<kernel {self._source.function.__qualname__}>"

    def __get__(self, owner: Any, kind: type | None = None) -> Kernel:
        try:
            bound = owner._adcc_kernels[self]
            if bound._owner is owner:
                return bound
        except (AttributeError, KeyError):
            if owner is None:
                return self
        return self._bind(owner)

    def _bind(self, owner: Any) -> Kernel:
        if self._owner is not None:
            return self
        if not hasattr(owner, "__dict__"):
            raise error("bad-class", "an object with kernels needs a `__dict__`", "remove the class's `__slots__`")
        kernels = vars(owner).get("_adcc_kernels")
        if kernels is None or any(bound._owner is not owner for bound in kernels.values()):
            kernels = _BoundKernels()
            (type if isinstance(owner, type) else object).__setattr__(owner, "_adcc_kernels", kernels)
        return kernels.setdefault(self, Kernel(self._source, owner))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        program = self._plain
        if program is not None and not kwargs:
            try:
                program.launch(args)
                return None
            except _MISFITS:
                pass
        elif self._shortcuts and not kwargs and len(args) == self._arity:
            try:
                compiled = self._shortcuts.get(self._templates_of(args))
                if compiled is not None:
                    numbers = compiled.program.launch(self._scalars_of(args))
                    return None if compiled.result is None else compiled.returned(numbers)
            except _MISFITS:
                pass
        elif self._array_shortcuts and not kwargs and len(args) == self._arity:
            try:
                known = self._array_shortcuts.get(tuple(map(id, self._templates_of(args))))
                if known is not None:
                    compiled, arrays, extents, _ = known
                    numbers = compiled.program.launch(self._scalars_of(args) + extents, arrays)
                    return None if compiled.result is None else compiled.returned(numbers)
            except _MISFITS:
                pass
        compiled, arguments = self._prepare(args, kwargs)
        launch = stopwatch.timed(self.__name__, compiled.program) if stopwatch.is_on else compiled.program.launch
        numbers = launch(arguments.scalars, arguments.arrays)
        for position, original in arguments.copies.items():
            if position in compiled.written:
                if context := current():
                    context.use(Storage(original, foreign=True))  # so that a trial run can undo this
                original[...] = arguments.arrays[position].values
        return None if compiled.result is None else compiled.returned(numbers)

    def grad(self, /, *args: Any, **kwargs: Any) -> None:
        """Runs the kernel's adjoint: adds to the inputs' gradients, from the outputs'."""
        program, scalars, arrays = self._specialise(*args, **kwargs)
        program.launch_adjoint(scalars, arrays)

    def _specialise(self, /, *args: Any, **kwargs: Any) -> tuple[Program, list[Any], list[Storage]]:
        """Compiles for these arguments, and gives what to launch."""
        compiled, arguments = self._prepare(args, kwargs)
        return compiled.program, arguments.scalars, arguments.arrays

    @functools.cached_property
    def _signature(self) -> inspect.Signature:
        """Without the parameter for the owner, if there is one."""
        signature = inspect.signature(self._source.function)
        if self._owner is not None and not signature.parameters:
            raise self._bad_definition(f"the method `{self.__name__}` has no `self`", "add it, or use `@staticmethod`")
        return signature.replace(parameters=list(signature.parameters.values())[self._owner is not None :])

    @property
    def _parameters(self) -> list[Parameter]:
        if self._described is None:
            self._described = [self._describe(*pair) for pair in enumerate(self._signature.parameters.values())]
        return self._described

    def _describe(self, position: int, declared: inspect.Parameter) -> Parameter:
        name, annotation = declared.name, self._source.annotation(declared.name)
        if declared.kind in (declared.VAR_POSITIONAL, declared.VAR_KEYWORD):
            raise self._bad_definition(f"a kernel cannot take `{declared}`", "take one parameter annotated `tuple`")
        if annotation is MISSING and not (position == 0 and self._owner is None and self._is_method(name)):
            raise self._bad_definition(f"the kernel parameter `{name}` needs an annotation", ANNOTATION_HELP)
        try:
            described = parameter(name, None if annotation is MISSING else annotation)
        except AdccError as failure:
            raise CompileError(dataclasses.replace(failure.diagnostic, span=self._source.definition)) from None
        described.default = declared.default
        return described

    def _is_method(self, first: str) -> bool:
        *outer, _ = self._source.function.__qualname__.split(".")
        return first == "self" or (bool(outer) and outer[-1] != "<locals>")

    def _bad_definition(self, message: str, remedy: str) -> CompileError:
        return CompileError(Diagnostic("bad-annotation", message, self._source.definition, remedy))

    def _prepare(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[_Compiled, Arguments]:
        if active.trace:
            raise error("kernel-in-kernel", "a kernel cannot call a kernel", "make the callee a `@ti.func`")
        parameters, arguments = self._described or self._parameters, Arguments()
        if kwargs or len(args) != len(parameters):
            args = list(bind_arguments(self.__name__, self._signature, args, kwargs, ArgumentError).values())
        key = tuple([part.collect(args[k], arguments) for k, part in enumerate(parameters)])
        compiled = self._compiled.get(key)
        if compiled is None:
            compiled = self._compiled[key] = self._compile(args, key)
            if not stopwatch.is_on:  # a shortcut would bypass it
                self._add_shortcut(args, compiled)
            for observer in registry.compile_observers:
                observer(self, args, compiled.program)
        if arguments.has_foreign:
            compiled.check_writes(arguments)
        elif arguments.arrays and not stopwatch.is_on:
            self._add_array_shortcut(tuple(args), compiled, arguments)
        arguments.scalars += arguments.extents
        return compiled, arguments

    def _compile(self, args: Sequence[Any], key: tuple[Any, ...]) -> _Compiled:
        templates: list[Any] = []

        def bind(trace: Trace, params: list[Value]) -> dict[str, Any]:
            inputs, names = Inputs(trace, self._source.visible()), {}
            if self._owner is not None:
                names[self._source.function.__code__.co_varnames[0]] = self._owner
            for part, arg, part_key in zip(self._parameters, args, key, strict=True):
                names[part.name] = part.stand_in(arg, part_key, inputs)
            params += itertools.chain(inputs.scalars, inputs.extents)
            for buffer in inputs.arrays:
                if buffer.needs_grad and buffer not in inputs.differentiated:
                    trace.builder.stop_gradient(buffer)  # stores must still hide what they overwrite
            templates.extend(inputs.templates)
            return names

        dialect = Dialect(defaults.fp, defaults.ip, settings.options.bounds, make_matrix, BUILTINS)
        return _Compiled(translate(self._source, dialect, bind), templates)

    def _add_shortcut(self, args: Sequence[Any], compiled: _Compiled) -> None:
        """Lets later calls skip the checks, where the runtime's packing of the scalars makes them all."""
        scalars = [k for k, part in enumerate(self._parameters) if part.kind == "scalar"]
        templates = [k for k, part in enumerate(self._parameters) if part.kind == "template"]
        if len(scalars) == len(args) and compiled.result is None:
            self._plain = compiled.program
        elif len(scalars) + len(templates) == len(args) and all(_has_identity(args[k]) for k in templates):
            self._arity, self._scalars_of, self._templates_of = len(args), _getter(scalars), _getter(templates)
            self._shortcuts[self._templates_of(tuple(args))] = compiled

    def _add_array_shortcut(self, args: tuple[Any, ...], compiled: _Compiled, arguments: Arguments) -> None:
        """The same for ndarrays, which never change their memory. An entry dies with any of its arguments."""
        scalars = [k for k, part in enumerate(self._parameters) if part.kind == "scalar"]
        others = [k for k in range(len(args)) if k not in scalars]
        if all(isinstance(args[k], Memory) for k in others):
            shortcuts, key = self._array_shortcuts, tuple([id(args[k]) for k in others])
            watchers = [weakref.ref(args[k], lambda _: shortcuts.pop(key, None)) for k in others]
            self._arity, self._scalars_of, self._templates_of = len(args), _getter(scalars), _getter(others)
            shortcuts[key] = compiled, SameArrays(arguments.arrays), tuple(arguments.extents), watchers


def _has_identity(value: Any) -> bool:
    """Whether the value is equal to nothing but itself. As keys, 1, 1.0 and True would be one."""
    return type(value).__eq__ is object.__eq__ and type(value).__hash__ is object.__hash__


def kernel(fn: Callable[..., Any]) -> Kernel:
    """Compiles the function. Its outermost loops run in parallel, and its parameters need annotations."""
    return Kernel(Source(fn))


def func(fn: Callable[..., Any]) -> Function:
    """A function for kernels to call. Arguments are copied, except those annotated `ti.template()`."""
    return Function(fn)


def pyfunc(fn: Callable[..., Any]) -> Function:
    """A function that both kernels and Python can call."""
    return Function(fn, in_python=True)


def real_func(fn: Callable[..., Any]) -> Function:
    """A `func` whose loops are all serial."""
    return Function(fn, serial=True)


def data_oriented(cls: Any) -> Any:
    """Marks a class whose methods are kernels. Each object gets its own compilation of them."""
    return cls
