"""The native entry of a kernel that a tape launches often. It does for such a launch all that Python would.

A `Route` is for one kernel on one tape, with the same templates and arrays. A call that fits none goes on to Python
with nothing changed. All of this is native: see `native/words.py`. `routes.py` makes the records.
"""

from __future__ import annotations

from ctypes import Structure
from signal import SIGINT
from time import CLOCK_MONOTONIC

from adcc.runtime.log import Writer
from adcc.runtime.native import cpython as py
from adcc.runtime.native.cpython import CONTENTS, ITEMS, drop, keep, length
from adcc.runtime.native.signals import NANOSECONDS_BETWEEN_LOOKS
from adcc.runtime.native.words import Foreign, Object, Word, inline, memcpy, narrowed, native, record, stack, widened
from adcc.tape.sweep import Gauge, Ledger, Plan, sweep

# What an argument, or a captured value that is a parameter, must be.
SAME, INTEGER, DOUBLE, SINGLE = range(4)
RULE = 4  # words: the kind; and the object, or an integer's least and greatest values and the mask of its bits

# How a witness gets a value, from a holder and a key. The value must be the very object that follows those.
ENTRY, CELL, ATTRIBUTE, ITEM = range(4)

TAIL = 3  # words at the end of a block: where its commands start and stop, and the number of its route

_read_clock = Foreign("clock_gettime", "i32")
_LEFT, _EXTEND = py.slot_offset(Writer, "left"), py.slot_offset(Writer, "extend")


@record
class Entrance(Structure):
    """One kernel's `routes`, and what `otherwise` takes its launches. The rest are the same for all."""

    routes: Object
    otherwise: Object
    monitors: Object
    watchers: Object
    entries: Object
    discard: Object
    int: Object
    float: Object
    none: Object
    watch_interrupts: Object
    on_interrupt: Word
    next_look: Word


@record
class Route(Structure):
    """`rules` has one for each of the `arity` arguments, and then for each of the `late` values that `guard` gives.

    While the `witnesses` hold, the guard would pass, and need not be called. The `earlier` guards must fail. `inputs`
    is a tuple of the launch's, with the arrays' extents in place; it is None if the arguments are just those.
    """

    thread: Word
    is_shut: Word
    arity: Word
    late: Word
    rules: Word
    witnesses: Word
    witnessed: Word
    guard: Object
    earlier: Object
    inputs: Object
    block: Object
    first_input: Word
    last_input: Word
    scratch: Word
    source: Object
    may_run_long: Word
    journal: Object
    plan: Word
    finish: Object


@inline
def _may_fit(route: Route, args: Object) -> Word:
    if length(args) != route.arity:
        return False
    for k in range(route.arity):
        rule = route.rules + 8 * RULE * k
        if rule[0] == SAME and rule[1] != (args + ITEMS)[k]:
            return False
    return True


@inline
def _is_witnessed(route: Route) -> Word:
    for k in range(route.witnessed):
        witness = route.witnesses + 32 * k
        kind, holder, key = witness[0], witness[1], witness[2]
        if kind == ENTRY:
            found = py.dict_item(holder, key)
        elif kind == CELL:
            found = py.cell_contents(holder)
        else:
            found = py.attribute(holder, key) if kind == ATTRIBUTE else py.subscript(holder, key)
            if not found:
                py.clear_error()  # the guard meets it again
            drop(found)
        if found != witness[3]:
            return False
    return route.witnesses


@native
def _captured(entrance: Entrance, route: Route) -> Object:
    """What the route's guard gives, if that is the first to pass, or else None. 0 after an exception."""
    for k in range(length(route.earlier)):
        captured = py.call_with((route.earlier + ITEMS)[k], 0, 0, 0)
        drop(captured)
        if not captured:
            return 0
        if captured != entrance.none:
            keep(entrance.none)
            return entrance.none
    return py.call_with(route.guard, 0, 0, 0)


@native
def _pack(entrance: Entrance, rules: Word, values: Object, slots: Word) -> Word:
    """Returns whether each of a tuple's scalars is a plain number that its rule allows."""
    overflow = stack(1)
    for k in range(length(values)):
        rule, value = rules + 8 * RULE * k, (values + ITEMS)[k]
        if rule[0] == SAME:
            continue
        if py.type_of(value) != (entrance.int if rule[0] == INTEGER else entrance.float):
            return False
        if rule[0] == INTEGER:
            overflow[0] = 0
            number = py.int_value(value, overflow)
            if (number == -1 and overflow[0]) or number < rule[1] or number > rule[2]:
                return False
            slots[0] = number & rule[3]
        else:
            slots[0] = narrowed(py.float_bits(value)) if rule[0] == SINGLE else py.float_bits(value)
        slots += 8
    return True


