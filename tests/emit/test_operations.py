"""Every operation on every type, in scalar and in vector code, against the interpreter."""

import itertools

import numpy as np
import pytest

from adcc.ir.builder import Builder
from adcc.ir.nodes import Kernel, const
from adcc.ir.ops import ELEMENTARY, INTEGER_DIVISIONS, OPS
from adcc.ir.types import BOOL, DTYPES, F16, U64
from adcc.ir.verify import verify
from adcc.runtime.program import Program
from adcc.runtime.storage import Storage
from tests.interpreter import interpret


def samples(dtype):
    if dtype.is_float:
        return [0.0, 0.5, -0.5, 1.0, 2.5, -3.75, 100.25, np.inf, -np.inf, np.nan]
    least, greatest = dtype.limits
    return [dtype.convert(number) for number in (0, 1, -1, 2, -7, 5, 13, least, greatest)]


def applications(b, x, y, dtype):
    for op, (arity, accepts, _) in OPS.items():
        if op in ("cast", "bitcast", "select", "threads") or accepts == ("int" if dtype.is_float else "float"):
            continue
        if (op == "hash" and dtype is not U64) or (dtype is BOOL and op not in ("not", "and", "or", "xor", "eq", "ne")):
            continue
        if op in INTEGER_DIVISIONS and not dtype.is_float:
            for divisor in (b.op("select", b.op("eq", y, 0), 3, y), 4, 3):
                yield op, b.op(op, x, divisor)
        else:
            yield op, b.op(op, *(x, y, y)[:arity])
    for other in DTYPES.values():
        # A float that an integer type cannot hold has no portable result.
        in_range = b.op("min", b.op("abs", x), 100) if dtype.is_float and not other.is_float else x
        yield f"cast to {other}", b.cast(in_range, other)


@pytest.mark.parametrize("vector", [False, True], ids=["scalar", "vector"])
@pytest.mark.parametrize("dtype", DTYPES.values(), ids=DTYPES)
def test_compiled_operations_match_the_interpreter(dtype, vector):
    pairs = np.array(list(itertools.product(samples(dtype), repeat=2)), dtype.numpy)
    b, storages, names = Builder(), {}, {}

    def buffer(kind, name):
        storage = Storage.allocate(kind, [len(pairs)])
        made = storage.field_buffer(name, kind, needs_grad=False)
        storages[made] = storage
        return made

    def body(i):
        for name, value in applications(b, b.load(x, [i]), b.load(y, [i]), dtype):
            if not (vector and value.dtype is F16 and dtype is not F16):  # f16 would make the whole loop scalar
                out = buffer(value.dtype, name)
                names[out] = name
                b.store(out, [i], value)

    x, y = buffer(dtype, "x"), buffer(dtype, "y")
    storages[x].values[:], storages[y].values[:] = pairs.T
    b.parallel([(const(0), const(len(pairs)))], body) if vector else b.loop(const(0), const(len(pairs)), body)
    kernel = verify(Kernel("operations", (), tuple(storages), (b.finish(),)))
    expected = {made: storage.values.copy() for made, storage in storages.items()}
    interpret(kernel, expected)
    Program(kernel, storages).launch()
    for out, name in names.items():
        if name in (*ELEMENTARY, "ratio"):
            np.testing.assert_allclose(storages[out].values, expected[out], 3 * np.finfo(dtype.numpy).eps, err_msg=name)
        else:
            np.testing.assert_array_equal(storages[out].values, expected[out], err_msg=name)
