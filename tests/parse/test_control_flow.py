import random

import numpy as np
import pytest

import adcc as ti


def top_level(kernel, *args):
    program, _, _ = kernel._specialise(*args)
    return [stmt.op for stmt in program.kernel.stages[0].stmts if stmt.blocks]


def random_block(rng, depth, loops):
    """Lines of a function of `a` and `b` that means the same to Python and to a kernel."""
    lines = []
    for _ in range(rng.randint(1, 3)):
        test = rng.choice(["a % 2 == 0", "b > a", "a % 3 == 0 or b % 2 == 1", "10 < a < 60", "not b % 5"])
        name, kind = f"i{depth}", rng.randrange(10 if depth < 3 else 4)
        if kind < 2:
            lines.append(rng.choice(["a = (a * 7 + b) % 97", "b += a % 5", "a, b = b % 89, a + 1"]))
        elif kind < 4:
            jump = rng.choice(["return a * 100 + b", *["break", "continue"] * loops])
            lines += [f"if {test}:", f"    {jump}"] if rng.random() < 0.9 else [jump]
        elif kind < 6:
            lines += [f"if {test}:", *indent(random_block(rng, depth + 1, loops))]
            lines += ["else:", *indent(random_block(rng, depth + 1, loops))] * (kind == 5)
        else:
            space = rng.choice(["range(b % 4)", "ti.static(range(3))", "range(a % 7, 0, -2)", "range(1, 6, 1 + a % 2)"])
            head = [f"for {name} in {space}:"]
            if kind == 8:
                head = [f"for {name}, _ in ti.ndrange(2, (1, 3)):"]
            elif kind == 9:
                name = f"w{depth}"
                head = [f"{name} = 0", f"while {name} < 3 and a != 50:", f"    {name} += 1"]
            lines += [*head, f"    a += {name}", *indent(random_block(rng, depth + 1, 1))]
    return lines


def indent(lines):
    return ["    " + line for line in lines]


@pytest.mark.parametrize("seed", range(40))
def test_jumps_mean_what_they_mean_in_python(load, seed):
    body = "\n".join(indent([*random_block(random.Random(seed), 0, 0), "return a * 100 + b"]))
    names = load(
        f"@ti.pyfunc\ndef walk(a, b):\n{body}\n"
        "@ti.kernel\ndef run():\n    for i, j in grid:\n        grid[i, j] = walk(17 * i + j, 11 * j + 3 * i)\n"
    )
    names["run"]()
    want = [[names["walk"](17 * i + j, 11 * j + 3 * i) for j in range(4)] for i in range(4)]
    assert names["grid"].to_numpy().tolist() == want


def test_which_loops_are_parallel():
    x = ti.field(int, 4)

    @ti.func
    def sweep():
        for i in x:
            x[i] += 1

    @ti.real_func
    def in_order():
        sweep()

    @ti.kernel
    def loops():
        for _ in ti.static(range(2)):
            if ti.static(True):
                sweep()
        ti.loop_config(serialize=True)
        sweep()
        sweep()
        if True:
            sweep()
        in_order()
        for i in reversed(range(4)):
            x[i] = 0
        for i in x:
            if x[i]:
                break

    assert top_level(loops) == ["parallel", "parallel", "for", "parallel", "for", "for", "for", "while"]


def test_top_level_variables_are_shared_with_a_parallel_loop():
    @ti.func
    def add_to(target: ti.template(), amount):
        target += amount

    @ti.kernel
    def reduce(n: int):
        total, largest, sums, once = 100, -1, ti.Vector([1, 2]), 5
        for i in range(n):
            add_to(total, i)
            ti.atomic_max(largest, i * i)
            sums[i % 2] += i
        for _ in range(1):
            before = once
            once = before + total
            once = once * 2
        return total, largest, sums[0], sums[1], once

    assert reduce(5) == (110, 16, 7, 6, 230)
    assert reduce(0) == (100, -1, 1, 2, 210)
    assert top_level(reduce, 1) == ["parallel", "parallel"]


