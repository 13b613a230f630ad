"""`ti.types`: scalar types, and the constructors of the others."""

from typing import Any

from adcc.ir.types import DTYPES
from adcc.lang.argpacks import argpack
from adcc.lang.dtypes import resolve
from adcc.lang.library.out_of_scope import quant, rw_texture, texture
from adcc.lang.matrix_types import MatrixType, matrix, vector
from adcc.lang.parameters import NdarrayType as ndarray
from adcc.lang.structs import struct
from adcc.lang.triplets import TripletsType as sparse_matrix_builder
from adcc.parse.annotations import Template as template

i8, i16, i32, i64 = int8, int16, int32, int64 = [DTYPES[f"i{bits}"] for bits in (8, 16, 32, 64)]
u1, u8, u16, u32, u64 = uint1, uint8, uint16, uint32, uint64 = [DTYPES[f"u{bits}"] for bits in (1, 8, 16, 32, 64)]
f16, f32, f64 = float16, float32, float64 = [DTYPES[f"f{bits}"] for bits in (16, 32, 64)]


def ref(tp: Any) -> template:
    """Annotates a function's parameter that is passed by reference."""
    return template()


def is_tensor(dtype: Any) -> bool:
    return isinstance(dtype, MatrixType)


def is_real(dtype: Any) -> bool:
    return not is_tensor(dtype) and resolve(dtype).is_float


def is_integral(dtype: Any) -> bool:
    return not is_tensor(dtype) and not resolve(dtype).is_float


def is_signed(dtype: Any) -> bool:
    return resolve(dtype).is_signed


__all__ = [
    "argpack", "f16", "f32", "f64", "float16", "float32", "float64", "i8", "i16", "i32", "i64", "int8", "int16",
    "int32", "int64", "is_integral", "is_real", "is_signed", "is_tensor", "matrix", "ndarray", "quant", "ref",
    "rw_texture", "sparse_matrix_builder", "struct", "template", "texture", "u1", "u8", "u16", "u32", "u64", "uint1",
    "uint8", "uint16", "uint32", "uint64", "vector",
]  # fmt: skip
