"""`ti.init`, `ti.reset` and `ti.sync`."""

import enum
import math
import numbers
from typing import Any

from adcc.ir.diagnostics import AdccError, Diagnostic, shown, warn
from adcc.ir.types import F32, I32, DType
from adcc.lang import registry
from adcc.lang.dtypes import ArgumentError, defaults
from adcc.lang.profiler import stopwatch
from adcc.parse.trace import caller_span, error, suggest
from adcc.runtime.arch import backend_for
from adcc.runtime.config import settings
from adcc.runtime.log import log


class Arch(enum.Enum):
    x64 = "x64"
    arm64 = "arm64"
    cuda = "cuda"
    amdgpu = "amdgpu"
    metal = "metal"
    vulkan = "vulkan"
    opengl = "opengl"
    gles = "gles"
    dx11 = "dx11"
    dx12 = "dx12"


x64, arm64, cuda, amdgpu, metal, vulkan, opengl, gles, dx11, dx12 = Arch
cpu = x86_64 = x64
gpu = [cuda, metal, vulkan, opengl, dx11, dx12, gles, amdgpu]

# Each option that has an effect, with its name in `runtime.config.Options`.
_OPTIONS = {
    "cpu_max_num_threads": "threads",
    "random_seed": "seed",
    "offline_cache": "offline_cache",
    "deterministic": "deterministic",
    "bounds": "bounds",
    "device_memory_GB": "sparse_memory",
}
_TUNING = """
    ad_stack_size advanced_optimization auto_mesh_local cache_loop_invariant_global_vars cfg_optimization
    check_out_of_bound constant_folding cpu_block_dim_adaptive cuda_stack_limit debug default_ad_stack_size
    default_cpu_block_dim default_gpu_block_dim default_up demote_dense_struct_fors demote_no_access_mesh_fors
    detect_read_only device_memory_fraction dynamic_index excepthook
    experimental_auto_mesh_local external_optimization_level fast_math flatten_if force_scalarize_matrix
    gdb_trigger gpu_max_reg half2_vectorization kernel_profiler log_level lower_access make_block_local
    make_cpu_multithreading_loop make_mesh_block_local make_thread_local max_block_dim
    mesh_localize_all_attr_mappings mesh_localize_from_end_mapping mesh_localize_to_end_mapping
    move_loop_invariant_outside_if num_compile_threads offline_cache_cleaning_factor offline_cache_cleaning_policy
    offline_cache_file_path offline_cache_max_size_of_files opt_level optimize_mesh_reordered_mapping packed
    print_accessor_ir print_full_traceback print_ir print_ir_dbg_info print_kernel_amdgcn print_kernel_asm
    print_kernel_llvm_ir print_kernel_llvm_ir_optimized print_preprocessed_ir print_struct_llvm_ir
    quant_opt_atomic_demotion quant_opt_store_fusion real_matrix_scalarize require_version saturating_grid_dim
    short_circuit_operators simplify_after_lower_access simplify_before_lower_access timeline unrolling_limit
    use_llvm validate_autodiff verbose verbose_kernel_launches vk_api_version
"""
OPTIONS = (*_OPTIONS, *_TUNING.split(), "arch", "default_fp", "default_ip", "enable_fallback")


def init(arch: Any = None, default_fp: Any = None, default_ip: Any = None, **options: Any) -> None:
    """Starts afresh, as `reset` does, with these options. Taichi's tuning options are accepted and change nothing.

    `default_fp` and `default_ip` are what `float`, `int` and literals mean. `random_seed`, `cpu_max_num_threads`,
    `offline_cache`, `device_memory_GB`, `deterministic` and `bounds` ("error" or "warn") take effect too. With
    `enable_fallback=False`, an arch that cannot be used is an error.
    """
    _check_options(options)
    fp, ip = _default("default_fp", default_fp, F32), _default("default_ip", default_ip, I32)
    wanted = _archs(arch)
    sync()
    chosen, obstacle = choose(wanted)
    if obstacle and not options.get("enable_fallback", True):
        message = f"this program asks for a GPU and forbids falling back to the CPU, but {obstacle}"
        raise error("no-gpu", message, "run it where there is a GPU, or remove `enable_fallback=False`")
    registry.clear()
    registry.init_options = options
    log.release()
    backend_for(settings.options.arch).give_back()
    stopwatch.restart(bool(options.get("kernel_profiler")))
    defaults.fp, defaults.ip = fp, ip
    requested = {_OPTIONS[name]: v for name, v in options.items() if name in _OPTIONS and v is not None}
    settings.configure(arch=chosen, **requested)
    if obstacle:
        message = f"this program asks for a GPU, but runs on the CPU: {obstacle}"
        warn(Diagnostic("no-gpu", message, caller_span(), "pass `arch=ti.cpu` to silence this", "warning"))


def choose(wanted: list[Arch]) -> tuple[str, str]:
    """The first arch that can be used, or else the CPU and the reason. The command line overrides the list."""
    if "arch" in settings.overrides:
        return settings.overrides["arch"], ""
    obstacle = "the only GPUs that adcc can use are CUDA's"
    for arch in wanted:
        if arch in (x64, arm64):
            return "cpu", ""
        if arch is cuda:
            try:
                backend_for("cuda")
                return "cuda", ""
            except AdccError as failure:
                obstacle = failure.diagnostic.message
                obstacle += f" ({failure.diagnostic.help})" * ("pip" in failure.diagnostic.help)
    return "cpu", obstacle


def _archs(arch: Any) -> list[Arch]:
    wanted = list(arch) if isinstance(arch, (list, tuple)) else [cpu if arch is None else arch]
    if not all(isinstance(one, Arch) for one in wanted):
        raise error("bad-option", f"{shown(arch)} is not an arch", "pass `ti.cpu` or `ti.gpu`", ArgumentError)
    return wanted


def _default(name: str, given: Any, standard: DType) -> DType:
    if given is None or given is (float if standard.is_float else int):
        return standard
    if not isinstance(given, DType) or given.is_float != standard.is_float or given.bits < 16:
        letter = standard.name[0]
        raise error("bad-option", f"`{name}` cannot be {shown(given)}", f"use `ti.{letter}32` or `ti.{letter}64`")
    return given


def _check_options(options: dict[str, Any]) -> None:
    for name in options:
        if name not in OPTIONS:
            message = f"`ti.init` has no option `{name}`"
            raise error("bad-option", message, suggest(name, OPTIONS, "remove it"), ArgumentError)
    if options.get("bounds", "error") not in ("error", "warn"):
        raise error(
            "bad-option", f"`bounds` cannot be {shown(options['bounds'])}", 'use "error" or "warn"', ArgumentError
        )
    if not isinstance(size := options.get("device_memory_GB") or 0, numbers.Real) or not 0 <= float(size) < math.inf:
        raise error(
            "bad-option", f"`device_memory_GB` cannot be {shown(size)}", "pass a positive number", ArgumentError
        )
    for name, least in (("cpu_max_num_threads", 1), ("random_seed", -(2**63))):
        value = options.get(name)
        if value is not None:
            if not hasattr(value, "__index__") or value < least:
                remedy = "pass a positive integer"
                raise error("bad-option", f"`{name}` cannot be {shown(value)}", remedy, ArgumentError)
            options[name] = int(value)


def reset() -> None:
    """Frees every field and compiled kernel, and restores the default options."""
    init()


def sync() -> None:
    """Waits for the kernels launched on a GPU, and raises any error in them. On the CPU there are none to wait for."""
    backend_for(settings.options.arch).synchronise()