def test_returns_of_different_types_are_promoted():
    @ti.func
    def pick(a):
        if a < 0:
            return 0, 1.5
        if a < 1:
            return a, 2
        return 7, 3

    @ti.kernel
    def compute(a: float):
        return pick(a)

    assert [compute(a) for a in (-1, 0.5, 2)] == [(0, 1.5), (0.5, 2), (7, 3)]


def test_ending_without_a_value_is_an_error():
    @ti.kernel  # noqa: RET503
    def sign(a: float) -> int:
        if a > 0:
            return 1

    assert sign(1) == 1
    with pytest.raises(ti.KernelError, match="without returning a value"):
        sign(-1)


def test_arguments_are_copied_unless_they_are_templates():
    x = ti.Vector.field(2, int, ())

    @ti.func
    def change(copied, shared: ti.template(), step=10):
        copied[0] += step
        shared[0] += step

    @ti.func
    def factorial(n: ti.template()):
        if ti.static(n == 0):
            return 1
        return n * factorial(n - 1)

    @ti.kernel
    def compute():
        a = ti.Vector([1, 2])
        b = a
        change(a, b)
        change(b, shared=x[None], step=3)
        return a[0], b[0], factorial(5)

    assert compute() == (1, 11, 120)
    assert x[None].to_list() == [3, 0]


def test_unpacking_lists_and_comprehensions():
    @ti.kernel
    def compute(a: int):
        first, (second, *rest) = a, [a * k for k in range(5) if k != 2]
        rest.append(first + second)
        rest[a % 2] += 100
        named = {"sum": sum(rest)}
        if (half := a // 2) > 0:
            named["sum"] += half
        return len(rest), rest[1], named["sum"], max(rest), any(r > 200 for r in rest)

    assert compute(3) == (4, 109, 128, 109, False)


def test_atomics_give_the_old_value():
    cells = ti.field(int, 8)
    cells.fill(12)

    @ti.kernel
    def compute():
        return (
            ti.atomic_add(cells[0], 5) + ti.atomic_sub(cells[1], 5) + ti.atomic_mul(cells[2], 5),
            ti.atomic_min(cells[3], 5) + ti.atomic_max(cells[4], 15),
            ti.atomic_and(cells[5], 5) + ti.atomic_or(cells[6], 5) + ti.atomic_xor(cells[7], 5),
        )

    assert compute() == (36, 24, 36)
    assert cells.to_numpy().tolist() == [17, 7, 60, 5, 15, 4, 13, 9]


def test_one_component_is_touched_alone():
    x = ti.Matrix.field(2, 2, float, 3)

    @ti.kernel
    def poke(k: int):
        x[0][0, 1] = 1
        x[1][k, k] += 2

    program, _, _ = poke._specialise(1)
    assert [stmt.op for stmt in program.kernel.walk()] == ["store", "accumulate"]


def test_stop_grad_lasts_to_the_end_of_its_block():
    x = ti.field(float, 2, needs_grad=True)

    @ti.kernel
    def compute():
        for i in x:
            ti.stop_grad(x)
            x[i] = x[i]
        for i in x:
            x[i] = x[i]

    program, _, _ = compute._specialise()
    loops = program.kernel.stages[0].stmts
    assert [[stmt.op for stmt in loop.body.stmts] for loop in loops] == [["load", "detach", "store"], ["load", "store"]]


def draw(seed):
    ti.init(random_seed=seed)
    x = ti.Vector.field(3, ti.f64, (20, 20))

    @ti.kernel
    def fill():
        for i, j in x:
            x[i, j][0] = ti.random()
            for k in range(1, 3):
                x[i, j][k] = ti.random(ti.f64)

    fill()
    first = x.to_numpy()
    fill()
    return np.stack([first, x.to_numpy()])


def test_random_numbers_are_uniform_distinct_and_repeatable():
    values = draw(1)
    assert len(np.unique(values)) == values.size
    assert np.abs(np.sort(values.ravel()) - np.linspace(0, 1, values.size)).max() < 0.04
    assert np.array_equal(values, draw(1))
    assert not np.isin(values, draw(2)).any()
