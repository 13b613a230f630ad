"""Statements and control flow. Where lanes disagree on a branch or a trip count, all of them run under a mask."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from functools import cache, partial

from adcc.emit.abi import INTERRUPTED, SLOT, Layout
from adcc.emit.llvm.accesses import Accesses
from adcc.emit.llvm.agreement import holds_in_all_lanes
from adcc.emit.llvm.buffers import Buffers
from adcc.emit.llvm.sums import scaled_sums
from adcc.emit.llvm.text import UNLIKELY, Function, Term, constant
from adcc.emit.llvm.values import Values
from adcc.ir.effects import ACCESSES, LOOPS, WRITES
from adcc.ir.nodes import Block, Buffer, Const, Role, Stmt, Value
from adcc.ir.ops import OPS
from adcc.ir.rewrite import free_values, loop_initials
from adcc.ir.types import I32, I64
from adcc.offload.cost import size
from adcc.offload.uniformity import Uniformity
from adcc.offload.vectorise import memory_stride, static_trips

_SLOW_FOR_GARBAGE = frozenset({"sin", "cos", "tan", "rem"})
_LARGEST_UNSKIPPED_BRANCH = 24
_LARGEST_DUPLICATED_BODY = 120
_LONGEST_UNPOLLED_LOOP = 1 << 16
_WIDEST_LANE_COPY = 64  # bytes; more lanes than that are summed down to it, to spare the cache


class Statements:
    def __init__(self, function: Function, layout: Layout, args: str) -> None:
        self.f = function
        self.v = Values(function, layout, args)
        self.op = self.v.op
        self.buffers = Buffers(self.v)
        self.lane_widths = cache(_lane_widths)
        self.accesses = Accesses(self.v, self.buffers)
        self.fused: dict[Stmt, Stmt] = {}
        self.is_duplicating = False

    def block(self, block: Block, params: Sequence[Term] = ()) -> None:
        self.v.terms.update(zip(block.params, params, strict=True))
        for stmt in block.stmts:
            if stmt.op in OPS:
                self.v.terms[stmt.result] = self.operation(stmt)
            elif stmt.blocks:
                self.accesses.flush()
                self.v.terms.update(zip(stmt.results, getattr(self, f"emit_{stmt.op}")(stmt) or (), strict=True))
            elif (term := self.effect(stmt, block)) and stmt.results:
                self.v.terms[stmt.result] = term
        self.accesses.flush()

    def operation(self, stmt: Stmt) -> Term:
        v, result = self.v, stmt.result
        shaped = v.vector if v.stride(result) is None else v.scalar
        if product := self.fused.get(stmt):
            return self.op.multiply_add(*map(shaped, (*product.args, stmt.args[0])))
        args = list(map(shaped, stmt.args))
        if stmt.op in ("cast", "bitcast"):
            return getattr(self.op, stmt.op)(args[0], result.dtype)
        if stmt.op in _SLOW_FOR_GARBAGE and args[0].width > 1:
            args = [v.masked(arg, 1) for arg in args]
        return self.op(stmt.op, *args)

    def effect(self, stmt: Stmt, within: Block) -> Term | None:
        v = self.v
        if stmt.op == "load":
            return self.accesses.load(stmt)
        if stmt.op == "fetch":
            width = v.width if v.varies(stmt.target) else 1
            return v.read(self.buffers.stack_slot(stmt, width), stmt.target.dtype, width)
        if stmt.op == "save":
            value = v.shaped(stmt.args[1], stmt.target)
            v.write(self.buffers.stack_slot(stmt, value.width), value)
        elif stmt.op == "check":
            v.report_if(self.op("not", v.shaped(stmt.args[0], stmt.args[0])), stmt.message, stmt.span, stmt.args[1:])
        elif stmt.op == "print":
            v.report(stmt.message, stmt.span, stmt.args, [v.scalar(arg) for arg in stmt.args])
        elif stmt.op == "prefetch":
            self.accesses.prefetch(stmt)
        elif stmt.op == "allocate":
            is_per_lane = stmt.target.role is Role.PER_LANE
            self.buffers.allocate(stmt, _width_of_copies(stmt, self.lane_widths(within)) if is_per_lane else 1)
        else:
            return self.accesses.write(stmt)
        return None

    def yielding(self, block: Block, params: Sequence[Term], like: Sequence[Value]) -> list[Term]:
        """Emits the block and returns the last of its yields, shaped like the given values."""
        self.block(block, params)
        yields = block.yields[len(block.yields) - len(like) :]
        return [self.v.shaped(value, other) for value, other in zip(yields, like, strict=True)]

    def under(self, mask: Term | None, emit: Callable[[], list[Term]]) -> list[Term]:
        outer, self.v.mask = self.v.mask, mask
        terms = emit()
        self.v.mask = outer
        return terms

    # Branches

    def emit_if(self, stmt: Stmt) -> list[Term]:
        v = self.v
        sides = [partial(self.yielding, block, (), stmt.results) for block in stmt.blocks]
        if not v.varies(stmt.args[0]):
            return self.f.branch(v.scalar(stmt.args[0]).name, sides[0], sides[1], _odds(stmt))
        if not self.is_mostly_taken(stmt):
            return self.masked_sides(stmt, sides)
        is_ragged = self.op("not", holds_in_all_lanes(v, stmt.args[0])).name
        was_duplicating, self.is_duplicating = self.is_duplicating, True
        results = self.f.branch(is_ragged, partial(self.masked_sides, stmt, sides), sides[0], UNLIKELY)
        self.is_duplicating = was_duplicating
        return results

    def is_mostly_taken(self, stmt: Stmt) -> bool:
        """Whether a copy without masks is worth having. Some processors take twenty cycles over a masked store."""
        uniformity, stmts = self.v.uniformity, list(stmt.body.walk())
        if uniformity is None or self.v.mask or self.is_duplicating or len(stmts) > _LARGEST_DUPLICATED_BODY:
            return False
        stores = any(inner.op in WRITES and memory_stride(inner, uniformity) == 1 for inner in stmts)
        return stores and not uniformity.follows_data(stmt.args[0])

    def masked_sides(self, stmt: Stmt, sides: Sequence[Callable[[], list[Term]]]) -> list[Term]:
        v = self.v
        condition, outcomes = v.vector(stmt.args[0]), []
        if not stmt.blocks[1].stmts and self.needs_a_running_lane(stmt.body):
            mask, usual = v.within_mask(condition), sides[1]()

            def blended() -> list[Term]:
                return [
                    self.op("select", condition, *pair) for pair in zip(self.under(mask, sides[0]), usual, strict=True)
                ]

            return self.f.branch(self.op.any(mask), blended, usual.copy, _odds(stmt))
        for block, side, holds in zip(stmt.blocks, sides, (condition, self.op("not", condition)), strict=True):
            mask = v.within_mask(holds)
            run = partial(self.under, mask, side)
            if self.needs_a_running_lane(block):
                unused = [constant(0, result.dtype, v.width) for result in stmt.results]
                outcomes.append(self.f.branch(self.op.any(mask), run, unused.copy))
            else:
                outcomes.append(run())
        return [self.op("select", condition, *pair) for pair in zip(*outcomes, strict=True)]

    def needs_a_running_lane(self, block: Block) -> bool:
        uniformity = self.v.uniformity
        assert uniformity is not None
        return size(block) > _LARGEST_UNSKIPPED_BRANCH or any(
            stmt.op in LOOPS
            or (stmt.op in ACCESSES and stmt.op != "atomic" and memory_stride(stmt, uniformity) == 0)
            or (stmt.op == "load" and memory_stride(stmt, uniformity, usual=True) != 1)
            or (stmt.op == "check" and not uniformity.varies(stmt.args[0]))
            for stmt in block.walk()
        )

    # Serial loops

    def carried_in(self, stmt: Stmt) -> list[Term]:
        return [self.v.shaped(*pair) for pair in zip(loop_initials(stmt), stmt.results, strict=True)]

    def trip(self, stmt: Stmt, counter: Term, carried: list[Term], running: Term | None) -> list[Term]:
        """One trip. Lanes that are no longer `running` keep their carried values."""
        body = partial(self.yielding, stmt.body, [counter, *carried], stmt.results)
        if running is None:
            return body()
        return [
            self.op("select", running, new, old) for new, old in zip(self.under(running, body), carried, strict=True)
        ]

    def poll(self) -> None:
        self.f.module.definitions["adcc_interrupted"] = "@adcc_interrupted = external global i32"
        flag = Term(self.f.get("load volatile i32, ptr @adcc_interrupted"), I32)
        self.f.leave_if(self.op("ne", flag, 0).name, str(INTERRUPTED))

    def emit_for(self, stmt: Stmt) -> list[Term]:
        """A sum of `scale`s is first tried with plain products, which differ only where they make it NaN."""
        v, op, sums = self.v, self.op, scaled_sums(stmt)
        if not sums:
            return self.counted_loop(stmt)
        self.fused = sums
        totals, self.fused = self.counted_loop(stmt), {}
        failures = [op("ne", total, total) for total in totals]
        failed = functools.reduce(partial(op, "or"), (op.splat(failure, v.width) for failure in failures))

        def mended() -> list[Term]:
            return [op("select", *three) for three in zip(failures, self.counted_loop(stmt), totals, strict=True)]

        return self.f.branch(op.any(v.within_mask(failed)), mended, totals.copy, UNLIKELY)

    def counted_loop(self, stmt: Stmt) -> list[Term]:
        v, op = self.v, self.op
        start, stops = v.scalar(stmt.args[0]), v.shaped(stmt.args[1], stmt.args[1])
        stop = stops if stops.width == 1 else op.reduce("max", v.masked(stops, stops.dtype.limits[0]))
        trips = static_trips(*stmt.args[:2])

        def body(state: list[Term]) -> list[Term]:
            index = op("sub", state[0], 1) if stmt.order.reverse else state[0]
            if trips is None or trips * size(stmt.body) > _LONGEST_UNPOLLED_LOOP:
                self.poll()
            running = v.within_mask(op("lt", op.splat(index, v.width), stops)) if stops.width > 1 else None
            carried = self.trip(stmt, index, state[1:], running)
            return [index if stmt.order.reverse else op("add", index, 1), *carried]

        def test(state: list[Term]) -> str:
            return (op("gt", state[0], start) if stmt.order.reverse else op("lt", state[0], stop)).name

        return self.f.loop([stop if stmt.order.reverse else start, *self.carried_in(stmt)], test, body)[1:]

    def emit_while(self, stmt: Stmt) -> list[Term]:
        v, op = self.v, self.op
        diverges = v.uniformity is not None and v.uniformity.diverges(stmt)

        def body(state: list[Term]) -> list[Term]:
            go, trip, *carried = state
            self.poll()
            carried = self.trip(stmt, trip, carried, go if diverges else None)
            again = op("and", go, v.vector(stmt.body.yields[0])) if diverges else v.scalar(stmt.body.yields[0])
            return [again, op("add", trip, 1), *carried]

        go = v.within_mask(v.vector(stmt.args[0])) if diverges else v.scalar(stmt.args[0])
        return self.f.loop([go, constant(0, I64), *self.carried_in(stmt)], lambda state: op.any(state[0]), body)[2:]

    # Lanes and threads

    def emit_lanes(self, stmt: Stmt) -> None:
        v, op, (width, whole) = self.v, self.op, stmt.lanes
        index = stmt.body.params[0]
        start, stop = (op.cast(v.scalar(end), I64) for end in stmt.args)
        if width > 1:
            v.uniformity, v.width = Uniformity(stmt.body, index), width
            self.accesses.enter_lanes(stmt.body)
            for value in free_values(stmt.body):  # LLVM would spread them over the lanes again on every trip
                if value.dtype.is_float:
                    v.vector(value)

        def vector(masked: bool, state: list[Term]) -> list[Term]:
            left = op.splat(op.cast(op("min", op("sub", stop, state[0]), width), I32), width) if masked else None
            v.mask = left and op("lt", v.lane_numbers(), left)
            self.block(stmt.body, [op.cast(state[0], index.dtype)])
            v.mask = None
            return [op("add", state[0], width)]

        def vectors(first: Term, extra: int, masked: bool) -> Term:
            """As many as the trips, and `extra` more, would fill. Testing for equality survives a wrap at the end."""
            count = op("add", op("sub", op("max", stop, start), start), extra)
            end = op("add", start, op("and", count, -width))
            return self.f.loop([first], lambda state: op("ne", state[0], end).name, partial(vector, masked))[0]

        trips = static_trips(*stmt.args)
        is_small = sum(1 for _ in stmt.body.walk()) <= _LARGEST_DUPLICATED_BODY
        if whole or width == 1:
            vectors(start, 0, False)
        elif is_small and (trips is None or trips >= 4 * width):
            vectors(vectors(start, 0, False), width - 1, True)
        else:
            vectors(start, width - 1, True)
        v.uniformity, v.width = None, 1

    def emit_chunks(self, stmt: Stmt) -> None:
        """The body becomes a function of its own, which gets what it uses through a block of slots."""
        v, f = self.v, self.f
        used = dict.fromkeys(inner.target for inner in stmt.body.walk() if inner.buffer is not None)
        own = {inner.target for inner in stmt.body.walk() if inner.op == "allocate"}
        temporaries = [buffer for buffer in used if buffer.role is Role.TEMPORARY and buffer not in own]
        needed = [*free_values(stmt.body), *(extent for buffer in temporaries for extent in buffer.shape)]
        captured = [x for x in dict.fromkeys(needed) if not isinstance(x, Const) and x not in v.layout.inputs]

        task = Function(f.module, f"{f.symbol}.chunk{len(f.module.definitions)}", "ptr %env, i64 %chunk", internal=True)
        inner = Statements(task, v.layout, task.at_entry("load ptr, ptr %env"))
        env = f.stack_memory(SLOT * (1 + len(captured) + len(temporaries)))
        f.do(f"store ptr {v.args}, ptr {env}")
        for number, value in enumerate(captured, 1):
            v.write(v.slot(env, number), v.scalar(value))
            inner.v.terms[value] = inner.v.read(inner.v.slot("%env", number), value.dtype)
        for number, buffer in enumerate(temporaries, 1 + len(captured)):
            f.do(f"store ptr {self.buffers.base(buffer)}, ptr {v.slot(env, number)}")
            inner.buffers.pointers[buffer] = task.get(f"load ptr, ptr {inner.v.slot('%env', number)}")
        inner.block(stmt.body, [Term("%chunk", I64)])
        task.close()

        def spawn() -> None:
            status = f.call("adcc_parallel", "i32", f"ptr @{task.symbol}", f"ptr {env}", count)
            f.leave_if(self.op("ne", Term(status, I32), 0).name, status)

        count = v.scalar(stmt.args[0])
        f.branch(self.op("gt", count, 0).name, spawn)


def _odds(branch: Stmt) -> str:
    """Only a derivative's rule for the ends of a type's range branches on `exceeds`."""
    test = branch.args[0].stmt
    return UNLIKELY if test is not None and test.op == "exceeds" else ""


def _lane_widths(block: Block) -> dict[Buffer | None, int]:
    """For each buffer, the width of the first loop over lanes that uses it."""
    loops = [stmt for stmt in block.walk() if stmt.op == "lanes"]
    return {stmt.buffer: loop.lanes.width for loop in reversed(loops) for stmt in loop.body.walk()}


def _width_of_copies(allocation: Stmt, widths: dict[Buffer | None, int]) -> int:
    return min(widths.get(allocation.buffer, 1), _WIDEST_LANE_COPY // allocation.target.dtype.numpy.itemsize)
