"""Scalar types: the only types that the IR has."""

import numpy as np

_SAFE = 6e4  # overflows no float type


class DType:
    """One of the instances below; compare with `is`."""

    def __init__(self, name: str, numpy_name: str) -> None:
        self.name = name
        self.numpy = np.dtype(numpy_name)
        self.bits = int(name[1:])
        self.is_float = name[0] == "f"
        self.is_signed = name[0] != "u"
        half = 1 << (self.bits - 1)
        self.limits = (-half, half - 1) if self.is_signed else (0, 2 * half - 1)  # of an integer type

    def __repr__(self) -> str:
        return self.name

    to_string = __repr__

    def __reduce__(self) -> str:
        return self.name.upper() if self.bits > 1 else "BOOL"

    def convert(self, number: float) -> float:
        """The Python number that this type would hold: rounded, or truncated and wrapped."""
        if self is F64:
            return float(number)
        if self.is_float:
            if type(number) in (float, int) and -_SAFE < number < _SAFE:
                return float(self.numpy.type(number))
            with np.errstate(over="ignore"):
                return float(self.numpy.type(number))
        if self is BOOL:
            return int(number != 0)
        least = self.limits[0]
        return (int(number) - least) % (1 << self.bits) + least


BOOL = DType("u1", "bool")
I8, I16, I32, I64 = (DType(f"i{bits}", f"int{bits}") for bits in (8, 16, 32, 64))
U8, U16, U32, U64 = (DType(f"u{bits}", f"uint{bits}") for bits in (8, 16, 32, 64))
F16, F32, F64 = (DType(f"f{bits}", f"float{bits}") for bits in (16, 32, 64))

DTYPES = {dtype.name: dtype for dtype in (BOOL, I8, I16, I32, I64, U8, U16, U32, U64, F16, F32, F64)}
FROM_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values()}
