import math
import operator

import numpy as np
import pytest

import adcc as ti

SIGNS = [(7, 3), (-7, 3), (7, -3), (-7, -3), (6, 3)]


def test_integer_operators_follow_python():
    @ti.kernel
    def compute(a: int, b: int):
        return a // b, a % b, a & b, a | b, a ^ b, ~a, a << 2, a >> 1, a**3, a ** abs(b), abs(a), min(a, b)

    for a, b in SIGNS:
        want = a // b, a % b, a & b, a | b, a ^ b, ~a, a << 2, a >> 1, a**3, a ** abs(b), abs(a), min(a, b)
        assert compute(a, b) == want


def test_floor_and_truncating_division():
    @ti.kernel
    def compute(a: float, b: float):
        return a // b, a % b, ti.raw_mod(a, b), ti.raw_div(int(a), int(b)), int(a / b), int(a) / int(b)

    for a, b in SIGNS:
        assert compute(a, b) == pytest.approx((a // b, a % b, math.fmod(a, b), int(a / b), int(a / b), a / b))


@pytest.mark.parametrize(
    ("left", "right", "op", "want"),
    [
        (ti.i8, ti.i8, operator.add, ti.i8),
        (ti.i8, ti.u8, operator.mul, ti.u8),
        (ti.u8, ti.i16, operator.add, ti.i16),
        (ti.u32, ti.i32, operator.sub, ti.u32),
        (ti.i64, ti.f16, operator.add, ti.f16),
        (ti.f32, ti.f64, operator.mul, ti.f64),
        (ti.i64, ti.i64, operator.truediv, ti.f32),
        (ti.i8, ti.i64, operator.lshift, ti.i8),
        (ti.u1, ti.u1, operator.add, ti.i32),
        (ti.u1, ti.u1, operator.and_, ti.u1),
        (ti.f64, ti.i8, operator.lt, ti.u1),
    ],
)
def test_promotion(left, right, op, want):
    @ti.kernel
    def compute(a: left, b: right):
        return op(a, b)

    program, _, _ = compute._specialise(1, 1)
    assert program.kernel.results[0].dtype is want


def test_integers_wrap_and_large_literals_widen():
    @ti.kernel
    def compute(a: ti.i32, u: ti.u8):
        return a + 1, u + u, u + 100, a + 10**10, ti.bit_shr(-a, 28), ti.bit_cast(1.0, ti.u32)

    assert compute(2**31 - 1, 200) == (-(2**31), 144, 300, 2**31 - 1 + 10**10, 8, 0x3F800000)


def test_literals_take_the_default_types():
    def compile_and_run():
        @ti.kernel
        def compute(one: ti.f32):
            return one * 0.1, ti.f64(0.1)

        return compute(1)

    assert compile_and_run() == (float(np.float32(0.1)), 0.1)
    ti.init(default_fp=ti.f64)
    assert compile_and_run() == (0.1, 0.1)


def test_a_variable_keeps_its_first_type():
    @ti.kernel
    def compute(a: float):
        added, scaled = 0, 3
        added += a
        scaled *= a
        wide: ti.f64 = 1
        return added, scaled, wide / 3

    with pytest.warns(ti.AdccWarning, match="loses its fraction"):
        assert compute(2.5) == (2, 7, 1 / 3)


def test_rounding_and_frexp():
    ti.init(default_fp=ti.f64)

    @ti.kernel
    def compute(a: float):
        return ti.round(a), ti.floor(a), ti.ceil(a, int)

    @ti.kernel
    def split(a: float):
        return ti.frexp(a)

    assert compute(2.5) == (3.0, 2.0, 3)
    assert compute(-2.5) == (-3.0, -3.0, -2)
    for value in (0.0, 2.5, -1e300, 1.7e308, 1e-310):
        assert split(value) == pytest.approx(math.frexp(value), rel=1e-14)


def test_negative_integer_power_is_an_error():
    @ti.kernel
    def compute(a: int, b: int) -> int:
        return a**b

    with pytest.raises(ti.KernelError, match="negative power -1"):
        compute(2, -1)


def test_boolean_operators_give_an_operand_and_short_circuit():
    x = ti.field(int, 2)
    x[1] = 5

    @ti.kernel
    def compute(i: int):
        return (
            i < 2 and x[i],
            i >= 2 or x[i],
            x[i] if 0 <= i < 2 else -0.5,
            2 > i < x[i],
            (i > 0) + (i > 0),
            i in (1, 3),
        )

    assert compute(1) == (5, 5, 5.0, True, 2, True)
    assert compute(9) == (0, 1, -0.5, False, 2, False)


def test_python_runs_on_constants():
    table, step = np.array([[1.5, 2.5], [3.5, 4.5]]), 0.25

    def twice(value):
        return 2 * value

    @ti.kernel
    def compute(i: int):
        return math.exp(-step), table[1, 0] * twice(i), table[i, 1], [10, 20][i], np.float64(2) * i

    assert compute(1) == pytest.approx((math.exp(-step), 7.0, 4.5, 20, 2.0))
    with pytest.raises(ti.KernelError, match="index 2 is out of bounds"):
        compute(2)


def test_print_and_assert(capsys):
    @ti.kernel
    def report(n: int, a: float):
        print("{n}", n, a, ti.Vector([n, 2]), f"{a:.2f}|{n:3d}", "{} {k}".format(n, k=n > 0), sep=";")  # noqa: UP032
        assert n < 5, f"n is {n}"
        assert n > 0, "%d and %.1f" % (n, a)  # noqa: UP031

    report(3, 1.5)
    assert capsys.readouterr().out == "{n};3;1.500000;[3, 2];1.50|  3;3 1\n"
    with pytest.raises(AssertionError, match="n is 7"):
        report(7, 0)
    with pytest.raises(AssertionError, match=r"-1 and 0\.5"):
        report(-1, 0.5)
