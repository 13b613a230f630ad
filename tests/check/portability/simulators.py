"""Seeded random simulators in the manner of DiffTaichi: a time axis, and one simple loop in each kernel.

They keep Taichi's documented rules. With `slips`, some steps take a liberty, which may or may not change the gradient.
A program has the same form as those of `tests/fuzz/generate.py`.
"""

from tests.fuzz.generate import Writer

_UNARY = [
    "ti.sin({})", "ti.cos({})", "ti.tanh({})", "ti.abs({})", "ti.exp(-({}) ** 2)", "ti.sqrt(1.0 + ({}) ** 2)",
    "ti.log(2.0 + ti.cos({}))", "ti.max({}, 0.0)", "({}) ** 2", "squash({})",
]  # fmt: skip
_BINARY = ["({} + {})", "({} - {})", "({} * {})", "({} * {})", "({} / (1.5 + ({}) ** 2))", "ti.min({}, {})"]
_HEAD = """\
T, N = {steps}, {size}
x, v = (ti.Vector.field(2, ti.f64, (T + 1, N), needs_grad=True) for _ in range(2))
x0 = ti.Vector.field(2, ti.f64, N, needs_grad=True)
w = ti.field(ti.f64, (N, N), needs_grad=True)
k = ti.field(ti.f64, N, needs_grad=True)
c, table = ti.field(ti.f64, N), ti.field(ti.i32, N)
loss = ti.field(ti.f64, (), needs_grad=True)
DATA = dict(x0=x0, w=w, k=k, c=c, table=table)
@ti.func
def squash(a):
    return a / (1.0 + ti.abs(a))
@ti.kernel
def start():
    for i in range(N):
        x[0, i], v[0, i] = x0[i], ti.Vector([0.1, -0.2]) * k[i]
@ti.kernel
def measure():
    for i in range(N):
        loss[None] += (x[T, i] - c[i]).norm_sqr()"""


def generate_simulator(seed, *, slips=False):
    return _SimulatorWriter(seed, slips).program()


class _SimulatorWriter(Writer):
    def __init__(self, seed, slips):
        super().__init__(seed)
        self.slips = slips
        self.sources = ["x[t, {}][0]", "x[t, {}][1]", "v[t, {}][0]", "k[{}]", "c[{}]"]  # what a step may read
        self.calls = []

    def slip(self, probability):
        return self.slips and self.chance(probability)

    def program(self):
        self.say(*_HEAD.format(steps=self.pick([2, 3, 5]), size=self.pick([4, 6, 9, 40])).splitlines())
        for _ in range(self.pick([1, 2, 3])):
            self.stage()
        self.advance()
        with self.suite("def run():"):
            self.say("start()")
            with self.suite("for t in range(T):"):
                self.say(*self.calls)
                if self.slip(0.1):
                    self.say(self.pick(["c[1] = 0.1 * t", "table[0] = t", "loss[None] += 0.5", "v[t + 1, 0] = [0, 0]"]))
            self.say("measure()")
        return "\n".join(self.lines) + "\n"

    def real(self, *indices, depth=2):
        if depth == 0 or self.chance(0.2):
            return self.pick(self.sources[-1:] + self.sources).format(self.pick(indices))
        operands = [self.real(*indices, depth=depth - 1) for _ in range(2)]
        return self.pick(_UNARY if self.chance(0.35) else _BINARY).format(*operands)

    def kernel(self, *body):
        self.calls.append(f"{(name := self.name('step'))}(t)")
        self.say("@ti.kernel", f"def {name}(t: ti.i32):", f"    for i in {self.pick(['range(N)', 'range(N)', 'k'])}:")
        self.say(*(f"        {line}" for line in body))

    def stage(self):
        """Computes one more field from those that there are."""
        name, is_reused = self.name("f"), self.slip(0.25)
        asks = "" if self.slip(0.08) else ", needs_grad=True"
        self.say(f"{name} = ti.field(ti.f64, {'N' if is_reused else '(T, N)'}{asks})")
        element = f"{name}[{'' if is_reused else 't, '}{{}}]"
        kinds = [self.pointwise, self.stencil, self.scatter, self.dense, self.spring, self.running_sum]
        body = self.pick(kinds)(element.format)
        if is_reused and any("+=" in line or "atomic" in line for line in body):
            self.kernel(f"{element.format('i')} = 0.0")
        self.kernel(*body)
        self.sources.append(element)

    def pointwise(self, out):
        update = [f"if {self.real('i', depth=0)} > {self.number()}:", f"    a = {self.real('i')} * a"]
        return [f"a = {self.real('i')}", *update * self.chance(0.6), f"{out('i')} = ti.sin(a)"]

    def stencil(self, out):
        term = self.real("i", "(i + d) % N")
        return ["a = 0.0", "for d in ti.static(range(-1, 2)):", f"    a += 0.3 * {term}", f"{out('i')} = a"]

    def scatter(self, out):
        target, value = out("table[i] % N"), f"0.3 * {self.real('i', 'table[i] % N')}"
        return [f"ti.atomic_max({target}, {value})" if self.slip(0.3) else f"{target} += {value}"]

    def dense(self, out):
        guard = ["    if i != j:"] * self.chance(0.4)
        return [
            "for j in range(N):",
            *guard,
            f"    {'    ' * len(guard)}{out('i')} += w[i, j] * {self.real('i', 'j')} / N",
        ]

    def spring(self, out):
        return [
            "d = x[t, i] - x[t, table[i] % N]",
            f"length = d.norm({'' if self.slip(0.4) else '1e-3'})",
            f"{out('i')} = k[i] * (length - 0.5) * d.dot(v[t, i])",
        ]

    def running_sum(self, out):
        term = self.pick([f"w[i, j] * {self.real('j', depth=1)}", self.real("i", "j"), "scale * w[i, j]"])
        before = [f"scale = {self.real('i', depth=1)}"] * term.startswith("scale")
        return [
            *before,
            "a = 0.0",
            f"for j in range({self.pick(['N', '3'])}):",
            f"    a += {term}",
            f"{out('i')} = ti.tanh(a)",
        ]

    def advance(self):
        push = f"ti.Vector([{self.sources[-1].format('i')}, {self.real('i', depth=1)}])"
        contact = ["if x[t, i][1] < 0 and u[1] < 0:", f"    {self.pick(['u[1] = 0.0', 'u *= -0.5'])}"]
        body = [f"u = 0.9 * v[t, i] + 0.2 * {push}", *contact * self.chance(0.5), "v[t + 1, i] = u"]
        self.kernel(*body, f"x[t + 1, i] = x[t, i] + 0.1 * {self.pick(['u', 'v[t + 1, i]'])}")
        if self.slip(0.2):
            change = self.pick(["= 0.9 * {}", "*= 0.9", "+= 0.01", "= ti.sin({})", "= ti.max({}, -0.1)"])
            self.kernel(f"v[t + 1, i] {change.format('v[t + 1, i]')}")
