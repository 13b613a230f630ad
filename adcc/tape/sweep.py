"""Takes a launch natively: notes what its adjoint needs, saves boxes, runs it, and lists the way back.

It interprets `compiler/bytecode.py`'s code, and holds the interpreter's lock except while a stage runs. A stage that
takes more than plain copies of moderate size is left to `by_stages.py`. All of this is native: see `native/words.py`.
"""

from __future__ import annotations

from ctypes import Structure

from adcc.compiler import bytecode as op
from adcc.compiler.bytecode import AFTER_ADJOINT, BEFORE_ADJOINT
from adcc.runtime.native import cpython as py
from adcc.runtime.native.cpython import CONTENTS, ITEMS, append, drop, length
from adcc.runtime.native.words import Object, Word, call, inline, memcpy, native, record, stack
from adcc.tape import regions
from adcc.tape.regions import MOST_ENDS, assign, contains, intersect, overlap, volume, widen

LEAST_BOX = 16 << 10  # bytes; a smaller one is copied sooner than its elements are told apart
_LEAST_SHARED = 512 << 10  # and a larger one is put back by several threads
RAISED = 256  # a status: Python has an exception to raise
_ALWAYS = AFTER_ADJOINT | BEFORE_ADJOINT


@record
class Watched(Structure):
    """The native part of a `Watch`, which starts like a `Grid`. `subject` is borrowed from that.

    `saved` is the box around all that has been saved. A region `is_whole` if it is known to hold every element.
    For as long as it has `marks_left`, it knows where adjoints have `added` to the gradient, and `zeroed` it for good.
    A box of `least_logged` bytes may be worth saving element by element.
    """

    ends: Word
    whole: Word
    base: Word
    itemsize: Word
    axes: Word
    mover: Word
    first_word: Word
    needed: Word
    is_whole: Word
    saved: Word
    saved_bytes: Word
    is_foreign: Word
    can_copy: Word
    subject: Word
    added: Word
    zeroed: Word
    marks_left: Word
    least_logged: Word


@record
class Gauge(Structure):
    """The native part of a `Meter`. Its `ceiling` is the limit."""

    bytes: Word
    mark: Word
    ceiling: Word


@record
class Tally(Structure):
    """The bytes in the large boxes that one stage has written of one buffer. See `elements.py`."""

    copied: Word
    next_trial: Word
    is_logged: Word


_TALLY = 24  # bytes


@record
class Ledger(Structure):
    """An undo log: the columns of its `Commands`, and its gauge.

    If it `keeps_whole` watches, it lists in `shortened` the subjects of those that have come to need less.
    `borrow(size, subject)` gives the address of memory for a large copy. On a device it may give more: `stretch` has
    where the rest starts and stops. Marks mean nothing if any launch is `unfinished`.
    """

    functions: Object
    blocks: Object
    subjects: Object
    for_python: Object
    restore: Object
    deferred: Object
    shortened: Object
    keeps_whole: Word
    gauge: Word
    borrow: Object
    stretch: Word
    unfinished: Word


@record
class Plan(Structure):
    """How an undo log takes one program. It has a word in `watches` for each buffer, and in `stages` for each stage.

    `adjoints` has, for each stage, the function and the subject of its command, or is empty. If it `is_late`, those
    commands are work for Python. A sweep that leaves a stage to Python can `resume` after it. A kernel that
    is brief, and wakes no thread that might need the interpreter's lock, `keeps_lock`.
    """

    ledger: Word
    code: Word
    registers: Word
    pieces: Word
    watches: Word
    stages: Word
    tallies: Word
    adjoints: Object
    is_late: Word
    keeps_lock: Word
    resume: Word


@record
class _Piece(Structure):
    """A box to save. Its ends follow."""

    watch: Word
    when: Word
    copy: Word

    def __add__(self, size: int) -> Word:
        """For type checkers: to native code, a record is its address."""


_PIECE = 24  # bytes
_LONGEST_PIECE = 3 + MOST_ENDS


@native
def need(watch: Watched, box: Word) -> None:
    """The box may be changed."""
    if intersect(box, box, watch.whole, watch.ends):
        watch.is_whole |= contains(box, watch.whole, watch.ends)
        if regions.join(watch.needed, box, watch.ends):
            regions.coarsen(watch.needed, watch.ends)


@native
def need_whole(watch: Watched) -> None:
    box = stack(MOST_ENDS)
    assign(box, watch.whole, watch.ends)
    need(watch, box)


@native
def needed_part(watch: Watched, box: Word) -> Word:
    """Narrows the box to the part that is needed, and returns whether there is any."""
    written = stack(MOST_ENDS)
    assign(written, box, watch.ends)
    return overlap(box, watch.needed, written, watch.ends)


@native
def release(ledger: Ledger, watch: Watched, box: Word) -> None:
    """The box has been saved."""
    count = watch.needed[0]
    regions.remove_within(watch.needed, box, watch.ends)
    if watch.needed[0] < count:
        if watch.is_whole and ledger.keeps_whole:
            append(ledger.shortened, watch.subject)
        watch.is_whole = False


