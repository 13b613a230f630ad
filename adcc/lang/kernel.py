"""`@ti.kernel` and the other decorators."""

from __future__ import annotations

import dataclasses
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TYPE_CHECKING, Any

from adcc.chains.calls import reverse
from adcc.ir.diagnostics import AdccError, CompileError, Diagnostic
from adcc.ir.nodes import GRAD, Buffer, Value
from adcc.ir.types import DType
from adcc.lang import registry
from adcc.lang.compiled import Compiled
from adcc.lang.container import compiled_in
from adcc.lang.dtypes import ArgumentError, defaults
from adcc.lang.intrinsics import BUILTINS
from adcc.lang.matrix import make_matrix
from adcc.lang.parameters import ANNOTATION_HELP, Arguments, Inputs, Parameter, parameter
from adcc.lang.profiler import stopwatch
from adcc.lang.shortcuts import Shortcuts
from adcc.lang.sparse.lowering import lower_translation
from adcc.lang.trees import leaves
from adcc.parse.captures import History
from adcc.parse.functions import Function, translate
from adcc.parse.source import MISSING, Source, bind_arguments
from adcc.parse.trace import Dialect, Trace, active, error
from adcc.runtime.config import settings
from adcc.runtime.log import Origin
from adcc.runtime.native import keep_watching_interrupts
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.context import current

_MOST_COMPILATIONS = 32  # for one kind of arguments


class _BoundKernels(dict["Kernel", "Kernel"]):
    """An object's own compilations of its methods, which a copy of the object must not inherit."""

    def __reduce__(self) -> Any:
        return _BoundKernels, ()


