"""Hands a kernel that tapes launch often to native code, for the rest of each tape (see `tape/express.py`)."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

from adcc.lang.compiled import Compiled
from adcc.lang.parameters import Parameter, ScalarParameter
from adcc.tape.recorder import Recorder
from adcc.tape.routes import IS_SUPPORTED, Call, Gate, rule_for

Install = Callable[[], None]

OFTEN = 1024  # launches on tapes. Most programs that come to so many go on to many more, and pay for the compiling.
REPEATS = 4  # on one tape, with the same templates and arrays. Opening a route takes as long as a few launches.
_MOST_COUNTED = 1024


class Express:
    """`launch` should take the kernel's launches. `install` is called when that has changed."""

    def __init__(self, parameters: Sequence[Parameter], in_python: Callable[..., Any], install: Install) -> None:
        self.launch = self._in_python = in_python
        self._install = install
        rules = {k: rule_for(part.dtype) for k, part in enumerate(parameters) if isinstance(part, ScalarParameter)}
        self._rules = [rules.get(k) for k in range(len(parameters))]
        self._others = [k for k in range(len(parameters)) if k not in rules]
        self._is_possible = IS_SUPPORTED and all(rules.values()) and all(part.kind != "compound" for part in parameters)
        self._counts: dict[object, int] = {}  # on the latest tape
        self._earlier: dict[object, int] = {}  # on the one before, whose routes this one is likely to need
        self._tape = 0

    def consider(
        self, context: object, compiled: Compiled, compilations: Sequence[Compiled], args: Sequence[Any]
    ) -> None:
        """After a launch in the context."""
        compiled.taped_launches += 1
        if compiled.taped_launches < OFTEN or not self._is_possible or type(context) is not Recorder:
            return
        program, key = compiled.program, (compiled, *[id(args[k]) for k in self._others])
        needs_scratch = program.backend.on_device and program.layout.cells  # a route keeps it in the block
        if program.kernel.results or program.kernel.seed or program.sets_gradients or needs_scratch:
            compiled.taped_launches = -(2**62)
            return
        if self._tape != context.serial or len(self._counts) > _MOST_COUNTED:
            self._tape, self._counts, self._earlier = context.serial, {}, self._counts
        count = self._counts[key] = self._counts.get(key, 0) + 1
        if count % REPEATS == 0 or (count == 1 and self._earlier.get(key, 0) >= REPEATS):
            self._counts[key] = max(count, REPEATS)
            context.open_route(self._gate, key, program, partial(self._describe, compiled, compilations, args))

    def _describe(self, compiled: Compiled, compilations: Sequence[Compiled], args: Sequence[Any]) -> Call | None:
        params = compiled.program.kernel.params
        late = [rule for param in params[len(params) - len(compiled.captured) :] if (rule := rule_for(param.dtype))]
        if len(late) < len(compiled.captured) or compiled not in compilations:
            return None
        earlier = tuple([other.guard for other in compilations[: compilations.index(compiled)]])
        witnesses, may_run_long = compiled.witnesses, compiled.may_run_long and not compiled.program.backend.on_device
        return Call(args, self._rules, late, compiled.guard, earlier, witnesses, may_run_long, compiled.is_brief)

    @cached_property
    def _gate(self) -> Gate:
        return Gate(self._in_python, self._choose)

    def _choose(self) -> None:
        self.launch = self._gate.launch if self._gate.routes else self._in_python
        self._install()
