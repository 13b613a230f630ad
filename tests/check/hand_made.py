"""Random simulators whose backward pass is driven by hand or by PyTorch, each with one fault that can be planted."""

import random
from typing import NamedTuple

TERMS = [
    ("ti.sin({0})", "ti.cos({0})"),
    ("ti.tanh({0})", "(1 - ti.tanh({0}) ** 2)"),
    ("{0} * {0}", "2 * {0}"),
    ("ti.max({0}, 0.0)", "({0} > 0)"),
    ("{0}", "1.0"),
]
DRIVERS = {"chains": ["chain", "chain", "custom"], "functions": ["fields", "tensors", "each step"]}


class Fault(NamedTuple):
    """In a `term` of a hand-written kernel, or else in how `backward` calls it: `skipped`, `late` or `twice`."""

    kind: str
    stage: int
    step: int | None
    entry: int | None
    factor: float
    shift: int


class Simulator:
    """Each step has a few stages: stencils with a weight for each entry. Some have backward kernels of their own."""

    def __init__(self, seed, family):
        self.choose = choose = random.Random(seed)
        self.seed, self.driver = seed, choose.choice(DRIVERS[family])
        self.n, self.steps = choose.choice([5, 40, 700, 20_000]), choose.choice([1, 3, 8])
        self.on_tensors = self.driver in ("tensors", "each step")
        self.terms = [[self._term() for _ in range(2)] for _ in range(choose.randint(2, 4))]
        self.by_hand = [self.on_tensors or choose.random() < 0.6 for _ in self.terms]
        stage = choose.randrange(len(self.terms))
        kinds = ["term"] * 5 * self.by_hand[stage] + ["skipped", "late", "twice"] * (not self.on_tensors)
        self.fault = Fault(
            choose.choice(kinds),
            stage,
            choose.choice([None, choose.randrange(self.steps)]),
            choose.choice([None, choose.randrange(self.n)]),
            *choose.choice([(-1.0, 0), (1.001, 0), (0.0, 0), (3.0, 0), (1.0, 1)]),
        )

    def _term(self):
        return self.choose.choice(TERMS), self.choose.randint(-2, 2), round(self.choose.uniform(0.05, 0.2), 3)

    def source(self, *, is_spoilt):
        """It leaves the gradients in `found`."""
        self._fault = self.fault if is_spoilt else None
        lines = ["import numpy as np", f"n, T = {self.n}, {self.steps}", f"rng = np.random.default_rng({self.seed})"]
        lines += ["x0, w0 = (rng.uniform(-1, 1, n).astype(REAL) for _ in range(2))"]
        if not self.on_tensors:
            lines += [f"f{k} = ti.field(float, (T + 1, n), needs_grad=True)" for k in range(len(self.terms))]
            lines += ["w, loss = ti.field(float, n, needs_grad=True), ti.field(float, (), needs_grad=True)"]
        for stage in range(len(self.terms)):
            lines += self._kernels(stage)
        return "\n".join(lines + (self._with_tensors() if self.on_tensors else self._with_fields())) + "\n"

    def _kernels(self, k):
        last = k + 1 == len(self.terms)
        if self.on_tensors:
            array = "ti.types.ndarray()"
            forward = f"t: int, x: {array}, w: {array}, y: {array}"
            backward = f"t: int, x: {array}, w: {array}, dy: {array}, dx: {array}, dw: {array}"
            x, y, dx, dy, dw = "x[{}]", "y[i]", "dx[{}]", "dy[i]", "dw[i]"
        else:
            forward = backward = "t: int"
            x, dx, dw = f"f{k}[t, {{}}]", f"f{k}.grad[t, {{}}]", "w.grad[i]"
            y, dy = (f"f0{part}[t + 1, i]" if last else f"f{k + 1}{part}[t, i]" for part in ("", ".grad"))
        sums, updates = [], []
        for number, ((value, slope), offset, weight) in enumerate(self.terms[k]):
            read, index, gain = x.format(f"(i + {offset}) % n"), f"i + {offset}", ""
            if (fault := self._fault) and (fault.kind, fault.stage, number) == ("term", k, 0):
                tests = [f"{name} == {at}" for name, at in (("t", fault.step), ("i", fault.entry)) if at is not None]
                bad = " and ".join(tests) or "True"
                index, gain = f"{index} + ({fault.shift} if {bad} else 0)", f"({fault.factor} if {bad} else 1.0) * "
            sums.append(f"{weight} * {value.format(read)}")
            updates.append(f"        {dx.format(f'({index}) % n')} += {gain}{weight} * {slope.format(read)} * {dy}")
        own = x.format("i")
        lines = ["@ti.kernel", f"def stage{k}({forward}):", "    for i in range(n):"]
        lines += [f"        {y} = (0.7 + 0.1 * w[i]) * {own} + {' + '.join(sums)}"]
        if self.by_hand[k]:
            lines += ["@ti.kernel", f"def back{k}({backward}):", "    for i in range(n):", *updates]
            lines += [f"        {dx.format('i')} += (0.7 + 0.1 * w[i]) * {dy}", f"        {dw} += 0.1 * {own} * {dy}"]
        return lines

    def _calls_back(self):
        """The body of `backward(t)`."""
        calls = [f"back{k}(t)" if by_hand else f"stage{k}.grad(t)" for k, by_hand in enumerate(self.by_hand)]
        lines, fault = [], self._fault
        for k in reversed(range(len(calls))):
            if not fault or fault.kind == "term" or fault.stage != k:
                lines.append(f"    {calls[k]}")
                continue
            bad = "True" if fault.step is None else f"t == {fault.step}"
            lines.append(f"    for _ in range({2 if fault.kind == 'twice' else 0} if {bad} else 1): {calls[k]}")
        if fault and fault.kind == "late":
            lines.append(f"    if {bad}: {calls[fault.stage]}")
        return lines

    def _with_fields(self):
        lines = ["def forward(t):", *(f"    stage{k}(t)" for k in range(len(self.terms)))]
        lines += ["def backward(t):", *self._calls_back()]
        lines += [
            "@ti.kernel",
            "def total():",
            "    for i in range(n):",
            "        loss[None] += ti.sin(f0[T, i] + i % 7)",
        ]
        start = "f0.from_numpy(np.pad(np.asarray({})[None], ((0, T), (0, 0))))"
        if self.driver == "fields":
            return lines + _ON_FIELDS.format(start=start.format("x.detach()")).splitlines() + _THROUGH_TORCH
        lines += [start.format("x0"), "w.from_numpy(w0)"]
        return lines + (_CHAIN if self.driver == "chain" else _CUSTOM).splitlines() + [_FOUND]

    def _with_tensors(self):
        stages = range(len(self.terms))
        names = {"stages": ", ".join(f"stage{k}" for k in stages), "backs": ", ".join(f"back{k}" for k in stages)}
        whole = "Steps.apply(x, w, range(T))"
        each = "functools.reduce(lambda x, t: Steps.apply(x, w, [t]), range(T), x)"
        body = _ON_TENSORS.format(run=whole if self.driver == "tensors" else each, **names)
        return body.splitlines() + _THROUGH_TORCH


