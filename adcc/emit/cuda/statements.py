"""The statements of one task."""

import math
from collections.abc import Sequence

from adcc.emit.abi import ReportSite
from adcc.emit.cuda.expressions import ATOM, PRODUCT, SUM, Expression, call, infix, literal, operation, type_name
from adcc.emit.cuda.inlining import inlined_values
from adcc.emit.cuda.lines import Lines
from adcc.emit.cuda.names import Names
from adcc.ir.effects import STACK_ACCESSES
from adcc.ir.nodes import Block, Buffer, Const, Message, Role, Stmt, Value
from adcc.ir.ops import OPS, identity
from adcc.ir.rewrite import count_uses, loop_bounds, loop_initials
from adcc.ir.types import BOOL, F32, F64, I32, I64
from adcc.offload.cuda.tasks import Task
from adcc.offload.vectorise import element_strides, static_trips

_LONGEST_INLINED = 90
_NARROW = 2**30
_MOST_IN_REGISTERS = 16
_STACKS_ARE_FULL = Message(
    "error",
    "out-of-memory",
    "the GPU has no room for this loop's intermediate values",
    "make the loop shorter, split it over several launches, or free some of the GPU's memory",
)


class Statements:
    """`sites` is the module's list of places that report, `sums` its order-free temporaries."""

    def __init__(self, task: Task, out: Lines, names: Names, sites: list[ReportSite], sums: set[Buffer]) -> None:
        self.task, self.out, self.names, self.sites, self.sums = task, out, names, sites, sums
        self.known: dict[Value, Expression] = {}
        self.in_parallel_loop = False
        self.leaves_early = False  # whether a thread may fail in a loop after which the block meets
        self.uses = count_uses(task.walk())
        self.operators = {stmt.target: stmt.operator for stmt in task.walk() if stmt.op == "allocate"}
        self.in_epilogue = False
        self.unforeseen_count: list[str] = []  # of the parallel loop's iterations, unless that is a constant
        self.inlined: set[Value] = set()

    def __getitem__(self, value: Value) -> Expression:
        if isinstance(value, Const):
            return literal(value.value, value.dtype)
        return self.known.get(value) or Expression(self.names[value])

    def body(self) -> None:
        for stack in dict.fromkeys(stmt.target for stmt in self.task.body.walk() if stmt.op in STACK_ACCESSES):
            element, name = type_name(stack.dtype), self.names[stack]
            self.out.put(f"{element} {name}[{stack.static_size}];" if stack.shape else f"Stack<{element}> {name};")
        self.block(self.task.body)
        if self.leaves_early:
            self.out.plain("finish:  // a thread that failed must still meet the others")
        for own, partials, operator in self.task.reductions:
            buffers = self.names[own], self.names[partials]
            self.out.put(f"{call('reduce_block', _operator(operator), *buffers, *self.unforeseen_count)};")
        self.in_epilogue = True
        for part in self.task.epilogue:
            self.out.plain("__syncthreads();")
            self.block(part)

    def block(self, block: Block) -> None:
        self.inlined |= inlined_values(block, self.uses)
        for stmt in block.stmts:
            self.out.span = stmt.span or self.out.span
            if stmt.op in OPS:
                args = [self[arg] for arg in stmt.args]
                self.compute(stmt.result, operation(stmt.op, args, stmt.args[-1].dtype, stmt.result.dtype))
            else:
                self.out.remark(stmt.remarks)
                getattr(self, f"emit_{stmt.op}")(stmt)

    def compute(self, result: Value, expression: Expression) -> None:
        if result in self.inlined and len(expression.text) <= _LONGEST_INLINED:
            self.known[result] = expression
        else:
            self.define(result, expression)

    def define(self, value: Value, expression: Expression) -> None:
        self.out.put(f"const {type_name(value.dtype)} {self.names[value]} = {expression};")
        self.known[value] = Expression(self.names[value], ATOM, expression.span)

    def effect(self, stmt: Stmt, expression: Expression) -> None:
        if stmt.results:
            self.define(stmt.result, expression)
        else:
            self.out.put(f"{expression};")

    # Memory

    def element(self, access: Stmt) -> str:
        buffer, strides = access.target, element_strides(access.target)
        is_narrow = _reach(buffer) < _NARROW
        terms, fixed = [], 0
        for axis, (index, stride) in enumerate(zip(access.indices, strides, strict=True)):
            if isinstance(index, Const) and stride is not None:
                fixed += index.value * stride
            elif stride == 1:
                is_wide_enough = is_narrow or len(strides) == 1 or index.dtype is I64
                terms.append((self[index] if is_wide_enough else call("i64", self[index])).within(PRODUCT))
            else:
                factors = [str(stride)] if stride is not None else [str(self[n]) for n in buffer.shape[axis + 1 :]]
                first = self[index] if is_narrow or index.dtype is I64 else call("i64", self[index])
                terms.append(" * ".join([first.within(PRODUCT), *factors]))
        return f"{self.names[buffer]}[{' + '.join(terms + [str(fixed)] * bool(fixed or not terms))}]"

    def emit_load(self, stmt: Stmt) -> None:
        if stmt.target.role is Role.PER_LANE:
            self.define(stmt.result, call("warp_total", _operator(self.operators[stmt.target]), self.element(stmt)))
        else:
            self.compute(stmt.result, Expression(self.element(stmt) + ".total()" * (stmt.buffer in self.sums)))

    def emit_store(self, stmt: Stmt) -> None:
        self.out.put(f"{self.element(stmt)} = {self[stmt.args[-1]]};")

    def emit_accumulate(self, stmt: Stmt) -> None:
        if stmt.operator == "add" and stmt.target.dtype in (F32, F64) and not stmt.results:
            self.out.put(f"{self.element(stmt)} += {self[stmt.args[-1]]};")
        else:
            self.effect(stmt, call("update", _operator(stmt.operator), self.element(stmt), self[stmt.args[-1]]))

    def emit_atomic(self, stmt: Stmt) -> None:
        if stmt.buffer in self.sums:
            self.out.put(f"{self.element(stmt)} += {self[stmt.args[-1]]};")
        elif stmt.operator == "add" and stmt.target.dtype in (F32, F64) and not (stmt.results or self.in_epilogue):
            self.effect(stmt, call("add_by_warp", self.element(stmt), self[stmt.args[-1]]))
        else:
            self.effect(stmt, call("atomic", _operator(stmt.operator), self.element(stmt), self[stmt.args[-1]]))

    def emit_allocate(self, stmt: Stmt) -> None:
        own, dtype = stmt.target, stmt.target.dtype
        kind, name, start = type_name(dtype), self.names[own], literal(identity(stmt.operator, dtype), dtype)
        if own.role is Role.PER_BLOCK:  # in whole words, which atomics on narrow elements work on
            self.out.put(f"__shared__ __align__(8) {kind} {name}[{-(-(own.static_size or 0) // 4) * 4}];")
            self.out.put(f"{call('fill_by_block', name, start)};")
        else:
            element = self.names.new("copy")
            self.out.put(f"{kind} {name}[{own.static_size}];")
            self.out.put(f"for ({kind}& {element} : {name}) {element} = {start};")

    def emit_save(self, stmt: Stmt) -> None:
        name, (position, value) = self.names[stmt.target], map(self.__getitem__, stmt.args)
        if stmt.target.shape:
            self.out.put(f"{name}[{position}] = {value};")
        else:
            self.report_if(f"!{name}.save(args.launch, {position}, {value})", _STACKS_ARE_FULL, stmt, ())

    def emit_fetch(self, stmt: Stmt) -> None:
        self.define(stmt.result, Expression(f"{self.names[stmt.target]}[{self[stmt.args[0]]}]"))

    # Reports

    def report(self, message: Message, stmt: Stmt, values: Sequence[Value]) -> Expression:
        self.sites.append(ReportSite.of(message, stmt.span, values))
        function = "fail" if message.level == "error" else "say"
        iteration = "iteration" if self.in_parallel_loop else "-1"
        return call(function, "args.launch", len(self.sites) - 1, iteration, *map(self.__getitem__, values))

    def report_if(self, bad: str, message: Message, stmt: Stmt, values: Sequence[Value]) -> None:
        report = self.report(message, stmt, values)
        if message.level == "error":
            jumps = self.in_parallel_loop and bool(self.task.reductions or self.task.epilogue)
            self.out.put(f"if ({bad}) {{ {report}; {'goto finish' if jumps else 'return'}; }}")
            self.leaves_early |= jumps
        else:
            self.out.put(f"if ({bad}) {{ static u32 warned; if (first_time(warned)) {report}; }}")

    def emit_check(self, stmt: Stmt) -> None:
        self.report_if(operation("not", [self[stmt.args[0]]], BOOL, BOOL).text, stmt.message, stmt, stmt.args[1:])

    def emit_print(self, stmt: Stmt) -> None:
        self.out.put(f"{self.report(stmt.message, stmt, stmt.args)};")

    # Control flow

    def assign(self, variables: Sequence[Value], values: Sequence[Value], *, at_once: bool = False) -> None:
        """`at_once` is for values that may read the variables."""
        changed = [(variable, self[value]) for variable, value in zip(variables, values, strict=True)]
        changed = [(variable, value) for variable, value in changed if value.text != self.names[variable]]
        for position, (variable, value) in enumerate(changed):
            if at_once and position and any(self.names[earlier] in value.text for earlier, _ in changed[:position]):
                held = Value(variable.dtype)
                self.define(held, value)
                changed[position] = variable, self[held]
        for variable, value in changed:
            self.out.put(f"{self.names[variable]} = {value};")

    def emit_if(self, stmt: Stmt) -> None:
        for result in stmt.results:
            self.out.plain(f"{type_name(result.dtype)} {self.names[result]};")
        has_else = bool(stmt.results or stmt.blocks[1].stmts)
        braces = [(f"if ({self[stmt.args[0]]})", "} else {" if has_else else "}"), ("", "}")]
        for side, ends in list(zip(stmt.blocks, braces, strict=True))[: 1 + has_else]:
            with self.out.braces(*ends):
                self.block(side)
                self.assign(stmt.results, side.yields)

    def start_carrying(self, stmt: Stmt) -> None:
        """A carried value has one variable before, inside and after the loop."""
        for result, param, initial in zip(stmt.results, stmt.body.params[1:], loop_initials(stmt), strict=True):
            result.name = result.name or param.name
            self.out.put(f"{type_name(result.dtype)} {self.names[result]} = {self[initial]};")
            self.names.share(param, result)

    def settled(self, value: Value) -> Expression:
        """The value in a form that costs nothing to repeat."""
        if not isinstance(value, Const) and not self[value].text.isidentifier():
            self.define(value, self[value])
        return self[value]

    def count(self, index: Value, start: Expression, stop: Expression) -> str:
        """Notes what is known of a loop's index, and returns its name."""
        least, greatest = index.dtype.limits
        span = (start.span[0] if start.span else least, (stop.span[1] if stop.span else greatest) - 1)
        self.known[index] = Expression(self.names[index], ATOM, span)
        return self.names[index]

    def emit_for(self, stmt: Stmt) -> None:
        self.start_carrying(stmt)
        index, (start, stop) = stmt.body.params[0], map(self.settled, stmt.args[:2])
        name = self.count(index, start, stop)
        steps = f"{start}; {name} < {stop}; ++{name}"
        if stmt.order.reverse:
            steps = f"{stop}; {name} > {start} && (--{name}, true);"
        if any(map(_updates_many_copies, stmt.body.walk())):
            self.out.plain("#pragma unroll 1")  # unrolled, it would pull them all into registers, which would spill
        with self.out.braces(f"for ({index.dtype} {name} = {steps})"):
            self.block(stmt.body)
            self.assign(stmt.results, stmt.body.yields, at_once=True)

    def emit_while(self, stmt: Stmt) -> None:
        self.start_carrying(stmt)
        go, trip = Value(BOOL, "go"), self.names[stmt.body.params[0]]
        self.out.put(f"bool {self.names[go]} = {self[stmt.args[0]]};")
        with self.out.braces(f"for (i64 {trip} = 0; {self.names[go]}; ++{trip})"):
            self.block(stmt.body)
            self.assign((go, *stmt.results), stmt.body.yields, at_once=True)

    def emit_parallel(self, stmt: Stmt) -> None:
        """Neighbouring threads take neighbouring indices of the last axis."""
        axes = loop_bounds(stmt)
        static = [static_trips(start, stop) for _, start, stop in axes]
        is_narrow = None not in static and math.prod(trips or 1 for trips in static) < _NARROW
        counter = I32 if is_narrow else I64
        extents = [self.extent(start, stop, is_narrow) for _, start, stop in axes]
        total = " * ".join(map(str, extents))
        self.unforeseen_count = [total] * (None in static)
        kind = "u32" if is_narrow else "i64"
        first, step = f"first_iteration<{kind}>()", f"grid_size<{kind}>()"
        first, step = ("threadIdx.x", "blockDim.x") if self.in_epilogue else (first, step)
        steps = f"iteration = {first}; iteration < {total}; iteration += {step}"
        self.in_parallel_loop = True
        with self.out.braces(f"for ({kind} {steps})"):
            for axis, (index, start, stop) in enumerate(axes):
                if not self.uses[index]:
                    continue
                offset = Expression(" / ".join(["iteration", *map(str, extents[axis + 1 :])]), PRODUCT)
                offset = Expression(f"{offset} % {extents[axis]}", PRODUCT) if axis else offset
                if self[start].span != (0, 0):
                    offset = infix("add", call(counter.name, offset), self[start])
                self.out.plain(
                    f"const {index.dtype} {self.count(index, self[start], self[stop])} = {offset.within(SUM)};"
                )
            self.block(stmt.body)

    def extent(self, start: Value, stop: Value, is_narrow: bool) -> Expression:
        if trips := static_trips(start, stop):
            return Expression(f"{trips}{'u' if is_narrow else 'll'}")
        extent = Value(I64, "extent")
        self.define(extent, call("trips", self.settled(start), self.settled(stop)))
        return self[extent]


def _updates_many_copies(stmt: Stmt) -> bool:
    return stmt.op == "accumulate" and stmt.target.role is Role.PER_LANE and _reach(stmt.target) > _MOST_IN_REGISTERS


def _reach(buffer: Buffer) -> float:
    """A bound on any element's offset."""
    extents = [extent.value if isinstance(extent, Const) else math.inf for extent in buffer.shape]
    return sum(extent * (stride or 1) for extent, stride in zip(extents, element_strides(buffer), strict=True))


def _operator(name: str) -> str:
    return f"{name.capitalize()}()"
