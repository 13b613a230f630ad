"""PyTorch's operations between a tape's launches, against the same computation in PyTorch alone."""

import copy
import gc
import io
import weakref

import numpy as np
import pytest

import adcc as ti
from tests.support import close, field, noise
from tests.tape.kernels import Array, bend, score

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("error", "ignore::DeprecationWarning")


@ti.kernel
def step(x: Array, push: Array, loss: ti.template()):
    for i in x:
        x[i] += 0.1 * (push[i] - ti.sin(x[i]))
        loss[None] += x[i] ** 2


def scored(a):
    return (torch.arange(1, len(a) + 1) * a**2).sum()


def tensor(*shape, seed=0):
    return torch.tensor(noise(*shape, seed=seed), requires_grad=True)


class Loop:
    """A controller with a memory of its own steers a simulation that steps in place."""

    def __init__(self, size=3, steps=5, dtype=torch.float64):
        torch.manual_seed(0)
        self.cell, self.steps, self.size, self.dtype = torch.nn.GRUCell(3, 3, dtype=dtype), steps, size, dtype
        self.x, self.push, self.loss = field(noise(size)), ti.field(float, size), field(0.0)
        self.parameters = list(self.cell.parameters())

    def act(self, state, memory):
        memory = self.cell(state.reshape(-1, 3).to(self.dtype), memory)
        return memory.reshape(-1), memory

    def run(self):
        memory = None
        for _ in range(self.steps):
            action, memory = self.act(self.x.to_torch(), memory)
            self.push.from_torch(action)
            step(self.x, self.push, self.loss)

    def twin(self, state):
        memory, total = None, 0
        for _ in range(self.steps):
            action, memory = self.act(state, memory)
            state = state + 0.1 * (action - state.sin())
            total = total + state.square().sum()
        return total

    def expected(self):
        start = tensor(self.size)
        return torch.autograd.grad(self.twin(start), [start, *self.parameters])


def test_a_closed_loop_adds_to_the_named_parameters_only():
    loop = Loop()
    by_start, by_first, *_ = loop.expected()
    for times in (1, 2):
        loop.x.from_numpy(noise(3))
        with ti.ad.Tape(loop.loss, parameters=loop.parameters[:1]):
            loop.run()
        close(loop.x.grad, by_start)
        close(loop.parameters[0].grad, times * by_first)
    assert all(parameter.grad is None for parameter in loop.parameters[1:])


def test_a_closed_loop_has_the_same_bits_under_a_limit():
    loop, found = Loop(size=3000, steps=40), []
    for limit in (None, "1500KB"):
        loop.x.from_numpy(noise(3000))
        loop.cell.zero_grad()
        with ti.ad.Tape(loop.loss, memory_limit=limit, parameters=loop.parameters):
            loop.run()
        found.append([loop.x.grad.to_numpy(), *(parameter.grad.numpy() for parameter in loop.parameters)])
    for plain, limited, expected in zip(*found, loop.expected(), strict=True):
        close(plain, expected, 1e-9)
        assert plain.tobytes() == limited.tobytes()


def test_a_closed_loop_in_forward_mode_and_to_second_order():
    loop, direction = Loop(), torch.tensor(noise(3, seed=1))
    close(ti.ad.jvp(loop.run, loop.loss, loop.x, direction), loop.expected()[0] @ direction)
    expected = torch.autograd.functional.hvp(loop.twin, tensor(3), direction)[1]
    close(ti.ad.hvp(loop.run, loop.loss, loop.x, direction), expected)
    close(ti.ad.vjp(loop.run, loop.loss, loop.parameters[0], 1.0), loop.expected()[1])
    assert loop.parameters[1].grad is None


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
def test_a_closed_loop_under_the_checker(dtype):
    loop = Loop(steps=3, dtype=dtype)
    assert ti.gradcheck(loop.run, loop.loss, order=2, strict=True).ok
    with ti.ad.Tape(loop.loss, grad_check=[loop.x, loop.parameters[2]], parameters=loop.parameters):
        loop.run()
    for parameter, expected in zip(loop.parameters, loop.expected()[1:], strict=True):
        close(parameter.grad, expected, 1e-11 if dtype is torch.float64 else 1e-5)


