"""Names that Taichi had before 1.0, with what it has now."""

from adcc.ir.diagnostics import AdccError, Diagnostic
from adcc.parse.trace import caller_span

_METHODS = "cross determinant dot inverse norm normalized outer_product"
SPELLINGS = {
    "var": "ti.field(dtype, shape=...)",
    "global_var": "ti.field(dtype, shape=...)",
    "ext_arr": "ti.types.ndarray()",
    "any_arr": "ti.types.ndarray()",
    "complex_kernel": "ti.ad.grad_replaced",
    "complex_kernel_grad": "ti.ad.grad_for",
    "clear_all_gradients": "ti.ad.clear_all_gradients",
    "layout": "ti.root.dense(...).place(...), with no function around it",
    "indices": "ti.axes",
    "index": "ti.axes",
    "AOS": "ti.Layout.AOS",
    "SOA": "ti.Layout.SOA",
    "get_runtime": "ti.init(...) for options, and ti.sync() to wait",
    "serialize": "ti.loop_config(serialize=True)",
    "parallelize": "ti.loop_config(parallelize=n)",
    "block_dim": "ti.loop_config(block_dim=n)",
    "sqr": "x ** 2",
    "tr": "m.trace()",
    "inversed": "m.inverse()",
    "transposed": "m.transpose()",
    "print_profile_info": "ti.profiler.print_scoped_profiler_info",
    "print_kernel_profile_info": "ti.profiler.print_kernel_profiler_info",
    "kernel_profiler_print": "ti.profiler.print_kernel_profiler_info",
    "clear_kernel_profile_info": "ti.profiler.clear_kernel_profiler_info",
    "kernel_profiler_clear": "ti.profiler.clear_kernel_profiler_info",
    **{name: f"v.{name}(...)" for name in _METHODS.split()},
    **{name: f"ti.tools.{name}" for name in ("imread", "imresize", "imshow", "imwrite", "PLYWriter", "VideoManager")},
    **{name: f"ti.linalg.{name}" for name in ("SparseMatrix", "SparseMatrixBuilder", "SparseSolver")},
}


class OldSpelling(AdccError, AttributeError):
    """`hasattr` still answers False."""


def old_spelling(old: str, new: str) -> OldSpelling:
    return OldSpelling(
        Diagnostic("old-spelling", f"`{old}` is from before Taichi 1.0", caller_span(), f"write `{new}`")
    )