@native
def _mark(watch: Watched, box: Word, is_zeroed: Word) -> None:
    """The adjoints of earlier launches run later, so a zero lasts only where they add nothing."""
    watch.marks_left -= 1
    if not is_zeroed:
        if regions.join(watch.added, box, watch.ends):
            regions.coarsen(watch.added, watch.ends)
    elif not overlap(stack(MOST_ENDS), watch.added, box, watch.ends) and regions.join(watch.zeroed, box, watch.ends):
        regions.remove_smallest(watch.zeroed, watch.ends)


@native
def _add_command(ledger: Ledger, function: Object, block: Object, subject: Object) -> None:
    if append(ledger.functions, function) or append(ledger.blocks, block):
        return
    append(ledger.subjects, subject)


@inline
def _evaluate(box: Word, watch: Watched, registers: Word, operands: Word) -> Word:
    """Returns whether any of it lies in the array."""
    if not registers[operands[0]]:
        return False
    for k in range(0, watch.ends, 2):
        low, high = max(registers[operands[k + 1]], 0), min(registers[operands[k + 2]], watch.whole[k + 1])
        if low > high:
            return False
        box[k], box[k + 1] = low, high
    return True


@inline
def _compute(kind: Word, a: Word, b: Word) -> Word:
    if kind == op.ADD:
        return a + b
    if kind == op.SUB:
        return a - b
    if kind == op.MUL:
        return a * b
    if kind == op.MIN:
        return min(a, b)
    if kind == op.MAX:
        return max(a, b)
    if kind == op.LESS:
        return a < b
    if kind == op.EQUAL:
        return a == b
    if kind == op.AND:
        return a & b
    if kind == op.OR:
        return a | b
    if kind == op.XOR:
        return a ^ b
    if kind == op.SHL:
        return a << b
    if kind == op.SHR:
        return a >> b
    if b == 0 or b == -1:  # the processor would trap; the launch reports a zero, unless a branch avoids it
        return a * b
    return a // b - (kind == op.FLOOR_DIVIDE and a // b * b != a and a ^ b < 0)


@native
def _plan_saves(plan: Plan, watch: Watched, write: Word, first: Word) -> Word:
    """Lists pieces from `first` on, for a WRITE. Returns where they end, or 0 if Python must save."""
    written, around, ends, total = stack(MOST_ENDS), stack(MOST_ENDS), watch.ends, 0
    tally: Tally = plan.tallies + _TALLY * write[4]
    piece: _Piece = first
    for k in range(write[3]):
        box = piece + _PIECE
        if not _evaluate(written, watch, plan.registers, write + 8 * (5 + k * (ends + 1))):
            continue
        if write[2] == _ALWAYS:
            assign(box, written, ends)
        elif not overlap(box, watch.needed, written, ends):
            continue
        size = volume(written, ends) * watch.itemsize
        if not watch.can_copy or (size >= _LEAST_SHARED and not watch.mover):
            return 0
        if size >= watch.least_logged:
            if tally.is_logged or tally.copied + size >= tally.next_trial:
                return 0
            tally.copied += size
        if piece == first:
            assign(around, box, ends)
        widen(around, box, ends)
        total += volume(box, ends)
        piece.watch, piece.when = watch, write[2]
        piece = box + 8 * ends
    if piece != first and volume(around, ends) <= total:
        assign(first + _PIECE, around, ends)
        return first + _PIECE + 8 * ends
    return piece


@inline
def _copy(ledger: Ledger, grid: Word, box: Word, size: Word) -> Object:
    watch: Watched = grid
    stretch = ledger.stretch
    if watch.mover:
        size = size + 15 & -16
        if stretch[0] + size <= stretch[1]:
            stretch[0] += size
            return regions.saved_copy(grid, box, stretch[0] - size)
    elif size < LEAST_BOX:
        return regions.saved_copy(grid, box, 0)
    argument = stack(2)
    argument[0], argument[1] = py.new_int(size), watch.subject
    address = py.call_with(ledger.borrow, argument, 2, 0) if argument[0] else 0
    copy = regions.saved_copy(grid, box, py.int_value(address, stack(1))) if address else 0
    drop(argument[0])
    drop(address)
    return copy


@native
def _save(ledger: Ledger, first: Word, stop: Word) -> Word:
    """Copies the pieces or, past the ceiling, only counts them. Returns False, having done nothing, on an exception."""
    gauge: Gauge = ledger.gauge
    piece: _Piece = first
    total = gauge.bytes
    while piece < stop:
        watch: Watched = piece.watch
        size = volume(piece + _PIECE, watch.ends) * watch.itemsize
        total += size
        is_copied = total <= gauge.ceiling and not py.pending_error()
        piece.copy = _copy(ledger, watch, piece + _PIECE, size) if is_copied else 0
        piece += _PIECE + 8 * watch.ends
    has_failed, piece = py.pending_error(), first
    while piece < stop:
        watch, box = piece.watch, piece + _PIECE
        if has_failed:
            drop(piece.copy)
        else:
            watch.saved_bytes += volume(box, watch.ends) * watch.itemsize
            widen(watch.saved, box, watch.ends)
            if piece.when != _ALWAYS:
                release(ledger, watch, box)
        piece = box + 8 * watch.ends
    gauge.bytes = gauge.bytes if has_failed else total
    return not has_failed


