"""A kernel compiled for one kind of arguments, and for the Python values that it captured."""

import math
from collections.abc import Collection, Sequence
from functools import cached_property
from typing import Any

from adcc.adjoint.activity import ActivityGraph
from adcc.ir.effects import LOOPS
from adcc.ir.nodes import Block, Buffer, Role
from adcc.ir.rewrite import loop_bounds
from adcc.ir.types import BOOL
from adcc.lang.dtypes import ArgumentError
from adcc.lang.guards import compile_guard, witnesses_of
from adcc.lang.parameters import Arguments, ScalarParameter
from adcc.lang.tensors import backward_may_follow, unwatched
from adcc.offload.vectorise import static_trips
from adcc.parse.functions import Translation
from adcc.parse.trace import error
from adcc.parse.values import map_leaves
from adcc.runtime.memory import overlap
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from adcc.tape.context import current
from adcc.tape.routes import Witnesses

_LONG_RUN, _BRIEF_RUN = 1 << 24, 1 << 15  # statements


class Compiled:
    """Keeps its `templates` alive, since they are known by their ids.

    `guard()` gives the scalars that follow the arguments, or None if a captured value that it holds has changed.
    """

    def __init__(self, translation: Translation, templates: list[Any], differentiated: Collection[Buffer]) -> None:
        kernel, captures = translation.kernel, translation.captures
        fields = {buffer: key for key, buffer in translation.buffers.items() if isinstance(key, Storage)}
        self.program = Program(kernel, fields)
        self.program.captures, self.program.conditions = captures, translation.conditions
        self.guard, self._captures = compile_guard(captures), captures
        self.captured = [ScalarParameter(read.name, dtype).convert(read.value) for read, dtype in captures.params]
        self.result = translation.result
        statements = _most_statements(kernel.stages[0])
        self.may_run_long, self.is_brief = statements > _LONG_RUN, statements < _BRIEF_RUN and not self.program.prints
        self.arrays = self.program.arrays
        self.written = [position for position, buffer in enumerate(self.arrays) if buffer in self.program.writes]
        self.taped_launches = 0
        self._templates, self._differentiated = templates, differentiated

    def returned(self, numbers: Sequence[Any]) -> Any:
        if isinstance(self.result, Buffer):
            return bool(numbers[0]) if self.result.dtype is BOOL else numbers[0]
        remaining = iter(numbers)
        return map_leaves(lambda cell: bool(next(remaining)) if cell.dtype is BOOL else next(remaining), self.result)

    def refuse_aliases(self, arguments: Arguments) -> None:
        """The compiler takes it that no two of a kernel's buffers share memory."""
        for storage, buffer in zip(arguments.arrays, self.arrays, strict=True):
            if storage in self.program.fields.values():
                message = f"the kernel takes this ndarray as `{buffer.name}`, and also reaches it by another name"
                raise error("bad-array", message, f"use only `{buffer.name}`", ArgumentError)

    def check_writes(self, arguments: Arguments) -> None:
        """Refuses to write to a foreign array that is read-only, or that partly overlaps another."""
        memory = [storage.values if storage.original is None else storage.original for storage in arguments.arrays]
        for position in self.written:
            name = self.arrays[position].name
            if not memory[position].flags.writeable:
                message = f"the kernel writes to `{name}`, but that array is read-only"
                raise error("bad-array", message, "pass a copy", ArgumentError)
            for other, buffer in zip(memory, self.arrays, strict=True):
                if buffer is not self.arrays[position] and overlap(memory[position], other):
                    message = f"the kernel writes to `{name}`, which partly overlaps `{buffer.name}`"
                    raise error("bad-array", message, "pass the very same array for both, or a copy", ArgumentError)

    def note_seeds(self, arguments: Arguments) -> None:
        """Later launches on these arrays take a shortcut, so a gradient that a kernel sets stays a seed."""
        written = [arguments.arrays[position] for position in self.written]
        for gradient, owner in arguments.gradients:
            owner.is_seeded_by_kernels |= gradient in written and not ((context := current()) and context.in_custom)

    def tell_tensors(self, arguments: Arguments, *, is_adjoint: bool) -> None:
        """Before a launch: marks those that it writes, and gives a `.grad` to those that a gradient can reach."""
        in_custom = (context := current()) is not None and context.in_custom  # its backward function may do anything
        reachable = self._differentiated if in_custom else self._reachable
        for position, tensor in arguments.tensors:
            buffer = self.arrays[position]
            is_copy = tensor.gradient is not None and arguments.arrays[position].original is not None
            if is_copy and (is_adjoint or in_custom or buffer in self.program.touches_gradients):
                message = f"`{buffer.name}` is not contiguous, so only a tape's own adjoints can reach its gradient"
                raise error(
                    "bad-array", message, "pass `tensor.contiguous()`, and read the `.grad` of that", ArgumentError
                )
            if context is not None and tensor.gradient is not None:
                with unwatched():
                    tensor.join_graph()
            if position in self.written and not is_adjoint:
                tensor.note_write()
            if tensor.gradient is not None and (
                buffer in self.program.touches_gradients
                or (buffer in reachable and (is_adjoint or backward_may_follow()))
            ):
                tensor.show_gradient()

    @cached_property
    def witnesses(self) -> Witnesses | None:
        return witnesses_of(self._captures)

    @cached_property
    def _reachable(self) -> set[Buffer]:
        """The arrays whose gradients the adjoint reads or adds to."""
        flow = ActivityGraph(self.program.kernel.stages[0], through=lambda buffer: buffer.role is Role.SCRATCH)
        useful = flow.useful(lambda buffer: True)  # a tape follows undeclared memory and results too
        used = [*(load for load in flow.loads if load.result in useful), *flow.writes]
        return {access.target for access in used if access.target in self._differentiated}


def _most_statements(block: Block) -> float:
    """A bound on how many a run of the block executes."""
    total: float = len(block.stmts)
    for stmt in block.stmts:
        trips = [static_trips(*ends) for _, *ends in loop_bounds(stmt)] if stmt.op in LOOPS - {"while"} else []
        if stmt.op == "while" or None in trips:
            return math.inf
        total += math.prod(count or 1 for count in trips) * sum(map(_most_statements, stmt.blocks))
    return total