def test_a_closed_loop_inside_a_bridged_function():
    loop, start = Loop(), tensor(3)
    simulate = ti.to_torch(loop.run, inputs=[loop.x], outputs=[loop.loss])
    (2 * simulate(start) + torch.vmap(simulate)(torch.stack([start, start])).sum()).backward()
    for leaf, expected in zip([start, *loop.parameters], loop.expected(), strict=True):
        close(leaf.grad, 4 * expected)
    close(torch.autograd.grad(simulate(start.detach()), loop.parameters[0])[0], loop.expected()[1])
    assert torch.autograd.gradcheck(simulate, start, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(simulate, start)


def test_a_compiled_bridge_follows_operations_and_refuses_parameters():
    loop = Loop()
    compiled = torch.compile(ti.to_torch(loop.run, inputs=[loop.x], outputs=[loop.loss]), backend="aot_eager")
    with pytest.raises(ti.AdccError, match=r"compiler\.disable"):
        compiled(tensor(3))
    by_start, start = loop.expected()[0], tensor(3)
    loop.cell.requires_grad_(False)
    compiled(start).backward()
    close(start.grad, by_start)


@pytest.mark.parametrize("is_inside", [True, False])
def test_a_backward_call_by_hand_counts_once(is_inside):
    x, loss, weights = field(np.zeros(3)), field(0.0), tensor(3)
    pre = weights.tanh()
    x.from_torch(pre)
    with ti.ad.Tape(loss):
        x.to_torch()
        if is_inside:
            x.from_torch(pre)
        score(x, loss)
    pre.backward(x.grad.to_torch())
    close(weights.grad, torch.autograd.grad(scored(weights.tanh()), weights)[0])


def test_parameters_that_cannot_get_a_gradient_are_an_error():
    x, loss, weights = field(np.zeros(3)), field(0.0), tensor(3)
    x.from_torch(weights)
    with pytest.raises(ti.AdccError, match="inside the block"), ti.ad.Tape(loss, parameters=[weights]):
        score(x, loss)
    for bad, text in ((iter([]), "is empty"), ([x], "holds a"), ([2 * weights], "computed tensor")):
        with pytest.raises(ti.AdccError, match=text):
            ti.ad.Tape(loss, parameters=bad)


def test_whatever_works_on_a_plain_tensor_works_on_what_is_read():
    x, loss = field(noise(3)), field(0.0)

    def use():
        t, log, saved, out = x.to_torch(), torch.zeros(2, 3, dtype=torch.float64), io.BytesIO(), torch.zeros(3).double()
        log[0] = t
        log[1] += t * 2
        torch.save(t, saved)
        saved.seek(0)
        t[0] = 1
        t.mul_(2)
        own = x.to_torch().requires_grad_()
        own.square().sum().backward()
        made = [t, log, log.T, torch.load(saved), copy.deepcopy(t), torch.cat([t, t]).sin(), own.grad, t.max(0).values]
        made += [
            torch.add(t, t, out=out),
            torch.nn.Parameter(t).detach(),
            x.to_torch("cpu").float(),
            torch.as_tensor(t),
        ]
        numbers = [float(t[0]), f"{t[1]:.3f}", t.tolist(), repr(t), np.asarray(t).tolist(), t.sum().item()]
        return made, numbers + [part.numpy().tolist() for part in made]

    with ti.ad.Tape(loss):
        made, inside = use()
        score(x, loss)
    assert inside == use()[1]
    close(x.grad, [2, 4, 6] * noise(3))
    assert not any(part.requires_grad for part in made)
    weights = tensor(6)
    for _ in range(2):
        (made[5] * weights).sum().backward()


def test_a_log_of_tensors_does_not_keep_the_tape_alive():
    loop, log = Loop(), []
    gc.disable()
    try:
        with ti.ad.Tape(loop.loss) as tape:
            recorder = weakref.ref(tape._recorder)
            loop.run()
            log.append((loop.x.to_torch() * 2, loop.x.to_numpy(), loop.x[0]))
        assert recorder() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("cut", [torch.Tensor.detach, torch.no_grad()(torch.clone), ti.ad.no_grad(torch.clone)])
def test_a_cut_that_is_asked_for(cut):
    x, z, loss = field(noise(3)), ti.field(float, 3), field(0.0)
    with ti.ad.Tape(loss):
        z.from_torch(cut(x.to_torch()) * x.to_torch())
        score(z, loss)
    close(x.grad, [2, 4, 6] * noise(3) ** 3)


def test_single_numbers_cross_in_both_directions():
    x, z, loss, weight = field(noise(3)), ti.Vector.field(2, float, 2), field(0.0), tensor(2)

    @ti.kernel
    def add(c: float):
        loss[None] += c * z[0].x * z[1].y

    with ti.ad.Tape(loss, parameters=weight):
        scaled = weight * x[0]
        z[0] = scaled
        z[1].y = scaled.sum() * x.to_torch()[1]
        add((x[2] * scaled).norm())
    a, w = tensor(3), tensor(2)
    expected = torch.autograd.grad((a[2] * a[0] * w).norm() * w[0] * a[0] * w.sum() * a[0] * a[1], [a, w])
    close(x.grad, expected[0])
    close(weight.grad, expected[1])


VIEWS = {
    "row": lambda t: t[1],
    "column": lambda t: t[:, 1],
    "flat": lambda t: t.reshape(-1)[2:],
    "copied": lambda t: t.T.reshape(-1),
    "broadcast": lambda t: t[0, 0].expand(4),
    "computed": lambda t: t.tanh()[1],
    "computed column": lambda t: t.tanh()[:, 1],
}


@pytest.mark.parametrize("make", [lambda: tensor(2, 3), lambda: tensor(3, 2).detach().T.requires_grad_()])
@pytest.mark.parametrize("kind", VIEWS)
def test_views_and_functions_of_a_tensor_argument(kind, make):
    t, loss, view = make(), field(0.0), VIEWS[kind]

    def run():
        score(view(t), loss)
        score(t[0], loss)

    expected = torch.autograd.grad(scored(view(t)) + scored(t[0]), t)[0]
    for times in (1, 2):
        with ti.ad.Tape(loss):
            run()
        close(t.grad, times * expected)


def test_a_views_own_gradient_is_not_counted_twice():
    t, loss = tensor(2, 3), field(0.0)
    row = t[1]
    with ti.ad.Tape(loss):
        score(row, loss)
    close(row.grad, [2, 4, 6] * noise(2, 3)[1])
    row.backward(row.grad)
    close(t.grad, [[0, 0, 0], [2, 4, 6] * noise(2, 3)[1]])


def edited(out):
    out[0] = 7
    out[1:].mul_(out[2].clone())
    return out


@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("compute", [torch.tanh, edited, lambda out: out.flip(0) * out.sum(), lambda out: out[:]])
@pytest.mark.parametrize("is_column", [False, True])
def test_pytorch_computes_on_a_tensor_that_a_kernel_wrote(compute, requires_grad, is_column):
    x, loss, whole = field(noise(3)), field(0.0), torch.zeros(3, 3, dtype=torch.float64, requires_grad=requires_grad)

    def run():
        for _ in range(2):
            out = whole[:, 1] if is_column else whole[1]
            bend(x, out)
            bend(compute(out), x)
        score(x, loss)

    def twin(a):
        for _ in range(2):
            a = compute(a.sin() * a)
            a = a.sin() * a
        return scored(a)

    start = tensor(3)
    expected = torch.autograd.grad(twin(start), start)[0]
    close(ti.ad.jvp(run, loss, x, [1, 0, 0]), expected[0])
    with ti.ad.Tape(loss):
        run()
    close(x.grad, expected)
    assert type(whole) is torch.Tensor
    assert whole.requires_grad == requires_grad


def test_a_constant_that_pytorch_writes_into_an_input_is_a_new_value():
    t, loss = tensor(3), field(0.0)
    with ti.ad.Tape(loss):
        score(t, loss)
        with torch.no_grad():
            t[1] = 5
        score(t, loss)
    close(t.grad, [4, 4, 12] * noise(3))


def test_a_graph_that_is_gone_is_an_error_with_a_remedy():
    x, z, loss = field(noise(3)), ti.field(float, 3), field(0.0)
    with pytest.raises(ti.AdccError, match="retain_graph"), ti.ad.Tape(loss):
        action = x.to_torch().tanh()
        action.sum().backward()
        z.from_torch(action)
        score(z, loss)


def test_a_force_from_pytorchs_own_gradient():
    x, z, loss = field(noise(3)), ti.field(float, 3), field(0.0)

    def force(at):
        return torch.autograd.grad(at.sin().prod(), at, create_graph=True)[0]

    with ti.ad.Tape(loss):
        z.from_torch(force(x.to_torch().requires_grad_()))
        score(z, loss)
    start = tensor(3)
    close(x.grad, torch.autograd.grad(scored(force(start)), start)[0])


def test_a_checkpointed_network():
    from torch.utils.checkpoint import checkpoint

    x, z, loss, start = field(noise(3)), ti.field(float, 3), field(0.0), tensor(3)
    net = torch.nn.Sequential(torch.nn.Linear(3, 3), torch.nn.Tanh()).double()
    with ti.ad.Tape(loss, parameters=net.parameters()):
        z.from_torch(checkpoint(net, x.to_torch(), use_reentrant=False))
        score(z, loss)
    close(x.grad, torch.autograd.grad(scored(net(start)), start)[0])


def test_a_kernels_output_through_an_earlier_view_and_into_a_function():
    x, z, loss, whole = field(noise(3)), ti.field(float, 3), field(0.0), torch.zeros(2, 3, dtype=torch.float64)
    row, start = whole[1], tensor(3)

    class Tripled(torch.autograd.Function):
        forward = staticmethod(lambda ctx, a: 3 * a)
        backward = staticmethod(lambda ctx, gradient: 3 * gradient)

    with ti.ad.Tape(loss):
        bend(x, whole[1])
        z.from_torch(row)
        score(z, loss)
        score(Tripled.apply(whole[1].clone()), loss)
        with pytest.raises(ti.AdccError, match="clone"):
            Tripled.apply(whole[1])
    close(x.grad, torch.autograd.grad(10 * scored(start.sin() * start), start)[0])


def test_views_of_a_narrow_tensor_under_the_checker():
    t, loss = torch.rand(2, 3, requires_grad=True), field(0.0)
    report = ti.gradcheck(lambda: [score(view(t), loss) for view in VIEWS.values()], loss)
    assert not report.findings
