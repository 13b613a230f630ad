"""The two things that a bridge can wrap, each as a function from arrays to arrays, which are NumPy's or a GPU's."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from adcc.ir.nodes import GRAD
from adcc.lang.arrays import refuse_pooled
from adcc.lang.container import Container, has_grad
from adcc.lang.dtypes import ArgumentError
from adcc.lang.kernel import Kernel
from adcc.lang.ndarrays import ndarray_over
from adcc.lang.trees import Slot, leaves, map_tree
from adcc.parse.source import bind_arguments
from adcc.parse.trace import error, suggest
from adcc.parse.values import describe
from adcc.runtime.memory import is_direct
from adcc.runtime.storage import Storage
from adcc.tape.context import Context
from adcc.tape.foreign import LatestCopies

Template = tuple[Any, ...]  # a call's arguments in order, with a Slot for each array


class Spec(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def are_floats(specs: Sequence[Spec]) -> list[bool]:
    return [spec.dtype.kind == "f" for spec in specs]


class Function:
    """`signature` says in words what the results are, and `field_specs` describes the input and output fields.

    `latest_copies` lets calls that start from the same contents of a field share one copy of them.
    """

    signature: str
    field_specs: Sequence[Spec] = ()
    parameter_names: Sequence[str] = ()

    def __init__(self, run: Callable[..., Any]) -> None:
        self.name: str = getattr(run, "__name__", "run")
        self.latest_copies = LatestCopies()

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """All the arguments, by position."""
        raise NotImplementedError

    def result_like(self, arguments: tuple[Any, ...]) -> Any:
        """Something that is nested as the result is."""
        raise NotImplementedError

    def results(self, template: Template, given: Sequence[Spec]) -> list[Spec]:
        """Refuses arguments that do not fit."""
        raise NotImplementedError

    def load(self, context: Context, template: Template, arrays: Sequence[np.ndarray]) -> list[Storage]:
        """Puts the arrays where kernels will find them."""
        raise NotImplementedError

    def outputs(self, template: Template, inputs: Sequence[Storage]) -> list[Storage]:
        raise NotImplementedError

    def run(self, template: Template, inputs: Sequence[Storage]) -> None:
        raise NotImplementedError


def make_function(run: Any, inputs: Any, outputs: Any) -> Function:
    if not callable(run):
        raise _refusal(f"`run` must be a function, but is {describe(run)}", "pass it without calling it")
    if outputs is None or not leaves(outputs):
        raise _refusal("`outputs` is missing", "list the fields to return, or name the arrays that a kernel writes")
    if not any(isinstance(output, str) for output in leaves(outputs)):
        return FieldFunction(run, _listed(() if inputs is None else inputs), _listed(outputs))
    if not isinstance(run, Kernel):
        raise _refusal("only a kernel's outputs can be given by name", "list the fields themselves")
    if inputs is not None:
        raise _refusal("a kernel's inputs are its arguments", "leave out `inputs`")
    return KernelFunction(run, leaves(outputs))


class FieldFunction(Function):
    """Copies arrays into fields, calls `run`, and copies fields out."""

    def __init__(self, run: Callable[[], object], inputs: tuple[Any, ...], outputs: tuple[Any, ...]) -> None:
        super().__init__(run)
        _refuse_parameters(run, self.name)
        self._run, self._inputs, self._outputs = run, inputs, outputs
        self._result_like = map_tree(lambda _: None, _only_or_all(outputs))
        for role, containers in (("input", inputs), ("output", outputs)):
            for number, container in enumerate(leaves(containers)):
                _check_container(container, f"{role} {number}")
        if len({container._storage for container in leaves(inputs)}) < len(leaves(inputs)):
            raise _refusal("a field appears twice in `inputs`", "list it once")
        self.field_specs = [_spec_of(container) for container in leaves([inputs, outputs])]
        self.signature = " ".join(str(_spec_of(container)) for container in leaves(outputs))

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        if kwargs:
            raise _refusal(f"`{self.name}` takes no keyword arguments", "pass the arrays in the order of `inputs`")
        return args

    def result_like(self, arguments: tuple[Any, ...]) -> Any:
        return self._result_like

    def results(self, template: Template, given: Sequence[Spec]) -> list[Spec]:
        if map_tree(lambda _: None, template) != map_tree(lambda _: None, self._inputs):
            expected, found = (_spell(tree) for tree in (self._inputs, template))
            raise _refusal(f"`{self.name}` takes {expected}, but was given {found}", "pass one for each of `inputs`")
        for number, (slot, container) in enumerate(zip(leaves(template), leaves(self._inputs), strict=True)):
            label, wanted = f"input {number} of `{self.name}`", _spec_of(container)
            if not isinstance(slot, Slot):
                raise _refusal(f"{label} is {describe(slot)}", f"pass the framework's own array, of {wanted}")
            if given[number].shape != wanted.shape:
                message = f"{label} has the shape {given[number].shape}, but its field has {wanted.shape}"
                raise _refusal(message, "reshape it; the axes of vector elements come last", "shape-mismatch")
            if given[number].dtype != wanted.dtype:
                message = f"{label} holds {given[number].dtype}, but its field holds {wanted.dtype}"
                raise _refusal(message, "convert it, or change the field's type", "type-mismatch")
        return [_spec_of(container) for container in leaves(self._outputs)]

    def load(self, context: Context, template: Template, arrays: Sequence[np.ndarray]) -> list[Storage]:
        storages = [context.use(container._storage) for container in leaves(self._inputs)]
        for storage, array in zip(storages, arrays, strict=True):
            storage.values[...] = array
        return storages

    def outputs(self, template: Template, inputs: Sequence[Storage]) -> list[Storage]:
        return [container._storage for container in leaves(self._outputs)]

    def run(self, template: Template, inputs: Sequence[Storage]) -> None:
        self._run()


class Lent(Storage):
    """An argument of a kernel. Only one pass and its tape use it, so nothing needs to restore it."""


def give_back(storages: Sequence[Storage]) -> None:
    """Steps still name those that were lent, but must not keep their memory."""
    for storage in storages:
        if isinstance(storage, Lent):
            storage.values, storage.channels = np.empty(0), [None] * len(storage.channels)


class KernelFunction(Function):
    """Launches a kernel on the arrays where they lie. Those that it writes are replaced by new ones."""

    def __init__(self, kernel: Kernel, outputs: Sequence[Any]) -> None:
        super().__init__(kernel)
        self._kernel = kernel
        self._names = self.parameter_names = [parameter.name for parameter in kernel._parameters]
        arrays = [parameter.name for parameter in kernel._parameters if parameter.kind in ("array", "tuple")]
        for name in outputs:
            if not isinstance(name, str) or name not in arrays:
                remedy = suggest(str(name), arrays, "name a parameter annotated `ti.types.ndarray()`")
                raise _refusal(f"`{self.name}` has no array parameter `{name}`", remedy)
        if len(set(outputs)) < len(outputs):
            raise _refusal("a name appears twice in `outputs`", "list it once")
        self._array_names = arrays
        self._written = [self._names.index(name) for name in outputs]
        self.signature = f"arguments {self._written}"
        empty = inspect.Parameter.empty
        self._defaults = {part.name: part.default for part in kernel._parameters if part.default is not empty}

    def bind(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        rest, named = self._names[len(args) :], {**self._defaults, **kwargs}
        if len(args) <= len(self._names) and all(name in rest for name in kwargs) and all(n in named for n in rest):
            return (*args, *[named[name] for name in rest])  # `torch.compile` can follow this far
        return tuple(bind_arguments(self.name, self._kernel._signature, args, kwargs, ArgumentError).values())

    def result_like(self, arguments: tuple[Any, ...]) -> Any:
        return _only_or_all([arguments[position] for position in self._written])

    def results(self, template: Template, given: Sequence[Spec]) -> list[Spec]:
        for position, (name, argument) in enumerate(zip(self._names, template, strict=True)):
            for leaf in leaves(argument):
                if isinstance(leaf, Slot) and name not in self._array_names:
                    remedy = "pass a Python value or, to differentiate by it, make it an array parameter"
                    raise _refusal(f"`{name}` is not an array parameter, but was given an array", remedy)
                if not isinstance(leaf, Slot) and position in self._written:
                    remedy = "pass the framework's own array, with the values that it starts from"
                    raise _refusal(f"the output `{name}` is {describe(leaf)}", remedy)
        return [given[slot.number] for slot in leaves(self.result_like(template))]

    def load(self, context: Context, template: Template, arrays: Sequence[np.ndarray]) -> list[Storage]:
        written, storages = leaves(self.result_like(template)), list[Storage]()
        for number, array in enumerate(arrays):
            is_usable = Slot(number) not in written and is_direct(array)
            storages.append(Lent(array if is_usable else array.copy()))
            if array.dtype.kind == "f":
                storages[-1].channel(GRAD)
        return storages

    def outputs(self, template: Template, inputs: Sequence[Storage]) -> list[Storage]:
        return [inputs[slot.number] for slot in leaves(self.result_like(template))]

    def run(self, template: Template, inputs: Sequence[Storage]) -> None:
        args = map_tree(lambda leaf: ndarray_over(inputs[leaf.number]) if isinstance(leaf, Slot) else leaf, template)
        compiled, arguments = self._kernel._prepare(args, {})
        if compiled.result is not None:
            raise _refusal(f"`{self.name}` returns a value", "write it to an array, and name that in `outputs`")
        for position in compiled.written:
            storage = arguments.arrays[position]
            if storage in inputs and storage not in self.outputs(template, inputs):
                name = compiled.arrays[position].name
                raise _refusal(f"`{self.name}` writes to `{name}`, which is not an output", "add it to `outputs`")
        compiled.program.launch(arguments.scalars, arguments.arrays)


def _refusal(message: str, remedy: str, code: str = "bad-arguments") -> Exception:
    return error(code, message, remedy, ArgumentError)


def _refuse_parameters(run: Callable[..., Any], name: str) -> None:
    try:
        (run._signature if isinstance(run, Kernel) else inspect.signature(run)).bind()
    except TypeError:
        raise _refusal(f"`{name}` needs arguments", f"pass `lambda: {name}(...)`") from None
    except ValueError:
        pass  # a built-in function need not have a signature


def _check_container(container: Any, label: str) -> None:
    if not isinstance(container, Container) or container._channel:
        what = "a derivative" if isinstance(container, Container) else describe(container)
        raise _refusal(f"{label} is {what}", "list fields and ndarrays; for a struct field, its members")
    refuse_pooled(container._storage, label)
    if container.dtype.is_float and not has_grad(container._storage):
        raise _refusal(f"{label} has no gradient", "make it with `needs_grad=True`", "no-gradient")


def _spec_of(container: Container) -> Spec:
    return Spec(container._storage.values.shape, container._storage.values.dtype)


def _listed(tree: Any) -> tuple[Any, ...]:
    return map_tree(lambda leaf: leaf, tree if isinstance(tree, (tuple, list)) else [tree])


def _only_or_all(items: Sequence[Any]) -> Any:
    return items[0] if len(items) == 1 else tuple(items)


def _spell(tree: Any) -> str:
    return f"({', '.join(map(_spell, tree))})" if isinstance(tree, tuple) else "array"
