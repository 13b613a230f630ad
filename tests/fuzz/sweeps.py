"""Seeded random loops that update a field in place: triangular loops, folds, transposes and coloured sweeps.

Each is race-free or misses that narrowly, by an offset, a comparison or an integer that wraps. A race runs in index
order, so a proof that claims too much changes the result. A program has the same form as those of `generate.py`.
"""

from tests.fuzz.generate import Writer

LEAST, GREATEST = -(2**31), 2**31 - 1


def generate_sweeps(seed):
    return _SweepWriter(seed).program()


class _SweepWriter(Writer):
    def program(self):
        n = self.n = self.pick([6, 9, 12, 17, 18])
        for name, shape in (("u", (n, n)), ("a", (4 * n + 4,))):
            self.say(f"{name} = ti.{self.pick(['field'] * 3 + ['ndarray'])}(ti.f64, {shape}, needs_grad=True)")
        kinds = ["ti.types.ndarray()" if "ndarray" in line else "ti.template()" for line in self.lines]
        self.say(f"ids = ti.field(ti.i32, {n})", "loss = ti.field(ti.f64, (), needs_grad=True)")
        self.say("DATA = dict(loss=loss, u=u, a=a, ids=ids)")
        self.say(f"TABLES = dict(ids={[self.random.randrange(1, n - 2) for _ in range(n)]})")
        self.say("@ti.kernel")
        with self.suite(f"def kernel(u: {kinds[0]}, a: {kinds[1]}, t: ti.i32, n: ti.i32, far: ti.i32):"):
            self.say(f"k = {self.pick(['t'] * 5 + ['ids[t]', 't + far + far', 't + 2 * far', 'ti.max(t, 1)'])}")
            self.size = self.pick(["n", n, n])
            self.pick([self.triangle, self.triangle, self.swap, self.fold, self.mirror, self.colours, self.colours])()
        with self.suite("def run():"):
            for _ in range(2):
                self.say(f"kernel(u, a, {self.random.randrange(1, n - 2)}, {n}, {self.pick([0, LEAST])})")
        return "\n".join(self.lines) + "\n"

    def near(self, text, usual=0):
        """Mostly the text plus its usual offset, and sometimes one more or less."""
        offset = usual + (self.pick([-1, 1]) if self.chance(0.15) else 0)
        return f"{text} + {offset}" if offset else text

    def update(self, place, *reads):
        value = " * ".join(f"ti.cos({read} + {self.number()})" for read in reads)
        self.say(self.pick([f"{place} = {value}", f"{place} -= 0.3 * {value}", f"{place} = ti.sin({place}) * {value}"]))

    def beside(self, index):
        """A range and a condition that mean to keep the index off `k`."""
        size, after, before = self.size, self.near("k", 1), self.near("k")
        ranges = [f"({after}, {size})"] * 4 + [f"(0, {before})", f"(ti.max({after}, 2), {size})"]
        ranges += [f"({after} + far + far, {size})", f"(2 * k + 1, {size})"]
        if self.chance(0.65):
            return self.pick(ranges), "True"
        conditions = [f"{index} {self.pick(['!=', '!=', '>', '<', '>='])} {before}", f"not {before} == {index}"]
        conditions += [f"{index} - k > 0", f"{index} + {GREATEST - 3} > k + {GREATEST - 3}", f"{index} + far > k + far"]
        return f"(0, {size})", self.pick(conditions)

    def triangle(self):
        (rows, in_rows), (columns, in_columns) = self.beside("i"), self.beside("j")
        reads = [f"u[i, {self.near('k')}]", f"u[{self.near('k')}, j]", "u[k, k]", "u[j, k]"]
        reads = self.random.sample(reads, self.pick([1, 2, 3]))
        if self.chance(0.4):
            with (
                self.suite(f"for i, j in ti.ndrange({rows}, {columns}):"),
                self.suite(f"if {in_rows} and {in_columns}:"),
            ):
                return self.update("u[i, j]", *reads)
        with self.suite(f"for i in range{rows}:"), self.suite(f"if {in_rows}:"):
            self.say("ratio = u[i, k] * u[k, k]")
            columns = self.pick([columns] * 3 + ["(k + 1, i + 1)", "(k, i)"])
            with self.suite(f"for j in range{columns}:"), self.suite(f"if {in_columns}:"):
                self.update("u[i, j]", "ratio", *reads)
            if self.chance(0.4):
                self.update(self.pick(["u[i, k]", "a[i]"]), "ratio", self.pick(["a[k]", "u[k, i]"]))
        return None

    def swap(self):
        other = self.pick(["ids[k]", "ids[k]", "k + 1", "ids[j]"])
        with self.suite(f"for j in range({self.pick(['k', 1])}, {self.size} - 1):"):
            here, there = "u[k, j]", f"u[{other}, {self.near('j')}]"
            self.say(f"{here}, {there} = {there}, {self.pick(['{}', 'ti.sin({})']).format(here)}")

    def fold(self):
        half = self.pick(["k", "k", "2 * k", "(k + n) // 2", "n"])
        self.say(f"half = {half}")
        partners = [self.near("i + half", 0), self.near("2 * half - i", -1), "i + half + far + far", "2 * i + half"]
        with self.suite(f"for i in range({self.near('half')}):"):
            self.update(*self.random.sample(["a[i]", f"a[{self.pick(partners[: 3 + (half != '2 * k')])}]"], 2))

    def mirror(self):
        size = f"{self.size} - 1"
        heads = [(f"for i, j in ti.ndrange((1, {size}), (1, {size})):", f"if j {self.pick('<>')} {self.near('i')}:")]
        heads += [(f"for i in range(1, {size}):", f"for j in range(1, {self.near('i')}):")]
        heads += [(heads[0][0], self.pick(["if i != j:", "if i + far > j + far:", "if i - j >= 2:"]))]
        outer, inner = self.pick(heads)
        with self.suite(outer), self.suite(inner):
            self.update("u[i, j]", f"u[{self.near('j')}, {self.near('i')}]", *["u[j, j]"] * self.chance(0.3))

    def colours(self):
        n = self.n
        edge = self.pick(["{}", "{}", f"({{}}) % {n}", "({}) % n", f"ti.min(ti.max({{}}, 0), {n - 1})"])
        first = int(edge == "{}")
        steps = self.random.sample([(-1, 0), (1, 0), (0, -1), (0, 1)], 3) + [(1, -1)] * self.chance(0.15)
        reads = [f"u[{edge.format(f'i + {di}')}, {edge.format(f'j + {dj}')}]" for di, dj in steps]
        axis = f"({first}, {self.size} - {first})"
        if self.chance(0.3):
            shift = self.pick(
                ["(i + k) % 2", "(i + k) % 2", "(i ^ k) & 1", "k % 2", "(i + k) % 3 % 2", "(i + far) % 2"]
            )
            with self.suite(f"for i, h in ti.ndrange({axis}, {(n - 2 * first) // 2}):"):
                self.say(f"j = {first} + 2 * h + {shift}")
                return self.update("u[i, j]", *reads)
        tests = [
            "(i + j) % 2 == k % 2",
            "(i + j + k) % 2 == 0",
            "(i + j) & 1 == k & 1",
            "(i + j + k) % 2",
            "(i ^ j) & 1",
        ]
        tests += ["(i + j) % 2 != k", "(i + j) % 2 != k % 2", "(i + 2 * j) % 3 == k % 3", "(i + j) % 3 != 1"]
        tests += ["i % 2 == k % 2", f"(i + j + {GREATEST - 6}) % 3 == 0", "(i + j) % 2 == ids[i] % 2", "i % 2 == j % 2"]
        with self.suite(f"for i, j in ti.ndrange({axis}, {axis}):"), self.suite(f"if {self.pick(tests)}:"):
            return self.update("u[i, j]", *reads)
