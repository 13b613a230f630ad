"""Lets a launch skip the checks of its arguments when it differs from an earlier one only in its numbers."""

import weakref
from collections.abc import Callable, Hashable, Sequence
from ctypes import addressof, c_char
from typing import Any

from numpy import ndarray

from adcc.lang.compiled import Compiled
from adcc.lang.express import Express, Install
from adcc.lang.parameters import Arguments, CompoundParameter, Parameter, ScalarParameter
from adcc.lang.registry import argument_observers
from adcc.parse.memory import Memory
from adcc.runtime.binding import PackedArrays, SameArrays, fail
from adcc.runtime.log import places_of
from adcc.runtime.monitors import monitors
from adcc.runtime.native import address, keep_watching_interrupts
from adcc.runtime.reports import deferred
from adcc.runtime.threads import interposers, this_thread
from adcc.runtime.watchers import onlookers

_MOST_PLACES = 256  # a caller may pass new memory every time
_first_byte: Callable[[Any], c_char] = c_char.from_buffer

# With the arrays (foreign ones packed for each compilation), their extents, and weak references.
_Shortcut = tuple[Sequence[Compiled], Any, tuple[int, ...], list[Any]]

# Written out for each signature, since loops over the arguments would double the time of a launch. Functions
# are put in variables first, since calling an attribute that is no method takes Python's slow path.
_LAUNCH = """
def launch(*args, **kwargs):
    if kwargs or len(args) != {arity}:
        return checked(*args, **kwargs)
    ({arguments}) = args
{conversions}
    first = {first}
    if first is not None:
        guard, program, _ = first
        if guard() is not None:
            if not (onlookers or monitors or interposers) and (source := (quick := program.quick).source).left > 0:
                source.left -= 1
                extend, call = source.extend, quick.call
                extend((source, ({scalars})))
                status = call(block := {block})
                if status or deferred:
                    fail(status, block)
                return None
    known = by_id.get(({ids}))
    if known is None:
        if by_place and this_thread.context is None and not (monitors or onlookers or interposers):
            try:
                known = by_place.get(({places}))
            except (TypeError, ValueError):
                pass
        if known is None:
            return checked(*args)
    compilations, arrays, extents, _ = known
    scalars = ({scalars}) + extents if extents else ({scalars})
    for compiled in compilations:
        guard = compiled.guard
        captured = guard()
        if captured is not None:
            if compiled.may_run_long:
                keep_watching_interrupts()
            program, inputs = compiled.program, scalars + captured if captured else scalars
            if type(arrays) is not dict:
                quick = (arrays or program).quick
                source, entry = quick.source, inputs
                if not (
                    source.left > 0
                    and quick.program is program
                    and this_thread.context is None
                    and not (monitors or onlookers or interposers)
                ):
                    numbers = program.launch(inputs, arrays)
                    if (context := this_thread.context) is not None:
                        express.consider(context, compiled, compilations, args)
                    return None if compiled.result is None else compiled.returned(numbers)
            elif (packed := arrays.get(compiled)) is None:
                break
            else:
                quick = packed.quick
                source = quick.source
                if not (source.left > 0 and source.is_quick):
                    numbers = program.launch_packed(inputs, packed, args)
                    return None if compiled.result is None else compiled.returned(numbers)
                contents = ()
                for position, step in packed.sampled:
                    array = args[position]
                    contents += ((array if step == 1 else array.ravel()[::step]).tobytes() if step else None,)
                entry = inputs, packed.places, contents
            source.left -= 1
            extend, pack, call = source.extend, quick.pack, quick.call
            extend((source, entry))
            block = pack(quick.header, *inputs) if captured or extents else pack(quick.header, {scalars})
            status = call(block)
            if status or deferred:
                fail(status, block)
            return None
    return checked(*args)
"""
_PLACE = "(addressof(first_byte({0})), {0}.shape, {0}.dtype) if type({0}) is ndarray else id({0}), "


