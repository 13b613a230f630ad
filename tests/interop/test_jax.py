"""Each result is compared with the same arithmetic written in JAX."""

import numpy as np
import pytest

import adcc as ti
from adcc.runtime.config import settings

jax = pytest.importorskip("jax")
jnp = jax.numpy

V = np.array([0.3, -0.8, 1.4])


@pytest.fixture(autouse=True)
def doubles():
    before = jax.config.jax_enable_x64
    jax.config.update("jax_enable_x64", True)
    yield
    jax.config.update("jax_enable_x64", before)


@pytest.fixture
def swing(pendulum):
    return ti.to_jax(pendulum.run, inputs=[pendulum.speed], outputs=[pendulum.place])


@pytest.fixture
def twin(pendulum):
    return lambda v: pendulum.twin(v, jnp.sin)[0]


def same(got, want):
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-11, atol=1e-13), got, want)


def loss(f):
    return lambda v: jnp.sum(f(f(v)) ** 2)


BATCH = np.linspace(-1, 1, 240).reshape(80, 3)
TRANSFORMS = {
    "plain": lambda f: f(V),
    "grad": lambda f: jax.grad(loss(f))(V),
    "vmap of grad": lambda f: jax.jit(jax.vmap(jax.grad(loss(f)), 1))(BATCH.T),
    "grad of vmap": lambda f: jax.jit(jax.grad(loss(jax.vmap(f))))(BATCH),
    "grad of scan": lambda f: jax.grad(lambda v: jax.lax.scan(lambda c, _: (f(c), None), v, length=3)[0].sum())(V),
    "second order": lambda f: jax.jit(jax.jacrev(jax.grad(loss(f))))(V),
}


@pytest.mark.parametrize("name", TRANSFORMS)
def test_transforms(swing, twin, pendulum, name):
    same(TRANSFORMS[name](swing), TRANSFORMS[name](twin))
    assert not pendulum.place.to_numpy().any() and not pendulum.speed.grad.to_numpy().any()


def test_state_that_changes_before_the_backward_pass(swing, twin, pendulum):
    pullback = jax.vjp(swing, V)[1]
    pendulum.pull[None], pendulum.steps = 4.0, 2
    for v in BATCH:
        jax.vjp(swing, v)
    for _ in range(2):
        same(pullback(V), jax.vjp(twin, V)[1](V))


def test_a_call_that_is_no_longer_kept_runs_again_or_is_an_error(swing, twin, pendulum, limit_memory):
    limit_memory(100_000)
    pullbacks = [jax.vjp(swing, v)[1] for v in BATCH]
    same(pullbacks[0](V), jax.vjp(twin, BATCH[0])[1](V))
    pendulum.pull[None] = 4.0
    same(pullbacks[-60](V), jax.vjp(twin, BATCH[-60])[1](V))
    with pytest.raises(ti.AdccError, match="has changed since the forward pass"):
        pullbacks[1](V)


@pytest.mark.parametrize(
    "transform, calls",
    [
        (lambda f: jax.value_and_grad(loss(f))(V), 2),
        (lambda f: jax.jit(jax.value_and_grad(loss(f)))(V), 2),
        (lambda f: jax.jacrev(f)(V), 1),
        (TRANSFORMS["grad of scan"], 3),
        (TRANSFORMS["grad of vmap"], 160),
    ],
)
def test_a_gradient_runs_forward_once(swing, launched, tapes, transform, calls):
    transform(swing)
    assert launched == [True] * 6 * calls
    assert len(tapes) == 1


def test_plain_evaluation_keeps_no_tape(swing, launched, tapes):
    swing(V), jax.jit(swing)(V)
    assert launched == [False] * 12 and not tapes


def test_rematerialisation_and_a_tape(swing, twin, pendulum):
    same(*(jax.jit(jax.grad(loss(jax.checkpoint(f))))(V) for f in (swing, twin)))
    compiled, total = jax.jit(swing), ti.field(float, shape=(), needs_grad=True)
    compiled(V)
    with pytest.raises(ti.AdccError, match="while a tape"), ti.ad.Tape(total):
        compiled(V)


# Dispatch


@jax.jit
def late(v, ballast):
    """`v`, though not until long after the call has returned."""
    return v + 0 * (ballast @ ballast @ ballast)[0, :3]


@pytest.mark.parametrize("change", ["element", "from_numpy", "launch", "python"])
@pytest.mark.parametrize("transform", ["jit", "vmap", "scan", "compiled", "gradient"])
def test_a_later_change_does_not_reach_back(swing, pendulum, change, transform):
    @ti.kernel
    def set_pull(value: float):
        pendulum.pull[None] = value

    apply = {
        "jit": jax.jit,
        "vmap": lambda f: lambda v: jax.vmap(f)(v[None]),
        "scan": lambda f: lambda v: jax.lax.scan(lambda c, _: (f(c), None), v, length=2)[0],
        "compiled": lambda f: jax.jit(f).lower(V).compile(),
        "gradient": lambda f: jax.jit(jax.grad(loss(f))),
    }[transform]
    setter = {
        "element": lambda value: pendulum.pull.__setitem__(None, value),
        "from_numpy": lambda value: pendulum.pull.from_numpy(np.array(float(value))),
        "launch": set_pull,
        "python": lambda value: setattr(pendulum, "steps", value),
    }[change]
    f, ballast, results = apply(swing), jnp.ones((400, 400)), []
    for value in (1, 2, 3, 4):
        setter(value)
        results.append(f(late(V, ballast)))
    setter(9)
    for value, result in enumerate(results, 1):
        options = {"steps" if change == "python" else "pull": value}
        same(result, apply(lambda v, options=options: pendulum.twin(v, jnp.sin, **options)[0])(V))


