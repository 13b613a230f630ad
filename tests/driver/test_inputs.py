import functools

import numpy as np
import pytest

import adcc as ti
from adcc.driver.given import read_given
from adcc.driver.inputs import generate_call
from adcc.driver.inventory import Inventory
from adcc.driver.isolation import run_isolated, send_progress
from adcc.driver.script import Script
from adcc.driver.session import Session
from adcc.lang import registry

SOURCE = """
    import taichi as ti
    ti.init(default_fp=ti.f64)
    own, blank, total = (ti.field(float, 4, needs_grad=True) for _ in range(3))
    own[2] = 5
    Pair = ti.types.struct(a=float, b=ti.math.vec2)
    pairs = Pair.field(shape=2)
    levels = [ti.field(float, 2), {"fine": ti.field(float, 2)}]

    @ti.data_oriented
    class Solver:
        def __init__(self):
            self.source = ti.field(float, 2)

        @ti.kernel
        def step(self):
            self.source[0] += 1

    @ti.data_oriented
    class Unused:
        @ti.kernel
        def idle(self):
            pass

    left, right = Solver(), Solver()

    @ti.kernel
    def fields(n: int, t: int):
        for i in range(n):
            total[t] += own[i] + blank[i]

    @ti.kernel
    def arrays(a: ti.types.ndarray(), at: ti.types.ndarray(int, 1), out: ti.types.ndarray(ti.math.vec3, 1)):
        for i, j in a:
            out[i] += a[at[i], j]

    @ti.kernel
    def compounds(p: Pair, m: ti.math.mat2, both: tuple[float, int], gain: float = 2.0):
        total[0] = p.a + p.b.y + m[1, 0] + both[0] * gain

    @ti.kernel
    def clear(f: ti.template()):
        f.fill(0)

    def make():
        hidden = ti.field(float, 3)

        @ti.kernel
        def inner():
            hidden[0] = 1

        return inner

    made = make()
"""


@pytest.fixture
def in_script(write):
    """Gives what a function returns for the file's inventory, or the text of its failure."""
    ti.reset()
    path = write("model.py", SOURCE)

    def run(function):
        def job():
            registry._kernels.clear()  # those of other tests, which the child process inherits
            return function(Inventory(Script(path, Session()).run(as_main=False)))

        outcome = run_isolated(job, label="model.py", on_warning=print)
        return str(outcome.failure.diagnostic) + outcome.failure.traceback if outcome.failure else outcome.value

    return run


def generated(kernel, *args, seed=0):
    def inspect(inventory):
        call = generate_call(*inventory.kernels([kernel]), inventory, read_given(None, args, seed))
        contents = {name: storage.values.copy() for name, storage in call.memory.items()}
        call.kernel(*call.args)
        return contents | call.guessed

    return inspect


def test_things_are_named_by_what_holds_them(in_script):
    assert set(in_script(lambda inventory: list(inventory.containers))) == {
        *("own", "blank", "total", "pairs.a", "pairs.b", "levels[0]", "levels[1]['fine']"),
        *("left.source", "right.source", "hidden"),
    }
    names = in_script(lambda inventory: [entry.name for entry in inventory.kernels()])
    assert names == ["left.step", "right.step", "Unused.idle", "fields", "arrays", "compounds", "clear", "made"]


def test_only_zero_fields_that_are_read_are_filled(in_script):
    made = in_script(generated("fields"))
    assert made["own"].tolist() == [0, 0, 5, 0]
    assert not made["total"].any()
    assert ((made["blank"] >= 0.1) & (made["blank"] <= 0.9)).all()
    assert (made["n"], made["t"]) == (4, 1)
    assert np.array_equal(in_script(generated("fields", "own=1"))["blank"], made["blank"])
    assert not np.array_equal(in_script(generated("fields", seed=1))["blank"], made["blank"])


def test_arrays_follow_their_annotations_and_uses(in_script):
    made = in_script(generated("arrays"))
    assert {name: values.shape for name, values in made.items()} == {"a": (8, 8), "at": (8,), "out": (8, 3)}
    assert made["at"].any() and made["a"].all() and not made["out"].any()
    made = in_script(generated("arrays", "a=shape:2x5", "at=[0, 0]", "out=shape:2"))
    assert (made["a"].shape, made["at"].tolist(), made["out"].shape) == ((2, 5), [0, 0], (2, 3))


def test_structs_matrices_and_tuples_are_generated_and_defaults_kept(in_script):
    assert in_script(generated("compounds")).keys() == {"total", "p.a", "both[0]", "both[1]"}


def test_a_template_can_be_a_field_of_the_file(in_script):
    assert list(in_script(generated("clear", "f=left.source"))) == ["left.source"]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (["clear"], "pass `--arg f=shape:8`"),
        (["clear", "f=onw"], "did you mean `own`?"),
        (["idle"], "makes no object of its class"),
        (["fields", "n=1.5"], "`n` holds i32, but was given 1.5"),
        (["fields", "n='a'"], "`n` takes numbers"),
        (["fields", "n=" + "9" * 30], "error[bad-value]"),
        (["fields", "own=shape:9"], "has the fixed shape (4,)"),
        (["arrays", "at=[[1], [2, 3]]"], "differ in length"),
        (["arrays", "at=shape:2x2"], "`at` must be an array with ndim=1"),
        (["arrays", "a=shape:1000000x1000000"], "too large"),
    ],
)
def test_what_cannot_be_guessed_or_used(in_script, call, expected):
    text = in_script(generated(*call))
    assert expected in text
    assert "Traceback" not in text


def test_progress_arrives_in_order_before_a_failure():
    def job():
        for number in range(3):
            send_progress(bytes([number]) * 100_000)
        raise SystemExit(1)

    seen = []
    run = functools.partial(run_isolated, label="job", on_warning=print, on_progress=seen.append)
    assert run(job).failure is not None
    assert [(message[0], len(message)) for message in seen] == [(0, 100_000), (1, 100_000), (2, 100_000)]
