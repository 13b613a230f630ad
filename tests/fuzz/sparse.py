"""Random trees of sparse levels, and kernels and host code that fill, read, visit and deactivate them.

A loop over active cells has no stated order, so its body has no race. A loop over a range may have any.
"""

import contextlib
import math
import random
from unittest import mock

from adcc.lang import registry
from adcc.lang.sparse import levels
from adcc.runtime import memory

N = 24
FEATURES = {
    "pointer levels": r"\.pointer\(",
    "nested pointer levels": r"(?s)level\d = \S+\.pointer\(.*level\d = \S+\.pointer\(",
    "bitmasked levels": r"\.bitmasked\(",
    "sparse offsets": r"offset=",
    "lists in sparse levels": r"lists = level",
    "appends": r"ti\.append\(",
    "deactivation in kernels": r"ti\.deactivate\(level",
    "emptied lists": r"ti\.deactivate\(lists",
    "deactivate_all": r"deactivate_all",
    "is_active": r"is_active",
    "activation while visiting": r"for [ij, ]+ in [stv]:\n.*\n? +[stv]\[\(",
    "sparse writes by Python": r"(?s)def run.* [st]\[[-\d, ]+\] \+?= ",
    "sparse from_numpy": r"[st]\.from_numpy",
}


def small_limits(seed):
    """Half of the programs get the levels that adcc adds to large layouts."""
    limits = {"_LARGEST_TABLE": 3, "_SPLIT_TABLE": 3, "_LARGEST_UNPOOLED_LISTS": 0}
    return mock.patch.multiple(levels, **limits) if seed % 2 else contextlib.nullcontext()


def forget_sparse_fields():
    """As if nothing had ever been written, which a program cannot bring about for a bitmasked cell."""
    tops = {field._home.node._level.path[0] for field in registry.placed_fields() if field._home.host}
    for level in (level for top in tops for level in top.subtree() if level.sparse):
        grids = [*level.fields(), *([level.marks] if level.kind != "dense" else [])]
        pools = [level.pool] if level.kind == "pointer" else []
        storages = [getattr(pool, name) for pool in pools for name in ("used", "top", "state", "spare")]
        dense = [field._storage for field in registry.live_fields()]  # a branch may have no sparse level
        for storage in (*storages, *dense, *(grid.storage for grid in grids)):
            for array in storage.channels:
                if array is not None:
                    memory.zero(array)


