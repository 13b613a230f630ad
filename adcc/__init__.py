"""A compiler and gradient verifier for differentiable kernels.

Names are imported on first use, so that `adcc --help` loads neither NumPy nor LLVM.
"""

import importlib as _importlib
import typing as _typing

from adcc._version import __version__ as __version__

# Each module, with the public names that it defines. `public=private` renames one.
_EXPORTS = {
    "ir.diagnostics": """AdccError AdccWarning CompileError KernelError KernelAssertionError
        TaichiCompilationError=CompileError TaichiNameError=CompileError TaichiSyntaxError=CompileError
        TaichiTypeError=CompileError TaichiRuntimeError=AdccError TaichiAssertionError=KernelAssertionError""",
    "lang.dtypes": "TaichiRuntimeTypeError=ArgumentError",
    "lang.fields": "field Field MatrixField ScalarField",
    "lang.intrinsics": """assume_in_range block_local cache_read_only grouped loop_config ndrange no_activate static
        static_assert static_print stop_grad""",
    "lang.kernel": "data_oriented func kernel pyfunc real_func classfunc=func classkernel=kernel",
    "lang.layout": "axes FieldsBuilder i ij ijk ijkl ijl ik ikl il j jk jkl jl k kl l Layout root SNode",
    "lang.matrix": "Matrix Vector",
    "lang.ndarrays": "MatrixNdarray ndarray Ndarray ScalarNdarray VectorNdarray",
    "lang.ops": """abs acos asin atan2 atomic_add atomic_and atomic_max atomic_min atomic_mul atomic_or atomic_sub
        atomic_xor bit_cast bit_shr cast ceil cos exp floor frexp log max min one pow random raw_div raw_mod round
        rsqrt select sin sqrt tan tanh zero""",
    "lang.session": "amdgpu arm64 cpu cuda dx11 dx12 gles gpu init metal opengl reset sync vulkan x64 x86_64",
    "lang.structs": "dataclass Struct StructField",
    "lang.types": """f16 f32 f64 float16 float32 float64 i8 i16 i32 i64 int8 int16 int32 int64 ref template u1 u8 u16
        u32 u64 uint1 uint8 uint16 uint32 uint64""",
    "lang.ad": "Tape",
}
_SUBMODULES = ["ad", "math", "types"]

_HOMES = {
    entry.partition("=")[0]: (module, entry.rpartition("=")[2])
    for module, entries in _EXPORTS.items()
    for entry in entries.split()
}
__all__ = [*_HOMES, *_SUBMODULES]


def __getattr__(name: str) -> _typing.Any:
    if name in _SUBMODULES:
        return _importlib.import_module(f"adcc.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'adcc' has no attribute {name!r}")
    module, defined = _HOMES[name]
    value = globals()[name] = getattr(_importlib.import_module(f"adcc.{module}"), defined)
    return value


def __dir__() -> list[str]:
    return sorted(__all__)
