"""LLVM text to object code. Every function here is thread-safe."""

import contextlib
import ctypes
import functools
from collections.abc import Iterator, Sequence

import llvmlite
import llvmlite.binding as llvm

from adcc.compiler import cache as disk
from adcc.emit.llvm.target import Target, host_target

# llvmlite holds one lock through each call, and the only objects shared between threads are target machines,
# which keep nothing from one call that the next depends on.

# Kernels arrive vectorised and simplified, so LLVM's O1 and O2 pipelines only add compile time. Nothing here moves
# a load out of a loop; the code generator hoists arithmetic and merges repeated expressions.
# Keep `instruction_combine` out: in LLVM 22 it sinks a masked load to the `select` that uses it, even past a store.
_PASSES = ("always_inliner", "global_dead_code_eliminate", "sroa", "simplify_cfg", "aggressive_dce", "simplify_cfg")
_QUICK_PASSES = _PASSES[:2]
_malloc_trim = getattr(ctypes.CDLL(None), "malloc_trim", None)


def optimised_text(text: str, target: Target) -> str:
    with _optimised(text, target) as module:
        return str(module)


def assembly(text: str, target: Target) -> str:
    with _optimised(text, target) as module:
        return target_machine(target, False).emit_assembly(module)


def object_code(text: str, target: Target, *, quick: bool = False) -> bytes:
    """With `quick`, compiles several times faster and optimises nothing."""
    with _optimised(text, target, quick) as module:
        code = target_machine(target, quick).emit_object(module)
    if _malloc_trim:  # glibc would keep what LLVM has just freed
        _malloc_trim(0)
    return code


def fingerprint() -> str:
    """All that decides this machine's object code, besides the LLVM text and adcc's version. For cache keys."""
    return f"{host_target()} llvmlite {llvmlite.__version__} LLVM {llvm.llvm_version_info} {_PASSES}\n"


def host_object_code(text: str, *, cache: bool, quick: bool = False) -> bytes:
    """Object code for this machine, through the disk cache if `cache` is set."""
    if not cache:
        return object_code(text, host_target(), quick=quick)
    key = f"{fingerprint()}{quick}\n{text}"
    obj = disk.get(key)
    if obj is None:
        obj = object_code(text, host_target(), quick=quick)
        disk.put(key, obj)
    return obj


@contextlib.contextmanager
def _optimised(text: str, target: Target, quick: bool = False) -> Iterator[llvm.ModuleRef]:
    machine = target_machine(target, quick)
    # A context of its own, because a context never frees the types and constants that it has seen.
    with llvm.create_context() as context, llvm.parse_assembly(text, context) as module:
        module.triple = target.triple
        module.data_layout = str(machine.target_data)
        module.verify()  # LLVM's passes crash the process on invalid code.
        _run_passes(_QUICK_PASSES if quick else _PASSES, module, machine)
        yield module


def _run_passes(names: Sequence[str], module: llvm.ModuleRef, machine: llvm.TargetMachine) -> None:
    # A new pass builder each time, so that nothing carries over between runs or is shared between threads.
    with llvm.create_pipeline_tuning_options(2) as options, llvm.create_pass_builder(machine, options) as builder:
        passes = llvm.create_new_module_pass_manager()
        try:
            for name in names:
                getattr(passes, f"add_{name}_pass")()
            passes.run(module, builder)
        finally:
            llvm.NewPassManager._dispose(passes)  # close() finds the base class's empty _dispose first, and leaks.
            passes.detach()


@functools.cache
def target_machine(target: Target, quick: bool) -> llvm.TargetMachine:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=0 if quick else 2, reloc="pic", codemodel="small"
    )
