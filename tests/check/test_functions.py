"""`torch.autograd.Function`s that launch kernels, and bridged functions."""

import numpy as np
import pytest

import adcc as ti
from adcc.check.api import checking_gradients
from adcc.check.options import CheckOptions
from tests.check import harness
from tests.check.verdicts import custom, field, ramp, verdict, watched

torch = pytest.importorskip("torch")
Array = ti.types.ndarray()


def leaf(count=4, dtype=torch.float64):
    return torch.linspace(0.2, 1.0, count, dtype=dtype, requires_grad=True)


@ti.kernel
def cube(x: Array, y: Array):
    for i in x:
        y[i] = x[i] ** 3


@ti.data_oriented
class Solver:
    def __init__(self):
        self.source, self.u = field(4), field((7, 6))

    @ti.kernel
    def relax(self, t: int):
        for i in self.source:
            self.u[t + 1, i + 1] = (self.u[t, i] + self.u[t, i + 2] - self.source[i] ** 2) / 2

    def solve(self, given):
        self.source.from_torch(given)
        for t in range(6):
            self.relax(t)
        return self.u.to_torch()[6]

    def go_back(self, slope):
        self.u.grad.from_torch(torch.nn.functional.pad(slope[None], (0, 0, 6, 0)))
        for t in reversed(range(6)):
            self.relax.grad(t)
        return self.source.grad.to_torch()


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64])
@pytest.mark.parametrize("clears", [True, False])
def test_a_chain_that_keeps_its_gradient(dtype, clears):
    ti.init(default_fp=dtype)
    solver, start = Solver(), leaf(dtype=torch.float32 if dtype is ti.f32 else torch.float64)

    class Solve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, given):
            return solver.solve(given)

        @staticmethod
        def backward(ctx, slope):  # expect error: not-reentrant
            if clears:
                solver.source.grad.fill(0)
            return solver.go_back(slope)

    with watched("pass" if clears else "fail", marks=not clears) as report:
        Solve.apply(start).square().sum().backward()
    assert clears or report.findings[0].details["state"] == "solver.source.grad"
    assert torch.equal(start.grad, solver.source.grad.to_torch())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("factor", [3.0, 1.0])
def test_a_backward_kernel_with_typed_arguments(dtype, factor):
    typed = ti.types.ndarray(ti.f32 if dtype is torch.float32 else ti.f64)

    @ti.kernel
    def cube_back(x: typed, dy: typed, dx: typed):  # expect error: wrong-gradient
        for i in x:
            dx[i] = factor * x[i] ** 2 * dy[i]

    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(x):
            cube(x.detach(), y := torch.empty_like(x))
            return y

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, dy):
            (x,) = ctx.saved_tensors
            cube_back(x.detach(), dy.contiguous(), dx := torch.empty_like(x))
            return dx

    with watched("pass" if factor == 3 else "fail", marks=factor != 3):
        Cube.apply(leaf(dtype=dtype)).sum().backward()


@pytest.mark.parametrize("fault", [None, "factor", "ignores the seed"])
def test_python_around_a_derived_adjoint(fault):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gain):
            ctx.x, ctx.y = x.detach().requires_grad_(), torch.empty_like(x).requires_grad_()
            cube(ctx.x, ctx.y)
            ctx.gain = gain
            return gain * ctx.y.detach()

        @staticmethod
        def backward(ctx, dy):  # expect error: wrong-gradient
            ctx.x.grad, ctx.y.grad = (
                torch.zeros_like(dy),
                torch.ones_like(dy) if fault == "ignores the seed" else dy.clone(),
            )
            cube.grad(ctx.x, ctx.y)
            return ctx.x.grad * (1 if fault == "factor" else ctx.gain), None

    with watched("fail" if fault else "pass", marks=bool(fault)):
        Cube.apply(leaf(), 2.0).sum().backward()