@native
def _inputs(route: Route, args: Object, captured: Object, slots: Word) -> Object:
    """As the kernel will see them."""
    count = length(route.inputs)
    inputs, position = py.new_tuple(count), 0
    if not inputs:
        return 0
    for k in range(route.arity):
        kind, value = route.rules[RULE * k], (args + ITEMS)[k]
        if kind == SINGLE:
            value = py.new_float(widened(slots[position]))
        elif kind == SAME:
            continue
        else:
            keep(value)
        py.set_item(inputs, position, value)
        position += 1
    for k in range(position, count):
        is_late = k >= count - route.late
        value = (captured + ITEMS)[k - count + route.late] if is_late else (route.inputs + ITEMS)[k]
        keep(value)
        py.set_item(inputs, k, value)
    return inputs


@inline
def _log(entrance: Entrance, source: Object, left: Word, inputs: Object) -> None:
    """As `runtime/log.py` wants it. The inputs are plain numbers, so the collector need not look at them."""
    old, fewer = (source + _LEFT)[0], py.new_int(left - 1)
    if fewer:
        (source + _LEFT)[0] = fewer
        drop(old)
        if (source + _EXTEND)[0] != entrance.discard and not py.append(entrance.entries, source):
            py.append(entrance.entries, inputs)
            py.untrack(inputs)


@inline
def _block(entrance: Entrance, route: Route, args: Object, captured: Object) -> Object:
    """The block of arguments, once the launch is in the log. 0 if Python must take the launch, or has an exception."""
    left = py.int_value((route.source + _LEFT)[0], stack(1))
    block = py.new_bytes(0, length(route.block)) if left > 0 else 0
    if not block:
        return 0
    words = memcpy(block + CONTENTS, route.block + CONTENTS, length(route.block))
    slots, late_rules = words + route.first_input, route.rules + 8 * RULE * route.arity
    if not _pack(entrance, route.rules, args, slots) or (
        route.late and not _pack(entrance, late_rules, captured, words + route.last_input - 8 * route.late)
    ):
        drop(block)
        return 0
    if route.scratch:
        slots[-1] = words + route.scratch
    if route.inputs == entrance.none:
        _log(entrance, route.source, left, args)
    else:
        inputs = _inputs(route, args, captured, slots)
        if inputs:
            _log(entrance, route.source, left, inputs)
        drop(inputs)
    return block


@inline
def _take(entrance: Entrance, route: Route, block: Object) -> Object:
    plan: Plan = route.plan
    ledger: Ledger = plan.ledger
    tail = block + CONTENTS + length(block) - 8 * TAIL
    if py.pending_error() or py.append(route.journal, block):
        return 0
    tail[0] = length(ledger.functions)
    status = sweep(plan, block, plan.code, False)
    tail[1] = length(ledger.functions)
    if not status:
        keep(entrance.none)
        return entrance.none
    arguments = stack(2)
    arguments[0], arguments[1] = 0 if py.pending_error() else py.new_int(status), block
    if not arguments[0]:
        return 0
    result = py.call_with(route.finish, arguments, 2, 0)
    drop(arguments[0])
    return result


@inline
def _find(entrance: Entrance, args: Object) -> Object:
    """This thread's route for these arguments, borrowed, or 0."""
    thread = py.this_thread()
    for k in range(length(entrance.routes)):
        found = py.list_item(entrance.routes, k)
        route: Route = py.fields_of(found)
        if route.thread == thread and not route.is_shut[0] and _may_fit(route, args):
            return found
    return 0


@inline
def _has_room(route: Route) -> Word:
    plan: Plan = route.plan
    ledger: Ledger = plan.ledger
    gauge: Gauge = ledger.gauge
    return gauge.bytes <= gauge.mark


@inline
def _keep_watching_interrupts(entrance: Entrance) -> None:
    """As `native/signals.py` does, but calls that only if the handler has been replaced."""
    time = stack(2)
    _read_clock(CLOCK_MONOTONIC, time)
    now = time[0] * 1_000_000_000 + time[1]
    if now >= entrance.next_look:
        entrance.next_look = now + NANOSECONDS_BETWEEN_LOOKS
        if py.signal_handler(SIGINT) != entrance.on_interrupt:
            drop(py.call_with(entrance.watch_interrupts, 0, 0, 0))


@native
def launch(owner: Object, args: Object, kwargs: Object) -> Object:
    entrance: Entrance = py.fields_of(owner)
    found = 0 if kwargs or length(entrance.monitors) or length(entrance.watchers) else _find(entrance, args)
    block, result = 0, 0
    if found:
        keep(found)
        route: Route = py.fields_of(found)
        if _has_room(route):
            is_witnessed = _is_witnessed(route)
            captured = 0 if is_witnessed else _captured(entrance, route)
            if is_witnessed or (captured and captured != entrance.none):
                if route.may_run_long:
                    _keep_watching_interrupts(entrance)
                block = 0 if py.pending_error() else _block(entrance, route, args, captured)
            drop(captured)
        if block:
            result = _take(entrance, route, block)
            drop(block)
        drop(found)
    if block or py.pending_error():
        return result
    return py.call_object(entrance.otherwise, args, kwargs)