class Kernel:
    """A function that is compiled at its first call, and again for each new template or kind of array.

    A launch takes the earliest compilation whose captured values hold, so equal values always run the same code.
    """

    __slots__ = ("__dict__", "__weakref__", "_launch")

    _noun = "kernel"
    __name__: str

    def __init__(self, source: Source, owner: Any = None, *, is_listed: bool = True) -> None:
        self._source = source
        self._owner = owner
        self._identity = object()
        self._forget()
        functools.update_wrapper(self, source.function)
        if is_listed:
            registry.add_kernel(self)

    def _forget(self) -> None:
        for compiled in itertools.chain.from_iterable(vars(self).get("_compiled", {}).values()):
            compiled.program.origin.is_stale = True
        self._launch: Callable[..., Any] = self._checked_launch
        self._shortcuts: Shortcuts | None = None
        self._compiled: dict[Hashable, list[Compiled]] = {}
        self._history = History()
        self._described: list[Parameter] | None = None

    def _uses(self, storages: Collection[Storage]) -> bool:
        programs = (compiled.program for compilations in self._compiled.values() for compiled in compilations)
        return any(storage in storages for program in programs for storage in program.fields.values())

    def __repr__(self) -> str:
        return f"<kernel {self._source.function.__qualname__}>"

    def __reduce__(self) -> Any:
        """By its name, like a function or a method."""
        return self._source.function.__qualname__ if self._owner is None else (getattr, (self._owner, self.__name__))

    @property
    def _primal(self) -> Kernel:
        """Libraries reach for Taichi's two kernels."""
        return self

    @property
    def _adjoint(self) -> Kernel:
        adjoint = Kernel(self._source, self._owner, is_listed=False)
        adjoint._launch = self.grad
        return adjoint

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

    if TYPE_CHECKING:

        def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...

    def _install(self) -> None:
        if self._shortcuts:
            self._launch = self._shortcuts.launch

    def _checked_launch(self, /, *args: Any, **kwargs: Any) -> Any:
        compiled, arguments = self._prepare(args, kwargs, shortcut=not stopwatch.is_on)  # which would bypass it
        self._before_launch(compiled, arguments, is_adjoint=False)
        launch = stopwatch.timed(self.__name__, compiled.program) if stopwatch.is_on else compiled.program.launch
        numbers = launch(arguments.scalars, arguments.arrays)
        for copy in (arguments.arrays[position] for position in compiled.written):
            if copy.original is not None:
                if context := current():
                    context.use(Storage(copy.original, foreign=True))  # so that a trial run can undo this
                copy.original[...] = copy.values
        return None if compiled.result is None else compiled.returned(numbers)

    def grad(self, /, *args: Any, **kwargs: Any) -> None:
        """Runs the kernel's adjoint: adds to the inputs' gradients, from the outputs'."""
        compiled, arguments = self._prepare(args, kwargs)
        self._before_launch(compiled, arguments, is_adjoint=True)
        reverse(compiled.program, arguments.scalars, arguments.arrays)

    def _before_launch(self, compiled: Compiled, arguments: Arguments, *, is_adjoint: bool) -> None:
        if compiled.may_run_long:
            keep_watching_interrupts()
        if arguments.gradients:
            compiled.note_seeds(arguments)
        if arguments.tensors:
            compiled.tell_tensors(arguments, is_adjoint=is_adjoint)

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

    def _prepare(
        self, given: tuple[Any, ...], kwargs: dict[str, Any], *, shortcut: bool = False
    ) -> tuple[Compiled, Arguments]:
        if active.trace:
            raise error("kernel-in-kernel", "a kernel cannot call a kernel", "make the callee a `@ti.func`")
        parameters, arguments = self._described or self._parameters, Arguments()
        args: Sequence[Any] = given
        if kwargs or len(args) != len(parameters):
            args = list(bind_arguments(self.__name__, self._signature, args, kwargs, ArgumentError).values())
        key = tuple([part.collect(args[k], arguments) for k, part in enumerate(parameters)])
        compilations = self._compiled.get(key, [])
        captured: Sequence[Any] | None
        for compiled in compilations:
            if (captured := compiled.guard()) is not None:
                break
        else:
            compiled = self._compile(args, key)
            captured, compilations = compiled.captured, self._compiled.setdefault(key, compilations)
            explicit = len(arguments.scalars) + len(arguments.extents)
            compiled.program.origin = Origin((self._identity, _without_objects(key)), explicit)
            for evicted in compilations[: 1 - _MOST_COMPILATIONS]:
                evicted.program.origin.is_evicted = True
            compilations[:] = [*compilations[1 - _MOST_COMPILATIONS :], compiled]
            self._forget_with([leaf() for leaf in leaves(key) if type(leaf) is weakref.ref], key)
            for observer in registry.compile_observers:
                observer(self, args, compiled.program)
        for observe in registry.argument_observers:
            observe(self, args)
        if arguments.arrays:
            compiled.refuse_aliases(arguments)
        if arguments.has_foreign:
            compiled.check_writes(arguments)
        if shortcut:
            self._shortcuts = self._shortcuts or Shortcuts(
                parameters, self._checked_launch, compilations[0], self._install
            )
            self._install()
            self._shortcuts.add(given, compilations, compiled, arguments)
        arguments.scalars += (*arguments.extents, *captured)
        return compiled, arguments

    def _forget_with(self, fields: Sequence[Any], key: Hashable) -> None:
        """A compilation holds its fields' memory, so it goes when one that was an argument does."""

        def forget(alive: weakref.ref[Kernel] = weakref.ref(self)) -> None:  # noqa: B008
            if (kernel := alive()) is not None and key in kernel._compiled:
                del kernel._compiled[key]
                kernel._launch, kernel._shortcuts = kernel._checked_launch, None

        for field in fields:
            weakref.finalize(field, forget).atexit = False

    def _compile(self, args: Sequence[Any], key: tuple[Any, ...]) -> Compiled:
        templates: list[Any] = []
        differentiated: set[Buffer] = set()

        def bind(trace: Trace, params: list[Value]) -> dict[str, Any]:
            inputs, names = Inputs(trace, self._source.visible()), {}
            if self._owner is not None:
                names[self._source.function.__code__.co_varnames[0]] = self._owner
            for part, arg, part_key in zip(self._parameters, args, key, strict=True):
                names[part.name] = part.stand_in(arg, part_key, inputs)
            params += itertools.chain(inputs.scalars, inputs.extents)
            differentiated.update(inputs.differentiated)
            templates.extend(inputs.templates)
            return names

        dialect = Dialect(defaults.fp, defaults.ip, settings.options.bounds, make_matrix, BUILTINS, _own_memory)
        translation = lower_translation(translate(self._source, dialect, bind, self._history))
        return Compiled(translation, templates, differentiated)


if not TYPE_CHECKING:  # a method would only pass the arguments on, which would take a fifth of a small launch's time
    Kernel.__call__ = Kernel._launch


def _own_memory(trace: Trace, dtype: DType, shape: Sequence[int]) -> Buffer:
    storage = Storage.allocate(dtype, shape)
    storage.name, storage.is_bookkeeping = "stack", True
    if dtype.is_float:
        storage.channel(GRAD)
    return compiled_in(trace.buffers, storage)


def _without_objects(key: Any) -> Hashable:
    """An equivalent of a compilation's key that keeps no template alive."""
    if isinstance(key, tuple):
        return tuple(map(_without_objects, key))
    if isinstance(key, Parameter):
        return key.name
    if type(key) is weakref.ref:
        return id(key())
    return id(key) if type(key).__eq__ is object.__eq__ else key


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
