"""The host's side of a GPU kernel, as functions that are called just as a CPU kernel's are.

They call `runtime/cuda/queue.py`. `@links` starts with the words of `Link`, and goes on with each task's function.
"""

import enum
import struct
from collections.abc import Sequence
from functools import partial

from adcc.emit.abi import CHANNELS, SLOT, Layout
from adcc.emit.llvm.module import join_stages, stage_symbol
from adcc.emit.llvm.statements import Statements
from adcc.emit.llvm.text import Function, Module
from adcc.ir.nodes import FALSE, Value
from adcc.offload.cuda.plans import Plan, Step

SYMBOL, WHOLE = "launcher", -1


class Link(enum.IntEnum):
    QUEUE, PYTHON, FIRST_SITE, HAS_WARNED = range(4)


class Request(enum.IntEnum):
    """For `python(request, a, b)`. The comments say what those are."""

    COPY = 0  # a stage or WHOLE, and the block, in which some memory is the host's
    MAKE_ROOM = 1  # the bytes of workspace, and whether stacks grow
    WARN = 2  # a task that will run a long loop on one thread
    WAIT = 3  # the block


def emit_launchers(layout: Layout, plans: Sequence[Plan], waits: Sequence[bool], temporaries: int) -> str:
    """Each task's struct of arguments has room for that many `temporaries`."""
    module, tasks = Module(), [step.task for plan in plans for step in plan.steps]
    module.definitions["links"] = f"@links = global [{len(Link) + len(tasks)} x i64] zeroinitializer"
    symbols = [stage_symbol(SYMBOL, number, len(plans)) for number in range(len(plans))]
    for number, (symbol, plan) in enumerate(zip(symbols, plans, strict=True)):
        writer = _Writer(Function(module, symbol, "ptr %args"), layout, temporaries)
        writer.copy_if_needed(number)
        writer.stage(plan, [tasks.index(step.task) for step in plan.steps])
        if waits[number]:
            writer.ask(Request.WAIT, writer.block, 0)
        writer.f.close()
    if symbols != [SYMBOL]:
        writer = _Writer(Function(module, SYMBOL, "ptr %args"), layout, temporaries)
        writer.copy_if_needed(WHOLE)
        join_stages(writer.f, symbols)
    return module.text()


class _Writer:
    def __init__(self, function: Function, layout: Layout, temporaries: int) -> None:
        self.f, self.layout, self.temporaries = function, layout, temporaries
        self.statements = Statements(function, layout, "%args")
        self.block = function.get("ptrtoint ptr %args to i64")
        self.queue = self.word("@links", Link.QUEUE)

    def word(self, base: str, number: int) -> str:
        return self.f.get(f"load i64, ptr {self.f.get(f'getelementptr i64, ptr {base}, i64 {number}')}")

    def value(self, value: Value) -> str:
        return self.statements.v.scalar(value).name

    def call(self, symbol: str, *words: object) -> str:
        return self.f.call(symbol, "i64", *(f"i64 {word}" for word in words))

    def is_set(self, word: str) -> str:
        return self.f.get(f"icmp ne i64 {word}, 0")

    def ask(self, request: Request, a: object, b: object, *, is_last: bool = False) -> None:
        answer = self.call("call_python", self.word("@links", Link.PYTHON), int(request), a, b)
        self.f.leave_if("true" if is_last else self.is_set(answer), self.f.get(f"trunc i64 {answer} to i32"))

    def copy_if_needed(self, stage: int) -> None:
        """What stands for the host's memory is a negative address."""
        signs = "0"
        for number in range(len(self.layout.fields + self.layout.arrays)):
            signs = self.f.get(f"or i64 {signs}, {self.word('%args', CHANNELS * number)}")
        copy = partial(self.ask, Request.COPY, stage, self.block, is_last=True)
        self.f.branch(self.f.get(f"icmp slt i64 {signs}, 0"), copy)

    def stage(self, plan: Plan, numbers: Sequence[int]) -> None:
        self.statements.block(plan.arithmetic)
        for step, number in zip(plan.steps, numbers, strict=True):
            if step.is_long_for_one_thread is not FALSE:
                self.warn_if_long(step, number)
        room = self.value(plan.workspace), int(any(step.task.has_growing_stack for step in plan.steps))
        # It has room by the second try, unless another thread resets adcc in between.
        self.f.loop(
            [],
            lambda _: self.f.get(f"icmp eq i64 {self.call('begin_stage', self.queue, *room)}, 0"),
            lambda _: self.ask(Request.MAKE_ROOM, *room) or [],  # type: ignore[func-returns-value]
        )
        for step, number in zip(plan.steps, numbers, strict=True):
            self.f.branch(self.is_set(self.value(step.blocks)), partial(self.launch, step, number))
        self.call("end_stage", self.queue)

    def warn_if_long(self, step: Step, number: int) -> None:
        f = self.f
        is_slow = f.get(f"and i1 {self.value(step.is_long_for_one_thread)}, {self.is_set(self.value(step.blocks))}")
        is_news = f.get(f"icmp eq i64 {self.word('@links', Link.HAS_WARNED)}, 0")
        f.branch(f.get(f"and i1 {is_slow}, {is_news}"), partial(self.ask, Request.WARN, number, 0))

    def launch(self, step: Step, number: int) -> None:
        f, queue = self.f, self.queue
        for offset, size in step.cleared:
            self.call("clear_temporary", queue, self.value(offset), self.value(size))
        if step.task.has_growing_stack:
            self.call("empty_arena", queue)
        offsets = f.stack_memory(SLOT * (self.temporaries + 1))
        for k, word in enumerate([*map(self.value, step.offsets), *["0"] * self.temporaries][: self.temporaries]):
            f.do(f"store i64 {word}, ptr {f.get(f'getelementptr i64, ptr {offsets}, i64 {k}')}")
        grid = self.word("@links", len(Link) + number), self.value(step.blocks), step.task.threads
        arguments = self.word("@links", Link.FIRST_SITE), self.block, struct.calcsize(self.layout.format) // SLOT
        self.call("add_launch", queue, *grid, *arguments, f.get(f"ptrtoint ptr {offsets} to i64"), self.temporaries)
