"""Many small launches that overwrite rows, columns and corners, which arguments and tables pick.

The tape must save exactly enough of them, and must know which gradients they leave zero.
"""

import random

_HEADER = """
N = {n}
u, v = (ti.field(ti.f64, (N, N), needs_grad=True) for _ in range(2))
h = ti.Vector.field(2, ti.f64, (N, N), needs_grad=True)
p, q = (ti.ndarray(ti.f64, (N, N), needs_grad={declared}) for _ in range(2))
table, picks = ti.field(ti.i32, N), ti.ndarray(ti.i32, (2, N))
loss = ti.field(ti.f64, (), needs_grad=True)
DATA = dict(u=u, v=v, h=h, p=p, q=q, table=table, picks=picks, loss=loss)
TABLES = dict(picks={picks})
Array = ti.types.ndarray()
@ti.kernel
def turn(k: ti.i32):
    for i in range(N):
        table[i] = (table[i] + k + i) % N
"""
_OPERATIONS = [
    *("({} + {})", "({} - {})", "({} * {})", "({} & {})", "({} | {})", "({} ^ {})", "ti.min({}, {})", "ti.max({}, {})"),
    *("({} // 3)", "({} // -2)", "({} % 3)", "({} >> 1)", "({} << 29)", "({} * 1103515245)", "abs({})", "(-{})"),
    *("ti.cast({}, ti.i8)", "ti.cast({}, ti.u16)", "ti.select({} < {}, 1, 4)", "ti.select({} >= {}, k, 2)"),
]  # fmt: skip


class _Kernel:
    def __init__(self, rng):
        self.rng, self.takes_arrays, self.lines = rng, rng.random() < 0.3, []
        self.scalars = ["k", "k", "table[k]", *["picks[1, k]"] * self.takes_arrays]
        self.arrays = ["u", "u", "v", "h", *["a", "a", "b"] * self.takes_arrays]
        for _ in range(rng.choice([1, 1, 2, 3])):
            rng.choice([self.loop] * 4 + [self.serial])()

    def number(self, depth=2):
        if not depth or self.rng.random() < 0.3:
            return self.rng.choice([*self.scalars, "shift"])
        return self.rng.choice(_OPERATIONS).format(self.number(depth - 1), self.number(depth - 1))

    def fixed(self):
        """An index that no loop moves."""
        return self.rng.choice([*self.scalars, "(k + 1) % N", "0", "N - 1", f"ti.cast({self.number()}, ti.i32) % N"])

    def element(self, counters):
        indices = [*counters, *(self.fixed() for _ in range(2 - len(counters)))]
        indices = [self.fixed() if self.rng.random() < 0.25 else index for index in indices]
        self.rng.shuffle(indices)
        array = self.rng.choice(self.arrays)
        return f"{array}[{', '.join(indices)}]" + f"[{self.rng.randrange(2)}]" * (array == "h")

    def update(self, counters):
        target, (a, b) = self.element(counters), (self.element(counters) for _ in range(2))
        value = self.rng.choice([f"ti.sin({a} * {b} + rate)", f"0.5 * {a}", f"ti.cos({target}) * {a} * 0.7", "0.25"])
        return self.rng.choice([f"{target} = {value}"] * 2 + [f"{target} += 0.3 * ti.sin({value})"])

    def serial(self):
        name = f"m{len(self.lines)}"
        self.lines += [f"{name} = {self.fixed()}", self.update([])]
        if self.rng.random() < 0.5:
            self.lines += [f"table[{self.rng.choice(['k', self.fixed()])}] = {self.fixed()}", self.update([])]
        self.scalars.append(name)

    def loop(self):
        counters = ["i", "j"][: self.rng.choice([1, 1, 2])]
        ends = ["0, N", "1, N - 1", "k + 1, N", "0, k", "k, N", "table[k], N"]
        for depth, counter in enumerate(counters):
            self.lines.append("    " * depth + f"for {counter} in range({self.rng.choice(ends)}):")
        indent = "    " * len(counters)
        if self.rng.random() < 0.25:
            self.lines.append(f"{indent}if {self.rng.choice([self.number(), 'i'])} {self.rng.choice(['>', '!='])} 2:")
            indent += "    "
        self.lines += [f"{indent}table[i] = (table[i] + 1) % N"] * (self.rng.random() < 0.15)
        self.lines += [indent + self.update(counters) for _ in range(self.rng.choice([1, 1, 2]))]

    def source(self, name):
        params = "k: ti.i32, rate: ti.f32" + ", a: Array, b: Array, picks: Array" * self.takes_arrays
        return "\n    ".join([f"@ti.kernel\ndef {name}({params}):", *self.lines])


def generate_steps(seed):
    rng = random.Random(f"steps {seed}")
    n = rng.choice([7, 8, 11])
    picks = [[rng.randrange(n) for _ in range(n)] for _ in range(2)]
    kernels = {f"step{number}": _Kernel(rng) for number in range(rng.choice([1, 2, 3]))}
    body = []
    for name, kernel in kernels.items():
        arrays = rng.choice([", p, q, picks", ", *((p, q), (q, p))[k % 2], picks"]) * kernel.takes_arrays
        body.append(f"{name}({rng.choice(['k', 'k', 'N - 1 - k', '2 * k % N'])}, 0.1 * k{arrays})")
    body += [line for line in ("turn(k)", "table[k] = 3 * k % N", "shift = k // 3") if rng.random() < 0.25]
    rng.shuffle(body)
    run = "\n        ".join(["def run():\n    global shift\n    shift = 0\n    for k in range(N):", *body])
    header = _HEADER.format(n=n, picks=picks, declared=rng.choice([True, True, None]))
    return "\n".join([header, *(kernel.source(name) for name, kernel in kernels.items()), run, ""])
