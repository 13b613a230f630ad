"""Seeded random race-free programs: nested control flow, overwrites, aliasing, atomics and several launches.

A program is source text that expects a name `ti` and defines `DATA` (its fields and arrays), `loss` and `run()`.
Each parallel loop first gives every buffer a role, and uses it only in ways that cannot race in that role.
"""

import random
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

_UNARY = [
    "ti.sin({})", "ti.cos({})", "ti.tanh({})", "ti.abs({})", "-({})", "ti.exp(ti.sin({}))", "ti.sqrt(1.0 + ({}) ** 2)",
    "ti.log(2.0 + ti.cos({}))", "ti.tan(0.5 * ti.sin({}))", "ti.asin(0.7 * ti.cos({}))", "ti.acos(0.7 * ti.sin({}))",
    "(({}) % 0.77)", "ti.floor({} + 0.13)",
]  # fmt: skip
_BINARY = [
    "({} + {})", "({} - {})", "({} * {})", "({} * {})", "({} / (1.5 + ({}) ** 2))", "ti.max({}, {})", "ti.min({}, {})",
    "ti.atan2({}, 1.5 + ti.sin({}))", "(1.5 + ti.sin({})) ** ti.cos({})",
]  # fmt: skip


@dataclass(frozen=True)
class Buffer:
    name: str
    shape: tuple
    components: int = 0
    is_int: bool = False
    constant: bool = False  # has no gradient, so only values without one may be stored in it


@dataclass
class Scope:
    roles: dict = field(default_factory=dict)
    own: tuple = ()  # (index, start, stop) for each axis of the enclosing parallel loop
    floats: list = field(default_factory=list)
    frozen: list = field(default_factory=list)  # floats that may be read but not assigned
    sums: list = field(default_factory=list)  # top-level locals that a parallel loop may only add to
    vectors: list = field(default_factory=list)
    ints: list = field(default_factory=list)
    exits: tuple = ()
    depth: int = 0

    def inner(self, **changes):
        copies = {name: list(getattr(self, name)) for name in ("floats", "vectors", "ints")}
        return replace(self, **{**copies, "depth": self.depth + 1, **changes})


def generate(seed, *, wide=False, undeclared=0.0):
    """`wide` adds lengths that fill vectors exactly, both arms of a branch on one element, and read-then-clear.

    `undeclared` is the chance that a field or an array does not ask for a gradient.
    """
    return _ProgramWriter(seed, wide, undeclared).program()


