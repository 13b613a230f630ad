"""The adjoint of a launch that destroys values which it needs: takes the launch again, and saves them on the way."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from adcc.compiler.boxes import view_of
from adcc.compiler.footprint import BoxOf, StageFootprint
from adcc.compiler.stage_order import forward_sweep
from adcc.runtime import memory, native
from adcc.runtime.jit import Executable
from adcc.runtime.reports import deferred, raise_failure, silenced

_Action = Callable[[], None]


class FromStart:
    """`arrays` has, for each buffer, all that a forward launch may change. `gradients` are those that it sets."""

    def __init__(
        self,
        executables: tuple[Executable, Executable],
        stages: Sequence[StageFootprint],
        block: bytes,
        inputs: Sequence[Any],
        arrays: Sequence[Sequence[memory.Array]],
    ) -> None:
        self._forward, self._adjoint = executables
        self._stages, self._block, self._inputs, self._arrays = stages, block, inputs, arrays

    def run(self, gradients: Sequence[memory.Array]) -> None:
        """Memory must be as it was before the launch, and is left so."""
        with ExitStack() as undo, silenced(self._block):
            for stage in self._stages:
                for buffer, written in stage.writes.items():
                    for restore in self.save(buffer, written):
                        undo.callback(restore)
            with ExitStack() as seeds:
                for gradient in gradients:
                    seeds.callback(memory.put_back, gradient, memory.copy(gradient))
                actions = list(forward_sweep(self._stages, self))
            for action in reversed(actions):
                action()

    def stage(self, number: int) -> list[_Action]:
        self._call(self._forward, number)
        return [partial(self._call, self._adjoint, len(self._stages) - 1 - number)]

    def need(self, buffer: int, box_of: BoxOf) -> list[_Action]:
        return []

    def save(self, buffer: int, box_of: BoxOf) -> list[_Action]:
        box = box_of(*self._inputs)
        views = [view_of(array, box) for array in self._arrays[buffer]] if box[0] <= box[1] else []
        return [partial(memory.put_back, view, memory.copy(view)) for view in views if view.size]

    save_needed = save

    def _call(self, executable: Executable, stage: int) -> None:
        call = native.entry(executable.stage_address(stage)) if len(self._stages) > 1 else executable.call
        status = call(self._block)
        if status or deferred:
            raise_failure(status, self._block)
