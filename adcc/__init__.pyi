# The public names. `__init__.py` reads this file, to import each one on first use. Modules come from `_paths.py`.

from adcc import ad as ad
from adcc import lang as lang
from adcc._version import __version__ as __version__
from adcc.ad import Tape as Tape
from adcc.check.api import gradcheck as gradcheck
from adcc.check.report import GradcheckError as GradcheckError
from adcc.interop.api import to_jax as to_jax
from adcc.interop.api import to_torch as to_torch
from adcc.ir.diagnostics import AdccError as AdccError
from adcc.ir.diagnostics import AdccWarning as AdccWarning
from adcc.ir.diagnostics import CompileError as CompileError
from adcc.ir.diagnostics import KernelAssertionError as KernelAssertionError
from adcc.ir.diagnostics import KernelError as KernelError
from adcc.lang import kernel as experimental  # noqa: F401
from adcc.lang import math as math
from adcc.lang import profiler as profiler
from adcc.lang import types as types
from adcc.lang.dtypes import ArgumentError as TaichiRuntimeTypeError  # noqa: F401
from adcc.lang.fields import Field as Field
from adcc.lang.fields import MatrixField as MatrixField
from adcc.lang.fields import ScalarField as ScalarField
from adcc.lang.fields import field as field
from adcc.lang.impl import Extension as extension  # noqa: F401
from adcc.lang.impl import cfg as cfg
from adcc.lang.intrinsics import assume_in_range as assume_in_range
from adcc.lang.intrinsics import block_local as block_local
from adcc.lang.intrinsics import cache_read_only as cache_read_only
from adcc.lang.intrinsics import grouped as grouped
from adcc.lang.intrinsics import loop_config as loop_config
from adcc.lang.intrinsics import ndrange as ndrange
from adcc.lang.intrinsics import no_activate as no_activate
from adcc.lang.intrinsics import static as static
from adcc.lang.intrinsics import static_assert as static_assert
from adcc.lang.intrinsics import static_print as static_print
from adcc.lang.intrinsics import stop_grad as stop_grad
from adcc.lang.kernel import data_oriented as data_oriented
from adcc.lang.kernel import func as func
from adcc.lang.kernel import kernel as kernel
from adcc.lang.kernel import pyfunc as pyfunc
from adcc.lang.kernel import real_func as real_func
from adcc.lang.layout import FieldsBuilder as FieldsBuilder
from adcc.lang.layout import Layout as Layout
from adcc.lang.layout import SNode as SNode
from adcc.lang.layout import axes as axes
from adcc.lang.layout import deactivate_all_snodes as deactivate_all_snodes
from adcc.lang.layout import i as i
from adcc.lang.layout import ij as ij
from adcc.lang.layout import ijk as ijk
from adcc.lang.layout import ijkl as ijkl
from adcc.lang.layout import ijl as ijl
from adcc.lang.layout import ik as ik
from adcc.lang.layout import ikl as ikl
from adcc.lang.layout import il as il
from adcc.lang.layout import j as j
from adcc.lang.layout import jk as jk
from adcc.lang.layout import jkl as jkl
from adcc.lang.layout import jl as jl
from adcc.lang.layout import k as k
from adcc.lang.layout import kl as kl
from adcc.lang.layout import l as l
from adcc.lang.layout import root as root
from adcc.lang.library import algorithms as algorithms
from adcc.lang.library import sparse_grids as sparse  # noqa: F401
from adcc.lang.library import tools as tools
from adcc.lang.library.closed_forms import eig as eig
from adcc.lang.library.closed_forms import solve as solve
from adcc.lang.library.decompositions import polar_decompose as polar_decompose
from adcc.lang.library.decompositions import svd as svd
from adcc.lang.library.decompositions import sym_eig as sym_eig
from adcc.lang.library.indexing import gather_nd as gather_nd
from adcc.lang.library.indexing import rescale_index as rescale_index
from adcc.lang.library.indexing import scatter_nd as scatter_nd
from adcc.lang.library.logs import CRITICAL as CRITICAL
from adcc.lang.library.logs import DEBUG as DEBUG
from adcc.lang.library.logs import ERROR as ERROR
from adcc.lang.library.logs import INFO as INFO
from adcc.lang.library.logs import TRACE as TRACE
from adcc.lang.library.logs import WARN as WARN
from adcc.lang.library.logs import is_logging_effective as is_logging_effective
from adcc.lang.library.logs import set_logging_level as set_logging_level
from adcc.lang.library.out_of_scope import Absent as aot  # noqa: F401
from adcc.lang.library.out_of_scope import Absent as graph  # noqa: F401
from adcc.lang.library.out_of_scope import Absent as simt  # noqa: F401
from adcc.lang.library.out_of_scope import BitpackedFields as BitpackedFields
from adcc.lang.library.out_of_scope import DeviceCapability as DeviceCapability
from adcc.lang.library.out_of_scope import Format as Format
from adcc.lang.library.out_of_scope import Mesh as Mesh
from adcc.lang.library.out_of_scope import MeshInstance as MeshInstance
from adcc.lang.library.out_of_scope import Texture as Texture
from adcc.lang.library.out_of_scope import get_addr as get_addr
from adcc.lang.library.out_of_scope import global_thread_idx as global_thread_idx
from adcc.lang.library.out_of_scope import mesh_local as mesh_local
from adcc.lang.library.out_of_scope import mesh_patch_idx as mesh_patch_idx
from adcc.lang.library.sampling import randn as randn
from adcc.lang.linalg import names as linalg  # noqa: F401
from adcc.lang.matrix import Matrix as Matrix
from adcc.lang.matrix import Vector as Vector
from adcc.lang.ndarrays import MatrixNdarray as MatrixNdarray
from adcc.lang.ndarrays import Ndarray as Ndarray
from adcc.lang.ndarrays import ScalarNdarray as ScalarNdarray
from adcc.lang.ndarrays import VectorNdarray as VectorNdarray
from adcc.lang.ndarrays import ndarray as ndarray
from adcc.lang.ops import abs as abs
from adcc.lang.ops import acos as acos
from adcc.lang.ops import asin as asin
from adcc.lang.ops import atan2 as atan2
from adcc.lang.ops import atomic_add as atomic_add
from adcc.lang.ops import atomic_and as atomic_and
from adcc.lang.ops import atomic_max as atomic_max
from adcc.lang.ops import atomic_min as atomic_min
from adcc.lang.ops import atomic_mul as atomic_mul
from adcc.lang.ops import atomic_or as atomic_or
from adcc.lang.ops import atomic_sub as atomic_sub
from adcc.lang.ops import atomic_xor as atomic_xor
from adcc.lang.ops import bit_cast as bit_cast
from adcc.lang.ops import bit_shr as bit_shr
from adcc.lang.ops import cast as cast
from adcc.lang.ops import ceil as ceil
from adcc.lang.ops import cos as cos
from adcc.lang.ops import exp as exp
from adcc.lang.ops import floor as floor
from adcc.lang.ops import frexp as frexp
from adcc.lang.ops import log as log
from adcc.lang.ops import max as max
from adcc.lang.ops import min as min
from adcc.lang.ops import one as one
from adcc.lang.ops import pow as pow
from adcc.lang.ops import random as random
from adcc.lang.ops import raw_div as raw_div
from adcc.lang.ops import raw_mod as raw_mod
from adcc.lang.ops import round as round
from adcc.lang.ops import rsqrt as rsqrt
from adcc.lang.ops import select as select
from adcc.lang.ops import sin as sin
from adcc.lang.ops import sqrt as sqrt
from adcc.lang.ops import tan as tan
from adcc.lang.ops import tanh as tanh
from adcc.lang.ops import zero as zero
from adcc.lang.session import amdgpu as amdgpu
from adcc.lang.session import arm64 as arm64
from adcc.lang.session import cpu as cpu
from adcc.lang.session import cuda as cuda
from adcc.lang.session import dx11 as dx11
from adcc.lang.session import dx12 as dx12
from adcc.lang.session import gles as gles
from adcc.lang.session import gpu as gpu
from adcc.lang.session import init as init
from adcc.lang.session import metal as metal
from adcc.lang.session import opengl as opengl
from adcc.lang.session import reset as reset
from adcc.lang.session import sync as sync
from adcc.lang.session import vulkan as vulkan
from adcc.lang.session import x64 as x64
from adcc.lang.session import x86_64 as x86_64
from adcc.lang.sparse.functions import activate as activate
from adcc.lang.sparse.functions import append as append
from adcc.lang.sparse.functions import deactivate as deactivate
from adcc.lang.sparse.functions import is_active as is_active
from adcc.lang.sparse.functions import length as length
from adcc.lang.structs import Struct as ArgPack  # noqa: F401
from adcc.lang.structs import Struct as Struct
from adcc.lang.structs import StructField as StructField
from adcc.lang.structs import dataclass as dataclass
from adcc.lang.types import f16 as f16
from adcc.lang.types import f32 as f32
from adcc.lang.types import f64 as f64
from adcc.lang.types import float16 as float16
from adcc.lang.types import float32 as float32
from adcc.lang.types import float64 as float64
from adcc.lang.types import i8 as i8
from adcc.lang.types import i16 as i16
from adcc.lang.types import i32 as i32
from adcc.lang.types import i64 as i64
from adcc.lang.types import int8 as int8
from adcc.lang.types import int16 as int16
from adcc.lang.types import int32 as int32
from adcc.lang.types import int64 as int64
from adcc.lang.types import ref as ref
from adcc.lang.types import sparse_matrix_builder as sparse_matrix_builder
from adcc.lang.types import template as template
from adcc.lang.types import u1 as u1
from adcc.lang.types import u8 as u8
from adcc.lang.types import u16 as u16
from adcc.lang.types import u32 as u32
from adcc.lang.types import u64 as u64
from adcc.lang.types import uint1 as uint1
from adcc.lang.types import uint8 as uint8
from adcc.lang.types import uint16 as uint16
from adcc.lang.types import uint32 as uint32
from adcc.lang.types import uint64 as uint64
from adcc.lang.ui import names as ui  # noqa: F401
from adcc.lang.ui.colours import hex_to_rgb as hex_to_rgb
from adcc.lang.ui.colours import rgb_to_hex as rgb_to_hex
from adcc.lang.ui.gui import GUI as GUI

# Other spellings that Taichi programs use.
TaichiCompilationError = CompileError
TaichiNameError = CompileError
TaichiSyntaxError = CompileError
TaichiTypeError = CompileError
TaichiRuntimeError = AdccError
TaichiAssertionError = KernelAssertionError
classfunc = func
classkernel = kernel