class Writer:
    """Random choices, and indented lines."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.lines, self.indent, self.names = [], 0, 0

    def pick(self, options):
        return self.random.choice(options)

    def chance(self, probability):
        return self.random.random() < probability

    def name(self, prefix):
        self.names += 1
        return f"{prefix}{self.names}"

    def say(self, *lines):
        self.lines += ["    " * self.indent + line for line in lines]

    @contextmanager
    def suite(self, head):
        self.say(head)
        self.indent += 1
        yield
        self.indent -= 1

    def number(self):
        return repr(round(self.random.uniform(-1, 1), 3))


class Declarations:
    """Leaves some float memory undeclared, or cuts it. It has its own random numbers, so the kernels stay the same.

    The host loads most such memory from a declared twin, and copies some of it back: that compiles nothing.
    """

    def __init__(self, seed, undeclared):
        self.random, self.undeclared = random.Random(f"declarations {seed}"), undeclared
        self.twins, self.before, self.after = [], [], []

    def lines(self, name, opening):
        """`opening` is the call that makes it, without the last bracket."""
        draw = self.random.random
        if draw() >= self.undeclared:
            return [f"{name} = {opening}, needs_grad=True)"]
        is_cut = draw() < 0.2
        lines = [f"{name} = {opening}{', needs_grad=False' * is_cut})"]
        if draw() < 0.7:
            self.twins.append(twin := f"{name}_twin")
            lines.append(f"{twin} = {opening}, needs_grad=True)")
            self.before.append(f"{name}.from_numpy({twin}.to_numpy())")
            if not is_cut and draw() < 0.7:  # a constant would make the twin a new input
                self.after.append(f"{twin}.from_numpy({name}.to_numpy())")
        return lines


class _ProgramWriter(Writer):
    def __init__(self, seed, wide, undeclared):
        super().__init__(seed)
        self.declarations = Declarations(seed, undeclared)
        self.wide = wide
        self.functions = []
        self.n = self.pick([3, 5, 8, 9, 16, 19, 21, 35] + [4, 16, 17, 32] * wide)
        self.m = self.pick([2, 3, 6, 9] + [4, 8] * wide)
        n, m = self.n, self.m
        self.rows = [Buffer(name, (n,)) for name in "ab"]
        self.fields = [
            *self.rows,
            Buffer("g", self.pick([(m, n), (n, m)])),
            self.pick([Buffer("w", (n,), components=2), Buffer("w", (m, n))]),
            Buffer("loss", ()),
            Buffer("c", (n,), constant=True),
            Buffer("table", (n,), is_int=True),
        ]

    # Programs and kernels

    def program(self):
        for buffer in self.fields:
            maker = f"ti.Vector.field({buffer.components}, " if buffer.components else "ti.field("
            kind = "ti.i32" if buffer.is_int else "ti.f64"
            opening = f"{maker}{kind}, {buffer.shape}"
            if buffer.is_int or buffer.constant or buffer.name == "loss":
                self.say(f"{buffer.name} = {opening}{', needs_grad=True' * (buffer.name == 'loss')})")
            else:
                self.lines += self.declarations.lines(buffer.name, opening)
        self.say(f"shuffle = ti.field(ti.i32, {self.n})")
        for name in "pq":
            self.lines += self.declarations.lines(name, f"ti.ndarray(ti.f64, {self.n}")
        names = [*(buffer.name for buffer in self.fields), "shuffle", "p", "q", *self.declarations.twins]
        self.say(f"DATA = dict({', '.join(f'{name}={name}' for name in names)})")
        if self.chance(0.25):
            self.function()
        calls = [self.kernel() for _ in range(self.pick([1, 1, 1, 2]))]
        with self.suite("def run():"):
            self.say(*self.declarations.before)
            for call in [*calls, *(self.pick(calls) for _ in range(self.random.randint(0, 2)))]:
                self.say(call())
                if self.chance(0.15):
                    at, value = self.random.randrange(self.n), self.number()
                    self.say(self.pick([f"a[{at}] += {value}", f"c[{at}] = {value}", f"table[{at}] = 2"]))
            self.say(*self.declarations.after)
        return "\n".join(self.lines) + "\n"

    def function(self):
        self.say("@ti.func")
        with self.suite("def helper(x, k):"):
            scope = Scope(floats=["x"], ints=["k"], exits=("return",), depth=1)
            self.statements(scope)
            self.say(f"return {self.real(scope)}")
        self.functions.append("helper")

    def kernel(self):
        name, kind = self.name("kernel"), self.pick([None, None, None, "ti.template()", "ti.types.ndarray()"])
        pair = [Buffer(name, (self.n,)) for name in "uv"] if kind else []
        buffers = [b for b in self.fields if not (kind == "ti.template()" and b in self.rows)] + pair
        self.say("@ti.kernel")
        with self.suite(f"def {name}(t: ti.i32, s: ti.f64{''.join(f', {b.name}: {kind}' for b in pair)}):"):
            top = Scope(dict.fromkeys(buffers, "any"), frozen=["s"], ints=["t"], depth=1)
            for _ in range(self.pick([1, 1, 1, 2])):
                if self.chance(0.3):
                    self.statement(top)
                if self.chance(0.15):
                    self.say("ti.loop_config(serialize=True)")
                    self.serial_loop(top)
                else:
                    self.parallel_loop(top, pair)
            if top.floats:
                self.say(f"loss[None] += {self.real(top)} * {self.pick(top.floats)}")
        names = "ab" if kind == "ti.template()" else "pq"
        arguments = "".join(f", {self.pick(names)}" for _ in pair)
        return lambda: f"{name}({self.random.randrange(3)}, {self.number()}{arguments})"

    def parallel_loop(self, top, pair):
        n, m = self.n, self.m
        margin = self.pick([0, 1, 1])
        extents = self.pick([(n,), (n,), (m, n), (n, m)])
        own = tuple((self.name("i"), margin, extent - margin) for extent in extents)
        roles = {buffer: self.role(buffer, extents) for buffer in top.roles}
        if pair:  # they may be one buffer
            roles[pair[1]] = roles[pair[0]]
        sums = [name for name in top.floats if self.chance(0.5)]
        frozen = top.frozen + [name for name in top.floats if name not in sums]
        ints = top.ints + [index for index, _, _ in own]
        scope = Scope(roles, own, frozen=frozen, sums=sums, ints=ints, exits=("continue",), depth=1)
        space = ", ".join(f"({start}, {stop})" for _, start, stop in own)
        space = f"range{space}" if len(own) == 1 else f"ti.ndrange({space})"
        with self.suite(f"for {', '.join(index for index, _, _ in own)} in {space}:"):
            if "red" in roles.values():
                with self.suite(f"if ({' + '.join(index for index, _, _ in own)}) % 2 != t % 2:"):
                    self.say("continue")
            self.statements(scope)
            self.write(scope)

    def role(self, buffer, extents):
        options = ["read", "read"] if buffer.constant else ["read", "read", "add", "add", self.pick(["add", "max"])]
        if buffer.shape[-len(extents) :] == extents or buffer.shape[: len(extents)] == extents:
            options += ["own"] * 4 + ["shuffled"] * (buffer.shape == extents == (self.n,))
        if buffer.shape[-len(extents) :] == extents and not buffer.is_int:
            options += ["stencil"] * 4 + ["spread"] * (not buffer.constant)
        if buffer.shape == extents and not buffer.is_int:
            options += ["red"] * self.chance(0.4)
        if buffer.shape[1:] == extents:
            options += ["slices"] * 3
        return self.pick(options)

    # Statements

    def statements(self, scope):
        for _ in range(self.random.randint(1, 3 if scope.depth == 1 else 2)):
            self.statement(scope)

    def statement(self, scope):
        kinds = [self.assign, self.assign, self.write, self.write]
        if scope.depth < 4:
            kinds += [self.branch, self.pick([self.serial_loop, self.serial_loop, self.while_loop])]
        if scope.exits and self.chance(0.5):
            kinds.append(self.leave)
        kind = self.pick(kinds)
        if kind == self.serial_loop and scope.depth == 1 and not scope.own:
            self.say("ti.loop_config(serialize=True)")
        kind(scope)

    def assign(self, scope):
        value = self.real(scope)
        if scope.vectors and self.chance(0.4):
            self.say(f"{self.pick(scope.vectors)}[{self.integer(scope)} % 3] {self.pick(['=', '+='])} ti.sin({value})")
        elif scope.floats and self.chance(0.7):
            name = self.pick(scope.floats)
            self.say(self.pick([f"{name} = ti.sin({name} + {value})", f"{name} += 0.3 * ti.cos({value})"]))
        elif self.chance(0.15) and (scope.own or scope.depth > 1):
            name = self.name("vec")
            self.say(f"{name} = ti.Vector([{value}, {self.number()}, {self.leaf(scope, True)}])")
            scope.vectors.append(name)
        else:
            scope.floats.append(self.name("x"))
            self.say(f"{scope.floats[-1]} = {value}")

    def write(self, scope):
        targets = [buffer for buffer, role in scope.roles.items() if role not in ("read", "stencil")]
        if scope.sums and self.chance(0.4):
            return self.say(f"{self.pick(scope.sums)} += 0.1 * {self.real(scope)}")
        if not targets:
            return self.assign(scope)
        buffer = self.pick(targets)
        role, element = scope.roles[buffer], self.element(scope, buffer, writing=True)
        if buffer.is_int:
            value = f"{self.integer(scope)} % 3"
            return self.say(f"ti.atomic_max({element}, {value})" if role == "max" else f"{element} += {value}")
        value = self.real(scope, varied=not buffer.constant)
        if role == "max":
            return self.say(f"ti.atomic_max({element}, ti.sin({value} + {self.integer(scope)}))")
        if self.wide and role not in ("add", "spread") and not buffer.constant and self.chance(0.3):
            return self.on_one_element(scope, element, value)
        forms = ["{} += 0.2 * ti.sin({})", "{} -= 0.1 * ti.tanh({})"]
        if role not in ("add", "spread"):
            forms += ["{} = ti.sin({})", "{} = ti.tanh({})", "{} *= 0.9 * ti.cos({})", "ti.atomic_min({}, ti.sin({}))"]
            if not buffer.constant and self.chance(0.1):
                scope.floats.append(self.name("old"))
                return self.say(f"{scope.floats[-1]} = ti.atomic_add({element}, 0.2 * ti.sin({value}))")
        return self.say(self.pick(forms).format(element, value))

    def on_one_element(self, scope, element, value):
        held = self.name("held")
        self.say(f"{held} = 0.0")
        with self.suite(f"if {self.condition(scope)}:"):
            if self.chance(0.5):
                self.say(f"{held} = {element}")
                self.say(f"{element} = 0.0")
            else:
                self.say(f"{element} = 0.5 * ti.sin({value})")
        if self.chance(0.6):
            with self.suite("else:"):
                self.say(f"{element} {self.pick(['=', '+='])} 0.1 * {self.leaf(scope, True)}")
        scope.floats.append(held)

    def branch(self, scope):
        with self.suite(f"if {self.condition(scope)}:"):
            self.statements(scope.inner())
        if self.chance(0.4):
            with self.suite("else:"):
                self.statements(scope.inner())

    def loop_exits(self, scope):
        return ("break", "continue", *(kind for kind in scope.exits if kind == "return"))

    def serial_loop(self, scope):
        index, start = self.name("k"), f"{self.integer(scope)} % 3"
        space = self.pick(["3", "1, 3", f"{self.integer(scope)} % 4", f"{start}, 3", f"{start}, {start} + 2"])
        if scope.own and scope.depth == 1 and self.chance(0.3):
            return self.long_loop(scope, index)
        with self.suite(f"for {index} in range({space}):"):
            self.statements(scope.inner(ints=[*scope.ints, index], exits=self.loop_exits(scope)))
        return None

    def long_loop(self, scope, index):
        """Along the last axis of a grid, which invites vectorising this loop and not the parallel one."""
        grids = [b for b, role in scope.roles.items() if role == "read" and b.shape == (self.m, self.n)]
        inner = scope.inner(ints=[*scope.ints, index], exits=("continue",), depth=3)
        with self.suite(f"for {index} in range({self.integer(scope)} % 2, {self.n}):"):
            for grid in grids:
                inner.floats.append(self.name("x"))
                self.say(f"{inner.floats[-1]} = ti.sin({grid.name}[{scope.own[-1][0]} % {self.m}, {index}])")
                self.say(f"{self.pick(inner.floats)} += 0.1 * {inner.floats[-1]}")
            self.write(inner)

    def while_loop(self, scope):
        count = self.name("count")
        self.say(f"{count} = 0")
        with self.suite(f"while {count} < {self.random.randint(1, 4)} and {self.condition(scope)}:"):
            self.say(f"{count} += 1")
            self.statements(scope.inner(ints=[*scope.ints, count], exits=self.loop_exits(scope)))

    def leave(self, scope):
        kind = self.pick(scope.exits)
        with self.suite(f"if {self.condition(scope)}:"):
            self.say(f"return {self.real(scope)}" if kind == "return" else kind)

    # Expressions

    def readable(self, scope, keep):
        return [buffer for buffer, role in scope.roles.items() if role not in ("add", "spread", "max") and keep(buffer)]

    def element(self, scope, buffer, writing=False):
        role, own = scope.roles[buffer], [index for index, _, _ in scope.own]
        at = [self.index(scope, extent) for extent in buffer.shape]
        if role in ("stencil", "spread") or (role in ("read", "add", "max", "slices") and self.chance(0.4)):
            for axis, (index, start, stop) in zip(range(len(at))[::-1], scope.own[::-1], strict=False):
                if stop + start <= buffer.shape[axis]:
                    at[axis] = self.near(index, start, buffer.shape[axis])
        if role == "own":
            leading = buffer.shape[: len(own)] == tuple(start + stop for _, start, stop in scope.own)
            at = own + at[len(own) :] if leading else at[: -len(own)] + own
        elif role == "shuffled":
            at = [f"shuffle[{own[0]}]"]
        elif role == "red":
            at = [*own[:-1], own[-1] + ("" if writing or not scope.own[-1][1] else self.pick(["", " + 1", " - 1"]))]
        elif role == "slices":
            slices = buffer.shape[0]
            step = self.pick(["1", "1", f"1 + t % {slices - 1}"])
            at = [f"t % {slices}", *own] if writing else [f"(t + {step}) % {slices}", *at[1:]]
        component = f"[{self.pick([0, 1, f'{self.integer(scope)} % 2'])}]" if buffer.components else ""
        return f"{buffer.name}[{', '.join(at) or None}]{component}"

    def near(self, index, margin, extent):
        if self.chance(0.75):
            return f"{index} + {self.random.randint(-margin, margin)}"
        shifted = f"{index} + {self.random.randint(-2, 2)}"
        return self.pick([f"({shifted}) % {extent}", *[f"ti.max(0, ti.min({shifted}, {extent - 1}))"] * 2])

    def index(self, scope, extent):
        return self.pick([str(self.random.randrange(extent)), f"{self.integer(scope)} % {extent}"])

    def integer(self, scope):
        tables = [buffer for buffer, role in scope.roles.items() if buffer.is_int and role in ("read", "any")]
        name = self.pick(scope.ints)
        if tables and self.chance(0.25):
            return f"table[{name} % {self.n}]"
        if scope.floats and self.chance(0.1):
            return f"ti.floor(2.6 + 2.0 * ti.sin({self.pick(scope.floats)}), ti.i32)"
        return self.pick([name, name, f"({name} + {self.pick(scope.ints)})", f"(2 * {name} + 1)"])

    def leaf(self, scope, varied):
        if not varied:
            return self.pick([self.number(), f"(0.1 * {self.pick(scope.ints)})"])
        buffers = self.readable(scope, lambda buffer: not buffer.is_int)
        if buffers and self.chance(0.55):
            buffer = self.pick(buffers)
            reads = [self.element(scope, buffer) for _ in range(1 + (scope.roles[buffer] == "stencil"))]
            return f"({' + 0.5 * '.join(reads)})"
        if scope.vectors and self.chance(0.5):
            return f"{self.pick(scope.vectors)}[{self.integer(scope)} % 3]"
        return self.pick([*scope.floats, *scope.floats, *scope.frozen, self.number()])

    def real(self, scope, depth=2, varied=True):
        def operand():
            return self.real(scope, depth - 1, varied)

        if depth == 0 or self.chance(0.2):
            return self.leaf(scope, varied)
        if self.functions and scope.own and self.chance(0.15):
            return f"helper({operand()}, {self.integer(scope)})"
        if self.chance(0.1):
            return self.pick(["({1} if {0} else {2})", "ti.select({}, {}, {})"]).format(
                self.condition(scope), operand(), operand()
            )
        if self.chance(0.15):
            return self.pick(_UNARY).format(operand())
        return self.pick(_BINARY[:4] if self.chance(0.6) else _BINARY).format(operand(), operand())

    def condition(self, scope):
        def simple():
            if self.chance(0.4):
                return f"{self.integer(scope)} {self.pick(['% 2 == 0', '% 3 != 1', '< 2', '> 1', '> 6'])}"
            return f"{self.leaf(scope, True)} {self.pick('<>')} {self.number()}7"

        return f"({simple()} {self.pick(['and', 'or'])} {simple()})" if self.chance(0.2) else simple()
