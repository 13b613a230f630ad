"""Seeded random loops, aimed at the index analyses and at offload's strategies.

They may race, since a race runs in index order, and a few leave their fields, which must be an error. Their integers
wrap on purpose. A program has the same form as those of `generate.py`, and `TABLES` fills its integer fields.
"""

from dataclasses import dataclass
from typing import NamedTuple

from tests.fuzz.generate import Declarations, Writer

LEAST, GREATEST = -(2**31), 2**31 - 1
_FACTORS = [1103515245, 2**31 - 1, 2**30, 2**30 + 1, 1431655766, 65536, 100_000_007, -1640531535]
_STYLES = [
    "own",
    "stencil",
    "stencil",
    "bands",
    "mixed",
    "mixed",
    "wrapping",
    "wrapping",
    "flat",
    "rows",
    "segments",
    "slices",
]


class Counter(NamedTuple):
    name: str
    top: int  # it runs from 0 to at most this


@dataclass
class Scope:
    counters: list
    floats: list
    can_jump: bool = False
    cost: int = 1

    def inner(self, *counters, **changes):
        return Scope(
            [*self.counters, *counters], [*self.floats], **{"can_jump": self.can_jump, "cost": self.cost} | changes
        )


def generate_loops(seed, *, undeclared=0.0):
    return _LoopWriter(seed, undeclared).program()


