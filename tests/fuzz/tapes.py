"""Seeded random tapes over a fixed set of kernels: every spelling of an argument, views, and captured values.

A program has the same form as those of `generate.py`. Its `run` first reads every element, so that no write by the
host is a new input.
"""

from tests.fuzz.generate import Writer

_STEPS, _N = 4, 12
KERNELS = f"""
T, N = {_STEPS}, {_N}
x = ti.field(ti.f64, (T, N), needs_grad=True)
y, z = (ti.field(ti.f64, N, needs_grad=True) for _ in range(2))
p, q = (ti.ndarray(ti.f64, N, needs_grad=True) for _ in range(2))
c, table = ti.field(ti.f64, N), ti.field(ti.i32, N)
loss = ti.field(ti.f64, (), needs_grad=True)
w = np.zeros(2 * N)
DATA = dict(x=x, y=y, z=z, p=p, q=q, c=c, table=table, loss=loss, w=w)
Array = ti.types.ndarray()
class Settings:
    pass
settings, weights = Settings(), [0.0, 0.0]
def damping():
    return 1 / (1 + settings.dt)
@ti.kernel
def touch(p: Array, q: Array):
    for t, i in ti.ndrange(T, N):
        loss[None] += 0.01 * (ti.sin(x[t, i] + i) + ti.sin(y[i] * (t + 1)) + ti.sin(z[i]) + ti.sin(p[i] - q[i] * t))
@ti.kernel
def step(t: ti.i32, lo: ti.i32 = 0, hi: ti.i32 = N):
    z[0] = ti.sin(z[0]) + 0.1
    for i in range(lo, hi):
        x[t, i] = ti.sin(x[t - 1, i] * z[0]) + 0.5 * ti.sin(y[i])
@ti.kernel
def narrow(t: ti.u8, back: ti.i8):
    for i in range(N):
        x[t + back, i] = ti.sin(x[t + back, i] * y[i])
@ti.kernel
def at_time(time: ti.f32):
    z[ti.cast(time, ti.i32)] = ti.sin(2 * z[ti.cast(time, ti.i32)])
@ti.kernel
def at_hash(key: ti.i32):
    for i in range(3):
        z[key * 1073741824 + i + 4] = ti.cos(z[key * 1073741824 + i + 4] * y[i])
@ti.kernel
def switch(is_on: ti.u1, by: ti.f64):
    if is_on:
        y[1] = ti.sin(y[1] * by)
@ti.kernel
def recur(lo: ti.i32, hi: ti.i64):
    for i in range(lo + 1, hi):
        y[i] += 0.3 * ti.sin(y[i - 1]) * ti.cos(y[i])
@ti.kernel
def scatter(t: ti.i32):
    for i in range(N):
        y[table[i]] += 0.2 * ti.sin(x[t, i] * c[i])
@ti.kernel
def shuffle(t: ti.i32):
    for i in range(N):
        table[i] = (table[i] + t + 1) % N
        c[i] = ti.cos(c[i] + t)
@ti.kernel
def mix(a: Array, w: Array):
    for i in range(N):
        a[i] = ti.sin(a[i] * w[i] + x[0, i])
@ti.kernel
def stir(w: Array, n: ti.i32):
    for i in range(n):
        w[i] = ti.cos(3 * w[i])
@ti.kernel
def weigh(w: Array):
    for i in range(N):
        x[1, i] += 0.1 * ti.sin(y[i]) * w[i]
@ti.kernel
def frozen(a: ti.types.ndarray(needs_grad=False), b: Array):
    for i in range(N):
        x[2, i] += 0.2 * a[i] * b[N - 1 - i]
@ti.kernel
def clamped(a: ti.types.ndarray(boundary="clamp"), shift: ti.i32):
    for i in range(N):
        x[3, i] += 0.2 * ti.sin(a[i + shift])
@ti.kernel
def drift():
    for i in range(N):
        x[0, i] += settings.dt * ti.sin(RATE * source[i]) * damping()
        x[0, i] += 0.1 * weights[1] * ti.cos(source[(i + settings.shift) % N])
@ti.kernel
def unweigh(w: Array):
    for i in range(N):
        y.grad[i] += 0.1 * ti.cos(y[i]) * w[i] * x.grad[1, i]
@ti.ad.grad_replaced
def custom_weigh(w):
    weigh(w)
@ti.ad.grad_for(custom_weigh)
def _(w):
    (unweigh if IS_BY_HAND else weigh.grad)(w)
@ti.ad.grad_replaced
def custom_drift():
    drift()
@ti.ad.grad_for(custom_drift)
def _():
    drift.grad()
def run():
    global RATE, source
    RATE, source, settings.dt, settings.shift, weights[1] = 1.5, y, 0.1, 1, 0.5
    touch(p, q)
"""
_FLAGS = ["True", "False", "2", "0", "np.True_", "np.uint8(1)"]
VIEWS = ["w", "w", "w[:N]", "w[:N]", "w[3 : N + 3]", "w[N:]", "w[::2]", "w[1::2]", "w[::-1]", "w.reshape(N, 2)[:, 0]"]


