"""Seeded random paths for a gradient, over a fixed set of kernels: undeclared memory, copies and Python's arithmetic.

A program has the same form as those of `generate.py`. Its `run` first reads every declared element, so that no write by
the host is a new input. The host only ever clears `w`, since any other change to it would lose a derivative.
"""

from tests.fuzz.generate import Writer

_N = 4
_KERNELS = f"""
import copy
N = {_N}
x, y = (ti.field(ti.f64, N, needs_grad=True) for _ in range(2))
u, t, k = ti.field(ti.f64, N), ti.field(ti.f64, N), ti.field(ti.f64, N, needs_grad=False)
p, q, r = ti.ndarray(ti.f64, N, needs_grad=True), ti.ndarray(ti.f64, N), ti.ndarray(ti.f64, N, needs_grad=False)
v, m = ti.Vector.field(3, ti.f64, N, needs_grad=True), ti.Vector.field(3, ti.f64, N)
g = ti.field(ti.f64, (3, N))
loss = ti.field(ti.f64, (), needs_grad=True)
w = np.zeros(2 * N)
DATA = dict(x=x, y=y, u=u, t=t, k=k, p=p, q=q, r=r, v=v, m=m, g=g, loss=loss, w=w)
Array, Triple = ti.types.ndarray(), ti.types.vector(3, ti.f64)
class Settings:
    pass
settings, gains = Settings(), [0.0, 0.0]
@ti.kernel
def touch(p: Array):
    for i in range(N):
        loss[None] += 0.1 * ti.sin(x[i] - y[i] * p[i] + v[i][0] * v[i][1] + v[i][2])
@ti.kernel
def blend(a: Array, b: Array):
    for i in range(N):
        a[i] = ti.sin(0.7 * a[i] + b[i])
@ti.kernel
def pour(a: Array, b: Array):
    for i in range(N):
        a[i] += 0.3 * ti.sin(b[N - 1 - i])
@ti.kernel
def scale(a: Array, s: ti.f64, n: ti.i32 = N, by: ti.f64 = 0.5):
    for i in range(n):
        a[i] = ti.sin(a[i] * s + by)
@ti.kernel
def relax():
    u[0] = ti.sin(u[0] + x[0])
    for i in range(N):
        t[i] = ti.sin(t[i] + u[i] * u[0])
    for i in range(N):
        k[i] = ti.cos(k[i] + t[i])
        y[i] += 0.2 * t[i] * k[i]
@ti.kernel
def advance(row: ti.i32):
    for i in range(N):
        if u[i] > 0.1234:
            g[row, i] = ti.sin(g[(row + 2) % 3, i] * u[i])
        else:
            u[i] = 0.5 * g[row, i] + 0.3 * x[i]
@ti.kernel
def total(a: Array) -> ti.f64:
    s = 0.0
    for i in range(N):
        s += 0.3 * ti.sin(a[i] + i)
    return s
@ti.kernel
def moments(s: ti.f64) -> Triple:
    u[1] = ti.sin(u[1] + s)
    return ti.Vector([u[1] * x[2], ti.cos(s), 0.25])
@ti.kernel
def push(d: Triple):
    for i in range(N):
        m[i][0] = ti.sin(m[i][0] * d[0] + d[1])
        v[i][1] += 0.3 * ti.sin(m[i][0] * d[2] + m[i][2])
@ti.kernel
def drive():
    for i in range(N):
        y[i] = ti.sin(y[i] * GAIN + settings.rate * u[i])
@ti.kernel
def blow():
    for i in range(N):
        t[i] += 0.2 * ti.sin(settings.wind[0] * x[i] + settings.wind[2]) * gains[1]
def run():
    global GAIN
    GAIN, settings.rate, settings.wind, gains[1] = 0.9, 0.4, ti.Vector([0.1, 0.2, 0.3]), 0.5
    touch(p)
    a, b, c, twin = x[0], y[1], p[2], q
    d, held = ti.Vector([a, 0.5, c]), y.to_numpy()
"""
_WHOLE = ["w[:N]", "w[:N]", "w[N:]", "w[2 : N + 2]"]
_STRIDED = ["w[::2]", "w[1::2]", "w[::-1][:N]", "w.reshape(N, 2)[:, 0]"]
_UNARY = [
    "-({})", "abs({})", "({}) ** 2", "ti.sin({}) ** 3", "(({} + 0.13) % 0.77)", "(1.7 ** ti.sin({}))", "ti.sin({})",
    "ti.cos({})", "ti.tanh({})", "ti.abs({})", "ti.exp(ti.sin({}))", "ti.sqrt(1 + ({}) ** 2)", "ti.floor({} + 0.13)",
    "ti.log(2 + ti.cos({}))", "ti.tan(0.5 * ti.sin({}))", "ti.asin(0.7 * ti.cos({}))", "ti.acos(0.7 * ti.sin({}))",
    "np.sin({})", "np.cos({})", "np.tanh({})", "np.arctan({})", "np.square({})", "np.abs({})", "np.negative({})",
    "np.sinh(np.sin({}))", "np.cosh(np.sin({}))", "np.expm1(np.sin({}))", "np.log1p(({}) ** 2)",
    "np.sqrt(2 + np.cos({}))", "np.clip({}, -0.4321, 0.4321)", "(3.1 % (1.3 + 0.2 * ti.sin({})))",
    "(2 / (3 - np.sin({})))", "float({})", "float({})",
]  # fmt: skip
_BINARY = [
    *["({} + {})", "({} - {})", "({} * {})"] * 3, "({} / (1.5 + ({}) ** 2))", "((1.5 + ti.sin({})) ** ti.cos({}))",
    "max({}, {})", "min({}, {})", "ti.max({}, {})", "ti.min({}, {})", "np.maximum({}, {})", "np.minimum({}, {})",
    "ti.atan2({}, 1.5 + ti.sin({}))", "np.arctan2({}, 1.5 + np.sin({}))", "np.hypot({}, 2 + np.sin({}))",
    "(({} + 0.13) % (1.1 + 0.3 * ti.sin({})))",
]  # fmt: skip


