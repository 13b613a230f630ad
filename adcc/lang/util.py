"""`ti.lang.util`: the scalar types, their conversions to NumPy's and PyTorch's, and where code is running."""

import importlib.util
from typing import Any

import numpy as np

from adcc.ir.types import DTYPES, DType
from adcc.lang.dtypes import resolve
from adcc.parse.trace import active

all_types = list(DTYPES.values())
integer_types, real_types = ([dtype for dtype in all_types if dtype.is_float is real] for real in (False, True))
cook_dtype = resolve


def in_taichi_scope() -> bool:
    return active.trace is not None


def in_python_scope() -> bool:
    return active.trace is None


def has_pytorch() -> bool:
    return importlib.util.find_spec("torch") is not None


def to_numpy_type(dt: Any) -> type:
    return resolve(dt).numpy.type


def to_pytorch_type(dt: Any) -> Any:
    import torch

    return getattr(torch, resolve(dt).numpy.name)


def to_taichi_type(dt: Any) -> DType:
    name = str(dt).removeprefix("torch.")
    return resolve(np.dtype(name) if name != str(dt) and name in np.sctypeDict else dt)
