"""`ti.lang.util`: conversions between scalar types and NumPy's or PyTorch's."""

from typing import Any

import numpy as np

from adcc.ir.types import DType
from adcc.lang.dtypes import resolve


def to_numpy_type(dt: Any) -> type:
    return resolve(dt).numpy.type


def to_pytorch_type(dt: Any) -> Any:
    import torch

    return getattr(torch, resolve(dt).numpy.name)


def to_taichi_type(dt: Any) -> DType:
    name = str(dt).removeprefix("torch.")
    return resolve(np.dtype(name) if name != str(dt) and name in np.sctypeDict else dt)