class Shortcuts:
    """Templates and ndarrays are known by their ids, and NumPy arrays by where they lie.

    `launch` takes the kernel's arguments. If it knows no shortcut for them, it hands them to `checked`.
    With no arrays, the `first` compilation is tried before all else.
    """

    def __init__(
        self, parameters: Sequence[Parameter], checked: Callable[..., Any], first: Compiled, install: Install
    ) -> None:
        numeric = {
            k: part for k, part in enumerate(parameters) if isinstance(part, (ScalarParameter, CompoundParameter))
        }
        scalars = "".join(f"{'*' * (part.kind == 'compound')}a{k}, " for k, part in numeric.items())
        self._others = {k: part.kind for k, part in enumerate(parameters) if k not in numeric}
        self._arity = len(parameters)
        self._by_id: dict[Hashable, _Shortcut] = {}
        self._by_place: dict[Hashable, _Shortcut] = {}
        self._plain: dict[Hashable, Any] = {}
        ids = ", ".join(f"id(a{k})" for k in self._others)
        takes_arrays = "array" in self._others.values()
        source = _LAUNCH.format(
            first="None" if takes_arrays else f"plain.get(({ids}))" if ids else "only",
            arity=self._arity,
            block=f"(pack := quick.pack)(quick.header, {scalars})" if scalars else "quick.header",
            arguments="".join(f"a{k}, " for k in range(self._arity)),
            ids="".join(f"id(a{k}), " for k in self._others),
            places="".join(_PLACE.format(f"a{k}") for k in self._others),
            conversions="".join(_conversion(f"a{k}", part) for k, part in numeric.items()),
            scalars=scalars,
        )
        names: dict[str, Any] = {f"convert_a{k}": part.convert for k, part in numeric.items()}
        names |= {"by_id": self._by_id, "by_place": self._by_place, "this_thread": this_thread}
        names |= {"deferred": deferred, "fail": fail, "argument_observers": argument_observers}
        names |= {"monitors": monitors, "onlookers": onlookers, "interposers": interposers}
        names |= {"addressof": addressof, "first_byte": _first_byte, "ndarray": ndarray}
        names |= {"checked": checked, "keep_watching_interrupts": keep_watching_interrupts}
        names |= {"plain": self._plain, "only": _if_plain(first)}
        names["__name__"] = __name__  # so that messages pass over it to the caller
        exec(source, names)
        self._express = names["express"] = Express(parameters, names.pop("launch"), install)

    @property
    def launch(self) -> Callable[..., Any]:
        return self._express.launch

    def add(
        self, args: tuple[Any, ...], compilations: Sequence[Compiled], used: Compiled, arguments: Arguments
    ) -> None:
        """`compilations` is the kernel's own list for these arguments, which grows."""
        if arguments.tensors or len(args) != self._arity or (arguments.has_foreign and this_thread.context is not None):
            return
        others, kinds, extents = tuple([args[k] for k in self._others]), self._others.values(), tuple(arguments.extents)
        if not all(map(_stays_the_same, kinds, others)):
            return
        has_copies = any(array.original is not None for array in arguments.arrays)
        arrays: Any
        if not arguments.has_foreign:
            table, key, arrays = self._by_id, tuple(map(id, others)), SameArrays(arguments.arrays)
            if "array" not in kinds:
                self._plain.setdefault(key[0] if len(key) == 1 else key, _if_plain(compilations[0]))
        elif has_copies or compilations[0].program.backend.on_device or (key := _places(others)) is None:
            return
        else:
            table, lent = self._by_place, [array.addresses[0] for array in arguments.arrays if array.foreign]
            given = {(address(a), a.shape, a.dtype): k for k, a in enumerate(args) if type(a) is ndarray}
            positions = [given[place] for place in places_of(arguments.arrays) if place in given]
            if len(positions) != len(lent):
                return
            earlier = table[key][1] if key in table else {}
            arrays = {compiled: packed for compiled, packed in earlier.items() if compiled in compilations}
            arrays[used] = PackedArrays.of(used.program, arguments.arrays, positions)
            if len(table) >= _MOST_PLACES:
                table.clear()
        # An id may be reused once its owner is gone.
        mortal = [other for other, kind in zip(others, kinds, strict=True) if _may_die(kind, other)]
        watchers = [weakref.ref(other, lambda _: table.pop(key, None)) for other in mortal]
        table[key] = compilations, arrays or (), extents, watchers


def _conversion(variable: str, part: ScalarParameter | CompoundParameter) -> str:
    converting = f"{variable} = convert_{variable}({variable})\n"
    if isinstance(part, ScalarParameter):
        return f"    if {part.needs_converting(variable)}: {converting}"
    return f"    if argument_observers: return checked(*args)\n    {converting}"


def _if_plain(compiled: Compiled) -> tuple[Any, ...] | None:
    """With the compilation itself, which keeps its templates alive."""
    is_plain = not (compiled.captured or compiled.may_run_long) and compiled.result is None
    return (compiled.guard, compiled.program, compiled) if is_plain else None


def _places(others: tuple[Any, ...]) -> Any:
    """None if a NumPy array is empty, read-only or not contiguous."""
    try:
        return tuple([(addressof(_first_byte(a)), a.shape, a.dtype) if type(a) is ndarray else id(a) for a in others])
    except (TypeError, ValueError):
        return None


def _stays_the_same(kind: str, value: Any) -> bool:
    if kind == "array":
        return type(value) is ndarray or isinstance(value, Memory)
    if value is None or (type(value) in (bool, int) and -5 <= value <= 256):  # there is one of each, for ever
        return kind == "template"
    # Only a template that is equal to nothing but itself is the very one that its compilation keeps alive.
    return kind == "template" and type(value).__eq__ is object.__eq__ and type(value).__hash__ is object.__hash__


def _may_die(kind: str, value: Any) -> bool:
    return kind == "array" and type(value) is not ndarray