_FOUND = "found = [f0.grad.to_numpy()[0], w.grad.to_numpy()]"
_CHAIN = """
for t in range(T):
    forward(t)
total()
loss.grad[None] = 1
total.grad()
for t in reversed(range(T)):
    backward(t)
"""
_CUSTOM = """
step = ti.ad.grad_replaced(forward)
ti.ad.grad_for(step)(backward)
with ti.ad.Tape(loss):
    for t in range(T):
        step(t)
    total()
"""
_ON_FIELDS = """
import torch
class Steps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weights):
        {start}
        w.from_torch(weights)
        for t in range(T):
            forward(t)
        return f0.to_torch()[T]
    @staticmethod
    def backward(ctx, slope):
        ti.ad.clear_all_gradients()
        f0.grad.from_numpy(np.pad(slope.numpy()[None], ((T, 0), (0, 0))))
        for t in reversed(range(T)):
            backward(t)
        return f0.grad.to_torch()[0], w.grad.to_torch()
run = Steps.apply
"""
_ON_TENSORS = """
import functools
import torch
class Steps(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, w, times):
        ctx.kept, ctx.w, x = [], w.detach(), x.detach()
        for t in times:
            for stage, back in zip([{stages}], [{backs}]):
                ctx.kept.append((back, t, x))
                stage(t, x, ctx.w, x := torch.empty_like(x))
        return x.clone()
    @staticmethod
    def backward(ctx, dy):
        dw = torch.zeros_like(ctx.w)
        for back, t, x in reversed(ctx.kept):
            back(t, x, ctx.w, dy.contiguous(), dy := torch.zeros_like(x), dw)
        return dy, dw, None
def run(x, w):
    return {run}
"""
_THROUGH_TORCH = [
    "given = [torch.tensor(values, requires_grad=True) for values in (x0, w0)]",
    "torch.sin(run(*given) + torch.arange(n) % 7).sum().backward()",
    "found = [tensor.grad.numpy() for tensor in given]",
]
