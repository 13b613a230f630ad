"""`ti.algorithms`. Both move their numbers in kernels, so gradients flow through them."""

from typing import Any

import numpy as np

from adcc.lang.container import Container
from adcc.lang.dtypes import ArgumentError
from adcc.lang.intrinsics import loop_config
from adcc.lang.kernel import kernel
from adcc.lang.library.indexing import gather_nd
from adcc.lang.ndarrays import ndarray
from adcc.lang.parameters import NdarrayType
from adcc.parse.trace import error

__all__ = ["PrefixSumExecutor", "parallel_sort"]


def _check_line(name: str, line: Any, least: int = 0) -> None:
    if not isinstance(line, Container) or len(line.shape) != 1 or line.shape[0] < least:
        message = f"`{name}` must be a field or an ndarray with one axis" + f", of at least {least}" * (least > 0)
        raise error("bad-argument", message, "check its shape", ArgumentError)


def parallel_sort(keys: Any, values: Any = None) -> None:
    """Sorts `keys` in place, keeping the order of equal ones, and moves `values` with them."""
    _check_line("keys", keys)
    lines = [keys] if values is None or values is keys else [keys, values]
    _check_line("values", lines[-1])
    if keys._element_shape or lines[-1].shape != keys.shape:
        raise error("shape-mismatch", "each value needs one scalar key", "check the shapes", ArgumentError)
    order = np.argsort(keys.to_numpy(), kind="stable")[None]
    for line in lines:
        moved = ndarray(line.dtype, (*line.shape, *line._element_shape), needs_grad=line.dtype.is_float)
        gather_nd(line, order, moved)
        gather_nd(moved, np.arange(order.size)[None], line)


@kernel
def prefix_sum(line: NdarrayType, start: int, stop: int) -> None:
    numbers: Any = line
    loop_config(serialize=True)
    for k in range(start + 1, stop):
        numbers[k] += numbers[k - 1]


class PrefixSumExecutor:
    """Replaces each of the first `length` elements with the sum of those up to and including it."""

    def __init__(self, length: int) -> None:
        self._length = length

    def run(self, input_arr: Any) -> None:
        _check_line("input_arr", input_arr, self._length)
        start = input_arr._bounds()[0][0]
        prefix_sum(input_arr, start, start + self._length)