@pytest.mark.parametrize("restores", [True, False])
def test_a_later_call_overwrites_what_backward_reads(restores):
    x, y = field(4), field(4)

    @ti.kernel
    def sine():
        for i in x:
            y[i] = ti.sin(x[i])

    @ti.kernel
    def sine_back():
        for i in x:
            x.grad[i] = ti.cos(x[i]) * y.grad[i]

    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, given):
            x.from_torch(given)
            ctx.save_for_backward(given)
            sine()
            return y.to_torch()

        @staticmethod
        def backward(ctx, slope):  # expect error: wrong-gradient
            if restores:
                x.from_torch(ctx.saved_tensors[0])
            y.grad.from_torch(slope)
            sine_back()
            return x.grad.to_torch()

    with watched("pass" if restores else "fail", marks=not restores):
        Sine.apply(Sine.apply(leaf())).sum().backward()


def test_a_state_in_fields_and_a_step_number_in_python():
    @ti.data_oriented
    class Simulator:
        now = 0
        x, push = field((5, 2)), field(2)

        @ti.kernel
        def advance(self, t: int):
            for i in range(2):
                self.x[t + 1, i] = ti.sin(self.x[t, i] + self.push[i])

    class Step(torch.autograd.Function):
        @staticmethod
        def forward(ctx, sim, push):
            ctx.sim = sim
            sim.push.from_torch(push)
            sim.advance(sim.now)
            sim.now += 1
            return sim.x.to_torch()[sim.now]

        @staticmethod
        def backward(ctx, slope):
            sim = ctx.sim
            for i in range(2):
                sim.x.grad[sim.now, i] += float(slope[i])
            sim.now -= 1
            sim.push.grad.fill(0)
            sim.advance.grad(sim.now)
            return None, sim.push.grad.to_torch()

    sim, push = Simulator(), leaf(2)
    with watched("pass") as report:
        sum(Step.apply(sim, (t + 1) * push).sum() for t in range(4)).backward()
    assert sim.now == 0 and "4 of its 4 calls were checked" in report.checks[0].notes


@pytest.mark.parametrize("cause", ["reentrancy", "precision"])
def test_why_its_own_gradcheck_fails(cause):
    ti.init(default_fp=ti.f32 if cause == "precision" else ti.f64)
    solver = Solver()

    class Solve(torch.autograd.Function):
        @staticmethod
        def forward(ctx, given):
            return solver.solve(given).double()

        @staticmethod
        def backward(ctx, slope):
            if cause == "precision":
                solver.source.grad.fill(0)
            return solver.go_back(slope).double()

    with checking_gradients(CheckOptions()) as report, pytest.raises(RuntimeError):
        torch.autograd.gradcheck(Solve.apply, leaf())
    (found,) = report.findings
    assert found.kind == {"reentrancy": "not-reentrant", "precision": "ill-conditioned"}[cause]
    assert "`torch.autograd.gradcheck` fails" in str(report) and ("f32" in found.message) == (cause == "precision")


def test_a_bridged_function_with_a_wrong_custom_gradient():
    x, y = field(4), field(4)

    @ti.kernel
    def double():
        for i in x:
            y[i] = 2 * x[i]

    @ti.kernel
    def double_back():  # expect error: wrong-gradient
        for i in x:
            x.grad[i] += y.grad[i]

    start = leaf()
    with watched("fail", "pass"):
        ti.to_torch(custom(double, double_back), [x], [y])(start).sum().backward()
        ti.to_torch(cube, outputs=["y"])(start, torch.zeros_like(start)).sum().backward()
    assert torch.allclose(start.grad, 1 + 3 * start**2) and not x.to_numpy().any()


def test_a_network_in_single_precision_as_a_custom_gradient():
    ti.init(default_fp=ti.f32)
    net, x, y = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Dropout(0.2), torch.nn.Tanh()), ramp(4), field(4)
    kept = []

    def forward():
        state = x.to_torch().requires_grad_()
        kept.append((state, net(state)))
        y.from_torch(kept[-1][1].detach())

    def backward():
        state, result = kept.pop()
        x.grad.from_torch(torch.autograd.grad(result, state, y.grad.to_torch(), retain_graph=True)[0])

    verdict(custom(forward, backward), output=y)


