"""Seeded random loops whose indices come from tables and counters, so that only a test at launch can tell a race.

Most tables are free of races or miss that by one entry, and a kernel may change one between two launches. A race runs
in index order, so a test that passes wrongly changes the result. A program has the same form as those of `generate.py`.
"""

from tests.fuzz.generate import Writer


def generate_lookups(seed):
    return _LookupWriter(seed).program()


class _LookupWriter(Writer):
    def program(self):
        n = self.n = self.pick([5, 16, 18, 33, 40])
        shapes = {"a": (5 * n,), "b": (5 * n,), "x": (5 * n,), "rows": (2 * n, 3), "wide": (2 * n, 19), "top": (4,)}
        arrays = [name for name in shapes if self.chance(0.25)]
        for name, shape in shapes.items():
            self.say(f"{name} = ti.{'ndarray' if name in arrays else 'field'}(ti.f64, {shape}, needs_grad=True)")
        tables = self.tables()
        for name, table in tables.items():
            self.say(f"{name} = ti.field(ti.{self.pick(['i32'] * 4 + ['i64', 'i16'])}, {len(table)})")
        self.say("loss = ti.field(ti.f64, (), needs_grad=True)")
        self.say(f"DATA = dict(loss=loss, {', '.join(f'{name}={name}' for name in [*shapes, *tables])})")
        self.say(f"TABLES = {tables}", "@ti.kernel")
        with self.suite(
            f"def kernel(t: ti.i32, n: ti.i32{''.join(f', {name}: ti.types.ndarray()' for name in arrays)}):"
        ):
            self.loop()
        self.say("@ti.kernel")
        with self.suite("def change():"):
            name = self.pick(["ids", "ids", "starts", "others"])
            self.say(f"{name}[{self.random.randrange(n)}] = {name}[{self.random.randrange(n)}]")
            self.say(*(f"count[{k}] = 0" for k in range(4)))
        with self.suite("def run():"):
            for launch in range(2):
                self.say(*["change()"] * (launch and self.chance(0.7)))
                self.say(f"kernel({self.random.randrange(2)}, {n}{''.join(f', {name}' for name in arrays)})")
        return "\n".join(self.lines) + "\n"

    def tables(self):
        n, draw = self.n, self.random
        places = draw.sample(range(2 * n - 1), 2 * n - 1)
        ids, others = places[:n], [draw.choice(places[n : n + 3]) for _ in range(n)]
        lengths = [draw.randrange(4) for _ in range(n)]
        starts = self.pick([sorted, list])(4 * k for k in draw.sample(range(n), n))
        k = draw.randrange(n)
        flaws = [(ids, ids[k - 1]), (others, ids[k - 1]), (others, ids[k]), (starts, starts[k - 1] + 1)]
        flaws += [(lengths, 4), (self.pick([ids, starts]), self.pick([-1, 9 * n]))]
        if self.chance(0.45):
            table, entry = self.pick(flaws)
            table[k] = entry
        cells = [k % 4 for k in draw.sample(range(n), n)]
        return {"ids": ids, "others": others, "starts": starts, "lengths": lengths, "cells": cells, "count": [0] * 4}

    def loop(self):
        n = self.n
        heads = [f"i in range({n})"] * 3 + ["i in range(n)", "i in range(t, n)", f"i in range(lengths[0], {n})"]
        head = self.pick([*heads, "i in reversed(range(n))", *[f"g, h in ti.ndrange({n // 2}, 2)"] * 2])
        with self.suite(f"for {head}:"):
            self.say(*[self.pick(["i = 2 * g + h", f"i = g + {n // 2} * h"])] * head.startswith("g"))
            if self.chance(0.3):
                with self.suite(f"if {self.condition('a[ids[i]]')}:"):
                    self.say("continue")
            for _ in range(self.pick([1, 1, 2])):
                self.pick([self.row, self.neighbours, *[self.listed, self.segment, self.counted] * 2])()
            if self.chance(0.3):
                update = self.pick(["loss[None] += {}", "ti.atomic_max(top[cells[i]], {})", "top[t] += {}"])
                self.say(update.format(self.value("x[i]", self.pick(["x[ids[i]]", "a[ids[i]]"]))))

    def value(self, *reads):
        return " * ".join(f"ti.cos({read} + {self.number()})" for read in reads)

    def condition(self, written):
        tests = ["x[i] > 0.1234", f"{written} > 0.1234", "cells[i] % 2 == t", "lengths[i] > 1", "i % 3 == 0"]
        return self.pick([self.pick(tests), f"{self.pick(tests)} {self.pick(['and', 'or'])} {self.pick(tests)}"])

    def update(self, place, *reads):
        value = self.value(*self.random.sample(reads, self.pick([1, min(2, len(reads))])))
        forms = [f"{place} = {value}", f"{place} += 0.3 * {value}", f"{place} = ti.sin({place}) * {value}"]
        self.say(self.pick([*forms, *forms, f"ti.atomic_min({place}, {value})"]))

    def listed(self):
        own = self.pick(["ids[i]"] * 4 + ["2 * ids[i] + t", "ids[i] // (t + 1)", "ids[ids[i] % n]", "i * 7 % n"])
        for _ in range(self.pick([1, 2, 3])):
            place = self.pick([f"a[{own}]"] * 3 + [f"b[{own}]", "a[others[i]]"])
            if place == "a[others[i]]":
                self.say(f"{place} += 0.1 * {self.value('x[i]')}")
            else:
                self.update(place, f"a[{own}]", "a[others[i]]", f"x[{own}]", "x[others[i]]")
        if self.chance(0.1):
            self.say("ids[i] = ids[i] ^ 1")

    def row(self):
        self.say("p = ids[i]")
        if self.chance(0.5):
            with self.suite(f"for j in range({self.pick([3, 't + 1'])}):"):
                return self.update("rows[p, j]", "rows[p, (j + 1) % 3]", "rows[others[i], j]", "x[p + j]", "x[p]")
        if self.chance(0.3):  # a race, if any, is along an axis too short for lanes
            return self.update("rows[ids[i // 2], i % 2 + 1]", "rows[ids[i // 2], i % 2]", "x[i]")
        columns = self.pick([(0, 1), ("t", "1 - t"), ("t", 1), ("t", "cells[i] % 3")])
        return self.update(f"rows[p, {columns[0]}]", *(f"rows[{k}, {columns[1]}]" for k in ("p", "others[i]", "i")))

    def neighbours(self):
        """Elements side by side in a long row, some of them written between two reads."""
        first, row = self.random.randrange(3), self.pick(["p", "p", "others[i]"])
        self.say("p = ids[i]", "total = 0.0")
        for column in self.random.sample([*range(first, first + 5), 17, 18], 7):
            self.say(f"total += ti.sin(wide[{row}, {column}] + {self.number()})")
            self.say(*[f"wide[p, {first + self.random.randrange(5)}] = ti.cos(total)"] * self.chance(0.15))
        self.update(self.pick(["a[p]", "b[i]"]), "total")

    def segment(self):
        self.say("first = starts[i]", "carried = 1.0", *["a[first] = 1.0"] * self.chance(0.4))
        steps = self.pick(["by itself"] * 3 + ["first", "last"])
        self.say(*{"first": ["s = first - 1"], "last": ["s = first"]}.get(steps, []))
        heads = {"first": "while s + 1 < first + lengths[i]:", "last": "while s < first + lengths[i]:"}
        with self.suite(heads.get(steps, "for s in range(first, first + lengths[i]):")):
            self.say(*["s += 1"] * (steps == "first"), f"carried *= {self.value(self.pick(['x[s]', 'a[s]']))}")
            if self.chance(0.4):
                with self.suite(f"if {self.pick(['carried < 0.4321', self.condition('a[s]')])}:"):
                    self.say(self.pick(["break", "break", "break" if steps == "last" else "continue"]))
            self.update(self.pick(["a[s + 1]", "a[s + 1]", "a[s]", "b[s]"]), "a[s]", "x[s]", "carried")
            if self.chance(0.4):
                self.say("rows[ids[i], 0] += 0.2 * carried")
            self.say(*["s += 1"] * (steps == "last"))
        self.update("rows[ids[i], 1]", "carried", "rows[ids[i], 0]")

    def counted(self):
        n, cell = self.n, self.pick(["0", "t", "cells[i]", "cells[i]"])
        heads = ["if True:", f"if {self.condition('b[i]')}:", "for k in range(ti.min(lengths[i], 2)):"]
        with self.suite(self.pick(heads)):
            for _ in range(self.pick([1, 1, 2])):
                own = self.pick([cell] * 4 + ["3", "(cells[i] + 1) % 4"])
                self.say(f"slot = ti.atomic_add(count[{own}], {self.pick([1, 1, 1, 2, 'lengths[i] % 2'])})")
                place = f"b[slot + {n} * ({own})]" if self.chance(0.7) else "b[slot]"
                with self.suite(f"if slot < {self.pick([n, n, n // 2])}:"):
                    self.update(place, "x[i]", "x[slot]", "0.1 * slot")
                    self.say(*["count[2] += 1"] * self.chance(0.15))