def generate_tape(seed):
    # A call of `grad` finds its launch's values by itself, but a hand-written kernel relies on the tape.
    return f"IS_BY_HAND = {seed % 2 == 0}" + TapeWriter(seed).program()


class TapeWriter(Writer):
    kernels = KERNELS

    def program(self):
        self.indent = 1
        groups = [self.scalars, self.views, self.annotations, self.captures, self.host]
        groups = self.pick([groups, self.random.sample(groups, 2), [self.pick(groups[:4])]])
        for _ in range(self.pick([2, 4, 8, 16])):
            self.say(self.pick(self.pick(groups)()))
        self.say("touch(p, q)")
        return self.kernels + "\n".join(self.lines) + "\n"

    def whole(self, number):
        kinds = ["np.int64", "np.int8", "np.array", *["np.uint32", "np.uint8", "np.uint64"] * (number >= 0)]
        return self.pick([*[str(number)] * 4, *(f"{kind}({number})" for kind in kinds), *["True"] * (number == 1)])

    def real(self, number):
        return self.pick(["{}", "{}", "{}", "np.float64({})", "np.float32({})", "np.array({})"]).format(number)

    def scalars(self):
        draw = self.random.randrange
        t, (lo, hi) = 1 + draw(_STEPS - 1), sorted([draw(_N), draw(_N + 1)])
        time = self.pick([draw(1, _N) - 1e-9, draw(1, _N) - 1e-9, draw(_N) + 0.5])
        return [
            f"step({self.whole(t)}, {self.whole(lo)}, {self.whole(hi)})",
            f"step({self.whole(t)}, {self.whole(lo)}, {self.whole(hi)})",
            self.pick([f"step({self.whole(t)})", f"step(hi={self.whole(hi)}, t={self.whole(t)})"]),
            f"narrow({self.whole(t)}, {self.whole(-draw(2))})",
            f"at_time({self.pick([self.real(time), self.real(time), self.whole(int(time))])})",
            f"at_time({time})",
            f"at_hash({self.whole(4 * draw(-3, 4))})",
            f"switch({self.pick(_FLAGS)}, {self.pick([self.real(self.number()), self.whole(2)])})",
            f"recur({self.whole(lo)}, {self.whole(hi)})",
            f"scatter({self.whole(t)})",
            f"shuffle({self.whole(t)})",
        ]

    def views(self):
        view, other = self.pick(VIEWS), self.pick(VIEWS)
        borrowed = f"kept = w.copy(); w[:] = {self.number()}; weigh({other}); w[:] = kept"
        return [
            *[f"mix({self.pick('pqy')}, {view})"] * 2,
            *[f"stir({view}, {self.pick(['N', f'len({view})'])})"] * 2,
            f"weigh({view})",
            f"custom_weigh({view})",
            f"{other}[:] = {self.number()}",
            f"stir({view}, N); {borrowed}; mix(y, {view})",
            f"for _ in range(6): stir({view}, N); mix(y, {view})",
        ]

    def annotations(self):
        shift = self.whole(self.random.randint(-3, 3))
        return [
            f"frozen({self.pick('pyz')}, {self.pick('pqy')})",
            f"frozen({self.pick(['p, p', 'y, y', 'w[:N], q'])})",
            f"clamped({self.pick(['p', 'y', 'z', 'w[::2]'])}, {shift})",
        ]

    def captures(self):
        return [
            *["drift()"] * 3,
            "custom_drift()",
            f"RATE = {self.pick([self.number(), self.number(), '2', f'np.float64({self.number()})'])}",
            f"settings.dt = {abs(float(self.number()))}",
            f"settings.shift = {self.random.randrange(5)}",
            f"weights[1] = {self.number()}",
            f"source = {self.pick('yz')}",
        ]

    def host(self):
        at, value = self.random.randrange(_N), self.number()
        return [
            f"y[{at}] = {value}",
            f"x[1, {at}] *= {value}",
            f"z[{at}] += {value}",
            f"p[{at}] = {value}",
            f"c[{at}] = {value}",
            f"table[{at}] = 2",
        ]