class _LoopWriter(Writer):
    def __init__(self, seed, undeclared):
        super().__init__(seed)
        self.declarations = Declarations(seed, undeclared)
        self.style = self.pick(_STYLES)
        # Some lengths fill vectors and chunks exactly, and some miss by one.
        n = self.n = self.pick([2, 3, 4, 8, 15, 16, 17, 32, 33, 48, 64, 65, 128, 131])
        self.h, self.w = self.pick([(2, 16), (16, 2), (4, 8), (3, 17), (17, 3), (16, 8), (9, 9), (18, 1)])
        self.long = 3 * n + self.pick([8, 9, 32, *[1030] * 6 * (self.style == "segments")])
        self.shapes = {
            **dict.fromkeys("abc", (self.long,)),
            "e": (n,),
            "s": (self.pick([1, 5, 16, 40]),),
            "p": (3, n + 8),
            **dict.fromkeys("uvz", (self.h + 4, self.w + 4)),
            "f": (self.h * self.w + self.pick([0, 2]),),
            "g": (self.h * self.w + 2,),
            **dict.fromkeys("mr", (n + 1, self.pick([24, 25]))),
        }
        self.used = {}

    def program(self):
        names = [self.kernel() for _ in range(self.pick([1] * 7 + [2]))]
        body, self.lines = self.lines, []
        arrays = [name for name in self.used if self.chance(0.3)]
        for name in self.used:
            opening = f"ti.{'ndarray' if name in arrays else 'field'}(ti.f64, {self.shapes[name]}"
            self.say(*self.declarations.lines(name, opening))
        tables = {name: table for name, table in self.tables().items() if any(f"{name}[" in line for line in body)}
        for name, table in tables.items():
            kind = self.pick(["i32", "i32", "i64", "u32", "i16", "u16", *["i8", "u8"] * (max(table) < 128)])
            self.say(f"{name} = ti.field(ti.{kind}, {len(table)})")
        self.say("loss = ti.field(ti.f64, (), needs_grad=True)")
        data = [*self.used, *tables, *self.declarations.twins]
        self.say(f"DATA = dict(loss=loss, {', '.join(f'{name}={name}' for name in data)})")
        self.say(f"TABLES = {tables}")
        self.lines += [
            line.replace("ARRAYS", "".join(f", {name}: ti.types.ndarray()" for name in arrays)) for line in body
        ]
        with self.suite("def run():"):
            self.say(*self.declarations.before)
            for name in [*names, *[self.pick(names)] * self.pick([0, 0, 1])]:
                far = self.pick([GREATEST, GREATEST, LEAST, GREATEST - 5, 2**30, 65536, -2 * 10**9, 7, -3])
                numbers = [self.n, self.w, self.random.randrange(4), far, LEAST, GREATEST]
                self.say(f"{name}({', '.join(map(str, numbers + arrays))})")
            self.say(*self.declarations.after)
        return "\n".join(self.lines) + "\n"

    def tables(self):
        n, draw = self.n, self.random
        lengths = [draw.randrange(4) for _ in range(n + 2)]
        starts = [sum(lengths[:k]) for k in range(n + 2)]
        starts[n // 2] = max(starts[n // 2] - 5 * self.chance(0.25), 0)
        anywhere = [draw.randrange(n) for _ in range(n + 2)]
        ids = self.pick([anywhere, sorted(anywhere), [*draw.sample(range(n), n), 0, 0]])
        return {"ids": ids, "few": lengths, "starts": starts}

    def kernel(self):
        name = self.name("kernel")
        kinds = {part: self.pick(["ti.i32"] * 7 + ["ti.i64"]) for part in ("n", "w", "t")}
        self.say("@ti.kernel")
        kinds |= dict.fromkeys(("far", "low", "high"), "ti.i32")
        with self.suite(f"def {name}({', '.join(f'{k}: {v}' for k, v in kinds.items())}ARRAYS):"):
            for _ in range(self.pick([1] * 5 + [2])):
                self.top_loop()
        return name

    # Loops

    def top_loop(self):
        style = self.style
        is_grid = style == "flat" or (style in ("own", "stencil", "bands", "mixed") and self.chance(0.35))
        pools = {
            "flat": "fg",
            "rows": "mras",
            "segments": "abc",
            "slices": "p",
            "stencil": "uvz" if is_grid else "abcp",
        }
        pool = list(pools.get(style) or ("uvzsf" if is_grid else "abceeps"))
        self.random.shuffle(pool)
        pool = list(dict.fromkeys(pool))
        self.writes = pool[: self.pick([1, 1, 2]) if len(pool) > 2 else 1]
        self.reads = (
            pool[:3] if self.chance({"own": 0.6, "slices": 1}.get(style, 0.25)) else pool[len(self.writes) :][:3]
        )
        self.updates = self.pick([["+="], ["+=", "-="], ["+="], ["="], ["=", "+="], ["max"], ["+=", "=", "min", "*="]])
        self.places, self.slice_kind = [], self.random.randrange(3)
        if self.chance(0.08):
            self.say("ti.loop_config(serialize=True)")
        head, counters, alias = self.grid_head() if is_grid else self.line_head()
        with self.suite(f"for {head}:"):
            if alias:
                self.say(alias)
            scope = Scope(counters, [])
            if self.chance(0.3 if style == "flat" else 0.08):
                with self.suite(f"if {self.condition(scope)}:"):
                    self.say("continue")
            if style in ("rows", "segments"):
                self.inner_loop(scope, 1)
            else:
                self.block(scope, self.pick([0, 1, 1, 2]))
                if self.chance(0.5):
                    self.update(scope)

    def line_head(self):
        n, first, alias = self.n, self.pick([0, 0, 1]), ""
        spaces = [f"range({first}, {n})"] * 4 + ["range(n)", "range(n)", "range(t, n)", "range(1, n - 1)"]
        spaces += [f"range({first}, n, 2)", "range(n - 1, -1, -1)", "reversed(range(n))", "range(few[0], n)"]
        head = f"i in {self.pick(spaces[:6] if self.style == 'segments' else spaces)}"
        if self.chance(0.35 if self.style == "wrapping" else 0.05):  # at an end of its type
            start, stop = self.pick(
                [
                    ("high - n", "high"),
                    ("low", "low + n"),
                    (GREATEST - n, GREATEST),
                    (LEAST, LEAST + n),
                    ("far", "far + n"),
                    (2**63 - 1 - n, 2**63 - 1),
                ]
            )
            space = self.pick(["range({}, {})", "range({}, {})", "reversed(range({}, {}))"])
            head = f"shifted in {space.format(start, stop)}"
            alias = f"i = shifted - ({start})"
        return head, [Counter("i", n - 1)], alias

    def grid_head(self):
        h, w, first = self.h, self.w, self.pick([0, 0, 1])
        heads = [
            f"i, j in ti.ndrange({h}, w)",
            f"i, j in ti.ndrange(({first}, {h}), {w})",
            f"j, i in ti.ndrange({w}, {h})",
        ]
        heads.append(f"i, j in ti.ndrange(ti.min({h}, n), {self.pick(['w', w])})")
        return self.pick(heads), [Counter("i", h - 1), Counter("j", w - 1)], ""

    def inner_loop(self, scope, depth):
        (i, top), name = scope.counters[0], self.name("k")
        count = self.pick([16, 17, 23] if self.style == "rows" and scope.cost == 1 else [2, 3, 4])
        spaces = [(f"range({count})", count - 1)] * 4 + [
            (f"range(1, {count})", count - 1),
            (f"range(ti.min(w, {count}))", count),
        ]
        if self.style != "rows":
            spaces += [("range(t)", 2), (f"range({count - 1}, -1, -1)", count - 1), (f"range({i} % {count})", count)]
            spaces += [(f"range({i}, {i} + {count})", top + count), (f"range(ti.max({i} - 2, 0), {i} + 2)", top + 2)]
        if top < self.n and self.style != "rows":
            spaces += [(f"range(few[{i}])", 2), (f"range(ids[{i}], ids[{i}] + few[{i}])", self.n + 3)]
            spaces += [(f"range(starts[{i}], starts[{i} + 1])", 3 * self.n + 2)] * (
                40 if self.style == "segments" else 2
            )
        space, reach = self.pick(spaces)
        total, wide = self.name("total"), self.style == "wrapping" and self.chance(0.4)
        if wide:
            space = self.pick(["range(-2000000000, 2000000000, 1000000000)", "range(low, high, 1073741824)"] * 2 + [
                "range(high, low, -2000000000)", "range(far, far + 3)", "range(far - 2, far)", "range(high - 2, high)"
            ])  # fmt: skip
        self.say(f"{total} = 0.0")
        with self.suite(f"for {name} in {space}:"):
            if wide:
                self.say(f"{name}r = {name} % 5")
            inner = scope.inner(
                Counter(f"{name}r", 4) if wide else Counter(name, reach), can_jump=True, cost=scope.cost * count
            )
            if self.chance(0.6):
                self.block(inner, depth - 1) if self.chance(0.5) else self.update(inner)
            self.say(
                self.pick([f"{total} += {{}}"] * 4 + [f"{total} = 0.5 * ti.sin({total}) + {{}}"]).format(
                    self.real(inner)
                )
            )
        scope.floats.append(total)
        self.update(scope, total)

    # Statements

    def block(self, scope, depth):
        for _ in range(self.pick([1, 1, 2])):
            roll = self.random.random()
            if depth > 0 and roll < 0.15:
                self.branch(scope, depth)
            elif depth > 0 and roll < 0.27 and scope.cost < 8:
                self.inner_loop(scope, depth)
            elif roll < (0.5 if self.style == "own" else 0.37):
                self.both_arms(scope)
            elif roll < (0.75 if self.style == "own" else 0.45):
                self.read_then_clear(scope)
            elif roll < (0.7 if self.style == "wrapping" else 0.47):
                self.guarded_by_bounds(scope)
            elif roll < 0.75 and scope.can_jump and self.chance(0.2):
                with self.suite(f"if {self.condition(scope)}:"):
                    self.say(self.pick(["continue", "continue", "break"]))
            else:
                self.update(scope)

    def branch(self, scope, depth):
        for head in [f"if {self.condition(scope)}:", *["else:"] * self.chance(0.4)]:
            with self.suite(head):
                self.block(scope.inner(), depth - 1)

    def both_arms(self, scope):
        place, name = self.place(scope, self.writes), self.name("given")
        self.say(f"{name} = {self.real(scope, 0)}")
        for head in (f"if {self.condition(scope)}:", "else:"):
            with self.suite(head):
                self.say(f"{place} = {name}") if self.chance(0.4) else self.update(scope, name, place)

    def read_then_clear(self, scope):
        place, name = self.place(scope, self.writes), self.name("held")
        self.say(f"{name} = {self.pick(['0.0', '1.0', self.real(scope, 0)])}")
        with self.suite(f"if {self.pick(['True', self.condition(scope), self.condition(scope)])}:"):
            self.say(f"{name} = {place}")
            self.say(f"{place} = 0.0")
        scope.floats.append(name)
        self.update(scope, name)

    def guarded_by_bounds(self, scope):
        """A hash that is used wherever it happens to land in the field."""
        lines = [name for name in self.writes + self.reads if len(self.shapes[name]) == 1]
        if not lines:
            return self.update(scope)
        target, name = self.pick(lines), self.name("slot")
        self.used[target] = None
        self.say(f"{name} = {self.wild(scope)}")
        with self.suite(f"if 0 <= {name} and {name} < {self.shapes[target][0] - 1}:"):
            place = f"{target}[{name} + {self.pick([0, 0, 1])}]"
            return self.update(scope, place=place) if target in self.writes else self.update(scope, place)

    def update(self, scope, operand=None, place=None):
        kind, place = self.pick(self.updates), place or self.place(scope, self.writes)
        value = self.real(scope) if operand is None else f"{operand} * {self.pick(['0.5', self.real(scope, 0)])}"
        if kind in ("max", "min"):
            self.say(f"ti.atomic_{kind}({place}, ti.sin({value} + 0.1 * {scope.counters[0].name}))")
        elif kind == "*=":
            self.say(f"{place} *= 1 + 0.01 * ti.sin({value})")
        elif set(self.reads) & set(self.writes):  # it must not grow
            self.say(f"{place} {kind} {0.6 if kind == '=' else 0.02} * ti.sin({value})")
        else:
            self.say(f"{place} {kind} {value}")

    # Expressions

    def real(self, scope, depth=2):
        if depth == 0 or self.chance(0.3):
            return self.pick(scope.floats) if scope.floats and self.chance(0.3) else self.place(scope, self.reads)
        forms = ["0.4 * ({} - {})", "0.4 * ({} + {})", "0.3 * {}", "{} * {}"]
        forms += ["0.5 * ti.sin({})", "ti.cos({}) * ti.sin({})"] * (self.style != "stencil")
        form = self.pick(forms)
        return form.format(*(self.real(scope, depth - 1) for _ in range(form.count("{}"))))

    def place(self, scope, names):
        self.is_reading = names is self.reads
        visible = {counter.name for counter in scope.counters}
        earlier = [text for name, needs, text in self.places if name in names and needs <= visible]
        if earlier and self.chance(0.05 if self.style == "slices" else 0.25):
            return self.pick(earlier)
        name = self.pick(names)
        self.used[name], shape = None, self.shapes[name]
        if name == "p":
            slices = (
                ["(t + 1) % 2", "(t + 1) % 3", "(far + 1) % 3"] if self.is_reading else ["t % 2", "t % 3", "far % 3"]
            )
            indices = [slices[self.slice_kind] if self.chance(0.9) else self.pick([*slices, "1"])]
            indices.append(self.index(scope, shape[1], scope.counters[0]))
        elif name in "fg" and len(scope.counters) > 1 and scope.counters[1].name == "j":
            row = self.pick(["w", "w", self.w])
            indices = [f"i * {row} + j + {self.pick([0, 0, 1, 2][: 2 + shape[0] - self.h * self.w])}"]
        else:
            along = (
                [scope.counters[0], scope.counters[-1]]
                if len(shape) == 2
                else [self.pick(scope.counters[-1:] * 2 + scope.counters)]
            )
            indices = [self.index(scope, extent, counter) for extent, counter in zip(shape, along, strict=True)]
        self.places.append((name, visible, f"{name}[{', '.join(indices)}]"))
        return self.places[-1][2]

    def index(self, scope, extent, counter):
        """One that is nearly always within the extent."""
        (i, top), (j, other) = counter, self.pick(scope.counters)
        c, k = self.pick([0, 0, 1, 1, 2, 3, 4, 7, 16]), self.pick([2, 3, 4, 5, 8])
        near = [(f"{i} + {shift}", top + shift) for shift in range(4)]
        usual = {
            "own": [(i, top)] * 3 + [(f"2 * {i} + {c % 2}", 2 * top + 1), (f"3 * {i} + {c % 3}", 3 * top + 2)],
            "stencil": near,
            "bands": [
                *near,
                (f"{i} // 2 + {c % 2}", top),
                (f"ti.max({i} - {c % 3}, 0)", top),
                (f"{i} + {j}", top + other),
            ],
            "slices": [(i, top)] * 2 + near[1:2] * self.is_reading,
            "rows": [(i, top)],
            "segments": [(i, top)],
        }.get(self.style, [])
        affine = [
            *near, (f"{i} + t", top + 3), (f"{top + c} - {i}", top + c), (f"{i} + {j}", top + other), (f"{c}", c),
            (f"{i} - {j} + {other}", top + other), (f"{i} * {other + 1} + {j}", (top + 1) * (other + 1) - 1), ("t", 3),
            (f"{i} * {other} + {j}", (top + 1) * other), (f"3 * {i} + {c}", 3 * top + c), (f"t * 2 + {i}", top + 6),
        ]  # fmt: skip
        bent = [
            (f"{i} // {k} + {c}", top // k + c), (f"{i} % {k}", k - 1), (f"({i} + {c}) % {extent}", 0),
            (f"{i} ^ 1", top + 1), (f"({i} - t) % {extent}", 0), (f"ti.max({i} - {c}, 0)", top),
            (f"ti.min({i} + {c}, {extent - 1})", 0), (f"{i} >> 1", top), (f"abs({i} - {c})", top + c),
            (f"ti.select({i} > {c}, {i} - {c}, {i})", top), (f"{i} % w", self.w),
            (f"{i} // {k} * {k} + ({i} + 1) % {k}", top + k), (f"({i} + {c}) % n", self.n - 1), (f"{i} // w", top),
        ]  # fmt: skip
        looked_up = [
            (f"ids[{i}]", self.n),
            (f"ids[{i}] + {j}", self.n + other),
            (f"few[{i}]", 3),
            (f"{i} + few[{i}]", top + 3),
        ]
        looked_up += [(f"3 * ids[{i}] + {c % 3}", 3 * self.n)]
        wrapping = [
            (f"({self.wild(scope)}) % {extent}", 0), (f"({i} + far) % {extent}", 0),
            (f"{i} + low + low + {c}", top + c), (f"{i} + high + high + 2", top),
            (f"low * 2 + 3 * {i} + {c % 3}", 3 * top + 2), (f"{i} * 65536 * 65536 + {c}", c),
            (f"{i} * {2**30} // {2**30} + 2", 3), (f"{i} * {GREATEST} * {GREATEST}", top),
            (f"t * {2**30} * 4 + {i}", top), (f"ti.cast({i} * 37, ti.u8) % {extent}", 0),
            (f"(ti.cast({i} * 9, ti.i8) + 128) // 32", 7), (f"{i} * low * 2 + {j}", other),
            (f"ti.cast({i}, ti.u32) + {c}", top + c), (f"ti.min(ti.max({self.wild(scope)}, 0), {extent - 1})", 0),
            (f"(ti.cast({i} + far, ti.i64) - far) % {extent}", 0), (f"ti.cast({i} + {2**32}, ti.i32)", top),
            (f"({i} + far) // 2 % {extent}", 0), (f"(ti.cast({i}, ti.u32) - 1) % {extent}", 0),
        ]  # fmt: skip
        if self.chance(0.03 if self.style == "wrapping" else 0.002):
            large = self.pick([100_000_000, 2**30, 50_000_001])
            return self.pick(
                [
                    f"{i} * {large} // {large * max(top, 1) // max(extent - 1, 1) + 1}",
                    f"{i} + far",
                    f"{i} + {extent - top}",
                ]
            )
        options = (
            affine
            + bent
            + looked_up * (top < self.n)
            + wrapping * (4 if self.style == "wrapping" else self.chance(0.2))
        )
        fitting = [text for text, most in usual if most < extent] if self.chance(0.93) else []
        return self.pick(fitting or [text for text, most in options if most < extent])

    def wild(self, scope):
        """An integer that wraps."""
        i, j, factor = self.pick(scope.counters).name, self.pick(scope.counters).name, self.pick(_FACTORS)
        return self.pick(
            [
                f"{i} * {factor}", f"{i} * {factor} + {j}", f"{i} * {2**30} + t", f"{i} * low + {j} // 2",
                f"{i} + far", f"{i} - far", f"{i} + far + far", f"{i} * far", f"3 * {i} + low * 2",
                f"({i} + high) + (high - {j})", f"({i} << 29) + {j}", f"-({i} + low)", f"{i} * {factor} // 268435456",
                f"3 * {i} - t", f"far * 2 + {i} * 5",
            ]
        )  # fmt: skip

    def condition(self, scope):
        (i, top), (j, _) = self.pick(scope.counters), self.pick(scope.counters)
        c = self.random.randint(0, top + 1)
        data = f"{self.place(scope, self.reads)} {self.pick('<>')} 0.1234"
        plain = [
            data, data, data, data, f"{i} % 2 == t % 2", f"({i} + {j}) % 2 == 0", f"{i} % 3 != 1", f"{i} < {c}",
            f"{i} >= {c}", f"{i} == {c}", f"{i} != {j}", f"{i} < {j}", f"{i} + 2 < n", f"{i} > t", "t > 1",
            f"{i} - {j} >= 2", f"{i} // 4 < {c // 4}", *[f"few[{i}] > 1", f"ids[{i}] < {i}"] * (top < self.n),
        ]  # fmt: skip
        wrapping = [
            f"{self.wild(scope)} {self.pick(['<', '>=', '>', '<='])} {self.pick([0, 0, c, 'n', i])}",
            f"{i} + high >= high", f"{i} + {GREATEST - c} < 0", f"low + {c} - {i} < 0",
            f"ti.cast({i} - {c}, ti.u32) < 3", f"({i} + far) % 3 == 0", f"ti.cast({i} * 16, ti.i8) < 0",
            f"{i} * {self.pick(_FACTORS)} {self.pick(['<', '>='])} 0",
        ]  # fmt: skip
        options = plain + wrapping * (5 if self.style == "wrapping" else self.chance(0.3))
        one, other = self.pick(options), self.pick(options)
        return self.pick([one, one, one, f"not ({one})", f"{one} and {other}", f"{one} or {other}"])