class _Program:
    def __init__(self, rng, is_chain):
        self.rng, self.is_chain, self.rank = rng, is_chain, rng.choice([1, 2])
        self.header, self.levels, self.appended = [], [], 0
        self.axes = ("ti.i", "ti.ij")[self.rank - 1]
        self.names = ", ".join("ij"[: self.rank])
        self.layout()

    def declare(self, make):
        needs = "True" if self.is_chain else self.rng.choice(["True", "True", "None"])
        return f"{make}, needs_grad={needs})"

    def layout(self):
        rng, above, shape = self.rng, "ti.root", [1] * self.rank
        kinds = [rng.choice(["pointer", "pointer", "bitmasked", "dense"]) for _ in range(rng.choice([1, 2, 2, 3]))]
        kinds[0] = "pointer" if set(kinds) == {"dense"} else kinds[0]
        for number, kind in enumerate(kinds):
            most = (8, 4, 3)[len(kinds) - 1] * (2 if self.rank == 1 else 1)
            factors = [rng.randint(2 if not number else 1, most) for _ in shape]
            shape = [size * factor for size, factor in zip(shape, factors, strict=True)]
            self.header.append(f"level{number} = {above}.{kind}({self.axes}, {tuple(factors)})")
            self.levels.append((above := f"level{number}", kind, shape))
        self.shape = shape
        self.offset = [rng.randint(-9, 3) for _ in shape] if rng.random() < 0.3 else [0] * self.rank
        offset = f", offset={tuple(self.offset)}" * any(self.offset)
        self.header += [f"{name} = {self.declare('ti.field(ti.f64')}" for name in "ste"]
        self.header.append(f"v = {self.declare('ti.Vector.field(2, ti.f64')}")
        self.header.append(f"{above}.place(s, v{offset})")
        if rng.random() < 0.3 and len(kinds) > 1:  # a branch of its own
            kind = rng.choice(["dense", "pointer", "bitmasked"])
            self.header.append(f"twig = level{len(kinds) - 2}.{kind}({self.axes}, {tuple(factors)})")
            above = "twig"
        self.header.append(f"{above}.place(t{offset})")
        holder, _, self.lists = rng.choice([self.levels[0], (f"ti.root.dense({self.axes}, 3)", "", [3] * self.rank)])
        self.header += [f"lists = {holder}.dynamic(ti.k, {rng.choice([72, 80, 96])})", "lists.place(e)"]
        self.sparse = [level for level in self.levels if level[1] != "dense"]

    # Expressions

    def integer(self, index):
        options = [index, f"ids[{index} % {N}]", f"{index} * {self.rng.randint(2, 7)}", f"{index} // 3", "4"]
        return self.rng.choice(options + [f"ti.floor(x[{index} % {N}] * 9, ti.i32)"] * self.may_read_x)

    def cell(self, index, shape=None, margin=0):
        offset = [0] * self.rank if shape else self.offset
        pairs = zip(shape or self.shape, offset, strict=True)
        return [f"({self.integer(index)} + {self.rng.randrange(5)}) % {n - margin} + {start}" for n, start in pairs]

    def element(self, index, fields="stv"):
        name = self.rng.choice(fields)
        return f"{name}[{', '.join(self.cell(index))}]" + f"[{self.rng.randrange(2)}]" * (name == "v")

    def value(self, *terms):
        a, b = (self.rng.choice(terms) for _ in range(2))
        return self.rng.choice([f"ti.sin({a} * {b} + 0.3)", f"0.5 * {a}", f"ti.cos({a}) * {b} * 0.7"])

    def write(self, name, cell, value):
        value = f"ti.Vector([{value}, 0.2])" if name == "v" else value
        return f"{name}[{', '.join(cell)}] {self.rng.choice(['=', '+=', '+='])} {value}"

    # Statements

    def statement(self, p):
        rng, (level, _, shape) = self.rng, self.rng.choice(self.sparse)
        at, in_list = f"[{', '.join(self.cell(p, shape))}]", f"[{', '.join(self.cell(p, self.lists))}]"
        item = f"e[{', '.join(f'at[{axis}]' for axis in range(self.rank))}, q] / (1 + q)"
        scatter = self.write(rng.choice("stv"), self.cell(p), self.value(f"x[{p}]", f"y[{p}]"))
        options = [
            *[[scatter]] * 3,
            *[[f"y[{p}] += {self.value(self.element(p), f'x[{p}]')}"]] * 3,
            [self.write(rng.choice("st"), self.cell(p), self.value(self.element(p), f"x[{p}]"))],
            [f"if x[{p}] > 0.1:", f"    {scatter}"],
            [f"if {self.element(p)} > 0.0123:", f"    {scatter}"],
            [f"x[{p}] += 0.1 * ti.sin(y[{p}])", scatter],
            [f"for q in range(ids[{p}] % 3):", f"    {self.write('s', self.cell(f'({p} + q)'), f'x[{p}] * 0.5')}"],
            [f"if ti.is_active({level}, {at}):", f"    y[{p}] += 0.25 * x[{p}]"],
            [f"if not ti.is_active({level}, {at}):", f"    {scatter}"],
            [f"ti.activate({level}, {at})"],
            [f"if {p} % 4 == 1:", f"    ti.deactivate({level}, {at})"],
            [f"if {p} % 8 == 2:", f"    ti.deactivate(lists, {in_list})"],
            [f"at = {in_list}", "for q in range(ti.length(lists, at)):", f"    y[{p}] += 0.1 * {item}"],
        ]  # fmt: skip
        if min(self.shape) > 2:
            options += [self.stencil(p)] * 3
        if self.appended < 2 and rng.random() < 0.2:
            self.appended += 1
            return [f"ti.append(lists, {in_list}, {self.value(f'x[{p}]', f'y[{p}]')})"]
        return rng.choice(options)

    def stencil(self, p):
        digits, name = "ab"[: self.rank], self.rng.choice("stv")
        cell = [f"at[{axis}] + {digit}" for axis, digit in enumerate(digits)]
        lines = [f"at = [{', '.join(self.cell(p, margin=2))}]"]
        lines += ["    " * axis + f"for {digit} in ti.static(range(3)):" for axis, digit in enumerate(digits)]
        return [*lines, "    " * self.rank + self.write(name, cell, f"x[{p}] * (0.1 + 0.1 * a)")]

    def over_range(self):
        count = self.rng.choice([1, 1, 1, 2])
        return [f"for p in range({N}):", *(f"    {line}" for _ in range(count) for line in self.statement("p"))]

    def serial(self):
        return [f"p = {self.rng.randrange(N)}", *self.statement("p"), *self.statement("p")]

    def over_cells(self):
        rng, own = self.rng, self.names.split(", ")
        (source, target), over = rng.sample("st", 2), rng.choice("stv")
        pairs = zip(own, self.offset, self.shape, strict=True)
        near = [f"({name} - {start} + {rng.randint(-2, 2)}) % {size} + {start}" for name, start, size in pairs]
        here, there = f"{source}[{self.names}]", f"{source}[{', '.join(near)}]"
        bodies = [
            [self.write(target, own, self.value(here, there, f"{target}[{self.names}]", "x[3]"))],
            [f"{target}[{', '.join(near)}] += {self.value(here, 'y[1]')}"],
            [f"if {here} > 0.0123:", f"    {target}[{', '.join(near)}] += {here} * {here}"],
            [f"v[{self.names}] = v[{self.names}] * ti.cos({here})"],
            [f"y[(i * 5) % {N}] += 0.1 * ti.sin({here} + 0.2)"],
        ]
        return [f"for {self.names} in {over}:", *(f"    {line}" for line in rng.choice(bodies))]

    def over_level(self):
        level, _, shape = self.rng.choice(self.sparse)
        parts = zip(self.names.split(", "), self.shape, shape, self.offset, strict=True)
        first = ", ".join(f"{name} * {fine // coarse} + {start}" for name, fine, coarse, start in parts)
        test = self.rng.choice([f"s[{first}] < 0.0123", "i % 2 == 0"])
        return [f"for {self.names} in {level}:", f"    if {test}:", f"        ti.deactivate({level}, [{self.names}])"]

    def kernel(self, name):
        lines = []
        for _ in range(self.rng.choice([1, 1, 2])):
            self.may_read_x = self.rng.random() < 0.5
            make = self.rng.choice([self.over_range] * 5 + [self.over_cells] * 3 + [self.over_level, self.serial])
            lines += ["if ti.static(True):", *(f"    {line}" for line in make())]
        return ["@ti.kernel", f"def {name}():", *(f"    {line}" for line in lines)]

    def host(self):
        rng = self.rng
        at = ", ".join(str(start + rng.randrange(size)) for start, size in zip(self.offset, self.shape, strict=True))
        wipes = [f"{name}.deactivate_all()" for name in ("ti.root", "lists", *(level[0] for level in self.levels))]
        others = [f"s[{at}] = x[2] * y[5]", f"t[{at}] += x[4]", f"y[7] = s[{at}] + y[7]", "s.fill(0.3)", "v.fill(x[1])"]
        others += ["s.from_numpy(out.to_numpy())", "t.from_numpy(s.to_numpy())", "out.from_numpy(t.to_numpy())"]
        return rng.choice(wipes if self.is_chain or rng.random() < 0.4 else others)

    def source(self):
        kernels = [self.kernel(f"kernel{number}") for number in range(self.rng.choice([2, 3]))]
        shifted = ", ".join(f"{name} - {start}" for name, start in zip("ij", self.offset, strict=False))
        steps = [f"kernel{number}()" for number in range(len(kernels))]
        steps += [self.rng.choice(steps) for _ in range(0 if self.appended == 2 else 2)]
        for _ in range(self.rng.choice([0, 1, 2, 3])):
            steps.insert(self.rng.randrange(1, len(steps) + 1), self.host())
        size = math.prod(self.shape)
        return "\n".join(
            [
                f"x, y = (ti.field(ti.f64, {N}, needs_grad=True) for _ in range(2))",
                f"out, ids = ti.field(ti.f64, {tuple(self.shape)}, needs_grad=True), ti.field(ti.i32, {N})",
                "loss = ti.field(ti.f64, (), needs_grad=True)",
                "DATA = dict(x=x, y=y, out=out, ids=ids, loss=loss)",
                *self.header,
                *(line for kernel in kernels for line in kernel),
                "@ti.kernel\ndef touch():",
                f"    for p in range({N}):\n        loss[None] += 0.01 * x[p] * y[p]",
                f"    for {self.names} in {f'ti.ndrange{tuple(self.shape)}' if self.rank > 1 else f'range({size})'}:",
                f"        loss[None] += 0.001 * out[{self.names}]",
                "@ti.kernel\ndef show():",
                f"    for {self.names} in s:\n        out[{shifted}] += 1 + s[{self.names}] * v[{self.names}].sum()",
                f"    for {self.names} in t:\n        out[{shifted}] += 2 + ti.sin(t[{self.names}])",
                f"    for {self.names}, k in e:\n        loss[None] += 0.1 + 0.01 * (k + i) * e[{self.names}, k]",
                "def run():",
                *(f"    {step}" for step in ("touch()", *steps, "show()")),
                "",
            ]
        )  # fmt: skip


def generate_sparse(seed, *, is_chain=False):
    return _Program(random.Random(f"sparse {seed}"), is_chain).source()
