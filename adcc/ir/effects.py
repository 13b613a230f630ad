"""What each operation and statement does beyond giving its results. Passes ask this table instead of naming them."""

import enum

from adcc.ir.ops import INTEGER_DIVISIONS, OPS


class Effect(enum.Flag):
    NONE = 0
    READ = enum.auto()  # an element of its buffer
    WRITE = enum.auto()
    STACK = enum.auto()  # the buffer is an iteration's own stack, which no one else sees
    ALLOCATE = enum.auto()
    HINT = enum.auto()  # names an element, which may be out of bounds, and changes nothing but speed
    REPORT = enum.auto()  # prints, warns or stops the launch
    TRAP = enum.auto()  # on integers, needs a divisor that is not zero
    LOOP = enum.auto()
    CARRY = enum.auto()  # its trips run in order, and hand values on


# A statement also has the effects of those in its blocks.
EFFECTS: dict[str, Effect] = {
    **{op: Effect.TRAP if op in INTEGER_DIVISIONS else Effect.NONE for op in OPS},
    "load": Effect.READ,
    "store": Effect.WRITE,
    "accumulate": Effect.READ | Effect.WRITE,
    "atomic": Effect.READ | Effect.WRITE,
    "fetch": Effect.READ | Effect.STACK,
    "save": Effect.WRITE | Effect.STACK,
    "prefetch": Effect.HINT,
    "allocate": Effect.ALLOCATE,
    "check": Effect.REPORT,
    "print": Effect.REPORT,
    "if": Effect.NONE,
    "custom": Effect.NONE,
    "for": Effect.LOOP | Effect.CARRY,
    "while": Effect.LOOP | Effect.CARRY,
    "parallel": Effect.LOOP,
    "chunks": Effect.LOOP,
    "lanes": Effect.LOOP,
}


def having(wanted: Effect, unless: Effect = Effect.NONE) -> frozenset[str]:
    """Those with any of the wanted effects and none of the others."""
    return frozenset(op for op, effects in EFFECTS.items() if effects & wanted and not effects & unless)


ACCESSES = having(Effect.READ | Effect.WRITE, unless=Effect.STACK)
WRITES = having(Effect.WRITE, unless=Effect.STACK)
READS_ONLY = having(Effect.READ, unless=Effect.WRITE)
STACK_ACCESSES = having(Effect.STACK)
REPORTS = having(Effect.REPORT)
OBSERVABLE = WRITES | REPORTS  # what must happen exactly once, so a recomputation leaves it out
SPECULATABLE = OPS.keys() - having(Effect.TRAP)  # what may run where the program would not have run it
LOOPS = having(Effect.LOOP)
SERIAL_LOOPS = having(Effect.CARRY)