def test_a_function_of_no_inputs_reads_its_fields_at_each_call(pendulum):
    read = jax.jit(ti.to_jax(lambda: None, outputs=[pendulum.place]))
    for value in (1.0, 2.0):
        pendulum.place.fill(value)
        same(read(), np.full(3, value))


# Random numbers


@pytest.fixture
def noisy(jitter):
    return ti.to_jax(jitter.run, inputs=[jitter.x], outputs=[jitter.x])


def test_the_key_alone_decides_the_random_numbers(noisy, jitter):
    keys = jax.random.split(jax.random.key(3), 4)
    rows = np.stack([noisy(V, key=key) for key in keys])
    assert len(np.unique(rows / V)) == rows.size
    jitter.shake()
    for batch in (keys, jax.random.key_data(keys)):
        same(jax.jit(noisy)(V, key=batch[1]), rows[1])
        same(jax.vmap(lambda key: noisy(V, key=key))(batch), rows)
        same(jax.lax.scan(lambda _, key: (None, noisy(V, key=key)), None, batch)[1], rows)
        slope = jax.grad(lambda v, key: noisy(v, key=key).sum())
        same(jax.jit(jax.vmap(slope, (None, 0)))(V, batch), rows / V)
    curvature = jax.jacrev(jax.grad(lambda v: (noisy(v, key=keys[0]) ** 2).sum()))(V)
    same(curvature, np.diag(2 * (rows[0] / V) ** 2))


def test_a_key_leaves_the_programs_own_stream_alone(noisy):
    before = settings.launches_with_random
    jax.grad(lambda v: noisy(v, key=jax.random.PRNGKey(0)).sum())(V)
    assert settings.launches_with_random == before


@pytest.mark.parametrize("transform", [lambda f: f, jax.jit, jax.jacrev, lambda f: lambda v: jax.vmap(f)(v[None])])
def test_random_numbers_without_a_key_are_an_error(jitter, transform):
    noisy = ti.to_jax(jitter.shake, inputs=[jitter.x], outputs=[jitter.x])
    with pytest.raises(ti.AdccError, match="draws random numbers") as caught:
        transform(noisy)(late(V, jnp.ones((400, 400))))
    assert "key=" in str(caught.value) and not jitter.x.to_numpy().any()
    assert caught.value.diagnostic.span.file == __file__


def test_wrong_keys_and_a_kernels_own_key(noisy):
    for key in (3, V, jax.random.split(jax.random.key(0))):
        with pytest.raises(ti.AdccError, match="must be one random key"):
            noisy(V, key=key)

    @ti.kernel
    def scale(out: ti.types.ndarray(), key: float):
        for i in out:
            out[i] *= key

    f = ti.to_jax(scale, outputs=["out"])
    same(f(V, key=2.0), 2 * V)
    same(f(V, 2.0, key=jax.random.key(0)), 2 * V)


def test_a_kernel_with_integer_arrays(blend):
    f, where = ti.to_jax(blend, outputs=["out"]), jnp.array([2, 0, 2])
    functions = (lambda x, w, s: f(x, w, s, 0.5), lambda x, w, s: s * jnp.sin(0.5 * x[w]))
    same(*(jax.jit(jax.value_and_grad(lambda *a, g=g: g(*a).sum(), (0, 2)))(V, where, V**2) for g in functions))


def test_wrong_arguments(swing, blend):
    with pytest.raises(ti.AdccError, match=r"shape \(2,\)") as caught:
        jax.jit(swing)(V[:2])
    assert caught.value.diagnostic.span.file == __file__
    with pytest.raises(ti.AdccError, match="holds float32"):
        swing(V.astype(np.float32))
    with pytest.raises(ti.AdccError, match="`gain` is not an array parameter"):
        jax.jit(ti.to_jax(blend, outputs=["out"]))(V, np.arange(3), V, 0.5)
    jax.config.update("jax_enable_x64", False)
    with pytest.raises(ti.AdccError, match="jax_enable_x64"):
        swing(V)


def test_subnormal_numbers_survive_jit():
    @ti.kernel
    def round_trip(x: ti.types.ndarray(), out: ti.types.ndarray()):
        for i in x:
            out[i] = ti.log(ti.exp(x[i]))

    x = np.full(4, -90.0, np.float32)
    np.testing.assert_allclose(jax.jit(ti.to_jax(round_trip, outputs=["out"]))(x, 0 * x), x, rtol=1e-4)