def test_under_a_transform_it_is_not_a_pass():
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(x):
            cube(x.detach(), y := torch.empty_like(x))
            return y

        @staticmethod
        def setup_context(ctx, inputs, output):
            ctx.save_for_backward(*inputs)

        @staticmethod
        def backward(ctx, dy):
            return 3 * ctx.saved_tensors[0] ** 2 * dy

    with watched("inconclusive"):
        assert np.allclose(torch.func.grad(lambda x: Cube.apply(x).sum())(leaf()).detach(), 3 * leaf().detach() ** 2)


@pytest.mark.parametrize("seed", [11, 15])
def test_a_sample_of_the_harness(seed):
    assert harness.corrupt_by_hand("functions", seed)[0] == "caught"


@pytest.mark.parametrize("loses_state", [False, True])
def test_steps_that_hand_their_gradients_on_in_fields(loses_state):
    x, push = field((5, 2)), field((4, 2))

    @ti.kernel
    def advance(t: int):
        for i in range(2):
            x[t + 1, i] = ti.sin(x[t, i] + push[t, i])

    class Step(torch.autograd.Function):
        @staticmethod
        def forward(ctx, t, action):
            ctx.t, push[t, 0], push[t, 1] = t, *action.tolist()
            advance(t)
            return x.to_torch()[t + 1]

        @staticmethod
        def backward(ctx, slope):
            for i in range(2):
                x.grad[ctx.t + 1, i] = float(slope[i]) + (0 if loses_state else x.grad[ctx.t + 1, i])
            advance.grad(ctx.t)
            return None, push.grad.to_torch()[ctx.t]

    with checking_gradients(CheckOptions()) as report:
        sum(Step.apply(t, leaf(2)).sum() for t in range(4)).backward()
    found = [(one.level, one.kind) for one in report.findings]
    assert found == [("error", "wrong-gradient")] * loses_state + [("warning", "not-reentrant")]
    assert [row.name for row in report.checks[0].inputs] == ["action", "x"]


def test_a_chain_on_tensors_whose_seed_is_assigned():
    x, y = leaf(), torch.zeros(4, dtype=torch.float64, requires_grad=True)
    with watched("pass"):
        cube(x, y)
        y.grad = torch.ones_like(y)
        cube.grad(x, y)
    assert torch.allclose(x.grad, 3 * x**2)


@pytest.mark.parametrize("dtype", [ti.f32, ti.f64])
@pytest.mark.parametrize("factor", [1, 2])
def test_a_function_that_opens_a_tape(dtype, factor):
    ti.init(default_fp=dtype)
    x, loss = field(4), field(())

    @ti.kernel
    def measure():
        for i in x:
            loss[None] += x[i] ** 3

    class Cubes(torch.autograd.Function):
        @staticmethod
        def forward(ctx, given):
            x.from_torch(given)
            measure()
            with ti.ad.Tape(loss):
                measure()
            ctx.slope = x.grad.to_torch()
            return loss.to_torch()

        @staticmethod
        def backward(ctx, seed):  # expect error: wrong-gradient
            return factor * seed * ctx.slope

    with watched("pass", "pass" if factor == 1 else "fail", marks=factor != 1):
        Cubes.apply(leaf(dtype=x.to_torch().dtype)).backward()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_one_of_two_kernels_is_wrong_behind_zero_weights(dtype):
    @ti.kernel
    def multiply(a: Array, b: Array, out: Array):
        for i in a:
            out[i] = a[i] * b[i]

    @ti.kernel
    def by_weights(x: Array, dy: Array, dw: Array):
        for i in x:
            dw[i] = x[i] * dy[i]

    @ti.kernel
    def by_input(w: Array, dy: Array, dx: Array):  # expect error: wrong-gradient
        for i in w:
            dx[i] = 2 * w[i] * dy[i]

    class Scale(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, w):
            ctx.save_for_backward(x, w)
            multiply(x, w, y := torch.empty_like(x))
            return y

        @staticmethod
        def backward(ctx, dy):
            x, w = ctx.saved_tensors
            by_weights(x, dy.contiguous(), dw := torch.empty_like(w))
            by_input(w, dy.contiguous(), dx := torch.empty_like(x))
            return dx, dw

    with watched("fail"):
        Scale.apply(leaf(dtype=dtype), torch.zeros(4, dtype=dtype, requires_grad=True)).sum().backward()
