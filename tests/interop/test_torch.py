"""Each result is compared with the same arithmetic written in PyTorch."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import adcc as ti

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")


def tensor(*values):
    return torch.tensor(values or [0.3, -0.8, 1.4], dtype=torch.float64, requires_grad=True)


def same(got, want):
    torch.testing.assert_close(got, want, rtol=1e-11, atol=1e-13)


def slope(y, x, **options):
    return torch.autograd.grad(y.square().sum(), x, **options)


def fields(count, shape=3):
    return [ti.field(float, shape=shape, needs_grad=True) for _ in range(count)]


@pytest.fixture
def swing(pendulum):
    return ti.to_torch(pendulum.run, inputs=[pendulum.speed], outputs=[pendulum.place])


@pytest.fixture
def twin(pendulum):
    return lambda v, **options: pendulum.twin(v, torch.sin, **options)[0]


def test_pytorchs_own_checks_pass_in_every_mode(pendulum):
    both = ti.to_torch(pendulum.run, inputs=[pendulum.speed], outputs=[pendulum.place, pendulum.speed])
    same(both(tensor()), pendulum.twin(tensor(), torch.sin))
    assert torch.autograd.gradcheck(both, tensor(), nondet_tol=0, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(both, tensor(), nondet_tol=0, check_fwd_over_rev=True)


def test_each_call_keeps_the_state_that_it_saw(pendulum, swing, twin):
    v, calls = tensor(), []
    for pull, steps in ((1.0, 6), (3.0, 2), (0.5, 9)):
        pendulum.pull[None], pendulum.steps = pull, steps
        calls.append((swing(v), twin(v, pull=pull, steps=steps)))
    pendulum.pull[None], pendulum.steps = 100.0, 0
    for number in (1, 0, 2, 0):
        same(*(slope(y, v, retain_graph=True) for y in calls[number]))


def test_a_call_leaves_values_and_gradients_alone(pendulum, swing, twin):
    containers = (pendulum.speed, pendulum.place, pendulum.speed.grad, pendulum.place.grad)
    for number, container in enumerate(containers):
        container.fill(number + 1)
    v = tensor()
    same(slope(swing(v), v), slope(twin(v), v))
    assert [set(container.to_numpy()) for container in containers] == [{1}, {2}, {3}, {4}]


@pytest.mark.parametrize("outer, inner", [("jacrev", "jacrev"), ("jacfwd", "jacrev"), ("jacrev", "jacfwd")])
def test_second_derivatives_by_torch_func(swing, twin, outer, inner):
    same(*(getattr(torch.func, outer)(getattr(torch.func, inner)(f))(tensor()) for f in (swing, twin)))


def test_vmap_and_hvp(swing, twin):
    batch = torch.stack([tensor(), tensor(1.0, 2.0, 0.1)], 1)
    losses = [lambda v, f=f: f(v).square().sum() for f in (swing, twin)]
    same(*(torch.vmap(torch.func.grad(loss), 1)(batch) for loss in losses))
    same(*(torch.autograd.functional.hvp(loss, tensor(), tensor(1.0, 2.0, 3.0)) for loss in losses))


def test_higher_orders_are_refused(swing):
    v = y = tensor()
    y = swing(v)
    for _ in range(2):
        (y,) = slope(y, v, create_graph=True)
    with pytest.raises(ti.AdccError, match="no third derivatives"):
        slope(y, v)
    with pytest.raises(ti.AdccError, match="forward mode over forward mode"):
        torch.func.jacfwd(torch.func.jacfwd(swing))(v)


def test_no_grad_and_strided_tensors(swing, twin):
    wide = torch.linspace(0, 1, 6, dtype=torch.float64, requires_grad=True)
    for view in (lambda: wide[::2], lambda: wide[4].expand(3)):
        same(*(torch.autograd.grad(f(view()).sum(), wide) for f in (swing, twin)))
    with torch.no_grad():
        assert not swing(tensor()).requires_grad
    with torch.inference_mode():
        same(swing(wide[::2]), twin(wide[::2]))


def test_calls_from_several_threads(swing, twin):
    def work(number):
        v = tensor(0.1 * number, 0.5, 1.0)
        same(slope(swing(v), v), slope(twin(v), v))

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(16)))


def test_nested_tuples_integers_vectors_and_ndarrays():
    points = ti.Vector.field(2, float, shape=3, needs_grad=True)
    order, largest = ti.field(ti.i64, shape=3), ti.field(ti.i32, shape=())
    lengths = ti.ndarray(float, shape=3, needs_grad=True)

    @ti.kernel
    def measure(out: ti.types.ndarray()):
        for i in out:
            out[i] = points[order[i]].norm()
            ti.atomic_max(largest[None], ti.i32(order[i]))

    f = ti.to_torch(lambda: measure(lengths), inputs=[(order, points)], outputs=[(lengths, largest), lengths])
    p, picks = tensor([1.0, 2.0], [3.0, 4.0], [5.0, 6.0]), torch.tensor([2, 0, 2])
    (first, most), second = f((picks, p))
    assert most.item() == 2 and not most.requires_grad
    same(slope(first + 2 * second, p), slope(3 * p[picks].norm(dim=1), p))
    assert torch.autograd.gradgradcheck(lambda p: f((picks, p))[1], p, check_fwd_over_rev=True)


def test_python_runs_once_and_the_way_back_meets_the_same_random_numbers(capsys):
    x, y = fields(2)
    weights, generator = np.zeros(3), np.random.default_rng(0)
    shown = weights[:]
    shown.flags.writeable = False

    @ti.kernel
    def shake(w: ti.types.ndarray()):
        print("shaken")
        for i in y:
            y[i] += x[i] * w[i] * ti.random()

    def run():
        for _ in range(2):
            weights[:] = generator.normal(size=3)
            shake(shown)

    f, v = ti.to_torch(run, inputs=[x], outputs=[y]), tensor()
    first, second = f(v), f(v)
    assert not torch.equal(first, second)
    last = weights.copy()
    for out in (first, second):
        same(torch.autograd.grad(out.sum(), v)[0] * v, out)  # it is linear
    assert capsys.readouterr().out == "shaken\n" * 4
    assert np.array_equal(weights, last)


def test_a_custom_gradient_that_comes_first_meets_its_own_random_numbers():
    x, y = fields(2)

    @ti.kernel
    def scale(source: ti.template(), target: ti.template()):
        for i in x:
            target[i] += source[i] * ti.random()

    noisy = ti.ad.grad_replaced(lambda: scale(x, y))
    ti.ad.grad_for(noisy)(lambda: scale(y.grad, x.grad))
    v = tensor()
    out = ti.to_torch(noisy, inputs=[x], outputs=[y])(v)
    same(torch.autograd.grad(out.sum(), v)[0] * v, out)  # it is linear


def test_host_writes_to_an_input_hide_it_and_updates_scale_it():
    x, y = fields(2)

    def run():
        x[0] = 5.0
        x[1] *= 3.0
        y.copy_from(x)
        y[2] += 1.0

    f = ti.to_torch(run, inputs=[x], outputs=[y])
    for mode in (torch.func.jacrev, torch.func.jacfwd):
        same(mode(f)(tensor()), torch.diag(tensor(0.0, 3.0, 1.0)))


def test_custom_gradients_no_grad_and_kernels_that_write_gradients():
    x, y = fields(2)

    @ti.kernel
    def add_square():
        for i in y:
            y[i] += x[i] ** 2

    @ti.kernel
    def add_seven():
        for i in y:
            x.grad[i] += 7 * y.grad[i]

    @ti.kernel
    def scribble():
        x.grad[0] = 9.0

    replaced = ti.ad.grad_replaced(lambda: add_square())
    ti.ad.grad_for(replaced)(lambda: add_seven())
    f = ti.to_torch(lambda: (scribble(), ti.ad.no_grad(add_square)(), replaced(), add_square()), [x], [y])
    v = tensor()
    same(f(v), 3 * v**2)
    same(torch.autograd.grad(f(v).sum(), v)[0], 7 + 2 * v)
    for reader in (add_seven, add_square.grad):
        with pytest.raises(ti.AdccError, match="reads gradients"):
            ti.to_torch(lambda reader=reader: reader(), [x], [y])(v)


def test_a_memory_limit_changes_no_bit(pendulum, swing, limit_memory):
    pendulum.steps, v = 300, tensor()
    unlimited = slope(swing(v), v)
    limit_memory(4000)
    assert torch.equal(slope(swing(v), v)[0], unlimited[0])


def test_a_tensor_that_is_not_an_input_gets_its_gradient(blend):
    (x,), other = fields(1), tensor()
    blended = ti.to_torch(lambda: blend(other, np.arange(3), x), [x], [x])(v := tensor())
    blended.sum().backward()
    torch.testing.assert_close(other.grad, 2 * v * torch.cos(2 * other))


# Kernels over arrays


def test_a_kernel_passes_pytorchs_checks(blend):
    f, where = ti.to_torch(blend, outputs=["out"]), torch.tensor([2, 0, 2, 1])
    x, start = tensor(), tensor(1.0, 2.0, 3.0, 4.0)
    same(f(x, where, start), start * torch.sin(2 * x[where]))
    same(f(x, out=start, gain=0.5, where=where.numpy()), start * torch.sin(0.5 * x[where]))
    assert start.tolist() == [1, 2, 3, 4] and x.grad is None
    assert torch.autograd.gradcheck(f, (x, where, start), nondet_tol=0, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(f, (x, where, start), nondet_tol=0, check_fwd_over_rev=True)
    same(slope(f(x, where[:3], x), x), slope(x * torch.sin(2 * x[where[:3]]), x))
    same(slope(f(start[::2], where[1::2], x[::2]), (start, x)), slope(x[::2] * (2 * start[::2]).sin(), (start, x)))


def test_a_kernel_reads_tensors_where_they_lie_and_keeps_none(blend, monkeypatch):
    from adcc.runtime.storage import Storage

    seen, attach = set(), Storage.attach
    monkeypatch.setattr(Storage, "attach", lambda s, c, array: (attach(s, c, array), seen.add(s.addresses[c]))[0])
    x = tensor()
    f = ti.to_torch(blend, outputs=["out"])
    y = f(x, torch.arange(3), tensor())
    assert x.data_ptr() in seen
    with torch.no_grad():
        assert f(x, torch.arange(3), tensor()).data_ptr() in seen
    memory = weakref.ref(x.untyped_storage())
    del x, y
    gc.collect()
    assert memory() is None


def test_a_kernel_with_tuple_and_vector_parameters():
    Points = ti.types.ndarray(ti.math.vec2, ndim=1)

    @ti.kernel
    def mix(pair: tuple[Points, Points], out: tuple[ti.types.ndarray(), ti.types.ndarray()]):
        for i in pair[0]:
            out[0][i] = pair[0][i].dot(pair[1][i])
            out[1][None] += pair[0][i].norm_sqr()

    a, b = tensor([1.0, 2.0], [3.0, 4.0]), tensor([0.5, 0.1], [0.2, 0.7])
    dots, total = ti.to_torch(mix, outputs=["out"])((a, b), (a.new_zeros(2), a.new_zeros(())))
    same(slope(dots * total, (a, b)), slope((a * b).sum(1) * a.square().sum(), (a, b)))


def test_compile_keeps_both_forms_in_one_graph(pendulum, swing, twin, blend):
    from adcc.interop import torch_operator

    mix, where = ti.to_torch(blend, outputs=["out"]), torch.tensor([2, 0, 2])

    def model(v, gain):
        return mix(swing(swing(v).cos()), where, v, gain=gain)

    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    v, calls = tensor(), []
    for pull, gain in ((1.0, 0.5), (2.0, 0.7)):
        pendulum.pull[None] = pull
        calls.append((compiled(v, gain), v * torch.sin(gain * twin(twin(v, pull=pull).cos(), pull=pull)[where])))
    for got, want in calls:
        same(got, want)
        same(slope(got, v), slope(want, v))
    assert not torch_operator._calls


# Mistakes


@pytest.mark.parametrize(
    "arguments, message",
    [
        (lambda: [], r"takes \(array\), but was given \(\)"),
        (lambda: [tensor(1.0, 2.0)], r"shape \(2,\), but its field has \(3,\)"),
        (lambda: [tensor().float()], "holds float32, but its field holds float64"),
        (lambda: [tensor().bfloat16()], "bfloat16, which kernels cannot use"),
        (lambda: [tensor().to("meta")], "on the device `meta`"),
        (lambda: [tensor().to_sparse()], "sparse"),
        (lambda: [np.zeros(3)], "input 0 of `run` is"),
    ],
)
def test_wrong_arguments(swing, arguments, message):
    with pytest.raises(ti.AdccError, match=message) as caught:
        swing(*arguments())
    assert caught.value.diagnostic.span.file == __file__


def test_wrong_definitions(pendulum, blend):
    run, x = pendulum.run, pendulum.speed
    for arguments, message in [
        ((None, [x], [x]), "must be a function"),
        ((run, [x]), "`outputs` is missing"),
        ((run, [x, x], [x]), "twice"),
        ((run, [pendulum.pull], [x]), "input 0 has no gradient"),
        ((run, [x], [x.grad]), "output 0 is a derivative"),
        ((run, [tensor()], [x]), "input 0 is"),
        ((run, None, ["out"]), "only a kernel's outputs"),
        ((blend, [x], [x]), "needs arguments"),
        ((blend, None, ["outs"]), "did you mean `out`"),
    ]:
        with pytest.raises(ti.AdccError, match=message):
            ti.to_torch(*arguments)


def test_wrong_calls_of_a_kernel(blend):
    f, x, where = ti.to_torch(blend, outputs=["out"]), tensor(), torch.arange(3)
    for call, message in [
        (lambda: f(x, where), "out"),
        (lambda: f(x, where, np.zeros(3)), "the output `out` is"),
        (lambda: f(x, where, x, x[0]), "`gain` is not an array parameter"),
        (lambda: f(x, where + 1, x), "out of bounds"),
        (lambda: ti.to_torch(blend, outputs=["x"])(x, where, x), "writes to `out`, which is not an output"),
    ]:
        with pytest.raises(ti.AdccError, match=message) as caught:
            call()
        assert "site-packages" not in caught.value.diagnostic.span.file


def test_a_failing_call_restores_the_fields(pendulum):
    def run():
        pendulum.run()
        raise ValueError("stop")

    with pytest.raises(ValueError, match="stop"):
        ti.to_torch(run, [pendulum.speed], [pendulum.place])(tensor())
    assert not pendulum.place.to_numpy().any() and not pendulum.speed.to_numpy().any()