@native
def _list_restores(ledger: Ledger, first: Word, stop: Word, when: Word) -> None:
    """Those before the adjoint are listed last, so the copies are then handed over."""
    piece: _Piece = first
    while piece < stop:
        watch: Watched = piece.watch
        if piece.copy and piece.when & when:
            _add_command(ledger, ledger.restore, piece.copy, watch.subject)
        if when == BEFORE_ADJOINT:
            drop(piece.copy)
        piece += _PIECE + 8 * watch.ends


@inline
def _run(plan: Plan, block: Object, stage: Word, stop: Word) -> Word:
    """Runs a stage whose pieces, up to `stop`, have been saved. Returns its status."""
    ledger: Ledger = plan.ledger
    if stop != plan.pieces:
        _list_restores(ledger, plan.pieces, stop, AFTER_ADJOINT)
    thread = 0 if plan.keeps_lock else py.release_lock()
    status = call(plan.stages[stage], block + CONTENTS)
    if thread:
        py.take_lock(thread)
    if not status and length(ledger.deferred):
        status = RAISED
    if not status and length(plan.adjoints):
        if plan.is_late:
            position = py.new_int(length(ledger.functions))
            append(ledger.for_python, position)
            drop(position)
        adjoint = plan.adjoints + ITEMS + 16 * stage
        _add_command(ledger, adjoint[0], block, adjoint[1])
    if stop != plan.pieces:
        _list_restores(ledger, plan.pieces, stop, BEFORE_ADJOINT)
    return status


@native
def sweep(plan: Plan, block: Object, code: Word, is_left_to_python: Word) -> Word:
    """Starts at the plan's `code` or its `resume`.

    Returns 0 at the end, the status of a stage that failed, or -1 - stage for one that Python must take.
    """
    registers, arguments, box, stop = plan.registers, block + CONTENTS, stack(MOST_ENDS), plan.pieces
    ledger: Ledger = plan.ledger
    ledger.unfinished += code == plan.code
    while True:
        kind = code[0]
        if kind >= op.ADD:
            registers[code[1]] = _compute(kind, registers[code[2]], registers[code[3]])
            code += 32
        elif kind == op.INPUT or kind == op.WRAP:
            registers[code[1]] = (arguments if kind == op.INPUT else registers)[code[2]] << code[3] >> code[3]
            code += 32
        elif kind == op.NEED or kind == op.WRITE:
            watch: Watched = plan.watches[code[1]]
            if kind == op.NEED:
                if not (watch.is_whole or watch.is_foreign) and _evaluate(box, watch, registers, code + 16):
                    need(watch, box)
                code += 8 * (3 + watch.ends)
            else:
                if stop and (watch.needed[0] or code[2] == _ALWAYS):
                    stop = _plan_saves(plan, watch, code, stop)
                code += 8 * (5 + code[3] * (watch.ends + 1))
        elif kind == op.ADDS or kind == op.ZEROES:
            watch = plan.watches[code[1]]
            if watch.marks_left and _evaluate(box, watch, registers, code + 16):
                _mark(watch, box, kind == op.ZEROES)
            code += 8 * (3 + watch.ends)
        elif kind == op.LOAD:
            box[0] = 0
            if registers[code[2]]:
                memcpy(box, registers[code[2]], code[3])
            registers[code[1]] = box[0]
            code += 32
        elif kind == op.RUN:
            stage, code = code[1], code + 16
            if is_left_to_python or not stop or (stop != plan.pieces and not _save(ledger, plan.pieces, stop)):
                plan.resume = code
                return RAISED if py.pending_error() else -1 - stage
            status = _run(plan, block, stage, stop)
            if status:
                return status
            stop = plan.pieces
        elif py.pending_error():
            return RAISED
        else:
            ledger.unfinished -= 1
            return 0


@native
def save_before_write(ledger: Ledger, watch: Watched, box: Word) -> Word:
    """For a write by the host. Returns whether that is seen to."""
    piece: _Piece = stack(_LONGEST_PIECE)
    if not overlap(piece + _PIECE, watch.needed, box, watch.ends):
        return True
    stop = piece + _PIECE + 8 * watch.ends
    piece.watch, piece.when = watch, BEFORE_ADJOINT
    if not watch.can_copy or volume(piece + _PIECE, watch.ends) * watch.itemsize >= _LEAST_SHARED:
        return False
    if not _save(ledger, piece, stop):
        return False
    _list_restores(ledger, piece, stop, BEFORE_ADJOINT)
    return True
