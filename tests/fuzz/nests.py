"""Seeded random loop nests: sums of products in any order and layout, scatters by data, scans, and chosen indices.

Some write what they read, or leave their fields. A program has the same form as those of `generate.py`.
"""

from contextlib import ExitStack

from tests.fuzz.generate import Writer


def generate_nests(seed):
    return _NestWriter(seed).program()


class _NestWriter(Writer):
    def program(self):
        self.shapes, self.tables = {}, {}
        lengths = {"i": [4, 5, 8, 9, 11], "j": [8, 9, 12, 16, 17], "k": [8, 9, 16], "c": [2, 3]}
        self.extents = {name: self.pick(options) for name, options in lengths.items()}
        self.is_dynamic = self.chance(0.35)
        self.indent = 1
        self.pick(
            [*[self.products] * 4, self.nearest, self.scatter, self.scatter, self.walls, self.search, *[self.scan] * 2]
        )()
        body, self.lines, self.indent = self.lines, [], 0
        arrays = [name for name in self.shapes if self.is_dynamic and self.chance(0.6)]
        for name, shape in self.shapes.items():
            self.say(f"{name} = ti.{'ndarray' if name in arrays else 'field'}(ti.f64, {shape}, needs_grad=True)")
        self.say(*(f"{name} = ti.field(ti.i32, {len(table)})" for name, table in self.tables.items()))
        self.say("loss = ti.field(ti.f64, (), needs_grad=True)", f"TABLES = {self.tables}")
        self.say(f"DATA = dict(loss=loss, {', '.join(f'{name}={name}' for name in [*self.shapes, *self.tables])})")
        params = [*(f"n{name}: ti.i32" for name in self.extents), *(f"{name}: ti.types.ndarray()" for name in arrays)]
        self.say("@ti.kernel", f"def kernel(t: ti.i32, {', '.join(params)}):", *body)
        sizes = [self.pick([n] * 30 + [n - 3, n - 1, 1, 0, -2, n + 1]) for n in self.extents.values()]
        self.say("def run():", f"    kernel({', '.join(map(str, [self.pick([0, 1]), *sizes, *arrays]))})")
        return "\n".join(self.lines) + "\n"

    def span(self, name):
        stop = f"n{name}" if self.is_dynamic and self.chance(0.7) else self.extents[name]
        return f"({self.pick([0] * 6 + [1, 't'])}, {stop})"

    def loops(self, stack, names, *, together=False):
        if together and len(names) > 1:
            stack.enter_context(
                self.suite(f"for {', '.join(names)} in ti.ndrange({', '.join(map(self.span, names))}):")
            )
            return
        for name in names:
            stack.enter_context(self.suite(f"for {name} in range{self.span(name)}:"))

    def element(self, names):
        """Of a new field, with the counters on its axes in any order, shifted, reversed, added or flattened."""
        axes = [(name, self.extents[name]) for name in self.random.sample(names, len(names))]
        index, extent = axes[0]
        axes[0] = self.pick(
            [axes[0]] * 8
            + [(f"{index} + t", extent + 1), (f"{extent - 1} - {index}", extent), (f"2 * {index}", 2 * extent)]
        )
        if len(axes) > 1 and self.chance(0.2):
            (one, rows), (other, columns) = axes.pop(), axes.pop()
            axes.append(
                self.pick([(f"{one} + {other}", rows + columns), (f"({one}) * {columns} + {other}", rows * columns)])
            )
        if self.chance(0.15):
            axes.insert(0, (self.pick(["t", "1 - t", "1"]), 2))
        name = self.name("x")
        self.shapes[name] = tuple(extent for _, extent in axes)
        return f"{name}[{', '.join(index for index, _ in axes)}]"

    def products(self):
        extra = ["c"] * self.chance(0.3)
        self.extents["i"] = 4 if extra else self.extents["i"]
        left, right = self.element(["i", "k"]), self.element(["k", "j", *extra])
        out = self.element(["i", "j", *extra * self.chance(0.5)])
        if self.chance(0.15):  # another slice of the output, or the same one
            name, n = self.name("x"), max(self.extents.values())
            self.shapes[name], out, left = (2, n, n), f"{name}[t, i, j]", f"{name}[{self.pick(['1 - t', '0'])}, i, k]"
        term = self.pick(["{} * {}"] * 4 + ["0.2 * ({} - {}) ** 2", "{} * (0.5 - {})", "{} * ti.sin({})"])
        term = "0.1 * " * ("[t, i, j]" in out) + term.format(left, right)
        with ExitStack() as outer:
            if self.chance(0.3):
                order = self.random.sample(["i", "j", "k"], 3) + extra
                count = self.pick([1, 2, 3])
                self.loops(outer, order[:count], together=True)
                self.loops(outer, order[count:])
                return self.guarded(f"{out} {self.pick(['+=', '+=', '-='])} {term}")
            self.loops(outer, [*self.random.sample(["i", "j"], 2), *extra * ("c" in out)], together=self.chance(0.7))
            self.say(f"total = {self.pick(['0.0', self.element(['j'])])}")
            with ExitStack() as inner:
                self.loops(inner, extra * ("c" not in out))
                space = self.pick(
                    [self.span("k")] * 5 + [f"(ti.min({name} + 1, {self.extents['k']}))" for name in "ij"]
                )
                inner.enter_context(self.suite(f"for k in range{space}:"))
                self.guarded(f"total += {term}")
            value = self.pick(["total", "ti.tanh(total)", "ti.max(total, 0.01)", "total * total"])
            self.say(f"{self.pick([f'{out} =', f'{out} =', f'{out} +=', 'loss[None] +='])} {value}")
            return None

    def guarded(self, line, beyond_k="j"):
        if self.chance(0.8):
            return self.say(line)
        tests = [f"k < {beyond_k}", "i + k > 3", "k != i", "t == 0", f"{self.element(['i', 'k'])} > 0.1"]
        with self.suite(f"if {self.pick(tests)}:"):
            return self.say(line)

    def nearest(self):
        with ExitStack() as outer:
            self.loops(outer, ["i"])
            self.say("best = 99.0")
            with ExitStack() as inner:
                self.loops(inner, ["j"])
                self.say("far = 0.0")
                with self.suite(f"for k in range{self.span('k')}:"):
                    term = f"({self.element(['i', 'k'])} - {self.element(['j', 'k'])}) ** 2"
                    self.say(self.pick([f"far += {term}", f"far = 0.9 * ti.sin(far) + {term}"]))
                self.say(self.pick(["best = ti.min(best, far)", "best += ti.select(far < 5.0, far, 0.0)"]))
            self.say(f"{self.element(['i'])} = best")

    def search(self):
        self.extents["j"] = self.pick([9, 40, 70])
        names = self.pick([["j"], ["j"], ["c", "j"]])
        start, out, table = self.element(names), self.element(names), self.element(["k"])
        with ExitStack() as stack:
            self.loops(stack, names, together=True)
            self.say(f"v = {start}", *[f"{self.pick([out, start])} = 0.5"] * self.chance(0.3))
            if self.chance(0.3):
                with self.suite(f"if v < {self.number()}:"):
                    self.say("continue")
            with self.suite(f"if {self.pick(['v', 'v', start])} > {self.number()}:"):
                with self.suite(f"for k in range{self.span('k')}:"):
                    self.say(f"v = 0.8 * ti.sin(v + {table})")
                    if self.chance(0.4):
                        with self.suite("if v < -0.3:"):
                            self.say("break")
                self.say(*["loss[None] += v"] * self.chance(0.4))
            self.say(f"{out} {self.pick(['=', '+='])} v * v")

    def scatter(self):
        count, sides = self.pick([40, 64, 97]), self.pick([(70,), (9, 20), (20, 3), (6, 5, 9)])
        self.extents["i"], self.shapes["grid"] = count, (2, *sides)
        for axis, side in enumerate(sides):
            low = self.random.randrange(side - 1)
            table = [
                self.random.randrange(*self.pick([(side - 1,), (low, min(low + 4, side - 1))])) for _ in range(count)
            ]
            self.tables[f"cell{axis}"] = self.pick([table, sorted(table), [low] * count])
        if self.chance(0.2):
            self.tables["cell0"][self.random.randrange(count)] = self.pick([-1, sides[0], 2**31 - 1, -(2**31)])
        mass, is_gather = self.element(["i"]), self.chance(0.3)
        with ExitStack() as stack:
            self.loops(stack, ["i"])
            if self.chance(0.4):
                inside = f"0 <= cell0[i] and cell0[i] < {sides[0] - 1}"
                stack.enter_context(self.suite(f"if {self.pick([inside, inside, f'{mass} > 0.1'])}:"))
            if has_loop := self.chance(0.3):
                stack.enter_context(self.suite("for c in range(2):"))
            update = self.pick(["{} += {}"] * 5 + ["ti.atomic_max({}, {})"])
            for _ in range(self.pick([1, 2, 3])):
                steps = [self.pick([0, 1, *"cc" * has_loop]) for _ in sides]
                place = f"grid[t, {', '.join(f'cell{axis}[i] + {step}' for axis, step in enumerate(steps))}]"
                line = (
                    f"loss[None] += {place} * {mass}"
                    if is_gather
                    else update.format(place, f"{self.number()} * {mass}")
                )
                self.say(line)

    def scan(self):
        rows, length = self.extents["i"], self.extents["k"]
        layout = self.pick(["i, {}", "i, {}", "{}, i", f"i * {length + self.pick([0, 1, 3])} + {{}}"])
        self.shapes["y"] = (max(rows, length) + 3,) * 2 if "," in layout else ((rows + 1) * (length + 3),)
        ahead, behind = self.pick([("k + 1", "k"), ("k + 2", "k + 1"), (f"{length - 1} - k", f"{length} - k")])

        def place(usual):
            return f"y[{layout.format(self.pick([usual] * 14 + [ahead, behind, 'k + 2', 'k + t', '1']))}]"

        with ExitStack() as stack:
            self.loops(stack, ["i"])
            self.loops(stack, ["k"])
            for _ in range(self.pick([1, 1, 2])):
                value = self.pick(["0.5 * {} + {}", "ti.sin({} * {})"]).format(place(behind), self.element(["i", "k"]))
                self.guarded(f"{place(ahead)} {self.pick(['=', '=', '+='])} {value}", "5")
            self.say(*[f"loss[None] += {place(behind)} ** 2"] * self.chance(0.3))

    def walls(self):
        rows, columns = self.extents["i"], self.extents["j"] = self.pick([(9, 8), (17, 9), (3, 33)])
        self.tables["free"] = [int(self.chance(0.7)) for _ in range(rows * columns)]
        self.shapes["p"], self.shapes["q"] = [(2, rows, columns)] * 2
        with ExitStack() as stack:
            self.loops(stack, ["i", "j"], together=True)
            for _ in range(self.pick([1, 2])):
                a, b = self.name("a"), self.name("b")
                for name, index, extent in ((a, "i", rows), (b, "j", columns)):
                    step = self.pick([-1, 0, 1, 2, "t", 2**31 - 2])
                    self.say(f"{name} = ti.max(0, ti.min({extent - 1}, {index} + {step}))")
                if self.chance(0.7):
                    with self.suite(f"if free[{a} * {columns} + {b}] == 0:"):
                        self.say(f"{a} = i", f"{b} = j")
                near, own = f"p[t, {a}, {b}]", f"{self.pick(['q[t', 'q[t', 'p[1 - t', 'p[t'])}, i, j]"
                self.say(self.pick([f"{own} += ti.sin({near})", f"{own} = 0.5 * {near}", f"{near} += ti.sin({own})"]))