def generate_flows(seed):
    return _FlowWriter(seed).program()


class _FlowWriter(Writer):
    def program(self):
        self.indent = 1
        groups = [self.launches, self.views, self.copies, self.arithmetic, self.numbers, self.vectors, self.captures]
        groups = self.pick([groups, self.random.sample(groups, 3), self.random.sample(groups, 2)])
        # With only a few arrays, what one statement writes the next is likely to read.
        self.stores = self.random.sample("xyp", 2) + self.random.sample("uutqq", 2) + self.random.sample("kr", 1)
        self.stores = self.stores[: self.pick([4, 5])]
        self.launched = self.pick([["blend"], ["pour"], ["blend", "pour"]])
        for _ in range(self.pick([3, 5, 8, 12])):
            statement = self.pick(self.pick(groups)())()
            self.say(f"for _ in range(3): {statement}" if self.chance(0.08) else statement)
        for statement in [
            f"loss[None] += ti.sin(a * b + c + d[{self.random.randrange(3)}])",
            f"loss[None] += {self.element()} * {self.element()}",
            self.launch(self.pick("xy"), self.pick([*_WHOLE, *_STRIDED, "twin", "held"])),
            "touch(p)",
        ]:
            if self.chance(0.6):
                self.say(statement)
        return _KERNELS + "\n".join(self.lines) + "\n"

    def launch(self, target, source):
        return f"{self.pick(self.launched)}({target}, {source})"

    def store(self):
        return self.pick(self.stores)

    def at(self):
        return self.random.randrange(_N)

    def element(self):
        component = self.random.randrange(3)
        others = [f"{self.pick('vm')}[{self.at()}][{component}]", f"g[{component}, {self.at()}]"]
        return self.pick(others) if self.chance(0.2) else f"{self.store()}[{self.at()}]"

    def real(self, depth=2):
        if depth == 0 or self.chance(0.25):
            leaves = [self.element(), self.pick("abc")] * 3 + [f"d[{self.at() % 3}]", f"held[{self.at()}]"]
            return self.pick([*leaves, f"({self.number()})"])
        return self.pick(self.pick([_UNARY, _BINARY])).format(self.real(depth - 1), self.real(depth - 1))

    def vector(self, depth=1):
        if depth == 0:
            made = f"ti.Vector([{self.real(1)}, {self.real(0)}, {self.real(0)}])"
            return self.pick(["d", f"v[{self.at()}]", f"m[{self.at()}]", made])
        forms = ["({0} + {1})", "({0} - {1})", "({0} * {1})", "({0} * {2})", "({2} * {0})", "(-{0})", "ti.sin({0})"]
        forms += ["{0}.cross({1})", "({0} + 0.123).normalized()", "({0} / (2 + ti.sin({2})))"]
        return self.pick(forms).format(self.vector(depth - 1), self.vector(depth - 1), self.real(0))

    # Each group gives its kinds of statement, unwritten, since most go unused.

    def launches(self):
        return [
            *[lambda: self.launch(self.store(), self.store())] * 3,
            lambda: "relax()",
            lambda: f"advance({self.random.randrange(3)})",
        ]

    def views(self):
        view = self.pick(_WHOLE + _STRIDED)
        return [
            *[lambda: self.launch(view, self.store())] * 3,
            *[lambda: self.launch(self.store(), view)] * 2,
            lambda: self.launch(*self.random.sample(_WHOLE[:3], 2)),  # a launch refuses views that partly overlap
            lambda: f"{self.pick([view, 'w'])}[:] = 0",
            lambda: f"{self.store()}.from_numpy({view})",
        ]

    def copies(self):
        slices = ["", "[:]", "[::-1]", ".copy()", "[[2, 0, 0, 3]]", ".reshape(2, 2).T.flatten()"]
        taken = self.pick(
            [
                *[f"{self.store()}.to_numpy(){self.pick(slices)}"] * 3,
                f"g.to_numpy()[{self.at() % 3}]",
                f"{self.pick('vm')}.to_numpy()[:, {self.at() % 3}]",
            ]
        )
        return [
            lambda: "{}.copy_from({})".format(*self.random.sample(sorted(set(self.stores)), 2)),
            lambda: self.pick(["v.copy_from(m)", "m.copy_from(v)", "g.from_numpy(v.to_numpy().T)"]),
            lambda: f"twin = copy.deepcopy({self.pick(['p', 'p', 'q', 'q', 'r', 'twin'])})",
            lambda: self.launch(*self.random.sample(["twin", self.store()], 2)),
            *[lambda: f"{self.store()}.from_numpy({taken})"] * 2,
            lambda: f"held = {taken}",
            lambda: f"{self.store()}.from_numpy(held{self.pick(slices)})",
            lambda: self.launch(self.store(), self.pick([taken, "held"])),
            lambda: f"held = {self.store()}.to_numpy(); {self.launch('held', self.store())}",
        ]

    def arithmetic(self):
        return [
            *[lambda: f"{self.pick('abc')} = {self.real()}"] * 2,
            *[lambda: f"{self.element()} = {self.real()}"] * 2,
            lambda: f"{self.element()} {self.pick(['+=', '-=', '*='])} {self.real(1)}",
            lambda: f"{self.element()} /= 2 + ti.sin({self.real(0)})",
            lambda: f"{self.element()} = {self.element()}",
            lambda: "{0}, {1} = {1}, {0}".format(self.element(), self.element()),
            lambda: f"{self.pick([*self.stores, 'g', 'm'])}.fill({self.real(1)})",
        ]

    def numbers(self):
        return [
            lambda: f"scale({self.store()}, {self.real(1)})",
            lambda: f"scale({self.store()}, {self.real(0)}, {self.at()}, by={self.real(1)})",
            lambda: f"{self.pick('abc')} = total({self.store()})",
            lambda: f"{self.element()} += total({self.store()}) * {self.pick('abc')}",
        ]

    def vectors(self):
        reductions = [".sum()", ".norm_sqr()", ".norm(0.1)", f".dot({self.vector(0)})"]
        return [
            lambda: f"d = {self.vector()}",
            lambda: f"d = moments({self.real(1)})",
            *[lambda: f"push({self.vector(self.pick([0, 1]))})"] * 2,
            lambda: f"{self.pick('vm')}[{self.at()}] {self.pick(['=', '+='])} {self.vector(self.pick([0, 1]))}",
            lambda: f"{self.pick('vm')}.fill({self.vector()})",
            lambda: f"{self.pick('abc')} = ti.sin({self.vector()}{self.pick(reductions)})",
        ]

    def captures(self):
        # A kernel is compiled for the constants that it first meets, so these are rarely new ones.
        value = self.pick([f"{self.pick('xyp')}[{self.at()}] * {self.real(1)}"] * 4 + ["0.5"])
        return [
            lambda: f"GAIN = {value}; drive()",
            lambda: f"settings.rate = {value}; drive()",
            lambda: f"gains[1] = {value}; blow()",
            lambda: f"settings.wind = v[{self.at()}] * {self.vector(0)}; blow()",
            lambda: self.pick(["drive()", "blow()"]),
        ]
